"""A response and its events."""

import itertools
import time
import uuid
from collections.abc import Mapping

from nybble.core.errors import NybbleError, RequestError
from nybble.frontend.choice import Delta
from nybble.frontend.pieces import Piece
from nybble.server.apis.blocks import BlockSpeller, Events, read_arguments
from nybble.server.http.errors import error_body
from nybble.server.http.wire import Json

ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}


class ResponseSpeller(BlockSpeller):
    def __init__(self, prompt_tokens: int, settings: Json, spellings: Mapping[str, Json]) -> None:
        super().__init__(prompt_tokens)
        self._head = {"id": _new_id("resp"), "object": "response", "created_at": int(time.time()), **settings}
        self._state: Json = {"status": "in_progress", "error": None, "incomplete_details": None, "usage": None}
        self._spellings = spellings
        self._output: list[Json] = []
        self._item_id = ""
        self._sequence = itertools.count()

    def reply(self) -> Json:
        return self._head | self._state | {"output": list(self._output)}

    def _begin(self) -> Events:
        yield self._event("response.created", response=self.reply())
        yield self._event("response.in_progress", response=self.reply())

    def _open(self, first: Piece) -> Events:
        self._item_id = _new_id(ID_PREFIXES[first.kind])
        item = self._item(first, None, "in_progress")
        yield self._event("response.output_item.added", output_index=len(self._output), item=item)
        if not first.call:
            yield self._item_event("content_part.added", content_index=0, part=_part(first, ""))

    def _extend(self, piece: Piece) -> Events:
        if not self._is_custom(piece):  # Its text is inside JSON, and is sent when whole.
            yield self._text_event(piece, "delta", delta=piece.text)

    def _close(self, whole: Piece, *, is_complete: bool) -> Events:
        item = self._item(whole, whole.text, "completed" if is_complete else "incomplete")
        if self._is_custom(whole):
            yield self._item_event("custom_tool_call_input.delta", delta=item["input"])
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        elif whole.call:
            yield self._text_event(whole, "done", name=item["name"], arguments=whole.text)
        else:
            yield self._text_event(whole, "done", text=whole.text)
            yield self._item_event("content_part.done", content_index=0, part=_part(whole, whole.text))
        yield self._event("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _finish(self, last: Delta) -> Events:
        if last.finish_reason == "stop":
            yield self._end("completed", completed_at=int(time.time()))
        else:
            yield self._end("incomplete", incomplete_details={"reason": "max_output_tokens"})

    def _fail(self, error: NybbleError) -> Events:
        details = {
            "code": "invalid_prompt" if isinstance(error, RequestError) else "server_error",
            "message": str(error),
        }
        # The key `error` is what makes OpenAI's clients raise. Others wait for the response's last state.
        yield self._event("error", **details, param=None, error=error_body(error)["error"])
        yield self._end("failed", error=details)

    def _end(self, status: str, **why: object) -> Json:
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._thinking_tokens},
            "total_tokens": self._prompt_tokens + self._output_tokens,
        }
        self._state |= {"status": status, "usage": usage, **why}
        return self._event(f"response.{status}", response=self.reply())

    def _item(self, piece: Piece, text: str | None, status: str) -> Json:
        """With no `text`, it is the item as it opens."""
        item = {"id": self._item_id, "status": status}
        if call := piece.call:
            names = {"type": "function_call", "call_id": call.id, "name": call.name} | self._spellings.get(
                call.name, {}
            )
            if self._is_custom(piece):
                return item | names | {"input": _input(text or "")}
            return item | names | {"arguments": text or ""}
        content = [] if text is None else [_part(piece, text)]
        if piece.kind == "thinking":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _is_custom(self, piece: Piece) -> bool:
        return bool(piece.call and self._spellings.get(piece.call.name, {}).get("type") == "custom_tool_call")

    def _text_event(self, piece: Piece, step: str, **fields: object) -> Json:
        match piece.kind:
            case "thinking":
                return self._item_event(f"reasoning_text.{step}", content_index=0, **fields)
            case "text":
                return self._item_event(f"output_text.{step}", content_index=0, logprobs=[], **fields)
            case "call":
                return self._item_event(f"function_call_arguments.{step}", **fields)

    def _item_event(self, kind: str, **fields: object) -> Json:
        return self._event(f"response.{kind}", item_id=self._item_id, output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence), **fields}


def _input(arguments: str) -> str:
    """A custom tool's text. If the model wrote other arguments, the tool gets those, and can say what is wrong."""
    text = (read_arguments(arguments) or {}).get("input")
    return text if isinstance(text, str) else arguments


def _part(piece: Piece, text: str) -> Json:
    if piece.kind == "thinking":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
