"""One sound call of every binding, with what a test must know to spoil each of its arguments."""

import mmap
from dataclasses import dataclass, field

import numpy as np

ROWS = 3


@dataclass
class Call:
    arguments: dict  # In order.
    written: tuple = ("y",)
    indices: dict = field(default_factory=dict)  # For each array of them, the range of the sound ones.
    free_axes: dict = field(default_factory=dict)  # For an array, the axes whose size no other argument fixes.
    weights: tuple = ()  # The arrays that its native arguments point into, each made by `with_room_after`.
    optional: tuple = ()
    may_be_zero: tuple = ()
    may_be_minus_one: tuple = ()
    unbounded: tuple = ()


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


def codes(*shape):
    return np.ones(shape, np.uint8)


def rows(*names, width=6):
    return {name: floats(ROWS, width) for name in names}


def with_room_after(*shape):
    """The array is at the start of its `base`."""
    return np.ones(1000, np.float32)[: np.prod(shape)].reshape(shape)


def gated_product(module, kernels):
    held = with_room_after(2 * module.PANEL), with_room_after(2, 6, module.PANEL)
    weight = kernels.pack_floats(floats(2 * module.PANEL, 6), *held)
    given = {"weight": weight, "activation": module.Activation.silu, "y": floats(ROWS, module.PANEL)}
    return Call(rows("x") | given, weights=held)


def float_weight(module, kernels, inputs, outputs):
    """Returns it, and the arrays that must outlive it."""
    held = with_room_after(outputs), with_room_after(1, inputs, module.PANEL)
    return kernels.pack_floats(floats(outputs, inputs), *held), held


def sequences():
    """Two, which each have two blocks of four positions."""
    return {"query_lengths": ints(2, 1), "context_lengths": ints(7, 5), "block_tables": ints([0, 1], [4, 3])}


SEQUENCE_INDICES = {"query_lengths": range(1, ROWS + 1), "context_lengths": range(1, 9), "block_tables": range(5)}
SLOTS = {"slots": range(20)}


def lone_member(module):
    memory = np.frombuffer(mmap.mmap(-1, module.MEMBER_BYTES), np.uint8)
    return {"memory": memory, "rank": 0, "size": 1, "timeout_seconds": 1}


def constructors(module, kernels):
    strips = {"the key weight": with_room_after(2, 1, 3, module.PANEL)}
    strips["the value weight"] = with_room_after(2, 1, 5, module.PANEL)
    expert, held = zip(*(float_weight(module, kernels, 6, 6) for _ in range(3)), strict=True)
    return {
        "Kernels": Call({"threads": 2}, written=()),
        "IntegerShape": Call(
            {"bits": 4, "outputs": 5, "groups": 2, "group_size": 32, "scale_type": module.ScaleType.int8}
            | {"zero_point": 8, "has_offsets": True, "super_groups": 2, "super_type": module.ScaleType.float16}
            | {"table": list(range(16))},
            written=(),
            optional=("table",),
            may_be_zero=("zero_point", "super_groups"),
        ),
        "SharedGroup": Call(lone_member(module), written=("memory",), may_be_zero=("rank",)),
        "Fp8Shape": Call({"outputs": 5, "inputs": 6, "group_size": 4}, written=(), unbounded=("group_size",)),
        "Int16Shape": Call(
            {"outputs": 5, "inputs": 40, "group_size": 32},
            written=(),
            optional=("group_size",),
            unbounded=("group_size",),
        ),
        "KvBProj": Call(
            strips | {"value_size": 7, "interleaved": True}, written=(), free_axes=dict.fromkeys(strips, 2)
        ),
        "Experts": Call({"weights": [None, expert, None]}, written=(), weights=sum(held, ())),
    }


