"""Ranks as real processes, each with a card. Where there are no real ones, Gloo stands in for NCCL."""

from contextlib import closing

import pytest
import torch

from nybble.checkpoint.files import locate
from nybble.cluster.group import RankGroup
from nybble.core.settings import Settings
from tests.cuda.test_engine import SMALL, assert_right_tokens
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
    oracle = write_tiny(tmp_path, family, "awq", vocab_size=385)
    settings = Settings(model=str(tmp_path), dtype="float32", **SMALL, **options)
    if not torch.cuda.device_count():
        from tests.support.cuda.interpreted_card import environment

        for name, value in environment(*[90] * settings.layout.ranks).items():
            monkeypatch.setenv(name, value)
    elif torch.cuda.device_count() < settings.layout.ranks:
        pytest.skip("too few cards")
    with closing(RankGroup(settings, locate(str(tmp_path)))) as ranks:
        assert [each.device.card.index for each in ranks.ready.plan.ranks] == list(range(settings.layout.ranks))
        assert_right_tokens(ranks, oracle, 1e-3)
