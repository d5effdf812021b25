"""The kinds of rule that operators share."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)


class ContractError(RuntimeError):
    """A call that the vendor's documentation forbids, or that the stand-in does not implement."""


class BrokenRule(Exception):
    """Becomes a ContractError once the operator's name is put in front."""

    def __init__(self, argument, rule):
        super().__init__(f"{argument}: {rule}")


def require(holds, argument, rule):
    if not holds:
        raise BrokenRule(argument, rule)


def one_of(argument, value, allowed, what="must be"):
    if value not in allowed:
        raise BrokenRule(argument, f"{what} {' or '.join(map(repr, allowed))}, not {value!r}")


def within(argument, what, value, lowest, highest):
    if not lowest <= value <= highest:
        raise BrokenRule(argument, f"{what} must be in {lowest}..{highest}, not {value}")


def multiple(argument, what, value, factor):
    if value % factor:
        raise BrokenRule(argument, f"{what} must be a multiple of {factor}, not {value}")


def dtype(argument, tensor, *allowed):
    one_of(argument, tensor.dtype, allowed, "type must be")


def rank(argument, tensor, *allowed):
    one_of(argument, tensor.dim(), allowed, "rank must be")


def shape(argument, tensor, *allowed):
    one_of(argument, list(tensor.shape), [list(sizes) for sizes in allowed], "shape must be")


def contiguous(argument, tensor):
    require(tensor.is_contiguous(), argument, "must be contiguous")


def contiguous_or_transposed(argument, tensor):
    dense = tensor.is_contiguous() or (tensor.dim() > 1 and tensor.mT.is_contiguous())
    require(dense, argument, "must be contiguous, or the transpose of a contiguous tensor")


def not_empty(argument, tensor):
    require(tensor.numel(), argument, "must not be empty")


def values_within(argument, tensor, lowest, highest):
    if tensor.numel():
        for extreme in torch.aminmax(tensor):
            within(argument, "values", extreme.item(), lowest, highest)


def unique(argument, tensor):
    require(len(set(tensor.tolist())) == len(tensor), argument, "values must be unique")


def undefined(like, sizes, dtype=None):
    """Stands for memory that the operator need not write, so that a caller who reads it finds out."""
    return like.new_full(sizes, torch.nan, dtype=dtype)
