"""A conversation, and the template that turns it into the model's prompt."""

import inspect
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import jinja2
import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from nybble.checkpoint.config import read_json
from nybble.core.errors import RequestError, StartupError
from nybble.core.settings import Settings
from nybble.frontend.media.attachment import Attachment
from nybble.frontend.media.parts import KINDS, Part
from nybble.frontend.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct, kw_only=True):
    id: str | None = None
    type: str = "function"
    function: Function


class Message(Struct, omit_defaults=True):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @property
    def parts(self) -> list[Part]:
        if self.content is None and self.role != "assistant":
            raise RequestError(f"A message from {self.role!r} has no `content`.", "messages")
        if not isinstance(self.content, list):
            return [Part("text", self.content or "")]
        for part in self.content:
            if part.type != "text" and part.type not in KINDS:
                raise RequestError(
                    f"Content parts of type {part.type!r:.100} are not supported: send text, image_url or video_url.",
                    "messages",
                )
            if part.type == "text" and part.text is None:
                raise RequestError("A content part of type 'text' has no `text`.", "messages")
        return self.content

    @property
    def text(self) -> str:
        return "\n".join(part.text or "" for part in self.parts if part.type == "text")


class Conversation(Struct, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=2**16)]
    tools: list[dict[str, Any]] = []
    documents: list[dict[str, Any]] = []
    add_generation_prompt: bool | None = None  # Unset, it is true unless the last message is to be continued.
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None  # This and the next are template variables too.
    reasoning_effort: str | None = None
    mm_processor_kwargs: dict[str, Any] = {}

    def attachments(self, *, trusted: bool) -> list[Attachment]:
        return [
            part.attachment(f"messages[{turn}].content[{place}]", trusted=trusted)
            for turn, message in enumerate(self.messages)
            for place, part in enumerate(message.parts)
            if part.type != "text"
        ]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None, settings: Settings) -> None:
        """With no `source`, the tokenizer's own template is used."""
        self._tokenizer = tokenizer
        self._source = source
        self._variables = settings.default_chat_template_kwargs
        self._content_format = settings.chat_template_content_format
        self._needs_parts = lru_cache(maxsize=8)(self._drops_plain_text)

    def render(
        self, conversation: Conversation, source: str | None = None, marks: Mapping[str, str] | None = None
    ) -> str:
        """Where the template itself would write a key of `marks`, it writes the value. The messages' text is left."""
        pretrained = self._tokenizer.require("messages")
        source = source or self._source
        if not (source or pretrained.chat_template):
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or start with --chat-template.", "messages"
            )
        if conversation.add_generation_prompt and conversation.continue_final_message:
            raise RequestError(
                "`add_generation_prompt` and `continue_final_message` cannot both be true.", "continue_final_message"
            )
        source = source or pretrained.chat_template
        if isinstance(source, dict):  # Named templates.
            source = source.get("tool_use" if conversation.tools and "tool_use" in source else "default", "")
        for placeholder, mark in (marks or {}).items():
            source = source.replace(placeholder, mark)
        needs_parts = self._needs_parts(source) if self._content_format == "auto" else self._content_format == "openai"
        messages = [_for_template(message, "developer" in source, needs_parts) for message in conversation.messages]
        variables = self._variables_for(conversation, pretrained)
        opens_a_reply = conversation.add_generation_prompt is not False and not conversation.continue_final_message
        try:
            text: str = pretrained.apply_chat_template(
                messages,
                tools=conversation.tools or None,
                documents=conversation.documents or None,
                chat_template=source,
                add_generation_prompt=opens_a_reply,
                continue_final_message=conversation.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and odd messages can make it raise anything.
            cause = error.message if isinstance(error, jinja2.TemplateError) else type(error).__name__
            raise RequestError(f"The chat template cannot render these messages: {cause}", "messages") from error
        return text

    def _drops_plain_text(self, source: str) -> bool:
        """Some vision models' templates loop over the content, and so find no text in a string."""

        def shows(content: object) -> bool:
            with suppress(Exception):  # If the template cannot render at all, `render` says why.
                messages, pretrained = [{"role": "user", "content": content}], self._tokenizer.require("messages")
                return "a trial" in pretrained.apply_chat_template(messages, chat_template=source, tokenize=False)
            return False

        return not shows("a trial") and shows([{"type": "text", "text": "a trial"}])

    def _variables_for(self, conversation: Conversation, pretrained: Any) -> dict[str, Any]:
        named = {"enable_thinking": conversation.enable_thinking, "reasoning_effort": conversation.reasoning_effort}
        variables = self._variables | {name: value for name, value in named.items() if value is not None}
        variables |= conversation.chat_template_kwargs
        # transformers takes variables beside its own arguments, one of which is the template itself.
        if reserved := variables.keys() & {"messages", *inspect.signature(pretrained.apply_chat_template).parameters}:
            raise RequestError(f"`chat_template_kwargs` cannot set `{min(reserved)}`.", "chat_template_kwargs")
        return variables


def _for_template(message: Message, knows_developer: bool, needs_parts: bool) -> dict[str, Any]:
    plain: dict[str, Any] = msgspec.to_builtins(replace(message, content=None)) | {"content": message.text}
    if any(part.type != "text" for part in message.parts):
        plain["content"] = [
            {"type": "text", "text": part.text} if part.type == "text" else {"type": KINDS[part.type]}
            for part in message.parts
        ]
    elif needs_parts:
        plain["content"] = [{"type": "text", "text": message.text}]
    if message.role == "developer" and not knows_developer:
        plain["role"] = "system"
    for call in plain.get("tool_calls", []):
        # OpenAI's arguments are JSON text, but templates expect the object.
        if isinstance(arguments := call["function"]["arguments"] or "{}", str):
            with suppress(msgspec.DecodeError, RecursionError):
                call["function"]["arguments"] = msgspec.json.decode(arguments)
    return plain


def is_template(source: str) -> bool:
    """Any text is valid Jinja, so a name, a path or a JSON file would silently become the whole prompt."""
    return bool(re.search(r"\{[{%]", source)) and "messages" in source and not re.match(r'\s*\{\s*"', source)


def _processors_template(folder: Path) -> str | None:
    """A vision model's tokenizer may hold a template for text alone. The tokenizer reads chat_template.jinja itself."""
    if (folder / "chat_template.jinja").exists() or not (folder / "chat_template.json").exists():
        return None
    source = read_json(folder / "chat_template.json").get("chat_template")
    return source if isinstance(source, str) else None


def load_chat_template(settings: Settings, tokenizer: Tokenizer, folder: Path) -> ChatTemplate:
    source = settings.chat_template
    if source is not None and "{{" not in source and "{%" not in source:
        try:
            source = Path(source).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise StartupError(f"--chat-template takes Jinja text or a readable file of it: {error}") from None
    if source is not None and not is_template(source):
        raise StartupError(
            "--chat-template is not a Jinja template of `messages`. Give the template itself, not its name or JSON."
        )
    template = ChatTemplate(tokenizer, source or _processors_template(folder), settings)
    try:
        template.render(Conversation(messages=[Message("user", "Hello")]))  # Compiles it before the first request.
    except RequestError as error:
        # A sound template may refuse this conversation, and a model may have none. Only a bad flag stops the start.
        if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
            if source is not None:
                raise StartupError(f"--chat-template is not valid Jinja: {cause.message}") from None
            log.warning("The model's chat template is not valid Jinja (%s). To chat, give --chat-template.", cause)
        if error.field == "chat_template_kwargs":
            raise StartupError(f"Invalid --default-chat-template-kwargs: {error}") from None
    return template
