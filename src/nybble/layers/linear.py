"""Linear layers. Projections into a block split by outputs and those out of it by inputs, so one sum joins ranks."""

from torch import Tensor

from nybble.layers.base import Layer, Loader, Matrix, Split


class ColumnLinear(Layer):
    """Several projections of one input, run as one product wherever their stored forms can be joined."""

    def __init__(self, inputs: int, outputs: dict[str, int], *, bias: bool, units: int) -> None:
        """`outputs` gives each projection's width, by its name under this layer's parent."""
        super().__init__()
        self.inputs, self.outputs, self.bias, self.split = inputs, outputs, bias, Split("outputs", units)

    def matrices(self, path: str) -> list[Matrix]:
        parent = path.rpartition(".")[0]
        return [
            Matrix(name=f"{parent}.{name}", inputs=self.inputs, outputs=width, bias=self.bias, split=self.split)
            for name, width in self.outputs.items()
        ]

    def load(self, path: str, loader: Loader) -> None:
        self.runs = loader.linears(self.matrices(path))

    def forward(self, x: Tensor) -> list[Tensor]:
        return [y for run in self.runs for y in self.backend.linear(x, run.weight).split_with_sizes(run.widths, 1)]


class RowLinear(Layer):
    def __init__(self, inputs: int, outputs: int, *, bias: bool, units: int) -> None:
        super().__init__()
        self.inputs, self.outputs, self.bias, self.split = inputs, outputs, bias, Split("inputs", units)

    def matrices(self, path: str) -> list[Matrix]:
        return [Matrix(name=path, inputs=self.inputs, outputs=self.outputs, bias=self.bias, split=self.split)]

    def load(self, path: str, loader: Loader) -> None:
        [run] = loader.linears(self.matrices(path))
        self.weight = run.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.communicator.all_reduce(self.backend.linear(x, self.weight))
