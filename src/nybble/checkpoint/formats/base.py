"""The base classes of the checkpoint formats, and the config keys that their quantizers share."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, cast, get_args

import torch
from msgspec import Meta
from torch import Tensor

from nybble.checkpoint.config import read_json
from nybble.checkpoint.tensors import FLOATS, MISMATCH_REMEDY, Shape, Tensors
from nybble.core.codes import Codes
from nybble.core.config_sections import Section
from nybble.core.errors import StartupError
from nybble.core.specs import IntegerType, MatrixSlice, WeightSpec
from nybble.core.weights import IntegerWeight, Weight

GroupSize = Annotated[int, Meta(ge=-1)]  # -1 is one group of all inputs, and some writers say 0 for that.
Unpacked = tuple[Codes, Tensor, Tensor]  # Codes as [inputs, outputs], then scales and zero points as [groups, outputs].
Role = Literal["projection", "head", "embedding"]  # The modules that a plan from the config may take as quantized.

ROUNDING_FLAGS = "int4", "int8"  # The values of --quantization that round weights at load.
# Calibrated scales for rounding activations and the KV cache. Leaving that rounding out only makes the answer closer.
ACTIVATION_TENSORS = (
    *(f".{of}_{what}" for of in ("input", "output", *"qkv") for what in ("scale", "global_scale", "zero_point")),
    *(".activation_scale", ".input_scale_ub", ".kv_scale", ".prob_scale"),
)


def unsupported(what: str) -> StartupError:
    return StartupError(
        f"{what} is not supported. Use a build of the model in a format that docs/models.md lists, such as AWQ, GPTQ, "
        "FP8, NVFP4 or GGUF, or its float weights with --quantization int4 or int8."
    )


def integer_type(bits: int) -> IntegerType:
    return cast(IntegerType, f"int{bits}")


def check_bits(title: str, bits: int) -> None:
    if integer_type(bits) not in get_args(IntegerType):
        raise unsupported(f"{title} with {bits} bits")


@dataclass(frozen=True)
class QuantScheme:
    """A bit width and group size to quantize a module with. A config may allow several."""

    bits: int
    group_size: int
    act_order: bool = False
    symmetric: bool = False  # Every zero point is the middle code. For writing: in reading, the tensors tell.

    def spec(self, inputs: int, outputs: int) -> WeightSpec:
        group_size = self.group_size if 0 < self.group_size < inputs else inputs
        return WeightSpec(
            inputs=inputs,
            outputs=outputs,
            element=integer_type(self.bits),
            group_size=group_size,
            scattered=self.act_order and group_size < inputs,
        )

    def __str__(self) -> str:
        groups = f"groups of {self.group_size}" if self.group_size > 0 else "per channel"
        return f"{self.bits} bits, {groups}" + (", act-order" if self.act_order else "")


# Config keys that say how the quantizer found the codes.
_CALIBRATION_KEYS = """
    act_group_aware amp batch_size cache_block_outputs damp_auto_increment damp_percent dataset enable_minmax_tuning
    enable_norm_bias_tuning enable_quanted_input fallback foem gptaq gradient_accumulate_steps hessian hyb_act iters
    low_gpu_mem_usage lr minmax_lr model_seqlen module_name_preceding_first_block mse n_samples nsamples pack_impl
    pad_token_id scale_dtype seqlen static_groups tokenizer train_bs true_sequential use_quant_input
"""
# Keys that say which modules it quantized, as their tensors do too.
_MODULE_KEYS = """
    block_name_to_quantize lm_head modules_in_block_to_quantize modules_to_not_convert quant_block_list regex_config
    supported_types to_quant_block_names
"""
# Keys that say who wrote the files, and which kernels another engine should take.
_NOTE_KEYS = """
    autoround_version meta method model_file_base_name model_name_or_path name_or_path provider quant_method
    backend disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse use_cuda_fp16
    use_exllama
