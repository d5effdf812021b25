"""What `nybble check-kernels` prints: each operation on this device beside the reference.

The shapes are real models', and those that trip kernels. A GPU or NPU repeats each, and must give the same bits.
"""

import dataclasses
import math
import os
from collections.abc import Iterator
from functools import partial
from typing import get_args

import torch

from nybble.backends.ascend.limits import BLOCK_SIZE
from nybble.backends.base import ReferenceBackend
from nybble.backends.operands import Activation, ExpertActivation, LatentHeads, Routing
from nybble.backends.registry import create_backend, kernels_of
from nybble.checkpoint.formats.bitsandbytes import NF4
from nybble.cli.check_env import describe_environment
from nybble.core.devices import Device
from nybble.core.settings import Settings
from nybble.core.specs import E2M1, AttentionSpec, FloatType, IndexerSpec, MLAAttentionSpec, WeightSpec
from nybble.layers.experts import MixtureShape
from nybble.planning.devices import assign_devices, detect_host, measure_free_memory
from nybble.runner import kernel_tests, self_check
from nybble.runner.kernel_tests import KernelTest, Paging

_TYPES: tuple[FloatType, ...] = "float16", "bfloat16"
_in_blocks = partial(WeightSpec, inputs=512, outputs=256, element="int4", zero_point=0, scale_type="int8")
_PRODUCTS = {
    "int4 in groups of 128": WeightSpec(inputs=896, outputs=512, element="int4", group_size=128),
    "int4 in groups of 32": WeightSpec(inputs=96, outputs=100, element="int4", group_size=32),
    "int4 with a short last group": WeightSpec(inputs=320, outputs=256, element="int4", group_size=128),
    "int4 in one group": WeightSpec(inputs=128, outputs=256, element="int4", group_size=128),
    "int4 with 70,000 outputs": WeightSpec(inputs=64, outputs=70_000, element="int4", group_size=32),
    "int8 in groups of 64": WeightSpec(inputs=512, outputs=256, element="int8", group_size=64),
    "int8 in one group": WeightSpec(inputs=512, outputs=256, element="int8", group_size=512),
    "W8A8": WeightSpec(inputs=512, outputs=256, element="int8", group_size=512, zero_point=128),
    "Q4_K": _in_blocks(group_size=32, super_groups=8, has_offsets=True),
    "Q6_K": _in_blocks(element="int6", group_size=16, super_groups=16, zero_point=32),
    "int4 with a table": _in_blocks(group_size=32, super_groups=8, table=tuple(n * abs(n) for n in range(-8, 8))),
    "NVFP4": _in_blocks(group_size=16, super_groups=32, table=E2M1, scale_type="float16"),
    "NF4": _in_blocks(group_size=64, table=NF4, scale_type="float32"),
    "FP8": WeightSpec(inputs=512, outputs=256, element="fp8", group_size=128),
    "floats": WeightSpec(inputs=512, outputs=256, element="bfloat16"),
}
_EXPERTS = ["int4 in groups of 128", "int4 in one group", "int8 in groups of 64", "int8 in one group"]
_EXPERTS += ["W8A8", "Q4_K", "floats"]
_GROUPED = Routing(top_k=4, scoring="sigmoid", scale=2.5, groups=4, topk_groups=2, scores_per_group=2)
_CLAMPED = ExpertActivation("quick_gelu", limit=7.0, offset=1.0)
_LATENT = LatentHeads(cache=MLAAttentionSpec(512, 64), qk_nope_head_dim=128, value_size=128, interleaved=True)
_SPARSE = dataclasses.replace(_LATENT, cache=MLAAttentionSpec(512, 64, IndexerSpec(32, 128, 2048, interleaved=True)))


def print_report(settings: Settings) -> int:
    """Each line is begun before its test, so that even a crash is named."""
    os.environ.setdefault("ASCEND_LAUNCH_BLOCKING", "1")  # Or a later operator would get the blame.
    device = measure_free_memory(assign_devices(settings, [detect_host(settings)])[0])
    print(
        *describe_environment(),
        f"Checking: {device.kernels} on {device.gpu.name if device.gpu else 'the CPU'}",
        sep="\n",
    )
    failures = 0
    for dtype in _TYPES:
        print(f"\n{dtype}, by relative error:")
        backend = create_backend(device, dtype)
        for name, test in named_tests(device, dtype):
            print(f"  {name:<56}", end="", flush=True)
            try:
                with backend.stepping():
                    error, details = self_check.relative_error(test(backend), test(ReferenceBackend())), ""
                    if device.gpu and not self_check.is_repeatable(partial(test, backend)):
                        details = " Its bits differ from run to run."
            except Exception as fault:
                error, details = math.nan, f" {self_check.describe(fault)}"
            tolerance = self_check.EXPERTS_TOLERANCE if name.startswith("Experts") else self_check.TOLERANCE
            agrees = error <= tolerance and not details
            failures += not agrees
            print(f"{error:.4f} {'ok' if agrees else 'FAILED'}{details}", flush=True)
    print(
        f"\n{failures} failed." if failures else "\nAll agree with the reference.", "Please send us all of this report."
    )
    return int(failures > 0)


