"""Encoders and decoders that pool, against transformers."""

import math

import pytest
import torch
from msgspec.structs import asdict
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from nybble import LLM, EngineError, PoolingParams, RequestError
from nybble.models.families import ENCODERS, build_model
from tests.support.checkpoints import write_tiny
from tests.support.marks import slow
from tests.support.pooling import TEXTS, Oracle, assert_near, embeddings, scores, unit
from tests.support.vision import noise

OLD_NORMS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
EXACT = {"dtype": "float32"}
MODERN_VARIANT = {
    **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], True),
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 2.0},
    },
}


@pytest.mark.parametrize("family", ENCODERS, ids=lambda family: family.model_type)
def test_absent_keys_mean_what_they_do_in_transformers(family):
    config, theirs = build_model({"model_type": family.model_type}).config, AutoConfig.for_model(family.model_type)
    ours = asdict(config)
    del ours["position_embedding_type"]  # Which transformers 5 no longer has.
    assert not ours.pop("auto_map")  # transformers has this only where a config gives it.
    assert not ours.pop("gguf_metadata")  # And this never.
    if family.model_type == "mpnet":  # It has no token types, and is never a decoder.
        del ours["type_vocab_size"], ours["is_decoder"]
    if family.model_type == "modernbert":  # transformers derives these from the keys that it does not keep.
        for layer, kind in enumerate(theirs.layer_types):
            assert config.rope(layer).rope_theta == theirs.rope_parameters[kind]["rope_theta"]
            assert config.window(layer) == (theirs.sliding_window + 1 if kind == "sliding_attention" else None)
        ours = {name: ours[name] for name in ours.keys() & theirs.to_dict() if ours[name] is not None}
    assert ours == {name: getattr(theirs, name) for name in ours}


@pytest.mark.parametrize(
    ("architecture", "weight_format", "config"),
    [
        ("BertModel", "float", {}),
        ("BertForPreTraining", "float", {"renames": OLD_NORMS}),
        ("BertForMaskedLM", "awq", {}),
        ("RobertaForMaskedLM", "gptq-actorder", {"type_vocab_size": 1}),
        ("XLMRobertaModel", "fp8", {"hidden_act": "gelu_new"}),
        ("XLMRobertaModel", "ct-8bit", {}),
        ("MPNetForMaskedLM", "float", {}),
        ("ModernBertForMaskedLM", "awq", {"global_rope_theta": 500.0, "local_rope_theta": 20.0}),
        ("ModernBertModel", "float", MODERN_VARIANT),
    ],
)
def test_an_encoder_gives_the_hidden_states_of_transformers(tmp_path, architecture, weight_format, config):
    oracle, texts = Oracle(tmp_path, architecture, weight_format, **config), [*TEXTS, "one <pad> two"]
    llm = LLM(tmp_path, **EXACT)
    by_token = llm.encode(texts, PoolingParams(use_activation=False), pooling_task="token_embed")
    assert_near(torch.cat([each.outputs.data for each in by_token]), torch.cat(list(map(oracle.hidden, texts))))
    assert_near(embeddings(llm, texts), [unit(oracle.hidden(text)[0]) for text in texts])


@pytest.mark.parametrize("architecture", ["BertModel", "ModernBertModel"])
def test_prompts_that_pool_by_cls_share_a_step_with_those_that_need_every_row(tmp_path, architecture):
    oracle, tasks = Oracle(tmp_path, architecture), ["embed", "token_embed", "embed"]
    params = [PoolingParams(task=task, use_activation=False) for task in tasks]
    for text, task, result in zip(TEXTS, tasks, LLM(tmp_path, **EXACT).encode(TEXTS[:3], params), strict=False):
        assert_near(result.outputs.data, oracle.hidden(text)[0] if task == "embed" else oracle.hidden(text))


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta", "MPNet", "ModernBert", "Qwen3"])
def test_a_cross_encoder_reads_pairs_as_transformers_does(tmp_path, family):
    oracle = Oracle(tmp_path, f"{family}ForSequenceClassification", num_labels=1)
    llm, query = LLM(tmp_path, **EXACT), "What is the capital of France?"
    assert_near(scores(llm, query), [oracle.logits(query, text)[0].sigmoid() for text in TEXTS])
    for keep, side in (9, "right"), (10, "left"), (20, "right"):
        oracle.tokenizer.truncation_side = side
        found = scores(llm, query, pooling_params=PoolingParams(truncate_prompt_tokens=keep, truncation_side=side))
        assert_near(
            found, [oracle.logits(query, text, truncation=True, max_length=keep)[0].sigmoid() for text in TEXTS]
        )


@pytest.mark.parametrize(
    ("family", "config", "activation"),
    [
        ("Roberta", {}, lambda logits: logits.softmax(0)),
        ("Bert", {"problem_type": "multi_label_classification"}, torch.sigmoid),
        ("ModernBert", {"classifier_pooling": "mean", "classifier_activation": "silu"}, lambda x: x.softmax(0)),
        ("Llama", {"problem_type": "regression", "pad_token_id": 0}, lambda logits: logits),
    ],
)
def test_a_classifier_follows_its_problem_type(tmp_path, family, config, activation):
    oracle = Oracle(tmp_path, f"{family}ForSequenceClassification", num_labels=3, **config)
    texts = [*TEXTS, "ends in padding<|endoftext|>"]
    found = [each.outputs.probs for each in LLM(tmp_path, **EXACT).classify(texts)]
    assert_near(found, [activation(oracle.logits(text)) for text in texts])


