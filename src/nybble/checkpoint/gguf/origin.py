"""The record that marks a folder as written for a GGUF. Reading it imports nothing slow."""

from pathlib import Path

import msgspec
from msgspec import Struct

from nybble.checkpoint.config import read_whole

CACHE = "nybble/gguf"  # Within the user's cache or a temporary folder.
ORIGIN_FILE = "gguf.json"
SIGNATURE = b"GGUF"


class Origin(Struct, frozen=True):
    name: str  # For messages, and to find the model again: the path of its first file, or owner/repository/file.
    root: str  # The user's folder, or the hub cache's snapshot.
    files: list[str]  # Within the root: every part, and any mmproj.
    lacks_projector: bool  # It may be a vision model, and no mmproj was found for it.
    tokenizer_refusal: str | None = None  # Why the folder has no tokenizer. It matters only without --tokenizer.

    @property
    def paths(self) -> list[Path]:
        return [Path(self.root, name) for name in self.files]


def read_origin(folder: Path) -> Origin | None:
    """A record names files to read and to download, so one that came with a checkpoint is not believed."""
    path = folder / ORIGIN_FILE
    is_ours = folder.parent.match(CACHE) and path.exists()
    return msgspec.json.decode(read_whole(path), type=Origin) if is_ours else None


def why_only_text(folder: Path) -> str | None:
    """The cause and the remedy, if the folder may be that of a vision model without its mmproj."""
    if not (origin := read_origin(folder)) or not origin.lacks_projector:
        return None
    return (
        "the model's GGUF has no mmproj file beside it, which is where a vision encoder is kept. If it has one, put "
        "the model's mmproj in the same folder as mmproj.gguf, and start again"
    )


def shown_name(folder: Path) -> str:
    """What a message calls a model's folder. The user knows a GGUF's only as the file."""
    return origin.name if (origin := read_origin(folder)) else str(folder)
