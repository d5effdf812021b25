"""Finding NPUs, planning for their limits, and saying what cannot be done."""

import itertools
import json
import os
import re
import subprocess

import pytest

from benchmarks.cuda.lone_rank import CONFIGS
from nybble.cli.main import main
from nybble.core.errors import StartupError
from tests.cli.test_plan import planned
from tests.cuda.test_devices import devices
from tests.planning.test_memory import LLAMA_8B
from tests.support.checkpoints import write_tiny
from tests.support.server import NYBBLE
from tests.support.wheels import unpacked

NPU = "--device ascend --device-memory 64GiB"


def test_ascend_is_found_without_a_flag(npus):
    npus(2)
    for options in {}, {"device": "npu"}, {"device": "ascend"}:
        found = devices(tensor_parallel_size=2, **options)
        assert [(x.kind, x.kernels, x.gpu.index) for x in found] == [("ascend", "torch_npu", n) for n in (0, 1)]
    assert devices(device="cpu")[0].gpu is None
    npus(0)
    assert devices()[0].kind == "cpu"


@pytest.mark.parametrize(
    ("name", "kernels"), [("Ascend910B4-1", "torch_npu"), ("Ascend910_9382", "torch_npu"), ("Ascend310P3", "reference")]
)
def test_ascend_npus_without_the_operators_get_the_reference(npus, name, kernels):
    npus(name=name)
    assert devices()[0].kernels == kernels


def test_ascend_numbers_the_visible_npus_from_0(npus, monkeypatch):
    npus(8)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2,5,7")
    gpus = [each.gpu for each in devices(tensor_parallel_size=2, device_ids="2,0")]
    assert [(gpu.index, gpu.identity) for gpu in gpus] == [(2, "7"), (0, "2")]


@pytest.mark.parametrize(
    ("visible", "options", "words"),
    [
        *((each, {}, "rising order") for each in ("1,0", "0, 1", "0,0", "all", "0,", "-1")),
        ("", {"device": "ascend"}, "finds no NPU.*npu-smi"),
        ("9", {"device": "npu"}, "finds no NPU"),
        ("0,1", {"tensor_parallel_size": 4}, "4 ranks need a device each.* has 2.*ASCEND_RT_VISIBLE_DEVICES"),
    ],
)
def test_ascend_refusals(npus, monkeypatch, visible, options, words):
    npus(4)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    with pytest.raises(StartupError, match=words):
        devices(**options)


def test_ascend_refuses_an_old_torch_npu(npus):
    npus().__version__ = "2.9.0.post6"
    with pytest.raises(StartupError, match=r"2\.9\.0\.post6 is too old.*2\.10"):
        devices()


@pytest.mark.parametrize("has_torch_npu", [False, True])
def test_ascend_without_torch_npu_or_its_toolkit_gets_one_message(tmp_path, has_torch_npu):
    write_tiny(tmp_path)
    flags, env = ([], {"PYTHONPATH": str(unpacked("torch-npu"))}) if has_torch_npu else (["--device", "npu"], {})
    env = {name: value for name, value in (os.environ | env).items() if name != "TORCH_DEVICE_BACKEND_AUTOLOAD"}
    command = [*NYBBLE, "serve", tmp_path, "--port", "0", *flags]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch(r"error: Ascend NPUs need torch_npu, .*Install CANN .*\n", result.stderr), result.stderr


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({}, "--block-size 64", "Blocks hold 128 tokens.*whatever --block-size"),
        ({}, "", "has not run on an NPU"),
        ({}, "--dtype float32", "no float32"),
        ({"max_position_embeddings": 10**6, "num_hidden_layers": 2}, "", "cut to 262,144 tokens"),
        ({"head_dim": 64}, "", "makes it 2 times as large"),
        ({"head_dim": 640}, "", "heads of up to 512 values.*reference operation"),
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "", "no soft cap.*reference operation"),
        ({"intermediate_size": 256}, "-q int4 -tp 4", "one group wide"),
        ({"intermediate_size": 66560}, "-q int4", "up to 65,535 inputs.*rounded to 16-bit floats"),
        ("Qwen2.5-VL-7B-Instruct-AWQ", "-tp 4", "padded from 80 to 128"),
        ("DeepSeek-R1", "-tp 8 -pp 4", "no FP8"),
        ("DeepSeek-R1", "-tp 16 -q int8", "experts run one at a time"),
    ],
)
def test_ascend_plans_say_what_is_adapted(tmp_path, capsys, config, flags, words):
    if isinstance(config, dict):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | config))
    plan = planned(capsys, tmp_path if isinstance(config, dict) else CONFIGS / config, f"{NPU} {flags}")
    assert [note for note in plan["notes"] if re.search(words, note)]


def test_ascend_plans_count_fp8_as_16_bits(capsys):
    plan = planned(capsys, CONFIGS / "DeepSeek-R1", f"{NPU} -tp 8 -pp 4 --max-model-len 8k")
    assert sum(rank["weight_bytes"] for rank in plan["ranks"]) == pytest.approx(2 * 671e9, rel=0.02)


def test_ascend_plans_keep_a_cache_within_what_the_operators_index(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": 1}))
    assert planned(capsys, tmp_path, NPU)["cache_tokens"] == 2**31 // (8 * 128) - 128
    assert main(["plan", str(tmp_path), *NPU.split(), "--max-model-len", "300k"]) == 1
    assert "up to 262,144 tokens" in capsys.readouterr().err


@pytest.mark.slow
def test_ascend_report_tries_every_operator_and_goes_on_past_failures(npus, capsys, monkeypatch):
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    vendor = npus()
    assert main(["check-kernels"]) == 0
    report = capsys.readouterr().out
    assert "CANN 9.1.0; NPUs: Ascend910B2" in report and "All agree" in report
    assert set(vendor.calls) == operators_that_the_back_end_names()

    def refuse(*_, **__):
        raise RuntimeError("call aclnnGroupedMatmulV5 failed,\ndetail: EZ1001")

    vendor.npu_grouped_matmul, vendor.npu_rotary_mul = refuse, lambda x, *_: x
    swiglu, turns = vendor.npu_swiglu, itertools.cycle([1, 1.01])
    vendor.npu_swiglu = lambda *arguments: swiglu(*arguments).nan_to_num() * next(turns)
    assert main(["check-kernels", "--device", "npu"]) == 1
    report = capsys.readouterr().out
    assert re.search(r"NaN through a layer .* FAILED", report)
    assert re.search(r"Activation: silu .* FAILED Its bits differ from run to run", report)
    assert re.search(r"Experts: floats.* FAILED RuntimeError: call aclnnGroupedMatmulV5 failed, detail: EZ1001", report)
    assert re.search(r"Vision attention: heads of 80 .* FAILED\n", report) and re.search(r"Sampling .* ok\n", report)


def operators_that_the_back_end_names():
    folder = CONFIGS.parents[1] / "src/nybble/backends/ascend"
    return {name for file in folder.glob("*.py") for name in re.findall(r"\.(npu_\w+)\(", file.read_text())}
