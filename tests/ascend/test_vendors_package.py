"""The server on the vendor's real `torch_npu`, with HCCL's groups and tensors on `npu`. No kernel computes anything."""

import platform
import re
import sys

import pytest
import torch

from tests.support.ascend.hollow_toolkit import build
from tests.support.checkpoints import write_tiny
from tests.support.server import serving
from tests.support.vision import noise, user

FITS = (platform.machine(), sys.version_info[:2], torch.__version__) == ("x86_64", (3, 11), "2.13.0+cpu")
HARMLESS = "32 padding size|internal format"
CONFIGS = {
    "deepseek_v3": {"moe_intermediate_size": 128},  # Whole groups, or the host would need the experts' counts.
    "qwen3_5_text": {"head_dim": 256},
}


@pytest.mark.slow
@pytest.mark.skipif(not FITS, reason="the vendor's wheel is for Python 3.11 and the CPU build of PyTorch 2.13.0")
@pytest.mark.parametrize(
    ("family", "weight_format", "flags", "images"),
    [
        ("qwen2_5_vl", "awq", "-tp 2 -pp 2", [noise(90, 90)]),
        ("deepseek_v3", "awq", "-tp 2 -ep", []),
        ("qwen3_5_text", "ct-mixture", "-tp 2", []),  # With W8A8, and a quantized embedding.
    ],
)
def test_ascend_calls_pass_the_vendors_wrappers_and_none_leaves_the_npu(tmp_path, family, weight_format, flags, images):
    write_tiny(tmp_path / "model", family, weight_format, **CONFIGS.get(family, {}))
    body = {"messages": [user("Count " * 40, *images)], "max_tokens": 2, "ignore_eos": True, "logit_bias": {"5": 1}}
    body |= {"logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1, "top_p": 0.9, "min_tokens": 1}
    (tmp_path / "ranks.json").write_text("{}")
    env = build(tmp_path) | {"RANK_TABLE_FILE": str(tmp_path / "ranks.json"), "HCCL_CONNECT_TIMEOUT": "300"}
    with serving(tmp_path / "model", *flags.split(), "--max-num-batched-tokens", 32, env=env) as server:
        assert server.post("/v1/chat/completions", body).json()["usage"]["completion_tokens"] == 2
        assert "NPU 1 (Ascend910B2)" in server.log and "Traceback" not in server.log
        # It warns of an operation that falls back to the host or to the NPU's small processor, or is compiled.
        assert [each for each in re.findall("Warning.*", server.log) if not re.search(HARMLESS, each)] == []
