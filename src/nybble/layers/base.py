"""What layers tell the planner, and what the runner gives them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

from nybble.backends.base import Backend
from nybble.backends.communicator import Communicator
from nybble.backends.operands import LatentHeads, LoraSlots, Packed
from nybble.core.devices import Span
from nybble.core.specs import CacheSpec, Rows


class Units(NamedTuple):
    """What an axis of a matrix is made of, and so where it may be cut. Matrices of equal units are cut alike."""

    # A recurrent layer's value heads share key heads, as query heads share KV heads.
    name: Literal[
        "query heads", "KV heads", "value heads", "key heads", "conv width", "MLP width", "expert width", "vocabulary"
    ]
    number: int
    group: int = 1  # The query heads that read one KV head, or the value heads of one key head.


class Split(NamedTuple):
    """The shards of a stage share a matrix along `axis`."""

    axis: Literal["inputs", "outputs"]
    units: Units


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """A matrix that a layer needs from the checkpoint."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False
    fused: Rows | None = None  # Where it is if the file has that module, as qkv_proj holds q_proj.
    split: Split | None = None  # None: every shard holds all of it.
    expert: tuple[int, int] | None = None  # Which expert it belongs to, and of how many.
    fewest_bits: Literal[4, 8] | None = 4  # How far quantizing at load may go. None: not at all.
    kernel_shape: tuple[int, ...] = ()  # For a convolution: the shape that its inputs are stored in.
    usage: float = 1.0  # The share of the tokens that pass through it.
    exact: bool = False  # Its inputs are never rounded.
    has_shortlist: bool = True  # An LM head may be given a low-bit copy.
    dequantized: bool = False  # It is kept as floats, whatever its stored form.
    is_linear: bool = True  # If not, its floats are never packed for a linear layer's kernel.

    @property
    def stored_inputs(self) -> int | tuple[int, ...]:
        return self.kernel_shape or self.inputs


@dataclass(frozen=True)
class PackedRun:
    """Neighbouring matrices that were joined into one weight, with the outputs that this rank holds of each."""

    weight: Packed
    widths: list[int]


class Shortlist(NamedTuple):
    copy: Packed  # Of this shard's part of the LM head, in 4 bits.
    whole_head: Packed  # Only the leader's is whole, and only that one is used.


class WeightLoader(Protocol):
    """Gives a layer its rank's share of the weights, ready for the back end."""

    num_shards: int  # Of its pipeline stage.

    def outputs(self, matrix: Matrix) -> Span | None:
        """Those that this rank holds, if it holds any of the matrix. The methods below take only such matrices."""

    def span_of(self, units: Units) -> Span:
        """This rank's run of them, which may be empty."""

    def linears(self, matrices: list[Matrix]) -> list[PackedRun]: ...

    def table(self, matrix: Matrix) -> Packed:
        """A matrix with a row per token."""

    def shortlist(self, matrix: Matrix) -> Shortlist | None:
        """What a head's shortlist needs, if the plan has one."""

    def kv_b_proj(self, matrix: Matrix, heads: LatentHeads) -> Packed:
        """MLA's matrix that expands latents into keys and values."""

    def vector(self, name: str, size: int | tuple[int, ...]) -> Tensor:
        """A whole small tensor, in float32."""

    def optional_vector(self, name: str, size: int) -> Tensor | None:
        """The same, if the checkpoint has it and it is not all zeros."""


class Layer(nn.Module):
    """A module that is built as shapes, and gets its weights later.

    `path` is its name in the model and the checkpoint. Under tensor parallelism a layer returns its shard's partial
    sum, and the decoder layer all-reduces those.
    """

    backend: Backend
    communicator: Communicator

    def attach(self, backend: Backend, communicator: Communicator) -> None:
        """Gives it its back end. Every rank calls this, whether or not it loads this layer."""
        self.backend, self.communicator = backend, communicator

    def matrices(self, path: str) -> list[Matrix]:
        return []

    def vectors(self, path: str) -> Mapping[str, int | tuple[int, ...]]:
        """The names and the sizes or shapes of the other tensors that it needs."""
        return {}

    def optional_vectors(self, path: str) -> Mapping[str, int]:
        """Those that a quantizer may have added."""
        return {}

    def load(self, path: str, loader: WeightLoader) -> None:
        """Loads what `matrices` and `vectors` named."""

    def zeros_like(self, x: Tensor) -> Tensor:
        """The partial sum of a shard that holds none of this layer."""
        return self.backend.scale(x, 0)


class CachingLayer(Layer):
    """A layer that mixes tokens, and so keeps something between steps. A decoder layer has one, or none."""

    def cache_spec(self, span_of: Callable[[Units], Span]) -> CacheSpec:
        """What a shard keeps, given that shard's run of any units."""
        raise NotImplementedError


class AdaptableLayer(Layer):
    """A layer that LoRA adapters may update. Until it is given slots for them, that costs nothing."""

    updates: Sequence[LoraSlots] = ()
    token_slots: Tensor

    def adapt(self, updates: Sequence[LoraSlots], token_slots: Tensor) -> None:
        """Takes the LoRA slots of each matrix that this rank holds, and the batch's buffer of each token's slot."""
        self.updates, self.token_slots = updates, token_slots


AnyLayer = TypeVar("AnyLayer", bound=Layer)


def find_layers(model: nn.Module, kind: type[AnyLayer]) -> Iterator[tuple[str, AnyLayer]]:
    return ((path, module) for path, module in model.named_modules() if isinstance(module, kind))
