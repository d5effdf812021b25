"""What a caller may ask of a generation, with the range of each value. HTTP bodies and SamplingParams extend this."""

import sys
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from nybble.core.errors import RequestError
from nybble.frontend.checks import checked

INT32_MAX = 2**31 - 1
COMPLETION_TOKENS = 16  # OpenAI's and vLLM's default length for a plain completion.

# Every float has bounds, since they are what refuses NaN and infinity.
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TokenCount = Annotated[int, Meta(ge=0, le=INT32_MAX)]
CountOrAll = Annotated[int, Meta(ge=-1, le=INT32_MAX)]
Phrase = Annotated[str, Meta(min_length=1, max_length=1024)]


class StructuredOutputsParams(Struct, kw_only=True, forbid_unknown_fields=True):
    """What the answer must match: exactly one of the first six."""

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
    """A sampling field that is None takes the model's generation config, or else is off."""

    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Positive | None = None
    repeat_penalty: Positive | None = None  # llama.cpp's repetition penalty, which counts only the last so many tokens:
    repeat_last_n: CountOrAll | None = None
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
    priority: Annotated[int, Meta(ge=-INT32_MAX, le=INT32_MAX)] = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def to_options(self, **changes: object) -> "Options":
        """A checked copy of this class's own fields, whatever a subclass has added."""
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
