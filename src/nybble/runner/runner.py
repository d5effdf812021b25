"""Runs the scheduler's steps on one rank."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from nybble.backends.protocol import Backend
from nybble.core.batch import Batch
from nybble.core.errors import StartupError
from nybble.core.messages import Fault, Request, Sampling
from nybble.core.plan import Plan
from nybble.core.step import Chunk, ChunkResult, Step
from nybble.models.decoder import LanguageModel
from nybble.runner.batching import BatchBuffers
from nybble.runner.decoding import decode
from nybble.runner.encoder import Encoder
from nybble.runner.sampler import Sampler
from nybble.runner.self_check import check_layers, trial_picture


class Runner:
    """An `Executor`: `submit` runs the forward pass, and `collect` samples."""

    depth = 1

    def __init__(self, model: LanguageModel, plan: Plan, rank: int, backend: Backend, *, eager: bool) -> None:
        self._model, self._plan, self._backend = model, plan, backend
        limits = plan.limits
        self._buffers = BatchBuffers(
            tokens=limits.step_tokens,
            sequences=limits.max_sequences,
            context_length=limits.context_length,
            block_size=limits.block_size,
            features=(model.visual.depth, model.config.hidden_size) if model.visual else None,
        )
        batch = self._buffers.batch
        caches = [
            backend.allocate_cache(spec, limits.cache_blocks, limits.block_size, plan.cache_dtype)
            for spec in plan.ranks[rank].caches
        ]

        def forward(batch: Batch) -> Tensor:
            return model.model.forward(batch, caches)

        self._forward = (lambda tokens: forward(batch.first(tokens))) if eager else backend.capture(forward, batch)
        self._encoder = Encoder(model.visual) if model.visual else None
        self._samplers: dict[int, Sampler] = {}
        self._chunks: list[Chunk] = []
        self._unseen: list[int] = []  # The chunks with a picture that could not be encoded.
        self._hidden = torch.empty(0, 0)

    def submit(self, step: Step) -> None:
        for request_id in step.released:
            del self._samplers[request_id]
        for request in step.admitted:
            self._samplers[request.id] = Sampler(request, self._backend)
        self._chunks = step.chunks
        tokens = self._buffers.fill(step.chunks)
        if self._encoder:
            self._encoder.run(step)
            self._unseen = list(self._show_pictures(self._encoder.features))
        if tokens:
            self._hidden = self._forward(tokens)

    def collect(self) -> list[ChunkResult]:
        results = decode(self._hidden, self._chunks, self._samplers, self._model.lm_head, self._backend)
        for index in self._unseen:
            results[index] = ChunkResult(fault=Fault("A picture could not be encoded. The server's log says why."))
        return results

    def forget_requests(self) -> None:
        self._samplers.clear()
        if self._encoder:
            self._encoder.features.clear()

    def check(self) -> None:
        """Compares kernels with the reference, then runs one prefill, with a picture if it can, and one decode."""
        limits = self._plan.limits
        check_layers(self._model, self._backend, limits.block_size, self._plan.cache_dtype)
        prompt = [0] * min(4, limits.step_tokens, limits.context_length - 1)
        blocks = list(range(math.ceil((len(prompt) + 1) / limits.block_size)))
        pictures = [trial_picture(self._plan.vision, len(prompt))] if self._plan.vision else []
        admitted = [Request(id=0, prompt=prompt, sampling=Sampling(max_tokens=2), pictures=pictures)]
        for start, token_ids in (0, prompt), (len(prompt), [0]):
            chunk = Chunk(request_id=0, start=start, token_ids=token_ids, blocks=blocks, samples=True)
            self.submit(Step([chunk], admitted, encoded=[] if start else pictures))
            if self.collect()[0].fault:
                raise StartupError(
                    "The model's logits are not finite on a trial prompt, so its weights or config are damaged. "
                    "Download or quantize it again."
                )
        self.forget_requests()

    def _show_pictures(self, features: Mapping[bytes, Tensor]) -> Iterator[int]:
        """Yields the index of each chunk that lacks features."""
        row = 0
        for index, chunk in enumerate(self._chunks):
            request = self._samplers[chunk.request_id].request
            if request.pictures and not self._buffers.show_pictures(row, chunk, request, features):
                yield index
            row += len(chunk.token_ids)
