"""Same request, same bits: on the CPU kernels, nothing around a request changes its logits."""

import random

import pytest
from msgspec.structs import replace

from nybble.backends.host import instruction_sets
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start
from tests.support.marks import slow

MODELS = {
    "4-bit": ("qwen2", "awq", {}, {}),
    "8-bit, windowed": ("mistral", "float", {"sliding_window": 70}, {"quantization": "int8", "dtype": "bfloat16"}),
    "float": ("qwen3", "float", {}, {}),
    "experts": ("qwen2_moe", "gptq-actorder", {}, {}),
    "experts in FP8": ("granitemoe", "fp8", {}, {}),
    "delta rule": ("qwen3_5_text", "awq", {}, {}),
    "Mamba-2": ("nemotron_h", "float", {}, {"quantization": "int4"}),
    "sparse attention": ("glm_moe_dsa", "float", {}, {}),
    "exact": ("llama", "gptq-actorder", {}, {"dtype": "float32"}),
}
CASES = [(name, kernels) for name in MODELS for kernels in instruction_sets()[:1]]
CASES += [slow((name, kernels)) for name in MODELS for kernels in instruction_sets()[1:]]


def traffic():
    chance = random.Random(0)
    shared = chance.choices(range(2500), k=270)
    prompts = [shared[:keep] + chance.choices(range(2500), k=n) for keep, n in [(270, 9), (100, 3), (0, 1), (0, 40)]]
    styles = [
        {"logprobs": 2500, "max_tokens": 3},  # Every logit.
        {"logprobs": 2, "prompt_logprobs": 1, "temperature": 1.0, "top_p": 0.9},
        {"repetition_penalty": 1.3},  # This and the next use the head's shortlist.
        {"temperature": 1.5, "top_k": 20, "frequency_penalty": 0.5},
    ]
    cases = [(prompt, {"max_tokens": 60} | style) for prompt in prompts for style in styles]
    return [request(n, prompt, seed=n, **style) for n, (prompt, style) in enumerate(cases)]


@pytest.fixture(scope="module", params=CASES, ids=str)
def case(request, tmp_path_factory):
    (family, weight_format, config, options), kernels = MODELS[request.param[0]], request.param[1]
    folder = tmp_path_factory.mktemp("model")
    write_tiny(folder, family, weight_format, vocab_size=2500, **config)

    def engine(**more):
        return start(folder, kernels=kernels, **options, **more)

    plain = engine(enable_prefix_caching=False, enforce_eager=True, threads=1, speculative_config={"method": "none"})
    alone = [run(plain, [each])[0][0] for each in traffic()]
    assert all(answer.token_ids and not answer.fault for answer in alone)
    return engine, alone


def test_in_a_crowd_and_from_a_warm_cache(case):
    engine, alone = case[0](), case[1]
    assert run(engine, traffic())[0] == alone
    warm, _ = run(engine, traffic())
    assert warm == alone
    assert warm[0].cached_tokens in (256, 272)  # The snapshot of a recurrent state is a block earlier.


def test_in_other_chunks_and_blocks(case):
    engine, alone = case
    assert run(engine(max_num_batched_tokens=13, block_size=7, threads=3), traffic())[0] == alone


def test_preempted(case):
    engine, alone = case
    answers, load = run(engine(num_gpu_blocks_override=22), traffic())
    assert load.preemptions > 0
    assert answers == alone


def test_resumed_in_another_engine(case):
    engine, alone = case
    resumed = [replace(each, output=answer.token_ids[:2]) for each, answer in zip(traffic(), alone, strict=True)]
    assert [answer.token_ids for answer in run(engine(), resumed)[0]] == [answer.token_ids[2:] for answer in alone]
