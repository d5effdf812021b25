"""Resolves a request's sampling parameters against the model's generation config, and checks them against the model."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from nybble.checkpoint.config import read_config, read_json
from nybble.core.errors import ContextLengthError, RequestError, StartupError
from nybble.core.messages import Sampling
from nybble.core.plan import Plan
from nybble.core.settings import Settings
from nybble.frontend.params import Options, checked
from nybble.frontend.tokenizer import Tokenizer, check_token_ids

log = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"
GREEDY_BELOW = 1e-5
LARGEST_BIAS = 100.0
LARGEST_REPETITION_PENALTY = 1e10  # Logits scaled by more, or by less than its inverse, could overflow float32.
REPEAT_LAST_N = 64  # llama.cpp's default.
_NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
_DEFAULTED_FIELDS = ("temperature", "min_p", "top_k", "top_p", *_NO_PENALTIES)


@dataclass(frozen=True)
class GenerationConfig:
    """The defaults of generation_config.json, after --generation-config and --override-generation-config."""

    sampling: dict[str, Any]
    max_tokens: int | None  # For a request that gives none.
    max_tokens_cap: int | None  # For every request.
    end_token_ids: set[int]
    suppress_tokens: list[int]  # These are never sampled, as Gemma 4 12B's marks for the end of an image must not be.


def read_generation_config(settings: Settings, folder: Path) -> GenerationConfig:
    models_own = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else {}
    users_own = _read_users_config(settings)
    config = (models_own if settings.generation_config == "auto" else {}) | users_own
    sampling = {name: config[name] for name in _DEFAULTED_FIELDS if config.get(name) is not None}
    try:
        options = checked(sampling | {"max_tokens": config.get("max_new_tokens")}, Options)
    except RequestError as error:
        raise StartupError(
            f"The generation config cannot be used. {error} Correct it with --override-generation-config."
        ) from None
    if options.max_tokens == 0:
        raise StartupError("The generation config's max_new_tokens is 0. Raise it with --override-generation-config.")
    if sampling and settings.asked_task in (None, "generate"):
        log.info("Sampling defaults: %s", ", ".join(f"{name} {value}" for name, value in sampling.items()))
    sources = (read_config(folder, settings.hf_overrides), models_own, users_own)
    return GenerationConfig(
        sampling={name: getattr(options, name) for name in sampling},
        max_tokens=options.max_tokens,
        max_tokens_cap=options.max_tokens if "max_new_tokens" in users_own else None,
        end_token_ids={token for source in sources for token in _token_ids(source, "eos_token_id")},
        suppress_tokens=_token_ids(models_own | users_own, "suppress_tokens"),
    )


def _read_users_config(settings: Settings) -> dict[str, Any]:
    override = settings.override_generation_config
    if unused := override.keys() - {*_DEFAULTED_FIELDS, "max_new_tokens", "eos_token_id", "suppress_tokens"}:
        log.warning("These keys of --override-generation-config have no effect: %s", ", ".join(sorted(unused)))
    if settings.generation_config in ("auto", "vllm", "lmdeploy"):
        return override
    file = Path(settings.generation_config) / GENERATION_CONFIG
    if not file.is_file():
        raise StartupError(f"There is no {file}. --generation-config takes auto, vllm, or a folder with that file.")
    return read_json(file) | override


def _token_ids(config: dict[str, Any], key: str) -> list[int]:
    if (named := config.get(key)) is None:
        return []
    try:
        return msgspec.convert(named if isinstance(named, list) else [named], list[int])
    except msgspec.ValidationError:
        raise StartupError(f"A config gives {key} as {named!r}. Make it a token id or a list of them.") from None


class SamplingResolver:
    """Turns a caller's `Options` into the `Sampling` record that the engine gets."""

    def __init__(self, defaults: GenerationConfig, tokenizer: Tokenizer, plan: Plan, max_logprobs: int) -> None:
        self._defaults, self._tokenizer = defaults, tokenizer
        self._context_length, self._vocabulary_size = plan.limits.context_length, plan.vocabulary_size
        self._max_logprobs = plan.vocabulary_size if max_logprobs == -1 else max_logprobs
        end_tokens = defaults.end_token_ids | tokenizer.end_token_ids
        self.end_token_ids = sorted(token for token in end_tokens if 0 <= token < plan.vocabulary_size)
        self._suppressed = {token for token in defaults.suppress_tokens if 0 <= token < plan.vocabulary_size}

    def resolve(self, options: Options) -> Sampling:
        """Returns what all the choices of a call share: everything but the seed and the grammar."""
        if options.stop:
            self._tokenizer.require("stop")
            if not options.detokenize:
                raise RequestError("`stop` matches text, so `detokenize` must be true.", "stop")
        size = self._vocabulary_size
        check_token_ids(options.logit_bias, size, "logit_bias")
        allowed, named = options.allowed_token_ids, list(dict.fromkeys(options.logprob_token_ids))
        suppressed = [[token] for token in sorted(self._suppressed.difference(allowed or ()))]
        return Sampling(
            **self._distribution(options),
            logit_bias={token: _clamp(bias, -LARGEST_BIAS, LARGEST_BIAS) for token, bias in options.logit_bias.items()},
            allowed_token_ids=allowed and check_token_ids(set(allowed), size, "allowed_token_ids"),
            bad_words=self._bad_words(options.bad_words) + suppressed,
            max_tokens=self._max_tokens(options),
            min_tokens=options.min_tokens,
            stop_token_ids=check_token_ids(set(options.stop_token_ids), size, "stop_token_ids"),
            end_token_ids=self.end_token_ids,
            ignore_eos=options.ignore_eos,
            logprobs=0 if named else self.logprob_count(options.logprobs, "logprobs"),
            logprob_token_ids=check_token_ids(named, size, "logprob_token_ids"),
            prompt_logprobs=self.logprob_count(options.prompt_logprobs, "prompt_logprobs"),
        )

    def logprob_count(self, asked: int | None, field: str) -> int | None:
        """Returns how many top logprobs to report for each token. -1 asks for the whole vocabulary."""
        if asked is None:
            return None
        count = self._vocabulary_size if asked == -1 else min(asked, self._vocabulary_size)
        if count > (limit := self._max_logprobs):
            raise RequestError(f"`{field}` is {asked}, but the limit is {limit} a token (--max-logprobs).", field)
        return count

    def _distribution(self, options: Options) -> dict[str, Any]:
        """Returns temperature, top-k, top-p, min-p and the penalties: the request's, or else the model's defaults."""
        asked = {name: value for name in _DEFAULTED_FIELDS if (value := getattr(options, name)) is not None}
        values = {"temperature": 1.0, "top_k": 0, "top_p": 1.0} | _NO_PENALTIES | self._defaults.sampling | asked
        if values["temperature"] < GREEDY_BELOW:
            if options.n > 1:
                raise RequestError("`n` must be 1 at temperature 0, where all choices would be the same.", "n")
            values["temperature"] = 0.0
        if not 0 < values["top_k"] < self._vocabulary_size:
            values["top_k"] = 0
        if values["top_p"] == 0:  # The nucleus always holds the likeliest token.
            values["top_k"] = 1
        return values | self._penalties({name: values[name] for name in _NO_PENALTIES}, options)

    def _penalties(self, penalties: dict[str, float], options: Options) -> dict[str, float]:
        """Applies llama.cpp's `repeat_penalty` and `repeat_last_n`, whose penalties count only the last tokens."""
        own, theirs, window = options.repetition_penalty, options.repeat_penalty, options.repeat_last_n
        if theirs is not None and own in (None, 1):
            penalties["repetition_penalty"] = theirs
            if window is None and theirs != 1:
                window = REPEAT_LAST_N
        elif theirs not in (None, 1, own):
            raise RequestError("Give `repetition_penalty` or `repeat_penalty`, not both.", "repeat_penalty")
        if window == 0 or penalties == _NO_PENALTIES:
            return _NO_PENALTIES
        largest = LARGEST_REPETITION_PENALTY
        return penalties | {
            "repetition_penalty": _clamp(penalties["repetition_penalty"], 1 / largest, largest),
            "penalty_window": self._context_length if window == -1 else window or 0,
        }

    def _max_tokens(self, options: Options) -> int:
        limit = options.max_tokens
        for field, count in (("max_tokens", limit or 0), ("min_tokens", options.min_tokens)):
            if count > self._context_length:
                raise ContextLengthError.of(self._context_length, f"`{field}` is {count}. Ask for fewer.", field)
        if limit is None:
            limit = max(self._defaults.max_tokens or self._context_length, options.min_tokens)
        if options.min_tokens > limit:
            raise RequestError(f"`min_tokens` is {options.min_tokens}, but `max_tokens` only {limit}.", "min_tokens")
        return min(limit, self._defaults.max_tokens_cap or limit)

    def _bad_words(self, words: list[str]) -> list[list[int]]:
        """Tokenizes each word with and without a leading space, since its tokens differ."""
        spellings = {space + (word.lstrip(" ") or word) for word in words for space in ("", " ")}
        encoded = {tuple(self._tokenizer.encode(s, add_special_tokens=False, field="bad_words")) for s in spellings}
        return [check_token_ids(tokens, self._vocabulary_size, "bad_words") for tokens in sorted(encoded) if tokens]


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
