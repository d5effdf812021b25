"""Finds the files of a model or adapter, in a folder or on the Hugging Face Hub, and picks those with the weights.

Small files are fetched first, so a refusal costs no large download. `hub` is imported late, since its client is slow to
import and a model in a folder has no use for it.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nybble.checkpoint.config import read_json
from nybble.checkpoint.record import FOLDS_FILE, RECIPE_FILE
from nybble.checkpoint.sentence_transformers import read_modules
from nybble.core.errors import StartupError
from nybble.core.messages import ModelFiles

SINGLE_FILE = "model.safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
OTHER_WEIGHTS = ("consolidated", "adapter_model")  # A second copy under Mistral's own tensor names, and LoRA.
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")

Stamp = tuple[int, int] | None  # A file's size and the time of its last write. None for one that is gone.


def locate(name: str, revision: str | None = None, download_dir: str | None = None) -> ModelFiles:
    """Finds the folder with the configs, tokenizer, templates and index of `name`, a folder or a hub name."""
    with _explaining_errors(name, revision):
        path = Path(name).expanduser()
        if name and path.is_dir():  # An empty name, as from an unset variable, does not mean the working folder.
            return ModelFiles(str(path.absolute()))
        if path.suffix.lower() == ".gguf":
            from nybble.checkpoint.gguf.folder import folder_for_file

            return ModelFiles(str(folder_for_file(path.absolute())))
        if path.is_file():
            raise StartupError(f"{name} is a file. Give the folder that holds the model: {path.absolute().parent}")
        from nybble.checkpoint import hub

        return ModelFiles(hub.fetch_small_files(name, revision, download_dir, has_weights), name)


def on_this_host(files: ModelFiles, download_dir: str | None) -> ModelFiles:
    """Finds the same files for a rank that may not share the disk of the server that located them."""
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
    """Downloads any weights that the folder lacks, with the files that fitting a LoRA adapter to them would need."""
    if files.repository is None or not lacks_weights(files):
        return
    from nybble.checkpoint import hub

    name, folder = files.repository, Path(files.folder)
    commit = folder.name  # The cache names each snapshot after its commit.
    with _explaining_errors(name, commit):
        shards = _choose_shards(folder, hub.list_files(name, commit), name)
        hub.fetch_files(name, commit, [*shards, FOLDS_FILE, RECIPE_FILE], download_dir)


def fetch_file(files: ModelFiles, name: str, download_dir: str | None) -> None:
    """Adds one file to the folder of a hub model or adapter, if its repository has that file."""
    folder = Path(files.folder)
    if files.repository is None or (folder / name).exists():
        return
    from nybble.checkpoint import hub

    with _explaining_errors(files.repository, folder.name):
        hub.fetch_if_offered(files.repository, name, folder.name, download_dir)


@contextmanager
def _explaining_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # Network errors come from the hub's HTTP library, and share no narrower base.
        from nybble.checkpoint import hub

        raise StartupError(hub.explain(error, name, revision)) from error


def find_shards(folder: Path) -> list[Path]:
    paths = [*folder.iterdir(), *(path for name in _dense_folders(folder) for path in folder.glob(f"{name}/*"))]
    present = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    return [folder / name for name in _choose_shards(folder, present, str(folder))]


def has_weights(folder: Path) -> bool:
    with suppress(StartupError):
        return bool(find_shards(folder))
    return False


def stamp(path: Path) -> Stamp:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


def stamp_shards(folder: Path) -> dict[Path, Stamp]:
    return {path: stamp(path) for path in find_shards(folder)}


def _choose_shards(folder: Path, file_names: Collection[str], model: str) -> list[str]:
    """Picks the weights among `file_names`, which may still be on the hub. An index among them must be in `folder`."""
    shards = _choose_in_one_folder(folder, file_names, model)
    for name in _dense_folders(folder):
        within = [each.removeprefix(f"{name}/") for each in file_names if each.startswith(f"{name}/")]
        shards += (f"{name}/{shard}" for shard in _choose_in_one_folder(folder / name, within, f"{model}/{name}"))
    return shards


def _dense_folders(folder: Path) -> list[str]:
    return [module.path for module in read_modules(folder) if module.kind == "Dense" and module.path]


def _choose_in_one_folder(folder: Path, file_names: Collection[str], model: str) -> list[str]:
    names = sorted(name for name in file_names if "/" not in name and not name.startswith((".", *OTHER_WEIGHTS)))
    # As in transformers, one file wins over an index: quantizers often copy the float model's index along.
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    if indexes := [name for name in names if name.endswith(INDEX_SUFFIX)]:
        shards = sorted({shard for index in indexes for shard in _read_index(folder / index)})
        if absent := [shard for shard in shards if shard not in file_names]:
            raise StartupError(
                f"{model} lacks {absent[0]}, which {indexes[0]} names ({len(absent)} of {len(shards)} shards are "
                "missing). Finish the download, or download the model again."
            )
        return shards
    if shards := [name for name in names if name.endswith(".safetensors")]:
        return shards
    if pickles := [name for name in names if name.endswith(PICKLE_SUFFIXES) and name != "training_args.bin"]:
        raise StartupError(
            f"{model} has its weights only as pickles ({pickles[0]}), which can run code and are never read. "
            "Convert them to safetensors: load the model in transformers and call save_pretrained."
        )
    raise StartupError(
        f"{model} has no {SINGLE_FILE} or shards of it. Download the safetensors weights (GGUF is not read), "
        "or pass --load-format dummy to run on random ones."
    )


def _read_index(path: Path) -> list[str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise StartupError(f"{path} has no weight_map from tensor names to file names. Download it again.")
    return list(weight_map.values())
