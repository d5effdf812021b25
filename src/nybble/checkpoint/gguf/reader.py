"""A `Checkpoint` in GGUF files. It describes weights from the folder's record, so a plan needs no download."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from nybble.checkpoint.files import Stamp, stamp
from nybble.checkpoint.formats.base import Format
from nybble.checkpoint.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, Blocks
from nybble.checkpoint.gguf.codebooks import CODEBOOK_TYPES
from nybble.checkpoint.gguf.families import name_tensors
from nybble.checkpoint.gguf.floats import dequantize
from nybble.checkpoint.gguf.folder import read_headers
from nybble.checkpoint.gguf.header import TensorInfo, read_range, unsupported_type
from nybble.checkpoint.gguf.stored import Computed, Floats, Source, Stored
from nybble.checkpoint.reader import Checkpoint
from nybble.checkpoint.tensors import Shape, map_bytes
from nybble.core.codes import as_bytes
from nybble.core.devices import Span
from nybble.core.errors import StartupError
from nybble.core.specs import MatrixSlice, Rows, WeightSpec
from nybble.core.text import size_text
from nybble.core.weights import FloatWeight, IntegerWeight, Weight, cut

_REMEDY = "Check that any --hf-overrides belong to this model, or convert it again with a current llama.cpp."
_QUANTIZED_TYPES = BLOCK_TYPES | CODEBOOK_TYPES
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")  # For llama.cpp's own rounding of activations.


class Gguf(Format):
    name = "gguf"

    def __init__(self, tensors: Iterable[TensorInfo]) -> None:
        matrices, sizes = [each for each in tensors if len(each.shape) > 1], Counter[str]()
        for each in matrices:
            sizes[each.type] += each.size
        self.description = f"GGUF, {', '.join(name for name, _ in sizes.most_common())}"
        if widened := [each for each in matrices if each.type in CODEBOOK_TYPES]:
            stored, held = sum(each.size for each in widened), sum(math.prod(each.shape) for each in widened) * 9 // 16
            names = ", ".join(name for name in sizes if name in CODEBOOK_TYPES)
            self.description += f" ({names} widened to 4 bits, from {size_text(stored)} to about {size_text(held)})"


class QuantizedGguf(Gguf):
    flag_values = ()


class GgufCheckpoint(Checkpoint):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        recorded = read_headers(folder)
        headers = [each for each in (recorded.model, recorded.projector) if each]
        self._model = recorded.model
        self._parts = {part.path: part for header in headers for part in header.parts}
        self._tensors = [tensor for header in headers for tensor in header.tensors.values()]
        with recorded.model.blamed():
            named = name_tensors(recorded.model, recorded.projector)
        self._sources = {name: source for name, source in named.items() if source}
        self._unused = named.keys() - self._sources.keys()
        self._unused |= {each.name for each in self._tensors if each.name.endswith(_ACTIVATION_SCALES)}
        self._expected: set[str] = set()
        self._stamps: dict[str, Stamp] = {}
        is_float = all(each.type in FLOAT_TYPES for each in self._model.tensors.values())
        self.format = (Gguf if is_float else QuantizedGguf)(self._tensors)

    def locate(self, module: str, outputs: int, fused: Rows | None = None) -> Rows:
        """A GGUF may hold apart what safetensors always have in one module."""
        return super().locate(module, outputs, None if self.has(module) else fused)

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._sources

    def describe_vector(self, name: str, size: int | Shape) -> None:
        self._expect(name, (size,) if isinstance(size, int) else size)

    def read_vector(self, name: str, size: int | Shape) -> Tensor:
        self.describe_vector(name, size)
        return self._read_floats(self._sources[name]).reshape(size)

    def refuse_surplus(self, left_out: Iterable[str] = ()) -> None:
        unwanted = tuple(left_out)
        placed = [each for name, each in self._sources.items() if name in self._expected or name.startswith(unwanted)]
        known = {tensor for source in placed for tensor in source.tensors}
        known |= {scale for tensor in known if (scale := self._outer_scale(tensor))}
        if surplus := [each for each in self._tensors if each not in known and each.name not in self._unused]:
            others = f", nor for {len(surplus) - 1} more" if len(surplus) > 1 else ""
            raise StartupError(f"The model has no place for tensor {surplus[0]}{others}. {_REMEDY}")

    def refuse_changes(self) -> None:
        for path in self._stamps:
            self._refuse_change(path)

    def _describe(self, rows: Rows, inputs: int | Shape, bias: bool) -> WeightSpec:
        shape = (inputs,) if isinstance(inputs, int) else inputs
        source = self._expect(f"{rows.module}.weight", (rows.outputs, *shape))
        if bias:
            self._expect(f"{rows.module}.bias", (rows.outputs,))
        return _spec_of(source, math.prod(shape), rows.outputs)

    def _read(self, module: str, spec: WeightSpec, bias: bool, part: MatrixSlice) -> Weight:
        weight = self._read_matrix(self._sources[f"{module}.weight"], spec, part)
        if bias:
            return replace(weight, bias=self._read_floats(self._sources[f"{module}.bias"])[slice(*part.outputs)])
        return weight

    def _expect(self, name: str, shape: Shape) -> Source:
        """Checks a tensor's shape, and notes that the model has a use for it. The converter drops axes of size 1."""
        if name not in self._sources:
            raise StartupError(f"{self._model.name} has no tensor for the model's {name}. {_REMEDY}")
        source = self._sources[name]
        if [size for size in source.shape if size > 1] != [size for size in shape if size > 1]:
            raise StartupError(
                f"Tensor {source.tensors[0]} has shape {list(source.shape)}, but should have {list(shape)}. {_REMEDY}"
            )
        for tensor in source.tensors:
            if tensor.type not in FLOAT_TYPES and tensor.type not in _QUANTIZED_TYPES:
                raise unsupported_type(str(tensor), f"{tensor.type}, which is not read")
        self._expected.add(name)
        return source

    def _read_matrix(self, source: Source, spec: WeightSpec, part: MatrixSlice) -> Weight:
        if isinstance(source, Computed) or (spec.is_float and source.tensor.type not in FLOAT_TYPES):
            return cut(FloatWeight(self._read_floats(source).reshape(spec.outputs, spec.inputs)), part)
        blocks, (start, stop) = self._read_rows(source, spec.outputs, part.outputs), part.inputs
        if spec.is_float:
            values = torch.from_numpy(blocks).flatten(1).view(getattr(torch, spec.element))
            values = values if source.columns is None else values[:, list(source.columns)]
            return FloatWeight(values).cut_inputs(part.inputs)
        if source.columns is not None:
            return _reordered(self._read_blocks(source, blocks), source.columns, spec).cut_inputs(part.inputs)
        size = source.tensor.block[0]
        first = start // size
        weight = self._read_blocks(source, blocks[:, first : math.ceil(stop / size)])
        return weight.cut_inputs((start - first * size, stop - first * size))

    def _read_blocks(self, source: Stored, blocks: Blocks) -> IntegerWeight:
        weight = _QUANTIZED_TYPES[source.tensor.type].read(blocks)
        if source.tensor.type != "NVFP4":
            return weight
        factors = torch.full((1, weight.outputs), self._outer_factors(source.tensor, source.expert).item())
        return replace(weight, super_groups=len(weight.scales), super_scales=factors.float())

    def _outer_scale(self, tensor: TensorInfo) -> TensorInfo | None:
        """NVFP4's factor for a whole matrix, or for each expert's, is a tensor of its own. It is left out if 1."""
        scale = self._model.tensors.get(f"{tensor.name.removesuffix('.weight')}.scale")
        fits = scale and scale.type in FLOAT_TYPES and math.prod(scale.shape) == math.prod(tensor.shape[:-2])
        return scale if fits and tensor.type == "NVFP4" else None

    def _outer_factors(self, tensor: TensorInfo, expert: int | None) -> Floats:
        if not (scale := self._outer_scale(tensor)):
            return np.ones(1, np.float32)
        factors = self._dequantize(scale).reshape(*tensor.shape[:-2], 1, 1)
        return factors if expert is None else factors[expert]

    def _read_rows(self, source: Stored, outputs: int, span: Span) -> Blocks:
        """Maps a range of the model's rows. They are a view of the file, unless they are stored in another order."""
        tensor = source.tensor
        size = tensor.size if source.expert is None else tensor.size // tensor.shape[0]
        if source.rows is None:
            row_size, (first, stop) = size // outputs, span
        else:
            row_size, wanted = size // tensor.shape[source.expert is not None], np.array(source.rows[slice(*span)])
            first, stop = int(wanted.min()), int(wanted.max()) + 1
        start = tensor.start + (source.expert or 0) * size
        content = self._map(tensor, (start + first * row_size, start + stop * row_size))
        blocks = content.reshape(stop - first, -1, tensor.block[1])
        return blocks if source.rows is None else blocks[wanted - first]

    def _read_floats(self, source: Source) -> Tensor:
        """A float32 copy of a whole tensor."""
        if isinstance(source, Computed):
            values = source.function(*map(self._dequantize, source.tensors))
        else:
            values = self._dequantize(source.tensor, source.expert)
            values = values if source.rows is None else values[list(source.rows)]
            values = values if source.columns is None else values[..., list(source.columns)]
        return torch.from_numpy(np.ascontiguousarray(values, np.float32))

    def _dequantize(self, tensor: TensorInfo, expert: int | None = None) -> Floats:
        own = tensor
        if expert is not None:
            start = tensor.start + expert * tensor.size // tensor.shape[0]
            own = structs.replace(tensor, shape=tensor.shape[1:], start=start)
        values = dequantize(own, self._map(own, (own.start, own.start + own.size)))
        values *= self._outer_factors(tensor, expert)
        return values

    def _map(self, tensor: TensorInfo, span: Span) -> Blocks:
        self._refuse_change(tensor.path)
        return map_bytes(Path(tensor.path), span).numpy()

    def _refuse_change(self, path: str) -> None:
        """Before its first use, a file must still have the header that was recorded. After that, it must stay as is."""
        now, part = stamp(Path(path)), self._parts[path]
        if path not in self._stamps:
            digest = xxh3_128_hexdigest(read_range(Path(path), 0, part.header_size))
            if now is None or (now[0], digest) != (part.size, part.header_digest):
                raise StartupError(f"{path} has changed since Nybble was started. Start it again.")
        if self._stamps.setdefault(path, now) != now:
            raise StartupError(f"{path} changed while it was being read. Start again when it has been written.")


