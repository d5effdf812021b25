"""Reads safetensors files: each tensor is checked by its header, and then memory-mapped on its own."""

import math
import mmap
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import torch
from msgspec import Meta
from torch import Tensor

from nybble.checkpoint.config import reading, refuse_lfs_pointer
from nybble.checkpoint.files import stamp, stamp_shards
from nybble.checkpoint.sentence_transformers import read_modules
from nybble.core.errors import StartupError
from nybble.core.specs import FloatType
from nybble.core.translation import Source, Translation, cannot_convert

Shape = tuple[int, ...]
_Count = Annotated[int, Meta(ge=0)]

_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
# The tensors in which experts may be stacked, and the projection that each holds.
_PROJECTIONS = {
    "experts.gate_up_proj": "gate_up_proj",
    "experts.up_proj": "up_proj",
    "experts.down_proj": "down_proj",
    "input_linear": "gate_up_proj",
    "output_linear": "down_proj",
}
# Granite 4's shared MLP has the names of its stacks, but is none.
_STACK = re.compile(
    rf"(?P<block>.*)(?<!shared_mlp)\.(?P<stack>{'|'.join(map(re.escape, _PROJECTIONS))})(?:[._](?P<part>\w+))?"
)
# Unsloth and GPTQModel keep a list for each projection of gpt-oss's experts, so the number comes last.
_LISTED = re.compile(r"\.experts\.(gate_up|down)(?:_projs)?\.(\d+)\.")
# A stack is a bare parameter, so the names of its tensors may lack the word "weight".
_PARTS = {None: "weight"} | {
    part: f"weight_{part}" for part in ("packed", "scale", "scale_inv", "global_scale", "zero_point", "shape")
}

FLOATS: dict[str, FloatType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
FP8 = "F8_E4M3"
E8M0 = "U8", "F8_E8M0"  # The two labels of microscaling's scales, which are powers of two.
MISMATCH_REMEDY = "Check that config.json and any --hf-overrides belong to these weights, or download the model again."
_CODES = {"U8": "uint8", "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64"}
_CODES |= {FP8: "float8_e4m3fn", "F8_E8M0": "uint8"}
_TORCH_TYPES = {name: getattr(torch, dtype) for name, dtype in (*FLOATS.items(), *_CODES.items())}


@dataclass(frozen=True)
class TensorHeader:
    """A tensor's type and shape, and where it lies in its file."""

    name: str
    path: Path
    dtype: str  # As safetensors spells it.
    shape: Shape
    span: tuple[int, ...]  # Its first byte in the file, and the one after its last.
    transposed: bool = False  # The file has the two axes of `shape` the other way round.
    parity: int | None = None  # It is the even or the odd rows of a tensor with twice as many.
    # If it is in no file: the tensors that it is made from, and the function that makes it.
    made_from: tuple[tuple["TensorHeader", ...], Callable[[list[Tensor]], Tensor]] | None = None

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]

    @property
    def bits(self) -> int:
        """The size of all its values. A type's first number is its width, as in BF16 and F8_E4M3. BOOL has none."""
        width = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(width[0]) if width else 8)


