"""The layers that a traced model needs beside those of the native families."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from msgspec import structs
from torch import Tensor

from nybble.backends.base import Backend
from nybble.backends.communicator import Communicator
from nybble.core.batch import Batch, KVCache
from nybble.core.devices import Span
from nybble.core.specs import AttentionSpec, CacheSpec
from nybble.layers.base import CachingLayer, Layer, Matrix, Units, WeightLoader
from nybble.layers.norm import LayerNorm, RmsNorm
from nybble.layers.vocabulary import LMHead
from nybble.models.fallback.graph import Node, ancestors, evaluate, run_nodes, weights_of
from nybble.models.fallback.patterns import Norm


class Projections(Layer):
    """The linear layers that read one input, run as one product wherever their stored forms can be joined."""

    def __init__(self, declared: list[Matrix]) -> None:
        super().__init__()
        self.declared = declared

    def matrices(self, path: str) -> list[Matrix]:
        return self.declared

    def load(self, path: str, loader: WeightLoader) -> None:
        self.is_held = [bool(loader.outputs(matrix)) for matrix in self.declared]
        self.runs = loader.linears([matrix for matrix in self.declared if loader.outputs(matrix)])

    def forward(self, x: Tensor) -> list[Tensor | None]:
        """Gives None for a matrix that this shard has no part of."""
        ys = (y for run in self.runs for y in self.backend.linear(x, run.weight).split_with_sizes(run.widths, 1))
        return [next(ys) if is_held else None for is_held in self.is_held]


class PagedAttention(CachingLayer):
    """RoPE, the write to the KV cache, and attention, without the projections around them."""

    def __init__(
        self,
        heads: int,
        cache: AttentionSpec,
        rotary_size: int,
        scale: float,
        soft_cap: float | None,
        sinks: Node | None,
    ) -> None:
        super().__init__()
        group = heads // cache.heads
        self.query_heads, self.kv_heads = Units("query heads", heads, group), Units("KV heads", cache.heads, group)
        self.cache, self.rotary_size, self.scale, self.soft_cap = cache, rotary_size, scale, soft_cap
        self._stored_sinks, self.is_split = sinks, False

    def heads_of(self, span_of: Callable[[Units], Span]) -> Span:
        return span_of(self.query_heads) if self.is_split else (0, self.query_heads.number)

    def cache_spec(self, span_of: Callable[[Units], Span]) -> CacheSpec:
        return structs.replace(self.cache, heads=len(range(*span_of(self.kv_heads)))) if self.is_split else self.cache

    def vectors(self, path: str) -> Mapping[str, tuple[int, ...]]:
        return _shapes([self._stored_sinks] if self._stored_sinks else [])

    def load(self, path: str, loader: WeightLoader) -> None:
        self.held_heads, self.sinks = self.heads_of(loader.span_of), None
        if self._stored_sinks:
            sinks = _load(self._stored_sinks, loader).flatten()[slice(*self.held_heads)]
            self.sinks = self.backend.memory.upload(sinks.float().contiguous())

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, batch: Batch, cache: KVCache
    ) -> Tensor:
        batch = batch.for_window(window := self.cache.window)
        queries = self.backend.apply_rope_and_cache(queries, keys, values, cos_sin, cache, batch)
        return self.backend.paged_attention(
            queries, cache, batch, self.scale, window, soft_cap=self.soft_cap, sinks=self.sinks
        )


class _RecognizedNorm(Layer):
    """A norm whose weight may be absent, or be stored less an offset."""

    found: Norm

    def vectors(self, path: str) -> dict[str, int]:
        return {f"{path}.{name}": self.found.size for name in self.found.tensors}

    def _vector(self, path: str, name: str, loader: WeightLoader) -> Tensor:
        if name in self.found.tensors:
            return loader.vector(f"{path}.{name}", self.found.size)
        return self.backend.memory.upload(torch.zeros(self.found.size, dtype=torch.float32))


class _RmsNorm(_RecognizedNorm, RmsNorm):
    def load(self, path: str, loader: WeightLoader) -> None:
        self.weight = self._vector(path, "weight", loader) + self.found.offset
        self.bias = loader.optional_vector(f"{path}.bias", self.size)


class _LayerNorm(_RecognizedNorm, LayerNorm):
    def load(self, path: str, loader: WeightLoader) -> None:
        self.weight = self._vector(path, "weight", loader) + self.found.offset
        self.bias = self._vector(path, "bias", loader)


def norm_layer(found: Norm) -> Layer:
    layer = (_LayerNorm if found.is_centred else _RmsNorm)(found.size, found.epsilon)
    layer.found = found
    return layer


class TorchOperations(Layer):
    """A part of the graph that no kernel computes. PyTorch runs it in float32, as one of the back end's references."""

    def __init__(self, outputs: Mapping[Node, torch.dtype | None], inputs: Sequence[Node], context: int) -> None:
        """Each output has its type, or None for that of the activations."""
        super().__init__()
        self._outputs, self._inputs, self._context = outputs, inputs, context
        nodes = ancestors(outputs, lambda node: node in inputs or node.kind != "tokenwise")
        self._fixed = [node for node in nodes if node.kind in ("constant", "table") and node not in inputs]
        self._by_position = [node for node in nodes if node.kind in ("positions", "table") and node not in inputs]
        self.nodes = [node for node in nodes if node.kind == "tokenwise" and node not in inputs]

    @property
    def width(self) -> int:
        """The values that it holds at once for a token."""
        return sum(node.width for node in self.nodes if not node.op.is_view)

    def vectors(self, path: str) -> Mapping[str, tuple[int, ...]]:
        return _shapes(self._fixed)

    def attach(self, backend: Backend, communicator: Communicator) -> None:
        """Without weights it is ready on every stage, so that all may use one function of the position."""
        super().attach(backend, communicator)
        if not _shapes(self._fixed):
            self._prepare(None)

    def load(self, path: str, loader: WeightLoader) -> None:
        if _shapes(self._fixed):
            self._prepare(loader)

    def _prepare(self, loader: WeightLoader | None) -> None:
        values = {node: _load(node, loader) for node in self._fixed}
        values |= {node: node.as_rows(values[node], self._context) for node in values if node.kind == "table"}
        self._values = {node: self.backend.memory.upload(value.contiguous()) for node, value in values.items()}

    def forward(self, positions: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        results: tuple[Tensor, ...] = self.backend.run_reference(self.compute, positions, *inputs)
        return results

    def compute(self, positions: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        tokens, values = len(positions), dict(self._values)
        for node, rows in zip(self._inputs, inputs, strict=True):
            values[node] = node.from_rows(rows.to(node.dtype))
        for node in self._by_position:
            rows = values[node].index_select(0, positions[:, 0]) if node.kind == "table" else positions[:, 0]
            values[node] = node.from_rows(rows.to(node.dtype))
        run_nodes(self.nodes, values, tokens, positions.device)
        return tuple(
            node.as_rows(values[node], tokens).to(dtype or self.backend.dtype).contiguous()
            for node, dtype in self._outputs.items()
        )


class SelectColumns(Layer):
    """Reorders, pads or drops the columns of each head. The index -1 stands for a zero."""

    def __init__(self, head_size: int, columns: Tensor) -> None:
        super().__init__()
        self.head_size, self.columns = head_size, columns

    def attach(self, backend: Backend, communicator: Communicator) -> None:
        super().attach(backend, communicator)
        self._sources = backend.memory.upload(self.columns.clamp(min=0))
        self._is_zero = backend.memory.upload(self.columns < 0) if (self.columns < 0).any() else None

    def forward(self, x: Tensor) -> Tensor:
        selected: Tensor = self.backend.run_reference(self._select, x)
        return selected

    def _select(self, x: Tensor) -> Tensor:
        y = x.reshape(-1, self.head_size).index_select(1, self._sources)
        return (y if self._is_zero is None else y.masked_fill_(self._is_zero, 0)).view(len(x), -1)


class AdjustedHead(LMHead):
    """An LM head with a bias, or with PyTorch's operations on its logits. A shortlist could follow neither."""

    def __init__(self, vocabulary_size: int, width: int, bias: Node | None, after: TorchOperations | None) -> None:
        super().__init__(vocabulary_size, width)
        self._stored_bias, self.after = bias, after

    def matrices(self, path: str) -> list[Matrix]:
        return [replace(matrix, has_shortlist=False) for matrix in super().matrices(path)]

    def vectors(self, path: str) -> Mapping[str, tuple[int, ...]]:
        return _shapes([self._stored_bias] if self._stored_bias else [])

    def load(self, path: str, loader: WeightLoader) -> None:
        super().load(path, loader)
        self.bias = next((loader.vector(*each) for each in self.vectors(path).items()), None)

    def forward(self, hidden: Tensor) -> Tensor:
        logits = super().forward(hidden)
        if logits.shape[1] < self.vocabulary_size:  # Another shard has gathered them.
            return logits
        if self.bias is not None:
            logits = logits + self.bias
        # `after` reads no positions, so the logits stand in for them, to give the number of rows and the device.
        return self.after.compute(logits, logits)[0] if self.after else logits


def _shapes(nodes: Sequence[Node]) -> dict[str, tuple[int, ...]]:
    return {weight.path: weight.shape for weight in weights_of(nodes)}


def _load(node: Node, loader: WeightLoader | None) -> Tensor:
    """Computes a constant or a table on the host."""
    return evaluate(node, partial(_read, loader))


def _read(loader: WeightLoader | None, weight: Node) -> Tensor:
    assert loader
    return loader.vector(weight.path, weight.shape).cpu().to(weight.dtype)
