"""The stand-in judges the Ascend back end, so it is tested first, and without it."""

import re
import sys
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, int8, int32, int64

from tests.support.ascend.stand_in import ContractError, load, strict_aten, vendor


@pytest.fixture
def npu():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield load()


def normal(*shape, dtype=float16):
    return torch.randn(shape).to(dtype)


def zeros(*shape, dtype=float16):
    return torch.zeros(shape, dtype=dtype)


def ints(*values, dtype=int32):
    return torch.tensor(values, dtype=dtype)


def strided(*shape, dtype=float16):
    return zeros(*shape, 2, dtype=dtype)[..., 0]


def pack(values, order=range(8)):
    words = sum((values[..., column::8].long() % 16) * 16**nibble for nibble, column in enumerate(order))
    return ((words + 2**31) % 2**32 - 2**31).int()


def assert_rounds_to(actual, exact):
    torch.testing.assert_close(actual.double(), exact.double(), rtol=torch.finfo(actual.dtype).eps, atol=1e-4)


CAUSAL = torch.ones(2048, 2048, dtype=int8).triu(1)
LATENT = zeros(3, 1, 16, 512)
ATTENTION = "npu_fused_infer_attention_score"
TND = {"input_layout": "TND", "actual_seq_lengths": [2, 5], "num_heads": 4}


def heads(query_heads, kv_heads, size, value_size=None):
    return {
        "query": zeros(5, query_heads, size),
        "key": zeros(5, kv_heads, size),
        "value": zeros(5, kv_heads, value_size or size),
        "num_heads": query_heads,
        "num_key_value_heads": kv_heads,
    }


def caches(*shape):
    return {"key": zeros(*shape), "value": zeros(*shape)}


def scales(*shape, dtype=float16):
    return {"antiquant_scale": [zeros(*shape, dtype=dtype)], "antiquant_offset": [zeros(*shape, dtype=dtype)]}


# A right call of each form. The tables below break one rule at a time.
VALID = {
    "pack": ("npu_convert_weight_to_int4pack", {"weight": zeros(4, 16, dtype=int32)}),
    "linear": (
        "npu_weight_quant_batchmatmul",
        {"x": zeros(3, 64), "weight": zeros(64, 2, dtype=int32), "antiquant_group_size": 32}
        | {"antiquant_scale": zeros(2, 16), "antiquant_offset": zeros(2, 16)},
    ),
    "grouped": (
        "npu_grouped_matmul",
        {"x": [zeros(3, 64)], "weight": [zeros(2, 64, 2, dtype=int32)], "group_list": ints(1, 2, dtype=int64)}
        | {"split_item": 2, "group_type": 0, "group_list_type": 1, **scales(2, 2, 16)},
    ),
    "route": (
        "npu_moe_init_routing_v2",
        {"x": zeros(2, 8), "expert_idx": ints([0, 3], [2, 0]), "expert_num": 4}
        | {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True},
    ),
    "unpermute": (
        "npu_moe_token_unpermute",
        {"permuted_tokens": zeros(4, 8), "sorted_indices": ints(0, 3, 2, 1), "probs": zeros(2, 2)},
    ),
    "unpaged": (ATTENTION, TND | heads(4, 2, 128) | {"actual_seq_lengths_kv": [2, 5]}),
    "paged": (
        ATTENTION,
        TND
        | heads(4, 2, 128)
        | caches(3, 128, 256)
        | {"actual_seq_lengths_kv": [130, 3], "block_table": ints([2, 0], [1, -1]), "block_size": 128}
        | {"sparse_mode": 3, "atten_mask": CAUSAL},
    ),
    "latent": (
        ATTENTION,
        TND
        | {"query": zeros(5, 4, 512), "key": LATENT, "value": LATENT, "num_key_value_heads": 1}
        | {"query_rope": zeros(5, 4, 64), "key_rope": zeros(3, 1, 16, 64)}
        | {"actual_seq_lengths_kv": [20, 3], "block_table": ints([2, 0], [1, -1]), "block_size": 16},
    ),
    "write": (
        "npu_scatter_pa_kv_cache",
        caches(2, 2, 8)
        | {"key_cache": zeros(2, 4, 2, 8), "value_cache": zeros(2, 4, 2, 8)}
        | {"slot_mapping": ints(7, 0), "cache_mode": "Norm"},
    ),
    "update": (
        "npu_scatter_nd_update_",
        {"self": zeros(4, 1, 8), "indices": ints([3], [0]), "updates": zeros(2, 1, 8)},
    ),
    "norm": ("npu_rms_norm", {"self": zeros(2, 8), "gamma": zeros(8)}),
    "add_norm": ("npu_add_rms_norm", {"x1": zeros(2, 8), "x2": zeros(2, 8), "gamma": zeros(8)}),
    "rotary": ("npu_rotary_mul", {"self": zeros(1, 3, 2, 8), "r1": zeros(1, 3, 1, 8), "r2": zeros(1, 3, 1, 8)}),
    "swiglu": ("npu_swiglu", {"self": zeros(2, 8)}),
}

