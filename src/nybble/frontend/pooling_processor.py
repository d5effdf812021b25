"""The input processor of pooling models: from texts to requests, and from pooled vectors to embeddings and scores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from nybble.core.errors import ContextLengthError, RequestError
from nybble.core.messages import Request, Sampling
from nybble.core.pooling import RERANKER_HINT, Activation, EncoderSpec, PoolingSpec, Similarity
from nybble.frontend.input_processor import InputProcessor, Prompt, Reserve
from nybble.frontend.media.parts import MultiModalPrompt
from nybble.frontend.output_processor import Choice, Delta
from nybble.frontend.params import Options, PoolingOptions, PoolingTask
from nybble.frontend.score_template import ScoreTemplate, find_score_template
from nybble.frontend.tokenizer import NO_SPECIAL_TOKENS, SpecialTokens, TokenizedPrompt

# The limits of one call over HTTP.
MAX_POOLED_TOKENS = 2**20
MAX_POOLED_VALUES = 2**23
_TRUNCATE = "truncate_prompt_tokens"

Vectors = NDArray[np.float32]
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class PoolingJob(Generic[Answer]):
    """The engine requests of one call, and how their outputs make its answers."""

    choices: list[Choice]
    sources: list[list[Choice]]  # For each answer, the choices that it is made from.
    answers: Callable[[Sequence[Delta]], list[Answer]]  # Takes the result of each choice.


@dataclass(frozen=True)
class ScoreInputs:
    """The queries or the documents of a call to score or rerank."""

    field: str  # What errors call them.
    texts: Sequence[str]

    @classmethod
    def of(cls, field: str, given: str | Sequence[str]) -> Self:
        return cls(field, [given] if isinstance(given, str) else given)

    def with_fields(self) -> Iterable[tuple[str, str]]:
        return zip(self.texts, item_fields(self.field, len(self.texts)), strict=True)


def item_fields(field: str, count: int) -> list[str]:
    """Returns what errors call each item of a list. A single one may not have come in a list."""
    return [field] if count == 1 else [f"{field}[{index}]" for index in range(count)]


class PoolingProcessor:
    """Checks and tokenizes one call to embed, classify or score. Only a `trusted` call has no limit on its size."""

    def __init__(
        self, inputs: InputProcessor, task: PoolingTask | None, options: PoolingOptions, *, trusted: bool = False
    ) -> None:
        if task and options.task not in (None, task):
            raise RequestError(f"`task` is {options.task}, but this call is to {task}. Leave it out.", "task")
        self._task = task or options.task  # With neither, it is the model's own.
        self.spec = spec = _check_task(self._task, inputs.plan.pooling)
        self._inputs, self._options, self._trusted = inputs, options, trusted
        self._per_token = self._task == "token_embed"
        self._width = spec.hidden_size if self._per_token else spec.width
        context, keep = inputs.context_length, options.truncate_prompt_tokens
        self._keep = context if keep == -1 else keep
        if keep is not None and not (keep == -1 or 0 < keep <= context):
            raise RequestError(
                f"`{_TRUNCATE}` must be from 1 to the maximum context length of {context}, or -1 for that.", _TRUNCATE
            )
        if options.prompt_name not in (None, *spec.text.prompts):
            known = f"Choose from: {', '.join(spec.text.prompts)}" if spec.text.prompts else "It has none: leave it out"
            raise RequestError(f"This model has no prompt {options.prompt_name!r:.100}. {known}.", "prompt_name")
        self._template = self._score_template() if self._task == "score" and spec.labels and not spec.encoder else None
        if options.instruction and not (self._template and self._template.takes_instruction):
            raise RequestError(
                "`instruction` is only for a reranker whose prompt has a place for it. Put it in the text.",
                "instruction",
            )
        if options.dimensions and spec.labels:
            raise RequestError("`dimensions` is for embeddings, and this model classifies. Leave it out.", "dimensions")
        if (options.dimensions or 0) > self._width:
            raise RequestError(
                f"`dimensions` is {options.dimensions}, but this model's vectors have only {self._width}.", "dimensions"
            )

    def pool(self, prompts: Sequence[Prompt], reserve: Reserve | None = None) -> PoolingJob[Vectors]:
        """Returns a job that gives each prompt an embedding, one for each of its tokens, or a value for each class."""
        if self._task == "score":
            raise RequestError("The task score takes pairs of texts. Use /score or LLM.score.", "task")
        choices = self._choices(map(self._tokenize, prompts), reserve)
        return PoolingJob(choices, [[choice] for choice in choices], self._vectors)

    def score(self, queries: ScoreInputs, documents: ScoreInputs) -> PoolingJob[float]:
        """Returns a job that scores one query against every document, or each query against its own."""
        count = len(documents.texts)
        if len(queries.texts) not in (1, count):
            raise RequestError(
                f"`{queries.field}` must be one text, or one for each of the {count} in `{documents.field}`.",
                queries.field,
            )
        return (self._cross_encode if self.spec.labels else self._bi_encode)(queries, documents)

    def _cross_encode(self, queries: ScoreInputs, documents: ScoreInputs) -> PoolingJob[float]:
        """Runs each query and document as one input, whose single logit is the score."""
        lead = "" if self._template else self._instruction()
        firsts = [(text, self._encode(lead + text, queries.field)) for text in queries.texts]
        choices = self._choices(
            self._pair(*firsts[n % len(firsts)], text, field) for n, (text, field) in enumerate(documents.with_fields())
        )
        sources = [[choice] for choice in choices]
        return PoolingJob(choices, sources, lambda results: [vector.item() for vector in self._vectors(results)])

    def _score_template(self) -> ScoreTemplate | None:
        tokenizer = self._inputs.tokenizer
        source = find_score_template(tokenizer, self._inputs.template.source, self.spec)
        return ScoreTemplate(tokenizer, source, self._options.instruction or self._instruction()) if source else None

    def _pair(self, query: str, query_ids: list[int], document: str, field: str) -> TokenizedPrompt:
        template = self._template
        if template is None or template.is_applied_to(query):
            special = self._inputs.tokenizer.pair
        else:
            whole = self._encode(template.render(query, document), field)
            if not self._keep or len(whole) <= self._keep:
                self._check_tokens(whole, field, is_pair=True)
                return TokenizedPrompt(whole, None)
            special = template.special_tokens()
        return self._model_input([query_ids, self._encode(document, field)], special, field)

    def _bi_encode(self, queries: ScoreInputs, documents: ScoreInputs) -> PoolingJob[float]:
        """Embeds the queries and the documents apart, and scores by the similarity of their embeddings."""
        sides = (queries, ["query"]), (documents, ["document", "passage", "corpus"])
        choices = self._choices(
            self._tokenize(Prompt(text, field=field), prompt_names)
            for side, prompt_names in sides
            for text, field in side.with_fields()
        )
        pairs = [(n % len(queries.texts), len(queries.texts) + n) for n in range(len(documents.texts))]

        def scores(results: Sequence[Delta]) -> list[float]:
            vectors = self._vectors(results)
            return [_similarity(vectors[one], vectors[other], self.spec.similarity) for one, other in pairs]

        return PoolingJob(choices, [[choices[one], choices[other]] for one, other in pairs], scores)

    def _choices(self, inputs: Iterable[TokenizedPrompt], reserve: Reserve | None = None) -> list[Choice]:
        prompts, tokens = [], 0
        for prompt in inputs:  # They are tokenized one by one, so a call that is too large is refused early.
            prompts.append(prompt)
            tokens += len(prompt.token_ids)
            if not self._trusted:
                vectors = tokens if self._per_token else len(prompts)
                _check_size(tokens, MAX_POOLED_TOKENS, "tokens")
                _check_size(vectors * self._width, MAX_POOLED_VALUES, "values in its vectors")
        if reserve and (size := sum(prompt.pixel_bytes for prompt in prompts)):
            reserve(size)
        requests = (
            Request(
                id=next(self._inputs.request_ids),
                prompt=prompt.token_ids,
                sampling=Sampling(max_tokens=0),
                priority=self._options.priority,
                cache_salt=self._options.cache_salt,
                mm_items=prompt.render(),
                positions=prompt.positions,
                pooling=["all"] if self._per_token else self.spec.methods,
            )
            for prompt in prompts
        )
        return [Choice(n, request, None, Options(), self._inputs.tokenizer) for n, request in enumerate(requests)]

    def _tokenize(self, prompt: Prompt, prompt_names: Sequence[str] = ()) -> TokenizedPrompt:
        content, field = prompt.content, prompt.field
        is_plain = isinstance(content, str) and prompt.chat_format is None
        if self._options.prompt_name is not None and not is_plain:
            raise RequestError("`prompt_name` is only for plain text. Leave it out.", "prompt_name")
        if isinstance(content, MultiModalPrompt):
            tokenized = self._inputs.tokenize(prompt)
            if self._keep and len(tokenized.token_ids) > self._keep:
                raise RequestError(f"`{_TRUNCATE}` cannot cut an input with images or video. Shorten it.", _TRUNCATE)
            self._check_tokens(tokenized.token_ids, field)
            return tokenized
        if isinstance(content, list):
            return self._model_input([content], NO_SPECIAL_TOKENS, field)
        token_ids = self._encode((self._instruction(prompt_names) if is_plain else "") + content, field)
        special = self._inputs.tokenizer.single if prompt.add_special_tokens else NO_SPECIAL_TOKENS
        return self._model_input([token_ids], special, field)

    def _instruction(self, prompt_names: Sequence[str] = ()) -> str:
        """Returns the sentence-transformers prompt to put before a text. `prompt_names` suit it, the best first."""
        rules, asked = self.spec.text, self._options.prompt_name
        if asked is not None:
            return rules.prompts[asked]
        return next(filter(None, map(rules.prompts.get, prompt_names)), rules.default_prompt)

    def _encode(self, text: str, field: str) -> list[int]:
        text, side = text.lower() if self.spec.text.lower_case else text, self._options.truncation_side
        return self._inputs.tokenizer.encode_at_least(text, self._inputs.context_length, field=field, side=side)

    def _model_input(self, texts: list[list[int]], special: SpecialTokens, field: str) -> TokenizedPrompt:
        """Truncates one text or a pair, and adds the special tokens and an encoder's positions."""
        if self._keep and self._keep - special.size < len(texts):
            raise RequestError(f"`{_TRUNCATE}` leaves no room beside the special tokens. Raise it.", _TRUNCATE)
        token_ids, types = special.add_to(texts, self._keep, self._options.truncation_side)
        self._check_tokens(token_ids, field, is_pair=len(texts) == 2)
        while len(token_ids) > 1 and token_ids[-1] == self.spec.padding_id:
            token_ids.pop()
        encoder = self.spec.encoder
        return TokenizedPrompt(token_ids, None, _positions(encoder, token_ids, types) if encoder else b"")

    def _check_tokens(self, token_ids: list[int], item: str, *, is_pair: bool = False) -> None:
        field = item.partition("[")[0]
        if not token_ids:
            raise RequestError(f"`{item}` is empty. The model needs at least one token.", field)
        if len(token_ids) > (context := self._inputs.context_length):
            excess = f"`{item}`{' with its query' * is_pair} comes to at least {len(token_ids)}"
            raise ContextLengthError.of(context, f"{excess}. Shorten it, or set `{_TRUNCATE}` to -1.", field)
        self._inputs.check_token_ids(token_ids, field)

    def _vectors(self, results: Sequence[Delta]) -> list[Vectors]:
        """Cuts the pooled vectors to `dimensions` (Matryoshka embeddings), and only then normalizes them."""
        spec, shape = self.spec, (-1, self._width) if self._per_token else (self._width,)
        kept = self._options.dimensions or spec.dimensions
        vectors = [np.frombuffer(result.pooled, np.float32).reshape(shape)[..., :kept] for result in results]
        if self._options.activates(spec.use_activation):
            return [_activate(vector, spec.activation) for vector in vectors]
        return vectors


