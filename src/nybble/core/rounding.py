"""Quantizing at load: each weight is rounded to the nearest step of its group's range."""

import math
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import pad

from nybble.core.weights import FloatWeight, Fp8Weight, IntegerWeight

_VALUES_AT_ONCE = 1 << 18  # A slice and its temporaries stay in the processor's cache.


def round_to_integers(weight: FloatWeight | Fp8Weight, bits: int, group_size: int, threads: int = 1) -> IntegerWeight:
    """Each thread takes whole slices. PyTorch's own would meet after every operation, which a busy host makes slow."""
    groups, top = math.ceil(weight.inputs / group_size), 2**bits - 1
    codes = torch.empty(weight.inputs, weight.outputs, dtype=torch.uint8)
    scales = torch.empty(groups, weight.outputs, dtype=torch.float32)
    zeros = torch.empty(groups, weight.outputs, dtype=torch.uint8)
    step = max(64, _VALUES_AT_ONCE // weight.inputs)

    def round_slice(start: int) -> None:
        part = slice(start, start + step)
        values = weight.cut_outputs((start, start + step)).dequantize()
        values = pad(values, (0, -weight.inputs % group_size)).unflatten(1, (groups, group_size))
        # The range includes zero, so that the zero point is one of the codes.
        low, high = values.amin(2, keepdim=True).clamp_(max=0), values.amax(2, keepdim=True).clamp_(min=0)
        scale = ((high - low) / top).clamp_(min=1e-30)
        zero = (-low / scale).round_()
        rounded = (values / scale).round_().add_(zero).clamp_(0, top).to(torch.uint8)
        codes[:, part] = rounded.flatten(1)[:, : weight.inputs].T
        scales[:, part], zeros[:, part] = scale.squeeze(2).T, zero.squeeze(2).T

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(round_slice, range(0, weight.outputs, step)))
    return IntegerWeight(bits=bits, codes=codes, scales=scales, zeros=zeros, group_size=group_size, bias=weight.bias)
