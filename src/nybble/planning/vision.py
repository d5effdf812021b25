"""How large an image may be, and what the vision encoder needs beside the decoder."""

import math
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from nybble.checkpoint.config import read_processor_config
from nybble.checkpoint.gguf.origin import shown_name, why_only_text
from nybble.core.errors import StartupError
from nybble.core.plan import Limits, VisionSpec
from nybble.core.settings import MediaLimit, Settings, flag_name
from nybble.core.specs import float_bytes
from nybble.core.text import size_text
from nybble.layers.attention import Attention
from nybble.layers.base import Layer, find_layers
from nybble.layers.vision import VisionBlock, VisionEncoder
from nybble.models.base import Model
from nybble.planning.inventory import Inventory

# A vision encoder's attention grows with the square of the area, and at this size already outweighs the rest of it.
DEFAULT_MM_ITEM_TOKENS = 4096
_MIN_MM_ITEM_TOKENS = 16
_STEP_PATCHES = 1024  # Small images share a step up to about the cost of one middling one.
_SMALLEST_DEFAULT_CACHE = 32 * 2**20
_MEMORY_SHARE = 0.25  # Of what the weights and a step leave.
_MEDIA_SETTINGS = (
    "language_model_only",
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "mm_encoder_cache_bytes",
    "allowed_local_media_path",
    "allowed_media_domains",
)


@dataclass(frozen=True, kw_only=True)
class EncoderPlan:
    """The limits on a vision encoder, and its memory."""

    spec: VisionSpec
    mm_item_tokens: int
    step_tokens: int
    cache_tokens: int
    size: int  # In bytes: encoding the largest image, the cache, and the weights that are no matrices.
    notes: list[str]

    def limit(self, limits: Limits) -> Limits:
        mm_item_tokens = self.spec.tile_tokens or min(self.mm_item_tokens, limits.attachment_tokens)
        return replace(
            limits,
            mm_item_tokens=mm_item_tokens,
            encoder_budget=self.step_tokens,
            encoder_cache_tokens=self.cache_tokens,
        )


def feature_bytes(encoder: VisionEncoder, hidden_size: int) -> int:
    """The size of the encoder's output for one token."""
    return encoder.depth * hidden_size * float_bytes("float32")


def uncut_tokens(model: Model) -> int:
    """The size of the largest image if the decoder must compute each in one step, or else 0."""
    if not model.visual or not any(layer.sees_whole_images for _, layer in find_layers(model, Attention)):
        return 0
    return model.visual.spec.tile_tokens or model.visual.spec.most_tokens


