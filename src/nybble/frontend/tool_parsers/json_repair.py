"""Streaming JSON repair: rewrites a tool call's arguments, as the model writes them, into valid JSON.

Valid JSON of the right types passes unchanged. Python's and JavaScript's spellings are translated, and mistakes with
one likely meaning are repaired. Anything else is a NotACallError: a wrong guess would make a client run a wrong call.
Libraries such as json-repair need the whole text and always guess, so they will not do.
"""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from nybble.frontend.json_limits import MAX_DEPTH
from nybble.frontend.tool_parsers.cursor import SPACE, Cursor, NotACallError, Parsing
from nybble.frontend.tool_parsers.tags import AFTER_ARGUMENTS, CLOSING, FENCE
from nybble.frontend.tool_parsers.tools import ANYTHING, MAX_NAME_LENGTH, NAME_CHARACTER, ArgumentType, type_of

QUOTES = '"', "'"
BRACKETS = {"{": "}", "[": "]", "(": ")"}
_KEY_CHARACTER = r"[\w$.-]"
_SURROGATES, _LOW_SURROGATES = range(0xD800, 0xE000), range(0xDC00, 0xE000)
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_COMMENTS = "//", "#", "/*"
_RAW = 'r"', "r'"

Write = Callable[[str], None]
to_json = json.JSONEncoder(ensure_ascii=False).encode


