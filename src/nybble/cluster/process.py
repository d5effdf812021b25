"""The engine in a child process, as the server sees it."""

import asyncio
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from msgspec import msgpack

from nybble.cluster import wire
from nybble.core.errors import EngineError, StartupError
from nybble.core.messages import Command, ModelFiles, Ready, Refusal, Report
from nybble.core.settings import Settings

_EXIT_SECONDS = 2


class EngineProcess:
    def __init__(self, settings: Settings, files: ModelFiles) -> None:
        """Returns at once, so that the server can read the tokenizer while the rank loads the model."""
        launch = wire.frame(wire.Launch(settings, files))
        self._link, theirs = socket.socketpair()
        with theirs:
            # In its own session, the rank does not get the terminal's Ctrl-C: the server decides when it ends.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nybble.cluster.rank", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._link.sendall(launch)
        self._reports = msgpack.Decoder(Report)

    def wait_until_ready(self) -> Ready:
        try:
            reply: Ready | Refusal = wire.read(self._link, msgpack.Decoder(Ready | Refusal))
        except (EOFError, ConnectionError):
            raise StartupError(f"While loading the model, the engine {self._fate()}") from None
        if isinstance(reply, Refusal):
            raise StartupError(reply.message)
        return reply

    async def connect(self) -> None:
        """Hands the socket to the running event loop."""
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._link.dup())

    def send(self, commands: Sequence[Command]) -> None:
        """Commands to a rank that has gone are dropped; `receive` reports that."""
        if not self._writer.is_closing():
            self._writer.write(wire.frame(wire.Commands.pack(commands)))

    async def receive(self) -> Report:
        try:
            report: Report = await wire.read_async(self._reader, self._reports)
        except (EOFError, ConnectionError):
            self._writer.close()
            raise EngineError(f"The engine {self._fate()}") from None
        return report

    def close(self) -> None:
        self._process.kill()  # A rank has nothing to save.
        self._process.wait()
        self._link.close()

    def _fate(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        code = self._process.returncode
        if code == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory. Free some, or lower --gpu-memory-utilization."
        if code is not None and code < 0:
            return f"was ended by a signal: {signal.strsignal(-code)}."
        return "stopped on an error. The log has the details."
