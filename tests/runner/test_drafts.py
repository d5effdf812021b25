"""Drafts change no output: real engines with them, beside the same engine without."""

import json
import shutil

import pytest
import torch

from nybble import LLM, LoRARequest, SamplingParams, StartupError, StructuredOutputsParams
from nybble.backends.host import instruction_sets
from nybble.cli.main import main
from nybble.engine.spec_decode import DraftCost
from tests.support.adapters import write_adapter
from tests.support.agent import write_agent
from tests.support.ascend.stand_in import strict_aten
from tests.support.checkpoints import write_pooling, write_tiny
from tests.support.cuda import drop_reserves
from tests.support.marks import slow
from tests.support.vision import noise, user

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels")

OFF, NGRAM = {"method": "none"}, {"method": "ngram"}
FEW = {"allowed_token_ids": [70, 71, 72]}  # So that a guess is often right, and often wrong.
ANSWER = StructuredOutputsParams(regex="(ab[cd]){9}")
STYLES = [
    {"temperature": 0},
    {"temperature": 0, "logprobs": 3, "repetition_penalty": 1.05, **FEW},
    {"temperature": 0.8, "top_k": 2, "frequency_penalty": 0.02, **FEW},
    {"temperature": 1, "top_p": 0.9, "logprobs": 0, "prompt_logprobs": 0, "bad_words": ["ee"], **FEW},
    {"temperature": 1, "stop_token_ids": [72], "min_tokens": 25, **FEW},
    {"temperature": 1, "stop": ["defd", "ddd"], "min_tokens": 15, **FEW},
    {"temperature": 1, "structured_outputs": ANSWER, "thinking_token_budget": 9, "logprobs": 1},
    {"temperature": 1, "repeat_penalty": 1.2, "repeat_last_n": 2, "logprob_token_ids": [71, 9], **FEW},
    {"temperature": 1, "repetition_detection": {"max_pattern_size": 4, "min_count": 3}, "min_tokens": 25, **FEW},
]
PROMPT = "abc abd abc abd def dde fed, and over the lazy dog <think>"


@pytest.fixture(autouse=True)
def drafts_are_cheap(monkeypatch):
    """Or a busy machine would decide what is tested."""
    monkeypatch.setattr(DraftCost, "estimate", lambda *_: 0.05)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    return folder, write_agent(folder)


def answers(llm, styles=STYLES, max_tokens=48, **options):
    params = [SamplingParams(seed=n, max_tokens=max_tokens, **style) for n, style in enumerate(styles)]
    results = llm.generate([PROMPT] * len(params), params, **options)
    return [(result.outputs, result.prompt_logprobs) for result in results]


def load(llm):
    return llm._engine.step().stats


def token_ids(found):
    return [outputs[0].token_ids for outputs, _ in found]


@pytest.fixture(scope="module")
def expected(agent):
    return answers(LLM(agent[0], speculative_config=OFF))


@pytest.mark.parametrize("options", [{}, {"block_size": 3, "num_gpu_blocks_override": 48}], ids=["roomy", "preempted"])
@pytest.mark.parametrize("method", ["default", "draft_model"])
def test_every_kind_of_request_gets_the_same_tokens_and_logprobs(agent, expected, method, options):
    config = {"model": str(agent[0]), "quantization": "int4"} if method == "draft_model" else {}
    llm = LLM(agent[0], speculative_config=config, **options)
    for number, style in enumerate(STYLES if not options else []):
        before, params = load(llm).accepted_tokens, SamplingParams(seed=number, max_tokens=48, **style)
        assert llm.generate(PROMPT, params)[0].outputs == expected[number][0]
        assert load(llm).accepted_tokens > before or config or not number, style
    assert answers(llm) == expected
    assert load(llm).drafted_tokens > load(llm).accepted_tokens > 10
    assert bool(load(llm).preemptions) == bool(options)


