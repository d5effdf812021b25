import gc
import math
from dataclasses import replace
from itertools import cycle

import psutil
import pytest
import torch

from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.host import instruction_sets
from nybble.backends.operands import Expert, ExpertActivation, Routing
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight
from nybble.runner.input_batch import InputBatch
from tests.backends.on_gpu import tolerance
from tests.backends.random_weights import fp8_weight, integer_weight, relative_error
from tests.support.marks import slow_on_gpus

# Each makes a weight of so many inputs and outputs, and names its kernel.
FORMS = {
    "int4": lambda *shape: (integer_weight(4, *shape, 64), "w4a8"),
    "int8": lambda *shape: (integer_weight(8, *shape, 24), "w8a8"),
    "act_order": lambda *shape: (integer_weight(4, *shape, 32, act_order=True), "w4a8"),
    "exact": lambda *shape: (integer_weight(4, *shape, 128), "w4a32"),
    "exact_act_order": lambda *shape: (integer_weight(8, *shape, 32, act_order=True), "w8a32"),
    "float": lambda inputs, outputs: (
        FloatWeight(torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs)),
        "w16a32",
    ),
    "int16": lambda inputs, outputs: (FloatWeight(torch.randn(outputs, inputs), torch.randn(outputs)), "w16a16"),
    "fp8_in_int16": lambda *shape: (fp8_weight(*shape, 32), "fp8a16"),
    "fp8": lambda *shape: (fp8_weight(*shape, 40), "fp8a32"),
}
EXACT = ["exact", "exact_act_order", "float", "fp8"]
CLAMPED = ExpertActivation("quick_gelu", limit=7.0, offset=1.0)  # As in gpt-oss.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_layer(forms, count, hidden, width):
    """The forms are dealt out to the matrices in turn."""
    makers, shapes = cycle(FORMS[form] for form in forms), [(hidden, width), (hidden, width), (width, hidden)]
    return [[next(makers)(*shape) for shape in shapes] for _ in range(count)]


def pack_each(backend, layer):
    return [Expert(*(matrix and backend.pack(*matrix) for matrix in expert)) for expert in layer]


def pack(backend, layer):
    return backend.pack_experts(pack_each(backend, layer))


def make_step(tokens, count, chosen, hidden):
    numbers = torch.rand(tokens, count).argsort().int()[:, :chosen]
    return torch.randn(tokens, hidden + 1)[:, 1:], numbers, torch.rand(tokens, chosen)


@pytest.mark.parametrize("forms", [*([form] for form in FORMS), EXACT, list(FORMS)], ids="+".join)
@pytest.mark.parametrize(
    ("count", "chosen", "hidden", "width"), [(7, 3, 128, 64), slow_on_gpus(5, 5, 75, 101), (1, 1, 40, 7)]
)
def test_experts_match_the_reference(backend, reference, forms, count, chosen, hidden, width):
    layer, step = make_layer(forms, count, hidden, width), make_step(30, count, chosen, hidden)
    found, expected = (kernels.experts(*step, pack(kernels, layer)) for kernels in (backend, reference))
    assert relative_error(found, expected) < tolerance(backend, 1e-5 if set(forms) <= set(EXACT) else 0.03)


@pytest.mark.parametrize("forms", [["int4"], ["act_order"], EXACT], ids="+".join)
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(1, 128, 64), (30, 75, 101)])
def test_experts_without_a_gate_match_the_reference(backend, reference, forms, tokens, hidden, width):
    layer = [[None, up, down] for _, up, down in make_layer(forms, 5, hidden, width)]
    x, *routed = make_step(tokens, 5, 2, hidden)
    found, expected = (
        kernels.experts(x / 4, *routed, pack(kernels, layer), ExpertActivation("relu2"))
        for kernels in (backend, reference)
    )
    assert relative_error(found, expected) < tolerance(backend, 1e-5 if forms == EXACT else 0.03)


