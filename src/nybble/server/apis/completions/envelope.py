"""The outside of an OpenAI reply, which chat and completions share: its id, its choices and its usage."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable
from typing import ClassVar

from nybble.core.errors import NybbleError
from nybble.frontend.choice import Choice, Delta
from nybble.frontend.logprobs import by_prompt_position
from nybble.server.apis.completions.bodies import GenerationBody
from nybble.server.apis.completions.fanout import check_fanout
from nybble.server.http.errors import error_body
from nybble.server.http.wire import Json, event
from nybble.server.service import Service


class OpenAIExchange(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: GenerationBody, choices: list[Choice]) -> None:
        check_fanout(choices)
        self.choices = choices
        self.is_streamed = body.stream
        self._body = body
        self._tokenizer = service.frontend.tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.name,
        }
        self._prompt_tokens = sum(len(choice.request.prompt) for choice in choices if choice.leads_its_prompt)
        self._cached_tokens = self._completion_tokens = 0

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """A choice's text and logprobs."""

    def _shared_content(self, delta: Delta) -> Json:
        """What the API puts beside the choices."""
        return {}

    def whole(self, results: list[Delta]) -> Json:
        return self._spell(results) | {"usage": self._usage()}

    def stream(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        return chunks_then_done(deltas, self._chunk, self._closing_chunks)

    def _chunk(self, delta: Delta) -> Json:
        chunk = self._spell([delta])
        wanted = self._body.stream_options
        if wanted.include_usage:
            chunk["usage"] = self._usage() if wanted.continuous_usage_stats else None
        return chunk

    def _closing_chunks(self) -> list[Json]:
        if not self._body.stream_options.include_usage:
            return []
        return [self._head | {"choices": [], "usage": self._usage()}]

    def _spell(self, deltas: list[Delta]) -> Json:
        return {**self._head, "choices": [self._choice(delta) for delta in deltas], **self._shared_content(deltas[0])}

    def _choice(self, delta: Delta) -> Json:
        self._completion_tokens += len(delta.token_ids)
        if delta.is_first and self.choices[delta.index].leads_its_prompt:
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
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _about_the_prompt(self, delta: Delta) -> Json:
        about: Json = {}
        prompt = self.choices[delta.index].request.prompt
        if delta.is_first and self._body.return_token_ids:
            about["prompt_token_ids"] = prompt
        if delta.is_first and self._body.return_prompt_text:
            about["prompt_text"] = self.choices[delta.index].prompt_text or self._tokenizer.decode(prompt)
        if delta.is_first and self._body.prompt_logprobs is not None:
            about["prompt_logprobs"] = by_prompt_position(prompt, delta.prompt_logprobs, self._tokenizer)
        return about

    def _token_name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._body.return_tokens_as_token_ids else self._tokenizer.token_text(token_id)


async def chunks_then_done(
    deltas: AsyncIterator[Delta], chunk: Callable[[Delta], Json], closing: Callable[[], Iterable[Json]] = list
) -> AsyncIterator[bytes]:
    """The stream of OpenAI's completions, which LMDeploy's has the form of too."""
    try:
        async for delta in deltas:
            yield event(chunk(delta))
        last = closing()
    except NybbleError as error:
        last = [error_body(error)]
    yield b"".join(map(event, last)) + b"data: [DONE]\n\n"
