"""Receives bodies, and bounds the memory of each one and of all together, until their requests are admitted."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import Request

from nybble.core.errors import BusyError, RequestError
from nybble.frontend.json_limits import MAX_VALUES
from nybble.server.http.wire import Json

MAX_BODY_BYTES = 32 * 2**20
MAX_HELD_BYTES = 512 * 2**20
ALWAYS_TAKEN_BYTES = 2**16  # So that uploads cannot shut out ordinary requests.
_BYTES_PER_VALUE = 64  # Roughly, once it is parsed.


@dataclass
class Body:
    values: Json = field(default_factory=dict)
    size: int = 0  # As it was sent.
    weight: int = 0  # What it counts for in memory.
    is_released: bool = False


class Intake:
    """The memory that bodies take, with the files that they name."""

    def __init__(self, capacity: int = MAX_HELD_BYTES) -> None:
        self._capacity, self._held = capacity, 0
        self._lock = threading.Lock()

    @contextmanager
    def visit(self) -> Iterator[Body]:
        body = Body()
        try:
            yield body
        finally:
            self.release(body)

    def release(self, body: Body) -> None:
        with self._lock:
            self._held -= body.weight
            body.values, body.weight, body.is_released = {}, 0, True

    async def receive(self, request: Request, body: Body) -> bytes:
        """Bytes count as they arrive, so a client cannot take room by promising them."""
        # A web page can post any other type to a loopback server without the browser asking first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise RequestError("Send the body as JSON, with the header `Content-Type: application/json`.")
        # The HTTP parser has seen that it is a number, but allows more leading zeros than `int` does.
        _check_size(int(request.headers.get("content-length", "").strip().lstrip("0") or 0))
        data, commas = bytearray(), 0
        async for piece in request.stream():
            body.size += len(piece)
            commas += piece.count(b",")
            _check_size(body.size)
            self.add(body, body.size + _BYTES_PER_VALUE * min(commas, MAX_VALUES) - body.weight)
            data += piece
        return bytes(data)

    def add(self, body: Body, size: int) -> None:
        """Counts `size` more bytes for the body, from any thread."""
        with self._lock:
            if body.is_released:  # A download that was cancelled may yet read a last piece.
                return
            self._held += size
            body.weight += size
        if self._held > self._capacity and body.weight > ALWAYS_TAKEN_BYTES:
            raise BusyError(
                f"Other requests' bodies and files fill the {self._capacity // 2**20} MiB that the server keeps for "
                "them. Try again shortly, or send fewer large requests at once."
            )


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB. Send less.")
