"""Linear layers. Projections into a block split by outputs and those out of it by inputs, so one sum joins ranks.

A layer with no `units` belongs to a vision tower, or compresses the input of latent attention. Every rank holds all of
it, and it keeps at least 8 bits, since it is a small part of a model's bytes.
"""

from typing import Literal

from torch import Tensor

from nybble.layers.base import Layer, Loader, Matrix, Split


class _Projection(Layer):
    def __init__(self, inputs: int, outputs: dict[str, int], bias: bool, split: Split | None) -> None:
        super().__init__()
        self.inputs, self.outputs, self.bias, self.split = inputs, outputs, bias, split

    def matrices(self, path: str) -> list[Matrix]:
        parent = path.rpartition(".")[0]
        bits: Literal[4, 8] = 4 if self.split else 8
        return [
            Matrix(
                name=f"{parent}.{name}",
                inputs=self.inputs,
                outputs=width,
                bias=self.bias,
                split=self.split,
                fewest_bits=bits,
            )
            for name, width in self.outputs.items()
        ]

    def load(self, path: str, loader: Loader) -> None:
        self.runs = loader.linears(self.matrices(path))


class ColumnLinear(_Projection):
    """Several projections of one input, run as one product wherever their stored forms can be joined."""

    def __init__(self, inputs: int, outputs: dict[str, int], *, bias: bool, units: int | None = None) -> None:
        """`outputs` gives each projection's width, by its name under this layer's parent."""
        super().__init__(inputs, outputs, bias, None if units is None else Split("outputs", units))

    def forward(self, x: Tensor) -> list[Tensor]:
        return [y for run in self.runs for y in self.backend.linear(x, run.weight).split_with_sizes(run.widths, 1)]


class RowLinear(_Projection):
    def __init__(self, name: str, inputs: int, outputs: int, *, bias: bool, units: int | None = None) -> None:
        super().__init__(inputs, {name: outputs}, bias, None if units is None else Split("inputs", units))

    def forward(self, x: Tensor) -> Tensor:
        y = self.backend.linear(x, self.runs[0].weight)
        return self.communicator.all_reduce(y) if self.split else y
