"""A rank's process, as its parent sees it. The parent is the server, or on another host, a Ray actor."""

import fcntl
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Literal, Protocol

import psutil

from nybble.cluster.door import SECRET_VARIABLE
from nybble.cluster.wire import Failure
from nybble.core.devices import WITHOUT_PLUG_INS

Activity = Literal["working", "idle", "stopped"]

RANK_BYTES = 200 * 2**20  # Python and PyTorch, before any weight.
_EXIT_SECONDS = 2
_STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
_SENT_BY_OTHERS = signal.SIGHUP, signal.SIGINT, signal.SIGTERM
_IDLE_PROCESSOR_SECONDS = 0.025  # Between two looks. The threads of a rank that only waits use less.


class RankProcess(Protocol):
    def activity(self) -> Activity:
        """Since the last call."""

    def is_stopped(self) -> bool:
        """Or out of reach."""

    def fate(self) -> Failure:
        """What ended it, to follow its name in a sentence."""

    def kill(self) -> None: ...


class Child:
    def __init__(self, link: socket.socket, secret: str) -> None:
        """Hands `link` over to a new rank."""
        theirs, ours = os.pipe()
        self._lifeline = os.fdopen(ours, "wb")
        with link, os.fdopen(theirs, "rb") as lifeline:
            # In its own session, the rank does not get the terminal's Ctrl-C: the server decides when it ends.
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", "nybble.cluster.rank", str(link.fileno())],
                stdin=lifeline,
                pass_fds=[link.fileno()],
                env=os.environ | WITHOUT_PLUG_INS | {SECRET_VARIABLE: secret},
                start_new_session=True,
            )
            kill_when_closed(theirs, self._process.pid)
        self._processor_seconds, self._disk_bytes = 0.0, 0

    def activity(self) -> Activity:
        """Seen from outside, since a rank that is stuck can tell nobody."""
        before = self._processor_seconds, self._disk_bytes
        try:
            status, self._processor_seconds = self._process.status(), sum(self._process.cpu_times()[:2])
        except psutil.Error:
            return "stopped"
        with suppress(AttributeError, ValueError, psutil.Error):  # Not every system counts these.
            disk = self._process.io_counters()
            self._disk_bytes = disk.read_bytes + disk.write_bytes
        if status in _STOPPED:
            return "stopped"
        computes = status == psutil.STATUS_RUNNING or self._processor_seconds > before[0] + _IDLE_PROCESSOR_SECONDS
        return "working" if computes or self._disk_bytes > before[1] or self._is_compiling() else "idle"

    def _is_compiling(self) -> bool:
        """Triton runs its assembler and a C compiler as children."""
        with suppress(psutil.Error):
            return any(each.status() == psutil.STATUS_RUNNING for each in self._process.children(recursive=True))
        return False

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return self._process.status() in _STOPPED
        return True

    def fate(self) -> Failure:
        try:
            code = self._process.wait(_EXIT_SECONDS) or 0
        except psutil.TimeoutExpired:
            return Failure("lost its link to the server", "outside")
        if code == -signal.SIGKILL:
            return Failure(
                "was killed (perhaps for lack of memory: free some, or lower --gpu-memory-utilization)", "outside"
            )
        words = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        return Failure(words, "outside" if -code in _SENT_BY_OTHERS else "itself")

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()  # A rank has nothing to save.
        with suppress(psutil.TimeoutExpired):  # One that is stuck on a disk ends only when that answers.
            self._process.wait(5 * _EXIT_SECONDS)
        self._lifeline.close()


def kill_when_closed(pipe: int, process: int) -> None:
    """The system ends a child when this process ends, however it ends, and even if the child is stopped or stuck."""
    if sys.platform == "linux":
        fcntl.fcntl(pipe, fcntl.F_SETOWN, process)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
