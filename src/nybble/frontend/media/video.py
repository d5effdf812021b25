"""A video as frames with times, of which only the chosen ones are ever turned into pictures."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from PIL import Image

from nybble.frontend.media.decoders import Decoders
from nybble.frontend.media.images import Still
from nybble.frontend.media.jobs import VideoHeaderJob, VideoJob
from nybble.frontend.media.scaling import Scaling


@dataclass(frozen=True)
class Clip:
    size: tuple[int, int]  # Width and height, as displayed.
    times: Sequence[float]  # When each frame is shown, ascending, in seconds from the first.
    duration: float  # In seconds, to the end of the last frame.
    decode: Callable[[Sequence[int], Scaling], Iterator[Image.Image]]  # An RGB image for each of the ascending indices.
    is_sampled: bool = False  # Whether the caller chose these frames from a longer video.


def open_video(data: bytes, fps: float, decoders: Decoders) -> Clip:
    """Frames that have no times in the file are taken to be `fps` a second."""
    [header] = decoders.run(VideoHeaderJob(data, fps))

    def decode(indices: Sequence[int], scaling: Scaling) -> Iterator[Image.Image]:
        frames = decoders.run(VideoJob(data, list(indices), scaling), math.prod(header.size) * len(header.times))
        while frames:  # Each is let go as it is used.
            yield Image.frombytes("RGB", scaling.size, frames.pop(0).pixels)

    return Clip(header.size, header.times, header.duration, decode)


def clip_of(stills: Sequence[Still], times: Sequence[float], duration: float, *, is_sampled: bool = False) -> Clip:
    """The size is the first frame's."""

    def decode(indices: Sequence[int], scaling: Scaling) -> Iterator[Image.Image]:
        return (stills[index].decode(scaling) for index in indices)

    return Clip(stills[0].size, times, duration, decode, is_sampled)