@pytest.mark.parametrize(
    ("forms", "activation", "gated", "tokens"),
    [
        (EXACT, CLAMPED, True, 20),
        (["int4"], CLAMPED, True, 1),
        (["exact"], ExpertActivation("gelu_tanh"), True, 1),
        (["float"], ExpertActivation("gelu", limit=0.5, offset=1.0), False, 3),
        slow_on_gpus(["int8"], ExpertActivation("gelu_tanh"), True, 20),
        slow_on_gpus(["act_order"], ExpertActivation("silu", limit=3.0), True, 20),
        slow_on_gpus(["fp8"], ExpertActivation("relu2", offset=-2.0), True, 3),
        slow_on_gpus(["float"], ExpertActivation("sigmoid"), True, 3),
        slow_on_gpus(["exact"], ExpertActivation("identity"), False, 3),
    ],
)
def test_activations_and_biases_match_the_reference(backend, reference, forms, activation, gated, tokens):
    def biased(weight, kernel):
        return replace(weight, bias=4 * torch.randn(weight.outputs)), kernel

    layer = [[biased(*matrix) for matrix in expert] for expert in make_layer(forms, 4, 192, 96)]
    layer = [[gate if gated else None, up, down] for gate, up, down in layer]
    x, *routed = make_step(tokens, 4, 2, 192)
    found, expected = (each.experts(x / 2, *routed, pack(each, layer), activation) for each in (backend, reference))
    assert relative_error(found, expected) < tolerance(backend, 1e-5 if set(forms) <= set(EXACT) else 0.03)


@pytest.mark.parametrize(("hidden", "width"), [(2880, 2880), (2816, 704)], ids=["gpt-oss", "Gemma 4"])
def test_experts_of_real_sizes_that_are_not_whole_groups(cpu, reference, hidden, width):
    shapes = (hidden, width), (width, hidden)
    made = {shape: replace(integer_weight(4, *shape, 128), bias=torch.randn(shape[1])) for shape in set(shapes)}
    x, *routed = make_step(2, 1, 1, hidden)

    def run(backend):
        up, down = (backend.pack(made[shape], "w4a8") for shape in shapes)
        return backend.experts(x / 8, *routed, backend.pack_experts([Expert(up, up, down)]), CLAMPED)

    assert relative_error(run(cpu), run(reference)) < 0.03


@pytest.mark.parametrize("spoiled", range(2), ids=["gate", "up"])
def test_nan_passes_the_limit(backend, spoiled):
    [expert] = make_layer(["float"], 1, 64, 64)
    expert[spoiled][0].values[5, 5] = math.nan
    assert backend.experts(*make_step(2, 1, 1, 64), pack(backend, [expert]), CLAMPED).isnan().all()


@pytest.mark.parametrize("forms", [["int4"], ["act_order"], list(FORMS)], ids="+".join)
def test_an_expert_has_the_bits_of_its_three_products(cpu, forms):
    experts = pack_each(cpu, make_layer(forms, 7, 100, 72))
    x, chosen, _ = make_step(20, 7, 3, 100)
    weights = torch.tensor([1, 0.5, 0.25]).repeat(20, 1)  # These round nothing, so only the order of the sum shows.
    wide = [cpu.activate(cpu.linear(x, each.gate), "silu", cpu.linear(x, each.up)) for each in experts]
    results = torch.stack([cpu.linear(rows, each.down) for rows, each in zip(wide, experts, strict=True)])
    first, second, third = results[chosen.T, torch.arange(20)]
    found = cpu.experts(x, chosen, weights, cpu.pack_experts(experts))
    assert torch.equal(found, first + second / 2 + third / 4)


def test_bits_do_not_depend_on_neighbours_bands_passes_or_threads(cpu, instruction_set):
    layer, step = make_layer(FORMS, 5, 520, 40), make_step(1100, 5, 3, 520)
    together, alone = cpu.experts(*step, pack(cpu, layer)), CpuBackend(instruction_set, threads=1)
    packed = pack(alone, layer)
    for rows in slice(0, 1), slice(1099, 1100), slice(360, 373), slice(500, 1000):
        assert torch.equal(alone.experts(*(part[rows] for part in step), packed), together[rows])


