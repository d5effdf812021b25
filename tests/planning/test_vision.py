import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel

from nybble.core.devices import Device
from nybble.core.errors import StartupError
from tests.support.checkpoints import write_tiny
from tests.support.ranks import plan_for, specs_by_name

REAL_CONFIGS = Path(__file__).parents[3] / "shared" / "checkpoints"
QWEN_7B = {
    "model_type": "qwen2_5_vl",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vision_config": {"hidden_size": 1280},
}


def plan_in(folder, gib, **options):
    device = Device(kernels="avx2", threads=8, free_bytes=int(gib * 2**30))
    return plan_for(folder, [device], load_format="dummy", **options)[0]


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_7B))
    return lambda gib, **options: plan_in(tmp_path, gib, quantization="int4", **options)


def test_the_size_of_an_image_follows_memory_and_context(plan):
    assert plan(64).limits.mm_item_tokens == 4096
    assert plan(64, max_model_len=2000).limits.mm_item_tokens == 1000
    for tokens in 100, 9000:
        assert plan(64, mm_processor_kwargs={"max_pixels": tokens * 28 * 28}).limits.mm_item_tokens == tokens
    small = plan(9)
    [rank] = small.ranks
    assert 16 < small.limits.mm_item_tokens < 4096
    assert any(f"Images are cut to {small.limits.mm_item_tokens:,} tokens" in note for note in small.notes)
    assert rank.weight_bytes + rank.step_bytes + rank.cache_bytes + rank.encoder_bytes <= 0.9 * 9 * 2**30


def test_without_the_vision_encoder_its_memory_is_free(plan):
    [whole], [text] = plan(64).ranks, plan(64, limit_mm_per_prompt={"image": 0, "video": 0}).ranks
    assert text.encoder_bytes == 0
    assert whole.weight_bytes - text.weight_bytes == pytest.approx(1.35e9, rel=0.05)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mm_processor_kwargs": {"max_pixel": 5}}, "no option 'max_pixel'"),
        ({"mm_processor_kwargs": {"size": 5}}, "`size` must be an object"),
        ({"mm_processor_kwargs": {"max_pixels": 16384 * 28 * 28}}, "images .* lower max_pixels"),
        ({"mm_encoder_cache_bytes": 1000}, "must hold the largest image"),
        ({"hf_overrides": {"rope_scaling": {"mrope_section": [1, 2, 3]}}}, "does not add up to 64"),
    ],
)
def test_what_cannot_work_is_refused(plan, options, words):
    with pytest.raises(StartupError, match=words):
        plan(9, **options)


def test_media_flags_say_that_a_text_model_has_no_use_for_them(tmp_path):
    write_tiny(tmp_path)
    [note] = plan_in(tmp_path, 8, limit_mm_per_prompt={"image": 4}, mm_processor_kwargs={"fps": 1}).notes
    assert "no effect: --limit-mm-per-prompt, --mm-processor-kwargs" in note


@pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason="the published configs are absent")
@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen2.5-VL-7B-Instruct-AWQ", 8.29),
        ("Qwen2.5-VL-72B-Instruct-AWQ", 73.41),
        ("Qwen2-VL-72B-Instruct", 73.40),
        ("Qwen3-VL-4B-Instruct", 4.44),
    ],
)
def test_published_configs_have_their_known_sizes(name, billions):
    plan = plan_in(REAL_CONFIGS / name, 256)
    specs = [spec for name, spec in specs_by_name(*plan.ranks).items() if name not in plan.ties]
    assert sum(spec.inputs * spec.outputs for spec in specs) / 1e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason="the published configs are absent")
@pytest.mark.parametrize(
    ("name", "largest", "is_whole"),
    [
        ("google--gemma-3", 256, True),
        ("google--gemma-4-26B-A4B", 1120, True),
        ("nvidia--Gemma-4-31B-IT-NVFP4", 1120, True),
        ("mistralai--Devstral-Small-2-24B", 4096, False),
    ],
)
def test_published_vision_encoders_have_the_weights_that_transformers_builds(name, largest, is_whole):
    folder = REAL_CONFIGS / "published" / name
    plan, config = plan_in(folder, 256), AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        tower = AutoModel.from_config(config.vision_config)
    theirs = sum(each.numel() for each in tower.parameters() if each.ndim in (2, 4))
    specs = specs_by_name(*plan.ranks)
    ours = [spec for name, spec in specs.items() if name.startswith("visual") and "projector" not in name]
    assert sum(spec.inputs * spec.outputs for spec in ours) == theirs
    limits = plan.limits
    assert (limits.mm_item_tokens, limits.whole_images) == (largest, is_whole)
    assert not is_whole or limits.max_num_batched_tokens >= largest + limits.max_num_seqs
