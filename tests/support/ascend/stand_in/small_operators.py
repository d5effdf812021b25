"""Cache writes, norms, rotary embedding and SwiGLU."""

import torch

from tests.support.ascend.stand_in import rules
from tests.support.ascend.stand_in.rules import FLOATS, INDICES, require

# Where the batch, sequence and head axes are in BNSD, BSND and SBND.
ROTARY_LAYOUTS = ((0, 2, 1), (0, 1, 2), (1, 0, 2))


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    require(cache_mode in ("Norm", None), "cache_mode", "must be 'Norm'; the default, 'PA_NZ', is another layout")
    rules.dtype("key", key, *FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32)
    for name, rows, cache in (("key", key, key_cache), ("value", value, value_cache)):
        rules.dtype(name, rows, key.dtype)
        rules.rank(name, rows, 3)
        rules.shape(name, rows, (*key.shape[:2], rows.shape[2]))
        rules.contiguous(name, rows)
        rules.dtype(f"{name}_cache", cache, key.dtype)
        rules.rank(f"{name}_cache", cache, 4)
        rules.shape(f"{name}_cache", cache, (*key_cache.shape[:2], *rows.shape[1:]))
        rules.contiguous(f"{name}_cache", cache)
    rules.dtype("slot_mapping", slot_mapping, *INDICES)
    rules.shape("slot_mapping", slot_mapping, (len(key),))
    rules.contiguous("slot_mapping", slot_mapping)

    def compute():
        # vllm-ascend pads with -1, which is outside the documented range.
        rules.values_within("slot_mapping", slot_mapping, 0, key_cache.shape[0] * key_cache.shape[1] - 1)
        rules.unique("slot_mapping", slot_mapping)
        key_cache.flatten(0, 1)[slot_mapping.long()] = key
        value_cache.flatten(0, 1)[slot_mapping.long()] = value

    return compute


def npu_scatter_nd_update_(self, indices, updates):
    rules.dtype("self", self, *FLOATS, torch.bool, torch.int64, torch.int8)
    rules.within("self", "rank", self.dim(), 1, 8)
    rules.dtype("indices", indices, *INDICES)
    rules.within("indices", "rank", indices.dim(), 2, 8)
    axes = indices.shape[-1]
    rules.within("indices", "the last axis", axes, 1, self.dim())
    rules.dtype("updates", updates, self.dtype)
    rules.shape("updates", updates, indices.shape[:-1] + self.shape[axes:])

    def compute():
        places = indices.long().unbind(-1)
        for place, size in zip(places, self.shape, strict=False):
            rules.values_within("indices", place, 0, size - 1)
        self[places] = updates
        # Repeats are not forbidden, but nothing says which update wins.
        listed = indices.long().flatten(0, -2)
        if len(set(map(tuple, listed.tolist()))) < len(listed):
            require(self.is_floating_point(), "indices", "the stand-in implements repeats only for floats")
            distinct, counts = listed.unique(dim=0, return_counts=True)
            self[distinct[counts > 1].unbind(-1)] = torch.nan
        return self

    return compute


def npu_rms_norm(self, gamma, epsilon):
    rules.dtype("self", self, *FLOATS)
    rules.within("self", "rank", self.dim(), 2, 8)
    rules.dtype("gamma", gamma, self.dtype, torch.float32)  # The page allows float32, the wheel does not.
    _check_gamma(gamma, self)
    return lambda: _normalize(self.float(), gamma, epsilon, self.dtype)


def npu_add_rms_norm(x1, x2, gamma, epsilon):
    rules.dtype("x1", x1, *FLOATS)
    rules.within("x1", "rank", x1.dim(), 1, 8)
    rules.not_empty("x1", x1)  # Versions of the page disagree.
    rules.dtype("x2", x2, x1.dtype)
    rules.shape("x2", x2, x1.shape)
    rules.dtype("gamma", gamma, x1.dtype)
    _check_gamma(gamma, x1)

    def compute():
        total = x1.float() + x2.float()
        return *_normalize(total, gamma, epsilon, x1.dtype), total.to(x1.dtype).contiguous()

    return compute


def _check_gamma(gamma, x):
    rules.within("gamma", "rank", gamma.dim(), 1, x.dim())
    rules.shape("gamma", gamma, x.shape[-gamma.dim() :])


def _normalize(x, gamma, epsilon, dtype):
    rstd = (x.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma.float()).to(dtype).contiguous(), rstd


def npu_rotary_mul(self, r1, r2, rotary_mode):
    rules.one_of("rotary_mode", rotary_mode, ("half", "interleave"))
    rules.dtype("self", self, *FLOATS)
    rules.rank("self", self, 3, 4)  # The page allows rank 3, the wheel does not.
    rules.multiple("self", "the head size", self.shape[-1], 2)
    rules.within("self", "the head size", self.shape[-1], 2, 894)
    for name, table in (("r1", r1), ("r2", r2)):
        rules.dtype(name, table, self.dtype)  # No text says that the three types may differ.
        rules.rank(name, table, self.dim())
    rules.shape("r2", r2, r1.shape)
    _check_rotary_layout(self, r1, rotary_mode)

    def compute():
        rules.values_within("r1", r1, -1, 1)
        rules.values_within("r2", r2, -1, 1)
        x = self.float()
        if rotary_mode == "half":
            first, second = x.chunk(2, -1)
            rotated = torch.cat((-second, first), -1)
        else:
            rotated = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        return (x * r1.float() + rotated * r2.float()).to(self.dtype).contiguous()

    return compute


def _check_rotary_layout(x, table, mode):
    """The call does not name its layout, so it is enough that one fits."""
    layouts = ROTARY_LAYOUTS
    if x.dim() == 3:
        x, table, layouts = x[None], table[None], [(0, 1, 2)]
    fitting = []
    for axes in layouts:
        batch, length, heads = (x.shape[axis] for axis in axes)
        allowed = [(1, length, 1)] + ([(batch, length, 1), (batch, length, heads)] if mode == "half" else [])
        if tuple(table.shape[axis] for axis in axes) in allowed and table.shape[3] == x.shape[3]:
            fitting.append(max(batch, heads) if mode == "half" else batch * heads)
    require(fitting, "r1", f"shape {list(table.shape)} is no documented broadcast to {list(x.shape)}")
    require(min(fitting) < 1000, "self", "batch and heads (when interleaved, their product) must be below 1000")


def npu_swiglu(self, dim):
    rules.dtype("self", self, *FLOATS)
    rules.within("self", "rank", self.dim(), 1, 8)
    rules.not_empty("self", self)
    rules.contiguous("self", self)
    rules.within("dim", "the axis", dim, -self.dim(), self.dim() - 1)
    rules.multiple("self", "the axis to split", self.shape[dim], 2)

    def compute():
        gate, up = self.float().chunk(2, dim)
        return (torch.nn.functional.silu(gate) * up).to(self.dtype)

    return compute
