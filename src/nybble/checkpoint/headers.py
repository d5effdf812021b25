"""Where a tensor lies in its file. Experts that are stacked in one tensor get a header each."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

Shape = tuple[int, ...]
_Count = Annotated[int, Meta(ge=0)]

_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
_PROJECTIONS = {
    "experts.gate_up_proj": "gate_up_proj",
    "experts.down_proj": "down_proj",
    "input_linear": "gate_up_proj",
    "output_linear": "down_proj",
}
_STACK = re.compile(rf"(?P<block>.*)\.(?P<stack>{'|'.join(map(re.escape, _PROJECTIONS))})(?:[._](?P<part>\w+))?")
_PARTS = {None: "weight", "scale_inv": "weight_scale_inv"}


@dataclass(frozen=True)
class Header:
    name: str
    path: Path
    dtype: str  # As safetensors spells it.
    shape: Shape
    span: tuple[int, ...]  # Its first byte in the file, and the one after its last.
    transposed: bool = False  # The file has the two axes of `shape` the other way round.

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]

    @property
    def bits(self) -> int:
        """Of all its values. A type's first number is its width, as in BF16 and F8_E4M3. BOOL has none."""
        width = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(width[0]) if width else 8)


def read_headers(path: Path, prefix: str) -> list[Header]:
    """Those of a safetensors file, with `prefix` before their names. Raises ValueError if they do not describe it.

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
        headers.append(Header(prefix + name, path, entry.dtype, entry.shape, (start, stop)))
        end = stop
    if end != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {end:,}")
    return sorted(headers, key=lambda header: header.name)


def unstacked(headers: Mapping[str, Header]) -> Iterator[tuple[str, Header]]:
    """Each header, under the name that it would have if the experts were stored one by one."""
    for name, header in headers.items():
        match, (start, stop) = _STACK.fullmatch(name), header.span
        if not match or len(header.shape) < 2 or start == stop:
            yield name, header
            continue
        block, projection, part = match["block"], _PROJECTIONS[match["stack"]], _PARTS.get(match["part"], match["part"])
        if len(header.shape) == 3 and _is_transposed(headers, block):
            each = replace(header, shape=header.shape[:0:-1], transposed=True)
        else:
            each = replace(header, shape=header.shape[1:])
        size = (stop - start) // header.shape[0]
        for expert, at in enumerate(range(start, stop, size)):
            own = replace(each, name=f"{name}[{expert}]", span=(at, at + size))
            yield f"{block}.experts.{expert}.{projection}.{part}", own


def _is_transposed(headers: Mapping[str, Header], block: str) -> bool:
    """Qwen3-VL was published with inputs before outputs. Saved again, it has the same names and the usual order."""
    gate_up, down = (headers.get(f"{block}.experts.{name}") for name in ("gate_up_proj", "down_proj"))
    if not gate_up or not down or len(down.shape) != 3:
        return False
    experts, width, hidden_size = down.shape
    return gate_up.shape == (experts, hidden_size, 2 * width)
