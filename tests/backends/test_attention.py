import math

import psutil
import pytest
import torch

from nybble.backends.cpu.backend import CpuBackend
from nybble.core.specs import AttentionSpec
from nybble.core.step import Chunk
from nybble.runner.input_batch import InputBatch
from tests.backends.feeding import feed
from tests.backends.on_gpu import affordable, assert_agree
from tests.support.marks import slow_on_gpus


def make_sequences(lengths, query_heads, spec):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(n, (query_heads + 2 * spec.heads) * spec.head_size, generator=generator) for n in lengths]


def tokens_ahead(batch, images):
    """Every sequence has an image at each of these ranges of positions. A chunk may end within one."""
    ahead = [
        next((min(image.stop, length) - 1 - position for image in images if position in image), 0)
        for new, length in batch.lengths
        for position in range(length - new, length)
    ]
    return torch.tensor(ahead, dtype=torch.int32)


def attend(backend, sequences, spec, *, window=None, rotary_size=None, soft_cap=None, sinks=None, images=(), **options):
    def step(x, cos_sin, cache, batch):
        width = spec.heads * spec.head_size
        queries, keys, values = x.split([x.shape[1] - 2 * width, width, width], 1)
        queries = backend.apply_rope_and_cache(queries, keys, values, cos_sin, cache, batch)
        scoring = {"soft_cap": soft_cap, "sinks": sinks, "ahead": tokens_ahead(batch, images) if images else None}
        return backend.paged_attention(queries, cache, batch, spec.head_size**-0.5, window, **scoring)

    return feed(backend, step, sequences, spec, rotary_size or spec.head_size, **options)


@pytest.mark.parametrize(
    ("query_heads", "heads", "head_size", "block_size", "dtype", "window"),
    [
        (4, 4, 64, 16, "float32", None),
        (14, 2, 128, 16, "float16", None),
        (6, 2, 80, 64, "bfloat16", None),
        (14, 2, 128, 16, "int16", None),
        (3, 1, 72, 5, "int16", 37),
        (4, 2, 80, 48, "int16", 300),
        (3, 1, 72, 5, "float32", 37),
        (2, 1, 2, 1, "float32", 1),
        (8, 2, 32, 48, "float16", 300),
        slow_on_gpus(100, 1, 16, 1000, "float32", 256),
    ],
)
def test_attention_matches_the_reference(backend, reference, query_heads, heads, head_size, block_size, dtype, window):
    spec = AttentionSpec(heads, head_size)
    sequences = make_sequences([affordable(backend, n) for n in (600, 1, 257, 33)], query_heads, spec)
    options = {"block_size": block_size, "dtype": dtype, "window": window}
    # A key that differs in its last float32 bit can round to another 16-bit value. The reference leaves int16
    # unrounded, so that limit is the whole cost of the codes: half of one in 4,095, of a value that may be 5.
    allowed = {"float32": 2e-5, "float16": 1e-3, "int16": 1e-3, "bfloat16": 1e-2}[dtype]
    found = attend(backend, sequences, spec, chunks=(1, 1, 7, 200), **options)
    assert_agree(backend, found, attend(reference, sequences, spec, **options), rtol=0, atol=allowed, size=3)


IMAGES = range(3, 9), range(9, 50), range(240, 290)  # The last lies across the end of a segment of the context.


