import base64
import io
import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from nybble import LLM, SamplingParams
from nybble.cli.main import main
from nybble.core.text import printable_lines
from tests.chat.terminal import ALT_ENTER, CTRL_C, CTRL_D, LEFT, TAB, UP, chatting
from tests.support.checkpoints import write_tiny
from tests.support.server import NYBBLE, eventually, is_gone
from tests.support.vision import noise

HOSTILE = "\x1b]52;c;eA==\x07\x9b2J\r\x08"
SPELLED = r"\x1b]52;c;eA==\x07\x9b2J\r\x08"


class Scripted(BaseHTTPRequestHandler):
    """Answers as the last message says."""

    def do_GET(self):
        self.begin(200 if self.headers["Authorization"] == "Bearer key" else 401, {"data": [{"id": f"m{HOSTILE}"}]})

    def do_POST(self):
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        said = body["messages"][-1]["content"]
        said = said if isinstance(said, str) else said[-1]["text"]
        if said == "refuse":
            self.begin(400, {"error": {"message": f"Past the context length {HOSTILE}"}})
            return
        self.begin(200)
        self.event(reasoning=f"Hm{HOSTILE}")
        self.event(content=f"\n\nAnswer {len(self.server.bodies)}")
        if said == "endless":
            self.rfile.read(1)
            self.server.hung_up.set()
        elif said != "break off":
            self.event("length" if said == "long" else "stop", content=f"{HOSTILE}\t👩‍🔬")

    def begin(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b"")

    def event(self, finish_reason=None, **delta):
        self.wfile.write(
            f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish_reason}]})}\n\n".encode()
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.bodies, server.hung_up, server.url = [], threading.Event(), f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def piped(server, monkeypatch, capsys):
    def chat(data, *flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        return main(["chat", f"http://{server.url}/v1", "--api-key", "key", *flags]), *capsys.readouterr()

    return chat


def test_piped_input_gets_the_answer_alone_on_standard_output(server, piped):
    flags = "--system-prompt", "Be brief.", "--temperature", "0", "--top-k", "3", "--max-tokens", "1k"
    code, out, err = piped("\ufeffÜber\nzwei\n".encode(), *flags, "--model-name", "other")
    assert (code, out, err) == (0, f"Answer 1{SPELLED}\t👩‍🔬\n", f"Thinking:\nHm{SPELLED}\n\n")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Über\nzwei"}]
    sampling = {"temperature": 0, "top_k": 3, "max_tokens": 1000}
    assert server.bodies == [{"model": "other", "messages": messages, "stream": True, **sampling}]


@pytest.mark.parametrize(
    ("data", "flags", "code", "words"),
    [
        (b"long", [], 0, "Cut off at --max-tokens"),
        (b"break off", [], 1, "ended before the answer was complete"),
        (b"refuse", [], 1, r"HTTP 400: Past the context length \x1b]52"),
        (b"Hi", ["--api-key", "wrong"], 1, "Pass the server's key"),
        (b"Hi", ["--system-prompt", "\udcff"], 1, "not UTF-8"),
        (b" \n", [], 1, "The input is empty"),
        (b"\xff\xd8", [], 1, "use --image"),
        (b"Hi", ["--image", __file__], 1, "is not an image"),
        (b"Hi", ["--image", "absent.png"], 1, "Cannot read absent.png"),
    ],
)
def test_what_goes_wrong_is_the_last_line(piped, data, flags, code, words):
    ended, _, err = piped(data, *flags)
    assert ended == code and words in err.splitlines()[-1]


def test_a_proxy_is_only_for_other_machines_and_a_broken_one_is_named(piped, monkeypatch):
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:0")
    assert piped(b"Hi")[0] == 0
    monkeypatch.setenv("http_proxy", "gopher://127.0.0.1:0")
    assert "Cannot use the environment's proxy" in piped(b"Hi")[2]


def test_a_model_that_cannot_start_is_one_line(tmp_path):
    ended = subprocess.run([*NYBBLE, "chat", tmp_path / "model.gguf"], input="Hi", capture_output=True, text=True)
    [line] = ended.stderr.splitlines()
    assert (ended.returncode, ended.stdout) == (1, "") and "There is no file" in line


def test_a_session_at_a_terminal(server, tmp_path):
    noise(8, 8).save(file := tmp_path / "a photo.png")
    with chatting(server.url, "--api-key", "key", cwd=tmp_path) as terminal:
        assert HOSTILE[:4] not in terminal.until("Ctrl-D leaves")
        terminal.at_prompt(f"Hllo{LEFT * 3}e\r")
        assert terminal.until("👩").count(SPELLED) == 2
        terminal.at_prompt("endless\r")
        terminal.until("Answer 2")
        terminal.interrupt()
        assert server.hung_up.wait(60)
        terminal.at_prompt("refuse\r")
        terminal.until("/clear begins")
        terminal.at_prompt("/imag\r")
        terminal.until("not a command")
        terminal.at_prompt(f"/image a{TAB}")
        terminal.until("photo.png")
        terminal.press("\r")
        terminal.at_prompt(f"\x1b[200~one\rtwo\x1b[201~{ALT_ENTER}three\r")
        terminal.at_prompt(f"unsent{CTRL_C}")
        terminal.at_prompt("/clear\r")
        terminal.at_prompt("/system Be brief.\r")
        terminal.at_prompt("")
        terminal.until(">>>")  # The history has been read.
        terminal.press(f"{UP * 3}\r")
        terminal.at_prompt(CTRL_D)
        assert terminal.process.wait(60) == 0

    *_, long, short = ([message["content"] for message in body["messages"]] for body in server.bodies)
    url = f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"
    last = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "one\ntwo\nthree"}]
    assert long == ["Hello", f"\n\nAnswer 1{HOSTILE}\t👩‍🔬", "endless", "\n\nAnswer 2", last]
    assert short == ["Be brief.", "one\ntwo\nthree"]


