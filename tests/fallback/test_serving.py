"""What a user sees of the fallback: --model-impl, the plan, the log and the APIs."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from nybble.cli.main import main
from tests.support.decoders import change_config, write_decoder
from tests.support.server import serving

OWN_CODE = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model", "AutoTokenizer": ["own.Tokenizer", None]}
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize(
    ("model_type", "choice", "words"),
    [
        ("llama", "auto", "Model: Llama;"),
        ("llama", "native", "Model: Llama;"),
        ("llama", "vllm", "Model: Llama;"),
        ("llama", "transformers", "Model: LlamaForCausalLM (transformers);"),
        ("olmo", "auto", "The transformers fallback runs OlmoForCausalLM"),
        ("olmo", "native", "without --model-impl native"),
        ("olmo", "vllm", "'OlmoForCausalLM', which Nybble does not run"),
    ],
)
def test_model_impl(tmp_path, capsys, model_type, choice, words):
    write_decoder(tmp_path, model_type, num_hidden_layers=1)
    code, printed = main(["plan", str(tmp_path), "--model-impl", choice]), capsys.readouterr()
    is_refused = model_type == "olmo" and choice != "auto"
    assert bool(code) == is_refused
    assert words in (printed.err if is_refused else printed.out)


def add_own_code(folder):
    """Returns the file that importing it would make."""
    trace = folder / "ran"
    (folder / "own.py").write_text(f"open({str(trace)!r}, 'w').close()")
    change_config(folder, auto_map=OWN_CODE, attn_implementation="own/kernel", _attn_implementation="own/kernel")
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": OWN_CODE}))
    return trace


def test_a_model_that_only_its_own_code_defines_is_refused(tmp_path, capsys):
    write_decoder(tmp_path, "olmo", num_hidden_layers=1)
    trace = add_own_code(tmp_path)
    change_config(tmp_path, model_type="own", architectures=["OwnForCausalLM"])
    assert main(["plan", str(tmp_path), "--trust-remote-code"])
    assert "'OwnForCausalLM', which Nybble does not run" in capsys.readouterr().err
    assert not trace.exists()


@pytest.mark.slow
def test_every_api_gives_transformers_tokens_and_no_checkpoint_code_runs(tmp_path):
    model, tokenizer = write_decoder(tmp_path, "cohere2"), AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)[0, len(prompt) :].tolist()
    text, trace = tokenizer.decode(tokens, skip_special_tokens=True), add_own_code(tmp_path)
    assert len(tokens) == 8
    with serving(tmp_path, "--dtype", "float32", "--served-model-name", "tiny", "--trust-remote-code") as server:
        client, greedy = server.client(), {"model": "tiny", "temperature": 0}
        assert server.post("/tokenize", {"messages": MESSAGES}).json()["tokens"] == prompt
        assert client.completions.create(prompt=prompt, max_tokens=8, **greedy).choices[0].text == text
        chunks = client.chat.completions.create(messages=MESSAGES, max_tokens=8, stream=True, **greedy)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        assert client.responses.create(input=MESSAGES, max_output_tokens=8, **greedy).output_text == text
        message = server.post("/v1/messages", {"messages": MESSAGES, "max_tokens": 8} | greedy).json()
        assert message["content"][0]["text"] == text
        choice = {"structured_outputs": {"choice": ["Paris", "Lyon"]}}
        reply = client.chat.completions.create(messages=MESSAGES, extra_body=choice, **greedy)
        assert reply.choices[0].message.content in ("Paris", "Lyon")
        assert server.metric("prefix_cache_hits_total")
        assert "The transformers fallback runs Cohere2ForCausalLM" in server.log
        assert "The code that auto_map names in config.json is not run" in server.log
    assert not trace.exists()
