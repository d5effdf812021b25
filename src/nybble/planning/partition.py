"""Partitions a model among ranks: pipeline, tensor (as in Megatron-LM) and expert parallelism.

A pipeline stage gets a run of layers. Each of its shards gets a run of the heads, the MLP width, the experts and the
vocabulary. Nothing has to divide evenly, so any number of ranks will do.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from statistics import NormalDist

from msgspec.structs import replace

from nybble.backends.registry import kernels_of
from nybble.core.devices import Device, Span, owner_of, split_evenly
from nybble.core.errors import StartupError
from nybble.core.plan import RankPlan, WeightShard
from nybble.core.settings import Settings
from nybble.core.specs import SMALLEST_GROUP, CacheSpec, FloatType, MatrixSlice, SharedCacheSpec, WeightSpec
from nybble.layers.base import Matrix, Units
from nybble.planning.inventory import Inventory, MatrixGroup

QUANTIZED_AT_LOAD = ("int4", "int8")  # The values of --quantization that round float weights.
GROUP_SIZE_AT_LOAD = 64  # One block of activations. At 4 bits, groups of 128 cost a small model far more quality.
_WIDTH_STEPS = (128, 64, SMALLEST_GROUP)  # Cuts at multiples of the first fall between the usual quantization groups.
_IMBALANCE = 1.25  # A finer step costs scales, so it is taken only if a shard would be so much over the mean.
_SMALLEST_SHORTLISTED_VOCABULARY = 2048
_SHORTLIST_GROUP_SIZES = (128, 192, 64, 32)  # The first that divides the width.


class Partitioner:
    """Gives each rank its shard of every weight, with the kernel for it, and its shard of the KV cache."""

    def __init__(self, settings: Settings, inventory: Inventory, devices: list[Device], dtype: FloatType) -> None:
        self._settings, self._inventory, self._devices, self._dtype = settings, inventory, devices, dtype
        self._kernels = kernels_of(devices[0])
        self._shards, self._exact = settings.tensor_parallel_size, dtype == "float32"
        self._names = cache(MatrixGroup.names)  # Every shard of a stage asks the same.
        config, stages = inventory.model.config, settings.pipeline_parallel_size
        if stages > config.num_hidden_layers:
            raise StartupError(
                f"--pipeline-parallel-size is {stages}, but the model has only {config.num_hidden_layers} layers. "
                "Lower it, and use the other devices with --tensor-parallel-size."
            )
        if self._shards > config.vocab_size:
            raise StartupError(f"The vocabulary has only {config.vocab_size} tokens. Lower --tensor-parallel-size.")
        borders = _borders(inventory.caches, config.num_hidden_layers)
        if stages > 1:
            borders = [0, *filter(inventory.model.can_cut_before, borders[1:-1]), borders[-1]]
        if stages >= len(borders):
            raise StartupError(
                f"--pipeline-parallel-size is {stages}, but layers that share a KV cache or other values must be on "
                "one stage. "
                f"Lower it to {len(borders) - 1}, and use the other devices with --tensor-parallel-size."
            )
        sizes = self._layer_sizes()
        runs = split_layers([sum(sizes[start:stop]) for start, stop in pairwise(borders)], stages)
        self._stages = [(borders[start], borders[stop]) for start, stop in runs]

    def rank_plan(self, rank: int) -> RankPlan:
        """A rank's plan, without the sizes that `memory.py` fills in."""
        place, device = self._settings.layout.place(rank), self._devices[rank]
        layers = self._stages[place.stage]
        shards, shortlist, whole_head = [], None, None
        ranges: defaultdict[str, list[Span]] = defaultdict(list)
        for group in self._inventory.groups:
            if not self._names(group, layers, None):
                continue
            unit, run, experts = self._split(group.matrix, place.shard)
            if (span := run or experts) and span not in ranges[unit]:
                ranges[unit].append(span)
            if (names := self._names(group, layers, experts)) and (run is None or run[0] < run[1]):
                part = _slice_of(group.matrix, run)
                shards.append(self._shard(group, self._loaded_spec(group), part, names, device))
                if spec := self._shortlist_spec(group):
                    shortlist = self._shard(group, spec, part, names, device)
                    if self._shards > 1 and place.shard == 0:
                        whole_head = self._shard(group, group.spec, _slice_of(group.matrix, None), names, device)
        return RankPlan(
            device=device,
            place=place,
            layers=layers,
            shard_ranges=dict(ranges),
            weights=shards,
            shortlist=shortlist,
            whole_head=whole_head,
            kv_caches=self._caches(layers, place.shard),
        )

    def _layer_sizes(self) -> list[int]:
        """About how many bytes each layer takes on one shard."""
        sizes = [0] * self._inventory.model.config.num_hidden_layers
        for group in self._inventory.groups:
            spec = self._loaded_spec(group)
            kernel = self._kernels.kernel_name(spec, self._devices[0], exact=self._exact)
            size = self._kernels.packed_bytes(spec, kernel) // (self._shards if group.matrix.split else 1)
            for layer, count in Counter(layer for _, layer, _ in group.members).items():
                sizes[layer] += count * size
        return sizes

    def _split(self, matrix: Matrix, shard: int) -> tuple[str, Span | None, Span | None]:
        """What a matrix is split by, the shard's run of those units, and its run of the experts. None is all."""
        if matrix.expert and self._settings.enable_expert_parallel:
            return "experts", None, split_evenly(matrix.expert[1], shard, self._shards)
        if matrix.split:
            return matrix.split.units.name, split_units(matrix.split.units, shard, self._shards), None
        return "", None, None

    def _loaded_spec(self, group: MatrixGroup) -> WeightSpec:
        """A whole matrix as its kernel gets it, after any quantizing or converting at load."""
        spec, matrix, asked = group.spec, group.matrix, self._settings.quantization
        # A vision encoder is bound by arithmetic, so few bits save it little time, and they blur what it reads.
        is_vision = group.role.startswith("visual.")
        if asked in QUANTIZED_AT_LOAD and matrix.fewest_bits and not spec.is_integer and not is_vision:
            return _rounded(spec, asked if matrix.fewest_bits == 4 else "int8")
        dequantized = matrix.dequantized or (is_vision and self._has_8_bit_activations(spec))
        if self._kernels.uses_dtype and not self._exact and (spec.is_float or dequantized):
            return WeightSpec(inputs=spec.inputs, outputs=spec.outputs, element=self._dtype)
        if dequantized and not spec.is_float:
            return WeightSpec(inputs=spec.inputs, outputs=spec.outputs, element="float32" if self._exact else "float16")
        return spec

    def _has_8_bit_activations(self, spec: WeightSpec) -> bool:
        return self._kernels.kernel_name(spec, self._devices[0], exact=self._exact).endswith("a8")

    def _shard(
        self, group: MatrixGroup, whole: WeightSpec, part: MatrixSlice, names: list[str], device: Device
    ) -> WeightShard:
        spec = whole.cut(part)
        if whole.is_integer and not group.spec.is_integer:  # It is rounded after the cut.
            spec = replace(spec, group_size=whole.group_size)
        stays_as_stored = spec.is_float and not group.matrix.is_linear and not self._kernels.uses_dtype
        kernel = self._kernels.kernel_name(spec, device, exact=self._exact or group.matrix.exact or stays_as_stored)
        size = self._kernels.packed_bytes(spec if device.is_reference else _with_act_order_padding(spec, whole), kernel)
        return WeightShard(role=group.role, names=names, part=part, spec=spec, kernel=kernel, size=size)

    def _shortlist_spec(self, group: MatrixGroup) -> WeightSpec | None:
        """The 4-bit copy, if this is an LM head that gets one."""
        spec = group.spec
        is_large_head = group.role == self._inventory.head and spec.outputs >= _SMALLEST_SHORTLISTED_VOCABULARY
        is_allowed = self._kernels.has_head_shortlist and self._settings.enable_head_shortlist and not self._exact
        would_shrink = spec.is_float or (spec.is_integer and spec.bits >= 6)
        sizes = [size for size in _SHORTLIST_GROUP_SIZES if spec.inputs % size == 0]
        if is_large_head and group.matrix.has_shortlist and is_allowed and would_shrink and sizes:
            return WeightSpec(inputs=spec.inputs, outputs=spec.outputs, element="int4", group_size=sizes[0])
        return None

    def _caches(self, layers: Span, shard: int) -> list[CacheSpec]:
        span_of = partial(split_units, shard=shard, shards=self._shards)
        return [mixer.cache_spec(span_of) if mixer else None for mixer in self._inventory.mixers[slice(*layers)]]


