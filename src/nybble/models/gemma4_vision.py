"""Gemma 4's vision encoders: a transformer whose patches are pooled, or in the unified model, only a projection."""

from typing import Protocol

from msgspec.structs import replace
from torch import Tensor, nn

from nybble.core.multimodal import MOST_SOFT_TOKENS, BudgetProcessing
from nybble.core.plan import VisionSpec
from nybble.layers.attention import SegmentAttention
from nybble.layers.base import Layer, WeightLoader
from nybble.layers.clipped_linear import ClippedLinear
from nybble.layers.linear import ColumnLinear, RowLinear
from nybble.layers.norm import LayerNorm, RmsNorm
from nybble.layers.rotary import PlainRope, Rotary
from nybble.layers.vision import CHANNELS, AxialRope, PatchGrid, VisionBlock, VisionEncoder
from nybble.models.config import ActivationName, Depth, Epsilon, OpenSection, Size, activation

_LAYER_NORM_EPSILON = 1e-5


class PatchConfig(OpenSection, frozen=True, kw_only=True):
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    rms_norm_eps: Epsilon = 1e-6

    @property
    def token_side(self) -> int:
        return self.patch_size * self.pooling_kernel_size


class Gemma4VisionConfig(PatchConfig, frozen=True, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False
    rope_parameters: AxialRope | None = None

    def __post_init__(self) -> None:
        if self.head_dim % 4 or self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("the vision encoder needs a head size that 4 divides, and KV heads that divide its heads")
        if self.position_embedding_size < self.pooling_kernel_size:
            raise ValueError("position_embedding_size must cover at least one token's patches")

    @property
    def rope(self) -> PlainRope:
        return PlainRope(rope_theta=(self.rope_parameters or AxialRope()).rope_theta or 100)


class UnifiedVisionConfig(PatchConfig, frozen=True, kw_only=True):
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120


class SpecialTokens(Protocol):
    """The part of the whole model's config that names the placeholders, and the tokens on each side of an image."""

    @property
    def image_token_id(self) -> int: ...

    @property
    def video_token_id(self) -> int: ...

    @property
    def boi_token_id(self) -> int: ...

    @property
    def eoi_token_id(self) -> int: ...


class _Encoder(VisionEncoder):
    """What both share: the layout, a learned vector for each column and row, and the projection for the decoder."""

    def __init__(
        self, tokens: SpecialTokens, config: PatchConfig, *, merge: int, positions: int, width: int, outputs: int
    ) -> None:
        """A token is `merge` patches a side. There are learned vectors for so many `positions` of patches."""
        images = BudgetProcessing(do_normalize=False, image_mean=(0, 0, 0), image_std=(1, 1, 1))
        spec = VisionSpec(
            family="gemma4",
            placeholders={"image": tokens.image_token_id, "video": tokens.video_token_id},
            processing={"image": images, "video": replace(images, max_soft_tokens=70)},
            token_side=config.token_side,
            most_tokens=min(MOST_SOFT_TOKENS, positions // merge),
            borders=(tokens.boi_token_id, tokens.eoi_token_id),
        )
        super().__init__(spec, patches_per_token=merge**2)
        self.merge, self.width, self.patch_side = merge, width, config.token_side // merge
        self.projector = nn.Sequential(
            RmsNorm(width, config.rms_norm_eps, weighted=False),
            RowLinear("embedding_projection", width, outputs, bias=False),
        )

    def patches(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Each patch's pixels, with the channels innermost, and its row and column."""
        side, (_, height, width, _) = self.patch_side, pixels.shape
        grid = PatchGrid(height // self.spec.token_side, width // self.spec.token_side, self.merge)
        squares = pixels.view(height // side, side, width // side, side * CHANNELS).transpose(1, 2)
        return grid.in_token_order(squares), self.backend.memory.upload(grid.coordinates())

    def with_positions(self, x: Tensor, coordinates: Tensor, table: Tensor) -> Tensor:
        """`table` is [2, positions, width], with the columns first."""
        rows, columns = coordinates.long().unbind(1)
        return self.backend.add(x, (table[0, columns] + table[1, rows]).to(x.dtype))


class Gemma4VisionAttention(SegmentAttention):
    """Queries, keys and values are all normalized, and scores are not scaled."""

    def __init__(self, config: Gemma4VisionConfig) -> None:
        width, size, clips = config.hidden_size, config.head_dim, config.use_clipped_linears
        super().__init__(
            width,
            config.num_attention_heads,
            inputs=("q_proj", "k_proj", "v_proj"),
            output="o_proj",
            kv_heads=config.num_key_value_heads,
            head_size=size,
            head_norm=lambda size: RmsNorm(size, config.rms_norm_eps),
            scale=1,
        )
        self.project_in = ClippedLinear(width, self.project_in.outputs, clips=clips)
        self.project_out = ClippedLinear(self.project_out.inputs, {"o_proj": width}, clips=clips)  # type: ignore[assignment]
        self.v_norm = RmsNorm(size, config.rms_norm_eps, weighted=False)

    def forward(self, x: Tensor, cos_sin: Tensor | None, lengths: Tensor, bias: Tensor | None = None) -> Tensor:
        assert self.q_norm and self.k_norm
        queries, keys, values = self.project_in.forward(x)
        queries, keys = self._paired(self.q_norm(queries)), self._paired(self.k_norm(keys))
        attended = self.backend.segment_attention(
            queries, keys, self.v_norm(values), cos_sin, lengths, self.head_size, scale=self.scale
        )
        return self.project_out.forward(attended)[0]

    def _paired(self, x: Tensor) -> Tensor:
        """Each half of a head is rotated by itself. Swapping its middle quarters makes that the usual RoPE."""
        quarters: Tensor = x.unflatten(1, (-1, 2, 2, self.head_size // 4))
        return quarters.transpose(2, 3).flatten(1).contiguous()


class Gemma4VisionMlp(Layer):
    def __init__(self, config: Gemma4VisionConfig) -> None:
        super().__init__()
        size, width, clips = config.hidden_size, config.intermediate_size, config.use_clipped_linears
        self.gate_up = ClippedLinear(size, {"gate_proj": width, "up_proj": width}, clips=clips)
        self.down = ClippedLinear(width, {"down_proj": size}, clips=clips)
        self.activation = activation(config.hidden_activation)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up.forward(x)
        return self.down.forward(self.backend.activate(gate, self.activation, up))[0]


class Gemma4Vision(_Encoder):
    def __init__(self, tokens: SpecialTokens, config: Gemma4VisionConfig, outputs: int) -> None:
        width, merge, self.config = config.hidden_size, config.pooling_kernel_size, config
        super().__init__(
            tokens, config, merge=merge, positions=config.position_embedding_size, width=width, outputs=outputs
        )

        def block() -> VisionBlock:
            """The norms have the names of the decoder's, whose aliases apply here too."""
            return VisionBlock(
                input_layernorm=RmsNorm(width, config.rms_norm_eps),
                self_attn=Gemma4VisionAttention(config),
                post_attention_layernorm=RmsNorm(width, config.rms_norm_eps),
                mlp=Gemma4VisionMlp(config),
                attention_output_norm=RmsNorm(width, config.rms_norm_eps),
                mlp_output_norm=RmsNorm(width, config.rms_norm_eps),
            )

        name = "patch_embedder.input_proj"
        self.input_proj = ColumnLinear(CHANNELS * config.patch_size**2, {name: width}, bias=False, precise=[name])
        frequencies = config.rope.frequencies(config.head_dim // 2)
        self.rotary = Rotary(frequencies.repeat(2), [1] * len(frequencies) + [0] * len(frequencies))
        self.blocks = nn.ModuleList(block() for _ in range(config.num_hidden_layers))

    def vectors(self, path: str) -> dict[str, tuple[int, ...]]:
        moments = ("std_bias", "std_scale") if self.config.standardize else ()
        table = f"{path}.patch_embedder.position_embedding_table"
        return {table: (2, self.config.position_embedding_size, self.width)} | {
            f"{path}.{name}": (self.width,) for name in moments
        }

    def load(self, path: str, loader: WeightLoader) -> None:
        self.table, *self.moments = (loader.vector(name, shape) for name, shape in self.vectors(path).items())

    def forward(self, pixels: Tensor) -> Tensor:
        patches, coordinates = self.patches(pixels)
        [x] = self.input_proj.forward(2 * patches - 1)
        x, cos_sin = self.with_positions(x, coordinates, self.table), self.rotary(coordinates)
        for block in self.blocks:
            x = block(x, cos_sin)
        pooled = x.float().unflatten(0, (-1, self.patches_per_token)).mean(1) * self.width**0.5
        if self.moments:
            pooled = (pooled - self.moments[0]) * self.moments[1]
        features: Tensor = self.projector(pooled.to(x.dtype))
        return features[:, None]


class UnifiedVision(_Encoder):
    def __init__(self, tokens: SpecialTokens, config: UnifiedVisionConfig, outputs: int) -> None:
        width, inputs, self.positions = config.mm_embed_dim, CHANNELS * config.token_side**2, config.mm_posemb_size
        super().__init__(tokens, config, merge=1, positions=self.positions, width=width, outputs=outputs)
        self.patch_ln1 = LayerNorm(inputs, _LAYER_NORM_EPSILON)
        self.patch_dense = ColumnLinear(inputs, {"patch_dense": width}, bias=True, precise=["patch_dense"])
        self.patch_ln2, self.pos_norm = LayerNorm(width, _LAYER_NORM_EPSILON), LayerNorm(width, _LAYER_NORM_EPSILON)

    def vectors(self, path: str) -> dict[str, tuple[int, ...]]:
        return {f"{path}.pos_embedding": (self.positions, 2, self.width)}

    def load(self, path: str, loader: WeightLoader) -> None:
        [(name, shape)] = self.vectors(path).items()
        self.table = loader.vector(name, shape).transpose(0, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        patches, coordinates = self.patches(pixels)
        [x] = self.patch_dense.forward(self.patch_ln1(patches.contiguous()))
        features: Tensor = self.projector(
            self.pos_norm(self.with_positions(self.patch_ln2(x), coordinates, self.table))
        )
        return features[:, None]


def vision_encoder(
    tokens: SpecialTokens, config: Gemma4VisionConfig | UnifiedVisionConfig, outputs: int
) -> VisionEncoder:
    if isinstance(config, UnifiedVisionConfig):
        return UnifiedVision(tokens, config, outputs)
    return Gemma4Vision(tokens, config, outputs)
