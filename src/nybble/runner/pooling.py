"""Pooling: from a step's hidden states to the vectors of the prompts that it completes. Only those are fetched."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nybble.backends.memory import Memory
from nybble.core.messages import Fault, Request
from nybble.core.pooling import Method
from nybble.core.step import Chunk, ChunkResult
from nybble.layers.pooler import Pooler
from nybble.runner.input_batch import non_finite_chunks, with_rows

VECTOR_NOT_FINITE = Fault(
    "The model's output is not finite for this input. If its values outgrow float16, start with --dtype bfloat16. "
    "Otherwise its weights are damaged."
)


class PoolingRunner:
    """Takes the place of the sampler in a model that does not generate."""

    def __init__(self, pooler: Pooler, memory: Memory) -> None:
        self._pooler, self._memory = pooler, memory
        self._prompts: dict[int, _Prompt] = {}

    def add_request(self, request: Request) -> None:
        self._prompts[request.id] = _Prompt(request.pooling, len(request.prompt))

    def remove_request(self, request_id: int) -> None:
        del self._prompts[request_id]

    def launch(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Callable[[], list[ChunkResult]]:
        """Queues a step's pooling, and returns a function that waits for it."""
        hidden, download = hidden.float(), self._memory.download
        fetches, completed = {}, {}
        for number, (row, chunk) in enumerate(with_rows(chunks)):
            prompt, rows = self._prompts[chunk.request_id], hidden[row : row + len(chunk.token_ids)]
            if prompt.methods == ["all"]:
                fetches[number] = download(rows.clone())  # The next step writes over `hidden`.
                continue
            prompt.take_in(rows, chunk.start)
            if chunk.stop == prompt.length:
                completed[number] = prompt.vector()
        vectors = download(self._pooler(torch.stack(list(completed.values())))) if completed else list
        row_sums = download(hidden.sum(1))

        def collect() -> list[ChunkResult]:
            found = {number: fetch() for number, fetch in fetches.items()}
            found |= zip(completed, vectors(), strict=True)
            failed = set(non_finite_chunks(row_sums(), chunks))
            return [_result(found.get(number), is_finite=number not in failed) for number in range(len(chunks))]

        return collect


class _Prompt:
    """Pools a prompt chunk by chunk. After a preemption there is a new one, and the prompt is read again."""

    def __init__(self, methods: list[Method], length: int) -> None:
        self.methods, self.length = methods, length
        self._so_far: dict[Method, Tensor] = {}

    def take_in(self, rows: Tensor, start: int) -> None:
        for method in set(self.methods):
            self._so_far[method] = _joined(method, self._so_far.get(method), rows, start)

    def vector(self) -> Tensor:
        count = self.length
        divisors = {"mean": count, "mean_sqrt_len_tokens": math.sqrt(count), "weightedmean": count * (count + 1) / 2}
        return torch.cat([self._so_far[method] / divisors.get(method, 1) for method in self.methods])


def _joined(method: Method, before: Tensor | None, rows: Tensor, start: int) -> Tensor:
    match method:
        case "cls":
            return rows[0].clone() if before is None else before
        case "lasttoken":
            return rows[-1].clone()
        case "max":
            return rows.amax(0) if before is None else torch.maximum(before, rows.amax(0))
        case "weightedmean":
            rows = rows * torch.arange(start + 1, start + 1 + len(rows), device=rows.device)[:, None]
    return rows.sum(0) if before is None else before + rows.sum(0)


def _result(vectors: Tensor | None, *, is_finite: bool) -> ChunkResult:
    values = np.empty(0) if vectors is None else vectors.numpy()  # NumPy checks so few several times sooner.
    if is_finite and np.isfinite(values).all():
        return ChunkResult(pooled=values.tobytes())
    return ChunkResult(fault=VECTOR_NOT_FINITE)
