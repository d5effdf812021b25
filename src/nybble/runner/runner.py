"""Runs the scheduler's steps on one rank."""

import math

import torch
from torch import Tensor

from nybble.backends.protocol import Backend, Communicator
from nybble.core.batch import Batch
from nybble.core.errors import StartupError
from nybble.core.messages import Fault, Request, Sampling
from nybble.core.pictures import overlapping
from nybble.core.plan import Plan
from nybble.core.step import Chunk, ChunkResult, Step
from nybble.models.decoder import LanguageModel
from nybble.runner.batching import BatchBuffers
from nybble.runner.decoding import NOT_FINITE, decode, lend_logits
from nybble.runner.encoder import Encoder
from nybble.runner.sampler import Sampler
from nybble.runner.self_check import check_layers, trial_picture

_UNSEEN = Fault(
    "A picture could not be encoded. The server's log says why; if it does not, start with --dtype bfloat16."
)


class Runner:
    """Every rank of a replica runs every step, in order. The leader's results are the replica's."""

    def __init__(
        self, model: LanguageModel, plan: Plan, rank: int, backend: Backend, communicator: Communicator, *, eager: bool
    ) -> None:
        self._model, self._plan, self._backend, self._communicator = model, plan, backend, communicator
        limits, own, tower, hidden_size = plan.limits, plan.ranks[rank], model.visual, model.config.hidden_size
        first, stop = own.blocks
        self._is_last_stage = stop == model.config.num_hidden_layers
        self._is_leader = rank == plan.layout.leader(own.place.replica)
        self._next_needs_features = bool(tower and tower.reaches(stop))
        self._buffers = BatchBuffers(
            tokens=limits.step_tokens,
            sequences=limits.max_sequences,
            context_length=limits.context_length,
            block_size=limits.block_size,
            features=(tower.depth, hidden_size) if tower and tower.reaches(first) else None,
            stream_width=hidden_size if first else 0,
        )
        batch = self._buffers.batch
        caches = [
            backend.allocate_cache(each, limits.cache_blocks, limits.block_size, plan.cache_dtype)
            for each in own.caches
        ]

        def forward(batch: Batch) -> Tensor:
            return model.model.forward(batch, caches, own.blocks)

        self._forward = (lambda tokens: forward(batch.first(tokens))) if eager else backend.capture(forward, batch)
        self._encoder = Encoder(tower) if tower and not first else None
        self._requests: dict[int, Request] = {}
        self._samplers: dict[int, Sampler] = {}

    def run(self, step: Step) -> list[ChunkResult]:
        """Returns a result for each chunk on the leader, and none elsewhere."""
        self._update_requests(step)
        hidden = self._run_stage(step)
        if self._is_leader:
            return self._sample(hidden, step.chunks)
        if self._is_last_stage:
            lend_logits(hidden, step.chunks, self._model.lm_head)
        return []

    def forget_requests(self) -> None:
        self._requests.clear()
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
            if any(result.fault for result in self.run(Step([chunk], admitted, encoded=[] if start else pictures))):
                raise StartupError(
                    "The model's logits are not finite on a trial prompt. Its keys or values may outgrow a float16 "
                    "cache: try --dtype bfloat16. Otherwise it is damaged: download or quantize it again."
                )
        self.forget_requests()

    def _update_requests(self, step: Step) -> None:
        for request_id in step.released:
            del self._requests[request_id]
            self._samplers.pop(request_id, None)
        for request in step.admitted:
            self._requests[request.id] = request
            if self._is_leader:
                self._samplers[request.id] = Sampler(request, self._backend)

    def _run_stage(self, step: Step) -> Tensor:
        batch, tokens = self._buffers.batch, self._buffers.fill(step.chunks)
        if self._model.visual:
            self._buffers.place_pictures(step.chunks, self._requests)
        if self._encoder:
            self._encoder.run(step)
            self._buffers.show_pictures(step.chunks, self._requests, self._encoder.features)
        if not tokens:
            return torch.empty(0, 0)
        if batch.stream is not None:
            self._communicator.receive(batch.stream[:tokens])
            if batch.features is not None:
                self._communicator.receive(batch.features[:tokens])
        hidden = self._forward(tokens)
        if not self._is_last_stage:
            self._communicator.send_on(hidden)
            if batch.features is not None and self._next_needs_features:
                self._communicator.send_on(batch.features[:tokens])
        return hidden

    def _sample(self, hidden: Tensor, chunks: list[Chunk]) -> list[ChunkResult]:
        results = decode(hidden, chunks, self._samplers, self._model.lm_head, self._backend)
        for index, chunk in enumerate(chunks):
            pictures = self._requests[chunk.request_id].pictures
            if results[index].fault is NOT_FINITE and overlapping(pictures, chunk.start, chunk.stop):
                results[index] = ChunkResult(fault=_UNSEEN)
        return results