class JsonRepairer:
    """Reads one value at the cursor, and writes it as JSON."""

    def __init__(self, cursor: Cursor, write: Write, *, in_object: bool = False) -> None:
        self._cursor, self._write = cursor, write
        # The bracket that each open container awaits, or ":" for an object, or "=" for keyword arguments.
        self._open = [":"] if in_object else []
        self._is_python = False  # There has been a single quote. Otherwise the \x of C:\x64 is no escape.
        self.has_guessed = False  # The text was neither JSON nor Python.

    def value(self, expected: ArgumentType) -> Parsing[None]:
        first = yield from self._cursor.peek()
        if first in BRACKETS:
            yield from self._container(first, expected)
        elif not (yield from self._sees_a_string()):
            yield from self._bare(expected)
        elif expected.allows("string"):
            yield from self._string(self._write)
        else:
            parts: list[str] = []
            yield from self._string(parts.append)
            self._write(_other_than_a_string(decode(quoted := "".join(parts)), expected) or quoted)

    def keyword_arguments(self, expected: ArgumentType) -> Parsing[None]:
        """Reads a Python call's arguments, from after its opening parenthesis, and writes them as an object."""
        self._is_python = True
        yield from self._items("=", expected)

    def _sees_a_string(self) -> Parsing[bool]:
        return (yield from self._cursor.peek()) in QUOTES or bool((yield from self._cursor.sees(*_RAW)))

    def _key(self) -> Parsing[str]:
        return (yield from read_key(self._cursor, is_python=self._is_python))

    def _container(self, bracket: str, expected: ArgumentType) -> Parsing[None]:
        cursor = self._cursor
        if len(self._open) == MAX_DEPTH:
            raise NotACallError
        cursor.at += 1
        may_be_a_set = bool(self._open) or expected.types == {"array"}
        is_object = bracket == "{" and not (may_be_a_set and (yield from self._is_a_set()))
        yield from self._items(":" if is_object else BRACKETS[bracket], expected)

    def _items(self, kind: str, expected: ArgumentType) -> Parsing[None]:
        """Reads the rest of a container that has been opened."""
        cursor, is_object = self._cursor, kind in ":="
        self._write("{" if is_object else "[")
        self._open.append(kind)
        is_first = True
        while (yield from self._to_next_item(is_first)):
            self._is_python |= (yield from cursor.peek()) == "'"
            if not is_object:
                yield from self.value(expected.item)
            elif key := (yield from self._key()):
                self._write(key + ((yield from cursor.space()) or (" " if kind == "=" else "")))
                yield from self.value(expected.member(name_of(key)))
            else:
                raise NotACallError
            is_first = False
        self._open.pop()
        self._write("}" if is_object else "]")

    def _is_a_set(self) -> Parsing[bool]:
        """Whether braces hold a Python set: their first item is followed by a comma or their end, and not a colon."""
        cursor = self._cursor
        with cursor.lookahead():
            is_object = (yield from cursor.sees("}")) or (yield from read_key(cursor))
            return not is_object and bool((yield from cursor.sees(",", "}")))

    def _to_next_item(self, is_first: bool) -> Parsing[bool]:
        """Moves to the next item. Returns False if the container ends, whether or not the model has closed it."""
        cursor, start, is_object = self._cursor, self._cursor.at, self._open[-1] == ":"
        while "]" not in self._open and (yield from cursor.take("]")):  # One too many.
            self.has_guessed = True
        before, comma, after = (yield from skip_gap(cursor)), "", ""
        while (yield from cursor.take(",")):
            comma, after = ",", (yield from skip_gap(cursor))
        if (yield from cursor.take({":": "}", "=": ")"}.get(self._open[-1], self._open[-1]))):
            self._write(before)
            return False
        # After a member, a brace begins the next object. In place of the first, it is doubled, and has the members.
        outer = "}", "]", ";", FENCE, *AFTER_ARGUMENTS, *(["{"] if is_object and not is_first else [])
        if (yield from cursor.sees(*outer)) or (not (is_first or comma) and (yield from cursor.is_finished())):
            cursor.at, self.has_guessed = start, True
            return False
        is_apart = is_first or comma or before or cursor.between(start - 1, start) in "]}"
        if not (yield from cursor.peek()) or not is_apart:
            raise NotACallError
        self.has_guessed |= is_first == bool(comma)
        self._write(before + ("" if is_first else ",") + after)
        return True

    def _bare(self, expected: ArgumentType) -> Parsing[None]:
        """Reads a value without quotes: a number, a constant, or else a string."""
        cursor = self._cursor
        start = end = cursor.at
        while (yield from cursor.run(rf'[^][(){{}},;"<`{SPACE}]')):
            end = cursor.at
            if (yield from cursor.run("[ \t]")) and (yield from cursor.sees(*_COMMENTS)):
                break
        if start == end or (not (yield from cursor.peek()) and cursor.is_truncated):
            raise NotACallError
        cursor.at, text = end, cursor.between(start, end)
        literal = "null" if _WORDS.get(text) == "null" else _other_than_a_string(text, expected, is_code=True)
        self.has_guessed |= not literal
        self._write(literal or to_json(text))

    def _string(self, write: Write) -> Parsing[None]:
        """Reads a string. Quotes in it that the model has not escaped are taken to come in pairs."""
        cursor = self._cursor
        is_raw = bool((yield from cursor.take("r")))
        quote = yield from cursor.peek()
        if (yield from cursor.sees(quote * 3)):
            quote *= 3
        self._is_python |= quote != '"'
        cursor.at += len(quote)
        write('"')
        is_within_quotes, is_plain = False, True  # A plain string has no braces or quotes so far.
        while True:
            ordinary = rf"[^\\{quote[0]}{'{}' if is_plain else ''}]"
            yield from _characters(cursor, write, ordinary, is_python=self._is_python, is_raw=is_raw)
            if not (character := (yield from cursor.peek())):
                raise NotACallError
            if character == "}" and (yield from self._sees_the_calls_end()):
                self.has_guessed = True
                break
            if (yield from cursor.sees(quote)) and (
                len(quote) == 3 or (not is_within_quotes and (yield from self._quote_ends_the_string(quote)))
            ):
                cursor.at += len(quote)
                break
            cursor.at += 1
            write(to_json(character)[1:-1])
            if character == quote:
                around = cursor.between(cursor.at - 2, cursor.at - 1) + (yield from cursor.peek())
                is_within_quotes ^= not (quote == "'" and around.isalpha())  # An apostrophe has no partner.
                self.has_guessed = True
            is_plain = False
        write('"')

    def _quote_ends_the_string(self, quote: str) -> Parsing[bool]:
        """Whether the quote at the cursor is followed by what may follow a value. Otherwise it lacks its backslash."""
        cursor, within = self._cursor, self._open[-1] if self._open else ""
        with cursor.lookahead():
            cursor.at += 1
            space = yield from cursor.space()
            if within == "=":
                return (yield from self._sees_the_arguments_end(is_apart=bool(space)))
            if (yield from cursor.take("}", *([within] if within in ("]", ")") else []))):
                return (yield from cursor.peek()) != quote
            if (yield from cursor.take("]", FENCE)):
                return bool((yield from cursor.sees("}", *AFTER_ARGUMENTS)) or (yield from cursor.take_last()))
            if (yield from cursor.sees(*AFTER_ARGUMENTS)) or (yield from cursor.take_last()):
                return True
            if within != ":":
                return bool(within and (yield from cursor.sees(",", *([quote] if space else []))))
            if not ((yield from cursor.take(",")) or (space and (yield from cursor.sees(quote, *_COMMENTS)))):
                return False
            follows = (yield from cursor.sees("}", "{", *_COMMENTS, *AFTER_ARGUMENTS)) or (yield from read_key(cursor))
            return bool(follows) or not (yield from cursor.peek())

    def _sees_the_arguments_end(self, *, is_apart: bool) -> Parsing[bool]:
        """Whether the next keyword follows, or the call's parenthesis and then another call or the list's end."""
        cursor = self._cursor
        if ((yield from cursor.take(",")) or is_apart) and not (yield from cursor.sees(")", "]", *CLOSING)):
            return bool((yield from read_key(cursor))) or not (yield from cursor.peek())
        if (yield from cursor.take(")")) and (yield from cursor.take(",")):
            yield from cursor.space()
            if (yield from cursor.run(NAME_CHARACTER, MAX_NAME_LENGTH)) and (yield from cursor.sees("(")):
                return True
        yield from cursor.take("]")
        return bool((yield from cursor.sees(*CLOSING)) or (yield from cursor.take_last(*CLOSING)))

    def _sees_the_calls_end(self) -> Parsing[bool]:
        """Whether the call ends here, in a string whose closing quote is missing. No valid JSON looks like that."""
        cursor = self._cursor
        with cursor.lookahead():
            brackets = yield from cursor.run(rf"[]}}`{SPACE}]")
            is_closed = bool((yield from cursor.take(*CLOSING)))
            return is_closed and ("\n" in brackets or (yield from cursor.is_finished(*CLOSING)))


