"""The messages, tools and template variables of a chat request."""

from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta, Struct

from nybble.core.errors import RequestError
from nybble.core.thinking import Thinking
from nybble.frontend.json_limits import json_length
from nybble.frontend.media.attachment import Attachment
from nybble.frontend.media.parts import KINDS, Part
from nybble.frontend.tokenizer import check_characters
from nybble.frontend.tools.toolbox import Toolbox, ToolChoice, make_toolbox

_TEXTS = ("text", "input_text", "output_text", "refusal")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")


class Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct, kw_only=True):
    id: str | None = None
    type: str = "function"
    function: Function


class _Chunk(Struct):
    text: str = ""  # A citation has none.


class _SignedThought(Struct):
    """An Anthropic thinking block, as gateways such as claude-code-router put it in a chat."""

    content: str | None = None


class ContentPart(Part):
    """A part that may also be a refusal or a thought."""

    refusal: str | None = None
    thinking: str | list[_Chunk] | None = None  # Text for vLLM and Anthropic, and chunks of it for Mistral.
    reasoning: str | None = None
    summary: list[_Chunk] | None = None  # LangChain keeps a thought as the Responses API gave it.
    closed: bool | None = None  # False in a thought that is to be continued.

    @property
    def words(self) -> str:
        if self.type in _THOUGHTS:
            thought = self.thinking or self.reasoning or self.text or self.summary or ""
            return thought if isinstance(thought, str) else "".join(chunk.text for chunk in thought)
        if self.type not in _TEXTS:
            raise RequestError(
                f"Content parts of type {self.type!r:.100} are not supported: send text, image_url or video_url.",
                "messages",
            )
        key = "refusal" if self.type == "refusal" else "text"
        if (words := getattr(self, key)) is None:
            raise RequestError(f"A content part of type {self.type!r} has no `{key}`.", "messages")
        return str(words)


class Message(Struct):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Function | None = None  # OpenAI's older spelling of one call.
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | _SignedThought | None = None

    @property
    def parts(self) -> list[Part]:
        """Texts, images and videos. The assistant's thoughts are not among them, and anyone else's are text."""
        if not isinstance(self.content, list):
            return [Part("text", self.text)]
        said = (part for part in self.content if part.type not in _THOUGHTS or self.role != "assistant")
        parts = [part if part.type in KINDS else Part("text", part.words) for part in said]
        return [*parts, Part("text", self.refusal)] if self.refusal else parts

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text or "" for part in self.parts if part.type == "text")
        if self.content is None and self.role not in ("assistant", "function"):
            raise RequestError(f"A message from {self.role!r:.100} has no `content`.", "messages")
        return "\n".join(filter(None, (self.content, self.refusal))) if self.refusal else self.content or ""

    def text_with_examples(self, marks: Thinking) -> str:
        """Mistral's system prompts show how to think by a thinking part in the middle of a sentence."""
        if self.role == "assistant" or not self._thoughts:
            return self.text
        return "".join(
            marks.opening + part.words + marks.closing if part.type in _THOUGHTS else part.words
            for part in self._listed
        )

    @property
    def thought(self) -> str:
        thinking = self.thinking.content if isinstance(self.thinking, _SignedThought) else self.thinking
        if beside := self.reasoning or self.reasoning_content or thinking:
            return beside
        return "\n".join(filter(None, (part.words for part in self._thoughts))) if self.role == "assistant" else ""

    @property
    def ends_in_open_thought(self) -> bool:
        return any(part.closed is False for part in self._listed[-1:])

    @property
    def calls(self) -> list[ToolCall]:
        older = self.function_call  # Some clients send an empty one with every message.
        return self.tool_calls or ([ToolCall(function=older)] if older and older.name else [])

    @property
    def _listed(self) -> list[ContentPart]:
        return self.content if isinstance(self.content, list) else []

    @property
    def _thoughts(self) -> list[ContentPart]:
        return [part for part in self._listed if part.type in _THOUGHTS]


class Conversation(Struct, kw_only=True, dict=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=2**16)]
    tools: list[dict[str, Any]] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    documents: list[dict[str, Any]] = []
    add_generation_prompt: bool | None = None  # Unset, it is true unless the last message is to be continued.
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None  # This and the next are template variables too.
    reasoning_effort: str | None = None
    mm_processor_kwargs: dict[str, Any] = {}

    @cached_property
    def toolbox(self) -> Toolbox | None:
        return make_toolbox(self.tools, self.tool_choice, parallel=self.parallel_tool_calls)

    def check_size(self) -> None:
        """Of the JSON that a template is to write out, which costs far more than text does."""
        calls = (call for message in self.messages for call in message.calls)
        check_characters(sum(json_length(call.function.arguments) for call in calls), "messages")
        for field in "tools", "documents", "chat_template_kwargs":
            check_characters(json_length(getattr(self, field)), field)

    def attachments(self, *, trusted: bool) -> list[Attachment]:
        return [
            part.attachment(f"messages[{turn}].content[{place}]", trusted=trusted)
            for turn, message in enumerate(self.messages)
            if isinstance(message.content, list)
            for place, part in enumerate(message.content)
            if part.type in KINDS
        ]
