"""Every CPU kernel against the reference, on shapes drawn from a seed: a few here, and many under the sanitizers."""

import itertools
import math
import random
from functools import partial
from typing import get_args

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nybble.backends.base import Backend
from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.cpu.layout import activation_bits
from nybble.backends.operands import Activation, Expert, ExpertActivation, LatentHeads, LoraSlots, Routing
from nybble.backends.sampling import NO_TOKEN_LEFT, ExactLogits, SamplerState
from nybble.core.rtn import quantize_rtn
from nybble.core.specs import AttentionSpec, MLAAttentionSpec
from nybble.core.step import NO_SLOT
from nybble.core.weights import FloatWeight, IntegerWeight
from tests.backends import sanitized
from tests.backends.feeding import feed
from tests.backends.random_weights import fp8_weight, integer_weight
from tests.backends.recurrences import Conv, DeltaRule, Ssm, batch_of, chunk, states_for

FLOAT_TYPES = "float32", "float16", "bfloat16"
# Where a vector, a tile, a panel, a block of keys, a segment or a pass ends.
EDGES = 4, 6, 8, 12, 16, 32, 64, 96, 128, 256, 512, 1024
# A key that differs in its last float32 bit can round to another 16-bit value.
CACHE_ERRORS = {"float32": 2e-5, "float16": 1e-3, "bfloat16": 1e-2, "int16": 2e-3, "int8": 2e-2}


class Chance(random.Random):
    def size(self, most):
        """Often 1, and often at or beside an edge."""
        near = [edge + offset for edge in EDGES for offset in (-1, 0, 1) if edge + offset <= most]
        return self.choice([1, self.randint(1, most), self.randint(1, most), *self.choices(near or [most], k=3)])

    def flip(self):
        return self.random() < 0.5

    def maybe(self, value):
        return value if self.flip() else None

    def float_type(self):
        return getattr(torch, self.choice(FLOAT_TYPES))

    def matrix(self, rows, width):
        """Any gap between its rows is NaN, since no sanitizer would see it read. The last row ends its memory."""
        gap = self.choice([0, 0, 1, 13])
        return torch.full((rows, gap + width), math.nan)[:, gap:].copy_(torch.randn(rows, width))

    def weight(self, inputs, outputs):
        """Returns it and its kernel."""
        form, group_size = self.choice(["integer", "integer", "fp8", "float"]), self.size(200)
        if form == "integer":
            bits, group_size = self.choice([4, 8]), self.choice([32, 64, 128, group_size])
            return integer_weight(bits, inputs, outputs, group_size, self.flip()), f"w{bits}a{self.choice([8, 16, 32])}"
        if form == "fp8":
            group_size, kernel = self.choice(
                [(group_size, "fp8a32"), (32 * self.size(6), "fp8a16"), (inputs, "fp8a16")]
            )
            return fp8_weight(inputs, outputs, group_size), kernel
        bias = torch.randn(outputs) if self.flip() else None
        return FloatWeight(torch.randn(outputs, inputs).to(self.float_type()), bias), self.choice(["w32a32", "w16a16"])

    def paging(self, types=FLOAT_TYPES):
        chunks = self.size(20), self.size(300), self.size(600)
        return {"block_size": self.size(70), "dtype": self.choice(types), "chunks": (*chunks, 40)}


@pytest.fixture(params=range(200 if sanitized.BUILD else 5), ids="seed{}".format)
def chance(request):
    torch.manual_seed(request.param)
    return Chance(f"{request.node.originalname} {request.param}")


@pytest.fixture
def cpu(instruction_set, chance):
    return CpuBackend(instruction_set, chance.choice([1, 2, 5]))


@pytest.fixture
def compare(cpu, reference):
    def compare(run, atol=1e-5, rtol=1e-5):
        assert_close(run(cpu), run(reference), rtol=rtol, atol=atol)

    return compare


def ints(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32)


