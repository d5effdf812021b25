"""Nemotron-H, Nemotron Nano 2 and Nemotron 3: each layer is just one of Mamba-2, attention, an MLP or experts.

Attention has no RoPE, whatever the config says of it. MLPs and experts have no gate, and square a ReLU.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import force_setattr
from torch import Tensor

from nybble.backends.operands import ExpertActivation, Routing
from nybble.core.batch import Batch, LayerCache
from nybble.layers.base import CachingLayer, Layer
from nybble.layers.experts import LatentMixture, Mixture, MixtureShape
from nybble.layers.mamba import Mamba2, MambaShape
from nybble.layers.mlp import Mlp
from nybble.layers.norm import RmsNorm
from nybble.models.base import ResidualStream
from nybble.models.config import (
    NO_LIMIT,
    ConvLength,
    DecoderConfig,
    Depth,
    Epsilon,
    ExpertCount,
    Factor,
    Size,
    TimeStepLimit,
    bounds,
)
from nybble.models.decoder import DecoderLayer, LanguageModel

LayerType = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]
LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
# As published, and as transformers names them in memory.
NAME_ALIASES = {
    "model.embed_tokens": ("backbone.embeddings", "model.embeddings"),
    "model.norm": ("backbone.norm_f", "model.norm_f"),
    "model.layers.": ("backbone.layers.", "model.layers."),
}


class NemotronHConfig(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Size = 131072
    intermediate_size: Size = 21504
    num_hidden_layers: Depth = 4096  # Only a limit: the list of layers decides.
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 4096
    layer_norm_epsilon: Epsilon = 1e-5
    layers_block_type: Annotated[list[LayerType], Meta(min_length=1)] | None = None
    hybrid_override_pattern: Annotated[str, Meta(min_length=1)] = "ME*-"  # The same, as letters. The list wins.
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mlp_bias: bool = False
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    n_groups: Size = 8
    ssm_state_size: Size = 128
    conv_kernel: ConvLength = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: TimeStepLimit | None = NO_LIMIT
    n_routed_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    n_group: ExpertCount = 1
    topk_group: ExpertCount = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Factor = 1.0

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.pattern) - set(LETTERS.values())):
            raise ValueError(f"hybrid_override_pattern has the layer type {unknown[0]!r}, which is not M, *, - or E")
        if self.moe_latent_size and self.mlp_bias:
            raise ValueError("experts with a moe_latent_size run only without mlp_bias")
        force_setattr(self, "num_hidden_layers", min(self.num_hidden_layers, len(self.pattern)))
        self.mamba()
        super().__post_init__()

    def neutral_values(self) -> Mapping[str, Any]:
        """Other names of fields must agree with them."""
        return {
            **super().neutral_values(),
            "attention_head_dim": self.head_size,
            "mamba_n_groups": self.n_groups,
            "mamba_d_conv": self.conv_kernel,
            "mamba_conv_bias": self.use_conv_bias,
            "mamba_dt_limit": list(bounds(self.time_step_limit)),
        }

    @property
    def pattern(self) -> str:
        return "".join(LETTERS[kind] for kind in self.layers_block_type or ()) or self.hybrid_override_pattern

    @property
    def has_rope(self) -> bool:
        return False

    def norm(self, size: int) -> RmsNorm:
        return RmsNorm(size, self.layer_norm_epsilon)

    def mixture(self) -> MixtureShape:
        routing = Routing(
            top_k=self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            topk_groups=self.topk_group,
            scores_per_group=2,
        )
        width = self.moe_intermediate_size
        count, squared = self.n_routed_experts, ExpertActivation("relu2")
        return MixtureShape(experts=count, width=width, routing=routing, biased=True, gated=False, activation=squared)

    def mamba(self) -> MambaShape:
        return MambaShape(
            heads=self.mamba_num_heads,
            head_size=self.mamba_head_dim,
            groups=self.n_groups,
            state_size=self.ssm_state_size,
            conv_length=self.conv_kernel,
            conv_bias=self.use_conv_bias,
            bias=self.use_bias,
            dt_limit=bounds(self.time_step_limit),
            epsilon=self.layer_norm_epsilon,
        )


class NemotronHLayer(ResidualStream):
    """Half of a usual decoder layer: a norm, one mixer of tokens or of channels, and a residual connection."""

    def __init__(self, norm: RmsNorm, mixer: Layer) -> None:
        super().__init__()
        self.norm, self.mixer = norm, mixer

    def forward(
        self, hidden_states: Tensor, residual: Tensor | None, cos_sin: Tensor, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.norm.after_adding(hidden_states, residual)
        update = self.mixer(x, cos_sin, batch, cache) if isinstance(self.mixer, CachingLayer) else self.mixer(x)
        return self.all_reduce(update), residual


class NemotronH(LanguageModel):
    config: NemotronHConfig
    name_aliases = NAME_ALIASES

    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__(config)
        self.left_out.append("mtp.")  # The layers that predict further tokens.

    def decoder_layer(self, layer: int) -> NemotronHLayer:
        return NemotronHLayer(self.config.norm(self.config.hidden_size), self._mixer(layer))

    def mtp_layer(self) -> DecoderLayer:
        """The head is a layer of attention and one of experts, which together are a usual decoder layer."""
        return DecoderLayer(self.config, self.attention(0), self._experts())

    def _mixer(self, layer: int) -> Layer:
        config = self.config
        match config.pattern[layer]:
            case "M":
                return Mamba2(config.hidden_size, config.mamba())
            case "*":
                return self.attention(layer)
            case "-":
                return self._mlp(config.intermediate_size)
        return self._experts()

    def _experts(self) -> Layer:
        config, size = self.config, self.config.hidden_size
        shared, latent_size = self._mlp(config.moe_shared_expert_intermediate_size), config.moe_latent_size
        if latent_size:
            return LatentMixture(size, config.mixture(), shared, latent_size)
        return Mixture(size, config.mixture(), shared)

    def _mlp(self, width: int) -> Mlp:
        size, bias = self.config.hidden_size, self.config.mlp_bias
        return Mlp(("up_proj", "down_proj"), size, width, size, "relu2", bias=bias, split=True)
