"""How a tensor of the model lies in a GGUF. The converter renames tensors, and also reorders and rescales some."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoint.gguf.header import TensorInfo

Floats = NDArray[np.float32]
ReadFloats = Callable[[TensorInfo], Floats]  # Dequantizes a whole tensor.


@dataclass(frozen=True)
class Stored:
    """A tensor whose values are the model's own, though perhaps in another order. It stays quantized."""

    tensor: TensorInfo
    expert: int | None = None  # Its place along the first axis, if the tensor is a stack.
    rows: Sequence[int] | None = None  # The stored row for each of the model's: all in another order, or only some.
    columns: Sequence[int] | None = None  # The stored column for each of the model's. All of them, in runs.

    @property
    def tensors(self) -> Sequence[TensorInfo]:
        return (self.tensor,)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.tensor.shape[self.expert is not None :]
        return shape if self.rows is None else (len(self.rows), *shape[1:])


@dataclass(frozen=True)
class Computed:
    """A tensor that `function` works out from the dequantized `tensors`, such as a norm less 1. It is float32."""

    tensors: Sequence[TensorInfo]
    shape: tuple[int, ...]  # Of the result.
    function: Callable[..., Floats]


Source = Stored | Computed
