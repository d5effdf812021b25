import random
from collections import defaultdict

import pytest
import torch
from torch.testing import assert_close

from nybble.core.devices import split_evenly
from nybble.core.errors import StartupError
from nybble.layers.base import Layer, Units, find_layers
from nybble.planning.partition import split_heads, split_layers, split_units
from tests.support.checkpoints import WEIGHT_FORMATS, write_tiny
from tests.support.families import FAMILIES, MIXTURES
from tests.support.marks import slow
from tests.support.ranks import Rank, mean_kl, plan_for, split_logits

TOKENS = list(range(20, 60))


def lengths(runs):
    return [stop - start for start, stop in runs]


def test_units_are_split_whole_and_as_evenly_as_can_be():
    assert [split_evenly(231, rank, 2) for rank in range(2)] == [(0, 116), (116, 231)]
    assert [split_evenly(4, rank, 3) for rank in range(3)] == [(0, 2), (2, 3), (3, 4)]


@pytest.mark.parametrize(
    ("cached", "group", "queries", "kv_caches"),
    [
        (4, 7, [14, 7, 7], [2, 1, 1]),
        (4, 7, [4, 3, 7, 7, 7], [1] * 5),
        (4, 7, [4, 3] * 4, [1] * 8),
        (2, 2, [1, 1, 0, 1, 1], [1, 1, 0, 1, 1]),
    ],
)
def test_heads(cached, group, queries, kv_caches):
    runs = [split_heads(cached, group, shard, len(queries)) for shard in range(len(queries))]
    assert [lengths(each) for each in zip(*runs, strict=True)] == [queries, kv_caches]


@pytest.mark.parametrize(
    ("width", "expected"), [(231 * 128, [116 * 128, 115 * 128]), (768, [96] * 8), (40, [32, 8, 0])]
)
def test_a_width_is_cut_between_groups_unless_that_is_very_uneven(width, expected):
    assert (
        lengths(split_units(Units("MLP width", width), shard, len(expected)) for shard in range(len(expected)))
        == expected
    )


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([1] * 7, [2, 3, 2]), ([5, 1, 1, 1, 1, 1], [1, 5]), ([1, 1, 100], [1, 1, 1]), ([100, 1, 1], [1, 1, 1])],
)
def test_stages_get_even_bytes_and_at_least_a_layer(sizes, expected):
    assert lengths(split_layers(sizes, len(expected))) == expected


def random_shape(rng, family):
    if FAMILIES[family].processor or FAMILIES[family].text_config:
        return {}
    cached = rng.choice([1, 2, 3, 5])
    shape = {
        "num_hidden_layers": FAMILIES[family].config.get("num_hidden_layers", 3),
        "vocab_size": rng.choice([384, 392, 408]),
        "intermediate_size": 32 * rng.randint(1, 12),
    }
    shape["tie_word_embeddings"] = rng.random() < 0.3
    if "kv_lora_rank" in FAMILIES[family].config:
        return shape | dict.fromkeys(("num_attention_heads", "num_key_value_heads"), rng.choice([2, 4, 8]))
    if "vocab_size_per_layer_input" in FAMILIES[family].config:
        shape["vocab_size_per_layer_input"] = shape["vocab_size"]
    if family == "llama":
        shape |= {"attention_bias": True, "mlp_bias": True}
    heads = cached * rng.choice([1, 2, 3, 7])
    hidden_size = 128 if 128 % heads == 0 else 8 * heads * rng.randint(2, 4)
    return shape | {
        "hidden_size": hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": cached,
        "head_dim": rng.choice([16, 32, 80]),
    }


def assert_covers_each_weight_exactly(plan, model):
    """Once, unless every shard needs all of it, or it is a KV head whose query heads are on several."""
    held = defaultdict(list)
    for rank in plan.ranks:
        for shard in rank.weights:
            for name in shard.names:
                held[name].append(shard.part)
    for path, layer in find_layers(model, Layer):
        for matrix in layer.matrices(path):
            parts, counts = held.pop(matrix.name), torch.zeros(matrix.outputs, matrix.inputs)
            is_repeated = matrix.split and matrix.split.units.name in ("KV heads", "key heads")
            for outputs, inputs in set(parts) if is_repeated else parts:
                counts[slice(*outputs), slice(*inputs)] += 1
            assert (counts == (1 if matrix.split else plan.layout.shards)).all(), matrix.name
    assert not held


@pytest.mark.parametrize("seed", [*range(len(FAMILIES)), *map(slow, range(len(FAMILIES), 3 * len(FAMILIES)))])
def test_any_split_of_any_model_covers_it_and_equals_it(tmp_path, seed):
    rng, family = random.Random(seed), list(FAMILIES)[seed % len(FAMILIES)]
    weight_format, shape = WEIGHT_FORMATS[seed % len(WEIGHT_FORMATS)], random_shape(rng, family)
    if weight_format.endswith("head"):
        shape.pop("tie_word_embeddings", None)
    stored = {"experts": "apart"} if family == "qwen3_vl_moe" and weight_format != "float" else {}
    oracle = write_tiny(tmp_path, family, weight_format, **stored, **shape)
    logits, ranks = split_logits(
        tmp_path,
        TOKENS,
        dtype="float32",
        kernels=rng.choice(["auto", "auto", "reference"]),
        tensor_parallel_size=rng.choice([2, 3, 5, 8]),
        pipeline_parallel_size=rng.choice([1, 1, 2]),
        enable_expert_parallel=family in MIXTURES and rng.random() < 0.5,
    )
    assert_covers_each_weight_exactly(ranks[0].plan, ranks[0].model)
    assert_close(logits, oracle(torch.tensor([TOKENS])).logits[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("weight_format", "options"),
    [("awq", {}), ("gptq-actorder", {}), ("ct-per-row", {}), ("float", {"quantization": "int8"})],
)
def test_a_split_on_the_integer_kernels_is_as_close_as_the_whole(tmp_path, weight_format, options):
    truth = write_tiny(tmp_path, "qwen2", weight_format)(torch.tensor([TOKENS])).logits[0]
    split, _ = split_logits(tmp_path, TOKENS, tensor_parallel_size=3, **options)
    assert mean_kl(split, truth) < 2 * mean_kl(Rank(tmp_path, **options).logits(TOKENS), truth)


def test_a_pipeline_changes_no_bit(tmp_path):
    write_tiny(tmp_path, "granitemoe", "awq", num_hidden_layers=5, tie_word_embeddings=True)
    staged, _ = split_logits(tmp_path, TOKENS, pipeline_parallel_size=3, threads=1)
    assert torch.equal(staged, Rank(tmp_path, threads=1).logits(TOKENS))


def test_shards_may_have_no_heads_no_width_and_no_experts(tmp_path):
    oracle = write_tiny(tmp_path, "deepseek_v2", "awq", intermediate_size=64, n_routed_experts=4)
    logits, ranks = split_logits(tmp_path, TOKENS, dtype="float32", tensor_parallel_size=5, enable_expert_parallel=True)
    empty = {name for rank in ranks for name, runs in rank.share.shard_ranges.items() if 0 in lengths(runs)}
    assert empty == {"query heads", "MLP width", "experts"}
    assert [rank.share.cache_bytes > 0 for rank in ranks] == [True, False, True, True, True]
    assert_close(logits, oracle(torch.tensor([TOKENS])).logits[0], rtol=0, atol=1e-3)


def test_more_stages_than_layers_are_refused(tmp_path):
    write_tiny(tmp_path)
    with pytest.raises(StartupError, match=r"only 2 layers.*--tensor-parallel-size"):
        plan_for(tmp_path, pipeline_parallel_size=3)
