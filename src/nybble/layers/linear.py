"""Column-parallel and row-parallel linear layers, as in Megatron-LM. One all-reduce follows each such pair.

A layer with no `units` belongs to a vision encoder, or compresses the input of latent attention. Every shard holds all
of it, and it keeps at least 8 bits, since it is a small part of a model's bytes.
"""

from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import NamedTuple

from torch import Tensor

from nybble.core.specs import Rows, stacked
from nybble.layers.base import AdaptableLayer, Matrix, Split, Units, WeightLoader


class FusedModule(NamedTuple):
    """A stored module that holds several projections, which no checkpoint or adapter has apart."""

    name: str
    parts: Sequence[str]  # The projections, in their stored order.
    blocks: int = 1  # If they are interleaved: the module is so many blocks, each with a part of every projection.


class _Projection(AdaptableLayer):
    def __init__(
        self,
        inputs: int,
        outputs: dict[str, int],
        bias: bool,
        splits: list[Split],
        fused: str | Sequence[FusedModule] = (),
        precise: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.bias, self.splits = inputs, outputs, bias, splits
        self.fused, self.precise = fused, precise

    def matrices(self, path: str) -> list[Matrix]:
        parent = path.rpartition(".")[0]
        fused = self._fused_rows(parent)
        return [
            Matrix(
                name=f"{parent}.{name}",
                inputs=self.inputs,
                outputs=self.outputs[name],
                bias=self.bias,
                fused=fused.get(name),
                split=split,
                fewest_bits=None if name in self.precise else 4 if split else 8,
            )
            for name, split in zip_longest(self.outputs, self.splits)
        ]

    def _fused_rows(self, parent: str) -> dict[str, Rows]:
        is_required = not isinstance(self.fused, str)
        modules = [FusedModule(self.fused, list(self.outputs))] if isinstance(self.fused, str) else self.fused
        rows: dict[str, Rows] = {}
        for name, parts, blocks in modules:
            widths = [self.outputs[part] for part in parts]
            rows |= zip(parts, stacked(f"{parent}.{name}", widths, blocks, is_required=is_required), strict=True)
        return rows

    def load(self, path: str, loader: WeightLoader) -> None:
        self.runs = loader.linears([matrix for matrix in self.matrices(path) if loader.outputs(matrix)])

    @property
    def is_held(self) -> bool:
        return bool(self.runs)

    def _project(self, x: Tensor) -> list[Tensor]:
        """Multiplies by each matrix, and adds any LoRA update, which is sharded as its matrix is."""
        ys = [y for run in self.runs for y in self.backend.linear(x, run.weight).split_with_sizes(run.widths, 1)]
        for index, updates in enumerate(self.updates):
            self.backend.add_low_rank(x, ys[index], updates, self.token_slots[: len(x)])
        return ys


class ColumnLinear(_Projection):
    """Several projections of one input, run as one product wherever their stored forms can be joined."""

    def __init__(
        self,
        inputs: int,
        outputs: dict[str, int],
        *,
        bias: bool,
        units: Sequence[Units] = (),
        fused: str | Sequence[FusedModule] = (),
        precise: Collection[str] = (),
    ) -> None:
        """`outputs` gives each projection's width, by its name under this layer's parent, and `units` its units.

        `fused` is the name under which a file or an adapter may have them all as one module, or else the modules that
        always hold some of them. Those that are `precise` are never quantized here, only by a checkpoint's maker.
        """
        super().__init__(inputs, outputs, bias, [Split("outputs", each) for each in units], fused, precise)

    def forward(self, x: Tensor) -> list[Tensor]:
        return self._project(x)


def side_by_side(ys: Sequence[Tensor]) -> Tensor:
    """Neighbouring results of one product as one view. The parts of one stored module are always one product."""
    first = ys[0]
    return first.as_strided((len(first), sum(y.shape[1] for y in ys)), first.stride(), first.storage_offset())


class RowLinear(_Projection):
    def __init__(self, name: str, inputs: int, outputs: int, *, bias: bool, units: Units | None = None) -> None:
        super().__init__(inputs, {name: outputs}, bias, [Split("inputs", units)] if units else [])

    def forward(self, x: Tensor) -> Tensor:
        return self._project(x)[0]
