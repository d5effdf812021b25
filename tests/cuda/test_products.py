"""What the conformance suite's small shapes do not reach: every tile, split sums, slabs, shards and native FP8."""

import dataclasses
import math

import pytest
import torch
from msgspec.structs import replace

from nybble.backends.cuda import layout, tiles
from nybble.backends.cuda.backend import CudaBackend
from nybble.backends.cuda.kernels import matmul
from nybble.backends.cuda.packing import float_stack
from nybble.backends.cuda.tiles import self_test_rows
from nybble.backends.operands import Expert, LoraSlots, Routing
from nybble.core.specs import MatrixSlice, WeightSpec
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight, cut
from nybble.runner.input_batch import InputBatch
from tests.backends.on_gpu import ROUNDING, OnGpu
from tests.backends.random_weights import fp8_weight, integer_weight, relative_error
from tests.support.weight_forms import random_form

ROUNDED = ROUNDING[torch.float16]


@pytest.fixture
def backend(cuda_backend):
    return OnGpu(cuda_backend("float16"))


def error(backend, reference, x, weight, kernel="w4a16"):
    return relative_error(backend.linear(x, backend.pack(weight, kernel)), reference.linear(x, reference.pack(weight)))


@pytest.mark.parametrize("rows", [1, 16, 17, 33, 65, 129])
@pytest.mark.parametrize("capability", [80, 90])
def test_cuda_tiles_split_their_sums_and_leave_the_counters_ready(
    backend, gpu, reference, monkeypatch, capability, rows
):
    monkeypatch.setattr(tiles, "_LARGE_MATRIX", 0)
    gpu = replace(gpu, capability=capability, multiprocessors=max(16, gpu.multiprocessors))
    backend = OnGpu(CudaBackend(gpu, backend.backend.memory, "float16"))
    weight, x = integer_weight(4, 1700, 135, 128), torch.randn(rows, 1700)
    packed, partials = backend.pack(weight, "w4a16"), backend.backend._matmul._partials.fill_(math.nan)
    first = backend.linear(x, packed)
    assert relative_error(first, reference.linear(x, reference.pack(weight))) < ROUNDED
    assert partials.isfinite().any()
    assert torch.equal(backend.linear(x, packed), first)


@pytest.mark.parametrize("form", ["w4a16", "w8a16", "fp8a16"])
@pytest.mark.parametrize("outputs", [192, 331])
def test_cuda_dequantizes_in_slabs_for_many_rows(backend, reference, monkeypatch, form, outputs):
    monkeypatch.setattr(layout, "SLAB_BYTES", 2 * 128 * 320)
    monkeypatch.delattr("nybble.backends.cuda.kernels.matmul._matmul")
    weight = fp8_weight(300, outputs, 48) if form == "fp8a16" else integer_weight(int(form[1]), 300, outputs, 64, True)
    assert error(backend, reference, torch.randn(tiles.MOST_FUSED_ROWS + 1, 300), weight, form) < ROUNDED


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("group_size", [16, 64, 96, 128, 256, 640])
def test_cuda_takes_any_shard_of_any_grouping(backend, reference, group_size, act_order):
    whole = integer_weight(4, 640, 100, group_size, act_order)
    for inputs in (0, 32), (32, 416), (448, 640):
        shard = cut(whole, MatrixSlice(outputs=(3, 70), inputs=inputs))
        assert error(backend, reference, torch.randn(2, inputs[1] - inputs[0]), shard) < ROUNDED


@pytest.mark.parametrize("form", ["q4_k", "q6_k", "iq4_xs", "nvfp4", "q5_1"])
def test_cuda_forms_pass_through_the_gate_and_through_slabs(backend, monkeypatch, form):
    (weight, matrix), x = random_form(form, 512, 140), torch.randn(17, 512)
    packed, (gate, up) = backend.pack(weight, "w4a16"), (x @ matrix.T).chunk(2, 1)
    assert relative_error(backend.gated_linear(x, packed, "silu"), torch.nn.functional.silu(gate) * up) < ROUNDED
    monkeypatch.setattr(tiles, "MOST_FUSED_ROWS", 16)
    monkeypatch.setattr(layout, "SLAB_BYTES", 2 * 128 * 512)
    monkeypatch.delattr(matmul, "_matmul")
    assert relative_error(backend.linear(x, packed), x @ matrix.T) < ROUNDED


