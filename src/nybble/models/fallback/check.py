"""Compares a program with the model that it was compiled from, before any weight is read.

transformers' unmodified code runs two short prompts, each alone. The program runs them in one batch and in two chunks,
through a paged KV cache. Both skip all but one layer of each kind, so depth costs nothing. Both have the same random
weights, in float32, so the tolerance is tight on any device and for any format. The matrices are of low rank, so
width costs little either. The kernels have their own test, in runner/self_check.py.

The trace is of a pass without a cache. So the KV cache that transformers builds is examined too.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.cache_utils import Cache

from nybble.backends.base import ReferenceBackend
from nybble.core.batch import Batch, Lengths
from nybble.core.devices import Span
from nybble.core.errors import first_line
from nybble.layers.base import Layer, Matrix, PackedRun, Units, find_layers
from nybble.models.fallback.graph import UnsupportedError, random_values
from nybble.models.fallback.layers import PagedAttention
from nybble.models.fallback.lowering import HEAD, Block, Lowering
from nybble.models.fallback.pretrained import first_names, named_weights, restoring, run_model
from nybble.models.fallback.program import Instruction, schedule

_LENGTHS, _FIRST_CHUNKS = (11, 6), (7, 2)
_TOLERANCE = 1e-3
_RANK, _STARTS = 32, 4093
_PLAIN_CACHES = "DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"


def check(model: Any, lowered: Lowering, modules: dict[str, str], context: int) -> None:
    """`modules` says which of the model's the embedding and the head are."""
    generator, vocabulary = torch.Generator().manual_seed(0), lowered.head.vocabulary_size
    prompts = [torch.randint(vocabulary, (min(size, context),), generator=generator) for size in _LENGTHS]
    skipped = _repeated_blocks(lowered)
    with torch.inference_mode():
        found = _run_program(lowered, skipped, prompts, _Loader(modules))
        try:
            outputs = _run_unmodified(model, lowered, skipped, prompts, set(modules.values()))
        except Exception as error:
            raise UnsupportedError(f"transformers' own code for it fails ({first_line(error)})") from error
    _check_cache(outputs[0], lowered, context)
    expected = torch.cat([output.logits[0] for output in outputs])
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    if not errors.max() <= _TOLERANCE:
        raise UnsupportedError(
            f"on a short prompt, its logits with paged attention differ from transformers' by {errors.max():.1%}"
        )


def _check_cache(output: Any, lowered: Lowering, context: int) -> None:
    """Refuses a cache that would give a later token other keys and values than it has in one whole pass."""
    attentions = [layer for layer, _ in lowered.program.layers.values() if isinstance(layer, PagedAttention)]
    windows = {attention.cache.window for attention in attentions}
    caches = [getattr(each, "self_attention_cache", each) for each in output.values() if isinstance(each, Cache)]
    for layer in (layer for each in caches for layer in each.layers):
        if (kind := type(layer).__name__) not in _PLAIN_CACHES:
            raise UnsupportedError(f"it decodes with a KV cache of its own kind ({kind})")
        if (window := getattr(layer, "sliding_window", context)) < context and window not in windows:
            raise UnsupportedError("its KV cache has a sliding window that its mask lacks", window)


def _repeated_blocks(lowered: Lowering) -> list[Block]:
    """The blocks that are like an earlier one, and that pass on nothing but the hidden states."""
    readers = {value: each for each in lowered.program.instructions for value in each.inputs}  # The last of each.
    calls, kinds, repeated = [block.module for block in lowered.blocks], set(), []
    for block in lowered.blocks:
        own = set(block.instructions)
        made = [value for each in own if lowered.program.positions not in each.inputs[-1:] for value in each.outputs]
        is_closed = all(value is block.output or readers.get(value) in own for value in made if value in readers)
        kind = repr([_signature(each) for each in block.instructions if each.inputs != [lowered.program.positions]])
        if kind in kinds and is_closed and block.input.width == block.output.width and calls.count(block.module) == 1:
            repeated.append(block)
        kinds.add(kind)
    return repeated


def _signature(instruction: Instruction) -> object:
    owner = instruction.owner
    return type(owner), [value.width for value in instruction.outputs], getattr(owner, "cache", None)


@cache
def _pool() -> Tensor:
    return random_values("pool", [2**21])  # More than any vocabulary.


