"""The task and the pooling follow the checkpoint's files and the flags, or the start is refused."""

import json
import shutil

import pytest
import torch

from nybble import LLM, PoolingParams, RequestError, StartupError
from nybble.cli.main import main
from tests.support.pooling import TEXTS, Oracle, assert_near, embeddings, scores, unit, write_json
from tests.support.ranks import plan_for

MEAN = "Pooling", {"word_embedding_dimension": 128, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
NORMALIZE = "Normalize", None
OWN, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.fixture
def bert(tmp_path):
    return Oracle(tmp_path, "BertModel")


def dense(inputs, outputs, **config):
    return "Dense", {"in_features": inputs, "out_features": outputs} | config


def test_old_files_join_methods_and_project_them(bert):
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}
    modules = ("Pooling", switches), dense(384, 50), dense(50, 20, bias=False, activation_function=IDENTITY)
    first, second = bert.add_modules(*modules)
    write_json(bert.folder / TRANSFORMER, {"max_seq_length": 40, "do_lower_case": True})
    hidden = [bert.hidden(text.lower()) for text in TEXTS]
    llm = LLM(bert.folder, dtype="float32")
    assert_near(embeddings(llm), [second(first(torch.cat([x[0], x.amax(0), x.mean(0)])).tanh()) for x in hidden])
    with pytest.raises(RequestError, match="maximum context length is 40 tokens"):
        llm.embed("a " * 39)


def test_new_files_give_prompts_dimensions_and_a_similarity(bert):
    modules = ("Pooling", {"pooling_mode": ["lasttoken", "cls"]}), dense(256, 30, activation_function="torch.nn.GELU")
    [layer] = bert.add_modules(*modules, package="sentence_transformers.base.modules.any")
    prompts = {"query": "question: ", "document": "", "usual": "story: "}
    own = {"prompts": prompts, "default_prompt_name": "usual", "similarity_fn_name": "dot", "truncate_dim": 12}
    write_json(bert.folder / OWN, own)
    write_json(bert.folder / "tokenizer_config.json", {"do_lower_case": False, "model_max_length": 50})

    def expected(text):
        return torch.nn.functional.gelu(layer(bert.hidden(text)[[-1, 0]].flatten()))[:12]

    llm, asked = LLM(bert.folder, dtype="float32"), PoolingParams(prompt_name="query")
    assert_near(embeddings(llm), [expected("story: " + text) for text in TEXTS])
    assert_near(embeddings(llm, pooling_params=asked), [expected("question: " + text) for text in TEXTS])
    assert_near(scores(llm, "fox"), [expected("question: fox") @ expected("story: " + text) for text in TEXTS])
    assert plan_for(bert.folder)[0].limits.context_length == 50


def test_qwen3_embedding_is_known_by_its_modules(tmp_path):
    """Its config names the model that generates, but its tensors are those of the one with no head."""
    oracle = Oracle(tmp_path, "Qwen3Model", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=True)
    oracle.add_modules(("Pooling", {"pooling_mode_lasttoken": True, "include_prompt": True}), NORMALIZE)
    llm = LLM(tmp_path, dtype="float32")
    assert_near(embeddings(llm), [unit(oracle.hidden(text)[-1]) for text in TEXTS])
    each = [PoolingParams(dimensions=32), PoolingParams(dimensions=8, normalize=False)]
    short, bare = embeddings(llm, TEXTS[:2], pooling_params=each)
    assert_near(short, unit(oracle.hidden(TEXTS[0])[-1, :32]))
    assert_near(bare, oracle.hidden(TEXTS[1])[-1, :8])
    with pytest.raises(RequestError, match="generate"):
        llm.generate("Hello")


def test_the_flag_overrides_the_files(bert):
    bert.add_modules(MEAN, NORMALIZE)
    llm = LLM(bert.folder, dtype="float32", pooler_config={"pooling_type": "CLS", "normalize": False, "dimensions": 5})
    assert_near(embeddings(llm), [bert.hidden(text)[0, :5] for text in TEXTS])


@pytest.mark.parametrize(
    ("config", "own", "activation"),
    [
        ({"sbert_ce_default_activation_function": IDENTITY}, {}, lambda logit: logit),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}, {}, torch.tanh),
        ({"sbert_ce_default_activation_function": IDENTITY}, {"activation_fn": "torch.nn.Sigmoid"}, torch.sigmoid),
    ],
)
def test_a_cross_encoder_has_the_activation_that_it_was_saved_with(tmp_path, config, own, activation):
    oracle = Oracle(tmp_path, "BertForSequenceClassification", num_labels=1, **config)
    oracle.add_modules()
    write_json(tmp_path / OWN, own)
    assert_near(
        scores(LLM(tmp_path, dtype="float32"), "fox"), [activation(oracle.logits("fox", text)[0]) for text in TEXTS]
    )