def plan_encoder(
    settings: Settings, encoder: VisionEncoder, inventory: Inventory, context: int, spare: int
) -> EncoderPlan:
    """Sizes the largest image and the encoder cache, for the longest context and the memory that the weights leave."""
    spec, notes = _with_processing(encoder.spec, settings, inventory.checkpoint.folder)
    kept, working = feature_bytes(encoder, inventory.model.config.hidden_size), _working_bytes(encoder)
    asked = _asked_tokens(spec, settings)
    wanted = spec.tile_tokens or min(spec.most_tokens or asked or DEFAULT_MM_ITEM_TOKENS, context // 2)
    affordable = int(spare * _MEMORY_SHARE) // (working + 2 * kept)
    tokens = min(wanted, max(affordable, spec.tile_tokens or _MIN_MM_ITEM_TOKENS, asked))
    cache_bytes = settings.mm_encoder_cache_bytes or max(2 * tokens * kept, _SMALLEST_DEFAULT_CACHE)
    if cache_bytes < tokens * kept:
        raise StartupError(
            f"--mm-encoder-cache-bytes must hold the largest image: {tokens:,} tokens, or {tokens * kept:,} bytes. "
            "Raise it, or leave it out."
        )
    if tokens < wanted:
        notes.append(
            f"Images are cut to {tokens:,} tokens: {wanted:,} would need {size_text(wanted * working)} to encode. "
            f"For more, free some memory, or set {spec.processing['image'].size_option} in --mm-processor-kwargs."
        )
    return EncoderPlan(
        spec=spec,
        mm_item_tokens=tokens,
        step_tokens=_STEP_PATCHES // encoder.patches_per_token,
        cache_tokens=cache_bytes // kept,
        size=tokens * working + cache_bytes + _vector_bytes(encoder),
        notes=notes,
    )


def step_notes(limits: Limits) -> list[str]:
    """A note if --max-num-batched-tokens is too small for the largest image."""
    objection = limits.objection_to_image(limits.mm_item_tokens)
    return [f"The largest image would be refused, since it {objection}"] if objection else []


def absence_notes(settings: Settings, folder: Path) -> list[str]:
    """A note if the files lack the model's vision encoder, unless the user wants none."""
    reason = why_only_text(folder)
    return [f"Only text is served: {reason}."] if reason and settings.media_limit("image") else []


def idle_flags(settings: Settings, model: Model) -> list[str]:
    """A note on each media flag that does nothing here."""
    notes = []
    in_use = ("language_model_only", "limit_mm_per_prompt") if hasattr(model.config, "vision_config") else ()
    idle = [] if model.visual else [name for name in _MEDIA_SETTINGS if getattr(settings, name) and name not in in_use]
    if idle:
        flags = ", ".join(map(flag_name, idle))
        notes.append(f"No images or video are served, so these have no effect: {flags}.")
    limits = settings.limit_mm_per_prompt.values()
    if any(isinstance(limit, MediaLimit) and limit != MediaLimit(limit.count) for limit in limits):
        notes.append("In --limit-mm-per-prompt, only counts have an effect. --mm-processor-kwargs sets sizes.")
    return notes


def _with_processing(spec: VisionSpec, settings: Settings, folder: Path) -> tuple[VisionSpec, list[str]]:
    """Applies the processor's files to the family's defaults, and then the user's options."""
    files = {kind: read_processor_config(folder, kind) for kind in spec.processing}
    try:
        stored = {kind: spec.processing[kind].patched(file or {}, from_file=True) for kind, file in files.items()}
    except ValueError as error:
        raise StartupError(
            f"The processor's config in {shown_name(folder)} is not usable: {error}. Restore the published one."
        ) from None
    try:
        processing = {kind: each.patched(settings.mm_processor_kwargs) for kind, each in stored.items()}
    except ValueError as error:
        raise StartupError(f"Invalid --mm-processor-kwargs: {error}.") from None
    notes = ["There is no preprocessor_config.json, so images get the family's usual sizes and normalization."]
    return replace(spec, processing=processing), notes if files["image"] is None else []


def _asked_tokens(spec: VisionSpec, settings: Settings) -> int:
    """The image size that the user has fixed, or 0."""
    images, options = spec.processing["image"], settings.mm_processor_kwargs
    sizes = {images.size_keys.get(key): value for key, value in (options.get("size") or {}).items()}
    is_fixed = options.get(images.size_option) or sizes.get(images.size_option)
    return images.most_tokens(spec.token_side) if is_fixed else 0


def _vector_bytes(encoder: VisionEncoder) -> int:
    """The size of its norms, and of any table that is not stored as a module."""
    shapes = (shape for path, layer in find_layers(encoder, Layer) for shape in layer.vectors(path).values())
    return sum(each if isinstance(each, int) else math.prod(each) for each in shapes) * float_bytes("float32")


def _working_bytes(encoder: VisionEncoder) -> int:
    """The memory to encode one token: a block's inputs and outputs for its patches, and two copies of its pixels."""
    path, block = next(find_layers(encoder, VisionBlock), ("", encoder))
    matrices = [matrix for _, layer in find_layers(block, Layer) for matrix in layer.matrices(path)]
    floats = encoder.patches_per_token * sum(matrix.inputs + matrix.outputs for matrix in matrices)
    return (floats + 2 * 3 * encoder.spec.token_frames * encoder.spec.token_side**2) * float_bytes("float32")
