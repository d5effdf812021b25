"""The tensors of a checkpoint's safetensors files: checked by their headers, and mapped one at a time."""

import errno
import mmap
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from nybble.checkpoint.config import refuse_lfs_pointer
from nybble.checkpoint.headers import Header, Shape, read_headers, unstacked
from nybble.checkpoint.modules import read_modules
from nybble.checkpoint.shards import stamp, stamp_shards
from nybble.core.errors import StartupError
from nybble.core.specs import FloatType

FLOATS: dict[str, FloatType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
FP8 = "F8_E4M3"
MISMATCH_REMEDY = "Check that config.json and any --hf-overrides belong to these weights, or download the model again."
_CODES = {"I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64", FP8: "float8_e4m3fn"}
_TORCH_TYPES = {name: getattr(torch, dtype) for name, dtype in (*FLOATS.items(), *_CODES.items())}


class Tensors:
    def __init__(self, folder: Path) -> None:
        """The tensors of a sentence-transformers module have its folder in their names: 2_Dense/linear.weight."""
        self._folder = folder
        modules = {folder / module.path: f"{module.path}/" for module in read_modules(folder) if module.path}
        self._stamps = stamp_shards(folder)
        stored = (each for path in self._stamps for each in _read_headers(path, modules.get(path.parent, "")))
        self._headers = _each_once(unstacked(_each_once((header.name, header) for header in stored)))
        self._expected: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._headers

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def header(self, name: str) -> Header:
        if name not in self._headers:
            raise StartupError(f"Tensor {name} is missing from {self._folder}. {MISMATCH_REMEDY}")
        return self._headers[name]

    def expect(self, name: str, dtypes: Collection[str], shape: Shape) -> Header:
        """Checks that a tensor is there as described, and notes that the model has a use for it."""
        header = self.header(name)
        if header.dtype not in dtypes:
            raise StartupError(
                f"Tensor {header} has type {header.dtype}, but should have {' or '.join(dtypes)}. {MISMATCH_REMEDY}"
            )
        if header.shape != shape:
            raise StartupError(
                f"Tensor {header} has shape {list(header.shape)}, but should have {list(shape)}. {MISMATCH_REMEDY}"
            )
        self._expected.add(name)
        return header

    def unexpected(self) -> list[Header]:
        return [header for name, header in self._headers.items() if name not in self._expected]

    def read(self, name: str) -> Tensor:
        """A view of a mapping of its own, so the pages that it touches leave this process when the tensor does.

        The view changes if the file is overwritten, so whatever outlasts the loading must be a copy.
        """
        header = self.header(name)
        self._refuse_change(header.path)
        start, stop = header.span
        before = start % mmap.ALLOCATIONGRANULARITY
        with _explaining_errors(header.path), header.path.open("rb", buffering=0) as file:
            mapping = mmap.mmap(file.fileno(), before + stop - start, access=mmap.ACCESS_COPY, offset=start - before)
        content = torch.frombuffer(mapping, dtype=torch.uint8, offset=before)
        dtype = _TORCH_TYPES[header.dtype]
        values = (content.clone() if start % dtype.itemsize else content).view(dtype)
        return values.view(header.shape[::-1]).T if header.transposed else values.view(header.shape)

    def read_floats(self, name: str) -> Tensor:
        """A float32 copy, so that the file need not stay mapped."""
        return self.read(name).to(torch.float32, copy=True)

    def refuse_changes(self) -> None:
        for path in self._stamps:
            self._refuse_change(path)

    def _refuse_change(self, path: Path) -> None:
        with _explaining_errors(path):
            has_changed = stamp(path) != self._stamps[path]
        if has_changed:
            raise StartupError(f"{path} changed while it was being read. Start again when it has been written.")


def _each_once(named: Iterable[tuple[str, Header]]) -> dict[str, Header]:
    headers: dict[str, Header] = {}
    for name, header in named:
        if (first := headers.setdefault(name, header)) is not header:
            raise StartupError(
                f"Tensor {name} is in both {first.path} and {header.path.name}. Keep one set of weights in the folder."
            )
    return headers


def _read_headers(path: Path, prefix: str) -> list[Header]:
    with _explaining_errors(path):
        refuse_lfs_pointer(path)
        try:
            return read_headers(path, prefix)
        except ValueError as error:
            raise StartupError(f"{path} is truncated or damaged ({error}). Delete it and download it again.") from error


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOMEM:  # The file is not to blame.
            raise
        raise StartupError(f"Cannot read {path}: {error.strerror or error}. Check the file's permissions.") from error
