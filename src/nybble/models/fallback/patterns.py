"""Recognizes parts of a graph that the back ends have kernels for.

Each model spells its norms, activations and RoPE in its own way. So a part is run on random numbers, and is taken for
an operation only if it gives that operation's results.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from nybble.backends.base import ReferenceBackend
from nybble.backends.operands import Activation, ExpertActivation, Routing
from nybble.layers.experts import MixtureShape
from nybble.models.fallback.graph import Node, ancestors, evaluate, random_values, random_weight, weights_of

_REFERENCE = ReferenceBackend()
_SCALES = torch.tensor([1e-4, 1e-2, 1, 4, 300])[:, None]  # Of the rows of a test: epsilons show, and so do limits.
_REARRANGING = {"clone", "_to_copy", "type", "unbind"}
_LINEAR = {"mul", "add", "sub", "neg", "cat", "stack", "slice_scatter", "copy", "view_as_complex", "view_as_real"}


class Norm(NamedTuple):
    is_centred: bool  # LayerNorm, and not RMSNorm.
    size: int
    epsilon: float
    offset: float  # Added to the weight.
    tensors: tuple[str, ...]  # Those of "weight" and "bias" that it has.


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    interleaved: bool = False  # It pairs dimension 2i with 2i + 1, instead of i with i + half.


class Product(NamedTuple):
    """A linear layer: its input, its module, and whether its weight is stored as [inputs, outputs]."""

    input: Node
    module: str
    has_bias: bool
    is_transposed: bool = False


def columns_of(node: Node) -> tuple[int, int] | None:
    """If a node is only a view of a run of each token's values in its input, returns that run."""
    if isinstance(node.op, str) or len(node.inputs) != 1 or not node.token_inputs:
        return None
    [source] = node.inputs
    if not (node.op.is_view or node.name in _REARRANGING) or node.dtype != source.dtype or not node.width:
        return None
    columns = node.as_rows(evaluate(node, random_weight, {source: source.from_rows(_count(source))}, 1), 1)[0]
    start = int(columns[0])
    return (start, start + node.width) if columns.equal(_count(node)[0] + start) else None


def _count(node: Node) -> Tensor:
    return torch.arange(node.width, dtype=node.dtype)[None]


def as_product(node: Node) -> Product | None:
    if node.kind != "tokenwise":
        return None
    if node.name == "add" and len(node.inputs) == 2 and not node.kwargs:  # The bias is added apart.
        found, term = as_product(node.inputs[0]), node.inputs[1]
        is_own = found and not found.has_bias and term.op == "weight" and term.path == f"{found.module}.bias"
        return found._replace(has_bias=True) if found and is_own else None
    if node.name == "linear":
        x, weight, bias, is_transposed = node.args[0], node.args[1], node.named_arguments()["bias"], False
    elif node.name in ("addmm", "matmul", "mm") and not node.kwargs:
        x, weight, is_transposed = node.args[-2], node.args[-1], True
        bias = node.args[0] if node.name == "addmm" else None
    else:
        return None
    while weight.name in ("to", "t", "numpy_T", "mT", "transpose") and len(weight.shape) == 2:
        is_transposed ^= weight.name != "to"
        weight = weight.inputs[0]
    module = weight.path.removesuffix(".weight")
    while bias and bias.name == "to":
        bias = bias.inputs[0]
    is_matrix = weight.op == "weight" and len(weight.shape) == 2 and module != weight.path
    if not is_matrix or x.width != x.shape[-1] or (bias and bias.op != "weight"):
        return None
    return Product(x, module, bias is not None, is_transposed)


def as_factor(node: Node) -> float | None:
    """The number, if a node multiplies or divides its input by one."""
    if node.name not in ("mul", "div") or len(node.token_inputs) != 1 or node.kwargs:
        return None
    other = node.args[node.args[0] is node.token_inputs[0]]
    if isinstance(other, Node):
        if math.prod(other.shape) != 1 or weights_of([other]):
            return None
        other = evaluate(other, random_weight).item()
    if node.name == "mul":
        return float(other)
    return 1 / other if other and node.args[0] is node.token_inputs[0] else None


class Recognizer:
    """Finds the norm or the activation that some nodes compute. Layers repeat, so it remembers its answers."""

    def __init__(self) -> None:
        self._found: dict[str, Norm | Activation | None] = {}

    def __call__(self, source: Node, output: Node, path: str) -> Norm | Activation | None:
        nodes = [each for each in ancestors([output], lambda node: node is source) if each is not source]
        if (source.shape, source.dtype, output.dtype) != (output.shape, torch.float32, torch.float32):
            return None
        if any(each.op != "weight" and (isinstance(each.op, str) or not each.inputs) for each in nodes):
            return None
        numbers = [value for node in nodes for value in _numbers_in([node.args, list(node.kwargs.values())])]
        weights = {each.path.removeprefix(f"{path}."): each for each in nodes if each.op == "weight"}
        places = {node: f"node {place}" for place, node in enumerate([source, *nodes])}
        calls = [(each.op, _with_places(each.args, places), each.kwargs, each.index) for each in nodes]
        key = repr((calls, source.shape, [(name, weight.shape) for name, weight in weights.items()]))
        if key not in self._found:
            x = random_values("x", (len(_SCALES), source.width)) * _SCALES + _SCALES / 2
            y = output.as_rows(evaluate(output, random_weight, {source: source.from_rows(x)}, len(x)), len(x))
            candidates = _candidates(x, source.shape[-1], weights, [each for each in numbers if 0 <= each < 0.1])
            self._found[key] = next((found for found, expected in candidates if _agree(y, expected)), None)
        return self._found[key]