@pytest.mark.parametrize(
    ("query_heads", "heads", "head_size", "dtype", "window", "options"),
    [
        (4, 2, 64, "float32", None, "soft_cap"),
        (8, 1, 64, "float16", 20, "sinks"),
        (2, 1, 256, "int16", 20, "images"),
        (16, 2, 512, "int16", None, "soft_cap+sinks+images"),
        (3, 1, 40, "int8", None, "soft_cap+sinks+images"),
        slow_on_gpus(8, 1, 512, "bfloat16", None, "soft_cap+sinks+images"),
        slow_on_gpus(4, 2, 256, "float16", 37, "soft_cap+sinks+images"),
    ],
)
def test_soft_caps_sinks_and_images_match_the_reference(
    backend, reference, query_heads, heads, head_size, dtype, window, options
):
    spec = AttentionSpec(heads, head_size)
    sequences = make_sequences([affordable(backend, 300), 1, 12], query_heads, spec)
    offered = {"soft_cap": 1.5, "sinks": torch.linspace(5, -1, query_heads), "images": IMAGES}
    given = {name: offered[name] for name in options.split("+")} | {"dtype": dtype, "window": window}
    found, expected = (attend(each, sequences, spec, chunks=(1, 4, 200), **given) for each in (backend, reference))
    allowed = {"float32": 2e-5, "float16": 1e-3, "int16": 1e-3, "bfloat16": 1e-2, "int8": 2e-2}[dtype]
    assert_agree(backend, found, expected, rtol=0, atol=allowed, size=3)


@pytest.mark.parametrize("dtype", ["float32"])
def test_a_sink_may_take_all_of_the_attention_or_none(backend, dtype):
    spec = AttentionSpec(1, 16)
    sequences, sinks = make_sequences([6], 2, spec), torch.tensor([1000.0, -1000.0])
    [plain], [found] = (
        attend(backend, sequences, spec, sinks=each, dtype=dtype, chunks=(5,)) for each in (None, sinks)
    )
    assert_agree(backend, found, plain * torch.arange(2).repeat_interleave(16), size=3)


@pytest.mark.parametrize("dtype", ["float32"])
@pytest.mark.parametrize(("head_size", "rotary_size"), [(96, 72), (256, 2)])
def test_only_the_first_values_of_a_head_may_be_rotated(backend, reference, head_size, rotary_size, dtype):
    spec = AttentionSpec(2, head_size)
    sequences = make_sequences([9, 1], 4, spec)
    found, expected = (
        attend(each, sequences, spec, rotary_size=rotary_size, dtype=dtype) for each in (backend, reference)
    )
    assert_agree(backend, found, expected, rtol=0, atol=2e-5, size=3)


@pytest.mark.parametrize(("window", "dtype"), [(None, "int16"), (100, "int8"), (290, "int16"), (290, "float16")])
@pytest.mark.parametrize("head_size", [64, 40])
def test_bits_do_not_depend_on_chunks_neighbours_blocks_or_threads(instruction_set, window, dtype, head_size):
    spec = AttentionSpec(2, head_size)
    sequences = make_sequences([800, 300, 70], 6, spec)
    options = {"dtype": dtype, "window": window}
    [alone] = attend(CpuBackend(instruction_set, 1), sequences[:1], spec, **options)
    for threads, block_size, chunks, crowd in (4, 16, (1,), 1), (1, 32, (1, 2, 3), 3), (2, 7, (1, 13, 90), 3):
        backend = CpuBackend(instruction_set, threads)
        found = attend(backend, sequences[:crowd], spec, block_size=block_size, chunks=chunks, **options)
        assert torch.equal(found[0], alone)


@pytest.mark.parametrize(("window", "dtype"), [(None, "int16"), (100, "int8"), (290, "float16")])
@pytest.mark.parametrize(("images", "chunks"), [((), (1, 1, 5)), ((range(30, 60), range(240, 270)), (30, 90))])
def test_nor_do_they_with_a_soft_cap_sinks_and_whole_images(instruction_set, window, dtype, images, chunks):
    spec = AttentionSpec(2, 40)
    sequences = make_sequences([540, 70], 6, spec)
    options = {"dtype": dtype, "window": window, "soft_cap": 2.0, "sinks": torch.arange(6.0), "images": images}
    [alone] = attend(CpuBackend(instruction_set, 1), sequences[:1], spec, **options)
    found, _ = attend(CpuBackend(instruction_set, 4), sequences, spec, block_size=7, chunks=chunks, **options)
    assert torch.equal(found, alone)


