"""The kernel tests: small pieces of work on made-up inputs, whose results a back end must share with the reference.

self_check.py runs them on a model's own shapes, and `nybble check-kernels` on fixed ones.
"""

import dataclasses
import math
from collections.abc import Callable, Container

import torch
from msgspec.structs import replace
from torch import Tensor

from nybble.backends.base import Backend
from nybble.backends.operands import Activation, Expert, LatentHeads, LoraSlots
from nybble.checkpoint.dummy import DummyWeights
from nybble.core.adapters import NO_ADAPTER
from nybble.core.batch import NO_SLOT, Batch, KVCache
from nybble.core.messages import Request, Sampling
from nybble.core.specs import AttentionSpec, IndexerSpec, KVCacheDtype, KVCacheSpec, StateSpec, WeightSpec
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight, IntegerWeight, Weight
from nybble.layers.experts import MixtureShape
from nybble.runner.input_batch import InputBatch
from nybble.runner.sampler import Sampler

KernelTest = Callable[[Backend], Tensor]

_TOKENS = 5
_LORA_TOKENS = 20  # More than one tile.
_CONTEXT = 150  # More than one tile, one split and one block.
_WINDOW = 8  # So short that one position too many shows.
_CAP = 1.0  # Of scores, logits and experts' products. So low that most of them feel it.
_REACH = 20  # Of a relative position bias.
_CHOSEN = 130  # Enough for a GPU to split a choice, and to expand a prompt's start.
_HEADS = 2
_FEW_EXPERTS = 3
_EXPERT_WIDTH = 256
_RECURRENT_PROMPT = 70  # More than one chunk of a chunkwise scan.