@pytest.mark.parametrize("form", ["q6_k", "iq4_xs", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("factor", [2**-9, 2**16])
def test_cuda_scales_fit_float16_if_the_weights_do(backend, form, factor):
    """Here the scales of the smallest weights, and most super-blocks' factors, are far below its normal numbers."""
    weight, matrix = random_form(form, 256, 16)
    name = "super_scales" if weight.super_groups else "scales"
    packed = backend.pack(dataclasses.replace(weight, **{name: getattr(weight, name) * factor}), "w4a16")
    x = torch.randn(2, 256) / factor**0.5
    assert relative_error(backend.linear(x, packed), x @ matrix.T * factor) < ROUNDED


@pytest.mark.parametrize("form", ["iq4_nl", "q4_1", "q4_k"])
def test_cuda_takes_zero_points_beside_tables_and_offsets(backend, reference, form):
    weight, _ = random_form(form, 256, 16)
    weight = dataclasses.replace(weight, zeros=torch.randint(4, weight.scales.shape, dtype=torch.uint8))
    assert error(backend, reference, torch.randn(2, 256), weight) < ROUNDED


@pytest.mark.parametrize("kernel", ["w4a16", "fp8a16", "fp8a8"])
def test_cuda_embeds_from_act_order_and_fp8(hopper, kernel):
    weight = integer_weight(4, 200, 70, 64, act_order=True) if kernel == "w4a16" else fp8_weight(200, 70, 200)
    tokens = torch.randperm(70, dtype=torch.int32)
    assert relative_error(hopper.embed(tokens, hopper.pack(weight, kernel)), weight.dequantize()[tokens]) < ROUNDED


def test_cuda_quantized_heads_give_float32_logits(backend):
    (weight, matrix), native = random_form("q6_k", 256, 16), backend.backend
    x = native.memory.upload(torch.randn(2, 256).half())
    logits = native.linear(x, native.as_table(native.pack(weight, "w6a16")))
    assert logits.dtype == torch.float32
    assert relative_error(logits.cpu(), x.cpu().float() @ matrix.T) < ROUNDED


@pytest.mark.parametrize(("group_size", "kernel"), [(32, "fp8a16"), (256, "fp8a8"), (300, "fp8a8")])
def test_cuda_fp8_is_native_where_a_step_has_one_scale(hopper, reference, group_size, kernel):
    spec = WeightSpec(inputs=300, outputs=20, element="fp8", group_size=group_size)
    assert layout.kernel_name(spec, layout.HOPPER, exact=False) == kernel
    weight, x = fp8_weight(300, 20, group_size), torch.randn(3, 300).half().float()
    packed, rounded = hopper.pack(weight, kernel), in_fp8(x) if kernel == "fp8a8" else x
    assert relative_error(hopper.linear(x, packed), reference.linear(rounded, reference.pack(weight))) < 0.005
    assert packed.nbytes == layout.packed_bytes(spec)


def in_fp8(x):
    """DeepSeek's rounding: each 128 inputs of each row are scaled to fill the range of e4m3."""
    runs = x.split(128, 1)
    scales = [run.abs().amax(1, keepdim=True) / 448 for run in runs]
    return torch.cat([(x / s).to(torch.float8_e4m3fn).float() * s for x, s in zip(runs, scales, strict=True)], 1)


@pytest.fixture
def hopper(backend, gpu):
    if gpu.capability < layout.HOPPER:
        pytest.skip("this GPU has no native FP8")
    return backend


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1300, 65), (20, 128, 200), (600, 200, 7)])
def test_cuda_multiplies_fp8_natively(hopper, reference, rows, inputs, outputs):
    weight, x = fp8_weight(inputs, outputs, 128), torch.randn(rows, inputs).half().float()
    found = hopper.linear(x, hopper.pack(weight, "fp8a8"))
    assert relative_error(found, reference.linear(in_fp8(x), reference.pack(weight))) < 0.005
    assert 0.01 < relative_error(found, reference.linear(x, reference.pack(weight))) < 0.04


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_cuda_fp8_keeps_zeros_and_passes_on_what_is_not_finite(hopper, value):
    x = torch.zeros(3, 256)
    x[1, 200] = value
    zeros, spoiled, _ = hopper.linear(x, hopper.pack(fp8_weight(256, 8, 128), "fp8a8"))
    assert not zeros.any() and spoiled.isnan().all()


