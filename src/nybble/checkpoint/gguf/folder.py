"""The cache of the folders that are written for GGUF models, so that a second start converts nothing."""

import atexit
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_128, xxh3_128_hexdigest

from nybble.checkpoint.config import read_whole
from nybble.checkpoint.gguf.header import Header
from nybble.checkpoint.gguf.origin import CACHE, ORIGIN_FILE, Origin
from nybble.core.errors import StartupError, first_line
from nybble.core.version import VERSION

Contents = Mapping[str, object]  # By a file's path. A string or bytes are written as they are, and the rest as JSON.

_HEADERS_FILE = "headers.msgpack"
_DIGESTS_FILE = "digests.json"  # Of the folder's other files, by their paths.

log = logging.getLogger(__name__)


class Headers(Struct, frozen=True):
    """A folder keeps these without the vocabulary, so that each rank has them at once, even before a download."""

    model: Header
    projector: Header | None


def read_headers(folder: Path) -> Headers:
    return msgspec.msgpack.decode(read_whole(folder / _HEADERS_FILE), type=Headers)


def cached_folder(headers: Headers, configs: Contents, with_tokenizer: Callable[[], tuple[Origin, Contents]]) -> Path:
    """Finds or writes a model's folder, whose name is a hash of all that its files are made from."""
    metadata = {key: value for key, value in headers.model.metadata.items() if not key.startswith("tokenizer.")}
    recorded = msgspec.msgpack.encode(replace(headers, model=replace(headers.model, metadata=metadata)))
    key = xxh3_128(recorded + msgspec.json.encode(configs) + _code_digest()).hexdigest()

    def folder_in(root: Path) -> Path:
        if not _is_whole(root / key):
            origin, tokenizer = with_tokenizer()
            _write(root / key, {**configs, **tokenizer, _HEADERS_FILE: recorded, ORIGIN_FILE: origin})
        return root / key

    try:
        return folder_in(_cache())
    except (OSError, RuntimeError) as error:  # The second is for a user without a home.
        log.info("The GGUF's tokenizer is converted at each start, since it cannot be cached: %s.", first_line(error))
    try:
        return folder_in(_temporary_root())
    except OSError as error:
        raise StartupError(
            f"The config and tokenizer of {headers.model.name} cannot be written anywhere ({first_line(error)}). "
            "Set XDG_CACHE_HOME to a folder with 100 MB free."
        ) from error


def _cache() -> Path:
    """No other user may be able to write in it, since its chat templates and paths are trusted."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", CACHE).absolute()
    root.mkdir(0o700, parents=True, exist_ok=True)
    if (status := root.stat()).st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write in {root}")
    return root


@cache
def _temporary_root() -> Path:
    root = tempfile.mkdtemp(prefix="nybble-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root, CACHE)


@cache
def _code_digest() -> bytes:
    """Changes with the conversion, even between two commits of one version."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return xxh3_128(VERSION.encode() + sources).digest()


def _is_whole(folder: Path) -> bool:
    """A power cut may leave files empty, and a cleaner of caches may delete some."""
    try:
        digests = msgspec.json.decode((folder / _DIGESTS_FILE).read_bytes(), type=dict[str, str])
        return all(xxh3_128_hexdigest((folder / name).read_bytes()) == each for name, each in digests.items())
    except (FileNotFoundError, msgspec.DecodeError):
        return False


def _write(folder: Path, contents: Contents) -> None:
    """Replaces each file in one step, and the digests last, so other processes may read or write the same folder."""
    files = {name: _encoded(content) for name, content in contents.items()}
    files[_DIGESTS_FILE] = _encoded({name: xxh3_128_hexdigest(content) for name, content in files.items()})
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as drafts:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft := Path(drafts, "draft")).write_bytes(content)
            draft.replace(folder / name)


def _encoded(content: object) -> bytes:
    content = content.encode() if isinstance(content, str) else content
    return content if isinstance(content, bytes) else msgspec.json.encode(content)
