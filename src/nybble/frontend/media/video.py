"""A video as frames with times, of which only the chosen ones are ever turned into pictures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL import Image

from nybble.core.errors import MediaError
from nybble.frontend.media.images import Still


class Clip(Protocol):
    @property
    def size(self) -> tuple[int, int]:
        """Width and height, as displayed."""

    @property
    def times(self) -> Sequence[float]:
        """When each frame is shown, ascending, in seconds from the first."""

    @property
    def duration(self) -> float:
        """In seconds, to the end of the last frame."""

    def decode(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """An RGB image for each of the strictly ascending `indices`, one at a time."""


def open_video(data: bytes) -> Clip:
    from nybble.frontend.media.video_file import VideoFile  # Loads FFmpeg, which most servers never need.

    return VideoFile(data)


def clip_of(stills: Sequence[Still], times: Sequence[float], duration: float) -> Clip:
    """The size is the first frame's, and each frame decodes to its own."""
    if not stills:
        raise MediaError("has no frames. Send at least one.")
    return _FrameList(stills[0].size, times, duration, stills)


@dataclass(frozen=True)
class _FrameList:
    size: tuple[int, int]
    times: Sequence[float]
    duration: float
    stills: Sequence[Still]

    def decode(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        return (self.stills[index].decode() for index in indices)