class Tensors:
    """All the tensors of a checkpoint, by name.

    Each expert of a stacked tensor has a name of its own. A sentence-transformers module's tensors have its folder in
    theirs, as in 2_Dense/linear.weight.
    """

    def __init__(self, folder: Path, translation: Translation | None = None) -> None:
        self._folder = folder
        modules = {folder / module.path: f"{module.path}/" for module in read_modules(folder) if module.path}
        self._stamps = stamp_shards(folder)
        stored = (each for path in self._stamps for each in _read_headers(path, modules.get(path.parent, "")))
        headers = _each_once((header.name, header) for header in stored)
        if translation:
            sources = translation({name: header.shape for name, header in headers.items()})
            headers = {name: _translated(source, headers) for name, source in sources.items()}
        self._headers = _each_once(_unstacked(headers))
        self._expected: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._headers

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def header(self, name: str) -> TensorHeader:
        if name not in self._headers:
            raise StartupError(f"Tensor {name} is missing from {self._folder}. {MISMATCH_REMEDY}")
        return self._headers[name]

    def expect(self, name: str, dtypes: Collection[str], shape: Shape) -> TensorHeader:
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

    def unexpected(self) -> list[str]:
        return [name for name in self._headers if name not in self._expected]

    def read(self, name: str) -> Tensor:
        """Maps one tensor, so that the pages that it touches leave this process when the tensor does.

        The view changes if the file is overwritten, so whatever outlasts the loading must be a copy.
        """
        return self._read(self.header(name))

    def _read(self, header: TensorHeader) -> Tensor:
        if header.made_from:
            parts, convert = header.made_from
            return convert(list(map(self._read, parts)))
        self._refuse_change(header.path)
        content = map_bytes(header.path, header.span)
        dtype = _TORCH_TYPES[header.dtype]
        values = (content.clone() if header.span[0] % dtype.itemsize else content).view(dtype)
        if header.parity is not None:
            return values.view(header.shape[0], 2, *header.shape[1:])[:, header.parity]
        return values.view(header.shape[::-1]).T if header.transposed else values.view(header.shape)

    def read_floats(self, name: str) -> Tensor:
        """A float32 copy, so that the file need not stay mapped."""
        return self.read(name).to(torch.float32, copy=True)

    def refuse_changes(self) -> None:
        for path in self._stamps:
            self._refuse_change(path)

    def _refuse_change(self, path: Path) -> None:
        with reading(path):
            has_changed = stamp(path) != self._stamps[path]
        if has_changed:
            raise StartupError(f"{path} changed while it was being read. Start again when it has been written.")


def map_bytes(path: Path, span: tuple[int, ...]) -> Tensor:
    start, stop = span
    before = start % mmap.ALLOCATIONGRANULARITY
    with reading(path), path.open("rb", buffering=0) as file:
        mapping = mmap.mmap(file.fileno(), before + stop - start, access=mmap.ACCESS_COPY, offset=start - before)
    return torch.frombuffer(mapping, dtype=torch.uint8, offset=before)


def _each_once(named: Iterable[tuple[str, TensorHeader]]) -> dict[str, TensorHeader]:
    headers: dict[str, TensorHeader] = {}
    for name, header in named:
        if (first := headers.setdefault(name, header)) is not header:
            raise StartupError(
                f"Tensor {name} is in both {first.path} and {header.path.name}. Keep one set of weights in the folder."
            )
    return headers


def _translated(source: Source, headers: Mapping[str, TensorHeader]) -> TensorHeader:
    header, *_ = parts = tuple(headers[name] for name in source.names)
    if convert := source.convert:
        if header.dtype not in FLOATS:
            raise cannot_convert(f"Tensor {header}")
        shape = convert([torch.empty(part.shape, device="meta") for part in parts]).shape
        header = replace(header, shape=tuple(shape), made_from=(parts, convert))
    if source.is_transposed and header.dtype in FLOATS:
        return replace(header, shape=header.shape[::-1], made_from=((header,), lambda each: each[0].t().contiguous()))
    return header


def _read_headers(path: Path, prefix: str) -> list[TensorHeader]:
    with reading(path):
        refuse_lfs_pointer(path)
        try:
            return _parse_headers(path, prefix)
        except ValueError as error:
            raise StartupError(f"{path} is truncated or damaged ({error}). Delete it and download it again.") from error


