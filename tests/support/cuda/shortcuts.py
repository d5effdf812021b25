"""Makes Triton's interpreter several times faster. It spends nearly all of its time working out types."""

import operator
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

KINDS = {np.dtype(bool): tl.int1, np.dtype(np.int32): tl.int32, np.dtype(np.int64): tl.int64}
INTEGERS = ("int32", "int64")
OPERATORS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne")}
OPERATORS |= {"mod": np.fmod, "floordiv": lambda a, b: (a - np.fmod(a, b)) // b}  # As in C.


def remember_types():
    """Triton's own constructors run once for each type and shape, and later objects share what they worked out."""
    semantic, blocks, tensors = type(interpreter.interpreter_semantic), {}, {}
    make_block, make_tensor, broadcast = tl.block_type.__init__, tl.tensor.__init__, semantic.broadcast_impl_value

    def block(self, element_ty, shape):
        key = element_ty.name, *map(operator.index, shape)
        if key not in blocks:
            make_block(self, element_ty, list(key[1:]))
            blocks[key] = vars(self) | {"sizes": key[1:]}
        self.__dict__ = blocks[key]

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self)
        self.__dict__ = tensors[type.name] | {"handle": handle}

    tl.dtype.sizes, tl.block_type.__init__, tl.tensor.__init__ = (), block, tensor
    tl.block_type.with_element_ty = lambda self, kind: tl.block_type(kind, self.sizes)
    tl.block_type.to_ir = lambda self, builder: self
    semantic.broadcast_impl_value = lambda self, a, b: (a, b) if a.type.sizes == b.type.sizes else broadcast(self, a, b)


def tensor(data, kind, is_block):
    return tl.tensor(TensorHandle(data, kind), tl.block_type(kind, data.shape) if is_block else kind)


def shortcut(name, operation, kinds):
    """For indices, pointers and masks, on which NumPy and Triton agree. All else goes the long way."""
    long_way = getattr(tl.tensor, name)

    def method(a, b, _semantic=None):
        b = b.value if isinstance(b, tl.constexpr) else b
        if isinstance(b, tl.tensor) and b.dtype.name in kinds:
            other, is_block = b.handle.data, bool(len(a.shape) or len(b.shape))
        elif type(b) is int and abs(b) < 2**31 and kinds is INTEGERS:
            other, is_block = b, bool(len(a.shape))
        else:
            return long_way(a, b, _semantic=interpreter.interpreter_semantic)
        if a.dtype.name in kinds:
            data = operation(a.handle.data, other)
            return tensor(data, KINDS[data.dtype], is_block)
        if name == "__add__" and a.dtype.is_ptr():
            offsets = np.asarray(other, np.int64) * (a.dtype.element_ty.primitive_bitwidth // 8)
            return tensor(a.handle.data + offsets.astype(np.uint64), a.dtype, is_block)
        return long_way(a, b, _semantic=interpreter.interpreter_semantic)

    setattr(tl.tensor, name, method)


class Patched:
    def restore(self):
        """The language stays patched, since this process never compiles."""


def install():
    remember_types()
    for name, operation in OPERATORS.items():
        shortcut(f"__{name}__", operation, INTEGERS)
    shortcut("__and__", operator.and_, ("int1",))
    interpreter._get_np_dtype = cached_by_name(interpreter._get_np_dtype)
    type(interpreter.interpreter_semantic).binary_op_sanitize_overflow_impl = lambda *_: None  # It checks nothing here.
    interpreter._patch_lang(tl.standard.cdiv.fn)
    interpreter._patch_lang(install)
    interpreter._patch_lang = lambda function: Patched()
    InterpretedFunction.rewrite = cache(InterpretedFunction.rewrite)
    InterpretedFunction.__call__ = lambda function, *arguments, **keywords: function.rewrite()(*arguments, **keywords)


def cached_by_name(function):
    results = {}

    def cached(kind):
        name = kind.scalar.name
        return results[name] if name in results else results.setdefault(name, function(kind))

    return cached
