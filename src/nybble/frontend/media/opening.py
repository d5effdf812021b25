"""Fetches an attachment and reads its header, which is all that laying out a prompt needs."""

import io
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from PIL.Image import Image

from nybble.core.errors import MediaError
from nybble.frontend.media.allowance import Allowance
from nybble.frontend.media.images import Still, open_image
from nybble.frontend.media.loader import Loader, read_file
from nybble.frontend.media.video import Clip, clip_of, open_video

MOST_LISTED_FRAMES = 4096
_JOINED_FRAMES = re.compile(r"\s*data:[^,]*;base64,(?=[^,]*,)", re.IGNORECASE)  # vLLM's: pictures, with commas between.


class _Timing(Struct):
    """vLLM's metadata, for frames that were taken from a video."""

    fps: Annotated[float, Meta(ge=1e-3, le=1e6)]
    frames_indices: list[Annotated[int, Meta(ge=0, lt=2**31)]] | None = None
    do_sample_frames: bool | None = None


class Opener:
    """For one request, whose attachments share one allowance of bytes and time."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._decoders, self._allowance = loader, loader.decoders, Allowance()

    def image(self, source: object) -> Still:
        source = _as_array(source)
        return open_image(source if isinstance(source, Image | np.ndarray) else self._bytes(source), self._decoders)

    def video(self, source: object, fps: float) -> Clip:
        """Listed frames are taken to be `fps` a second, unless they come with metadata."""
        metadata = None
        if isinstance(source, list | tuple) and len(source) == 2 and isinstance(source[1], Mapping):
            source, metadata = source
        source = _as_array(source)
        if isinstance(source, str) and (prefix := _JOINED_FRAMES.match(source)):
            source = [f"data:;base64,{frame}" for frame in source[prefix.end() :].split(",", MOST_LISTED_FRAMES)]
        if not isinstance(source, list | tuple | np.ndarray):
            if metadata is not None:
                raise MediaError("is a file, which has its own times. Give metadata only with frames.")
            return open_video(self._bytes(source), fps, self._decoders)
        if isinstance(source, np.ndarray) and source.ndim != 4:
            raise MediaError(f"is an array of shape {list(source.shape)}. Pass [frames, height, width, 3].")
        timing = _Timing(fps) if metadata is None else _read_timing(metadata)
        if not 0 < len(source) <= MOST_LISTED_FRAMES:
            raise MediaError(f"lists too many frames, or none. Send from 1 to {MOST_LISTED_FRAMES}.")
        indices = timing.frames_indices or range(len(source))
        if len(indices) != len(source) or sorted(indices) != list(indices):
            raise MediaError("needs one of `frames_indices` for each frame, in order.")
        times = [index / timing.fps for index in indices]
        spacing = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else 1 / timing.fps
        is_sampled = bool(timing.frames_indices) if timing.do_sample_frames is None else not timing.do_sample_frames
        stills = [self._frame(*each) for each in enumerate(source)]
        return clip_of(stills, times, times[-1] - times[0] + spacing, is_sampled=is_sampled)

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
            case bytes() | bytearray() | memoryview():
                return bytes(source)
            case io.BytesIO() if not source.closed:
                return source.getvalue()
        raise MediaError(
            'has no URL or picture. Write it as {"type": "image_url", "image_url": {"url": "..."}}, or likewise. '
            "Python may also pass a path, bytes, an open BytesIO, a PIL image, or a uint8 array or CPU tensor."
        )


def _as_array(source: object) -> object:
    """A tensor becomes an array, if it can. All else stays as it is."""
    if hasattr(source, "__array__"):
        with suppress(TypeError, RuntimeError):
            return np.asarray(source)
    return source


def _read_timing(metadata: Mapping[str, Any]) -> _Timing:
    try:
        given = {name: np.asarray(metadata[name]).tolist() for name in _Timing.__struct_fields__ if name in metadata}
        return msgspec.convert(given, _Timing)
    except ValueError:
        raise MediaError(
            "needs metadata with `fps` as a number, any `frames_indices` as whole numbers, "
            "and any `do_sample_frames` as true or false."
        ) from None
