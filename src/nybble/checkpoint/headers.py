"""Where a tensor lies in its file. Experts that are stacked in one tensor get a header each."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

Shape = tuple[int, ...]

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
