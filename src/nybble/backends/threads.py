"""PyTorch's thread count belongs to the whole process, so it is only borrowed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nybble.backends.memory import Memory


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if before == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def stepping_on(memory: Memory, threads: int) -> Iterator[None]:
    with memory.in_use(), torch_threads(threads):
        yield
