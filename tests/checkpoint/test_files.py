"""Finding and downloading models, against a small imitation of the hub on loopback."""

import hashlib
import json
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from nybble.checkpoint.files import fetch_weights, locate
from nybble.core.errors import StartupError
from nybble.core.messages import ModelFiles

NAME = "owner/model"
COMMIT = "a" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
SMALL = ["config.json", "tokenizer.json", "tokenizer.model", "merges.txt", "additional_chat_templates/tool_use.jinja"]
SMALL += ["tekken.json", "hf_quant_config.json", "quant_model_description.json"]
UNWANTED = ["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "original/model.safetensors"]


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if not hub.is_up:
            return
        if "/resolve/" in path:
            name = path.partition("/resolve/")[2].partition("/")[2]
            self.answer(hub.file_error if name in hub.files else "EntryNotFound", hub.files.get(name, b""))
        elif path.endswith(f"/tree/{COMMIT}"):
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in hub.files.items()]
            self.answer(None, json.dumps(tree).encode())
        elif "/tree/" in path:
            self.answer("RevisionNotFound", b"")
        else:
            self.answer(hub.model_error, json.dumps({"id": NAME, "sha": hub.newest}).encode())

    def do_HEAD(self):
        self.do_GET()

    def answer(self, error, body):
        body = b"" if error else body
        if is_part := not error and self.server.honours_ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = body[first : last + 1]
        self.send_response(404 if error else 206 if is_part else 200)
        self.send_header("X-Error-Code", error or "")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.server.file_bytes += len(body) * ("/resolve/" in self.path)
            with suppress(ConnectionError):  # The client wanted only the start.
                self.wfile.write(body)

    def log_message(self, *_):
        """Keeps the test's output clean."""


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.is_up, self.model_error, self.file_error = True, None, None
        self.newest, self.honours_ranges, self.file_bytes = COMMIT, True, 0
        self.offer("model.safetensors")

    def offer(self, *weights):
        self.files = {name: name.encode() for name in (*SMALL, *UNWANTED, *weights)}
        if INDEX in weights:
            self.files[INDEX] = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def listing(files):
    return {str(path.relative_to(files.folder)) for path in Path(files.folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("offered", "needed"),
    [
        (["model.safetensors"], ["model.safetensors"]),
        (["model.safetensors", "recipe.yaml", "nybble.folds"], ["model.safetensors", "recipe.yaml", "nybble.folds"]),
        ([INDEX, *SHARDS, "other.safetensors"], SHARDS),
        ([INDEX, "model.safetensors"], ["model.safetensors"]),
        (["gptq_model-4bit-128g.safetensors"], ["gptq_model-4bit-128g.safetensors"]),
    ],
)
def test_small_files_come_first_then_only_the_needed_weights_and_then_no_network(hub, tmp_path, offered, needed):
    hub.offer(*offered)
    cache = str(tmp_path / "cache")
    files = locate(NAME, download_dir=cache)
    small = {*SMALL} | {INDEX} & {*offered}
    assert files.folder.startswith(cache)
    assert listing(files) == small
    fetch_weights(files, cache)
    assert listing(files) == {*small, *needed}

    hub.is_up = False
    assert locate(NAME, download_dir=cache) == files
    fetch_weights(files, cache)


def test_the_files_of_sentence_transformers_modules_come_too(hub):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    small = {*SMALL, "modules.json", "1_Pooling/config.json", "2_Dense/config.json"}
    weights = {"model.safetensors", "2_Dense/model.safetensors"}
    hub.offer(*small, *weights, "2_Dense/pytorch_model.bin")
    hub.files["modules.json"] = json.dumps(modules).encode()
    files = locate(NAME)
    assert listing(files) == small
    fetch_weights(files, None)
    assert listing(files) == small | weights
    hub.is_up = False
    fetch_weights(locate(NAME), None)


def test_a_mirror_that_names_a_newer_commit_than_it_holds_gives_the_one_it_has(hub):
    hub.newest = "b" * 40
    files = locate(NAME)
    fetch_weights(files, None)
    assert listing(files) == {*SMALL, "model.safetensors"}
    hub.is_up = False
    assert locate(NAME) == files


def test_a_tokenizers_repository_needs_no_config(hub):
    del hub.files["config.json"]
    assert listing(locate(NAME)) == {*SMALL} - {"config.json"}


def test_an_interrupted_download_goes_on(hub):
    hub.offer(INDEX, *SHARDS)
    files = locate(NAME)
    fetch_weights(files, None)
    Path(files.folder, SHARDS[1]).unlink()
    fetch_weights(files, None)
    assert listing(files) >= set(SHARDS)


@pytest.mark.parametrize(
    ("fault", "value", "phrase"),
    [
        ("model_error", "RepoNotFound", "neither a folder nor a model"),
        ("model_error", "RevisionNotFound", "no branch, tag or commit 'v2'"),
        ("file_error", "GatedRepo", "is gated.*HF_TOKEN"),
        ("is_up", False, "could not be downloaded.*network"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, fault, value, phrase):
    setattr(hub, fault, value)
    with pytest.raises(StartupError, match=f"{NAME} .*{phrase}"):
        locate(NAME, "v2")


def test_a_repository_of_pickles_is_refused_without_downloading_them(hub):
    hub.offer()
    files = locate(NAME)
    with pytest.raises(StartupError, match=f"{NAME} has its weights only as pickles"):
        fetch_weights(files, None)
    assert listing(files) == set(SMALL)


def test_a_folder_is_used_as_it_is(hub, tmp_path, monkeypatch):
    (tmp_path / NAME).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    files = locate(NAME)
    fetch_weights(files, None)
    assert files == ModelFiles(str(tmp_path / NAME))
    assert not listing(files)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("", "no folder"),
        ("./absent", "no folder"),
        ("/absent/model", "no folder"),
        ("config.json", "is a file. Give the folder"),
        ("model-Q4_0.gguf", "no file"),
        ("/absent/model.gguf", "no file"),
    ],
)
def test_a_wrong_path_is_explained(hub, tmp_path, monkeypatch, name, phrase):
    monkeypatch.chdir(tmp_path)
    Path("config.json").touch()
    with pytest.raises(StartupError, match=phrase):
        locate(name)


def test_finding_files_does_not_import_torch():
    program = "import sys, nybble.checkpoint.files, nybble.checkpoint.config; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_the_real_hub():
    files = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    fetch_weights(files, None)
    assert listing(files) >= {"config.json", "tokenizer.json", "model.safetensors"}
