"""The CPU's products in 16-bit integers, against float64."""

import math

import pytest
import torch

from nybble.backends.cpu import layout
from nybble.backends.cpu.backend import CpuBackend
from nybble.core.weights import FloatWeight, Fp8Weight, IntegerWeight
from tests.backends.random_weights import fp8_weight, integer_weight, relative_error, spec_of

E4M3 = torch.float8_e4m3fn
# Each makes a weight of so many inputs and outputs, and has a bound on the relative error. Bfloat16's own is 0.0017.
FORMS = {
    "float32": (lambda inputs, outputs: FloatWeight(torch.randn(outputs, inputs), torch.randn(outputs)), 3e-4),
    "float16": (lambda inputs, outputs: FloatWeight(torch.randn(outputs, inputs).half()), 3e-4),
    "bfloat16": (lambda inputs, outputs: FloatWeight(torch.randn(outputs, inputs).bfloat16()), 2e-4),
    **{f"fp8_in_{size}": (lambda *shape, size=size: fp8_weight(*shape, size), 6e-4) for size in (32, 96, 128, 9999)},
    **{f"int8_in_{size}": (lambda *shape, size=size: integer_weight(8, *shape, size), 6e-4) for size in (32, 96, 256)},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pack(cpu, weight):
    kernel = layout.kernel_name(spec_of(weight), "avx2", exact=False)
    assert kernel.endswith("a16")
    packed = cpu.pack(weight, kernel)
    assert packed.data.nbytes <= layout.packed_bytes(spec_of(weight), kernel)
    return packed


def exactly(x, weight):
    return x.double() @ weight.dequantize().double().T + (0 if weight.bias is None else weight.bias)


@pytest.mark.parametrize(("inputs", "outputs"), [(37, 33), (128, 7), (643, 17)])
@pytest.mark.parametrize("form", FORMS)
def test_a_product_is_close_and_has_the_same_bits_in_every_batch_and_instruction_set(cpu, form, inputs, outputs):
    make, allowed = FORMS[form]
    weight, x, oldest = make(inputs, outputs), torch.randn(34, inputs + 3)[:, 3:], CpuBackend("avx2", threads=1)
    together, packed = oldest.linear(x, pack(oldest, weight)), pack(cpu, weight)
    assert relative_error(together, exactly(x, weight)) < allowed
    for rows in *range(1, 8), 13, 17:
        assert torch.equal(cpu.linear(x[rows : 2 * rows], packed), together[rows : 2 * rows])


@pytest.mark.parametrize("used", [1, 2, 3, 17, 128])
@pytest.mark.parametrize("form", ["float", "fp8", "int8"])
def test_no_sum_overflows_where_activations_and_weights_are_parallel(cpu, form, used):
    """That is where the Cauchy-Schwarz inequality is tight. With few values, each is as large as a code can be."""
    signs = torch.randn(16, 128).sign() * (torch.arange(128) < used)
    signs[0] = signs[0].abs()
    if form == "float":
        weight = FloatWeight(signs * torch.linspace(1, 2, 16)[:, None])
    elif form == "fp8":
        weight = Fp8Weight(values=(240 * signs).to(E4M3), scales=torch.ones(16, 1), group_size=128)
    else:
        signs = signs.abs()
        codes, zeros = (255 * signs.T).byte().contiguous(), torch.zeros(1, 16, dtype=torch.uint8)
        weight = IntegerWeight(bits=8, codes=codes, scales=torch.ones(1, 16), zeros=zeros, group_size=128)
    for x in signs, -signs, signs[:2]:
        assert relative_error(cpu.linear(x, pack(cpu, weight)), exactly(x, weight)) < 1e-3


@pytest.mark.parametrize("size", [1e-25, 1e30])
def test_any_magnitude_keeps_its_precision(cpu, size):
    weight, x = FloatWeight(torch.randn(8, 200) / size**0.8), torch.randn(3, 200) * size
    assert relative_error(cpu.linear(x, pack(cpu, weight)), exactly(x, weight)) < 3e-4


def test_an_outlier_costs_precision_only_in_its_own_block(cpu):
    weight, x = FloatWeight(torch.randn(16, 512)), torch.randn(3, 512)
    x[:, 5], weight.values[:, :128] = 1e6, 0
    assert relative_error(cpu.linear(x, pack(cpu, weight)), exactly(x, weight)) < 3e-4


@pytest.mark.parametrize("largest", [1, 7, 8, 9, 60, 119, 126])
def test_every_fp8_code_is_decoded_to_within_a_16384th_of_its_groups_largest(cpu, largest):
    """Some files have no scales, and so only the smallest codes. An embedding reads them all exactly."""
    codes = torch.arange(128).clamp(max=largest).byte()
    weight = Fp8Weight(values=torch.stack([codes, codes + 128]).view(E4M3), scales=torch.ones(2, 1), group_size=128)
    packed, expected = pack(cpu, weight), weight.dequantize()
    error = cpu.linear(torch.eye(128), packed).T - expected
    assert (error.abs() <= expected.max() / 16384 + expected.abs() * 5e-5).all()
    assert torch.equal(cpu.embed(torch.arange(2, dtype=torch.int32), packed), expected)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("form", ["bfloat16", "fp8_in_128", "int8_in_32"])
def test_a_bad_activation_or_weight_spoils_its_own_results_only(cpu, form, poison):
    weight, x = FORMS[form][0](256, 16), torch.randn(6, 256)
    x[3] = 0
    clean = cpu.linear(x, pack(cpu, weight))
    x[1, 70] = poison
    if isinstance(weight, IntegerWeight):
        weight.scales[1, 4] = poison
    else:
        weight.values[4, 9] = math.nan if isinstance(weight, Fp8Weight) else poison
    y, is_spoiled = cpu.linear(x, pack(cpu, weight)), torch.zeros(6, 16, dtype=torch.bool)
    is_spoiled[1], is_spoiled[:, 4] = True, True
    assert not y[is_spoiled].isfinite().any()
    assert torch.equal(y[~is_spoiled], clean[~is_spoiled]) and not clean[3].any()
