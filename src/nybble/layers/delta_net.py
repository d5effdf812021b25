"""Gated DeltaNet (Yang et al., 2024): linear attention, whose state is a matrix for each head instead of a KV cache."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nybble.core.batch import Batch, States
from nybble.core.devices import Span
from nybble.core.specs import CacheSpec, StateSpec
from nybble.layers.base import CachingLayer, Units, WeightLoader
from nybble.layers.linear import ColumnLinear, FusedModule, RowLinear, side_by_side
from nybble.layers.recurrent import CausalConv1d, shard_of, width_of

# The projections of the input: queries, keys, values, the output's gate, and each head's learning rate and time step.
_Q, _K, _V, _Z, _B, _A = (f"in_proj_{letter}" for letter in "qkvzba")


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape:
    hidden_size: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_length: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.key_heads} linear key heads do not divide {self.value_heads} linear value heads")


class GatedDeltaNet(CachingLayer):
    """Projections, a short convolution, the gated delta rule, and a gated RMSNorm of each head's result.

    Value heads share key heads as query heads share KV heads in attention, and shards split them in the same way.
    """

    def __init__(self, shape: DeltaNetShape, epsilon: float, *, interleaved: bool) -> None:
        """If the stored projections are `interleaved`, as in Qwen3-Next, each key head's rows lie together."""
        super().__init__()
        self.shape, self.epsilon, group = shape, epsilon, shape.value_heads // shape.key_heads
        self.value_heads = Units("value heads", shape.value_heads, group)
        keys, values = (
            (Units("key heads", shape.key_heads, group), shape.key_size),
            (self.value_heads, shape.value_size),
        )
        runs = {_Q: keys, _K: keys, _V: values, _Z: values, _B: (self.value_heads, 1), _A: (self.value_heads, 1)}
        by_key_head = [
            FusedModule("in_proj_qkvz", (_Q, _K, _V, _Z), blocks=shape.key_heads),
            FusedModule("in_proj_ba", (_B, _A), blocks=shape.key_heads),
        ]
        self.in_proj = ColumnLinear(
            shape.hidden_size,
            {name: width_of([run]) for name, run in runs.items()},
            bias=False,
            units=[units for units, _ in runs.values()],
            fused=by_key_head if interleaved else [FusedModule("in_proj_qkv", (_Q, _K, _V))],
            precise=(_B, _A),  # They are tiny, and an error in a decay compounds from token to token.
        )
        self.conv1d = CausalConv1d([keys, keys, values], shape.conv_length, bias=False, activation="silu")
        self.out_proj = RowLinear("out_proj", width_of([values]), shape.hidden_size, bias=False, units=self.value_heads)

    def cache_spec(self, span_of: Callable[[Units], Span]) -> CacheSpec:
        heads = len(range(*span_of(self.value_heads)))
        return StateSpec((self.conv1d.state_shape(span_of), (heads, self.shape.key_size, self.shape.value_size)))

    def vectors(self, path: str) -> dict[str, int]:
        heads = self.shape.value_heads
        return {f"{path}.A_log": heads, f"{path}.dt_bias": heads, f"{path}.norm.weight": self.shape.value_size}

    def load(self, path: str, loader: WeightLoader) -> None:
        *by_head, norm_weight = (loader.vector(name, size) for name, size in self.vectors(path).items())
        a_log, self.dt_bias = (shard_of(each, [(self.value_heads, 1)], loader) for each in by_head)
        self.rates, self.norm_weight = -a_log.exp(), norm_weight.repeat(len(a_log))

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch, cache: States) -> Tensor:
        if not self.out_proj.is_held:
            return self.zeros_like(x)
        conv_states, states = cache
        *qkv, gate, beta, dt = self.in_proj.forward(x)
        mixed = self.conv1d.forward(side_by_side(qkv), batch, conv_states)
        queries, keys, values = mixed.split_with_sizes([each.shape[1] for each in qkv], 1)
        y = self.backend.gated_delta_rule(queries, keys, values, dt, beta, self.rates, self.dt_bias, states, batch)
        size = self.shape.value_size
        y = self.backend.gated_rms_norm(y, gate, self.norm_weight, size, self.epsilon, gate_first=False)
        return self.out_proj.forward(y)