BROKEN = [
    ("pack", {"weight": zeros(4, 16, dtype=int8)}, "weight: type"),
    ("pack", {"weight": zeros(2, 4, 16, dtype=int32)}, "weight: rank"),
    ("pack", {"weight": zeros(4, 12, dtype=int32)}, "weight: the last axis must be a multiple of 8"),
    ("pack", {"weight": zeros(16, 8, dtype=int32).T}, "weight: must be contiguous"),
    ("pack", {"inner_k_tiles": 2}, "inner_k_tiles: the stand-in implements only the default"),
    ("linear", {"x": zeros(3, 64, dtype=float32)}, "x: type"),
    ("linear", {"x": zeros(1, 3, 64)}, "x: rank"),
    ("linear", {"x": zeros(0, 64)}, "x: must not be empty"),
    ("linear", {"x": strided(3, 64)}, "x: must be contiguous"),
    ("linear", {"x": zeros(3, 96)}, "weight: K must be that of x"),
    ("linear", {"weight": zeros(64, 16, dtype=torch.uint8)}, "weight: type"),
    ("linear", {"weight": zeros(64, 8192, dtype=int32)}, "weight: N must be in 1..65535"),
    ("linear", {"antiquant_group_size": 48}, "antiquant_group_size: a group must be a multiple of 32"),
    ("linear", {"antiquant_group_size": 64}, "antiquant_group_size: a group must be in 32..63"),
    ("linear", {"antiquant_group_size": 0}, "antiquant_scale: shape"),
    ("linear", {"antiquant_scale": zeros(2, 16, dtype=bfloat16)}, "antiquant_scale: type"),
    ("linear", {"antiquant_offset": zeros(1, 16)}, "antiquant_offset: shape"),
    ("linear", {"bias": zeros(16, dtype=float32)}, "bias: type"),
    ("linear", {"bias": zeros(8)}, "bias: shape"),
    ("linear", {"quant_scale": zeros(16, dtype=float32)}, "quant_scale: the stand-in implements only the default"),
    ("grouped", {"group_type": None}, "group_type: must be 0"),
    ("grouped", {"split_item": 0}, "split_item: must be 2 or 3"),
    ("grouped", {"x": [zeros(64, 3).T]}, "x: must be contiguous"),
    ("grouped", {"x": [zeros(3, 64)] * 2}, "x: the stand-in implements only lists of one"),
    ("grouped", {"weight": [zeros(2, 64, 16, dtype=bfloat16)]}, "weight: type"),
    ("grouped", {"weight": [zeros(2, 64, 16)]}, "antiquant_scale: is only for quantized weights"),
    ("grouped", {"weight": [zeros(2, 64, 16, dtype=int8)]}, "antiquant_scale: int8 weights take one scale a channel"),
    ("grouped", {"antiquant_offset": None}, "antiquant_offset: must be given"),
    ("grouped", scales(2, 3, 16), "antiquant_scale: the number of groups must divide K"),
    ("grouped", scales(2, 2, 16, dtype=float32), "antiquant_scale: type"),
    ("grouped", {"group_list": ints(1, 2)}, "group_list: type"),
    ("grouped", {"group_list": ints(1, 1, 1, dtype=int64)}, "group_list: shape"),
    ("grouped", {"group_list": [1, 2]}, "group_list: must be a tensor"),
    (
        "grouped",
        {"weight": [zeros(1, 64, 2, dtype=int32)], "group_list": ints(3, dtype=int64)},
        "group_list: the number of groups must be in 2..1024",
    ),
    ("route", {"expert_idx": zeros(2, 2, dtype=int64)}, "expert_idx: type"),
    ("route", {"expert_idx": zeros(3, 2, dtype=int32)}, "expert_idx: shape"),
    ("route", {"expert_num": -1}, "expert_num: the number of experts"),
    ("route", {"active_num": 2}, "active_num: the stand-in does not implement"),
    ("route", {"expert_tokens_num_type": 0}, "expert_tokens_num_type: must be 1"),
    ("route", {"expert_tokens_num_flag": False}, "expert_tokens_num_flag: must be True"),
    ("route", {"active_expert_range": [2, 5]}, "active_expert_range: must rise"),
    ("route", {"quant_mode": 1}, "quant_mode: the stand-in implements only the default"),
    ("unpermute", {"sorted_indices": zeros(4, dtype=int64)}, "sorted_indices: type"),
    ("unpermute", {"probs": zeros(2, 3)}, "probs: must have one element for each row"),
    ("unpermute", {"probs": zeros(1, 513)}, "probs: the number of choices"),
    ("unpaged", {"input_layout": "BSH"}, "input_layout: the stand-in implements only"),
    ("unpaged", {"query": zeros(5, 4, 128, dtype=float32)}, "query: type"),
    ("unpaged", {"value": strided(5, 2, 128)}, "value: must be contiguous"),
    ("unpaged", {"num_heads": 2}, "num_heads: must be the head axis"),
    ("unpaged", {"num_key_value_heads": 0}, "key: shape"),
    ("unpaged", heads(4, 3, 128), "num_key_value_heads: must divide"),
    ("unpaged", heads(128, 1, 128), "num_key_value_heads: query heads for each must be in 1..64"),
    ("unpaged", heads(4, 4, 80), "query: head sizes"),
    ("unpaged", heads(4, 4, 256), "query: head sizes"),
    ("unpaged", heads(4, 2, 64), "query: head size 64 excludes GQA"),
    ("unpaged", heads(4, 2, 192), "value: head size 192 excludes"),
    ("unpaged", {"actual_seq_lengths": None}, "actual_seq_lengths: must be given"),
    ("unpaged", {"actual_seq_lengths": ints(2, 5)}, "actual_seq_lengths: must be a list on the host"),
    ("unpaged", {"actual_seq_lengths": [0, 2, 5]}, "actual_seq_lengths: must not start with 0"),
    ("unpaged", {"actual_seq_lengths": [6, 5]}, "actual_seq_lengths: must be running sums, which never fall"),
    ("unpaged", {"actual_seq_lengths": [5] * 4097}, "actual_seq_lengths: the number of sequences"),
    ("unpaged", {"actual_seq_lengths_kv": [2, 3]}, "actual_seq_lengths_kv: must be running sums that end at 5"),
    ("unpaged", {"actual_seq_lengths_kv": [5]}, "actual_seq_lengths_kv: must have as many entries"),
    ("unpaged", {"atten_mask": zeros(1, 5, 5, dtype=torch.bool)}, "atten_mask: must be None"),
    ("unpaged", {"sparse_mode": 3}, "atten_mask: must be given"),
    ("unpaged", {"sparse_mode": 2}, "sparse_mode: must be 0 or 3 or 4"),
    ("paged", {"atten_mask": zeros(5, 5)}, "atten_mask: type"),
    ("paged", {"atten_mask": zeros(5, 5, dtype=int8)}, "atten_mask: shape"),
    ("paged", {"pre_tokens": 16}, "pre_tokens: has no effect"),
    ("paged", {"sparse_mode": 4, "pre_tokens": -1, "next_tokens": 0}, "pre_tokens: must be at least minus next_tokens"),
    ("paged", {"block_size": 16, **caches(24, 16, 256)}, "block_size: a block must be a multiple of 128"),
    ("paged", {"block_size": 0}, "block_size: a block must be in 128..512"),
    ("paged", caches(3, 128, 2, 128), "key: shape"),
    ("paged", caches(2, 128, 256), "key: must have as many blocks"),
    ("paged", {"block_table": zeros(2, 2, dtype=int64)}, "block_table: type"),
    ("paged", {"block_table": zeros(3, 2, dtype=int32)}, "block_table: must have one row"),
    ("paged", {"block_table": zeros(2, 1, dtype=int32)}, "block_table: must have 2 columns"),
    ("paged", {"actual_seq_lengths_kv": [130, 2]}, "actual_seq_lengths_kv: with sparse_mode 3"),
    ("latent", {"key_rope": None}, "key_rope: must be given with query_rope"),
    ("latent", {"query_rope": None, "key_rope": None}, "block_size: a block must be a multiple of 128"),
    ("latent", {"query_rope": zeros(5, 4, 32)}, "query_rope: shape"),
    ("latent", {"key_rope": zeros(3, 1, 16, 32)}, "key_rope: shape"),
    ("latent", {"query": zeros(5, 6, 512), "num_heads": 6}, "num_heads: with head size 512"),
    ("latent", {"softmax_lse_flag": True}, "softmax_lse_flag: is not supported"),
    ("latent", {"block_size": 7}, "block_size: a block must be a multiple of 16"),
    ("write", {"cache_mode": "PA_NZ"}, "cache_mode: must be 'Norm'"),
    ("write", {"value": strided(2, 2, 8)}, "value: must be contiguous"),
    ("write", {"key_cache": zeros(2, 4, 16)}, "key_cache: rank"),
    ("write", {"value_cache": zeros(2, 4, 2, 8, dtype=bfloat16)}, "value_cache: type"),
    ("write", {"slot_mapping": ints(0)}, "slot_mapping: shape"),
    ("update", {"indices": ints(3, 0)}, "indices: rank"),
    ("update", {"updates": zeros(2, 8)}, "updates: shape"),
    ("update", {"updates": zeros(2, 1, 8, dtype=float32)}, "updates: type"),
    ("norm", {"self": zeros(8)}, "self: rank"),
    ("norm", {"gamma": zeros(4)}, "gamma: shape"),
    ("norm", {"gamma": zeros(8, dtype=bfloat16)}, "gamma: type"),
    ("add_norm", {"gamma": zeros(8, dtype=float32)}, "gamma: type"),
    ("add_norm", {"x2": zeros(1, 8)}, "x2: shape"),
    ("add_norm", {"x1": zeros(0, 8), "x2": zeros(0, 8)}, "x1: must not be empty"),
    ("rotary", {"rotary_mode": "interleaved"}, "rotary_mode: must be"),
    ("rotary", {"r1": zeros(1, 3, 1, 8, dtype=float32)}, "r1: type"),
    ("rotary", {"r1": zeros(1, 3, 1, 4), "r2": zeros(1, 3, 1, 4)}, "r1: shape [1, 3, 1, 4] is no documented"),
    ("rotary", {"self": zeros(1, 3, 2, 896)}, "self: the head size must be in"),
    ("rotary", {"self": zeros(1, 3, 1000, 8)}, "self: batch and heads"),
    ("swiglu", {"self": zeros(2, 7)}, "self: the axis to split"),
    ("swiglu", {"self": zeros(0, 8)}, "self: must not be empty"),
    ("swiglu", {"self": strided(2, 8)}, "self: must be contiguous"),
]

