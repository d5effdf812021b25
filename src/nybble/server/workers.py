"""Runs the work on a request's text and media off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from nybble.server.wire import Json

MEDIA_THREADS = 16  # Most of them wait, for a download or for their turn to decode.

Result = TypeVar("Result")


class Workers:
    """Requests with media have threads of their own, so that slow downloads never hold up text."""

    def __init__(self) -> None:
        self._for_media = ThreadPoolExecutor(MEDIA_THREADS, "media")

    async def run(self, work: Callable[[Json], Result], body: Json) -> Result:
        threads = self._for_media if _has_media(body) else None
        return await asyncio.get_running_loop().run_in_executor(threads, work, body)


def _has_media(body: Json) -> bool:
    """The body has not been checked yet, so anything may be anything."""
    contents = (message.get("content") for message in _objects(body.get("messages")))
    return any(part.get("type") != "text" for content in contents for part in _objects(content))


def _objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
