"""The template that turns a conversation into the model's prompt."""

import inspect
import logging
import re
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from nybble.checkpoint.config import read_json
from nybble.core.errors import RequestError, StartupError
from nybble.core.settings import Settings
from nybble.core.thinking import Thinking
from nybble.frontend import thinking
from nybble.frontend.conversation import Conversation, Message
from nybble.frontend.media.parts import KINDS
from nybble.frontend.rewrites import Rewriter, Setting, with_mentions_hidden, with_mentions_shown
from nybble.frontend.tokenizer import Tokenizer
from nybble.frontend.tools.families import HERMES, check_parser, find_syntax
from nybble.frontend.tools.json_values import to_json
from nybble.frontend.tools.syntax import Syntax
from nybble.frontend.tools.toolbox import Toolbox
from nybble.frontend.trials import (
    LONGEST_ROLE,
    MOST_ROLES,
    ROLES,
    USER,
    Tools,
    Trials,
    Turn,
    trial_of,
    with_instruction,
)

log = logging.getLogger(__name__)

_OTHER_NAMES = {"developer": "system", "function": "tool"}  # OpenAI's, for a template that does not know them.


@dataclass(frozen=True)
class Form:
    """What a prompt leads the model to write, beside plain text."""

    thinking: Thinking | None = None
    thinking_asked: bool | None = None  # What the template was told, if anything.
    toolbox: Toolbox | None = None
    syntax: Syntax | None = None  # Of its calls.
    begins_text: bool = False  # The reply is a message of its own, and continues no text.


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None, settings: Settings) -> None:
        """With no `source`, the tokenizer's own template is used."""
        self._tokenizer = tokenizer
        self._source = source
        self._variables = settings.default_chat_template_kwargs
        self._content_format = settings.chat_template_content_format
        self._tool_parser = settings.tool_call_parser
        check_parser(self._tool_parser)
        self._rewriter = lru_cache(maxsize=8)(self._make_rewriter)
        parser = settings.reasoning_parser or settings.structured_outputs_config.get("reasoning_parser")
        self.has_named_marks = bool(parser)
        own = source or (tokenizer.require("messages").chat_template if tokenizer.exists else "")
        self.thinking_marks = thinking.named_marks(str(parser)) if parser else thinking.detect_marks(str(own))

    def render(
        self, conversation: Conversation, source: str | None = None, marks: Mapping[str, str] | None = None
    ) -> str:
        """Where the template itself would write a key of `marks`, it writes the value. The messages' text is left."""
        pretrained, source = self._tokenizer.require("messages"), self._source_for(conversation, source)
        if conversation.add_generation_prompt and conversation.continue_final_message:
            raise RequestError(
                "`add_generation_prompt` and `continue_final_message` cannot both be true.", "continue_final_message"
            )
        if conversation.continue_final_message and conversation.messages[-1].ends_in_open_thought:
            raise RequestError(
                "A thinking part with `closed: false` cannot be continued. Send it as text, after its opening mark.",
                "messages",
            )
        conversation.check_size()
        variables, rewriter = self._variables_for(conversation), self._rewriter(source)
        trials, toolbox, tools = rewriter.trials, conversation.toolbox, conversation.tools
        roles = _roles_for(trials, conversation.messages)
        turns = [self._turn(message, roles[message.role]) for message in conversation.messages]
        if self.thinking_marks:
            turns = [with_mentions_hidden(turn, self.thinking_marks) for turn in turns]
        if conversation.documents and trials.drops_documents:
            turns = with_instruction(turns, "\n".join(["Documents:", *map(to_json, conversation.documents)]))
        if tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            turns, tools = rewriter.showing.adapt(turns, tools if toolbox else []), rewriter.showing.complete(tools)
        for placeholder, mark in (marks or {}).items():
            source = source.replace(placeholder, mark)
        continues = conversation.continue_final_message
        opens_a_reply = conversation.add_generation_prompt is not False and not continues
        setting = Setting(bool(tools), opens_a_reply, continues, tuple(marks or ()))

        def apply(tools: Tools, turns: list[Turn]) -> str:
            text: str = pretrained.apply_chat_template(
                trials.in_its_format(turns),
                tools=tools or trials.no_tools,
                documents=conversation.documents or None,
                chat_template=source,
                add_generation_prompt=opens_a_reply,
                continue_final_message=continues,
                tokenize=False,
                **variables,
            )
            return with_mentions_shown(text, self.thinking_marks) if self.thinking_marks else text

        try:
            with suppress(Exception):
                return rewriter.render(turns, setting, partial(apply, rewriter.speller.remembered(tools)))
            # It failed on what the trial left out: a tool's schema, or how often something is repeated.
            return rewriter.render(turns, setting, partial(apply, rewriter.speller.found(tools)), in_outline=False)
        except Exception as error:  # A template is a program, and odd messages can make it raise anything.
            place = traceback.extract_tb(error.__traceback__)[-1]  # The error's own text may quote the prompt.
            log.debug("The chat template failed: %s in %s, line %s", type(error).__name__, place.filename, place.lineno)
            is_refusal = type(error) is jinja2.TemplateError  # From `raise_exception`, in words meant for the user.
            cause = (
                str(error) if is_refusal else "check their roles and fields, and its variables, against the model's."
            )
            raise RequestError(f"The chat template cannot render these `messages`: {cause}", "messages") from error

    def form_after(self, conversation: Conversation, prompt: str, *, reads_calls: bool) -> Form:
        begun = conversation.messages[-1].text if conversation.continue_final_message else ""
        thought = self.thinking_marks and thinking.after_chat(self.thinking_marks, prompt, begun)
        variables = self._variables_for(conversation)
        asked = variables.get("enable_thinking", variables.get("thinking"))
        if not reads_calls or not (toolbox := conversation.toolbox):
            return Form(thought, asked, begins_text=not begun)
        syntax = self._rewriter(self._source_for(conversation, None)).showing.syntax
        if not syntax and not toolbox.must_call:
            raise RequestError(
                "This model's template shows no way of calling `tools` that Nybble knows. Start the server with "
                "--tool-call-parser, or let `tool_choice` demand a call.",
                "tools",
            )
        return Form(thought, asked, toolbox, syntax or HERMES, begins_text=not begun)

    def _source_for(self, conversation: Conversation, given: str | None) -> str:
        source = given or self._source or self._tokenizer.require("messages").chat_template
        if not source:
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or start with --chat-template.", "messages"
            )
        if isinstance(source, dict):  # Named templates.
            source = source.get("tool_use" if conversation.tools and "tool_use" in source else "default", "")
        return str(source)

    def _make_rewriter(self, source: str) -> Rewriter:
        pretrained = self._tokenizer.require("messages")

        def apply(turns: list[Turn], tools: Tools | None, opens_a_reply: bool, **options: Any) -> str:
            with suppress(Exception):  # If the template cannot render at all, `render` says why.
                options |= {"tools": tools, "chat_template": source, "add_generation_prompt": opens_a_reply}
                return str(pretrained.apply_chat_template(turns, tokenize=False, **options, **self._variables))
            return ""

        return Rewriter(Trials(apply, self._content_format), find_syntax(source, self._tool_parser))

    def _turn(self, message: Message, role: str) -> Turn:
        turn: Turn = {"role": role, "content": message.text}
        if isinstance(message.content, list):
            if any(part.type != "text" for part in message.parts):
                turn["content"] = [
                    {"type": "text", "text": part.text} if part.type == "text" else {"type": KINDS[part.type]}
                    for part in message.parts
                ]
            elif self.thinking_marks:
                turn["content"] = message.text_with_examples(self.thinking_marks)
        if message.name is not None:
            turn["name"] = message.name
        if calls := message.calls:
            turn["tool_calls"] = msgspec.to_builtins(calls)
        if message.tool_call_id is not None:
            turn["tool_call_id"] = message.tool_call_id
        if thought := message.thought:
            turn["reasoning"] = turn["reasoning_content"] = thought  # Templates look for either name.
        return turn

    @cached_property
    def _reserved(self) -> set[str]:
        """transformers takes variables beside its own arguments, one of which is the template itself."""
        return {"messages", *inspect.signature(self._tokenizer.require("messages").apply_chat_template).parameters}

    def _variables_for(self, conversation: Conversation) -> dict[str, Any]:
        effort, thinks = conversation.reasoning_effort, conversation.enable_thinking
        if thinks is None and effort is not None:
            thinks = effort != "none"
        named = {"enable_thinking": thinks, "thinking": thinks, "reasoning_effort": effort}
        variables = self._variables | {name: value for name, value in named.items() if value is not None}
        variables |= conversation.chat_template_kwargs
        if reserved := variables.keys() & self._reserved:
            raise RequestError(f"`chat_template_kwargs` cannot set `{min(reserved)}`.", "chat_template_kwargs")
        return variables


def _roles_for(trials: Trials, messages: list[Message]) -> dict[str, str]:
    """What the template calls each role. Finding that out takes renderings, so there may be only so many."""
    roles: dict[str, str] = {}
    for place, message in enumerate(messages):
        if message.role not in roles:
            if len(roles) == MOST_ROLES:
                raise RequestError(f"`messages` has more than {MOST_ROLES} different roles. Use fewer.", "messages")
            roles[message.role] = _role_for(trials, message.role, place)
    return roles


def _role_for(trials: Trials, role: str, place: int) -> str:
    if role in ROLES or (len(role) <= LONGEST_ROLE and trials.knows(role)):
        return role
    if role in _OTHER_NAMES:
        return _OTHER_NAMES[role]
    if not trials.render(trial_of([USER])):  # It wants more than a trial can guess, so it is left to itself.
        return role
    raise RequestError(
        f"`messages[{place}].role` is {role!r:.100}, which this model's chat template does not know. "
        "Send system, developer, user, assistant or tool.",
        "messages",
    )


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