BROKEN_BY_VALUE = [
    ("pack", {"weight": zeros(4, 16, dtype=int32) + 8}, "weight: values must be in -8..7"),
    ("grouped", {"group_list": ints(1, 1, dtype=int64)}, "group_list: must cover the 3 rows"),
    ("grouped", {"group_list": ints(4, -1, dtype=int64)}, "group_list: no group may have a negative size"),
    ("grouped", {"group_list_type": 0}, "group_list: must cover the 3 rows"),
    ("route", {"expert_idx": ints([0, 4], [2, 0])}, "expert_idx: values must be in 0..3"),
    ("unpermute", {"sorted_indices": ints(0, -1, 2, 1)}, "sorted_indices: values must be in 0..3"),
    ("unpermute", {"sorted_indices": ints(0, 1, 2, 1)}, "sorted_indices: values must be unique"),
    ("paged", {"atten_mask": CAUSAL == 0}, "atten_mask: must be nonzero strictly above"),
    ("paged", {"block_table": ints([2, 3], [1, 0])}, "block_table: values must be in 0..2"),
    ("latent", {"value": LATENT.clone()}, "value: with head size 512, must be the same tensor"),
    ("write", {"slot_mapping": ints(7, -1)}, "slot_mapping: values must be in 0..7"),
    ("write", {"slot_mapping": ints(7, 7)}, "slot_mapping: values must be unique"),
    ("update", {"indices": ints([4], [0])}, "indices: values must be in 0..3"),
    ("rotary", {"r1": zeros(1, 3, 1, 8) + 1.25}, "r1: values must be in -1..1"),
    ("norm", {"gamma": zeros(8).to("meta")}, "gamma: is on meta"),
]


