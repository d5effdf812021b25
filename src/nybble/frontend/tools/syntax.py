"""What a family's way of writing tool calls must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from nybble.frontend.grammar.lark import Lark
from nybble.frontend.tools.cursor import Cursor, NotACallError, Reading
from nybble.frontend.tools.json_values import QUOTES, Mender, decode, gap, mend, read_key, read_member, to_json
from nybble.frontend.tools.marks import AFTER_ARGUMENTS, FENCE
from nybble.frontend.tools.toolbox import Tool, Toolbox


class Listener(Protocol):
    """Hears of calls as they are read. What it has heard cannot be taken back."""

    toolbox: Toolbox
    is_first: bool  # Whether what is being read begins the answer, or comes straight after a call.

    def begin(self, tool: Tool) -> None: ...

    def arguments(self, text: str) -> None:
        """The JSON for what has been read so far, which is thereby committed."""

    def end(self) -> None: ...


class Opening(NamedTuple):
    """One way to begin the calls."""

    mark: str  # What gives them away. The `text` and the first call's head, together, begin with it.
    text: str
    only_first: bool = (
        False  # The mark is too common to count anywhere but at the start of the answer, or after a call.
    )
    is_slip: bool = False  # The family's models write it only by mistake. It does not count under a grammar.


@dataclass(frozen=True, kw_only=True)
class Syntax(ABC):
    """Calls are written as `opening head arguments tail`, then `separator head arguments tail` for more, and `closing`.

    Grammars and prompts keep to exactly that, with the first of the openings. Reading is more forgiving.
    """

    openings: tuple[Opening, ...]
    head: str  # With NAME for the tool's.
    tail: str
    separator: str
    closing: str = ""
    id_length: int | None = None  # If the family's templates insist on one.

    @abstractmethod
    def read(self, cursor: Cursor, listener: Listener) -> Reading[None]:
        """Reads one call or several, from an opening's mark on."""

    @property
    def spellings(self) -> str:
        """Holds every mark, so that those which are special tokens can be kept in the text."""
        return "".join((*(each.text for each in self.openings), self.head, self.tail, self.separator, self.closing))

    def head_for(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        written = (self.head_for(name) + self.write_arguments(arguments) + self.tail for name, arguments in calls)
        return self.openings[0].text + self.separator.join(written) + self.closing

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)

    def body_rule(self, lark: Lark, tool: Tool, *, held: bool) -> str:
        """The grammar of a call's arguments and tail."""
        arguments = lark.json(tool.schema if held else {"type": "object"}, one_line=True)
        return lark.rule(f"{arguments} {lark.spelled(self.tail)}")


def read_arguments(cursor: Cursor, listener: Listener, tool: Tool) -> Reading[None]:
    """Reads those that follow a tool's name: an object, an object in a string, or none at all."""
    if (yield from cursor.sees("{")):
        yield from stream_arguments(cursor, listener, tool)
    elif (yield from cursor.sees(FENCE, *AFTER_ARGUMENTS)) or (yield from cursor.is_finished()):
        give_arguments(listener, tool, "{}")
    else:
        give_arguments(listener, tool, (yield from read_member(cursor)))


def stream_arguments(cursor: Cursor, listener: Listener, tool: Tool) -> Reading[None]:
    """The call counts from the moment that its arguments begin like an object.

    If they break off or stop making sense, the rest goes out as it was written. Closing them would let a client run
    half a command.
    """
    yield from cursor.space()
    start = cursor.at
    yield from cursor.expect("{")
    yield from gap(cursor)
    if not ((yield from cursor.sees(*QUOTES, "}")) or (yield from read_key(cursor)) or (yield from cursor.take_last())):
        raise NotACallError
    cursor.at = start
    listener.begin(tool)
    try:
        yield from Mender(cursor, listener.arguments).value(listener.toolbox.expected(tool))
    except NotACallError:
        cursor.at = cursor.committed
        while (character := (yield from cursor.peek())) and (
            character not in "<[" or not (yield from cursor.sees(*AFTER_ARGUMENTS))
        ):
            cursor.at += 1
            listener.arguments(character)
    listener.end()


def give_arguments(listener: Listener, tool: Tool, arguments: str) -> None:
    """For a call that had to be read whole. Its JSON may be within a string, as OpenAI's API has it."""
    while arguments.startswith('"'):
        arguments = decode(arguments).strip()
    arguments = "{}" if arguments in ("", "null", "None", "[]") else mend(arguments, listener.toolbox.expected(tool))
    if not arguments.startswith("{"):
        raise NotACallError
    listener.begin(tool)
    listener.arguments(arguments)
    listener.end()
