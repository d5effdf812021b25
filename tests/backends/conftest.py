import ctypes
import subprocess
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
import torch

from nybble.backends.base import ReferenceBackend
from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.host import instruction_sets
from tests.backends import sanitized
from tests.backends.on_gpu import OnGpu, OnNpu
from tests.support.arm import emulator

INSTRUCTION_SETS = ["avx512-vnni", "avx512", "avx-vnni", "avx2", "neon"]
WITH_VNNI = {"avx512": "avx512-vnni", "avx2": "avx-vnni"}
# Between them, these reach every use of VNNI. The rest of AVX-VNNI is AVX2's code, and would take minutes of traps.
EMULATED_TESTS = {"test_linear", "test_int16_products", "test_weight_forms", "test_random_shapes"}
GPUS = ["cuda-float32", "cuda-float16", "cuda-bfloat16", "ascend-float16", "ascend-bfloat16"]
made_once = cache(CpuBackend)


@pytest.fixture(scope="session")
def reference():
    torch.ones(1).cos()  # If two threads make PyTorch's first such call together, one of them may be off by 2e-4.
    return ReferenceBackend()


@pytest.fixture(scope="session")
def runnable(tmp_path_factory):
    """The instruction sets that can be tested here. Where only VNNI is missing, its instructions are emulated."""
    offered = instruction_sets()
    if emulated := [vnni for plain, vnni in WITH_VNNI.items() if plain in offered and vnni not in offered]:
        library = tmp_path_factory.mktemp("emulator") / "vnni.so"
        source = Path(__file__).parents[1] / "support" / "vnni.c"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        ctypes.CDLL(library)
        offered = [*emulated, *offered]
    with sanitized.kernels_in_use(offered), emulator.imported("_neon") if emulator.BUILD else nullcontext():
        yield [*offered, "neon"] if emulator.BUILD else offered


def cpu_backend(name, runnable):
    if name not in runnable:
        pytest.skip(f"this processor cannot run {name}")
    return made_once(name, threads=3)


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, runnable):
    cpu_backend(request.param, runnable)
    return request.param


@pytest.fixture
def cpu(instruction_set, runnable):
    """For what only the CPU kernels promise."""
    return cpu_backend(instruction_set, runnable)


def make_backend(request):
    if request.param not in GPUS:
        return cpu_backend(request.param, request.getfixturevalue("runnable"))
    kind, dtype = request.param.split("-")
    return (OnGpu if kind == "cuda" else OnNpu)(request.getfixturevalue(f"{kind}_backend")(dtype))


@pytest.fixture(params=[*INSTRUCTION_SETS, *GPUS])
def backend(request):
    """Every back end, for the conformance suite."""
    return make_backend(request)


@pytest.hookimpl(tryfirst=True)  # Before -m chooses.
def pytest_collection_modifyitems(items):
    """On a GPU, the cache has the type of the activations. An NPU has no float32, and takes those cases in its own."""

    def is_possible(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if given.get("backend") not in GPUS or not isinstance(dtype := given.get("dtype"), str):
            return True
        kind, own = given["backend"].split("-")
        return dtype == own or (kind, dtype) == ("ascend", "float32")

    def is_emulated_avx_vnni(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return not has_avx_vnni and "avx-vnni" in (given.get("backend"), given.get("instruction_set"))

    has_avx_vnni = "avx-vnni" in instruction_sets()
    items[:] = [x for x in items if is_possible(x) and (not is_emulated_avx_vnni(x) or x.path.stem in EMULATED_TESTS)]
    for item in items:
        is_slow_here = item.get_closest_marker("slow_on_gpus") and item.callspec.params["backend"] in GPUS
        if is_slow_here or is_emulated_avx_vnni(item):
            item.add_marker(pytest.mark.slow)
