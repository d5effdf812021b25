"""What each form of weight becomes on Ascend. tests/backends/test_weight_forms.py checks that it computes rightly."""

import re
from dataclasses import replace

import pytest
import torch

from nybble.backends.ascend import limits
from nybble.backends.ascend.platform import AscendKernels
from nybble.backends.base import ReferenceBackend
from nybble.backends.operands import Expert
from nybble.core.errors import StartupError
from nybble.core.plan import WeightShard
from nybble.core.specs import MatrixSlice
from nybble.core.weights import FloatWeight, cut
from tests.backends.on_gpu import ROUNDING, OnNpu
from tests.backends.random_weights import fp8_weight, relative_error
from tests.support.weight_forms import FORMS, form_spec, random_form

BITS = {"q4_0": 5, "q4_1": 5, "q4_k": 5, "gptq2": 4.5, "gptq3": 4.25, "w8a8": 8 + 32 / 1024, "q2_k": 10, "q3_k": 10}
BITS |= dict.fromkeys(["q5_0", "q5_1", "q5_k", "q8_0", "iq4_xs", "iq4_nl", "mxfp4"], 9)
BITS |= dict.fromkeys(["q6_k", "nvfp4", "nf4"], 16)


@pytest.fixture(params=["float16", "bfloat16"])
def npu(request, ascend_backend):
    torch.manual_seed(0)
    return OnNpu(ascend_backend(request.param))


def packed(npu, weight):
    return npu.pack(weight, limits.kernel_name(weight.spec, exact=False))


def weights_of(npu, matrix):
    """The matrix as the vendor's product sees it."""
    return npu.linear(torch.eye(matrix.spec.inputs), matrix).T


@pytest.mark.parametrize("form", FORMS)
def test_ascend_stores_a_form_in_the_bits_that_the_docs_say(form):
    assert 8 * limits.packed_bytes(form_spec(form, 1024, 64)) == BITS[form] * 1024 * 64


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("q5_0", "5-bit codes are stored as int8, and take 9 bits"),
        ("q2_k", "stored as int4 and padded from groups of 16 to 32, and take 10 bits"),
        ("q4_k", "scales, and any float offsets, are rounded"),
        ("q6_k", "no groups of 16.*6-bit codes are rounded to 16-bit floats"),
        ("nf4", "no table.*rounded to 16-bit floats"),
        ("w8a8", "each token is rounded to int8"),
    ],
)
def test_ascend_plans_say_what_a_form_costs(form, words):
    spec = form_spec(form, 1024, 64)
    part, kernel = MatrixSlice((0, 64), (0, 1024)), limits.kernel_name(spec, exact=False)
    shard = WeightShard(role="up_proj", names=[], part=part, spec=spec, kernel=kernel, size=0)
    assert re.search(words, " ".join(AscendKernels().weight_notes(shard, 0)))


@pytest.mark.parametrize("form", ["q5_0", "q8_0", "iq4_nl", "mxfp4", "gptq2", "gptq3"])
def test_ascend_rounds_no_code(npu, form):
    weight = random_form(form, 256, 24)[0]
    weight = replace(weight, scales=torch.full_like(weight.scales, 2**-9))
    assert torch.equal(weights_of(npu, packed(npu, weight)), weight.dequantize())


@pytest.mark.parametrize("scale", [0, 2**-24, 2**-14, 2**-6])
def test_ascend_keeps_an_offset_of_any_number_of_steps(npu, scale):
    weight = random_form("q5_1", 64, 8)[0]
    weight = replace(weight, scales=torch.full_like(weight.scales, scale), offsets=torch.randn(2, 8).half() * 4)
    weight.offsets[0, 0] = 0
    found = weights_of(npu, packed(npu, weight))
    assert relative_error(found, weight.dequantize()) < ROUNDING[npu.backend.dtype] / 2


@pytest.mark.parametrize("form", ["gptq3", "nf4"])
def test_ascend_refuses_a_scale_beyond_float16(ascend_backend, form):
    weight = random_form(form, 256, 8)[0]
    weight.scales[1, 1] = 1e6
    with pytest.raises(StartupError, match=r"too large for float16\. Use --dtype bfloat16"):
        packed(ascend_backend("float16"), weight)
    npu = OnNpu(ascend_backend("bfloat16"))
    assert relative_error(weights_of(npu, packed(npu, weight)), weight.dequantize()) < 0.01


@pytest.mark.parametrize("span", [(0, 352), (100, 421)])
def test_ascend_runs_any_shard_of_w8a8_as_w8a8(npu, span):
    whole, part = random_form("w8a8", 768, 16)[0], MatrixSlice((0, 16), span)
    assert packed(npu, cut(whole, part)).is_w8a8
    assert limits.kernel_name(whole.spec.cut(part), exact=False) == "w8a8"


@pytest.mark.parametrize("form", ["q4_k", "w8a8"])
def test_ascend_embeds_a_vocabulary_that_is_wider_than_one_product(npu, form):
    (weight, matrix), tokens = random_form(form, 32, 70_001), torch.tensor([70_000, 0, 65_407, 65_408, 65_409, 7])
    found = npu.embed(tokens.int(), packed(npu, weight))
    assert relative_error(found, matrix[tokens]) < ROUNDING[npu.backend.dtype]


@pytest.mark.parametrize("group_size", [32, 96])
def test_ascend_embeds_and_multiplies_fp8(npu, group_size):
    weight, tokens = fp8_weight(96, 1100, group_size), torch.tensor([1099, 0, 1024], dtype=torch.int32)
    matrix, expected = npu.pack(replace(weight, bias=None), "w16a16"), weight.dequantize().to(npu.backend.dtype).float()
    assert torch.equal(npu.embed(tokens, matrix), expected[tokens])
    assert torch.equal(weights_of(npu, matrix), expected)


@pytest.mark.parametrize(
    ("forms", "grouped_calls"),
    [
        (["w8a8 w8a8 w8a8"] * 2, 2),
        (["q2_k q2_k q3_k"] * 2, 2),
        (["q4_k q6_k q4_1"] * 2, 3),
        (["w8a8 q3_k nvfp4"] * 2, 3),
        (["q4_k q4_k q5_k"] * 2, 0),
        (["q4_k q4_k q6_k", "w8a8 nf4 mxfp4"], 0),
    ],
)
@pytest.mark.parametrize("has_biases", [False, True])
def test_ascend_groups_the_experts_that_it_can(npu, forms, grouped_calls, has_biases):
    shapes = (256, 96), (256, 96), (96, 250)
    layer = [
        [random_form(form, *shapes[m], seed=3 * e + m) for m, form in enumerate(each.split())]
        for e, each in enumerate(forms)
    ]
    for each in layer if has_biases else ():
        each[:] = [
            (replace(weight, bias=matrix.norm(dim=1) * torch.randn(len(matrix))), matrix) for weight, matrix in each
        ]
    experts = npu.pack_experts([Expert(*(packed(npu, weight) for weight, _ in each)) for each in layer])
    plain = [Expert(*(FloatWeight(matrix, weight.bias) for weight, matrix in each)) for each in layer]
    given = torch.randn(9, 256), torch.rand(9, 2).argsort().int(), torch.rand(9, 2)
    assert relative_error(npu.experts(*given, experts), ReferenceBackend().experts(*given, plain)) < 0.03
    assert npu.backend._npu.calls["npu_grouped_matmul"] == grouped_calls
