"""Typed messages over a private socket: a length, then MessagePack. Nothing is ever unpickled."""

import asyncio
import socket
import struct
from typing import Any

from msgspec import Struct, msgpack

from nybble.core.messages import ModelFiles
from nybble.core.settings import Settings

_LENGTH = struct.Struct("<Q")


class Launch(Struct):
    """The first message to a rank."""

    settings: Settings
    files: ModelFiles


def frame(message: object) -> bytes:
    body = msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


def read(link: socket.socket, decoder: msgpack.Decoder[Any]) -> Any:
    """Raises EOFError or ConnectionError once the other end has gone."""
    [size] = _LENGTH.unpack(_read_exactly(link, _LENGTH.size))
    return decoder.decode(_read_exactly(link, size))


async def read_async(reader: asyncio.StreamReader, decoder: msgpack.Decoder[Any]) -> Any:
    [size] = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return decoder.decode(await reader.readexactly(size))


def _read_exactly(link: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        more = link.recv(size - len(data), socket.MSG_WAITALL)
        if not more:
            raise EOFError
        data += more
    return data
