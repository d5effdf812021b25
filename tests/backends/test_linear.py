import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from nybble.backends.ascend import limits as ascend_limits
from nybble.backends.ascend import linear
from nybble.backends.cpu import layout
from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.cpu.packing import Panels
from nybble.backends.cuda import layout as cuda_layout
from nybble.core.specs import WeightSpec
from nybble.core.weights import FloatWeight, Fp8Weight, IntegerWeight
from tests.backends.on_gpu import affordable, assert_agree, representable, tolerance
from tests.backends.random_weights import fp8_weight, integer_weight, relative_error

FLOAT_TYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_planned_size(packed, spec, kernel):
    if isinstance(packed, Panels):
        assert layout.packed_bytes(spec, kernel) / 2 <= packed.data.nbytes <= layout.packed_bytes(spec, kernel)
    elif isinstance(packed, linear.IntegerMatrix):
        if packed.spec.scattered and not spec.scattered:  # A cut inside a group adds rows that no spec tells of.
            assert 0 < packed.spec.inputs - spec.inputs < 2 * spec.group_size
            spec = packed.spec
        stored = (x for piece in packed.pieces for x in piece[:3] if x is not None)
        assert sum(x.nbytes for x in stored) == ascend_limits.packed_bytes(spec)
    elif isinstance(packed, linear.FloatMatrix):
        assert packed.values.nbytes == ascend_limits.packed_bytes(spec)
    elif not spec.is_float:  # The plan gives floats the type that they will have.
        assert packed.nbytes == cuda_layout.packed_bytes(spec)


# Inputs, outputs, group size, act-order: whole, tiny, ragged and single groups, and partial panels.
SHAPES = [
    (256, 64, 128, False),
    (128, 33, 64, False),
    (96, 7, 32, False),
    (80, 40, 16, False),
    (200, 49, 128, False),
    (200, 17, 200, False),
    (320, 50, 128, True),
    (1, 1, 1, False),
]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("inputs", "outputs", "group_size", "act_order"), SHAPES)
def test_integer_weights_match_the_reference(backend, reference, bits, inputs, outputs, group_size, act_order):
    weight = integer_weight(bits, inputs, outputs, group_size, act_order)
    x = torch.randn(14, inputs + 3)[:, 3:]
    expected = reference.linear(x, reference.pack(weight))
    assert relative_error(backend.linear(x, backend.pack(weight, f"w{bits}a32")), expected) < tolerance(backend, 1e-6)
    packed = backend.pack(weight, f"w{bits}a8")
    assert relative_error(backend.linear(x, packed), expected) < tolerance(backend, 0.01)
    spec = WeightSpec(inputs=inputs, outputs=outputs, element=f"int{bits}", group_size=group_size, scattered=act_order)
    assert_planned_size(packed, spec, f"w{bits}a8")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_overflow(cpu, bits, sign):
    top = 2**bits - 1
    for code, zero in (top, 0), (0, top):
        weight = IntegerWeight(
            bits=bits,
            codes=torch.full((128, 32), code, dtype=torch.uint8),
            scales=torch.ones(1, 32),
            zeros=torch.full((1, 32), zero, dtype=torch.uint8),
            group_size=128,
        )
        y = cpu.linear(torch.full((3, 128), sign * 127.0), cpu.pack(weight, f"w{bits}a8"))
        assert (y == sign * 127 * 128 * (code - zero)).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_activations_at_both_ends_of_their_range_meet_every_code_exactly(cpu, reference, sign):
    """Some kernels add a weight to an activation within one byte."""
    weight = integer_weight(4, 128, 64, 64)
    weight.scales.fill_(1)
    x = sign * torch.tensor([-127.0, 112])[torch.randint(2, (12, 128))]
    assert torch.equal(cpu.linear(x, cpu.pack(weight, "w4a8")), reference.linear(x, reference.pack(weight)))
    even = 112 * x.sign()  # As large on both sides, so the shorter one sets the scale.
    assert (
        relative_error(cpu.linear(even, cpu.pack(weight, "w4a8")), reference.linear(even, reference.pack(weight)))
        < 1e-6
    )


@pytest.mark.parametrize("kernel", ["w4a8", "w8a8", "w4a32", "w8a32", "w16a32", "fp8a32", "table"])
def test_a_row_has_the_same_bits_in_every_tile_size(cpu, kernel):
    if kernel in ("w16a32", "table"):
        weight = FloatWeight(torch.randn(37, 136).bfloat16())
    elif kernel == "fp8a32":
        weight = fp8_weight(136, 37, 50)
    else:
        weight = integer_weight(int(kernel[1]), 128, 37, 64)
    packed = cpu.pack_table(weight) if kernel == "table" else cpu.pack(weight, kernel)
    x = torch.randn(27, weight.inputs)
    together = cpu.linear(x, packed)
    for rows in range(1, 15):
        assert torch.equal(cpu.linear(x[rows : 2 * rows], packed), together[rows : 2 * rows])


@pytest.mark.parametrize("kernel", ["w4a32", "w32a32", "table"])
@pytest.mark.parametrize(("rows", "inputs"), [(101, 4096), (2501, 128)])
def test_rows_in_several_bands_and_passes(backend, reference, kernel, rows, inputs):
    weight = integer_weight(4, inputs, 40, 128) if kernel == "w4a32" else FloatWeight(torch.randn(40, inputs))
    packed = backend.pack_table(weight) if kernel == "table" else backend.pack(weight, kernel)
    x = torch.randn(affordable(backend, rows), inputs)
    expected = reference.linear(x, reference.pack(weight))
    assert relative_error(backend.linear(x, packed), expected) < tolerance(backend, 1e-5)