def on_meta(value):
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return list(map(on_meta, value)) if isinstance(value, list) else value


def call(npu, form, changes, device="cpu"):
    operator, arguments = VALID[form]
    move = on_meta if device == "meta" else lambda value: value
    return getattr(npu, operator)(**{name: move(value) for name, value in (arguments | changes).items()})


def outline(result):
    if isinstance(result, torch.Tensor):
        return result.shape, result.dtype
    return result and list(map(outline, result))


def test_loading_leaves_no_trace_and_counts_apart(npu):
    call(npu, "swiglu", {})
    assert npu.calls == {"npu_swiglu": 1}
    assert not load().calls
    assert {name for name in vars(npu) if name[0] != "_"} == {"calls"} | {name for name, _ in VALID.values()}
    assert not [name for name in sys.modules if name.startswith("torch_npu")]
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::matmul_backward", "Meta")


def test_a_missing_wheel_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("NYBBLE_TEST_TORCH_NPU", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="make test"):
        vendor.find_package()


@pytest.mark.parametrize("changes", [{"eps": 1e-5}, {"epsilon": "small"}])
def test_the_vendors_schema_parses_the_arguments(npu, changes):
    with pytest.raises(RuntimeError, match="npu_rms_norm"):
        call(npu, "norm", changes)


