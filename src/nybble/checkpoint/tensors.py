"""The tensors of a checkpoint's safetensors files: checked by their headers, and mapped one at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from nybble.checkpoint.config import refuse_lfs_pointer
from nybble.checkpoint.shards import find_shards
from nybble.core.errors import StartupError
from nybble.core.plan import FloatType

Shape = tuple[int, ...]
FLOATS: dict[str, FloatType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
MISMATCH_REMEDY = "Check that config.json and any --hf-overrides belong to these weights, or download the model again."


@dataclass(frozen=True)
class Header:
    name: str
    path: Path
    dtype: str  # As safetensors spells it.
    shape: Shape

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


class Tensors:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._headers: dict[str, Header] = {}
        self._expected: set[str] = set()
        for path in find_shards(folder):
            for header in _read_headers(path):
                if first := self._headers.get(header.name):
                    raise StartupError(
                        f"Tensor {header.name} is in both {first.path} and {path.name}. "
                        "Keep one set of weights in the folder."
                    )
                self._headers[header.name] = header

    def __contains__(self, name: str) -> bool:
        return name in self._headers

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
        """A view of a mapping of its own, so the pages that it touches leave this process when the tensor does."""
        with _opened(self.header(name).path) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


def _read_headers(path: Path) -> list[Header]:
    with _opened(path) as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (the file is not iterable)
        return [Header(name, path, part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        refuse_lfs_pointer(path)
        with safe_open(path, framework="pt") as file:
            yield file
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror or error}. Check the file's permissions.") from error
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged ({error}). Delete it and download it again.") from error
