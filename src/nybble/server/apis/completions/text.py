"""`/v1/completions`."""

from itertools import accumulate
from typing import Any

from nybble.core.errors import RequestError
from nybble.core.messages import TokenLogprobs
from nybble.frontend.admission import Reserve
from nybble.frontend.checks import checked
from nybble.frontend.choice import Delta
from nybble.frontend.detokenizer import Detokenizer
from nybble.frontend.logprobs import clamp
from nybble.frontend.prompts import Prompt
from nybble.frontend.tokenizer import check_characters
from nybble.server.apis.completions.bodies import GenerationBody
from nybble.server.apis.completions.envelope import OpenAIExchange
from nybble.server.apis.completions.formats import FORMAT_FIELDS
from nybble.server.apis.dialects import GENERATION
from nybble.server.apis.fields import renaming
from nybble.server.apis.tables import reading, table
from nybble.server.http.wire import Json
from nybble.server.service import Service

MAX_CHOICES = 2048


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True

    def prompts(self) -> list[Prompt]:
        is_one = isinstance(self.prompt, str) or set(map(type, self.prompt)) <= {int}
        contents: list[Any] = [self.prompt] if is_one else list(self.prompt)
        if int in map(type, contents):
            raise RequestError("`prompt` must be text, token ids, or a list of either.", "prompt")
        if len(contents) * self.n > MAX_CHOICES:
            raise RequestError(
                f"`prompt` has {len(contents):,} prompts and `n` is {self.n}, but the limit is {MAX_CHOICES:,} choices "
                "a request. Split it.",
                "prompt",
            )
        if not is_one:  # Each alone may fit the context, and still all take a minute to tokenize.
            check_characters(sum(len(content) for content in contents if isinstance(content, str)), "prompt")
        return [Prompt(content, self.add_special_tokens) for content in contents]


COMPLETION_FIELDS = table(CompletionBody, GENERATION, FORMAT_FIELDS)


class Completion(OpenAIExchange):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, reserve: Reserve, given: Json) -> None:
        with reading(given, COMPLETION_FIELDS) as values:
            body = checked(values, CompletionBody)
            frontend = service.frontend
            self._top_count = frontend.logprob_count(body.logprobs, "logprobs")
            prompt_logprobs = body.prompt_logprobs
            if body.echo and self._top_count is not None:
                prompt_logprobs = max(self._top_count, frontend.logprob_count(prompt_logprobs, "prompt_logprobs") or 0)
            limit, max_tokens = body.limit(max(frontend.completion_tokens, body.min_tokens))
            options = body.options(max_tokens=max_tokens, logprobs=body.logprobs, prompt_logprobs=prompt_logprobs)
            with renaming({"structured_outputs": body.one_format()[0], "max_tokens": limit}):
                super().__init__(service, body, service.admit(body.prompts(), options, reserve))
        self._offsets: dict[int, _Offsets] = {}

    def _content(self, delta: Delta) -> Json:
        echoed_text, echoed_ids = "", []
        if self._body.echo and delta.is_first:
            choice = self.choices[delta.index]
            echoed_ids = choice.request.prompt
            echoed_text = choice.prompt_text or self._tokenizer.decode(echoed_ids)
        logprobs = None if self._top_count is None else self._logprobs(delta, echoed_text, echoed_ids)
        return {"text": echoed_text + delta.text, "logprobs": logprobs, **self._about_the_prompt(delta)}

    def _logprobs(self, delta: Delta, echoed_text: str, echoed_ids: list[int]) -> Json:
        if delta.is_first:
            detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=self._body.skip_special_tokens)
            self._offsets[delta.index] = _Offsets(detokenizer, len(echoed_text))
        tokens = echoed_ids + delta.token_ids
        scores = [*([None, *delta.prompt_logprobs] if echoed_ids else []), *delta.logprobs]
        return {
            "tokens": [self._token_name(token) for token in tokens],
            "token_logprobs": [score and clamp(score.logprob) for score in scores],
            "top_logprobs": [score and self._top(token, score) for token, score in zip(tokens, scores, strict=True)],
            "text_offset": self._echo_offsets(echoed_text, echoed_ids) + self._offsets[delta.index].of(delta.token_ids),
        }

    def _top(self, token: int, score: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens, or all that `logprob_token_ids` names; and, as OpenAI has it, the chosen one."""
        count = None if score.top_ranks else self._top_count
        likeliest = list(zip(score.top_ids, score.top_logprobs, strict=True))[:count]
        return {self._token_name(id): clamp(logprob) for id, logprob in [*likeliest, (token, score.logprob)]}

    def _echo_offsets(self, text: str, token_ids: list[int]) -> list[int]:
        """Counted back from the text's end, since tokenizing may have put a start token or a space before it."""
        offsets = _Offsets(Detokenizer(self._tokenizer, skip_special_tokens=False), 0)
        starts = offsets.of(token_ids)
        return [max(0, start - offsets.end + len(text)) for start in starts]


class _Offsets:
    """Where each token of a text starts, in characters."""

    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer = detokenizer
        self.end = start

    def of(self, token_ids: list[int]) -> list[int]:
        *starts, self.end = accumulate((len(self._detokenizer.add(token)) for token in token_ids), initial=self.end)
        return starts
