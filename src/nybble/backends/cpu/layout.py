"""The names of the CPU's matrix kernels, and the room that their weights take."""

import math

from nybble.core.specs import WeightSpec, float_bytes

_PANEL = 32  # Outputs are padded to whole panels, which are at most this wide.
_BLOCK = 32  # The fewest inputs that an integer kernel takes at a time.
_PASS_ROWS = 512  # As in csrc/matmul/panels.h.


def kernel_name(spec: WeightSpec, *, exact: bool) -> str:
    """A kernel's name, such as w4a8: 4-bit weights times 8-bit activations."""
    if spec.element == "fp8":
        return "fp8a32"
    in_bytes = spec.is_integer and all(value in range(-128, 128) for value in spec.table or ())  # NF4 is not.
    return f"w{spec.bits}a{8 if in_bytes and not exact else 32}"


def is_exact(kernel: str) -> bool:
    return kernel.endswith("a32")


def padded_groups(groups: int, group_size: int) -> tuple[int, int]:
    """The number and the size of groups as they are stored. Each is whole blocks, or two of them make a block."""
    if 2 * group_size <= _BLOCK:
        return groups + groups % 2, _BLOCK // 2
    return groups, math.ceil(group_size / _BLOCK) * _BLOCK


def packed_bytes(spec: WeightSpec) -> int:
    """The most that a weight takes. Its super-blocks' factors take half as much if they are exact in float16."""
    outputs = math.ceil(spec.outputs / _PANEL) * _PANEL
    if spec.is_float:
        return spec.inputs * outputs * spec.bits // 8
    groups = math.ceil(spec.inputs / spec.group_size)
    if spec.element == "fp8":
        return outputs * (spec.inputs + 4 * groups)
    groups, group_size = padded_groups(groups, spec.group_size)
    if spec.zero_point is None:  # Each shares 32 bits with its scale.
        scale_bytes = 4 * groups
    else:
        scale_bytes = groups * (1 if spec.scale_type == "int8" else float_bytes(spec.scale_type))
        scale_bytes += 4 * math.ceil(groups / spec.super_groups) if spec.super_groups else 0
    return outputs * (groups * group_size * spec.bits // 8 + scale_bytes * (1 + spec.has_offsets))


def scratch_bytes(spec: WeightSpec, kernel: str) -> int:
    """A product's workspace, into which it first copies some rows of its input, with headers if it rounds them."""
    return _PASS_ROWS * spec.inputs * (4 if is_exact(kernel) else 2)