@dataclass(frozen=True)
class _LowRank:
    """Some rows of a random matrix that follows from its name. It is the product of two views of random numbers."""

    name: str
    inputs: int
    outputs: int
    first_row: int = 0
    bias: Tensor | None = None

    def _factor(self, seed: str, first: int, rows: int) -> Tensor:
        start = zlib.crc32(seed.encode()) % _STARTS + first
        return _pool().as_strided((rows, _RANK), (1, 1), start)

    def factors(self) -> tuple[Tensor, Tensor]:
        return self._factor(self.name, self.first_row, self.outputs), self._factor(self.name[::-1], 0, self.inputs)

    def rows(self, indices: Tensor) -> Tensor:
        left, right = self.factors()
        return left[indices] @ right.T / math.sqrt(_RANK)

    def times(self, x: Tensor) -> Tensor:
        left, right = self.factors()
        y = x @ right @ left.T / math.sqrt(_RANK * self.inputs)
        return y if self.bias is None else y + self.bias


def _vector(name: str, shape: Sequence[int]) -> Tensor:
    """Scales are about one, and all else is about zero."""
    return random_values(name, shape) / 4 + (not name.endswith("bias"))


class _Loader:
    """A `WeightLoader` of those random weights, and the collectives of a lone rank."""

    num_shards = 1

    def __init__(self, modules: dict[str, str]) -> None:
        self._modules = modules

    def outputs(self, matrix: Matrix) -> Span:
        return 0, matrix.outputs

    def span_of(self, units: Units) -> Span:
        return 0, units.number

    def linears(self, matrices: list[Matrix]) -> list[PackedRun]:
        return [PackedRun(self.table(matrix), [matrix.outputs]) for matrix in matrices]

    def table(self, matrix: Matrix) -> _LowRank:
        name, (first, stop), whole = (matrix.fused or (matrix.name, (0, matrix.outputs), matrix.outputs))[:3]
        bias = _vector(f"{name}.bias", [whole])[first:stop] if matrix.bias else None
        return _LowRank(self._modules.get(name, name), matrix.inputs, matrix.outputs, first, bias)

    def vector(self, name: str, size: int | tuple[int, ...]) -> Tensor:
        return _vector(name, [size] if isinstance(size, int) else size)

    def shortlist(self, matrix: Matrix) -> None:
        return None

    def optional_vector(self, name: str, size: int) -> None:
        return None

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def gather(self, part: Tensor, width: int) -> Tensor:
        return part


class _LowRankBackend(ReferenceBackend):
    def embed(self, token_ids: Tensor, table: _LowRank, before: int = 0, after: int = 0) -> Tensor:
        return table.rows(token_ids)

    def linear(self, x: Tensor, weight: _LowRank) -> Tensor:
        return weight.times(x)


def _run_program(lowered: Lowering, skipped: list[Block], prompts: list[Tensor], loader: Any) -> Tensor:
    program, backend, instructions = lowered.program, _LowRankBackend(), list(lowered.program.instructions)
    for block in skipped:
        place = next(index for index, each in enumerate(instructions) if block.output in each.outputs)
        instructions.insert(place + 1, Instruction(lambda x: x, [block.input], [block.output], 0))
    steps = schedule(instructions, program.output)
    used, caches = {each.owner for each, _ in steps}, {}
    program.attach(backend, loader)
    head = [(f"{HEAD}.{path}".rstrip("."), layer) for path, layer in find_layers(lowered.head, Layer)]
    for path, layer in *head, *((path, layer) for path, (layer, _) in program.layers.items() if layer in used):
        layer.attach(backend, loader)
        layer.load(path, loader)
    for instruction, _ in steps:
        if isinstance(owner := instruction.owner, PagedAttention):
            caches[instruction.inputs[-1]] = backend.allocate_kv_cache(owner.cache, 2, max(_LENGTHS), "float32")
    logits = []
    for starts, stops in ((0, 0), _FIRST_CHUNKS), (_FIRST_CHUNKS, _LENGTHS):
        batch = _batch([prompt[:stop] for prompt, stop in zip(prompts, stops, strict=True)], starts)
        hidden = program.run(steps, batch, caches)[program.output]
        logits.append(lowered.head.forward(hidden).split(batch.query_lengths.tolist()))
    return torch.cat([chunk for chunks in zip(*logits, strict=True) for chunk in chunks])


