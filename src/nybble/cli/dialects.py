"""From a command line in vLLM's dialect or LMDeploy's, and any file that it names, to settings."""

from argparse import ArgumentParser
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from nybble.chat.settings import ChatSettings
from nybble.cli.command_line import Given, flags_in_file, flags_in_words
from nybble.cli.flags import FlagTable, Options
from nybble.cli.foreign import NO_EFFECT
from nybble.cli.values import merged, read_value
from nybble.core.command_settings import PlanSettings, ServerSettings
from nybble.core.errors import StartupError, UsageError
from nybble.core.settings import USUAL_GAP_SECONDS, Settings, make_settings

LMDEPLOY_WORD = "api_server"

# What `serve api_server` changes. LMDeploy sizes the cache from all that the weights leave.
_LMDEPLOY_DEFAULTS: Options = {
    "port": 23333,
    "block_size": 64,
    "max_num_batched_tokens": 8192,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 1.0,
    "cache_max_entry_count": 0.8,
    "allow_long_max_model_len": True,
}


@dataclass(frozen=True)
class Invocation:
    settings: Settings
    options: Options
    given: list[Given]

    @property
    def server(self) -> ServerSettings:
        return ServerSettings(**_fields_of(ServerSettings, self.options))

    @property
    def plan(self) -> PlanSettings:
        return PlanSettings(**_fields_of(PlanSettings, self.options))

    @property
    def chat(self) -> ChatSettings:
        return ChatSettings(**_fields_of(ChatSettings, self.options))

    @property
    def notes(self) -> list[str]:
        idle = dict.fromkeys(each.name for each in self.given if each.flag in NO_EFFECT)
        return [f"These flags tune another engine, and have no effect here: {', '.join(idle)}."] if idle else []


def read_invocation(parser: ArgumentParser, table: FlagTable, words: Sequence[str]) -> Invocation:
    is_lmdeploy = LMDEPLOY_WORD in words[:1]
    model, given = flags_in_words(parser, table, words[is_lmdeploy:])
    typed = _options(given)
    if model is not None and typed.setdefault("model", model) != model:
        raise StartupError(f"Name one model, not both {model} and {typed['model']}.")
    filed = list(flags_in_file(table, typed.pop("config"))) if "config" in typed else []
    options = merged(_options(filed), typed)
    if "model" not in options:
        raise StartupError(f"Name one model, a folder or a hub name, before the flags: {parser.prog} MODEL [flags]")
    if is_lmdeploy:
        options = _lmdeploys_defaults(options) | options
    options |= _expert_layout(options, options.pop("expert_ranks", 1))
    options = _cache_size(options, options.pop("cache_entries", None))
    return Invocation(make_settings(_fields_of(Settings, options)), options, [*filed, *given])


def _fields_of(record: type[Struct], options: Options) -> dict[str, Any]:
    return {name: options[name] for name in record.__struct_fields__ if options.get(name) is not None}


def _options(given: Iterable[Given]) -> dict[str, Any]:
    """A flag that is repeated adds to its list or object. Of other values, the last wins."""
    options: dict[str, Any] = {}
    for flag, name, words, place in given:
        try:
            value = read_value(flag, words)
        except ValueError as error:
            raise UsageError(f"{place}{name} {error}") from None
        changes = flag.apply(not value if name in flag.opposites else value)
        options = merged(options, {key + "+" * isinstance(each, list): each for key, each in changes.items()})
    return options


def _lmdeploys_defaults(options: Options) -> dict[str, Any]:
    """Its default budget is only a ceiling, like our own."""
    is_paced = options.get("enable_chunked_prefill", True) and not options.get("max_num_batched_tokens")
    defaults = {**_LMDEPLOY_DEFAULTS, **({"stream_gap_seconds": USUAL_GAP_SECONDS} if is_paced else {})}
    if ServerSettings(api_key=options.get("api_key") or []).keys:  # Without one, any web page could use the model.
        defaults["allowed_origins"] = ["*"]
    return defaults


def _expert_layout(options: Options, ranks: int) -> Options:
    """LMDeploy counts the devices of all replicas. Here each replica has every expert, dealt among its own devices."""
    if ranks == 1:
        return {}
    shards, rest = divmod(ranks, options.get("data_parallel_size", 1))
    if rest or options.get("tensor_parallel_size", 1) not in (1, shards, ranks):
        raise StartupError(
            f"--ep {ranks} must be the number of all devices, so --dp times --tp. Change it, or one of those."
        )
    return {"enable_expert_parallel": True, "tensor_parallel_size": shards}


def _cache_size(options: dict[str, Any], entries: float | None) -> dict[str, Any]:
    """LMDeploy reads 1 as one block, which nobody means."""
    if entries is None:
        return options
    if entries <= 1:
        return options | {"cache_max_entry_count": entries}
    if not entries.is_integer():
        raise StartupError(
            f"--cache-max-entry-count {entries} is neither a share up to 1 nor a whole number of blocks."
        )
    return {"num_gpu_blocks_override": int(entries)} | options
