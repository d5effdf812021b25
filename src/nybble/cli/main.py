"""The commands. What is slow to import is imported by the command that needs it, so that `--help` is instant."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from nybble import __version__
from nybble.bench import command as bench
from nybble.cli.flags import add_flags, given_flags, with_dashes
from nybble.core.errors import NybbleError, StartupError
from nybble.core.settings import ServerSettings, Settings, make_settings


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # With abbreviations, every new flag could break someone's command line.
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        """One line: argparse would bury it under the usage of every flag."""
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if words is None else words)
    try:
        return int(arguments.run(arguments))
    except NybbleError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="nybble", description="An inference server for 4-bit and 8-bit language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "Serve a model behind the OpenAI API"
    serve = commands.add_parser("serve", help=summary, description=summary, usage="%(prog)s MODEL [flags]")
    serve.add_argument("positional_model", nargs="?", metavar="MODEL", help="The same as --model")
    add_flags(serve, Settings, "engine")
    add_flags(serve, ServerSettings, "server")
    serve.set_defaults(run=_serve, parser=serve)

    summary = "Measure any OpenAI-compatible server"
    measure = commands.add_parser("bench", help=summary, description=summary)
    bench.add_arguments(measure)
    measure.set_defaults(run=bench.run, parser=measure)

    arguments, unknown = parser.parse_known_args(with_dashes(words))
    if unknown:
        # The value of an unknown flag may have been taken for MODEL, so only the first word is surely at fault.
        arguments.parser.error(f"{unknown[0].partition('=')[0]} is not an argument of this command")
    return arguments


def serve_settings(arguments: argparse.Namespace) -> tuple[Settings, ServerSettings]:
    options = given_flags(arguments, Settings)
    models = {arguments.positional_model, options.get("model")} - {None}
    if len(models) != 1:
        raise StartupError("Name one model, a folder or a hub name, before the flags: nybble serve MODEL [flags]")
    return make_settings(options | {"model": models.pop()}), ServerSettings(**given_flags(arguments, ServerSettings))


def _serve(arguments: argparse.Namespace) -> int:
    from nybble.server.serve import serve

    settings = serve_settings(arguments)
    _log_to_stderr()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Unwinds, so that a rank that is still loading is closed.
    serve(*settings)
    return 0


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("nybble")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Its warnings are about running models itself.
