"""Runs the work on a request's text and media off the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from nybble.frontend.media.loader import is_remote
from nybble.server.wire import Json

MEDIA_THREADS = 16  # Most of them wait, for a download, for room or for their turn to decode.

Result = TypeVar("Result")


class Workers:
    """Text, media at hand and media to fetch each have their own threads, so none waits behind a slower kind."""

    def __init__(self) -> None:
        self._for_text = ThreadPoolExecutor(thread_name_prefix="text")
        self._for_media = ThreadPoolExecutor(MEDIA_THREADS, "media")
        self._for_fetching = ThreadPoolExecutor(MEDIA_THREADS, "fetching")

    async def run(self, work: Callable[[Json], Result], body: Json) -> Result:
        """If cancelled, it drops work that has not begun and waits out work that has, so none outlives the call."""
        job = self._threads_for(body).submit(work, body)
        result = asyncio.wrap_future(job)
        try:
            await asyncio.wait([result])
        except asyncio.CancelledError:
            job.cancel()
            await asyncio.gather(result, return_exceptions=True)
            raise
        return result.result()

    def _threads_for(self, body: Json) -> ThreadPoolExecutor:
        """The body has not been checked yet, so anything may be anything."""
        contents = (message.get("content") for message in _objects(body.get("messages")))
        media = [part for content in contents for part in _objects(content) if part.get("type") != "text"]
        if not media:
            return self._for_text
        return self._for_fetching if any(map(is_remote, _strings(media))) else self._for_media


def _strings(value: object) -> Iterator[str]:
    unread = [value]
    while unread:
        match unread.pop():
            case str(text):
                yield text
            case list(items):
                unread += items
            case dict(entries):
                unread += entries.values()


def _objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