@pytest.mark.parametrize("form", VALID)
def test_right_calls_give_the_same_shapes_on_both_devices(npu, form):
    assert outline(call(npu, form, {})) == outline(call(npu, form, {}, "meta"))


@pytest.mark.parametrize(
    ("form", "changes", "reason", "device"),
    [
        pytest.param(form, changes, reason, device, id=f"{form}-{reason}-{device}")
        for table, devices in ((BROKEN, ("cpu", "meta")), (BROKEN_BY_VALUE, ("cpu",)))
        for form, changes, reason in table
        for device in devices
    ],
)
def test_a_broken_rule_is_named(npu, form, changes, reason, device):
    with pytest.raises(ContractError, match=re.escape(f"{VALID[form][0]}: {reason}")):
        call(npu, form, changes, device)


def test_a_cache_must_fit_32_bit_offsets(npu):
    cache = torch.empty(65536, 128, 256, dtype=float16, device="meta")
    with pytest.raises(ContractError, match="key: the number of elements"):
        call(npu, "paged", {"key": cache, "value": cache}, "meta")


def test_awq_zero_points_are_refused_as_stored_and_right_once_converted(npu):
    x, scale = normal(3, 64), normal(2, 16)
    codes, points = torch.randint(16, (64, 16), dtype=int32), torch.randint(16, (2, 16))
    awq_order = (0, 2, 4, 6, 1, 3, 5, 7)
    with pytest.raises(ContractError, match="antiquant_offset: int32 selects"):
        npu.npu_weight_quant_batchmatmul(
            x, pack(codes, awq_order), scale, pack(points, awq_order), antiquant_group_size=32
        )
    weight = npu.npu_convert_weight_to_int4pack(codes - 8)
    assert torch.equal(weight, pack(codes - 8))
    result = npu.npu_weight_quant_batchmatmul(x, weight, scale, (8 - points).half(), antiquant_group_size=32)
    group = torch.arange(64) // 32
    assert_rounds_to(result, x.double() @ ((codes - points[group]) * scale[group].double()))


