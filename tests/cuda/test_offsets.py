"""Each kernel reaches past 2**31 elements. Only the ends of the tensors are touched, so a host needs little memory."""

import math
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.runtime.errors import InterpreterError

from nybble.backends.cuda.kernels import elementwise, matmul, moe, quantization
from nybble.backends.cuda.layout import FLOATS
from nybble.backends.cuda.packing import Matrices
from nybble.backends.operands import Routing
from nybble.backends.sampling import ONE_OUTPUT, SamplerState, SamplingMetadata
from nybble.core.specs import AttentionSpec
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight
from nybble.runner.input_batch import InputBatch
from tests.backends.random_weights import fp8_weight, integer_weight, relative_error

FAR = 2**31
CLOSE = 3e-3


@pytest.fixture
def backend(cuda_backend):
    backend = cuda_backend("float16")
    with backend.stepping():
        yield backend


@pytest.fixture
def last_program_only(backend, monkeypatch):
    """The interpreter cannot afford the others."""
    if backend.memory.device.type == "cpu":
        monkeypatch.setattr("tests.support.cuda.interpreter.runs_last_program_only", True)


def vast(backend, *shape, dtype=torch.float16):
    assert math.prod(shape) > FAR
    return backend.memory.reserve(shape, dtype)


def far_apart(backend, x):
    """The same rows, with a stride that fits in 32 bits, and a last offset that does not."""
    stride = (FAR // (len(x) - 1) // 16 + 1) * 16
    return vast(backend, len(x), stride, dtype=x.dtype)[:, : x.shape[1]].copy_(x)


def noise(backend, *shape):
    return torch.randn(shape).to(backend.memory.device, torch.float16)


def test_cuda_interpreter_notices_an_offset_that_overflows(interpreted, backend):
    @triton.jit
    def read_third_row(x, stride):
        tl.load(x + (tl.program_id(0) + 2) * stride)

    x = far_apart(backend, noise(backend, 3, 8))
    with pytest.raises(InterpreterError, match="outside every argument"):
        read_third_row[1,](x, x.stride(0))


def test_cuda_reads_rows_that_are_far_apart(backend):
    x, upload = noise(backend, 3, 128), backend.memory.upload
    vector, turns, lengths = upload(torch.randn(128)), upload(torch.rand(3, 32)), torch.tensor([1, 2]).int()
    positions, bias = upload(torch.tensor([[0], [9], [70]]).int()), upload(torch.randn(4, 3))
    weights = [
        backend.pack(integer_weight(4, 128, 8, 32), "w4a16"),
        backend.pack(integer_weight(8, 128, 8, 32, act_order=True), "w8a16"),
        backend.pack_table(FloatWeight(torch.randn(8, 128))),
    ]

    def everything(x):
        return [
            *(backend.linear(x, weight) for weight in weights),
            *backend.add_rms_norm(x, x, vector, 1e-6),
            backend.activate(x, "silu", x),
            backend.soft_cap(x, 2.0),
            backend.scale_by_position(x, positions, 0.1, 8),
            backend.apply_rope(x, turns, 32),
            *backend.route(x, Routing(top_k=2), None),
            backend.segment_attention(x, x[:, :64], x[:, 64:], None, lengths, 32, window=2, bias=bias),
            *(backend.segment_attention(x, x, x, each, lengths, 32) for each in (None, turns)),
        ]

    assert_close(everything(far_apart(backend, x)), everything(x), rtol=0, atol=0)


def test_cuda_embeds_and_scores_with_the_end_of_a_vast_table(backend, last_program_only):
    values, x = vast(backend, 2**23 + 64, 256), noise(backend, 1, 256)
    values[-64:] = noise(backend, 64, 256)
    table = Matrices(form=FLOATS, inputs=256, outputs=len(values), values=values[None], result_type=torch.float32)
    assert torch.equal(backend.embed(backend.memory.upload(torch.tensor([len(values) - 1]).int()), table), values[-1:])
    assert relative_error(backend.linear(x, table)[:, -64:], x.float() @ values[-64:].float().T) < CLOSE


@pytest.mark.parametrize("kernel", ["w4a16", "fp8a8", "w16a16"])
def test_cuda_finds_the_last_expert_of_a_vast_stack(backend, gpu, kernel):
    kernel = "fp8a16" if kernel == "fp8a8" and gpu.capability < 90 else kernel
    weight = {"w4": integer_weight(4, 256, 64, 128), "fp": fp8_weight(256, 64, 128)}.get(kernel[:2])
    alone, x = backend.pack(weight or FloatWeight(torch.randn(64, 256)), kernel), noise(backend, 2, 256)
    count = FAR // alone.values.numel() + 2

    def stacked(part):
        whole = backend.memory.reserve((count, *part.shape[1:]), part.dtype)
        whole[-1:] = part
        return whole

    stack = replace(alone, values=stacked(alone.values), headers=weight and stacked(alone.headers))
    chosen, slots = (backend.memory.upload(torch.tensor(each).int()) for each in ([[0], [0]], [count - 1]))
    y = x.new_empty(2, 64)
    backend._matmul(x, stack, y, matmul.Grouping(*moe.sort_by_expert(chosen, 1), slots))
    assert relative_error(y.float(), backend.linear(x, alone).float()) < CLOSE


def test_cuda_writes_the_end_of_vast_results(backend, last_program_only):
    x, upload = vast(backend, 2**23 + 16, 256), backend.memory.upload
    x[-16:] = noise(backend, 16, 256)
    vector, order = upload(torch.randn(256)), upload(torch.randperm(256).int()[None])
    weight, table = backend.pack(integer_weight(4, 256, 256, 128), "w4a16"), noise(backend, 2, 256)

    def multiplied(x):
        backend._matmul(x, weight, y := x.new_empty(x.shape))
        return y

    def embedded(x):
        elementwise.embed(x.new_ones(len(x), dtype=torch.int32), table, 0, y := x.new_empty(x.shape))
        return y

    def mixed(x):
        chosen = x.new_zeros(len(x), 1, dtype=torch.int32)
        return moe.mix(x, chosen, chosen + 0.5, chosen.new_ones(1))

    operations = [
        *(multiplied, embedded, mixed),
        lambda x: backend.rms_norm(x, vector, 1e-6),
        lambda x: backend.add(x, x),
        lambda x: quantization.gather(x, order),
    ]
    for operation in operations:
        found, expected = (operation(each)[-1, -64:].float() for each in (x, x[-16:]))
        assert relative_error(found, expected) < CLOSE


@pytest.mark.parametrize("is_latent", [False, True])
def test_cuda_attends_at_the_end_of_a_vast_cache(backend, gpu, is_latent):
    from nybble.backends.cuda.kernels import attention

    x, heads = noise(backend, 21, 3 * 64), 1 if is_latent else 2
    turns, size = backend.memory.upload(torch.rand(21, 64 // heads)), 64 // heads

    def attend(blocks):
        cache, results = backend.allocate_kv_cache(AttentionSpec(heads, size), blocks, 16, "float16"), []
        buffers = InputBatch(tokens=20, sequences=1, context_length=32, block_size=16, memory=backend.memory)
        for start, stop in (0, 20), (20, 21):
            chunk = Chunk(request_id=0, start=start, token_ids=[0] * (stop - start), blocks=[blocks - 1, blocks - 2])
            batch = buffers.batch.first(buffers.fill([chunk]))
            buffers.send()
            queries = backend.apply_rope_and_cache(*x[start:stop].chunk(3, 1), turns[start:stop], cache, batch)
            queries = queries.unflatten(1, (heads, size))
            absorbed = queries if is_latent else None
            results.append(attention.paged_attention(gpu, queries, cache, batch, 0.1, absorbed=absorbed))
        return results

    assert_close(attend(FAR // (16 * 64) + 2), attend(2), rtol=0, atol=0)


def test_cuda_samples_for_the_last_of_very_many_slots(backend):
    size, upload = 4096, backend.memory.upload
    count = FAR // size + 2
    counts, biases = (vast(backend, count, size, dtype=each) for each in (torch.int32, torch.float32))
    state = SamplerState(counts, biases, backend.memory.reserve((count,), torch.int32))
    counts[-1], biases[-1], biases[-1, 77] = 0, 0, 100
    metadata = upload(torch.tensor([SamplingMetadata(1, 2, 0, 0, 1, 80, size, 1, 5, 6)]))
    assert backend.sample(upload(torch.randn(1, size)), upload(torch.tensor([count - 1]).int()), metadata, state) == 77
    assert counts[-1, 77] == ONE_OUTPUT