"""
# Keys that say how to quantize activations. Whether the model needs that is another key, which each format checks.
_ACTIVATION_KEYS = """
    act_data_type act_dynamic act_group_size act_sym static_attention_granularity static_kv_granularity
"""
# A quantizer such as AutoRound leaves the same notes in every format that it writes.
HARMLESS_KEYS = frozenset(f"{_CALIBRATION_KEYS} {_MODULE_KEYS} {_NOTE_KEYS} {_ACTIVATION_KEYS}".split())


class _CommonKeys(Section, frozen=True, kw_only=True):
    harmless_keys: ClassVar[frozenset[str]] = HARMLESS_KEYS | {"sym", "zero_point"}

    def neutral_values(self) -> Mapping[str, Any]:
        return {"data_type": "int", "act_bits": 16}


class _Override(_CommonKeys, frozen=True, kw_only=True):
    """What GPTQModel's `dynamic` changes for some modules."""

    bits: int | None = None
    group_size: GroupSize | None = None
    desc_act: bool | None = None


class GroupedConfig(_CommonKeys, frozen=True, kw_only=True):
    """What the configs of GPTQ and AWQ share. transformers, GPTQModel and AutoRound each write both."""

    bits: int
    group_size: GroupSize | None = None
    desc_act: bool | None = False
    checkpoint_format: str | None = None
    format: str | None = None
    pack_dtype: str | None = None
    dynamic: dict[str, _Override | bool | None] | None = None
    rotation: str | None = None

    @property
    def overrides(self) -> dict[str, _Override]:
        """What `dynamic` changes, by the regular expression for the modules."""
        return {
            pattern.removeprefix("+:"): change
            for pattern, change in (self.dynamic or {}).items()
            if isinstance(change, _Override) and not pattern.startswith("-:")
        }

    def schemes(self, *, may_reorder: bool) -> list[QuantScheme]:
        """The default scheme, then those of `dynamic`. Shapes do not show act-order, so all have it if any has."""
        if self.rotation:  # No tensor shows it, and without it the output is nonsense.
            raise unsupported(f"A model whose activations are transformed as it runs (rotation: {self.rotation!r})")
        changes = self.overrides.values()
        act_order = may_reorder and any([self.desc_act, *(change.desc_act for change in changes)])
        return [
            QuantScheme(change.bits or self.bits, change.group_size or self.group_size or -1, act_order)
            for change in (_Override(), *changes)
        ]


