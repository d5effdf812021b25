"""The model runner: runs the scheduler's steps on one rank."""

import logging
import math
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nybble.backends.base import Backend, Replay
from nybble.backends.communicator import Communicator
from nybble.core.batch import Batch
from nybble.core.errors import StartupError
from nybble.core.messages import POSITION_BYTES, Fault, Request, Sampling
from nybble.core.multimodal import MultiModalItem, overlapping
from nybble.core.plan import Plan, VisionSpec
from nybble.core.step import PLACEHOLDER_TOKEN, Chunk, ChunkResult, Step
from nybble.layers.vision import VisionEncoder
from nybble.models.base import Model
from nybble.models.draft_heads import MtpHead
from nybble.runner import self_check
from nybble.runner.drafter import Drafter
from nybble.runner.input_batch import InputBatch, with_rows
from nybble.runner.kv_cache import allocate_kv_caches
from nybble.runner.lora import AdapterSlots
from nybble.runner.pooling import VECTOR_NOT_FINITE, PoolingRunner
from nybble.runner.sampler import Sampler, fault_of
from nybble.runner.sampling_step import NOT_FINITE, SamplingStep, compute_logits_shard

logger = logging.getLogger(__name__)
Pending = Callable[[], list[ChunkResult]]  # Waits for a step, and returns a result for each of its chunks.
_WARM_UP_TOKENS = 4
_HEAP_PATCHES = 1024  # Up to here activations are under 32 MiB each, so glibc's heap keeps them even between images.
_IMAGE_FAILED = Fault(
    "An image could not be encoded. The server's log says why; if it does not, start with --dtype bfloat16."
)


