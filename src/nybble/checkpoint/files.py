"""From what the user typed to files on this machine. Small files come first, so a refusal costs no large download.

The hub's client is slow to import, and a model in a folder has no use for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nybble.checkpoint.shards import has_weights
from nybble.core.errors import StartupError
from nybble.core.messages import ModelFiles


def locate(name: str, revision: str | None = None, download_dir: str | None = None) -> ModelFiles:
    """A folder with the configs, tokenizer, templates and index of `name`, which is a folder or a hub name."""
    with _explaining_errors(name, revision):
        path = Path(name).expanduser()
        if name and path.is_dir():  # An empty name, as from an unset variable, does not mean the working folder.
            return ModelFiles(str(path.absolute()))
        if path.suffix.lower() == ".gguf":
            raise StartupError(
                f"{name} is a GGUF file, which is not read. Give the folder or hub name of the same model in "
                "safetensors: float, AWQ, GPTQ, compressed-tensors or FP8."
            )
        if path.is_file():
            raise StartupError(f"{name} is a file. Give the folder that holds the model: {path.absolute().parent}")
        from nybble.checkpoint.hub import fetch_small_files

        return ModelFiles(fetch_small_files(name, revision, download_dir), name)


def on_this_host(files: ModelFiles, download_dir: str | None) -> ModelFiles:
    """The same files, for a rank that may not share the disk of the server that located them."""
    folder = Path(files.folder)
    if folder.is_dir():
        return files
    if files.repository is None:
        raise StartupError(
            f"There is no folder {folder} here. Put the model at that path on every host, or give a hub name."
        )
    return locate(files.repository, folder.name, download_dir)


def lacks_weights(files: ModelFiles) -> bool:
    """Whether a hub model's weights have yet to be downloaded."""
    return files.repository is not None and not has_weights(Path(files.folder))


def fetch_weights(files: ModelFiles, download_dir: str | None) -> None:
    """Downloads the weights that the folder still lacks."""
    if files.repository is None or not lacks_weights(files):
        return
    from nybble.checkpoint.hub import fetch_shards

    folder = Path(files.folder)
    commit = folder.name  # The cache names each snapshot after its commit.
    with _explaining_errors(files.repository, commit):
        fetch_shards(files.repository, commit, folder, download_dir)


def fetch_file(files: ModelFiles, name: str, download_dir: str | None) -> None:
    """Adds one file to the folder of a hub model or adapter, if its repository has that file."""
    folder = Path(files.folder)
    if files.repository is None or (folder / name).exists():
        return
    from nybble.checkpoint.hub import fetch_if_offered

    with _explaining_errors(files.repository, folder.name):
        fetch_if_offered(files.repository, name, folder.name, download_dir)


@contextmanager
def _explaining_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # Network errors come from the hub's HTTP library, and share no narrower base.
        from nybble.checkpoint.hub import explain

        raise StartupError(explain(error, name, revision)) from error
