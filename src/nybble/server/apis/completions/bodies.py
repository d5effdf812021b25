"""What OpenAI's two generation APIs share: the fields of their bodies, and those that are refused."""

from typing import Annotated

from msgspec import Meta, Struct, field

from nybble.core.errors import RequestError
from nybble.frontend.options import Options, TokenCount
from nybble.server.apis.completions.formats import FormatFields
from nybble.server.apis.fields import Unsupported

# Ignoring these would give an answer that only looks right. Each is listed with the values that ask for nothing.
UNSUPPORTED: Unsupported = {
    "functions": [[]],
    "function_call": ["none", "auto"],
    "use_beam_search": [False],
    "logits_processors": [[]],
    "suffix": [""],
    "prompt_embeds": [],
    "input_ids": [],
    "chat_template": [],
    "modalities": [["text"]],
    "audio": [],
    "web_search_options": [],
    "multi_modal_data": [{}],
    "media_io_kwargs": [{}],
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(FormatFields, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    echo: bool = False
    return_token_ids: bool = False
    return_prompt_text: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: Annotated[str, Meta(max_length=256)] = ""
    best_of: int | None = None
    min_new_tokens: TokenCount = 0  # LMDeploy's name for min_tokens.

    def options(self, *, max_tokens: int | None, logprobs: int | None, prompt_logprobs: int | None) -> Options:
        """Each API has its own way to say these three."""
        if self.best_of not in (None, self.n):
            raise RequestError("This server does not support a `best_of` other than `n`. Leave it out.", "best_of")
        if self.logprob_token_ids and logprobs is None:
            raise RequestError("`logprob_token_ids` needs `logprobs` to be set.", "logprob_token_ids")
        if self.logprob_token_ids and max_tokens == 0:
            raise RequestError(
                "`logprob_token_ids` is for the output, so `max_tokens` cannot be 0.", "logprob_token_ids"
            )
        if max_tokens == 0 and not self.echo and prompt_logprobs is None:
            raise RequestError(
                "`max_tokens` must be at least 1, unless `echo` or `prompt_logprobs` is set.", "max_tokens"
            )
        return self.to_options(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens or self.min_new_tokens,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            structured_outputs=self.one_format()[1],
        )
