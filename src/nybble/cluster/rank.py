"""The main program of a rank's process. Its one argument is the descriptor of its socket to the server."""

import gc
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue

from nybble.cluster.crew import Crew
from nybble.cluster.door import LOOPBACK, SECRET_VARIABLE
from nybble.cluster.link import Inbox, frame
from nybble.cluster.wire import Commands, Failure, Launch, Note, Phase, ToRank
from nybble.core.errors import PeerError, StartupError
from nybble.core.messages import Command, Ready
from nybble.engine.core import Engine

_BLAME_SECONDS = 3  # A rank that another has let down waits so long, for the culprit to be named first.


def main(link: socket.socket) -> None:
    messages = iter(Inbox(link, ToRank))
    launch: Launch = next(messages)
    crew = Crew(
        launch.rank,
        launch.settings.layout.ranks,
        tell=lambda message: link.sendall(frame(message)),
        address=LOOPBACK if link.family == socket.AF_UNIX else link.getsockname()[0],
        cores=launch.cores,
    )
    commands: SimpleQueue[list[Command]] = SimpleQueue()
    threading.Thread(target=_listen, args=(messages, crew, commands), daemon=True).start()
    try:
        _work(launch, crew, commands)
    except StartupError as error:
        crew.tell(Failure(str(error), is_refusal=True))
    except PeerError as error:
        time.sleep(_BLAME_SECONDS)
        crew.tell(
            Failure(
                f"lost touch with another rank ({error}; check the network, or raise --distributed-timeout-seconds)",
                is_refusal=False,
            )
        )
    except Exception as error:
        traceback.print_exc()
        crew.tell(Failure(f"failed ({type(error).__name__}: {error})", is_refusal=False))


def _listen(messages: Iterator[ToRank], crew: Crew, commands: SimpleQueue[list[Command]]) -> None:
    """Also ends the process when the server has gone, even in the middle of loading or of a step."""
    try:
        with suppress(EOFError, OSError):
            for message in messages:
                if isinstance(message, Note):
                    crew.deliver(message)
                elif isinstance(message, Commands):
                    commands.put(message.unpack())
        os._exit(0)
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _work(launch: Launch, crew: Crew, commands: SimpleQueue[list[Command]]) -> None:
    with crew.phase(Phase("imports")):
        from nybble.cluster.start import start_rank
        from nybble.cluster.steps import Leader, follow, gather_followers

    settings, layout, secret = launch.settings, launch.settings.layout, os.environ.pop(SECRET_VARIABLE)
    rank = start_rank(settings, launch.files, crew)
    gc.freeze()  # Or a full collection would walk all of PyTorch between two tokens.
    crew.tell(Phase("joining its leader", depends_on="other ranks"))
    with rank.backend.stepping():  # Once, since this process does nothing else.
        if crew.rank != layout.leader(layout.place(crew.rank).replica):
            for step in follow(crew, layout, secret):
                rank.runner.launch(step)
        followers = gather_followers(crew, layout, secret, settings.distributed_timeout_seconds)
        engine = Engine(rank.plan.limits, Leader(rank.runner, followers, rank.plan.limits.steps_in_flight))
        crew.tell(Ready(rank.plan, crew.seconds))
        while True:
            while not engine.busy or not commands.empty():
                for command in commands.get():
                    engine.accept(command)
            crew.tell(engine.step())


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(socket.socket(fileno=int(sys.argv[1])))
    os._exit(1)  # PyTorch's own way out would wait for the ranks that this one has let down.
