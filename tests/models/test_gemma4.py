"""What is new in Gemma 4, through the whole engine. The tests of all families compare its plain forward pass."""

import json
import random
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from nybble import LLM, LoRARequest, SamplingParams, StartupError
from nybble.backends.host import instruction_sets
from nybble.layers.mlp import GatedMlp
from nybble.models.families import build_model
from tests.support.adapters import change_tensors, token_logprobs, write_adapter
from tests.support.checkpoints import write_tiny
from tests.support.marks import slow
from tests.support.ranks import Rank, mean_kl, plan_for, specs_by_name, split_logits

PROMPT = random.Random(0).choices(range(20, 256), k=50)
SMALL = {"dtype": "float32", "max_model_len": 128, "max_num_batched_tokens": 16, "max_num_seqs": 4}
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def logits(oracle):
    return oracle(torch.tensor([PROMPT])).logits[0]


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def assert_scores(llm, oracle, **options):
    """The prompt in chunks, and then again from the prefix cache."""
    for prompt_logprobs in 0, None:
        asked = SamplingParams(**GREEDY, logprobs=0, prompt_logprobs=prompt_logprobs)
        [result] = llm.generate([PROMPT], asked, **options)
        tokens = PROMPT + result.outputs[0].token_ids
        rows = (result.prompt_logprobs or [None])[1:] + result.outputs[0].logprobs
        found = torch.tensor([row[token].logprob for row, token in zip(rows, tokens[-len(rows) :], strict=True)])
        assert_close(found, token_logprobs(oracle, tokens)[-len(rows) :], rtol=0, atol=1e-3)
    assert result.num_cached_tokens


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma4_text", {}),
        slow("gemma4_text", {"pipeline_parallel_size": 2}),
        slow("gemma4", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
)
def test_captured_steps(tmp_path, family, options):
    oracle = write_tiny(tmp_path, family)
    with LLM(tmp_path, **SMALL | options) as llm:
        assert_scores(llm, oracle)


@pytest.mark.skipif(not instruction_sets(), reason="the reference computes every row")
def test_layers_that_share_a_cache_skip_the_prompt(tmp_path, monkeypatch):
    config, rows, forward = write_tiny(tmp_path, "gemma4_text").config, [], GatedMlp.forward
    with LLM(tmp_path, enforce_eager=True, **SMALL) as llm:
        monkeypatch.setattr(GatedMlp, "forward", lambda mlp, x: rows.append(len(x)) or forward(mlp, x))
        llm.generate([PROMPT[:10]], SamplingParams(max_tokens=1))
    skipping = config.num_kv_shared_layers + 1
    assert skipping > 1
    assert rows == [10] * (config.num_hidden_layers - skipping) + [1] * skipping


def test_more_shards_than_heads_in_stages_that_pass_on_per_layer_inputs(tmp_path):
    oracle = write_tiny(tmp_path, "gemma4_text", "awq")
    found, ranks = split_logits(tmp_path, PROMPT, dtype="float32", tensor_parallel_size=5, pipeline_parallel_size=2)
    assert_close(found, logits(oracle), rtol=0, atol=1e-3)
    assert ranks[-1].share.layers == (1, 5)
    assert not ranks[0].backend.reference_operations
    with pytest.raises(StartupError, match=r"share a KV cache.* must be on one stage\. Lower it to 2"):
        plan_for(tmp_path, pipeline_parallel_size=3)


def test_the_unified_model(tmp_path):
    source = write_tiny(tmp_path, "gemma4_text", hidden_size_per_layer_input=0)
    config = json.loads((tmp_path / "config.json").read_text())
    for key in "model_type", "architectures", "hidden_size_per_layer_input", "sliding_window":
        del config[key]
    oracle = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma4_unified_text", **config), dtype="float32")
    oracle.requires_grad_(False).eval().load_state_dict(source.state_dict())
    oracle.save_pretrained(tmp_path)
    assert_close(Rank(tmp_path, dtype="float32").logits(PROMPT), logits(oracle), rtol=0, atol=1e-3)