def _spec_of(source: Source, inputs: int, outputs: int) -> WeightSpec:
    kind = source.tensor.type if isinstance(source, Stored) else "F32"
    if isinstance(source, Stored) and kind in _QUANTIZED_TYPES and source.shape[-1] == inputs:
        spec = _QUANTIZED_TYPES[kind].spec(inputs, outputs)
        if kind == "NVFP4":
            spec = structs.replace(spec, super_groups=inputs // spec.group_size)
        if source.columns is None:
            return spec
        if (run := _run_length(source.columns)) % spec.group_size == 0:
            super_groups = spec.super_groups and math.gcd(spec.super_groups, run // spec.group_size)
            return structs.replace(spec, super_groups=super_groups)
    return WeightSpec(inputs=inputs, outputs=outputs, element=FLOAT_TYPES.get(kind, "float32"))


def _run_length(columns: Sequence[int]) -> int:
    """The length of the equal runs of neighbours that an order is made of."""
    starts = np.flatnonzero(np.diff(columns) != 1) + 1
    return math.gcd(len(columns), *starts.tolist())


def _reordered(weight: IntegerWeight, columns: Sequence[int], spec: WeightSpec) -> IntegerWeight:
    """Moves whole groups, so each keeps its scale. A super-block that is torn apart gives its factors to each piece."""
    order = torch.tensor(columns)
    fields: dict[str, Any] = {"codes": as_bytes(weight.codes).T[:, order].T, "super_groups": spec.super_groups}
    for names, stored, now in (
        (("scales", "offsets"), 1, 1),
        (("super_scales", "super_offsets"), weight.super_groups, spec.super_groups),
    ):
        for name in names:
            if (values := getattr(weight, name)) is not None:
                fields[name] = values[order[:: now * spec.group_size] // (stored * spec.group_size)]
    return replace(weight, **fields)