def test_linear(cpu, reference, chance):
    inputs = chance.size(600)
    (weight, kernel), x = chance.weight(inputs, chance.size(130)), chance.matrix(chance.size(600), inputs)
    plain = reference.pack(weight)
    error = (cpu.linear(x, cpu.pack(weight, kernel)) - reference.linear(x, plain)).abs()
    # Rounding to int8 moves an activation by up to half a step, which is at most 1/254 of its row's largest.
    # In int16 it is 1/2,000, and a weight moves by up to 1/4,000 of the largest that its output can have.
    step = {8: 1 / 254, 16: 1 / 2000, 32: 0}[activation_bits(kernel)]
    allowed = (1e-5 * x.abs() + step * x.abs().amax(1, keepdim=True)) @ plain.values.abs().T + 1e-6
    if kernel.endswith("a16"):
        largest = 255 * weight.scales.abs().amax(0) if isinstance(weight, IntegerWeight) else plain.values.abs().amax(1)
        allowed += x.abs().sum(1, keepdim=True) * largest / 4000
    assert (error <= allowed).all()


def test_tables(compare, chance):
    count, width, before, after = chance.size(130), chance.size(300), chance.size(9) - 1, chance.size(9) - 1
    values, x = (torch.randn(count, width) / width**0.5).to(chance.float_type()), chance.matrix(chance.size(70), width)
    plain, biased = FloatWeight(values), FloatWeight(values, torch.randn(count))
    token_ids = ints(-1, before + count + after, chance.size(300))
    compare(lambda each: each.embed(token_ids, each.pack_table(plain), before, after), atol=0, rtol=0)
    compare(lambda each: each.linear(x, each.pack_table(biased)))


def test_small_operations(compare, chance):
    rows, size = chance.size(70), chance.size(300)
    width, activation = size * chance.size(3), chance.choice(get_args(Activation))
    x, other = chance.matrix(rows, width), chance.matrix(rows, width)
    short, weight, bias = torch.randn(size), torch.randn(width), torch.randn(width)
    compare(lambda each: each.add_rms_norm(x, other, short, 0.01))
    gate_first, sums, column = chance.flip(), chance.matrix(rows, 1).abs_(), chance.randrange(4)
    compare(lambda each: each.gated_rms_norm(x, other, weight, size, 0.01, gate_first=gate_first))
    compare(lambda each: (each.square_sums(x, column, 3), each.divide_by_rms(x, sums, weight, 7, 0.01)))
    compare(lambda each: each.layer_norm(x, weight, bias, 0.01))
    compare(lambda each: (each.scale(x, 0.3), each.activate(x, activation), each.activate(x, activation, other)))
    positions, length = ints(0, 100_000, rows, chance.size(3)), chance.size(9000)
    compare(lambda each: each.scale_by_position(x, positions, 0.1, length))
    logits = chance.matrix(chance.size(3), chance.size(40_000))
    compare(lambda each: each.soft_cap(logits, 0.7))


def test_token_bitmask(cpu, chance):
    logits = chance.matrix(chance.size(4), chance.size(5000))
    logits[:, :: chance.size(9)] = chance.choice([math.nan, math.inf, 0])
    allowed = torch.rand(logits.shape) < chance.random()
    expected, bitmask = logits.where(allowed, -math.inf), torch.from_numpy(np.packbits(allowed, 1, bitorder="little"))
    cpu.apply_token_bitmask(logits, torch.arange(len(logits), dtype=torch.int32), bitmask)
    assert_close(logits, expected, rtol=0, atol=0, equal_nan=True)


def test_top_k(cpu, chance):
    values = ints(0, chance.size(5000), chance.size(4), chance.size(3000)).float()
    k, expected = chance.size(values.shape[1]), values.sort(descending=True, stable=True)
    assert_close(cpu.top_k(values, k), (expected.values[:, :k], expected.indices[:, :k].int()), rtol=0, atol=0)


