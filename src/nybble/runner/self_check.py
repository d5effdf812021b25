"""The kernel self-test: before the port opens, each kernel is compared with the reference on the model's own shapes.

A `KernelTest` is a small piece of work on made-up inputs, for the back end and, on the host, for the reference.
A kernel with several variants, by row count, has each of them checked. On a GPU or NPU, each matrix product is also
repeated, and must give the same bits every time. `nybble check-kernels` runs the same tests on fixed shapes.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Container, Iterator
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from nybble.backends.base import Activation, Backend, Expert, LatentHeads, LoraSlots, Packed, ReferenceBackend
from nybble.checkpoint.dummy import DummyWeights
from nybble.core.adapters import NO_ADAPTER
from nybble.core.batch import Batch, KVCache
from nybble.core.errors import StartupError
from nybble.core.messages import Request, Sampling
from nybble.core.plan import Limits, Plan, RankPlan
from nybble.core.specs import AttentionSpec, KVCacheDtype, KVCacheSpec, WeightSpec
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight, IntegerWeight, Weight
from nybble.layers.attention import Attention, LatentAttention, SegmentAttention
from nybble.layers.experts import Experts, MixtureShape
from nybble.layers.mlp import GatedMlp, Mlp
from nybble.layers.norm import LayerNorm, RmsNorm
from nybble.models.base import Model
from nybble.runner.input_batch import InputBatch
from nybble.runner.sampler import Sampler

KernelTest = Callable[[Backend], Tensor]

TOLERANCE = 0.05  # Rounding activations to int8 costs a tenth of this, and to FP8 a half.
EXPERTS_TOLERANCE = 0.08  # They are rounded three times.
RUNS = 4  # Of a product on a GPU or NPU, which must all give the same bits.
_PRODUCTS = "table", "experts", "LoRA"  # The layers' kernels that are repeated.
_MOST_ROWS = 1024  # Past this, a matrix's kernel no longer changes.
_OUTPUTS = 48
_TOKENS = 5
_LORA_TOKENS = 20  # More than one tile.
_CONTEXT = 150  # More than one tile, one split and one block.
_WINDOW = 8  # So short that one position too many shows.
_HEADS = 2
_FEW_EXPERTS = 3
_EXPERT_WIDTH = 256


def check_linear(backend: Backend, weight: Weight, packed: Packed, kernel: str, name: str, *, on_gpu: bool) -> None:
    """Checks the last outputs of a real weight, as it is loaded."""
    reference, counts = ReferenceBackend(), _product_rows(backend)
    x, first = noise(weight.inputs, max(counts)), max(0, weight.outputs - _OUTPUTS)
    expected = reference.linear(x, reference.pack(weight.cut_outputs((first, weight.outputs))))
    if not expected.isfinite().all():
        raise StartupError(f"The weights of {name} are not all finite. Download or quantize the model again.")
    x = activations(backend, x)
    for rows in counts:
        where = f"{name} ({weight.inputs} inputs, {weight.outputs} outputs, {rows} rows)"
        _verify(partial(backend.linear, x[:rows], packed), expected[:rows], kernel, where, repeats=on_gpu)


def check_layers(model: Model, plan: Plan, rank: int, backend: Backend, lora_shapes: set[tuple[int, int]]) -> None:
    """Checks all the other kernels that a rank's layers call. `lora_shapes` has the adapters' inputs and outputs."""
    own, limits = plan.ranks[rank], plan.limits
    found = _tests_of_layers(model, own, step_sizes(backend, limits), Paging(limits.block_size, plan.kv_cache_dtype))
    tests = {(kernel, where): test for kernel, where, test in found}
    for inputs, outputs in sorted(lora_shapes):
        where = f"{inputs} inputs, {outputs} outputs and a rank of {limits.adapter_rank}"
        tests["LoRA", where] = partial(lora, inputs, outputs, limits.adapter_rank, getattr(torch, plan.dtype))
    for (kernel, where), test in tests.items():
        repeats = own.device.gpu is not None and kernel in _PRODUCTS
        _verify(partial(test, backend), test(ReferenceBackend()), kernel, where, repeats=repeats)
    if type(backend).gated_linear is not Backend.gated_linear:
        _check_gated_linears(model, own, backend)


def _check_gated_linears(model: Model, plan: RankPlan, backend: Backend) -> None:
    """Compares the fused kernel with its two operations apart, on a real weight of each form."""
    shards = {name: shard for shard in plan.weights for name in shard.names}
    distinct = {
        (shard.kernel, shard.spec, layer.activation): (path, layer.gate_up.runs[0].weight)
        for path, layer in model.named_modules()
        if isinstance(layer, GatedMlp) and (shard := shards.get(f"{path}.gate_proj")) and layer.is_fused
    }
    for (kernel, spec, activation), (path, weight) in distinct.items():
        for rows in _product_rows(backend):
            given = activations(backend, noise(spec.inputs, rows)), weight, activation
            fused, apart = partial(backend.gated_linear, *given), Backend.gated_linear(backend, *given)
            _verify(fused, apart, f"gated {kernel}", f"{path} ({rows} rows)", repeats=True)


def _product_rows(backend: Backend) -> list[int]:
    return [rows for rows in backend.self_test_rows if rows <= _MOST_ROWS]


def step_sizes(backend: Backend, limits: Limits) -> list[int]:
    """Token counts that between them take every variant of a kernel that a step can."""
    return sorted({min(rows, limits.max_num_batched_tokens) for rows in backend.self_test_rows})


def _verify(run: Callable[[], Tensor], expected: Tensor, kernel: str, where: str, *, repeats: bool) -> None:
    """`expected` may be only the last columns."""
    suspect, tolerance = f"{kernel} kernel", EXPERTS_TOLERANCE if kernel == "experts" else TOLERANCE
    try:
        compare(run()[:, -expected.shape[1] :], expected, suspect, where, tolerance)
        if repeats and not is_repeatable(run):
            raise StartupError(
                f"The {suspect} gives different bits for the same input on {where}. The kernel has a race, or the "
                "device is faulty. Please send us the report of `nybble check-kernels`, and meanwhile use another "
                "device, or --kernels reference."
            )
    except (StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise StartupError(
            f"The {suspect} fails on {where}, with {describe(error).rstrip('.')}. Please send us the report of "
            "`nybble check-kernels`, and meanwhile choose other kernels, such as --kernels reference."
        ) from error


def compare(
    found: Tensor,
    expected: Tensor,
    suspect: str,
    where: str,
    tolerance: float = TOLERANCE,
    remedy: str = "choose other kernels, such as --kernels reference",
) -> None:
    if not relative_error(found, expected) <= tolerance:
        raise StartupError(
            f"The {suspect} disagrees with the reference on {where}. This is a fault in Nybble: "
            f"please report it, and meanwhile {remedy}."
        )


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.cpu().float(), expected.cpu().float()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def is_repeatable(run: Callable[[], Tensor]) -> bool:
    """Whether several runs give the same bits over the whole result. A race among threads would change some.

    Ascend's quantized product may add in any order unless PyTorch's deterministic mode is on, so it is on meanwhile.
    """
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    try:
        results = (run().contiguous().flatten().view(torch.uint8) for _ in range(RUNS))
        first = next(results)
        return all(map(first.equal, results))
    finally:
        torch.set_deterministic_debug_mode(mode)


def describe(error: Exception) -> str:
    """An error on one line. A vendor's reason is seldom on its first."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"


