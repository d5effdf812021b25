import pytest

from tests.support.gguf_files import tiny_qwen3


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Where the folders that are written for GGUF files go."""
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "nybble" / "gguf"


@pytest.fixture(scope="session")
def tiny_and_model(tmp_path_factory):
    return tiny_qwen3(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def tiny(tiny_and_model):
    return tiny_and_model[0]
