"""Files that llama.cpp's converter wrote, against what transformers computed from the models that it was given."""

import json
import random
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants
from msgspec.structs import replace
from safetensors.torch import load_file
from torch.testing import assert_close

from nybble import LLM, LoRARequest, SamplingParams
from nybble.checkpoint.files import locate
from nybble.core.errors import RequestError, StartupError
from tests.gguf.converted.cases import DECODERS, FOLDER, IMAGE, MESSAGES, POOLERS, TOKENS, VISION
from tests.gguf.converted.convert import write_vision_source
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny
from tests.support.gguf_files import Contents, dequantized, random_blocks, read_contents
from tests.support.ranks import plan_for, specs_by_name, split_logits
from tests.support.tiny_tokenizer import write_tokenizer
from tests.support.vision import noise, user

EXPECTED = load_file(FOLDER / "expected.safetensors")
EXACT = {"dtype": "float32", "kernels": "reference"}
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1, logprobs=-1)
OTHER_IMAGE = [user("What is", noise(*IMAGE.size, seed=1))]


def run(path, **options):
    return split_logits(locate(str(path)).folder, TOKENS, max_model_len=64, **EXACT | options)


def assert_gives(path, expected, **options):
    assert_close(run(path, **options)[0], expected, rtol=0, atol=2e-4)


def contents(name):
    return read_contents(FOLDER / f"{name}.gguf")


def values(file, name):
    return dequantized(*file.tensors[name]).numpy()


def floats(array):
    return "F32", np.ascontiguousarray(array, np.float32).view(np.uint8)


def next_logprobs(result):
    [step] = result.outputs[0].logprobs
    return torch.tensor([step[token].logprob for token in sorted(step)])


def assert_sees(path, name):
    result, other = LLM(path, max_logprobs=-1, **EXACT).chat([MESSAGES, OTHER_IMAGE], ONE_TOKEN)
    assert (next_logprobs(other) - next_logprobs(result)).abs().max() > 5e-3
    assert result.prompt_token_ids == EXPECTED[f"{name}.prompt"].tolist()
    assert_close(next_logprobs(result), EXPECTED[f"{name}.logprobs"], rtol=0, atol=2e-4)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_gives_the_logits_of_its_source(name, shards):
    assert_gives(FOLDER / f"{name}.gguf", EXPECTED[name], tensor_parallel_size=shards)


@pytest.mark.parametrize("name", ["llama-fused", "qwen35", "qwen3next", "phi3"])
def test_an_adapter_of_the_source_fits_what_the_converter_joined_or_reordered(tmp_path, name):
    family, config, _ = DECODERS[name]
    source = write_tiny(tmp_path / "source", family, **config)
    write_tokenizer(tmp_path / "source", config["vocab_size"])
    merged = write_adapter(tmp_path / "adapter", source, target_modules=r".*_attn\.\w*proj\w*")
    options = {"tokenizer": str(tmp_path / "source"), "enable_lora": True, "max_logprobs": -1, "max_model_len": 64}
    with LLM(FOLDER / f"{name}.gguf", **options, **EXACT) as llm:
        adapter = LoRARequest("a", 1, str(tmp_path / "adapter"))
        [result] = llm.generate({"prompt_token_ids": TOKENS}, ONE_TOKEN, lora_request=adapter, use_tqdm=False)
    expected = merged(torch.tensor([TOKENS])).logits[0, -1].log_softmax(0)
    assert_close(next_logprobs(result), expected, rtol=0, atol=2e-4)
    assert (expected - EXPECTED[name][-1].log_softmax(0)).abs().max() > 0.05


@pytest.mark.parametrize("name", ["llama-fused", "qwen35", "qwen3next", "deepseek3", "glm-dsa", "phi3"])
def test_quantized_tensors_are_cut_and_reordered_as_floats_are(tmp_path, name):
    file = contents(name)
    matrices = [
        each for each, (kind, content) in file.tensors.items() if kind == "BF16" and content.shape[-1] % 64 == 0
    ]
    rounded = {each: ("Q4_1", quants.quantize(values(file, each), GGMLQuantizationType.Q4_1)) for each in matrices}
    twin = file.changed(tensors={each: floats(dequantized(*stored)) for each, stored in rounded.items()})
    expected, _ = run(twin.write(tmp_path / "floats.gguf"))

    found, ranks = run(file.changed(tensors=rounded).write(tmp_path / "codes.gguf"), tensor_parallel_size=3)

    assert_close(found, expected, rtol=0, atol=2e-4)
    specs = specs_by_name(ranks[0].share)
    reordered = [each for each in specs if each.endswith(("k_proj", "q_a_proj", "in_proj_v"))]
    reordered += ["model.layers.0.linear_attn.out_proj"] * (name == "qwen35")
    assert reordered
    assert not any(specs[each].is_float for each in reordered)