def _check_task(task: PoolingTask | None, spec: PoolingSpec | None) -> PoolingSpec:
    wanted = {"classify": "classify", "score": "score or rerank"}.get(task or "", "give embeddings")
    if spec is None:
        other = "a classifier" if task == "classify" else "one that can, or this one with --convert embed"
        hint = f" {RERANKER_HINT}" if task == "score" else ""
        raise RequestError(f"This model generates text, and cannot {wanted}. Serve {other}.{hint}", "model")
    if task == "classify" and not spec.labels:
        raise RequestError("This model gives embeddings, and cannot classify. Serve a classifier.", "model")
    if task in ("embed", "token_embed") and spec.labels:
        other = "score, rerank or classify" if spec.width == 1 else "classify"
        raise RequestError(
            f"This model is a classifier, and cannot {wanted}. Ask it to {other}, or serve it with --convert embed.",
            "model",
        )
    if task == "score" and len(spec.labels) > 1:
        raise RequestError(
            f"This model has {spec.width} classes, and cannot {wanted}. Ask it to classify, or serve a cross-encoder.",
            "model",
        )
    return spec


def _check_size(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise RequestError(f"This request has over {limit:,} {what}, which is the limit. Split it into several.")


def _positions(encoder: EncoderSpec, token_ids: list[int], types: list[int]) -> bytes:
    """Returns an encoder's position ids and token type ids, as `Request.positions` holds them."""
    positions = np.zeros((len(token_ids), 3), np.int32)
    if encoder.counts_from is None:
        positions[:, 0] = np.arange(len(token_ids))
    else:
        counted = np.not_equal(token_ids, encoder.counts_from)
        positions[:, 0] = encoder.counts_from + counted.cumsum() * counted
    positions[:, 1] = np.minimum(types, max(encoder.token_types - 1, 0))
    return positions.tobytes()


def _activate(x: Vectors, activation: Activation) -> Vectors:
    result: Vectors
    match activation:
        case "normalize":
            result = x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
        case "sigmoid":
            result = np.exp(-np.logaddexp(0, -x))  # This form cannot overflow.
        case "softmax":
            result = np.exp(x - x.max(-1, keepdims=True))
            result /= result.sum(-1, keepdims=True)
        case "tanh":
            result = np.tanh(x)
    return result


def _similarity(a: Vectors, b: Vectors, measure: Similarity) -> float:
    match measure:
        case "cosine":
            return float(_activate(a, "normalize") @ _activate(b, "normalize"))
        case "dot":
            return float(a @ b)
        case _:  # A distance is negated, so that higher is always closer.
            return -float(np.linalg.norm(a - b, 2 if measure == "euclidean" else 1))
