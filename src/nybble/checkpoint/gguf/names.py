"""Chooses among GGUF files by their names, which by convention hold the type, the part, and the word mmproj."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from nybble.core.errors import StartupError

SUFFIX = ".gguf"
USUAL_TYPE = "Q4_K_M"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_END = "(?![A-Z0-9])"
_TYPE = re.compile(rf"(?<![A-Z0-9])(UD-)?([IT]?Q\d(_[A-Z0-9]{{1,3}}{_END})+|B?FP?(16|32)|(MX|NV)FP4(_MOE)?){_END}")
_NOT_A_MODEL = re.compile(r"mmproj|(^|[._-])imatrix([._-]unsloth)?\.gguf$|^(mtp-|\.)", re.IGNORECASE)
_PROJECTOR_TYPES = ("F16", "BF16", "Q8_0", "F32")  # The best first.


def is_gguf(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def type_of(name: str) -> str:
    """The type in a file's or folder's name, such as Q4_K_M, or an empty string."""
    return ["", *(match[0] for match in _TYPE.finditer(_PART.sub("", name).upper()))][-1]


def is_type(name: str) -> bool:
    return bool(_TYPE.fullmatch(name.upper()))


def parts_of(name: str) -> list[str]:
    """The names of all parts of a split model, given any. A whole model is its only part."""
    if not (match := _PART.search(name)) or not int(match[2]):
        return [name]
    return [_PART.sub(f"-{number:05}-of-{match[2]}", name) for number in range(1, int(match[2]) + 1)]


def whole_of_piece(name: str) -> str | None:
    """The file that was cut into pieces such as this. Unlike parts, those have no headers of their own."""
    match = re.fullmatch(r"(.*\.gguf)(\.part\d+of\d+|-split-[a-z])", name)
    return match[1] if match else None


def models_among(names: Iterable[str]) -> list[str]:
    """One file of each model."""
    files = [name for name in names if is_gguf(name) and not _NOT_A_MODEL.search(PurePosixPath(name).name)]
    return sorted({_PART.sub("", name): name for name in sorted(files, reverse=True)}.values())


def choose_model(names: Iterable[str], wanted: str | None, place: str) -> str:
    """The file with the wanted type or name. If none is wanted, the only model, or else the usual type."""
    if wanted in (names := list(names)):
        return wanted
    if not (models := models_among(names)):
        raise StartupError(f"{place} has no GGUF model. Check the name, or leave out what follows it.")
    if wanted is None and len(models) == 1:
        return models[0]
    types, kind = {name: type_of(name) for name in models}, (wanted or USUAL_TYPE).upper()
    exact = [name for name in models if types[name] == kind]
    if len(found := exact or [name for name in models if types[name] == f"UD-{kind}"]) == 1:
        return found[0]
    if found:
        raise StartupError(f"{place} has several {kind} files. Name one, as in {place}/{found[0]}: {', '.join(found)}.")
    choices = [kind if kind and [*types.values()].count(kind) == 1 else name for name, kind in types.items()]
    raise StartupError(
        f"{place} has no {wanted or USUAL_TYPE} file. Choose one, as in {place}:{choices[0]}: {', '.join(choices)}."
    )


def projectors_beside(model: str, names: Iterable[str]) -> list[str]:
    """The mmproj files in a model's folder or in the one above, the likeliest first."""
    folder = PurePosixPath(model).parent

    def rank(name: str) -> tuple[bool, bool, int, str]:
        kind = [*_PROJECTOR_TYPES, type_of(name)].index(type_of(name))
        return _stem(name) != _stem(model), not is_named_for(name, model), kind, name

    paths = (PurePosixPath(name) for name in names if is_gguf(name))
    near = (path for path in paths if path.parent in (folder, folder.parent) and not path.name.startswith("."))
    return sorted((str(path) for path in near if "mmproj" in path.name.lower()), key=rank)


def is_named_for(projector: str, model: str) -> bool:
    """Whether an mmproj's name has the model's in it, or no model's at all, as in mmproj-F16.gguf."""
    return _stem(projector) in ("", _stem(model))


def _stem(name: str) -> str:
    """A file's name without its type, part and punctuation."""
    untyped = _TYPE.sub("", _PART.sub("", PurePosixPath(name).name).upper())
    return re.sub(r"MMPROJ|GGML|GGUF|MODEL|[\W_]", "", untyped)
