import math
from dataclasses import replace

import psutil
import pytest
import torch
from torch.testing import assert_close

from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.operands import LatentHeads
from nybble.core.specs import MLAAttentionSpec
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight
from nybble.runner.input_batch import InputBatch
from tests.backends.feeding import feed
from tests.backends.on_gpu import ROUNDING, OnNpu, affordable, assert_agree, is_interpreted
from tests.support.marks import slow_on_gpus

ODD = LatentHeads(cache=MLAAttentionSpec(40, 8), qk_nope_head_dim=24, value_size=20, interleaved=True)
TINY = LatentHeads(cache=MLAAttentionSpec(9, 2), qk_nope_head_dim=1, value_size=3, interleaved=False)
DEEPSEEK = LatentHeads(cache=MLAAttentionSpec(512, 64), qk_nope_head_dim=128, value_size=128, interleaved=True)
# The sizes of chunks. The cost rule absorbs short ones and expands long ones.
ABSORBED, EXPANDED, MIXED = (1, 2, 5), (290,), (1, 1, 7, 30, 250)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_weight(count, heads, dtype=torch.float32):
    latent = heads.cache.latent_size
    return FloatWeight(
        (torch.randn(count * (heads.qk_nope_head_dim + heads.value_size), latent) / latent**0.5).to(dtype)
    )


def make_sequences(lengths, count, heads):
    """A row is the queries, the latent and the rotary key."""
    return [
        torch.randn(n, count * (heads.qk_nope_head_dim + heads.cache.rotary_size) + heads.cache.width) for n in lengths
    ]


def layer(backend, weight, heads):
    kv_b_proj, spec = backend.pack_kv_b_proj(weight, heads), heads.cache

    def step(x, cos_sin, cache, batch):
        parts = x.split([x.shape[1] - spec.width, spec.latent_size, spec.rotary_size], 1)
        return backend.latent_attention(*parts, cos_sin, kv_b_proj, cache, batch, heads.qk_nope_head_dim**-0.5)

    return step


def attend(backend, weight, heads, sequences, **options):
    return feed(backend, layer(backend, weight, heads), sequences, heads.cache, heads.cache.rotary_size, **options)


@pytest.mark.parametrize(
    ("count", "heads", "block_size", "dtype"),
    [
        (3, ODD, 5, "float32"),
        slow_on_gpus(16, replace(ODD, interleaved=False), 16, "float16"),
        slow_on_gpus(40, ODD, 1000, "bfloat16"),
        (1, TINY, 1, "float32"),
        slow_on_gpus(130, TINY, 7, "float32"),
        (3, DEEPSEEK, 32, "float16"),
    ],
)
def test_both_forms_match_the_reference(backend, reference, count, heads, block_size, dtype):
    lengths = [affordable(backend, affordable(backend, n)) for n in (580, 1, 97)]
    if isinstance(backend, OnNpu) and count > 3:  # The stand-in is slow. This still spans two of its blocks.
        lengths[0] = 140
    weight, sequences = make_weight(count, heads, getattr(torch, dtype)), make_sequences(lengths, count, heads)
    options = {"block_size": block_size, "dtype": dtype}
    expected = attend(reference, weight, heads, sequences, **options)
    # A key that differs in its last float32 bit can round to another 16-bit value.
    allowed = {"float32": 2e-5, "float16": 1e-3, "bfloat16": 1e-2}[dtype]
    if isinstance(backend, OnNpu):  # It reads prompts in bfloat16, whatever its own type.
        allowed = 4 * ROUNDING[torch.bfloat16]
    # Triton's interpreter takes seconds for each step of many heads. tests/cuda has CUDA's expanded form.
    for chunks in [(1, 18)] if is_interpreted(backend) and count > 3 else [ABSORBED, EXPANDED, MIXED]:
        found = attend(backend, weight, heads, sequences, chunks=chunks, **options)
        assert_agree(backend, found, expected, rtol=0, atol=allowed, size=4)


def test_ascend_decodes_as_precisely_as_its_own_type(ascend_backend, reference):
    backend, weight, sequences = OnNpu(ascend_backend("float16")), make_weight(3, ODD), make_sequences([130, 9], 3, ODD)
    found = attend(backend, weight, ODD, sequences, chunks=(1,))
    assert_agree(backend, found, attend(reference, weight, ODD, sequences), size=4)


