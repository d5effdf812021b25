"""Turns a caller's loose values into a typed record, or into an error that names the field."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from nybble.core.errors import RequestError

Record = TypeVar("Record", bound=msgspec.Struct)


def checked(values: Mapping[str, Any], kind: type[Record]) -> Record:
    """None counts as unset, and names that `kind` does not know are ignored."""
    given = {name: _plain(values[name]) for name in kind.__struct_fields__ if values.get(name) is not None}
    for name, value in given.items():
        _check_encodable(name, value)
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _name_the_field(str(error)) from None


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays become Python's, and 5.0 may stand for 5."""
    value = _from_numpy(value)
    if isinstance(value, list | tuple):
        return [_from_numpy(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _from_numpy(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _check_encodable(name: str, value: Any) -> None:
    """A Python string may hold half a surrogate pair, which no tokenizer, pipe or reply can carry."""
    try:
        msgspec.json.encode(value, enc_hook=repr)
    except UnicodeEncodeError:
        raise RequestError(f"Invalid `{name}`: it holds a lone surrogate. Send valid Unicode.", name) from None
    except RecursionError:
        raise RequestError(f"Invalid `{name}`: it is nested too deeply.", name) from None


def _name_the_field(message: str) -> RequestError:
    if found := re.fullmatch(r"(?P<problem>.*) - at .*`\$\.(?P<path>(?P<field>\w+).*)`", message, re.DOTALL):
        return RequestError(f"Invalid `{found['path']}`: {found['problem']}.", found["field"])
    if found := re.fullmatch(r"Object missing required field `(\w+)`", message):
        return RequestError(f"`{found[1]}` is required.", found[1])
    return RequestError(message)
