"""A forward pass as a graph of PyTorch's (ATen) operations, and an interpreter for any part of it."""

import math
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

import torch
from torch import Tensor

CPU = torch.device("cpu")
_MOST_VALUES = 2**28  # Of a tensor that is computed while compiling.
_numbers = count()


class UnsupportedError(Exception):
    """What a model does that cannot be served, as a clause. With `longest`, it does so only past that many tokens."""

    def __init__(self, clause: str, longest: int | None = None) -> None:
        super().__init__(clause)
        self.longest = longest


class PerToken(int):
    """A size that is `each` times the number of tokens. As a plain number, it is the size in the long trace."""

    each: int


@dataclass(eq=False, repr=False)
class Node:
    """One tensor: the result of an operation, or a source such as a weight."""

    # An ATen operation, or "token_ids", "weight", "constant", "mask", "attention" or "experts".
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: str = ""  # Of the module that computed it, or a weight's name.
    layer: int = 0  # The calls of attention before its block.
    index: int | None = None  # Which it is of the operation's results, if there are several.
    number: int = field(default_factory=_numbers.__next__)  # Inputs have lower ones.
    # tokenwise.py finds the rest. "positions" counts the tokens, and a "table" is any other function of the position
    # that has to be computed for the whole context at once.
    kind: Literal["constant", "positions", "table", "tokenwise"] = "constant"
    axis: int = 0  # Its token axis, unless it is a constant.
    width: int = 0  # Its values for each token.

    def __post_init__(self) -> None:
        self.inputs = list(nodes_in([self.args, list(self.kwargs.values())]))
        self.reads_tokens: bool = self.op == "token_ids" or any(each.reads_tokens for each in self.inputs)

    @property
    def name(self) -> str:
        """The operation's, such as `add`, without its overload."""
        return self.op if isinstance(self.op, str) else str(self.op.overloadpacket.__name__).removesuffix("_")

    @property
    def place(self) -> str:
        return self.path or "its forward pass"

    @property
    def token_inputs(self) -> list["Node"]:
        """The inputs that it computes a token's values from."""
        return [each for each in self.inputs if each.kind != "constant"] if self.kind == "tokenwise" else []

    def named_arguments(self) -> dict[str, Any]:
        """All of an ATen operation's arguments, with the defaults."""
        declared = self.op._schema.arguments
        given = {each.name: value for each, value in zip(declared, self.args, strict=False)}
        return {each.name: each.default_value for each in declared} | given | self.kwargs

    def as_rows(self, x: Tensor, tokens: int) -> Tensor:
        """Its value in the form of the back end's activations, [tokens, width]."""
        return x.movedim(self.axis, 0).reshape(tokens, self.width)

    def from_rows(self, rows: Tensor) -> Tensor:
        others = self.shape[: self.axis] + self.shape[self.axis + 1 :]
        return rows.reshape(-1, *others).movedim(0, self.axis)


def nodes_in(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from nodes_in(each)


def ancestors(outputs: Iterable[Node], stops_at: Callable[[Node], object] = lambda node: False) -> list[Node]:
    """The outputs and all that they are computed from, in order, without the inputs of those that it `stops_at`."""
    found, unseen = set(), list(outputs)
    while unseen:
        if (node := unseen.pop()) not in found:
            found.add(node)
            unseen += () if stops_at(node) else node.inputs
    return sorted(found, key=lambda node: node.number)


def run_nodes(nodes: Sequence[Node], values: dict[Node, Any], tokens: int | None, device: torch.device) -> None:
    """Adds each node's value to `values`. With no number of `tokens`, it is that of the trace."""

    def filled(argument: Any) -> Any:
        kind = type(argument)
        if kind is Node:
            return values[argument]
        if kind is list:
            return [filled(each) for each in argument]
        if kind is PerToken:
            return int(argument) if tokens is None else argument.each * tokens
        return device if kind is torch.device else argument

    arguments = result = None
    for node in nodes:
        if node.index is None or node.args is not arguments:  # The results of one call share its arguments.
            arguments, given = node.args, list(map(filled, node.args))
            if node.op._schema.is_mutable:  # Others may still read the old value.
                given[0] = given[0].clone(memory_format=torch.contiguous_format)
            result = node.op(*given, **{name: filled(each) for name, each in node.kwargs.items()})
        values[node] = result if node.index is None else result[node.index]  # type: ignore[index]


def evaluate(
    output: Node, weight: Callable[[Node], Tensor], given: Mapping[Node, Tensor] = {}, tokens: int | None = None
) -> Tensor:
    """Computes a node on the CPU, from the `given` nodes, from constants, and from each `weight` that it needs."""
    nodes, values = ancestors([output], given.__contains__), dict(given)
    for node in (each for each in nodes if each not in given):
        if node.op == "constant":
            values[node] = node.args[0]
        elif node.op == "weight":
            values[node] = weight(node)
        elif isinstance(node.op, str) or (tokens is None and math.prod(node.shape) > _MOST_VALUES):
            raise UnsupportedError(f"{output.place} computes with a mask or a bias for each pair of tokens")
    run_nodes([node for node in nodes if node not in values], values, tokens, CPU)
    return values[output]


def weights_of(outputs: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    return [node for node in ancestors(outputs, given.__contains__) if node.op == "weight"]


def random_values(name: str, shape: Sequence[int]) -> Tensor:
    """Normal random numbers that follow from a name."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float32)


def random_weight(node: Node) -> Tensor:
    return random_values(node.path, node.shape)
