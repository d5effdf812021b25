import io
import json

import av
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from nybble import LLM, SamplingParams
from nybble.runner import model_runner
from tests.support import checkpoints
from tests.support.checkpoints import write_tiny
from tests.support.families import OTHER_VISION, QWEN_VISION, VISION, small_step
from tests.support.marks import slow
from tests.support.media import video_file
from tests.support.ranks import Rank
from tests.support.vision import VisionOracle, data_url, noise, user

ORDINARY = list(range(20, 384))  # transformers would take a placeholder in the output for an image's.
EVERYTHING = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=-1, allowed_token_ids=ORDINARY)
IMAGES = [noise(170, 95), noise(60, 200, 1), noise(900, 700, 2)]
REPLY = {"role": "assistant", "content": [{"type": "text", "text": "Hello."}]}
TURNS = [user("What is", IMAGES[0], "and", IMAGES[1]), REPLY, user(IMAGES[2], "Please count")]


def error(oracle, inputs, messages, **options):
    """The largest in any logprob, over a prefill and some decoding."""
    [result] = LLM(oracle.folder, max_logprobs=-1, **options).chat(messages, EVERYTHING)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    [output] = result.outputs
    found = torch.tensor([[step[token].logprob for token in sorted(step)] for step in output.logprobs])
    return (found - oracle.logprobs(inputs, output.token_ids[:-1])[-len(found) :]).abs().max()


@pytest.mark.parametrize(
    ("family", "weight_format"),
    [*((family, "awq") for family in VISION + OTHER_VISION), *(slow(family, "float") for family in VISION)],
)
def test_images_over_several_turns(tmp_path, family, weight_format, monkeypatch):
    oracle = VisionOracle(tmp_path, write_tiny(tmp_path, family, weight_format))
    inputs = oracle.inputs(TURNS, IMAGES)
    assert error(oracle, inputs, TURNS, dtype="float32", kernels="reference") < 1e-3
    assert error(oracle, inputs, TURNS) < 0.25
    monkeypatch.setattr(model_runner, "_HEAP_PATCHES", 0)  # So the encoder reuses buffers, as for a large image.
    assert error(oracle, inputs, TURNS, dtype="float32", max_num_batched_tokens=small_step(family, 7)) < 1e-3


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_images_reach_a_decoder_with_experts(tmp_path, family):
    oracle = VisionOracle(tmp_path, write_tiny(tmp_path, family))
    assert error(oracle, oracle.inputs(TURNS, IMAGES), TURNS, dtype="float32", max_num_batched_tokens=7) < 1e-3


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("family", [*VISION, *map(slow, ["qwen3_5", *OTHER_VISION])])
def test_as_transformers_saves_it(tmp_path, family, original_format):
    oracle = VisionOracle(tmp_path, write_tiny(tmp_path, family))
    inputs = oracle.inputs(TURNS, IMAGES)
    oracle.model.save_pretrained(tmp_path, save_original_format=original_format)
    (tmp_path / "preprocessor_config.json").unlink()
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": oracle.images.to_dict()}))
    assert error(oracle, inputs, TURNS, dtype="float32") < 1e-3


@pytest.mark.parametrize("family", [*VISION, slow("gemma4_small")])
def test_quantizing_at_load_leaves_the_vision_encoder_as_it_is(tmp_path, family):
    oracle = VisionOracle(tmp_path, write_tiny(tmp_path, family))
    inputs = oracle.inputs(TURNS, IMAGES)
    assert 1e-3 < error(oracle, inputs, TURNS, quantization="int8") < 0.4
    shards = LLM(tmp_path, quantization="int4")._engine.ready.plan.ranks[0].weights
    assert {shard.spec.element for shard in shards if shard.role.startswith("visual.")} == {"bfloat16"}


def test_a_quantized_vision_encoder_never_rounds_its_activations_to_8_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_is_quantized", lambda module, recipe: module.endswith(("fc1", "fc2")))
    model, pixels = write_tiny(tmp_path, "qwen2_vl", "awq"), torch.randn(1, 56, 84, 3)
    assert any(name.endswith("fc1.qweight") for name in load_file(tmp_path / "model.safetensors"))
    oracle = VisionOracle(tmp_path, model)
    assert error(oracle, oracle.inputs(TURNS, IMAGES), TURNS) < 0.02
    found, expected = (Rank(tmp_path, dtype=dtype).model.visual(pixels) for dtype in ("auto", "float32"))
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("family", [*QWEN_VISION, "qwen3_5"])
def test_listed_frames_beside_an_image(tmp_path, family):
    oracle = VisionOracle(tmp_path, write_tiny(tmp_path, family))
    side = 2 * oracle.images.patch_size
    frames = [noise(3 * side, 2 * side, seed) for seed in range(6)]
    video = {"type": "video", "video": list(map(data_url, frames)), "fps": 0.8}
    messages = [user(video, "and", IMAGES[0], "What is")]
    inputs = oracle.inputs(messages, IMAGES[:1], frames, [number / 0.8 for number in range(6)])
    assert error(oracle, inputs, messages, dtype="float32", max_num_batched_tokens=7) < 1e-3


