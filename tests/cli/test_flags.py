import re
import subprocess
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest

import nybble
from nybble.cli.main import main, parse, serve_settings
from nybble.core.settings import ServerSettings, Settings

ROOT = Path(__file__).parents[2]


def settings(*words):
    return serve_settings(parse(["serve", *words]))


def test_with_no_flags_the_records_defaults_apply():
    assert settings("m") == settings("--model", "m") == (Settings(model="m"), ServerSettings())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("m --max_model_len=32k", {"max_model_len": 32_000}),
        ("m --max-model-len 32K", {"max_model_len": 32_768}),
        ("m --max-model-len auto", {}),
        ("m --max-model-len -1", {}),
        ("m --kv-cache-memory-bytes 1.5G", {"kv_cache_memory_bytes": 3 * 2**29}),
        ("-q int4 -tp 2 m", {"quantization": "int4", "tensor_parallel_size": 2}),
        ("m --no-enable-prefix-caching --enforce-eager", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("m --disable_chunked_prefill", {"enable_chunked_prefill": False}),
        ('m --hf_overrides={"rope_theta":5}', {"hf_overrides": {"rope_theta": 5}}),
        ("m --device-memory-utilization 0.5 --dtype half", {"gpu_memory_utilization": 0.5, "dtype": "half"}),
    ],
)
def test_vllms_spellings(words, expected):
    assert settings(*words.split())[0] == Settings(model="m", **expected)


def test_lists_take_several_values():
    _, server = settings("m", "--served-model-name", "a", "b", "--api-key", "x", "--api-key", "y")
    assert (server.served_model_name, server.api_key) == (["a", "b"], ["x", "y"])


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("serve m --max-model 5", "--max-model is not"),
        ("serve --no-such-flag 3 m", "--no-such-flag is not"),
        ("serve m --port 70000", "--port"),
        ("serve m --block-size many", "--block-size"),
        ("serve m --gpu-memory-utilization nan", "--gpu-memory-utilization"),
        ("serve m --hf-overrides [1]", "--hf-overrides"),
        ("serve m --hf-overrides {", "--hf-overrides"),
        ("serve m --dtype int3", "--dtype"),
        ("", "COMMAND"),
    ],
)
def test_a_bad_flag_is_one_line_that_names_it(words, named, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line


@pytest.mark.parametrize("words", ["serve", "serve a --model b"])
def test_exactly_one_model_is_needed(words, capsys):
    assert main(words.split()) == 1
    assert "Name one model" in capsys.readouterr().err


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "nybble.server", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-model-len" in result.stdout
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert "msgspec" in imported
    assert not imported & {"torch", "transformers", "fastapi", "numpy", "httpx", "huggingface_hub"}


def test_the_version_is_the_projects():
    assert nybble.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_the_manual_lists_every_flag_as_the_settings_describe_it():
    rows = []
    for field in (*msgspec.structs.fields(Settings), *msgspec.structs.fields(ServerSettings)):
        kind, meta = field.type.__origin__, field.type.__metadata__[-1]
        choices = [f"`{c}`" for c in getattr(kind, "__args__", ()) if isinstance(c, str)]
        default = {True: "on", False: "off"}[field.default] if kind is bool else field.default
        shown = f"`{default}`" if isinstance(default, str | int | float) else ""
        meaning = meta.description + (f". One of {', '.join(choices)}" if len(choices) > 1 else "")
        rows.append(f"| `--{field.name.replace('_', '-')}` | {shown} | {meaning} |")
    listed = [line for line in (ROOT / "docs/flags.md").read_text().splitlines() if line.startswith("| `--")]
    assert listed == rows, "docs/flags.md should have these rows:\n" + "\n".join(rows)