@pytest.mark.parametrize("dtype", ["float16"])
def test_values_past_the_range_of_float16_are_not_misread(backend, dtype):
    spec = AttentionSpec(1, 16)
    [y] = attend(backend, [torch.full((1, 48), 1e6)], spec, dtype=dtype)
    assert y.isnan().all()


@pytest.mark.parametrize("dtype", ["int16", "int8"])
@pytest.mark.parametrize("size", [1e-12, 1, 1e6])
def test_sums_of_codes_do_not_overflow_where_all_are_at_their_largest(cpu, dtype, size):
    """Equal queries, keys and values, with no rotation: every weight is the same, and the result is the value."""
    spec = AttentionSpec(1, 256)

    def step(x, cos_sin, cache, batch):
        still = torch.ones_like(cos_sin) * (torch.arange(256) < 128)
        return cpu.paged_attention(cpu.apply_rope_and_cache(x, x, x, still, cache, batch), cache, batch, 1.0, None)

    [y] = feed(cpu, step, [torch.full((260, 256), float(size))], spec, 256, dtype=dtype)
    torch.testing.assert_close(y, torch.full_like(y, size), rtol=1e-3, atol=0)


def test_int16_keys_with_outliers_are_no_coarser_than_float16(cpu, reference):
    """Qwen2's biases put values in the hundreds into a few dimensions of queries and keys."""
    spec = AttentionSpec(1, 128)
    [x] = make_sequences([200], 1, spec)
    x[:, [60, 63, 128 + 60, 128 + 63]] += torch.tensor([20.0, -15, 300, 200])
    [exact] = attend(reference, [x], spec)
    coded, floats = ((attend(cpu, [x], spec, dtype=each)[0] - exact).norm() for each in ("int16", "float16"))
    assert coded < floats


@pytest.mark.parametrize(("column", "poison"), [(20, math.nan), (40, math.nan), (40, math.inf)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int16", "int8"])
@pytest.mark.parametrize("options", [{}, {"soft_cap": 2.0, "sinks": torch.ones(1)}], ids=["plain", "capped"])
def test_a_bad_key_or_value_reaches_only_the_queries_that_see_it(cpu, column, poison, dtype, options):
    spec = AttentionSpec(1, 16)
    [sequence] = make_sequences([300], 1, spec)
    sequence[280, column] = poison
    [y] = attend(cpu, [sequence], spec, dtype=dtype, **options)
    assert y[:280].isfinite().all()
    assert y[280:].isnan().all()


@pytest.mark.parametrize("column", [20, 40])
@pytest.mark.parametrize("chunks", [(1,), (9,)])
def test_a_bad_key_or_value_spoils_its_own_sequence_only(backend, column, chunks):
    spec = AttentionSpec(1, 16)
    sequences = make_sequences([9, 9, 9], 1, spec)
    sequences[1][4, column] = math.inf
    before, spoiled, after = attend(backend, sequences, spec, dtype="float16", chunks=chunks)
    assert torch.cat([before, after]).isfinite().all()
    assert spoiled[4:].isnan().any(1).all()


def test_many_threads_on_a_long_prompt_need_little_memory(instruction_set):
    backend, tokens, context = CpuBackend(instruction_set, threads=48), 512, 8192
    buffers = InputBatch(tokens=tokens, sequences=1, context_length=context, block_size=context)
    buffers.fill([Chunk(request_id=0, start=context - tokens, token_ids=[0] * tokens, blocks=[0])])
    cache, queries = backend.allocate_kv_cache(AttentionSpec(1, 32), 1, context, "float16"), torch.ones(tokens, 32 * 32)
    before = psutil.Process().memory_info().rss
    backend.paged_attention(queries, cache, buffers.batch, 1.0, None)
    assert psutil.Process().memory_info().rss - before < 48 << 20  # Every segment's results at once take 96 MiB.