class ModelRunner:
    """Runs steps on one rank. Every rank of a replica runs every step, in order, and the leader samples."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        rank: int,
        backend: Backend,
        communicator: Communicator,
        drafter: Drafter | None = None,
        *,
        eager: bool,
    ) -> None:
        self._model, self._plan, self._backend, self._communicator = model, plan, backend, communicator
        limits, own, vision_encoder, hidden_size = plan.limits, plan.ranks[rank], model.visual, model.config.hidden_size
        first, stop = own.layers
        self.has_gpu = own.device.gpu is not None
        self._rank, self._own, self._drafter = rank, own, drafter
        self.queues_steps = self.has_gpu and not drafter  # A drafter waits for each step's tokens.
        self._is_last_stage = stop == model.config.num_hidden_layers
        self._next_needs_mm_embeddings = bool(vision_encoder and vision_encoder.reaches(stop))
        has_mtp_head = drafter and isinstance(drafter.head, MtpHead)
        reads_all_rows = plan.pooling and not (model.encoder and plan.pooling.methods == ["cls"])
        self._inputs = InputBatch(
            tokens=limits.max_num_batched_tokens,
            sequences=limits.max_num_seqs,
            context_length=limits.context_length,
            block_size=limits.block_size,
            windows=limits.window_blocks,
            with_states=limits.state_slots > 0,
            mm_shape=(vision_encoder.depth, hidden_size) if vision_encoder and vision_encoder.reaches(first) else None,
            hidden_size=model.stream_width(first) if first else 0,
            with_adapters=limits.adapter_slots > 0,
            whole_images=limits.whole_images and vision_encoder is not None,
            # An MTP head may read any row, and an adapter's slot is found by its token's row.
            with_logit_rows=not (self.has_gpu or reads_all_rows or limits.adapter_slots or has_mtp_head),
            memory=backend.memory,
            dtype=backend.dtype,
        )
        batch = self._inputs.batch
        slots = batch.adapter_slots
        self._adapters = None if slots is None else AdapterSlots(model, plan, rank, backend, slots)
        kv_caches = allocate_kv_caches(backend, own, limits, plan.kv_cache_dtype)

        def forward(batch: Batch) -> Tensor:
            hidden: Tensor = model.model.forward(batch, kv_caches, own.layers)
            return hidden

        # An encoder's attention reads its lengths on the host, and only the CPU's kernels pass over spare ones.
        is_uncapturable = model.encoder and (self.has_gpu or own.device.is_reference)
        cut_to = _with_host_lengths if model.encoder else Batch.first
        self._eager: Replay = lambda tokens: forward(cut_to(batch, tokens))
        self._forward = self._eager if eager or is_uncapturable else backend.capture(forward, batch)
        self._encoder = EncoderRunner(vision_encoder) if vision_encoder and not first else None
        self._requests: dict[int, Request] = {}
        # Requests that the sampler could not take. The other ranks will run them regardless, so they go through their
        # first step as plain requests, and then end with these faults.
        self._unadmitted: dict[int, Fault] = {}
        self._sampler: Sampler | None = None
        self._pooling: PoolingRunner | None = None
        if rank == plan.layout.leader(own.place.replica):
            if model.pooler is not None:
                self._pooling = PoolingRunner(model.pooler, backend.memory)
            else:
                self._sampler = Sampler(backend, limits.max_num_seqs, model.config.vocab_size)

    def launch(self, step: Step) -> Pending:
        """Runs a step, or if it `queues_steps`, only queues it. There are results on the leader, and none elsewhere."""
        self._update_requests(step)
        for slot, adapter in step.adapters.items():
            assert self._adapters
            self._adapters.load(slot, adapter)
        hidden, chunks = self._run_stage(step), step.chunks
        if not self._drafter or not chunks:
            return self._launch_head(hidden, chunks)
        hidden, tapped = hidden.tensor_split([self._model.config.hidden_size], 1)
        results = self._launch_head(hidden.contiguous(), chunks)()
        target_states = tapped if tapped.shape[1] else hidden
        results = self._drafter.follow(chunks, results, target_states, self._requests, self._sampler)
        return lambda: results

    def forget_requests(self) -> None:
        self._update_requests(Step([], released=list(self._requests)))
        if self._encoder:
            self._encoder.features.clear()

    def check(self) -> None:
        """Runs the kernels' self-test, warms up with a dummy request, and compares any CUDA graphs with eager calls."""
        plan, backend, head = self._plan, self._backend, self._model.lm_head
        lora_shapes = self._adapters.shapes if self._adapters else set()
        self_check.check_layers(self._model, plan, self._rank, backend, lora_shapes)
        if has_graphs := self._own.graph_tokens > 0:
            # Empty steps of every size compile all that a request could need. The largest shows that memory suffices.
            sizes = {plan.limits.max_num_batched_tokens, *self_check.step_sizes(backend, plan.limits)}
            for tokens in sorted(sizes, reverse=True):
                hidden = self._forward(tokens)[:, : self._model.config.hidden_size]
                if self._is_last_stage and head:
                    head.forward(hidden[: self._own.logit_rows])
        if any(result.fault for step in _warm_up_steps(plan) for result in self.launch(step)()):
            raise StartupError(
                f"The model's {'vectors' if plan.pooling else 'logits'} are not finite on a warm-up prompt. Its keys "
                "or values may outgrow float16: try --dtype bfloat16. Otherwise it is damaged: download or quantize "
                "it again."
            )
        if has_graphs and (eager := backend.memory.download(self._eager(1))()).isfinite().all():
            self_check.compare(self._forward(1), eager, "captured step", "one token", remedy="add --enforce-eager")
        self.forget_requests()
        if (names := backend.reference_operations) and not self._own.device.is_reference:
            logger.warning("With no kernel for this device, these run on PyTorch: %s.", ", ".join(sorted(names)))

    def _update_requests(self, step: Step) -> None:
        keeper = self._sampler or self._pooling
        for request_id in step.released:
            del self._requests[request_id]
            self._unadmitted.pop(request_id, None)
            if self._drafter:
                self._drafter.forget(request_id)
            if keeper:
                keeper.remove_request(request_id)
        for request in step.admitted:
            self._requests[request.id] = request
            if keeper:
                try:
                    keeper.add_request(request)
                except Exception as error:
                    self._unadmitted[request.id] = fault_of(error)
                    keeper.add_request(request.plain())

    def _run_stage(self, step: Step) -> Tensor:
        """The forward pass through this rank's layers. Returns a row for each token."""
        batch, tokens = self._inputs.batch, self._inputs.fill(step.chunks)
        if self._model.visual or self._model.encoder:
            self._inputs.place_tokens(step.chunks, self._requests)
        if self._model.encoder:
            self._inputs.choose_pooled_rows(step.chunks, self._requests)
        if self._encoder:
            self._encoder.run(step)
            self._inputs.write_mm_embeddings(step.chunks, self._requests, self._encoder.features)
        if not tokens:
            return torch.empty(0, 0)
        self._inputs.send()
        self._fill_placeholders(batch.token_ids[:tokens], step.chunks)
        if batch.hidden_states is not None:
            self._communicator.receive(batch.hidden_states[:tokens])
            if batch.mm_embeddings is not None:
                self._communicator.receive(batch.mm_embeddings[:tokens])
        hidden = self._forward(tokens)
        if not self._is_last_stage:
            self._communicator.send_on(hidden)
            if batch.mm_embeddings is not None and self._next_needs_mm_embeddings:
                self._communicator.send_on(batch.mm_embeddings[:tokens])
        return hidden

    def _launch_head(self, hidden: Tensor, chunks: list[Chunk]) -> Pending:
        head = self._model.lm_head
        if chunks and self._pooling:
            return self._with_own_faults(self._pooling.launch(hidden, chunks), chunks)
        if chunks and self._sampler and head:
            sampling = SamplingStep(self._sampler, head, self._own.logit_rows, hidden, chunks, self._requests)
            return self._with_own_faults(sampling.collect, chunks)
        if self._is_last_stage and head:
            compute_logits_shard(head, self._own.logit_rows, hidden, chunks, self._requests)
        return list  # A `Pending` with no results.

    def _fill_placeholders(self, token_ids: Tensor, chunks: list[Chunk]) -> None:
        """Replaces each PLACEHOLDER_TOKEN with the token that the step before sampled, which the GPU has by then."""
        awaited = {row: chunk.request_id for row, chunk in with_rows(chunks) if chunk.token_ids[0] == PLACEHOLDER_TOKEN}
        if not awaited:
            return
        if self._sampler:
            rows = self._backend.memory.upload(torch.tensor(list(awaited)))
            token_ids.index_copy_(0, rows, self._sampler.last_tokens(list(awaited.values())))
        self._communicator.broadcast(token_ids)

    def _with_own_faults(self, pending: Pending, chunks: list[Chunk]) -> Pending:
        """Adds the causes that only the runner knows of: a failed admission, and an image that became NaN."""
        if not self._model.visual and not self._unadmitted:
            return pending
        faults = [self._unadmitted.get(each.request_id) for each in chunks]
        shown = [overlapping(self._requests[each.request_id].mm_items, each.start, each.stop) for each in chunks]

        def explain(result: ChunkResult, fault: Fault | None, mm_items: Sequence[MultiModalItem]) -> ChunkResult:
            if mm_items and result.fault in (NOT_FINITE, VECTOR_NOT_FINITE):
                return ChunkResult(fault=_IMAGE_FAILED)
            return ChunkResult(fault=fault) if fault else result

        return lambda: list(map(explain, pending(), faults, shown))


