"""Makes the plan from a model's shapes, a checkpoint's headers and a description of the devices."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from nybble.backends.platform import KernelSet
from nybble.backends.registry import kernels_of, platform_of
from nybble.core.devices import Device
from nybble.core.errors import StartupError
from nybble.core.plan import Limits, Plan, RankPlan
from nybble.core.settings import Settings
from nybble.core.specs import FloatType, KVCacheDtype, KVCacheSpec, StateSpec
from nybble.core.text import size_text
from nybble.layers.attention import Attention, SegmentAttention
from nybble.layers.base import find_layers
from nybble.layers.latent_attention import LatentAttention
from nybble.models.config import bears_on_arithmetic
from nybble.planning import drafts, pooling, vision
from nybble.planning.devices import refuse_unlike_shards
from nybble.planning.inventory import Inventory
from nybble.planning.memory import MemoryBudget, fit
from nybble.planning.partition import GROUP_SIZE_AT_LOAD, QUANTIZED_AT_LOAD, Partitioner, split_units

# The keys of config.json that are read outside the family's own config.
_OTHER_CONFIG_KEYS = {"architectures", "model_type", "eos_token_id", "text_config"}
_QUANTIZATION_KEYS = {"quantization_config", "compression_config", "quantization", "quantize", "quantization_bit"}


def make_plan(settings: Settings, inventory: Inventory, devices: list[Device]) -> Plan:
    """Plans a model for one device a rank. A model that does not fit still gets a plan, with a `shortfall`."""
    draft = inventory.draft if settings.speculation.is_asked else None
    plan = _plan(settings, inventory, draft, devices)
    if inventory.draft and not draft and plan.limits.drafting:  # The checkpoint has an MTP head.
        with suppress(StartupError):
            if drafts.is_worth_loading(with_head := _plan(settings, inventory, inventory.draft, devices), plan):
                return with_head
    copies = (each for rank in plan.ranks for each in (rank.shortlist, rank.whole_head) if each)
    if plan.shortfall and plan.shortfall.size <= sum(each.size for each in copies):
        leaner = _plan(replace(settings, enable_head_shortlist=False), inventory, draft, devices)
        if not leaner.shortfall:
            return replace(leaner, notes=[*leaner.notes, "The head's shortlist does not fit, so decoding is slower."])
    return plan


def _plan(settings: Settings, inventory: Inventory, drafter: Inventory | None, devices: list[Device]) -> Plan:
    model, layout, kernels = inventory.model, settings.layout, kernels_of(devices[0])
    if inventory.has_experts:
        refuse_unlike_shards(layout, devices)

    # The task and the kernels may narrow what the settings and the config ask for.
    context = model.config.context_length if settings.max_model_len else model.config.usual_context
    changes: list[str] = []
    if inventory.pooling:
        settings, context, changes = pooling.adapt(settings, inventory.pooling, context)
    if not model.encoder:
        settings, context, more = kernels.adapt(settings, context)
        changes += more

    # The weights are partitioned, and the KV cache gets the memory that they and any vision encoder leave.
    main, draft, encoder = _PartitionedModel(settings, inventory, devices), None, None
    draft_budgets = {}
    if drafter:
        own = drafts.draft_settings(settings, drafter, main.dtype if kernels.uses_dtype else None)
        hosts = layout.drafting_ranks(own.layout.shards)
        with drafts.about_drafter(settings):
            draft = _PartitionedModel(own, drafter, [devices[rank] for rank in hosts])
        draft_budgets = dict(zip(hosts, draft.budgets, strict=True))

    def total(rank: int) -> MemoryBudget:
        return main.budgets[rank].with_draft_model(draft_budgets.get(rank))

    if model.visual:
        first_stage = [rank for rank in range(layout.ranks) if layout.place(rank).stage == 0]
        spare = min(total(rank).spare() for rank in first_stage)
        encoder = vision.plan_encoder(settings, model.visual, inventory, settings.max_model_len or context, spare)
        for rank in first_stage:
            main.budgets[rank].encoder = encoder.size
    limits, notes, shortfall = fit(settings, context, [total(rank) for rank in range(layout.ranks)])

    plan = replace(main.plan(limits), shortfall=shortfall)
    if draft:
        plan = replace(plan, draft=draft.plan(drafts.draft_model_limits(limits)))
        if shortfall:
            note = f" That counts the draft model, whose weights take {size_text(draft.budgets[0].weights)}."
            plan = replace(plan, shortfall=replace(shortfall, message=shortfall.message + note))
    if encoder:
        plan, limits, notes = replace(plan, vision=encoder.spec), encoder.limit(limits), notes + encoder.notes
    limits = replace(limits, drafting=drafts.plan_drafting(settings, inventory, plan))
    notes += [
        *changes,
        *inventory.checkpoint.format.notes(),
        *dict.fromkeys(_kernel_notes(kernels, inventory, plan)),
        *model.config.notes(limits.context_length),
        *vision.step_notes(limits),
        *vision.absence_notes(settings, inventory.checkpoint.folder),
        *vision.idle_flags(settings, model),
        *platform_of(devices[0].kind).notes(settings, devices),
        *drafts.drafting_notes(settings, limits.drafting),
        *_idle_flags(settings, inventory, limits),
    ]
    return replace(plan, limits=limits, notes=notes)


class _PartitionedModel:
    """The main model or the drafter, partitioned among its ranks, before the KV cache has a size."""

    def __init__(self, settings: Settings, inventory: Inventory, devices: list[Device]) -> None:
        self._settings, self._inventory, kernels = settings, inventory, kernels_of(devices[0])
        self.dtype = _choose_dtype(settings, inventory, kernels)
        self._kv_cache_dtype = _choose_kv_cache_dtype(settings, inventory, kernels) or self.dtype
        partitioner = Partitioner(settings, inventory, devices, self.dtype)
        self._ranks = [partitioner.rank_plan(rank) for rank in range(len(devices))]
        self.budgets = [MemoryBudget(settings, inventory, r, self.dtype, self._kv_cache_dtype) for r in self._ranks]

    def plan(self, limits: Limits) -> Plan:
        inventory, asked = self._inventory, self._settings.quantization
        rounding = f", rounded at load to {asked} in groups of {GROUP_SIZE_AT_LOAD}" * (asked in QUANTIZED_AT_LOAD)
        ranks = [replace(rank, read_bytes=self._read_bytes(rank)) for rank in self._ranks]
        return Plan(
            family=inventory.model.family,
            pooling=inventory.pooling.spec if inventory.pooling else None,
            weight_format=inventory.checkpoint.format.description + rounding,
            vocabulary_size=inventory.model.config.vocab_size,
            ties=inventory.ties,
            dtype=self.dtype,
            kv_cache_dtype=self._kv_cache_dtype,
            limits=limits,
            layout=self._settings.layout,
            ranks=[budget.fill_in(rank, limits) for rank, budget in zip(ranks, self.budgets, strict=True)],
        )

    def _read_bytes(self, rank: RankPlan) -> int:
        """The weights that decoding a token reads: no embedding or vision encoder, and a shortlist for its head."""
        inventory, shortlist = self._inventory, [rank.shortlist] if rank.shortlist else []
        unread = (inventory.embedding, "visual.", *(shard.role for shard in shortlist))
        read = [shard for shard in rank.weights if not shard.role.startswith(unread)] + shortlist
        return round(sum(inventory.matrices[shard.role].usage * shard.size * len(shard.names) for shard in read))


def _choose_dtype(settings: Settings, inventory: Inventory, kernels: KernelSet) -> FloatType:
    """The float type. The default is float16, which is more precise, unless activations may need bfloat16's range."""
    asked = settings.dtype
    if asked in ("float", "float32"):
        return "float32"
    if kernels.uses_dtype and inventory.model.config.outgrows_float16:
        if asked not in ("auto", "bfloat16"):
            raise StartupError(
                f"This model's activations outgrow --dtype {asked} on an accelerator. Use --dtype bfloat16."
            )
        return "bfloat16"
    needs_range = asked == "auto" and kernels.uses_dtype and inventory.float_type != "float16"
    return "bfloat16" if asked == "bfloat16" or needs_range else "float16"


