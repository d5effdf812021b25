"""Ranks as real processes, each with a GPU. Where there are no real ones, Gloo stands in for NCCL."""

import os
import subprocess
from contextlib import closing

import pytest
import torch

from nybble.checkpoint.files import locate
from nybble.core.settings import Settings
from nybble.executor.multiprocess import MultiprocessEngine
from tests.cuda.test_engine import FEWEST_LAYERS, SMALL, assert_right_tokens
from tests.support.checkpoints import write_tiny


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"tensor_parallel_size": 2}),
        ("qwen2", {"pipeline_parallel_size": 2}),
        ("deepseek_v3", {"tensor_parallel_size": 3, "enable_expert_parallel": True}),
    ],
)
def test_cuda_splits_answer_as_transformers_does(tmp_path, monkeypatch, family, options):
    oracle = write_tiny(tmp_path, family, "awq", vocab_size=385, **FEWEST_LAYERS.get(family, {}))
    settings = Settings(model=str(tmp_path), dtype="float32", **SMALL, **options)
    if not torch.cuda.device_count():
        from tests.support.cuda.interpreted_gpu import environment

        for name, value in environment(*[90] * settings.layout.ranks).items():
            monkeypatch.setenv(name, value)
    elif torch.cuda.device_count() < settings.layout.ranks:
        pytest.skip("too few GPUs")
    with closing(MultiprocessEngine(settings, locate(str(tmp_path)))) as ranks:
        assert [each.device.gpu.index for each in ranks.ready.plan.ranks] == list(range(settings.layout.ranks))
        assert_right_tokens(ranks, oracle, 1e-3)


@pytest.mark.slow
def test_cuda_ranks_on_ray_fill_one_node_and_see_each_others_gpus(interpreted, tmp_path, tmp_path_factory):
    from tests.executor.test_ray_launcher import ON_RAY, ranks_by_node
    from tests.support.cuda.interpreted_gpu import environment
    from tests.support.ray_cluster import two_nodes
    from tests.support.server import NYBBLE, serving

    write_tiny(tmp_path, num_hidden_layers=1)
    write_tiny(experts := tmp_path_factory.mktemp("experts"), "mixtral")
    with two_nodes(gpus=2, **environment(80, 75)) as env:
        command = [*NYBBLE, "serve", tmp_path, *ON_RAY, "--port", "0", "-tp", "5"]
        refusal = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert "5 ranks need a device each, and the Ray cluster has 4 free" in refusal.stderr
        command = [*NYBBLE, "serve", experts, *ON_RAY, "--port", "0", "-tp", "2"]
        refusal = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert "joins the sm_80 on" in refusal.stderr and "Traceback" not in refusal.stderr
        with serving(tmp_path, *ON_RAY, "-tp", 2, env=env) as server:
            [ranks] = ranks_by_node()
            assert [rank.environ()["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["0,1"] * 2
            assert server.post("/v1/completions", {"prompt": [1]}).status_code == 200
            assert "GPU 1 (sm_75)" in server.log and "has not yet run on a real GPU" in server.log
