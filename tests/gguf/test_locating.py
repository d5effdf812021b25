"""Finding a GGUF's files, on disk and on an imitation of the hub, and the folder that is written for them."""

import os
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from nybble.checkpoint.files import fetch_weights, find_shards, lacks_weights, locate, on_this_host
from nybble.checkpoint.gguf import locating, names
from nybble.checkpoint.reader import open_checkpoint
from nybble.cli.main import main
from nybble.core.errors import StartupError
from tests.checkpoint.test_files import NAME, hub  # noqa: F401
from tests.support.gguf_files import WIDTH, Contents

PUBLISHED = [
    *("Qwen3-8B-Q4_K_M.gguf", "Qwen3-8B-Q4_K_S.gguf", "Qwen3-8B-UD-Q4_K_XL.gguf", "Qwen3-8B-IQ4_XS.gguf"),
    *("qwen3-8b.q2_k.gguf", "Qwen3-8B-Q2_K_L.gguf", "Qwen3-8B-F16.gguf", "mmproj-F16.gguf", "Qwen3-8B-imatrix.gguf"),
    *("BF16/Qwen3-8B-BF16-00001-of-00002.gguf", "BF16/Qwen3-8B-BF16-00002-of-00002.gguf", "README.md"),
]


def used(name):
    return [path.name for path in find_shards(Path(locate(str(name)).folder))]


def read_norm(files):
    return open_checkpoint(Path(files.folder), {}, dummy=False).read_vector("model.norm.weight", WIDTH)


@pytest.fixture
def with_vision(monkeypatch):
    """Makes the tiny model one that takes an mmproj, of which only the header is looked at. Returns a writer of one."""
    config_files = locating.config_files
    monkeypatch.setattr(locating, "takes_projector", lambda model: True)
    monkeypatch.setattr(locating, "config_files", lambda model, _, read: config_files(model, None, read))
    metadata = {"general.architecture": "clip", "clip.vision.projection_dim": WIDTH}
    return lambda path, changes=None: Contents(metadata).changed(changes).write(path)


@pytest.mark.parametrize(
    ("wanted", "index"),
    [(None, 0), ("q4_k_s", 1), ("Q4_K_XL", 2), ("UD-Q4_K_XL", 2), ("Q2_K", 4), ("F16", 6), ("BF16", 9)],
)
def test_a_type_chooses_its_file(wanted, index):
    assert names.choose_model(PUBLISHED, wanted, NAME) == PUBLISHED[index]


