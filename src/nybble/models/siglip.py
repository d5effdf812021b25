"""SigLIP (Zhai et al., 2023), the vision encoder of SmolVLM and Gemma 3. It takes squares of one size."""

from torch import Tensor, nn

from nybble.core.plan import VisionSpec
from nybble.layers.attention import SegmentAttention
from nybble.layers.mlp import Mlp
from nybble.layers.norm import LayerNorm
from nybble.layers.vision import PatchEmbedding, PositionTable, VisionBlock, VisionEncoder
from nybble.models.config import ActivationName, Depth, Epsilon, OpenSection, Size, activation


class SiglipConfig(OpenSection, frozen=True, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    image_size: Size = 224
    patch_size: Size = 16
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    layer_norm_eps: Epsilon = 1e-6

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"{self.num_attention_heads} heads do not divide a width of {self.hidden_size}")

    @property
    def patches_a_side(self) -> int:
        return self.image_size // self.patch_size


class Siglip(VisionEncoder):
    """A family adds the projector, which turns each square of patches into a token."""

    def __init__(self, spec: VisionSpec, config: SiglipConfig) -> None:
        width, merge = config.hidden_size, spec.token_side // config.patch_size
        super().__init__(spec, patches_per_token=merge**2)

        def block() -> VisionBlock:
            projections = ("q_proj", "k_proj", "v_proj")
            return VisionBlock(
                layer_norm1=LayerNorm(width, config.layer_norm_eps),
                self_attn=SegmentAttention(width, config.num_attention_heads, inputs=projections, output="out_proj"),
                layer_norm2=LayerNorm(width, config.layer_norm_eps),
                mlp=Mlp(("fc1", "fc2"), width, config.intermediate_size, width, activation(config.hidden_act)),
            )

        self.patch_embedding = PatchEmbedding(width, side=config.patch_size, merge=merge, bias=True)
        self.position_embedding = PositionTable(config.patches_a_side**2, width)
        self.blocks = nn.ModuleList(block() for _ in range(config.num_hidden_layers))
        self.post_layernorm = LayerNorm(width, config.layer_norm_eps)

    def encode_patches(self, pixels: Tensor) -> Tensor:
        """Returns [tokens, patches per token, width]."""
        x, grid = self.patch_embedding(pixels)
        x = self.backend.add(x, self.position_embedding(grid))
        for block in self.blocks:
            x = block(x)
        return self.post_layernorm.forward(x).view(grid.rows * grid.columns, self.patches_per_token, -1)
