"""Every argument of every binding, spoiled in every way, raises and leaves all memory as it was."""

import resource
from itertools import permutations, product

import numpy as np
import psutil
import pytest
from numpy.lib.stride_tricks import as_strided

from nybble.backends.cpu.backend import kernel_module
from tests.backends import sanitized
from tests.backends.sound_calls import ROWS, all_calls, floats, ints, recordable_calls

TYPES = [np.float64, np.float32, np.float16, np.int64, np.int32, np.uint32, np.int16, np.int8, np.uint8, np.bool_]
# Weights that are given alone may be of any float type.
ANY_FLOAT = set(product(["embed", "table_matmul", "sample_by_shortlist", "round_to_integers", "copy_head"], ["weight"]))
ANY_FLOAT |= {("select_tokens", "cached_keys")}  # So may a cache.


@pytest.fixture
def module(instruction_set):
    return kernel_module(instruction_set)


@pytest.fixture
def kernels(module):
    return module.Kernels(3)


@pytest.fixture
def calls(module, kernels):
    """The name of each binding, the binding, and a call of it that has just succeeded."""
    found = []
    for name, call in all_calls(module, kernels).items():
        binding = getattr(module if name[0].isupper() else kernels, name)
        binding(*call.arguments.values())
        found.append((name, binding, call))
    return found


def arrays(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}


def is_refused(run, arguments, errors):
    """`run` must either raise before it writes to any argument, or return."""
    real = [x for x in arrays(arguments).values() if x.size < 1 << 20]
    before = [x.tobytes() for x in real]
    try:
        run(*arguments.values())
    except errors:
        return before == [x.tobytes() for x in real]
    return False


def assert_refused(calls, spoil, errors=ValueError):
    """`spoil` yields other values for one argument."""
    tried = [
        (name, argument, number, is_refused(binding, call.arguments | {argument: value}, errors))
        for name, binding, call in calls
        for argument, sound in call.arguments.items()
        for number, value in enumerate(spoil(name, call, argument, sound))
    ]
    assert tried
    assert [case for *case, refused in tried if not refused] == []


def resized(x, axis, size):
    return np.resize(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]))


def placed(x, room, offset):
    moved = room[offset : offset + x.nbytes].view(x.dtype).reshape(x.shape)
    moved[:] = x
    return moved


def other_types(name, call, argument, x):
    for dtype in TYPES:
        if dtype != x.dtype and not (dtype == np.float16 and (name, argument) in ANY_FLOAT):
            yield np.zeros(x.shape, dtype)


def other_dimensions(name, call, argument, x):
    yield from (x[None], x[..., None], x[0, ...], x.flatten()[0, ...])


def other_sizes(name, call, argument, x):
    for axis, size in enumerate(x.shape):
        yield resized(x, axis, 0)
        if axis not in np.atleast_1d(call.free_axes.get(argument, ())):
            yield from (resized(x, axis, size - 1), resized(x, axis, size + 1))


def huge_sizes(name, call, argument, x):
    """These claim memory that is not there."""
    for axis in range(x.ndim):
        shape = [*x.shape[:axis], 2**31, *x.shape[axis + 1 :]]
        yield as_strided(x, shape, [x.itemsize * int(np.prod(shape[after + 1 :])) for after in range(x.ndim)])


def other_strides(name, call, argument, x):
    for axis in np.flatnonzero(np.array(x.shape) > 1):
        yield np.flip(x, axis)
        # Only a matrix's rows may lie apart, or if they are only read, on each other.
        if (x.ndim, axis) != (2, 0):
            yield x.repeat(2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]
        if (x.ndim, axis) != (2, 0) or argument in call.written:
            yield as_strided(x, strides=(*x.strides[:axis], 0, *x.strides[axis + 1 :]))
    if x.ndim == 2 and argument in call.written:
        yield as_strided(x, strides=(x.strides[0] - x.itemsize, x.itemsize))


def other_alignments(name, call, argument, x):
    alignment = 4 if argument == "packed" else x.itemsize
    yield from (placed(x, np.zeros(x.nbytes + 4, np.uint8), offset) for offset in (1, 2) if offset % alignment)


