"""The messages so far, and one more turn."""

from typing import Any

from nybble.chat.screen import Screen
from nybble.chat.settings import ChatSettings
from nybble.client import Delta, Endpoint
from nybble.core.errors import NybbleError

Message = dict[str, Any]

REMEDIES = {404: "Check the URL and --model-name."}


class Conversation:
    def __init__(self, endpoint: Endpoint, settings: ChatSettings, screen: Screen, pictures: list[str]) -> None:
        self.model, self._endpoint, self._screen = endpoint.model, endpoint, screen
        self.system_prompt = settings.system_prompt
        self.turns: list[Message] = []
        self.pictures = pictures  # URLs, for the next message.
        names = "temperature", "top_p", "top_k", "max_tokens"
        self._sampling = {name: value for name in names if (value := getattr(settings, name)) is not None}

    def say(self, text: str) -> None:
        """What was shown of the answer is remembered, even if it was cut short.

        A message that got none is left out, since it would be refused again at every turn. Its pictures stay attached.
        """
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in self.pictures]
        question = {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}
        answer: list[str] = []
        try:
            finish_reason = self._stream(question, answer)
        finally:
            self._screen.end_passage()
            if said := "".join(answer):
                self.turns += [question, {"role": "assistant", "content": said}]
                self.pictures = []
        if finish_reason == "length":
            self._screen.note("(Cut off at --max-tokens, or at the end of the context.)")

    def _stream(self, question: Message, answer: list[str]) -> str:
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        fields, finish_reason = {"messages": [*system, *self.turns, question], **self._sampling}, None
        with self._endpoint.stream("/v1/chat/completions", fields) as events:
            for choice in (choice for event in events for choice in event.choices or []):
                delta, finish_reason = choice.delta or Delta(), choice.finish_reason or finish_reason
                if thought := delta.reasoning or delta.reasoning_content:
                    self._screen.write("thinking", thought)
                if delta.content:
                    answer.append(delta.content)
                    self._screen.write("answer", delta.content)
            if finish_reason is None:
                raise NybbleError("the stream ended before the answer was complete.")
        return finish_reason
