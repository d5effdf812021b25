"""Shows that outside attention a model computes each token alone, from its id and its position.

Only then may the tokens of many requests be packed into one step. Two traces of different lengths are compared: the
axis that differs is a tensor's token axis, and an operation that reaches along it mixes tokens.
"""

import math
from typing import Any

import torch

from nybble.models.fallback.graph import (
    Node,
    PerToken,
    UnsupportedError,
    ancestors,
    evaluate,
    random_weight,
    weights_of,
)
from nybble.models.fallback.tracer import Trace

_FILLS = {"ones", "zeros", "empty", "full", "expand", "repeat", "new_ones", "new_zeros", "new_empty", "new_full"}
_PERMUTATIONS = {"transpose", "permute", "movedim", "t", "mT", "swapaxes", "numpy_T"}
_AS_STORED = {"weight", "constant", "to", *_PERMUTATIONS}
_MIXING = {"conv1d", "convolution", "avg_pool1d", "max_pool1d", "unfold", "as_strided", "tril", "triu", "group_norm"}
_ALONG_LAST_AXIS = {"layer_norm", "rms_norm", "linear"}


class LengthError(UnsupportedError):
    def __init__(self, node: Node) -> None:
        super().__init__(f"what {node.place} computes depends on the prompt's length")


def find_token_axes(long: Trace, short: Trace) -> None:
    """Fills in the `kind`, `axis` and `width` of the long trace's nodes, and marks the sizes that count tokens."""
    comparison, twins = _Comparison(long.tokens, short.tokens), dict(zip(long.outputs, short.outputs, strict=True))
    for node in reversed(ancestors(long.outputs)):
        if node in twins and comparison.classify(node, twins[node]) == "tokenwise":
            twins.update(zip(node.inputs, twins[node].inputs, strict=True))


