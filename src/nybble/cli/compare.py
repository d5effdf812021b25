"""`nybble compare`."""

import logging
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from nybble.cli import serve
from nybble.cli.invocation import Invocation
from nybble.cli.log import log_to_stderr, unwind_on_signals
from nybble.cli.parser import FlagParser, parser_of
from nybble.core.errors import UsageError
from nybble.core.settings import flag_name

log = logging.getLogger(__name__)

_NAME_THE_MODEL = "model", "revision", "download_dir", "tokenizer", "load_format", "hf_overrides"
_RUN_THE_MODEL = (
    *("quantization", "dtype", "kv_cache_dtype", "kernels", "threads", "enforce_eager", "trust_remote_code"),
    "model_impl",
    *("device", "device_ids", "gpu_memory_utilization", "block_size", "max_num_batched_tokens"),
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "distributed_executor_backend"),
    *("distributed_timeout_seconds", "stall_timeout_seconds", "step_timeout"),
)


class _Arguments(Struct, frozen=True):
    """A and B may each be followed, within quotes, by flags of `nybble serve`.

    If B is only flags, its model is A's: nybble compare MODEL "--quantization int4"
    """

    a: str
    """The model to measure from: a folder or a hub name, usually in floats"""
    b: str
    """The model to measure"""
    text: str | None = None
    """A file of plain text, or JSON Lines of texts or chats (default: Python's help)"""
    chunks: Annotated[int, Meta(ge=1, le=1024)] = 12
    """Chunks to read of it"""
    chunk_tokens: Annotated[int, Meta(ge=4, le=4096)] = 512
    """Tokens in each, of which the second half are scored"""
    json: bool = False
    """Print JSON instead of a table"""


parse = parser_of(_Arguments)


def run(arguments: _Arguments) -> None:
    first = _invocation(arguments.a, {})
    second = _invocation(arguments.b, {name: getattr(first.settings, name) for name in _NAME_THE_MODEL})
    log_to_stderr("info")
    for note in first.notes + second.notes:
        log.warning("%s", note)
    from nybble.compare import report
    from nybble.compare.comparison import Candidate, compare

    unwind_on_signals()
    a, b = Candidate(arguments.a, first.settings), Candidate(arguments.b, second.settings)
    text = None if arguments.text is None else Path(arguments.text)
    comparison = compare(a, b, text, arguments.chunks, arguments.chunk_tokens)
    (report.print_json if arguments.json else report.print_table)(comparison)


def _invocation(typed: str, first_model: dict[str, Any]) -> Invocation:
    """Reads A or B. The model is all that comes before the first flag, so a path with spaces needs no second quotes."""
    first_flag = None if Path(typed).is_dir() else re.search(r"(?:^|\s+)(?=--?[a-zA-Z])", typed)
    model, flags = (typed[: first_flag.start()], typed[first_flag.end() :]) if first_flag else (typed, "")
    inherited = first_model if flags and not model else {}
    try:
        words = [inherited.get("model", model), *shlex.split(flags)]
    except ValueError as error:
        raise UsageError(f"Cannot read the flags in {typed!r}: {error}. Write them as for `nybble serve`.") from None
    invocation = serve.parse(FlagParser(), words)
    if unused := sorted(invocation.options.keys() - {*_NAME_THE_MODEL, *_RUN_THE_MODEL}):
        raise UsageError(f"{flag_name(unused[0])} has no part in a comparison. Leave it out.")
    unset = {name: value for name, value in inherited.items() if name not in invocation.options}
    return replace(invocation, settings=replace(invocation.settings, **unset))
