"""What only `make test-arm` can show, beside the conformance suite: it has both machines' kernels in one process."""

from dataclasses import replace
from functools import partial
from typing import get_args

import pytest
import torch

from nybble.backends import host
from nybble.backends.operands import Activation, ExpertActivation, LatentHeads, Routing
from nybble.core.specs import AttentionSpec, KVCacheDtype, MLAAttentionSpec, WeightSpec
from nybble.layers.experts import MixtureShape
from nybble.runner import kernel_tests
from tests.backends.conftest import cpu_backend
from tests.support.arm import emulator
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start
from tests.support.weight_forms import FORMS, form_spec

pytestmark = pytest.mark.skipif(not emulator.BUILD, reason="needs the emulated Arm kernels")
weight = partial(WeightSpec, inputs=384, outputs=50)
PRODUCTS = [
    *(
        (weight(element=f"int{w}", group_size=group), f"w{w}a{a}")
        for w in (4, 8)
        for a in (8, 32)
        for group in (32, 128)
    ),
    *((form_spec(form, 512, 50), "w4a8") for form in FORMS),
    (form_spec("nf4", 512, 50), "w4a16"),
    *((weight(element="fp8", group_size=128), f"fp8a{a}") for a in (16, 32)),
    *((weight(element=element), "w16a32") for element in ("float16", "bfloat16")),
]
MIXTURE = MixtureShape(experts=8, width=256, routing=Routing(top_k=2, scoring="softmax"), biased=False)
CLAMPED = replace(MIXTURE, scaled=True, linear_bias=True, activation=ExpertActivation("quick_gelu", 7.0, 1.0))
SCORING = {"slides": True, "is_capped": True, "has_sinks": True, "sees_whole_images": True}
LATENT = LatentHeads(cache=MLAAttentionSpec(64, 16), qk_nope_head_dim=32, value_size=32, interleaved=True)
TESTS = {
    **{
        f"{number}-{kernel}-{spec.element}-{spec.group_size}-{rows}": partial(kernel_tests.multiply, spec, kernel, rows)
        for number, (spec, kernel) in enumerate(PRODUCTS)
        for rows in (1, 23)
    },
    **{
        f"attention-{dtype}": partial(
            kernel_tests.attend, 4, AttentionSpec(2, 40), kernel_tests.Paging(16, dtype), slides=False
        )
        for dtype in get_args(KVCacheDtype)
    },
    **{name: partial(kernel_tests.activate, name) for name in get_args(Activation)},
    "latent_attention": partial(kernel_tests.attend_latent, LATENT, kernel_tests.Paging(16, "float16")),
    "vision_attention": partial(kernel_tests.attend_segments, 72),
    "experts": partial(kernel_tests.mix, MIXTURE, range(8), *PRODUCTS[1], 9),
    "clamped_experts": partial(kernel_tests.mix, CLAMPED, range(8), *PRODUCTS[1], 9),
    "scoring": partial(kernel_tests.attend, 4, AttentionSpec(2, 40), kernel_tests.Paging(16, "int16"), **SCORING),
    "encoder_attention": partial(kernel_tests.attend_segments, 40, group=2, slides=True, is_biased=True),
    "rope": partial(kernel_tests.rope, 3, 40, 20),
    "scale_by_position": partial(kernel_tests.scale_by_position, 300, 8192),
    "soft_cap": partial(kernel_tests.cap_logits, 300),
    "low_rank": partial(kernel_tests.lora, 300, 100, 8, torch.float16),
    "sampling": partial(kernel_tests.sample, 1001),
    "head": partial(kernel_tests.embed_and_score, 300),
    "rms_norm": partial(kernel_tests.rms_norm, 300, 1e-6),
    "layer_norm": partial(kernel_tests.layer_norm, 300, 1e-6),
    "gated_norm": partial(kernel_tests.gated_norm, 300, 100, gate_first=False),
    "sharded_norm": partial(kernel_tests.sharded_norm, 300, 600, 2),
    "convolution": partial(kernel_tests.convolve, 300, 4, "silu", bias=True),
    "delta_rule": partial(kernel_tests.delta_rule, 2, (6, 20, 43)),
    "ssm_scan": partial(kernel_tests.ssm_scan, 2, (10, 20, 43), (0.01, 2.0)),
}


@pytest.mark.parametrize("name", TESTS)
def test_neon_gives_the_bits_of_x86(runnable, name):
    assert torch.equal(*(TESTS[name](cpu_backend(each, runnable)) for each in ("neon", "avx2")))


@pytest.mark.parametrize(("processor", "offered"), [("neoverse-n1", ["neon"]), ("cortex-a72", [])])
def test_neon_is_offered_only_with_dot_products(processor, offered):
    with emulator.imported("_processor", processor) as module:
        assert module.instruction_sets() == offered


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])
def test_neon_generates_as_x86_does(runnable, tmp_path, monkeypatch, family):
    write_tiny(tmp_path, family, "awq")
    traffic = [request(0, list(range(20, 50)), max_tokens=4, logprobs=3), request(1, [7], max_tokens=4, logprobs=3)]
    options = {"num_gpu_blocks_override": 8, "max_num_batched_tokens": 32, "max_num_seqs": 2, "max_model_len": 64}
    expected, _ = run(start(tmp_path, kernels="avx2", **options), traffic)
    monkeypatch.setattr(host, "instruction_sets", lambda: ["neon"])
    engine = start(tmp_path, **options)
    assert engine.ready.plan.ranks[0].device.kernels == "neon"
    assert run(engine, traffic)[0] == expected
