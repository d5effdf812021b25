"""Checkpoints packed by the formats' own makers, with known answers. They are not part of this repository."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import serving

FIXTURES = Path(__file__).parents[3] / "shared" / "fixtures"


@pytest.mark.skipif(not FIXTURES.is_dir(), reason="the fixtures are absent")
@pytest.mark.parametrize("name", ["qwen2-awq", "llama-gptq-actorder"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", "0.002"), ("auto", "0.4")])
def test_known_answers(name, dtype, tolerance):
    with serving(FIXTURES / name, "--dtype", dtype) as server:
        command = [sys.executable, FIXTURES / "check", server.url, FIXTURES / name, "--tolerance", tolerance]
        finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
