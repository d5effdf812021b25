"""MTP and EAGLE-3 heads: their logits are those of transformers' layers, and they change no output."""

import json
import random
from collections import defaultdict
from contextlib import suppress
from itertools import cycle

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from nybble import LLM, LoRARequest, SamplingParams, StartupError, StructuredOutputsParams
from nybble.backends.host import instruction_sets
from nybble.cli.main import main
from nybble.core.devices import Device
from nybble.engine.spec_decode import DraftCost
from nybble.planning.drafts import is_worth_loading
from nybble.runner.sampler import Sampler
from tests.gguf.converted import cases as converted
from tests.runner.test_faults import poison
from tests.support.adapters import write_adapter
from tests.support.ascend.stand_in import strict_aten
from tests.support.checkpoints import write_tiny
from tests.support.draft_heads import Eagle3, Mtp
from tests.support.engines import process_of, request, run, start
from tests.support.marks import slow
from tests.support.ranks import plan_for
from tests.support.vision import VisionOracle, noise, user

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels")

OFF, MTP = {"method": "none"}, {"method": "mtp"}
FEW = [70, 73]  # So that a guess is often right, and often wrong.
SMALL = {"max_model_len": 64, "block_size": 4, "max_num_batched_tokens": 16, "max_num_seqs": 4}


@pytest.fixture(autouse=True)
def drafts_are_cheap(monkeypatch):
    monkeypatch.setattr(DraftCost, "estimate", lambda *_: 0.05)


@pytest.fixture
def guesses(monkeypatch):
    """Each token that a drafter samples: the request's tokens by then, the draft before it, and its logits."""
    found, drafts, sample, take_back = [], defaultdict(list), Sampler.sample_drafts, Sampler.take_back

    def sample_and_record(sampler, logits, ids, positions, exact):
        rows, tokens = logits.cpu().clone(), sample(sampler, logits, ids, positions, exact)
        for id, position, row, token in zip(ids, positions, rows, tokens.tolist(), strict=True):
            found.append((list(sampler.requests[id].tokens), list(drafts[id]), row))
            assert position == len(found[-1][0]) + len(drafts[id])
            drafts[id].append(token)
        return tokens

    monkeypatch.setattr(Sampler, "sample_drafts", sample_and_record)
    monkeypatch.setattr(Sampler, "take_back", lambda *given: (take_back(*given), drafts.clear()))
    return found


def with_mtp(folder, family="qwen3_5_text", weight_format="float"):
    return Mtp(write_tiny(folder, family, weight_format), folder, family, weight_format), MTP


def with_eagle3(folder, **options):
    head = Eagle3(write_tiny(folder, "qwen3", num_hidden_layers=7), folder / "head", **options)
    return head, {"method": "eagle3", "model": str(head.folder)}


def prompts():
    chance = random.Random(0)
    return [chance.choices(range(20, 200), k=length) for length in (10, 1, 9)]


def check_logits(head, guesses, count, tolerance=2e-3):
    assert max(len(draft) for _, draft, _ in guesses) > 0
    for tokens, draft, logits in random.Random(0).sample(guesses, count):
        torch.testing.assert_close(logits, head.draft_logits(tokens, draft), atol=tolerance, rtol=0)


def check_through_the_scheduler(folder, head, config, guesses, monkeypatch):
    """With chunked prefill, preemption, prefix hits and penalties, and pauses in which the drafter falls behind."""
    monkeypatch.setattr("nybble.planning.cache_groups._FEWEST_SLOTS", 16)  # Drafts get a quarter of them.
    costs = cycle([0.05] * 12 + [1] * 10)
    monkeypatch.setattr(DraftCost, "estimate", lambda *_: next(costs))
    options = SMALL | {"dtype": "float32", "language_model_only": True, "num_gpu_blocks_override": 20}
    sampling = {"max_tokens": 30, "temperature": 4.0, "allowed_token_ids": FEW, "frequency_penalty": 0.3, "logprobs": 0}
    requests = [request(n, prompt, seed=n, **sampling) for n, prompt in enumerate(prompts())]
    expected, _ = run(start(folder, speculative_config=OFF, **options), requests)
    engine = start(folder, speculative_config=config | {"num_speculative_tokens": 3}, **options)
    answers, load = run(engine, requests)
    assert answers == expected
    assert load.preemptions and load.drafted_tokens > load.accepted_tokens > 3
    check_logits(head, guesses, 10)
    guesses.clear()
    [first], [again] = (run(engine, requests[:1])[0] for _ in range(2))
    assert again.cached_tokens and first.token_ids == again.token_ids
    check_logits(head, guesses[-6:], 3)


