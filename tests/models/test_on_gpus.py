"""Every family on the back ends of GPUs. tests/cuda and tests/ascend look more closely at a few of them."""

import pytest
import torch

from nybble.runner.model_runner import ModelRunner
from tests.support.adapters import token_logprobs
from tests.support.ascend.stand_in import strict_aten
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start
from tests.support.families import FAMILIES

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("family", FAMILIES)]
SMALL = {"max_model_len": 128, "num_gpu_blocks_override": 16, "max_num_batched_tokens": 16, "max_num_seqs": 1}
LAYERS_ARE_ALIKE = "llama", "mistral", "phi3", "qwen2", "qwen3", "mixtral", "granitemoe", "qwen2_moe", "qwen3_moe"
# In these, a recurrent state takes one token's other expert to all later tokens, and so to the median.
KEEP_A_WRONG_CHOICE = "qwen3_next", "nemotron_h"
PROMPT = list(range(20, 36))


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """Without a real GPU, the check is most of a start."""
    monkeypatch.setattr(ModelRunner, "check", lambda runner: None)


def errors(folder, family, **options):
    """Of each token's logprob, in the prompt and after it."""
    config = {"num_hidden_layers": 1} if family in LAYERS_ARE_ALIKE else {}
    oracle = write_tiny(folder, family, "awq", experts="apart" if family == "qwen3_vl_moe" else None, **config)
    engine = start(folder, language_model_only=True, enforce_eager=True, threads=1, **SMALL | options)
    [answer], _ = run(engine, [request(0, PROMPT, max_tokens=2, logprobs=1, prompt_logprobs=1)])
    found = torch.tensor([each.logprob for each in answer.prompt_logprobs + answer.logprobs])
    return (found - token_logprobs(oracle, PROMPT + answer.token_ids)).abs()


def test_cuda(gpu, tmp_path, family):
    assert errors(tmp_path, family, device="cuda", dtype="float32").max() < 1e-3


def test_ascend(npus, tmp_path, family):
    """The operators have only 16 bits, in which a router may choose another expert for some token."""
    dtype, most = ("float16", 0.01) if family in KEEP_A_WRONG_CHOICE else ("bfloat16", 0.06)
    npus()
    with strict_aten():
        assert errors(tmp_path, family, device="ascend", dtype=dtype).median() < most
