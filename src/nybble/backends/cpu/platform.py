"""The CPU platform: x86-64 and Arm processors, with the C++ kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from nybble.backends.cpu import layout
from nybble.backends.platform import KernelSet, Platform
from nybble.core.devices import Device, Gpu, Host
from nybble.core.errors import StartupError
from nybble.core.settings import Settings
from nybble.core.specs import FloatType, WeightSpec

if TYPE_CHECKING:
    from nybble.backends.base import Backend
    from nybble.backends.cpu.backend import Rounder
    from nybble.backends.memory import Memory


class CpuKernels(KernelSet):
    is_batch_invariant = True
    has_head_shortlist = True
    default_kv_cache_dtype = "int16"  # It multiplies twice as fast as floats, and has no range to outgrow.
    sparse_attention_bytes = 80 * 2**20  # A pass of the indexer's scores, and one of attention's partial results.
    packed_bytes = staticmethod(layout.packed_bytes)
    scratch_bytes = staticmethod(layout.scratch_bytes)

    def create_backend(self, device: Device, memory: Memory, dtype: FloatType) -> Backend:
        from nybble.backends.cpu.backend import CpuBackend

        return CpuBackend(device.kernels, device.threads, exact=dtype == "float32")

    def create_rounder(self, device: Device) -> Rounder:
        from nybble.backends.cpu.backend import Rounder

        return Rounder(device.kernels, device.threads)

    def kernel_name(self, spec: WeightSpec, device: Device, *, exact: bool) -> str:
        return layout.kernel_name(spec, device.kernels, exact=exact)


class CpuPlatform(Platform):
    kernels = CpuKernels()
    shares_host_memory = True
    default_batched_tokens = 512
    draft_token_cost = 0.2

    def select_kernels(self, settings: Settings, hosts: Sequence[Host], gpus: Sequence[Gpu]) -> str:
        """An instruction set that every host has. Shards route tokens to experts alone, so all must round alike."""
        offered = [name for name in hosts[0].instruction_sets if all(name in host.instruction_sets for host in hosts)]
        offered.append("reference")
        if settings.kernels not in ("auto", *offered):
            raise StartupError(
                f"A processor here cannot run --kernels {settings.kernels}. Leave the flag out, or choose from: "
                f"{', '.join(offered)}."
            )
        return offered[0] if settings.kernels == "auto" else settings.kernels

    def notes(self, settings: Settings, devices: Sequence[Device]) -> Iterator[str]:
        if settings.kernels == "auto" and devices[0].is_reference:
            yield (
                "The processors run the reference kernels, which are slow. For the fast ones, all need AVX2, or all "
                "need Arm's dot-product extension and a C++ compiler when Nybble is installed."
            )
        if devices[0].kernels == "neon":
            yield "The NEON kernels have been tested only under emulation. Please report how they do on this processor."
        if settings.device_ids:
            yield "--device-ids has no effect: it chooses among accelerators."

    def logit_rows(self, device: Device) -> int:
        return 32

    def sampler_rows(self, settings: Settings, device: Device) -> int:
        copies = 16 if device.is_reference else 2  # The kernels need only the logits and their logprobs.
        return copies * self.logit_rows(device) + 2 * settings.max_num_seqs  # Each slot has token counts and a bias.
