"""Fetches an attachment and reads its header, which is all that laying out a prompt needs."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from PIL.Image import Image

from nybble.core.errors import MediaError
from nybble.frontend.media.images import Still, open_image
from nybble.frontend.media.loader import Allowance, Loader, read_file
from nybble.frontend.media.video import Clip, clip_of, open_video

MOST_LISTED_FRAMES = 4096
_JOINED_FRAMES = re.compile(r"data:video/jpeg;base64,", re.IGNORECASE)  # vLLM's: pictures, with commas between.


class _Timing(Struct):
    """vLLM's metadata, for frames that were taken from a video."""

    fps: Annotated[float, Meta(ge=1e-3, le=1e6)]
    frames_indices: list[Annotated[int, Meta(ge=0, lt=2**31)]] | None = None


class Opener:
    """For one request, whose attachments share one allowance of bytes and time."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._allowance = loader, Allowance()

    def image(self, source: object) -> Still:
        return open_image(source if isinstance(source, Image | np.ndarray) else self._bytes(source))

    def video(self, source: object, fps: float) -> Clip:
        """Listed frames are taken to be `fps` a second, unless they come with metadata."""
        timing = _Timing(fps)
        if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Mapping):
            source, timing = source[0], _read_timing(source[1])
        if isinstance(source, str) and (prefix := _JOINED_FRAMES.match(source)):
            source = [f"data:;base64,{frame}" for frame in source[prefix.end() :].split(",", MOST_LISTED_FRAMES)]
        if not isinstance(source, list | tuple) and not (isinstance(source, np.ndarray) and source.ndim == 4):
            return open_video(self._bytes(source))
        if not 0 < len(source) <= MOST_LISTED_FRAMES:
            raise MediaError(f"lists too many frames, or none. Send from 1 to {MOST_LISTED_FRAMES}.")
        indices = timing.frames_indices or range(len(source))
        if len(indices) != len(source) or sorted(indices) != list(indices):
            raise MediaError("needs one of `frames_indices` for each frame, in order.")
        times = [index / timing.fps for index in indices]
        spacing = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else 1 / timing.fps
        return clip_of([self._frame(*each) for each in enumerate(source)], times, times[-1] - times[0] + spacing)

    def _frame(self, index: int, source: object) -> Still:
        try:
            return self.image(source)
        except MediaError as error:
            raise MediaError(f"has a frame, number {index}, that {error}") from None

    def _bytes(self, source: object) -> bytes:
        match source:
            case str():
                return self._loader.read(source, self._allowance)
            case os.PathLike():
                return read_file(Path(source).expanduser())
            case bytes():
                return source
        raise MediaError('has no URL. Write it as {"type": "image_url", "image_url": {"url": "..."}}, or likewise.')


def _read_timing(metadata: Mapping[str, Any]) -> _Timing:
    try:
        return msgspec.convert({name: np.asarray(value).tolist() for name, value in metadata.items()}, _Timing)
    except ValueError:
        raise MediaError("needs metadata with `fps` as a number, and any `frames_indices` as whole numbers.") from None
