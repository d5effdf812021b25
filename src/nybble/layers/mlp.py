"""The gated feed-forward block."""

import math

from torch import Tensor

from nybble.layers.base import Layer
from nybble.layers.linear import ColumnLinear, RowLinear

_USUAL_GROUP = 128  # Cuts at multiples of this fall between quantization groups.


class GatedMlp(Layer):
    def __init__(self, hidden_size: int, width: int, *, bias: bool) -> None:
        super().__init__()
        units = width // math.gcd(width, _USUAL_GROUP)
        self.gate_up = ColumnLinear(hidden_size, {"gate_proj": width, "up_proj": width}, bias=bias, units=units)
        self.down_proj = RowLinear(width, hidden_size, bias=bias, units=units)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up.forward(x)
        return self.down_proj.forward(self.backend.gated_silu(gate, up))