def test_gemma4s_factor_on_each_expert_counts_once_beside_nvfp4(tmp_path):
    """One tensor holds it, be the experts floats or NVFP4, whose own factor has that name."""
    file, generator, codes, twins = contents("gemma4-moe"), np.random.default_rng(0), {}, {}
    for layer in "blk.0", "blk.1":
        blocks = "NVFP4", random_blocks("NVFP4", (6, 32, 64), largest=(0.05, 1))
        wider = {f"{layer}.ffn_gate_up_exps.weight": floats(generator.normal(0, 0.2, (6, 128, 32)))}
        codes |= wider | {f"{layer}.ffn_down_exps.weight": blocks}
        twins |= wider | {f"{layer}.ffn_down_exps.weight": floats(dequantized(*blocks))}
    expected, _ = run(file.changed(tensors=twins).write(tmp_path / "floats.gguf"))
    assert_gives(file.changed(tensors=codes).write(tmp_path / "codes.gguf"), expected)


def with_whole_kv_b(file):
    tensors = {}
    for layer in "blk.0", "blk.1":
        keys, heads_values = (values(file, f"{layer}.attn_{part}_b.weight") for part in "kv")
        whole = np.concatenate([keys.swapaxes(1, 2), heads_values], 1).reshape(-1, 32)
        tensors |= {f"{layer}.attn_{part}_b.weight": None for part in "kv"} | {
            f"{layer}.attn_kv_b.weight": floats(whole)
        }
    sizes = {"key_length": 20, "value_length": 16, "key_length_mla": None, "value_length_mla": None, "head_count_kv": 4}
    return file.changed({f"deepseek2.attention.{key}": size for key, size in sizes.items()}, tensors)


def with_interleaved_projections(file):
    parts = [*np.split(values(file, "blk.0.attn_qkv.weight"), [16, 32]), values(file, "blk.0.attn_gate.weight")]
    whole = np.concatenate([part.reshape(2, -1, 32) for part in parts], 1).reshape(-1, 32)
    gone = dict.fromkeys(["blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"])
    return file.changed(tensors=gone | {"blk.0.ssm_in.weight": floats(whole)})


def with_projections_apart(file):
    qkv, gate = np.split(values(file, "blk.0.attn_qkv_gate.weight"), [-192])
    beta, alpha = np.split(values(file, "blk.0.ssm_beta_alpha.weight"), 2)
    apart = {"attn_qkv": qkv, "attn_gate": gate, "ssm_beta": beta, "ssm_alpha": alpha}
    gone = dict.fromkeys(["blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight"])
    return file.changed(tensors=gone | {f"blk.0.{name}.weight": floats(each) for name, each in apart.items()})


def with_experts_apart(file):
    tensors = {}
    for part in "gate", "up", "down":
        stack = f"blk.0.ffn_{part}_exps.weight"
        tensors |= {f"blk.0.ffn_{part}.{n}.weight": floats(each) for n, each in enumerate(values(file, stack))}
        tensors[stack] = None
    return file.changed(tensors=tensors)


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("deepseek2", with_whole_kv_b),
        ("qwen3next", with_interleaved_projections),
        ("qwen35", with_projections_apart),
        ("mixtral", with_experts_apart),
    ],
)
def test_the_layouts_of_older_converters(tmp_path, name, rewrite):
    assert_gives(rewrite(contents(name)).write(tmp_path / "model.gguf"), EXPECTED[name], tensor_parallel_size=3)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "gemma3.final_logit_softcapping", 30.0),
        ("llama", "llama.attention.scale", 0.5),
        ("llama", "prism.hadamard.version", 1),
        ("qwen2", "qwen2.rope.scaling.yarn_ext_factor", 0.5),
        ("qwen3moe", "qwen3moe.expert_gating_func", 2),
        ("qwen3moe", "qwen3moe.expert_weights_scale", 2.5),
        ("mixtral", "llama.expert_group_count", 2),
        ("lfm2", "lfm2.attention.sliding_window", 8),
    ],
)
def test_a_key_that_is_not_applied_is_refused_by_name(tmp_path, name, key, value):
    path = contents(name).changed({key: value}).write(tmp_path / "model.gguf")
    with pytest.raises(StartupError, match=f"{key} to {value}") as refusal:
        run(path)
    assert_gives(path, EXPECTED[name], hf_overrides=json.loads(str(refusal.value).split("'")[-2]))


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("llama", {"general.architecture": "falcon"}, "architecture 'falcon'.*qwen35"),
        ("llama", {"llama.attention.head_count_kv": [1, 2]}, "head_count_kv differs between layers"),
        ("qwen35", {"qwen35.attention.causal": False}, "attend in both directions"),
        ("llama", {"llama.rope.scaling.factor": 2.0}, "both by rope.scaling.factor and by rope_freqs"),
        ("llama-fused", {"llama.attention.key_length": 32, "llama.rope.dimension_count": 32}, "too few rows"),
        ("qwen35", {"qwen35.rope.dimension_sections": [1, 1, 1, 1]}, "fourth axis"),
        ("qwen35", {"qwen35.nextn_predict_layers": None}, "blk.2|layers.2"),
        ("mixtral", {"llama.expert_count": 3}, "no stack of 3 experts"),
        ("glm-dsa", {"glm-dsa.attention.indexer.types": None}, "no tensor for the model's .*layers.3.*indexer"),
        ("glm-dsa", {"glm-dsa.attention.indexer.types": [False] * 4}, "no earlier indexer"),
        ("deepseek32", {"deepseek32.attention.indexer.top_k": None}, "indexer.top_k"),
    ],
)
def test_metadata_that_cannot_be_served_is_refused(tmp_path, name, metadata, message):
    with pytest.raises(StartupError, match=message):
        run(contents(name).changed(metadata).write(tmp_path / "model.gguf"))


