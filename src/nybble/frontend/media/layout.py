"""How an attachment becomes prompt text and pictures. Each family has its own way, and this is what they share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL.Image import Image

from nybble.core.errors import MediaError

LARGEST_RATIO = 200


@dataclass(frozen=True)
class Slot:
    """The tokens of one picture, as a grid."""

    rows: int
    columns: int
    time: int | None = None  # If it continues the picture before: how many positions after the video's start.

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Layout:
    """Follows from a header alone, so a prompt that is too long is refused before any pixel is decoded."""

    text: str  # With one placeholder for each slot.
    slots: Sequence[Slot]
    render: Callable[[], Iterator[Sequence[Image]]]  # Yields each slot's frames, at their final size.
    replaces: tuple[str, str] = ("", "")  # What the template puts around a placeholder, if `text` brings its own.


def check_ratio(size: tuple[int, int]) -> None:
    if max(size) > LARGEST_RATIO * min(size):
        raise MediaError(
            f"is {size[0]} by {size[1]} pixels, and the ratio of the sides may be at most {LARGEST_RATIO}. "
            "Crop it, or pad it."
        )


def grid_positions(length: int, placed: Sequence[tuple[int, Slot]]) -> bytes:
    """The `positions` of a prompt of `length` tokens, given where each slot starts.

    Text counts on along all three axes at once. A picture spreads out from where the text has got to, and the text
    after it goes on from the furthest coordinate.
    """
    positions = np.empty((length + 1, 3), np.int32)
    done = following = origin = 0
    for start, slot in placed:
        positions[done:start] = np.arange(following, following + start - done)[:, None]
        following += start - done
        if slot.time is None:
            origin = following
        done = start + slot.tokens
        grid = np.indices((1, slot.rows, slot.columns)).reshape(3, -1).T
        positions[start:done] = grid + origin + np.array([slot.time or 0, 0, 0])
        following = max(following, int(positions[done - 1].max()) + 1)
    positions[done:] = np.arange(following, following + length + 1 - done)[:, None]
    return positions.tobytes()
