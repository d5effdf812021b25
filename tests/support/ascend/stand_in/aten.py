"""Refuses plain PyTorch calls that the CPU takes and an Atlas A2 does not."""

import torch
from torch.overrides import TorchFunctionMode

from tests.support.ascend.stand_in.rules import ContractError

# Casts, copies and views are left out, since they may be the host's work on a checkpoint.
ARITHMETIC = frozenset(
    {"add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "rdiv", "idiv", "pow", "neg", "abs"}
    | {"truediv", "rtruediv", "itruediv", "clamp", "sum", "mean", "max", "min", "amax", "amin", "softmax"}
    | {"matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "linear", "einsum", "scaled_mm", "scaled_mm_v2"}
    | {"scaled_dot_product_attention"}
)


class StrictAten(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if name in ARITHMETIC and _has_float8((*args, *kwargs.values())):
            raise ContractError(f"{name}: operands: an A2 has no float8 arithmetic")
        if name == "scaled_dot_product_attention":
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            # Recent versions of torch_npu work around this, older ones hand the mask straight to CANN.
            if mask is not None and mask.dim() not in (2, 4):
                raise ContractError(f"{name}: attn_mask: rank must be 2 or 4, not {mask.dim()}")
        return func(*args, **kwargs)


def strict_aten():
    """A context in which such calls, on this thread, raise ContractError."""
    return StrictAten()


def _has_float8(value):
    if isinstance(value, list | tuple):
        return any(map(_has_float8, value))
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.element_size() == 1