class EncoderRunner:
    """Runs the vision encoder, and keeps its outputs in the encoder cache until the scheduler evicts them."""

    def __init__(self, vision_encoder: VisionEncoder) -> None:
        self._vision_encoder = vision_encoder
        self.features: dict[bytes, Tensor] = {}  # An image whose encoding failed has none.

    def run(self, step: Step) -> None:
        for key in step.evicted:
            self.features.pop(key, None)
        for mm_item in step.encoded:
            try:
                self.features[mm_item.key] = self._encode(mm_item)
            except Exception:  # Most likely for lack of memory. It ends the requests that show this image.
                logger.exception("Encoding an image failed")

    def _encode(self, mm_item: MultiModalItem) -> Tensor:
        backend, colours = self._vision_encoder.backend, torch.frombuffer(bytearray(mm_item.pixels), dtype=torch.uint8)
        mean, deviation = backend.memory.upload(torch.tensor([mm_item.mean, mm_item.deviation], dtype=torch.float32))
        pixels = backend.memory.upload(colours).view(*mm_item.shape, 3).float().sub_(mean).div_(deviation)
        is_large = mm_item.tokens * self._vision_encoder.patches_per_token > _HEAP_PATCHES
        with backend.reusing_buffers() if is_large else nullcontext():
            features = self._vision_encoder.forward(pixels.to(backend.dtype)).clone()
        if len(features) != mm_item.tokens:
            raise ValueError(f"an image of shape {mm_item.shape} has {len(features)} tokens, not {mm_item.tokens}")
        return features


def dummy_mm_item(vision: VisionSpec, tokens: int) -> MultiModalItem:
    """An image that is a strip of noise, one token high."""
    shape = 1, vision.token_side, tokens * vision.token_side
    mean, deviation = vision.processing["image"].normalization()
    pixels = random.Random(0).randbytes(3 * math.prod(shape))
    return MultiModalItem(key=b"", shape=shape, pixels=pixels, mean=mean, deviation=deviation, start=0, stop=tokens)


def _warm_up_steps(plan: Plan) -> list[Step]:
    """A dummy request: a prefill, with an image if the model takes any, and then a decode."""
    limits, pooling = plan.limits, plan.pooling
    # The graphs are then compared on the last step's batch, so that must be of one token. Pooling has no decode.
    most = 1 if pooling and not plan.is_encoder else _WARM_UP_TOKENS
    prompt = [0] * min(most, limits.max_num_batched_tokens, limits.context_length - 1)
    blocks = list(range(math.ceil((len(prompt) + 1) / limits.block_size)))
    request = Request(
        id=0,
        prompt=prompt,
        sampling=Sampling(max_tokens=2),
        mm_items=[dummy_mm_item(plan.vision, len(prompt))] if plan.vision else [],
        positions=bytes(POSITION_BYTES * len(prompt) if plan.is_encoder else 0),
        pooling=pooling.methods if pooling else [],
    )
    chunk = partial(Chunk, request_id=0, blocks=blocks, window_blocks=dict.fromkeys(limits.window_blocks, blocks))
    prefill = chunk(start=0, token_ids=prompt, state_writes={len(prompt): 0}, samples=not pooling)
    decode = chunk(start=len(prompt), token_ids=[0], state_read=0, samples=True)  # It keeps no state, so it can repeat.
    first = Step([prefill], [request], encoded=request.mm_items)
    return [first] if pooling else [first, Step([decode])]


def _with_host_lengths(batch: Batch, tokens: int) -> Batch:
    lengths = torch.tensor([each.new for each in batch.lengths], dtype=torch.int32)
    return replace(batch.first(tokens), query_lengths=lengths)
