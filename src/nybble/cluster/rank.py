"""The main program of a rank's process. Its one argument is the descriptor of its socket to the server.

One thread listens to the server, one compiles grammars, and the main one loads the model and runs its steps.
"""

import gc
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from nybble.backends import host
from nybble.cluster.crew import Crew
from nybble.cluster.door import LOOPBACK, SECRET_VARIABLE
from nybble.cluster.link import Inbox, frame
from nybble.cluster.wire import Commands, Failure, Launch, Note, Phase, ToRank
from nybble.core.errors import PeerError, StartupError
from nybble.core.heap import lasting_objects
from nybble.core.messages import Cancel, Command, Ready, Request
from nybble.runner.matchers import Compiler

Lane = SimpleQueue[list[Command]]

_BLAME_SECONDS = 3  # A rank that another has let down waits so long, for the culprit to be named first.


def main(link: socket.socket) -> None:
    messages = iter(Inbox(link, ToRank))
    launch: Launch = next(messages)
    crew = Crew(
        launch.rank,
        launch.peers,
        tell=lambda message: link.sendall(frame(message)),
        address=LOOPBACK if link.family == socket.AF_UNIX else link.getsockname()[0],
        cores=launch.cores,
    )
    commands: Lane = SimpleQueue()
    to_compile: Lane = SimpleQueue()
    threading.Thread(target=_listen, args=(messages, crew, commands, to_compile), daemon=True).start()
    threading.Thread(target=_compile, args=(to_compile, commands), daemon=True).start()
    try:
        _work(launch, crew, commands)
    except StartupError as error:
        crew.tell(Failure(str(error), "refusal"))
    except PeerError as error:
        time.sleep(_BLAME_SECONDS)
        crew.tell(
            Failure(
                f"lost touch with another rank ({error}; check the network, or raise --distributed-timeout-seconds)",
                "outside",
            )
        )
    except Exception as error:
        traceback.print_exc()
        crew.tell(Failure(f"failed ({type(error).__name__}: {error})", "itself"))


@contextmanager
def _vital() -> Iterator[None]:
    """For a thread that the process cannot do without."""
    try:
        yield
        os._exit(0)
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _listen(messages: Iterator[ToRank], crew: Crew, commands: Lane, to_compile: Lane) -> None:
    """Also ends the process when the server has gone, even in the middle of loading or of a step."""
    with _vital(), suppress(EOFError, OSError):
        for message in messages:
            if isinstance(message, Note):
                crew.deliver(message)
            elif isinstance(message, Commands):
                unpacked = message.unpack()
                if plain := [each for each in unpacked if not _has_grammar(each)]:
                    commands.put(plain)
                # A Cancel goes both ways, or it could overtake its request.
                if slow := [each for each in unpacked if _has_grammar(each) or isinstance(each, Cancel)]:
                    to_compile.put(slow)


def _has_grammar(command: Command) -> bool:
    return isinstance(command, Request) and command.sampling.grammar is not None


def _compile(to_compile: Lane, commands: Lane) -> None:
    """Requests wait here for their grammars, and hold up neither the steps nor requests that have none."""
    with _vital():
        compiler = Compiler()
        while True:
            commands.put([compiler.prepare(command) for command in to_compile.get()])


def _work(launch: Launch, crew: Crew, commands: Lane) -> None:
    try:
        with crew.phase(Phase("imports")), lasting_objects():
            from nybble.cluster.start import start_rank
            from nybble.cluster.steps import follow, gather_followers
    except (ImportError, MemoryError, OSError) as error:
        if advice := host.limit_advice():
            raise StartupError(f"PyTorch could not be loaded ({type(error).__name__}).{advice}") from None
        raise

    settings, layout, secret = launch.settings, launch.settings.layout, os.environ.pop(SECRET_VARIABLE)
    rank = start_rank(settings, launch.files, crew, launch.plan)
    gc.freeze()  # The model lasts too.
    crew.tell(Phase("joining its leader", depends_on="other ranks"))
    with rank.backend.stepping():  # Once, since this process does nothing else.
        if crew.rank != layout.leader(layout.place(crew.rank).replica):
            for step in follow(crew, layout, secret):  # This ends only by raising.
                rank.runner.launch(step)
        followers = gather_followers(crew, layout, secret, settings.distributed_timeout_seconds)
        engine = rank.new_engine(followers)
        crew.tell(Ready(rank.plan, crew.seconds))
        while True:
            must_wait = not engine.busy
            while must_wait or not commands.empty():
                for command in commands.get():
                    engine.accept(command)
                must_wait = False  # Even commands that leave no work are owed a report.
            crew.tell(engine.step())


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(socket.socket(fileno=int(sys.argv[1])))
    os._exit(1)  # PyTorch's own way out would wait for the ranks that this one has let down.