def named_tests(device: Device, dtype: FloatType) -> Iterator[tuple[str, KernelTest]]:
    kernels = {name: kernels_of(device).kernel_name(spec, device, exact=False) for name, spec in _PRODUCTS.items()}
    for name, spec in _PRODUCTS.items():
        for rows in 1, 150:
            yield f"Product: {name}, {rows} x {spec.inputs}", partial(kernel_tests.multiply, spec, kernels[name], rows)
    for name in "int4 in groups of 128", "floats":
        spec, exact = _PRODUCTS[name], kernels_of(device).kernel_name(_PRODUCTS[name], device, exact=True)
        yield f"Exact product: {name}", partial(kernel_tests.multiply, spec, exact, 5)
        yield f"Gated product: {name}", partial(kernel_tests.multiply_and_gate, spec, kernels[name], 5)
    for rank in 8, 64:
        yield f"LoRA: a rank of {rank}", partial(kernel_tests.lora, 3584, 512, rank, getattr(torch, dtype))
    shape = MixtureShape(experts=16, width=256, routing=_GROUPED, biased=True)
    for name in _EXPERTS:
        for rows in 1, 50:
            test = partial(kernel_tests.mix, shape, range(16), _PRODUCTS[name], kernels[name], rows)
            yield f"Experts: {name}, {rows} x 4 of 16", test
    name = _EXPERTS[0]
    yield (
        "Experts: 5 of 16 on this rank",
        partial(kernel_tests.mix, shape, range(5), _PRODUCTS[name], kernels[name], 50),
    )
    for kind, other in {
        "without a gate": dataclasses.replace(shape, gated=False, activation=ExpertActivation("relu2")),
        "with biases and a limit": dataclasses.replace(shape, linear_bias=True, activation=_CLAMPED),
        "with GELU and scales": dataclasses.replace(shape, scaled=True, activation=ExpertActivation("gelu_tanh")),
    }.items():
        yield f"Experts: {kind}", partial(kernel_tests.mix, other, range(16), _PRODUCTS[name], kernels[name], 50)
    paging, spoiled = (Paging(BLOCK_SIZE, dtype, is_spoiled=each) for each in (False, True))
    for heads, cache in (
        (7, AttentionSpec(1, 128)),
        (16, AttentionSpec(2, 128)),
        (4, AttentionSpec(4, 64)),
        (2, AttentionSpec(1, 256)),
        (8, AttentionSpec(1, 512)),
    ):
        yield (
            f"Attention: {heads} and {cache.heads} heads of {cache.head_size}",
            partial(kernel_tests.attend, heads, cache, paging, slides=False),
        )
    for size in 128, 256:
        test = partial(kernel_tests.attend, 4, AttentionSpec(2, size), paging, slides=True)
        yield f"Attention: a sliding window, heads of {size}", test
    wide = partial(kernel_tests.attend, 4, AttentionSpec(2, 256), paging)
    yield "Attention: a soft cap", partial(wide, slides=False, is_capped=True)
    yield "Attention: whole images", partial(wide, slides=True, sees_whole_images=True)
    yield "Attention: sinks", partial(kernel_tests.attend, 8, AttentionSpec(1, 64), paging, slides=True, has_sinks=True)
    yield "RoPE alone", partial(kernel_tests.rope, 8, 256, 256)
    yield "Queries, scaled by position", partial(kernel_tests.scale_by_position, 4096, 16384)
    yield (
        "Attention: NaN in the unused slots",
        partial(kernel_tests.attend, 4, AttentionSpec(2, 128), spoiled, slides=False),
    )
    yield "NaN through a layer", partial(kernel_tests.pass_on_nan, _PRODUCTS[name], kernels[name], paging)
    if not kernels_of(device).int8_cache_objection:
        in_bytes = Paging(BLOCK_SIZE, "int8", is_spoiled=True)
        yield "Attention: an int8 cache", partial(kernel_tests.attend, 4, AttentionSpec(2, 128), in_bytes, slides=False)
    for count in 3, 16:
        yield f"Latent attention: {count} heads", partial(kernel_tests.attend_latent, _LATENT, paging, count=count)
    yield "Sparse attention, with its indexer", partial(kernel_tests.attend_latent, _SPARSE, spoiled, count=3)
    for size in 72, 80:
        yield f"Vision attention: heads of {size}", partial(kernel_tests.attend_segments, size)
    yield "Encoder attention: a window, in groups", partial(kernel_tests.attend_segments, 64, group=3, slides=True)
    yield "Encoder attention: a position bias", partial(kernel_tests.attend_segments, 64, is_biased=True)
    yield "Convolution: a length of 4", partial(kernel_tests.convolve, 1280, 4, "silu", bias=True)
    yield "Convolution: a length of 3", partial(kernel_tests.convolve, 300, 3, "identity", bias=False)
    yield "Delta rule: 6 heads of 128 by 128", partial(kernel_tests.delta_rule, 2, (6, 128, 128))
    yield "Mamba-2 scan: 4 heads of 128 by 64", partial(kernel_tests.ssm_scan, 2, (4, 128, 64), (0.0, math.inf))
    yield "RMS norm, then a gate", partial(kernel_tests.gated_norm, 6144, 128, gate_first=False)
    yield "RMS norm, after a gate", partial(kernel_tests.gated_norm, 4096, 4096, gate_first=True)
    yield "RMS norm, across shards", partial(kernel_tests.sharded_norm, 2048, 4096, 2)
    yield "RMS norm, alone and after a sum", partial(kernel_tests.rms_norm, 3584, 1e-6)
    yield "Layer norm", partial(kernel_tests.layer_norm, 1280, 1e-6)
    yield "A sum, scaled", partial(kernel_tests.add_and_scale, 3584)
    yield from ((f"Activation: {name}", partial(kernel_tests.activate, name)) for name in get_args(Activation))
    yield "Embedding and head", partial(kernel_tests.embed_and_score, 3584)
    yield "Logits with a soft cap", partial(kernel_tests.cap_logits, 256)
    yield "Sampling", partial(kernel_tests.sample, 152_064)
