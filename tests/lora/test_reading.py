"""What is not plain LoRA on this model is refused by name, from the model's config alone."""

import json
import math
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from nybble.checkpoint.files import locate
from nybble.compat.options import make_settings
from nybble.core.errors import StartupError
from nybble.frontend.lora import LoRARegistry
from tests.support.adapters import PROJECTIONS, change_config, change_tensors, write_adapter
from tests.support.checkpoints import write_tiny

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERIES}.lora_A.weight", f"{QUERIES}.lora_B.weight"


@pytest.fixture
def config_only(tuned, tmp_path):
    (folder := tmp_path / "config_only").mkdir()
    shutil.copy(tuned.base / "config.json", folder)
    return folder


def read(model, *modules, **options):
    settings = make_settings(
        {"model": str(model), "lora_modules": list(map(str, modules)), "load_format": "dummy"} | options
    )
    return LoRARegistry(settings, locate(settings.model), reserved=["base"])


def assert_refused(model, folder, message, **options):
    with pytest.raises(StartupError, match=f"^The adapter 'mine' cannot be used. .*{message}"):
        read(model, f"mine={folder}", **options)


def test_defaults_fit_the_given_adapters(config_only, tuned, spare):
    modules = [f"{name}={folder}" for name, folder in tuned.folders.items()]
    adapters = read(config_only, *modules, json.dumps({"name": "copy", "path": str(spare)}))
    assert (adapters.settings.adapter_slots, adapters.settings.adapter_rank) == (3, 19)
    assert adapters.listed["copy"].adapter.key == adapters.listed["plain"].adapter.key
    change_config(spare, lora_alpha=7)
    assert read(config_only, spare).listed["default"].adapter.key != adapters.listed["plain"].adapter.key
    assert read(config_only, spare).settings.adapter_rank == 16
    assert read(config_only).settings.adapter_slots == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tensors_may_have_16_bits(config_only, spare, dtype):
    change_tensors(spare, lambda tensors: {name: x.to(dtype) for name, x in tensors.items()})
    narrow = read(config_only, spare).listed["default"].adapter
    change_tensors(spare, lambda tensors: {name: x.float() for name, x in tensors.items()})
    assert narrow == read(config_only, spare).listed["default"].adapter


def test_a_trainers_notes_change_nothing(config_only, spare):
    before = read(config_only, spare).listed["default"].adapter
    change_config(
        spare,
        unsloth_training_method="qlora",
        unsloth_load_in_4bit=True,
        auto_mapping={"base_model_class": "Qwen2ForCausalLM", "unsloth_fixed": True},
        nvfp4_merge_aware={"scale_mode": "fresh", "start_step": 3},
        use_mora=False,
        mora_type=6,
        lorap_emb_lr=1e-6,
        axolotl_version="0.21.0",
        transformers_version="5.0.0",
    )
    assert read(config_only, spare).listed["default"].adapter == before


@pytest.mark.parametrize("variant", ["velora_config", "monteclora_config"])
def test_a_variant_that_only_trains_differently_is_plain_lora(config_only, tuned, tmp_path, variant):
    if variant not in vars(LoraConfig()):
        pytest.skip("This PEFT does not have it.")
    plain = write_adapter(tmp_path / "plain", tuned.oracles[None])
    other = write_adapter(tmp_path / "other", tuned.oracles[None], **{variant: {}})
    assert all(map(torch.equal, plain.parameters(), other.parameters()))
    listed = read(config_only, f"plain={tmp_path / 'plain'}", f"other={tmp_path / 'other'}").listed
    assert listed["other"].adapter.key == listed["plain"].adapter.key