def test_images_are_separated_by_lengths_and_not_by_a_mask_of_rank_3(npu):
    query, key, value = (normal(7, 2, 80) for _ in range(3))
    image = ints(0, 0, 0, 1, 1, 1, 1)
    mask = image[:, None] == image
    by_head = [part.transpose(0, 1).double() for part in (query, key, value)]
    with strict_aten():
        with pytest.raises(ContractError, match="attn_mask: rank must be 2 or 4, not 3"):
            F.scaled_dot_product_attention(*by_head, mask[None])
        with pytest.raises(ContractError, match="attn_mask: rank"):
            F.scaled_dot_product_attention(*by_head, attn_mask=mask[None])
        expected = F.scaled_dot_product_attention(*by_head, mask).transpose(0, 1)
        result, _ = npu.npu_fused_infer_attention_score(
            *(F.pad(part, (0, 48)) for part in (query, key, value)),
            actual_seq_lengths=[3, 7],
            actual_seq_lengths_kv=[3, 7],
            num_heads=2,
            scale=80**-0.5,
            input_layout="TND",
        )
    assert_rounds_to(result[..., :80], expected)


@pytest.mark.parametrize("use", [lambda x: x * x, lambda x: 2 * x, lambda x: x @ x, lambda x: F.linear(x, weight=x)])
def test_float8_can_be_held_but_not_computed_with(use):
    with strict_aten():
        x = torch.ones(2, 2).to(torch.float8_e4m3fn)
        use(x.T.float())
        with pytest.raises(ContractError, match="no float8 arithmetic"):
            use(x)


@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group", [0, 32, 64])
def test_quantized_product(npu, dtype, bits, group):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (96, 16))
    rows = torch.arange(96) // (group or 96)
    x, offset = normal(3, 96, dtype=dtype), normal(rows[-1] + 1, 16, dtype=dtype)
    scale = normal(*offset.shape, dtype=dtype) / 16
    bias = normal(16, dtype=float16 if dtype == float16 else float32)
    weight = pack(codes) if bits == 4 else codes.to(int8).T.contiguous().T
    result = npu.npu_weight_quant_batchmatmul(x, weight, scale, offset, bias=bias, antiquant_group_size=group)
    assert_rounds_to(result, x.double() @ ((codes + offset[rows].double()) * scale[rows]) + bias)


@pytest.mark.parametrize("kind", ["float", "int8", "int4", "int4 in groups"])
@pytest.mark.parametrize("running_sums", [False, True])
def test_grouped_product(npu, kind, running_sums):
    x, bias, counts = normal(5, 64), normal(3, 16), ints(2, 0, 3, dtype=int64)
    if kind == "float":
        matrices = weight = normal(3, 16, 64).mT
        quantization = {}
    else:
        codes = torch.randint(-8, 8, (3, 64, 16))
        groups = 2 if "groups" in kind else 1
        scale, offset, rows = normal(3, groups, 16), normal(3, groups, 16), torch.arange(64) * groups // 64
        matrices = (codes + offset[:, rows].double()) * scale[:, rows]
        weight = codes.to(int8) if kind == "int8" else pack(codes)
        quantization = {"antiquant_scale": [scale.squeeze(1)], "antiquant_offset": [offset.squeeze(1)]}
    (result,) = npu.npu_grouped_matmul(
        [x],
        [weight],
        bias=[bias],
        group_list=counts.cumsum(0) if running_sums else counts,
        group_list_type=0 if running_sums else 1,
        split_item=2,
        group_type=0,
        **quantization,
    )
    owners = [0, 0, 2, 2, 2]
    assert_rounds_to(result, torch.einsum("tk,tkn->tn", x.double(), matrices[owners].double()) + bias[owners])


