import math

import pytest
import torch

from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.registry import create_backend
from nybble.core.devices import Device
from tests.backends.on_gpu import affordable, assert_agree, representable
from tests.support.marks import slow_on_gpus


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attend(backend, x, cos_sin, lengths, head_size, group=1, **options):
    parts = x.split([each * x.shape[1] // (group + 2) for each in (group, 1, 1)], 1)
    return backend.segment_attention(*parts, cos_sin, torch.tensor(lengths, dtype=torch.int32), head_size, **options)


def random_cos_sin(rows, head_size):
    angles = 6 * torch.rand(rows, head_size // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


@pytest.fixture
def rounding(instruction_set):
    """The CPU's default, which multiplies as an int16 KV cache does."""
    return CpuBackend(instruction_set, 3, exact=False)


ROUNDING_ERROR = 1e-3  # Half of one code in 4,095, of a value that may be 5. Queries, keys and weights are finer.
SEGMENTS = pytest.mark.parametrize(
    ("lengths", "heads", "head_size", "rotated"),
    [
        ([1100], 2, 64, False),
        ([64, 4, 16, 64, 48], 3, 80, True),
        ([1, 193, 33, 96], 2, 72, True),
        ([5, 130], 4, 2, True),
        ([40], 1, 7, False),
        ([1, 2] * 130, 1, 4, False),
    ],
)


@SEGMENTS
def test_segments_match_the_reference(backend, reference, lengths, heads, head_size, rotated):
    lengths = [affordable(backend, length) if length > 1000 else length for length in lengths]
    x = torch.randn(sum(lengths), 3 * heads * head_size)
    arguments = x, random_cos_sin(len(x), head_size) if rotated else None, lengths, head_size
    assert_agree(backend, attend(backend, *arguments), attend(reference, *arguments), rtol=0, atol=1e-5, size=3)


@SEGMENTS
@pytest.mark.parametrize("window", [None, 40])
def test_rounded_segments_match_the_reference(rounding, reference, lengths, heads, head_size, rotated, window):
    x, bias = torch.randn(sum(lengths), 4 * heads * head_size), window and torch.randn(2 * heads, 21)
    arguments = x, random_cos_sin(len(x), head_size) if rotated else None, lengths, head_size, 2
    found, expected = (attend(each, *arguments, window=window, bias=bias) for each in (rounding, reference))
    torch.testing.assert_close(found, expected, rtol=0, atol=ROUNDING_ERROR)


@pytest.mark.parametrize(
    "outliers",
    [(slice(None), [60, 63, 64 + 60, 64 + 63], 30), (7, slice(128, None), 1000), (7, slice(64, 128), 100)],
    ids=["dimensions of queries and keys", "one value", "one key"],
)
def test_rounding_of_outliers_is_no_coarser_than_float16(rounding, reference, outliers):
    x, (rows, columns, size) = torch.randn(300, 3 * 64), outliers
    x[rows, columns] += size * torch.randn(x[0, columns].shape)
    exact, halves = (attend(reference, each, None, [300], 64) for each in (x, x.half().float()))
    assert (attend(rounding, x, None, [300], 64) - exact).norm() < (halves - exact).norm()


@pytest.mark.parametrize("size", [0, 1e-12, 1, 1e6])
def test_sums_of_codes_do_not_overflow_where_all_are_at_their_largest(rounding, size):
    """Equal queries, keys and values: every weight is the same, and the result is the value."""
    y = attend(rounding, torch.full((260, 3 * 256), float(size)), None, [260], 256)
    torch.testing.assert_close(y, torch.full_like(y, size), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("lengths", "kv_heads", "group", "head_size", "scale", "window", "reach"),
    [
        ([300, 65, 66], 1, 1, 64, None, 65, None),
        ([70, 1, 9], 2, 1, 32, 0.3, None, 5),
        ([40, 3], 2, 3, 72, 0.05, None, None),
        slow_on_gpus([9, 130], 1, 3, 256, 0.04, 4, 128),
        slow_on_gpus([20], 1, 2, 8, None, 1, 0),
    ],
)
def test_windows_biases_and_groups_match_the_reference(
    backend, reference, lengths, kv_heads, group, head_size, scale, window, reach
):
    x = torch.randn(sum(lengths), (group + 2) * kv_heads * head_size)
    bias = None if reach is None else torch.randn(kv_heads * group, 2 * reach + 1)
    arguments = x, random_cos_sin(len(x), head_size), lengths, head_size, group
    found, expected = (attend(each, *arguments, scale=scale, window=window, bias=bias) for each in (backend, reference))
    assert_agree(backend, found, expected, rtol=0, atol=1e-5, size=3)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("column", "spoiled"), [(3, [1000]), (20, range(936, 1065)), (40, range(936, 1065))])
def test_a_bad_number_reaches_only_the_queries_in_its_window(instruction_set, exact, poison, column, spoiled):
    x = torch.rand(2000, 48)
    x[1000, column] = poison  # In a value, a weight of zero would not hide it.
    y = attend(CpuBackend(instruction_set, 1, exact=exact), x, None, [2000], 16, window=65)
    assert y.isnan().any(1).nonzero().flatten().tolist() == list(spoiled)


@pytest.mark.parametrize("direction", [1, -1])
def test_scores_may_span_more_than_an_exponential_can(backend, reference, direction):
    x = torch.randn(400, 48)
    x[:, 0], x[:, 16] = direction * 4, torch.arange(400) - 1000
    x = representable(backend, x)
    assert_agree(backend, attend(backend, x, None, [400], 16), attend(reference, x, None, [400], 16), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "options", [{}, {"window": 65, "bias": torch.arange(18.0).view(2, 9).cos()}], ids=["all", "near"]
)
@pytest.mark.parametrize("exact", [True, False])
def test_bits_do_not_depend_on_neighbours_or_threads(instruction_set, options, exact):
    x, cos_sin, own = torch.randn(1000, 3 * 144), random_cos_sin(1000, 72), slice(37, 737)
    alone = attend(CpuBackend(instruction_set, 1, exact=exact), x[own], cos_sin[own], [700], 72, **options)
    for threads in 1, 2, 5:
        backend = CpuBackend(instruction_set, threads, exact=exact)
        found = attend(backend, x, cos_sin, [37, 700, 263], 72, **options)
        assert torch.equal(found[own], alone)


@pytest.mark.parametrize(("column", "spoiled"), [(3, [50]), (20, range(10, 210)), (40, range(10, 210))])
def test_nan_reaches_only_the_queries_that_see_it(backend, column, spoiled):
    x = torch.randn(230, 48)
    x[50, column] = math.nan
    y = attend(backend, x, None, [10, 200, 20], 16)
    assert y.isnan().any(1).nonzero().flatten().tolist() == list(spoiled)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_cpu_rounds_unless_float32_is_asked_for(instruction_set, dtype):
    chosen = create_backend(Device(kind="cpu", kernels=instruction_set, threads=1, gpu=None, free_bytes=0), dtype)
    x, exact = torch.randn(20, 48), CpuBackend(instruction_set, 1, exact=True)
    assert torch.equal(*(attend(each, x, None, [20], 16) for each in (chosen, exact))) == (dtype == "float32")
