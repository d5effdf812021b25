"""Brings Triton's interpreter closer to a GPU, and makes it check every address.

As it comes, it has no bfloat16 arithmetic, rounds to small floats wrongly, lets NaN through `maximum`, gives a
comparison the type of its operands, has no TF32, and takes no PTX.
"""

import re
import warnings

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from tests.support.cuda import shortcuts

SMALL_FLOATS = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
LOP3_AND_SPLIT = r"\{ \.reg \.b32 (\w+); lop3\.b32 \1, \$2, \$3, \$4, (0x\w+); mov\.b32 \{\$0, \$1\}, \1; \}"
COPY = "mov.b32 $0, $1;"
LOP3 = r"lop3\.b32 \$0, \$1, \$2, \$3, (0x\w+);"
PERMUTE = "prmt.b32 $0, $1, $2, $3;"
runs_last_program_only = False
extents = []  # The first and last address of each tensor that the running kernel was given.


def numbers(handle):
    if handle.dtype.scalar.name not in SMALL_FLOATS:
        return handle.data
    return torch.from_numpy(np.array(handle.data)).view(SMALL_FLOATS[handle.dtype.scalar.name][0]).float().numpy()


def stored(values, kind):
    if kind.name not in SMALL_FLOATS:
        return TensorHandle(values.astype(interpreter._get_np_dtype(kind), copy=False), kind)
    small, bits = SMALL_FLOATS[kind.name]
    return TensorHandle(torch.from_numpy(np.array(values, np.float32)).to(small).view(bits).numpy(), kind)


def convert(builder, source, kind, rounding=None):
    return stored(numbers(source), kind.scalar)


def arithmetic(operation):
    return lambda builder, a, b: stored(operation(numbers(a), numbers(b)), a.dtype.scalar)


def comparison(compare):
    return lambda builder, a, b: TensorHandle(compare(builder, a, b).data.astype(bool, copy=False), tl.int1)


def dot(builder, a, b, sums, precision, *_):
    a, b = (numbers(x).astype(np.float32, copy=False) for x in (a, b))
    if precision.name == "TF32":  # The tensor cores ignore a float32's last 13 bits. Smaller floats have none there.
        a, b = ((x.view(np.int32) & -(2**13)).view(np.float32) for x in (a, b))
    return stored(a @ b + sums.data, sums.dtype.scalar)


def inline_assembly(assembly, constraints, args, dtype, is_pure, pack):
    if assembly == COPY:
        return args[0]
    words = np.broadcast_arrays(*(x.handle.data if isinstance(x, tl.tensor) else np.int32(int(x)) for x in args))
    if assembly == PERMUTE:
        return shortcuts.tensor(permute(*words), tl.int32, is_block=True)
    if match := re.fullmatch(LOP3, assembly):
        return shortcuts.tensor(lop3(int(match[1], 16), *words), tl.int32, is_block=True)
    both = lop3(int(re.fullmatch(LOP3_AND_SPLIT, assembly)[2], 16), *words)  # mov's first half is the low one.
    return tuple(shortcuts.tensor((both >> shift).astype(np.int16), tl.int16, is_block=True) for shift in (0, 16))


def permute(a, b, c):
    """From the PTX manual: a nibble's low bits pick a byte of b:a, and its top bit spreads that byte's sign."""
    source, result = b.astype(np.int64) << 32 | a.astype(np.int64) & 0xFFFFFFFF, 0
    for place in range(4):
        nibble = c >> 4 * place & 15
        byte = source >> 8 * (nibble & 7) & 0xFF
        result |= np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result.astype(np.int32)


def lop3(table, a, b, c):
    """From the PTX manual: the constant is a truth table, indexed by a, b and c."""
    rows = [row for row in range(8) if table >> row & 1]
    return np.bitwise_or.reduce([(a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows])


def check_addresses(pointers, mask):
    used = pointers.data[np.broadcast_to(mask.data.astype(bool, copy=False), pointers.data.shape)]
    if used.size:
        low, high = int(used.min()), int(used.max())
        assert any(first <= low and high <= last for first, last in extents), "an address is outside every argument"


def extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + last * x.element_size()


def install():
    builder, run = InterpreterBuilder, GridExecutor.__call__
    load, store, atomic = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw

    def launch(executor, *arguments, **keywords):
        extents[:] = (extent(x) for x in arguments if isinstance(x, torch.Tensor))
        assert all(0 < size <= (65535 if axis else 2**31 - 1) for axis, size in enumerate(executor.grid))
        grid = (*executor.grid, 1, 1)[:3]
        if runs_last_program_only:
            executor.grid = (1,)
        builder.set_grid_dim = lambda self, *_: setattr(self, "grid_dim", grid)
        builder.set_grid_idx = lambda self, *index: setattr(
            self, "grid_idx", tuple(size - 1 for size in grid) if runs_last_program_only else index
        )
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            run(executor, *arguments, **keywords)

    GridExecutor.__call__ = launch
    GridExecutor._init_args_hst = lambda executor, arguments, keywords: (arguments, keywords)
    GridExecutor._restore_args_dev = lambda *_: None
    builder.cast_impl = builder.create_fp_to_fp = convert
    builder.create_dot = dot
    builder.get_bf16 = lambda self, value: stored(np.array([value]), tl.bfloat16)
    builder.get_fp8e4nv = lambda self, value: stored(np.array([value]), tl.float8e4nv)
    operations = {"fadd": np.add, "fsub": np.subtract, "fmul": np.multiply, "maxnumf": np.fmax, "minnumf": np.fmin}
    for name, operation in operations.items():
        setattr(builder, f"create_{name}", arithmetic(operation))
    for name in (name for name in dir(builder) if name.startswith("create_fcmp")):
        setattr(builder, name, comparison(getattr(builder, name)))
    builder.create_masked_load = lambda self, at, mask, *rest, **more: (
        check_addresses(at, mask) or load(self, at, mask, *rest, **more)
    )
    builder.create_masked_store = lambda self, at, value, mask, *rest: (
        check_addresses(at, mask) or store(self, at, value, mask, *rest)
    )
    builder.create_atomic_rmw = lambda self, kind, at, value, mask, *rest: (
        check_addresses(at, mask) or atomic(self, kind, at, value, mask, *rest)
    )
    shortcuts.install()
    tl.inline_asm_elementwise = inline_assembly