@pytest.mark.parametrize("tokens", [3, 90])
def test_cuda_experts_multiply_fp8_natively(hopper, reference, tokens):
    shapes = (256, 192), (256, 192), (192, 256)
    layer = [[fp8_weight(*shape, 128) for shape in shapes] for _ in range(3)]
    step = torch.randn(tokens, 256) / 10, torch.rand(tokens, 3).argsort().int()[:, :2], torch.rand(tokens, 2)
    found, expected = (
        each.experts(*step, each.pack_experts([Expert(*(each.pack(x, "fp8a8") for x in expert)) for expert in layer]))
        for each in (hopper, reference)
    )
    assert 0.01 < relative_error(found, expected) < 0.06


@pytest.mark.parametrize(
    ("kernel", "group_size", "rows", "width", "activation"),
    [
        ("w4a16", 128, 1, 70, "silu"),
        ("w4a16", 32, 17, 128, "gelu_tanh"),
        ("w8a16", 128, 70, 5, "gelu"),
        ("fp8a16", 64, 3, 96, "silu"),
        ("w16a16", None, 2, 33, "quick_gelu"),
        ("w16a16", None, tiles.MOST_FUSED_FLOAT_ROWS + 1, 33, "silu"),
    ],
)
def test_cuda_applies_the_gate_with_the_product(backend, reference, kernel, group_size, rows, width, activation):
    if kernel == "w16a16":
        weight = FloatWeight(torch.randn(2 * width, 608).half() / 25, torch.randn(2 * width))
    elif kernel == "fp8a16":
        weight = fp8_weight(608, 2 * width, group_size)
    else:
        weight = integer_weight(int(kernel[1]), 608, 2 * width, group_size, act_order=rows == 17)
    x = (torch.randn(rows, 608) / reference.pack(weight).values.norm(dim=1).mean()).half().float()
    found = backend.gated_linear(x, backend.pack(weight, kernel), activation)
    assert relative_error(found, reference.gated_linear(x, reference.pack(weight), activation)) < ROUNDED


def test_cuda_rows_that_pad_a_graph_choose_no_expert(backend):
    native, routing = backend.backend, Routing(top_k=2)
    buffers = InputBatch(tokens=4, sequences=4, context_length=16, block_size=16, memory=native.memory)
    logits = native.memory.upload(torch.randn(4, 8))
    with native.stepping():
        replay = native.capture(
            lambda batch: native.route(logits[: len(batch.slot_mapping)], routing, None)[0], buffers.batch
        )
        buffers.fill([Chunk(request_id=0, start=0, token_ids=[0] * 3, blocks=[0])])
        buffers.send()
        assert replay(4).tolist() == [*logits[:3].topk(2).indices.tolist(), [-1, -1]]


@pytest.mark.parametrize(("top_k", "experts"), [(8, 62), (8, 256), (2, 8), (6, 160), (3, 5)])
def test_cuda_start_reaches_every_tile_that_experts_can_get(gpu, monkeypatch, top_k, experts):
    monkeypatch.setattr(matmul, "overlapped", lambda kernel, grid: lambda *_, ROWS, **__: used.add(ROWS))
    weight, product = float_stack(torch.empty(experts, 64, 64, device="meta").half()), matmul.Matmul(gpu, "meta")

    def multiply(tokens):
        x, y, members = (
            weight.values.new_empty(*shape) for shape in [(tokens, 64), (tokens * top_k, 64), (experts, tokens)]
        )
        product(x, weight, y, matmul.Grouping(None, members, None))

    used = at_the_start = set()
    for tokens in self_test_rows(float32=False):
        multiply(tokens)
    used = set()
    for tokens in range(16, 5000, 37):
        multiply(tokens)
    assert used == at_the_start


def test_cuda_low_rank_product_updates_a_transposed_result_in_place(cuda_backend):
    backend, ones = cuda_backend("float32"), torch.ones(1, 1, 16)
    with backend.stepping():
        down, ranks, slots = map(backend.memory.upload, (ones, torch.tensor([1]).int(), torch.tensor([0, -1]).int()))
        y = down.new_zeros(16, 2).T
        assert backend.add_low_rank(down[0].expand(2, -1), y, LoraSlots(down, down, ranks), slots) is y
        assert y.tolist() == [[16] * 16, [0] * 16]
