"""Collective communication over Gloo, NCCL or HCCL: all-reduce for tensor parallelism, and sends between stages.

The process groups are private, so a caller's own use of torch.distributed is left alone.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import OutOfMemoryError, Tensor
from torch.distributed import AllreduceOptions, PrefixStore, ProcessGroupGloo, Store  # type: ignore[attr-defined]
from torch.nn.functional import pad

from nybble.backends.base import Backend
from nybble.backends.registry import GPU_PLATFORMS
from nybble.backends.shared_memory import share_memory
from nybble.core.devices import Gpu, ParallelLayout, Place, split_evenly
from nybble.core.errors import PeerError

_ONE_SHOT_BYTES = 1 << 20
_LOOPBACK = "127.0.0.1"


class RendezvousStore(Store):
    """The store through which ranks exchange their addresses. It uses the links to the server, so it opens no port."""

    def __init__(self, set_entry: Callable[[str, bytes], None], get_entry: Callable[[str], bytes]) -> None:
        super().__init__()
        self._set, self._get = set_entry, get_entry

    def set(self, key: str, value: Any) -> None:
        self._set(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return False  # Only NCCL's monitor asks, whether a rank has called for a debugging dump.

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._get(key)


class _Collectives(ABC):
    """One rank's tensor-parallel and pipeline-parallel groups. Where it would be alone, it makes none."""

    def __init__(
        self,
        backend: Backend,
        layout: ParallelLayout,
        place: Place,
        store: RendezvousStore,
        address: str,
        timeout_seconds: int,
    ) -> None:
        self._backend, self._layout, self._place = backend, layout, place
        self._store = store  # The groups do not keep its Python side alive.

        def group(name: str, rank: int, size: int) -> Any:
            return self._join(PrefixStore(name, store), name, rank, size, address, timeout_seconds)

        with _blaming_peers():
            if layout.shards > 1:
                self._tp_group = group(f"stage {place.replica} {place.stage}", place.shard, layout.shards)
            if layout.stages > 1:
                self._pp_group = group(f"pipeline {place.replica} {place.shard}", place.stage, layout.stages)
        if layout.shards > 1:
            share = partial(share_memory, store, f"memory {place.replica} {place.stage}", place.shard, layout.shards)
            in_kernels = backend.shared_all_reduce(share, place.shard, layout.shards, timeout_seconds)
            self._add_up = in_kernels or partial(backend.between_kernels, self._all_reduce)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._layout.shards > 1:
            self._add_up(x)
        return x

    def broadcast(self, x: Tensor) -> None:
        if self._layout.shards > 1:
            with _blaming_peers():
                self._tp_group.broadcast([x]).wait()

    def send_on(self, x: Tensor) -> None:
        with _blaming_peers():
            self._pp_group.send([x], self._place.stage + 1, 0).wait()

    def receive(self, into: Tensor) -> None:
        with _blaming_peers():
            self._pp_group.recv([into], self._place.stage - 1, 0).wait()

    @abstractmethod
    def _join(self, store: Store, name: str, rank: int, size: int, address: str, timeout_seconds: int) -> Any: ...

    @abstractmethod
    def _all_reduce(self, x: Tensor) -> None: ...


class GpuCommunicator(_Collectives):
    """NCCL or HCCL. Here `wait` only orders the GPU's streams, so the host goes on, and a graph can capture it."""

    def __init__(self, gpu: Gpu, *others: Any) -> None:
        self._driver = GPU_PLATFORMS[gpu.kind].driver
        self._options: Any = AllreduceOptions()
        self._options.asyncOp = False  # On the current stream, with no fork to the library's own and no join.
        super().__init__(*others)

    def gather(self, part: Tensor, width: int) -> Tensor:
        """An all-gather of parts padded to one size, which needs no connections beyond those of the all-reduce."""
        shards = self._layout.shards
        if shards == 1:
            return part
        widths = [len(range(*split_evenly(width, shard, shards))) for shard in range(shards)]
        parts = part.new_empty(shards, len(part), widths[0]).unbind()
        with _blaming_peers():
            self._tp_group.allgather([list(parts)], [pad(part, (0, widths[0] - part.shape[1]))]).wait()
        return part if self._place.shard else torch.cat([x[:, :own] for x, own in zip(parts, widths, strict=True)], 1)

    def _join(self, store: Store, name: str, rank: int, size: int, address: str, timeout_seconds: int) -> Any:
        return self._driver.join_group(store, name, rank, size, address, timeout_seconds)

    def _all_reduce(self, x: Tensor) -> None:
        with _blaming_peers():
            if (work := self._tp_group.allreduce([x], self._options)) is not None:  # NCCL returns none.
                work.wait()


class GlooCommunicator(_Collectives):
    """Gloo, between CPU ranks."""

    def gather(self, part: Tensor, width: int) -> Tensor:
        shards = self._layout.shards
        if shards == 1:
            return part
        with _blaming_peers():
            if self._place.shard:
                self._tp_group.send([part], 0, 0).wait()
                return part
            spans = (split_evenly(width, shard, shards) for shard in range(1, shards))
            others = [part.new_empty(len(part), stop - start) for start, stop in spans]
            for arrival in [self._tp_group.recv([other], shard, 0) for shard, other in enumerate(others, 1)]:
                arrival.wait()
        return torch.cat([part, *others], 1)

    def _join(self, store: Store, name: str, rank: int, size: int, address: str, timeout_seconds: int) -> Any:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(gloo_group, store, rank, size, address, timeout_seconds).result()

    def _all_reduce(self, x: Tensor) -> None:
        """A one-shot all-reduce for a few rows. For more, Gloo's ring, which sends less but takes several rounds."""
        shards, own = self._layout.shards, self._place.shard
        with _blaming_peers():
            if x.nbytes * (shards - 1) > _ONE_SHOT_BYTES:
                self._tp_group.allreduce([x]).wait()
                return
            terms, others = x.repeat(shards, 1, 1), [shard for shard in range(shards) if shard != own]
            transfers = [self._tp_group.recv([terms[shard]], shard, 0) for shard in others]
            transfers += [self._tp_group.send([x], shard, 0) for shard in others]
            for transfer in transfers:
                transfer.wait()
        torch.sum(terms, 0, out=x)


def gloo_group(store: Store, rank: int, size: int, address: str, timeout_seconds: int) -> Any:
    """Joins a Gloo group. Call it on a thread of its own, whose scheduling policy Gloo's threads inherit.

    By default, one of those takes the core from the rank as soon as it wakes, and then spins on a lock that the rank
    holds, for a whole time slice. That makes each collective take milliseconds.
    """
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gloo: Any = ProcessGroupGloo
    options = gloo._Options()  # No public call takes an address, and by default Gloo listens on the host name's.
    interface = address != _LOOPBACK and os.environ.get("GLOO_SOCKET_IFNAME")
    options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=address)]
    options._timeout, options._threads = timedelta(seconds=timeout_seconds), 1
    return gloo(store, rank, size, options)


@contextmanager
def _blaming_peers() -> Iterator[None]:
    """Turns a collective's failure into a PeerError. Its text is only shortened, for the log."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except RuntimeError as error:
        text = str(error).rpartition("Last error:\n")[2] or str(error)  # NCCL puts the cause last.
        raise PeerError(re.sub(r"^\[.*?\] |\. .*|\n.*", "", text)) from error  # Its first sentence, bare.
