"""What OpenAI's chat completions and completions share: the fields of a body, and the frame of a reply."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct, field

from nybble.compat import request_fields
from nybble.compat.field_rules import Table, Unsupported, field_error, no_effect, renamed_in_errors, table
from nybble.core.errors import RequestError
from nybble.frontend.output_processor import Choice, Delta
from nybble.frontend.outputs import prompt_logprob_dicts
from nybble.frontend.params import CountOrAll, Options, StructuredOutputsParams
from nybble.server.apis.base import STREAM_END, Serializer
from nybble.server.engine_client import RequestContext
from nybble.server.wire import Json, sse_event

MAX_TOKEN_IDS = 2**23
MAX_PROMPT_LOGPROBS = 2**22

_OPENAI = table(
    no_effect("verbosity prediction"),
    {
        "stream_options": no_effect("include_obfuscation"),
        "functions": Unsupported([], remedy="Send them as `tools`."),
        "function_call": Unsupported("none", "auto", remedy="Use `tool_choice`."),
        "suffix": Unsupported(""),
        "modalities": Unsupported(["text"]),
        **dict.fromkeys(("audio", "web_search_options", "moderation"), Unsupported()),
    },
)
GENERATION_FIELDS = table(Options, _OPENAI, request_fields.GENERATION)
# An answer is always held to its schema, and the model is not shown it.
FORMAT_FIELDS: Table = {
    "response_format": table(
        {"json_schema": no_effect("name description strict")},
        {"format": Unsupported(remedy="Give a structural tag as `structures` and `triggers`.")},
    )
}


class _NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    """`response_format`, as OpenAI, vLLM, LMDeploy and llama.cpp have it."""

    type: Literal["text", "json_object", "json_schema", "regex_schema", "structural_tag"]
    json_schema: _NamedSchema | None = None
    schema: dict[str, Any] | None = None  # Where llama.cpp takes it.
    regex_schema: str | None = None
    structures: Any = None
    triggers: Any = None

    def as_params(self) -> StructuredOutputsParams | None:
        match self.type:
            case "text":
                return None
            case "structural_tag":
                return StructuredOutputsParams(
                    structural_tag={"structures": self.structures, "triggers": self.triggers}
                )
            case "json_schema" if self.json_schema and self.json_schema.schema is not None:
                return StructuredOutputsParams(json=self.json_schema.schema)
            case "json_object" | "json_schema" if self.schema:
                return StructuredOutputsParams(json=self.schema)
            case "json_object":
                return StructuredOutputsParams(json_object=True)
            case "regex_schema" if self.regex_schema is not None:
                return StructuredOutputsParams(regex=self.regex_schema)
        needed = "json_schema.schema" if self.type == "json_schema" else self.type
        raise RequestError(f"A `response_format` of type {self.type} needs `{needed}`.", "response_format")


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Options, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    echo: bool = False
    return_token_ids: bool = False
    return_prompt_text: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: Annotated[str, Meta(max_length=256)] = ""
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    guided_whitespace_pattern: str | None = None
    # For llama.cpp these three are one field, and -1 sets no limit.
    max_tokens: CountOrAll | None = None
    max_completion_tokens: CountOrAll | None = None
    n_predict: CountOrAll | None = None

    def make_choices(
        self,
        preprocess: Callable[[Options], list[Choice]],
        *,
        logprobs: int | None,
        prompt_logprobs: int | None,
        default_max_tokens: int | None = None,
    ) -> list[Choice]:
        """Calls `preprocess` on this body's options. The keywords are what the two APIs say in different ways."""
        limit_field, max_tokens = self._max_tokens(default_max_tokens)
        format_field, structured_outputs = self._structured_outputs()
        if self.best_of not in (None, self.n):
            raise RequestError("This server does not support a `best_of` other than `n`. Leave it out.", "best_of")
        if self.logprob_token_ids and logprobs is None:
            raise field_error("logprob_token_ids", "needs `logprobs` to be set.")
        if self.logprob_token_ids and max_tokens == 0:
            raise field_error("logprob_token_ids", "is for the output, so `max_tokens` cannot be 0.")
        if max_tokens == 0 and not self.echo and prompt_logprobs is None:
            raise field_error("max_tokens", "must be at least 1, unless `echo` or `prompt_logprobs` is set.")
        options = self.to_options(
            max_tokens=max_tokens,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            structured_outputs=structured_outputs,
        )
        with renamed_in_errors({"structured_outputs": format_field, "max_tokens": limit_field}):
            choices = preprocess(options)
        _check_fan_out(choices)
        return choices

    def _max_tokens(self, default: int | None) -> tuple[str, int | None]:
        """The field that limits the output, and its limit. None leaves that to the model's config and the context."""
        counts = {name: getattr(self, name) for name in ("n_predict", "max_completion_tokens", "max_tokens")}
        limits = ((name, count) for name, count in counts.items() if count not in (None, -1))
        return next(limits, ("max_tokens", None if -1 in counts.values() else default))

    def _structured_outputs(self) -> tuple[str, StructuredOutputsParams | None]:
        """The field that constrains the output, and its constraint."""
        name, asked = "response_format", self.response_format.as_params() if self.response_format else None
        if (own := self.structured_outputs) and own != StructuredOutputsParams():
            if asked and not (asked.json_object and own.json is not None):  # A schema may say which object.
                raise RequestError("Give `response_format` or `structured_outputs`, not both.", "structured_outputs")
            name, asked = "structured_outputs", own
        if asked is not None and self.guided_whitespace_pattern is not None:
            asked = msgspec.structs.replace(asked, whitespace_pattern=self.guided_whitespace_pattern)
        return name, asked


