"""Loads a model's chat template, and renders conversations with it through transformers' `apply_chat_template`."""

import inspect
import logging
import traceback
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from nybble.compat.parser_names import TOOL_PARSER_NAMES, resolve_parser
from nybble.core.errors import RequestError, StartupError
from nybble.core.reasoning import REASONING_PARSERS
from nybble.core.settings import Settings
from nybble.frontend.chat_template.capabilities import MAX_ROLES, TemplateCapabilities
from nybble.frontend.chat_template.control_tokens import ControlTokens
from nybble.frontend.chat_template.probes import (
    ASSISTANT,
    ROLES,
    SYSTEM,
    USER,
    Tools,
    Turn,
    make_probe,
    with_instruction,
)
from nybble.frontend.chat_template.replies import ReplySyntax
from nybble.frontend.chat_template.rewrites import ConversationRewriter, escape_reasoning_tags, unescape_reasoning_tags
from nybble.frontend.chat_template.sources import (
    built_in_template,
    given_template,
    processors_template,
    without_list_mutation,
)
from nybble.frontend.conversation import Conversation, Message
from nybble.frontend.media.parts import KINDS
from nybble.frontend.tokenizer import Tokenizer
from nybble.frontend.tool_parsers.formats import HARMONY, ToolCallFormat
from nybble.frontend.tool_parsers.json_repair import to_json
from nybble.frontend.tool_parsers.parser import OutputFormat
from nybble.frontend.tool_parsers.tags import START

log = logging.getLogger(__name__)

_MAX_ROLE_LENGTH = 100
_OTHER_NAMES = {"developer": "system", "function": "tool"}  # For a template that does not know these roles of OpenAI's.
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss knows three.


