"""Granite 4: Granite MoE, with Mamba-2 in place of most attention, and a shared MLP beside any experts."""

from collections.abc import Mapping
from typing import Any, Literal

from nybble.layers.base import Layer
from nybble.layers.experts import Mixture
from nybble.layers.mamba import Mamba2, MambaShape
from nybble.models import granite_moe
from nybble.models.base import ResidualStream
from nybble.models.config import NO_LIMIT, ConvLength, Few, Size, TimeStepLimit, bounds, check_layer_types
from nybble.models.decoder import DecoderLayer
from nybble.models.mixtral import EXPERT_SPELLINGS

LayerType = Literal["mamba", "attention", "linear_attention", "full_attention"]  # As published, and as saved today.
NAME_ALIASES = {
    ".mlp.shared_experts.gate_up_proj": (".shared_mlp.input_linear",),
    ".mlp.shared_experts.down_proj": (".shared_mlp.output_linear",),
    ".mlp.gate_up_proj": (".shared_mlp.input_linear",),  # With no experts, the shared MLP is the only one.
    ".mlp.down_proj": (".shared_mlp.output_linear",),
    **granite_moe.NAME_ALIASES,
    # The last spelling is the one that is written, and vLLM takes this family's quantized experts only as gate_proj.
    **{own: spellings[::-1] for own, spellings in EXPERT_SPELLINGS.items()},
}


class GraniteHybridConfig(granite_moe.GraniteMoeConfig, frozen=True, kw_only=True):
    hidden_act: Literal["silu", "swish"] = "silu"
    num_local_experts: Few = 8
    num_experts_per_tok: Few = 2
    shared_intermediate_size: Size = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    layer_types: list[LayerType] | None = None
    layers_block_type: list[LayerType] | None = None  # Another name for it.
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_head: Size | Literal["auto"] = "auto"
    mamba_d_conv: ConvLength = 4
    mamba_expand: Size = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: TimeStepLimit | None = NO_LIMIT

    def __post_init__(self) -> None:
        check_layer_types(self.layers_block_type or self.layer_types, self.num_hidden_layers)
        if self.num_local_experts and not self.num_experts_per_tok:
            raise ValueError("with experts, num_experts_per_tok must be at least 1")
        shape, width = self.mamba(), self.mamba_expand * self.hidden_size
        if shape.heads * shape.head_size != width:
            raise ValueError(f"mamba_n_heads times mamba_d_head must be {width}, mamba_expand times hidden_size")
        super().__post_init__()

    def neutral_values(self) -> Mapping[str, Any]:
        return {**super().neutral_values(), "normalization_function": "rmsnorm"}

    @property
    def has_rope(self) -> bool:
        return self.position_embedding_type == "rope"

    @property
    def mlp_width(self) -> int:
        return self.shared_intermediate_size

    def has_attention(self, layer: int) -> bool:
        types = self.layers_block_type or self.layer_types
        return bool(types and types[layer] in ("attention", "full_attention"))

    def mamba(self) -> MambaShape:
        heads, head_size = self.mamba_n_heads, self.mamba_d_head
        return MambaShape(
            heads=heads,
            head_size=self.mamba_expand * self.hidden_size // heads if head_size == "auto" else head_size,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            conv_length=self.mamba_d_conv,
            conv_bias=self.mamba_conv_bias,
            bias=self.mamba_proj_bias,
            dt_limit=bounds(self.time_step_limit),
            epsilon=self.rms_norm_eps,
        )


class GraniteHybrid(granite_moe.GraniteMoe):
    config: GraniteHybridConfig
    name_aliases = NAME_ALIASES

    def decoder_layer(self, layer: int) -> ResidualStream:
        config = self.config
        if config.has_attention(layer):
            return super().decoder_layer(layer)
        return DecoderLayer(config, Mamba2(config.hidden_size, config.mamba()), self.mlp(layer), mixer_name="mamba")

    def mlp(self, layer: int) -> Layer:
        config, shared = self.config, self.gated_mlp(bias=False)
        return Mixture(config.hidden_size, config.routed_experts(), shared) if config.num_local_experts else shared
