"""Pooling models: whether a model generates, embeds or classifies, and what that changes in a plan.

The flags decide first, then the sentence-transformers files, then the family. The scheduler only gets other limits.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from tokenizers import Tokenizer

from nybble.checkpoint.sentence_transformers import (
    MODULES_FILE,
    SentenceTransformersConfig,
    convert,
    torch_class,
    unsupported,
)
from nybble.core.errors import StartupError
from nybble.core.pooling import RERANKER_HINT, ActivationSwitch, Method, PoolingSpec
from nybble.core.settings import Count, Settings, flag_name
from nybble.layers.pooler import Dense, DenseActivation, LogitScore
from nybble.models.base import Model
from nybble.models.decoder import LanguageModel

_CACHE_SIZES = "kv_cache_memory_bytes", "num_gpu_blocks_override"
_METHODS: dict[str, Method] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_DENSE_ACTIVATIONS: dict[str, DenseActivation | None] = {"Tanh": "tanh", "GELU": "gelu", "Identity": None}
_SCORE_ACTIVATIONS: dict[str, Literal["sigmoid", "tanh"] | None] = {
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Identity": None,
}


class _PoolerConfig(ActivationSwitch, forbid_unknown_fields=True):
    """The keys of --pooler-config."""

    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    seq_pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    dimensions: Count | None = None

    @property
    def methods(self) -> list[Method]:
        name = self.seq_pooling_type or self.pooling_type
        return [_METHODS[name]] if name else []


class _HeadConfig(Struct):
    """The keys of config.json that matter only to a model that pools."""

    id2label: dict[str, str] = {}
    num_labels: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None
    pad_token_id: int | None = None
    # vLLM's keys for a language model that reranks. The tokens are those for no and for yes, or only the second.
    classifier_from_token: Annotated[list[str], Meta(max_length=2)] | None = None
    is_original_qwen3_reranker: bool = False
    method: str | None = None

    @property
    def labels(self) -> list[str]:
        count = len(self.id2label) or self.num_labels or 2
        return [self.id2label.get(str(number), f"LABEL_{number}") for number in range(count)]


CONFIG_KEYS = {*_HeadConfig.__struct_fields__, "sentence_transformers", "sbert_ce_default_activation_function"}


@dataclass(frozen=True)
class PoolingTask:
    spec: PoolingSpec
    longest: int | None  # The context, unless the user sets one.
    notes: list[str]


def choose_task(model: Model, settings: Settings, folder: Path, config: dict[str, Any]) -> PoolingTask | None:
    """Gives the model the head for its task. Returns None if that is to generate."""
    stored, asked = model.stored_task, settings.asked_task
    if model.encoder and stored == "generate":  # A decoder that attends in both directions.
        stored = "embed"
    pools = asked or (folder / MODULES_FILE).exists() or config.get("classifier_from_token")
    if stored == "generate" and (asked == "generate" or not pools):
        return None
    if asked == "generate":
        raise StartupError(f"This checkpoint was made to {stored}, and cannot generate. Leave out --runner and --task.")
    recipe, head = SentenceTransformersConfig(folder, config), convert(config, _HeadConfig, "config.json")
    own = _read_pooler_config(settings)
    if asked != "embed" and (head.classifier_from_token or recipe.score_tokens):
        return PoolingTask(_reranker(model, recipe, own, head, folder), recipe.longest, [])
    if asked == "classify" and stored != "classify":
        raise StartupError(
            "This checkpoint has no classifier: its architecture is no ForSequenceClassification. Use one that is, or "
            f"serve this one with --convert embed, and score by similarity. {RERANKER_HINT}"
        )
    classifies = asked == "classify" or (stored == "classify" and asked != "embed" and not recipe.methods)
    if classifies:
        model.pool_into(model.classifier(len(head.labels)))
        return PoolingTask(_classifier(model, recipe, own, head), recipe.longest, [])
    notes = [
        "No sentence-transformers files say how to pool, so the family's usual way is taken. If the model's card "
        'names another, give it as in --pooler-config \'{"pooling_type": "MEAN"}\'.'
    ]
    return PoolingTask(_embedder(model, recipe, own), recipe.longest, [] if recipe.methods or own.methods else notes)


def _read_pooler_config(settings: Settings) -> _PoolerConfig:
    try:
        return msgspec.convert(settings.pooler_config, _PoolerConfig)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"Invalid --pooler-config: {error}. It takes pooling_type (CLS, MEAN or LAST), use_activation and "
            "dimensions. For a vector for each token, ask /pooling for the task token_embed."
        ) from None


def _embedder(model: Model, recipe: SentenceTransformersConfig, own: _PoolerConfig) -> PoolingSpec:
    methods = own.methods or recipe.methods or [model.usual_pooling]
    width, layers = len(methods) * model.config.hidden_size, []
    for path, dense in recipe.dense.items():
        if dense.in_features != width:
            raise unsupported(f"The module {path} takes {dense.in_features} values, but is given {width}.")
        if (name := torch_class(dense.activation_function)) not in _DENSE_ACTIVATIONS:
            raise unsupported(f"The module {path} has the activation {name}, not {' or '.join(_DENSE_ACTIVATIONS)}.")
        activation, width = _DENSE_ACTIVATIONS[name], dense.out_features
        layers.append(Dense(f"{path}/linear", dense.in_features, width, bias=dense.bias, activation=activation))
    if (own.dimensions or 0) > width:
        raise StartupError(f"--pooler-config asks for {own.dimensions} dimensions, of the model's {width}. Lower it.")
    model.pool_into(layers)
    return PoolingSpec(
        methods=methods,
        hidden_size=model.config.hidden_size,
        width=width,
        activation="normalize",
        use_activation=own.activates(recipe.normalizes or not recipe.methods),
        dimensions=own.dimensions or (recipe.dimensions and min(recipe.dimensions, width)),
        similarity=recipe.similarity,
        text=recipe.text,
        encoder=model.encoder,
    )


def _classifier(model: Model, recipe: SentenceTransformersConfig, own: _PoolerConfig, head: _HeadConfig) -> PoolingSpec:
    if own.dimensions:
        raise StartupError("--pooler-config has dimensions, which are for embeddings, not classes. Leave them out.")
    labels, name = head.labels, recipe.activation and torch_class(recipe.activation)
    if name and name not in _SCORE_ACTIVATIONS:
        raise unsupported(f"This cross-encoder has the activation {name}, not {' or '.join(_SCORE_ACTIVATIONS)}.")
    is_exclusive = len(labels) > 1 and head.problem_type != "multi_label_classification"
    # Identity is merely what sentence-transformers writes for several labels. For one, it asks for the logit.
    gives_logits = len(labels) == 1 and name == "Identity" if name else head.problem_type == "regression"
    return PoolingSpec(
        methods=own.methods or [model.usual_pooling],
        hidden_size=model.config.hidden_size,
        width=len(labels),
        activation=_SCORE_ACTIVATIONS.get(name or "") or ("softmax" if is_exclusive else "sigmoid"),
        use_activation=own.activates(not gives_logits),
        labels=labels,
        text=recipe.text,
        encoder=model.encoder,
        padding_id=head.pad_token_id if isinstance(model, LanguageModel) else None,
        is_qwen3_reranker=head.is_original_qwen3_reranker,
    )


def _reranker(
    model: Model, recipe: SentenceTransformersConfig, own: _PoolerConfig, head: _HeadConfig, folder: Path
) -> PoolingSpec:
    """A cross-encoder that is a language model, and scores by how much likelier it is to answer yes than no."""
    config, token_ids = model.config, recipe.score_tokens
    if model.encoder:
        raise unsupported("The files ask for scores from a language model's head, which an encoder lacks.")
    if tokens := head.classifier_from_token:
        if head.method not in (None, "from_2_way_softmax" if len(tokens) == 2 else "no_post_processing"):
            raise StartupError(
                f"classifier_from_token cannot be used with the method {head.method!r}. Leave the method out, and "
                "give the tokens for no and for yes, or one token."
            )
        token_ids, recipe.activation = _token_ids(folder, tokens[::-1]), None  # As in vLLM, the score is a probability.
    if not all(0 <= id < config.vocab_size for id in token_ids):
        raise unsupported(f"The score is to come from the tokens {token_ids}, of only {config.vocab_size:,}.")
    table = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
    cap = model.lm_head.soft_cap if model.lm_head else None
    model.pool_into([LogitScore(table, config.vocab_size, config.hidden_size, token_ids, cap)])
    return _classifier(model, recipe, own, replace(head, id2label={}, num_labels=1, pad_token_id=None))


def _token_ids(folder: Path, tokens: list[str]) -> list[int]:
    try:
        ids = list(map(Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id, tokens))
    except Exception:  # The tokenizers library raises nothing narrower.
        raise StartupError(
            f"classifier_from_token names tokens of the model's head, so put the model's tokenizer.json in {folder}."
        ) from None
    if None in ids:
        raise StartupError(
            f"classifier_from_token names {tokens[ids.index(None)]!r}, which is no token. Take it from tokenizer.json."
        )
    return [id for id in ids if id is not None]


def adapt(settings: Settings, pooling: PoolingTask, declared: int) -> tuple[Settings, int, list[str]]:
    """The settings and the model's context as pooling needs them, and notes on the changes."""
    notes, usual = list(pooling.notes), min(pooling.longest or declared, declared)
    wanted = settings.max_model_len or usual
    if usual < wanted <= declared:
        notes.append(f"--max-model-len is past the model's max_seq_length of {usual:,}, so long inputs may fare worse.")
    if pooling.spec.methods != ["lasttoken"]:  # The cache holds no hidden states, and these need every token's.
        settings = replace(settings, enable_prefix_caching=False)
    if pooling.spec.encoder:
        idle = [flag_name(name) for name in _CACHE_SIZES if getattr(settings, name)]
        if idle := idle + ["--kv-cache-dtype"] * (settings.kv_cache_dtype != "auto"):
            notes.append(f"An encoder keeps no cache, so {' and '.join(idle)} has no effect.")
        settings = _for_encoder(settings, wanted, declared)
    return settings, declared if settings.max_model_len else usual, notes


def _for_encoder(settings: Settings, context: int, positions: int) -> Settings:
    """An encoder's settings. Its attention is bidirectional, so a prompt takes one step and shares no prefix."""
    if context > positions:
        raise StartupError(f"--max-model-len is {context}, but this encoder has only {positions} positions. Lower it.")
    if (settings.max_num_batched_tokens or context) < context:
        raise StartupError(
            f"An encoder reads each prompt in one step, but --max-num-batched-tokens is less than the context of "
            f"{context:,} tokens. Raise it, or lower --max-model-len."
        )
    no_cache = dict.fromkeys(_CACHE_SIZES)
    return replace(settings, enable_chunked_prefill=False, enable_prefix_caching=False, block_size=context, **no_cache)