@pytest.mark.parametrize(
    ("family", "weight_format"),
    [
        ("qwen3_5_text", "float"),
        ("deepseek_v3", "fp8"),
        ("glm4_moe", "awq"),
        slow("qwen3_5_moe", "float"),
        slow("qwen3_next", "ct"),
        slow("glm_moe_dsa", "float"),
        ("nemotron_h", "float"),
    ],
)
def test_an_mtp_head(tmp_path, guesses, monkeypatch, family, weight_format):
    check_through_the_scheduler(tmp_path, *with_mtp(tmp_path, family, weight_format), guesses, monkeypatch)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"speculators": True, "layers": [0, 3, 6], "norms": ["norm_before_fc"]},
        {"layers": [1, 2, 5], "norms": ["fc_norm", "norm_output"], "kept": range(384)},
    ],
    ids=str,
)
def test_an_eagle3_head(tmp_path, guesses, monkeypatch, options):
    check_through_the_scheduler(tmp_path, *with_eagle3(tmp_path, **options), guesses, monkeypatch)


def test_an_mtp_head_follows_an_image(tmp_path, guesses):
    """It has the target's positions in space and time, and the placeholder's embedding for each token of an image."""
    head, _ = with_mtp(tmp_path, "qwen3_5")
    image, seen = noise(130, 100), {}
    params = SamplingParams(seed=1, max_tokens=20, temperature=2, logprobs=1, allowed_token_ids=FEW)
    options = {"dtype": "float32", "max_num_batched_tokens": 16, "max_model_len": 128}
    plain, drafting = (LLM(tmp_path, speculative_config=each, **options) for each in (OFF, MTP))
    [result] = drafting.chat([user(image, "a")], params)
    assert result.outputs == plain.chat([user(image, "a")], params)[0].outputs
    assert drafting._engine.step().stats.accepted_tokens

    def look(module, arguments, keywords, output):
        seen.update(states=output.last_hidden_state, positions=keywords["position_ids"])

    tokens, _, logits = next(guess for guess in reversed(guesses) if not guess[1])
    head.target().get_decoder().register_forward_hook(look, with_kwargs=True)
    oracle = VisionOracle(tmp_path, head.target())
    oracle.logprobs(oracle.inputs([user(image, "a")], [image]), tokens[len(result.prompt_token_ids) : -1])
    expected = head(seen["states"], torch.tensor([tokens[1:]]), seen["positions"])[1][0, -1]
    torch.testing.assert_close(logits, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ["qwen35", "glm4-flash", "deepseek32"])
def test_an_mtp_head_in_a_gguf(guesses, name):
    engine = start(converted.FOLDER / f"{name}.gguf", speculative_config=MTP, dtype="float32", max_model_len=64)
    run(engine, [request(0, converted.TOKENS[:-1], max_tokens=4, allowed_token_ids=converted.TOKENS[-1:])])
    expected = load_file(converted.FOLDER / "expected.safetensors")[f"{name}.draft"]
    torch.testing.assert_close(guesses[0][2], expected, atol=2e-3, rtol=0)


@pytest.fixture(scope="module", params=["mtp", "eagle3"])
def trained(request, tmp_path_factory):
    """A head that has learnt its target's greedy answers by heart, with the requests for them and their tokens."""
    folder = tmp_path_factory.mktemp("trained")
    head, config = with_mtp(folder) if request.param == "mtp" else with_eagle3(folder, kept=range(2, 384))
    sequences = torch.tensor([[20, 30, 40], [50, 60, 70]])
    for _ in range(20):
        sequences = torch.cat([sequences, head.target()(sequences, use_cache=False).logits[:, -1:].argmax(2)], 1)
    head.learn(sequences.tolist())
    return folder, config, sequences.tolist()


def check_that_guesses_are_right(trained, tokens=20, rounds=1, **options):
    folder, config, sequences = trained
    config, loads = config | {"num_speculative_tokens": 1}, []
    with LLM(folder, dtype="float32", speculative_config=config, **SMALL | options) as llm:
        step = llm._engine.step
        llm._engine.step = lambda: loads.append(step()) or loads[-1]
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        for _ in range(rounds):
            results = llm.generate([each[:3] for each in sequences], params)
            assert [each.outputs[0].token_ids for each in results] == [each[3 : 3 + tokens] for each in sequences]
    assert loads[-1].stats.accepted_tokens == loads[-1].stats.drafted_tokens >= 2
    return loads[-1].stats