class Encoding(ABC):
    """How one quantized module is stored. A checkpoint's format may have several, and then each module has its own."""

    @property
    def includes_bias(self) -> bool:
        """Whether `read` finds the bias of a module that has no tensor for it."""
        return False

    @abstractmethod
    def __str__(self) -> str:
        """A few words for the log."""

    @abstractmethod
    def is_used_by(self, tensors: Tensors, module: str) -> bool:
        """Whether a module has tensors of this kind. Those tell, since a config's list of exceptions is unreliable."""

    @abstractmethod
    def usual_spec(self, inputs: int, outputs: int) -> WeightSpec:
        """What a module would be, going by the config alone."""

    @abstractmethod
    def describe(self, tensors: Tensors, module: str, inputs: int, outputs: int) -> WeightSpec:
        """Checks the headers of all of a module's tensors but its bias."""

    @abstractmethod
    def read(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Weight:
        """Reads a slice of a module, and touches no codes outside it."""


class Format:
    """A way to store a checkpoint's weights. This base class stands for floats."""

    name: ClassVar[str] = "float"  # The config's `quant_method`.
    flag_values: tuple[str, ...] = ROUNDING_FLAGS  # The values of --quantization that it goes with.
    description = "float"  # For the log.
    passed_over: tuple[str, ...] = ()  # The endings of the names of tensors that cannot matter here.
    quantizes_activations = False  # Whether its maker rounds activations or the KV cache too.
    adds_biases = False  # Whether its maker may give a bias to an RMSNorm or a float matrix that had none.

    @property
    def can_round(self) -> bool:
        """Whether its weights can be quantized to integers, at load or by `nybble quantize`."""
        return "int4" in self.flag_values

    def notes(self) -> list[str]:
        """For the log."""
        note = "This checkpoint's scheme for rounding activations or the KV cache is passed over. Nybble uses its own."
        return [note] if self.quantizes_activations else []


class QuantizedFormat(Format, ABC):
    """A format that a `quantization_config` or a quantizer's own file names."""

    title: ClassVar[str]
    other_names: ClassVar[tuple[str, ...]] = ()  # Further spellings of `quant_method`.
    marks: ClassVar[tuple[str, ...]]  # Tensors that a module has only if it is quantized. The first is the most usual.
    flag_values: tuple[str, ...] = ()
    side_file: ClassVar[str | None] = None  # A glob for the file that may hold the settings instead of config.json.
    config: Section
    settings: Mapping[str, Any]  # What `config` was read from.
    encodings: Sequence[Encoding]

    @abstractmethod
    def __init__(self, settings: dict[str, Any]) -> None:
        """Reads the quantization config, and refuses variants that are not supported."""

    @classmethod
    def read_side_file(cls, path: Path) -> dict[str, Any]:
        """The file's settings, with the keys that they would have in config.json."""
        return read_json(path)

    def planned_encoding(self, names: Sequence[str], role: Role) -> Encoding | None:
        """A module's encoding by the config alone, if it is not among the exceptions. `names` are its spellings."""
        return self.encodings[0] if role == "projection" else None

    def find_encoding(
        self, tensors: Tensors, module: str, inputs: int, outputs: int
    ) -> tuple[Encoding, WeightSpec] | None:
        """The encoding that a module's headers fit, and the module's form. None is for floats."""
        fitting, errors = {}, {}
        for encoding in self.encodings:
            if encoding.is_used_by(tensors, module):
                try:
                    fitting[encoding] = encoding.describe(tensors, module, inputs, outputs)
                except StartupError as error:
                    errors[encoding] = str(error)  # Its traceback would keep the callers' weights alive.
        if not (candidates := list(fitting or errors)):
            return None
        if len({spec.group_size for spec in fitting.values()}) > 1:
            raise unsupported(f"Module {module} fits more than one of the config's group sizes. Such a mixture")
        # Where the headers do not decide, the config's names do.
        planned = self.planned_encoding([module], "projection") if len(candidates) > 1 else None
        chosen = planned if planned and planned in candidates else candidates[0]
        if not fitting:
            raise StartupError(errors[chosen])
        return chosen, fitting[chosen]

    def check_tensors(self, tensors: Tensors) -> None:
        """Refuses what no single module shows."""

    def _use(self, encodings: Iterable[Encoding]) -> None:
        self.encodings = list(dict.fromkeys(encodings))
        self.description = f"{self.title}, {' and '.join(dict.fromkeys(map(str, self.encodings))) or 'float'}"


class PackedIntegers(Encoding):
    """Integer codes that are packed in words, with a scale and a zero point for each group of inputs."""

    marks: ClassVar[tuple[str, ...]]
    group_index: ClassVar[str | None] = None  # The tensor that gives each input's group, which act-order scatters.
    word_bits = 32
    schemes: Sequence[QuantScheme]

    def __str__(self) -> str:
        return " and ".join(map(str, self.schemes))

    def is_used_by(self, tensors: Tensors, module: str) -> bool:
        return any(f"{module}.{mark}" in tensors for mark in self.marks)

    def usual_spec(self, inputs: int, outputs: int) -> WeightSpec:
        return self.schemes[0].spec(inputs, outputs)

    def describe(self, tensors: Tensors, module: str, inputs: int, outputs: int) -> WeightSpec:
        """Finds a module's scheme by its tensors' shapes, which is surer than the config's patterns of names."""
        specs = {spec: self._shapes(spec) for spec in (scheme.spec(inputs, outputs) for scheme in self.schemes)}
        for part in next(iter(specs.values())):
            header = tensors.header(f"{module}.{part}")
            if not (fitting := {spec: shapes for spec, shapes in specs.items() if shapes[part] == header.shape}):
                allowed = " or ".join(dict.fromkeys(str(list(shapes[part])) for shapes in specs.values()))
                raise StartupError(
                    f"Tensor {header} has shape {list(header.shape)}, but should have {allowed} for {inputs} inputs "
                    f"and {outputs} outputs in the config's format ({self._label}). {MISMATCH_REMEDY}"
                )
            specs = fitting
        if len({spec.group_size for spec in specs}) > 1:
            raise unsupported(f"Tensor {header} fits more than one of the config's group sizes. Such a mixture")
        spec, shapes = next(iter(specs.items()))
        for part, shape in shapes.items():
            tensors.expect(f"{module}.{part}", FLOATS if "scale" in part else [f"I{self.word_bits}"], shape)
        return spec

    def read(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> IntegerWeight:
        codes, scales, zeros = self._unpack(tensors, module, spec, part)
        return IntegerWeight.from_group_index(
            bits=spec.bits,
            codes=codes,
            scales=scales[:, slice(*part.outputs)].float(),
            zeros=zeros[:, slice(*part.outputs)],
            group_index=self._read_group_index(tensors, module, spec)[slice(*part.inputs)],
            group_size=spec.cut(part).group_size,
        )

    @property
    def _label(self) -> str:
        return str(self)

    @abstractmethod
    def _shapes(self, spec: WeightSpec) -> dict[str, Shape]:
        """The shapes of the tensors that every quantized module has, by the last part of their names."""

    @abstractmethod
    def _unpack(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Unpacked:
        """Reads the codes of a slice, and the scales and zero points of the whole module."""

    def _read_group_index(self, tensors: Tensors, module: str, spec: WeightSpec) -> Tensor:
        """Returns each input's group. If that tensor is absent or all -1, the groups are in order."""
        name, in_order = f"{module}.{self.group_index}", torch.arange(spec.inputs) // spec.group_size
        if not self.group_index or name not in tensors or ((index := tensors.read(name).long()) == -1).all():
            return in_order
        if not torch.equal(index.sort().values, in_order):
            raise StartupError(
                f"Tensor {tensors.header(name)} should assign the inputs to groups 0 to {self._groups(spec) - 1}, "
                f"{spec.group_size} to each, but its values ({int(index.min())} to {int(index.max())}) do not. "
                "Download the model again, or quantize it again."
            )
        return index

    def _groups(self, spec: WeightSpec) -> int:
        return math.ceil(spec.inputs / spec.group_size)

    def _words(self, codes: int, spec: WeightSpec) -> int:
        return math.ceil(codes * spec.bits / self.word_bits)


class IntegerFormat(QuantizedFormat, PackedIntegers):
    """A format that is its own only encoding, as AWQ and GPTQ are."""

    config: GroupedConfig

    def __init__(self, schemes: Sequence[QuantScheme]) -> None:
        self.schemes = list(dict.fromkeys(schemes))
        self._by_pattern = dict(zip(self.config.overrides, schemes[1:], strict=True))
        for scheme in self.schemes:
            if scheme.bits not in (2, 3, 4, 8):
                raise unsupported(f"{self.title} with {scheme.bits} bits")
        self._use([self])

    def planned_encoding(self, names: Sequence[str], role: Role) -> Encoding | None:
        """The first pattern of `dynamic` that matches gives the scheme, as in GPTQModel."""
        if role == "embedding" or (role == "head" and not self.settings.get("lm_head")):
            return None
        for pattern, scheme in self._by_pattern.items():
            with suppress(re.error):
                if any(re.match(pattern, name) for name in names):
                    encoding = copy(self)
                    encoding.schemes = [scheme]
                    return encoding
        return self

    @property
    def _label(self) -> str:
        return self.description