def test_interleaved_rope_rotates_as_complex_numbers_do(backend, reference):
    heads = LatentHeads(cache=MLAAttentionSpec(1, 4), qk_nope_head_dim=1, value_size=1, interleaved=True)
    queries, keys, latents = torch.randn(5, 4), torch.randn(5, 4), torch.randn(5, 1)
    turns = torch.polar(torch.tensor(1.1), torch.arange(5)[:, None] * torch.tensor([1, 1e-3]))
    q, k = (torch.view_as_complex(x.view(5, 2, 2)) * turns for x in (queries, keys))
    expected = ((q @ k.conj().T).real + torch.full((5, 5), -math.inf).triu(1)).softmax(1) @ latents
    sequence = torch.cat([torch.zeros(5, 1), queries, latents, keys], 1)
    for kernels in backend, reference:
        assert_agree(kernels, attend(kernels, FloatWeight(torch.ones(2, 1)), heads, [sequence]), [expected], size=3)


def test_bits_do_not_depend_on_short_chunks_neighbours_or_threads(instruction_set):
    weight, sequences = make_weight(2, ODD), make_sequences([700, 90], 2, ODD)
    [alone] = attend(CpuBackend(instruction_set, 1), weight, ODD, sequences[:1], chunks=(1,))
    found, _ = attend(CpuBackend(instruction_set, 4), weight, ODD, sequences, chunks=(4, 1, 13, 32))
    assert torch.equal(found, alone)


@pytest.mark.parametrize("threads", [1, 16])
def test_a_long_prompt_in_one_chunk(instruction_set, reference, threads):
    weight, sequences = make_weight(2, ODD), make_sequences([2100], 2, ODD)
    found = attend(CpuBackend(instruction_set, threads), weight, ODD, sequences)
    assert_close(found, attend(reference, weight, ODD, sequences), rtol=0, atol=2e-5)


@pytest.mark.parametrize("dtype", ["float16"])
def test_latents_past_the_range_of_float16_are_not_misread(backend, dtype):
    [sequence] = make_sequences([1], 1, TINY)
    [y] = attend(backend, FloatWeight(torch.eye(4, 9)), TINY, [sequence.fill_(1e6)], dtype=dtype)
    assert y.isnan().all()


@pytest.mark.parametrize(("column", "poison"), [(-1, math.nan), (-20, math.nan), (-20, math.inf)])
@pytest.mark.parametrize("chunks", [ABSORBED, EXPANDED])
def test_a_bad_latent_or_key_reaches_only_the_queries_that_see_it(cpu, column, poison, chunks):
    [sequence] = make_sequences([300], 4, ODD)
    sequence[250, column] = poison
    [y] = attend(cpu, make_weight(4, ODD), ODD, [sequence], dtype="float16", chunks=chunks)
    assert y[:250].isfinite().all()
    assert y[250:].isnan().all()


def test_a_replay_follows_the_batch_and_shares_a_prefix(cpu):
    step, [rows] = layer(cpu, make_weight(4, ODD), ODD), make_sequences([200], 4, ODD)
    table, rope = cpu.pack_table(FloatWeight(rows)), (torch.zeros(4, dtype=torch.int32), torch.rand(4), 1.0)
    buffers = InputBatch(tokens=200, sequences=2, context_length=200, block_size=100)
    cache = cpu.allocate_kv_cache(ODD.cache, 3, 100, "float32")

    def forward(batch):
        return step(cpu.embed(batch.token_ids, table), cpu.cos_sin(batch.positions, *rope), cache, batch)

    replay = cpu.capture(forward, buffers.batch)
    whole = replay(buffers.fill([Chunk(request_id=0, start=0, token_ids=list(range(200)), blocks=[2, 0])])).clone()
    tokens = buffers.fill(
        [
            Chunk(request_id=0, start=199, token_ids=[199], blocks=[2, 0]),
            Chunk(request_id=1, start=100, token_ids=list(range(100, 190)), blocks=[2, 1]),
        ]
    )
    assert_close(replay(tokens), whole[[199, *range(100, 190)]])
    assert torch.equal(replay(tokens), forward(buffers.batch.first(tokens)))


def test_many_absorbed_queries_need_little_memory(cpu):
    heads, tokens, context = replace(TINY, cache=MLAAttentionSpec(128, 2)), 2048, 16
    step, [x] = layer(cpu, make_weight(64, heads), heads), make_sequences([tokens], 64, heads)
    buffers = InputBatch(tokens=tokens, sequences=tokens, context_length=context, block_size=context)
    buffers.fill([Chunk(request_id=0, start=context - 1, token_ids=[0], blocks=[0])] * tokens)
    cache, before = cpu.allocate_kv_cache(heads.cache, 1, context, "float16"), psutil.Process().memory_info().rss
    step(x, torch.ones(tokens, 2), cache, buffers.batch)
    assert psutil.Process().memory_info().rss - before < 32 << 20  # All absorbed queries at once take 64 MiB.


def test_an_expansion_must_fit_its_heads(cpu):
    for weight in FloatWeight(torch.ones(45, 40)), FloatWeight(torch.ones(44, 41)):
        with pytest.raises(ValueError, match=r"^weight "):
            cpu.pack_kv_b_proj(weight, ODD)
