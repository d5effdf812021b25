"""`/v1/chat/completions`."""

from nybble.core.errors import RequestError
from nybble.core.messages import TokenLogprobs
from nybble.frontend.admission import Reserve
from nybble.frontend.chat import Conversation
from nybble.frontend.checks import checked
from nybble.frontend.choice import Delta
from nybble.frontend.logprobs import clamp
from nybble.frontend.options import CountOrAll, TokenCount
from nybble.server.bodies import GenerationBody
from nybble.server.envelope import OpenAIExchange
from nybble.server.service import Service
from nybble.server.wire import Json


class ChatBody(GenerationBody, kw_only=True):
    """The same JSON object also holds the fields of a Conversation."""

    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: CountOrAll = 0


class ChatCompletion(OpenAIExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, reserve: Reserve, values: Json) -> None:
        body, conversation = checked(values, ChatBody), checked(values, Conversation)
        frontend = service.frontend
        if conversation.tools and values.get("tool_choice") != "none":
            raise RequestError(
                'This server cannot call `tools`. Leave them out, or set `tool_choice` to "none".', "tools"
            )
        if body.top_logprobs and not body.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        options = body.options(
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=frontend.logprob_count(body.top_logprobs, "top_logprobs") if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
        )
        prompt = frontend.prompts.of_conversation(conversation)
        super().__init__(service, body, frontend.admit([prompt], options, reserve))
        last = conversation.messages[-1]
        self._echoed = last.text if body.echo and last.role == "assistant" else ""

    def _content(self, delta: Delta) -> Json:
        message = (
            {"role": "assistant", "content": self._echoed + delta.text} if delta.is_first else {"content": delta.text}
        )
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": list(map(self._position, delta.token_ids, delta.logprobs))}
        return {"delta" if self.is_streamed else "message": message, "logprobs": logprobs}

    def _shared_content(self, delta: Delta) -> Json:
        return self._about_the_prompt(delta) if delta.index == 0 else {}

    def _position(self, token: int, scores: TokenLogprobs) -> Json:
        likeliest = list(map(self._entry, scores.top_ids, scores.top_logprobs))
        return self._entry(token, scores.logprob) | {"top_logprobs": likeliest}

    def _entry(self, token: int, logprob: float) -> Json:
        spelled = list(self._tokenizer.token_bytes(token))
        return {"token": self._token_name(token), "logprob": clamp(logprob), "bytes": spelled}