def _tests_of_layers(
    model: Model, plan: RankPlan, sizes: list[int], paging: Paging
) -> Iterator[tuple[str, str, KernelTest]]:
    """Yields tests, each after its kernel and its shape. Many are the same."""
    config = model.config
    for kernel, test in ("table", embed_and_score), ("elementwise", add_and_scale):
        yield kernel, f"a width of {config.hidden_size}", partial(test, config.hidden_size)
    if plan.device.gpu and model.lm_head:
        yield "sampling", f"{config.vocab_size} tokens", partial(sample, config.vocab_size)
    kv_caches = dict(enumerate(plan.kv_caches, plan.layers[0]))
    for path, layer in model.named_modules():
        if (layer_index := model.layer_of(path)) not in range(*plan.layers):
            continue
        if isinstance(layer, Attention) and isinstance(cache := kv_caches[layer_index], AttentionSpec) and cache.heads:
            heads, slides = layer.qkv.runs[0].widths[0] // cache.head_size, bool(cache.window)
            where = f"{heads} query and {cache.heads} KV heads of size {cache.head_size}" + ", in a window" * slides
            rotary_size = layer.shape.rotary_size
            yield "attention", where, partial(attend, heads, cache, paging, slides=slides, rotary_size=rotary_size)
        elif isinstance(layer, LatentAttention) and layer.o_proj.is_held:
            heads = layer.queries.runs[0].widths[0] // (layer.heads.qk_nope_head_dim + layer.heads.cache.rotary_size)
            where = f"{heads} heads and latents of size {layer.heads.cache.width}"
            yield "latent attention", where, partial(attend_latent, layer.heads, paging, count=heads)
        elif isinstance(layer, SegmentAttention):
            kernel = "encoder attention" if model.encoder else "vision attention"
            yield kernel, f"heads of size {layer.head_size}", partial(attend_segments, layer.head_size)
        elif isinstance(layer, RmsNorm | LayerNorm):
            norm = rms_norm if isinstance(layer, RmsNorm) else layer_norm
            yield type(layer).__name__, f"a size of {layer.size}", partial(norm, layer.size, layer.epsilon)
        elif isinstance(layer, Mlp | GatedMlp):
            yield "activation", layer.activation, partial(activate, layer.activation)
        elif isinstance(layer, Experts):
            yield from _tests_of_experts(path, layer, plan, sizes)


