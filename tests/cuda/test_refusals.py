"""GPUs that cannot be used, alone or together, as each command meets them."""

import json
import os
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from nybble import LLM
from nybble.backends import host
from nybble.backends.cuda import driver
from nybble.cli.main import main
from nybble.core.devices import Gpu
from nybble.core.errors import StartupError
from nybble.core.settings import Settings
from nybble.planning.devices import assign_devices, detect_host
from nybble.planning.inventory import take_inventory
from nybble.planning.planner import make_plan
from nybble.quantize.job import quantize
from nybble.quantize.recipe import Recipe
from tests.support.checkpoints import write_tiny
from tests.support.server import NYBBLE

CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
UNUSABLE = {
    "ROCm": ({"MI250X": 90}, ["gfx90a"], "AMD's ROCm.*--device cpu"),
    "Volta": ({"V100": 70}, CUDA_13, r"V100 \(compute capability 7\.0\) is too old.*--device cpu"),
    "Volta with code": ({"V100": 70}, CUDA_12_6, "V100.* is too old.*--device cpu"),
    "no code": ({"RTX 5090": 120}, CUDA_12_6, "RTX 5090.* no code for it. Install a build.*--device cpu"),
}


@pytest.fixture
def pytorch_finds(monkeypatch):
    """Only PyTorch's answers are replaced, so the driver is the real one. Opening a GPU would fail."""

    def answer(capabilities, targets):
        found = [
            SimpleNamespace(name=name, uuid=name, major=each // 10, minor=each % 10, multi_processor_count=80)
            for name, each in capabilities.items()
        ]
        monkeypatch.setattr(torch.version, "hip", "7.0" if "gfx90a" in targets else None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
        monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)

    return answer


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in ("llama", "mixtral")}
    for family, folder in folders.items():
        write_tiny(folder, family)
    return folders


@pytest.mark.parametrize("case", UNUSABLE)
def test_cuda_refuses_an_unusable_gpu_everywhere_and_leaves_the_cpu(pytorch_finds, models, tmp_path, capsys, case):
    *answers, words = UNUSABLE[case]
    pytorch_finds(*answers)
    model = str(models["llama"])
    for command in ["plan", model], ["check-kernels"]:
        assert main(command) == 1
        assert re.search(f"^error: .*{words}", capsys.readouterr().err, re.MULTILINE), command
    assert main(["check-env"]) == 0
    assert re.search(words, capsys.readouterr().out)
    with pytest.raises(StartupError, match=words):
        LLM(model)
    with pytest.raises(StartupError, match=words):
        quantize(Settings(model=model), tmp_path / "out", Recipe(group_size=32), overwrite=False)
    with LLM(model, device="cpu", max_model_len=32, max_num_batched_tokens=32, num_gpu_blocks_override=4) as llm:
        assert llm.generate({"prompt_token_ids": [5]}, use_tqdm=False)[0].outputs[0].token_ids


def test_cuda_takes_a_good_gpu_beside_an_unusable_one(pytorch_finds):
    pytorch_finds({"V100": 70, "H100": 90}, CUDA_13)
    settings = Settings(model="", device_ids="1")
    [device] = assign_devices(settings, [detect_host(settings)])
    assert (device.gpu.name, device.kernels) == ("H100", "triton")


@pytest.mark.parametrize(
    ("targets", "with_code", "without"),
    [
        (["sm_80"], [80, 86, 89], [75, 90]),
        (["sm_86"], [86, 89], [80]),
        (["compute_90"], [90, 100, 120], [89]),
        (["sm_100a", "compute_90a"], [90, 100], [103, 120]),
        (["compute_100f"], [100, 103], [120]),
        ([], [90], []),
    ],
)
def test_cuda_knows_which_gpus_a_build_has_code_for(pytorch_finds, targets, with_code, without):
    pytorch_finds({str(each): each for each in with_code + without}, targets)
    assert [gpu.capability for gpu in driver.visible_gpus() if gpu.has_code] == with_code


H100 = Gpu(index=0, identity="", name="H100 SXM", capability=90, multiprocessors=132, pytorch="2.13.0")
H200 = replace(H100, name="H200")
UNLIKE = [
    replace(H100, name="A100", capability=80),
    replace(H100, name="H100 PCIe", multiprocessors=114),
    replace(H100, pytorch="2.11.0"),
]


def plan_across_hosts(model, gpus, **options):
    """As on Ray, each rank reports a host of its own."""
    settings, here = Settings(model=str(model), **options), host.describe()
    hosts = [replace(here, name=f"node{rank}", gpus=[gpu]) for rank, gpu in enumerate(gpus)]
    devices = [replace(each, free_bytes=2**33) for each in assign_devices(settings, hosts)]
    return make_plan(settings, take_inventory(settings, model, from_config=True), devices)


@pytest.mark.parametrize("other", UNLIKE)
def test_cuda_refuses_unlike_gpus_only_where_they_route_the_same_tokens(models, other):
    experts, tp, pp = models["mixtral"], {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
    with pytest.raises(StartupError, match=f"H100 SXM on node0.* {other.name} on node1.*--device-ids"):
        plan_across_hosts(experts, [H100, other], **tp)
    with pytest.raises(StartupError, match=r"on node2.* on node3"):
        plan_across_hosts(experts, [H100, H100, H100, other], enable_expert_parallel=True, **tp, **pp)
    for model, gpus, options in [
        (experts, [H100, H200], tp),
        (experts, [H100, H100, other, other], tp | pp),
        (experts, [H100, other], {"data_parallel_size": 2}),
        (models["llama"], [H100, other], tp),
    ]:
        assert not plan_across_hosts(model, gpus, **options).shortfall


def test_cuda_refusals_name_the_host_and_hold_for_npus_too(models):
    with pytest.raises(StartupError, match=r"On node1: The V100"):
        plan_across_hosts(models["llama"], [H100, replace(H100, name="V100", capability=70)], tensor_parallel_size=2)
    npus = [Gpu(kind="ascend", index=0, identity="", name=name) for name in ("Ascend910B2", "Ascend910B4")]
    with pytest.raises(StartupError, match=r"Ascend910B2 on node0.*Ascend910B4 on node1"):
        plan_across_hosts(models["mixtral"], npus, tensor_parallel_size=2)


def test_cuda_refuses_heads_that_no_tile_holds(models, tmp_path):
    def plan(head_dim, **options):
        config = json.loads((models["llama"] / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": head_dim}))
        return plan_across_hosts(tmp_path, [H100], **options)

    with pytest.raises(
        StartupError, match=r"heads of up to 512 values, and this model's have 528.*--kernels reference"
    ):
        plan(528)
    assert not plan(512).shortfall and not plan(528, kernels="reference").shortfall


@pytest.mark.slow
def test_cuda_server_refuses_a_volta_with_one_message(interpreted, models):
    from tests.support.cuda.interpreted_gpu import environment

    command = [*NYBBLE, "serve", models["llama"], "--port", "0"]
    result = subprocess.run(command, env=os.environ | environment(70), capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert len(re.findall("error: .*sm_70.* is too old", result.stderr)) == 1
