"""What OpenAI's two generation APIs share: the fields of their bodies."""

from typing import Annotated

from msgspec import Meta, Struct, field

from nybble.core.errors import RequestError
from nybble.frontend.options import CountOrAll, Options
from nybble.server.apis.completions.formats import FormatFields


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
    # For llama.cpp these three are one field, and -1 sets no limit.
    max_tokens: CountOrAll | None = None
    max_completion_tokens: CountOrAll | None = None
    n_predict: CountOrAll | None = None

    def limit(self, default: int | None = None) -> tuple[str, int | None]:
        """The field that limits the output, and its limit. None leaves that to the model's config and the context."""
        counts = {name: getattr(self, name) for name in ("n_predict", "max_completion_tokens", "max_tokens")}
        limits = ((name, count) for name, count in counts.items() if count not in (None, -1))
        return next(limits, ("max_tokens", None if -1 in counts.values() else default))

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
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            structured_outputs=self.one_format()[1],
        )
