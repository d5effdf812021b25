"""A GGUF through the library and the commands, against transformers on the same dequantized weights."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from nybble import LLM, LoRARequest, SamplingParams
from nybble.checkpoint.files import locate
from nybble.cli.main import main
from nybble.core.errors import RequestError, StartupError
from nybble.core.settings import Settings
from nybble.executor.ipc import WorkerContext
from nybble.executor.start import load_model
from tests.support.adapters import token_logprobs, write_adapter
from tests.support.gguf_files import VOCABULARY, tiny_qwen3
from tests.support.server import NYBBLE
from tests.support.tiny_tokenizer import write_tokenizer

PROMPT = list(range(10, 370, 9))


@pytest.fixture
def path(tiny, tmp_path):
    return tiny.write(tmp_path / "model.gguf")


@pytest.fixture
def model(tiny_and_model):
    return tiny_and_model[1]


@pytest.fixture
def twin(model, tmp_path):
    """The same weights in safetensors."""
    model.save_pretrained(tmp_path / "twin")
    write_tokenizer(tmp_path / "twin", VOCABULARY)
    return tmp_path / "twin"


def error_of(llm, model, **options):
    """The largest error in the log-probabilities of a prompt's tokens."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [result] = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False, **options)
    found = [row[token].logprob for row, token in zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)]
    return (torch.tensor(found) - token_logprobs(model, PROMPT)).abs().max()


def test_it_answers_as_transformers_does_also_with_an_adapter(path, model, tmp_path):
    merged = write_adapter(tmp_path / "adapter", model)
    with LLM(path, dtype="float32", enable_lora=True, quantization="gguf", load_format="gguf") as llm:
        assert error_of(llm, model) < 1e-3 and error_of(llm, merged) > 0.1
        assert error_of(llm, merged, lora_request=LoRARequest("a", 1, str(tmp_path / "adapter"))) < 1e-3
        with pytest.raises(RequestError, match=r"It is a GGUF.*PEFT"):
            error_of(llm, model, lora_request=LoRARequest("b", 2, str(path)))


def test_a_restart_refuses_a_changed_code_or_scale_and_nothing_stays_mapped(tiny, path):
    arguments = Settings(model=str(path)), locate(str(path)), WorkerContext()
    first = load_model(*arguments)
    assert str(path) not in Path("/proc/self/maps").read_text()
    kind, content = tiny.tensors["blk.0.attn_k.weight"]
    for place in 4, -1:
        changed = content.copy()
        changed[-1, place] ^= 1
        tiny.changed(tensors={"blk.0.attn_k.weight": (kind, changed)}).write(path)
        with pytest.raises(StartupError, match="files have changed"):
            load_model(*arguments, first.plan)
    tiny.write(path)
    assert load_model(*arguments, first.plan).plan == first.plan


def test_a_gguf_drafts_for_safetensors(path, twin):
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    answers = []
    for options in {}, {"speculative_config": {"model": str(path)}, "load_format": "safetensors"}:
        with LLM(twin, dtype="float32", **options) as llm:
            answers.append(llm.generate("Hello", params, use_tqdm=False)[0].outputs[0].token_ids)
    assert answers[0] == answers[1]


def test_another_tokenizer_stands_in_for_one_that_is_not_supported(tiny, twin, tmp_path):
    path = tiny.changed({"tokenizer.ggml.model": "rwkv"}).write(tmp_path / "model.gguf")
    with LLM(path, tokenizer=str(twin)) as llm:
        [result] = llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=1), use_tqdm=False)
    assert result.prompt.startswith("<|im_start|>user")


def test_a_float_gguf_can_be_quantized_at_load(tmp_path):
    contents, model = tiny_qwen3(tmp_path, "F16")
    with LLM(contents.write(tmp_path / "model.gguf"), quantization="int8", dtype="float32") as llm:
        assert 1e-3 < error_of(llm, model) < 1


@pytest.mark.parametrize(
    ("is_gguf", "options", "phrase"),
    [
        (True, {"quantization": "int4"}, "checkpoint's are GGUF.* Leave the flag out"),
        (True, {"quantization": "awq"}, "checkpoint's are gguf"),
        (True, {"load_format": "dummy"}, "--load-format dummy is not for the GGUF"),
        (False, {"load_format": "gguf"}, "--load-format gguf.*twin:Q4_K_M"),
        (False, {"quantization": "gguf"}, "--quantization gguf.*not read as a GGUF"),
    ],
)
def test_a_flag_for_another_container_is_refused(path, twin, is_gguf, options, phrase):
    with pytest.raises(StartupError, match=phrase):
        LLM(path if is_gguf else twin, **options)


def test_quantize_refuses_it(path, tmp_path, capsys):
    assert main(["quantize", str(path), str(tmp_path / "out")]) == 1
    assert f"{path} is a GGUF" in capsys.readouterr().err


@pytest.mark.slow
def test_compare_and_chat(path, twin, tmp_path):
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    flags = ["--text", text, "--chunks", "1", "--chunk-tokens", "64", "--json"]
    report = json.loads(subprocess.check_output([*NYBBLE, "compare", twin, path, *flags]))
    assert report["b"]["file_bytes"] == path.stat().st_size and report["b"]["weights"].startswith("GGUF")
    assert report["mean_kl"] < 0.05
    assert subprocess.check_output([*NYBBLE, "chat", path, "--max-tokens", "8"], input=b"Hello").strip()
