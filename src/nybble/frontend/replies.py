"""What a reply may hold: the grammar that keeps it to that, and the reader that parts it into pieces."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from nybble.core.errors import RequestError, StartupError
from nybble.core.grammar import Grammar, Vocabulary
from nybble.core.settings import Settings
from nybble.core.thinking import Thinking, ThoughtReader
from nybble.frontend.chat import Form
from nybble.frontend.grammar.lark import Lark
from nybble.frontend.grammar.schemas import BadGrammarError
from nybble.frontend.grammar.structured import answer_rule
from nybble.frontend.grammar.trial import Trials
from nybble.frontend.options import Options
from nybble.frontend.pieces import Piece
from nybble.frontend.tokenizer import Tokenizer
from nybble.frontend.tools.grammar import calls_rule, held_openings
from nybble.frontend.tools.reader import CallReader, ThoughtCallReader
from nybble.frontend.tools.syntax import Opening, Syntax

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExpectedReply:
    """How the replies to one prompt are held to their form, and read."""

    form: Form
    grammar: Grammar | None = None
    openings: Sequence[Opening] = ()  # The ways in which calls may begin.
    marks: frozenset[int] = frozenset()  # Special tokens that the reader must see.


PLAIN = ExpectedReply(Form())


class ReplyReader:
    """Parts one choice's text, as it arrives, into pieces."""

    def __init__(self, reply: ExpectedReply) -> None:
        form = reply.form
        self._thought = form.thinking and ThoughtReader(form.thinking)
        self._calls: CallReader | None = None
        self._calls_in_thought: ThoughtCallReader | None = None
        if form.syntax and form.toolbox:
            self._calls = CallReader(form.syntax, form.toolbox, reply.openings)
            # A grammar does not reach into a thought, and lets no reply end there.
            if self._thought and not (reply.grammar and reply.grammar.source):
                self._calls_in_thought = ThoughtCallReader(form.syntax, form.toolbox, reply.openings)

    @property
    def is_thinking(self) -> bool:
        return self._thought is not None and self._thought.state == "open"

    @property
    def is_done(self) -> bool:
        return self._calls is not None and self._calls.is_done

    def add(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Piece]:
        """Any thinking comes first. A reply `is_cut` if a limit or a stop string ended it, and not the model."""
        pieces = []
        if self._thought:
            thought, text = self._thought.add(text)
            if is_last:
                last_thought, last_text = self._thought.flush()
                thought, text = thought + last_thought, text + last_text
            if reader := self._calls_in_thought:
                pieces = reader.add(thought)
                if self._thought.state == "over":
                    pieces, self._calls_in_thought = pieces + reader.close(), None
                elif is_last:
                    pieces += reader.break_off(is_cut=is_cut)
            elif thought:
                pieces.append(Piece("thinking", thought))
        if self._calls:
            pieces += self._calls.add(text, is_last=is_last, is_cut=is_cut)
        elif text:
            pieces.append(Piece("text", text))
        return pieces


class Replies:
    def __init__(self, tokenizer: Tokenizer, size: int, end_token_ids: list[int], settings: Settings) -> None:
        self._tokenizer, self._size, self._end_token_ids = tokenizer, size, end_token_ids
        config = settings.structured_outputs_config
        self._compact = config.get("disable_any_whitespace", False)
        if not isinstance(self._compact, bool):
            raise StartupError("In --structured-outputs-config, disable_any_whitespace must be true or false.")
        if unused := config.keys() - {"disable_any_whitespace", "reasoning_parser"}:
            log.warning("These keys of --structured-outputs-config have no effect: %s", ", ".join(sorted(unused)))

    def expect(self, form: Form, options: Options) -> ExpectedReply:
        """It has a grammar if the answer has a format, a call must match its schema, or thinking has a budget."""
        answer, toolbox = options.structured_outputs, form.toolbox
        is_held = answer is not None or (toolbox is not None and any(map(toolbox.holds, toolbox.tools.values())))
        openings: Sequence[Opening] = ()
        if toolbox and form.syntax:
            openings = held_openings(form.syntax, toolbox, answer) if is_held else form.syntax.openings
        thinking = form.thinking if form.thinking and form.thinking.state != "over" else None
        budget = options.thinking_token_budget if thinking and options.thinking_token_budget != -1 else None
        marks = self._marks(thinking, form.syntax)
        if not is_held and budget is None:
            return ExpectedReply(form, None, openings, marks)
        grammar = Grammar(source=self._source(form, options, openings) if is_held else "", vocabulary=self._vocabulary)
        if thinking:
            self._trials.check('start: "a"')  # Even a budget needs a tokenizer that llguidance can read.
            # A mark of several tokens begins like much else, and a model that strays into it must finish a thought.
            invites = thinking.opening in self._added_tokens if form.thinking_asked is None else form.thinking_asked
            grammar = replace(
                grammar,
                thinking=thinking,
                invites_thought=bool(invites),
                thinking_budget=budget,
                hidden_token_ids=frozenset(self._tokenizer.special_ids - marks if options.skip_special_tokens else ()),
            )
        return ExpectedReply(form, grammar, openings, marks)

    def _source(self, form: Form, options: Options, openings: Sequence[Opening]) -> str:
        """The answer's own grammar is tried first, so that an error names the right field."""
        lark, field = Lark(self._added_tokens, compact=self._compact), "structured_outputs"
        answer, source = None, ""
        try:
            if options.structured_outputs:
                answer = answer_rule(lark, options.structured_outputs)
                self._trials.check(source := lark.source(answer), options.cache_salt)
            if form.toolbox and form.syntax:
                field = "tools"
                source = lark.source(calls_rule(lark, form.syntax, form.toolbox, openings, answer))
                self._trials.check(source, options.cache_salt)
        except BadGrammarError as error:
            raise RequestError(f"`{field}` {error}", field) from None
        return source

    def _marks(self, thinking: Thinking | None, syntax: Syntax | None) -> frozenset[int]:
        spellings = (thinking.opening + thinking.closing if thinking else "") + (syntax.spellings if syntax else "")
        if not spellings:
            return frozenset()  # With no need of a tokenizer.
        return frozenset(id for mark, id in self._added_tokens.items() if mark in spellings)

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        added = self._tokenizer.require("structured_outputs").added_tokens_decoder
        return {token.content: id for id, token in added.items() if token.content.strip() and id < self._size}

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        tokenizer = self._tokenizer.require("structured_outputs").backend_tokenizer
        if not self._end_token_ids:
            raise RequestError("This model names no end token, so its output cannot be constrained.")
        surplus = max(0, tokenizer.get_vocab_size() - self._size)
        return Vocabulary(tokenizer.to_str(), self._size, self._end_token_ids, surplus)

    @cached_property
    def _trials(self) -> Trials:
        return Trials(self._vocabulary)
