"""Reads bodies that nest objects of many types, so that an error names the place, and what may stand there."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from nybble.core.errors import RequestError
from nybble.frontend.checks import checked
from nybble.server.http.wire import Json


def fault(place: str, problem: str) -> RequestError:
    return RequestError(f"`{place}` {problem}", field_of(place))


def field_of(place: str) -> str:
    """The field at the top of the body that holds a place such as `input[2].content`."""
    return place.partition("[")[0].partition(".")[0]


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Replaces `names` in a RequestError's field, and where its message quotes them."""

    def rename(quoted: re.Match[str]) -> str:
        place, field = quoted[1], field_of(quoted[1])
        renamed = names.get(field, field)
        return f"`{names.get(place, place if renamed == field else renamed)}`"

    try:
        yield
    except RequestError as error:
        field = error.field and field_of(names.get(error.field, error.field))
        raise RequestError(re.sub(r"`([^`]+)`", rename, str(error)), field) from None


def one_of(values: Json, place: str, kinds: Sequence[type[Struct]], *, usual: str | None = None) -> Any:
    """A record of the kind whose tag is the object's `type`, or is `usual` if it has none."""
    tags = [str(kind.__struct_config__.tag) for kind in kinds]
    if (tag := values.get("type") or usual) not in tags:
        problem = "has no `type`" if tag is None else f"has the type {tag!r:.100}, which is not supported here"
        raise fault(place, f"{problem}. Leave it out, or send one of: {', '.join(tags)}.")
    try:
        return checked(values, kinds[tags.index(tag)])
    except RequestError as error:
        raise RequestError(str(error).replace("`", f"`{place}.", 1), field_of(place)) from None


def each_of(
    items: Sequence[Json], place: str, kinds: Sequence[type[Struct]], *, usual: str | None = None
) -> Iterator[tuple[str, Any]]:
    """Each item's own place, and its record."""
    for index, item in enumerate(items):
        yield f"{place}[{index}]", one_of(item, f"{place}[{index}]", kinds, usual=usual)
