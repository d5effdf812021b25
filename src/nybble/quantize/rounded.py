"""What a method makes of a block, and the method that needs no data."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from nybble.core.weights import IntegerWeight
from nybble.quantize.grid import Scheme, whole_range
from nybble.quantize.source import Source, weight_count

Advance = Callable[[int], None]  # Takes the number of weights just rounded.


@dataclass
class RoundedBlock:
    """By the model's names. What is not here is written as it was stored."""

    weights: dict[str, IntegerWeight] = field(default_factory=dict)
    vectors: dict[str, Tensor] = field(default_factory=dict)
    folds: dict[str, Tensor] = field(default_factory=dict)  # As `write_folds` takes them.


def round_to_nearest(source: Source, scheme: Scheme, block: int, advance: Advance) -> RoundedBlock:
    rounded = RoundedBlock()
    for matrix in source.rounded_in(source.blocks[block]):
        original = source.read(matrix)
        weight = original.values.T.contiguous().float()
        grid = whole_range(weight, scheme)
        rounded.weights[matrix.name] = grid.stored(grid.nearest_codes(weight), original.bias)
        advance(weight_count([matrix]))
    return rounded
