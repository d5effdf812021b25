import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.host import instruction_sets
from nybble.backends.reference.backend import ReferenceBackend


@pytest.fixture(scope="session")
def reference():
    torch.ones(1).cos()  # If two threads make PyTorch's first such call together, one of them may be off by 2e-4.
    return ReferenceBackend()


@pytest.fixture(scope="session")
def runnable(tmp_path_factory):
    """The instruction sets that can be tested here. Where only VNNI is missing, its one instruction is emulated."""
    offered = instruction_sets()
    if "avx512" in offered and "avx512-vnni" not in offered:
        library = tmp_path_factory.mktemp("emulator") / "vpdpbusd.so"
        source = Path(__file__).parents[1] / "support" / "vpdpbusd.c"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        ctypes.CDLL(library)
        return ["avx512-vnni", *offered]
    return offered


@pytest.fixture(scope="session", params=["avx512-vnni", "avx512", "avx2"])
def instruction_set(request, runnable):
    if request.param not in runnable:
        pytest.skip(f"this processor cannot run {request.param}")
    return request.param


@pytest.fixture(scope="session")
def backend(instruction_set):
    return CpuBackend(instruction_set, threads=3)
