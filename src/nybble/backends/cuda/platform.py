"""The CUDA platform: NVIDIA GPUs, with the Triton kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from nybble.backends.cuda import layout
from nybble.backends.platform import Driver, GpuPlatform, KernelSet
from nybble.core.devices import Device, Gpu, Host
from nybble.core.errors import StartupError
from nybble.core.settings import Settings
from nybble.core.specs import AttentionSpec, FloatType, KVCacheSpec, WeightSpec

if TYPE_CHECKING:
    from nybble.backends.base import Backend
    from nybble.backends.memory import Memory


class TritonKernels(KernelSet):
    uses_dtype = True
    stacks_experts = True
    sparse_attention_bytes = layout.SELECTION_BYTES
    scratch_bytes = staticmethod(layout.scratch_bytes)

    def create_backend(self, device: Device, memory: Memory, dtype: FloatType) -> Backend:
        from nybble.backends.cuda import driver

        driver.start_triton()  # It explains a Triton that is missing, which the next import would not.
        from nybble.backends.cuda.backend import CudaBackend

        assert device.gpu
        return CudaBackend(device.gpu, memory, dtype, device.threads)

    def packed_bytes(self, spec: WeightSpec, kernel: str) -> int:
        return layout.packed_bytes(spec)

    def kernel_name(self, spec: WeightSpec, device: Device, *, exact: bool) -> str:
        return layout.kernel_name(spec, device.gpu.capability if device.gpu else layout.OLDEST_CAPABILITY, exact=exact)

    def graph_tokens(self) -> int:
        from nybble.backends.cuda.graphs import BUCKETS

        return BUCKETS[-1]

    def attention_notes(
        self, query_heads: int, cache: KVCacheSpec, mla_head_size: int, *, has_soft_cap: bool
    ) -> Iterable[str]:
        _check_head_size(cache.head_size if isinstance(cache, AttentionSpec) else cache.latent_size)
        return ()

    def encoder_notes(self, encoder: str, heads: int, head_size: int) -> Iterable[str]:
        _check_head_size(head_size)
        return ()


class CudaPlatform(GpuPlatform):
    kernels = TritonKernels()
    supports_async_scheduling = True
    library_bytes = 768 * 2**20  # cuBLAS, the loaded kernels, the CUDA graphs, and attention's workspaces.
    collective_bytes = 512 * 2**20  # NCCL.
    noun = "GPU"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    typical_device = "an A100 of 80 GiB"
    typical_bandwidth = 2039 * 10**9

    @property
    def driver(self) -> Driver:
        from nybble.backends.cuda import driver

        return driver

    def select_kernels(self, settings: Settings, hosts: Sequence[Host], gpus: Sequence[Gpu]) -> str:
        """One old GPU puts all ranks on the reference, since they must add up activations of one type."""
        return "reference" if settings.kernels == "reference" or any(map(_is_old, gpus)) else "triton"

    def notes(self, settings: Settings, devices: Sequence[Device]) -> Iterator[str]:
        if settings.kernels == "auto" and (old := [each.gpu for each in devices if each.gpu and _is_old(each.gpu)]):
            yield f"The {old[0].name} is older than Ampere, so the GPUs run the reference operations, which are slow."
        yield (
            "The CUDA back end has not yet run on a real GPU: it was tested with Triton's interpreter and compiler. "
            "Each start checks its kernels against the reference. Please report what you find."
        )

    def logit_rows(self, device: Device) -> int:
        return super().logit_rows(device) if device.is_reference else 256

    def objection_to(self, gpu: Gpu) -> str | None:
        named = f"The {gpu.name} (compute capability {gpu.capability / 10})"
        if gpu.capability < layout.TURING:
            return (
                f"{named} is too old: Nybble needs Turing (7.5) or later. Select a newer GPU with "
                f"{self.visible_devices_variable}, or use --device cpu."
            )
        if not gpu.has_code:
            return (
                f"{named} cannot run PyTorch {gpu.pytorch}, which has no code for it. Install a build of PyTorch for "
                f"this GPU, select another GPU with {self.visible_devices_variable}, or use --device cpu."
            )
        return None

    def rounding_key(self, gpu: Gpu) -> object:
        return gpu.pytorch, gpu.capability, gpu.multiprocessors  # Tiles and split-K follow these, and not the name.


def _check_head_size(size: int) -> None:
    if size > layout.LARGEST_HEAD:
        raise StartupError(
            f"The GPU's attention takes heads of up to {layout.LARGEST_HEAD} values, and this model's have {size:,}. "
            "Use --kernels reference, or --device cpu."
        )


def _is_old(gpu: Gpu) -> bool:
    return gpu.capability < layout.OLDEST_CAPABILITY