def sampling_arguments(chance, rows, size):
    """Slots, metadata and state. They keep whole numbers exact, so that many logits tie."""
    choices = [(0, 1), (1, 2), (0, 0.5), (0, 1), (1, 0.25), (80, 1.25), (1, size, chance.size(size)), (1, 0.3, 0.9)]
    metadata = [[*map(chance.choice, choices), chance.randrange(2**24), chance.randrange(2**24)] for _ in range(rows)]
    counts, bias = ints(-40, 6, rows, size).clamp(min=0), ints(-2, 3, rows, size).float()
    state = SamplerState(counts, bias.masked_fill(bias == 2, -math.inf), ints(0, size, rows))
    return torch.randperm(rows, dtype=torch.int32), torch.tensor(metadata, dtype=torch.float32), state


def test_sample(cpu, reference, chance):
    logits = chance.matrix(chance.size(6), chance.size(1500)).mul_(3).round_()
    slots, metadata, state = sampling_arguments(chance, *logits.shape)
    expected_state = SamplerState(*(x.clone() for x in state))
    expected = reference.sample(logits.clone(), slots, metadata, expected_state)
    assert_close((cpu.sample(logits, slots, metadata, state), state), (expected, expected_state))


def test_a_shortlist_gives_the_token_of_the_whole_head(cpu, chance):
    hidden, size = chance.matrix(chance.size(6), 32 * chance.size(6)), chance.size(6000)
    head = FloatWeight((torch.randn(size, hidden.shape[1]) * chance.choice([0.02, 0.5])).to(chance.float_type()))
    table = cpu.pack_table(head) if chance.random() < 0.5 else cpu.pack(quantize_rtn(head, 8, 32), "w8a8")
    exact, is_forbidden = ExactLogits(hidden, table, chance.choice([None, 3.0])), torch.rand(size) < chance.random()
    estimates = cpu.linear(hidden, cpu.copy_head(table, 32))
    estimates = (cpu.soft_cap(estimates, 3.0) if exact.soft_cap else estimates).masked_fill(is_forbidden, -math.inf)
    slots, metadata, state = sampling_arguments(chance, len(hidden), size)
    expected_state = SamplerState(*(x.clone() for x in state))
    expected = Backend.sample_by_shortlist(cpu, estimates, slots, metadata, expected_state, exact)
    assert_close((cpu.sample_by_shortlist(estimates, slots, metadata, state, exact), state), (expected, expected_state))


def test_a_heads_copy_is_within_half_a_step_of_it(cpu, chance):
    group_size, size = chance.choice([32, 64, 128, 192]), chance.size(100)
    head = FloatWeight(torch.randn(size, group_size * chance.size(3)).to(chance.float_type()))
    table = cpu.pack_table(head) if chance.random() < 0.5 else cpu.pack(quantize_rtn(head, 8, 32), "w8a8")
    tokens = torch.arange(size, dtype=torch.int32)
    rows, copied = (cpu.embed(tokens, each).view(-1, group_size) for each in (table, cpu.copy_head(table, group_size)))
    assert ((copied - rows).abs().amax(1) <= 0.501 * (rows.amax(1) - rows.amin(1)) / 15).all()


def test_sampling_survives_any_options(cpu, chance):
    logits = chance.matrix(chance.size(6), chance.size(1500))
    slots, metadata, state = sampling_arguments(chance, *logits.shape)
    for row in metadata:
        row[chance.sample(range(len(row)), 3)] = chance.choice([math.nan, math.inf, -math.inf, -1, 0, 1e38])
    exact = ExactLogits(logits[:, :1], FloatWeight(torch.ones(logits.shape[1], 1)))
    tokens = cpu.sample_by_shortlist(logits.clone(), slots, metadata, state, exact)
    assert all(
        NO_TOKEN_LEFT <= token < logits.shape[1] for token in [*tokens, *cpu.sample(logits, slots, metadata, state)]
    )


def test_low_rank(compare, chance):
    rows, inputs, outputs, slots, rank = (chance.size(most) for most in (40, 300, 1100, 5, 20))
    dtype, x, y = chance.float_type(), chance.matrix(rows, inputs), chance.matrix(rows, outputs)
    down, up = torch.randn(slots, rank, inputs) / inputs**0.5, torch.randn(slots, rank, outputs) / rank**0.5
    updates, chosen = LoraSlots(down.to(dtype), up.to(dtype), ints(0, rank + 1, slots)), ints(-1, slots, rows)
    compare(lambda each: each.add_low_rank(x, y.clone(), updates, chosen))


