"""The main program of a rank's process. Its one argument is the descriptor of its socket to the server."""

import gc
import os
import socket
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue

from msgspec import msgpack

from nybble.cluster import wire
from nybble.cluster.stopwatch import Stopwatch
from nybble.core.errors import StartupError
from nybble.core.messages import Command, Refusal


def _listen(link: socket.socket, inbox: SimpleQueue[list[Command]]) -> None:
    """Also ends the process when the server has gone, even in the middle of loading or of a step."""
    decoder = msgpack.Decoder(wire.Commands)
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                inbox.put(wire.read(link, decoder).unpack())
        os._exit(0)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)


def main(link: socket.socket) -> None:
    launch: wire.Launch = wire.read(link, msgpack.Decoder(wire.Launch))
    inbox: SimpleQueue[list[Command]] = SimpleQueue()
    threading.Thread(target=_listen, args=(link, inbox), daemon=True).start()

    stopwatch = Stopwatch()
    with stopwatch.phase("imports"):
        from nybble.cluster.local import LocalEngine
    try:
        engine = LocalEngine(launch.settings, launch.files, stopwatch)
    except StartupError as error:
        link.sendall(wire.frame(Refusal(str(error))))
        return
    gc.freeze()  # Or a full collection would walk all of PyTorch between two tokens.
    link.sendall(wire.frame(engine.ready))

    with engine.stepping():  # Once, since this process does nothing else.
        while True:
            if not engine.busy:
                engine.send(inbox.get())
            while not inbox.empty():
                engine.send(inbox.get())
            link.sendall(wire.frame(engine.step()))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(socket.socket(fileno=int(sys.argv[1])))
