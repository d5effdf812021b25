"""Gathers the files of a GGUF model, in a folder or on the hub: all its parts, and any mmproj beside it."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from nybble.checkpoint.gguf import names
from nybble.checkpoint.gguf.families import config_files, takes_projector
from nybble.checkpoint.gguf.floats import dequantize
from nybble.checkpoint.gguf.folder import Headers, cached_folder
from nybble.checkpoint.gguf.header import DOWNLOAD_AGAIN, Header, TensorInfo, read_header, read_range
from nybble.checkpoint.gguf.origin import Origin
from nybble.checkpoint.gguf.stored import Floats
from nybble.checkpoint.gguf.tokenizer import tokenizer_files
from nybble.core.errors import StartupError

_MOST_CONFIG_BYTES = 1 << 20  # Of a tensor that the config is worked out from, such as RoPE's factors.
_WIDEST_MLP = 1 << 17
_SIZE_KEY = re.compile(r"(?!general|tokenizer|quantize|split).*(_count|(?<!context)_length)\w*")
_OTHER_FILES = {
    "adapter": "a LoRA adapter. Give its base model here, and the adapter in PEFT's format as --lora-modules name=path",
    "imatrix": "an importance matrix, which only quantizers use. Give the model's own GGUF",
    "mmproj": "an mmproj, the vision half of a model. Give the model's own GGUF, and keep this one beside it",
}


@dataclass(frozen=True)
class GgufFiles:
    """The files of a folder, or of a repository whose downloads go to `root`."""

    place: str  # For messages.
    root: Path
    names: Collection[str]
    remote_size: Callable[[str], int] | None = None
    read_remote: Callable[[str, int, int], bytes] | None = None

    def read(self, name: str, start: int, stop: int) -> bytes:
        if self.read_remote and not (self.root / name).exists():
            return self.read_remote(name, start, stop)
        return read_range(self.root / name, start, stop)

    def header(self, name: str) -> Header:
        path = self.root / name
        size = self.remote_size(name) if self.remote_size and not path.exists() else path.stat().st_size
        return read_header(f"{self.place}/{name}", str(path), size, lambda start, stop: self.read(name, start, stop))


def write_folder(files: GgufFiles, name: str) -> tuple[Path, Origin]:
    """Returns the folder of ordinary files for the model that has a part in the file `name`. It reads only headers."""
    model = _read_parts(files, name)
    _refuse_other_files(model)
    sees = takes_projector(model)
    projector = _find_projector(files, name, model) if sees else None
    for header in filter(None, (model, projector)):
        _refuse_absurd_sizes(header)

    def within(path: str) -> str:
        return Path(path).relative_to(files.root).as_posix()

    def read_floats(tensor: TensorInfo) -> Floats:
        if tensor.size > _MOST_CONFIG_BYTES:
            raise model.invalid(f"its tensor {tensor.name} is far too large")
        return dequantize(tensor, files.read(within(tensor.path), tensor.start, tensor.start + tensor.size))

    def with_tokenizer() -> tuple[Origin, dict[str, object]]:
        try:
            with model.blamed():
                return origin, tokenizer_files(model)
        except StartupError as error:
            return replace(origin, tokenizer_refusal=str(error)), {}

    with model.blamed():
        configs = config_files(model, projector, read_floats)
    parts = [*model.parts, *(projector.parts if projector else ())]
    origin = Origin(model.name, str(files.root), [within(part.path) for part in parts], sees and not projector)
    return cached_folder(Headers(model, projector), configs, with_tokenizer), origin


def _read_parts(files: GgufFiles, name: str) -> Header:
    """The first part's metadata, with the tensors of all. A whole model is read whatever its name."""
    given = files.header(name)
    if (count := given.get("split.count", int, 1)) <= 1:
        return given
    if len(part_names := names.parts_of(name)) != count:
        raise StartupError(
            f"{given.name} is one of {count} parts, but is not named like one. Give each part its published name, "
            f"which ends as in -00001-of-{count:05}.gguf, and keep them in one folder."
        )
    if absent := [each for each in part_names if each not in files.names]:
        raise StartupError(
            f"{files.place} lacks {absent[0]} ({len(absent)} of {count} parts are missing). "
            "Download every part into one folder."
        )
    parts = [given if each == name else files.header(each) for each in part_names]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    totals = {len(tensors), sum(len(part.tensors) for part in parts)}
    for number, part in enumerate(parts):
        if part.get("split.no", int, None) != number:
            raise StartupError(f"{part.name} is not the part that its name says. {DOWNLOAD_AGAIN}")
        totals.add(part.get("split.tensors.count", int, len(tensors)))
    if len(totals) > 1:
        raise StartupError(f"The parts of {parts[0].name} do not belong together. Download them all again.")
    return replace(parts[0], tensors=tensors, parts=[part.parts[0] for part in parts])


def _refuse_other_files(header: Header) -> None:
    kind = header.get("general.type", str, "model")
    if header.get("general.architecture", str, None) == "clip":  # Older ones have no general.type.
        kind = "mmproj"
    if kind in _OTHER_FILES:
        raise StartupError(f"{header.name} is {_OTHER_FILES[kind]}.")
    if not header.tensors:
        raise header.invalid("it has no tensors")


def _refuse_absurd_sizes(header: Header) -> None:
    """The model is built from these before its tensors are checked, so the tensors must bound them first."""
    longest = max((max(tensor.shape) for tensor in header.tensors.values()), default=0)
    for key, value in header.metadata.items():
        most = len(header.tensors) if key.endswith("block_count") else longest
        if key.endswith(".feed_forward_length"):  # With experts in every layer, no tensor has this width.
            most = max(most, _WIDEST_MLP)
        for size in (value if isinstance(value, list) else [value]) if _SIZE_KEY.fullmatch(key) else ():
            if isinstance(size, int) and size > most:
                raise header.invalid(f"its {key} is {size:,}, which is more than its tensors can hold")


def _find_projector(files: GgufFiles, name: str, model: Header) -> Header | None:
    """A folder may hold the files of many models, so an mmproj must be this one's by its name and by its width."""
    title, width = model.get("general.name", str, None), model.get("{arch}.embedding_length", int, None)
    for candidate in names.projectors_beside(name, files.names):
        is_named = names.is_named_for(candidate, name)
        try:
            projector = files.header(candidate)
        except StartupError:
            if is_named:
                raise
            continue
        has_title = title is not None and projector.get("general.name", str, None) == title
        if (is_named or has_title) and projector.get("clip.vision.projection_dim", int, 0) in (0, width):
            return projector
    return None
