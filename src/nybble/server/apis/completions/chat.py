"""`/v1/chat/completions`."""

from typing import Literal

from nybble.core.errors import RequestError
from nybble.core.messages import TokenLogprobs
from nybble.frontend.admission import Reserve
from nybble.frontend.checks import checked
from nybble.frontend.choice import Delta
from nybble.frontend.logprobs import clamp
from nybble.frontend.options import CountOrAll
from nybble.frontend.pieces import Call
from nybble.frontend.tokenizer import check_characters
from nybble.server.apis.completions.bodies import GenerationBody
from nybble.server.apis.completions.envelope import OpenAIExchange
from nybble.server.apis.completions.formats import FORMAT_FIELDS
from nybble.server.apis.dialects import CONVERSATION, GENERATION, read_conversation
from nybble.server.apis.fields import renaming
from nybble.server.apis.tables import read, reading, table
from nybble.server.http.wire import Json
from nybble.server.service import Service


class ChatBody(GenerationBody, kw_only=True):
    """The same JSON object also holds the fields of a Conversation."""

    logprobs: bool = False
    top_logprobs: CountOrAll = 0
    include_reasoning: bool = True
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"  # llama.cpp's. "none" leaves thinking in the text.


CHAT_FIELDS = table(ChatBody, GENERATION, FORMAT_FIELDS, CONVERSATION, read("reasoning_format"))


class ChatCompletion(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, reserve: Reserve, given: Json) -> None:
        with reading(given, CHAT_FIELDS) as values:
            body, conversation = checked(values, ChatBody), read_conversation(values)
            frontend = service.frontend
            if body.top_logprobs and not body.logprobs:
                raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
            shows_thinking = body.include_reasoning and frontend.prompts.has_thinking_marks
            self._is_raw = shows_thinking and body.reasoning_format == "none"
            if self._is_raw and conversation.toolbox:
                raise RequestError(
                    '`reasoning_format` cannot be "none" with `tools`. Leave it out.', "reasoning_format"
                )
            limit, max_tokens = body.limit()
            options = body.options(
                max_tokens=max_tokens,
                logprobs=frontend.logprob_count(body.top_logprobs, "top_logprobs") if body.logprobs else None,
                prompt_logprobs=body.prompt_logprobs,
            )
            last = conversation.messages[-1]
            self._echoed = last.text if body.echo and last.role == "assistant" else ""
            check_characters(len(self._echoed) * body.n, "echo")
            with renaming({"structured_outputs": body.one_format()[0], "max_tokens": limit}):
                super().__init__(service, body, service.chat(conversation, options, reserve))
        self._shows_thinking = body.include_reasoning
        self._latest_calls: dict[int, Call] = {}  # By choice.

    def _choice(self, delta: Delta) -> Json:
        choice = super()._choice(delta)
        is_cut = delta.finish_reason != "stop" or isinstance(delta.stop_reason, str)
        return choice if is_cut or delta.index not in self._latest_calls else choice | {"finish_reason": "tool_calls"}

    def _message(self, delta: Delta) -> Json:
        thought, text = ("".join(p.text for p in delta.pieces if p.kind == kind) for kind in ("thinking", "text"))
        if self._is_raw:
            thought, text = "", delta.text
        message: Json = {"role": "assistant", "content": self._echoed + text} if delta.is_first else {"content": text}
        if thought and self._shows_thinking:
            message |= {"reasoning": thought, "reasoning_content": thought}
        if calls := [self._call(delta.index, piece.call, piece.text) for piece in delta.pieces if piece.call]:
            message["tool_calls"] = calls
        return message | {"content": message["content"] or None} if thought or calls else message

    def _call(self, choice: int, call: Call, arguments: str) -> Json:
        """A stream names a call once, and from then on gives only its index."""
        place = {"index": call.index} if self.is_streamed else {}
        if self._latest_calls.get(choice) == call:
            return place | {"function": {"arguments": arguments}}
        self._latest_calls[choice] = call
        return place | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _content(self, delta: Delta) -> Json:
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": list(map(self._position, delta.token_ids, delta.logprobs))}
        return {"delta" if self.is_streamed else "message": self._message(delta), "logprobs": logprobs}

    def _shared_content(self, delta: Delta) -> Json:
        return self._about_the_prompt(delta) if delta.index == 0 else {}

    def _position(self, token: int, scores: TokenLogprobs) -> Json:
        top = {token: scores.logprob} if self._body.logprob_token_ids else {}  # As in vLLM, it comes before those.
        top.update(zip(scores.top_ids, scores.top_logprobs, strict=True))
        return self._entry(token, scores.logprob) | {"top_logprobs": list(map(self._entry, top, top.values()))}

    def _entry(self, token: int, logprob: float) -> Json:
        spelled = list(self._tokenizer.token_bytes(token))
        return {"token": self._token_name(token), "logprob": clamp(logprob), "bytes": spelled}
