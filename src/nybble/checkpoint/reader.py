"""A checkpoint, as the rest of the engine sees it: modules to describe from headers, and then to read."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from nybble.checkpoint.dummy import DummyCheckpoint
from nybble.checkpoint.formats import Format, detect_format
from nybble.checkpoint.formats.base import IntegerFormat
from nybble.checkpoint.tensors import FLOATS, MISMATCH_REMEDY, Shape, Tensors
from nybble.core.errors import StartupError
from nybble.core.plan import WeightSpec
from nybble.core.weights import FloatWeight, Weight

# The tensor by which each kind of quantized module is known when the config names another kind, or none.
QUANTIZED_KINDS = {"qweight": "AWQ or GPTQ", "weight_packed": "compressed-tensors", "weight_scale_inv": "FP8"}
# Buffers that old versions of transformers saved, and that follow from the config.
LEFTOVERS = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")

# For a prefix of the model's own names, the ways that files spell it. The first that a file uses counts.
Prefixes = Mapping[str, Sequence[str]]


class Checkpoint(Protocol):
    folder: Path
    format: Format

    def has(self, module: str) -> bool:
        """Whether a weight is stored for the module, in any form."""

    def describe_linear(self, module: str, inputs: int | Shape, outputs: int, bias: bool) -> WeightSpec:
        """Checks the module's tensors by their headers. `bias` says that the model needs one.

        A convolution's inputs have a shape, and are flattened.
        """

    def read_linear(self, module: str, inputs: int | Shape, outputs: int, bias: bool) -> Weight:
        """Float values are a view of the file. A quantized module keeps a non-zero bias, even one not asked for."""

    def describe_vector(self, name: str, size: int) -> None: ...

    def read_vector(self, name: str, size: int) -> Tensor:
        """Returns float32."""

    def refuse_surplus(self, left_out: Iterable[str] = ()) -> None:
        """Refuses tensors that nothing has described, unless their names begin with one of `left_out`."""


def open_checkpoint(
    folder: Path, config: dict[str, Any], *, dummy: bool, prefixes: Prefixes | None = None
) -> Checkpoint:
    weight_format = detect_format(folder, config)
    if dummy:
        return DummyCheckpoint(folder, weight_format, config)
    return StoredCheckpoint(folder, weight_format, prefixes or {})


class StoredCheckpoint:
    def __init__(self, folder: Path, weight_format: Format, prefixes: Prefixes) -> None:
        self.folder, self.format = folder, weight_format
        self._tensors = Tensors(folder)
        self._prefixes = {
            own: next(filter(self._tensors.has_under, spellings), spellings[-1]) for own, spellings in prefixes.items()
        }

    def has(self, module: str) -> bool:
        return any(f"{self._stored(module)}.{part}" in self._tensors for part in ("weight", *QUANTIZED_KINDS))

    def describe_linear(self, module: str, inputs: int | Shape, outputs: int, bias: bool) -> WeightSpec:
        module, shape = self._stored(module), (inputs,) if isinstance(inputs, int) else inputs
        if integer_format := self._integer_format(module):
            spec = integer_format.describe(self._tensors, module, math.prod(shape), outputs)
        else:
            header = self._tensors.expect(f"{module}.weight", FLOATS, (outputs, *shape))
            spec = WeightSpec(inputs=math.prod(shape), outputs=outputs, element=FLOATS[header.dtype])
        if bias or self._has_quantizers_bias(module, spec):
            self._tensors.expect(f"{module}.bias", FLOATS, (outputs,))
        return spec

    def read_linear(self, module: str, inputs: int | Shape, outputs: int, bias: bool) -> Weight:
        spec, module = self.describe_linear(module, inputs, outputs, bias), self._stored(module)
        weight: Weight
        if integer_format := self._integer_format(module):
            weight = integer_format.read(self._tensors, module, spec)
        else:
            weight = FloatWeight(self._tensors.read(f"{module}.weight").flatten(1))
        if bias or self._has_quantizers_bias(module, spec):
            values = self._tensors.read_floats(f"{module}.bias")
            if bias or values.any():
                return replace(weight, bias=values)
        return weight

    def describe_vector(self, name: str, size: int) -> None:
        self._tensors.expect(self._stored(name), FLOATS, (size,))

    def read_vector(self, name: str, size: int) -> Tensor:
        self.describe_vector(name, size)
        return self._tensors.read_floats(self._stored(name))

    def refuse_surplus(self, left_out: Iterable[str] = ()) -> None:
        unwanted = tuple(map(self._stored, left_out))
        surplus = [
            header
            for header in self._tensors.unexpected()
            if not header.name.endswith(LEFTOVERS) and not header.name.startswith(unwanted)
        ]
        if surplus:
            others = f", nor for {len(surplus) - 1} more" if len(surplus) > 1 else ""
            raise StartupError(f"The model has no place for tensor {surplus[0]}{others}. {MISMATCH_REMEDY}")

    def _stored(self, name: str) -> str:
        for own, stored in self._prefixes.items():
            if name.startswith(own):
                return stored + name.removeprefix(own)
        return name

    def _has_quantizers_bias(self, module: str, spec: WeightSpec) -> bool:
        """AutoGPTQ gives every layer that it quantizes a bias, all zeros where the model has none."""
        return spec.is_integer and f"{module}.bias" in self._tensors

    def _integer_format(self, module: str) -> IntegerFormat | None:
        """The tensors say whether a module is quantized: a config's list of exceptions is unreliable."""
        if isinstance(self.format, IntegerFormat) and any(
            f"{module}.{mark}" in self._tensors for mark in self.format.marks
        ):
            return self.format
        for part, kind in QUANTIZED_KINDS.items():
            if (name := f"{module}.{part}") in self._tensors:
                raise StartupError(
                    f"Tensor {self._tensors.header(name)} is stored as {kind}, but the config describes "
                    f"{self.format.name} weights. Restore the quantization_config that was published in config.json."
                )
        return None
