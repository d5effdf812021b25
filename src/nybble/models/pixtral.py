"""Pixtral's vision encoder (Agrawal et al., 2024), which takes an image of any shape, with Mistral 3's projector."""

from torch import Tensor, nn

from nybble.core.multimodal import CLIP_MEAN, CLIP_STD, EdgeProcessing
from nybble.core.plan import VisionSpec
from nybble.layers.attention import SegmentAttention
from nybble.layers.linear import RowLinear
from nybble.layers.mlp import GatedMlp, Mlp
from nybble.layers.norm import RmsNorm
from nybble.layers.rotary import PlainRope, Rotary
from nybble.layers.vision import AxialRope, PatchEmbedding, RopeBase, VisionBlock, VisionEncoder
from nybble.models.config import ActivationName, Depth, OpenSection, Size, activation

_NORM_EPSILON = 1e-5


class PixtralConfig(OpenSection, frozen=True, kw_only=True):
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Depth = 24
    num_attention_heads: Size = 16
    image_size: Size = 1024
    patch_size: Size = 16
    hidden_act: ActivationName = "gelu"
    rope_theta: RopeBase | None = None  # As transformers 4 wrote it.
    rope_parameters: AxialRope | None = None

    def __post_init__(self) -> None:
        if self.hidden_size % (4 * (heads := self.num_attention_heads)):
            raise ValueError(f"a width of {self.hidden_size} is not {heads} heads of a size that 4 divides")

    @property
    def rope(self) -> PlainRope:
        return PlainRope(rope_theta=(self.rope_parameters or AxialRope()).rope_theta or self.rope_theta or 1e4)


class Projector(Mlp):
    """Merges each square of patches with one product, and then applies an MLP."""

    def __init__(
        self, width: int, patches: int, outputs: int, *, epsilon: float, function: ActivationName, bias: bool
    ) -> None:
        super().__init__(("linear_1", "linear_2"), width, outputs, outputs, activation(function), bias=bias)
        self.norm, self.patches = RmsNorm(width, epsilon), patches
        self.merge = RowLinear("patch_merger.merging_layer", width * patches, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        by_channel = self.norm(x).unflatten(0, (-1, self.patches)).transpose(1, 2)
        return super().forward(self.merge(by_channel.flatten(1).contiguous()))


class Pixtral(VisionEncoder):
    def __init__(self, config: PixtralConfig, projector: Projector, *, merge: int, image_token: int) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        spec = VisionSpec(
            family="pixtral",
            placeholders={"image": image_token},
            processing={
                "image": EdgeProcessing(longest_edge=config.image_size, image_mean=CLIP_MEAN, image_std=CLIP_STD)
            },
            token_side=config.patch_size * merge,
            row_break="[IMG_BREAK]",
        )
        super().__init__(spec, patches_per_token=merge**2)

        def block() -> VisionBlock:
            projections, function = ("q_proj", "k_proj", "v_proj"), activation(config.hidden_act)
            return VisionBlock(
                attention_norm=RmsNorm(width, _NORM_EPSILON),
                attention=SegmentAttention(width, heads, inputs=projections, output="o_proj", bias=False),
                ffn_norm=RmsNorm(width, _NORM_EPSILON),
                feed_forward=GatedMlp(width, config.intermediate_size, bias=False, activation=function, split=False),
            )

        self.patch_conv = PatchEmbedding(width, side=config.patch_size, merge=merge, bias=False)
        self.ln_pre = RmsNorm(width, _NORM_EPSILON)
        # 2D RoPE: the row has every other frequency of a head, and the column has those between.
        frequencies = config.rope.frequencies(width // heads).view(-1, 2).T
        self.rotary = Rotary(frequencies.flatten(), [axis for axis, some in enumerate(frequencies) for _ in some])
        self.blocks = nn.ModuleList(block() for _ in range(config.num_hidden_layers))
        self.projector = projector

    def forward(self, pixels: Tensor) -> Tensor:
        x, grid = self.patch_conv(pixels)
        x, cos_sin = self.ln_pre(x), self.rotary(self.backend.memory.upload(grid.coordinates()))
        for block in self.blocks:
            x = block(x, cos_sin)
        return self.projector.forward(x)[:, None]
