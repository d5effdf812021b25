"""Decoders that were trained to attend in both directions, as EmbeddingGemma and gte-Qwen2 were. They are encoders."""

from torch import Tensor

from nybble.core.batch import Batch, LayerCache
from nybble.core.errors import StartupError
from nybble.core.pooling import EncoderSpec
from nybble.layers.attention import Attention, SegmentAttention
from nybble.layers.base import CachingLayer, find_layers
from nybble.models.decoder import LanguageModel


class BidirectionalAttention(SegmentAttention):
    """A decoder's attention, with its own projections and norms, over whole prompts and with no KV cache."""

    def __init__(self, causal: Attention, reach: int | None) -> None:
        """A query sees so many positions on each side of it, if not all."""
        shape, window = causal.shape, None if reach is None else reach + 1
        super().__init__(
            shape.hidden_size,
            shape.query_heads,
            inputs=("q_proj", "k_proj", "v_proj"),
            output="o_proj",
            kv_heads=shape.cache.heads,
            head_size=shape.cache.head_size,
            scale=causal.scale,
            window=window,
        )
        self.project_in, self.project_out = causal.qkv, causal.o_proj
        self.q_norm, self.k_norm = causal.q_norm, causal.k_norm

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch, cache: LayerCache) -> Tensor:  # type: ignore[override]
        return super().forward(x, cos_sin, batch.query_lengths)


def make_bidirectional(model: LanguageModel) -> None:
    """Turns a decoder into an encoder."""
    config = model.config
    for path, mixer in list(find_layers(model, CachingLayer)):
        if type(mixer) is not Attention or not _is_plain(mixer) or any(config.rotary_axes()):
            raise StartupError(
                "config.json makes this decoder attend in both directions, which Nybble does only with plain "
                "attention, as in Llama, Qwen3 or Gemma 3. Use a model of such a family, or a causal one."
            )
        window = mixer.shape.cache.window
        if window and config.use_bidirectional_attention:  # Gemma's window then covers both sides together.
            window //= 2
        model.set_submodule(path, BidirectionalAttention(mixer, window))
    model.encoder = EncoderSpec(token_types=0)
    model.drop_vision_encoder()


def _is_plain(attention: Attention) -> bool:
    has_whole_rope = attention.shape.rotary_size == attention.shape.cache.head_size
    return has_whole_rope and not (attention.is_gated or attention.soft_cap or attention.has_sinks)