def _with_places(value: Any, places: dict[Node, str]) -> Any:
    if isinstance(value, list | tuple):
        return [_with_places(each, places) for each in value]
    return places[value] if isinstance(value, Node) else value


def _numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _numbers_in(each)
    elif isinstance(value, float | int):
        yield value


def _candidates(
    x: Tensor, size: int, weights: dict[str, Node], epsilons: list[float]
) -> Iterator[tuple[Norm | Activation, Tensor]]:
    if not weights:
        yield from ((name, _REFERENCE.activate(x, name)) for name in get_args(Activation))
    if x.shape[1] % size or any(name not in ("weight", "bias") or w.shape != (size,) for name, w in weights.items()):
        return
    weight, bias = (
        random_weight(weights[name]) if name in weights else torch.zeros(size) for name in ("weight", "bias")
    )
    for epsilon, offset in product([*epsilons, 1e-5], (0.0, 1.0)):  # That is layer_norm's default.
        if "bias" not in weights:
            yield Norm(False, size, epsilon, offset, tuple(weights)), _REFERENCE.rms_norm(x, weight + offset, epsilon)
        if size == x.shape[1]:
            expected = _REFERENCE.layer_norm(x, weight + offset, bias, epsilon)
            yield Norm(True, size, epsilon, offset, tuple(weights)), expected


def _agree(found: Tensor, expected: Tensor, tolerance: float = 1e-5) -> bool:
    return bool(((found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all())


def find_rope(heads: Node, is_source: Callable[[Node], bool], context: int) -> tuple[Node, Rope] | None:
    """If queries or keys are the result of RoPE, returns its input, which `is_source`, and its settings."""
    nodes = ancestors([heads], lambda node: node.kind != "tokenwise" or is_source(node))
    sources = [each for each in nodes if each.reads_tokens and is_source(each)]
    computed = [each for each in nodes if each.reads_tokens and each not in sources]
    if len(sources) != 1 or sources[0].width != heads.width or weights_of([heads], sources):
        return None
    if not all(each.name in _LINEAR | _REARRANGING or getattr(each.op, "is_view", False) for each in computed):
        return None
    [source], size, positions = sources, heads.shape[3], torch.tensor([0, 1, 5, context // 3, context - 1])
    x = random_values("x", (len(positions), heads.width))
    given = {source: source.from_rows(x)}
    for node in nodes:
        if node.kind in ("positions", "table"):
            rows = (
                positions
                if node.kind == "positions"
                else node.as_rows(evaluate(node, random_weight), context)[positions]
            )
            given[node] = node.from_rows(rows.to(node.dtype))
    y = heads.as_rows(evaluate(heads, random_weight, given, len(x)), len(x))
    for node in nodes:
        if node.kind == "constant" and node.dtype == torch.float32 and 0 < math.prod(node.shape) <= size // 2:
            frequencies = evaluate(node, random_weight).flatten()
            magnitude, angles = round(float(y[0, 0] / x[0, 0]), 6), positions[:, None].float() * frequencies
            cos_sin = torch.cat([angles.cos(), angles.sin()], 1) * magnitude
            apart = in_halves(size, 2 * len(frequencies), heads.width)
            # Queries and keys may have their dimensions in any order, if it is the same one.
            for interleaved, result in (False, y), (True, y[:, apart]), (True, y):
                if _agree(result, _REFERENCE.apply_rope(x[:, apart] if interleaved else x, cos_sin, size), 1e-4):
                    return source, Rope(tuple(frequencies.tolist()), magnitude, interleaved)
    return None


def in_halves(head_size: int, rotary_size: int, width: int) -> Tensor:
    """The order of columns that puts each head's even rotary dimensions before its odd ones."""
    head = [*range(0, rotary_size, 2), *range(1, rotary_size, 2), *range(rotary_size, head_size)]
    return (torch.arange(0, width, head_size)[:, None] + torch.tensor(head)).flatten()


def describe_experts(experts: Any, top_k: int) -> MixtureShape | None:
    """The shape of a module with transformers' interface for experts, if the kernels can compute it."""
    is_plain = experts.is_concatenated and len(list(experts.parameters())) == 2 * (1 + experts.has_bias)
    if not is_plain or not (activation := _find_expert_activation(experts)):
        return None
    return MixtureShape(
        experts=experts.down_proj.shape[0],
        width=experts.down_proj.shape[1 if experts.is_transposed else 2],
        routing=Routing(top_k=top_k),
        linear_bias=experts.has_bias,
        gated=experts.has_gate,
        activation=activation,
    )


def _find_expert_activation(experts: Any) -> ExpertActivation | None:
    x = random_values("x", (len(_SCALES), 64)) * _SCALES
    (gate, up), y = (x.chunk(2, 1), experts._apply_gate(x)) if experts.has_gate else ((None, x), experts.act_fn(x))
    limits = [math.inf, *(each for each in vars(experts).values() if isinstance(each, float | int) and each > 1)]
    candidates = (ExpertActivation(*each) for each in product(get_args(Activation), limits, (0.0, 1.0)))
    return next((each for each in candidates if _agree(y, each(gate, up))), None)
