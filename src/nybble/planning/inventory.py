"""All of a model's matrices, checked against the checkpoint's headers before a weight is read.

A large mixture of experts has tens of thousands of matrices, but only a dozen groups of like ones to partition.
"""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from nybble.checkpoint.config import declared_float_type, read_config
from nybble.checkpoint.formats import check_quantization, detect_format
from nybble.checkpoint.gguf.origin import Origin, read_origin
from nybble.checkpoint.reader import Checkpoint, open_checkpoint
from nybble.core.devices import Span
from nybble.core.errors import StartupError
from nybble.core.plan import RankPlan
from nybble.core.settings import Settings
from nybble.core.specs import FloatType, MLAAttentionSpec, StateSpec, WeightSpec
from nybble.layers.base import CachingLayer, Layer, Matrix, Split, find_layers
from nybble.models.base import Model
from nybble.planning.implementation import choose_model
from nybble.planning.pooling import PoolingTask, choose_task

_NUMBERS = re.compile(r"^model\.layers\.\d+\.|\.\d+(?=\.)")


@dataclass(frozen=True, eq=False)
class MatrixGroup:
    """Matrices of one role, stored form and split, such as every layer's `q_proj`."""

    role: str  # Their name, without the numbers of layers and experts.
    matrix: Matrix  # Any one of them.
    spec: WeightSpec
    members: list[tuple[str, int, int]] = field(default_factory=list)  # Each one's name, layer and expert.

    def names(self, layers: Span, experts: Span | None) -> list[str]:
        """The names of those that belong to some layers and experts."""
        (first, stop), (lowest, highest) = layers, experts or (0, math.inf)
        return [name for name, layer, expert in self.members if first <= layer < stop and lowest <= expert < highest]


class Inventory:
    """A model without its weights, and its checkpoint, which has every tensor that it needs and no others."""

    embedding, head = "model.embed_tokens", "lm_head"

    def __init__(
        self, model: Model, checkpoint: Checkpoint, float_type: FloatType, pooling: PoolingTask | None
    ) -> None:
        self.model, self.checkpoint, self.float_type, self.pooling = model, checkpoint, float_type, pooling
        mixers = {model.layer_of(path): layer for path, layer in find_layers(model, CachingLayer)}
        # Each layer's attention or recurrent layer, if it has one that caches.
        self.mixers = [mixers.get(n) for n in range(model.config.num_hidden_layers)]
        self.caches = [each.cache_spec(lambda units: (0, units.number)) if each else None for each in self.mixers]
        self.has_latent_cache = any(isinstance(cache, MLAAttentionSpec) for cache in self.caches)
        self.has_states = any(isinstance(cache, StateSpec) for cache in self.caches)
        self.ties = self._find_ties()
        self.draft: Inventory | None = None  # A draft model's or head's, which `add_drafter` sets.
        groups: dict[tuple[str, WeightSpec, Split | None], MatrixGroup] = {}
        for path, layer in find_layers(model, Layer):
            layer_index = model.layer_of(path)
            added = {name: size for name, size in layer.optional_vectors(path).items() if checkpoint.has_added(name)}
            for name, size in {**layer.vectors(path), **added}.items():
                checkpoint.describe_vector(name, size)
            for matrix in layer.matrices(path):
                source, role = self.ties.get(matrix.name, matrix.name), _NUMBERS.sub("", matrix.name)
                shape = matrix.stored_inputs, matrix.outputs, matrix.bias
                spec = checkpoint.describe_linear(source, *shape, fused=matrix.fused)
                if (kind := (role, spec, matrix.split)) not in groups:
                    groups[kind] = MatrixGroup(role, matrix, spec)
                groups[kind].members.append((matrix.name, layer_index, matrix.expert[0] if matrix.expert else 0))
        checkpoint.refuse_surplus([*model.left_out, *(f"{module}." for module in model.idle_modules)])
        self.groups = list(groups.values())
        self.matrices = {group.role: group.matrix for group in self.groups}  # One for each role.
        self.has_experts = any(group.matrix.expert for group in self.groups)

    def local_experts(self, rank: RankPlan, role: str) -> int:
        """How many of a layer's experts a rank holds, whole or in part. It is 0 for a role that is no expert's."""
        if not (expert := self.matrices[role].expert):
            return 0
        [(first, stop)] = rank.shard_ranges.get("experts", [(0, expert[1])])
        return stop - first

    def _find_ties(self) -> dict[str, str]:
        """For a tied embedding or head that is not stored, the one to read instead. A file may have either or both."""
        if self.model.config.tie_word_embeddings:
            for absent, other in (self.head, self.embedding), (self.embedding, self.head):
                if not self.checkpoint.has(absent):
                    return {absent: other}
        return {}


def take_inventory(settings: Settings, folder: Path, *, from_config: bool) -> Inventory:
    """Builds a model from its folder. `from_config` needs no weights, and takes them to be as the config says."""
    config, origin = read_config(folder, settings.hf_overrides), read_origin(folder)
    _check_container(settings, origin)
    try:
        model = choose_model(settings, folder, config)
    except StartupError as error:
        if origin is None:
            raise
        raise StartupError(f"The metadata of {origin.name} was read as a config.json. {error}") from None
    model.config.check_context(settings.max_model_len or 0)
    pooling = choose_task(model, settings, folder, config)
    if origin is None:  # Before the weights are opened, which may be absent.
        check_quantization(settings.quantization, detect_format(folder, config))
    checkpoint = open_checkpoint(
        folder, config, dummy=from_config, name_aliases=model.name_aliases, translation=model.translation
    )
    if settings.load_format == "bitsandbytes":
        check_quantization(settings.load_format, checkpoint.format, "--load-format")
    if origin and settings.quantization != "gguf":
        check_quantization(settings.quantization, checkpoint.format)
    return Inventory(model, checkpoint, declared_float_type(config), pooling)


def _check_container(settings: Settings, origin: Origin | None) -> None:
    if origin and settings.load_format not in ("auto", "gguf"):
        raise StartupError(f"--load-format {settings.load_format} is not for the GGUF {origin.name}. Leave it out.")
    if not origin and "gguf" in (settings.load_format, settings.quantization):
        flag = "--load-format" if settings.load_format == "gguf" else "--quantization"
        raise StartupError(
            f"{flag} gguf was given, but {settings.model} is not read as a GGUF. Leave the flag out, or name the file "
            f"or its type, as in {settings.model}:Q4_K_M."
        )
