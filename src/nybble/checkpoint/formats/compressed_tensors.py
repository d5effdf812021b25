"""The compressed-tensors format, which llm-compressor writes. Each of its config groups has an encoding of its own."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor

from nybble.checkpoint.formats.base import (
    ACTIVATION_TENSORS,
    HARMLESS_KEYS,
    Encoding,
    GroupSize,
    PackedIntegers,
    QuantizedFormat,
    QuantScheme,
    Role,
    Unpacked,
    check_bits,
    unsupported,
)
from nybble.checkpoint.formats.scaled import (
    MX_SCALES,
    Fp8Values,
    Mxfp4,
    Nvfp4,
    ScaleGrid,
    Side,
    SignedBytes,
    rounding_flags,
)
from nybble.checkpoint.tensors import MISMATCH_REMEDY, Shape, Tensors
from nybble.core.codes import as_bytes, from_rows, pack_nibbles, unpack_rows
from nybble.core.config_sections import Section
from nybble.core.errors import StartupError
from nybble.core.specs import MatrixSlice, WeightSpec
from nybble.core.weights import IntegerWeight

_CLASSES: dict[Role, str] = {"projection": "Linear", "head": "Linear", "embedding": "Embedding"}


class _Weights(Section, frozen=True):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[Side, Side] | None = None
    actorder: str | bool | None = None
    scale_dtype: str | None = None

    # How the scales were found, and the type that the zero points' tensor is checked for.
    harmless_keys: ClassVar[frozenset[str]] = frozenset({"observer", "observer_kwargs", "zp_dtype"})

    def neutral_values(self) -> Mapping[str, Any]:
        return {"dynamic": False}

    @property
    def scheme(self) -> QuantScheme:
        group_size = -1 if self.strategy == "channel" else self.group_size or -1
        return QuantScheme(self.num_bits, group_size, act_order=self.actorder in ("group", "dynamic", True))

    @property
    def grid(self) -> ScaleGrid:
        strategy = self.strategy or ("group" if self.group_size else "tensor")  # The group size implies a strategy.
        if strategy == "block" and self.block_structure:
            return ScaleGrid(*self.block_structure)
        if strategy in ("channel", "group", "tensor_group"):
            return ScaleGrid(1, max(self.scheme.group_size, 0))
        if strategy != "tensor":
            raise unsupported(f"compressed-tensors with strategy {strategy!r}")
        return ScaleGrid()


class _Group(Section, frozen=True):
    targets: tuple[str, ...] = ()
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: dict[str, Any] | None = None
    format: str | None = None


class _Config(Section, frozen=True):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    kv_cache_scheme: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    harmless_keys: ClassVar[frozenset[str]] = HARMLESS_KEYS | {
        *("version", "global_compression_ratio"),
        *("ignore", "quantization_status"),  # The tensors tell which modules are quantized.
        *("run_compressed", "dequantize", "use_optimized_inference"),  # How transformers should run it.
    }


class _PackQuantized(PackedIntegers):
    """Signed values, stored with an offset as unsigned, and packed along the inputs."""

    marks = "weight_packed", "weight_shape"
    group_index = "weight_g_idx"

    def __init__(self, weights: _Weights) -> None:
        self.schemes, self._is_symmetric = [weights.scheme], weights.symmetric

    def _shapes(self, spec: WeightSpec) -> dict[str, Shape]:
        words = self._words(spec.inputs, spec)
        return {"weight_packed": (spec.outputs, words), "weight_scale": (spec.outputs, self._groups(spec))}

    def describe(self, tensors: Tensors, module: str, inputs: int, outputs: int) -> WeightSpec:
        spec = super().describe(tensors, module, inputs, outputs)
        shape, zeros, index = (f"{module}.weight_{part}" for part in ("shape", "zero_point", "g_idx"))
        if shape in tensors or ".experts." not in module:  # Stacks of experts are published without one.
            tensors.expect(shape, ["I64", "I32"], (2,))
        if zeros in tensors or not self._is_symmetric:
            rows = outputs if tensors.header(zeros).dtype == "I8" else self._words(outputs, spec)
            tensors.expect(zeros, ["I32", "I8"], (rows, self._groups(spec)))
        if index in tensors or self.schemes[0].act_order:
            tensors.expect(index, ["I32", "I64"], (inputs,))
        return spec

    def _unpack(self, tensors: Tensors, module: str, spec: WeightSpec, part: MatrixSlice) -> Unpacked:
        name, expected = f"{module}.weight_shape", [spec.outputs, spec.inputs]
        if name in tensors and (shape := tensors.read(name).tolist()) != expected:
            raise StartupError(
                f"Tensor {tensors.header(name)} holds {shape}, but should hold {expected}. {MISMATCH_REMEDY}"
            )
        codes = from_rows(tensors.read(f"{module}.weight_packed")[slice(*part.outputs)].T, spec.bits, part.inputs)
        scales, offset = tensors.read(f"{module}.weight_scale"), 2 ** (spec.bits - 1)
        if (name := f"{module}.weight_zero_point") not in tensors:
            zeros = torch.full(scales.T.shape, offset, dtype=torch.uint8)
        elif (zeros := tensors.read(name)).dtype == torch.int8:  # Before version 0.9.4: neither packed nor offset.
            zeros = zeros.short().add(offset).byte().T
        else:
            zeros = unpack_rows(zeros, spec.bits, (0, spec.outputs)).T
        return codes, scales.T, zeros


class CompressedTensors(QuantizedFormat):
    name = "compressed-tensors"
    title = "compressed-tensors"
    flag_values: tuple[str, ...] = "compressed-tensors", "moe_wna16"
    marks = _PackQuantized.marks

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = config = msgspec.convert(settings, _Config)
        if (config.sparsity_config or {}).get("format", "dense") != "dense":
            raise unsupported("compressed-tensors with sparse storage (sparsity_config)")
        if config.transform_config:
            raise unsupported("compressed-tensors with transformed weights (transform_config)")
        groups = (config.config_groups or {}).values()
        self._groups = [
            (group.targets, _encodings(group.weights, group.format or config.format))
            for group in groups
            if group.weights
        ]
        rounds_activations = any(group.input_activations or group.output_activations for group in groups)
        if rounds_activations or config.kv_cache_scheme:
            self.quantizes_activations, self.passed_over = True, ACTIVATION_TENSORS
        elif not self._groups:
            raise unsupported("compressed-tensors with no quantized weights in config_groups")
        self._use(encoding for _, encodings in self._groups for encoding in encodings)
        self.flag_values += rounding_flags(self.encodings)

    def planned_encoding(self, names: Sequence[str], role: Role) -> Encoding | None:
        """As in the library, a target that is a module's name wins over a pattern, and a pattern over a class."""
        for is_match in (names.__contains__, lambda target: _is_pattern_for(target, names), _CLASSES[role].__eq__):
            for targets, encodings in self._groups:
                if any(map(is_match, targets)):
                    return encodings[0]
        return None

    @staticmethod
    def tensors_for(weight: IntegerWeight, scheme: QuantScheme, float_type: torch.dtype) -> dict[str, Tensor]:
        """A 4-bit module's tensors, for writing."""
        return {
            "weight_packed": pack_nibbles(as_bytes(weight.codes).T),
            **({} if scheme.symmetric else {"weight_zero_point": pack_nibbles(weight.zero_points()).T}),
            "weight_scale": weight.scales.T.to(float_type),
            "weight_shape": torch.tensor([weight.outputs, weight.inputs]),
        }

    @staticmethod
    def config_for(scheme: QuantScheme, float_modules: list[str], float_prefixes: list[str]) -> dict[str, Any]:
        """The `quantization_config` to write."""
        weights = {"type": "int", "num_bits": scheme.bits, "strategy": "group"}
        weights |= {"group_size": scheme.group_size, "symmetric": scheme.symmetric}
        patterns = [rf"re:(.*\.)?{re.escape(prefix.rpartition('.')[2])}\." for prefix in float_prefixes]
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
            "ignore": patterns + float_modules,
        }