class ChatTemplate:
    """A model's Jinja chat template, with the syntax of the `replies` that go with it."""

    def __init__(self, tokenizer: Tokenizer, source: str | None, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self.source = source  # If None, the tokenizer's own is used.
        self._variables = settings.default_chat_template_kwargs
        self._content_format = settings.chat_template_content_format
        self._capabilities = lru_cache(maxsize=8)(self._probe)
        self._rewriter = lru_cache(maxsize=32)(ConversationRewriter)
        self._control_tokens = lru_cache(maxsize=8)(self._find_control_tokens)
        self._tool_parser = resolve_parser("--tool-call-parser", settings.tool_call_parser, TOOL_PARSER_NAMES)
        self.replies = ReplySyntax(tokenizer, source, settings, self._tool_parser, self._shown_format)
        self.reasoning = self.replies.reasoning

    def render(
        self, conversation: Conversation, source: str | None = None, sentinels: Mapping[str, str] | None = None
    ) -> str:
        """Returns the prompt. Where the template itself would write a key of `sentinels`, it writes the value."""
        pretrained, source = self._tokenizer.require("messages"), self._source_for(conversation, source)
        conversation.check()
        variables, capabilities = self._variables_for(conversation), self._capabilities(source)
        control_tokens = self._control_tokens(source, tuple(sentinels or ()))
        documents = control_tokens.as_text(conversation.documents)
        turns, tools = self._template_input(conversation, capabilities, control_tokens)
        # Escaping the messages instead is unsafe: a filter could undo it, or two texts could spell a placeholder.
        for placeholder, sentinel in (sentinels or {}).items():
            source = source.replace(placeholder, sentinel)
        continues = conversation.continue_final_message
        add_generation_prompt = conversation.add_generation_prompt is not False and not continues
        rewriter = self._rewriter(capabilities, bool(tools), add_generation_prompt, continues, tuple(sentinels or ()))

        def apply(tools: Tools, turns: list[Turn]) -> str:
            text: str = pretrained.apply_chat_template(
                capabilities.format_content(turns),
                tools=tools or capabilities.no_tools,
                documents=documents or None,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continues,
                tokenize=False,
                **variables,
            )
            if not (tags := self.reasoning):
                return text
            if self.replies.is_harmony and add_generation_prompt and variables.get("enable_thinking") is False:
                text += f"{tags.opening}{tags.closing}{START}assistant"  # Its template has no switch.
            return unescape_reasoning_tags(text, tags)

        try:
            with suppress(Exception):
                return rewriter.render(turns, partial(apply, capabilities.schemas.cached(tools)))
            # It failed on what the probe left out: a tool's schema, or how often something is repeated.
            return rewriter.render(turns, partial(apply, capabilities.schemas.search(tools)), in_outline=False)
        except Exception as error:  # A template is a program, and odd messages can make it raise anything.
            place = traceback.extract_tb(error.__traceback__)[-1]  # The error's own text may quote the prompt.
            log.debug("The chat template failed: %s in %s, line %s", type(error).__name__, place.filename, place.lineno)
            is_refusal = type(error) is jinja2.TemplateError  # From `raise_exception`, in words meant for the user.
            cause = error if is_refusal else "check their roles and fields, and its variables, against the model's."
            raise RequestError(f"The chat template cannot render these `messages`: {cause}", "messages") from error

    def output_format(self, conversation: Conversation, prompt: str, *, parse_tool_calls: bool) -> OutputFormat:
        variables = self._variables_for(conversation)
        return self.replies.output_format(conversation, prompt, variables, parse_tool_calls=parse_tool_calls)

    def _shown_format(self, conversation: Conversation) -> ToolCallFormat | None:
        with suppress(RequestError):  # There is no template.
            return self._capabilities(self._source_for(conversation, None)).tool_support.call_format
        return None

    def _source_for(self, conversation: Conversation, given: str | None) -> str:
        source = given or self.source or self._tokenizer.require("messages").chat_template
        if isinstance(source, dict):  # Named templates.
            source = source.get("tool_use" if conversation.tools and "tool_use" in source else "default")
        if not source:
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or start with --chat-template.", "messages"
            )
        return without_list_mutation(str(source))

    def _probe(self, source: str) -> TemplateCapabilities:
        apply = self._tokenizer.require("messages").apply_chat_template
        apply = partial(apply, chat_template=source, tokenize=False, **self._variables)
        return TemplateCapabilities(apply, source, self._content_format, self._tool_parser)

    def _find_control_tokens(self, source: str, placeholders: tuple[str, ...]) -> ControlTokens:
        capabilities, tags = self._capabilities(source), self.reasoning
        call_format = HARMONY if self.replies.is_harmony else capabilities.tool_support.call_format
        framing = [source, tags.opening + tags.closing] if tags else [source]
        framing += [call_format.all_markers, *call_format.end_tokens] if call_format else []
        # A template may put a token together from a role's name.
        framing += (capabilities.render(make_probe([*first, USER, ASSISTANT])) for first in ([], [SYSTEM]))
        return ControlTokens(self._tokenizer.require("messages"), " ".join(framing), placeholders)

    def _template_input(
        self, conversation: Conversation, capabilities: TemplateCapabilities, control_tokens: ControlTokens
    ) -> tuple[list[Turn], Tools]:
        """Returns the turns and the tools. Documents and tools become text if the template has no place for them."""
        tools = control_tokens.as_text(conversation.tools)
        roles = _roles_for(capabilities, [each.role for each in conversation.messages])
        turns = control_tokens.turns_as_text([self._turn(each, roles[each.role]) for each in conversation.messages])
        if conversation.documents and capabilities.drops_documents:
            listed = "\n".join(["Documents:", *map(to_json, conversation.documents)])
            turns = with_instruction(turns, control_tokens.as_text(listed))
        if tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            turns = capabilities.tool_support.adapt(turns, tools if conversation.tool_set else [])
            tools = capabilities.tool_support.complete(tools)
        return turns, tools

    def _turn(self, message: Message, role: str) -> Turn:
        """Converts a message to the dict that a template takes."""
        turn: Turn = {"role": role, "content": message.text}
        if isinstance(message.content, list):
            if any(part.type != "text" for part in message.parts):
                turn["content"] = [
                    {"type": "text", "text": part.text} if part.type == "text" else {"type": KINDS[part.type]}
                    for part in message.parts
                ]
            elif self.reasoning:
                turn["content"] = message.text_with_thinking_inline(self.reasoning)
        if role == "assistant" and self.reasoning and self.replies.is_harmony and isinstance(turn["content"], str):
            turn["content"] = turn["content"].rpartition(self.reasoning.answer_header)[2]  # As `LLM.chat` gave it.
        if message.name is not None:
            turn["name"] = message.name
        if calls := message.calls:
            turn["tool_calls"] = msgspec.to_builtins(calls)
        if message.tool_call_id is not None:
            turn["tool_call_id"] = message.tool_call_id
        if thinking := message.thinking_text:
            turn["reasoning"] = turn["reasoning_content"] = thinking  # Templates look for either name.
        return escape_reasoning_tags(turn, self.reasoning) if self.reasoning else turn

    @cached_property
    def _reserved_names(self) -> set[str]:
        """The names that no variable may have, since transformers takes variables beside its own arguments."""
        return {"messages", *inspect.signature(self._tokenizer.require("messages").apply_chat_template).parameters}

    def _variables_for(self, conversation: Conversation) -> dict[str, Any]:
        effort, thinks = conversation.reasoning_effort, conversation.enable_thinking
        if thinks is None and effort is not None:
            thinks = effort != "none"
        if self.replies.is_harmony and (effort or thinks is False):
            effort = _HARMONY_EFFORTS.get(effort or "none", effort)
        named: dict[str, Any] = {"enable_thinking": thinks, "thinking": thinks, "reasoning_effort": effort}
        if thinks is False and self.reasoning is REASONING_PARSERS["seed_oss"]:
            named["thinking_budget"] = 0  # That is its switch.
        variables = self._variables | {name: value for name, value in named.items() if value is not None}
        variables |= conversation.chat_template_kwargs
        if reserved := variables.keys() & self._reserved_names:
            raise RequestError(f"`chat_template_kwargs` cannot set `{min(reserved)}`.", "chat_template_kwargs")
        return variables


def _roles_for(capabilities: TemplateCapabilities, given: list[str]) -> dict[str, str]:
    """Maps each of the messages' roles to one that the template supports."""
    roles = {role: role for role in given}
    if len(roles) > MAX_ROLES:
        raise RequestError(f"`messages` has more than {MAX_ROLES} different roles. Use fewer.", "messages")
    for role in roles:
        if role in ROLES or (len(role) <= _MAX_ROLE_LENGTH and capabilities.supports_role(role)):
            continue
        if role in _OTHER_NAMES:
            roles[role] = _OTHER_NAMES[role]
        elif capabilities.render(make_probe([USER])):  # Otherwise it needs more than a probe has, so nothing is known.
            raise RequestError(
                f"`messages[{given.index(role)}].role` is {role!r:.100}, which this model's chat template does not "
                "know. Send system, developer, user, assistant or tool.",
                "messages",
            )
    return roles


def load_chat_template(settings: Settings, tokenizer: Tokenizer, folder: Path) -> ChatTemplate:
    source = given_template(settings.chat_template)
    template = ChatTemplate(
        tokenizer, source or processors_template(folder) or built_in_template(folder, tokenizer), settings
    )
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
