"""Under `make test-sanitized`, the sanitizers really watch. Otherwise its passing would mean nothing."""

import ctypes
import subprocess
import sys
from importlib import import_module

import pytest
import torch

from nybble.backends.memory import BufferPool
from nybble.core.specs import AttentionSpec
from nybble.core.weights import FloatWeight
from tests.backends import sanitized
from tests.backends.random_weights import fp8_weight, integer_weight

pytestmark = pytest.mark.skipif(sanitized.BUILD is None, reason="needs make test-sanitized")

# No binding can know that an array claims more than it has. Only the end of the last vector is missing.
READ_TOO_FAR = """
import importlib, sys, numpy as np
sys.path.insert(0, sys.argv[1])
x = np.lib.stride_tricks.as_strided(np.ones(1023, np.float32), (1, 1024), (4096, 4))
importlib.import_module(sys.argv[2]).Kernels(1).scale(x, 2.0, np.ones((1, 1024), np.float32))
"""


def test_a_kernel_that_reads_too_far_ends_the_process(instruction_set):
    name = f"_{instruction_set.replace('-', '_')}"
    folder = import_module(f"nybble.backends.cpu.{name}").__file__.rpartition("/")[0]
    ended = subprocess.run([sys.executable, "-c", READ_TOO_FAR, folder, name], capture_output=True, text=True)
    assert ended.returncode != 0
    assert "ERROR: AddressSanitizer" in ended.stderr
    assert "READ of size" in ended.stderr


def test_weights_caches_and_activations_are_watched_to_the_byte(cpu):
    is_forbidden, cache = (
        ctypes.CDLL(None)["__asan_address_is_poisoned"],
        cpu.allocate_kv_cache(AttentionSpec(1, 6), 3, 5, "float16"),
    )
    forms = (
        (integer_weight(4, 64, 3, 64), "w4a8"),
        (fp8_weight(5, 3, 2), "fp8a32"),
        (FloatWeight(torch.ones(3, 5)), "w32a32"),
    )
    weights = [cpu.pack(*form).data for form in forms]
    pooled = BufferPool().allocate((3, 5), torch.float32)
    for x in *weights, cache.keys, cache.values, pooled, cpu.scale(torch.ones(3, 5), 2):
        edges = (ctypes.c_void_p(x.data_ptr() + offset) for offset in (-1, 0, x.nbytes - 1, x.nbytes))
        assert list(map(is_forbidden, edges)) == [1, 0, 0, 1]
