"""The parameters that a caller may give, with the range of each, and `checked`, which validates any such record.

The HTTP bodies, `SamplingParams` and `PoolingParams` all extend `Options` or `PoolingOptions`.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, inspect
from msgspec.structs import asdict

from nybble.core.errors import RequestError
from nybble.core.pooling import ActivationSwitch

INT32_MAX = 2**31 - 1
COMPLETION_TOKENS = 16  # OpenAI's and vLLM's default length for a plain completion.

# Every float has bounds, since they are what refuses NaN and infinity.
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TokenCount = Annotated[int, Meta(ge=0, le=INT32_MAX)]
CountOrAll = Annotated[int, Meta(ge=-1, le=INT32_MAX)]
Phrase = Annotated[str, Meta(min_length=1, max_length=1024)]
Priority = Annotated[int, Meta(ge=-INT32_MAX, le=INT32_MAX)]
CacheSalt = Annotated[str, Meta(max_length=1024)]
PoolingTask = Literal["embed", "token_embed", "classify", "score"]

Record = TypeVar("Record", bound=Struct)
_JSON_TYPES = {int, float, str, list, dict}


class StructuredOutputsParams(Struct, kw_only=True, forbid_unknown_fields=True):
    """The format that the answer must have. Exactly one of the first six fields is given."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None


GuidedDecodingParams = StructuredOutputsParams


class RepetitionDetectionParams(Struct, forbid_unknown_fields=True):
    """Ends a choice whose last tokens are one pattern, `min_count` times in a row."""

    max_pattern_size: TokenCount = 0  # 0 is off.
    min_pattern_size: TokenCount = 0
    min_count: TokenCount = 0

    def __post_init__(self) -> None:
        if self.min_pattern_size > self.max_pattern_size:
            raise RequestError("min_pattern_size must be at most max_pattern_size", "repetition_detection")
        if self.max_pattern_size and self.min_count < 2:
            raise RequestError("min_count must be at least 2, unless max_pattern_size is 0", "repetition_detection")


class Options(Struct, kw_only=True):
    """The parameters of a generation. A sampling field that is None takes the model's default, or else is off."""

    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Positive | None = None
    repeat_penalty: Positive | None = None  # llama.cpp's repetition penalty, which counts only the last tokens.
    repeat_last_n: CountOrAll | None = None  # How many tokens llama.cpp's penalties count.
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[int, Finite] = {}
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[Phrase], Meta(max_length=1024)] = []
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: CountOrAll | None = None

    max_tokens: TokenCount | None = None
    min_tokens: TokenCount = 0
    stop: Phrase | Annotated[list[Phrase], Meta(max_length=64)] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    repetition_detection: RepetitionDetectionParams | None = None

    logprobs: CountOrAll | None = None
    logprob_token_ids: Annotated[list[int], Meta(max_length=256)] = []
    prompt_logprobs: CountOrAll | None = None
    detokenize: bool = True
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # No effect, as in vLLM with a fast tokenizer: none are ever added.

    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] = "left"  # The end that is cut off.
    priority: Priority = 0
    cache_salt: CacheSalt = ""

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def to_options(self, **changes: object) -> "Options":
        """Returns a validated `Options` with these values, without any field that a subclass added."""
        return checked(asdict(self) | changes, Options)


class SamplingParams(Options, kw_only=True):
    """The options of `LLM.generate` and `LLM.chat`. `max_tokens=None` allows the rest of the context."""

    max_tokens: TokenCount | None = COMPLETION_TOKENS
    guided_decoding: StructuredOutputsParams | None = None  # The older name of `structured_outputs`.

    def __post_init__(self) -> None:
        if self.guided_decoding is not None:
            if self.structured_outputs not in (None, self.guided_decoding):
                raise RequestError("Give `structured_outputs` or `guided_decoding`, not both.", "guided_decoding")
            self.structured_outputs = self.guided_decoding
        self.to_options()  # A bad value fails on the line that wrote it.


