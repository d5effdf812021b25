"""The figures, against those that transformers' logits give."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nybble.cli.main import main
from nybble.compare import comparison, report
from nybble.compare.comparison import Candidate, Comparison, compare
from nybble.core.errors import NybbleError
from nybble.core.settings import Settings
from tests.support.checkpoints import write_pooling, write_tiny
from tests.support.engines import request, run, start
from tests.support.quantizing import quantized, some_text, write_uneven


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    (folder / "text.txt").write_text(some_text(0, 250))
    return folder


@pytest.fixture(scope="module")
def oracles(folder):
    return write_tiny(folder / "my model", "llama"), write_tiny(folder / "[b]awq", "llama", "awq")


def arguments(a, b):
    return ["compare", a, b, "--text=text.txt", "--chunk-tokens=64", "--json"]


def test_the_figures_are_those_of_transformers(folder, oracles, in_this_process, monkeypatch, capsys, caplog):
    monkeypatch.chdir(folder)
    assert not main(arguments("my model --dtype float32", "[b]awq --dtype=float32 --max-num-batched-tokens 48"))
    found = json.loads(capsys.readouterr().out)
    tokens = AutoTokenizer.from_pretrained(folder / "my model").encode((folder / "text.txt").read_text())
    chunks = torch.tensor(tokens[:192]).view(3, 64)
    a, b = (each(chunks).logits[:, 31:63].flatten(0, 1).log_softmax(1) for each in oracles)
    divergences = (a.exp() * (a - b)).sum(1)
    assert (found["chunks"], found["scored_tokens"]) == (3, 96) and "only 3 of 12" in caplog.text
    assert found["mean_kl"] == pytest.approx(float(divergences.mean()), rel=1e-3)
    assert found["p99_kl"] == pytest.approx(float(divergences.quantile(0.99)), rel=1e-3)
    assert found["top_token_agreement"] == pytest.approx(float((a.argmax(1) == b.argmax(1)).float().mean()))
    for key, name, logprobs in ("a", "my model", a), ("b", "[b]awq", b):
        surprise = torch.nn.functional.nll_loss(logprobs, chunks[:, 32:].flatten())
        assert found[key]["perplexity"] == pytest.approx(float(surprise.exp()), rel=1e-3)
        assert found[key]["file_bytes"] == (folder / name / "model.safetensors").stat().st_size

    report.print_table(msgspec.convert(found, Comparison))
    table = capsys.readouterr().out
    assert all(each in table for each in ("[b]awq", f"{found['mean_kl']:.3g}", f"{found['a']['perplexity']:,.3f}"))


@pytest.mark.slow
def test_a_hybrid_that_was_calibrated_on_its_own_text(folder, tmp_path, in_this_process, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    source = write_uneven(tmp_path / "float", "qwen3_5_text", torch_dtype="float32", max_position_embeddings=64)
    out = quantized(source, tmp_path / "out", calibration=None, format="compressed-tensors")
    assert not main(arguments(f"{source} --dtype float32", f"{out} --dtype float32 --max-num-batched-tokens 24"))
    chunks = torch.tensor(AutoTokenizer.from_pretrained(source).encode((folder / "text.txt").read_text())[:192])
    models = (AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (source, out))
    a, b = (each(chunks.view(3, 64)).logits[:, 31:63].detach().log_softmax(2) for each in models)
    expected = float((a.exp() * (a - b)).sum(2).mean())
    assert json.loads(capsys.readouterr().out)["mean_kl"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_one_checkpoint_under_two_settings_and_splits(folder, oracles):
    command = [Path(sys.executable).with_name("nybble"), *arguments("my model", "--quantization int8 -tp 2")]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "only 3 of 12" in done.stderr, done.stderr
    found = json.loads(done.stdout)
    assert 0 < found["mean_kl"] < 0.01
    assert found["a"]["file_bytes"] == found["b"]["file_bytes"]
    assert found["a"]["memory_bytes"] > found["b"]["memory_bytes"]


def test_a_gpu_gives_the_same_distributions(folder, oracles, npus):
    npus()
    prompt, engine = list(range(3, 23)), start(folder / "my model", device="ascend", dtype="float16")
    [answer], _ = run(engine, [request(0, prompt, max_tokens=0, prompt_logprobs=0, distributions_from=15)])
    found = [np.frombuffer(each.distribution, np.float32) for each in answer.prompt_logprobs if each.distribution]
    expected = oracles[0](torch.tensor([prompt])).logits[0, 14:19].log_softmax(1)
    torch.testing.assert_close(torch.tensor(np.stack(found)), expected, atol=0.05, rtol=0)


def test_what_cannot_be_compared_is_refused_before_anything_loads(folder, oracles, tmp_path, monkeypatch):
    monkeypatch.delattr(Candidate, "distributions")

    def refusal(other, chunk_tokens=64):
        with pytest.raises(NybbleError) as caught:
            a, b = (Candidate(each.name, Settings(model=str(each))) for each in (folder / "my model", other))
            compare(a, b, folder / "text.txt", 12, chunk_tokens)
        return str(caught.value)

    assert "lower --chunk-tokens" in refusal(folder / "[b]awq", 512)
    write_tiny(tmp_path, "llama", max_position_embeddings=32)
    assert "reads at most 32" in refusal(tmp_path)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "different vocabularies" in refusal(tmp_path)
    write_pooling(tmp_path / "bert", "BertModel")
    assert "gives vectors" in refusal(tmp_path / "bert")


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr("nybble.cli.compare.log_to_stderr", lambda level: None)
    monkeypatch.setattr("nybble.cli.compare.unwind_on_signals", lambda: None)


@pytest.mark.parametrize("flags", ["--lora-modules a=b", "--port 1", "--max-model-len 8", "--dtype 'half", "-tp 1 2"])
def test_flags_that_would_change_nothing_or_are_malformed(in_this_process, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "model", flags])
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_flags_alone_mean_the_very_same_model(in_this_process, monkeypatch):
    def stop(a, b, *_):
        assert b == msgspec.structs.replace(a, quantization="int4", dtype="auto") and b.revision == "v2"
        raise KeyboardInterrupt

    monkeypatch.setattr(comparison, "Candidate", lambda name, settings: settings)
    monkeypatch.setattr(comparison, "compare", stop)
    assert main(["compare", "org/model --revision v2 --dtype float32", "--quantization int4"]) == 130
