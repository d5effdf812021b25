"""Speculative decoding in a plan: whether to draft, within what limits, and with which draft model or head."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from nybble.backends.registry import kernels_of, platform_of
from nybble.checkpoint.config import declared_float_type, read_config
from nybble.checkpoint.files import locate
from nybble.checkpoint.formats import check_quantization
from nybble.checkpoint.reader import CheckpointPart, DummyCheckpoint, open_checkpoint
from nybble.core.errors import StartupError
from nybble.core.messages import ModelFiles
from nybble.core.plan import USUAL_ACCEPTANCE, DraftLimits, Limits, Plan, RankPlan
from nybble.core.settings import Settings
from nybble.core.specs import FloatType
from nybble.models.decoder import LanguageModel
from nybble.models.draft_heads import DraftHead, Eagle3Head, MtpHead, is_eagle3, mtp_spellings, read_eagle3_config
from nybble.planning.inventory import Inventory, take_inventory
from nybble.planning.partition import QUANTIZED_AT_LOAD

_NGRAM_TOKENS, _DRAFTER_TOKENS = 16, 6  # The defaults of num_speculative_tokens.
_LEAST_CONTEXT_SHARE = 0.75
_SHORTEST_MATCH, _LONGEST_MATCH = 1, 32
_SLOTS_PER_DRAFT_TOKEN = 4
_SHARED_SETTINGS = (
    "download_dir",
    "dtype",
    "kv_cache_dtype",
    "max_num_seqs",
    "enable_head_shortlist",
)


class _Tokens(Struct):
    vocab: Any


class _TokenizerFile(Struct):
    model: _Tokens
    added_tokens: list[dict[str, Any]] = []


@contextmanager
def about_drafter(settings: Settings) -> Iterator[None]:
    """Says of any refusal inside that it concerns the draft model or head."""
    try:
        yield
    except StartupError as error:
        if model := settings.speculation.model:
            raise StartupError(f"The draft model {model} cannot be used: {error}") from None
        remedy = " To do without it, use -sc.method ngram." * settings.speculation.is_asked
        raise StartupError(f"The MTP head cannot be used: {error}{remedy}") from None


def locate_draft_model(settings: Settings) -> ModelFiles | None:
    asked = settings.speculation
    with about_drafter(settings):
        return locate(asked.model, asked.revision, settings.download_dir) if asked.model else None


def add_drafter(settings: Settings, inventory: Inventory, folder: Path | None, *, from_config: bool) -> None:
    """Adds the draft model or EAGLE-3 head in a folder, or with none, any MTP head that is asked for or at hand."""
    method = settings.speculation.method
    if inventory.pooling:
        return
    with about_drafter(settings):
        if folder and (method == "eagle3" or is_eagle3(read_config(folder, {}))):
            inventory.draft = _eagle3_head(settings, inventory, folder, from_config=from_config)
        elif folder:
            inventory.draft = _draft_model(settings, inventory, folder, from_config=from_config)
        elif method == "mtp":
            inventory.draft = _mtp_head(settings, inventory)
        elif method is None and not from_config:
            with suppress(StartupError):
                inventory.draft = _mtp_head(settings, inventory)


def _draft_model(settings: Settings, main: Inventory, folder: Path, *, from_config: bool) -> Inventory:
    draft = take_inventory(_own_settings(settings), folder, from_config=from_config)
    if draft.pooling:
        raise StartupError("it does not generate text. Give a small model of the main one's family.")
    _check_vocabulary(main, draft)
    return draft


def _mtp_head(settings: Settings, main: Inventory) -> Inventory:
    target = main.model
    if not isinstance(target, LanguageModel) or not (layer := target.mtp_layer()):
        raise StartupError(f"Nybble runs none for {target.family}.")
    parts = [CheckpointPart(main.checkpoint, prefixes) for prefixes in mtp_spellings(target)]
    stored = [part for part in parts if part.has("model.eh_proj")]
    if not stored and not isinstance(main.checkpoint, DummyCheckpoint):
        raise StartupError("the checkpoint has none. Many quantized ones leave it out.")
    if settings.speculation.quantization not in QUANTIZED_AT_LOAD:  # Those suit a float head in any checkpoint.
        check_quantization(settings.speculation.quantization, main.checkpoint.format)
    # In a pipeline, the target's embedding is on another stage.
    head = MtpHead(target, layer, has_embedding=settings.pipeline_parallel_size > 1)
    return Inventory(head, (stored or parts)[0], main.float_type, None)


def _eagle3_head(settings: Settings, main: Inventory, folder: Path, *, from_config: bool) -> Inventory:
    target, stored = main.model, read_config(folder, {})
    if not isinstance(target, LanguageModel):
        raise StartupError(f"an EAGLE-3 head needs a native family, which {target.family} is not. Speculate by ngram.")
    config, sizes = read_eagle3_config(stored), target.config
    checkpoint = open_checkpoint(folder, stored, dummy=from_config, name_aliases=Eagle3Head.name_aliases)
    check_quantization(settings.speculation.quantization, checkpoint.format)
    has_embedding = "transformer_layer_config" in stored if from_config else checkpoint.has(Inventory.embedding)
    width = config.target_hidden_size or config.hidden_size
    layers, remedy = config.tapped_layers(sizes.num_hidden_layers), "Give a head that was trained for the main model."
    if (config.vocab_size, width) != (sizes.vocab_size, sizes.hidden_size):
        raise StartupError(
            f"it is for a model of {config.vocab_size:,} tokens and a width of {width:,}, and the main model has "
            f"{sizes.vocab_size:,} and {sizes.hidden_size:,}. {remedy}"
        )
    if layers[0] < 0 or layers[-1] >= sizes.num_hidden_layers:
        raise StartupError(f"it reads the layers {layers}, and the main model has {sizes.num_hidden_layers}. {remedy}")
    size, is_as_wide = config.draft_vocab_size or config.vocab_size, config.hidden_size == width
    shares_lm_head = is_as_wide and size == config.vocab_size and not from_config and not checkpoint.has(Inventory.head)
    head = Eagle3Head(config, target, has_embedding=has_embedding or not is_as_wide, has_lm_head=not shares_lm_head)
    if size != config.vocab_size:
        head.token_ids = checkpoint.read_integers("d2t", size) + torch.arange(size)  # The file has the differences.
        if head.token_ids.min() < 0 or head.token_ids.max() >= sizes.vocab_size:
            raise StartupError(f"its d2t names tokens that the main model does not have. {remedy}")
    return Inventory(head, checkpoint, declared_float_type(stored), None)


def draft_settings(settings: Settings, draft: Inventory, dtype: FloatType | None) -> Settings:
    """The settings to plan the drafter with. `dtype` is the main model's, if their one back end computes in it.

    A head is sharded as its target is, whose embedding and LM head it may share. A draft model stays whole.
    """
    if isinstance(draft.model, Eagle3Head) and settings.pipeline_parallel_size > 1:
        raise StartupError(
            "An EAGLE-3 head reads layers that a pipeline puts on other stages. Use --tensor-parallel-size in place of "
            "--pipeline-parallel-size, or speculate by ngram."
        )
    own = replace(_own_settings(settings), data_parallel_size=settings.layout.replicas, dtype=dtype or settings.dtype)
    if isinstance(draft.model, DraftHead):
        own = replace(own, tensor_parallel_size=settings.tensor_parallel_size)
        own = replace(own, enable_expert_parallel=settings.enable_expert_parallel)
    if not own.quantization and settings.quantization in QUANTIZED_AT_LOAD and draft.checkpoint.format.can_round:
        return replace(own, quantization=settings.quantization)
    return own


def draft_model_limits(main: Limits) -> Limits:
    """The drafter's limits: the main model's sizes, with none of its features."""
    sizes = "context_length", "block_size", "num_kv_blocks", "state_slots", "max_num_batched_tokens", "max_num_seqs"
    return Limits(**{name: getattr(main, name) for name in sizes})


def plan_drafting(settings: Settings, inventory: Inventory, plan: Plan) -> DraftLimits | None:
    """The limits on drafts, or None for no speculation. It is on by default only where it cannot change a bit."""
    asked, leader = settings.speculation, plan.ranks[plan.layout.leader(0)]
    is_invariant = kernels_of(leader.device).is_batch_invariant and plan.layout.shards == 1
    by_default = is_invariant and not inventory.pooling
    if not (asked.is_asked if asked.method else by_default):
        return None
    if inventory.pooling:
        raise StartupError("Speculative decoding is for a model that generates, and this one pools. Leave it out.")
    step_tokens = min(plan.limits.max_num_batched_tokens, leader.logit_rows)
    most = step_tokens - 1
    if plan.limits.state_slots:  # Each draft token takes a slot, which may have held a snapshot.
        most = min(most, max(1, plan.limits.state_slots // _SLOTS_PER_DRAFT_TOKEN))
    drafting = DraftLimits(
        most_tokens=min(asked.num_speculative_tokens or _NGRAM_TOKENS, most),
        most_streams=min(asked.disable_by_batch_size or step_tokens, step_tokens - 1),
        max_num_batched_tokens=step_tokens,
        usual_cost=_cost_to_verify(inventory, leader),
    )
    if plan.draft and (draft := inventory.draft):
        tokens, read = min(asked.num_speculative_tokens or _DRAFTER_TOKENS, most), plan.draft.ranks[0].read_bytes
        if not draft.model.lm_head:
            read += (leader.shortlist or next(each for each in leader.weights if each.role == inventory.head)).size
        # A head has few positions in its config, and works beyond them. If it works badly there, it backs off.
        reach = plan.limits.context_length if isinstance(draft.model, DraftHead) else draft.model.config.context_length
        drafting = replace(
            drafting,
            drafter_tokens=tokens,
            drafter_cost=read / (leader.read_bytes * plan.layout.stages),
            context_length=asked.max_model_len or reach,
            vocabulary_size=min(plan.draft.vocabulary_size, plan.vocabulary_size),
            has_states=draft.has_states,
        )
        if asked.method:
            return replace(drafting, most_tokens=tokens)
    shortest = asked.prompt_lookup_min or _SHORTEST_MATCH
    return replace(drafting, match_lengths=(shortest, asked.prompt_lookup_max or max(shortest, _LONGEST_MATCH)))


def _cost_to_verify(inventory: Inventory, rank: RankPlan) -> float:
    """A first guess at what a draft token adds to a step. It is a whole step's share for the experts that it adds."""
    usages = ((inventory.matrices[each.role].usage, each.size * len(each.names)) for each in rank.weights)
    unshared = sum(usage * (1 - usage) * size for usage, size in usages) / rank.read_bytes
    return unshared + (1 - unshared) * platform_of(rank.device.kind).draft_token_cost


