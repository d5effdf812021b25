"""Each format's form of integer weight, on every back end, against a matrix that was worked out apart from it."""

import math
from dataclasses import replace

import pytest
import torch

from nybble.backends.ascend import limits as ascend_limits
from nybble.backends.base import Expert
from nybble.backends.cpu import layout as cpu_layout
from nybble.backends.cuda import layout as cuda_layout
from nybble.checkpoint.dummy import DummyWeights
from nybble.core.specs import MatrixSlice
from nybble.core.weights import FloatWeight, cut
from tests.backends.on_gpu import OnGpu, OnNpu, tolerance
from tests.backends.random_weights import relative_error
from tests.backends.test_linear import assert_planned_size
from tests.support.weight_forms import FORMS, form_spec, random_form

# For each weight, with its share of the scales.
BITS_ON_DISK = {"q4_0": 4.5, "q5_0": 5.5, "q8_0": 8.5, "q4_1": 5, "q5_1": 6, "iq4_xs": 4.25, "iq4_nl": 4.5}
BITS_ON_DISK |= {"q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625}
BITS_ON_DISK |= {"mxfp4": 4.25, "nvfp4": 4.5, "nf4": 4.127, "gptq2": 2.281, "gptq3": 3.148, "w8a8": 8}
# Of 768 inputs: smaller super-blocks, a short last one, part of one, and cuts inside a group at one end and at both.
SPANS = [(384, 768), (0, 352), (288, 448), (0, 200), (100, 421)]
CUTS = [(form, span) for form in ("q4_k", "q6_k") for span in SPANS]
CUTS += [(form, SPANS[number % 4]) for number, form in enumerate(FORMS) if form not in ("q4_k", "q6_k")]
CUTS += [(form, SPANS[4]) for form in ("q5_1", "q2_k", "nvfp4", "nf4", "gptq3", "w8a8")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def packings(backend, weight, spec):
    """The weight as packed for each kernel that a plan may choose, with the error that is allowed there."""
    if not isinstance(backend, OnGpu):
        names = {cpu_layout.kernel_name(spec, exact=exact): 2e-6 if exact else 0.012 for exact in (False, True)}
    elif isinstance(backend, OnNpu):
        names = {ascend_limits.kernel_name(spec, exact=True): 0}
    else:
        names = {cuda_layout.kernel_name(spec, 80, exact=True): 0}
    return [(backend.pack(weight, name), tolerance(backend, allowed)) for name, allowed in names.items()]


@pytest.mark.parametrize("form", FORMS)
def test_a_form_multiplies(backend, form):
    (weight, matrix), x, bias = random_form(form, 512, 41), torch.randn(14, 515)[:, 3:], torch.randn(41) / 4
    for packed, allowed in packings(backend, replace(weight, bias=bias), weight.spec):
        for rows in 1, 14:
            assert relative_error(backend.linear(x[:rows], packed), x[:rows] @ matrix.T + bias) < allowed
        assert_planned_size(packed, weight.spec)


@pytest.mark.parametrize(("form", "span"), CUTS, ids=str)
def test_a_cut_form_multiplies(backend, form, span):
    (whole, matrix), part = random_form(form, 768, 24), MatrixSlice((3, 22), span)
    x, spec = torch.randn(5, span[1] - span[0]), whole.spec.cut(part)
    for packed, allowed in packings(backend, cut(whole, part), spec):
        assert relative_error(backend.linear(x, packed), x @ matrix[3:22, slice(*span)].T) < allowed
        assert_planned_size(packed, spec)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_embeds(backend, form):
    """Other shards hold the first 3 tokens and the last 2."""
    (weight, matrix), tokens = random_form(form, 256, 45), torch.randperm(50, dtype=torch.int32)
    expected = torch.nn.functional.pad(matrix, (0, 0, 3, 2))[tokens]
    for packed, _ in packings(backend, weight, weight.spec):
        assert relative_error(backend.embed(tokens, packed, 3, 2), expected) < tolerance(backend, 1e-6)


@pytest.mark.parametrize("forms", [list(FORMS)[first::6] for first in range(6)], ids="+".join)
def test_experts_of_any_forms(backend, reference, forms):
    """As in a GGUF file, the gate and the up projection are of one form, and the down projection is of another."""
    x, chosen, weights = torch.randn(9, 256), torch.rand(9, 3).argsort().int()[:, :2], torch.rand(9, 2)
    for wide, narrow in zip(forms[::2], forms[1:] + forms[:1], strict=False):
        shapes = (wide, 256, 64), (wide, 256, 64), (narrow, 64, 256)
        layer = [[random_form(*each, seed=3 * e + m) for m, each in enumerate(shapes)] for e in range(3)]
        packed = [Expert(*(packings(backend, weight, weight.spec)[0][0] for weight, _ in each)) for each in layer]
        plain = [Expert(*(FloatWeight(matrix) for _, matrix in each)) for each in layer]
        found = backend.experts(x, chosen, weights, backend.pack_experts(packed))
        assert relative_error(found, reference.experts(x, chosen, weights, plain)) < tolerance(backend, 0.03)


@pytest.mark.parametrize("layout", [cpu_layout, cuda_layout], ids=["cpu", "cuda"])
@pytest.mark.parametrize("form", FORMS)
def test_a_form_takes_little_more_memory_than_disk(layout, form):
    spec = form_spec(form, 1536, 2048)
    growth = 8 * layout.packed_bytes(spec) / (spec.inputs * spec.outputs * BITS_ON_DISK[form])
    assert spec.bits / BITS_ON_DISK[form] <= growth <= (1.15 if spec.bits >= 4 else 1.4)


@pytest.mark.parametrize("form", FORMS)
def test_a_dummy_weight_has_its_form_and_keeps_activations_their_size(form):
    spec = form_spec(form, 800, 40)
    weight = DummyWeights().weight("module", spec, bias=False)
    assert weight.spec == spec
    assert 0.9 < weight.dequantize().square().mean().sqrt() * math.sqrt(800) < 1.1
