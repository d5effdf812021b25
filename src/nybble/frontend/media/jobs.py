"""The messages between `Decoders` and a worker: a job, its results, and then an `End`."""

import socket
import struct
from typing import Any

from msgspec import Struct, msgpack

from nybble.frontend.media.scaling import Scaling

_LENGTH = struct.Struct("<Q")


class ImageHeaderJob(Struct, tag=True):
    """Gives a `Header`."""

    data: bytes


class ImageJob(Struct, tag=True):
    """Gives a `Frame`."""

    data: bytes
    scaling: Scaling


class VideoHeaderJob(Struct, tag=True):
    """Gives a `Header`."""

    data: bytes
    fps: float  # For frames that have no times of their own.


class VideoJob(Struct, tag=True):
    """Gives a `Frame` for each of the strictly ascending `indices`."""

    data: bytes
    indices: list[int]
    scaling: Scaling


class Header(Struct, tag=True):
    size: tuple[int, int]  # Width and height, as displayed.
    times: list[float] = []  # When each frame of a video is shown, ascending, in seconds from the first.
    duration: float = 0.0


class Frame(Struct, tag=True):
    pixels: bytes  # RGB, of the size that was asked for.


class End(Struct, tag=True):
    """Follows a job's results. A worker also sends one when it has started."""

    fault: str = ""  # The message of a `MediaError`.


Job = ImageHeaderJob | ImageJob | VideoHeaderJob | VideoJob


def send(link: socket.socket, message: object) -> None:
    body = msgpack.encode(message)
    link.sendall(_LENGTH.pack(len(body)))
    link.sendall(body)


def receive(link: socket.socket, kinds: Any) -> Any:
    """Raises EOFError or OSError once the other end has gone."""
    [size] = _LENGTH.unpack(_read(link, _LENGTH.size))
    return msgpack.decode(_read(link, size), type=kinds)


def _read(link: socket.socket, size: int) -> bytes:
    """In one call as a rule. Reading megabytes in pieces would wait for the GIL after each."""
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data
