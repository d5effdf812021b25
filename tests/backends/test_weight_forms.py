"""Each format's form of integer weight, on every back end, against a matrix that was worked out apart from it."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from nybble.backends.ascend import limits as ascend_limits
from nybble.backends.cpu import layout as cpu_layout
from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.cuda import layout as cuda_layout
from nybble.backends.operands import Expert
from nybble.checkpoint.dummy import DummyWeights
from nybble.core.specs import E2M1, MatrixSlice
from nybble.core.weights import FloatWeight, IntegerWeight, cut
from tests.backends.conftest import INSTRUCTION_SETS
from tests.backends.on_gpu import OnGpu, OnNpu, tolerance
from tests.backends.random_weights import fp8_weight, integer_weight, relative_error, spec_of
from tests.backends.test_linear import assert_planned_size
from tests.support.weight_forms import FORMS, IQ4, form_spec, random_form

# For each weight, with its share of the scales.
BITS_ON_DISK = {"q4_0": 4.5, "q5_0": 5.5, "q8_0": 8.5, "q4_1": 5, "q5_1": 6, "iq4_xs": 4.25, "iq4_nl": 4.5}
BITS_ON_DISK |= {"q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625}
BITS_ON_DISK |= {"mxfp4": 4.25, "nvfp4": 4.5, "nf4": 4.127, "gptq2": 2.281, "gptq3": 3.148, "w8a8": 8}
# Of 768 inputs: smaller super-blocks, a short last one, part of one, and cuts inside a group at one end and at both.
SPANS = [(384, 768), (0, 352), (288, 448), (0, 200), (100, 421)]
CUTS = [(form, span) for form in ("q4_k", "q6_k") for span in SPANS]
CUTS += [(form, SPANS[number % 4]) for number, form in enumerate(FORMS) if form not in ("q4_k", "q6_k")]
CUTS += [(form, SPANS[4]) for form in ("q5_1", "q2_k", "nvfp4", "nf4", "gptq3", "w8a8")]
# For codes of so many bits, and their table.
HIGHEST_ACTIVATIONS = [(2, None, 124), (3, None, 120), (4, None, 112), (5, None, 96), (6, None, 127), (8, None, 127)]
HIGHEST_ACTIVATIONS += [(4, E2M1, 96), (4, IQ4, 127)]
ALLOWED = {32: 2e-6, 16: 6e-4, 8: 0.012}  # The relative error, for activations of so many bits.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cpu_kernels(spec):
    """Those that a plan may choose for a weight, on any instruction set."""
    return sorted(
        {cpu_layout.kernel_name(spec, each, exact=exact) for each in INSTRUCTION_SETS for exact in (False, True)}
    )


def packings(backend, weight, spec):
    """The weight as packed for each kernel that a plan may choose, with the error that is allowed there."""
    if not isinstance(backend, OnGpu):
        names = {name: ALLOWED[cpu_layout.activation_bits(name)] for name in cpu_kernels(spec)}
    elif isinstance(backend, OnNpu):
        chosen = (ascend_limits.kernel_name(spec, exact=exact) for exact in (False, True))
        names = {name: 0.012 if name == "w8a8" else 0 for name in chosen}
    else:
        names = {cuda_layout.kernel_name(spec, 80, exact=True): 0}
    return [(backend.pack(weight, name), name, tolerance(backend, allowed)) for name, allowed in names.items()]


@pytest.mark.parametrize("form", FORMS)
def test_a_form_multiplies(backend, form):
    (weight, matrix), x, bias = random_form(form, 512, 41), torch.randn(14, 515)[:, 3:], torch.randn(41) / 4
    for packed, kernel, allowed in packings(backend, replace(weight, bias=bias), weight.spec):
        for rows in 1, 14:
            assert relative_error(backend.linear(x[:rows], packed), x[:rows] @ matrix.T + bias) < allowed
        assert_planned_size(packed, weight.spec, kernel)


@pytest.mark.parametrize(("form", "span"), CUTS, ids=str)
def test_a_cut_form_multiplies(backend, form, span):
    (whole, matrix), part = random_form(form, 768, 24), MatrixSlice((3, 22), span)
    x, spec = torch.randn(5, span[1] - span[0]), whole.spec.cut(part)
    for packed, kernel, allowed in packings(backend, cut(whole, part), spec):
        assert relative_error(backend.linear(x, packed), x @ matrix[3:22, slice(*span)].T) < allowed
        assert_planned_size(packed, spec, kernel)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_embeds(backend, form):
    """Other shards hold the first 3 tokens and the last 2."""
    (weight, matrix), tokens = random_form(form, 256, 45), torch.randperm(50, dtype=torch.int32)
    expected = torch.nn.functional.pad(matrix, (0, 0, 3, 2))[tokens]
    for packed, *_ in packings(backend, weight, weight.spec):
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


@pytest.mark.parametrize("form", FORMS)
def test_a_row_has_the_same_bits_in_every_batch_and_instruction_set(cpu, form):
    (weight, _), x, oldest = random_form(form, 320, 37), torch.randn(150, 320), CpuBackend("avx2", threads=1)
    for kernel in cpu_kernels(weight.spec):
        together, packed = oldest.linear(x, oldest.pack(weight, kernel)), cpu.pack(weight, kernel)
        for rows in *range(1, 10), 75:
            assert torch.equal(cpu.linear(x[rows : 2 * rows], packed), together[rows : 2 * rows])


@pytest.mark.parametrize("group_size", [16, 32])
@pytest.mark.parametrize(("bits", "table", "highest"), HIGHEST_ACTIVATIONS)
def test_the_extremes_of_codes_and_activations_meet_exactly(cpu, bits, table, highest, group_size):
    """Some kernels add a weight to an activation within one byte, and some sum their products in 16 bits."""
    codes = torch.randint(2**bits, (64, 64), dtype=torch.uint8)
    values = torch.tensor(table or range(2**bits))
    codes[:, ::4], codes[:, 1::4] = values.argmax(), values.argmin()
    scales = torch.ones(64 // group_size, 64)
    weight = IntegerWeight(bits=bits, codes=codes, scales=scales, zeros=0, group_size=group_size, table=table)
    x = torch.tensor([-127.0, highest])[torch.randint(2, (9, 64))]
    x[:4] = -127
    for sign in 1, -1:
        assert torch.equal(cpu.linear(sign * x, cpu.pack(weight, f"w{bits}a8")), sign * x @ weight.dequantize().T)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("form", ["q4_k", "q6_k"])
def test_a_bad_activation_spoils_its_own_row_of_a_form(cpu, form, poison):
    packed, x = cpu.pack(random_form(form, 256, 32)[0], "w4a8"), torch.randn(6, 256)
    x[3] = 0
    clean = cpu.linear(x, packed)
    x[1, 70] = poison
    y = cpu.linear(x, packed)
    assert not y[1].isfinite().any() and not y[3].any()
    assert torch.equal(y[2:], clean[2:]) and torch.equal(y[0], clean[0])


def test_fp8_and_reordered_weights_embed(cpu):
    tokens = torch.randperm(45, dtype=torch.int32)
    for weight in fp8_weight(100, 45, 32), fp8_weight(100, 45, 100), integer_weight(4, 200, 45, 64, act_order=True):
        for kernel in cpu_kernels(spec_of(weight)):
            assert torch.equal(cpu.embed(tokens, cpu.pack(weight, kernel)), weight.dequantize()[tokens])


@pytest.mark.parametrize(
    "packed_bytes", [partial(cpu_layout.packed_bytes, kernel="w4a8"), cuda_layout.packed_bytes], ids=["cpu", "cuda"]
)
@pytest.mark.parametrize("form", FORMS)
def test_a_form_takes_little_more_memory_than_disk(packed_bytes, form):
    spec = form_spec(form, 1536, 2048)
    growth = 8 * packed_bytes(spec) / (spec.inputs * spec.outputs * BITS_ON_DISK[form])
    assert spec.bits / BITS_ON_DISK[form] <= growth <= (1.15 if spec.bits >= 4 else 1.4)


@pytest.mark.parametrize("form", FORMS)
def test_a_dummy_weight_has_its_form_and_keeps_activations_their_size(form):
    spec = form_spec(form, 800, 40)
    weight = DummyWeights().weight("module", spec, bias=False)
    assert weight.spec == spec
    assert 0.9 < weight.dequantize().square().mean().sqrt() * math.sqrt(800) < 1.1
