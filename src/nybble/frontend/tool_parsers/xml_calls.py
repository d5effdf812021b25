"""Parses Qwen3-Coder's XML tool calls: `<function=NAME>` with a `<parameter=NAME>` for each argument.

It has a parser apart from `tagged_calls`, since small models write it, and misspell or leave out its tags.
"""

from contextlib import suppress

from nybble.frontend.tool_parsers.cursor import SPACE, Cursor, NotACallError, Parsing
from nybble.frontend.tool_parsers.json_calls import ToolCallListener, stream_arguments
from nybble.frontend.tool_parsers.tagged_calls import SHORT, BareValues
from nybble.frontend.tool_parsers.tags import CALL, CALL_CLOSE, FUNCTION, FUNCTION_CLOSE, PARAMETER, PARAMETER_CLOSE
from nybble.frontend.tool_parsers.tools import MAX_NAME_LENGTH, NAME_CHARACTER, EnforcedSchema, Tool

_LAST_TAGS = f"{FUNCTION_CLOSE}\n{CALL_CLOSE}"
_FUNCTIONS = FUNCTION, "<function name="
_PARAMETERS = PARAMETER, "<parameter name="
_AFTER_PARAMETERS = FUNCTION_CLOSE, CALL_CLOSE, CALL, FUNCTION
_TAGS = PARAMETER, PARAMETER_CLOSE, *_AFTER_PARAMETERS
_LOOKAHEAD = 4096  # The most characters that are read to tell whether a tag is part of a value.


def read_xml_call(cursor: Cursor, listener: ToolCallListener, is_marked: bool) -> Parsing[None]:
    """Reads a call from its function's tag on."""
    if (yield from cursor.take(*_FUNCTIONS)):
        name = _unquoted((yield from _read_name(cursor)))
    else:  # After the marker, the name of one of the tools will do.
        yield from cursor.take("function=", "<")
        yield from cursor.space()
        name = yield from cursor.run(NAME_CHARACTER, MAX_NAME_LENGTH)
        yield from cursor.take(">")
        if not is_marked or name not in listener.tool_set.tools:
            raise NotACallError
    tool = listener.tool_set.find(name)
    if (yield from cursor.sees("{")):  # As Llama 3.1 was taught.
        yield from stream_arguments(cursor, listener, tool)
    elif (yield from cursor.sees(*_PARAMETERS, PARAMETER_CLOSE, FUNCTION_CLOSE, CALL_CLOSE)) or (
        is_marked and (yield from cursor.is_finished())
    ):
        yield from _ArgumentsParser(cursor, listener, tool).read()
    else:
        raise NotACallError