@pytest.mark.parametrize(
    ("present", "wanted", "phrase"),
    [
        (PUBLISHED, "Q4_K", "no Q4_K file.*BF16, F16, IQ4_XS, Q2_K_L, Q4_K_M, Q4_K_S, UD-Q4_K_XL, Q2_K\\.$"),
        (PUBLISHED[1:], None, f"no Q4_K_M file. Choose one, as in {NAME}:BF16"),
        (["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], None, f"several Q4_K_M files.*{NAME}/a-Q4_K_M.gguf"),
        (["model.safetensors"], "Q8_0", "no GGUF"),
    ],
)
def test_the_choices_are_listed(present, wanted, phrase):
    with pytest.raises(StartupError, match=phrase):
        names.choose_model(present, wanted, NAME)


def test_a_file_is_known_by_its_content_or_its_folder(tiny, tmp_path):
    assert used(tiny.write(tmp_path / "sha256:0123")) == ["sha256:0123"]
    tiny.write(tmp_path / "a-Q8_0.gguf")
    (tmp_path / "config.json").write_text("{}")
    assert used(tmp_path) == ["a-Q8_0.gguf"]
    tiny.write(tmp_path / "a-Q4_K_M.gguf")
    assert used(tmp_path) == ["a-Q4_K_M.gguf"]
    (tmp_path / "model.safetensors").touch()
    assert (used(tmp_path), used(f"{tmp_path}:q8_0")) == (["model.safetensors"], ["a-Q8_0.gguf"])


def test_any_part_finds_the_others(tiny, tmp_path):
    tiny.write(tmp_path / "m.gguf", split_max_tensors=5)
    first, second, third = parts = sorted(tmp_path.iterdir())
    assert used(third) == used(tmp_path) == [path.name for path in parts]
    assert locate(str(second)) == locate(str(first))
    shutil.copy(second, third)
    with pytest.raises(StartupError, match=f"{third.name} is not the part that its name says"):
        used(first)
    tiny.write(tmp_path / "other" / "m.gguf", split_max_tensors=6)
    shutil.copy(tmp_path / "other" / third.name, third)
    with pytest.raises(StartupError, match="do not belong together"):
        used(first)
    second.rename(tmp_path / "renamed.gguf")
    with pytest.raises(StartupError, match=f"lacks {second.name} .1 of 3 parts"):
        used(first)
    with pytest.raises(StartupError, match=r"one of 3 parts.*-00001-of-00003\.gguf"):
        used(tmp_path / "renamed.gguf")


def test_a_piece_of_a_file_is_to_be_joined(tiny, tmp_path):
    with pytest.raises(StartupError, match=r"cat m\.gguf\?\* > m\.gguf"):
        used(tiny.write(tmp_path / "m.gguf.part1of2"))


def test_only_the_models_own_mmproj_is_taken(tiny, tmp_path, with_vision):
    path = tiny.write(tmp_path / "Q8_0" / "Tiny-VL-Q8_0.gguf")
    with_vision(tmp_path / "mmproj-Other-F16.gguf")
    with_vision(tmp_path / "mmproj-BF16.gguf", {"clip.vision.projection_dim": 64})
    assert used(path) == [path.name]
    for better in "mmproj-renamed.gguf", "mmproj-F32.gguf", "mmproj-model-f16.gguf", "Tiny-VL.mmproj-Q8_0.gguf":
        with_vision(tmp_path / better, {"general.name": "Tiny"})
        assert used(path) == [path.name, better]


def test_a_second_start_converts_nothing_and_a_changed_file_is_converted_again(tiny, tmp_path, cache, monkeypatch):
    files = locate(str(path := tiny.write(tmp_path / "model.gguf")))
    assert list(cache.iterdir()) == [Path(files.folder)] and cache.stat().st_mode & 0o077 == 0
    with monkeypatch.context() as patch:
        patch.setattr(locating, "tokenizer_files", None)
        assert locate(str(path)) == files
    tiny.changed({"tokenizer.chat_template": "new"}).write(path)
    assert Path(locate(str(path)).folder, "chat_template.jinja").read_text() == "new"


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["deleted", "empty"])
def test_a_damaged_file_of_the_cache_is_written_again(tiny, tmp_path, damage):
    files = locate(str(path := tiny.write(tmp_path / "model.gguf")))
    whole = {each: each.read_bytes() for each in Path(files.folder).rglob("*.*")}
    assert len(whole) > 5
    for each in whole:
        damage(each)
        assert locate(str(path)) == files and each.read_bytes() == whole[each]


def test_a_record_that_came_with_a_checkpoint_is_not_believed(tiny, tmp_path):
    written = locate(str(tiny.write(tmp_path / "model.gguf"))).folder
    (shutil.copytree(written, tmp_path / "downloaded") / "model.safetensors").touch()
    assert used(tmp_path / "downloaded") == ["model.safetensors"]


def test_a_type_after_a_file_is_refused(tiny, tmp_path):
    with pytest.raises(StartupError, match=r"no type to choose\. Leave out :Q8_0"):
        locate(f"{tiny.write(tmp_path / 'model.gguf')}:Q8_0")


@pytest.mark.parametrize("fault", ["is a file", "is shared"])
def test_a_cache_that_cannot_be_used_is_done_without(tiny, tmp_path, cache, fault):
    if fault == "is a file":
        cache.parent.touch()
    else:
        cache.mkdir(parents=True), cache.chmod(0o777)
    files = locate(str(tiny.write(tmp_path / "model.gguf")))
    assert not files.folder.startswith(str(cache)) and read_norm(files).shape == (WIDTH,)


def test_a_file_that_changes_is_refused(tiny, tmp_path):
    files = locate(str(path := tiny.write(tmp_path / "model.gguf")))
    checkpoint = open_checkpoint(Path(files.folder), {}, dummy=False)
    checkpoint.read_vector("model.norm.weight", WIDTH)
    os.utime(path, ns=(0, 0))
    with pytest.raises(StartupError, match=f"{path} changed while it was being read"):
        checkpoint.refuse_changes()
    read_norm(files)  # A later start may have it, since its header is the same.
    tiny.changed({"general.name": "Else"}).write(path)
    with pytest.raises(StartupError, match=f"{path} has changed since"):
        read_norm(files)


def test_another_host_writes_its_own_folder(tiny, tmp_path):
    files = locate(str(path := tiny.write(tmp_path / "model.gguf")))
    elsewhere = replace(files, folder=str(tmp_path / "another home"))
    assert on_this_host(elsewhere, None) == files
    path.unlink()
    with pytest.raises(StartupError, match=f"no file {path} here.*every host"):
        on_this_host(elsewhere, None)


@pytest.fixture
def offered(hub, tiny, tmp_path, with_vision):  # noqa: F811
    folder = tmp_path / "published"
    tiny.write(folder / "m-Q4_K_M.gguf")
    tiny.write(folder / "Q8_0" / "m-Q8_0.gguf", split_max_tensors=8)
    for kind in "F32", "F16":
        with_vision(folder / f"mmproj-{kind}.gguf")
    hub.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.gguf")}
    return hub


def downloaded(tmp_path):
    return sorted(path.name for path in tmp_path.glob("*cache/*/snapshots/**/*.gguf"))


@pytest.mark.parametrize(
    ("name", "needed", "honours_ranges"),
    [
        (NAME, ["m-Q4_K_M.gguf"], True),
        (f"{NAME}/m-Q4_K_M.gguf", ["m-Q4_K_M.gguf"], False),
        (f"hf.co/{NAME}:q8_0", ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"], True),
    ],
)
def test_the_hub_gives_headers_then_only_what_is_needed_and_then_nothing(
    offered, tmp_path, monkeypatch, name, needed, honours_ranges
):
    monkeypatch.setattr("nybble.checkpoint.gguf.header._FIRST_READ", 1000)
    offered.honours_ranges, cache = honours_ranges, str(tmp_path / "cache")
    files = locate(name, download_dir=cache)
    assert lacks_weights(files) and not downloaded(tmp_path)
    assert on_this_host(replace(files, folder=str(tmp_path / "another home")), cache) == files
    fetch_weights(files, cache)
    assert downloaded(tmp_path) == [*needed, "mmproj-F16.gguf"] and not lacks_weights(files)
    offered.is_up = False
    assert locate(name, download_dir=cache) == files


def test_a_plan_reads_only_the_header_from_the_hub(hub, tiny, tmp_path, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setattr("nybble.checkpoint.gguf.header._FIRST_READ", 1000)
    hub.files = {"m-Q5_K_M.gguf": (whole := tiny.write(tmp_path / "m.gguf").read_bytes())}
    assert main(["plan", f"{NAME}:Q5_K_M", "--kernels", "reference"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "GGUF, Q6_K, " in printed and "IQ3_S widened to 4 bits" in printed and "config alone" not in printed
    assert 0 < hub.file_bytes < len(whole) / 10 and not downloaded(tmp_path)


def test_a_gated_file_is_explained(offered):
    offered.file_error = "GatedRepo"
    with pytest.raises(StartupError, match=f"{NAME} is gated"):
        locate(f"{NAME}:Q4_K_M")
