"""A checkpoint as the engine sees it: modules that are first described from their headers, and then read."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from nybble.checkpoint.config import declared_float_type
from nybble.checkpoint.dummy import DummyWeights, float_patterns
from nybble.checkpoint.formats import FORMATS, detect_format
from nybble.checkpoint.formats.base import Encoding, QuantizedFormat, Role
from nybble.checkpoint.gguf.origin import read_origin
from nybble.checkpoint.tensors import FLOATS, MISMATCH_REMEDY, Shape, Tensors
from nybble.core.errors import StartupError
from nybble.core.specs import MatrixSlice, Rows, WeightSpec
from nybble.core.translation import Translation
from nybble.core.weights import FloatWeight, Weight, cut, join

# For a part of a model's weight names, what checkpoints may have in its place, the most specific first. A part that
# begins with a dot may come anywhere in a name. Any other comes at its start. Parts are replaced in order.
NameAliases = Mapping[str, Sequence[str]]
# Buffers that old versions of transformers saved, and that follow from the config.
LEFTOVERS = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached", ".attn.masked_bias")
_IN_DECODER_LAYER = re.compile(r"(?!visual\.|pooler\.).*\.\d+\.")
_ROUTER = re.compile(r"(gate|router|router\.\w+|embed\w*|conv\w*|weights_proj)$")
_ROLES: dict[str, Role] = {"lm_head": "head", "model.embed_tokens": "embedding"}


class Checkpoint(ABC):
    """A model's weights, by the model's own names, whatever their container and format."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder, self.format = folder, detect_format(folder, config)

    def locate(self, module: str, outputs: int, fused: Rows | None = None) -> Rows:
        """Finds the stored module that holds a matrix, and the matrix's rows in it: `fused`, if that is stored."""
        rows = Rows(module, (0, outputs), outputs)
        if fused and (fused.is_required or self.has(fused.module)):
            rows = fused
        return rows._replace(module=self.stored_name(rows.module))

    def describe_linear(
        self, module: str, inputs: int | Shape, outputs: int, bias: bool, *, fused: Rows | None = None
    ) -> WeightSpec:
        """Checks a matrix by its headers. `bias` says that the model needs one. A convolution's inputs are a shape."""
        return structs.replace(self._describe(self.locate(module, outputs, fused), inputs, bias), outputs=outputs)

    def read_linear(
        self,
        module: str,
        inputs: int | Shape,
        outputs: int,
        bias: bool,
        part: MatrixSlice | None = None,
        *,
        fused: Rows | None = None,
    ) -> Weight:
        """Reads a slice of a matrix, or by default all.

        Floats and codes that are still packed are views of a file, unless the matrix is interleaved with others.
        """
        rows = self.locate(module, outputs, fused)
        spec = self._describe(rows, inputs, bias)
        wanted, columns = part or ((0, outputs), (0, spec.inputs))
        spans = rows.spans(wanted)
        first, last = spans[0][0], spans[-1][1]
        weight = self._read(rows.module, spec, bias, MatrixSlice((first, last), columns))
        if len(spans) == 1:
            return weight
        if rows.size == rows.blocks:  # Single rows, which are too many to join.
            return weight.cut_outputs((0, last - first), rows.outputs // rows.blocks)
        return join([weight.cut_outputs((start - first, stop - first)) for start, stop in spans])

    def stored_name(self, name: str) -> str:
        """The checkpoint's own name for a module or tensor of the model."""
        return name

    @abstractmethod
    def has(self, module: str) -> bool:
        """Whether a weight is stored for the module, in any form."""

    @abstractmethod
    def read_vector(self, name: str, size: int | Shape) -> Tensor:
        """Reads a small tensor, such as a norm's weight, as float32."""

    @abstractmethod
    def _describe(self, rows: Rows, inputs: int | Shape, bias: bool) -> WeightSpec:
        """Describes the whole stored module that `rows` are in."""

    @abstractmethod
    def _read(self, module: str, spec: WeightSpec, bias: bool, part: MatrixSlice) -> Weight:
        """Reads a slice of a stored module."""

    def read_integers(self, name: str, size: int) -> Tensor:
        """Reads a small tensor of integers, as int64."""
        return torch.zeros(size, dtype=torch.int64)

    def has_added(self, name: str) -> bool:
        """Whether the quantizer added a vector that the float model lacks, such as a bias for an RMSNorm."""
        return False

    def has_shifts(self) -> bool:
        """Whether the quantizer's smoothing shifted activations, besides scaling them."""
        return False

    def describe_vector(self, name: str, size: int | Shape) -> None:  # noqa: B027
        """Checks a vector by its header."""

    def refuse_surplus(self, left_out: Iterable[str] = ()) -> None:  # noqa: B027
        """Refuses tensors that nothing has described, unless their names begin with one of `left_out`."""

    def refuse_changes(self) -> None:  # noqa: B027
        """Refuses files that were written since their headers were read. Call it after the last read."""


def open_checkpoint(
    folder: Path,
    config: dict[str, Any],
    *,
    dummy: bool,
    name_aliases: NameAliases | None = None,
    translation: Translation | None = None,
) -> Checkpoint:
    """Opens a folder's weights. A GGUF's are described by its header, which is at hand even if they are not."""
    if read_origin(folder):
        from nybble.checkpoint.gguf.reader import GgufCheckpoint  # The gguf package is slow to import.

        return GgufCheckpoint(folder, config)
    if dummy:
        return DummyCheckpoint(folder, config, name_aliases or {})
    return StoredCheckpoint(folder, config, {} if translation else name_aliases or {}, translation)


class DummyCheckpoint(Checkpoint):
    """A `Checkpoint` of random weights (--load-format dummy), in the format that the config names.

    With no tensors to show how each module is quantized, it goes by the names that the config lists.
    """

    def __init__(self, folder: Path, config: dict[str, Any], aliases: NameAliases) -> None:
        super().__init__(folder, config)
        self._float_type, self._weights = declared_float_type(config), DummyWeights()
        self._aliases, self._encoding_of = aliases, cache(self._plan_encoding)
        self._exceptions = float_patterns(self.format.settings) if isinstance(self.format, QuantizedFormat) else []

    def has(self, module: str) -> bool:
        return False

    def read_vector(self, name: str, size: int | Shape) -> Tensor:
        return torch.ones(size, dtype=torch.float32)

    def _describe(self, rows: Rows, inputs: int | Shape, bias: bool) -> WeightSpec:
        inputs = inputs if isinstance(inputs, int) else math.prod(inputs)
        # A layer's experts are many, so the first stands for all.
        if encoding := self._encoding_of(re.sub(r"\.experts\.\d+", ".experts.0", rows.module)):
            return encoding.usual_spec(inputs, rows.outputs)
        return WeightSpec(inputs=inputs, outputs=rows.outputs, element=self._float_type)

    def _read(self, module: str, spec: WeightSpec, bias: bool, part: MatrixSlice) -> Weight:
        return cut(self._weights.weight(module, spec, bias), part)

    def _plan_encoding(self, module: str) -> Encoding | None:
        is_projection = _IN_DECODER_LAYER.match(module) and not _ROUTER.search(module)
        role = "projection" if is_projection else _ROLES.get(module)
        if not role or not isinstance(self.format, QuantizedFormat):
            return None
        names = [module]
        for own, choices in self._aliases.items():
            names += [name.replace(own, alias, 1) for name in names if _has_part(name, own) for alias in choices]
        if any(pattern.match(name) for pattern in self._exceptions for name in names):
            return None
        return self.format.planned_encoding(names, role)


class StoredCheckpoint(Checkpoint):
    """A `Checkpoint` in safetensors files. Like vLLM's WeightsMapper, it renames parts of the model's names."""

    def __init__(
        self, folder: Path, config: dict[str, Any], aliases: NameAliases, translation: Translation | None = None
    ) -> None:
        super().__init__(folder, config)
        self.tensors = names = Tensors(folder, translation)
        self._renamed = {
            own: next((alias for alias in choices if any(_has_part(name, alias) for name in names)), choices[-1])
            for own, choices in aliases.items()
        }
        self._encodings: dict[str, Encoding] = {}  # Of the quantized modules that have been described.
        if isinstance(self.format, QuantizedFormat):
            self.format.check_tensors(self.tensors)

    def stored_name(self, name: str) -> str:
        for own, alias in self._renamed.items():
            if _has_part(name, own):
                name = name.replace(own, alias, 1)
        return name

    def has(self, module: str) -> bool:
        stored = self.stored_name(module)
        return any(f"{stored}.{part}" in self.tensors for part in ("weight", *(each.marks[0] for each in FORMATS)))

    def has_added(self, name: str) -> bool:
        return self.format.adds_biases and self.stored_name(name) in self.tensors

    def has_shifts(self) -> bool:
        biases = (name for name in self.tensors if name.endswith(("input_layernorm.bias", "attention_layernorm.bias")))
        return self.format.adds_biases and any(self.tensors.read(name).any() for name in biases)

    def describe_vector(self, name: str, size: int | Shape) -> None:
        self.tensors.expect(self.stored_name(name), FLOATS, (size,) if isinstance(size, int) else size)

    def read_vector(self, name: str, size: int | Shape) -> Tensor:
        self.describe_vector(name, size)
        return self.tensors.read_floats(self.stored_name(name))

    def read_integers(self, name: str, size: int) -> Tensor:
        self.tensors.expect(name, ("I64", "I32"), (size,))
        return self.tensors.read(name).to(torch.int64, copy=True)

    def refuse_surplus(self, left_out: Iterable[str] = ()) -> None:
        unwanted = tuple(map(self.stored_name, left_out))
        endings = LEFTOVERS + self.format.passed_over
        surplus = [
            self.tensors.header(name)
            for name in self.tensors.unexpected()
            if not name.endswith(endings) and not name.startswith(unwanted)
        ]
        if surplus:
            others = f", nor for {len(surplus) - 1} more" if len(surplus) > 1 else ""
            raise StartupError(f"The model has no place for tensor {surplus[0]}{others}. {MISMATCH_REMEDY}")

    def refuse_changes(self) -> None:
        self.tensors.refuse_changes()

    def _describe(self, rows: Rows, inputs: int | Shape, bias: bool) -> WeightSpec:
        module, outputs, shape = rows.module, rows.outputs, (inputs,) if isinstance(inputs, int) else inputs
        if found := self._find_encoding(module, math.prod(shape), outputs):
            self._encodings[module], spec = found
        else:
            header = self.tensors.expect(f"{module}.weight", FLOATS, (outputs, *shape))
            spec = WeightSpec(inputs=math.prod(shape), outputs=outputs, element=FLOATS[header.dtype])
        if self._has_bias_tensor(module, bias):
            self.tensors.expect(f"{module}.bias", FLOATS, (outputs,))
        return spec

    def _read(self, module: str, spec: WeightSpec, bias: bool, part: MatrixSlice) -> Weight:
        if encoding := self._encodings.get(module):
            weight = encoding.read(self.tensors, module, spec, part)
        else:
            weight = cut(FloatWeight(self.tensors.read(f"{module}.weight").flatten(1)), part)
        if self._has_bias_tensor(module, bias):
            values = self.tensors.read_floats(f"{module}.bias")
            if bias or values.any():  # A quantizer's bias counts, though the model asked for none.
                weight = replace(weight, bias=values[slice(*part.outputs)])
        return weight

    def _has_bias_tensor(self, module: str, is_needed: bool) -> bool:
        """Whether to read one. A quantizer may add a bias, as AutoGPTQ does with zeros, or fold one away."""
        encoding = self._encodings.get(module)
        if f"{module}.bias" in self.tensors:
            return is_needed or encoding is not None or self.format.adds_biases
        return is_needed and not (encoding and encoding.includes_bias)

    def _find_encoding(self, module: str, inputs: int, outputs: int) -> tuple[Encoding, WeightSpec] | None:
        """None is for floats. Refuses tensors of a format that the config does not name."""
        own = self.format
        if isinstance(own, QuantizedFormat) and (found := own.find_encoding(self.tensors, module, inputs, outputs)):
            return found
        for other in FORMATS:
            if (name := f"{module}.{other.marks[0]}") in self.tensors:
                kind = " or ".join(each.title for each in FORMATS if each.marks[0] == other.marks[0])
                raise StartupError(
                    f"Tensor {self.tensors.header(name)} is stored as {kind}, but the config describes "
                    f"{self.format.name} weights. Restore the quantization_config that was published in config.json."
                )
        return None


class CheckpointPart(Checkpoint):
    """Some of another checkpoint's modules, such as a draft head's, under names of their own."""

    def __init__(self, whole: Checkpoint, prefixes: Mapping[str, str]) -> None:
        """`prefixes` has what the whole has in place of the start of a name."""
        self.folder, self.format, self._whole, self._prefixes = whole.folder, whole.format, whole, prefixes

    def locate(self, module: str, outputs: int, fused: Rows | None = None) -> Rows:
        fused = fused._replace(module=self._in_whole(fused.module)) if fused else None
        return self._whole.locate(self._in_whole(module), outputs, fused)

    def has(self, module: str) -> bool:
        return self._whole.has(self._in_whole(module))

    def has_added(self, name: str) -> bool:
        return self._whole.has_added(self._in_whole(name))

    def describe_vector(self, name: str, size: int | Shape) -> None:
        self._whole.describe_vector(self._in_whole(name), size)

    def read_vector(self, name: str, size: int | Shape) -> Tensor:
        return self._whole.read_vector(self._in_whole(name), size)

    def refuse_changes(self) -> None:
        self._whole.refuse_changes()

    def _describe(self, rows: Rows, inputs: int | Shape, bias: bool) -> WeightSpec:
        return self._whole._describe(rows, inputs, bias)

    def _read(self, module: str, spec: WeightSpec, bias: bool, part: MatrixSlice) -> Weight:
        return self._whole._read(module, spec, bias, part)

    def _in_whole(self, name: str) -> str:
        return next((name.replace(own, its, 1) for own, its in self._prefixes.items() if name.startswith(own)), name)


def _has_part(name: str, part: str) -> bool:
    return part in name if part.startswith(".") else name.startswith(part)
