"""LMDeploy's own routes: `/generate` and `/v1/encode`."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated

from msgspec import Meta, Struct, field

from nybble.core.errors import RequestError
from nybble.frontend.admission import Reserve
from nybble.frontend.checks import checked
from nybble.frontend.choice import Delta
from nybble.frontend.conversation import Conversation, Message
from nybble.frontend.logprobs import clamp
from nybble.frontend.media.parts import Part
from nybble.frontend.options import INT32_MAX, Options
from nybble.frontend.prompts import Prompt
from nybble.frontend.tokenizer import check_characters
from nybble.server.apis.completions.envelope import chunks_then_done
from nybble.server.apis.dialects import BOOKKEEPING, PROMPT
from nybble.server.apis.fields import renaming
from nybble.server.apis.tables import Only, read, reading, table
from nybble.server.apis.translation import SAMPLING
from nybble.server.http.wire import Json
from nybble.server.routes import Routes
from nybble.server.service import Service

GENERATE_TOKENS = 128


def add_routes(routes: Routes) -> None:
    routes.to_engine("/generate", Generation, [[GenerateBody]])
    routes.to_function("/v1/encode", encode, [[EncodeBody]])


class GenerateBody(Options, kw_only=True):
    model: str = ""
    prompt: str | None = None
    input_ids: list[int] | None = None
    add_special_tokens: bool = True
    image_data: str | Json | Annotated[list[str | Json], Meta(max_length=2**14)] = field(default_factory=list)
    mm_processor_kwargs: Json = field(default_factory=dict)
    max_tokens: Annotated[int, Meta(ge=1, le=INT32_MAX)] | None = None
    return_logprob: bool = False
    stream: bool = False


class EncodeBody(Struct, kw_only=True):
    input: str | Annotated[list[str], Meta(max_length=2048)]
    do_preprocess: bool = False
    add_bos: bool = True


GENERATE_FIELDS = table(
    GenerateBody,
    SAMPLING,
    read("input_ids image_data return_logprob"),
    {
        "top_logprobs_num": Only(0, remedy="Use `logprobs` on /v1/completions."),
        "logprob_start_len": Only(-1, remedy="Use `prompt_logprobs` on /v1/completions."),
        "sampling_params": Only({}, remedy="Put its fields at the top of the body."),  # SGLang's, as is the next.
        "lora_path": Only(remedy="Choose an adapter by `model`."),
    },
)
ENCODE_FIELDS = table(EncodeBody, BOOKKEEPING, PROMPT, {"chat_template_kwargs": Only({})})


class Generation:
    def __init__(self, service: Service, reserve: Reserve, given: Json) -> None:
        with reading(given, GENERATE_FIELDS) as values:
            body = checked(values | {"logprobs": None}, GenerateBody)
            content = body.input_ids if body.prompt is None else body.prompt
            if content is None or None not in (body.prompt, body.input_ids):
                raise RequestError("Send exactly one of `prompt` and `input_ids`.", "prompt")
            options = body.to_options(
                max_tokens=body.max_tokens or min(GENERATE_TOKENS, service.frontend.context_length),
                logprobs=0 if body.return_logprob else None,
            )
            with renaming(
                {"multi_modal_data": "image_data", "prompt": "input_ids" if body.prompt is None else "prompt"}
            ):
                self.choices = service.admit([_prompt(service, content, body)], options, reserve)
        self.is_streamed = body.stream
        self._has_logprobs = body.return_logprob
        self._completion_tokens = 0

    def whole(self, results: list[Delta]) -> Json:
        return self._spell(*results)

    def stream(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        return chunks_then_done(deltas, self._spell)

    def _spell(self, delta: Delta) -> Json:
        self._completion_tokens += len(delta.token_ids)
        logprobs = None
        if self._has_logprobs:
            logprobs = [(clamp(each.logprob), id) for each, id in zip(delta.logprobs, delta.token_ids, strict=True)]
        about = {
            "prompt_tokens": len(self.choices[0].request.prompt),
            "completion_tokens": self._completion_tokens,
            "finish_reason": delta.finish_reason and {"type": delta.finish_reason},
            "output_token_logprobs": logprobs,
        }
        return {"text": delta.text, "output_ids": delta.token_ids, "meta_info": about}


def _prompt(service: Service, content: str | list[int], body: GenerateBody) -> Prompt:
    if isinstance(content, list):  # Beside images they are decoded, which would drop an unknown one.
        service.frontend.in_vocabulary(content, "input_ids")
    images = body.image_data if isinstance(body.image_data, list) else [body.image_data]
    attachments = [
        Part("image_url", image_url=image).attachment(f"image_data[{index}]", trusted=False)
        for index, image in enumerate(images)
    ]
    prompt = service.frontend.prompts.with_placeholders(content, attachments, body.mm_processor_kwargs)
    return prompt if body.add_special_tokens else replace(prompt, add_special_tokens=False)


def encode(service: Service, given: Json) -> Json:
    with reading(given, ENCODE_FIELDS) as values:
        body = checked(values, EncodeBody)
    with renaming({"prompt": "input", "messages": "input"}):
        if isinstance(body.input, str):
            token_ids = _encode(service, body.input, body)
            return {"input_ids": token_ids, "length": len(token_ids)}
        check_characters(sum(map(len, body.input)), "input")
        rows = [_encode(service, text, body) for text in body.input]
        return {"input_ids": rows, "length": list(map(len, rows))}


def _encode(service: Service, text: str, body: EncodeBody) -> list[int]:
    prompts = service.frontend.prompts
    if not body.do_preprocess:
        return prompts.tokenize(Prompt(text, body.add_bos)).token_ids
    token_ids = prompts.tokenize(prompts.of_conversation(Conversation(messages=[Message("user", text)]))).token_ids
    start_token = service.frontend.tokenizer.require("input").bos_token_id  # The template writes it, if anything does.
    return token_ids[1:] if not body.add_bos and token_ids[:1] == [start_token] else token_ids
