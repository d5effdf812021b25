"""A folder with what Kimi publishes: a tiktoken vocabulary, code that is not run, and in K2.5 only experts in int4."""

import base64
import json
from dataclasses import replace

import pytest
import torch

from nybble import LLM, SamplingParams
from nybble.core.errors import NybbleError
from tests.support.checkpoints import RECIPES, write_tiny
from tests.support.marks import slow

TEMPLATE = "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}<|im_assistant|>"
NAMED = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_assistant|>"]
INT4_EXPERTS = replace(RECIPES["ct"], group_size=32, skipped=r"self_attn|shared_experts|mlp\.\w+_proj")


def write_kimi(folder, family, recipe):
    oracle = write_tiny(folder, family, recipe)
    for path in *folder.glob("token*"), *folder.glob("chat_template*"), folder / "generation_config.json":
        path.unlink()
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling.Model"}}
    decoder = config.get("text_config", config)
    decoder |= {"model_type": "kimi_k2", "eos_token_id": 257, "quantization_config": config.pop("quantization_config")}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {256 + n: {"content": token, "special": True} for n, token in enumerate(NAMED)},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    files = {"config.json": json.dumps(config), "tokenizer_config.json": json.dumps(settings)}
    files["tiktoken.model"] = "".join(f"{base64.b64encode(bytes([n])).decode()} {n}\n" for n in range(256))
    files |= {"chat_template.jinja": TEMPLATE} | dict.fromkeys(("tokenization_kimi.py", "modeling.py"), "1 / 0")
    for name, text in files.items():
        (folder / name).write_text(text)
    return oracle


@pytest.mark.parametrize(("family", "recipe"), [slow("deepseek_v3", "fp8"), ("kimi_k25", INT4_EXPERTS)])
def test_it_chats_as_transformers_does_and_refuses_images(tmp_path, family, recipe):
    oracle, prompt = write_kimi(tmp_path, family, recipe), [259, *"Hi, 世界".encode(), 258, 260]
    with LLM(tmp_path, dtype="float32", max_model_len=64) as llm:
        params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
        [result] = llm.chat([{"role": "user", "content": "Hi, 世界"}], params)
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        with pytest.raises(NybbleError, match="only text"):
            llm.chat([{"role": "user", "content": [image]}], params)
    found = list(result.outputs[0].token_ids)
    assert result.prompt_token_ids == prompt
    assert found == oracle(torch.tensor([prompt + found[:-1]])).logits[0, -5:].argmax(1).tolist()