def test_quantized_experts_as_uploads_name_them_and_encoders_that_are_not_run(tmp_path):
    oracle = write_tiny(tmp_path, "gemma4", "ct", experts="apart")
    audio = {f"model.{name}.weight": torch.ones(4) for name in ("audio_tower.norm", "embed_audio.embedding_projection")}
    edit(tmp_path, lambda tensors: {name.replace(".experts", ".moe.experts"): x for name, x in tensors.items()} | audio)
    assert_close(
        Rank(tmp_path, dtype="float32", language_model_only=True).logits(PROMPT), logits(oracle), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("recipe", ["ct", "ct-asymmetric", "ct-nvfp4", "ct-mxfp4"])
def test_quantized_stacks_that_are_named_after_the_bare_parameter(tmp_path, recipe):
    """As in experts.down_proj_packed and experts.down_proj_scale, with no tensor for the shape."""

    def as_published(tensors):
        renamed = {re.sub(r"(experts\.\w+)\.weight_", r"\1_", name): x for name, x in tensors.items()}
        assert any(name.endswith("gate_up_proj_packed") for name in renamed)
        return {name: x for name, x in renamed.items() if not name.endswith("proj_shape")}

    oracle = write_tiny(tmp_path, "gemma4", recipe, experts="stacked")
    edit(tmp_path, as_published)
    rank = Rank(tmp_path, dtype="float32", language_model_only=True)
    assert_close(rank.logits(PROMPT), logits(oracle), rtol=0, atol=1e-3)


def test_suppressed_tokens_give_way_as_in_transformers(tmp_path):
    oracle = write_tiny(tmp_path, "gemma4_text")
    likeliest = logits(oracle)[-1].topk(2).indices.tolist()
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": likeliest}))
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "suppress_tokens": likeliest}
    expected = oracle.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()
    with LLM(tmp_path, **SMALL) as llm:
        assert llm.generate([PROMPT], SamplingParams(**GREEDY))[0].outputs[0].token_ids == expected


def test_keys_that_no_layer_computes_may_be_in_the_file_and_in_an_adapter(tmp_path):
    def with_idle_keys(tensors):
        own = {name: x for name, x in tensors.items() if ".1.self_attn.k_" in name}
        assert own
        return tensors | {name.replace(".1.", ".3."): x.clone() for name, x in own.items()}

    targets = ["q_proj", "k_proj", "per_layer_input_gate", "per_layer_projection"]
    merged = write_adapter(tmp_path / "tuned", write_tiny(tmp_path, "gemma4_text"), target_modules=targets)
    edit(tmp_path, with_idle_keys)
    change_tensors(tmp_path / "tuned", with_idle_keys)
    with LLM(tmp_path, enable_lora=True, **SMALL) as llm:
        assert_scores(llm, merged, lora_request=LoRARequest("tuned", 1, tmp_path / "tuned"))


def test_the_per_layer_table_is_quantized_at_load(tmp_path):
    oracle, rank = write_tiny(tmp_path, "gemma4_text"), Rank(tmp_path, quantization="int8")
    assert specs_by_name(rank.share)["model.embed_tokens_per_layer"].element == "int8"
    assert mean_kl(rank.logits(PROMPT), logits(oracle)) < 0.01


def test_the_shortlist_gives_the_tokens_of_the_whole_capped_head(tmp_path):
    """The cap is so low that a bias lifts the least likely token above all, and a penalty sinks the best ones."""
    oracle = write_tiny(tmp_path, "gemma2", vocab_size=2048, final_logit_softcapping=3.0)
    worst = int(logits(oracle)[-1].argmin())
    kinds = [{}, {"temperature": 0.05, "top_k": 20}, {"logit_bias": {worst: 6}}, {"repetition_penalty": 1.01}]
    asked = [SamplingParams(**GREEDY | each, seed=1) for each in kinds]
    assert plan_for(tmp_path)[0].ranks[0].shortlist
    found = []
    for has_shortlist in True, False:
        with LLM(tmp_path, enable_head_shortlist=has_shortlist, **SMALL | {"dtype": "auto"}) as llm:
            results = llm.generate([PROMPT] * len(asked), asked)
            if has_shortlist:
                assert [llm.generate([PROMPT], each)[0].outputs for each in asked] == [each.outputs for each in results]
        found.append([each.outputs[0].token_ids for each in results])
    assert found[0] == found[1]
    assert found[0][2][0] == worst


def test_a_rerankers_logits_are_capped(tmp_path):
    oracle = write_tiny(tmp_path, "gemma2", final_logit_softcapping=1.5)
    overrides = {"architectures": ["Gemma2ForSequenceClassification"], "classifier_from_token": ["n", "y"]}
    with LLM(tmp_path, hf_overrides=overrides, **SMALL) as llm:
        [result] = llm.classify([PROMPT])
    no, yes = map(json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"].get, "ny")
    assert result.outputs.probs == pytest.approx([float(logits(oracle)[-1, [yes, no]].softmax(0)[0])], abs=1e-4)


@pytest.mark.slow
def test_it_drafts_for_itself(tmp_path):
    oracle = write_tiny(tmp_path, "gemma4_text")
    with LLM(tmp_path, speculative_config={"model": str(tmp_path), "num_speculative_tokens": 3}, **SMALL) as llm:
        assert_scores(llm, oracle)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"num_kv_shared_layers": 27}, "leaves layer 5 no earlier layer"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "layer 5 needs .* KV heads that divide"),
        ({"num_kv_shared_layers": 2, "per_layer_config": {"28": {"head_dim": 64}}}, "layer 28 .* other heads"),
        ({"per_layer_config": {"05": {"intermediate_size": 64}}}, "per_layer_config.05.intermediate_size"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "needs num_experts"),
        ({"use_bidirectional_attention": "all"}, "both directions"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(config, words):
    with pytest.raises(StartupError, match=words):
        build_model({"model_type": "gemma4_text"} | config)
