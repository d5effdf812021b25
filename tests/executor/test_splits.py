"""Ranks as real processes, joined by Gloo, against transformers."""

import signal

import psutil
import pytest
import torch
from torch.testing import assert_close

from nybble import LLM, EngineError, SamplingParams
from tests.runner.test_faults import poison
from tests.support.checkpoints import write_tiny
from tests.support.engines import process_of, request
from tests.support.families import VISION
from tests.support.marks import slow
from tests.support.vision import VisionOracle, noise, user

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
SCORED = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0)
PROMPTS = [list(range(20, 20 + length)) for length in (90, 1, 33, 7, 50)]
IMAGES = [noise(250, 200), noise(90, 130, 1)]


def split(folder, tp=1, pp=1, dp=1, **options):
    sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "data_parallel_size": dp}
    return LLM(folder, dtype="float32", **{"max_num_batched_tokens": 48} | sizes | options)


def assert_scores(result, logprobs):
    """`logprobs` are the oracle's, for the prompt and the output together."""
    [output], prompt = result.outputs, result.prompt_token_ids
    tokens = (prompt + output.token_ids)[1:]
    scores = (result.prompt_logprobs or [None])[1:] + output.logprobs
    found = [each[token].logprob for each, token in zip(scores, tokens[-len(scores) :], strict=True)]
    assert_close(torch.tensor(found), logprobs[range(len(tokens)), tokens][-len(found) :], rtol=0, atol=1e-3)
    assert output.token_ids == logprobs[len(prompt) - 1 : -1].argmax(1).tolist()


def assert_answers_as(llm, model, folder):
    for result in llm.generate(PROMPTS, [SCORED, GREEDY, SCORED, GREEDY, GREEDY]):
        tokens = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids])
        assert_scores(result, model(tokens).logits[0].log_softmax(1))
    if (folder / "preprocessor_config.json").exists():
        oracle, chats = VisionOracle(folder, model), [[user("Hello", *IMAGES)], [user(IMAGES[1], "What is")]]
        for result, chat, images in zip(llm.chat(chats, GREEDY), chats, [IMAGES, IMAGES[1:]], strict=True):
            assert_scores(result, oracle.logprobs(oracle.inputs(chat, images), result.outputs[0].token_ids))


@pytest.mark.parametrize(
    ("family", "weight_format", "options"),
    [
        ("qwen3_vl", "awq", {"pp": 3}),  # Deepstack features cross the first border.
        ("deepseek_v3", "gptq-actorder", {"tp": 2, "pp": 2, "enable_expert_parallel": True}),
        slow("qwen3_vl_moe", "float", {"tp": 2, "pp": 2, "dp": 2, "enable_expert_parallel": True}),
        slow("qwen2", "gptq-head", {"tp": 5, "enforce_eager": True}),
        slow("llama", "ct-actorder", {"tp": 2, "kernels": "reference", "block_size": 4, "num_gpu_blocks_override": 26}),
        # Every family is split among threads in tests/models. Here are the kinds of block, and each vision encoder.
        slow("qwen2_moe", "float", {"tp": 3}),
        slow("gemma3", "awq", {"tp": 2, "pp": 2}),  # The later stage's attention sees ahead in an image too.
        *(slow(family, "awq", {"tp": 3}) for family in VISION if family != "qwen3_vl"),
    ],
)
def test_a_split_answers_as_transformers_does(tmp_path, family, weight_format, options):
    model = write_tiny(tmp_path, family, weight_format)
    before = set(psutil.Process().children())
    with split(tmp_path, **options) as llm:
        assert_answers_as(llm, model, tmp_path)
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_shards_with_shortlists_give_the_tokens_of_their_whole_heads_alone_or_together(tmp_path):
    write_tiny(tmp_path, "qwen2", "awq", vocab_size=2501)
    styles = [{"temperature": 0}, {"top_k": 20}, {"top_p": 0.9}, {}, {"repetition_penalty": 1.2}]
    asked = [SamplingParams(max_tokens=12, seed=1, logprobs=each, **style) for each in (None, 0) for style in styles]
    with LLM(tmp_path, tensor_parallel_size=3, max_num_batched_tokens=48) as llm:
        together = [result.outputs[0] for result in llm.generate(PROMPTS * 2, asked)]
        [alone] = llm.generate(PROMPTS[-1:], asked[-1])[0].outputs
    assert [each.token_ids for each in together[:5]] == [each.token_ids for each in together[5:]]
    assert alone == together[-1]


@pytest.fixture(scope="module")
def two_shards(tmp_path_factory):
    """The second shard's embedding of the token 250 is NaN."""
    model = write_tiny(folder := tmp_path_factory.mktemp("two_shards"), max_position_embeddings=4096)
    poison(folder, "model.embed_tokens.weight", 250)
    with split(folder, tp=2, max_num_batched_tokens=2100) as llm:
        yield llm, model


def test_steps_too_large_for_a_one_shot_all_reduce_are_summed_too(two_shards):
    llm, model = two_shards
    [result] = llm.generate([n % 200 for n in range(2100)], GREEDY)
    tokens = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids])
    assert_scores(result, model(tokens).logits[0].log_softmax(1))


def test_a_request_that_fails_on_one_shard_fails_alone(two_shards):
    llm, _ = two_shards
    [before] = llm.generate(PROMPTS[3], GREEDY)
    with pytest.raises(EngineError, match="not finite"):
        llm.generate([PROMPTS[0], [5, 250, 5]], GREEDY)
    assert llm.generate(PROMPTS[3], GREEDY)[0].outputs == before.outputs


def test_workers_on_one_host_use_only_loopback(two_shards):
    engine = two_shards[0]._engine
    assert {each.laddr.ip for rank in range(2) for each in process_of(engine, rank).net_connections()} == {"127.0.0.1"}


def test_a_worker_that_dies_in_a_step_is_named_and_not_those_that_it_let_down(two_shards, caplog):
    engine = two_shards[0]._engine
    engine.send([request(10**6, [1, 2], max_tokens=2000, allowed_token_ids=[1, 2])])
    while not engine.step().outputs:
        pass
    process_of(engine, 1).send_signal(signal.SIGSEGV)
    while not engine.step().stats.restarts:
        pass
    engine.reset()
    assert caplog.messages[0].startswith("Rank 1 was ended by a signal (Segmentation fault")
