"""Dummy weights: seeded by their names, and with a variance of 1 / inputs, so that activations keep their size."""

import math
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from nybble.core.specs import WeightSpec
from nybble.core.weights import FloatWeight, Fp8Weight, IntegerWeight, Weight

_SPREAD = 2**19  # A matrix's rows begin within so many values of each other.
_STARTS = 65_521  # The number of places at which its first row may begin.
_SUB_SCALE = 8  # Of a group within a super-block. Every format has room for it.
_EXCEPTION_LISTS = "modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "llm_int8_skip_modules"


def float_patterns(settings: Mapping[str, Any]) -> list[re.Pattern[str]]:
    """Patterns that match the names of the modules which a quantization config says were left in floats."""
    names, patterns = [], []
    for entry in _exceptions(settings):
        kind, _, pattern = entry.partition(":")
        if kind in ("re", "-"):
            with suppress(re.error):
                patterns.append(re.compile(pattern))
        else:
            names.append(re.escape(entry.strip(".")).replace(r"\*", ".*"))
    # A name counts only as whole parts of a module's, so that a router's `mlp.gate` is not taken for `mlp.gate_proj`.
    return [*patterns, re.compile(rf"(.*\.)?({'|'.join(names)})(\.|$)")] if names else patterns


def _exceptions(settings: Mapping[str, Any]) -> Iterator[str]:
    """Names, which may have wildcards, compressed-tensors' patterns after `re:`, and GPTQModel's after `-:`."""
    for key in _EXCEPTION_LISTS:
        if isinstance(listed := settings.get(key), list):
            yield from (entry for entry in listed if isinstance(entry, str))
    if isinstance(dynamic := settings.get("dynamic"), dict):
        yield from (pattern for pattern in dynamic if pattern.startswith("-:"))


class DummyWeights:
    """Makes random weights quickly: the rows of a matrix are overlapping views of one run of random numbers."""

    def __init__(self) -> None:
        self._run = cache(_draw_run)

    def weight(self, module: str, spec: WeightSpec, bias: bool) -> Weight:
        inputs, outputs, seed = spec.inputs, spec.outputs, zlib.crc32(module.encode())
        biases = torch.randn(outputs, generator=torch.Generator().manual_seed(seed)).float() / 10 if bias else None
        rows, columns = (inputs, outputs) if spec.is_integer else (outputs, inputs)
        stride = max(1, min(columns, _SPREAD // rows))
        values = self._run(spec, rows * stride + columns + _STARTS).as_strided(
            (rows, columns), (stride, 1), seed % _STARTS
        )
        if spec.is_float:
            return FloatWeight(values, biases)
        groups = math.ceil(inputs / spec.group_size)
        if spec.element == "fp8":
            scales = torch.tensor(inputs**-0.5, dtype=torch.float32).expand(outputs, groups)
            return Fp8Weight(values=values, scales=scales, group_size=spec.group_size, bias=biases)
        return _integer_weight(spec, values, biases)


def _integer_weight(spec: WeightSpec, codes: Tensor, bias: Tensor | None) -> IntegerWeight:
    """All groups are alike. Any offsets bring the mean to zero."""
    groups, middle = math.ceil(spec.inputs / spec.group_size), 2 ** (spec.bits - 1)
    zero = middle if spec.zero_point is None else spec.zero_point
    values = [value - zero for value in (spec.table or range(2**spec.bits))[1:]]  # Code 0 is never drawn.
    mean = fmean(values) if spec.has_offsets else 0
    scale = 1 / math.sqrt(fmean((value - mean) ** 2 for value in values) * spec.inputs)

    def filled(rows: int, value: float, dtype: str) -> Tensor:
        return torch.tensor(value, dtype=getattr(torch, dtype)).expand(rows, spec.outputs)

    fields: dict[str, Any] = {}
    for name, exact in [("scales", scale), ("offsets", -mean * scale)][: 1 + spec.has_offsets]:
        value = float(torch.tensor(exact).half())
        fields[name] = filled(groups, _SUB_SCALE if spec.super_groups else value, spec.scale_type)
        if spec.super_groups:
            fields[f"super_{name}"] = filled(math.ceil(groups / spec.super_groups), value / _SUB_SCALE, "float32")
    return IntegerWeight(
        bits=spec.bits,
        codes=codes,
        zeros=filled(groups, middle, "uint8") if spec.zero_point is None else zero,
        group_size=spec.group_size,
        table=spec.table,
        super_groups=spec.super_groups,
        bias=bias,
        **fields,
    )


def _draw_run(spec: WeightSpec, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    if spec.is_integer:
        return torch.randint(1, 2**spec.bits, (length,), generator=generator, dtype=torch.uint8)
    run = torch.randn(length, generator=generator, dtype=torch.float32)
    if spec.is_float:
        return (run / math.sqrt(spec.inputs)).to(getattr(torch, spec.element))
    return run.to(torch.float8_e4m3fn)
