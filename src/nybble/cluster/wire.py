"""Typed messages over a private socket: a length, then MessagePack. Nothing is ever unpickled."""

import asyncio
import socket
import struct
from collections.abc import Sequence
from typing import Any, Self

from msgspec import Struct, msgpack
from msgspec.structs import replace

from nybble.core.messages import Command, ModelFiles, Request
from nybble.core.settings import Settings

_LENGTH = struct.Struct("<Q")


class Launch(Struct):
    """The first message to a rank."""

    settings: Settings
    files: ModelFiles


class Commands(Struct):
    """Every later message. The choices of one prompt share its pictures, so their pixels travel once, by key."""

    commands: list[Command]
    pixels: dict[bytes, bytes]

    @classmethod
    def pack(cls, commands: Sequence[Command]) -> Self:
        pictures = (picture for each in commands if isinstance(each, Request) for picture in each.pictures)
        return cls([_with_pixels(each, {}) for each in commands], {each.key: each.pixels for each in pictures})

    def unpack(self) -> list[Command]:
        return [_with_pixels(command, self.pixels) for command in self.commands]


def _with_pixels(command: Command, pixels: dict[bytes, bytes]) -> Command:
    if not isinstance(command, Request) or not command.pictures:
        return command
    return replace(command, pictures=[replace(each, pixels=pixels.get(each.key, b"")) for each in command.pictures])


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