@pytest.mark.parametrize(
    ("architecture", "weight_format", "options"),
    [
        ("Qwen3Model", "float", {}),
        ("Qwen2ForCausalLM", "awq", {"runner": "pooling"}),
        ("DeepseekV3ForCausalLM", "float", {"task": "embed"}),
        ("LlamaForSequenceClassification", "float", {"convert": "embed"}),
    ],
)
def test_any_decoder_embeds_by_its_last_token(tmp_path, architecture, weight_format, options):
    oracle = Oracle(tmp_path, architecture, weight_format)
    assert_near(embeddings(LLM(tmp_path, **EXACT, **options)), [unit(oracle.hidden(text)[-1]) for text in TEXTS])


@pytest.mark.parametrize(
    ("architecture", "weight_format", "config"),
    [
        ("Gemma3TextModel", "float", {"use_bidirectional_attention": True, "num_key_value_heads": 1}),
        ("Qwen2ForCausalLM", "awq", {"is_causal": False}),
        ("MistralModel", "float", {"is_causal": False, "sliding_window": 5}),
    ],
)
def test_a_decoder_may_attend_both_ways(tmp_path, architecture, weight_format, config):
    """The first is EmbeddingGemma, with its two Dense modules."""
    oracle = Oracle(tmp_path, architecture, weight_format, **config)
    width, plain = oracle.model.config.hidden_size, {"bias": False, "activation_function": "torch.nn.Identity"}
    up, down = oracle.add_modules(
        ("Pooling", {"pooling_mode_mean_tokens": True}),
        ("Dense", plain | {"in_features": width, "out_features": 200}),
        ("Dense", plain | {"in_features": 200, "out_features": width}),
        ("Normalize", None),
    )
    assert_near(embeddings(LLM(tmp_path, **EXACT)), [unit(down(up(oracle.hidden(text).mean(0)))) for text in TEXTS])


def test_mpnet_tells_apart_every_distance_that_transformers_does(tmp_path):
    oracle, tokens = Oracle(tmp_path, "MPNetModel", max_position_embeddings=200), list(range(3, 180))
    [found] = LLM(tmp_path, **EXACT).encode([tokens], PoolingParams(use_activation=False), pooling_task="token_embed")
    assert_near(found.outputs.data, oracle.hidden(tokens))


def test_a_vision_model_embeds_its_images(tmp_path):
    write_tiny(tmp_path, "qwen2_vl")
    text = "<|vision_start|><|image_pad|><|vision_end|>Hello"
    prompts = [{"prompt": text, "multi_modal_data": {"image": noise(56, 84, seed)}} for seed in (0, 1, 0)]
    first, other, again = embeddings(LLM(tmp_path, convert="embed", **EXACT), prompts)
    assert first == again != other


def test_an_embedding_has_the_same_bits_alone_and_in_a_crowd(tmp_path):
    Oracle(tmp_path, "BertModel")
    llm = LLM(tmp_path, pooler_config={"pooling_type": "MEAN"}, quantization="int8", max_num_batched_tokens=70)
    assert embeddings(llm, TEXTS * 5) == [embeddings(llm, text)[0] for text in TEXTS] * 5


@pytest.mark.parametrize("options", [{"enforce_eager": True}, {"kernels": "reference"}])
def test_an_encoder_that_is_not_captured_agrees(tmp_path, options):
    oracle = Oracle(tmp_path, "BertModel")
    assert_near(embeddings(LLM(tmp_path, **options)), [unit(oracle.hidden(text)[0]) for text in TEXTS])


def test_an_input_that_is_not_finite_fails_alone(tmp_path):
    oracle = Oracle(tmp_path, "BertModel")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][300] = math.nan
    save_file(tensors, tmp_path / "model.safetensors")
    llm = LLM(tmp_path)
    with pytest.raises(EngineError, match="not finite for this input"):
        llm.embed([[5, 6], [5, 300]])
    assert_near(embeddings(llm, [5, 6]), [unit(oracle.hidden([5, 6])[0])])


def test_the_python_api_says_what_is_wrong(tmp_path):
    llm = LLM(Oracle(tmp_path, "BertModel").folder)
    with pytest.raises(RequestError, match="is empty"):
        llm.embed({"prompt_token_ids": []})
    with pytest.raises(RequestError, match="cannot generate"):
        llm.chat([{"role": "user", "content": "a"}])


@pytest.mark.parametrize(
    ("family", "weight_format", "split"),
    [
        slow("Bert", "awq", {"tensor_parallel_size": 3}),
        slow("MPNet", "float", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        slow("ModernBert", "awq", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        slow("Qwen3", "float", {"pipeline_parallel_size": 2, "max_num_batched_tokens": 8}),
        slow("XLMRoberta", "float", {"pipeline_parallel_size": 2, "data_parallel_size": 2}),
    ],
)
def test_a_split_model_scores_as_a_whole_one(tmp_path, family, weight_format, split):
    """Three shards leave one without a head, since there are two."""
    heads = {"num_attention_heads": 2} if family == "Bert" else {}
    oracle = Oracle(tmp_path, f"{family}ForSequenceClassification", weight_format, num_labels=1, **heads)
    with LLM(tmp_path, **EXACT, **split) as llm:
        assert_near(scores(llm, "Hello"), [oracle.logits("Hello", text)[0].sigmoid() for text in TEXTS])


def test_the_default_precision_is_finer_than_float16(tmp_path):
    """By default, a CPU multiplies in 16-bit integers. The yardstick is transformers' own error in float16."""
    oracle = Oracle(tmp_path, "BertModel")
    expected = torch.stack([oracle.hidden(text)[0] for text in TEXTS])
    found = embeddings(LLM(tmp_path, pooler_config={"pooling_type": "CLS", "normalize": False}))
    oracle.model.half()
    in_halves = torch.stack([oracle.hidden(text)[0] for text in TEXTS])
    assert (torch.as_tensor(found) - expected).norm() < (in_halves - expected).norm()
