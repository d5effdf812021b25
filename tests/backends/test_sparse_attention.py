"""DeepSeek Sparse Attention's two operations, against their definitions written out for one token at a time."""

import math
import random

import psutil
import pytest
import torch

from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.cpu.platform import CpuKernels
from nybble.backends.operands import LatentHeads
from nybble.core.batch import NO_SLOT
from nybble.core.specs import IndexerSpec, MLAAttentionSpec
from nybble.core.step import Chunk
from nybble.runner.input_batch import InputBatch
from tests.backends.feeding import feed
from tests.backends.on_gpu import assert_agree, representable
from tests.backends.test_latent_attention import make_weight
from tests.support.marks import slow_on_gpus

ROTARY = 8
SMALL = IndexerSpec(heads=3, head_size=12, top_k=20, interleaved=False)
PUBLISHED = IndexerSpec(heads=64, head_size=128, top_k=2048, interleaved=False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def heads_with(indexer):
    cache = MLAAttentionSpec(40, ROTARY, indexer)
    return LatentHeads(cache=cache, qk_nope_head_dim=24, value_size=20, interleaved=indexer.interleaved)


class OneStep:
    """A step of sequences with so many new tokens and so long a context, in a shuffled cache that is full of NaN."""

    def __init__(self, backend, spec, lengths, dtype, block_size=7):
        needs = [math.ceil(context / block_size) for _, context in lengths]
        free = random.Random(0).sample(range(sum(needs)), sum(needs))
        self.cache = backend.allocate_kv_cache(spec, sum(needs), block_size, dtype)
        for pages in self.cache.keys, self.cache.values, self.cache.index_keys:
            pages.fill_(math.nan)
        chunks, self.seen = [], []  # For each token, the slots of its positions.
        for (new, context), need in zip(lengths, needs, strict=True):
            blocks = [free.pop() for _ in range(need)]
            chunks.append(Chunk(request_id=0, start=context - new, token_ids=[0] * new, blocks=blocks))
            slots = (torch.tensor(blocks)[:, None] * block_size + torch.arange(block_size)).flatten()
            self.seen += [slots[: position + 1] for position in range(context - new, context)]
        sizes = {"tokens": len(self.seen), "context_length": max(needs) * block_size, "block_size": block_size}
        buffers = InputBatch(sequences=len(lengths) + 1, **sizes)
        self.batch = buffers.batch.first(buffers.fill(chunks))

    def write(self, pages, slots, rows):
        pages.view(-1, rows.shape[1])[slots.to(pages.device)] = rows.to(pages.device, pages.dtype)


def turned(x, cos_sin, interleaved):
    """RoPE by complex numbers, on [tokens, heads, size]. The result has real parts first, as the caches do."""
    pairs = (x[..., :ROTARY:2], x[..., 1:ROTARY:2]) if interleaved else x[..., :ROTARY].chunk(2, 2)
    product = torch.complex(*pairs) * torch.complex(*cos_sin.chunk(2, 1))[:, None]
    return torch.cat([product.real, product.imag, x[..., ROTARY:]], 2)


def check_choices(backend, indexer, lengths, dtype, *, change=lambda keys, weights: None):
    """Small integers make every score exact in any float type, and many of them equal."""
    step = OneStep(backend, heads_with(indexer).cache, lengths, dtype)
    widths = [indexer.heads * indexer.head_size, indexer.head_size, indexer.heads, ROTARY]
    queries, keys, weights, cos_sin = torch.randn(len(step.seen), sum(widths)).round().split(widths, 1)
    cached = torch.randn(step.cache.index_keys.numel() // indexer.head_size, indexer.head_size).round()
    change(cached, weights)
    own = step.batch.slot_mapping.long()
    earlier = torch.tensor(sorted({*torch.cat(step.seen).tolist()} - {*own.tolist()}))
    step.write(step.cache.index_keys, earlier, cached[earlier])
    found = backend.select_tokens(queries, keys, weights, cos_sin, indexer, step.cache, step.batch)

    cached[own] = turned(keys[:, None], cos_sin, indexer.interleaved)[:, 0]
    by_head = turned(queries.unflatten(1, (indexer.heads, -1)), cos_sin, indexer.interleaved)
    for chosen, slots, query, weight in zip(found.tolist(), step.seen, by_head, weights, strict=True):
        scores = ((cached[slots] @ query.T).relu() * weight).sum(1).nan_to_num(math.inf, math.inf, -math.inf).tolist()
        best = sorted(sorted(range(len(slots)), key=lambda position: -scores[position])[: indexer.top_k])
        assert chosen == slots[best].tolist() + [NO_SLOT] * (indexer.top_k - len(best))


@pytest.mark.parametrize(
    ("indexer", "lengths", "dtype"),
    [
        slow_on_gpus(SMALL, [(3, 22), (1, 1), (1, 150)], "float32"),
        (IndexerSpec(35, ROTARY, 1, interleaved=True), [(2, 2), (1, 70)], "float16"),
        slow_on_gpus(PUBLISHED, [(1, 2500)], "bfloat16"),
    ],
)
def test_the_best_positions_are_chosen_and_ties_go_to_the_earlier(backend, indexer, lengths, dtype):
    check_choices(backend, indexer, lengths, dtype)


@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        slow_on_gpus(lambda keys, weights: weights.zero_()[:, 0].neg_(), "float16"),
        slow_on_gpus(lambda keys, weights: weights.abs_().add_(1).neg_(), "float16"),
        slow_on_gpus(lambda keys, weights: keys[::9].fill_(math.nan), "float16"),
    ],
    ids=["zeros", "negative", "nan"],
)
def test_any_scores_give_a_whole_choice(backend, change, dtype):
    check_choices(backend, SMALL, [(1, 60)], dtype, change=change)


