"""Command-line flags, derived from the fields of a settings record and spelled as vLLM spells them."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, get_args

import msgspec
from msgspec import Struct
from msgspec import inspect as types
from msgspec.structs import FieldInfo

ALIASES: Mapping[str, str] = {
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "gpu_memory_utilization": "--device-memory-utilization",
}


def add_flags(parser: argparse.ArgumentParser, record: type[Struct], title: str) -> None:
    """A flag that is not given stays out of the parsed arguments, so the record's own default applies."""
    group = parser.add_argument_group(title)
    for field in msgspec.structs.fields(record):
        names = ["--" + field.name.replace("_", "-"), *([ALIASES[field.name]] if field.name in ALIASES else [])]
        group.add_argument(*names, dest=field.name, default=argparse.SUPPRESS, help=_help(field), **_reading(field))
        if field.name.startswith("enable_"):
            disable = names[0].replace("enable", "disable", 1)
            group.add_argument(
                disable, dest=field.name, action="store_false", default=argparse.SUPPRESS, help=argparse.SUPPRESS
            )


def given_flags(arguments: argparse.Namespace, record: type[Struct]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in record.__struct_fields__}


def with_dashes(words: Sequence[str]) -> list[str]:
    """`--max_model_len=8k` is `--max-model-len=8k`."""
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]


def _help(field: FieldInfo) -> str:
    text: str = get_args(field.type)[-1].description
    if field.default is True:
        return f"{text} (default: on)"
    is_worth_showing = isinstance(field.default, str | int | float) and field.default is not False
    return f"{text} (default: {field.default})" if is_worth_showing and "default:" not in text else text


def _reading(field: FieldInfo) -> dict[str, Any]:
    """The arguments of `add_argument` that say how the flag's value is read."""
    match _plain(types.type_info(field.type)):
        case types.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case types.LiteralType():
            return {"choices": get_args(get_args(field.type)[0])}
        case types.ListType():
            return {"action": "extend", "nargs": "+", "metavar": "TEXT"}
        case types.DictType() if field.name == "limit_mm_per_prompt":
            return {"type": partial(_read, field, _counts, "like image=4,video=1, or JSON"), "metavar": "COUNTS"}
        case types.DictType():
            return {"type": partial(_read, field, msgspec.json.decode, "a JSON object"), "metavar": "JSON"}
        case types.IntType():
            return {"type": partial(_read, field, _count, "a whole number, such as 4096, 32k or 32K"), "metavar": "N"}
        case types.FloatType():
            return {"type": partial(_read, field, float, "a number"), "metavar": "X"}
        case _:
            return {"metavar": "TEXT"}


def _plain(kind: types.Type) -> types.Type:
    """The type without its help text, and without None."""
    match kind:
        case types.Metadata():
            return _plain(kind.type)
        case types.UnionType():
            return _plain(kind.types[0])
        case _:
            return kind


def _read(field: FieldInfo, parse: Callable[[str], object], expected: str, text: str) -> object:
    if field.name == "max_model_len" and text in ("auto", "-1"):
        return None
    try:
        value = parse(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}") from None
    try:
        return msgspec.convert(value, field.type)
    except msgspec.ValidationError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not allowed: {error}") from None


def _count(text: str) -> int:
    """A small suffix is a power of 1000, and a capital one a power of 1024."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text)):
        return int(text)
    number, suffix = found.groups()
    return int(Fraction(number) * (1000 if suffix.islower() else 1024) ** ("kmgt".index(suffix.lower()) + 1))


def _counts(text: str) -> object:
    """JSON, or older vLLM's `image=4,video=1`."""
    if "=" not in text:
        return msgspec.json.decode(text)
    return {kind.strip().lower(): int(count) for kind, count in (pair.split("=") for pair in text.split(","))}