@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, 128), (8, 32), (8, 128)])
def test_instruction_sets_agree_on_integer_products_bit_for_bit(cpu, bits, group_size):
    weight, x = integer_weight(bits, 256, 45, group_size), torch.randn(13, 256)
    oldest = CpuBackend("avx2", threads=1)
    results = [kernels.linear(x, kernels.pack(weight, f"w{bits}a8")) for kernels in (cpu, oldest)]
    assert torch.equal(*results)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_activation_spoils_its_own_row_only(backend, poison):
    packed, x = backend.pack(integer_weight(4, 128, 32, 64), "w4a8"), torch.randn(4, 128)
    x[3] = 0
    clean = backend.linear(x, packed)
    x[1, 70] = poison
    y = backend.linear(x, packed)
    assert not y[1].isfinite().any()
    assert torch.equal(y[[0, 2, 3]], clean[[0, 2, 3]])
    assert not y[3].any()


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("inputs", "outputs"), [(128, 64), (100, 35), (5, 1)])
def test_float_weights_match_the_reference(backend, reference, dtype, inputs, outputs):
    weight, x = FloatWeight(torch.randn(outputs, inputs).to(dtype), torch.randn(outputs)), torch.randn(9, inputs)
    expected = reference.linear(x, reference.pack(weight))
    packed = backend.pack(weight, f"w{8 * dtype.itemsize}a32")
    assert_agree(backend, backend.linear(x, packed), expected, rtol=1e-5, atol=1e-4, size=inputs**0.5)
    assert_agree(
        backend, backend.linear(x, backend.pack_table(weight)), expected, rtol=1e-5, atol=1e-4, size=inputs**0.5
    )
    spec = WeightSpec(inputs=inputs, outputs=outputs, element=str(dtype).removeprefix("torch."))
    assert_planned_size(packed, spec, "w16a32")


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_instruction_sets_and_threads_agree_on_float_products_bit_for_bit(cpu, dtype):
    weight, x = FloatWeight(torch.randn(45, 200).to(dtype)[:, 7:]), torch.randn(29, 193)
    oldest = CpuBackend("avx2", threads=1)
    results = [kernels.linear(x, kernels.pack(weight, f"w{8 * dtype.itemsize}a32")) for kernels in (cpu, oldest)]
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("inputs", "outputs", "group_size"), [(256, 64, 128), (300, 35, 128), (50, 7, 1), (100, 33, 7), (5, 1, 128)]
)
def test_fp8_weights_match_the_reference(backend, reference, inputs, outputs, group_size):
    weight, x = fp8_weight(inputs + 2, outputs, group_size).cut_inputs((0, inputs)), torch.randn(14, inputs)
    spec = WeightSpec(inputs=inputs, outputs=outputs, element="fp8", group_size=group_size)
    packed = backend.pack(weight, "fp8a32")
    assert relative_error(backend.linear(x, packed), reference.linear(x, reference.pack(weight))) < tolerance(
        backend, 1e-6
    )
    assert_planned_size(packed, spec, "fp8a32")


def test_other_bytes_are_not_taken_for_fp8_codes(cpu):
    weight = fp8_weight(64, 8, 32)
    with pytest.raises(ValueError, match=r"^values "):
        cpu.pack(replace(weight, values=weight.values.view(torch.float8_e5m2)), "fp8a32")


def test_every_fp8_code_is_decoded_exactly(backend):
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    packed = backend.pack(Fp8Weight(values=values, scales=torch.ones(256, 1), group_size=1), "fp8a32")
    assert_close(backend.linear(torch.ones(1, 1), packed), values.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_a_table_embeds(backend, dtype):
    weight, rows = FloatWeight(torch.randn(300, 72).to(dtype)), torch.randint(300, (41,), dtype=torch.int32)
    found = backend.embed(rows, backend.pack_table(weight))
    assert torch.equal(found, representable(backend, weight.values[rows].float()))


@pytest.mark.parametrize(
    ("rows", "width"), [*((rows, width) for rows in (1, 2, 4, 19) for width in (40, 48, 96, 192)), (600, 32)]
)
def test_the_fused_gate_gives_the_bits_of_its_parts(cpu, rows, width):
    packed = cpu.pack(replace(integer_weight(4, 64, 2 * width, 64), bias=torch.randn(2 * width)), "w4a8")
    x = torch.randn(rows, 64)
    gate, up = cpu.linear(x, packed).chunk(2, 1)
    assert torch.equal(cpu.gated_linear(x, packed, "silu"), cpu.activate(gate, "silu", up))


@pytest.mark.parametrize("outputs", [1, 70, 128, 290])
@pytest.mark.parametrize("kernel", ["w4a8", "w8a8", "w8a16", "w16a16", "fp8a16"])
def test_few_rows_that_read_several_panels_at_once_keep_their_bits(cpu, kernel, outputs):
    if kernel == "w16a16":
        weight = FloatWeight(torch.randn(outputs, 576))
    else:
        weight = (
            fp8_weight(576, outputs, 64) if kernel == "fp8a16" else integer_weight(int(kernel[1]), 576, outputs, 192)
        )
    packed, x = cpu.pack(replace(weight, bias=torch.randn(outputs)), kernel), torch.randn(5, 576)
    together = cpu.linear(x, packed)
    for rows in range(1, 5):
        assert torch.equal(cpu.linear(x[:rows], packed), together[:rows])