def test_routing_sorts_stably_and_unpermuting_undoes_it(npu):
    x, probs = normal(3, 8), normal(3, 2, dtype=float32)
    rows, row_idx, counts, unused = call(npu, "route", {"x": x, "expert_idx": ints([3, 0], [0, 1], [1, 3])})
    assert torch.equal(rows, x[[0, 1, 1, 2, 0, 2]])
    assert (row_idx.tolist(), counts.tolist()) == ([4, 0, 1, 2, 3, 5], [2, 2, 0, 2])
    assert unused.isnan().all()
    rows = normal(6, 8)
    expected = torch.einsum("tk,tkh->th", probs, rows[ints([4, 0], [1, 2], [3, 5])].float())
    assert_rounds_to(npu.npu_moe_token_unpermute(rows, row_idx, probs), expected)
    assert torch.equal(npu.npu_moe_token_unpermute(rows, row_idx), rows[row_idx])


def test_routing_leaves_the_rows_of_other_experts_undefined(npu):
    x = normal(3, 8)
    changes = {"x": x, "expert_idx": ints([3, 0], [0, 1], [1, 3]), "active_expert_range": [1, 3]}
    rows, row_idx, counts, _ = call(npu, "route", changes)
    assert (row_idx.tolist(), counts.tolist()) == ([-1, -1, -1, 0, 1, -1], [2, 0])
    assert torch.equal(rows[:2], x[1:])
    assert rows[2:].isnan().all()


def paginate(rows, lengths, table, heads_first):
    """Slots that no sequence has are NaN, so reading one shows."""
    cache = rows.new_full((table.numel(), 128, *rows.shape[1:]), torch.nan)
    for blocks, sequence in zip(table, rows.split(lengths), strict=True):
        for block, part in zip(blocks, sequence.split(128), strict=False):
            cache[block, : len(part)] = part
    return cache.transpose(1, 2).contiguous() if heads_first else cache.flatten(2)