def _is_pattern_for(target: str, names: Sequence[str]) -> bool:
    with suppress(re.error):
        return target.startswith("re:") and any(re.match(target.removeprefix("re:"), name) for name in names)
    return False


def _encodings(weights: _Weights, layout: str | None) -> list[Encoding]:
    """The encoding of a config group. If it has no format of its own in a mixed checkpoint, there may be two."""
    grid, bits, choices = weights.grid, weights.num_bits, dict[str, Encoding]()
    if weights.type == "int":
        check_bits("compressed-tensors", bits)
        if grid.outputs == 1:
            choices["pack-quantized"] = _PackQuantized(weights)
        choices |= dict.fromkeys(["int-quantized", "naive-quantized"], SignedBytes(grid, bits, weights.symmetric))
    elif weights.type == "float" and weights.symmetric:
        if bits == 8:
            choices["mxfp8-quantized"] = Fp8Values(MX_SCALES)
            if weights.scale_dtype != "torch.uint8" and layout != "mxfp8-quantized":
                choices = dict.fromkeys(["float-quantized", "naive-quantized"], Fp8Values(grid))
        elif bits == 4 and grid == ScaleGrid(1, 16):
            choices["nvfp4-pack-quantized"] = Nvfp4(
                codes="weight_packed", global_scale="weight_global_scale", divides=True
            )
        elif bits == 4 and grid == ScaleGrid(1, 32):
            choices["mxfp4-pack-quantized"] = Mxfp4("weight_packed")
    if found := [encoding for name, encoding in choices.items() if layout in (name, "mixed-precision")]:
        return found
    kind = f"{'' if weights.symmetric else 'asymmetric '}{bits}-bit {weights.type} weights"
    raise unsupported(f"compressed-tensors with {kind}, {grid}, in format {layout!r},")
