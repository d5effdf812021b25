"""Made-up weights in the form that the config names, for measuring a model without downloading it."""

import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from nybble.checkpoint.formats.base import Format, QuantizedFormat
from nybble.checkpoint.headers import Shape
from nybble.core.plan import FloatType, Part, WeightSpec
from nybble.core.weights import FloatWeight, Fp8Weight, IntegerWeight, Weight, cut

# Drawing a billion numbers takes many seconds, so a short run is repeated. Its length is prime, so that rows differ.
RUN_LENGTH = 262_147


class DummyCheckpoint:
    """Every matrix has entries of variance 1 / inputs, and so keeps the size of what passes through it."""

    def __init__(self, folder: Path, weight_format: Format, config: dict[str, Any]) -> None:
        self.folder, self.format = folder, weight_format
        declared = config.get("dtype") or config.get("torch_dtype")
        self._float_type: FloatType = next((name for name in get_args(FloatType) if name == declared), "bfloat16")

    def has(self, module: str) -> bool:
        return False

    def describe_linear(self, module: str, inputs: int | Shape, outputs: int, bias: bool) -> WeightSpec:
        inputs = inputs if isinstance(inputs, int) else math.prod(inputs)
        is_projection = module.startswith("model.layers.") and "_proj" in module  # Not a router.
        if isinstance(self.format, QuantizedFormat) and is_projection:
            return self.format.usual_spec(inputs, outputs)
        return WeightSpec(inputs=inputs, outputs=outputs, element=self._float_type)

    def read_linear(
        self, module: str, inputs: int | Shape, outputs: int, bias: bool, part: Part | None = None
    ) -> Weight:
        whole = self._make_up(module, self.describe_linear(module, inputs, outputs, bias), bias)
        weight = cut(whole, part) if part else whole
        if isinstance(weight, FloatWeight) and weight.outputs < outputs:
            return FloatWeight(weight.values.clone(), weight.bias)  # A view would keep the whole alive.
        return weight

    @staticmethod
    def _make_up(module: str, spec: WeightSpec, bias: bool) -> Weight:
        inputs, outputs = spec.inputs, spec.outputs
        generator = torch.Generator().manual_seed(zlib.crc32(module.encode()))
        biases = torch.randn(outputs, generator=generator).float() / 10 if bias else None
        if spec.is_float:
            run = torch.randn(RUN_LENGTH, generator=generator) / math.sqrt(inputs)
            return FloatWeight(_repeated(run.to(getattr(torch, spec.element)), outputs, inputs), biases)
        groups = math.ceil(inputs / spec.group_size)
        if spec.element == "fp8":
            run = torch.randn(RUN_LENGTH, generator=generator).to(torch.float8_e4m3fn)
            values, scales = _repeated(run, outputs, inputs), torch.full((outputs, groups), inputs**-0.5).float()
            return Fp8Weight(values=values, scales=scales, group_size=spec.group_size, bias=biases)
        middle = 2 ** (spec.bits - 1)
        run = torch.randint(1, 2 * middle, (RUN_LENGTH,), generator=generator, dtype=torch.uint8)
        deviation = middle / math.sqrt(3)  # Of codes spread evenly about the middle.
        return IntegerWeight(
            bits=spec.bits,
            codes=_repeated(run, inputs, outputs),
            scales=torch.full((groups, outputs), 1 / (deviation * math.sqrt(inputs))).half().float(),
            zeros=torch.full((groups, outputs), middle, dtype=torch.uint8),
            group_size=spec.group_size,
            bias=biases,
        )

    def describe_vector(self, name: str, size: int) -> None:
        """Any vector can be made up."""

    def read_vector(self, name: str, size: int) -> Tensor:
        return torch.ones(size, dtype=torch.float32)

    def refuse_surplus(self, left_out: Iterable[str] = ()) -> None:
        """Nothing is stored, so nothing is left over."""


def _repeated(run: Tensor, rows: int, columns: int) -> Tensor:
    """Copies bytes with NumPy, which has no bfloat16 but fills a large array faster than PyTorch."""
    content = np.resize(run.view(torch.uint8).numpy(), rows * columns * run.element_size())
    return torch.from_numpy(content).view(run.dtype).view(rows, columns)
