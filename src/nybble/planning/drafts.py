"""Speculative decoding in a plan: whether to draft, within what limits, and with which draft model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from nybble.backends.registry import kernels_of, platform_of
from nybble.checkpoint.files import locate
from nybble.core.errors import StartupError
from nybble.core.messages import ModelFiles
from nybble.core.plan import DraftLimits, Limits, Plan
from nybble.core.settings import Settings
from nybble.core.specs import FloatType
from nybble.planning.inventory import Inventory, take_inventory
from nybble.planning.partition import QUANTIZED_AT_LOAD

_NGRAM_TOKENS, _MODEL_TOKENS = 16, 6  # The default of num_speculative_tokens for each method.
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
def about_draft_model(settings: Settings) -> Iterator[None]:
    """Says of any refusal inside that it concerns the draft model."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"The draft model {settings.speculation.model} cannot be used: {error}") from None


def locate_draft_model(settings: Settings) -> ModelFiles | None:
    asked = settings.speculation
    with about_draft_model(settings):
        return locate(asked.model, asked.revision, settings.download_dir) if asked.model else None


def add_draft_model(settings: Settings, inventory: Inventory, folder: Path, *, from_config: bool) -> None:
    with about_draft_model(settings):
        draft = take_inventory(_own_settings(settings), folder, from_config=from_config)
        if draft.pooling:
            raise StartupError("it does not generate text. Give a small model of the main one's family.")
        _check_vocabulary(inventory, draft)
    inventory.draft = draft


def draft_settings(settings: Settings, draft: Inventory, dtype: FloatType | None) -> Settings:
    """The settings to plan the draft model with. `dtype` is the main model's, if their one back end computes in it."""
    own = replace(_own_settings(settings), data_parallel_size=settings.layout.replicas, dtype=dtype or settings.dtype)
    if not own.quantization and settings.quantization in QUANTIZED_AT_LOAD and draft.checkpoint.format.can_round:
        return replace(own, quantization=settings.quantization)
    return own


def draft_model_limits(main: Limits) -> Limits:
    """The draft model's limits: the main model's sizes, with none of its features."""
    sizes = "context_length", "block_size", "num_kv_blocks", "state_slots", "max_num_batched_tokens", "max_num_seqs"
    return Limits(**{name: getattr(main, name) for name in sizes})


def plan_drafting(settings: Settings, inventory: Inventory, plan: Plan) -> DraftLimits | None:
    """The limits on drafts, or None for no speculation. It is on by default only where it cannot change a bit."""
    asked, leader = settings.speculation, plan.ranks[plan.layout.leader(0)]
    is_invariant = kernels_of(leader.device).is_batch_invariant and plan.layout.shards == 1
    by_default = is_invariant and not inventory.has_latent_cache and not inventory.pooling
    if not (asked.is_asked if asked.method else by_default):
        return None
    if inventory.pooling:
        raise StartupError("Speculative decoding is for a model that generates, and this one pools. Leave it out.")
    step_tokens = min(plan.limits.max_num_batched_tokens, leader.logit_rows)
    draft_tokens = asked.num_speculative_tokens or (_MODEL_TOKENS if plan.draft else _NGRAM_TOKENS)
    if plan.limits.state_slots:  # Each draft token takes a slot, which may have held a snapshot.
        draft_tokens = min(draft_tokens, max(1, plan.limits.state_slots // _SLOTS_PER_DRAFT_TOKEN))
    drafting = DraftLimits(
        most_tokens=min(draft_tokens, step_tokens - 1),
        most_streams=min(asked.disable_by_batch_size or step_tokens, step_tokens - 1),
        max_num_batched_tokens=step_tokens,
        usual_cost=platform_of(leader.device.kind).draft_token_cost,
    )
    if plan.draft and inventory.draft:
        draft_cost = plan.draft.ranks[0].read_bytes / (leader.read_bytes * plan.layout.stages)
        return replace(
            drafting,
            usual_cost=drafting.usual_cost + draft_cost,
            context_length=asked.max_model_len or inventory.draft.model.config.context_length,
            vocabulary_size=min(plan.draft.vocabulary_size, plan.vocabulary_size),
            has_states=inventory.draft.has_states,
        )
    shortest = asked.prompt_lookup_min or _SHORTEST_MATCH
    return replace(drafting, match_lengths=(shortest, asked.prompt_lookup_max or max(shortest, _LONGEST_MATCH)))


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
