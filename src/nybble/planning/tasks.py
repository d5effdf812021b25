"""Whether a model generates, embeds or classifies, and how. The flags come first, then the files, then the family."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from nybble.checkpoint.modules import MODULES_FILE, convert, unsupported
from nybble.checkpoint.sentence_transformers import Recipe, read_recipe, torch_class
from nybble.core.errors import StartupError
from nybble.core.pooling import ActivationSwitch, Method, PoolingSpec
from nybble.core.settings import Count, Settings
from nybble.layers.pooler import Dense
from nybble.models.base import Model
from nybble.models.families import stored_task

_METHODS: dict[str, Method] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_DENSE_ACTIVATIONS: dict[str, Literal["tanh", "gelu"] | None] = {"Tanh": "tanh", "GELU": "gelu", "Identity": None}
_SCORE_ACTIVATIONS: dict[str, Literal["sigmoid", "tanh"] | None] = {
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Identity": None,
}


class _PoolerConfig(ActivationSwitch, forbid_unknown_fields=True):
    """vLLM's keys."""

    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    seq_pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    dimensions: Count | None = None

    @property
    def methods(self) -> list[Method]:
        name = self.seq_pooling_type or self.pooling_type
        return [_METHODS[name]] if name else []


class HeadConfig(Struct):
    """The keys of config.json that matter only to a model that pools."""

    id2label: dict[str, str] = {}
    num_labels: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None
    pad_token_id: int | None = None
    classifier_from_token: list[str] | None = None

    @property
    def labels(self) -> list[str]:
        count = len(self.id2label) or self.num_labels or 2
        return [self.id2label.get(str(number), f"LABEL_{number}") for number in range(count)]


@dataclass(frozen=True)
class Pooling:
    spec: PoolingSpec
    longest: int | None  # The context, unless the user sets one.
    notes: list[str]


def choose_task(model: Model, settings: Settings, folder: Path, config: dict[str, Any]) -> Pooling | None:
    """Gives the model the head for its task. Returns None if that is to generate."""
    stored, asked = stored_task(config), settings.asked_task
    if stored == "generate" and (asked == "generate" or (not asked and not (folder / MODULES_FILE).exists())):
        return None
    if asked == "generate":
        raise StartupError(f"This checkpoint was made to {stored}, and cannot generate. Leave out --runner and --task.")
    if asked == "classify" and stored != "classify":
        raise StartupError(
            "This checkpoint has no classifier: its architecture is no ForSequenceClassification. Use one that is, or "
            "serve this one with --convert embed, and score by similarity."
        )
    recipe, head = read_recipe(folder, config), convert(config, HeadConfig, "config.json")
    if head.classifier_from_token:
        raise StartupError(
            "classifier_from_token asks for scores from the language model's head, which Nybble cannot give. Use a "
            "checkpoint that was converted to ForSequenceClassification, without that key."
        )
    own = _read_pooler_config(settings)
    classifies = asked == "classify" or (stored == "classify" and asked != "embed" and not recipe.methods)
    if classifies:
        return Pooling(_classifier(model, recipe, own, head), recipe.longest, [])
    notes = [
        "No sentence-transformers files say how to pool, so the family's usual way is taken. If the model's card "
        'names another, give it as in --pooler-config \'{"pooling_type": "MEAN"}\'.'
    ]
    return Pooling(_embedder(model, recipe, own), recipe.longest, [] if recipe.methods or own.methods else notes)


def _read_pooler_config(settings: Settings) -> _PoolerConfig:
    try:
        return msgspec.convert(settings.pooler_config, _PoolerConfig)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"Invalid --pooler-config: {error}. It takes pooling_type (CLS, MEAN or LAST), use_activation and "
            "dimensions. For a vector for each token, ask /pooling for the task token_embed."
        ) from None


def _embedder(model: Model, recipe: Recipe, own: _PoolerConfig) -> PoolingSpec:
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


def _classifier(model: Model, recipe: Recipe, own: _PoolerConfig, head: HeadConfig) -> PoolingSpec:
    if own.dimensions:
        raise StartupError("--pooler-config has dimensions, which are for embeddings, not classes. Leave them out.")
    labels, name = head.labels, recipe.activation and torch_class(recipe.activation)
    if name and name not in _SCORE_ACTIVATIONS:
        raise unsupported(f"This cross-encoder has the activation {name}, not {' or '.join(_SCORE_ACTIVATIONS)}.")
    are_rivals = len(labels) > 1 and head.problem_type != "multi_label_classification"
    # Identity is merely what sentence-transformers writes for several labels. For one, it asks for the logit.
    is_bare = len(labels) == 1 and name == "Identity" if name else head.problem_type == "regression"
    model.pool_into(model.classifier(len(labels)))
    return PoolingSpec(
        methods=own.methods or [model.usual_pooling],
        hidden_size=model.config.hidden_size,
        width=len(labels),
        activation=_SCORE_ACTIVATIONS.get(name or "") or ("softmax" if are_rivals else "sigmoid"),
        use_activation=own.activates(not is_bare),
        labels=labels,
        text=recipe.text,
        encoder=model.encoder,
        padding_id=None if model.encoder else head.pad_token_id,
    )