def immediate_calls(module):
    """Those that a tape does not record."""
    integers, fp8 = module.IntegerShape(4, 5, 2, 32), module.Fp8Shape(5, 6, 4)
    shifted, shorts = module.IntegerShape(4, 5, 2, 32, has_offsets=True), module.Int16Shape(5, 40, 32)
    packing = {"written": ("packed",), "optional": ("bias",)}
    return {
        "pack_integers": Call(
            {"shape": shifted, "codes": codes(64, 5), "layout": module.CodeLayout.bytes, "scales": floats(2, 5)}
            | {"zeros": codes(2, 5), "offsets": floats(2, 5), "super_scales": None, "super_offsets": None}
            | {"by_output": False, "inputs": 60, "order": ints(*range(60), -1, -1, -1, -1), "bias": floats(5)}
            | {"activation_bits": 8, "packed": codes(shifted.packed_bytes)},
            indices={"order": range(-1, 60)},
            written=("packed",),
            optional=("bias", "super_scales", "super_offsets"),
        ),
        "copy_head": Call(
            {"shape": integers, "weight": floats(5, 64), "packed": codes(integers.packed_bytes)}, written=("packed",)
        ),
        "round_to_integers": Call(
            {"shape": integers, "weight": floats(5, 64), "words": np.ones((5, 8), np.uint32)}
            | {"scales": floats(2, 5), "zeros": codes(2, 5)},
            written=("words", "scales", "zeros"),
        ),
        "pack_floats": Call(
            {"weight": floats(5, 6), "bias": floats(5), "packed": floats(1, 6, module.PANEL)}, **packing
        ),
        "pack_int16": Call(
            {"shape": shorts, "codes": codes(5, 40), "scales": floats(5, 2), "bias": floats(5)}
            | {"packed": codes(shorts.packed_bytes)},
            **packing,
        ),
        "pack_fp8": Call(
            {"shape": fp8, "codes": codes(5, 6), "scales": floats(5, 2), "bias": floats(5)}
            | {"packed": codes(fp8.packed_bytes)},
            **packing,
        ),
    }


def sampling():
    """Calls that follow the forward pass. The options ask for a bias, penalties, top-k and top-p."""

    def given():
        metadata = np.array([[1, 1.5, 0.1, 0.1, 1, 80, 3, 0.9, 5, 4]] * ROWS, np.float32)
        state = {"token_counts": np.ones((4, 9), np.int32), "logit_bias": floats(4, 9), "last_tokens": ints(0, 0, 0, 0)}
        return rows("logits", width=9) | {"slots": ints(3, 0, 1), "metadata": metadata} | state

    written, slots = ("logits", "token_counts", "last_tokens"), {"slots": range(4)}
    return {
        "sample": Call(given() | {"tokens": ints(0, 0, 0)}, written=(*written, "tokens"), indices=slots),
        "sample_by_shortlist": Call(
            given() | rows("hidden") | {"weight": floats(9, 6), "cap": 30.0, "tokens": ints(0, 0, 0)},
            written=(*written, "tokens"),
            indices=slots,
            may_be_zero=("cap",),
        ),
        "apply_token_bitmask": Call(
            {"logits": floats(5, 12), "indices": ints(3, 0), "bitmask": codes(2, 2)},
            written=("logits",),
            indices={"indices": range(5)},
            free_axes={"logits": (0, 1)},
        ),
        "top_k": Call(
            rows("logits", width=9) | {"values": floats(ROWS, 2), "indices": np.zeros((ROWS, 2), np.int32)},
            written=("values", "indices"),
            free_axes={"logits": 1},
        ),
    }


def small_operations(module):
    return {
        "embed": Call(
            {"token_ids": ints(0, 3, -1), "weight": floats(5, 6), "before": 2, "after": 1} | rows("y"),
            indices={"token_ids": range(-1, 8)},
            free_axes={"weight": 0},
            may_be_zero=("before", "after"),
            may_be_minus_one=("before",),
        ),
        "add": Call(rows("a", "b", "y")),
        "scale": Call(rows("x") | {"factor": 2.0} | rows("y")),
        "soft_cap": Call(rows("x") | {"cap": 2.0} | rows("y")),
        "scale_by_position": Call(
            rows("x") | {"positions": ints([0], [2], [9]), "beta": 0.1, "length": 2} | rows("y"),
            free_axes={"positions": 1},
        ),
        "add_rms_norm": Call(
            rows("x", "residual") | {"weight": floats(6), "epsilon": 0.1} | rows("total", "y"), written=("total", "y")
        ),
        "rms_norm": Call(rows("x") | {"weight": floats(6), "epsilon": 0.1} | rows("y")),
        "gated_rms_norm": Call(
            rows("x", "gate") | {"weight": floats(6), "size": 3, "epsilon": 0.1, "gate_first": True} | rows("y")
        ),
        "square_sums": Call(rows("x") | {"column": 1} | rows("y"), free_axes={"x": 1, "y": 1}, may_be_zero=("column",)),
        "divide_by_rms": Call(
            rows("x") | rows("square_sums", width=1) | {"weight": floats(6), "size": 12, "epsilon": 9.0} | rows("y")
        ),
        "layer_norm": Call(rows("x") | {"weight": floats(6), "bias": floats(6), "epsilon": 0.1} | rows("y")),
        "activate": Call(rows("x") | {"activation": module.Activation.gelu} | rows("times", "y"), optional=("times",)),
    }


