"""Which of a model's files hold its weights."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from nybble.checkpoint.config import read_json
from nybble.checkpoint.modules import read_modules
from nybble.core.errors import StartupError

SINGLE_FILE = "model.safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
OTHER_WEIGHTS = ("consolidated", "adapter_model")  # A second copy under Mistral's own tensor names, and LoRA.
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")

Stamp = tuple[int, int] | None  # A file's size and the time of its last write. None for one that is gone.


def find_shards(folder: Path) -> list[Path]:
    paths = [*folder.iterdir(), *(path for name in _dense_folders(folder) for path in folder.glob(f"{name}/*"))]
    present = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    return [folder / name for name in choose_shards(folder, present, str(folder))]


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


def choose_shards(folder: Path, file_names: Collection[str], model: str) -> list[str]:
    """The weights among `file_names`, which may still be on the hub. An index among them must be in `folder`."""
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
        "or pass --load-format dummy to run on made-up ones."
    )


def _read_index(path: Path) -> list[str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise StartupError(f"{path} has no weight_map from tensor names to file names. Download it again.")
    return list(weight_map.values())
