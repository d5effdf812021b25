"""From a prompt's pooled hidden states to its embedding, or to a score for each class."""

from collections.abc import Iterable, Sequence
from typing import Literal

from torch import Tensor, nn

from nybble.core.specs import Rows
from nybble.layers.base import Layer, Matrix, WeightLoader
from nybble.layers.norm import LayerNorm

DenseActivation = Literal["tanh", "gelu", "silu"]


class Dense(Layer):
    """A linear layer of a pooler. It sees one row for each prompt, so it is never sharded or quantized at load."""

    def __init__(
        self, name: str, inputs: int, outputs: int, *, bias: bool, activation: DenseActivation | None = None
    ) -> None:
        super().__init__()
        self.matrix = Matrix(name=name, inputs=inputs, outputs=outputs, bias=bias, fewest_bits=None, exact=True)
        self.activation = activation

    def matrices(self, path: str) -> list[Matrix]:
        return [self.matrix]

    def load(self, path: str, loader: WeightLoader) -> None:
        [run] = loader.linears([self.matrix])
        self.weight = run.weight

    def forward(self, x: Tensor) -> Tensor:
        y = self.backend.linear(x.to(self.backend.dtype), self.weight).float()
        if self.activation == "gelu" or self.activation == "silu":
            return self.backend.activate(y.to(self.backend.dtype), self.activation).float()
        return y.tanh() if self.activation == "tanh" else y


class PooledNorm(LayerNorm):
    """A LayerNorm of a pooler, whose tensors are under `name`."""

    def __init__(self, name: str, size: int, epsilon: float, *, bias: bool) -> None:
        super().__init__(size, epsilon, bias=bias)
        self.name = name

    def vectors(self, path: str) -> dict[str, int]:
        return super().vectors(self.name)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.backend.dtype)).float()


class LogitScore(Layer):
    """A language model's logit for one token, such as "yes", less that for another. It reads only their rows."""

    def __init__(
        self, head: str, vocabulary_size: int, inputs: int, token_ids: Sequence[int], soft_cap: float | None
    ) -> None:
        super().__init__()
        self.soft_cap = soft_cap
        rows = (Rows(head, (id, id + 1), vocabulary_size, is_required=True) for id in token_ids)
        self.rows = [
            Matrix(name=f"pooler.{name}", inputs=inputs, outputs=1, fused=row, fewest_bits=None, exact=True)
            for name, row in zip(("true_token", "false_token"), rows, strict=False)
        ]

    def matrices(self, path: str) -> list[Matrix]:
        return self.rows

    def load(self, path: str, loader: WeightLoader) -> None:
        self.weights = [run.weight for row in self.rows for run in loader.linears([row])]

    def forward(self, x: Tensor) -> Tensor:
        logits = (self.backend.linear(x.to(self.backend.dtype), weight).float() for weight in self.weights)
        true, *false = (self.backend.soft_cap(each, self.soft_cap) if self.soft_cap else each for each in logits)
        return true - false[0] if false else true


class Pooler(nn.Sequential):
    """The layers after pooling, in float32. They run after the captured step, so they may use PyTorch."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        super().__init__(*layers)
