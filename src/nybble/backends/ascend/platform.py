"""The Ascend platform: Huawei's NPUs, with the vendor's operators. The plan notes each limit that a model meets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from nybble.backends.ascend import limits
from nybble.backends.platform import Driver, GpuPlatform, KernelSet
from nybble.core.devices import Device, Gpu, Host
from nybble.core.errors import StartupError
from nybble.core.plan import WeightShard
from nybble.core.settings import Settings
from nybble.core.specs import AttentionSpec, FloatType, KVCacheSpec, StateSpec, WeightSpec

if TYPE_CHECKING:
    from nybble.backends.base import Backend
    from nybble.backends.memory import Memory

_SLOWER = "so it runs the reference operation, which is slow"


def _conversion_notes(spec: WeightSpec, kernel: str) -> Iterator[str]:
    """What a quantized weight becomes at load, what that costs, and what is rounded."""
    form = "FP8" if spec.element == "fp8" else f"{spec.bits}-bit codes" + " with a table" * bool(spec.table)
    if cause := limits.float_cause(spec):
        remedy = " --quantization int8 takes half that." * (spec.element == "fp8")
        yield f"These NPUs {cause}, so weights in {form} are rounded to 16-bit floats at load.{remedy}"
        return
    if kernel == "w8a8":
        yield "Symmetric int8 weights with one scale for each output run as W8A8: each token is rounded to int8."
        return
    shape, bits = limits.integer_shape(spec), limits.stored_bits(spec)
    if shape.groups == 1 and spec.group_size % 32 == 0:
        yield "A matrix or shard that is one group wide gets the product with one scale for each output."
    changes = [f"stored as int{bits}"] * (bits != spec.bits)
    if shape.groups > 1 and shape.group_size != spec.group_size:
        changes.append(f"padded from groups of {spec.group_size} to {shape.group_size}")
    if changes:
        size = limits.bits_per_weight(spec) if shape.groups > 1 else bits
        yield f"Weights in {form} are {' and '.join(changes)}, and take {size:.3g} bits each."
    yield "Quantized codes stay exact. Their scales, and any float offsets, are rounded to the activations' type."


class AscendKernels(KernelSet):
    uses_dtype = True
    stacks_experts = True
    int8_cache_objection = "is not implemented for Ascend's attention operator"
    scan_bytes = staticmethod(limits.scan_bytes)
    padded_cache = staticmethod(limits.stored_cache)
    max_cached_tokens = staticmethod(limits.most_cached_tokens)

    def create_backend(self, device: Device, memory: Memory, dtype: FloatType) -> Backend:
        from nybble.backends.ascend import backend, driver

        return backend.AscendBackend(driver.torch_npu(), memory, dtype, device.threads)

    def packed_bytes(self, spec: WeightSpec, kernel: str) -> int:
        return limits.packed_bytes(spec)

    def kernel_name(self, spec: WeightSpec, device: Device, *, exact: bool) -> str:
        return limits.kernel_name(spec, exact=exact)

    def attention_bytes(self, query_heads: int, cache: AttentionSpec, context: int, *, has_soft_cap: bool) -> int:
        from nybble.backends.attention import workspace_bytes

        if not limits.attention_objection(query_heads, cache, has_soft_cap=has_soft_cap):
            return 0
        return workspace_bytes(query_heads, self.padded_cache(cache).width, min(context, limits.LONGEST_CONTEXT))

    def adapt(self, settings: Settings, context: int) -> tuple[Settings, int, list[str]]:
        notes, longest, block_size = [], limits.LONGEST_CONTEXT, limits.BLOCK_SIZE
        if (settings.max_model_len or 0) > longest:
            raise StartupError(f"Ascend's attention takes contexts of up to {longest:,} tokens. Lower --max-model-len.")
        if context > longest and not settings.max_model_len:
            notes.append(f"The context is cut to {longest:,} tokens, which is the most that Ascend's attention takes.")
        if settings.block_size != block_size:
            notes.append(f"Blocks hold {block_size} tokens, as Ascend's attention needs, whatever --block-size is.")
        return replace(settings, block_size=block_size), min(context, longest), notes

    def weight_notes(self, shard: WeightShard, experts: int) -> Iterator[str]:
        spec = shard.spec
        if not spec.is_float:
            yield from _conversion_notes(spec, shard.kernel)
        if experts and (objection := limits.grouping_objection(spec, experts)):
            yield f"The grouped product {objection}, so experts run one at a time, which is slow."

    def attention_notes(
        self, query_heads: int, cache: KVCacheSpec, mla_head_size: int, *, has_soft_cap: bool
    ) -> Iterator[str]:
        if isinstance(cache, AttentionSpec):
            objection = limits.attention_objection(query_heads, cache, has_soft_cap=has_soft_cap)
        elif cache.indexer:
            objection = None
            yield "Sparse attention runs the reference operations on these NPUs, which are slow."
        else:
            objection = limits.latent_objection(query_heads, cache, mla_head_size)
        if objection:
            contrast = "has one" if has_soft_cap else "is larger"
            yield f"The vendor's attention {objection}. This model's {contrast}, {_SLOWER}."
        if (padded := self.padded_cache(cache)).width > cache.width:
            growth = padded.width / cache.width
            yield f"The cache is padded to the sizes that attention takes, which makes it {growth:.2g} times as large."

    def state_notes(self, spec: StateSpec) -> Iterator[str]:
        yield (
            "The vendor has no recurrent operators with float32 states for these NPUs, so recurrent layers run on "
            "PyTorch's, which take more launches."
        )

    def encoder_notes(self, encoder: str, heads: int, head_size: int) -> Iterator[str]:
        if objection := limits.attention_objection(heads, AttentionSpec(heads, head_size), is_paged=False):
            yield f"The vendor's attention {objection}. The {encoder}'s is larger, {_SLOWER}."
        elif head_size < limits.HEAD_SIZE:
            yield f"The {encoder}'s heads are padded from {head_size} to {limits.HEAD_SIZE} values."


class AscendPlatform(GpuPlatform):
    kernels = AscendKernels()
    noun = "NPU"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    typical_device = "an Ascend 910B"
    typical_bandwidth = 1600 * 10**9

    @property
    def driver(self) -> Driver:
        from nybble.backends.ascend import driver

        return driver

    def select_kernels(self, settings: Settings, hosts: Sequence[Host], gpus: Sequence[Gpu]) -> str:
        has_operators = settings.dtype not in ("float", "float32") and all(limits.has_operators(n.name) for n in gpus)
        return "torch_npu" if has_operators and settings.kernels != "reference" else "reference"

    def notes(self, settings: Settings, devices: Sequence[Device]) -> Iterator[str]:
        if settings.kernels == "auto" and devices[0].is_reference:
            old = [each.gpu.name for each in devices if each.gpu and not limits.has_operators(each.gpu.name)]
            cause = f"The {old[0]} is no Atlas A2 or A3" if old else "The vendor's operators have no float32"
            yield f"{cause}, so the NPUs run the reference operations, which are slow."
        yield (
            "The Ascend back end has been checked against the vendor's interface, and has not run on an NPU. Each "
            "start checks its operators against the reference. Please send us what `nybble check-kernels` prints."
        )
