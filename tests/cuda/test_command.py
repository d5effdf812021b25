"""The command that is run where there is a GPU, at toy sizes, on a machine that has only what the engine needs."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from benchmarks.cuda.figures import read_figures

ROOT = Path(__file__).parents[2]
ABSENT = "av fastapi openai prometheus_client pydantic ray starlette uvicorn nybble.backends.cpu._processor"
pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the command would run itself")


def run(*arguments, gpus=(90,), **variables):
    from tests.support.cuda.interpreted_gpu import environment

    env = os.environ | (environment(*gpus) if gpus else {}) | {"NYBBLE_TEST_ABSENT": ABSENT} | variables
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], cwd=ROOT, env=env, capture_output=True, text=True
    )


@pytest.mark.slow
def test_cuda_command_tests_measures_and_writes_a_table(tmp_path):
    """Of its tests, all are collected and few are run."""
    output, few = tmp_path / "results", "--deselect=tests/backends --deselect=tests/cuda/test_offsets.py::test_cuda_wr"
    others = {path.name for path in (ROOT / "tests/cuda").glob("test_*.py")} - {"test_devices.py", "test_offsets.py"}
    for name in *others, "test_devices.py::test_cuda_driver":
        few += f" --deselect=tests/cuda/{name}"
    result = run(
        "benchmarks.cuda", "--small", "--output", output, "--only", "tests", "kernels", "r1", PYTEST_ADDOPTS=few
    )
    assert result.returncode == 0, result.stdout + result.stderr
    with tarfile.open(f"{output}.tar.gz") as archive:
        table = archive.extractfile("./table.md").read().decode()
    assert table.count("| passed |") == 2
    figures = [figure for log in output.glob("*.log") for figure in read_figures(log.read_text())]
    assert len(figures) > 20 and all(f"| {each.work} |" in table and each.work in result.stdout for each in figures)


@pytest.mark.slow
def test_cuda_command_reports_a_stage_that_runs_out_of_time(tmp_path):
    result = run("benchmarks.cuda", "--small", "--output", tmp_path, "--only", "7b", "--seconds", 0)
    assert result.returncode == 1
    assert "| 7b | ran out of time | FAILED |" in (tmp_path / "table.md").read_text()


@pytest.mark.slow
def test_cuda_command_without_a_gpu_says_so(tmp_path):
    result = run("benchmarks.cuda", "--output", tmp_path, gpus=())
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("error: --device cuda")


@pytest.mark.slow
def test_cuda_sweep_tries_other_tiles():
    result = run("benchmarks.cuda.sweep", "--small", "7B qkv, 1", "Decode attention, 1 x 256")
    assert result.stdout.count("µs with Tile(") == 2, result.stderr
