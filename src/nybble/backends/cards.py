"""What a plan assumes of cards that are not there, and of the NPU's kernels, which are not built yet."""

import math

from nybble.core.devices import DeviceKind
from nybble.core.plan import WeightSpec

# The cards to assume where the user names no figure, and their memory bandwidth in bytes a second.
USUAL_BANDWIDTH: dict[DeviceKind, tuple[str, int]] = {
    "cuda": ("an A100 of 80 GiB", 2039 * 10**9),
    "ascend": ("an Ascend 910B", 1600 * 10**9),
}


def kernel_name(spec: WeightSpec, *, exact: bool) -> str:
    """Such as w4a16: 4-bit weights times 16-bit activations."""
    return f"{'fp8' if spec.element == 'fp8' else f'w{spec.bits}'}a{32 if exact else 16}"


def packed_bytes(spec: WeightSpec) -> int:
    """As the files store them: a group of integers has a 16-bit scale and a zero point."""
    bits = spec.inputs * spec.bits
    if spec.is_integer:
        bits += math.ceil(spec.inputs / spec.group_size) * (16 + spec.bits)
    return spec.outputs * bits // 8
