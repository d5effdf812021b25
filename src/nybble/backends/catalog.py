"""Which back end a device gets, and which of its kernels a weight gets."""

from nybble.backends import cards
from nybble.backends.cpu import layout
from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.protocol import Backend
from nybble.backends.reference.backend import ReferenceBackend
from nybble.core.devices import Device
from nybble.core.plan import WeightSpec


def create_backend(device: Device) -> Backend:
    return ReferenceBackend(device.threads) if device.is_reference else CpuBackend(device.kernels, device.threads)


def choose_kernel(spec: WeightSpec, device: Device, *, exact: bool) -> str:
    """A pure function of shape and device. The CPU kernels take every shape, by padding it."""
    if device.is_reference:
        return "reference"
    return (layout.kernel_name if device.kind == "cpu" else cards.kernel_name)(spec, exact=exact)


def packed_bytes(spec: WeightSpec, device: Device) -> int:
    if device.is_reference:
        return 4 * spec.inputs * spec.outputs
    return layout.packed_bytes(spec) if device.kind == "cpu" else cards.packed_bytes(spec)


def scratch_bytes(spec: WeightSpec, kernel: str, device: Device) -> int:
    return layout.scratch_bytes(spec, kernel) if device.kind == "cpu" and not device.is_reference else 0
