"""Lowers a graph to a program: onto the back end's kernels where it can, and else in runs of PyTorch's operations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends.operands import Activation
from nybble.core.specs import AttentionSpec
from nybble.layers.base import Matrix
from nybble.layers.experts import Experts
from nybble.layers.rotary import Rotary
from nybble.layers.vocabulary import Embedding, EmbeddingLookup, LMHead
from nybble.models.fallback import patterns
from nybble.models.fallback.graph import Node, UnsupportedError, ancestors, weights_of
from nybble.models.fallback.layers import (
    AdjustedHead,
    PagedAttention,
    Projections,
    SelectColumns,
    TorchOperations,
    norm_layer,
)
from nybble.models.fallback.patterns import Norm, Product, Rope, as_factor, as_product
from nybble.models.fallback.program import Instruction, Program, Value
from nybble.models.fallback.tracer import Call, Trace

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"  # The planner knows these two by name.
Emit = Callable[[], Value]


class Block(NamedTuple):
    """A call of one of transformers' layers, and the values that enter and leave it."""

    module: Any
    results: int | None
    input: Value
    output: Value
    instructions: list[Instruction]


class Lowering:
    def __init__(self, trace: Trace, embedding: str, head: str) -> None:
        """`embedding` and `head` are the modules that hold those weights. If the two are tied, they are one."""
        self.program, self._trace, self._embedding = Program(), trace, embedding
        self.transposed: set[str] = set()  # The modules whose weights are stored as [inputs, outputs].
        self._nodes = ancestors(trace.outputs, lambda node: node.kind != "tokenwise")
        self.weights = weights_of(trace.outputs)
        self._attentions = [node for node in self._nodes if node.op == "attention"]
        if not self._attentions:
            raise UnsupportedError("it has no layer that uses transformers' attention interface")
        self.program.caches = [Value() for _ in self._attentions]
        self._users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for each in node.token_inputs:
                self._users[each].append(node)
        self._values: dict[Node, Value] = {}
        self._rotations: dict[Rope, Value] = {}
        self._columns, self._recognize = cache(patterns.columns_of), patterns.Recognizer()
        self._products = {node: found for node in self._nodes if (found := as_product(node))}
        for node in [each for each in self._products if each.name == "add"]:
            del self._products[node.inputs[0]]
        self._head = self._find_head(head)
        self._routers = self._find_routers()
        self._rules: dict[Node, Emit] = {}  # For the nodes that a kernel computes.
        for node in self._nodes:
            if node.kind == "tokenwise" and (rule := self._rule(node)):
                self._rules[node] = rule

        self.blocks = [self._block(call) for call in trace.blocks if call.output.width and call.input.width]
        self.hidden_states = self._value(trace.hidden_states or self._products[self._head].input)
        self.head, self.program.output = self._lower_head()

    def _block(self, call: Call) -> Block:
        entering, first = self._value(call.input), len(self.program.instructions)
        leaving = self._value(call.output)
        self.program.borders.setdefault(call.output.layer, entering)
        return Block(call.module, call.results, entering, leaving, self.program.instructions[first:])

    def _find_head(self, module: str) -> Node:
        heads = [node for node, product in self._products.items() if product.module == module]
        if len(heads) != 1 or heads[0].width != self._trace.logits.width:
            raise UnsupportedError("its logits do not come from one output head")
        return heads[0]

    def _find_routers(self) -> set[Node]:
        """The products that choose experts, where a small error would be a large one."""
        choices = [node.inputs[1] for node in self._nodes if node.op == "experts"]
        ends = {*self._products, *(call.input for call in self._trace.blocks)}
        found = self._products.keys() & ancestors(choices, ends.__contains__)
        counts = {node.kwargs["mixture"].experts for node in self._nodes if node.op == "experts"}
        return {node for node in found if node.width <= 2 * max(counts)}

    def _rule(self, node: Node) -> Emit | None:
        """How kernels compute a node. Small operations amid PyTorch's stay with those."""
        if node in self._products:
            return partial(self._project, node)
        if node.op in ("attention", "experts"):
            return partial(self._attend if node.op == "attention" else self._mix, node)
        if node.name == "embedding" and node.inputs[0].op == "weight" and node.inputs[1].width == 1:
            return partial(self._embed, node) if node.inputs[0].path.endswith(".weight") else None
        if not node.reads_tokens or node.op == "token_ids" or node.dtype != torch.float32:
            return None
        call = self._trace.leaves.get(node)
        if (call and call.input is not node) or node.name in ("silu", "gelu", "sigmoid"):
            source, path = (call.input, call.path) if call else (node.inputs[0], "")
            found = self._recognize(source, node, path) if source.kind != "constant" else None
            if isinstance(found, Norm):
                return partial(self._normalize, node, source, path, found)
            if found and source in self._rules and source not in self._routers:
                return _Activate(self, node, source, found)
        if not all(each in self._rules for each in node.token_inputs):
            return None
        if columns := self._columns(node):
            return partial(self._slice, node, *columns)
        if (factor := as_factor(node)) is not None and node.width == node.token_inputs[0].width:
            return lambda: self._scale(node, self._value(node.token_inputs[0]), factor)
        is_pair = len(node.token_inputs) == 2 and all(_layout(each) == _layout(node) for each in node.inputs)
        if is_pair and node.name in ("add", "mul") and len(node.args) == 2 and not node.kwargs:
            return partial(self._add if node.name == "add" else self._multiply, node)
        return None

    def _value(self, node: Node) -> Value:
        if node not in self._values:
            self._values[node] = self._rules[node]() if node in self._rules else self._with_torch({node: None})[0]
        return self._values[node]

    def _emit(self, run: Callable[..., Any], inputs: Sequence[Value], node: Node, width: int = 0, **more: Any) -> Value:
        output = Value(width or node.width)
        self.program.instructions.append(Instruction(run, list(inputs), [output], self._layer_of(node), **more))
        return output

    def _layer_of(self, node: Node) -> int:
        return min(node.layer, len(self._attentions) - 1)

    def _place(self, layer: Any, node: Node, path: str | None = None, index: int | None = None) -> Any:
        """Adds a layer to the model, or returns the one that is at that path already."""
        path = path or f"{node.path or 'model'}.{type(layer).__name__}{len(self.program.layers)}"
        return self.program.layers.setdefault(path, (layer, self._layer_of(node) if index is None else index))[0]

    def _with_torch(self, outputs: dict[Node, torch.dtype | None]) -> list[Value]:
        """Leaves to PyTorch all that lies between kernels' results and these outputs."""

        def is_input(node: Node) -> bool:
            return node in self._rules or node in self._values or node.op == "token_ids"

        nodes = ancestors(outputs, lambda node: is_input(node) or node.kind != "tokenwise")
        for node in nodes:
            weights = weights_of(each for each in node.inputs if each.kind == "constant") if not is_input(node) else []
            if node.name in ("bmm", "matmul", "einsum") and any(len(each.shape) > 2 for each in weights):
                raise UnsupportedError(f"{node.place} keeps its matrices in a form of its own")
        sources = [node for node in nodes if is_input(node)]
        inputs = [self.program.token_ids if each.op == "token_ids" else self._value(each) for each in sources]
        last, results = list(outputs)[-1], [Value(node.width) for node in outputs]
        layer = self._place(TorchOperations(outputs, sources, self._trace.tokens), last)
        instruction = Instruction(layer.forward, [self.program.positions, *inputs], results, self._layer_of(last))
        self.program.instructions.append(instruction)
        return results

    def _base(self, node: Node) -> Node:
        """The node that another is a view of, with the same rows."""
        while (columns := self._columns(node)) and columns == (0, node.inputs[0].width):
            node = node.inputs[0]
        return node

    def _slice(self, node: Node, start: int, stop: int) -> Value:
        source = self._value(node.inputs[0])
        if stop - start == source.width:
            return source
        return self._emit(partial(_columns, start, stop), [source], node, reach="slice")

    def _scale(self, node: Node, x: Value, factor: float) -> Value:
        if factor == 1:
            return x
        return self._emit(lambda x: self.program.backend.scale(x, factor), [x], node, x.width, reach="value")

    def _add(self, node: Node) -> Value:
        inputs = list(map(self._value, node.inputs))
        return self._emit(lambda a, b: self.program.backend.add(a, b), inputs, node, reach="value")

    def _multiply(self, node: Node) -> Value:
        """A product of two activations, of which one has often just passed through an activation function."""
        for gate, other in node.inputs, node.inputs[::-1]:
            if isinstance(rule := self._rules[gate], _Activate) and self._users[gate] == [node]:
                return self.activate(node, [rule.source, other], rule.activation)
        return self.activate(node, node.inputs, "identity")

    def activate(self, node: Node, sources: Sequence[Node], activation: Activation) -> Value:
        def run(x: Tensor, times: Tensor | None = None) -> Tensor:
            return self.program.backend.activate(x, activation, times)

        return self._emit(run, list(map(self._value, sources)), node, reach="value")

    def _normalize(self, node: Node, source: Node, path: str, found: Norm) -> Value:
        layer = self._place(norm_layer(found), node, path if found.tensors else None)
        return self._emit(layer.forward, [self._value(source)], node, reach="head", head_size=found.size)

    def _embed(self, node: Node) -> Value:
        weight, indices = node.inputs[0], self._base(node.inputs[1])
        module = weight.path.removesuffix(".weight")
        if indices.op == "token_ids":
            rows = self.program.token_ids
        elif indices.kind == "positions":
            rows = self._emit(lambda positions: positions[:, 0], [self.program.positions], node, 1)
        else:
            rows = self._emit(lambda column: column[:, 0], self._with_torch({indices: torch.int32}), node, 1)
        if module != self._embedding:
            return self._emit(self._place(EmbeddingLookup(*weight.shape), node, module).forward, [rows], node)
        partial_sum = self._emit(self._place(Embedding(*weight.shape), node, EMBEDDING).forward, [rows], node)
        return self._emit(self.program.all_reduce, [partial_sum], node)

    def _project(self, node: Node) -> Value:
        """Emits a product together with its siblings, such as those for keys and values with that for queries."""
        source, is_router = self._base(self._products[node].input), node in self._routers
        siblings = [
            each
            for each in self._readers(source)
            if (each in self._routers, each.layer) == (is_router, node.layer) and each is not self._head
        ]
        matrices = [self._matrix(each, self._products[each]) for each in siblings]
        inputs, outputs = [self._value(source)], [Value(each.width) for each in siblings]
        layer = self._place(Projections(matrices), node, "+".join(matrix.name for matrix in matrices))
        self.program.instructions.append(Instruction(layer.forward, inputs, outputs, self._layer_of(node)))
        self._values.update(zip(siblings, outputs, strict=True))
        return self._values[node]

    def _readers(self, source: Node) -> list[Node]:
        """The products whose input is `source`, or a view of it."""
        found = []
        for user in dict.fromkeys(self._users[source]):
            if self._base(user) is self._base(source):
                found += self._readers(user)
            else:
                with_bias = [each for each in self._users[user] if each.name == "add" and each.inputs[0] is user]
                found += [each for each in (user, *with_bias) if each in self._products][:1]
        return sorted(found, key=lambda node: node.number)

    def _matrix(self, node: Node, product: Product) -> Matrix:
        if product.is_transposed:
            self.transposed.add(product.module)
        is_router = node in self._routers
        return Matrix(
            name=product.module,
            inputs=product.input.width,
            outputs=node.width,
            bias=product.has_bias,
            fewest_bits=None if is_router else 4,
            exact=is_router,
        )

    def _attend(self, node: Node) -> Value:
        queries, keys, values, sinks = node.args
        (_, heads, _, key_size), (_, kv_heads, _, value_size) = queries.shape, values.shape
        if keys.shape[1] != kv_heads or heads % kv_heads or queries.shape[0] != 1:
            raise UnsupportedError(f"{node.place} has {heads} query, {keys.shape[1]} key and {kv_heads} value heads")
        size = max(key_size, value_size) + max(key_size, value_size) % 2
        found = [patterns.find_rope(each, self._rules.__contains__, self._trace.tokens) for each in (queries, keys)]
        rope = Rope((0.0,))  # A frequency of zero turns nothing.
        if found[0] and found[1] and found[0][1] == found[1][1]:
            (queries, rope), (keys, _) = found[0], found[1]
        if lacking := {each: None for each in (queries, keys, values) if each not in (*self._values, *self._rules)}:
            self._values.update(zip(lacking, self._with_torch(dict(lacking)), strict=True))
        inputs = list(map(self._value, (queries, keys, values)))
        for place, own in enumerate((key_size, key_size, value_size)):
            rotary_size = 2 * len(rope.frequencies) * (rope.interleaved and place < 2)
            if rotary_size or own < size:  # The KV cache has one size for keys and values.
                order = torch.nn.functional.pad(patterns.in_halves(own, rotary_size, own), (0, size - own), value=-1)
                inputs[place] = self._select(inputs[place], own, order, node)
        index, options = self._attentions.index(node), node.kwargs
        cache = AttentionSpec(kv_heads, size, options["window"])
        layer = PagedAttention(heads, cache, 2 * len(rope.frequencies), options["scale"], options["soft_cap"], sinks)
        inputs += self._rotation(rope, node), self.program.batch, self.program.caches[index]
        attended = self._emit(self._place(layer, node, index=index).forward, inputs, node, heads * size)
        return attended if value_size == size else self._select(attended, size, torch.arange(value_size), node)

    def _select(self, x: Value, head_size: int, columns: Tensor, node: Node) -> Value:
        layer, width = self._place(SelectColumns(head_size, columns), node), x.width // head_size * len(columns)
        return self._emit(layer.forward, [x], node, width, reach="head", head_size=len(columns))

    def _rotation(self, rope: Rope, node: Node) -> Value:
        if rope not in self._rotations:
            frequencies = torch.tensor(rope.frequencies, dtype=torch.float32)
            rotary = self._place(Rotary(frequencies, [0] * len(frequencies), rope.magnitude), node)
            self._rotations[rope] = self._emit(rotary.forward, [self.program.positions], node, 2 * len(frequencies))
        return self._rotations[rope]

    def _mix(self, node: Node) -> Value:
        (x, chosen, weights), shape = node.inputs, node.kwargs["mixture"]
        inputs = [self._value(x), *self._with_torch({chosen: torch.int32, weights: torch.float32})]
        partial_sum = self._emit(self._place(Experts(x.width, shape), node, node.path).forward, inputs, node)
        return self._emit(self.program.all_reduce, [partial_sum], node)

    def _lower_head(self) -> tuple[LMHead, Value]:
        """The head, and its input. A factor on the logits moves before it."""
        node, logits, product = self._head, self._base(self._trace.logits), self._products[self._head]
        hidden, shape = self._value(product.input), (node.width, product.input.width)
        bias = next((each for each in weights_of([node], [product.input]) if len(each.shape) == 1), None)
        if not bias and (factor := as_factor(logits)) and self._base(logits.token_inputs[0]) is node:
            hidden, logits = self._scale(node, hidden, factor), node
        if logits is node and not bias:
            return LMHead(*shape), hidden
        rest = ancestors([logits], lambda each: each is node or each.kind == "constant")
        if any(each.kind in ("positions", "table") or (isinstance(each.op, str) and each.width) for each in rest):
            raise UnsupportedError("its logits depend on more than its output head")
        after = None if logits is node else TorchOperations({logits: torch.float32}, [node], self._trace.tokens)
        return AdjustedHead(*shape, bias, after), hidden


@dataclass(frozen=True)
class _Activate:
    """The rule for an activation function, which a product that follows may take over."""

    lowering: Lowering
    node: Node
    source: Node
    activation: Activation

    def __call__(self) -> Value:
        return self.lowering.activate(self.node, [self.source], self.activation)


def _layout(node: Node) -> tuple[Any, ...]:
    return node.shape, node.axis, node.dtype


def _columns(start: int, stop: int, x: Tensor) -> Tensor:
    return x[:, start:stop]