@dataclasses.dataclass(frozen=True)
class Paging:
    """A KV cache for the tests of attention."""

    block_size: int
    dtype: KVCacheDtype
    is_spoiled: bool = False  # The cache's blocks were a failed request's, and hold NaN.

    def attend(
        self,
        backend: Backend,
        spec: KVCacheSpec,
        widths: list[int],
        rotary_size: int,
        layer: Callable[[Tensor, Tensor, Tensor, Tensor, KVCache, Batch], Tensor],
    ) -> Tensor:
        """A prompt in two chunks, a token beside a short prompt, and one alone. Each result weighs about the same."""
        size, memory, cached = self.block_size, backend.memory, _CONTEXT - _TOKENS
        blocks = list(range(math.ceil((_CONTEXT + 2) / size) + math.ceil(_TOKENS / size)))
        buffers = InputBatch(
            tokens=_CONTEXT, sequences=2, context_length=len(blocks) * size, block_size=size, memory=memory
        )
        cache = backend.allocate_kv_cache(spec, len(blocks), size, self.dtype)
        floats = [cache.keys, cache.values] if cache.scales is None else [cache.scales]
        for pages in floats if self.is_spoiled else ():
            pages.fill_(math.nan)
        frequencies = memory.upload(torch.linspace(1, 0, rotary_size // 2, dtype=torch.float32))
        axes = memory.upload(torch.zeros(rotary_size // 2, dtype=torch.int32))

        def step(start: int, tokens: int, *others: Chunk) -> Tensor:
            chunk = Chunk(request_id=0, start=start, token_ids=[0] * tokens, blocks=blocks)
            batch = buffers.batch.first(buffers.fill([chunk, *others]))
            buffers.send()
            queries, keys, values = activations(backend, noise(sum(widths), len(batch.slot_mapping), start)).split(
                widths, 1
            )
            return layer(queries, keys, values, backend.cos_sin(batch.positions, axes, frequencies, 1.0), cache, batch)

        first, second = step(0, cached)[-_TOKENS:], step(cached, _TOKENS)
        mixed = step(_CONTEXT, 1, Chunk(request_id=1, start=0, token_ids=[0] * _TOKENS, blocks=blocks[::-1]))
        return torch.cat([first, second, 2 * mixed[:1], mixed[1:] / 4, 2 * step(_CONTEXT + 1, 1)])


def attend(
    heads: int,
    spec: AttentionSpec,
    paging: Paging,
    backend: Backend,
    *,
    slides: bool,
    rotary_size: int = 0,
    is_capped: bool = False,
    has_sinks: bool = False,
    sees_whole_images: bool = False,
) -> Tensor:
    """RoPE and PagedAttention. RoPE rotates all of a head, or just its first `rotary_size` values.

    If it `sees_whole_images`, each chunk ends in one.
    """
    upload, window, cap = backend.memory.upload, _WINDOW if slides else None, _CAP if is_capped else None
    sinks = upload(noise(heads)[0] + math.log(window or _CONTEXT)) if has_sinks else None  # Each takes about half.

    def layer(queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        rotated = backend.apply_rope_and_cache(queries, keys, values, cos_sin, cache, batch)
        later = [left * (left < _TOKENS) for new, _ in batch.lengths for left in reversed(range(new))]
        ahead = upload(torch.tensor(later, dtype=torch.int32)) if sees_whole_images else None
        scale = spec.head_size**-0.5
        return backend.paged_attention(rotated, cache, batch, scale, window, soft_cap=cap, sinks=sinks, ahead=ahead)

    widths = [count * spec.head_size for count in (heads, spec.heads, spec.heads)]
    return paging.attend(backend, spec, widths, rotary_size or spec.head_size, layer)


def rope(heads: int, head_size: int, rotary_size: int, backend: Backend) -> Tensor:
    cos_sin = backend.memory.upload(noise(rotary_size, seed=1).cos())
    return backend.apply_rope(activations(backend, noise(heads * head_size)), cos_sin, head_size)


def scale_by_position(width: int, length: int, backend: Backend) -> Tensor:
    """The positions lie on both sides of the first two steps of the factor."""
    positions = torch.tensor([0, length - 1, length, 2 * length - 1, 2 * length]).clamp(max=2**31 - 1).int()
    x = activations(backend, noise(width, len(positions)))
    return backend.scale_by_position(x, backend.memory.upload(positions[:, None].repeat(1, 3)), 1.0, length)


def pass_on_nan(spec: WeightSpec, kernel: str, paging: Paging, backend: Backend) -> Tensor:
    """Which tokens a first token of NaN reaches, through a norm, a product, an activation and attention.

    It must reach all of its own sequence and none of another, since that is how a damaged request fails.
    """
    weight, cached = backend.pack(_made_up("", spec, bias=False), kernel), AttentionSpec(spec.outputs // 128, 128)
    ones = backend.memory.upload(torch.ones(spec.inputs, dtype=torch.float32))

    def layer(queries: Tensor, keys: Tensor, x: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        if len(x) == _CONTEXT - _TOKENS:
            x[0] = math.nan
        wide = backend.linear(backend.rms_norm(x, ones, 1e-6), weight)
        rotated = backend.apply_rope_and_cache(
            queries, keys, backend.activate(wide, "silu", wide), cos_sin, cache, batch
        )
        return backend.paged_attention(rotated, cache, batch, cached.head_size**-0.5, None)

    results = paging.attend(backend, cached, [spec.outputs, spec.outputs, spec.inputs], cached.head_size, layer)
    return results.isnan().any(1)


def attend_latent(heads: LatentHeads, paging: Paging, backend: Backend, *, count: int = _HEADS) -> Tensor:
    """MLA. If it is sparse, the indexer chooses few enough positions that the test's context has more."""
    latent, rotary, indexer = heads.cache.latent_size, heads.cache.rotary_size, heads.cache.indexer
    weight = FloatWeight(noise(latent, count * (heads.qk_nope_head_dim + heads.value_size)) / latent**0.5)
    kv_b_proj, scale = backend.pack_kv_b_proj(weight, heads), (heads.qk_nope_head_dim + rotary) ** -0.5

    def layer(queries: Tensor, latents: Tensor, keys: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        given = queries, latents, keys, cos_sin, kv_b_proj, cache, batch, scale
        if not indexer:
            return backend.latent_attention(*given)
        few = replace(indexer, top_k=_CHOSEN)
        return backend.sparse_latent_attention(*given, _select(few, rotary, backend, cache, batch))

    widths = [count * (heads.qk_nope_head_dim + rotary), latent, rotary]
    return paging.attend(backend, heads.cache, widths, rotary, layer)


def _select(indexer: IndexerSpec, rotary_size: int, backend: Backend, cache: KVCache, batch: Batch) -> Tensor:
    """Its inputs are small integers, so scores are exact in any float type, and rounding cannot change a choice."""
    tokens, seed = len(batch.slot_mapping), batch.lengths[0].context
    widths = [indexer.heads * indexer.head_size, indexer.head_size, indexer.heads, rotary_size]
    *parts, cos_sin = noise(sum(widths), tokens, seed).round().split(widths, 1)
    queries, keys, weights = (activations(backend, x.contiguous()) for x in parts)
    cos_sin = backend.memory.upload(cos_sin.contiguous())
    return backend.select_tokens(queries, keys, weights, cos_sin, indexer, cache, batch)


def attend_segments(
    head_size: int, backend: Backend, *, group: int = 1, slides: bool = False, is_biased: bool = False
) -> Tensor:
    """An encoder's attention, with a scale of its own. Each KV head has a `group` of query heads."""
    widths = [count * _HEADS * head_size for count in (group, 1, 1)]
    queries, keys, values = activations(backend, noise(sum(widths), _CONTEXT)).split(widths, 1)
    cos_sin = None if head_size % 2 else backend.memory.upload(noise(head_size, _CONTEXT).cos())
    lengths = torch.tensor([_TOKENS, _CONTEXT - _TOKENS], dtype=torch.int32)
    bias = backend.memory.upload(noise(2 * _REACH + 1, group * _HEADS)) if is_biased else None
    scale, window = 0.75 * head_size**-0.5, _WINDOW if slides else None
    return backend.segment_attention(
        queries, keys, values, cos_sin, lengths, head_size, scale=scale, window=window, bias=bias
    )


def _recur(backend: Backend, shape: tuple[int, ...], widths: list[int], layer: Callable[..., Tensor]) -> Tensor:
    """Runs `layer(*inputs, states, batch)` on a prompt beside one token, from a snapshot, and then on decodes alone.

    The slots start as NaN, as a failed request may leave them.
    """
    prompt, middle = _RECURRENT_PROMPT, _RECURRENT_PROMPT // 2
    buffers = InputBatch(
        tokens=prompt + 1, sequences=2, context_length=1, block_size=2 * prompt, with_states=True, memory=backend.memory
    )
    [states] = backend.allocate_states(StateSpec((shape,)), 3)
    states.fill_(math.nan)

    def chunk(start: int, tokens: int, read: int, writes: dict[int, int]) -> Chunk:
        return Chunk(
            request_id=0, start=start, token_ids=[0] * tokens, blocks=[0], state_read=read, state_writes=writes
        )

    def step(*chunks: Chunk) -> Tensor:
        batch = buffers.batch.first(buffers.fill(chunks))
        buffers.send()
        inputs = activations(backend, noise(sum(widths), len(batch.token_ids), chunks[0].start))
        return layer(*inputs.split(widths, 1), states, batch)

    first = step(chunk(0, prompt, NO_SLOT, {middle: 0, prompt: 1}), chunk(0, 1, NO_SLOT, {1: 2}))
    second = step(chunk(middle, _TOKENS, 0, {middle + _TOKENS: 0}), chunk(1, 1, 2, {}))
    third = step(chunk(prompt, 1, 1, {prompt + 1: 1}), chunk(middle + _TOKENS, 1, 0, {}))
    return torch.cat([first[::10], second, 2 * third])


def convolve(channels: int, length: int, activation: Activation, backend: Backend, *, bias: bool) -> Tensor:
    weight, offsets = map(backend.memory.upload, (noise(channels, length, seed=1), noise(channels, seed=2)[0]))

    def layer(x: Tensor, states: Tensor, batch: Batch) -> Tensor:
        return backend.causal_conv1d(x, weight, offsets if bias else None, activation, states, batch)

    return _recur(backend, (length - 1, channels), [channels], layer)


def _by_head(heads: int, backend: Backend) -> list[Tensor]:
    """The rates of decay, which are slow so that a wrong state shows, and two vectors of any values."""
    rates, *others = noise(heads, 3)
    return [backend.memory.upload(each.clone()) for each in (-rates.exp() / 30, *others)]


def delta_rule(key_heads: int, shape: tuple[int, ...], backend: Backend) -> Tensor:
    """`shape` is that of a state."""
    (heads, key_size, value_size), (rates, dt_bias, _) = shape, _by_head(shape[0], backend)

    def layer(q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor, states: Tensor, batch: Batch) -> Tensor:
        return backend.gated_delta_rule(q, k, v, dt, beta, rates, dt_bias, states, batch)

    return _recur(backend, shape, [key_heads * key_size] * 2 + [heads * value_size, heads, heads], layer)


def ssm_scan(groups: int, shape: tuple[int, ...], dt_limit: tuple[float, float], backend: Backend) -> Tensor:
    """`shape` is that of a state."""
    (heads, state_size, head_size), (rates, dt_bias, skip) = shape, _by_head(shape[0], backend)

    def layer(x: Tensor, b: Tensor, c: Tensor, dt: Tensor, states: Tensor, batch: Batch) -> Tensor:
        return backend.ssm_scan(x, b, c, dt, rates, dt_bias, skip, dt_limit, states, batch)

    return _recur(backend, shape, [heads * head_size, groups * state_size, groups * state_size, heads], layer)


def multiply(spec: WeightSpec, kernel: str, rows: int, backend: Backend) -> Tensor:
    weight = backend.pack(_made_up("", spec, bias=True), kernel)
    return backend.linear(activations(backend, noise(spec.inputs, rows)), weight)


def multiply_and_gate(spec: WeightSpec, kernel: str, rows: int, backend: Backend) -> Tensor:
    weight = backend.pack(_made_up("", spec, bias=False), kernel)
    return backend.gated_linear(activations(backend, noise(spec.inputs, rows)), weight, "silu")


def embed_and_score(width: int, backend: Backend) -> Tensor:
    table = backend.pack_table(FloatWeight(noise(width, 48) / width**0.5))
    return backend.linear(backend.embed(backend.memory.upload(torch.arange(_TOKENS, dtype=torch.int32)), table), table)


def cap_logits(width: int, backend: Backend) -> Tensor:
    return backend.soft_cap(embed_and_score(width, backend), _CAP)


def _small_expert(spec: WeightSpec) -> WeightSpec:
    """A small weight in the form of `spec`. One group stays one and several stay several, as kernels may differ.

    So do super-blocks.
    """
    is_grouped = spec.group_size < spec.inputs
    group_size = min(spec.group_size, _EXPERT_WIDTH // 2) if is_grouped else _EXPERT_WIDTH
    width, super_groups = _EXPERT_WIDTH, spec.super_groups
    if super_groups * spec.group_size >= spec.inputs:
        super_groups = math.ceil(width / group_size)
    else:
        width = max(width, 2 * super_groups * group_size)
    return replace(spec, inputs=width, outputs=width, group_size=group_size, super_groups=super_groups)


def mix(
    shape: MixtureShape, held: Container[int], spec: WeightSpec, kernel: str, rows: int, backend: Backend
) -> Tensor:
    """The shape's routing, over a few small experts. Those that are not `held` are another rank's."""
    small, upload, activation = _small_expert(spec), backend.memory.upload, shape.activation
    made_up = [_made_up(str(number), small, bias=False) for number in range(_FEW_EXPERTS)]
    if shape.linear_bias:
        biases = noise(small.outputs, _FEW_EXPERTS, seed=1) / 2
        made_up = [dataclasses.replace(each, bias=bias) for each, bias in zip(made_up, biases, strict=True)]
    if activation.limit < math.inf:
        activation = dataclasses.replace(activation, limit=_CAP)
    few = [backend.pack(each, kernel) for each in made_up]

    def expert(number: int) -> Expert:
        gate, up, down = (few[(number + place) % _FEW_EXPERTS] for place in range(3))
        return Expert(gate if shape.gated else None, up, down)

    experts = [expert(number) if number in held else None for number in range(shape.experts)]
    bias = upload(noise(shape.experts)[0] / 10) if shape.biased else None
    scales = upload(noise(shape.experts, seed=1)[0].cos() + 1.5) if shape.scaled else None
    chosen, weights = backend.route(upload(noise(shape.experts, rows)), shape.routing, bias, scales)
    x = activations(backend, noise(small.inputs, rows))
    return backend.experts(x, chosen, weights, backend.pack_experts(experts), activation)


def rms_norm(size: int, epsilon: float, backend: Backend) -> Tensor:
    x, residual = activations(backend, noise(2 * size)).chunk(2, 1)
    weight = backend.memory.upload(noise(size)[0])
    return torch.cat([backend.rms_norm(x, weight, epsilon), *backend.add_rms_norm(x, residual, weight, epsilon)])


def gated_norm(width: int, size: int, backend: Backend, *, gate_first: bool) -> Tensor:
    x, gate = activations(backend, noise(2 * width)).chunk(2, 1)
    weight = backend.memory.upload(noise(width, seed=1)[0])
    return backend.gated_rms_norm(x, gate, weight, size, 1e-6, gate_first=gate_first)


def sharded_norm(width: int, size: int, groups: int, backend: Backend) -> Tensor:
    """A shard's `width` values of the last group's gated RMSNorm."""
    x, gate = activations(backend, noise(2 * width)).chunk(2, 1)
    gated, weight = backend.activate(gate, "silu", x), backend.memory.upload(noise(width, seed=1)[0])
    return backend.divide_by_rms(gated, backend.square_sums(gated, groups - 1, groups)[:, -1:], weight, size, 1e-6)


def layer_norm(size: int, epsilon: float, backend: Backend) -> Tensor:
    weight, bias = map(backend.memory.upload, noise(size, 2))
    return backend.layer_norm(backend.add(*activations(backend, noise(2 * size)).chunk(2, 1)), weight, bias, epsilon)


def add_and_scale(width: int, backend: Backend) -> Tensor:
    a, b = activations(backend, noise(2 * width)).chunk(2, 1)
    return backend.concatenate(backend.scale(backend.add(a, b), 0.75), b)


def activate(activation: Activation, backend: Backend) -> Tensor:
    """An activation alone, and as a gate."""
    x, other = activations(backend, noise(256)).chunk(2, 1)
    return torch.cat([backend.activate(x, activation), backend.activate(x, activation, other)])


def lora(inputs: int, outputs: int, rank: int, dtype: torch.dtype, backend: Backend) -> Tensor:
    """Tokens of the base model, of an adapter of the full rank, and of one of about half of it."""
    down, up = noise(inputs, 2 * rank, seed=1) / inputs**0.5, noise(outputs, 2 * rank, seed=2) / rank**0.5
    ranks = torch.tensor([rank, (rank + 1) // 2], dtype=torch.int32)
    contents = down.to(dtype).view(2, rank, -1), up.to(dtype).view(2, rank, -1), ranks
    slots = backend.memory.upload(torch.arange(_LORA_TOKENS, dtype=torch.int32) % 3 + NO_ADAPTER)
    x, y = (activations(backend, noise(width, _LORA_TOKENS)) for width in (inputs, outputs))
    return backend.add_low_rank(x, y, LoraSlots(*map(backend.memory.upload, contents)), slots)


def sample(size: int, backend: Backend) -> Tensor:
    """Returns a one-hot row for each token, so that a wrong one is a large error. No token depends on rounding."""
    cuts = Sampling(max_tokens=1, temperature=0.9, top_k=20, top_p=0.8, repetition_penalty=1.5, logit_bias={0: 1})
    samplings = [Sampling(max_tokens=1), *(replace(cuts, seed=seed) for seed in range(3))]
    sampler, upload = Sampler(backend, len(samplings), size), backend.memory.upload
    for number, sampling in enumerate(samplings):
        sampler.add_request(Request(id=number, prompt=list(range(0, size, 3)), sampling=sampling))
    logits, bitmask = upload(3 * noise(size, len(samplings))), torch.full((1, math.ceil(size / 8)), 0b10011)
    backend.apply_token_bitmask(logits, upload(torch.ones(1, dtype=torch.int32)), upload(bitmask.byte()))
    tokens = sampler.sample(logits, list(sampler.requests.values()), [1] * len(samplings))
    return tokens[:, None] == torch.arange(size, device=tokens.device)


def noise(width: int, rows: int = _TOKENS, seed: int = 0) -> Tensor:
    return torch.randn(rows, width, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))


def activations(backend: Backend, x: Tensor) -> Tensor:
    return x.to(backend.memory.device, backend.dtype)


def _made_up(name: str, spec: WeightSpec, *, bias: bool) -> Weight:
    """A weight whose scales and zero points vary, so that a kernel which misplaces one is found out."""
    weight = DummyWeights().weight(name, spec, bias)
    if not isinstance(weight, IntegerWeight):
        return weight
    shifts = noise(spec.outputs, len(weight.scales)).clamp(-2, 2)
    zeros = weight.zeros
    if isinstance(zeros, Tensor):
        zeros = (zeros + shifts * 2 ** (spec.bits - 3)).round().to(torch.uint8)

    def varied(values: Tensor) -> Tensor:
        return (values * (1 + shifts.flip(1) / 4)).half().to(values.dtype)

    offsets = None if weight.offsets is None else varied(weight.offsets)
    return dataclasses.replace(weight, zeros=zeros, scales=varied(weight.scales), offsets=offsets)