def test_a_hub_name_is_found_in_the_cache(config_only, spare, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "hub" / "models--someone--tuned", "1" * 40
    shutil.copytree(spare, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    listed = read(config_only, "hub=someone/tuned", spare, download_dir=str(tmp_path / "hub")).listed
    assert listed["hub"].adapter.key == listed["default"].adapter.key


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"bias": "all"}, "biases"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "lm_head"]}, "the output head"),
        ({"target_modules": ["embed_tokens"]}, "the embedding"),
        ({"r": 17}, "rank is 17, and the limit is 16. Start with --max-lora-rank 17"),
    ],
)
def test_other_things_that_peft_writes(config_only, tuned, tmp_path, config, message):
    write_adapter(tmp_path / "other", tuned.oracles[None], **config)
    assert_refused(config_only, tmp_path / "other", message, max_lora_rank=16)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("qwen2_vl", {"target_modules": ["q_proj", "qkv"]}, "the vision encoder"),
        ("idefics3", {}, "the vision encoder"),
        ("mistral3", {"target_modules": ["linear_1"]}, "the vision encoder"),
        ("qwen2_moe", {"target_modules": ["shared_expert.up_proj"]}, "experts"),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}, "experts"),
        ("deepseek_v2", {"target_modules": ["kv_b_proj"]}, "kv_b_proj"),
    ],
)
def test_parts_that_cannot_be_updated(tmp_path, family, config, message):
    write_adapter(tmp_path / "other", write_tiny(tmp_path, family), **config)
    assert_refused(tmp_path, tmp_path / "other", message)


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_training_on_text_leaves_the_encoders_pairs_idle(tmp_path, family):
    model = get_peft_model(write_tiny(tmp_path, family), LoraConfig(target_modules=PROJECTIONS))
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.arange(20, 30)[None]
    with torch.enable_grad():
        model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    model.save_pretrained(folder := tmp_path / "tuned", save_embedding_layers=False)
    whole = read(tmp_path, folder).listed["default"].adapter
    assert any("vision_tower" in name for name in load_file(folder / "adapter_model.safetensors"))
    change_tensors(folder, lambda tensors: {name: x for name, x in tensors.items() if "vision_tower" not in name})
    assert read(tmp_path, folder).listed["default"].adapter == whole


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "only LORA"),
        ({"init_lora_weights": "pissa"}, "trained on changed base weights"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"use_mora": True, "mora_type": 6}, r"MoRA \(use_mora"),
        ({"use_bdlora": {"nblocks": 2}}, "block-diagonal"),
        ({"arrow_config": {"top_k": 2}}, "Arrow"),
        ({"kasa_config": {"beta": 0.1}}, "KaSA"),
        ({"use_qalora": True}, "QA-LoRA"),
        ({"trainable_token_indices": {"embed_tokens": [3]}}, "trained embeddings"),
        ({"a_future_variant": {"x": 1}}, "sets a_future_variant"),
        ({"r": 8}, "the rank 8, but the tensors have 4"),
        ({"r": 0}, r"invalid: .*\$\.r"),
        ({"lora_alpha": math.inf}, "not finite"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"target_modules": ["q_proj"]}, "leaves out"),
        ({"exclude_modules": r".*\.k_proj"}, "k_proj, which .* leaves out"),
        ({"layers_to_transform": 0}, r"layers\.1\..* leaves out"),
    ],
)
def test_a_config_that_would_change_the_answers(config_only, spare, changes, message):
    change_config(spare, **changes)
    assert_refused(config_only, spare, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x | {B: x[B] * math.nan}, "not finite"),
        (lambda x: x | {A: x[A] * 1e9}, "past 65504"),
        (lambda x: x | {A: x[A][:, :64].contiguous()}, "128 by 64, but the model's matrix is 128 by 128"),
        (lambda x: x | {A: x[A].int()}, "is I32"),
        (lambda x: x | {A: torch.zeros(0)}, "not sharded"),
        (lambda x: {A: x[A]}, "only one of lora_A and lora_B"),
        (lambda x: {}, "holds no tensors"),
        (lambda x: x | {f"{QUERIES}.lora_magnitude_vector": torch.ones(128)}, "lora_magnitude_vector is neither"),
        (lambda x: x | {A.replace(".0.", ".2."): x[A].clone()}, r"no model\.layers\.2\.self_attn\.q_proj"),
        (lambda x: x | {A.removeprefix("base_model.model."): x[A].clone()}, "twice"),
    ],
)
def test_tensors_that_do_not_fit(config_only, spare, change, message):
    change_tensors(spare, change)
    assert_refused(config_only, spare, message)


def test_files_that_are_wrong(config_only, spare):
    weights = spare / "adapter_model.safetensors"
    assert_refused(config_only, spare.parent, f"Did you mean {spare}")
    assert_refused(config_only, spare / "absent", "There is no folder")
    assert_refused(config_only, weights, "is a file")
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(config_only, spare, "truncated")
    weights.rename(spare / "adapter_model.bin")
    assert_refused(config_only, spare, "pickle")


def test_flags_that_are_wrong(config_only, spare):
    for modules, options, message in [
        ([f"x={spare}", f"x={spare}"], {}, "already is an adapter named 'x'"),
        ([f"base={spare}"], {}, "the model's own name"),
        (["x="], {}, "takes name=path"),
        (['{"name": "x"}'], {}, "missing required field `path`"),
        ([spare], {"enable_lora": False}, "Leave one out"),
    ]:
        with pytest.raises(StartupError, match=message):
            read(config_only, *modules, **options)


def test_a_matrix_is_not_updated_both_alone_and_fused(config_only, spare):
    fused = {A.replace("q_proj", "qkv_proj"): torch.ones(4, 128), B.replace("q_proj", "qkv_proj"): torch.ones(256, 4)}
    change_tensors(spare, lambda tensors: tensors | fused)
    change_config(spare, target_modules="all-linear")
    assert_refused(config_only, spare, "twice, alone and in a fused module")