def test_the_reference_chooses_a_few_rows_and_keys_at_a_time(reference, monkeypatch):
    monkeypatch.setattr("nybble.backends.sparse_attention._MOST_SCORES", 200)
    monkeypatch.setattr("nybble.backends.sparse_attention._MOST_VALUES", 200)
    check_choices(reference, SMALL, [(30, 40), (1, 1), (5, 300)], "float32")


def check_attention(backend, count, indexer, lengths, dtype):
    """All that was not chosen, and is not new, stays NaN."""
    heads, scale = heads_with(indexer), 0.2
    step, weight = OneStep(backend, heads.cache, lengths, dtype), make_weight(count, heads, getattr(torch, dtype))
    choices = [slots[torch.randperm(len(slots))[: indexer.top_k].sort().values] for slots in step.seen]
    chosen = torch.stack([torch.cat([each, each.new_full((indexer.top_k - len(each),), NO_SLOT)]) for each in choices])
    queries, latents, keys = torch.randn(len(chosen), count * 32 + 48).split([count * 32, 40, ROTARY], 1)
    angles = torch.randn(len(chosen), ROTARY // 2)
    cos_sin, read = torch.cat([angles.cos(), angles.sin()], 1), torch.cat(choices).unique()
    cached = representable(backend, torch.randn(step.cache.keys.numel() // ROTARY, 48))
    step.write(step.cache.values, read, cached[read, :40])
    step.write(step.cache.keys, read, cached[read, 40:])
    given = queries, latents, keys, cos_sin, backend.pack_kv_b_proj(weight, heads), step.cache, step.batch, scale
    found = backend.sparse_latent_attention(*given, chosen.int())
    assert step.cache.values.isnan().float().mean() > 0.2

    new = torch.cat([latents, turned(keys[:, None], cos_sin, heads.interleaved)[:, 0]], 1)
    cached[step.batch.slot_mapping] = new
    cached = cached.to(getattr(torch, dtype)).float()
    nope, rope = queries.unflatten(1, (count, -1)).split([24, ROTARY], 2)
    expected = []
    for q_nope, q_rope, slots in zip(nope, turned(rope, cos_sin, heads.interleaved), choices, strict=True):
        k_nope, values = (cached[slots, :40] @ weight.values.float().T).unflatten(1, (count, -1)).split([24, 20], 2)
        scores = (k_nope * q_nope).sum(2) + cached[slots, 40:] @ q_rope.T
        expected.append(((scores * scale).softmax(0)[:, :, None] * values).sum(0).flatten())
    assert_agree(backend, found, torch.stack(expected), rtol=0, atol=2e-5 if dtype == "float32" else 1e-2, size=4)


@pytest.mark.parametrize(
    ("count", "indexer", "lengths", "dtype"),
    [
        slow_on_gpus(3, SMALL, [(3, 22), (1, 1), (1, 150)], "float32"),
        (2, IndexerSpec(1, ROTARY, 140, interleaved=True), [(1, 400)], "float16"),
        slow_on_gpus(40, IndexerSpec(1, ROTARY, 700, interleaved=True), [(1, 3000), (1, 9)], "bfloat16"),
    ],
)
def test_attention_reads_only_the_chosen_latents(backend, count, indexer, lengths, dtype):
    check_attention(backend, count, indexer, lengths, dtype)


def layer(backend, weight, heads):
    kv_b_proj, indexer = backend.pack_kv_b_proj(weight, heads), heads.cache.indexer
    widths = [
        weight.outputs // 44 * 32,
        40,
        ROTARY,
        indexer.heads * indexer.head_size,
        indexer.head_size,
        indexer.heads,
    ]

    def step(x, cos_sin, cache, batch):
        parts = x.split(widths, 1)
        chosen = backend.select_tokens(*parts[3:], cos_sin, indexer, cache, batch)
        return backend.sparse_latent_attention(*parts[:3], cos_sin, kv_b_proj, cache, batch, 0.2, chosen)

    return step, sum(widths)


def test_no_bit_depends_on_the_batch_the_chunks_or_the_threads(instruction_set):
    """The choice is long enough to be cut into pieces, and the context to be scored in several."""
    heads = heads_with(IndexerSpec(3, 12, 600, interleaved=True))
    weight, results = make_weight(35, heads), []
    _, width = layer(CpuBackend(instruction_set, 1), weight, heads)
    first, other = torch.randn(1100, width), torch.randn(40, width)
    for threads, sequences, chunks in (1, [first], (2000,)), (3, [first, other], (1, 1, 2, 9, 150)):
        backend = CpuBackend(instruction_set, threads)
        step, _ = layer(backend, weight, heads)
        results.append(feed(backend, step, sequences, heads.cache, ROTARY, dtype="float16", chunks=chunks)[0])
    assert results[0].isfinite().all() and torch.equal(*results)


def test_a_long_context_takes_as_little_memory_as_planned(cpu):
    """All its scores at once would take 128 MiB."""
    tokens, context, indexer = 256, 2**17, IndexerSpec(1, 2, 64, interleaved=False)
    spec = MLAAttentionSpec(1, 2, indexer)
    step = OneStep(cpu, spec, [(tokens, context)], "float16", block_size=1024)
    step.cache.index_keys.normal_()
    queries, keys, cos_sin = torch.randn(3, tokens, 2)
    before = psutil.Process().memory_info().rss
    chosen = cpu.select_tokens(queries, keys, torch.ones(tokens, 1), cos_sin, indexer, step.cache, step.batch)
    assert psutil.Process().memory_info().rss - before < CpuKernels.sparse_attention_bytes / 2
    assert all(torch.isin(row, slots).all() for row, slots in zip(chosen[::50], step.seen[::50], strict=True))