def read_key(cursor: Cursor, *, is_python: bool = False) -> Parsing[str]:
    """Reads a key and its colon, and returns them as JSON. If there is none, returns "" where that became clear."""
    if (quote := (yield from cursor.after_space())) in QUOTES:
        parts: list[str] = []
        cursor.at += 1
        yield from _characters(cursor, parts.append, rf"[^\\{quote}\n]", is_python=is_python)
        if (yield from cursor.peek()) != quote:
            return ""
        cursor.at += 1
        key = f'"{"".join(parts)}"'
    elif word := (yield from cursor.run(_KEY_CHARACTER, MAX_NAME_LENGTH)):
        key = to_json(word)
    else:
        return ""
    space = yield from cursor.space()
    return f"{key}{space}:" if (yield from cursor.take(":", "=")) else ""


def key_or_quoted(name: str) -> str:
    """Writes a key without quotes, if `read_key` could read it back so."""
    return name if re.fullmatch(f"{_KEY_CHARACTER}{{1,{MAX_NAME_LENGTH}}}", name) else to_json(name)


def name_of(key: str) -> str:
    """Returns the name in a result of `read_key`."""
    return str(json.loads(key.removesuffix(":")))


def read_member(cursor: Cursor) -> Parsing[str]:
    """Reads the whole value after a key, and returns it as JSON."""
    parts: list[str] = []
    yield from cursor.space()
    yield from JsonRepairer(cursor, parts.append, in_object=True).value(ANYTHING)
    return "".join(parts)


def skip_gap(cursor: Cursor) -> Parsing[str]:
    """Reads whitespace and comments, and returns the first of the whitespace."""
    space = yield from cursor.space()
    while comment := (yield from cursor.take(*_COMMENTS)):
        if comment != "/*":
            yield from cursor.run("[^\n]")
        while comment == "/*" and not (yield from cursor.take("*/")) and (yield from cursor.peek()):
            cursor.at += 1
            yield from cursor.run("[^*]")
        yield from cursor.space()
    return space


def repair_json(text: str, expected: ArgumentType, *, may_guess: bool = True) -> str:
    """Returns the JSON for a text that is exactly one value, apart from a code fence or extra closing brackets."""
    cursor, parts = Cursor(), list[str]()
    cursor.add(re.sub(rf"\A{FENCE}\w*|{FENCE}\Z", "", text.strip()).strip(), is_last=True)
    repairer = JsonRepairer(cursor, parts.append)
    next(repairer.value(expected), None)
    rest = cursor.between(cursor.at, cursor.end)
    if rest.strip("]}" + SPACE) or (not may_guess and (rest or repairer.has_guessed)):
        raise NotACallError
    return "".join(parts)


