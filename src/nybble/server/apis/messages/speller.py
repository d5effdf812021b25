"""A message and its events."""

import base64
import hashlib
import uuid

from nybble.core.errors import NybbleError
from nybble.frontend.choice import Delta
from nybble.frontend.pieces import Piece
from nybble.server.apis.blocks import BlockSpeller, Events, read_arguments
from nybble.server.apis.fields import fault
from nybble.server.http.errors import anthropic_error_body
from nybble.server.http.wire import Json

_CARRIES_THOUGHT = "thought:"


def thought_in(signature: str) -> str:
    """The thought of a block that was sent empty, as `display: "omitted"` asks. Other signatures hold none."""
    if not signature.startswith(_CARRIES_THOUGHT):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRIES_THOUGHT)).decode()
    except ValueError:
        raise fault("messages", "has a thinking block whose signature is damaged. Send it back as it came.") from None


class MessageSpeller(BlockSpeller):
    def __init__(self, prompt_tokens: int, model: str, *, is_bound_by_context: bool, shows_thinking: bool) -> None:
        super().__init__(prompt_tokens)
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._length_reason = "model_context_window_exceeded" if is_bound_by_context else "max_tokens"
        self._shows_thinking = shows_thinking
        self._content: list[Json] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}
        self._has_broken_call = False

    def reply(self) -> Json:
        return {**self._head, "content": list(self._content), **self._stop, "usage": self._usage()}

    def _begin(self) -> Events:
        yield {"type": "message_start", "message": self.reply()}

    def _open(self, first: Piece) -> Events:
        yield {"type": "content_block_start", "index": len(self._content), "content_block": _empty_block(first)}

    def _extend(self, piece: Piece) -> Events:
        if piece.call:
            yield self._delta("input_json", partial_json=piece.text)
        elif piece.kind == "text":
            yield self._delta("text", text=piece.text)
        elif self._shows_thinking:
            yield self._delta("thinking", thinking=piece.text)

    def _close(self, whole: Piece, *, is_complete: bool) -> Events:
        block = _empty_block(whole)
        if whole.call:
            block["input"] = self._input(whole.text)
        elif whole.kind == "text":
            block["text"] = whole.text
        else:
            signature = self._signature(whole.text.encode())
            block |= {"thinking": whole.text if self._shows_thinking else "", "signature": signature}
            yield self._delta("signature", signature=signature)
        yield {"type": "content_block_stop", "index": len(self._content)}
        self._content.append(block)

    def _finish(self, last: Delta) -> Events:
        sequence = last.stop_reason if isinstance(last.stop_reason, str) else None
        self._stop = {"stop_reason": self._stop_reason(last), "stop_sequence": sequence}
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        yield {"type": "message_stop"}

    def _fail(self, error: NybbleError) -> Events:
        yield anthropic_error_body(error)

    def _signature(self, thought: bytes) -> str:
        if self._shows_thinking:  # Nothing checks it, but some clients drop a block that has none from their history.
            return hashlib.sha256(thought).hexdigest()
        return _CARRIES_THOUGHT + base64.b64encode(thought).decode()

    def _input(self, arguments: str) -> Json:
        """Of arguments that break off, it is what Anthropic's clients make of the stream: the values that are whole."""
        if (parsed := read_arguments(arguments)) is None:
            self._has_broken_call = True
            parsed = read_arguments(arguments, allow_partial=True)
        return {"INVALID_JSON": arguments} if parsed is None else parsed

    def _stop_reason(self, last: Delta) -> str:
        if last.finish_reason == "length":
            return self._length_reason
        if last.finish_reason == "repetition":
            return "max_tokens"  # Anthropic's only word for a reply that was cut short.
        if isinstance(last.stop_reason, str):
            return "stop_sequence"
        if self._has_broken_call:
            return "schema_enforcement_failed"  # Tells the client not to run the calls.
        return "tool_use" if any(block["type"] == "tool_use" for block in self._content) else "end_turn"

    def _usage(self) -> Json:
        return {
            "input_tokens": self._prompt_tokens - self._cached_tokens,  # Anthropic's counts do not overlap.
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"thinking_tokens": self._thinking_tokens},
        }

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": f"{kind}_delta", **fields}
        return {"type": "content_block_delta", "index": len(self._content), "delta": delta}


def _empty_block(piece: Piece) -> Json:
    if piece.call:
        return {"type": "tool_use", "id": piece.call.id, "name": piece.call.name, "input": {}}
    if piece.kind == "thinking":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}
