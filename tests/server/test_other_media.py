"""Images, as Responses, Messages and `/generate` spell them."""

import pytest

from tests.support.checkpoints import write_tiny
from tests.support.server import serving
from tests.support.vision import data_url, noise

CALL = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
USE = {"type": "tool_use", "id": "a", "name": "look", "input": {}}


def responses_bodies(url):
    """With the image in a user's message, and in a tool's result."""
    content = [{"type": "input_image", "image_url": url}]
    result = {"type": "function_call_output", "call_id": "a", "output": content}
    return [{"input": [{"role": "user", "content": content}]}, {"input": [CALL, result]}]


def messages_bodies(source):
    content = [{"type": "image", "source": source}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    with_result = [{"role": "assistant", "content": [USE]}, {"role": "user", "content": [result]}]
    return [{"messages": [{"role": "user", "content": content}]}, {"messages": with_result}]


def chat_bodies(url):
    content = [{"type": "image_url", "image_url": {"url": url}}]
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
    result = {"role": "tool", "tool_call_id": "a", "content": content}
    return [{"messages": [{"role": "user", "content": content}]}, {"messages": [call, result]}]


@pytest.mark.slow
def test_each_api_sees_the_image_that_chat_sees(tmp_path):
    write_tiny(tmp_path, "qwen2_5_vl")
    greedy = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    with serving(tmp_path, "--dtype", "float32") as server:

        def ask(path, bodies):
            return [server.post(path, greedy | body).raise_for_status().json() for body in bodies]

        def by_chat(url):
            return [each["choices"][0]["message"]["content"] for each in ask("/v1/chat/completions", chat_bodies(url))]

        url = data_url(noise(140, 84))
        expected, source = by_chat(url), {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        assert all(map(str.__ne__, expected, by_chat(data_url(noise(140, 84, seed=1)))))
        responses = ask("/v1/responses", responses_bodies(url))
        assert [each["output"][0]["content"][0]["text"] for each in responses] == expected
        assert [each["content"][0]["text"] for each in ask("/v1/messages", messages_bodies(source))] == expected
        prompt = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|><|im_end|>\n<|im_start|>assistant\n"
        assert ask("/generate", [{"prompt": prompt, "image_data": url}])[0]["text"] == expected[0]
        assert "`image_data`" in server.post("/generate", {"prompt": "a", "image_data": url}).json()["message"]
