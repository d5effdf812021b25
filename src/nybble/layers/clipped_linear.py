"""Linear layers that clamp their inputs and outputs to stored bounds, as quantization-aware training left them."""

from torch import Tensor

from nybble.layers.base import WeightLoader
from nybble.layers.linear import ColumnLinear

_BOUNDS = "input_min", "input_max", "output_min", "output_max"


class ClippedLinear(ColumnLinear):
    """Several projections of one input, for an encoder that runs eagerly. Each is stored as `linear` under its name."""

    def __init__(self, inputs: int, outputs: dict[str, int], *, clips: bool) -> None:
        """Unless it `clips`, there are no bounds, and only the names are unusual."""
        super().__init__(inputs, {f"{name}.linear": width for name, width in outputs.items()}, bias=False)
        self.clipped = list(outputs) if clips else []

    def vectors(self, path: str) -> dict[str, tuple[int, ...]]:
        parent = path.rpartition(".")[0]
        return {f"{parent}.{name}.{bound}": () for name in self.clipped for bound in _BOUNDS}

    def load(self, path: str, loader: WeightLoader) -> None:
        matrices = self.matrices(path)
        products = [[matrix] for matrix in matrices] if self.clipped else [matrices]  # Clamped inputs differ.
        self.runs = [run for some in products for run in loader.linears(some)]
        bounds = [float(loader.vector(name, ())) for name in self.vectors(path)]
        self.bounds = [bounds[start : start + len(_BOUNDS)] for start in range(0, len(bounds), len(_BOUNDS))]

    def forward(self, x: Tensor) -> list[Tensor]:
        if not self.clipped:
            return super().forward(x)
        return [
            self.backend.linear(x.clamp(low, high), run.weight).clamp_(least, most)
            for run, (low, high, least, most) in zip(self.runs, self.bounds, strict=True)
        ]
