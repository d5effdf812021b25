"""Real models start and serve on the meta device, where the stand-in still holds each call to its contract."""

import pytest

from benchmarks.cuda.lone_rank import LoneRank
from nybble.backends.ascend import driver
from nybble.runner import model_runner, self_check
from tests.support.ascend.stand_in import strict_aten
from tests.support.rehearsal import MetaMemory, serve_within_the_plan, shallow

ANY_MODEL = {"npu_fused_infer_attention_score", "npu_rotary_mul", "npu_rms_norm", "npu_add_rms_norm", "npu_swiglu"}
CASE_A = {"tensor_parallel_size": 4, "max_num_seqs": 32, "block_size": 64, "enforce_eager": True}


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
def test_ascend_calls_meet_their_contracts_at_real_shapes(npus, tmp_path, monkeypatch, name, options, operators):
    vendor = npus(free_bytes=61 * 2**30)
    monkeypatch.setattr(driver, "open_memory", lambda gpu: MetaMemory())
    monkeypatch.setattr(self_check, "compare", lambda *_: None)
    monkeypatch.setattr(self_check, "is_repeatable", lambda run: True)
    monkeypatch.setattr(model_runner.logger, "exception", pytest.fail)
    rank = LoneRank(shallow(name, tmp_path), "ascend", **options)
    vendor.calls.clear()
    with strict_aten():
        print(f"Steps took {serve_within_the_plan(rank):.0%} of their planned memory.")
    assert set(vendor.calls) >= ANY_MODEL | operators
