"""What only a real GPU can show: NCCL inside a CUDA graph, machine code, and kernels that overlap."""

import importlib
import random

import pytest
import torch
from torch.distributed import PrefixStore

from benchmarks.cuda.lone_rank import LoneRank
from nybble.backends.collectives import GpuCommunicator, RendezvousStore
from nybble.backends.cuda import driver, layout
from nybble.backends.cuda.kernels.common import overlapped
from nybble.core.devices import ParallelLayout, Place
from nybble.core.messages import Request, Sampling
from nybble.runner.self_check import relative_error
from tests.backends.on_gpu import ROUNDING
from tests.support.rehearsal import shallow
from tests.support.weight_forms import FORMS, random_form

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a real GPU")]


def test_cuda_graphs_replay_an_nccl_all_reduce(cuda_backend, gpu):
    """One GPU can only be a group of one, whose sum is its own term."""
    backend, entries = cuda_backend("float16"), {}
    store = RendezvousStore(entries.__setitem__, entries.__getitem__)
    with backend.stepping():
        alone = GpuCommunicator(gpu, backend, ParallelLayout(), Place(0, 0, 0), store, "127.0.0.1", 60)
        alone._tp_group = driver.join_group(PrefixStore("test", store), "test", 0, 1, "127.0.0.1", 60)
        x = backend.memory.upload(torch.zeros(3, 64).half())

        def step():
            alone._all_reduce(doubled := backend.add(x, x))
            return backend.add(doubled, x)

        replay, y = driver.Recorder().record(step)
        x.fill_(2), replay()
        assert y.eq(6).all()
        alone._tp_group.shutdown()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("form", FORMS)
def test_cuda_forms_give_the_right_and_the_same_bits_at_a_real_size(cuda_backend, gpu, form, dtype):
    backend, (weight, matrix) = cuda_backend(dtype), random_form(form, 2048, 2048)
    with backend.stepping():
        packed = backend.pack(weight, layout.kernel_name(weight.spec, gpu.capability, exact=False))
        for rows in 1, 100, 600:
            x = backend.memory.upload(torch.randn(rows, 2048).to(backend.dtype))
            first = backend.linear(x, packed)
            assert relative_error(first, x.cpu().float() @ matrix.T) < ROUNDING[backend.dtype]
            assert all(backend.linear(x, packed).equal(first) for _ in range(200))


def logprobs_of_mixed_traffic(config, **options):
    rank, chance, results = (
        LoneRank(config, max_model_len=2048, num_gpu_blocks_override=1024, **options),
        random.Random(0),
        [],
    )
    with rank.backend.stepping():
        for streams in 1, 3, 20, 70:
            for number in range(streams):
                prompt = chance.choices(range(500), k=chance.randrange(1, 2000 // streams))
                sampling = Sampling(max_tokens=chance.randrange(20, 200), ignore_eos=True, logprobs=2)
                rank.engine.accept(Request(id=number, prompt=prompt, sampling=sampling))
            while rank.engine.busy:
                results += rank.engine.step().outputs
    assert not any(output.fault for output in results)
    return results


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("Qwen2.5-7B-Instruct-AWQ", 1), ("DeepSeek-R1-AWQ", 8), ("Qwen3.5-27B-AWQ", 2), ("Nemotron-3.5-30B-A3B", 16)],
)
def test_cuda_kernels_give_the_same_bits_whether_or_not_they_overlap(tmp_path, monkeypatch, name, ranks):
    """An ordinary kernel waits for all before it, so one before each launch ends the overlap."""
    config, options = shallow(name, tmp_path), {"tensor_parallel_size": ranks, "stream_gap_seconds": 0}
    found, counter = logprobs_of_mixed_traffic(config, **options), torch.zeros(1, device="cuda")

    def one_at_a_time(kernel, grid):
        counter.add_(1)
        return overlapped(kernel, grid)

    for module in "attention", "conv", "elementwise", "matmul", "moe", "quantization", "rope", "scan":
        monkeypatch.setattr(
            importlib.import_module(f"nybble.backends.cuda.kernels.{module}"), "overlapped", one_at_a_time
        )
    assert found == logprobs_of_mixed_traffic(config, **options)
    assert counter > 0