def test_a_refused_message_keeps_its_text_and_images_and_is_not_blamed_alone(server, tmp_path):
    noise(8, 8).save(file := tmp_path / "photo.png")
    with chatting(server.url, "--api-key", "key", "--system-prompt", "s" * 5000, "--image", file) as terminal:
        terminal.at_prompt("refuse\r")
        shown = terminal.until("still attached")
        assert "system prompt (5,000 characters" in shown and "/clear" not in shown
        terminal.at_prompt("")
        terminal.until(">>>")  # The history has been read.
        terminal.press(f"{UP} not\r")
        terminal.at_prompt(f"/image {file}\r")
        terminal.at_prompt("/image\r")
        terminal.at_prompt("Plain\r")
        terminal.until("Answer 3")
    refused, again, plain = (body["messages"][-1]["content"] for body in server.bodies)
    assert (again, plain) == ([refused[0], {"type": "text", "text": "refuse not"}], "Plain")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_tiny(folder := tmp_path_factory.mktemp("chat"), "qwen2_vl", max_position_embeddings=32768)
    return folder


@pytest.mark.slow
def test_a_model_answers_about_an_image_as_the_library_does(model, tmp_path):
    noise(56, 56).save(file := tmp_path / "photo.png")
    command = [*NYBBLE, "chat", model, "-q", "int8", "--temperature", "0", "--max-tokens", "12", "--image", file]
    printed = subprocess.run(command, input=b"What?", stdout=subprocess.PIPE, check=True).stdout.decode()
    content = [{"type": "image_url", "image_url": {"url": file}}, {"type": "text", "text": "What?"}]
    [reply] = LLM(str(model), quantization="int8").chat(
        [{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=12)
    )
    assert printed.strip() == printable_lines(reply.outputs[0].text).strip() != ""


@pytest.mark.slow
def test_a_models_server_outlives_ctrl_c_but_not_the_chat(model):
    with chatting(model, "--max-tokens", 1, "--temperature", 0) as terminal:
        terminal.at_prompt("Hi\r")
        terminal.until("Cut off")
        terminal.at_prompt("")
        started = psutil.Process(terminal.process.pid).children(recursive=True)
        os.killpg(terminal.process.pid, signal.SIGINT)  # As the terminal does during a reply.
        terminal.at_prompt("Hi\r")
        terminal.until("Cut off")
    assert len(started) >= 2
    eventually(lambda: all(map(is_gone, started)), seconds=60)
