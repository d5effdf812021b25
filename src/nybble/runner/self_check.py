"""The kernel self-test: before the port opens, each kernel is compared with the reference on the model's own shapes.

Each test of kernel_tests.py runs on the back end and, on the host, on the reference.
On a GPU or NPU, a kernel with several variants, by row count, has each of them checked, and each matrix product must
give the same bits when it is repeated. `nybble check-kernels` runs the same tests on fixed shapes, with more rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from nybble.backends.base import Backend, ReferenceBackend
from nybble.backends.operands import Packed
from nybble.core.errors import StartupError
from nybble.core.plan import Limits, Plan, RankPlan
from nybble.core.specs import AttentionSpec, CacheSpec, StateSpec
from nybble.core.weights import Weight
from nybble.layers.attention import Attention, SegmentAttention
from nybble.layers.delta_net import GatedDeltaNet
from nybble.layers.experts import Experts
from nybble.layers.joint_qk_norm import JointNormAttention
from nybble.layers.latent_attention import LatentAttention
from nybble.layers.mamba import Mamba2
from nybble.layers.mlp import GatedMlp, Mlp
from nybble.layers.norm import LayerNorm, RmsNorm
from nybble.layers.short_conv import ShortConv
from nybble.models.base import Model
from nybble.models.bert import EncoderLayer
from nybble.models.ministral3 import TunedAttention
from nybble.runner import kernel_tests
from nybble.runner.kernel_tests import KernelTest, Paging, activations, noise

TOLERANCE = 0.05  # Rounding activations to int8 costs a tenth of this, and to FP8 a half.
EXPERTS_TOLERANCE = 0.08  # They are rounded three times.
RUNS = 4  # Of a product on a GPU or NPU, which must all give the same bits.
_PRODUCTS = "table", "experts", "LoRA"  # The layers' kernels that are repeated.
_MOST_ROWS = 1024  # Past this, a matrix's kernel no longer changes.
_OUTPUTS = 48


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
        tests["LoRA", where] = partial(
            kernel_tests.lora, inputs, outputs, limits.adapter_rank, getattr(torch, plan.dtype)
        )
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
            try:
                _verify(fused, apart, f"gated {kernel}", f"{path} ({rows} rows)", repeats=plan.device.gpu is not None)
            except StartupError:
                if apart.isfinite().all():  # If not, the weights are damaged, which the dummy request will report.
                    raise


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
    for kernel, test in ("table", kernel_tests.embed_and_score), ("elementwise", kernel_tests.add_and_scale):
        yield kernel, f"a width of {config.hidden_size}", partial(test, config.hidden_size)
    if plan.device.gpu and model.lm_head:
        yield "sampling", f"{config.vocab_size} tokens", partial(kernel_tests.sample, config.vocab_size)
    if model.lm_head and model.lm_head.soft_cap:
        yield "soft cap", "the logits", partial(kernel_tests.cap_logits, config.hidden_size)
    kv_caches = dict(enumerate(plan.kv_caches, plan.layers[0]))
    for path, layer in model.named_modules():
        if (layer_index := model.layer_of(path)) not in range(*plan.layers):
            continue
        if isinstance(layer, Attention) and layer.o_proj.is_held:
            yield from _tests_of_attention(layer, kv_caches[layer_index], paging)
        elif isinstance(layer, LatentAttention) and layer.o_proj.is_held and not layer.heads.cache.reuses_choice:
            heads = layer.queries.runs[0].widths[0] // (layer.heads.qk_nope_head_dim + layer.heads.cache.rotary_size)
            kernel = "sparse attention" if layer.indexer else "latent attention"
            where = f"{heads} heads and {layer.heads.cache.width} cached values a token"
            yield kernel, where, partial(kernel_tests.attend_latent, layer.heads, paging, count=heads)
        elif isinstance(layer, SegmentAttention):
            yield _test_of_segment_attention(model, path, layer)
        elif isinstance(layer, RmsNorm | LayerNorm):
            norm = kernel_tests.rms_norm if isinstance(layer, RmsNorm) else kernel_tests.layer_norm
            yield type(layer).__name__, f"a size of {layer.size}", partial(norm, layer.size, layer.epsilon)
        elif isinstance(layer, Mlp | GatedMlp):
            yield "activation", layer.activation, partial(kernel_tests.activate, layer.activation)
        elif isinstance(layer, GatedDeltaNet | Mamba2 | ShortConv) and layer.out_proj.is_held:
            yield from _tests_of_recurrent_layer(layer, kv_caches[layer_index])
        elif isinstance(layer, Experts):
            yield from _tests_of_experts(path, layer, plan, sizes)


def _tests_of_attention(layer: Attention, cache: CacheSpec, paging: Paging) -> Iterator[tuple[str, str, KernelTest]]:
    width, size, rotary_size = layer.qkv.runs[0].widths[0], layer.shape.cache.head_size, layer.shape.rotary_size
    heads = width // size
    if isinstance(cache, AttentionSpec):
        attend = partial(kernel_tests.attend, heads, cache, paging, slides=bool(cache.window), rotary_size=rotary_size)
        is_capped, has_sinks, sees_images = bool(layer.soft_cap), layer.has_sinks, layer.sees_whole_images
        where = f"{heads} query and {cache.heads} KV heads of size {size}" + ", in a window" * bool(cache.window)
        where += ", with a soft cap" * is_capped + ", with sinks" * has_sinks + ", with images" * sees_images
        yield (
            "attention",
            where,
            partial(attend, is_capped=is_capped, has_sinks=has_sinks, sees_whole_images=sees_images),
        )
    else:  # It attends as the layer does whose cache it reads.
        yield "RoPE", f"{heads} heads of size {size}", partial(kernel_tests.rope, heads, size, rotary_size)
    if layer.is_gated:
        yield "activation", "sigmoid", partial(kernel_tests.activate, "sigmoid")
    if isinstance(layer, JointNormAttention) and layer.spans_shards:
        yield "sharded norm", f"a width of {width}", partial(kernel_tests.sharded_norm, width, layer.q_norm.size, 2)
    if isinstance(layer, TunedAttention):
        yield "scaling by position", f"a width of {width}", partial(kernel_tests.scale_by_position, width, layer.length)


def _test_of_segment_attention(model: Model, path: str, layer: SegmentAttention) -> tuple[str, str, KernelTest]:
    owner, group, slides = model.get_submodule(path.rpartition(".")[0]), layer.group, bool(layer.window)
    is_biased = isinstance(owner, EncoderLayer) and owner.position_bias is not None
    where = f"heads of size {layer.head_size}" + f", in groups of {group}" * (group > 1)
    where += ", in a window" * slides + ", with a position bias" * is_biased
    test = partial(kernel_tests.attend_segments, layer.head_size, group=group, slides=slides, is_biased=is_biased)
    return "encoder attention" if model.encoder else "vision attention", where, test


def _tests_of_recurrent_layer(
    layer: GatedDeltaNet | Mamba2 | ShortConv, states: CacheSpec
) -> Iterator[tuple[str, str, KernelTest]]:
    """The shapes of the states say how much of the layer this rank holds."""
    assert isinstance(states, StateSpec)
    conv, (_, channels) = layer.conv if isinstance(layer, ShortConv) else layer.conv1d, states.shapes[0]
    convolve = partial(kernel_tests.convolve, channels, conv.length, conv.activation, bias=conv.has_bias)
    yield "convolution", f"{channels} channels and a length of {conv.length}", convolve
    if isinstance(layer, ShortConv):
        yield "activation", "identity", partial(kernel_tests.activate, "identity")
        return
    heads, key_size, value_size = shape = states.shapes[1]
    width = heads * value_size
    groups = (channels - width) // (2 * key_size)  # The other channels are each group's query and key.
    where = f"{heads} heads of {key_size} by {value_size} in {groups} groups"
    if isinstance(layer, GatedDeltaNet):
        yield "delta rule", where, partial(kernel_tests.delta_rule, groups, shape)
        size, norm = value_size, partial(kernel_tests.gated_norm, width, value_size, gate_first=False)
    else:
        yield "Mamba-2 scan", where, partial(kernel_tests.ssm_scan, groups, shape, layer.shape.dt_limit)
        size, norm = layer.norm.size, partial(kernel_tests.gated_norm, width, layer.norm.size, gate_first=True)
        if layer.norm.spans_shards:
            norm = partial(kernel_tests.sharded_norm, width, size, layer.shape.groups)
    yield "gated norm", f"a size of {size}", norm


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
                    yield "experts", where, partial(kernel_tests.mix, shape, held, shard.spec, shard.kernel, rows)
