import math
from typing import get_args

import pytest
import torch
from torch.testing import assert_close

from nybble.backends.operands import Activation
from nybble.core.batch import NO_TOKEN
from nybble.core.weights import FloatWeight
from tests.backends.on_gpu import assert_agree, representable


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("rows", "width", "size"), [(1, 64, 64), (300, 100, 100), (5, 216, 72), (2, 3, 3)])
def test_norms_match_the_reference(backend, reference, rows, width, size):
    x, residual = representable(backend, 5 * torch.randn(rows, 2 * width)).chunk(2, 1)
    weight = torch.randn(size)
    assert_agree(backend, backend.rms_norm(x, weight, 0.1), reference.rms_norm(x, weight, 0.1))
    assert_agree(
        backend, backend.add_rms_norm(x, residual, weight, 1e-6), reference.add_rms_norm(x, residual, weight, 1e-6)
    )


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize(("rows", "width", "size"), [(1, 384, 128), (70, 300, 300), (5, 216, 72), (2, 6, 3)])
def test_a_gated_norm_matches_the_reference(backend, reference, rows, width, size, gate_first):
    x, gate = representable(backend, 3 * torch.randn(rows, 2 * width)).chunk(2, 1)
    arguments = x, gate, torch.randn(width), size, 0.1
    found, expected = (kernels.gated_rms_norm(*arguments, gate_first=gate_first) for kernels in (backend, reference))
    assert_agree(backend, found, expected)


@pytest.mark.parametrize(("rows", "widths"), [(1, [64, 64]), (70, [300, 3, 101])])
def test_the_halves_of_a_sharded_norm_make_a_whole_one(backend, reference, rows, widths):
    x, weight = representable(backend, 5 * torch.randn(rows, sum(widths))), torch.randn(sum(widths))
    sums = sum(backend.square_sums(part, 1, 3) for part in x.split(widths, 1))
    assert sums.shape == (rows, 3) and not sums[:, ::2].any() and not backend.square_sums(x, 2, 2).any()
    parts = zip(x.split(widths, 1), weight.split(widths), strict=True)
    found = [backend.divide_by_rms(part, sums[:, 1:2], factors, sum(widths), 0.1) for part, factors in parts]
    assert_agree(backend, torch.cat(found, 1), reference.rms_norm(x, weight, 0.1))


@pytest.mark.parametrize(
    ("activation", "rows", "width"),
    [("silu", 1, 8960), ("silu", 40, 1001), ("gelu_tanh", 7, 1001), ("sigmoid", 7, 1001), ("identity", 7, 1001)],
)
def test_a_gate_matches_the_reference(backend, reference, activation, rows, width):
    gate, up = (6 * torch.randn(rows, 2 * width)).chunk(2, 1)
    gate[0, :7] = torch.tensor([0, 1e4, -1e4, 88.5, -88.5, math.nan, math.inf])
    gate, up = representable(backend, gate), representable(backend, up.clamp(-6, 6))
    found, expected = (kernels.activate(gate, activation, up) for kernels in (backend, reference))
    assert_agree(backend, found, expected, equal_nan=True)


@pytest.mark.parametrize(("rows", "width"), [(1, 768), (300, 100), (2, 3), (2, 1)])
def test_layer_norm_add_and_scale_match_the_reference(backend, reference, rows, width):
    x, other = representable(backend, 5 * torch.randn(rows, 2 * width) + 3).chunk(2, 1)
    weight, bias = torch.randn(2, width)
    assert_agree(backend, backend.layer_norm(x, weight, bias, 0.1), reference.layer_norm(x, weight, bias, 0.1))
    assert torch.equal(backend.add(x, other), representable(backend, reference.add(x, other)))
    assert torch.equal(backend.scale(x, 0.22), representable(backend, reference.scale(x, 0.22)))


def test_layer_norm_is_accurate_around_a_large_mean(cpu, reference):
    arguments = torch.randn(4, 100) + 1000, torch.ones(100), torch.zeros(100), 1e-6
    assert_close(cpu.layer_norm(*arguments), reference.layer_norm(*arguments), rtol=0, atol=1e-3)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations_match_the_reference(backend, reference, activation):
    x = representable(backend, torch.linspace(-30, 30, 40 * 1004)).view(40, 1004)[:, 3:]
    expected = reference.activate(x.double(), activation).float()
    assert_agree(backend, backend.activate(x, activation), expected, rtol=5e-7, atol=5e-7)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations_keep_nan_and_make_none(backend, activation):
    huge = torch.tensor([[200, 1e4, 1e13, 1e20, 3e38, math.inf, math.nan]])
    x = representable(backend, torch.cat([huge, -huge]))
    limits = {"sigmoid": x.clamp(0, 1), "relu2": representable(backend, x.relu().square()), "identity": x}
    assert_agree(backend, backend.activate(x, activation), limits.get(activation, x.relu()), equal_nan=True)


