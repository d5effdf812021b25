"""A mixture of experts (MoE): many small MLPs, of which a router picks a few for each token."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from nybble.backends.operands import SWIGLU, Expert, ExpertActivation, Routing
from nybble.core.specs import stacked
from nybble.layers.base import Layer, Matrix, Split, Units, WeightLoader
from nybble.layers.linear import ColumnLinear, RowLinear


@dataclass(frozen=True, kw_only=True)
class MixtureShape:
    experts: int
    width: int
    routing: Routing
    biased: bool = False  # The router has a bias for choosing.
    scaled: bool = False  # The router has a factor on each expert's weight.
    linear_bias: bool = False  # The router's logits have a bias, as has each projection of each expert.
    gated: bool = True  # Each expert has a gate, as a SwiGLU does.
    interleaved: bool = False  # A module that holds both gate and up has a row of each in turn.
    activation: ExpertActivation = SWIGLU

    def __post_init__(self) -> None:
        routing, (group, rest) = self.routing, divmod(self.experts, self.routing.groups)
        if rest or group < routing.scores_per_group:
            raise ValueError(
                f"{self.experts} experts are not {routing.groups} equal groups of {routing.scores_per_group} or more"
            )
        if routing.topk_groups > routing.groups:
            raise ValueError(f"{routing.topk_groups} groups of experts cannot be chosen from {routing.groups}")
        if routing.top_k > (candidates := group * routing.topk_groups):
            raise ValueError(f"{routing.top_k} experts for each token cannot be chosen from {candidates}")


class MoeRouter(Layer):
    def __init__(self, hidden_size: int, shape: MixtureShape) -> None:
        super().__init__()
        self.hidden_size, self.shape = hidden_size, shape

    def matrices(self, path: str) -> list[Matrix]:
        # A small error here picks another expert, which is a large one.
        count, bias = self.shape.experts, self.shape.linear_bias
        return [Matrix(name=path, inputs=self.hidden_size, outputs=count, bias=bias, fewest_bits=None, exact=True)]

    def vectors(self, path: str) -> dict[str, int]:
        return dict.fromkeys(filter(None, self._bias_and_scales(path)), self.shape.experts)

    def load(self, path: str, loader: WeightLoader) -> None:
        self.weight = loader.linears(self.matrices(path))[0].weight
        names = self._bias_and_scales(path)
        self.bias, self.scales = (loader.vector(name, self.shape.experts) if name else None for name in names)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        return self.backend.route(self.backend.linear(x, self.weight), self.shape.routing, self.bias, self.scales)

    def _bias_and_scales(self, path: str) -> tuple[str | None, str | None]:
        """The names of those that it has. The scales are stored beside its matrix."""
        bias, scales = f"{path}.e_score_correction_bias", f"{path.rpartition('.')[0]}.per_expert_scale"
        return bias if self.shape.biased else None, scales if self.shape.scaled else None


class Experts(Layer):
    """A layer's experts. A shard holds a part of each (tensor parallelism), or some whole (expert parallelism)."""

    def __init__(self, hidden_size: int, shape: MixtureShape, *, numbered: bool = True) -> None:
        """A lone expert may be stored without a number. It is always cut by width."""
        super().__init__()
        self.hidden_size, self.shape, self.numbered = hidden_size, shape, numbered

    def matrices(self, path: str) -> list[Matrix]:
        return [matrix for projections in self.projections(path) for matrix in projections]

    def load(self, path: str, loader: WeightLoader) -> None:
        def read(projections: list[Matrix]) -> Expert:
            *gate, up, down = (loader.linears([matrix])[0].weight for matrix in projections)
            return Expert(gate[0] if gate else None, up, down)

        experts = [read(each) if loader.outputs(each[0]) else None for each in self.projections(path)]
        self.packed = self.backend.pack_experts(experts) if any(experts) else None

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if self.packed is None:
            return self.zeros_like(x)
        return self.backend.experts(x, chosen, weights, self.packed, self.shape.activation)

    def projections(self, path: str) -> Iterator[list[Matrix]]:
        narrow, wide, count = self.hidden_size, self.shape.width, self.shape.experts
        units = Units("expert width" if self.numbered else "MLP width", wide)
        by_outputs, by_inputs = Split("outputs", units), Split("inputs", units)
        for number in range(count):
            name, expert = (f"{path}.{number}", (number, count)) if self.numbered else (path, None)
            matrix = partial(Matrix, bias=self.shape.linear_bias, expert=expert, usage=self.shape.routing.top_k / count)
            widening = partial(matrix, inputs=narrow, outputs=wide, split=by_outputs)
            down = matrix(name=f"{name}.down_proj", inputs=wide, outputs=narrow, split=by_inputs)
            if self.shape.gated:
                gate, up = stacked(f"{name}.gate_up_proj", [wide, wide], wide if self.shape.interleaved else 1)
                yield [widening(name=f"{name}.gate_proj", fused=gate), widening(name=f"{name}.up_proj", fused=up), down]
            else:
                yield [widening(name=f"{name}.up_proj"), down]


class Mixture(Layer):
    """A router and its experts. Every token also passes through the `shared` MLP, if there is one."""

    def __init__(self, hidden_size: int, shape: MixtureShape, shared: Layer | None = None) -> None:
        super().__init__()
        self.gate = MoeRouter(hidden_size, shape)
        self.experts = Experts(hidden_size, shape)
        self.shared_experts = shared

    def forward(self, x: Tensor) -> Tensor:
        routed = self.routed(x)
        return self.backend.add(routed, self.shared_experts(x)) if self.shared_experts else routed

    def routed(self, x: Tensor) -> Tensor:
        return self.experts.forward(x, *self.gate.forward(x))


class LatentMixture(Mixture):
    """LatentMoE: the routed experts work on a narrower projection of the hidden states.

    Every shard holds both projections whole. The second has no bias, so it can take a shard's partial sum.
    """

    def __init__(self, hidden_size: int, shape: MixtureShape, shared: Layer, latent_size: int) -> None:
        super().__init__(hidden_size, shape, shared)
        self.experts = Experts(latent_size, shape)
        self.compress = ColumnLinear(hidden_size, {"fc1_latent_proj": latent_size}, bias=False)
        self.expand = RowLinear("fc2_latent_proj", latent_size, hidden_size, bias=False)

    def routed(self, x: Tensor) -> Tensor:
        [latents] = self.compress.forward(x)
        return self.expand.forward(self.experts.forward(latents, *self.gate.forward(x)))