def test_routing(compare, chance):
    groups, size, rows = chance.size(9), chance.size(40), chance.size(40)
    routing = Routing(
        topk_groups=(topk_groups := chance.size(groups)),
        top_k=chance.size(topk_groups * size),
        scoring=chance.choice(["softmax", "sigmoid"]),
        normalize=chance.flip(),
        groups=groups,
        scores_per_group=1 if (biased := chance.flip()) else chance.size(size),
    )
    # Merits are far apart, or rounding would decide their order.
    logits = chance.matrix(rows, groups * size)
    logits.copy_(logits.argsort() / (groups * size) * 4 - 2)
    bias = 2.0 * torch.randperm(groups * size) if biased else None
    scales = torch.randn(groups * size) if chance.flip() else None
    compare(lambda each: each.route(logits, routing, bias, scales))


def test_experts(cpu, reference, chance):
    rows, count, hidden, width = (chance.size(most) for most in (600, 7, 130, 130))
    shapes, here = ((hidden, width), (hidden, width), (width, hidden)), chance.sample(range(count), chance.size(count))
    shapes = shapes if chance.flip() else (None, *shapes[1:])
    layer = {number: [shape and chance.weight(*shape) for shape in shapes] for number in here}
    chosen = torch.rand(rows, count).argsort().int()[:, -chance.size(count) :]
    step = chance.matrix(rows, hidden), chosen, chance.matrix(*chosen.shape)

    def pack(backend):
        return [
            Expert(*(each and backend.pack(*each) for each in layer[n])) if n in layer else None for n in range(count)
        ]

    function, limit, offset = chance.choice(get_args(Activation)), chance.choice([2.0, math.inf]), chance.randrange(2)

    def activate(gate, up):
        if gate is None:
            return cpu.activate(up, function)
        return cpu.activate(gate.clamp(max=limit), function, up.clamp(-limit, limit) + offset)

    class WithRoundedProducts(type(reference)):
        """Three roundings to int8 would need a tolerance that hides faults. `test_linear` vouches for these."""

        linear = cpu.linear

    experts = pack(cpu)
    expected = WithRoundedProducts().experts(*step, experts, activate)
    found = cpu.experts(*step, cpu.pack_experts(experts), ExpertActivation(function, limit, offset))
    assert_close(found, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


def test_rotation(compare, chance):
    coordinates, half = chance.size(3), chance.size(70)
    positions, axes = ints(-9, 100_000, chance.size(70), coordinates), ints(0, coordinates, half)
    frequencies = torch.rand(half)
    compare(lambda each: each.cos_sin(positions, axes, frequencies, 1.1))
    head_size = 2 * half + chance.size(9) - 1
    x, cos_sin = chance.matrix(len(positions), chance.size(4) * head_size), chance.matrix(len(positions), 2 * half)
    compare(lambda each: each.apply_rope(x, cos_sin, head_size))


def test_paged_attention(compare, chance):
    spec, paging = AttentionSpec(chance.size(3), 2 * chance.size(40)), chance.paging(list(CACHE_ERRORS))
    widths = [spec.heads * spec.head_size * group for group in (chance.size(7), 1, 1)]
    sequences = [torch.randn(chance.size(600), sum(widths)) for _ in range(chance.size(3))]
    window, soft_cap = chance.maybe(chance.size(600)), chance.maybe(1.5)
    sinks = chance.maybe(3 * torch.randn(widths[0] // spec.head_size))
    # These are in no order, and may point past the end of a chunk.
    by_position = chance.maybe(ints(0, chance.size(300), 600) * ints(0, 2, 600))

    def step(backend, x, cos_sin, cache, batch):
        queries = backend.apply_rope_and_cache(*(part.clone() for part in x.split(widths, 1)), cos_sin, cache, batch)
        ahead = None if by_position is None else by_position[batch.positions[:, 0]]
        scoring = {"soft_cap": soft_cap, "sinks": sinks, "ahead": ahead}
        return backend.paged_attention(queries, cache, batch, spec.head_size**-0.5, window, **scoring)

    allowed = CACHE_ERRORS[paging["dtype"]]
    compare(lambda each: feed(each, partial(step, each), sequences, spec, spec.head_size, **paging), allowed, rtol=0)


def test_latent_attention(compare, chance):
    count, latent, plain, value = (chance.size(most) for most in (7, 140, 40, 40))
    spec, paging = MLAAttentionSpec(latent, 2 * chance.size(12)), chance.paging()
    heads = LatentHeads(cache=spec, qk_nope_head_dim=plain, value_size=value, interleaved=chance.flip())
    weight = FloatWeight((torch.randn(count * (plain + value), latent) / latent**0.5).to(chance.float_type()))
    widths = [count * (plain + spec.rotary_size), latent, spec.rotary_size]
    sequences = [torch.randn(chance.size(400), sum(widths)) for _ in range(chance.size(3))]

    def attend(backend):
        kv_b_proj, scale = backend.pack_kv_b_proj(weight, heads), (plain + spec.rotary_size) ** -0.5

        def step(x, cos_sin, cache, batch):
            parts = (part.clone() for part in x.split(widths, 1))
            return backend.latent_attention(*parts, cos_sin, kv_b_proj, cache, batch, scale)

        return feed(backend, step, sequences, spec, spec.rotary_size, **paging)

    compare(attend, CACHE_ERRORS[paging["dtype"]], rtol=0)


@pytest.mark.parametrize("kind", [Conv, DeltaRule, Ssm])
def test_recurrences(cpu, reference, chance, kind):
    if kind is Conv:
        operation = Conv(chance.size(1100), 1 + chance.size(5), chance.choice(["silu", "identity"]), chance.flip())
    else:
        operation = kind(groups := chance.size(3), groups * chance.size(7), chance.size(130), chance.size(130))
    chunks, slots = [], itertools.count(1)
    for tokens in [chance.size(20) for _ in range(chance.size(4))]:
        own = next(slots)
        lengths = chance.sample(range(1, tokens + 1), min(tokens, chance.size(3)))
        writes = {length: own if length == lengths[0] and chance.flip() else next(slots) for length in lengths}
        chunks.append(chunk(tokens, chance.choice([own, NO_SLOT]), writes))
    batch, states = batch_of(chunks), states_for(operation, chunks)
    x, expected_states = chance.matrix(len(batch.token_ids), operation.width), states.clone()
    expected = operation(reference, x, expected_states, batch)
    assert_close(operation(cpu, x, states, batch), expected, rtol=0, atol=1e-5 * max(1, float(expected.abs().max())))
    assert_close(states, expected_states, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_segment_attention(instruction_set, reference, chance, dtype):
    cpu = CpuBackend(instruction_set, chance.choice([1, 2, 5]), exact=dtype == "float32")
    lengths, head_size = [chance.size(600) for _ in range(chance.size(4))], chance.size(80)
    rows, kv_heads, group = sum(lengths), chance.size(3), chance.size(3)
    parts = [chance.matrix(rows, each * kv_heads * head_size) for each in (group, 1, 1)]
    bias = chance.maybe(chance.matrix(group * kv_heads, 2 * chance.size(200) - 1))
    scoring = {"scale": chance.maybe(0.1), "window": chance.maybe(chance.size(300)), "bias": bias}
    cos_sin = chance.matrix(rows, head_size).cos_() if head_size % 2 == 0 and chance.flip() else None
    with_spare = torch.tensor(lengths + [0] * chance.randrange(3), dtype=torch.int32)
    found, expected = (
        each.segment_attention(*parts, cos_sin, with_spare, head_size, **scoring) for each in (cpu, reference)
    )
    assert_close(found, expected, rtol=1e-5, atol=1e-5 if dtype == "float32" else CACHE_ERRORS[dtype])
