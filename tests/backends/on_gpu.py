"""Lets the conformance suite treat a GPU's back end as it treats the others: float32 on the host, in and out."""

import inspect
import re
from dataclasses import fields, replace

import torch
from torch.testing import assert_close

from nybble.backends.operands import LoraSlots
from nybble.core.batch import Batch

ACTIVATIONS = {"x", "residual", "a", "b", "times", "up", "queries", "keys", "values", "latents", "rotary_keys"}
ACTIVATIONS |= {"y", "down", "gate", "c", "dt", "beta"}
# For a result of size 1: a few roundings to the activations' type, or in float32, a GPU's approximate functions.
ROUNDING = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class OnGpu:
    def __init__(self, backend):
        self.backend, self.device = backend, backend.memory.device

    def pack(self, weight, kernel):
        return self.backend.pack(weight, re.sub(r"(w\d)a8", r"\1a16", kernel))

    def top_k(self, values, k):
        return fetch(self.backend.top_k(values.to(self.device), k))

    def __getattr__(self, name):
        method = getattr(self.backend, name)

        def call(*arguments, **keywords):
            given = inspect.signature(method).bind(*arguments, **keywords).arguments
            with self.backend.stepping():
                sent = {name: self.send(value, name) for name, value in given.items()}
                results = fetch(method(**sent))
                if "states" in given:
                    given["states"].copy_(sent["states"])
                return results

        return call

    def send(self, x, name=""):
        if isinstance(x, Batch | LoraSlots):
            return replace(x, **{each.name: self.send(getattr(x, each.name), each.name) for each in fields(x)})
        if not isinstance(x, torch.Tensor) or name == "lengths":
            return x
        dtype = self.backend.dtype if name in ACTIVATIONS else x.dtype
        return torch.empty_strided(x.shape, x.stride(), dtype=dtype, device=self.device).copy_(x)


class OnNpu(OnGpu):
    def pack(self, weight, kernel):
        return self.backend.pack(weight, kernel)

    def allocate_kv_cache(self, spec, blocks, block_size, dtype):
        return self.backend.allocate_kv_cache(spec, blocks, block_size, str(self.backend.dtype).removeprefix("torch."))


def fetch(x):
    if isinstance(x, tuple):
        return tuple(map(fetch, x))
    if not isinstance(x, torch.Tensor):
        return x
    return x.cpu().float() if x.is_floating_point() else x.cpu()


def tolerance(backend, on_a_cpu):
    return max(on_a_cpu, ROUNDING[backend.backend.dtype]) if isinstance(backend, OnGpu) else on_a_cpu


def assert_agree(backend, found, expected, *, rtol=1.3e-6, atol=1e-5, size=1, **options):
    """The tolerances are a CPU's. `size` is that of the terms that were rounded on the way."""
    assert_close(
        found, expected, rtol=tolerance(backend, rtol), atol=max(atol, size * tolerance(backend, 0)), **options
    )


def representable(backend, x):
    """For a test in which rounding the input would matter."""
    return x.to(backend.backend.dtype).float() if isinstance(backend, OnGpu) else x


def is_interpreted(backend):
    return type(backend) is OnGpu and backend.device.type == "cpu"


def affordable(backend, count):
    """The interpreter takes milliseconds for a tile."""
    return -(-count // 4) if is_interpreted(backend) else count
