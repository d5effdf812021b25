"""The names of the CPU's matrix kernels, and the room that their weights take."""

import math

from nybble.core.specs import WeightSpec, float_bytes

_PANEL = 32  # Outputs are padded to whole panels, which are at most this wide.
_BLOCK = 32  # The fewest inputs that an integer kernel takes at a time.
_PASS_ROWS = 512  # As in csrc/matmul/panels.h.
_INT16_BLOCK, _INT16_GROUP = 128, 512  # As in csrc/matmul/tiles.h and csrc/kernels.h.
_WITHOUT_BYTE_DOT_PRODUCTS = "avx2", "avx512"


def kernel_name(spec: WeightSpec, instruction_set: str, *, exact: bool) -> str:
    """A kernel's name, such as w4a8: 4-bit weights times 8-bit activations."""
    bits = 32 if exact else _fastest_activations(spec, instruction_set)
    if spec.element == "fp8":
        return f"fp8a{bits}"
    return "w16a16" if spec.is_float and bits == 16 else f"w{spec.bits}a{bits}"


def _fastest_activations(spec: WeightSpec, instruction_set: str) -> int:
    if not spec.is_integer:
        fits_int16 = spec.is_float or spec.group_size % _BLOCK == 0 or spec.group_size >= spec.inputs
    elif all(value in range(-128, 128) for value in spec.table or ()):  # NF4's table is not integers.
        is_slow_in_int8 = spec.bits == 8 and instruction_set in _WITHOUT_BYTE_DOT_PRODUCTS
        return 16 if is_slow_in_int8 and 2 * spec.group_size > _BLOCK and not spec.has_offsets else 8
    else:
        fits_int16 = spec.zero_point == 0 and 2 * spec.group_size > _BLOCK and not spec.has_offsets
    return 16 if fits_int16 and instruction_set != "neon" else 32  # NEON multiplies floats faster.


def activation_bits(kernel: str) -> int:
    return int(kernel.rpartition("a")[2])


def padded_groups(groups: int, group_size: int) -> tuple[int, int]:
    """The number and the size of groups as they are stored. Each is whole blocks, or two of them make a block."""
    if 2 * group_size <= _BLOCK:
        return groups + groups % 2, _BLOCK // 2
    return groups, math.ceil(group_size / _BLOCK) * _BLOCK


def packed_bytes(spec: WeightSpec, kernel: str) -> int:
    """The most that a weight takes. Its super-blocks' factors take half as much if they are exact in float16."""
    outputs, in_int16 = math.ceil(spec.outputs / _PANEL) * _PANEL, activation_bits(kernel) == 16
    inputs = math.ceil(spec.inputs / _BLOCK) * _BLOCK if in_int16 else spec.inputs
    if spec.is_float:
        return outputs * (2 * inputs + 4 * math.ceil(inputs / _INT16_GROUP) if in_int16 else inputs * spec.bits // 8)
    groups = math.ceil(spec.inputs / spec.group_size)
    if spec.element == "fp8":
        return outputs * (inputs + 4 * groups)
    groups, group_size = padded_groups(groups, spec.group_size)
    if spec.zero_point is None:  # Each shares 32 bits with its scale.
        scale_bytes = 4 * groups
    else:
        scale_bytes = groups * (1 if spec.scale_type == "int8" else float_bytes(spec.scale_type))
        scale_bytes += 4 * math.ceil(groups / spec.super_groups) if spec.super_groups else 0
    return outputs * (groups * group_size * spec.bits // 8 + scale_bytes * (1 + spec.has_offsets))


def scratch_bytes(spec: WeightSpec, kernel: str) -> int:
    """A product's workspace, into which it first copies some rows of its input, with headers if it rounds them."""
    if (bits := activation_bits(kernel)) != 16:
        return _PASS_ROWS * spec.inputs * (4 if bits == 32 else 2)
    is_cut = spec.element == "fp8" and spec.group_size < spec.inputs  # A block ends with its group, and is padded.
    blocks = math.ceil(spec.inputs / (math.gcd(spec.group_size, _INT16_BLOCK) if is_cut else _INT16_BLOCK))
    return _PASS_ROWS * blocks * (2 * _INT16_BLOCK + 8)
