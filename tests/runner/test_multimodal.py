"""On the CPU kernels, a chunk boundary, a cache hit or a preemption inside an image changes no bit."""

import pytest

from nybble import LLM, EngineError, SamplingParams
from nybble.backends.host import instruction_sets
from nybble.runner.model_runner import EncoderRunner
from tests.support.checkpoints import write_tiny
from tests.support.families import VISION, small_step
from tests.support.marks import slow
from tests.support.vision import noise, user

PARAMS = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=5)
FIRST, SECOND = noise(250, 200), noise(250, 200, 1)
CHATS = [[user(*parts)] for parts in [(FIRST, "What is"), (SECOND, "What is"), ("Hello", SECOND, FIRST), (FIRST, "a")]]


def answers(llm, chats=CHATS):
    return [result.outputs for result in llm.chat(chats, PARAMS)]


def load(llm):
    return llm._engine.step().stats


@pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels")
@pytest.mark.parametrize("family", [*VISION, "gemma3", slow("mistral3"), slow("gemma4_large")])
def test_same_bits(tmp_path, family):
    write_tiny(tmp_path, family, "awq")
    plain = LLM(tmp_path, enable_prefix_caching=False, enforce_eager=True, threads=1)
    alone = [answers(plain, chat)[0] for chat in CHATS]
    assert alone[0] != alone[1]

    llm = LLM(tmp_path, max_num_batched_tokens=small_step(family, 13), block_size=7, threads=3)
    assert answers(llm) == alone
    encoded = load(llm).encoded_mm_items
    assert answers(llm) == alone
    assert load(llm).encoded_mm_items == encoded

    longest = max(len(result.prompt_token_ids) for result in plain.chat(CHATS, SamplingParams(max_tokens=1)))
    tight = LLM(tmp_path, block_size=2, num_gpu_blocks_override=longest + 24)
    many = SamplingParams(temperature=0, max_tokens=longest, ignore_eos=True, logprobs=5)
    assert [result.outputs for result in tight.chat(CHATS, many)] == [each.outputs for each in plain.chat(CHATS, many)]
    assert load(tight).preemptions > 0


@pytest.mark.parametrize("options", [{"image_mean": [0.1, 0.2, 0.3]}, {"resample": 0}, {"max_pixels": 20000}])
def test_processing_settings_are_part_of_the_key(tmp_path, options):
    write_tiny(tmp_path, "qwen2_vl")
    llm = LLM(tmp_path)
    before = answers(llm, CHATS[0])
    [changed] = llm.chat(CHATS[0], PARAMS, mm_processor_kwargs=options)
    assert changed.num_cached_tokens == 0
    assert [changed.outputs] == answers(LLM(tmp_path, mm_processor_kwargs=options), CHATS[0]) != before


def test_the_same_bytes_in_another_shape_are_another_image(tmp_path):
    write_tiny(tmp_path, "qwen2_vl")
    llm, wide = LLM(tmp_path), noise(280, 112)
    tall = wide.resize((112, 280))
    tall.frombytes(wide.tobytes())
    first, second = (llm.chat([user(image)], PARAMS)[0] for image in (wide, tall))
    assert first.prompt_token_ids == second.prompt_token_ids
    assert (second.num_cached_tokens, load(llm).encoded_mm_items) == (0, 2)


def test_an_image_that_cannot_be_encoded_fails_alone_and_can_be_sent_again(tmp_path, monkeypatch):
    write_tiny(tmp_path, "qwen3_vl")
    llm, expected, encode = LLM(tmp_path), answers(LLM(tmp_path)), EncoderRunner._encode
    outputs = []

    def fail_once(*arguments):
        monkeypatch.setattr(EncoderRunner, "_encode", encode)
        raise MemoryError

    monkeypatch.setattr(EncoderRunner, "_encode", fail_once)
    step = llm._engine.step
    monkeypatch.setattr(llm._engine, "step", lambda: outputs.extend((report := step()).outputs) or report)
    with pytest.raises(EngineError, match="could not be encoded"):
        answers(llm, CHATS[:2])
    assert [output.finish for output in outputs if output.finish] == ["error", "length"]
    assert answers(llm) == expected
