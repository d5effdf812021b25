"""Typed messages over a socket: a length, then MessagePack. Nothing is ever unpickled."""

import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from msgspec import msgpack

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16


def frame(message: object) -> bytes:
    body = msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Inbox:
    """Reading raises EOFError or OSError once the other end has gone."""

    def __init__(self, link: socket.socket, kinds: Any) -> None:
        self._link, self._decoder, self._data = link, msgpack.Decoder(kinds), bytearray()

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from self.arrived()

    def arrived(self) -> list[Any]:
        """Reads once, so it does not block on a socket that is readable. Returns the messages that are now whole."""
        if not (more := self._link.recv(_READ_BYTES)):
            raise EOFError
        self._data += more
        messages = []
        while len(self._data) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._data)[0]
            if len(self._data) < end:
                break
            messages.append(self._decoder.decode(memoryview(self._data)[_LENGTH.size : end]))
            del self._data[:end]
        return messages


class Outbox:
    """Writes from a thread of its own, so that a rank that has stopped reading cannot hold the server up."""

    def __init__(self, link: socket.socket) -> None:
        self._frames: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._write, args=(link,), daemon=True).start()

    def send(self, message: object) -> None:
        self._frames.put(frame(message))

    def close(self) -> None:
        self._frames.put(b"")

    def _write(self, link: socket.socket) -> None:
        with suppress(OSError):  # Whoever reads the link reports that it has gone.
            for data in iter(self._frames.get, b""):
                link.sendall(data)
