"""Builds the grammar of a request, from its `structured_outputs`, its tools and its thinking budget."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from nybble.core.errors import RequestError, StartupError
from nybble.core.messages import Grammar, GrammarVocabulary
from nybble.core.settings import Settings
from nybble.frontend.json_limits import TooMuchJsonError, decode_json, json_length
from nybble.frontend.params import Options, StructuredOutputsParams
from nybble.frontend.structured_output.gbnf import gbnf_to_lark, is_gbnf
from nybble.frontend.structured_output.lark import ANY_TEXT, LarkBuilder, check_length
from nybble.frontend.structured_output.sandbox import GrammarSandbox
from nybble.frontend.structured_output.schemas import InvalidGrammarError, Schema, without_additional_properties
from nybble.frontend.tokenizer import Tokenizer
from nybble.frontend.tool_parsers.formats import HARMONY
from nybble.frontend.tool_parsers.grammar import calls_rule, constrained_openings, harmony_rule
from nybble.frontend.tool_parsers.parser import OutputFormat

log = logging.getLogger(__name__)

KINDS = "json", "json_object", "regex", "choice", "grammar", "structural_tag"


class StructuredOutputManager:
    """Makes the grammars of one model. The engine gets only those that have compiled in the sandbox."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_token_ids: list[int], settings: Settings) -> None:
        self._tokenizer, self._size, self._end_token_ids = tokenizer, size, end_token_ids
        config = settings.structured_outputs_config
        self._compact = config.get("disable_any_whitespace", False)
        if not isinstance(self._compact, bool):
            raise StartupError("In --structured-outputs-config, disable_any_whitespace must be true or false.")
        if unused := config.keys() - {"disable_any_whitespace", "reasoning_parser"}:
            log.warning("These keys of --structured-outputs-config have no effect: %s", ", ".join(sorted(unused)))

    def with_grammars(self, outputs: Sequence[OutputFormat], options: Options, salt: str) -> list[OutputFormat]:
        """Completes the output format of each of a call's prompts. Equal formats share one grammar."""
        distinct: list[OutputFormat] = []
        for output in outputs:
            if output not in distinct:
                distinct.append(output)
        completed = [self._with_grammar(output, options, salt) for output in distinct]
        return [completed[distinct.index(output)] for output in outputs]

    def _with_grammar(self, output: OutputFormat, options: Options, salt: str) -> OutputFormat:
        """Adds a grammar if the answer has a format, a call must match its schema, or thinking has a budget."""
        answer, tools, call_format = options.structured_outputs, output.tool_set, output.call_format
        is_constrained = answer is not None or (tools is not None and any(map(tools.enforces, tools.tools.values())))
        reasoning = output.reasoning if output.reasoning and output.reasoning.state != "over" else None
        budget = options.thinking_token_budget if reasoning and options.thinking_token_budget != -1 else None
        # Only a grammar keeps gpt-oss from beginning another thought when its budget has ended one.
        is_constrained |= output.is_harmony and budget is not None
        if output.response_template:
            _check_enforceable(output, options, is_constrained=is_constrained)
            output = dataclasses.replace(output, response_template=None) if is_constrained else output
        if tools and call_format:
            openings = constrained_openings(call_format, tools, answer) if is_constrained else call_format.openings
            output = dataclasses.replace(output, openings=openings)
        output = dataclasses.replace(output, marker_token_ids=self._marker_token_ids(output))
        if not is_constrained and budget is None:
            return output

        source = self._source(output, answer, salt) if is_constrained else ""
        grammar = Grammar(source=source, vocabulary=self._vocabulary)
        if reasoning:
            self._sandbox.check('start: "a"')  # Even a budget needs a tokenizer that llguidance can read.
            # A tag of plain tokens begins like much else, and a model that strays into it would have to think.
            has_own_token = reasoning.opening.startswith(tuple(self._added_tokens))
            hidden = self._tokenizer.special_ids - output.marker_token_ids if options.skip_special_tokens else ()
            grammar = msgspec.structs.replace(
                grammar,
                thinking=reasoning,
                allows_thinking=has_own_token if output.enable_thinking is None else bool(output.enable_thinking),
                thinking_budget=budget,
                hidden_token_ids=frozenset(hidden),
            )
        return dataclasses.replace(output, grammar=grammar)

    def _marker_token_ids(self, output: OutputFormat) -> frozenset[int]:
        """Returns the added tokens that the detokenizer must not skip."""
        markers, call_format = output.markers, HARMONY if output.is_harmony else output.call_format
        if (tags := output.reasoning) and tags.state != "over":
            markers += tags.opening + tags.closing
        markers += call_format.all_markers if call_format else ""
        if not (declared := output.response_template) and not markers:
            return frozenset()
        added = self._added_tokens.items()
        return frozenset(id for token, id in added if token in markers or (declared and declared.may_mention(token)))

    def _source(self, output: OutputFormat, asked: StructuredOutputsParams | None, salt: str) -> str:
        """Writes and checks the grammar. The answer's part is checked first, so that an error names the right field."""
        lark, field = LarkBuilder(self._added_tokens, compact=self._compact), "structured_outputs"
        answer = source = ""
        try:
            if asked:
                answer = answer_rule(lark, asked)
                self._sandbox.check(source := lark.source(answer), salt)
            field = "tools" if output.tool_set else field
            if output.is_harmony:
                self._sandbox.check(source := lark.source(harmony_rule(lark, output, answer)), salt)
            elif output.tool_set and output.call_format:
                source = lark.source(calls_rule(lark, output.call_format, output.tool_set, output.openings, answer))
                self._sandbox.check(source, salt)
        except InvalidGrammarError as error:
            raise RequestError(f"`{field}` {error}", field) from None
        return source

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        added = self._tokenizer.require("structured_outputs").added_tokens_decoder
        return {token.content: id for id, token in added.items() if token.content.strip() and id < self._size}

    @cached_property
    def _vocabulary(self) -> GrammarVocabulary:
        tokenizer = self._tokenizer.require("structured_outputs").backend_tokenizer
        if not self._end_token_ids:
            raise RequestError("This model names no end token, so its output cannot be constrained.")
        surplus = max(0, tokenizer.get_vocab_size() - self._size)
        return GrammarVocabulary(tokenizer.to_str(), self._size, self._end_token_ids, surplus)

    @cached_property
    def _sandbox(self) -> GrammarSandbox:
        return GrammarSandbox(self._vocabulary)


