"""Finds the files of a model or adapter, in a folder or on the Hugging Face Hub, and picks those with the weights.

Small files are fetched first, so a refusal costs no large download. `hub` is imported late, since its client is slow to
import and a model in a folder has no use for it. So is the code that reads a GGUF.
"""

import glob
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from nybble.checkpoint.config import USUAL_LAYOUT, read_json, reading
from nybble.checkpoint.gguf import names as gguf_names
from nybble.checkpoint.gguf.origin import SIGNATURE, read_origin
from nybble.checkpoint.record import FOLDS_FILE, RECIPE_FILE
from nybble.checkpoint.sentence_transformers import read_modules
from nybble.core.errors import StartupError
from nybble.core.messages import ModelFiles

SINGLE_FILE = "model.safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
MISTRAL_WEIGHTS = "consolidated"  # Usually a second copy, under Mistral's own tensor names.
OTHER_WEIGHTS = MISTRAL_WEIGHTS, "adapter_model"
MODELSLIM_WEIGHTS = "quant_model_weight"  # The float model's index or weights may lie beside these.
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")

Stamp = tuple[int, int] | None  # A file's size and the time of its last write. None for one that is gone.


def locate(name: str, revision: str | None = None, download_dir: str | None = None) -> ModelFiles:
    """Finds the folder with the configs, tokenizer, templates and index of `name`. For a GGUF, it writes one.

    `name` is a folder, a GGUF file or a hub name. After a folder or hub name, `:TYPE` chooses among GGUF files.
    """
    with _explaining_errors(name, revision):
        place, wanted = name.rsplit(":", 1) if ":" in name and not Path(name).expanduser().exists() else (name, None)
        path = Path(place).expanduser().absolute()
        is_file, is_folder = path.is_file(), bool(place) and path.is_dir()  # An unset variable gives an empty name.
    if is_file and wanted:
        raise StartupError(f"{path} is one file, so there is no type to choose. Leave out :{wanted}, or give a folder.")
    if is_file or is_folder:
        with reading(path):
            return _locate_file(path) if is_file else _locate_in_folder(path, wanted)
    place = place.removeprefix("hf.co/")  # As Ollama spells a hub name.
    if wanted is None and gguf_names.is_gguf(place):
        *owner_and_model, wanted = place.split("/", 2)
        if len(owner_and_model) < 2 or place.startswith(("/", ".", "~")) or Path(owner_and_model[0]).exists():
            raise StartupError(f"There is no file {name}. Check the path.")
        place = "/".join(owner_and_model)
    with _explaining_errors(place, revision):
        return _locate_on_hub(place, wanted, revision, download_dir)


def _locate_file(path: Path) -> ModelFiles:
    if whole := gguf_names.whole_of_piece(path.name):
        raise StartupError(f"{path} is a piece of a file that was cut up. Join them: cat {whole}?* > {whole}")
    with path.open("rb") as file:
        if not gguf_names.is_gguf(path.name) and file.read(len(SIGNATURE)) != SIGNATURE:
            raise StartupError(f"{path} is a file. Give the folder that holds the model: {path.parent}")
    is_sorted_by_type = gguf_names.is_type(path.parent.name)  # Then any mmproj is in the folder above.
    folder = path.parent.parent if is_sorted_by_type else path.parent
    name = path.relative_to(folder).as_posix()
    return _locate_gguf(folder, {name, *_list_for_gguf(folder)}, name)


def _locate_in_folder(folder: Path, wanted: str | None) -> ModelFiles:
    present = _list_for_gguf(folder)
    return _locate_gguf(folder, present, wanted) if wanted or _has_only_gguf(present) else ModelFiles(str(folder))


def _list_for_gguf(folder: Path) -> list[str]:
    """A folder's weight files, with those in folders that are named after a type, as large models' often are."""
    within = (path for each in folder.glob("*") if gguf_names.is_type(each.name) for path in each.glob("*"))
    paths = (path for path in (*folder.glob("*"), *within) if path.suffix.lower() in (".gguf", ".safetensors"))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _has_only_gguf(file_names: Collection[str]) -> bool:
    return bool(gguf_names.models_among(file_names)) and not any(name.endswith(".safetensors") for name in file_names)


