"""The platform interface: all that the planner and the launcher need to know of one kind of device.

Each back end's folder has a `platform.py` that answers these questions, and `registry.py` lists them. They import
PyTorch and the vendor's packages only inside methods: the server reads them too, and `nybble plan` needs no device.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from nybble.core.devices import Device, Gpu, Host
from nybble.core.plan import WeightShard
from nybble.core.settings import Settings
from nybble.core.specs import AttentionSpec, FloatType, KVCacheDtype, KVCacheSpec, StateSpec, WeightSpec

if TYPE_CHECKING:
    from nybble.backends.base import Backend
    from nybble.backends.memory import Memory
    from nybble.core.weights import FloatWeight, Fp8Weight, IntegerWeight


class KernelSet:
    """What a back end's kernels take, and how much memory. This class describes the reference back end."""

    uses_dtype = False  # Activations and float weights have the type of --dtype. Otherwise activations are float32.
    is_batch_invariant = False  # A request's logits do not depend on what else is in the batch.
    has_head_shortlist = False  # A 4-bit copy of the LM head can pick the candidates for sampling.
    stacks_experts = False  # Loading copies a layer's packed experts into one tensor, so they briefly exist twice.
    default_kv_cache_dtype: KVCacheDtype | None = None  # In place of the float type, under --dtype auto.
    int8_cache_objection: str | None = None  # Why --kv-cache-dtype int8 is refused.
    sparse_attention_bytes = 256 * 2**20  # The most workspace that sparse attention takes, whatever the context.

    def create_backend(self, device: Device, memory: Memory, dtype: FloatType) -> Backend:
        from nybble.backends.base import ReferenceBackend

        return ReferenceBackend(device.threads, memory)

    def create_rounder(self, device: Device) -> Callable[[FloatWeight | Fp8Weight, int, int], IntegerWeight]:
        """The function that quantizes a weight at load, on the host, given the bits and the group size."""
        from nybble.core.rtn import quantize_rtn

        return partial(quantize_rtn, threads=device.threads)

    def kernel_name(self, spec: WeightSpec, device: Device, *, exact: bool) -> str:
        """The kernel that multiplies by a weight. None declines a shape: it is padded or converted."""
        return "reference"

    def packed_bytes(self, spec: WeightSpec, kernel: str) -> int:
        return 4 * spec.inputs * spec.outputs

    def scratch_bytes(self, spec: WeightSpec, kernel: str) -> int:
        """The workspace that a product with this weight needs."""
        return 0

    def scan_bytes(self, spec: StateSpec) -> int:
        """The workspace that a recurrent layer with this state needs."""
        return 0

    def attention_bytes(self, query_heads: int, cache: AttentionSpec, context: int, *, has_soft_cap: bool) -> int:
        """The workspace that a rank's part of a layer's paged attention needs."""
        return 0

    def graph_tokens(self) -> int:
        """The largest step that is captured as a graph, with activations of its own. 0 if there are no graphs."""
        return 0

    def padded_cache(self, spec: KVCacheSpec) -> KVCacheSpec:
        """A layer's KV cache as it is stored."""
        return spec

    def max_cached_tokens(self, spec: KVCacheSpec) -> int:
        """The most slots that the kernels can index in a layer's KV cache."""
        return 2**31 - 1

    def adapt(self, settings: Settings, context: int) -> tuple[Settings, int, list[str]]:
        """The settings and the model's context within what paged attention takes, and notes on the changes."""
        return settings, context, []

    def weight_notes(self, shard: WeightShard, experts: int) -> Iterable[str]:
        """Notes on a weight that is padded, converted or slow. `experts` counts the rank's, if it is an expert's."""
        return ()

    def attention_notes(
        self, query_heads: int, cache: KVCacheSpec, mla_head_size: int, *, has_soft_cap: bool
    ) -> Iterable[str]:
        """Notes on a rank's part of a decoder's attention, if it is padded or slow. MLA also gives its head size."""
        return ()

    def state_notes(self, spec: StateSpec) -> Iterable[str]:
        """Notes on a recurrent layer, if it is slow."""
        return ()

    def encoder_notes(self, encoder: str, heads: int, head_size: int) -> Iterable[str]:
        """Notes on an attention layer of the named encoder, if it is padded or slow."""
        return ()


class Platform(ABC):
    """One kind of device. The defaults are an accelerator's."""

    kernels: KernelSet  # Its own. It can also run the reference.
    shares_host_memory = False
    default_batched_tokens = 2048  # Of --max-num-batched-tokens.
    draft_token_cost = 0.02  # A first guess at what a draft token adds to a dense model's step of one token.
    supports_async_scheduling = False
    library_bytes = 0  # What its libraries take after free memory is measured, such as workspaces and graphs.
    collective_bytes = 0  # What the library for collectives takes in addition, if a replica has several ranks.

    @abstractmethod
    def select_kernels(self, settings: Settings, hosts: Sequence[Host], gpus: Sequence[Gpu]) -> str:
        """The name of the kernels that all ranks run, or "reference". `gpus` is empty if they are only planned for."""

    @abstractmethod
    def notes(self, settings: Settings, devices: Sequence[Device]) -> Iterable[str]:
        """What the log should say of these devices, such as why they run the reference."""

    def logit_rows(self, device: Device) -> int:
        """The positions whose logits are computed at once, so that memory does not grow with the prompt."""
        return 64  # Sampling by sorting needs many copies of its rows.

    def sampler_rows(self, settings: Settings, device: Device) -> int:
        """The memory for logits and sampling, in float32 rows as long as the vocabulary."""
        copies, state = 1024, 2 * settings.max_num_seqs
        waiting_drafts = settings.pipeline_parallel_size * self.logit_rows(device) * settings.speculation.is_asked
        return copies + state + waiting_drafts


class Driver(Protocol):
    """The calls that need a real accelerator. A module implements them, so that tests can replace each."""

    def count_gpus(self) -> int:
        """Counts the visible devices without opening one."""

    def visible_gpus(self) -> list[Gpu]: ...

    def why_none(self) -> str:
        """Why no device was found, with the remedy, to follow the --device flag in a sentence."""

    def free_bytes(self, gpu: Gpu) -> int: ...

    def open_memory(self, gpu: Gpu) -> Memory: ...

    def join_group(self, store: Any, name: str, rank: int, size: int, address: str, timeout_seconds: int) -> Any:
        """Returns a process group of torch.distributed."""


class GpuPlatform(Platform):
    """One kind of accelerator."""

    noun: str  # What messages call one, which is also its resource in Ray.
    visible_devices_variable: str
    typical_device: str  # The one that `nybble plan` assumes.
    typical_bandwidth: int  # Of that device's memory, in bytes a second.

    @property
    @abstractmethod
    def driver(self) -> Driver: ...

    def objection_to(self, gpu: Gpu) -> str | None:
        """Why a device cannot be used at all, with the remedy."""
        return None

    def rounding_key(self, gpu: Gpu) -> object:
        """A value that is equal for devices that compute the same bits."""
        return gpu.pytorch, gpu.name