@pytest.mark.parametrize(
    ("modules", "files", "message"),
    [
        ([("SpladePooling", {})], {}, "lists Transformer, SpladePooling"),
        ([MEAN, NORMALIZE, dense(128, 8)], {}, "lists Transformer, Pooling, Normalize, Dense"),
        ([("Pooling", None)], {}, "Cannot read .*1_Pooling/config.json"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "'median'"),
        ([("Pooling", {"include_prompt": False})], {OWN: {"prompts": {"query": "q: "}}}, "include_prompt"),
        ([MEAN, ("Normalize", {"module_input_name": "token_embeddings"})], {}, "module_input_name"),
        ([MEAN, dense(64, 8)], {}, "2_Dense takes 64 values, but is given 128"),
        ([MEAN, dense(128, 8, activation_function="my.Tanh")], {}, "activation my.Tanh"),
        ([MEAN, dense(128, 8, use_residual=True)], {}, "use_residual"),
        ([MEAN, dense(128, 8)], {"2_Dense/config.json": dense(128, 9)[1]}, r"2_Dense/linear.weight .* \[9, 128\]"),
        ([MEAN], {OWN: {"default_prompt_name": "absent"}}, "default prompt 'absent'"),
        ([MEAN], {TRANSFORMER: {"query_length": 32}}, "query_length"),
        ([MEAN], {TRANSFORMER: {"modality_config": {"text": {}, "message": {}}}}, "'message'"),
        ([], {"modules.json": [{"type": "sentence_transformers.models.Dense", "path": "../x"}]}, "path"),
        ([], {"modules.json": {}}, "modules.json is not usable"),
    ],
)
def test_files_that_cannot_be_followed_are_refused_by_name(bert, modules, files, message):
    bert.add_modules(*modules)
    for name, content in files.items():
        write_json(bert.folder / name, content)
    with pytest.raises(StartupError, match=message):
        plan_for(bert.folder)


def test_a_dense_module_needs_its_weights_in_safetensors(bert):
    bert.add_modules(MEAN, dense(128, 8))
    shutil.move(bert.folder / "2_Dense/model.safetensors", bert.folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(StartupError, match="2_Dense has its weights only as pickles"):
        plan_for(bert.folder)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({}, "--runner generate", "made to embed, and cannot generate"),
        ({}, "--convert classify", "has no classifier"),
        ({}, "--task generate --runner pooling", "ask for generate and pooling"),
        ({}, "--max-model-len 513 --allow-long-max-model-len", "only 512 positions"),
        ({}, "--max-num-batched-tokens 100", "reads each prompt in one step"),
        ({}, "--pooler-config.pooling_type STEP", "'STEP'"),
        ({}, "--override-pooler-config.step_tag_id 4", "step_tag_id"),
        ({}, "--pooler-config.dimensions 769", "of the model's 768"),
        ({}, "-pp 13 --device-memory 1GiB", "only 12 layers"),
        ({"position_embedding_type": "alibi"}, "", "'alibi'"),
        ({"is_decoder": True}, "", "is_decoder"),
        ({"architectures": ["BertForTokenClassification"]}, "", "BertForTokenClassification"),
        ({"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["a"]}, "", "model's head"),
        ({"architectures": ["DeepseekV3Model"], "is_causal": False}, "", "both directions"),
    ],
)
def test_what_cannot_run_is_refused_from_the_config(tmp_path, capsys, config, flags, message):
    write_json(tmp_path / "config.json", config if "architectures" in config else {"model_type": "bert"} | config)
    assert main(["plan", str(tmp_path), *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_an_encoder_points_out_a_type_of_cache_but_not_a_pace_that_nobody_gave(bert, capsys):
    bert.add_modules(MEAN, NORMALIZE)
    assert main(["plan", "api_server", str(bert.folder), "--device-bandwidth", "1GB", "--quant-policy", "8"]) == 0
    text = capsys.readouterr().out
    assert "--kv-cache-dtype has no effect" in text and "--stream-gap-seconds" not in text


def test_the_plan_of_an_encoder_speaks_of_no_cache_and_no_decoding(bert, capsys):
    bert.add_modules(MEAN, NORMALIZE)
    command = ["plan", str(bert.folder), "--device-bandwidth", "1GB", "--kv-cache-memory-bytes", "9000GiB"]
    assert main(command) == 0
    text = capsys.readouterr().out
    assert "Task: embed; mean pooling; 128 dimensions; normalize\nCache: none" in text
    assert "--kv-cache-memory-bytes has no effect" in text
    assert "Decode" not in text
    main([*command, "--json"])
    plan = json.loads(capsys.readouterr().out)
    assert (plan["task"], plan["cache_tokens"], plan["decode_bound"]) == ("embed", 0, None)
