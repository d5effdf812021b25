"""Mamba-2 (Dao and Gu, 2024): a state space layer, whose state has one size however long the sequence is.

Each group of heads shares B and C, as query heads share a KV head, and tensor parallelism splits them likewise.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nybble.core.batch import Batch, States
from nybble.core.devices import Span
from nybble.core.specs import StateSpec
from nybble.layers.base import CachingLayer, Layer, Units, WeightLoader
from nybble.layers.linear import ColumnLinear, FusedModule, RowLinear, side_by_side
from nybble.layers.recurrent import CausalConv1d, shard_of


@dataclass(frozen=True, kw_only=True)
class MambaShape:
    heads: int
    head_size: int
    groups: int
    state_size: int
    conv_length: int
    conv_bias: bool
    bias: bool  # Of the two projections.
    dt_limit: tuple[float, float]  # The shortest time step, and the longest.
    epsilon: float

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise ValueError(f"{self.groups} groups do not divide {self.heads} Mamba heads")
        if self.dt_limit[0] > self.dt_limit[1]:
            raise ValueError("time_step_limit must list its lower bound first")

    @property
    def units(self) -> tuple[Units, Units]:
        """The heads, and their groups."""
        group = self.heads // self.groups
        return Units("value heads", self.heads, group), Units("key heads", self.groups, group)


class GatedGroupNorm(Layer):
    """The RMSNorm of x * silu(gate), over each group of heads. With more shards than groups, it spans shards."""

    def __init__(self, shape: MambaShape) -> None:
        super().__init__()
        self.shape, self.size = shape, shape.heads // shape.groups * shape.head_size

    def vectors(self, path: str) -> dict[str, int]:
        return {f"{path}.weight": self.shape.groups * self.size}

    def load(self, path: str, loader: WeightLoader) -> None:
        (heads, groups), [weight] = self.shape.units, self.vectors(path).items()
        self.weight = shard_of(loader.vector(*weight), [(heads, self.shape.head_size)], loader)
        self.spans_shards, (self.group, _) = loader.num_shards > groups.number, loader.span_of(groups)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        backend, epsilon = self.backend, self.shape.epsilon
        if not self.spans_shards:
            return backend.gated_rms_norm(x, gate, self.weight, self.size, epsilon, gate_first=True)
        gated = backend.activate(gate, "silu", x)
        sums = self.communicator.all_reduce(backend.square_sums(gated, self.group, self.shape.groups))
        return backend.divide_by_rms(gated, sums[:, self.group : self.group + 1], self.weight, self.size, epsilon)

    def add_nothing(self, x: Tensor) -> None:
        """A shard with no heads joins the all-reduce with zeros, one row for each of `x`."""
        self.communicator.all_reduce(self.backend.square_sums(x, self.shape.groups, self.shape.groups))


class Mamba2(CachingLayer):
    """One projection gives a gate z, the inputs x, B and C, which pass through a convolution, and the time steps."""

    def __init__(self, hidden_size: int, shape: MambaShape) -> None:
        super().__init__()
        self.shape, (heads, groups) = shape, shape.units
        by_head, by_group = (heads, shape.head_size), (groups, shape.state_size)
        parts = {"z": by_head, "x": by_head, "b": by_group, "c": by_group, "dt": (heads, 1)}
        widths = {f"in_proj.{name}": units.number * size for name, (units, size) in parts.items()}
        splits, stored = [units for units, _ in parts.values()], FusedModule("in_proj", list(widths))
        self.in_proj = ColumnLinear(hidden_size, widths, bias=shape.bias, units=splits, fused=[stored])
        channels = [by_head, by_group, by_group]
        self.conv1d = CausalConv1d(channels, shape.conv_length, bias=shape.conv_bias, activation="silu")
        self.norm = GatedGroupNorm(shape)
        self.out_proj = RowLinear("out_proj", shape.heads * shape.head_size, hidden_size, bias=shape.bias, units=heads)

    def cache_spec(self, span_of: Callable[[Units], Span]) -> StateSpec:
        heads = len(range(*span_of(self.shape.units[0])))
        return StateSpec((self.conv1d.state_shape(span_of), (heads, self.shape.state_size, self.shape.head_size)))

    def vectors(self, path: str) -> dict[str, int]:
        return {f"{path}.{name}": self.shape.heads for name in ("A_log", "dt_bias", "D")}

    def load(self, path: str, loader: WeightLoader) -> None:
        own = slice(*loader.span_of(self.shape.units[0]))
        log_rates, self.dt_bias, self.skip = (loader.vector(*each)[own].clone() for each in self.vectors(path).items())
        self.rates = -log_rates.exp()

    def forward(self, hidden_states: Tensor, cos_sin: Tensor, batch: Batch, states: States) -> Tensor:
        if not self.out_proj.is_held:
            self.norm.add_nothing(hidden_states)
            return self.zeros_like(hidden_states)
        (gate, *inputs, dt), (conv_states, ssm_states) = self.in_proj.forward(hidden_states), states
        convolved = self.conv1d.forward(side_by_side(inputs), batch, conv_states)
        x, b, c = convolved.split_with_sizes([part.shape[1] for part in inputs], 1)
        y = self.backend.ssm_scan(
            x, b, c, dt, self.rates, self.dt_bias, self.skip, self.shape.dt_limit, ssm_states, batch
        )
        return self.out_proj.forward(self.norm.forward(y, gate))
