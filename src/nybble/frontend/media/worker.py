"""The main program of a process that parses and decodes files, one job after another."""

import os
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nybble.core.errors import MediaError
from nybble.frontend.media import image_file
from nybble.frontend.media.formats import is_animation_or_image
from nybble.frontend.media.jobs import (
    End,
    Frame,
    Header,
    ImageHeaderJob,
    ImageJob,
    Job,
    VideoHeaderJob,
    VideoJob,
    receive,
    send,
)
from nybble.frontend.media.scaling import refusing_damage

if TYPE_CHECKING:
    from nybble.frontend.media.video_file import VideoFile


def serve(link: socket.socket) -> None:
    send(link, End())
    while True:
        send(link, _do(receive(link, Job), link))


def _do(job: Job, link: socket.socket) -> End:
    try:
        for result in _results(job):
            send(link, result)
    except MediaError as error:
        return End(str(error))
    return End()


def _results(job: Job) -> Iterator[Header | Frame]:
    with refusing_damage():
        match job:
            case ImageHeaderJob(data):
                yield image_file.image_header(data)
            case ImageJob(data, scaling):
                yield Frame(image_file.image(data, scaling).tobytes())
            case VideoHeaderJob(data, fps) if is_animation_or_image(data):
                yield image_file.animation_header(data, fps)
            case VideoJob(data, indices, scaling) if is_animation_or_image(data):
                yield from (Frame(each.tobytes()) for each in image_file.animation_frames(data, indices, scaling))
            case VideoHeaderJob(data):
                yield _video_file(data, check_whole=True).header
            case VideoJob(data, indices, scaling):
                yield from (Frame(each.tobytes()) for each in _video_file(data).decode(indices, scaling))


def _video_file(data: bytes, *, check_whole: bool = False) -> "VideoFile":
    try:
        from nybble.frontend.media import video_file  # Loads FFmpeg, which most workers never need.
    except ModuleNotFoundError:
        raise MediaError(
            "is a video file, which needs Nybble's `video` extra. Install that, or run `pip install av`, where the "
            "model is served. Or send its frames as images."
        ) from None
    if check_whole:
        video_file.check_whole(data)
    return video_file.VideoFile(data)


def _confine(most_bytes: int) -> None:
    """The parent kills a worker whose memory passes `most_bytes`. These hold even while it is not looking."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    ceiling = most_bytes + 2**30  # The system also counts memory that is mapped and never used.
    if soft == resource.RLIM_INFINITY or soft > ceiling:
        resource.setrlimit(resource.RLIMIT_DATA, (ceiling, hard))
    with suppress(OSError):  # When memory runs out, Linux is to kill this process and not the engine.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.dup2(1, 2)  # Standard output is discarded. So is what decoders say of a stranger's file.


if __name__ == "__main__":
    image_file.configure_pillow()
    _confine(int(sys.argv[2]))
    with suppress(EOFError, OSError):  # The parent has gone.
        serve(socket.socket(fileno=int(sys.argv[1])))
