"""Checkpoints packed by the formats' own makers, with known answers. They are not part of this repository."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import serving

FIXTURES = Path(__file__).parents[3] / "shared" / "fixtures"
TEXT = ["qwen2-awq", "llama-gptq-actorder"]
MIXTURES = ["deepseek_v3-awq", "deepseek_v3-fp8", "qwen3_moe-w4a16"]
VISION = ["qwen2_vl-bf16", "qwen2_5_vl-awq", "qwen3_vl-bf16"]


@pytest.mark.skipif(not FIXTURES.is_dir(), reason="the fixtures are absent")
@pytest.mark.parametrize(
    ("name", "flags", "tolerance"),
    [
        *((name, "--dtype float32", "0.002") for name in TEXT + VISION + MIXTURES),
        *((name, "--dtype float32 --max-num-batched-tokens 7", "0.002") for name in VISION),
        *((name, "--dtype auto", "0.4") for name in TEXT + VISION),
        *((name, "--dtype auto", "1.5") for name in MIXTURES),
        ("deepseek_v3-awq", "--trust-remote-code --max-model-len 8192 --quantization moe_wna16 --dtype float16", "1.5"),
    ],
)
def test_known_answers(name, flags, tolerance):
    with serving(FIXTURES / name, *flags.split()) as server:
        command = [sys.executable, FIXTURES / "check", server.url, FIXTURES / name, "--tolerance", tolerance]
        finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
