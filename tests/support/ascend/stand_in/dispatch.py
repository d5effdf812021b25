"""Puts the stand-in's kernels under the vendor's schemas.

A kernel is a function that names the arguments it implements as the schema does, checks the rules that need no values,
and returns a function that checks the others and computes. On meta tensors that second function is not called.
"""

import functools
import inspect
from collections import Counter
from types import ModuleType

import torch

from tests.support.ascend.stand_in import attention, experts, products, small_operators, vendor
from tests.support.ascend.stand_in.rules import BrokenRule, ContractError, require
from tests.support.wheels import unpacked

KERNELS = (
    products.npu_weight_quant_batchmatmul,
    products.npu_dynamic_quant,
    products.npu_quant_matmul,
    products.npu_grouped_matmul,
    experts.npu_moe_init_routing_v2,
    experts.npu_moe_token_unpermute,
    attention.npu_fused_infer_attention_score,
    small_operators.npu_scatter_pa_kv_cache,
    small_operators.npu_scatter_nd_update_,
    small_operators.npu_rms_norm,
    small_operators.npu_add_rms_norm,
    small_operators.npu_rotary_mul,
    small_operators.npu_swiglu,
)


def load():
    """A new `torch_npu` module, which counts in `calls` how often each of its operators is called."""
    _, operators = _register()
    module = ModuleType("torch_npu")
    module.calls = Counter()
    for operator in operators:
        setattr(module, operator.name, functools.partial(operator.call, module.calls))
    return module


@functools.cache
def _register():
    package = unpacked("torch-npu") / "torch_npu"
    library = vendor.define_schemas(package)
    meta_functions = vendor.read_meta_functions(package)
    operators = [Operator(kernel, meta_functions[kernel.__name__]) for kernel in KERNELS]
    for device in ("CPU", "Meta"):
        for operator in operators:
            library.impl(operator.name, operator.run, device)
        library.impl("npu_grouped_matmul.List", _refuse_host_groups, device)
    return library, operators


def _refuse_host_groups(*args, **kwargs):
    raise ContractError("npu_grouped_matmul: group_list: must be a tensor; the stand-in does not implement lists")


class Operator:
    def __init__(self, kernel, meta_function):
        self.name = kernel.__name__
        self.kernel = kernel
        self.meta_function = meta_function
        self.entry = getattr(torch.ops.npu, self.name)
        arguments = self.entry.default._schema.arguments
        self.defaults = {argument.name: argument.default_value for argument in arguments}
        self.host_lists = [argument.name for argument in arguments if "List[int]" in str(argument.type)]
        self.implemented = tuple(inspect.signature(kernel).parameters)
        self.unimplemented = [name for name in self.defaults if name not in self.implemented]
        # The meta functions cost more than a small kernel, and every layer repeats the same shapes.
        self.expected = functools.lru_cache(256)(self._expected)

    def call(self, calls, /, *args, **kwargs):
        calls[self.name] += 1
        for name in self.host_lists:
            # The schema's parser would read a tensor one element at a time, waiting for the device.
            if isinstance(kwargs.get(name), torch.Tensor):
                raise ContractError(f"{self.name}: {name}: must be a list on the host, not a tensor")
        return self.entry(*args, **kwargs)

    def run(self, /, *args, **kwargs):
        given = dict(zip(self.defaults, args, strict=False)) | kwargs
        values = self.defaults | given
        try:
            for name in self.unimplemented:
                at_default = not isinstance(values[name], torch.Tensor) and values[name] == self.defaults[name]
                require(at_default, name, "the stand-in implements only the default")
            on_meta = _common_device(given).type == "meta"
            compute = self.kernel(*(values[name] for name in self.implemented))
            if on_meta:
                return self.meta_function(*args, **kwargs)
            result = compute()
        except BrokenRule as broken:
            raise ContractError(f"{self.name}: {broken}") from None
        expected = self.expected(_freeze(args), tuple(kwargs), _freeze(tuple(kwargs.values())))
        if _outline(result) != expected:
            raise ContractError(f"{self.name}: result: is {_outline(result)}, but the vendor's is {expected}")
        return result

    def _expected(self, args, keywords, values):
        return _outline(self.meta_function(*_thaw(args), **dict(zip(keywords, _thaw(values), strict=True))))


def _common_device(arguments):
    device = None
    for name, value in arguments.items():
        for item in value if isinstance(value, list) else (value,):
            if not isinstance(item, torch.Tensor):
                break
            device = device or item.device
            if item.device != device:
                raise BrokenRule(name, f"is on {item.device}, but earlier arguments are on {device}")
    return device


class _Layout(tuple):
    """The shape, strides and type of a tensor."""


def _freeze(value):
    if isinstance(value, torch.Tensor):
        return _Layout((value.shape, value.stride(), value.dtype))
    return tuple(map(_freeze, value)) if isinstance(value, list | tuple) else value


def _thaw(value):
    if isinstance(value, _Layout):
        shape, strides, dtype = value
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return list(map(_thaw, value)) if isinstance(value, tuple) else value


def _outline(result):
    if isinstance(result, torch.Tensor):
        return list(result.shape), result.dtype
    return None if result is None else list(map(_outline, result))
