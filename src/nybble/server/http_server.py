"""Runs uvicorn and the engine client on one event loop, and limits what a connection may cost.

The limits are in a protocol class of our own, which drives uvicorn's through `asyncio.Protocol` alone. uvicorn
documents neither that class's constructor nor the hooks of its `Server`, so pyproject.toml bounds its version.
"""

import asyncio
import gc
import logging
import math
import re
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from http import HTTPStatus
from types import FrameType
from typing import Any, ClassVar, cast

import msgspec
import uvicorn
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from nybble.core.errors import BusyError
from nybble.core.settings import ServerSettings
from nybble.server.access import Port
from nybble.server.handler import AppState
from nybble.server.wire import openai_error_body

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2**14
MAX_HEAD_BYTES = 2**16
MAX_PIPELINED_BYTES = 2**18  # With more waiting behind a response, the connection is not read.
REQUEST_SECONDS = 30.0  # To send a request, plus the time that its body takes at the rate below.
MIN_BYTES_PER_SECOND = 2**13
_LINGER_SECONDS = 2  # Closing while the client still writes would reset the connection, and lose the response.
_SHUTDOWN_GRACE_SECONDS = 5  # For clients to read the error that ends their request.
# The colon of an Upgrade header, or the last byte of a head.
_BOUNDARY = re.compile(rb"[:\n](?:(?<=\n(?i:upgrade):)|(?<=[^\n]\r\n\r\n))")
_LOOKBEHIND = len(b"\nupgrade")


def run_server(
    app: ASGIApp, state: AppState, port: Port, settings: ServerSettings, on_ready: Callable[[str], None] | None
) -> None:
    """Serves until a signal comes. Raises EngineError if the engine is in a crash loop."""
    config = uvicorn_config(
        app,
        log_level=settings.uvicorn_log_level,
        timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout) + _SHUTDOWN_GRACE_SECONDS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
    logging.getLogger("uvicorn.access").setLevel(logging.INFO if settings.enable_log_requests else logging.WARNING)
    level = max(logging.INFO, log.getEffectiveLevel())  # Scripts wait for this line, whatever the log level.
    announce = on_ready or partial(log.log, level, "Serving %s at %s", state.model.names[0])
    url = port.url("https" if settings.ssl_certfile else "http")
    gc.freeze()  # Otherwise each full collection stalls the streams while it walks every module that was imported.
    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(_Server(config, state, settings, partial(announce, url)).serve_with_engine(port))


def uvicorn_config(app: ASGIApp, **options: Any) -> uvicorn.Config:
    """Configures uvicorn to serve `app` over a `LimitedConnection`, which is told when each response has ended."""

    async def reporting_app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        finally:
            scope["state"]["on_response_end"]()

    return uvicorn.Config(reporting_app, http=LimitedConnection, ws="none", lifespan="off", **options)


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, state: AppState, settings: ServerSettings, on_started: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._state, self._settings, self._on_started = state, settings, on_started
        self._stats_task: asyncio.Task[None] | None = None

    async def serve_with_engine(self, port: Port) -> None:
        engine = self._state.model.engine
        outputs = asyncio.create_task(engine.handle_outputs())
        outputs.add_done_callback(lambda _: self._shut_down(after_seconds=0))
        if not self._settings.disable_log_stats:
            self._stats_task = asyncio.create_task(engine.metrics.log_stats())
        await self.serve([port.open()])
        if outputs.done():
            outputs.result()  # Raises what ended the engine.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_started()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM lets open requests finish for a while. Ctrl-C ends them now; a second waits for no connection."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self._shut_down(after_seconds=self._settings.shutdown_timeout if sig == signal.SIGTERM else 0)

    def _shut_down(self, after_seconds: float) -> None:
        self.should_exit = True
        loop, reason = asyncio.get_running_loop(), BusyError("The server is shutting down.")
        loop.call_soon_threadsafe(loop.call_later, after_seconds, self._state.stop, reason)