def test_glm_5_2s_first_files_have_every_indexer_and_do_not_say_which_are_shared(tmp_path):
    file, context = contents("glm-dsa"), "glm-dsa.context_length"
    copies = {name.replace("blk.0", "blk.3"): each for name, each in file.tensors.items() if "blk.0.indexer" in name}
    file = file.changed({"glm-dsa.attention.indexer.types": None}, copies)
    assert_gives(file.changed({context: 2**20}).write(tmp_path / "5.2.gguf"), EXPECTED["glm-dsa"])
    differs = (run(file.write(tmp_path / "5.1.gguf"))[0] - EXPECTED["glm-dsa"]).abs().amax(1) > 1e-3
    assert not differs[:12].any()  # Up to index_topk, there is nothing to choose.
    assert differs[12:].any()


def test_a_mixture_may_declare_a_dense_width_that_no_tensor_has(tmp_path):
    file = contents("qwen3moe").changed({"qwen3moe.feed_forward_length": 6144})
    assert_gives(file.write(tmp_path / "model.gguf"), EXPECTED["qwen3moe"])


def test_a_window_and_longropes_long_factors_come_from_the_file(tmp_path):
    path = contents("llama").changed({"llama.attention.sliding_window": 9}).write(tmp_path / "model.gguf")
    differs = (run(path)[0] - EXPECTED["llama"]).abs().amax(1) > 1e-3
    assert differs.tolist() == [position >= 9 for position in range(len(TOKENS))]
    _, model, _ = plan_for(locate(str(FOLDER / "phi3.gguf")).folder)
    assert model.config.rope().long_factor == (1, 11, 21)


@pytest.mark.parametrize("name", [name for name in POOLERS if name != "bert-classifier"])
def test_a_pooling_model_gives_the_vector_of_its_source(name):
    llm, prompts = LLM(FOLDER / f"{name}.gguf", **EXACT), [{"prompt_token_ids": TOKENS}]
    classifies = POOLERS[name][2] in ("classifier", "yes")
    found = llm.classify(prompts)[0].outputs.probs if classifies else llm.embed(prompts)[0].outputs.embedding
    assert_close(torch.as_tensor(found), EXPECTED[name], rtol=0, atol=1e-4)


def test_a_bert_classifier_that_lost_its_pooler_is_refused():
    with pytest.raises(StartupError, match=r"lacks cls\.weight.*from its safetensors"):
        locate(str(FOLDER / "bert-classifier.gguf"))


@pytest.mark.parametrize("name", VISION)
def test_a_vision_model_sees_through_its_mmproj(name):
    assert_sees(FOLDER / name / "model.gguf", name)


@pytest.mark.parametrize("name", ["gemma3", "gemma4_small", "gemma4_large", "gemma4_projected", "mistral3"])
def test_images_get_the_sizes_and_the_marks_of_the_source(tmp_path, name):
    def settings(folder):
        spec = plan_for(folder, max_model_len=1024)[0].vision
        levels = {kind: each.normalization() for kind, each in spec.processing.items()}
        others = {kind: replace(each, do_normalize=True) for kind, each in spec.processing.items()}
        return replace(spec, processing=others), levels

    write_vision_source(tmp_path, name)
    stored = json.loads((tmp_path / "preprocessor_config.json").read_text())
    exact = {key: np.float32(stored[key]).tolist() for key in ("image_mean", "image_std")}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stored | exact))
    (tmp_path / "video_preprocessor_config.json").write_text("{}")
    assert settings(locate(str(FOLDER / name / "model.gguf")).folder) == settings(tmp_path)