def _batch(prompts: list[Tensor], starts: Sequence[int]) -> Batch:
    """Each prompt has one block of the KV cache."""
    positions = [torch.arange(start, len(prompt)) for prompt, start in zip(prompts, starts, strict=True)]
    lengths = [Lengths(len(new), len(prompt)) for new, prompt in zip(positions, prompts, strict=True)]
    return Batch(
        token_ids=torch.cat([prompt[new] for prompt, new in zip(prompts, positions, strict=True)]).int(),
        positions=torch.cat(positions)[:, None].expand(-1, 3).int(),
        slot_mapping=torch.cat([new + block * max(_LENGTHS) for block, new in enumerate(positions)]).int(),
        query_lengths=torch.tensor([each.new for each in lengths], dtype=torch.int32),
        context_lengths=torch.tensor([each.context for each in lengths], dtype=torch.int32),
        block_tables=torch.arange(len(prompts), dtype=torch.int32)[:, None],
        lengths=lengths,
    )


class _LowRankProducts(TorchDispatchMode):
    """Multiplies by the low-rank matrix that a weight stands for. The weight itself takes a value for each expert."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names: dict[int, str] = {}

    def stand_in(self, name: str, shape: Sequence[int]) -> Tensor:
        stacked = len(shape) == 3
        tensor = torch.zeros(shape[0] if stacked else 1).as_strided(tuple(shape), (1, 0, 0) if stacked else (0, 0))
        self._names[tensor.untyped_storage().data_ptr()] = name
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = func.overloadpacket.__name__
        place = {"embedding": 0, "linear": 1, "matmul": 1, "mm": 1, "bmm": 1, "addmm": 2}.get(operation)
        if place is None or not (name := self._names.get((weight := args[place]).untyped_storage().data_ptr())):
            return func(*args, **(kwargs or {}))
        if operation == "bmm":  # All experts at once.
            return torch.stack([_LowRank(name.format(n), *weight.shape[1:]).times(x) for n, x in enumerate(args[0])])
        name = name.format(weight.storage_offset())
        if operation == "embedding":
            return _LowRank(name, weight.shape[1], len(weight)).rows(args[1])
        if operation == "linear":
            return _LowRank(name, weight.shape[1], len(weight), 0, (*args, None)[2]).times(args[0])
        bias = args[0] if operation == "addmm" else None
        return _LowRank(name, len(weight), weight.shape[1], 0, bias).times(args[place - 1])


def _run_unmodified(
    model: Any, lowered: Lowering, skipped: list[Block], prompts: list[Tensor], tables: set[str]
) -> list[Any]:
    layers = lowered.program.layers
    matrices = tables | {matrix.name for path, (layer, _) in layers.items() for matrix in layer.matrices(path)}
    read = {weight.path for weight in lowered.weights}
    idle = {module for block in skipped for module in block.module.modules()}
    products, weights, name_of = _LowRankProducts(), named_weights(model), first_names(model)

    @cache
    def stand_in(name: str) -> Tensor:
        (module, _, last), shape = name.rpartition("."), weights[name].shape
        if last == "weight" and module in matrices:
            return products.stand_in(module, shape)
        if f"{module}.0.down_proj" not in matrices:
            # Even a weight that is not read leaves the meta device, since `model.device` is that of the first.
            dtype = weights[name].dtype
            return _vector(name, shape).to(dtype) if name in read else torch.zeros((), dtype=dtype).expand(shape)
        if last.endswith("_bias"):
            names = (f"{module}.{expert}.{last.removesuffix('_bias')}.bias" for expert in range(shape[0]))
            return torch.stack([_vector(each, shape[1:]) for each in names])
        return products.stand_in(f"{module}.{{}}.{last}", shape)

    with restoring(model):
        for module in set(model.modules()) - idle:
            for table in module._parameters, module._buffers:
                table.update({key: stand_in(name_of[id(x)]) for key, x in table.items() if id(x) in name_of})
        for block in skipped:
            block.module.forward = partial(_skip, block.results)
        with products:
            return [run_model(model, prompt[None], use_cache=True) for prompt in prompts]


def _skip(results: int | None, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return hidden_states if results is None else (hidden_states, *[None] * (results - 1))