@cache
def connection_limit() -> int:
    """How many connections may be open. It raises the limit on open files, and leaves half of those for other uses."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS if hard == resource.RLIM_INFINITY else min(2 * MAX_CONNECTIONS, hard)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)


class LimitedConnection(asyncio.Protocol):
    """Limits open connections, pipelined requests, the size of a head, and the time to send a request (Slowloris).

    uvicorn's httptools protocol has none of these limits, and its h11 protocol is slower and has no deadline either.
    So this stands between the socket and uvicorn, and follows the requests with a parser of its own.

    A pipelined request waits here until the response before it has ended. uvicorn would queue any number, stop
    reading, and tell only the last of them that the client has gone.
    """

    open_count: ClassVar[int] = 0  # Like the file descriptors that it counts, it belongs to the process.

    def __init__(self, *, app_state: dict[str, Any], **arguments: Any) -> None:
        state = app_state | {"on_response_end": self._on_response_end}  # Each request's `scope["state"]`.
        self._uvicorn = cast(asyncio.Protocol, HttpToolsProtocol(app_state=state, **arguments))
        self._loop = asyncio.get_running_loop()
        self._parser: HttpRequestParser | None = HttpRequestParser(self)  # None once no more is to be read.
        # What uvicorn has yet to get, after the last bytes that it got, which are for patterns that span two packets.
        self._buffer = bytearray(_LOOKBEHIND)
        self._is_paused = False  # By this class. uvicorn keeps track of its own pauses.
        self._is_in_head = True
        self._head_bytes = 0  # In a row, outside a body. So it bounds trailers too.
        self._responses_owed = 0  # While it is positive, the client waits for the server and has no deadline.
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._uvicorn.connection_made(transport)
        self._set_deadline(REQUEST_SECONDS)
        LimitedConnection.open_count += 1
        if self.open_count > (limit := connection_limit()) * 1.25:
            self._transport.abort()
        elif self.open_count > limit:
            self._refuse(503, f"The server has its limit of {limit:,} connections. Try again shortly.")

    def connection_lost(self, exc: Exception | None) -> None:
        LimitedConnection.open_count -= 1
        self._parser = None
        if self._timer:
            self._timer.cancel()
        self._uvicorn.connection_lost(exc)
        del self._uvicorn  # It refers back to this, and the cycle would keep its buffers until a full collection.

    def pause_writing(self) -> None:
        self._uvicorn.pause_writing()

    def resume_writing(self) -> None:
        self._uvicorn.resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._parser:
            self._buffer += data
            self._hand_on()

    def _hand_on(self) -> None:
        """Hands the buffer on in pieces, since only between two pieces can the parser say whether it is in a head.

        A piece ends where a head would pass its limit, or before what may be a `_BOUNDARY`.
        """
        data, start = self._buffer, _LOOKBEHIND
        while start < len(data) and self._parser and not self._transport.is_closing():
            if self._head_bytes == MAX_HEAD_BYTES:
                self._refuse(431, f"The URL and headers are past the limit of {MAX_HEAD_BYTES // 1024} KiB. Send less.")
                return
            if self._is_in_head and self._responses_owed > 0:
                if len(data) - start > MAX_PIPELINED_BYTES:
                    self._is_paused = True
                    self._transport.pause_reading()
                return
            end = min(len(data), start + MAX_HEAD_BYTES - self._head_bytes)
            line_break = data.find(b"\n", start - _LOOKBEHIND, end)  # Far faster, and a large body seldom has one.
            if line_break >= 0 and (boundary := _BOUNDARY.search(data, max(line_break, start + 1), end)):
                end = boundary.start()
            piece = bytes(data[start:end])
            if self._is_in_head and piece.startswith(b":") and _BOUNDARY.match(data, start):
                # httptools drops the body of a request that offers an upgrade, as Java's client does by default.
                piece = b"-ignored" + piece
            self._head_bytes += end - start
            del data[: end - start]
            try:
                self._parser.feed_data(piece)
            except (HttpParserError, HttpParserUpgrade):  # uvicorn answers this piece. What follows has no meaning.
                self._parser = None
            if self._responses_owed > 1:  # Its head ends in some way that HTTP/1.1 does not allow.
                self._transport.close()
            else:
                self._uvicorn.data_received(piece)

    def _resume(self) -> None:
        """Hands on the next pipelined request. Reading is paused again if too much still waits behind that one."""
        if self._is_paused and not self._transport.is_closing():
            self._is_paused = False
            self._transport.resume_reading()
        self._hand_on()

    # The parser calls the next three.

    def on_headers_complete(self) -> None:
        self._is_in_head, self._head_bytes = False, 0

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._deadline += len(body) / MIN_BYTES_PER_SECOND

    def on_message_complete(self) -> None:
        self._is_in_head = True
        self._responses_owed += 1

    def _on_response_end(self) -> None:
        self._responses_owed -= 1
        if not self._transport.is_closing():
            self._set_deadline(REQUEST_SECONDS)
            self._loop.call_soon(self._resume)  # By then uvicorn has dealt with an application that failed.

    def _set_deadline(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._deadline, self._timer = self._loop.time() + seconds, self._loop.call_later(seconds, self._on_deadline)

    def _on_deadline(self) -> None:
        if (left := self._deadline - self._loop.time()) > 0:
            self._set_deadline(left)
        elif self._responses_owed <= 0:
            self._transport.close()

    def _refuse(self, status: int, message: str) -> None:
        """Answers without uvicorn, which has no whole request to answer, and closes the connection shortly."""
        body = msgspec.json.encode(openai_error_body(HTTPException(status, message)))
        head = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", "content-type: application/json", "connection: close"]
        head += [f"content-length: {len(body)}", *(["retry-after: 1"] if status == 503 else [])]
        self._transport.write("\r\n".join([*head, "", ""]).encode() + body)
        self._parser = None
        self._loop.call_later(_LINGER_SECONDS, self._transport.close)
