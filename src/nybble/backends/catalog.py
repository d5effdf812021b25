"""Which back end a device gets, and which of its kernels a weight gets."""

from nybble.backends import cards
from nybble.backends.cpu import layout as cpu_layout
from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.cuda import driver
from nybble.backends.cuda import layout as cuda_layout
from nybble.backends.cuda.graphs import BUCKETS
from nybble.backends.protocol import Backend
from nybble.backends.reference.backend import ReferenceBackend
from nybble.core.devices import Device
from nybble.core.plan import FloatType, WeightSpec


def create_backend(device: Device, dtype: FloatType = "float32") -> Backend:
    """`dtype` is that of the activations on a card. All other kernels keep them in float32."""
    if device.card is None:
        return ReferenceBackend(device.threads) if device.is_reference else CpuBackend(device.kernels, device.threads)
    memory = driver.open_memory(device.card)
    if device.is_reference:
        return ReferenceBackend(device.threads, memory)
    with memory.in_use():
        driver.start_triton()
        from nybble.backends.cuda.backend import CudaBackend

        return CudaBackend(device.card, memory, dtype, device.threads)


def choose_kernel(spec: WeightSpec, device: Device, *, exact: bool) -> str:
    """A pure function of shape and device. Our own kernels take every shape, by padding it."""
    if device.is_reference:
        return "reference"
    if device.kind == "cuda":
        capability = device.card.capability if device.card else cuda_layout.OLDEST_CAPABILITY
        return cuda_layout.kernel_name(spec, capability, exact=exact)
    return (cpu_layout.kernel_name if device.kind == "cpu" else cards.kernel_name)(spec, exact=exact)


def packed_bytes(spec: WeightSpec, device: Device) -> int:
    if device.is_reference:
        return 4 * spec.inputs * spec.outputs
    sizes = {"cpu": cpu_layout.packed_bytes, "cuda": cuda_layout.packed_bytes, "ascend": cards.packed_bytes}
    return sizes[device.kind](spec)


def scratch_bytes(spec: WeightSpec, kernel: str, device: Device) -> int:
    if device.is_reference or device.kind == "ascend":
        return 0
    return (cpu_layout.scratch_bytes if device.kind == "cpu" else cuda_layout.scratch_bytes)(spec, kernel)


def graph_tokens(device: Device) -> int:
    """The largest step that is captured in memory of its own, beside that of the larger ones."""
    return BUCKETS[-1] if device.kind == "cuda" and not device.is_reference else 0