def test_a_model_that_drafts_for_itself_is_always_right_and_the_tokens_are_transformers(agent):
    llm = LLM(agent[0], dtype="float32", speculative_model=agent[0], num_speculative_tokens=3, block_size=4)
    prompts = [[*range(20, 40), last] for last in (5, 6, 5)]
    for prompt in prompts:
        [result] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=21, ignore_eos=True))
        tokens = result.outputs[0].token_ids
        assert tokens == agent[1](torch.tensor([prompt + tokens])).logits[0, 20:-1].argmax(1).tolist()
    assert result.num_cached_tokens == 20
    assert (load(llm).drafts, load(llm).drafted_tokens, load(llm).accepted_tokens) == (15, 45, 45)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_with_an_image_and_an_adapter(tmp_path, method):
    """The draft model sees no images, has no adapter, and has a smaller table."""
    main_model, draft_model = tmp_path / "main", tmp_path / "draft"
    base = write_tiny(main_model, "qwen2_vl", vocab_size=400)
    write_adapter(tmp_path / "adapter", base, target_modules=["q_proj", "v_proj"])
    write_tiny(draft_model, "llama", vocab_size=384)
    shutil.copy(main_model / "tokenizer.json", draft_model)
    found = []
    for config in OFF, NGRAM if method == "ngram" else {"model": str(draft_model)}:
        llm = LLM(main_model, enable_lora=True, speculative_config=config)
        params = SamplingParams(seed=1, max_tokens=40, logprobs=1, allowed_token_ids=[70, 399])
        adapters = [LoRARequest("a", 1, tmp_path / "adapter"), None]
        found.append(
            [each.outputs for each in llm.chat([[user(noise(90, 60), "a")]] * 2, params, lora_request=adapters)]
        )
    assert found[0] == found[1] and found[0][0] != found[0][1]
    assert load(llm).drafted_tokens


@pytest.mark.parametrize("split", [slow("tensor_parallel_size"), slow("pipeline_parallel_size")])
def test_on_a_split_model_whose_leader_is_killed(agent, split):
    from tests.support.engines import process_of

    alone = token_ids(answers(LLM(agent[0], dtype="float32", speculative_config=OFF)))
    with LLM(agent[0], dtype="float32", speculative_model=agent[0], **{split: 2}) as llm:
        ranks, loads = llm._engine, []
        step = ranks.step

        def step_and_kill():
            loads.append((report := step()).stats)
            if len(loads) == 12:
                process_of(ranks, ranks.ready.plan.layout.leader(0)).kill()
            return report

        ranks.step = step_and_kill
        assert token_ids(answers(llm)) == alone
        assert token_ids(answers(llm, STYLES[:1])) == alone[:1]
    assert loads[-1].restarts == 1 and loads[-1].accepted_tokens


