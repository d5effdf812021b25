"""Embeddings, pooling, classes, scores and reranking. None of them streams."""

import base64
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal

from msgspec import Meta, Struct

from nybble.core.errors import RequestError
from nybble.frontend.admission import Reserve
from nybble.frontend.checks import checked
from nybble.frontend.choice import Choice, Delta
from nybble.frontend.conversation import Conversation
from nybble.frontend.pooling.admission import MOST_TOKENS, Admission, Answer, Job, Texts, places_in
from nybble.frontend.pooling.options import PoolingOptions
from nybble.frontend.pooling.vectors import Vectors
from nybble.frontend.prompts import Prompt
from nybble.frontend.tokenizer import check_characters
from nybble.server.apis.dialects import BOOKKEEPING, CONVERSATION, PROMPT, read_conversation
from nybble.server.apis.tables import Only, no_effect, reading, table
from nybble.server.http.wire import Json
from nybble.server.reply import Exchange
from nybble.server.routes import Routes
from nybble.server.service import Service

MOST_INPUTS = 2048
PAIR_NAMES = (("text_1", "text_2"), ("queries", "documents"), ("queries", "items"), ("data_1", "data_2"))

SomeTexts = str | Annotated[list[str], Meta(min_length=1, max_length=MOST_INPUTS)]


def add_routes(routes: Routes) -> None:
    for path, admit, body in (
        ("/v1/embeddings", embeddings, VectorBody),
        ("/pooling", pooling, VectorBody),
        ("/classify", classify, Body),
    ):
        routes.to_engine(path, admit, [[body, Inputs], [body, Conversation]])
    for path in "/score", "/v1/score":
        routes.to_engine(path, score, [[ScoreBody]])
    for path in "/rerank", "/v1/rerank", "/v2/rerank":
        routes.to_engine(path, rerank, [[RerankBody]])


class Body(PoolingOptions, kw_only=True):
    model: str = ""
    request_id: Annotated[str, Meta(max_length=256)] = ""


class Inputs(Struct, kw_only=True):
    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    add_special_tokens: bool = True


class VectorBody(Body, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"  # This and the next are for base64.
    endianness: Literal["native", "little", "big"] = "native"

    def spell(self, vectors: Vectors) -> Any:
        if self.encoding_format == "float":
            return vectors.tolist()
        stored = vectors.astype(self.embed_dtype)
        return base64.b64encode((stored.byteswap() if self.endianness == "big" else stored).tobytes()).decode()


class ScoreBody(Body, kw_only=True):
    """It has one of the `PAIR_NAMES`."""

    text_1: SomeTexts | None = None
    text_2: SomeTexts | None = None
    queries: SomeTexts | None = None
    documents: SomeTexts | None = None
    items: SomeTexts | None = None
    data_1: SomeTexts | None = None
    data_2: SomeTexts | None = None


class Document(Struct):
    text: str


class RerankBody(Body, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=MOST_INPUTS)]
    top_n: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 0
    return_documents: bool = True


_COMMON = table(
    BOOKKEEPING,
    PROMPT,
    no_effect("mm_processor_kwargs"),  # Unless there are `messages`.
    dict.fromkeys(
        ("max_tokens_per_doc", "max_tokens_per_query", "max_chunks_per_doc"),
        Only(0, remedy="Use `truncate_prompt_tokens`."),
    ),
    {
        "stream": Only(False),
        "instruction": Only("", remedy="Put it in the text."),
        "padding": Only("do_not_pad"),
        "rank_fields": Only([], ["text"]),
        "embd_normalize": Only(2, remedy="For vectors that are not normalized, set `use_activation` to false."),
    },
)
_TEXTS = table(_COMMON, Inputs, CONVERSATION, {"content": Only(remedy="Send it as `input`.")})
_PAIRS = table(_COMMON, {"add_special_tokens": Only(True), "chat_template_kwargs": Only({})})
VECTOR_FIELDS = table(_TEXTS, VectorBody)
CLASSIFY_FIELDS = table(_TEXTS, Body)
SCORE_FIELDS = table(_PAIRS, ScoreBody)
RERANK_FIELDS = table(_PAIRS, RerankBody, {"texts": Only(remedy="Send them as `documents`.")})


def embeddings(service: Service, reserve: Reserve, given: Json) -> Exchange:
    with reading(given, VECTOR_FIELDS) as values:
        body = checked(values, VectorBody)
    job = Admission(service.frontend, "embed", body).pool(_prompts(service, values), reserve)
    return _listing(service, body, "embd", job, lambda each: {"object": "embedding", "embedding": body.spell(each)})


