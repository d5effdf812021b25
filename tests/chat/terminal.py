"""Runs `nybble chat` on a real pseudo-terminal."""

import os
import select
import subprocess
import termios
from contextlib import contextmanager
from functools import partial

import psutil

from tests.support.server import NYBBLE, eventually

UP, LEFT, TAB, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\t", "\x1b\r", "\x03", "\x04"


class Terminal:
    def __init__(self, device, process):
        self._device, self.process, self._unread = device, process, b""

    def press(self, keys):
        os.write(self._device, keys.encode())

    def until(self, text):
        """What is shown up to this text, control codes and all."""
        while text.encode() not in self._unread:
            assert select.select([self._device], [], [], 120)[0], f"{text!r} is not in {self._unread!r}"
            self._unread += os.read(self._device, 2**16)
        shown, _, self._unread = self._unread.partition(text.encode())
        return shown.decode()

    def interrupt(self):
        """Ctrl-C, once the program waits. Python misses a signal that comes just as it enters a system call."""
        eventually(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_SLEEPING)
        self.press(CTRL_C)

    def at_prompt(self, keys):
        self.until("\x1b[?2004h")  # A new prompt asks for pastes to be marked.
        self.press(keys)


@contextmanager
def chatting(*words, cwd=None):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}  # Nobody would say where the cursor is.
    command = [*NYBBLE, "chat", *map(str, words)]
    with subprocess.Popen(command, env=env, cwd=cwd, preexec_fn=partial(os.login_tty, theirs)) as process:
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
