from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.server import serving

pytestmark = pytest.mark.slow
QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about rain.",
    "Übersetze: 日本語 🙂",
    "Why is the sky blue?",
]


def ask(server, question, **options):
    messages = [{"role": "user", "content": question}]
    return server.client().chat.completions.create(model="smol", messages=messages, max_tokens=32, **options)


@pytest.mark.parametrize("split", ["", "-tp 2 -pp 2"])  # Its 9 heads are cut into 6 and 3.
def test_float32_gives_transformers_tokens_and_logprobs(smollm, oracle, tokenizer, split):
    with serving(smollm, "--dtype", "float32", "--served-model-name", "smol", *split.split()) as server:
        for question in QUESTIONS:
            inputs = tokenizer.apply_chat_template(
                [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
            )
            expected = oracle.generate(
                **inputs, max_new_tokens=32, do_sample=False, output_logits=True, return_dict_in_generate=True
            )
            tokens = expected.sequences[0, inputs["input_ids"].shape[1] :].tolist()
            best = torch.cat(expected.logits).log_softmax(1).topk(5).values

            extra = {"return_tokens_as_token_ids": True}
            reply = ask(server, question, temperature=0, logprobs=True, top_logprobs=5, extra_body=extra)
            [choice] = reply.choices
            assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
            assert [step.token for step in choice.logprobs.content] == [f"token_id:{token}" for token in tokens]
            assert choice.message.content == tokenizer.decode(tokens, skip_special_tokens=True)
            found = torch.tensor([[top.logprob for top in step.top_logprobs] for step in choice.logprobs.content])
            torch.testing.assert_close(found, best, rtol=0, atol=1e-3)


def test_int8_answers_alike_alone_and_in_a_crowd_with_a_warm_cache(smollm):
    cases = [(question, logprobs) for question in QUESTIONS for logprobs in (False, True)]
    with serving(smollm, "--quantization", "int8", "--served-model-name", "smol") as server:

        def answer(case):
            return ask(server, case[0], seed=3, temperature=0.7, logprobs=case[1], extra_body={"top_k": 20})

        alone = [answer(case) for case in cases]
        with ThreadPoolExecutor(len(cases)) as pool:
            crowd = list(pool.map(answer, cases))
    assert [reply.choices for reply in crowd] == [reply.choices for reply in alone]
    assert all(reply.usage.prompt_tokens_details.cached_tokens >= 32 for reply in crowd)
    assert "Paris" in alone[0].choices[0].message.content