@pytest.mark.parametrize("family", [*QWEN_VISION, slow("qwen3_5")])
def test_a_video_file_has_the_times_of_the_frames_that_were_sampled(tmp_path, family):
    oracle = VisionOracle(tmp_path, write_tiny(tmp_path, family))
    side = 2 * oracle.images.patch_size
    content = video_file([noise(3 * side, 2 * side, seed) for seed in range(16)], rate=4)
    with av.open(io.BytesIO(content)) as container:
        decoded = [(frame.to_image(), frame.time) for frame in container.decode(video=0)]
    frames, times = zip(*decoded[::3], strict=True)  # Four seconds at 1.5 a second, from the first to the last.
    messages = [user({"type": "video_url", "video_url": {"url": data_url(content, "video/mp4")}}, "What is")]
    inputs = oracle.inputs(messages, frames=list(frames), times=times)
    assert error(oracle, inputs, messages, dtype="float32", mm_processor_kwargs={"fps": 1.5}) < 1e-3


def test_pan_and_scan_adds_crops_of_the_long_images(tmp_path):
    oracle, images = VisionOracle(tmp_path, write_tiny(tmp_path, "gemma3")), [*IMAGES[:2], noise(90, 85)]
    options, messages = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 50}, [user("What is", *images)]
    inputs = oracle.inputs(messages, images, **options)
    assert len(inputs["pixel_values"]) == 3 + 4 + 1
    assert error(oracle, inputs, messages, dtype="float32", mm_processor_kwargs=options) < 1e-3


@pytest.mark.parametrize("family", ["gemma4_large", slow("gemma4_small")])
def test_gemma4_sees_a_video_as_timed_frames(tmp_path, family):
    oracle, frames = VisionOracle(tmp_path, write_tiny(tmp_path, family)), [noise(90, 50, seed) for seed in range(7)]
    video = {"type": "video", "video": list(map(data_url, frames)), "fps": 0.04, "num_frames": 3}
    messages = [user(video, "and", IMAGES[0], "What is")]
    inputs = oracle.inputs(messages, IMAGES[:1], frames[:6:2], [0, 50, 100])
    assert error(oracle, inputs, messages, dtype="float32", max_num_batched_tokens=small_step(family, 30)) < 1e-3


def test_an_image_that_no_step_could_hold_is_refused_and_text_is_served(tmp_path):
    write_tiny(tmp_path, "gemma3")
    llm, remedy = LLM(tmp_path, max_num_batched_tokens=15), "Raise --max-num-batched-tokens to 16"
    assert any(remedy in note for note in llm._engine.ready.plan.notes)
    with pytest.raises(ValueError, match=rf"content\[1\]` has 16 tokens.*{remedy}"):
        llm.chat([user("What is", IMAGES[0])])
    assert llm.chat([user("What is")], SamplingParams(max_tokens=1))[0].outputs[0].token_ids


@pytest.mark.parametrize("family", [*VISION, *map(slow, OTHER_VISION)])
def test_text_is_the_same_with_the_vision_encoder_left_out(tmp_path, family):
    model = write_tiny(tmp_path, family)
    llm = LLM(tmp_path, dtype="float32", language_model_only=True)
    assert not any(shard.role.startswith("visual") for shard in llm._engine.ready.plan.ranks[0].weights)
    prompt = list(range(20, 60))
    [result] = llm.generate(prompt, SamplingParams(prompt_logprobs=0, max_tokens=1))
    found = [step[token].logprob for token, step in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
    expected = model(torch.tensor([prompt])).logits[0].log_softmax(1)[range(39), prompt[1:]]
    assert_close(torch.tensor(found), expected, rtol=0, atol=1e-3)
    with pytest.raises(ValueError, match=r"content\[0\].*--language-model-only"):
        llm.chat([user(IMAGES[0])])
