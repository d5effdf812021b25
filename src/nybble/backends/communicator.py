"""The collectives that a model may call. collectives.py implements them among processes."""

from typing import Protocol

from torch import Tensor


class Communicator(Protocol):
    """A rank's collectives: with the other shards of its stage, and the same shard of the stages before and after."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of `x` over the shards, with the same bits on each. It may overwrite `x`."""

    def gather(self, part: Tensor, width: int) -> Tensor:
        """Returns the shards' parts side by side, on the first shard. `width` columns were split among them."""

    def broadcast(self, x: Tensor) -> None:
        """Overwrites `x` with the first shard's."""

    def send_on(self, x: Tensor) -> None:
        """Sends `x` to the next pipeline stage."""

    def receive(self, into: Tensor) -> None:
        """Receives from the pipeline stage before."""
