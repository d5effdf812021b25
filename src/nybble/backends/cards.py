"""The kinds of card."""

from typing import Any, Protocol

from nybble.backends.ascend import driver as ascend
from nybble.backends.cuda import driver as cuda
from nybble.backends.memory import Memory
from nybble.core.devices import Card, CardKind


class Driver(Protocol):
    def count_cards(self) -> int:
        """Opens none."""

    def visible_cards(self) -> list[Card]: ...

    def why_none(self) -> str:
        """With the remedy, to follow the flag in a sentence."""

    def free_bytes(self, card: Card) -> int: ...

    def open_memory(self, card: Card) -> Memory: ...

    def join_group(self, store: Any, name: str, rank: int, size: int, address: str, timeout_seconds: int) -> Any:
        """Returns one of torch.distributed's back ends."""


DRIVERS: dict[CardKind, Driver] = {"cuda": cuda, "ascend": ascend}

# The cards that a plan assumes where the user names no figure, and their memory bandwidth in bytes a second.
USUAL_BANDWIDTH: dict[CardKind, tuple[str, int]] = {
    "cuda": ("an A100 of 80 GiB", 2039 * 10**9),
    "ascend": ("an Ascend 910B", 1600 * 10**9),
}


def kind_here() -> CardKind | None:
    return next((kind for kind, driver in DRIVERS.items() if driver.count_cards()), None)
