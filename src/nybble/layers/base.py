"""What layers tell the planner, and what the runner gives them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from torch import Tensor, nn

from nybble.backends.protocol import Backend, Communicator, LatentHeads, Packed


@dataclass(frozen=True)
class Split:
    """Ranks share a matrix along `axis`, in whole units, of which there are `units`."""

    axis: Literal["inputs", "outputs"]
    units: int


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """A matrix that a layer needs from the checkpoint."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False
    split: Split | None = None  # None: every rank holds all of it.
    fewest_bits: Literal[4, 8] | None = 4  # How far quantizing at load may go. None: not at all.
    kernel_shape: tuple[int, ...] = ()  # For a convolution: the shape that its inputs are stored in.
    usage: float = 1.0  # The share of the tokens that pass through it.
    exact: bool = False  # Its inputs are never rounded.
    dequantized: bool = False  # It is kept as floats, whatever its stored form.

    @property
    def stored_inputs(self) -> int | tuple[int, ...]:
        return self.kernel_shape or self.inputs


@dataclass(frozen=True)
class PackedRun:
    """Neighbouring matrices that were joined into one weight, with the outputs that this rank holds of each."""

    weight: Packed
    widths: list[int]


class Loader(Protocol):
    """Gives a layer its rank's share of the weights, ready for the back end."""

    def linears(self, matrices: list[Matrix]) -> list[PackedRun]: ...

    def table(self, matrix: Matrix) -> Packed:
        """A matrix with a row per token."""

    def shortlist(self, matrix: Matrix) -> Packed | None:
        """A low-bit copy of a table, if the plan has one."""

    def expansion(self, matrix: Matrix, heads: LatentHeads) -> Packed:
        """The matrix that turns latents into keys and values."""

    def vector(self, name: str, size: int) -> Tensor: ...


class Layer(nn.Module):
    """Built with shapes only, and bound to a rank later. `path` is its name in the model and the checkpoint."""

    backend: Backend
    communicator: Communicator

    def matrices(self, path: str) -> list[Matrix]:
        return []

    def vectors(self, path: str) -> dict[str, int]:
        """The names and sizes of the other tensors that it needs."""
        return {}

    def load(self, path: str, loader: Loader) -> None:
        """Takes what `matrices` and `vectors` named."""


AnyLayer = TypeVar("AnyLayer", bound=Layer)


def find_layers(model: nn.Module, kind: type[AnyLayer]) -> Iterator[tuple[str, AnyLayer]]:
    return ((path, module) for path, module in model.named_modules() if isinstance(module, kind))