class _Comparison:
    def __init__(self, long: int, short: int) -> None:
        self._long, self._short = long, short
        self._merged: dict[int, tuple[Any, ...]] = {}  # By the short trace's. One call's results keep sharing them.

    def classify(self, node: Node, twin: Node) -> str:
        if node.shape == twin.shape and not node.reads_tokens:
            self._compare_values(node, twin)
            return node.kind
        if (axis := self._axis(node, twin)) is None:
            raise _mixing(node, self._first_without_axis(node, twin))
        node.axis, node.width = axis, math.prod(node.shape) // self._long
        is_alike = node.op == twin.op and len(node.inputs) == len(twin.inputs)
        if node.name == "arange" and list(node.args) in ([self._long], [0, self._long], [0, self._long, 1]):
            node.kind = "positions"
        elif is_alike and self._keeps_tokens_apart(node, twin) and self._merge_arguments(node, twin):
            node.kind = "tokenwise"
        elif node.reads_tokens:
            raise _mixing(node, node) if is_alike else LengthError(node)
        else:
            node.kind = "table"
            self._compare_values(node, twin)
        return node.kind

    def _axis(self, node: Node, twin: Node) -> int | None:
        """The one axis whose size is a multiple of the tokens, while the others are fixed."""
        if len(node.shape) != len(twin.shape):
            return None
        axes = [axis for axis, size in enumerate(node.shape) if size != twin.shape[axis]]
        return axes[0] if len(axes) == 1 and self._each(node.shape[axes[0]], twin.shape[axes[0]]) else None

    def _first_without_axis(self, node: Node, twin: Node) -> Node:
        """Follows a tensor that has no token axis back to the operation that lost it."""
        for each, other in zip(node.inputs, twin.inputs, strict=False):
            if each.reads_tokens and self._axis(each, other) is None:
                return self._first_without_axis(each, other)
        return node

    def _each(self, long: int, short: int) -> int:
        each = short // self._short
        return each if (long, short) == (each * self._long, each * self._short) else 0

    def _keeps_tokens_apart(self, node: Node, twin: Node) -> bool:
        axes = {each: self._axis(each, other) for each, other in zip(node.inputs, twin.inputs, strict=True)}
        varying = [each for each, other in zip(node.inputs, twin.inputs, strict=True) if each.shape != other.shape]
        if any(axes[each] is None for each in varying):
            return node.reads_tokens  # That input is then refused, and is nearer to the cause.
        if isinstance(node.op, str):
            wanted = {"attention": [2, 2, 2], "experts": [0, 0, 0], "token_ids": []}.get(node.op)
            return [axes[each] for each in node.inputs[:3]] == wanted
        if not varying:
            return node.name in _FILLS and (node.name != "repeat" or node.inputs[0].shape[node.axis :][:1] == (1,))
        first, arguments = node.inputs[0], node.named_arguments()
        if (axis := axes[first]) is None or node.name in _PERMUTATIONS or node.name in _FILLS - {"repeat"}:
            return node.name not in _MIXING and (node.name != "cat" or self._is_along_other_axis(node, node.axis))
        if node.name in ("reshape", "flatten", "unflatten"):  # Tokens must remain the outermost part of their axis.
            return math.prod(first.shape[:axis]) == math.prod(node.shape[: node.axis])
        if node.name in _MIXING or node.name in _ALONG_LAST_AXIS:
            return node.name in _ALONG_LAST_AXIS and axis < len(first.shape) - 1
        if node.name in ("index", "index_put"):
            return axis >= len(arguments["indices"]) or arguments["indices"][axis] is None
        if node.name in ("pad", "constant_pad_nd"):
            return not any(arguments["pad"][2 * (len(first.shape) - 1 - axis) :][:2])
        if node.name == "repeat":
            return node.shape[node.axis] == first.shape[axis]
        if node.name in ("slice", "slice_scatter"):  # Along the token axis, only all of it is a multiple of the tokens.
            return True
        return node.name in ("unsqueeze", "stack") or self._is_along_other_axis(node, axis)

    def _is_along_other_axis(self, node: Node, axis: int) -> bool:
        arguments = node.named_arguments()
        along = arguments.get("dim", arguments.get("dims", ()))
        if along is None or (node.name == "roll" and not along):
            return False
        rank = len(node.inputs[0].shape)
        return all(each % rank != axis for each in ([along] if isinstance(along, int) else along))

    def _merge_arguments(self, node: Node, twin: Node) -> bool:
        """Marks the sizes that count tokens. Any other argument that differs makes the result depend on the length."""
        if isinstance(node.op, str):
            return all(node.kwargs[key] == twin.kwargs[key] for key in node.kwargs.keys() - {"window"})

        def merged(long: Any, short: Any, is_size: bool) -> Any:
            if isinstance(long, list | tuple) and len(long) == len(short):
                return [merged(*pair, True) for pair in zip(long, short, strict=True)]
            if isinstance(long, Node) or long == short or long != long:
                return long
            if not (is_size and isinstance(long, int) and (each := self._each(long, short))):
                raise LengthError(node)
            size = PerToken(long)
            size.each = each
            return size

        try:
            is_slice = node.name in ("slice", "slice_scatter", "narrow")
            args = tuple(merged(*pair, is_slice) for pair in zip(node.args, twin.args, strict=True))
            node.kwargs = {name: merged(each, twin.kwargs[name], False) for name, each in node.kwargs.items()}
        except LengthError:
            if node.reads_tokens:
                raise
            return False
        node.args = self._merged.setdefault(id(twin.args), args)
        return True

    def _compare_values(self, node: Node, twin: Node) -> None:
        """A constant must be the same at both lengths, and a table must begin the same."""
        if node.kind == "constant" and {each.name for each in ancestors([node])} <= _AS_STORED:
            return
        if any(len(weight.shape) > 2 and math.prod(weight.shape) > 2**24 for weight in weights_of([node])):
            raise UnsupportedError(f"{node.place} keeps its matrices in a form of its own")
        long, short = evaluate(node, random_weight), evaluate(twin, random_weight)
        if node.kind == "table":
            long = long.narrow(node.axis, 0, short.shape[node.axis])
        if not torch.allclose(long, short, rtol=1e-5, atol=1e-6, equal_nan=True):
            raise LengthError(node)


def _mixing(node: Node, cause: Node) -> UnsupportedError:
    if any(each.op == "mask" for each in ancestors([node], lambda each: each.op == "attention")):
        return UnsupportedError(f"{node.place} computes attention without transformers' attention interface")
    return UnsupportedError(f"{cause.place} mixes tokens outside transformers' attention interface (in `{cause.name}`)")
