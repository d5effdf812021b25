"""How fast this host's memory can be read."""

import time

import torch

from nybble.backends.catalog import create_backend
from nybble.core.devices import Device
from nybble.core.weights import FloatWeight

_ROWS, _WIDTH = 16384, 4096  # 256 MiB, which outgrows most caches.
_TRIES = 4


def measure_bandwidth(device: Device) -> int:
    """In bytes a second, for one token's product with a float table."""
    backend, x, seconds = create_backend(device), torch.ones(1, _WIDTH), []
    with backend.stepping():
        weight = FloatWeight(torch.ones(_ROWS, _WIDTH))
        table = backend.pack_table(weight)
        for _ in range(_TRIES):
            start = time.perf_counter()
            backend.linear(x, table)
            seconds.append(time.perf_counter() - start)
    return int(weight.values.nbytes / min(seconds))