def _check_enforceable(output: OutputFormat, options: Options, *, is_constrained: bool) -> None:
    """Refuses what no grammar can enforce where only a response template, which is for reading, gives the syntax."""
    assert output.response_template
    if is_constrained and output.tool_set and not output.call_format:
        raise RequestError(
            "Only this model's response_template knows how it calls `tools`, so no grammar can hold a call that is "
            "optional. Leave out `strict` and the response format, or let `tool_choice` demand a call.",
            "tools",
        )
    if (
        options.thinking_token_budget not in (None, -1)
        and output.response_template.has_thinking
        and not output.reasoning
    ):
        raise RequestError(
            "This model's response_template has no plain tags around thinking, so `thinking_token_budget` cannot be "
            "kept. Leave it out, or start with --reasoning-parser.",
            "thinking_token_budget",
        )


class _Structure(Struct):
    begin: str
    end: str
    schema: Schema = {}


class _StructuralTag(Struct):
    """Free text, in which each trigger begins one of the structures."""

    structures: Annotated[list[_Structure], Meta(min_length=1, max_length=1024)]
    triggers: Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1, max_length=64)]


def answer_rule(lark: LarkBuilder, asked: StructuredOutputsParams) -> str:
    """Returns the rule for the answer that `structured_outputs` asks for."""
    from llguidance import regex_to_lark

    def json_rule(schema: Schema) -> str:
        schema = without_additional_properties(schema) if asked.disable_additional_properties else schema
        return lark.json(schema, whitespace="" if asked.disable_any_whitespace else asked.whitespace_pattern)

    given = [value for kind in KINDS if (value := getattr(asked, kind)) not in (None, False)]
    if len(given) != 1:
        raise InvalidGrammarError(f"must have exactly one of {', '.join(KINDS)}.")
    check_length(json_length(given[0]))  # Before any work goes into it.
    if asked.json is not None:
        return json_rule(_read_object(asked.json))
    if asked.regex is not None:
        return lark.terminal(f"/{regex_to_lark(asked.regex, 'dw')}/" if asked.regex else '""')
    if asked.choice is not None:
        if not asked.choice:
            raise InvalidGrammarError("has nothing to choose from.")
        return lark.terminal(" | ".join(map(lark.quoted, asked.choice)))
    if asked.grammar is not None:
        grammar = asked.grammar.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}").replace("\r\n", "\n")
        return lark.nested(gbnf_to_lark(grammar, lark.added_tokens) if is_gbnf(grammar) else grammar)
    if asked.structural_tag is None:
        return json_rule({"type": "object"})
    try:
        tag = msgspec.convert(_read_object(asked.structural_tag), _StructuralTag)
    except msgspec.ValidationError as error:
        raise InvalidGrammarError(f"must be a structural tag with `structures` and `triggers`: {error}.") from None
    structures = []
    for each in tag.structures:
        if not (trigger := next((text for text in tag.triggers if each.begin.startswith(text)), None)):
            raise InvalidGrammarError(f"has a structure that begins with {each.begin!r:.100}, and no trigger for it.")
        begin, end = lark.with_tokens(each.begin.removeprefix(trigger)), lark.with_tokens(each.end)
        structures.append(f"{lark.up_to(trigger)} {begin} {json_rule(each.schema)} {end}")
    return lark.rule(f"({' | '.join(structures)})* {lark.terminal(ANY_TEXT)}")


def _read_object(given: dict[str, Any] | str) -> dict[str, Any]:
    try:
        value = decode_json(given) if isinstance(given, str) else given
    except TooMuchJsonError as error:
        raise InvalidGrammarError(str(error)) from None
    except msgspec.DecodeError as error:
        raise InvalidGrammarError(f"is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidGrammarError("must be a JSON object.")
    return value