def pooling(service: Service, reserve: Reserve, given: Json) -> Exchange:
    with reading(given, VECTOR_FIELDS) as values:
        body = checked(values, VectorBody)
    job = Admission(service.frontend, None, body).pool(_prompts(service, values), reserve)
    return _listing(service, body, "pool", job, lambda each: {"object": "pooling", "data": body.spell(each)})


def classify(service: Service, reserve: Reserve, given: Json) -> Exchange:
    with reading(given, CLASSIFY_FIELDS) as values:
        body = checked(values, Body)
    admission = Admission(service.frontend, "classify", body)

    def entry(probs: Vectors) -> Json:
        return {"label": admission.spec.labels[probs.argmax()], "probs": probs.tolist(), "num_classes": len(probs)}

    return _listing(service, body, "classify", admission.pool(_prompts(service, values), reserve), entry)


def score(service: Service, reserve: Reserve, given: Json) -> Exchange:
    with reading(given, SCORE_FIELDS) as values:
        body = checked(values, ScoreBody)
    admission = Admission(service.frontend, "score", body)
    present = {name for pair in PAIR_NAMES for name in pair if getattr(body, name) is not None}
    names = next((pair for pair in PAIR_NAMES if present == set(pair)), None)
    if names is None:
        pairs = "; ".join(f"`{first}` and `{second}`" for first, second in PAIR_NAMES)
        raise RequestError(f"Give exactly one of these pairs: {pairs}.", "text_1")
    queries, documents = (Texts.of(name, getattr(body, name)) for name in names)
    check_characters(sum(map(len, [*queries.texts, *documents.texts])), documents.field)
    job = admission.score(queries, documents)
    return _listing(service, body, "score", job, lambda each: {"object": "score", "score": each})


def rerank(service: Service, reserve: Reserve, given: Json) -> Exchange:
    with reading(given, RERANK_FIELDS) as values:
        body = checked(values, RerankBody)
    admission = Admission(service.frontend, "score", body)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    check_characters(sum(map(len, [body.query, *texts])), "documents")

    def ranking(scores: list[float]) -> Json:
        best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
        shown = [{"document": {"text": text}} if body.return_documents else {} for text in texts]
        return {"results": [{"index": index, **shown[index], "relevance_score": scores[index]} for index in best]}

    job = admission.score(Texts.of("query", body.query), Texts("documents", texts))
    return _Answering(job, _head(service, body, "rerank"), ranking)


@dataclass(frozen=True)
class _Answering(Generic[Answer]):
    job: Job[Answer]
    head: Json
    spell: Callable[[list[Answer]], Json]
    is_streamed = False

    @property
    def choices(self) -> list[Choice]:
        return self.job.choices

    def whole(self, results: list[Delta]) -> Json:
        tokens = sum(len(choice.request.prompt) for choice in self.choices)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return self.head | self.spell(self.job.answers(results)) | {"usage": usage}


def _listing(service: Service, body: Body, kind: str, job: Job[Answer], entry: Callable[[Answer], Json]) -> Exchange:
    head = _head(service, body, kind) | {"object": "list", "created": int(time.time())}
    return _Answering(job, head, lambda answers: {"data": [{"index": n} | entry(x) for n, x in enumerate(answers)]})


def _head(service: Service, body: Body, kind: str) -> Json:
    return {"id": f"{kind}-{body.request_id or uuid.uuid4().hex}", "model": service.name}


def _prompts(service: Service, values: Json) -> list[Prompt]:
    if values.get("messages") is not None:
        if values.get("input") is not None:
            raise RequestError("Give `input` or `messages`, not both.", "input")
        opens_reply = values.get("add_generation_prompt") or False  # Unlike in a chat, no reply follows by default.
        conversation = read_conversation(values | {"add_generation_prompt": opens_reply})
        return [service.frontend.prompts.of_conversation(conversation)]
    if isinstance(unread := values.get("input"), list) and len(unread) > MOST_TOKENS:  # Which would take long to check.
        raise RequestError(f"`input` has {len(unread):,} entries; the limit is {MOST_TOKENS:,} tokens.", "input")
    body = checked(values, Inputs)
    given: list[Any] = [body.input] if isinstance(body.input, str) else body.input
    if len(set(map(type, given))) > 1:
        raise RequestError("`input` must be text, token ids, or a list of either, and not a mixture.", "input")
    contents = [given] if isinstance(given[0], int) else given
    if len(contents) > MOST_INPUTS:
        raise RequestError(f"`input` has {len(contents):,} entries; the limit is {MOST_INPUTS:,}.", "input")
    check_characters(sum(len(each) for each in contents if isinstance(each, str)), "input")
    places = places_in("input", len(contents))
    return [Prompt(each, body.add_special_tokens, place) for each, place in zip(contents, places, strict=True)]