def _choose_kv_cache_dtype(settings: Settings, inventory: Inventory, kernels: KernelSet) -> KVCacheDtype | None:
    """The KV cache's type, or None for the float type."""
    if settings.kv_cache_dtype != "int8":
        return kernels.default_kv_cache_dtype if settings.dtype == "auto" and not inventory.has_latent_cache else None
    objection = kernels.int8_cache_objection
    if inventory.has_latent_cache:
        objection = "is not for latent attention, whose cache is compressed already"
    if objection:
        raise StartupError(f"--kv-cache-dtype int8 (--quant-policy 8) {objection}. Leave the flag out.")
    return "int8"


def _kernel_notes(kernels: KernelSet, inventory: Inventory, plan: Plan) -> Iterator[str]:
    """Asks the kernels what they pad, convert or run slowly, of each weight and mixer."""
    for rank in plan.ranks:
        for shard in rank.weights:
            yield from kernels.weight_notes(shard, inventory.local_experts(rank, shard.role))
        for layer, cache in zip(inventory.mixers[slice(*rank.layers)], rank.kv_caches, strict=True):
            if isinstance(cache, StateSpec):
                yield from kernels.state_notes(cache)
            if not isinstance(layer, Attention | LatentAttention) or not isinstance(cache, KVCacheSpec):
                continue
            heads = len(range(*split_units(layer.query_heads, rank.place.shard, plan.layout.shards)))
            size = 0
            if isinstance(layer, LatentAttention):
                size = max(layer.heads.qk_nope_head_dim, layer.heads.value_size)
            has_soft_cap = isinstance(layer, Attention) and bool(layer.soft_cap)
            yield from kernels.attention_notes(heads, cache, size, has_soft_cap=has_soft_cap)
    encoder = "encoder" if inventory.model.encoder else "vision encoder"
    for _, attention in find_layers(inventory.model, SegmentAttention):
        heads = attention.project_out.inputs // attention.head_size
        yield from kernels.encoder_notes(encoder, heads, attention.head_size)


