"""Makes the plan from a model's shapes, a checkpoint's headers and a description of the devices."""

from dataclasses import dataclass, replace

from nybble.backends.catalog import packed_bytes
from nybble.checkpoint.reader import Checkpoint
from nybble.core.errors import StartupError
from nybble.core.plan import (
    LOGIT_ROWS,
    AnyCacheSpec,
    CacheSpec,
    Device,
    FloatType,
    Plan,
    RankPlan,
    Share,
    WeightSpec,
    float_bytes,
)
from nybble.core.settings import Settings
from nybble.layers.attention import CachingLayer
from nybble.layers.base import Layer, Matrix, find_layers
from nybble.layers.vocabulary import Embedding, Head
from nybble.models.decoder import LanguageModel
from nybble.planning import quantization
from nybble.planning.memory import Budget, fit, room_beside_weights
from nybble.planning.shares import deal, share_of
from nybble.planning.vision import feature_bytes, idle_flags, plan_encoder

_SMALLEST_SHORTLISTED_VOCABULARY = 2048
# What is read from config.json outside the family's own config.
_OTHER_CONFIG_KEYS = (
    "architectures",
    "model_type",
    "quantization_config",
    "compression_config",
    "eos_token_id",
    "text_config",
)


@dataclass(frozen=True)
class _Stored:
    """A matrix, the module that it is read from, and the form that it will run in."""

    matrix: Matrix
    source: str
    spec: WeightSpec


@dataclass(frozen=True)
class _Holdings:
    shares: dict[str, Share]
    shortlist: Share | None
    caches: list[AnyCacheSpec]
    budget: Budget


def make_plan(settings: Settings, model: LanguageModel, checkpoint: Checkpoint, devices: list[Device]) -> Plan:
    cache_dtype = _cache_dtype(settings)
    stored = _match_checkpoint(settings, model, checkpoint)
    holdings = [_hold(settings, model, stored, rank, devices) for rank in range(len(devices))]
    budgets, context, encoder = [held.budget for held in holdings], model.config.context_length, None
    if model.visual:
        room = min(room_beside_weights(settings, budget) for budget in budgets)
        longest = settings.max_model_len or context
        encoder = plan_encoder(settings, model.visual, model.config.hidden_size, checkpoint.folder, longest, room)
        budgets = [replace(budget, encoder=encoder.size) for budget in budgets]
    limits, notes = fit(settings, context, budgets)
    if encoder:
        limits, notes = encoder.limit(limits), notes + encoder.notes
    notes += idle_flags(settings, model)
    if settings.kernels == "auto" and devices[0].is_reference:
        notes.append("This processor has neither AVX2 nor AVX-512, so it runs the reference kernels, which are slow.")
    dummy_keys = ("dtype", "torch_dtype") if settings.load_format == "dummy" else ()
    if unread := settings.hf_overrides.keys() - {*model.config.__struct_fields__, *_OTHER_CONFIG_KEYS, *dummy_keys}:
        notes.append(f"These keys of --hf-overrides have no effect: {', '.join(sorted(unread))}.")
    weight_format = checkpoint.format.description
    if settings.quantization in quantization.AT_LOAD:
        weight_format += f", rounded at load to {settings.quantization} in groups of {quantization.GROUP_SIZE}"
    ranks = [
        RankPlan(
            device=device,
            shares=held.shares,
            shortlist=held.shortlist,
            caches=held.caches,
            weight_bytes=held.budget.weights,
            step_bytes=held.budget.step(limits.step_tokens),
            cache_bytes=held.budget.per_cached_token * limits.cache_blocks * limits.block_size,
            encoder_bytes=encoder.size if encoder else 0,
        )
        for device, held in zip(devices, holdings, strict=True)
    ]
    return Plan(
        family=type(model).__name__,
        weight_format=weight_format,
        vocabulary_size=model.config.vocab_size,
        cache_dtype=cache_dtype,
        limits=limits,
        vision=encoder.spec if encoder else None,
        ranks=ranks,
        notes=notes,
    )


def _cache_dtype(settings: Settings) -> FloatType:
    """By default float16, which is eight times as precise as bfloat16."""
    if settings.dtype in ("float", "float32"):
        return "float32"
    return "bfloat16" if settings.dtype == "bfloat16" else "float16"