def guess_json(text: str, expected: ArgumentType) -> str:
    """Returns the JSON for bare text: a string, unless it spells a value of another type that is allowed."""
    if text not in expected.enum_strings:
        word = text.strip()
        if (unquoted := word.strip("\"'")) in expected.enum_strings:
            return to_json(unquoted)
        if word.startswith(QUOTES) and not expected.allows("string"):
            with suppress(NotACallError):
                return repair_json(word, expected)
    return _other_than_a_string(text, expected) or to_json(text)


def decode(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        raise NotACallError from None


def _other_than_a_string(text: str, expected: ArgumentType, *, is_code: bool = False) -> str | None:
    """Returns the JSON of the non-string value that a text spells, if any.

    Where a string is allowed too, the spelling must be exact, unless the text `is_code`, in which strings have quotes.
    """
    text, may_be_text = text.strip(), expected.allows("string")
    if text in expected.enum_strings:
        return None
    if expected.types - {"null"} == {"boolean"} and text in ("0", "1"):
        return to_json(text == "1")
    if is_code and _NUMBER.fullmatch(text) and (expected.allows("number") or not may_be_text):
        return text
    word = text if text in _WORDS or (may_be_text and not is_code) else text.lower()
    literal = _WORDS.get(word) or (text if _NUMBER.fullmatch(text) else None)
    with suppress(NotACallError, RecursionError):  # Each string within a string may nest as deep again.
        is_a_container = text.startswith(("{", "[")) or (text.startswith("(") and "," in text)
        if is_a_container or (text.startswith(("(", FENCE)) and not may_be_text):
            literal = repair_json(text, expected, may_guess=not may_be_text)
        elif not literal and (is_code or not may_be_text):
            literal = _python_number(text)
        if literal and (expected.allows(type_of(decode(literal))) or not may_be_text):
            return literal
    return None


def _python_number(text: str) -> str | None:
    for read in int, float, lambda text: int(text, 0):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := read(text)):
                return str(number)
    return None


def _characters(cursor: Cursor, write: Write, ordinary: str, *, is_python: bool, is_raw: bool = False) -> Parsing[None]:
    """Passes on a string's escapes, and its characters of the regex class `ordinary`."""
    while (text := (yield from cursor.some(ordinary))) or (yield from cursor.peek()) == "\\":
        write(to_json(text)[1:-1] if text else (yield from _escape(cursor, is_python, is_raw)))


def _escape(cursor: Cursor, is_python: bool, is_raw: bool) -> Parsing[str]:
    """Reads an escape, and returns it in JSON's spelling. A backslash that begins no escape stands for itself."""
    cursor.at = start = cursor.at + 1
    if not (letter := (yield from cursor.some("(?s:.)", 1))):
        raise NotACallError
    if is_raw:
        return to_json(f"\\{letter}")[1:-1]
    length = ({"u": 4, "x": 2, "U": 8} if is_python else {"u": 4}).get(letter, 0)
    digits = (yield from cursor.run("[0-9a-fA-F]", length)) if length else ""
    if digits and len(digits) == length and int(digits, 16) in _SURROGATES:
        return (yield from _surrogate_pair(cursor, digits[-4:]))
    if letter in '"\\/bfnrt' or (letter == "u" and len(digits) == length):
        return f"\\{letter}{digits}"
    if letter == "'":
        return letter
    if digits and len(digits) == length and int(digits, 16) <= 0x10FFFF:
        return json.dumps(chr(int(digits, 16)))[1:-1]
    if length and not (yield from cursor.peek()):
        raise NotACallError
    cursor.at = start
    return "\\\\"


def _surrogate_pair(cursor: Cursor, first: str) -> Parsing[str]:
    """Reads the second half of a surrogate pair. A half alone becomes U+FFFD, since most JSON parsers refuse it."""
    start = cursor.at
    if int(first, 16) not in _LOW_SURROGATES and (yield from cursor.peek()) == "\\" and (yield from cursor.take("\\u")):
        second = yield from cursor.run("[0-9a-fA-F]", 4)
        if second and int(second, 16) in _LOW_SURROGATES:
            return f"\\u{first}\\u{second}"
    cursor.at = start
    return "\\ufffd"
