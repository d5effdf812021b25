"""Whole checkpoints packed by the formats' own makers, with known answers. They are not part of this repository.

Each is served in float32, on one split, and each format on the default kernels too.
Without them, tests/checkpoint/test_makers.py still checks each format against its maker's packer.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.marks import slow
from tests.support.server import serving

FIXTURES = Path(__file__).parents[3] / "shared" / "fixtures"
pytestmark = pytest.mark.skipif(not FIXTURES.is_dir(), reason="the fixtures are absent")


def model_of(name):
    return FIXTURES / name / "model.gguf" if "-gguf-" in name else FIXTURES / name


def assert_known_answers(server, name, tolerance):
    command = [sys.executable, FIXTURES / "check", server.url, FIXTURES / name, "--tolerance", str(tolerance)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen2_vl-bf16", "--max-num-batched-tokens 7"),
        slow("qwen2-awq", "-tp 2"),  # Inside a group of o_proj.
        slow("llama-gptq-actorder", "-tp 5"),
        slow("qwen2_5_vl-awq", "-tp 3 --max-num-batched-tokens 7"),
        slow("qwen3_vl-bf16", "-pp 3 --max-num-batched-tokens 7"),
        slow("qwen3_moe-w4a16", "-tp 3 -ep"),
        slow("deepseek_v3-fp8", "-tp 3"),
        slow("deepseek_v3-awq", "-tp 2 -pp 2 -dp 2 -ep"),
        slow("qwen3-gguf-q4_k_m", ""),
        slow("llama-gguf-iq4_xs", "-tp 3"),
        slow("qwen3_moe-gguf-q5_k_m", ""),
        slow("qwen3_5-gguf-q4_k_m", "-tp 3"),
    ],
)
def test_float32_gives_the_known_answers(name, flags):
    with serving(model_of(name), "--dtype", "float32", *flags.split()) as server:
        assert_known_answers(server, name, 0.002)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("llama-gptq-actorder", 0.4),
        ("qwen3_vl-bf16", 0.4),
        ("deepseek_v3-fp8", 1.5),
        ("qwen3_moe-w4a16", 1.5),
        ("qwen3-gguf-q4_k_m", 0.4),
        ("qwen3_5-gguf-q4_k_m", 0.7),  # As llama.cpp. Rounded inputs move its linear queries and keys the most.
    ],
)
def test_the_default_kernels_come_near_them(name, tolerance):
    """test_cases.py serves the AWQ ones so. Rounding may flip a router's choice, hence the wider tolerance."""
    with serving(model_of(name)) as server:
        assert_known_answers(server, name, tolerance)
