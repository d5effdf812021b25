import pytest

from nybble.checkpoint.config import read_config, read_json
from nybble.core.errors import StartupError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{\r\n"name": "é"\r\n}', encoding)
    assert read_config(tmp_path, {}) == {"name": "é"}


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"", "not valid JSON"),
        (b'{\n"a": 1,}', "line 2"),
        (b'{"a": "\xe9"}', "utf-8"),
        (b"[]", "JSON object"),
        pytest.param(b"[" * 10**5, "not valid JSON", id="nested"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, phrase):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(StartupError, match=f"config.json .*{phrase}"):
        read_config(tmp_path, {})


def test_an_absent_file_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"Cannot read .*other\.json"):
        read_json(tmp_path / "other.json")


def test_overrides_merge_into_nested_objects(tmp_path):
    (tmp_path / "config.json").write_text('{"a": {"b": 1, "c": 2}, "d": null, "e": {"f": 3}}')
    overrides = {"a": {"c": 4}, "d": {"g": 5}, "e": None}
    assert read_config(tmp_path, overrides) == {"a": {"b": 1, "c": 4}, "d": {"g": 5}, "e": None}


@pytest.mark.parametrize(
    ("present", "phrase"),
    [
        ("snapshots/abc/config.json", "Did you mean .*abc"),
        ("adapter_config.json", "an adapter.*--lora-modules"),
        ("params.json", "Mistral's or Meta's own layout.*convert this one"),
        ("weights.onnx", "safetensors weights, or a GGUF"),
    ],
)
def test_a_folder_without_a_config_gets_a_hint(tmp_path, present, phrase):
    (tmp_path / present).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / present).touch()
    with pytest.raises(StartupError, match=f"has no config.json.*{phrase}"):
        read_config(tmp_path, {})


def test_the_whole_models_end_tokens_win_over_its_decoders(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}}')
    assert read_config(tmp_path, {}) == {"eos_token_id": [1, 106]}