@pytest.mark.parametrize("mode", [0, 3, 4])
@pytest.mark.parametrize(
    ("storage", "kv_heads", "size", "value_size", "rope"),
    [
        ("unpaged", 4, 64, 64, 0),
        ("unpaged", 2, 192, 128, 0),
        ("unpaged", 4, 128, 128, 64),
        ("tokens first", 2, 128, 128, 0),
        ("heads first", 2, 128, 128, 0),
        ("tokens first", 1, 512, 512, 64),
        ("heads first", 1, 512, 512, 64),
    ],
)
def test_attention(npu, monkeypatch, mode, storage, kv_heads, size, value_size, rope):
    monkeypatch.setattr("tests.support.ascend.stand_in.attention.QUERIES_AT_ONCE", 4)
    query_lengths, key_lengths, absorbed = [6, 1, 3], [6, 140, 130], size == 512
    query, key = normal(10, 4, size + rope), normal(276, kv_heads, size + rope)
    value = key[..., :size] if absorbed else normal(276, kv_heads, value_size)
    stored = {"key": key[..., :size].contiguous(), "value": value}
    options = {"actual_seq_lengths_kv": list(accumulate(key_lengths))}
    if rope:
        stored["key_rope"], options["query_rope"] = key[..., size:].contiguous(), query[..., size:].contiguous()
    if storage != "unpaged":
        table = torch.randperm(6, dtype=int32).view(3, 2)
        stored = {name: paginate(rows, key_lengths, table, storage == "heads first") for name, rows in stored.items()}
        options |= {"actual_seq_lengths_kv": key_lengths, "block_table": table, "block_size": 128}
    if absorbed:
        stored["value"] = stored["key"]
    options |= {0: {}, 3: {"atten_mask": CAUSAL}, 4: {"atten_mask": CAUSAL != 0, "pre_tokens": 2, "next_tokens": 0}}[
        mode
    ]
    result, lse = npu.npu_fused_infer_attention_score(
        query[..., :size].contiguous(),
        actual_seq_lengths=list(accumulate(query_lengths)),
        num_heads=4,
        num_key_value_heads=kv_heads,
        scale=0.07,
        input_layout="TND",
        sparse_mode=mode,
        softmax_lse_flag=not absorbed,
        **stored,
        **options,
    )

    masks = []
    for queries, keys in zip(query_lengths, key_lengths, strict=True):
        mask = torch.ones(queries, keys, dtype=torch.bool)
        mask = mask.tril(keys - queries) if mode else mask
        masks.append(mask.triu(keys - queries - 2) if mode == 4 else mask)
    visible = torch.block_diag(*masks)
    query, key, value = (
        part.double().repeat_interleave(4 // part.shape[1], 1).transpose(0, 1) for part in (query, key, value)
    )
    assert_rounds_to(result, F.scaled_dot_product_attention(query, key, value, visible, scale=0.07).transpose(0, 1))
    if not absorbed:
        assert_rounds_to(lse[..., 0], (query @ key.mT * 0.07).masked_fill(~visible, -torch.inf).logsumexp(-1).T)


def test_attention_without_keys_is_undefined(npu):
    result, lse = call(npu, "unpaged", {"actual_seq_lengths_kv": [0, 5], "softmax_lse_flag": True})
    for part in (result, lse):
        assert part[:2].isnan().all()
        assert part[2:].isfinite().all()


def test_cache_writes_change_their_slots_alone(npu):
    key, value, key_cache, value_cache = normal(2, 2, 8), normal(2, 2, 4), zeros(2, 4, 2, 8), zeros(2, 4, 2, 4)
    npu.npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, ints(6, 1), cache_mode="Norm")
    for rows, cache in ((key, key_cache), (value, value_cache)):
        expected = torch.zeros_like(cache)
        expected[1, 2], expected[0, 1] = rows
        assert torch.equal(cache, expected)
    other = zeros(2, 4, 2, 8)
    npu.npu_scatter_nd_update_(other.view(8, 2, 8), ints([6], [1]), key)
    assert torch.equal(other, key_cache)


def test_a_row_that_is_updated_twice_is_undefined(npu):
    result = npu.npu_scatter_nd_update_(zeros(3, 2), ints([1], [2], [1]), normal(3, 2))
    assert result.isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32])
def test_norms_and_swiglu(npu, dtype):
    x, other, gamma = normal(3, 2, 16, dtype=dtype), normal(3, 2, 16, dtype=dtype), normal(16, dtype=dtype)
    exact, total = x.double(), x.double() + other
    result, rstd = npu.npu_rms_norm(x, gamma, 0.1)
    assert_rounds_to(result, F.rms_norm(exact, [16], gamma.double(), 0.1))
    assert_rounds_to(rstd, (exact.norm(dim=-1, keepdim=True) ** 2 / 16 + 0.1) ** -0.5)
    result, _, summed = npu.npu_add_rms_norm(x, other, gamma, 0.1)
    assert_rounds_to(result, F.rms_norm(total, [16], gamma.double(), 0.1))
    assert_rounds_to(summed, total)
    assert_rounds_to(npu.npu_swiglu(x), exact[..., :8] * exact[..., :8].sigmoid() * exact[..., 8:])


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_turns_pairs_as_complex_numbers(npu, mode):
    real, imaginary, angles = torch.randn(1, 3, 2, 40), torch.randn(1, 3, 2, 40), torch.randn(1, 3, 1, 40)

    def join(first, second):
        return torch.stack((first, second), -2 if mode == "half" else -1).flatten(-2)

    turned = torch.complex(real, imaginary) * torch.exp(1j * angles)
    result = npu.npu_rotary_mul(join(real, imaginary), join(angles, angles).cos(), join(angles, angles).sin(), mode)
    assert_rounds_to(result, join(turned.real, turned.imag))