def test_a_trained_heads_guesses_are_accepted(trained):
    assert check_that_guesses_are_right(trained).accepted_tokens == 18


def test_on_ascend(trained, npus):
    npus()
    with strict_aten():
        check_that_guesses_are_right(trained, 6, device="ascend", num_gpu_blocks_override=16)


@pytest.mark.slow
def test_on_a_cuda_gpu(trained, gpu, one_run_under_the_interpreter):
    options = {"num_gpu_blocks_override": 16, "max_num_batched_tokens": 8, "enable_prefix_caching": False}
    check_that_guesses_are_right(trained, 4, device="cuda", **options)


@pytest.mark.slow
def test_on_a_split_model(trained):
    """Each EAGLE-3 head has two query heads, so a third shard holds none.

    Workers measure what drafts really cost, and may back off. So there are enough rounds for them to probe again.
    """
    is_mtp = trained[1] == MTP
    split = {"tensor_parallel_size": 2 if is_mtp else 3, "pipeline_parallel_size": 1 + is_mtp}
    check_that_guesses_are_right(trained, rounds=6, **split)


def with_default_head(folder, weight_format="float"):
    """A model so deep that its head may pay. The head is in floats, as quantizers usually leave it."""
    target = write_tiny(folder, "glm4_moe", weight_format, num_hidden_layers=8, vocab_size=2048)
    Mtp(target, folder, "glm4_moe")
    return target


def planned(capsys, folder, flags=""):
    main(["plan", str(folder), "--json", "--device-memory", "1GiB", "--device-bandwidth", "1GB", *flags.split()])
    return [rank["draft_bytes"] for rank in json.loads(capsys.readouterr().out)["ranks"]]


def test_a_checkpoints_own_head_is_the_default_where_drafts_are_and_the_plan_counts_it(tmp_path, capsys):
    write_tiny(tmp_path / "bare", "qwen3_5_text")
    with_default_head(tmp_path)
    [size] = planned(capsys, tmp_path)
    assert size > 0 and planned(capsys, tmp_path, "-sc.method glm4_moe_mtp") == [size]
    assert planned(capsys, tmp_path, f"-sc.method mtp -sc.model {tmp_path} -sc.moe_backend triton") == [size]
    assert planned(capsys, tmp_path / "bare") == planned(capsys, tmp_path, "-sc.method ngram") == [0]
    assert planned(capsys, tmp_path, "-tp 2") == [0, 0]
    assert list(map(bool, planned(capsys, tmp_path, "-tp 2 -pp 2 -sc.method mtp"))) == [False, False, True, True]
    params = SamplingParams(seed=1, max_tokens=40, frequency_penalty=0.5, temperature=2, allowed_token_ids=FEW)
    plain, default = LLM(tmp_path, speculative_config=OFF), LLM(tmp_path)
    assert default.generate("abc", params)[0].outputs == plain.generate("abc", params)[0].outputs
    plan = default._engine.ready.plan
    assert plan.draft and plan.ranks[0].shortlist and default._engine.step().stats.accepted_tokens


def test_a_default_head_is_not_loaded_if_images_would_shrink(tmp_path):
    write_tiny(tmp_path, "qwen3_5")
    plan = plan_for(tmp_path)[0]
    drafting = replace(plan.limits.drafting, drafter_cost=0.1)
    with_head = replace(plan, limits=replace(plan.limits, drafting=drafting))
    smaller = replace(with_head, limits=replace(with_head.limits, mm_item_tokens=plan.limits.mm_item_tokens - 1))
    assert is_worth_loading(with_head, plan) and not is_worth_loading(smaller, plan)