def _tests_of_experts(
    path: str, layer: Experts, plan: RankPlan, sizes: list[int]
) -> Iterator[tuple[str, str, KernelTest]]:
    """A cut along the width leaves the last projection fewer groups, so it may have another form than the first."""
    shape = layer.shape
    prefixes = [f"{path}.{number}" for number in range(shape.experts)] if layer.numbered else [path]
    for shard in plan.weights:
        names = set(shard.names)
        for projection in "up_proj", "down_proj":
            if held := {number for number, prefix in enumerate(prefixes) if f"{prefix}.{projection}" in names}:
                one_group = ", in one group" * (shard.spec.is_integer and shard.spec.inputs <= shard.spec.group_size)
                for rows in sizes:
                    where = f"{shape.routing.top_k} of {shape.experts} experts ({shard.kernel}{one_group}, {rows} rows)"
                    yield "experts", where, partial(mix, shape, held, shard.spec, shard.kernel, rows)


# The tests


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
    heads: int, spec: AttentionSpec, paging: Paging, backend: Backend, *, slides: bool, rotary_size: int = 0
) -> Tensor:
    """RoPE and PagedAttention. RoPE rotates all of a head, or just its first `rotary_size` values."""

    def layer(queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        rotated = backend.apply_rope_and_cache(queries, keys, values, cos_sin, cache, batch)
        return backend.paged_attention(rotated, cache, batch, spec.head_size**-0.5, _WINDOW if slides else None)

    widths = [count * spec.head_size for count in (heads, spec.heads, spec.heads)]
    return paging.attend(backend, spec, widths, rotary_size or spec.head_size, layer)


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
    latent, rotary = heads.cache.latent_size, heads.cache.rotary_size
    weight = FloatWeight(noise(latent, count * (heads.qk_nope_head_dim + heads.value_size)) / latent**0.5)
    kv_b_proj, scale = backend.pack_kv_b_proj(weight, heads), (heads.qk_nope_head_dim + rotary) ** -0.5

    def layer(queries: Tensor, latents: Tensor, keys: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        return backend.latent_attention(queries, latents, keys, cos_sin, kv_b_proj, cache, batch, scale)

    widths = [count * (heads.qk_nope_head_dim + rotary), latent, rotary]
    return paging.attend(backend, heads.cache, widths, rotary, layer)


def attend_segments(head_size: int, backend: Backend) -> Tensor:
    queries, keys, values = activations(backend, noise(3 * _HEADS * head_size, _CONTEXT)).chunk(3, 1)
    cos_sin = None if head_size % 2 else backend.memory.upload(noise(head_size, _CONTEXT).cos())
    lengths = torch.tensor([_TOKENS, _CONTEXT - _TOKENS], dtype=torch.int32)
    return backend.segment_attention(queries, keys, values, cos_sin, lengths, head_size)


def multiply(spec: WeightSpec, kernel: str, rows: int, backend: Backend) -> Tensor:
    weight = backend.pack(_made_up("", spec, bias=True), kernel)
    return backend.linear(activations(backend, noise(spec.inputs, rows)), weight)


def embed_and_score(width: int, backend: Backend) -> Tensor:
    table = backend.pack_table(FloatWeight(noise(width, 48) / width**0.5))
    return backend.linear(backend.embed(backend.memory.upload(torch.arange(_TOKENS, dtype=torch.int32)), table), table)


def _small_expert(spec: WeightSpec) -> WeightSpec:
    """A small weight in the form of `spec`. One group stays one and several stay several, as kernels may differ."""
    is_grouped = spec.group_size < spec.inputs
    group_size = min(spec.group_size, _EXPERT_WIDTH // 2) if is_grouped or not spec.is_integer else _EXPERT_WIDTH
    return replace(spec, inputs=_EXPERT_WIDTH, outputs=_EXPERT_WIDTH, group_size=group_size)


def mix(
    shape: MixtureShape, held: Container[int], spec: WeightSpec, kernel: str, rows: int, backend: Backend
) -> Tensor:
    """The shape's routing, over a few small experts. Those that are not `held` are another rank's."""
    few = [
        backend.pack(_made_up(str(number), _small_expert(spec), bias=False), kernel) for number in range(_FEW_EXPERTS)
    ]
    experts = [
        Expert(*(few[(number + place) % _FEW_EXPERTS] for place in range(3))) if number in held else None
        for number in range(shape.experts)
    ]
    bias = backend.memory.upload(noise(shape.experts)[0] / 10) if shape.biased else None
    chosen, weights = backend.route(backend.memory.upload(noise(shape.experts, rows)), shape.routing, bias)
    x = activations(backend, noise(_EXPERT_WIDTH, rows))
    return backend.experts(x, chosen, weights, backend.pack_experts(experts))


def rms_norm(size: int, epsilon: float, backend: Backend) -> Tensor:
    x, residual = activations(backend, noise(2 * size)).chunk(2, 1)
    weight = backend.memory.upload(noise(size)[0])
    return torch.cat([backend.rms_norm(x, weight, epsilon), *backend.add_rms_norm(x, residual, weight, epsilon)])


def layer_norm(size: int, epsilon: float, backend: Backend) -> Tensor:
    weight, bias = map(backend.memory.upload, noise(size, 2))
    return backend.layer_norm(backend.add(*activations(backend, noise(2 * size)).chunk(2, 1)), weight, bias, epsilon)


def add_and_scale(width: int, backend: Backend) -> Tensor:
    return backend.scale(backend.add(*activations(backend, noise(2 * width)).chunk(2, 1)), 0.75)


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
