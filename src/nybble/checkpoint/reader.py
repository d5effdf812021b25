"""A checkpoint, as the rest of the engine sees it: modules to describe from headers, and then to read."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from nybble.checkpoint.dummy import DummyCheckpoint
from nybble.checkpoint.formats import Format, detect_format
from nybble.checkpoint.formats.base import IntegerFormat
from nybble.checkpoint.tensors import FLOATS, MISMATCH_REMEDY, Tensors
from nybble.core.errors import StartupError
from nybble.core.plan import WeightSpec
from nybble.core.weights import FloatWeight, Weight

# The tensor by which each kind of quantized module is known when the config names another kind, or none.
QUANTIZED_KINDS = {"qweight": "AWQ or GPTQ", "weight_packed": "compressed-tensors", "weight_scale_inv": "FP8"}
# Buffers that old versions of transformers saved, and that follow from the config.
LEFTOVERS = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")


class Checkpoint(Protocol):
    format: Format

    def has(self, module: str) -> bool:
        """Whether a weight is stored for the module, in any form."""

    def describe_linear(self, module: str, inputs: int, outputs: int, bias: bool) -> WeightSpec:
        """Checks the module's tensors by their headers. `bias` says that the model needs one."""

    def read_linear(self, module: str, inputs: int, outputs: int, bias: bool) -> Weight:
        """Float values are a view of the file. A quantized module keeps a non-zero bias, even one not asked for."""

    def describe_vector(self, name: str, size: int) -> None: ...

    def read_vector(self, name: str, size: int) -> Tensor:
        """Returns float32."""

    def refuse_surplus(self) -> None:
        """Refuses tensors that nothing has described."""


def open_checkpoint(folder: Path, config: dict[str, Any], *, dummy: bool) -> Checkpoint:
    weight_format = detect_format(folder, config)
    return DummyCheckpoint(weight_format, config) if dummy else StoredCheckpoint(weight_format, Tensors(folder))


class StoredCheckpoint:
    def __init__(self, weight_format: Format, tensors: Tensors) -> None:
        self.format = weight_format
        self._tensors = tensors

    def has(self, module: str) -> bool:
        return any(f"{module}.{part}" in self._tensors for part in ("weight", *QUANTIZED_KINDS))

    def describe_linear(self, module: str, inputs: int, outputs: int, bias: bool) -> WeightSpec:
        if integer_format := self._integer_format(module):
            spec = integer_format.describe(self._tensors, module, inputs, outputs)
        else:
            header = self._tensors.expect(f"{module}.weight", FLOATS, (outputs, inputs))
            spec = WeightSpec(inputs=inputs, outputs=outputs, element=FLOATS[header.dtype])
        if bias or self._has_quantizers_bias(module, spec):
            self.describe_vector(f"{module}.bias", outputs)
        return spec

    def read_linear(self, module: str, inputs: int, outputs: int, bias: bool) -> Weight:
        spec = self.describe_linear(module, inputs, outputs, bias)
        weight: Weight
        if integer_format := self._integer_format(module):
            weight = integer_format.read(self._tensors, module, spec)
        else:
            weight = FloatWeight(self._tensors.read(f"{module}.weight"))
        if bias or self._has_quantizers_bias(module, spec):
            values = self.read_vector(f"{module}.bias", outputs)
            if bias or values.any():
                return replace(weight, bias=values)
        return weight

    def describe_vector(self, name: str, size: int) -> None:
        self._tensors.expect(name, FLOATS, (size,))

    def read_vector(self, name: str, size: int) -> Tensor:
        self.describe_vector(name, size)
        return self._tensors.read(name).to(torch.float32, copy=True)  # A copy, so that the file need not stay mapped.

    def refuse_surplus(self) -> None:
        surplus = [header for header in self._tensors.unexpected() if not header.name.endswith(LEFTOVERS)]
        if surplus:
            others = f", nor for {len(surplus) - 1} more" if len(surplus) > 1 else ""
            raise StartupError(f"The model has no place for tensor {surplus[0]}{others}. {MISMATCH_REMEDY}")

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