def test_gemma3s_vocabulary_may_end_before_the_token_that_features_stand_in_for(tmp_path):
    file, key = read_contents(FOLDER / "gemma3" / "model.gguf"), "tokenizer.ggml.tokens"
    tokens = [token.replace("<image_soft_token>", "<unused>") for token in file.metadata[key]]
    shutil.copy(FOLDER / "gemma3" / "mmproj.gguf", tmp_path)
    llm = LLM(file.changed({key: tokens}).write(tmp_path / "model.gguf"), max_logprobs=-1, **EXACT)
    assert_close(next_logprobs(llm.chat(MESSAGES, ONE_TOKEN)[0]), EXPECTED["gemma3.logprobs"], rtol=0, atol=2e-4)


def test_mistral_small_3_was_first_converted_as_a_llama(tmp_path):
    file = read_contents(FOLDER / "mistral3" / "model.gguf")
    file = file.changed({key: None for key in file.metadata if ".scaling." in key or "temperature" in key})
    older = {key.replace("mistral3.", "llama."): value for key, value in file.metadata.items()}
    older = Contents(older | {"general.architecture": "llama"}, file.tensors)
    shutil.copy(FOLDER / "mistral3" / "mmproj.gguf", tmp_path)
    paths = file.write(tmp_path / "new.gguf"), older.write(tmp_path / "old.gguf")
    new, old = (LLM(path, max_logprobs=-1, **EXACT).chat(MESSAGES, ONE_TOKEN)[0] for path in paths)
    assert old.prompt_token_ids == EXPECTED["mistral3.prompt"].tolist()
    assert_close(next_logprobs(old), next_logprobs(new))


@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_an_older_mmproj_has_the_names_of_its_mlps_swapped(tmp_path, name):
    file, swap = read_contents(FOLDER / name / "mmproj.gguf"), {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    renamed = {".".join(swap.get(part, part) for part in old.split(".")): each for old, each in file.tensors.items()}
    file.changed(tensors=renamed).write(tmp_path / "mmproj.gguf")
    assert_sees(shutil.copy(FOLDER / name / "model.gguf", tmp_path), name)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "idefics3", "gemma4_small", "mistral3"])
def test_without_its_mmproj_a_vision_model_serves_text_and_says_how_to_get_images(tmp_path, name):
    llm = LLM(shutil.copy(FOLDER / name / "model.gguf", tmp_path), max_logprobs=-1, **EXACT)

    [result] = llm.generate([{"prompt_token_ids": TOKENS}], ONE_TOKEN)

    assert_close(next_logprobs(result), EXPECTED[f"{name}.text"].log_softmax(0), rtol=0, atol=2e-4)
    assert sum("mmproj" in note for note in llm._engine.ready.plan.notes) == 1
    with pytest.raises(RequestError, match="put the model's mmproj in the same folder"):
        llm.chat(MESSAGES, ONE_TOKEN)


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "message"),
    [
        ("idefics3", {"clip.projector_type": "mlp"}, {}, "projector type 'mlp'.*move this one away"),
        ("idefics3", {"clip.vision.feature_layer": 1}, {}, "clip.vision.feature_layer to 1"),
        ("mistral3", {}, {"mm.patch_merger.weight": None}, "Pixtral 12B.*Move it away"),
        ("gemma4_small", {}, {"v.blk.0.ffn_up.output_max": None}, "no tensor for .*up_proj.output_max"),
        ("gemma4_projected", {}, {"v.patch_norm.1.bias": floats(np.ones(100))}, "patch_norm.1.bias .* has shape"),
    ],
)
def test_an_mmproj_that_cannot_be_served_is_refused(tmp_path, name, metadata, tensors, message):
    read_contents(FOLDER / name / "mmproj.gguf").changed(metadata, tensors).write(tmp_path / "mmproj.gguf")
    with pytest.raises(StartupError, match=message):
        plan_for(locate(shutil.copy(FOLDER / name / "model.gguf", tmp_path)).folder)


ODD_VALUES = None, 0, 1, 3, -1, 2**31 - 1, 0.0, 1e-30, 1e30, float("nan"), True, "x", [0], [1, 2], [0.5]
ALL_FILES = sorted(str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.gguf"))


@pytest.mark.parametrize("name", ALL_FILES)
def test_odd_metadata_and_missing_tensors_are_refused_or_work(tmp_path, name):
    file, generator, path = read_contents(FOLDER / name), random.Random(name), tmp_path / Path(name).name
    if "/" in name:
        shutil.copytree((FOLDER / name).parent, tmp_path, dirs_exist_ok=True)
    keys = [key for key in file.metadata if not key.startswith(("general.", "tokenizer."))]
    changes = [({generator.choice(keys): generator.choice(ODD_VALUES)}, {}) for _ in range(4)]
    for metadata, tensors in *changes, ({}, {generator.choice(list(file.tensors)): None}):
        file.changed(metadata, tensors).write(path)
        with suppress(StartupError):
            plan_for(locate(str(path.with_stem("model") if "/" in name else path)).folder)