class PoolingOptions(ActivationSwitch, kw_only=True):
    """The parameters of an embedding, a classification or a score. A field that is None takes the model's default."""

    task: PoolingTask | None = None
    dimensions: Annotated[int, Meta(ge=1, le=INT32_MAX)] | None = None

    instruction: str | None = None  # For a reranker whose prompt has a place for one.
    prompt_name: str | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] = "right"

    priority: Priority = 0
    cache_salt: CacheSalt = ""

    def to_options(self, **changes: object) -> "PoolingOptions":
        """Returns a validated copy, with those of `changes` that are not None."""
        given = {name: value for name, value in changes.items() if value is not None}
        return checked(asdict(self) | given, PoolingOptions)


class PoolingParams(PoolingOptions, kw_only=True):
    """The options of `LLM.embed`, `classify`, `score` and `encode`."""

    def __post_init__(self) -> None:
        self.to_options()  # A bad value fails on the line that wrote it.


def checked(values: Mapping[str, Any], kind: type[Record]) -> Record:
    """Converts loose values to a typed record, or raises a RequestError that names the field at fault.

    None counts as unset, and names that `kind` does not have are ignored.
    """
    given = {name: _to_builtins(values[name]) for name in kind.__struct_fields__ if values.get(name) is not None}
    for name, value in given.items():
        _check_encodable(name, value)
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _request_error(str(error), kind) from None


def _to_builtins(value: Any) -> Any:
    """Converts NumPy's numbers and arrays to Python's, and a whole float such as 5.0 to an int."""
    if isinstance(value, Struct):  # Nothing checked its fields when it was made.
        value = asdict(value)
    value = _from_numpy(value)
    if isinstance(value, list | tuple):  # Checking the set of types first is quick for a list of millions.
        return list(value if set(map(type, value)) <= _JSON_TYPES else map(_from_numpy, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _from_numpy(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _check_encodable(name: str, value: Any) -> None:
    """Refuses a lone surrogate, which Python allows in a string but no tokenizer, pipe or reply can carry."""
    try:
        msgspec.json.encode(value, enc_hook=repr)
    except UnicodeEncodeError:
        raise RequestError(f"Invalid `{name}`: it holds a lone surrogate. Send valid Unicode.", name) from None
    except RecursionError:
        raise RequestError(f"Invalid `{name}`: it is nested too deeply.", name) from None


def _request_error(message: str, kind: type) -> RequestError:
    """Rewords msgspec's error, which has the path of the bad value only in its text. Only the wording depends on it."""
    if found := re.fullmatch(r"(?P<problem>.*) - at .*`\$\.(?P<path>(?P<field>\w+).*)`", message, re.DOTALL):
        problem, path = found["problem"], found["path"]
        if problem.startswith(("Invalid enum value", "Invalid value")):
            choices = dict.fromkeys(
                map(str, _literal_values(inspect.type_info(kind), re.findall(r"[A-Za-z_]\w*", path)))
            )
            problem += f". Choose from: {', '.join(choices)}" if choices else ""
        return RequestError(f"Invalid `{path}`: {problem}.", found["field"])
    if found := re.fullmatch(r"Object missing required field `(\w+)`", message):
        return RequestError(f"`{found[1]}` is required.", found[1])
    return RequestError(message)


def _literal_values(node: inspect.Type, names: list[str]) -> Iterator[object]:
    """Yields the literal values that are allowed at a path of fields."""
    match node:
        case inspect.Metadata(type=inner) | inspect.CollectionType(item_type=inner):
            yield from _literal_values(inner, names)
        case inspect.UnionType():
            for each in node.types:
                yield from _literal_values(each, names)
        case inspect.StructType() if names == [node.tag_field]:
            yield node.tag
        case inspect.StructType():
            for field in node.fields:
                if names[:1] == [field.encode_name]:
                    yield from _literal_values(field.type, names[1:])
        case inspect.LiteralType() if not names:
            yield from node.values
