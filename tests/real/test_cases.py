"""The four deployments that Nybble was founded on: planned at their real size, and served as tiny twins."""

import re
import sys
from pathlib import Path

import pytest

from tests.cli.test_plan import planned
from tests.real.test_fixtures import FIXTURES, assert_known_answers, model_of
from tests.support.ascend.host import environment
from tests.support.server import running

CONFIGS = FIXTURES.parent / "checkpoints"
COMMANDS = {
    "A": """nybble serve api_server --backend turbomind --device ascend --eager-mode --server-port 12000 --tp 4
        --max-batch-size 32 --cache-max-entry-count 0.6 --cache-block-seq-len 64 --model-format awq MODEL""",
    "B": """python -m nybble.server --model MODEL --served-model-name chat --uvicorn-log-level debug --disable-log-stats
        --host 0.0.0.0 --port 8000 --trust-remote-code --gpu-memory-utilization 0.9 --tensor-parallel-size 4
        --limit-mm-per-prompt image=6""",
    "C": """python -m nybble.server --host 0.0.0.0 --port 12345 --trust-remote-code --max-model-len 8192
        --served-model-name deepseek-r1-awq --tensor-parallel-size 8 --model MODEL --quantization moe_wna16""",
    "D": """nybble serve MODEL --host 127.0.0.1 --port 8000 --max-model-len 32767 --max-num-batched-tokens 32767
        --limit-mm-per-prompt image=4 --tensor-parallel-size 2 --gpu-memory-utilization 0.90 --trust-remote-code
        --dtype float16 --quantization awq""",
}
pytestmark = pytest.mark.skipif(not FIXTURES.is_dir(), reason="the fixtures are absent")


def plan_case(capsys, case, model, more):
    flags = re.sub(r"^(nybble serve|python -m nybble.server)|(--model )?MODEL", "", COMMANDS[case])
    return planned(capsys, CONFIGS / model, f"{flags} {more}")


def assert_serves(command, twin, tolerance, env=None):
    line = re.sub(r"port \d+", "port 0", command).replace("0.0.0.0", "127.0.0.1")
    program, *words = [str(model_of(twin)) if word == "MODEL" else word for word in line.split()]
    with running([Path(sys.executable).with_name(program), *words], env) as server:
        assert_known_answers(server, twin, tolerance)
        assert "Traceback" not in server.log
        return server.log


@pytest.mark.slow
@pytest.mark.parametrize(("case", "twin", "tolerance"), [("C", "deepseek_v3-awq", 1.5), ("D", "qwen2_5_vl-awq", 0.4)])
def test_the_command_serves_its_twin_on_a_cpu(case, twin, tolerance):
    assert_serves(COMMANDS[case], twin, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "twin", "tolerance"),
    [
        pytest.param(COMMANDS["A"], "qwen2_5_vl-awq", 0.4, id="A"),
        pytest.param(COMMANDS["B"], "qwen2_vl-bf16", 0.4, id="B"),
        pytest.param("nybble serve MODEL --port 0 -tp 2 -ep", "deepseek_v3-awq", 1.5, id="deepseek_v3-awq"),
        pytest.param("nybble serve MODEL --port 0 -tp 2 --dtype float16", "qwen3-gguf-q4_k_m", 0.05, id="gguf"),
    ],
)
def test_the_command_serves_its_twin_on_ascend(command, twin, tolerance):
    log = assert_serves(command, twin, tolerance, environment(4))
    assert "Kernels: torch_npu on" in log and "has not run on an NPU" in log


@pytest.mark.parametrize(
    ("case", "model", "devices", "context"),
    [
        ("A", "Qwen2.5-VL-7B-Instruct-AWQ", "--device-memory 64GiB", 128000),
        ("B", "Qwen2-VL-72B-Instruct", "--device ascend --device-memory 64GiB", 32768),
        ("C", "DeepSeek-R1-AWQ", "--device cuda --device-memory 80GiB", 8192),
        ("D", "Qwen2.5-VL-72B-Instruct-AWQ", "--device cuda --device-memory 80GiB", 32767),
    ],
)
def test_the_real_model_fits_its_real_gpus(capsys, case, model, devices, context):
    assert plan_case(capsys, case, model, devices)["context_length"] == context


@pytest.mark.parametrize(
    ("gpus", "groups"), [(2, [116, 115]), (3, [77] * 3), (4, [58] * 3 + [57]), (8, [29] * 7 + [28])]
)
def test_231_groups(capsys, gpus, groups):
    plan = plan_case(capsys, "D", "Qwen2.5-VL-72B-Instruct-AWQ", f"--device cuda --device-memory 80GiB -tp {gpus}")
    downs = [each for rank in plan["ranks"] for each in rank["matrices"] if each["role"] == "mlp.down_proj"]
    assert plan["fits"]
    assert [(each["inputs"][1] - each["inputs"][0], each["group_size"]) for each in downs] == [
        (128 * n, 128) for n in groups
    ]


def test_r1_is_refused_on_four_gpus(capsys):
    plan = plan_case(capsys, "C", "DeepSeek-R1-AWQ", "--device cuda --device-memory 80GiB -tp 4")
    assert not plan["fits"]
    assert sum(rank["weight_bytes"] for rank in plan["ranks"]) == pytest.approx(671e9 * (4 + 32 / 64) / 8, rel=0.04)
    assert re.fullmatch("--tensor-parallel-size [678]", *plan["suggestions"])
