"""A race shows as bits that differ between runs of one product. The start looks for that, and a real GPU at length."""

from functools import partial
from itertools import count

import pytest
import torch

from nybble.backends.cuda import tiles
from nybble.backends.cuda.backend import CudaBackend
from nybble.backends.operands import Expert, LoraSlots
from nybble.backends.registry import kernels_of
from nybble.checkpoint.dummy import DummyWeights
from nybble.core.devices import Device
from nybble.core.errors import StartupError
from nybble.core.specs import WeightSpec
from nybble.runner import kernel_tests, self_check
from nybble.runner.self_check import is_repeatable
from tests.support.checkpoints import write_tiny
from tests.support.engines import start

SMALL = {"num_gpu_blocks_override": 16, "max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 128}
HAS_GPU = torch.cuda.device_count() > 0
REPEATS = 1000 if HAS_GPU else 1  # Under the interpreter, the test only shows that it runs.


@pytest.fixture(autouse=True)
def with_repeats(monkeypatch, one_run_under_the_interpreter):
    monkeypatch.setattr(self_check, "is_repeatable", is_repeatable)


def make_flaky(monkeypatch, backend, operation, when=lambda *_: True):
    """Every third result has the last bit of its first value flipped. No tolerance could notice."""
    right, calls = getattr(backend, operation), count(1)

    def flaky(*arguments):
        y = right(*arguments)
        if when(*arguments) and next(calls) % 3 == 0:
            y.view(torch.uint8)[0, 0] ^= 1
        return y

    monkeypatch.setattr(backend, operation, flaky)


def test_cuda_start_refuses_a_flaky_product(gpu, tmp_path, monkeypatch):
    write_tiny(tmp_path, "qwen2", "awq", num_hidden_layers=1)
    make_flaky(monkeypatch, CudaBackend, "linear", lambda backend, x, weight: weight.form.bits == 4 and len(x) == 32)
    monkeypatch.setattr(tiles, "self_test_rows", lambda float32: [16, 32])
    with pytest.raises(StartupError, match=r"w4a16 kernel gives different bits.*q_proj.*32 rows.*check-kernels"):
        start(tmp_path, **SMALL)


def test_a_start_on_the_cpu_repeats_nothing(tmp_path, monkeypatch):
    write_tiny(tmp_path, "mixtral", num_hidden_layers=1)
    monkeypatch.setattr(self_check, "is_repeatable", lambda run: False)
    assert start(tmp_path, device="cpu", enable_lora=True, **SMALL).ready


def assert_repeats(product):
    """The runs are queued without waiting, so that the tensor cores stay busy, as they do under load."""
    first = product()
    assert first.isfinite().all() and first.any()
    differing = sum((product().view(torch.uint8) != first.view(torch.uint8)).any() for _ in range(REPEATS))
    assert differing == 0, f"{int(differing)} of {REPEATS} runs differ from the first"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("element", "group_size"), [("int4", 128), ("int4", 32), ("int8", 128), ("fp8", 64), ("fp8", 128), (None, 0)]
)
def test_cuda_products_repeat_their_bits(cuda_backend, gpu, dtype, element, group_size):
    """At a 7B model's shapes, in every tile, with sums whole and split, dense and by experts."""
    backend, device = cuda_backend(dtype), Device(kind="cuda", kernels="triton", gpu=gpu, free_bytes=0)
    narrow, wide, width = (3584, 18944, 1024) if HAS_GPU else (128, 64, 64)

    def packed(inputs, outputs):
        spec = WeightSpec(inputs=inputs, outputs=outputs, element=element or dtype, group_size=group_size)
        return backend.pack(
            DummyWeights().weight("", spec, bias=False),
            kernels_of(device).kernel_name(spec, device, exact=not element),
        )

    matrices = [packed(*shape) for shape in [(narrow, narrow), (narrow, wide), (wide, narrow)][: 3 if HAS_GPU else 1]]
    inward = packed(narrow, width)
    experts = backend.pack_experts([Expert(inward, inward, packed(width, narrow))] * 4)
    with backend.stepping():
        for rows in [1, 16, 32, 64, 128, 512, 600] if HAS_GPU else [2]:
            for matrix in matrices:
                x = kernel_tests.activations(backend, kernel_tests.noise(matrix.inputs, rows))
                assert_repeats(partial(backend.linear, x, matrix))
            x = kernel_tests.activations(backend, kernel_tests.noise(narrow, rows))
            choices = torch.rand(rows, 4).argsort().int()[:, :2], torch.rand(rows, 2)
            assert_repeats(partial(backend.experts, x, *map(backend.memory.upload, choices), experts))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cuda_low_rank_products_repeat_their_bits(cuda_backend, dtype):
    backend, (size, rows) = cuda_backend(dtype), (3584, 256) if HAS_GPU else (128, 2)
    x, down, up = (kernel_tests.activations(backend, kernel_tests.noise(size, each) / 8) for each in (rows, 128, 128))
    ranks, slots = map(backend.memory.upload, (torch.tensor([64, 8]).int(), torch.arange(rows).int() % 2))
    updates = LoraSlots(down.view(2, 64, size), up.view(2, 64, size), ranks)
    with backend.stepping():
        assert_repeats(lambda: backend.add_low_rank(x, x.clone(), updates, slots))