def test_every_binding_has_a_sound_call(module, calls):
    made_by_python = {name for name, kind in vars(module).items() if name[0].isupper() and isinstance(kind, type)}
    offered = made_by_python - {"Activation", "CodeLayout", "PackedWeight", "ScaleType", "Tape"}
    offered |= {name for name in vars(module.Kernels) if name[0] != "_"} - {"start_tape", "finish_tape", "replay"}
    assert {name for name, _, _ in calls} == offered
    for _, _, call in calls:
        integers = {name for name, x in arrays(call.arguments).items() if x.dtype == np.int32}
        assert integers - {"positions", *call.written} == set(call.indices)


@pytest.mark.parametrize(
    "spoil", [other_types, other_dimensions, other_sizes, huge_sizes, other_strides, other_alignments]
)
def test_a_wrong_array_is_refused(calls, spoil):
    assert_refused(calls, lambda *given: spoil(*given) if isinstance(given[-1], np.ndarray) else ())


def test_a_step_of_no_rows_is_refused(module, kernels):
    for name, call in recordable_calls(module, kernels).items():
        emptied = {each: x[:0] for each, x in arrays(call.arguments).items() if len(x) == ROWS}
        with pytest.raises(ValueError, match="is empty"):
            getattr(kernels, name)(*(call.arguments | emptied).values())


def test_a_refusal_names_the_argument(calls):
    for _, binding, call in calls:
        for argument, x in arrays(call.arguments).items():
            with pytest.raises(ValueError, match=f"^{argument} "):
                binding(*(call.arguments | {argument: x[None]}).values())


def test_a_wrong_kind_of_object_is_refused(calls):
    def spoil(name, call, argument, sound):
        yield from ("text", object(), [(None, None, None)])
        if argument not in call.optional:
            yield None
        if argument in call.written:
            yield as_strided(sound, writeable=False)

    assert_refused(calls, spoil, (TypeError, ValueError))


def test_a_wrong_number_is_refused(calls):
    def spoil(name, call, argument, sound):
        if type(sound) is int:
            yield from (*range(-70, -1), -(2**31), -(2**63), 2**64)
            yield from () if argument in call.may_be_minus_one else (-1,)
            yield from () if argument in call.may_be_zero else (0,)
            yield from () if argument in call.unbounded else (2**31 - 1, 2**32 + sound, 2**62, 2**63 - 1)

    assert_refused(calls, spoil, (TypeError, ValueError))


def test_sizes_whose_product_is_too_large_are_refused(module):
    with pytest.raises(ValueError, match="out of range"):
        module.IntegerShape(8, 2**30, 2**30, 2**30)
    assert module.Fp8Shape(2**30, 2**30, 1).packed_bytes == 5 * 2**60


def test_a_result_may_touch_another_argument_but_not_overlap_it(calls):
    for name, binding, call in calls:
        for (first, a), (second, b) in permutations(arrays(call.arguments).items(), 2):
            if {first, second} & set(call.written):
                room, start = np.zeros(a.nbytes + b.nbytes + 4, np.uint8), -a.nbytes % 4
                for shared in 4, 0:
                    moved = {first: placed(a, room, start), second: placed(b, room, start + a.nbytes - shared)}
                    refused = is_refused(binding, call.arguments | moved, ValueError)
                    assert refused == bool(shared), (name, first, second)


def test_a_result_may_touch_a_packed_weight_but_not_overlap_it(calls):
    for name, binding, call in calls:
        for weight, result, shared in product(call.weights, call.written, (4, 0)):
            moved = placed(call.arguments[result], weight.base.view(np.uint8), weight.nbytes - shared)
            assert is_refused(binding, call.arguments | {result: moved}, ValueError) == bool(shared), (name, result)