def is_worth_loading(with_head: Plan, without: Plan) -> bool:
    """Whether an MTP head that nobody asked for may pay, leaves most of the context, and shrinks no image."""
    own, other = with_head.limits, without.limits
    keeps_images = (with_head.vision, own.mm_item_tokens) == (without.vision, other.mm_item_tokens)
    fits = not with_head.shortfall and own.context_length >= _LEAST_CONTEXT_SHARE * other.context_length
    pays = own.drafting is not None and own.drafting.usual_cost + own.drafting.drafter_cost < USUAL_ACCEPTANCE
    return fits and keeps_images and pays


def without_drafter(plan: Plan) -> Plan:
    """The same plan, for when its default head turns out to be damaged. Any drafts are then n-grams."""
    drafting = plan.limits.drafting and replace(plan.limits.drafting, drafter_tokens=0)
    return replace(plan, draft=None, limits=replace(plan.limits, drafting=drafting))


def drafting_notes(settings: Settings, drafting: DraftLimits | None) -> Iterator[str]:
    if drafting and (settings.speculation.num_speculative_tokens or 0) > drafting.most_tokens:
        held = drafting.max_num_batched_tokens
        cause = f"a step with any holds {held}" if drafting.most_tokens == held - 1 else "each needs a recurrent state"
        yield f"Drafts are cut to {drafting.most_tokens} tokens, since {cause}."


