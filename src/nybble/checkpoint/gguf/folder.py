"""Writes the ordinary files of a GGUF model into a cached folder, with a record of where its tensors are."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from gguf import quants
from gguf.constants import GGMLQuantizationType
from msgspec import Struct
from xxhash import xxh3_128

from nybble.checkpoint.config import GGUF_RECORD, reading
from nybble.checkpoint.gguf.families import config_files
from nybble.checkpoint.gguf.header import Header, TensorInfo, read_header
from nybble.checkpoint.gguf.stored import Floats
from nybble.checkpoint.gguf.tokenizer import tokenizer_files


class GgufRecord(Struct, frozen=True):
    """The headers of a model's files, without the vocabulary."""

    model: Header
    projector: Header | None


def read_gguf_record(folder: Path) -> GgufRecord:
    with reading(folder / GGUF_RECORD):
        return msgspec.msgpack.decode((folder / GGUF_RECORD).read_bytes(), type=GgufRecord)


def read_range(path: str, start: int, stop: int) -> bytes:
    with reading(Path(path)), Path(path).open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def dequantize(tensor: TensorInfo, content: Any) -> Floats:
    rows = np.frombuffer(content, np.uint8).reshape(*tensor.shape[:-1], -1)
    return np.array(quants.dequantize(rows, GGMLQuantizationType[tensor.type]), np.float32)


def folder_for_file(path: Path) -> Path:
    model = read_header(str(path), str(path), path.stat().st_size, lambda *span: read_range(str(path), *span))
    return folder_for(model, None, read_range)


def folder_for(model: Header, projector: Header | None, read: Callable[[str, int, int], bytes]) -> Path:
    key = xxh3_128(msgspec.msgpack.encode([model.parts, projector and projector.parts]))
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        key.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nybble", "gguf")
    if (folder := cache / key.hexdigest()).is_dir():
        return folder
    files = config_files(model, projector, lambda t: dequantize(t, read(t.path, t.start, t.start + t.size)))
    files |= tokenizer_files(model)
    short = {key: value for key, value in model.metadata.items() if not key.startswith("tokenizer.")}
    record = GgufRecord(msgspec.structs.replace(model, metadata=short), projector)
    cache.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=cache))
    for name, content in files.items():
        (draft / name).parent.mkdir(exist_ok=True)
        (draft / name).write_bytes(content.encode() if isinstance(content, str) else msgspec.json.encode(content))
    (draft / GGUF_RECORD).write_bytes(msgspec.msgpack.encode(record))
    try:
        draft.rename(folder)
    except OSError:  # Another process was first.
        shutil.rmtree(draft)
    return folder