ODD_HEADS = {each: floats(ROWS, 3) for each in ("queries", "keys", "values", "cos_sin", "y")}
ODD_ROTARY = {"queries": floats(ROWS, 12), "rotary_keys": floats(ROWS, 3), "cos_sin": floats(ROWS, 3)}
BAD_CAPS = 0.0, -1.0, 1e-40, np.inf, np.nan
# Each is sound by itself, or fits the others, and yet the call is not.
MISFITS = [
    ("IntegerShape", {"bits": 7}, "bits"),
    ("IntegerShape", {"group_size": 48}, "group_size"),
    ("IntegerShape", {"groups": 3, "group_size": 16}, "groups"),
    ("IntegerShape", {"zero_point": 16}, "zero_point"),
    ("IntegerShape", {"bits": 5}, "table"),
    ("pack_integers", {"offsets": None}, "offsets"),
    ("pack_integers", {"super_scales": floats(1, 5)}, "super_scales"),
    ("KvBProj", {"value_size": 33}, "the value weight"),
    ("pack_integers", {"order": None}, "inputs"),
    ("round_to_integers", {"weight": floats(5, 32)}, "weight"),
    ("top_k", {"logits": floats(ROWS, 1)}, "values"),
    ("apply_token_bitmask", {"logits": floats(5, 17)}, "bitmask"),
    ("route", {"groups": 4}, "groups"),
    ("route", {"topk_groups": 4}, "topk_groups"),
    ("route", {"scores_per_group": 3}, "scores_per_group"),
    ("route", {"chosen": np.zeros((ROWS, 7), np.int32), "weights": floats(ROWS, 7)}, "chosen"),
    ("experts", {"chosen": np.zeros((ROWS, 4), np.int32), "weights": floats(ROWS, 4)}, "chosen"),
    *(("experts", {"limit": each}, "limit") for each in (0.0, -1.0, np.nan)),
    *(("soft_cap", {"cap": each}, "cap") for each in BAD_CAPS),
    *(("paged_attention", {"soft_cap": each}, "soft_cap") for each in BAD_CAPS),
    ("apply_rope", {"head_size": 5}, "head_size"),
    ("apply_rope", {"head_size": 4}, "cos_sin"),
    ("apply_rope_and_cache", {"queries": floats(ROWS, 18), "y": floats(ROWS, 18)}, "y"),
    ("apply_rope_and_cache", {"cos_sin": floats(ROWS, 8)}, "cos_sin"),
    (
        "apply_rope_and_cache",
        ODD_HEADS | {"cached_keys": floats(5, 1, 3, 4), "cached_values": floats(5, 1, 4, 3), "cached_scales": None},
        "the head",
    ),
    ("paged_attention", {"queries": floats(ROWS, 18), "y": floats(ROWS, 18)}, "y"),
    ("paged_attention", {"cached_scales": floats(5, 2, 2, 4)}, "cached_keys"),
    ("paged_attention", {"query_lengths": ints(1, 1)}, "the query lengths"),
    ("paged_attention", {"context_lengths": ints(1, 5)}, "a sequence's"),
    ("latent_attention", ODD_ROTARY | {"cached_keys": floats(5, 4, 3)}, "the rotary size"),
    ("latent_attention", {"latents": floats(ROWS, 6), "cached_values": floats(5, 4, 6)}, "the cache"),
    ("gated_rms_norm", {"size": 4}, "size"),
    ("causal_conv1d", {"weight": floats(1, 6)}, "weight"),
    ("causal_conv1d", {"query_lengths": ints(1, 1)}, "the query lengths"),
    ("gated_delta_rule", {"queries": floats(ROWS, 9), "keys": floats(ROWS, 9)}, "keys"),
    ("ssm_scan", {"b": floats(ROWS, 7), "c": floats(ROWS, 7)}, "b"),
    ("segment_attention", ODD_HEADS | {"head_size": 3}, "head_size"),
    ("segment_attention", {"cos_sin": None, "head_size": 5}, "head_size"),
    ("segment_attention", {"keys": floats(ROWS, 18), "values": floats(ROWS, 18)}, "keys"),
    ("segment_attention", {"keys": floats(ROWS, 4), "values": floats(ROWS, 4)}, "keys"),
    ("segment_attention", {"lengths": ints(1, 1)}, "the segments'"),
    ("segment_attention", {"lengths": ints(0, 3)}, "a segment's"),
]


def test_arguments_that_do_not_fit_together_are_refused(calls):
    by_name = {name: (binding, call) for name, binding, call in calls}
    for name, damage, blamed in MISFITS:
        binding, call = by_name[name]
        with pytest.raises((ValueError, IndexError), match=f"^{blamed} "):
            binding(*(call.arguments | damage).values())


def bad_indices(call):
    """Spoils one index at a time, in place, and then mends it."""
    for argument, sound in call.indices.items():
        x = call.arguments[argument].reshape(-1)
        for place, value in enumerate(x.tolist()):
            for x[place] in -(2**31), sound.start - 1, sound.stop, 2**31 - 1:
                yield argument, place, int(x[place])
            x[place] = value


def test_a_wrong_index_is_refused(calls):
    for name, binding, call in calls:
        for case in bad_indices(call):
            assert is_refused(binding, call.arguments, IndexError), (name, case)


