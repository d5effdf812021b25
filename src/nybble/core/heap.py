"""What a long-lived process does about the objects and the memory that its start leaves behind."""

import ctypes
import gc
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_ARENA_MAX, _ARENAS = -8, 2


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Keeps the garbage collector away from what the block makes, such as imports, which lasts as long as the process.

    It would spend a seventh of the block's time walking those objects, and later walk them all between two tokens.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def return_freed_memory() -> None:
    """Gives the system the heap memory that has been freed, which glibc would keep."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def spare_address_space() -> None:
    """Under `ulimit -v`, makes threads share their heaps, here and in child processes. glibc maps 64 MiB for each."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        arenas = os.environ.setdefault("MALLOC_ARENA_MAX", str(_ARENAS))
        with suppress(AttributeError, ValueError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, int(arenas))