def _parse_headers(path: Path, prefix: str) -> list[TensorHeader]:
    """Returns a file's headers, with `prefix` before their names. Raises ValueError if they do not describe it.

    The safetensors library would map the whole file to check it, which `ulimit -v` may not allow.
    """
    with path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
        if length > min(size - 8, _MOST_HEADER_BYTES):
            raise ValueError("its header is not whole")
        listed = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in listed.items() if name != "__metadata__"}
    headers, end = [], 8 + length
    for name, entry in sorted(entries.items(), key=lambda named: named[1].data_offsets):
        start, stop = (8 + length + offset for offset in entry.data_offsets)
        if start != end or 8 * (stop - start) != entry.bits:
            raise ValueError(f"tensor {name} has the wrong offsets")
        headers.append(TensorHeader(prefix + name, path, entry.dtype, entry.shape, (start, stop)))
        end = stop
    if end != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {end:,}")
    return sorted(headers, key=lambda header: header.name)


def _unstacked(headers: Mapping[str, TensorHeader]) -> Iterator[tuple[str, TensorHeader]]:
    """Yields each header, under the name that it would have if the experts were stored one by one."""
    stacks: dict[tuple[str, str], dict[str, TensorHeader]] = {}
    for name, header in headers.items():
        if (match := _STACK.fullmatch(name)) and header.span[0] < header.span[1]:
            parts = stacks.setdefault((match["block"], match["stack"]), {})
            if parts.setdefault(_PARTS.get(match["part"], match["part"]), header) is header:
                continue
        yield _LISTED.sub(r".experts.\2.\1_proj.", name), header
    for (block, stack), parts in stacks.items():
        largest = max((header.shape for header in parts.values()), key=len)
        projection, is_transposed = _PROJECTIONS[stack], _is_transposed(headers, block)
        # gpt-oss's MXFP4 has the rows of the gate and of the up projection in turn.
        is_interleaved = "blocks" in parts and projection == "gate_up_proj"
        for part, header in parts.items():
            if not (each := _each_expert(header, largest[0], is_transposed) if len(largest) > 1 else []):
                yield header.name, header
            for expert, own in enumerate(each):
                if is_interleaved and own.shape and own.shape[0] % 2 == 0:
                    shape = own.shape[0] // 2, *own.shape[1:]
                    for parity, half in enumerate(("gate_proj", "up_proj")):
                        yield f"{block}.experts.{expert}.{half}.{part}", replace(own, shape=shape, parity=parity)
                else:
                    yield f"{block}.experts.{expert}.{projection}.{part}", own


def _each_expert(header: TensorHeader, experts: int, is_transposed: bool) -> list[TensorHeader]:
    """Each expert's part of a stack's tensor. One number serves all experts, and a misfit serves none."""
    if header.shape[:1] != (experts,) and len(header.shape) < 2:
        return [header] * experts if math.prod(header.shape) == 1 else []
    if header.made_from:
        return [
            replace(header, shape=shape, made_from=((header,), partial(_one_expert, expert, is_transposed)))
            for shape in [header.shape[:0:-1] if is_transposed else header.shape[1:]]
            for expert in range(header.shape[0])
        ]
    if len(header.shape) == 3 and is_transposed:
        each = replace(header, shape=header.shape[:0:-1], transposed=True)
    else:
        each = replace(header, shape=header.shape[1:])
    start, stop = header.span
    size = (stop - start) // header.shape[0]
    return [
        replace(each, name=f"{header.name}[{expert}]", span=(at, at + size))
        for expert, at in enumerate(range(start, stop, size))
    ]


def _one_expert(expert: int, is_transposed: bool, stacks: list[Tensor]) -> Tensor:
    return stacks[0][expert].t() if is_transposed else stacks[0][expert]


def _is_transposed(headers: Mapping[str, TensorHeader], block: str) -> bool:
    """Whether a block's stacked experts have inputs before outputs, as Qwen3-VL was published. Only the shapes tell."""
    gate_up, down = (headers.get(f"{block}.experts.{name}") for name in ("gate_up_proj", "down_proj"))
    if not gate_up or not down or len(down.shape) != 3:
        return False
    experts, width, hidden_size = down.shape
    return gate_up.shape == (experts, hidden_size, 2 * width)
