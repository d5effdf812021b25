"""Before the port opens, the kernels meet the reference on this model's own shapes.

The reference runs on the host. A back end with several variants of a kernel, by row count, has each of them checked.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from msgspec.structs import replace
from torch import Tensor

from nybble.backends.protocol import Backend, CardBackend, Expert, LatentHeads, Packed
from nybble.backends.reference.backend import ReferenceBackend
from nybble.checkpoint.dummy import MadeUpWeights
from nybble.core.batch import Batch, PagedCache
from nybble.core.errors import StartupError
from nybble.core.messages import Request, Sampling
from nybble.core.pictures import Picture
from nybble.core.plan import AnyCacheSpec, CacheSpec, FloatType, Limits, RankPlan, Share, VisionSpec
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight, Weight
from nybble.layers.attention import Attention
from nybble.layers.experts import Experts
from nybble.layers.latent_attention import LatentAttention
from nybble.layers.mlp import Mlp
from nybble.layers.norm import LayerNorm, RmsNorm
from nybble.layers.vision import SegmentAttention
from nybble.models.decoder import LanguageModel
from nybble.runner.batching import BatchBuffers
from nybble.runner.card_sampler import CardSampler

_TOLERANCE = 0.05  # Rounding activations to int8 costs a tenth of this, and to FP8 a half.
_EXPERTS_TOLERANCE = 0.08  # They are rounded three times.
_MOST_ROWS = 1024  # Past this, a matrix's kernel no longer changes.
_TOKENS = 5
_CONTEXT = 150  # More than one tile, and more than one piece.
_OUTPUTS = 48
_HEADS = 2
_FEW_EXPERTS = 3

Trial = Callable[[Backend], Tensor]


def check_linear(backend: Backend, weight: Weight, packed: Packed, kernel: str, name: str) -> None:
    reference, counts = ReferenceBackend(), [rows for rows in backend.trial_rows if rows <= _MOST_ROWS]
    x = _noise(weight.inputs, max(counts))
    first = max(0, weight.outputs - _OUTPUTS)
    expected = reference.linear(x, reference.pack(weight.cut_outputs((first, weight.outputs))))
    if not expected.isfinite().all():
        raise StartupError(f"The weights of {name} are not all finite. Download or quantize the model again.")
    x = _activations(backend, x)
    for rows in counts:
        where = f"{name} ({weight.inputs} inputs, {weight.outputs} outputs, {rows} rows)"
        compare(backend.linear(x[:rows], packed)[:, first:], expected[:rows], f"{kernel} kernel", where)


def step_sizes(backend: Backend, limits: Limits) -> list[int]:
    """Between them, they take every variant of a kernel that a step can."""
    return sorted({min(rows, limits.step_tokens) for rows in backend.trial_rows})


def check_layers(model: LanguageModel, plan: RankPlan, backend: Backend, limits: Limits, dtype: FloatType) -> None:
    paging, sizes = _Paging(limits.block_size, dtype), step_sizes(backend, limits)
    trials = {(kernel, where): trial for kernel, where, trial in _trials(model, plan, sizes, paging)}
    for (kernel, where), trial in trials.items():
        tolerance = _EXPERTS_TOLERANCE if kernel == "experts" else _TOLERANCE
        compare(trial(backend), trial(ReferenceBackend()), f"{kernel} kernel", where, tolerance)


def compare(found: Tensor, expected: Tensor, suspect: str, where: str, tolerance: float = _TOLERANCE) -> None:
    found, expected = found.cpu().float(), expected.cpu().float()
    if not (found - expected).square().sum() <= tolerance**2 * expected.square().sum():
        remedy = (
            "add --enforce-eager" if suspect == "captured step" else "choose other kernels, such as --kernels reference"
        )
        raise StartupError(
            f"The {suspect} disagrees with the reference on {where}. This is a fault in Nybble: "
            f"please report it, and meanwhile {remedy}."
        )


@dataclass(frozen=True)
class _Paging:
    block_size: int
    dtype: FloatType

    def attend(
        self,
        backend: Backend,
        spec: AnyCacheSpec,
        widths: list[int],
        rotary_size: int,
        layer: Callable[[Tensor, Tensor, Tensor, Tensor, PagedCache, Batch], Tensor],
    ) -> Tensor:
        """A prompt, then its next token beside a short prompt. Each result weighs the same, however many tokens."""
        size, memory = self.block_size, backend.memory
        blocks = list(range(math.ceil((_CONTEXT + 1) / size) + math.ceil(_TOKENS / size)))
        buffers = BatchBuffers(
            tokens=_CONTEXT, sequences=2, context_length=len(blocks) * size, block_size=size, memory=memory
        )
        cache = backend.allocate_cache(spec, len(blocks), size, self.dtype)
        frequencies = memory.upload(torch.linspace(1, 0, rotary_size // 2, dtype=torch.float32))
        axes = memory.upload(torch.zeros(rotary_size // 2, dtype=torch.int32))
        prompt = Chunk(request_id=0, start=0, token_ids=[0] * _CONTEXT, blocks=blocks)
        beside = Chunk(request_id=1, start=0, token_ids=[0] * _TOKENS, blocks=blocks[::-1])
        results = []
        for chunks in [prompt], [replace(prompt, start=_CONTEXT, token_ids=[0]), beside]:
            batch = buffers.batch.first(buffers.fill(chunks))
            buffers.send()
            queries, keys, values = _activations(backend, _noise(sum(widths), len(batch.slots))).split(widths, 1)
            results.append(
                layer(queries, keys, values, backend.rotation(batch.positions, axes, frequencies, 1.0), cache, batch)
            )
        return torch.cat([results[0][-_TOKENS:], results[1][:1].expand(_TOKENS, -1), results[1][1:] / 4])


def _trials(
    model: LanguageModel, plan: RankPlan, sizes: list[int], paging: _Paging
) -> Iterator[tuple[str, str, Trial]]:
    """Each with its kernel and its shape. Many are the same."""
    config = model.config
    yield "table", f"a width of {config.hidden_size}", partial(_embed_and_score, config.hidden_size)
    yield (
        "activation",
        "gated_silu",
        lambda backend: backend.gated_silu(*_activations(backend, _noise(256)).chunk(2, 1)),
    )
    if plan.device.card:
        yield "sampling", f"{config.vocab_size} tokens", partial(_draw, config.vocab_size)
    caches = dict(zip(range(*plan.blocks), plan.caches, strict=True))
    for path, layer in model.named_modules():
        if (block := model.block_of(path)) not in caches:
            continue
        if isinstance(layer, Attention) and isinstance(cache := caches[block], CacheSpec) and cache.heads:
            heads, window = layer.qkv.runs[0].widths[0] // cache.head_size, layer.shape.window
            where = f"{heads} query and {cache.heads} cached heads of size {cache.head_size}"
            where += f", in a window of {window}" if window else ""
            yield "attention", where, partial(_attend, heads, cache, window, paging)
        elif isinstance(layer, LatentAttention):
            yield (
                "latent attention",
                f"latents of size {layer.cache.width}",
                partial(_attend_latent, layer.heads, paging),
            )
        elif isinstance(layer, SegmentAttention):
            yield "vision attention", f"heads of size {layer.head_size}", partial(_attend_segments, layer.head_size)
        elif isinstance(layer, RmsNorm | LayerNorm):
            yield type(layer).__name__, f"a size of {layer.size}", partial(_normalize, layer)
        elif isinstance(layer, Mlp):
            yield "activation", layer.activation, partial(_activate, layer)
        elif isinstance(layer, Experts):
            names = {f"{path}.{number}.up_proj" for number in range(layer.shape.experts)} | {f"{path}.up_proj"}
            for share in (share for share in plan.shares if not names.isdisjoint(share.names)):
                for rows in sizes:
                    where = (
                        f"{layer.shape.routing.chosen} of {layer.shape.experts} experts ({share.kernel}, {rows} rows)"
                    )
                    yield "experts", where, partial(_mix, layer, share, rows)


def _embed_and_score(width: int, backend: Backend) -> Tensor:
    table = backend.pack_table(FloatWeight(_noise(width, _OUTPUTS) / width**0.5))
    return backend.linear(backend.embed(backend.memory.upload(torch.arange(_TOKENS, dtype=torch.int32)), table), table)


def _draw(size: int, backend: Backend) -> Tensor:
    """Returns a row for each token, so that any wrong one is a large error. The logits leave no draw to rounding."""
    cuts = Sampling(max_tokens=1, temperature=0.9, top_k=20, top_p=0.8, repetition_penalty=1.5)
    samplings = [Sampling(max_tokens=1), *(replace(cuts, seed=seed) for seed in range(3))]
    sampler, ids = CardSampler(cast(CardBackend, backend), len(samplings), size), range(len(samplings))
    for number, sampling in zip(ids, samplings, strict=True):
        sampler.admit(Request(id=number, prompt=list(range(0, size, 3)), sampling=sampling))
    tokens = sampler.draw(backend.memory.upload(3 * _noise(size, len(ids))), ids, [1] * len(ids))
    return tokens[:, None] == torch.arange(size, device=tokens.device)


def _attend(heads: int, spec: CacheSpec, window: int | None, paging: _Paging, backend: Backend) -> Tensor:
    def layer(queries: Tensor, keys: Tensor, values: Tensor, turns: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        rotated = backend.rotate_and_cache(queries, keys, values, turns, cache, batch)
        return backend.paged_attention(rotated, cache, batch, spec.head_size**-0.5, window)

    widths = [count * spec.head_size for count in (heads, spec.heads, spec.heads)]
    return paging.attend(backend, spec, widths, spec.head_size, layer)


def _attend_latent(heads: LatentHeads, paging: _Paging, backend: Backend) -> Tensor:
    latent, rotary = heads.cache.latent_size, heads.cache.rotary_size
    weight = FloatWeight(_noise(latent, _HEADS * (heads.plain_size + heads.value_size)) / latent**0.5)
    expansion, scale = backend.pack_expansion(weight, heads), (heads.plain_size + rotary) ** -0.5

    def layer(queries: Tensor, latents: Tensor, keys: Tensor, turns: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        return backend.latent_attention(queries, latents, keys, turns, expansion, cache, batch, scale)

    return paging.attend(backend, heads.cache, [_HEADS * (heads.plain_size + rotary), latent, rotary], rotary, layer)


def _attend_segments(head_size: int, backend: Backend) -> Tensor:
    queries, keys, values = _activations(backend, _noise(3 * _HEADS * head_size, _CONTEXT)).chunk(3, 1)
    rotation = None if head_size % 2 else backend.memory.upload(_noise(head_size, _CONTEXT).cos())
    lengths = backend.memory.upload(torch.tensor([_TOKENS, _CONTEXT - _TOKENS], dtype=torch.int32))
    return backend.segment_attention(queries, keys, values, rotation, lengths, head_size)


def _normalize(layer: RmsNorm | LayerNorm, backend: Backend) -> Tensor:
    x, residual = _activations(backend, _noise(2 * layer.size)).chunk(2, 1)
    weight, bias = map(backend.memory.upload, _noise(layer.size, 2))
    if isinstance(layer, LayerNorm):
        return backend.layer_norm(backend.add(x, residual), weight, bias, layer.epsilon)
    return torch.cat(backend.add_rms_norm(x, residual, weight, layer.epsilon))


def _activate(layer: Mlp, backend: Backend) -> Tensor:
    return backend.activate(_activations(backend, _noise(256)), layer.activation)


def _mix(layer: Experts, share: Share, rows: int, backend: Backend) -> Tensor:
    """The model's routing, over a few small experts in the form of its own. Those were checked as they were packed."""
    shape, width = layer.shape, 256
    spec = replace(share.spec, inputs=width, outputs=width, group_size=min(share.spec.group_size, width))
    made_up = MadeUpWeights()
    few = [backend.pack(made_up.weight(str(number), spec, bias=False), share.kernel) for number in range(_FEW_EXPERTS)]
    experts = [Expert(*(few[(number + place) % _FEW_EXPERTS] for place in range(3))) for number in range(shape.experts)]
    bias = backend.memory.upload(_noise(shape.experts)[0] / 10) if shape.biased else None
    chosen, weights = backend.route(backend.memory.upload(_noise(shape.experts, rows)), shape.routing, bias)
    return backend.experts(_activations(backend, _noise(width, rows)), chosen, weights, backend.pack_experts(experts))


def trial_picture(vision: VisionSpec, tokens: int) -> Picture:
    """A strip of noise, one token high."""
    shape = 1, vision.token_side, tokens * vision.token_side
    mean, deviation = vision.processing["image"].normalization()
    pixels = random.Random(0).randbytes(3 * math.prod(shape))
    return Picture(key=b"", shape=shape, pixels=pixels, mean=mean, deviation=deviation, start=0, stop=tokens)


def _noise(width: int, rows: int = _TOKENS) -> Tensor:
    return torch.randn(rows, width, dtype=torch.float32, generator=torch.Generator().manual_seed(0))


def _activations(backend: Backend, x: Tensor) -> Tensor:
    return x.to(backend.memory.device, backend.dtype)
