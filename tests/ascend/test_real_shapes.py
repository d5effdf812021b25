"""Real models start and serve on the meta device, where the stand-in still holds each call to its contract."""

import json

import pytest

from benchmarks.cuda.lone_rank import LoneRank
from nybble.backends.ascend import driver
from nybble.core.messages import Request, Sampling
from nybble.runner import model_runner, self_check
from tests.support.ascend.stand_in import strict_aten
from tests.support.rehearsal import MetaMemory, NoCrossing, Peak, serve_within_the_plan, shallow

ANY_MODEL = {"npu_fused_infer_attention_score", "npu_rotary_mul", "npu_rms_norm", "npu_add_rms_norm", "npu_swiglu"}
CASE_A = {"tensor_parallel_size": 4, "max_num_seqs": 32, "block_size": 64, "enforce_eager": True}


@pytest.fixture
def vendor(npus, monkeypatch):
    vendor = npus(free_bytes=61 * 2**30)
    monkeypatch.setattr(driver, "open_memory", lambda gpu: MetaMemory())
    monkeypatch.setattr(self_check, "compare", lambda *_, **__: None)
    monkeypatch.setattr(self_check, "is_repeatable", lambda run: True)
    monkeypatch.setattr(model_runner.logger, "exception", pytest.fail)
    return vendor


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "operators"),
    [
        pytest.param("Qwen2.5-VL-7B-Instruct-AWQ", CASE_A, {"npu_weight_quant_batchmatmul"}, id="case A"),
        pytest.param("Qwen2-VL-72B-Instruct", {"tensor_parallel_size": 4}, {"npu_scatter_pa_kv_cache"}, id="case B"),
        pytest.param(
            "DeepSeek-R1-AWQ",
            {"tensor_parallel_size": 8, "max_model_len": 8192, "enable_lora": True},
            {"npu_grouped_matmul", "npu_scatter_nd_update_"},
        ),
        pytest.param("Qwen3.5-27B-AWQ", {"tensor_parallel_size": 4}, {"npu_scatter_nd_update_"}),
    ],
)
def test_ascend_calls_meet_their_contracts_at_real_shapes(vendor, tmp_path, name, options, operators):
    rank = LoneRank(shallow(name, tmp_path), "ascend", **options)
    vendor.calls.clear()
    with strict_aten():
        print(f"Steps took {serve_within_the_plan(rank):.0%} of their planned memory.")
    assert set(vendor.calls) >= ANY_MODEL | operators


@pytest.mark.slow
def test_ascend_plans_for_the_scores_of_a_model_with_a_soft_cap(vendor, tmp_path):
    """The other sizes are small, so that they leave no room in which the scores could hide."""
    config = {"model_type": "gemma2", "num_hidden_layers": 1, "vocab_size": 256, "max_position_embeddings": 4096}
    config |= {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 128, "attn_logit_softcapping": 50.0}))
    rank = LoneRank(tmp_path, "ascend", max_num_batched_tokens=4096, max_num_seqs=2)
    with NoCrossing(), Peak() as peak:
        rank.engine.accept(Request(id=0, prompt=[1] * 4090, sampling=Sampling(max_tokens=1)))
        assert not any(output.fault for output in rank.engine.step().outputs)
    assert rank.plan.ranks[0].step_bytes / 2 < peak.most <= rank.plan.ranks[0].step_bytes