def _idle_flags(settings: Settings, inventory: Inventory, limits: Limits) -> Iterator[str]:
    """A note on each flag that was given and has no effect on this model or device."""
    if settings.async_scheduling and not limits.async_scheduling:
        yield "--async-scheduling has no effect in a pipeline, with drafts, or on any device but an NVIDIA GPU."
    known = {*inventory.model.config.known_keys(), *_OTHER_CONFIG_KEYS, *_QUANTIZATION_KEYS}
    if settings.load_format == "dummy":
        known |= {"dtype", "torch_dtype"}
    if inventory.pooling:
        known |= pooling.CONFIG_KEYS
    elif settings.pooler_config:
        yield "--pooler-config has no effect: this model generates text. To embed with it, add --convert embed."
    if unread := [key for key in settings.hf_overrides.keys() - known if not bears_on_arithmetic(key)]:
        yield f"These keys of --hf-overrides have no effect: {', '.join(sorted(unread))}."
    if settings.stream_gap_seconds and not settings.enable_chunked_prefill and not inventory.pooling:
        yield "--stream-gap-seconds has no effect without chunked prefill."
    if not settings.adapter_slots and (settings.max_loras or settings.max_lora_rank):
        yield "--max-loras and --max-lora-rank have no effect without --enable-lora or --lora-modules."
    if settings.enable_expert_parallel and not inventory.has_experts:
        yield "--enable-expert-parallel has no effect: this model has no experts."
    elif settings.enable_expert_parallel and settings.tensor_parallel_size == 1:
        yield "--enable-expert-parallel has no effect: it divides experts among --tensor-parallel-size devices."