@pytest.mark.parametrize(("rows", "width", "cap"), [(2, 40_001, 30.0), (40, 101, 0.5)])
def test_a_soft_cap_matches_the_reference(backend, reference, rows, width, cap):
    x = (cap * torch.randn(rows, width + 3) ** 3)[:, 3:]
    x[0, :8] = torch.tensor([0, 1e-4, 1e4, -1e4, 3e38, math.inf, -math.inf, math.nan])
    x = representable(backend, x)
    expected = reference.soft_cap(x.double(), cap).float()
    assert_agree(backend, backend.soft_cap(x, cap), expected, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("coordinates", [1, 3])
def test_scaling_by_position_matches_the_reference(backend, reference, coordinates):
    times = torch.tensor([0, 8191, 8192, 16383, 16384, 1_000_000], dtype=torch.int32)
    positions = torch.stack([times, times.flip(0), times // 3], 1)[:, :coordinates]
    arguments = representable(backend, torch.randn(6, 103))[:, 3:], positions, 0.1, 8192
    assert_agree(backend, backend.scale_by_position(*arguments), reference.scale_by_position(*arguments))


@pytest.mark.parametrize(("rows", "heads", "head_size", "rotary_size"), [(1, 8, 256, 256), (9, 3, 72, 20)])
def test_rope_alone_matches_the_reference(backend, reference, rows, heads, head_size, rotary_size):
    x = representable(backend, torch.randn(rows, heads * head_size + 8))[:, 8:]
    arguments = x, torch.randn(rows, rotary_size).cos(), head_size
    assert_agree(backend, backend.apply_rope(*arguments), reference.apply_rope(*arguments), size=3)


def test_no_token_has_the_first_row_of_a_table_that_starts_before_the_others(cpu, reference):
    weight, token_ids = FloatWeight(torch.randn(1, 21)), torch.tensor([0, NO_TOKEN, 4], dtype=torch.int32)
    for kernels in cpu, reference:
        found = kernels.embed(token_ids, kernels.pack_table(weight), NO_TOKEN, 5)
        assert torch.equal(found, torch.tensor([[0], [1], [0]]) * weight.values)


def test_a_part_of_a_table_embeds_only_its_own_tokens(backend, reference):
    weight, token_ids = (
        FloatWeight(representable(backend, torch.randn(3, 21))),
        torch.arange(NO_TOKEN, 9, dtype=torch.int32),
    )
    expected = torch.cat([torch.zeros(5, 21), weight.values, torch.zeros(2, 21)])
    for kernels in backend, reference:
        assert torch.equal(kernels.embed(token_ids, kernels.pack_table(weight), 4, 2), expected)


def test_no_token_embeds_as_zeros(backend, reference):
    weight, token_ids = (
        FloatWeight(representable(backend, torch.randn(9, 21))),
        torch.tensor([8, NO_TOKEN, 0], dtype=torch.int32),
    )
    found, expected = (kernels.embed(token_ids, kernels.pack_table(weight)) for kernels in (backend, reference))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("coordinates", [1, 2, 3])
def test_rotation_is_accurate_far_into_a_context(backend, reference, coordinates):
    times = torch.tensor([0, 1, 77, 4095, 131071, 1_000_000], dtype=torch.int32)
    positions = torch.stack([times, times.flip(0), times // 3], 1)[:, :coordinates]
    arguments = positions, torch.randint(coordinates, (36,), dtype=torch.int32), 1e6 ** -torch.linspace(0, 1, 36), 1.2
    assert_close(backend.cos_sin(*arguments), reference.cos_sin(*arguments))


@pytest.mark.parametrize(("count", "k"), [(1, 1), (50_001, 1), (50_001, 20), (1000, 999), (17, 17)])
@pytest.mark.parametrize("kind", ["random", "rising", "ties", "masked"])
def test_top_k_is_a_stable_sort(backend, count, k, kind):
    values = {
        "random": torch.randn(count),
        "rising": torch.arange(count).float(),
        "ties": torch.randint(5, (count,)).float(),
        "masked": torch.randn(count).masked_fill(torch.arange(count) % 9000 != 16, -math.inf),
    }[kind]
    expected = values.sort(descending=True, stable=True)
    [best], [indices] = backend.top_k(values[None], k)
    assert torch.equal(best, expected.values[:k])
    assert indices.tolist() == expected.indices[:k].tolist()


@pytest.mark.parametrize("at", [0, 500, 1002])
def test_top_k_puts_nan_first(backend, at):
    values = torch.randn(1003)
    values[at] = math.nan
    [best], [indices] = backend.top_k(values[None], 3)
    assert not best[0].isfinite()
    assert indices[0] == at
