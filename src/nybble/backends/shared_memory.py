"""Memory that several ranks map together. It has no name in any file system, so no crash can leave it behind."""

import mmap
import os
import secrets
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]


def share_memory(store: Store, key: str, rank: int, ranks: int, size: int) -> Tensor | None:
    """Returns the same zeroed bytes to every rank, or None to all if any is on another host or in another container."""
    memory = None
    with ExitStack() as stack:
        if rank == 0:
            name, path = secrets.token_hex(16), ""
            with suppress(AttributeError, OSError):  # Only Linux has the call.
                stack.callback(os.close, descriptor := os.memfd_create(name))
                os.ftruncate(descriptor, size)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
            store.set(key, f"{name} {path}".encode())  # type: ignore[arg-type]
        name, path = store.get(key).decode().split(" ")
        with suppress(OSError):
            if name in Path(path).readlink().name:  # On another host, that path may be any file.
                with Path(path).open("r+b") as file:
                    memory = mmap.mmap(file.fileno(), size)
        store.set(f"{key} {rank}", b"mapped" if memory else b"not mapped")  # type: ignore[arg-type]
        answers = {store.get(f"{key} {each}") for each in range(ranks)}
    return torch.frombuffer(memory, dtype=torch.uint8) if answers == {b"mapped"} else None
