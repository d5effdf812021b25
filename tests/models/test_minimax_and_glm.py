"""What MiniMax-M2 and GLM-4.5 add to the tests that every family gets."""

import pytest
import torch

from nybble.core.errors import StartupError
from nybble.models.families import build_model
from tests.models.test_mixtures import edit
from tests.models.test_scaled_formats import check
from tests.support.checkpoints import write_tiny
from tests.support.ranks import plan_for


def test_a_norm_over_all_heads_counts_each_head_once_however_they_are_split(tmp_path):
    """Of three shards, two repeat one of the KV heads. Of five, one has no heads."""
    oracle = write_tiny(tmp_path, "minimax_m2", "fp8", num_hidden_layers=1)
    check(tmp_path, oracle, *({"tensor_parallel_size": shards} for shards in (2, 3, 5)))


@pytest.mark.parametrize(
    ("family", "key"), [("glm4_moe", "num_nextn_predict_layers"), ("minimax_m2", "num_mtp_modules")]
)
def test_layers_that_predict_further_tokens_are_passed_over(tmp_path, family, key):
    write_tiny(tmp_path, family, num_hidden_layers=1, **{key: 2})
    edit(tmp_path, lambda _: {f"model.layers.{layer}.enorm.weight": torch.ones(128) for layer in (1, 2)})
    plan_for(tmp_path)
    with pytest.raises(StartupError, match=r"no place for tensor model\.layers\.2\.enorm"):
        plan_for(tmp_path, hf_overrides={key: 1})


@pytest.mark.parametrize(
    "config",
    [
        {"qk_norm_type": "per_head"},
        {"use_qk_norm": False},
        {"attn_type_list": [1, 0]},
        {"scoring_func": "softmax"},
        {"shared_intermediate_size": 64},
        {"rotary_dim": 64, "partial_rotary_factor": 0.25},
    ],
    ids=str,
)
def test_what_only_minimaxs_own_code_would_do_is_refused(config):
    with pytest.raises(StartupError, match=next(iter(config))):
        build_model({"model_type": "minimax_m2"} | config)
