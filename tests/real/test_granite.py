import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.hub import downloaded
from tests.support.server import serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def granite():
    return downloaded("ibm-granite/granite-3.1-1b-a400m-instruct")


def reply(server, messages, **options):
    completions = server.client().chat.completions
    return completions.create(model="granite", messages=messages, temperature=0, max_tokens=32, **options).choices[0]


def test_float32_gives_transformers_tokens_and_logprobs(granite):
    tokenizer = AutoTokenizer.from_pretrained(granite)
    oracle = AutoModelForCausalLM.from_pretrained(granite, dtype=torch.float32)
    with serving(granite, "--dtype", "float32", "--served-model-name", "granite") as server:
        for question in "Why is the sky blue?", "Write a Python function that reverses a string.":
            # The template's own system message has today's date.
            messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            expected = oracle.generate(
                **inputs, max_new_tokens=32, do_sample=False, output_logits=True, return_dict_in_generate=True
            )
            tokens = expected.sequences[0, inputs["input_ids"].shape[1] :].tolist()
            steps = reply(
                server, messages, logprobs=True, extra_body={"return_tokens_as_token_ids": True}
            ).logprobs.content
            assert [step.token for step in steps] == [f"token_id:{token}" for token in tokens]
            best = torch.cat(expected.logits).log_softmax(1).amax(1)
            torch.testing.assert_close(torch.tensor([step.logprob for step in steps]), best, rtol=0, atol=1e-3)


@pytest.mark.parametrize("split", ["", "-tp 3 -ep"])
def test_int4_holds_a_conversation(granite, split):
    turns = [
        ("My name is Ada. What is the capital of France?", "Paris"),
        ("Which river flows through that city?", "Seine"),
        ("What is 12 times 12?", "144"),
        ("What did I say my name was?", "Ada"),
    ]
    messages = [{"role": "system", "content": "Answer in one short sentence."}]
    with serving(granite, "--quantization", "int4", "--served-model-name", "granite", *split.split()) as server:
        for question, fact in turns:
            messages.append({"role": "user", "content": question})
            choice = reply(server, messages)
            print(question, choice.message.content)
            assert fact in choice.message.content
            assert choice.finish_reason == "stop"
            messages.append({"role": "assistant", "content": choice.message.content})