class _ArgumentsParser(BareValues):
    """Reads one call's parameters, and emits them as a JSON object."""

    def __init__(self, cursor: Cursor, listener: ToolCallListener, tool: Tool) -> None:
        super().__init__(cursor, listener, tool)
        self._opening = self._name = ""  # Of the parameter's tag.
        self._start = 0  # Of the value.
        self._is_on_one_line = False  # The value began on the line of its tag.
        self._has_elements = False  # The value is XML with elements such as <parameter> of its own.

    def read(self) -> Parsing[None]:
        cursor, write = self._cursor, self._listener.arguments
        self._listener.begin(self._tool)
        write("{")
        yield from cursor.take(PARAMETER_CLOSE)
        while opening := (yield from cursor.take(*_PARAMETERS)):
            self._opening, self._has_elements = opening, False
            self._name = yield from self._read_parameters_name()
            self._write_name(self._name)
            self._is_on_one_line = (yield from cursor.peek()) != "\n"
            cursor.at = self._start = cursor.at + (not self._is_on_one_line)
            yield from self._read_value(self._name)
        if not (yield from cursor.sees(*_AFTER_PARAMETERS)):
            yield from _fail_if_cut_off(cursor)
        write("}")
        self._listener.end()

    def _read_parameters_name(self) -> Parsing[str]:
        """Reads a parameter's name, also from the mistaken form `<parameter=NAME=VALUE`."""
        cursor, start = self._cursor, self._cursor.at
        name = yield from _read_name(cursor)
        if name in self._expected.names:
            return name
        if (first := name.partition("=")[0]) in self._expected.names:
            cursor.at = start + len(first) + 1
            return first
        return _unquoted(name)

    def _advance(self) -> Parsing[bool]:
        cursor, schema = self._cursor, self._enforced
        if (yield from cursor.some("[^\n<]")):
            return False
        cursor.at += (has_newline := (yield from cursor.peek()) == "\n")
        tag = cursor.at
        if (character := (yield from cursor.peek())) == "<":
            if (yield from self._take_enforced_end(schema, has_newline) if schema else self._take_end()):
                return True
            if cursor.at <= tag:
                yield from _fail_if_cut_off(cursor)
                cursor.at = tag + 1
        elif not character:
            yield from _fail_if_cut_off(cursor)
        return not character

    def _take_enforced_end(self, schema: EnforcedSchema, has_newline: bool) -> Parsing[bool]:
        """Takes the value's end exactly where the grammar has it, so that no value can slip past its schema."""
        cursor = self._cursor
        if (yield from cursor.take(PARAMETER_CLOSE)):
            return True
        if not (has_newline and (tag := (yield from cursor.sees(PARAMETER, _LAST_TAGS)))):
            return False
        later = schema.after(self._name)
        is_allowed = bool(later) if tag == PARAMETER else schema.required.isdisjoint(later)
        return is_allowed and schema.is_free_text(self._name)

    def _take_end(self) -> Parsing[bool]:
        """Takes the value's closing tags if it ends here. Otherwise it reads nothing, or a call quoted in the value."""
        cursor, start = self._cursor, self._cursor.at
        if (yield from self._take_closing_tag()):
            is_exact = cursor.between(start, cursor.at) == PARAMETER_CLOSE
            if self._has_elements:
                ends = yield from self._sees_what_no_xml_has()
            elif not is_exact and (yield from cursor.sees(PARAMETER_CLOSE)):
                ends = False
            else:
                ends = yield from self._take_up_to_the_next_tag()
            cursor.at = cursor.at if ends else start
            return ends
        if (yield from cursor.sees(CALL, FUNCTION)):
            return (yield from self._is_the_last_call())
        begins_a_line = cursor.between(start - 1, start) == "\n"
        if (yield from cursor.sees(PARAMETER, self._opening)):
            return (begins_a_line or self._is_on_one_line) and (yield from self._sees_another_parameter())
        self._has_elements |= bool((yield from cursor.sees("<parameter")))
        with cursor.lookahead():
            if not (tag := (yield from cursor.take(FUNCTION_CLOSE, CALL_CLOSE))):
                return False
            has_both = tag == FUNCTION_CLOSE and (yield from cursor.take(CALL_CLOSE))
            if (has_both and begins_a_line) or (yield from cursor.take_last(CALL_CLOSE, CALL)):
                return True
            yield from cursor.take(CALL)
            return bool((yield from cursor.sees(*_FUNCTIONS)))

    def _sees_what_no_xml_has(self) -> Parsing[bool]:
        """Whether the next parameter or the call's end follows, so that a closing tag was not an element's."""
        cursor = self._cursor
        with cursor.lookahead():
            if (yield from cursor.sees(self._opening)):
                return True
            yield from cursor.take(FUNCTION_CLOSE)
            return bool((yield from cursor.sees(CALL_CLOSE, CALL, FUNCTION)) or (yield from cursor.is_finished()))

    def _take_up_to_the_next_tag(self) -> Parsing[bool]:
        """Whether a closing tag is followed by what may follow one, after a stray closing tag or stray words."""
        cursor = self._cursor
        for may_be_stray in True, False:
            yield from cursor.run(f"[,;>{SPACE}]")
            end = cursor.at
            if (yield from cursor.sees(*_PARAMETERS, *_AFTER_PARAMETERS)) or (yield from cursor.take_last(*_TAGS)):
                cursor.at = end
                return True
            if not (may_be_stray and (yield from cursor.take("</"))):
                break
            yield from cursor.run(NAME_CHARACTER, MAX_NAME_LENGTH)
        words = yield from cursor.run("[^<]", _LOOKAHEAD)
        if words.endswith("\n") and (
            (yield from cursor.sees(_LAST_TAGS)) or (yield from self._sees_another_parameter())
        ):
            return True
        is_last = yield from cursor.is_finished()  # With no other tag to come, those are the model's last words.
        cursor.at = end
        return is_last

    def _sees_another_parameter(self) -> Parsing[bool]:
        """Whether a new parameter begins here. One that the schema lacks counts only after a single short line."""
        cursor, listed = self._cursor, self._expected.names
        is_one_line = cursor.at - self._start < SHORT and "\n" not in cursor.between(self._start, cursor.at)[:-1]
        with cursor.lookahead(), suppress(NotACallError):
            yield from cursor.expect(PARAMETER, self._opening)
            name = yield from self._read_parameters_name()
            return name not in self._seen and (name in listed or not listed or is_one_line)
        return False

    def _take_closing_tag(self) -> Parsing[bool]:
        """Takes `</parameter>`, which models also write with the parameter's name, with additions, or unclosed."""
        cursor = self._cursor
        if (yield from cursor.take("</parameter")):
            yield from cursor.run(r"[\w=]", MAX_NAME_LENGTH)
            yield from cursor.take(">")
            return True
        start = cursor.at
        if (yield from cursor.take(f"</{self._name}>")) and (yield from cursor.sees(PARAMETER, FUNCTION_CLOSE)):
            return True
        cursor.at = start
        return False

    def _is_the_last_call(self) -> Parsing[bool]:
        """Whether a call inside a value ends the output. Any other is an example, and is read as text."""
        cursor, start = self._cursor, self._cursor.at
        yield from cursor.take(CALL)
        if (yield from cursor.take(FUNCTION)):
            yield from cursor.run(NAME_CHARACTER, MAX_NAME_LENGTH)
        if not ((yield from cursor.take(">")) and (yield from cursor.sees(PARAMETER, FUNCTION_CLOSE))):
            cursor.at = start
            return False
        while cursor.at - start < _LOOKAHEAD:
            yield from cursor.run("[^<]", _LOOKAHEAD)
            if (yield from cursor.take(FUNCTION_CLOSE)):
                end = cursor.at
                yield from cursor.take(CALL_CLOSE)
                is_last = yield from cursor.is_finished()
                cursor.at = start if is_last else end
                return is_last
            if not (yield from cursor.peek()):
                break
            cursor.at += 1
        return False


def _fail_if_cut_off(cursor: Cursor) -> Parsing[None]:
    """Leaves the arguments unclosed if a limit or a stop string ended the output here, or in the next tag."""
    if (yield from cursor.take_last(*_TAGS)) and cursor.is_truncated:
        raise NotACallError


def _read_name(cursor: Cursor) -> Parsing[str]:
    """Reads the rest of an opening tag, whose bracket may be missing."""
    name = yield from cursor.run(r"[^>\n]", MAX_NAME_LENGTH)
    if (last := (yield from cursor.peek())) not in (">", "\n"):
        raise NotACallError
    cursor.at += last == ">"
    return name


def _unquoted(name: str) -> str:
    return name.strip("\"'" + SPACE)