@pytest.mark.parametrize("tokens", [1, 30])
def test_experts_that_are_elsewhere_add_nothing(backend, reference, tokens):
    layer, step = make_layer(EXACT, 7, 75, 101), make_step(tokens, 7, 2, 75)

    def term(kernels, held):
        experts = [each if number in held else None for number, each in enumerate(pack_each(kernels, layer))]
        return kernels.experts(*step, kernels.pack_experts(experts))

    for kernels in backend, reference:
        total = sum(term(kernels, held) for held in ([0, 1, 2], [3], [4], [5, 6]))
        assert relative_error(total, term(reference, range(7))) < tolerance(kernels, 1e-5)


def test_unchosen_experts_do_not_matter(backend):
    layer, (x, chosen, weights) = make_layer(["int4"], 3, 64, 64), make_step(9, 3, 2, 64)
    poisoned = [(FloatWeight(torch.full((64, 64), math.nan)), "w32a32")] * 3
    spaced = pack(backend, [expert for sound in layer for expert in (poisoned, sound)])
    expected = backend.experts(x, chosen, weights, pack(backend, layer))
    assert torch.equal(backend.experts(x, 2 * chosen + 1, weights, spaced), expected)


def test_an_expert_that_is_elsewhere_is_not_stood_in_for(backend):
    poisoned = [(FloatWeight(torch.full((64, 64), math.nan)), "w32a32")] * 3
    held = pack_each(backend, [poisoned, [(FloatWeight(torch.randn(64, 64)), "w32a32")] * 3])
    x, chosen = torch.randn(4, 64), torch.tensor([[2, 1], [1, 3], [3, 2], [2, 0]], dtype=torch.int32)
    y = backend.experts(x, chosen, torch.ones(4, 2), backend.pack_experts([*held, None, None]))
    assert y[:2].isfinite().all() and y[:2].any() and not y[2].any() and y[3].isnan().all()


@pytest.mark.parametrize("form", ["int4", "fp8"])
def test_nan_spoils_its_own_token_only(backend, form):
    packed, (x, chosen, weights) = pack(backend, make_layer([form], 4, 64, 96)), make_step(6, 4, 2, 64)
    clean = backend.experts(x, chosen, weights, packed)
    x[1, 5] = weights[4, 1] = math.nan
    y = backend.experts(x, chosen, weights, packed)
    assert y[[1, 4]].isnan().all()
    assert torch.equal(y[[0, 2, 3, 5]], clean[[0, 2, 3, 5]])


def test_a_replay_routes_again(cpu):
    table = cpu.pack_table(FloatWeight(torch.randn(50, 72)))
    router = cpu.pack(FloatWeight(torch.randn(6, 72)), "w32a32")
    packed = pack(cpu, make_layer(FORMS, 6, 72, 40))
    buffers = InputBatch(tokens=20, sequences=1, context_length=20, block_size=20)

    def forward(batch):
        x = cpu.embed(batch.token_ids, table)
        for _ in range(2):
            routed = cpu.route(cpu.linear(x, router), Routing(top_k=2), None)
            x = cpu.scale(cpu.experts(x, *routed, packed), 0.01)
        return x

    replay = cpu.capture(forward, buffers.batch)
    gc.collect()
    for token_ids in [5], list(range(20)), [40, 7, 31]:
        tokens = buffers.fill([Chunk(request_id=0, start=0, token_ids=token_ids, blocks=[0])])
        assert torch.equal(replay(tokens), forward(buffers.batch.first(tokens)))


@pytest.mark.parametrize("native", instruction_sets())  # Emulating VNNI for so long a step takes minutes.
def test_a_long_step_needs_little_memory(native):
    cpu = CpuBackend(native, threads=3)
    packed, step = pack(cpu, make_layer(["int4"], 4, 8, 256)), make_step(32768, 4, 4, 8)
    before = psutil.Process().memory_info().rss
    cpu.experts(*step, packed)
    assert psutil.Process().memory_info().rss - before < 32 << 20  # Every choice's activations at once take 128 MiB.


def test_experts_must_be_of_one_shape(cpu):
    [[gate, up, down]] = make_layer(["float"], 1, 8, 16)
    unlike = [[[gate, up, down], other] for other in ([None, up, down], *make_layer(["float"], 1, 8, 17))]
    for layer in [], [[gate, up, up]], [[gate, down, down]], [[None, up, up]], *unlike:
        with pytest.raises(ValueError, match=r"^experts "):
            pack(cpu, layer)