def _check_fan_out(choices: Sequence[Choice]) -> None:
    """Bounds what a small body multiplies into, since each choice takes a copy of its prompt and options."""
    sampling, prompt_tokens = choices[0].request.sampling, sum(len(choice.request.prompt) for choice in choices)
    lists = sampling.logit_bias, sampling.allowed_token_ids or (), sampling.stop_token_ids, *sampling.bad_words
    if (count := prompt_tokens + len(choices) * sum(map(len, lists))) > MAX_TOKEN_IDS:
        field = "n" if choices[0].options.n > 1 else "prompt"
        raise RequestError(
            f"`{field}` makes {len(choices)} choices, whose prompts and options have {count:,} token ids in all; "
            f"the limit is {MAX_TOKEN_IDS:,}. Split the request.",
            field,
        )
    per_token = 0 if sampling.prompt_logprobs is None else 1 + sampling.prompt_logprobs
    if (count := prompt_tokens * per_token) > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"`prompt_logprobs`, or `logprobs` with `echo`, asks for {count:,} entries over all choices; "
            f"the limit is {MAX_PROMPT_LOGPROBS:,}. Ask for fewer, or split the request.",
            "prompt_logprobs",
        )


class OpenAISerializer(Serializer):
    """Writes the frame of a chat completion or a completion: its id, its list of choices, and its usage."""

    id_prefix: ClassVar[str]
    full_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, context: RequestContext, body: GenerationBody, choices: list[Choice]) -> None:
        super().__init__(choices, is_streamed=body.stream)
        self._body, self._tokenizer = body, context.frontend.tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.full_object,
            "created": int(time.time()),
            "model": context.model_name,
        }
        self._prompt_tokens = sum(len(choice.request.prompt) for choice in choices if choice.is_first_of_prompt)
        self._cached_tokens = self._completion_tokens = self._thinking_tokens = 0

    def full(self, results: list[Delta]) -> Json:
        return self._frame(results) | {"usage": self._usage()}

    def chunk(self, delta: Delta) -> bytes:
        chunk, wanted = self._frame([delta]), self._body.stream_options
        if wanted.include_usage:
            chunk["usage"] = self._usage() if wanted.continuous_usage_stats else None
        return sse_event(chunk)

    def last_chunk(self) -> bytes:
        if not self._body.stream_options.include_usage:
            return STREAM_END
        return sse_event(self._head | {"choices": [], "usage": self._usage()}) + STREAM_END

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """A choice's text and logprobs."""

    def _frame(self, deltas: list[Delta]) -> Json:
        return {**self._head, "choices": [self._choice(delta) for delta in deltas]}

    def _choice(self, delta: Delta) -> Json:
        self._completion_tokens += len(delta.token_ids)
        self._thinking_tokens += delta.thinking_tokens
        if delta.is_first and self.choices[delta.index].is_first_of_prompt:
            self._cached_tokens += delta.cached_tokens
        choice = {
            "index": delta.index,
            **self._content(delta),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _usage(self) -> Json:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        thinking = {"completion_tokens_details": {"reasoning_tokens": self._thinking_tokens}}
        return usage | thinking if self._thinking_tokens else usage

    def _prompt_fields(self, delta: Delta) -> Json:
        about: Json = {}
        prompt = self.choices[delta.index].request.prompt
        if delta.is_first and self._body.return_token_ids:
            about["prompt_token_ids"] = prompt
        if delta.is_first and self._body.return_prompt_text:
            about["prompt_text"] = self.choices[delta.index].prompt_text or self._tokenizer.decode(prompt)
        if delta.is_first and self._body.prompt_logprobs is not None:
            about["prompt_logprobs"] = prompt_logprob_dicts(prompt, delta.prompt_logprobs, self._tokenizer)
        return about

    def _token_name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._body.return_tokens_as_token_ids else self._tokenizer.token_text(token_id)