def record(kernels, *calls, capacity=ROWS):
    """Takes pairs of a name and a call."""
    kernels.start_tape(capacity)
    try:
        for name, call in calls:
            getattr(kernels, name)(*call.arguments.values())
    finally:
        tape = kernels.finish_tape()
    return tape


def test_a_replay_checks_every_index_before_its_first_kernel_and_then_still_works(module, kernels):
    taped, direct = (recordable_calls(module, kernels) for _ in range(2))
    tape = record(kernels, *taped.items())
    everything = {(name, each): x for name, call in taped.items() for each, x in call.arguments.items()}

    def is_replay_refused(rows, error):
        return is_refused(lambda *_: kernels.replay(tape, rows), everything, error)

    for name, call in taped.items():
        for case in bad_indices(call):
            assert is_replay_refused(ROWS, IndexError), (name, case)
    for rows in -(2**63), -1, 0, ROWS + 1, 2**32 + 1:
        assert is_replay_refused(rows, ValueError), rows
    assert is_replay_refused(1, IndexError)  # The lengths add up to more.
    kernels.replay(tape, ROWS)
    for name, call in direct.items():
        getattr(kernels, name)(*call.arguments.values())
        for result in call.written:
            assert np.array_equal(call.arguments[result], taped[name].arguments[result]), name


def test_indices_that_a_tape_computes_are_checked_once_they_are_there(module, kernels):
    calls = recordable_calls(module, kernels)
    route, experts = calls["route"].arguments, calls["experts"].arguments
    experts["chosen"], route["topk_groups"] = route["chosen"], route["groups"]
    tape = record(kernels, ("route", calls["route"]), ("experts", calls["experts"]))
    route["chosen"][:], route["bias"][:] = -1, [9, 9, 0, 0, 0, 0]
    kernels.replay(tape, ROWS)
    route["bias"][:] = 0, 0, 0, 0, 9, 9  # The router knows more experts than the layer has.
    assert is_refused(lambda *_: kernels.replay(tape, ROWS), {"y": experts["y"]}, IndexError)


def test_a_replay_on_fewer_rows_leaves_the_others_alone(module, kernels):
    for name, call in recordable_calls(module, kernels).items():
        tape, results = record(kernels, (name, call)), [call.arguments[each] for each in call.written]
        for argument, x in arrays(call.arguments).items():
            if argument in ("lengths", "query_lengths"):
                x[1] = 0
            elif argument in call.indices and argument != "axes" and len(x) == ROWS:  # Spare rows hold anything.
                x[2] = 2**31 - 1
        last_rows = [x[2].copy() for x in results if x.ndim == 2]
        kernels.replay(tape, 2)
        assert np.array_equal(last_rows, [x[2] for x in results if x.ndim == 2]), name


def test_a_tape_takes_only_calls_of_its_own_size(module, kernels):
    for name, call in recordable_calls(module, kernels).items():
        for capacity in ROWS - 1, ROWS + 1:
            with pytest.raises(ValueError, match="one row a token"):
                record(kernels, (name, call), capacity=capacity)


def test_tapes_are_recorded_one_at_a_time(kernels):
    with pytest.raises(ValueError, match="no tape"):
        kernels.finish_tape()
    with pytest.raises(ValueError, match=r"^capacity "):
        kernels.start_tape(0)
    kernels.start_tape(1)
    with pytest.raises(ValueError, match="already"):
        kernels.start_tape(1)


def test_an_order_cannot_be_changed_once_it_is_checked(module, kernels):
    arguments = all_calls(module, kernels)["pack_integers"].arguments
    arguments["codes"][::2] = 9
    weight, (before, after) = kernels.pack_integers(*arguments.values()), floats(2, 1, 5)
    kernels.linear(floats(1, 60), weight, before)
    arguments["order"][:] = 2**31 - 1
    kernels.linear(floats(1, 60), weight, after)
    assert np.array_equal(before, after)


@pytest.mark.skipif(sanitized.BUILD is not None, reason="AddressSanitizer ends a process that is out of memory")
def test_threads_that_run_out_of_memory_raise_and_carry_on(kernels):
    x, y = np.ones((2, 8, 1 << 19), np.float32)  # Each segment needs over 400 MB of working memory.
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (200 << 20), limits[1]))
    try:
        for _ in range(20):
            with pytest.raises(MemoryError):
                kernels.segment_attention(x, x, x, None, ints(*[1] * 8), x.shape[1], 1.0, None, None, False, y)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    kernels.add(x, x, y)
    assert (y == 2).all()
