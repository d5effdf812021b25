"""LFM2's mixer: a short causal convolution, with a multiplicative gate before it and another after it."""

from collections.abc import Callable

from torch import Tensor

from nybble.core.batch import Batch, States
from nybble.core.devices import Span
from nybble.core.specs import StateSpec
from nybble.layers.base import CachingLayer, Units
from nybble.layers.linear import ColumnLinear, FusedModule, RowLinear
from nybble.layers.recurrent import CausalConv1d


class ShortConv(CachingLayer):
    """Computes out_proj(c * conv(b * x)). Only the projections mix channels, so shards may take any run of them."""

    def __init__(self, hidden_size: int, length: int, *, bias: bool) -> None:
        super().__init__()
        channels = Units("conv width", hidden_size)
        parts = {f"in_proj.{part}": hidden_size for part in ("b", "c", "x")}
        stored = FusedModule("in_proj", list(parts))
        self.in_proj = ColumnLinear(hidden_size, parts, bias=bias, units=[channels] * 3, fused=[stored])
        self.conv = CausalConv1d([(channels, 1)], length, bias=bias, activation="identity")
        self.out_proj = RowLinear("out_proj", hidden_size, hidden_size, bias=bias, units=channels)

    def cache_spec(self, span_of: Callable[[Units], Span]) -> StateSpec:
        return StateSpec((self.conv.state_shape(span_of),))

    def forward(self, hidden_states: Tensor, cos_sin: Tensor, batch: Batch, states: States) -> Tensor:
        if not self.out_proj.is_held:
            return self.zeros_like(hidden_states)
        b, c, x = self.in_proj.forward(hidden_states)
        y = self.conv.forward(self.backend.activate(b, "identity", x), batch, *states)
        return self.out_proj.forward(self.backend.activate(c, "identity", y))
