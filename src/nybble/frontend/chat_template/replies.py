"""The syntax of a model's replies: how it marks thinking and tool calls, and which tokens end them."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nybble.compat.parser_names import REASONING_PARSER_NAMES, RESPONSE_TEMPLATE_NAME, resolve_parser
from nybble.core.errors import EngineError, RequestError, StartupError
from nybble.core.reasoning import REASONING_PARSERS, detect_reasoning_format
from nybble.core.settings import Settings
from nybble.frontend.chat_template.detection import PROBE_TOOL_SET, is_probe_call, probe_call
from nybble.frontend.chat_template.probes import (
    PROBE_TOOLS,
)
from nybble.frontend.conversation import Conversation
from nybble.frontend.tokenizer import Tokenizer
from nybble.frontend.tool_parsers.formats import HARMONY, HERMES, ToolCallFormat
from nybble.frontend.tool_parsers.parser import ContentDelta, OutputFormat
from nybble.frontend.tool_parsers.response_template import ResponseTemplate, ResponseTemplateParser
from nybble.frontend.tool_parsers.tags import END

log = logging.getLogger(__name__)

_WITH_TOOLS = Conversation(messages=[], tools=PROBE_TOOLS)


class ReplySyntax:
    """It comes from the flags, or else from the chat template and any `response_template`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None,
        settings: Settings,
        tool_parser: str | None,
        shown_format: Callable[[Conversation], ToolCallFormat | None],
    ) -> None:
        """`shown_format` gives the format of calls in the template that a conversation gets."""
        self._tokenizer, self._shown_format = tokenizer, shown_format
        self.reasoning_parser = settings.reasoning_parser or settings.structured_outputs_config.get("reasoning_parser")
        pretrained = tokenizer.require("messages") if tokenizer.exists else None
        declared = getattr(pretrained, "response_template", None)
        if RESPONSE_TEMPLATE_NAME in (settings.tool_call_parser, self.reasoning_parser) and not declared:
            raise StartupError(
                f"The parser {RESPONSE_TEMPLATE_NAME!r} reads a response_template, and this model's "
                "tokenizer_config.json has none. Leave the parser out."
            )
        if named := resolve_parser("--reasoning-parser", self.reasoning_parser or None, REASONING_PARSER_NAMES):
            self.reasoning = REASONING_PARSERS[named]
        else:
            self.reasoning = detect_reasoning_format(str(source or getattr(pretrained, "chat_template", "")))
        self._response_template = None
        if not (tool_parser or named or self.is_harmony):
            declared = ResponseTemplate.load(declared)
            if declared and not self._reads_like(declared):
                log.info("Replies are parsed by the checkpoint's response_template")
                self._response_template = declared
                self.reasoning = declared.reasoning if declared.has_thinking else self.reasoning

    def end_token_ids(self, configured: set[int]) -> set[int]:
        """Corrects the tokens that end a reply. Configs lack those after a call, or have Harmony's end of a message."""
        if not (call_format := self._call_format(_WITH_TOOLS)):
            return configured
        added = self._tokenizer.require("messages").get_added_vocab()
        ends = configured | {added[token] for token in call_format.end_tokens if token in added}
        return ends - {added.get(END)} if call_format is HARMONY else ends

    def output_format(
        self, conversation: Conversation, prompt: str, variables: Mapping[str, Any], *, parse_tool_calls: bool
    ) -> OutputFormat:
        """Returns what the rendered `prompt` leads the model to write."""
        prefill = conversation.messages[-1].text if conversation.continue_final_message else ""
        tool_set, tags, declared = conversation.tool_set, self.reasoning, self._response_template
        call_format = self._call_format(conversation)
        tags = tags and tags.after_chat(prompt, prefill)
        markers = tags.opening + tags.closing if tags and tags.state != "over" else ""
        if call_format and call_format.needs_markers and (tool_set or call_format is HARMONY):
            markers += call_format.all_markers
        plain = OutputFormat(
            reasoning=tags,
            enable_thinking=variables.get("enable_thinking", variables.get("thinking")),
            begins_text=not prefill,
            markers=markers,
        )
        if not parse_tool_calls:
            return plain
        if declared:
            plain = replace(plain, response_template=declared, begun=declared.begun_in(prompt))
        if not tool_set:
            return plain
        if tool_set.call_required:
            call_format = call_format or HERMES
        elif not call_format and not (declared and declared.has_calls):
            raise RequestError(
                "This model's template shows no way of calling `tools` that Nybble knows. Start the server with "
                "--tool-call-parser, or let `tool_choice` demand a call.",
                "tools",
            )
        return replace(plain, tool_set=tool_set, call_format=call_format)

    @property
    def is_harmony(self) -> bool:
        return bool(self.reasoning and self.reasoning.answer_header)

    def _call_format(self, conversation: Conversation) -> ToolCallFormat | None:
        return HARMONY if self.is_harmony else self._shown_format(conversation)

    def _reads_like(self, declared: ResponseTemplate) -> bool:
        """Whether a response template describes the formats that were detected, whose own parsers do more."""
        tags, call_format = self.reasoning, self._call_format(_WITH_TOOLS)
        if (declared.has_thinking and not tags) or (declared.has_calls and not call_format):
            return False
        thought = f"{tags.opening}\nSo.{tags.closing}" if tags and declared.has_thinking else ""
        call = probe_call(call_format) if call_format and declared.has_calls else ""
        expected = [*([ContentDelta("thinking", "So.")] if thought else []), ContentDelta("text", "Yes.")]
        with suppress(EngineError):
            parser = ResponseTemplateParser(OutputFormat(response_template=declared, tool_set=PROBE_TOOL_SET))
            read = parser.add(f"{thought}Yes.{call}", is_last=True)
            return read[:-1] == expected and is_probe_call(read[-1]) if call else read == expected
        return False
