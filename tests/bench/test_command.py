import base64
import io
import json
import socket
import threading
import time
from collections import Counter

import pytest
from PIL import Image

from nybble.cli.main import parse
from nybble.core.errors import NybbleError
from tests.bench.fake_server import serving

WARM_UP = (16, 4)


def bench(*arguments):
    command = parse(["bench", *map(str, arguments)])
    command.run(command.invocation)


def shapes(log):
    return [(len(body["prompt"]), body["max_tokens"]) for _, body in log]


def test_the_default_run_warms_up_and_sends_fresh_prompts(capsys):
    with serving() as server:
        bench(server.url)

    assert shapes(server.log) == [WARM_UP] + [(32, 128)] * 3 + [(512, 1)] * 3 + [(64, 64)] * 48
    bodies = [body for _, body in server.log]
    assert len({tuple(body["prompt"][:8]) for body in bodies}) == len(bodies)
    expected = {"model": "first", "temperature": 1, "top_k": 20, "top_p": 0.95, "ignore_eos": True}
    assert all(body.items() >= expected.items() for body in bodies)
    table = capsys.readouterr().out
    assert [line.split()[0] for line in table.strip().splitlines()[-3:]] == ["decode", "prefill", "crowd"]
    assert "ratio" not in table


@pytest.mark.parametrize(("name", "size"), [("picture", (512, 512)), ("photo", (1024, 768))])
def test_each_image_is_new_and_its_tokens_are_the_servers_count(name, size, capsys):
    with serving() as server:
        bench(server.url, "--workload", name, "--json")

    urls = {body["messages"][0]["content"][0]["image_url"]["url"] for _, body in server.log[1:]}
    assert [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).size for url in urls] == [size] * 3
    [result] = json.loads(capsys.readouterr().out)
    assert (result["input_len"], list(result["figures"])) == (77, [name])


def test_json_holds_named_and_custom_workloads(capsys):
    with serving() as server:
        bench(server.url, "--workload", "long", "--input-len", 5, "--output-len", 1, "--repeat", 2, "--json")

    assert Counter(shapes(server.log)) == {WARM_UP: 1, (4096, 64): 2, (5, 1): 2}
    long, custom = json.loads(capsys.readouterr().out)
    assert (long["url"], long["model"], list(long["figures"])) == (server.url, "first", ["long_prefill", "long_decode"])
    assert len(long["figures"]["long_decode"]["rounds"]) == 2
    assert list(long["inter_token_ms"]) == ["p50", "p90", "p99"]
    assert (list(custom["figures"]), custom["inter_token_ms"]) == (["custom", "custom_prefill"], {})


def test_streams_run_at_once():
    all_here = threading.Barrier(3, timeout=30)
    with serving() as server:
        server.on_request = lambda body: body["max_tokens"] == 6 and all_here.wait()
        bench(server.url, "--output-len", 6, "--concurrency", 3, "--num-prompts", 6, "--repeat", 1)
    assert shapes(server.log) == [WARM_UP] + [(128, 6)] * 6


def test_the_gap_is_the_longest_wait_of_a_stream_that_was_flowing_before_the_prompt_came(capsys):
    prompt_came, was_read, sent = threading.Event(), threading.Event(), []

    def read_prompt(body):
        if body["max_tokens"] == 1:
            prompt_came.set()
            time.sleep(0.3)
            was_read.set()

    def pace(tokens, number):
        if tokens == 2048:
            sent.append(number)
            assert not number or (prompt_came.wait(30) and was_read.wait(30))
            time.sleep(0.02)

    with serving() as server:
        server.on_request, server.on_event = read_prompt, pace
        bench(server.url, "--workload", "gap", "--repeat", 1, "--json")

    assert shapes(server.log) == [WARM_UP, (32, 2048), (4096, 1)]
    assert len(sent) < 1024, "the stream was not cut off"
    [result] = json.loads(capsys.readouterr().out)
    assert (result["input_len"], result["figures"]["gap"]["unit"]) == (4096, "ms")
    assert result["figures"]["gap"]["value"] >= 300


def test_a_stream_that_ends_before_the_prompt_is_answered_gives_no_gap():
    is_over = threading.Event()
    with serving() as server:
        server.on_request = lambda body: body["max_tokens"] == 1 and is_over.wait(30)
        with pytest.raises(NybbleError, match="ended before the long prompt was answered"):
            bench(server.url, "--workload", "gap")
        is_over.set()


def test_servers_take_turns_and_are_compared_with_the_first(capsys):
    log = []
    with serving(log) as one, serving(log) as other:
        bench(one.url, other.url, "--workload", "prefill", "--repeat", 2)

    assert [url for url, _ in log] == [one.url, other.url] * 3
    table = capsys.readouterr().out
    assert f"Server 2: {other.url} (first)" in table
    first, second = (line.split() for line in table.strip().splitlines()[-2:])
    assert (first[:2], first[4], second[:2]) == (["prefill", "1"], "1.00", ["prefill", "2"])
    assert float(second[4]) == pytest.approx(float(second[2]) / float(first[2]), rel=0.01, abs=0.01)


@pytest.mark.parametrize("form", ["http://{}/", "http://{}/v1", "http://{}/v1/", "{}"])
def test_options_reach_the_server_under_any_form_of_its_url(form):
    with serving(api_key="secret") as server:
        url = form.format(server.url.removeprefix("http://"))
        bench(url, "--api-key", "secret", "--model", "second", "--token-ids", 3, 6, "--workload", "prefill")
    assert {body["model"] for _, body in server.log} == {"second"}
    assert {token for _, body in server.log for token in body["prompt"]} == {3, 4, 5}


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"api_key": "secret"}, [], "HTTP 401: Unauthorized. Pass the server's key with --api-key"),
        ({}, ["--model", "third"], "HTTP 404: The model `third` does not exist. Check"),
        ({"context": 100}, ["--workload", "crowd"], "HTTP 400: The context is 100 tokens. The workload must fit"),
        ({"flaw": "web page"}, [], "not in OpenAI's format"),
        ({"flaw": "no models"}, [], "lists no model"),
        ({"flaw": "no stream"}, [], "no streamed completion"),
        ({"flaw": "error event"}, [], "the stream failed: out of memory"),
        ({"flaw": "hangs up"}, [], "before the answer was complete"),
        ({"flaw": "no usage"}, [], "include_usage"),
        ({"flaw": "stops early"}, [], "16 tokens in and 4 out, but the server counted 16 and 3"),
        ({"flaw": "truncates"}, [], "counted 15 and 4"),
    ],
)
def test_a_failure_is_one_line_that_names_the_server(options, arguments, message):
    with serving(**options) as server, pytest.raises(NybbleError, match=message) as failure:
        bench(server.url, *arguments)
    assert str(failure.value).startswith(server.url) and "\n" not in str(failure.value)


def test_a_port_where_nothing_listens_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(NybbleError, match=f"{address}.*cannot connect"):
            bench(address)


def test_bad_numbers_are_refused_before_anything_is_sent():
    with serving() as server:
        with pytest.raises(NybbleError, match="--token-ids"):
            bench(server.url, "--token-ids", 5, 5)
        with pytest.raises(NybbleError, match="whole number from 1"):
            bench(server.url, "--repeat", 0)
    assert not server.log