def packed_embedding(module, kernels):
    shape = module.Fp8Shape(5, 6, 4)
    held = with_room_after(shape.packed_bytes // 4)
    weight = kernels.pack_fp8(shape, codes(5, 6), floats(5, 2), None, held.view(np.uint8))
    return Call(
        {"token_ids": ints(0, 3, -1), "weight": weight, "before": 2, "after": 1} | rows("y"),
        indices={"token_ids": range(-1, 8)},
        weights=(held,),
        may_be_zero=("before", "after"),
    )


def products(module, kernels):
    experts = constructors(module, kernels)["Experts"]
    layer, (weight, held) = module.Experts(*experts.arguments.values()), float_weight(module, kernels, 6, 5)
    routed = {"chosen": ints([0, 1], [1, 2], [2, 0]), "weights": floats(ROWS, 2)}
    return {
        "embed_packed": packed_embedding(module, kernels),
        "linear": Call(rows("x") | {"weight": weight, "y": floats(ROWS, 5)}, weights=held),
        "gated_linear": gated_product(module, kernels),
        "add_low_rank": Call(
            rows("x")
            | {"slots": ints(1, -1, 0), "down": floats(2, 4, 6), "up": floats(2, 4, 5), "ranks": ints(4, 1)}
            | {"y": floats(ROWS, 5)},
            indices={"slots": range(-1, 2), "ranks": range(5)},
        ),
        "table_matmul": Call(
            rows("x") | {"weight": floats(5, 6), "bias": floats(5), "y": floats(ROWS, 5)}, optional=("bias",)
        ),
        "route": Call(
            rows("logits")
            | {"sigmoid": True, "normalize": True, "scale": 1.0, "groups": 3, "topk_groups": 2, "scores_per_group": 2}
            | {"bias": floats(6), "scales": floats(6)}
            | routed,
            written=("chosen", "weights"),
            optional=("bias", "scales"),
        ),
        "experts": Call(
            rows("x")
            | {name: x.copy() for name, x in routed.items()}
            | {"layer": layer, "function": module.Activation.quick_gelu, "limit": 7.0, "offset": 1.0}
            | rows("y"),
            indices={"chosen": range(3)},
            weights=experts.weights,
        ),
    }


def attention(module, kernels):
    """Writing and reading check a cache alike, so one call has a cache of codes and the other of floats."""
    coded = {"cached_keys": np.ones((5, 2, 3, 4, 2), np.int16), "cached_values": np.ones((5, 2, 2, 6, 2), np.int16)}
    coded["cached_scales"] = floats(5, 2, 2, 4)
    plain = {"cached_keys": floats(5, 2, 6, 4), "cached_values": floats(5, 2, 4, 6), "cached_scales": None}
    *strips, value_size, interleaved = constructors(module, kernels)["KvBProj"].arguments.values()
    kv_b_proj = module.KvBProj(*strips, value_size, interleaved)
    caching = ("y", "cached_keys", "cached_values")
    return {
        "compute_cos_sin": Call(
            {"positions": ints([0, 1], [2, 3], [4, 5]), "axes": ints(0, 1, 0), "frequencies": floats(3), "scale": 1.0}
            | rows("y"),
            indices={"axes": range(2)},
            free_axes={"positions": 1},
        ),
        "apply_rope": Call(rows("x", width=12) | rows("cos_sin") | {"head_size": 6} | rows("y", width=12)),
        "apply_rope_and_cache": Call(
            rows("queries", "keys", "values", width=12)
            | rows("cos_sin")
            | {"slots": ints(5, 6, 12)}
            | coded
            | rows("y", width=12),
            written=(*caching, "cached_scales"),
            indices=SLOTS,
        ),
        "paged_attention": Call(
            rows("queries", width=12)
            | plain
            | sequences()
            | {"scale": 1.0, "window": 3, "soft_cap": 2.0, "sinks": floats(2), "ahead": ints(1, 0, 0)}
            | rows("y", width=12),
            indices=SEQUENCE_INDICES | {"ahead": range(2**30)},
            free_axes={"block_tables": 1},
            optional=("window", "cached_scales", "soft_cap", "sinks", "ahead"),
            unbounded=("window",),
        ),
        "latent_attention": Call(
            {"queries": floats(ROWS, 10), "latents": floats(ROWS, 5)}
            | rows("rotary_keys", "cos_sin", width=2)
            | {"kv_b_proj": kv_b_proj, "slots": ints(5, 6, 12)}
            | {"cached_keys": floats(5, 4, 2), "cached_values": floats(5, 4, 5)}
            | sequences()
            | {"scale": 1.0, "y": floats(ROWS, 14)},
            written=caching,
            indices=SLOTS | SEQUENCE_INDICES,
            weights=tuple(strips),
            free_axes={"block_tables": 1},
        ),
        "sparse_latent_attention": Call(
            {"queries": floats(ROWS, 10), "latents": floats(ROWS, 5)}
            | rows("rotary_keys", "cos_sin", width=2)
            | {"kv_b_proj": kv_b_proj, "slots": ints(5, 6, 12)}
            | {"cached_keys": floats(5, 4, 2), "cached_values": floats(5, 4, 5)}
            | {"chosen": ints([0, 5], [6, -1], [-1, -1]), "scale": 1.0, "y": floats(ROWS, 14)},
            written=caching,
            indices=SLOTS | {"chosen": range(-1, 20)},
            weights=tuple(strips),
            free_axes={"chosen": 1},
        ),
        "select_tokens": Call(
            rows("queries", width=12)
            | rows("keys")
            | rows("weights", "cos_sin", width=2)
            | {"interleaved": True, "slots": ints(5, 6, 12), "cached_keys": floats(5, 4, 6)}
            | sequences()
            | {"chosen": np.zeros((ROWS, 5), np.int32)},
            written=("chosen", "cached_keys"),
            indices=SLOTS | SEQUENCE_INDICES,
            free_axes={"block_tables": 1, "chosen": 1, "cached_keys": (0, 1)},
        ),
        "segment_attention": Call(
            rows("queries", width=12)
            | rows("keys", "values", "cos_sin")
            | {"lengths": ints(2, 1), "head_size": 6, "scale": 1.0, "window": 2, "bias": floats(2, 5), "exact": False}
            | rows("y", width=12),
            indices={"lengths": range(1, ROWS + 1)},
            free_axes={"lengths": 0},
            optional=("cos_sin", "window", "bias"),
            unbounded=("window",),
        ),
    }


def recurrent(module):
    """The scans have two groups of two heads, with keys of 3 and values of 5."""

    def call(inputs, shape, width, **options):
        slots = {"query_lengths": ints(2, 1), "state_reads": ints(3, -1), "state_writes": ints(-1, 3, 0)}
        indices = {"query_lengths": range(1, ROWS + 1), "state_reads": range(-1, 4), "state_writes": range(-1, 4)}
        arguments = inputs | {"states": floats(4, *shape)} | slots | rows("y", width=width)
        return Call(arguments, written=("y", "states"), indices=indices, free_axes={"states": 0}, **options)

    def decay():
        return {"rates": -abs(floats(4)), "dt_bias": floats(4)}

    convolution = {"weight": floats(4, 6), "bias": floats(6), "activation": module.Activation.silu}
    delta = rows("queries", "keys") | rows("values", width=20) | rows("dt", "beta", width=4) | decay()
    ssm = rows("x", width=20) | rows("b", "c") | rows("dt", width=4) | decay()
    return {
        "causal_conv1d": call(rows("x") | convolution, (3, 6), 6, optional=("bias",)),
        "gated_delta_rule": call(delta, (4, 3, 5), 20),
        "ssm_scan": call(ssm | {"skip": floats(4), "dt_limit": (0.0, 1.0)}, (4, 3, 5), 20),
    }


def recordable_calls(module, kernels):
    group = module.SharedGroup(*lone_member(module).values())
    calls = small_operations(module) | products(module, kernels) | attention(module, kernels) | recurrent(module)
    return calls | {"all_reduce": Call({"group": group} | rows("x"), written=("x",), free_axes={"x": (0, 1)})}


def all_calls(module, kernels):
    return constructors(module, kernels) | immediate_calls(module) | sampling() | recordable_calls(module, kernels)