def _match_checkpoint(settings: Settings, model: LanguageModel, checkpoint: Checkpoint) -> dict[str, _Stored]:
    """Checks every tensor that the model needs against the headers, and that there are no others."""
    [(embedding, _)], [(head, _)] = find_layers(model, Embedding), find_layers(model, Head)
    sources = {}
    if model.config.tie_word_embeddings:  # A file may store either of the pair, or both.
        if not checkpoint.has(head):
            sources[head] = embedding
        elif not checkpoint.has(embedding):
            sources[embedding] = head

    stored = {}
    for path, layer in find_layers(model, Layer):
        for name, size in layer.vectors(path).items():
            checkpoint.describe_vector(name, size)
        for matrix in layer.matrices(path):
            source = sources.get(matrix.name, matrix.name)
            spec = checkpoint.describe_linear(source, matrix.stored_inputs, matrix.outputs, matrix.bias)
            if settings.quantization in quantization.AT_LOAD and matrix.fewest_bits:
                spec = quantization.rounded(spec, settings.quantization if matrix.fewest_bits == 4 else "int8")
            if matrix.dequantized and not spec.is_float:
                element: FloatType = "float32" if _cache_dtype(settings) == "float32" else "float16"
                spec = WeightSpec(inputs=spec.inputs, outputs=spec.outputs, element=element)
            stored[matrix.name] = _Stored(matrix, source, spec)
    if not stored[embedding].spec.is_float:
        raise StartupError(
            f"The embedding table {stored[embedding].source} is quantized. Use a checkpoint that keeps it in floats."
        )
    checkpoint.refuse_surplus(model.left_out)
    return stored


def _hold(
    settings: Settings, model: LanguageModel, stored: dict[str, _Stored], rank: int, devices: list[Device]
) -> _Holdings:
    device, cache_dtype = devices[rank], _cache_dtype(settings)
    exact = cache_dtype == "float32"
    shares = {name: share_of(s.matrix, s.source, s.spec, rank, devices, exact=exact) for name, s in stored.items()}

    [(path, _)] = find_layers(model, Head)
    head, shortlist = stored[path], None
    gains = head.spec.is_float and not device.is_reference
    if settings.enable_head_shortlist and gains and not exact and head.spec.outputs >= _SMALLEST_SHORTLISTED_VOCABULARY:
        shortlist = share_of(
            head.matrix, head.source, quantization.rounded(head.spec, "int4"), rank, devices, exact=False
        )

    caches = [layer.cache for _, layer in find_layers(model, CachingLayer)]
    for index, cache in enumerate(caches):
        if isinstance(cache, CacheSpec):
            first, last = deal(cache.heads, rank, len(devices))
            caches[index] = CacheSpec(last - first, cache.head_size)

    held = [*{share.source: share for share in shares.values()}.values(), *([shortlist] if shortlist else [])]
    in_blocks = [share.spec for name, share in shares.items() if stored[name].matrix.split]
    # Buffers are reused from block to block, so a step needs about one block's inputs and outputs.
    widths = sum(
        round(stored[name].matrix.usage * (share.spec.inputs + share.spec.outputs))
        for name, share in shares.items()
        if stored[name].matrix.split
    )
    # Codes take a byte each until they are packed, and a pair that is joined exists twice.
    unpacked = [4 * spec.inputs * spec.outputs for spec in in_blocks]
    unpacked += [share.spec.inputs * share.spec.outputs for share in held if share.spec.is_integer]
    is_float_file = not any(spec.is_integer for spec in in_blocks) or settings.quantization == "int8"
    features = feature_bytes(model.visual, model.config.hidden_size) if model.visual else 0
    budget = Budget(
        free=device.free_bytes,
        weights=sum(packed_bytes(share.spec, device) for share in held),
        loading=max(unpacked),
        shrinks_at_4_bits=is_float_file and not device.is_reference,
        logits=2 * LOGIT_ROWS * model.config.vocab_size * float_bytes("float32"),
        per_step_token=widths // len(caches) * float_bytes("float32") + features,
        per_cached_token=sum(cache.width for cache in caches) * float_bytes(cache_dtype),
    )
    return _Holdings(shares, shortlist, caches, budget)
