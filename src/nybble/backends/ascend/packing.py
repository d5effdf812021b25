"""Converts a weight of any form to the smallest that the vendor's products take. No code is ever rounded.

What is rounded, to the activations' type, is each group's scale and float offset, or where no integer form fits, each
weight.
"""

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from nybble.backends.ascend import limits
from nybble.backends.ascend.linear import MOST_OUTPUTS, FloatMatrix, IntegerMatrix, NpuMatrix, OutputSlice, RowOrder
from nybble.core.codes import as_bytes, pack_nibbles
from nybble.core.errors import StartupError
from nybble.core.specs import WeightSpec
from nybble.core.weights import NO_INPUT, FloatWeight, IntegerWeight, Weight

_DEQUANTIZED_OUTPUTS = 1024  # At a time, so that the host never holds a head in float32.
_LARGEST_OFFSET = 2**15  # In steps of a code. Float16 ends at twice that.


def pack(weight: Weight, kernel: str, dtype: torch.dtype, device: torch.device) -> NpuMatrix:
    """Puts a weight on the NPU. `dtype` is that of the activations."""
    if isinstance(weight, IntegerWeight):
        spec = replace(weight.spec, scattered=weight.order is not None)
        if limits.stays_quantized(spec):
            is_w8a8 = kernel == "w8a8" and limits.takes_int8_activations(spec)
            return _pack_integers(weight, spec, dtype, device, is_w8a8=is_w8a8)
    result_type = torch.float32 if kernel.endswith("a32") else dtype
    values = weight.values.to(dtype).contiguous() if isinstance(weight, FloatWeight) else _dequantize(weight, dtype)
    return FloatMatrix(
        spec=WeightSpec(inputs=weight.inputs, outputs=weight.outputs, element="float16"),
        values=values.to(device),
        bias=None if weight.bias is None else weight.bias.to(device, result_type),
        result_type=result_type,
    )


def _dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    values = torch.empty(weight.outputs, weight.inputs, dtype=dtype)
    for start in range(0, weight.outputs, _DEQUANTIZED_OUTPUTS):
        stop = min(start + _DEQUANTIZED_OUTPUTS, weight.outputs)
        values[start:stop] = _rounded(weight.cut_outputs((start, stop)).dequantize(), dtype)
    return values


def _pack_integers(
    weight: IntegerWeight, spec: WeightSpec, dtype: torch.dtype, device: torch.device, *, is_w8a8: bool
) -> IntegerMatrix:
    shape, weight = limits.integer_shape(spec), weight.with_float_scales()
    if shape.inputs != spec.inputs:
        weight = weight.pad_groups(shape.group_size)

    def piece(part: IntegerWeight) -> OutputSlice:
        codes, scales, offsets = _signed_form(part, torch.float32 if is_w8a8 else dtype)
        bias = None if part.bias is None else part.bias.to(dtype if dtype == torch.float16 else torch.float32)

        def padded(x: Tensor) -> Tensor:
            return functional.pad(x, (0, -part.outputs % 8)).contiguous()

        codes = padded(codes) if limits.stored_bits(spec) == 8 else pack_nibbles(padded(codes).view(torch.uint8) & 15)
        return OutputSlice(
            codes.to(device),
            padded(scales).to(device),
            None if is_w8a8 else padded(offsets).to(device),
            None if bias is None else padded(bias).to(device),
        )

    spans = [(start, min(start + MOST_OUTPUTS, spec.outputs)) for start in range(0, spec.outputs, MOST_OUTPUTS)]
    order = None
    if weight.order is not None:
        inputs = weight.order.where(weight.order != NO_INPUT, weight.inputs)
        order = RowOrder(inputs.to(device), inputs.argsort()[: weight.inputs].int().to(device))
    pieces = [piece(weight.cut_outputs(span)) for span in spans]
    return IntegerMatrix(spec=spec, pieces=pieces, group_size=shape.group_size, order=order)


def _signed_form(weight: IntegerWeight, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Returns int8 codes, and the scales and offsets for which the weights are (codes + offsets) * scales."""
    codes, middle = as_bytes(weight.codes), 0 if weight.table else 2 ** (weight.bits - 1)
    if weight.table:
        signed = torch.tensor(weight.table).to(torch.int8)[codes.int()]
    else:
        signed = (codes - middle).view(torch.int8)
    scales, steps = _rounded(weight.scales, dtype), middle - weight.zero_points().float()
    if weight.offsets is None:
        return signed, scales, steps.to(dtype)
    # The operators count an offset in steps, which fails for a group whose scale is zero or nearly so. That group's
    # weights are all equal, to the precision of the type, so it becomes (0 + 1) * its middle value.
    centers = steps * weight.scales + weight.offsets
    steps = centers / scales
    is_flat = ~(steps.abs() <= _LARGEST_OFFSET) & weight.scales.isfinite()
    signed.masked_fill_(is_flat[torch.arange(len(signed)) // weight.group_size], 0)
    return signed, _rounded(centers, dtype).where(is_flat, scales), steps.masked_fill_(is_flat, 1).to(dtype)


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = values.to(dtype)
    if rounded.isinf().any() and values.isfinite().all():
        raise StartupError("A quantized weight or its scale is too large for float16. Use --dtype bfloat16.")
    return rounded
