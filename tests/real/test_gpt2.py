"""Published weights through the transformers fallback."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nybble import LLM, SamplingParams
from tests.support.hub import GPT2, downloaded

pytestmark = pytest.mark.slow
PROMPTS = ["The Eiffel Tower stands in the city of", "def fibonacci(n):", " Naïve café prices, in 1999,\n\nwere"]


def test_float32_gives_transformers_greedy_tokens():
    folder = downloaded(GPT2)
    tokenizer, oracle = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    llm = LLM(folder, dtype="float32", max_num_batched_tokens=16, max_num_seqs=4)
    results = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=32))
    for text, result in zip(PROMPTS, results, strict=True):
        prompt, [output] = tokenizer.encode(text), result.outputs
        assert result.prompt_token_ids == prompt
        # One pass over our own tokens checks each greedy choice, and is far quicker than generating.
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + output.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        assert output.token_ids == logits.argmax(1).tolist()
        assert output.text == tokenizer.decode(output.token_ids)
