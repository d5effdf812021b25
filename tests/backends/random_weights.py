"""Random weights in each form."""

import math
from dataclasses import replace
from functools import partial

import torch

from nybble.core.specs import WeightSpec
from nybble.core.weights import Fp8Weight, IntegerWeight


def integer_weight(bits, inputs, outputs, group_size, act_order=False):
    groups = math.ceil(inputs / group_size)
    group_index = torch.arange(inputs) // group_size
    weight = IntegerWeight.from_group_index(
        bits=bits,
        codes=torch.randint(2**bits, (inputs, outputs), dtype=torch.uint8),
        scales=(torch.randn(groups, outputs) / 2**bits).half().float(),
        zeros=torch.randint(2**bits, (groups, outputs), dtype=torch.uint8),
        group_index=group_index[torch.randperm(inputs)] if act_order else group_index,
        group_size=min(group_size, inputs),
    )
    return replace(weight, bias=torch.randn(outputs) if outputs % 2 else None)


def fp8_weight(inputs, outputs, group_size):
    return Fp8Weight(
        values=(50 * torch.randn(outputs, inputs)).to(torch.float8_e4m3fn),
        scales=torch.randn(outputs, math.ceil(inputs / group_size)) / 100,
        group_size=group_size,
        bias=torch.randn(outputs) if outputs % 2 else None,
    )


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def spec_of(weight):
    if isinstance(weight, IntegerWeight):
        return weight.spec
    spec = partial(WeightSpec, inputs=weight.inputs, outputs=weight.outputs)
    if isinstance(weight, Fp8Weight):
        return spec(element="fp8", group_size=weight.group_size)
    return spec(element=str(weight.values.dtype).removeprefix("torch."))
