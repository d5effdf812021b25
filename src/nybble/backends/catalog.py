"""Which back end a device gets, and which of its kernels a weight gets."""

from nybble.backends import host
from nybble.backends.cpu import layout
from nybble.backends.cpu.backend import CpuBackend, instruction_sets
from nybble.backends.protocol import Backend
from nybble.backends.reference.backend import ReferenceBackend
from nybble.core.errors import StartupError
from nybble.core.plan import Device, WeightSpec
from nybble.core.settings import Settings


def find_device(settings: Settings) -> Device:
    offered = [*instruction_sets(), "reference"]
    kernels = offered[0] if settings.kernels == "auto" else settings.kernels
    if kernels not in offered:
        raise StartupError(
            f"This processor cannot run --kernels {kernels}. Leave the flag out, or choose from: {', '.join(offered)}."
        )
    if (settings.threads or 0) > host.MOST_THREADS:
        raise StartupError(f"--threads is {settings.threads}, and the most is {host.MOST_THREADS}. Leave it out.")
    return Device(kernels=kernels, threads=settings.threads or host.usable_cores(), free_bytes=host.free_bytes())


def create_backend(device: Device) -> Backend:
    return ReferenceBackend(device.threads) if device.is_reference else CpuBackend(device.kernels, device.threads)


def choose_kernel(spec: WeightSpec, device: Device, *, exact: bool) -> str:
    """A pure function of shape and device. The CPU kernels take every shape, by padding it."""
    return "reference" if device.is_reference else layout.kernel_name(spec, exact=exact)


def packed_bytes(spec: WeightSpec, device: Device) -> int:
    return 4 * spec.inputs * spec.outputs if device.is_reference else layout.packed_bytes(spec)
