"""Feed-forward networks (MLPs)."""

from torch import Tensor

from nybble.backends.operands import Activation
from nybble.layers.base import Layer, Units
from nybble.layers.linear import ColumnLinear, RowLinear


class GatedMlp(Layer):
    def __init__(
        self, hidden_size: int, width: int, *, bias: bool, activation: Activation = "silu", split: bool = True
    ) -> None:
        super().__init__()
        units = Units("MLP width", width) if split else None
        widths, both = {"gate_proj": width, "up_proj": width}, [units, units] if units else []
        self.gate_up = ColumnLinear(hidden_size, widths, bias=bias, units=both, fused="gate_up_proj")
        self.down_proj = RowLinear("down_proj", width, hidden_size, bias=bias, units=units)
        self.activation = activation

    @property
    def is_fused(self) -> bool:
        """Whether gate and up are one product that no adapter updates, so that a kernel can apply the gate too."""
        return len(self.gate_up.runs) == 1 and not self.gate_up.updates

    def forward(self, x: Tensor) -> Tensor:
        if not self.down_proj.is_held:
            return self.zeros_like(x)
        if self.is_fused:
            return self.down_proj.forward(self.backend.gated_linear(x, self.gate_up.runs[0].weight, self.activation))
        gate, up = self.gate_up.forward(x)
        return self.down_proj.forward(self.backend.activate(gate, self.activation, up))


class Mlp(Layer):
    """Two projections, by the `names` that a family gives them, and an activation between."""

    def __init__(
        self,
        names: tuple[str, str],
        inputs: int,
        width: int,
        outputs: int,
        activation: Activation,
        *,
        bias: bool = True,
        split: bool = False,
    ) -> None:
        super().__init__()
        units = Units("MLP width", width) if split else None
        self.up = ColumnLinear(inputs, {names[0]: width}, bias=bias, units=[units] if units else [])
        self.down = RowLinear(names[1], width, outputs, bias=bias, units=units)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        if not self.down.is_held:
            return self.zeros_like(x)
        [wide] = self.up.forward(x)
        return self.down.forward(self.backend.activate(wide, self.activation))
