import math

import pytest
import torch
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("rows", "width", "size"), [(1, 64, 64), (300, 100, 100), (5, 216, 72), (2, 3, 3)])
def test_norms_match_the_reference(backend, reference, rows, width, size):
    x, residual = (5 * torch.randn(rows, 2 * width)).chunk(2, 1)
    weight = torch.randn(size)
    assert_close(backend.rms_norm(x, weight, 0.1), reference.rms_norm(x, weight, 0.1))
    assert_close(backend.add_rms_norm(x, residual, weight, 1e-6), reference.add_rms_norm(x, residual, weight, 1e-6))


@pytest.mark.parametrize(("rows", "width"), [(1, 8960), (40, 1001)])
def test_gated_silu_matches_the_reference(backend, reference, rows, width):
    gate, up = (6 * torch.randn(rows, 2 * width)).chunk(2, 1)
    gate[0, :7] = torch.tensor([0, 1e4, -1e4, 88.5, -88.5, math.nan, math.inf])
    assert_close(backend.gated_silu(gate, up), reference.gated_silu(gate, up), equal_nan=True)


def test_rotation_is_accurate_far_into_a_context(backend, reference):
    positions = torch.tensor([0, 1, 77, 4095, 131071, 1_000_000], dtype=torch.int32)
    frequencies = 1e6 ** -torch.linspace(0, 1, 36)
    assert_close(backend.rotation(positions, frequencies, 1.2), reference.rotation(positions, frequencies, 1.2))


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
    best, indices = backend.top_k(values, k)
    assert torch.equal(best, expected.values[:k])
    assert indices.tolist() == expected.indices[:k].tolist()


@pytest.mark.parametrize("at", [0, 500, 1002])
def test_top_k_puts_nan_first(backend, at):
    values = torch.randn(1003)
    values[at] = math.nan
    best, indices = backend.top_k(values, 3)
    assert not best[0].isfinite()
    assert indices[0] == at
