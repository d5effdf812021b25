"""LoRA in a plan: which of a model's matrices an adapter may update, and the memory that the slots take."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nybble.checkpoint.config import read_config
from nybble.checkpoint.reader import NameAliases
from nybble.core.errors import StartupError
from nybble.core.plan import WeightShard
from nybble.core.settings import Settings
from nybble.core.specs import FloatType, MatrixSlice, Rows, Targets, float_bytes
from nybble.layers.base import AdaptableLayer, Matrix, find_layers
from nybble.models.base import Model
from nybble.planning.implementation import choose_model
from nybble.planning.pooling import choose_task


def adaptable_shapes(settings: Settings, folder: Path) -> tuple[Targets, NameAliases]:
    """The modules that an adapter may update, and the checkpoint's names for them, from the config alone."""
    config = read_config(folder, settings.hf_overrides)
    model = choose_model(settings, folder, config)
    choose_task(model, settings, folder, config)
    targets: Targets = {module: (0, {}) for module in model.idle_modules}
    for matrix in (matrix for _, matrices in _adaptable(model) for matrix in matrices):
        is_module = not (matrix.fused and matrix.fused.is_required)
        own = Rows(matrix.name, (0, matrix.outputs), matrix.outputs) if is_module else None
        for rows in filter(None, [own, matrix.fused]):
            targets.setdefault(rows.module, (matrix.inputs, {}))[1][matrix.name] = rows
    for part, spellings in model.name_aliases.items():  # An adapter spells a layer's modules as its checkpoint does.
        if part.startswith("."):
            targets = {name.replace(part, each, 1): targets[name] for name in targets for each in spellings} | targets
    return targets, model.name_aliases


def held_parts(model: Model, shards: Sequence[WeightShard]) -> Iterator[tuple[AdaptableLayer, dict[str, MatrixSlice]]]:
    """Each adaptable layer, with a rank's part of each of its matrices, by name."""
    parts = {name: shard.part for shard in shards for name in shard.names}
    for layer, matrices in _adaptable(model):
        yield layer, {matrix.name: parts[matrix.name] for matrix in matrices if matrix.name in parts}


def slot_bytes(settings: Settings, model: Model, shards: Sequence[WeightShard], dtype: FloatType) -> int:
    """The memory of all of a rank's LoRA slots."""
    if not settings.adapter_slots:
        return 0
    sides = sum(
        stop - start for _, parts in held_parts(model, shards) for each in parts.values() for start, stop in each
    )
    return settings.adapter_slots * settings.adapter_rank * sides * float_bytes(dtype)


def _adaptable(model: Model) -> list[tuple[AdaptableLayer, list[Matrix]]]:
    if model.pooler is not None:
        raise StartupError(
            "LoRA adapters are only for models that generate text, and this one gives vectors or scores. Merge the "
            "adapter into it with PEFT's merge_and_unload(), and leave out --enable-lora and --lora-modules."
        )
    layers = find_layers(model, AdaptableLayer)
    return [(layer, layer.matrices(path)) for path, layer in layers if path.startswith("model.layers.")]