def check_on_gpu(agent, device, config, styles):
    options = {"device": device, "max_model_len": 80, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    options |= {"dtype": "float32", "num_gpu_blocks_override": 16}
    plain = token_ids(answers(LLM(agent[0], speculative_config=OFF, **options), styles, 14))
    llm = LLM(agent[0], speculative_config=config, **options)
    found = answers(llm, styles, 14)
    assert token_ids(found) == plain
    [named] = found[-1][0]
    prompt = llm.get_tokenizer().encode(PROMPT)
    rows = agent[1](torch.tensor([prompt + named.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    for token, entries, row in zip(named.token_ids, named.logprobs, rows, strict=True):
        assert entries.keys() == {token, 71, 9}
        assert entries[9].logprob == pytest.approx(row[9].item(), abs=0.01)
        assert entries[9].rank == pytest.approx(1 + (row > row[9]).sum().item(), abs=2)
    assert load(llm).drafted_tokens > load(llm).accepted_tokens > 0


@pytest.mark.parametrize("method", ["ngram", slow("draft_model")])
def test_on_ascend(agent, npus, method):
    npus()
    config = NGRAM if method == "ngram" else {"model": str(agent[0])}
    with strict_aten():
        check_on_gpu(
            agent, "ascend", config, [STYLES[0], *STYLES[2:4], STYLES[6] | {"thinking_token_budget": 0}, STYLES[7]]
        )


@pytest.mark.slow
def test_on_a_cuda_gpu(agent, gpu):
    styles = [STYLES[1], STYLES[6] | {"thinking_token_budget": 0}, STYLES[7]]  # Drafts do not follow the grammar.
    check_on_gpu(agent, "cuda", {"model": str(agent[0]), "num_speculative_tokens": 2}, styles)


def test_latent_attention_has_the_same_bits_after_a_long_prompt(tmp_path):
    """The prompt takes the expanded form, and the answer crosses a cut of the absorbed form's context."""
    write_tiny(tmp_path, "deepseek_v3", max_position_embeddings=1024)
    params = SamplingParams(seed=1, max_tokens=60, logprobs=2, **FEW)
    plain, default = (LLM(tmp_path, speculative_config=config, threads=2) for config in (OFF, {}))
    assert default.generate([70, 71] * 275, params)[0].outputs == plain.generate([70, 71] * 275, params)[0].outputs
    assert load(default).drafted_tokens > load(default).accepted_tokens > 0


def test_by_default_only_where_they_cannot_change_a_bit(agent, tmp_path, capsys):
    def drafts(model, flags=""):
        main(["plan", str(model), "--device-memory", "1GiB", "--device-bandwidth", "1GB", *flags.split()])
        return "Drafts: up to" in capsys.readouterr().out

    write_tiny(tmp_path, "deepseek_v2")
    assert drafts(agent[0]) and drafts(agent[0], "-pp 2") and drafts(agent[0], "--device cuda -sc.method ngram")
    assert drafts(tmp_path)
    for flags in "-tp 2", "--device cuda", "--convert embed", "-sc.method none", "--num-speculative-tokens 0":
        assert not drafts(agent[0], flags)


def test_a_draft_model_is_in_its_leaders_memory_and_leaves_less_for_the_cache(agent, capsys, monkeypatch):
    drop_reserves(monkeypatch.setattr)

    def planned(flags):
        main(["plan", str(agent[0]), *f"--json --device cuda --device-memory 40MiB -pp 2 -dp 2 {flags}".split()])
        return json.loads(capsys.readouterr().out)

    flags = "--max-num-batched-tokens 64 --max-num-seqs 4"
    plain, drafting = planned(flags), planned(f"{flags} --speculative-model {agent[0]}")
    assert [bool(rank["draft_bytes"]) for rank in drafting["ranks"]] == [False, True, False, True]
    assert 0 < drafting["cache_tokens"] < plain["cache_tokens"] / 2
    leader = drafting["ranks"][1]
    used = sum(leader[f"{use}_bytes"] for use in ("weight", "activation", "cache", "draft"))
    assert 0.89 < used / leader["memory_bytes"] <= 0.9


def test_what_cannot_draft_is_refused_with_the_reason(agent, tmp_path):
    def refusal(model=agent[0], **options):
        with pytest.raises(StartupError) as error:
            LLM(model, **options)
        return str(error.value)

    write_tiny(tmp_path, vocab_size=300)
    assert "another vocabulary" in refusal(speculative_config={"model": tmp_path})
    (tmp_path / "tokenizer.json").unlink()
    assert "it has 300 tokens, and the main model 400" in refusal(speculative_model=tmp_path)
    write_pooling(tmp_path / "embedder", "BertModel")
    assert "does not generate" in refusal(speculative_draft_model=tmp_path / "embedder")
    assert "this one pools" in refusal(tmp_path / "embedder", speculative_algorithm="ngram")
    assert f"The draft model {tmp_path}/a/b cannot be used: There is no" in refusal(speculative_model=tmp_path / "a/b")
    assert "by eagle is not supported" in refusal(speculative_config={"method": "eagle", "model": "head"})
    assert "counts the draft model" in refusal(speculative_model=agent[0], gpu_memory_utilization=1e-9)