def _borders(caches: Sequence[CacheSpec], layers: int) -> list[int]:
    """Where a pipeline's stage may begin or end: anywhere but between a layer and one that reads its KV cache."""
    spans = [range(each.layer + 1, n + 1) for n, each in enumerate(caches) if isinstance(each, SharedCacheSpec)]
    return [border for border in range(layers + 1) if not any(border in span for span in spans)]


def split_layers(sizes: Sequence[int], stages: int) -> list[Span]:
    """Each stage's run of layers: at least one, and of about equal bytes. A stage with an embedding gets fewer."""
    ends = [0, *accumulate(sizes)]
    cuts = [0]
    for stage in range(1, stages):
        target = ends[cuts[-1]] + (ends[-1] - ends[cuts[-1]]) / (stages - stage + 1)
        cut = bisect_left(ends, target)
        cut -= target - ends[cut - 1] < ends[cut] - target
        cuts.append(min(max(cut, cuts[-1] + 1), len(sizes) - (stages - stage)))
    return list(pairwise([*cuts, len(sizes)]))


def split_units(units: Units, shard: int, shards: int) -> Span:
    """A shard's run of heads, of the vocabulary or of a width. It may be empty."""
    match units.name:
        case "vocabulary":
            return split_evenly(units.number, shard, shards)
        case "query heads" | "value heads":
            return split_heads(units.number // units.group, units.group, shard, shards)[0]
        case "KV heads" | "key heads":
            return split_heads(units.number, units.group, shard, shards)[1]
        case _:
            return _split_width(units.number, shard, shards)


def split_heads(kv_heads: int, group: int, shard: int, shards: int) -> tuple[Span, Span]:
    """A shard's query heads and KV heads: whole KV heads with their groups, or a part of exactly one's group.

    So 28 and 4 heads are 14, 7, 7 over three shards, and 4, 3, 4, 3... over eight, which replicate each KV head.
    """
    if shards <= kv_heads:
        start, stop = split_evenly(kv_heads, shard, shards)
        return (start * group, stop * group), (start, stop)
    head, (first, last) = owner_of(shard, shards, kv_heads)
    start, stop = split_evenly(group, shard - first, last - first)
    return (head * group + start, head * group + stop), (head, head + (stop > start))


def _split_width(width: int, shard: int, shards: int) -> Span:
    def is_even_enough(step: int) -> bool:
        return math.ceil(width / step / shards) * step <= _IMBALANCE * width / shards

    step = next(filter(is_even_enough, _WIDTH_STEPS), _WIDTH_STEPS[-1])
    start, stop = split_evenly(math.ceil(width / step), shard, shards)
    return min(start * step, width), min(stop * step, width)


def _slice_of(matrix: Matrix, run: Span | None) -> MatrixSlice:
    """Where a run of its units lies in a matrix. With no run, that is all of it."""
    spans = {"outputs": (0, matrix.outputs), "inputs": (0, matrix.inputs)}
    if matrix.split and run:
        size = spans[matrix.split.axis][1] // matrix.split.units.number
        spans[matrix.split.axis] = run[0] * size, run[1] * size
    return MatrixSlice(**spans)


def _rounded(spec: WeightSpec, element: str) -> WeightSpec:
    return replace(spec, element=element, group_size=GROUP_SIZE_AT_LOAD)


def _with_act_order_padding(part: WeightSpec, whole: WeightSpec) -> WeightSpec:
    """A shard's expected size. Act-order gives it a random number of each group's inputs, and each piece is padded."""
    if not whole.scattered or part.inputs == whole.inputs:
        return part
    share = part.inputs / whole.inputs
    kept = NormalDist(whole.group_size * share, math.sqrt(whole.group_size * share * (1 - share)))
    pieces = sum(1 - kept.cdf(filled + 0.5) for filled in range(0, whole.group_size, part.group_size))
    return replace(part, inputs=math.ceil(pieces * whole.inputs / whole.group_size) * part.group_size)
