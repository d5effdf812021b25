"""Lays weights out for the kernels, on the GPU, as `layout.py` describes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble.backends.cuda import layout
from nybble.backends.cuda.layout import FLOATS, PANEL, STEP, PackedForm
from nybble.core.codes import as_bytes
from nybble.core.specs import WeightSpec
from nybble.core.weights import FloatWeight, Fp8Weight, IntegerWeight, Weight

_CODES_AT_ONCE = 1 << 25  # Large temporaries would leave holes between the weights.
_FP8_NAN = 0x7F
_TENSORS = "values", "high_bits", "headers", "supers", "order", "bias"


@dataclass(frozen=True, kw_only=True)
class Matrices:
    """One weight, or a stack of experts' weights of one kind. Each tensor's first axis counts them."""

    form: PackedForm
    inputs: int  # After any gathering by `order`.
    outputs: int
    values: Tensor  # [count, outputs, inputs] of floats, or else [count, panels, steps, 64, a step's low plane]
    high_bits: Tensor | None = None  # [count, panels, steps, 64, a step's high plane]
    headers: Tensor | None = None  # [count, panels, steps, 64, header_words]
    supers: Tensor | None = None  # [count, panels, steps / super_steps, 64, super_words]
    order: Tensor | None = None  # [count, inputs]
    padding: int = 0  # The entries of `order` that name no input.
    bias: Tensor | None = None  # [count, outputs], in the results' type
    result_type: torch.dtype

    @property
    def parts(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """What a kernel reads the weights from."""
        return self.values, self.high_bits, self.headers, self.supers

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts if part is not None)

    @property
    def kind(self) -> object:
        """Equal for weights that can be stacked."""
        tensors = (getattr(self, name) for name in _TENSORS)
        return self.form, self.inputs, self.outputs, *(x if x is None else (x.shape[1:], x.dtype) for x in tensors)


def pack(weight: Weight, kernel: str, dtype: torch.dtype, device: torch.device) -> Matrices:
    """`dtype` is that of the activations."""
    result_type = torch.float32 if kernel.endswith("a32") else dtype
    bias = None if weight.bias is None else weight.bias.to(device, result_type)[None]
    inputs, outputs = weight.inputs, weight.outputs
    if isinstance(weight, FloatWeight):
        values = weight.values.to(device, None if dtype == torch.float32 else dtype).contiguous()[None]
        return replace(float_stack(values), bias=bias, result_type=result_type)
    if isinstance(weight, Fp8Weight):
        form = layout.packed_form(
            WeightSpec(inputs=inputs, outputs=outputs, element="fp8", group_size=weight.group_size)
        )
        form, weight = replace(form, kind="native") if kernel == "fp8a8" else form, _as_codes(weight)
    else:
        form = layout.packed_form(weight.spec)
    size = layout.padded_group_size(weight.group_size, len(weight.codes))
    if size != weight.group_size and len(weight.scales) > 1:
        weight = weight.pad_groups(size)
    values, *high_bits = _pack_codes(as_bytes(weight.codes), form, device)
    return Matrices(
        form=form,
        inputs=len(weight.codes),
        outputs=outputs,
        values=values,
        high_bits=high_bits[0] if high_bits else None,
        headers=_pack_headers(weight, form, size, device),
        supers=_pack_supers(weight, form, size, device),
        order=None if weight.order is None else weight.order.to(device)[None],
        padding=len(weight.codes) - inputs,
        bias=bias,
        result_type=result_type,
    )


def float_stack(values: Tensor) -> Matrices:
    """From [count, outputs, inputs], which is on the GPU already."""
    _, outputs, inputs = values.shape
    return Matrices(form=FLOATS, inputs=inputs, outputs=outputs, values=values.contiguous(), result_type=values.dtype)


def stack(alike: Sequence[Matrices]) -> Matrices:
    names = [name for name in _TENSORS if getattr(alike[0], name) is not None]
    tensors: dict[str, Any] = {name: torch.cat([getattr(each, name) for each in alike]) for name in names}
    return replace(alike[0], **tensors)


def _as_codes(weight: Fp8Weight) -> IntegerWeight:
    """So that groups are padded and laid out once. Widening makes a number of NaN, so the scales carry that."""
    codes = weight.values.view(torch.uint8)
    is_damaged = (codes & _FP8_NAN).amax(1, keepdim=True) == _FP8_NAN
    scales = weight.scales.masked_fill(is_damaged, math.nan).T
    return IntegerWeight(bits=8, codes=codes.T, scales=scales, zeros=0, group_size=weight.group_size)


def _pack_codes(codes: Tensor, form: PackedForm, device: torch.device) -> list[Tensor]:
    """Returns each plane in the order in which the tensor cores' threads take it, so no code has to change hands.

    Of every 8 inputs, each of 4 threads takes a pair, and a thread's words are neighbours. A pair lies at the same bits
    of the two halves of a 32-bit word, or if it is looked up in a table, in one byte.
    """
    steps, panels = math.ceil(len(codes) / STEP), math.ceil(codes.shape[1] / PANEL)
    widths = [bits for bits in (form.low_bits, form.high_bits) if bits]
    planes = [torch.empty(panels, steps, PANEL, STEP * bits // 8, dtype=torch.uint8, device=device) for bits in widths]
    at_once, halves = max(1, _CODES_AT_ONCE // (STEP * panels * PANEL)), 1 if form.table else 2
    for first in range(0, steps, at_once):
        whole = _padded(codes[first * STEP : (first + at_once) * STEP].to(device), STEP)
        fields = [whole & 2**form.low_bits - 1, whole >> form.low_bits] if form.high_bits else [whole]
        for plane, bits, field in zip(planes, widths, fields, strict=True):
            some, *others = field.unflatten(0, (-1, 8 // bits, 1 if form.table else 8)).unbind(1)
            for place, other in enumerate(others, 1):
                some = some | other << place * bits
            some = some.reshape(-1, plane.shape[3], panels, PANEL)
            if form.kind != "native":  # From (word, byte of the half, thread, half) to (thread, word, half, byte).
                some = some.unflatten(1, (-1, 4 // halves, 4, halves)).permute(0, 3, 1, 4, 2, 5, 6)
            target = plane[:, first : first + at_once].permute(1, 3, 0, 2)
            target.unflatten(1, some.shape[1:-2]).copy_(some)
    return [plane.view(torch.float8_e4m3fn if form.kind == "native" else torch.int32)[None] for plane in planes]


def _pack_headers(weight: IntegerWeight, form: PackedForm, size: int, device: torch.device) -> Tensor:
    """`size` is that of the weight's groups, with their padding."""
    scales = weight.scales.to(device, getattr(torch, form.scale_type))
    offsets = None if weight.offsets is None else weight.offsets.to(device, scales.dtype)
    if not form.super_size:
        scales = scales * 2**form.exponent
    if isinstance(weight.zeros, Tensor):  # Rounding the bits of a NaN could make a number of it.
        bits = scales.nan_to_num(math.inf, math.inf, math.inf).view(torch.int32)
        scales = ((bits + 0x80) & -0x100 | weight.zeros.to(device)).view(torch.float32)
    return _by_steps(scales, offsets, len(weight.codes), size, STEP // form.groups)


def _pack_supers(weight: IntegerWeight, form: PackedForm, size: int, device: torch.device) -> Tensor | None:
    if weight.super_scales is None:
        return None
    scales = weight.super_scales.to(device) * 2**form.exponent
    offsets = None if weight.super_offsets is None else weight.super_offsets.to(device)
    return _by_steps(scales, offsets, len(weight.codes), weight.super_groups * size, form.super_size)


def _by_steps(scales: Tensor, offsets: Tensor | None, inputs: int, old_size: int, size: int) -> Tensor:
    """Takes a row for each `old_size` inputs. Returns words with a scale, and then any offset, for each `size`."""
    rows, per_step = torch.arange(0, inputs, size, device=scales.device) // old_size, max(1, STEP // size)
    fields = torch.stack([_padded(x[rows], per_step) for x in (scales, offsets) if x is not None], 2)
    by_step = fields.view(-1, per_step, fields.shape[1] // PANEL, PANEL, fields.shape[2]).permute(2, 0, 3, 1, 4)
    return by_step.flatten().view(torch.int32).view(1, *by_step.shape[:3], -1)


def _padded(x: Tensor, rows: int) -> Tensor:
    """With zeros, to a multiple of `rows` and to whole panels."""
    return pad(x, (0, -x.shape[1] % PANEL, 0, -len(x) % rows))
