"""Reads the header of a GGUF file: its metadata, and where each tensor lies.

The `gguf` package's own reader takes many seconds over a real vocabulary, and believes any count that a file declares.
"""

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar, overload

import msgspec
from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from msgspec import Struct
from xxhash import xxh3_128_hexdigest

from nybble.checkpoint.config import LFS_SIGNATURE, reading
from nybble.checkpoint.gguf.origin import SIGNATURE
from nybble.core.errors import StartupError, first_line

T = TypeVar("T")
D = TypeVar("D")
ReadBytes = Callable[[int, int], bytes]  # Gives a file's bytes from a start up to a stop.

DOWNLOAD_AGAIN = "Delete it and download it again."
# Several times what the largest real files have.
_MOST_BYTES, _MOST_ITEMS, _MOST_ENTRIES, _MOST_AXES = 1 << 26, 1 << 22, 1 << 16, 4
_LONGEST_NAME = 1024
_FIRST_READ = 1 << 20
_SCALARS: dict[int, str] = {  # As the struct module spells them.
    GGUFValueType.UINT8: "B",
    GGUFValueType.UINT16: "H",
    GGUFValueType.UINT32: "I",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT8: "b",
    GGUFValueType.INT16: "h",
    GGUFValueType.INT32: "i",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")
_IK_TYPES = range(97, 400)  # The numbers that ik_llama.cpp gives its own types.
_REPACKED_TYPES = (31, 32, 33, 36, 37, 38)  # Q4_0_4_4 and its like, which llama.cpp has dropped too.
_REQUIRED: Any = object()


class TensorInfo(Struct, frozen=True, array_like=True):
    name: str
    type: str  # As ggml names it, such as Q4_K.
    shape: tuple[int, ...]  # In PyTorch's order, which is the reverse of the file's: the inputs come last.
    path: str
    start: int  # Its first byte in that file.

    @property
    def block(self) -> tuple[int, int]:
        """The values in a block of its type, and the block's bytes."""
        return GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.block[0] * self.block[1]

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


class Part(Struct, frozen=True):
    """One file, with what is needed to know it again."""

    path: str
    size: int
    header_size: int
    header_digest: str


class Header(Struct, frozen=True):
    """What a GGUF file says of itself, or all the parts of a split one together."""

    name: str  # For messages: its path, or its name on the hub.
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    parts: list[Part]

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    @overload
    def get(self, key: str, kind: type[T]) -> T: ...
    @overload
    def get(self, key: str, kind: type[T], default: D) -> T | D: ...
    @overload
    def get(self, key: str, kind: Any, default: Any = ...) -> Any: ...
    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """A value of the metadata, checked against a type as msgspec checks. `{arch}` stands for the architecture."""
        if "{arch}" in key:
            key = key.replace("{arch}", self.architecture)
        if key not in self.metadata:
            if default is _REQUIRED:
                raise self.invalid(f"it lacks the key {key}")
            return default
        try:
            return msgspec.convert(self.metadata[key], kind)
        except msgspec.ValidationError as error:
            raise self.invalid(f"its key {key} is wrong: {error}") from None

    def tensor(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise self.invalid(f"it lacks the tensor {name}")
        return self.tensors[name]

    def invalid(self, reason: str) -> StartupError:
        return StartupError(
            f"{self.name} does not describe a whole model: {reason}. "
            "Download it again, or convert the model again with a current llama.cpp."
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Values of the right types may still make no sense together, as with 0 heads. This makes that a refusal."""
        try:
            yield
        except StartupError:
            raise
        except (ValueError, ArithmeticError, LookupError) as error:
            raise self.invalid(f"its metadata makes no sense ({first_line(error)})") from error


def unsupported_type(tensor: str, what: str) -> StartupError:
    return StartupError(f"Tensor {tensor} has type {what}. Use another type of the same model, such as Q4_K_M.")


def read_range(path: Path, start: int, stop: int) -> bytes:
    with reading(path), path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def read_header(name: str, path: str, size: int, read: ReadBytes) -> Header:
    """Reads and checks the header of a file of `size` bytes, which is or will be at `path`."""
    try:
        return _Parser(name, path, size, read).parse()
    except _DamageError as error:
        raise StartupError(f"{name} is truncated or damaged ({error}). {DOWNLOAD_AGAIN}") from None


class _DamageError(Exception):
    """The bytes are not a header that describes the file."""


class _Parser:
    def __init__(self, name: str, path: str, size: int, read: ReadBytes) -> None:
        self._name, self._path, self._size, self._read = name, path, size, read
        self._bytes = read(0, min(size, _FIRST_READ))
        self._at = self._items = 0

    def parse(self) -> Header:
        self._check_start()
        tensor_count, key_count = (self._count(what, _MOST_ENTRIES) for what in ("tensors", "keys"))
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self._label()) in metadata:
                raise _DamageError(f"it has the key {key} twice")
            metadata[key] = self._value(self._number("I"))
        listed = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 8 or alignment.bit_count() > 1:
            raise _DamageError("its alignment is no power of two from 8 up")
        first = self._at + -self._at % alignment
        tensors = {each.name: msgspec.structs.replace(each, start=first + each.start) for each in listed}
        if len(tensors) < len(listed):
            raise _DamageError("it has two tensors of one name")
        self._check_places(sorted(tensors.values(), key=lambda each: each.start), alignment)
        part = Part(self._path, self._size, self._at, xxh3_128_hexdigest(memoryview(self._bytes)[: self._at]))
        return Header(self._name, metadata, tensors, [part])

    def _check_start(self) -> None:
        name, start = self._name, self._bytes[:256]
        if start.startswith(LFS_SIGNATURE):
            raise StartupError(
                f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`, or give the model's hub name."
            )
        if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
            raise StartupError(
                f"{name} is a web page, not a GGUF file. Download the file itself (on the hub, its address has "
                "/resolve/ where the page's has /blob/), or give the model's hub name."
            )
        if start[:4][::-1] in (b"ggml", b"ggmf", b"ggjt"):
            raise StartupError(f"{name} is in the GGML format, which GGUF replaced in 2023. Use a GGUF of the model.")
        if not SIGNATURE.startswith(start[:4]):
            raise StartupError(f"{name} is not a GGUF file: it does not begin with GGUF. {DOWNLOAD_AGAIN}")
        self._take(len(SIGNATURE))
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise StartupError(f"{name} is for big-endian machines. Use the model's usual, little-endian GGUF.")
        if version not in (2, 3):
            remedy = "Use a newer GGUF of the model." if version == 1 else "Download it again, or upgrade Nybble."
            raise StartupError(f"{name} has GGUF version {version}, and only 2 and 3 are read. {remedy}")

    def _check_places(self, tensors: list[TensorInfo], alignment: int) -> None:
        for each in tensors:
            if each.start % alignment:
                raise _DamageError(f"tensor {each.name} is not aligned")
        for each, after in pairwise(tensors):
            if each.start + each.size > after.start:
                raise _DamageError(f"tensors {each.name} and {after.name} overlap")
        if tensors and (end := tensors[-1].start + tensors[-1].size) > self._size:
            raise _DamageError(f"it has {self._size:,} bytes, and its header describes {end:,}")

    def _tensor(self) -> TensorInfo:
        name, axes = self._label(), self._number("I")
        if not 0 < axes <= _MOST_AXES:
            raise _DamageError(f"tensor {name} declares {axes:,} axes")
        shape = tuple(self._number("Q") for _ in range(axes))[::-1]
        info = TensorInfo(name, self._type_name(self._number("I"), name), shape, self._path, self._number("Q"))
        if 0 in shape or shape[-1] % info.block[0]:
            raise _DamageError(f"tensor {name} has the shape {list(shape)}, which type {info.type} cannot have")
        return info

    def _type_name(self, number: int, tensor: str) -> str:
        if number in GGML_QUANT_SIZES:
            return GGMLQuantizationType(number).name
        what = f"{number}, which is unknown"
        if number in _IK_TYPES:
            what = f"{number}, which is one of ik_llama.cpp's own"
        elif number in _REPACKED_TYPES:
            what = f"{number}, a layout for one processor that llama.cpp has dropped"
        raise unsupported_type(f"{tensor} in {self._name}", what)

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._strings(1)[0]
        if kind != GGUFValueType.ARRAY:
            value = self._number(self._scalar(kind))
            return _shortest(value) if kind == GGUFValueType.FLOAT32 else value
        kind, count = self._number("I"), self._count("items in its lists", _MOST_ITEMS - self._items)
        self._items += count
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        layout = f"<{count}{self._scalar(kind)}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _scalar(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise _DamageError(f"it has a value of the unknown kind {kind}")
        return _SCALARS[kind]

    def _label(self) -> str:
        """The name of a key or tensor, which messages may show."""
        text = self._take(self._count("bytes in a name", _LONGEST_NAME)).decode(errors="replace")
        if not text.isprintable():
            raise _DamageError("it has a name that is not text")
        return text

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so this loop calls no method while the bytes are at hand."""
        strings, content, at, length_at = [], self._bytes, self._at, _LENGTH.unpack_from
        for _ in range(count):
            if (start := at + 8) > len(content):
                content = self._reach(start)
            if (at := start + length_at(content, at)[0]) > len(content):
                content = self._reach(at)
            strings.append(content[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("Q")) > most:
            raise _DamageError(f"it declares {count:,} {what}")
        return int(count)

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, size: int) -> bytes:
        self._at += size
        return self._reach(self._at)[self._at - size : self._at]

    def _reach(self, stop: int) -> bytes:
        """The file's first bytes, at least up to `stop`. Each read triples them, since one may be a request."""
        limit = min(self._size, _MOST_BYTES)
        if len(self._bytes) < stop <= limit:
            self._bytes += self._read(len(self._bytes), min(max(stop, 3 * len(self._bytes)), limit))
        if len(self._bytes) < stop:
            raise _DamageError("its header is not whole" if limit == self._size else "its header has no end")
        return self._bytes


def _shortest(value: float) -> float:
    """The shortest decimal that rounds to a float32: the 1e-06 that a config had, and not 9.99999997e-07."""
    if not abs(value) < 1e38:
        return value
    decimals = (float(f"{value:.{digits}g}") for digits in range(1, 9))
    return next((each for each in decimals if struct.pack("f", each) == struct.pack("f", value)), value)
