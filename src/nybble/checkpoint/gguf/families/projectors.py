"""Reads an mmproj file: a vision encoder's config, its image settings and the names of its tensors."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from nybble.checkpoint.gguf.families.metadata import Config, Metadata
from nybble.checkpoint.gguf.header import Header
from nybble.checkpoint.gguf.stored import Source, Stored
from nybble.core.errors import StartupError

_NAME = re.compile(r"(?:v\.(blk|deepstack)\.(\d{1,4})\.)?(.+?)(\.weight|\.bias|)")
_DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_UNUSED = ("a.", "mm.a.", "v.token_embd.img_break")  # An audio encoder, and a copy of one of the decoder's embeddings.

Described = tuple[Config, dict[str, Config]]  # The additions to the decoder's config, and each processor's settings.


@dataclass(frozen=True)
class ProjectorType:
    name: str  # As clip.projector_type has it.
    describe: Callable[[Metadata, str], Described]  # It also takes the decoder's model type.
    tokens: Mapping[str, str]  # The placeholders and marks, by their keys in the config.
    outside_blocks: Mapping[str, str]  # A name that ends in $ takes no suffix.
    in_blocks: Mapping[str, str]
    # For a tensor that the converter changed, the function that undoes it.
    changed: Mapping[str, Callable[[Metadata, Stored], Source]] = field(default_factory=dict)
    optional_tokens: Mapping[str, str] = field(default_factory=dict)


def metadata_of(projector: Header) -> Metadata:
    return Metadata(projector, "clip.vision", "v.blk")


def with_vision(config: Config, model: Header, tower: Metadata, types: Sequence[ProjectorType]) -> dict[str, Config]:
    """The decoder's config with the vision encoder's, and the files of its processors."""
    kind, tokens = _type_of(tower, types), model.get("tokenizer.ggml.tokens", list)
    if missing := [token for token in kind.tokens.values() if token not in tokens]:
        raise model.invalid(f"its vocabulary lacks the placeholder {missing[0]}")
    # The tensors show the sizes. The epsilon that the converter writes for Qwen is the decoder's, and not the true one.
    for key in "projection_dim", "image_size", "is_deepstack_layers", "attention.layer_norm_epsilon":
        tower.allow(key)
    own, processors = kind.describe(tower, config["model_type"])
    own |= {key: tokens.index(each) for key, each in {**kind.tokens, **kind.optional_tokens}.items() if each in tokens}
    if config["architectures"][0].endswith("ForSequenceClassification"):
        own["architectures"] = [f"{own['model_type']}ForSequenceClassification"]
    levels = {key: tower.get(key, list[float]) for key in ("image_mean", "image_std")}
    return {"config.json": config | own} | {f"{name}_config.json": levels | each for name, each in processors.items()}


def name_all(projector: Header, types: Sequence[ProjectorType]) -> dict[str, Source | None]:
    tower = metadata_of(projector)
    kind, taps = _type_of(tower, types), deepstack_taps(tower)
    in_blocks = dict(kind.in_blocks)
    if in_blocks and _has_swapped_names(tower):
        in_blocks |= {"ffn_up": in_blocks["ffn_down"], "ffn_down": in_blocks["ffn_up"]}
    sources: dict[str, Source | None] = {name: None for name in projector.tensors if name.startswith(_UNUSED)}
    for tensor in projector.tensors.values():
        if not (match := _NAME.fullmatch(tensor.name)):
            continue
        group, number, module, suffix = match.groups()
        if group == "blk" and module in in_blocks:
            name = f"blocks.{number}.{in_blocks[module]}"
        elif group == "deepstack" and module in _DEEPSTACK and int(number) in taps:
            name = f"deepstack_merger_list.{taps.index(int(number))}.{_DEEPSTACK[module]}"
        elif not group and module in kind.outside_blocks:
            name = kind.outside_blocks[module]
        else:
            continue
        undo = kind.changed.get(module + suffix)
        sources[f"visual.{name}{suffix}".partition("$")[0]] = undo(tower, Stored(tensor)) if undo else Stored(tensor)
    return sources


def _type_of(tower: Metadata, types: Sequence[ProjectorType]) -> ProjectorType:
    name = tower.get("projector_type", str, None) or tower.header.get("clip.projector_type", str)
    for kind in types:
        if kind.name == name:
            return kind
    raise StartupError(
        f"{tower.header.name} has the projector type {name!r:.80}, but this model runs with "
        f"{' or '.join(kind.name for kind in types)}. Put the model's own mmproj beside it, or move this one away to "
        "serve only text."
    )


def _has_swapped_names(tower: Metadata) -> bool:
    """Older converters called the first matrix of an MLP ffn_down, and the second ffn_up."""
    return tower.inputs_of("ffn_up") != tower.width == tower.inputs_of("ffn_down")


def mlp_width(tower: Metadata) -> int:
    return tower.inputs_of("ffn_up" if _has_swapped_names(tower) else "ffn_down") or tower.width


def deepstack_taps(tower: Metadata) -> list[int]:
    """The blocks whose outputs DeepStack takes."""
    return [block for block in tower.layers if f"v.deepstack.{block}.fc1.weight" in tower.header.tensors]