def _locate_gguf(folder: Path, present: Collection[str], wanted: str | None) -> ModelFiles:
    from nybble.checkpoint.gguf.locating import GgufFiles, write_folder

    name = gguf_names.choose_model(present, wanted, str(folder))
    written, origin = write_folder(GgufFiles(str(folder), folder, present), name)
    return ModelFiles(str(written), gguf=origin.name)


def _locate_on_hub(name: str, wanted: str | None, revision: str | None, download_dir: str | None) -> ModelFiles:
    from nybble.checkpoint import hub

    def is_downloaded(snapshot: Path) -> bool:
        return has_weights(snapshot) or bool(gguf_names.models_among(_list_for_gguf(snapshot)))

    patterns = [] if wanted else hub.SMALL_FILES
    snapshot = Path(hub.fetch_small_files(name, revision, download_dir, is_downloaded, patterns))
    sizes = hub.known_sizes(name, snapshot, download_dir)
    if not wanted and not _has_only_gguf(sizes):
        return ModelFiles(str(snapshot), name)
    from nybble.checkpoint.gguf.locating import GgufFiles, write_folder

    files = GgufFiles(name, snapshot, sizes, sizes.__getitem__, partial(hub.read_range, name, snapshot.name))
    written, origin = write_folder(files, gguf_names.choose_model(sizes, wanted, name))
    return ModelFiles(str(written), name, origin.name, snapshot.name)


def on_this_host(files: ModelFiles, download_dir: str | None) -> ModelFiles:
    """Finds the same files for a rank that may not share the disk of the server that located them."""
    folder = Path(files.folder)
    with suppress(PermissionError):  # A GGUF's folder is in a home, which may be another user's here.
        if folder.is_dir():
            return files
    if files.repository is None and not (files.gguf and Path(files.gguf).is_file()):
        absent = f"file {files.gguf}" if files.gguf else f"folder {folder}"
        raise StartupError(f"There is no {absent} here. Put the model at that path on every host, or give a hub name.")
    if files.repository and files.gguf:
        wanted = files.gguf.removeprefix(f"{files.repository}/")
        return locate(f"{files.repository}:{wanted}", files.commit, download_dir)
    return locate(files.gguf or str(files.repository), folder.name, download_dir)


def lacks_weights(files: ModelFiles) -> bool:
    """Whether a hub model's weights have yet to be downloaded."""
    return files.repository is not None and not has_weights(Path(files.folder))


def fetch_weights(files: ModelFiles, download_dir: str | None) -> None:
    """Downloads any weights that the folder lacks, with the files that fitting a LoRA adapter to them would need."""
    if files.repository is None or not lacks_weights(files):
        return
    from nybble.checkpoint import hub

    name, folder = files.repository, Path(files.folder)
    commit = files.commit or folder.name  # The cache names each snapshot after its commit.
    with _explaining_errors(name, commit):
        if origin := read_origin(folder):
            wanted = list(map(glob.escape, origin.files))
        else:
            wanted = [*_choose_shards(folder, hub.list_files(name, commit), name), FOLDS_FILE, RECIPE_FILE]
        hub.fetch_files(name, commit, wanted, download_dir)


def fetch_file(files: ModelFiles, name: str, download_dir: str | None) -> None:
    """Adds one file to the folder of a hub model or adapter, if its repository has that file."""
    folder = Path(files.folder)
    if files.repository is None or files.gguf or (folder / name).exists():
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
    if origin := read_origin(folder):
        return origin.paths
    paths = [*folder.iterdir(), *(path for name in _dense_folders(folder) for path in folder.glob(f"{name}/*"))]
    present = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    return [folder / name for name in _choose_shards(folder, present, str(folder))]


def has_weights(folder: Path) -> bool:
    with suppress(StartupError):
        return all(path.exists() for path in find_shards(folder))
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
    names = [name for name in names if name.startswith(MODELSLIM_WEIGHTS)] or names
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
    if any(name.startswith(MISTRAL_WEIGHTS) for name in file_names):
        raise StartupError(f"{model} has only {MISTRAL_WEIGHTS} weights, under Mistral's own names. {USUAL_LAYOUT}")
    raise StartupError(
        f"{model} has no {SINGLE_FILE} or shards of it. Download the safetensors weights, or give a GGUF file, "
        "or pass --load-format dummy to run on random ones."
    )


def _read_index(path: Path) -> list[str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise StartupError(f"{path} has no weight_map from tensor names to file names. Download it again.")
    return list(weight_map.values())