def test_a_draft_token_is_first_taken_to_cost_the_experts_that_it_adds(tmp_path):
    def first_guess(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        device = Device(kernels="avx2", threads=8, free_bytes=2**40)
        return plan_for(tmp_path, [device], load_format="dummy")[0].limits.drafting.usual_cost

    # Of the weights that Mixtral 8x7B reads for a token, 89% are two experts of eight. The next shares a quarter.
    dense, added = first_guess(model_type="mistral"), 0.89 * 0.75
    assert first_guess(model_type="mixtral") == pytest.approx(added + (1 - added) * dense, abs=0.01)


@pytest.mark.parametrize("weight_format", ["awq", "gptq", "ct", "fp8", "modelopt-nvfp4"])
def test_a_head_that_a_quantizer_left_in_floats(tmp_path, guesses, weight_format):
    head = Mtp(write_tiny(tmp_path, "qwen3_5_moe", weight_format), tmp_path, "qwen3_5_moe")
    engine = start(tmp_path, speculative_config=MTP, dtype="float32", language_model_only=True, max_model_len=64)
    run(engine, [request(0, prompts()[0], max_tokens=6, logprobs=0)])
    check_logits(head, guesses, 2)


def test_the_default_head_changes_no_choice_with_an_adapter_or_a_grammar_up_to_the_end_of_the_context(tmp_path):
    write_adapter(tmp_path / "adapter", with_default_head(tmp_path), target_modules=["q_proj", "v_proj"])
    styles = {"allowed_token_ids": FEW}, {"structured_outputs": StructuredOutputsParams(regex="[ab]{60}")}
    params = [SamplingParams(seed=1, n=2, max_tokens=None, temperature=2, **style) for style in styles]
    adapters, found = [LoRARequest("a", 1, tmp_path / "adapter"), None], []
    for config in OFF, {}:
        llm = LLM(tmp_path, speculative_config=config, enable_lora=True, **SMALL | {"max_model_len": 41})
        found.append([each.outputs for each in llm.generate(prompts()[::2], params, lora_request=adapters)])
    assert found[0] == found[1] and [len(choice.token_ids) for each in found[1] for choice in each] == [31, 31, 32, 32]
    assert llm._engine.ready.plan.draft and llm._engine.step().stats.accepted_tokens


@pytest.mark.parametrize(
    ("tensor", "row", "words"),
    [
        ("eh_proj.weight", -1, "The weights of model.eh_proj are not all finite"),
        ("shared_head.norm.weight", 0, "its results are not finite"),
        ("mlp.experts.3.down_proj.weight", 0, None),  # The start may not meet this one.
    ],
)
def test_a_damaged_head_stops_the_start_only_if_it_was_asked_for(tmp_path, tensor, row, words):
    with_default_head(tmp_path)
    poison(tmp_path, f"model.layers.8.{tensor}", row)
    requests = [request(0, [70, 73], max_tokens=30, seed=1, temperature=2, allowed_token_ids=FEW, presence_penalty=1)]
    default = start(tmp_path)
    assert run(default, requests)[0] == run(start(tmp_path, speculative_config=OFF), requests)[0]
    if words:
        assert not default.ready.plan.draft and f"The MTP head cannot be used: {words}" in default.ready.plan.notes[-1]
        with pytest.raises(StartupError, match=f"{words}.* To do without it"):
            start(tmp_path, speculative_config=MTP)


@pytest.mark.slow
def test_a_pipeline_that_gave_up_its_head_restarts(tmp_path):
    with_default_head(tmp_path)
    poison(tmp_path, "model.layers.8.eh_proj.weight", -1)
    params = SamplingParams(temperature=0, max_tokens=8)
    with LLM(tmp_path, pipeline_parallel_size=2) as llm:
        [before] = llm.generate("abc", params)
        assert "The MTP head cannot be used" in llm._engine.ready.plan.notes[-1]
        process_of(llm._engine, 1).kill()
        assert llm.generate("abc", params)[0].outputs == before.outputs


def test_a_head_that_does_not_fit_its_model_is_refused_with_the_remedy(tmp_path, capsys):
    def refusal(model, config, **options):
        with pytest.raises(StartupError) as error:
            LLM(model, speculative_config=config, **options)
        return str(error.value)

    head, eagle3 = with_eagle3(tmp_path)
    write_tiny(tmp_path / "bare", "qwen3_5_text")
    write_tiny(tmp_path / "wide", "qwen3", hidden_size=64)
    assert "runs none for Qwen3. To do without it, use -sc.method ngram" in refusal(tmp_path, MTP)
    assert "the checkpoint has none" in refusal(tmp_path / "bare", MTP)
    assert "the main model has 384 and 64" in refusal(tmp_path / "wide", eagle3)
    assert "not that of a one-layer EAGLE-3 head" in refusal(tmp_path, eagle3 | {"model": str(tmp_path / "wide")})
    with suppress(SystemExit):
        main(["plan", str(tmp_path), "-pp", "2", "--speculative-model", str(head.folder)])
    assert "Use --tensor-parallel-size in place of" in capsys.readouterr().err
    Eagle3(head.target(), head.folder, layers=[1, 2, 7])
    assert "it reads the layers [1, 2, 7], and the main model has 7" in refusal(tmp_path, {"model": str(head.folder)})
    Eagle3(head.target(), head.folder, kept=[1, 384])
    assert "d2t names tokens" in refusal(tmp_path, eagle3)