def _own_settings(settings: Settings) -> Settings:
    asked, shared = settings.speculation, {name: getattr(settings, name) for name in _SHARED_SETTINGS}
    shared["load_format"] = "dummy" if settings.load_format == "dummy" else "auto"  # Its container may be another.
    return Settings(model=asked.model or "", quantization=asked.quantization, language_model_only=True, **shared)


def _check_vocabulary(main: Inventory, draft: Inventory) -> None:
    """Refuses another vocabulary. Sizes decide only without a tokenizer, since padding may differ."""
    remedy = "Give a model with the same tokenizer, or speculate by ngram."
    own, other = (_read_tokens(each.checkpoint.folder) for each in (main, draft))
    if own and other and own != other:
        raise StartupError(f"its tokenizer.json has another vocabulary than the main model's. {remedy}")
    size, other_size = main.model.config.vocab_size, draft.model.config.vocab_size
    if not (own and other) and size != other_size:
        raise StartupError(f"it has {other_size:,} tokens, and the main model {size:,}. {remedy}")


def _read_tokens(folder: Path) -> object:
    """The ordinary tokens. A GGUF lists the added ones and the padding among them, and other files need not."""
    try:
        file = json.decode((folder / "tokenizer.json").read_bytes(), type=_TokenizerFile)
    except (OSError, DecodeError):
        return None
    if not isinstance(vocab := file.model.vocab, dict):
        return vocab
    added = {token.get("content") for token in file.added_tokens}
    return {token: id for token, id in vocab.items() if token not in added and token != f"[PAD{id}]"}
