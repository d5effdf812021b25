"""ModernBERT: a pre-norm encoder with RoPE and GeGLU, in which most layers see only a window each way."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from nybble.core.batch import Batch, LayerCache, RowChoice
from nybble.core.devices import Span
from nybble.core.pooling import EncoderSpec
from nybble.layers.attention import SegmentAttention
from nybble.layers.base import Layer
from nybble.layers.mlp import GatedMlp
from nybble.layers.norm import LayerNorm
from nybble.layers.pooler import Dense, PooledNorm
from nybble.layers.rotary import Rotary
from nybble.layers.vocabulary import Embedding
from nybble.models.base import Model, ResidualStream
from nybble.models.config import ActivationName, Depth, Epsilon, Size, WindowedConfig, activation

NAME_ALIASES = {
    "model.embed_tokens": ("model.embeddings.tok_embeddings",),
    "model.norm": ("model.final_norm",),
    "model.embedding_norm": ("model.embeddings.norm",),
    ".mlp.gate_up_proj": (".mlp.Wi",),
    ".mlp.down_proj": (".mlp.Wo",),
    "model.": ("model.", ""),
}


class ModernBertConfig(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Size = 50368
    hidden_size: Size = 768
    intermediate_size: Size = 1152
    num_hidden_layers: Depth = 22
    num_attention_heads: Size = 12
    hidden_activation: ActivationName = "gelu"
    max_position_embeddings: Size = 8192
    tie_word_embeddings: bool = True
    norm_eps: Epsilon = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Size = 128  # The width of a window, of which half lies on each side.
    sliding_window: Size | None = None  # That half, which wins if it is given.
    global_attn_every_n_layers: Size = 3
    global_rope_theta: float = 160000.0
    local_rope_theta: float | None = 10000.0
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: Literal["gelu", "silu"] = "gelu"

    position_embedding_type: str | None = None  # Published as "absolute", though it always has RoPE.

    def window(self, layer: int) -> int | None:
        kinds = self.layer_types
        is_local = kinds[layer] == "sliding_attention" if kinds else layer % self.global_attn_every_n_layers
        return (self.sliding_window or self.local_attention // 2) + 1 if is_local else None

    def rope_settings(self, layer: int = 0) -> dict[str, Any]:
        theta = self.window(layer) and self.local_rope_theta
        return {"rope_theta": theta or self.global_rope_theta} | super().rope_settings(layer)

    def layer_norm(self) -> LayerNorm:
        return LayerNorm(self.hidden_size, self.norm_eps, bias=self.norm_bias)


class ModernBertLayer(ResidualStream):
    def __init__(self, config: ModernBertConfig, layer: int) -> None:
        super().__init__()
        width, heads, window = config.hidden_size, config.num_attention_heads, config.window(layer)
        self.attn_norm = config.layer_norm() if layer else None  # The embedding's norm has just run.
        self.attn = SegmentAttention(
            width, heads, inputs=("Wqkv",), output="Wo", split=True, bias=config.attention_bias, window=window
        )
        self.mlp_norm = config.layer_norm()
        nonlinearity = activation(config.hidden_activation)
        self.mlp = GatedMlp(width, config.intermediate_size, bias=config.mlp_bias, activation=nonlinearity)

    def forward(self, x: Tensor, cos_sin: Tensor, lengths: Tensor, only_rows: RowChoice | None) -> Tensor:
        attended = self.attn(self.attn_norm(x) if self.attn_norm else x, cos_sin, lengths)
        x = self.backend.add(x, self.all_reduce(attended))
        return self.backend.add(x, self.all_reduce(self.backend.on_rows(only_rows, self.mlp, self.mlp_norm(x))))


class ModernBertEncoder(ResidualStream):
    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.embedding_norm, self.norm = config.layer_norm(), config.layer_norm()
        self.layers = nn.ModuleList(ModernBertLayer(config, layer) for layer in range(config.num_hidden_layers))
        ropes, size, axes = config.ropes(), config.rotary_size, config.rotary_axes()
        self.rotaries = nn.ModuleList(Rotary(each.frequencies(size), axes, each.magnitude()) for each in ropes)
        self.rotary_of = [ropes.index(config.rope(layer)) for layer in range(len(self.layers))]

    def forward(self, batch: Batch, kv_caches: Sequence[LayerCache], layers: Span) -> Tensor:
        x, cos_sins = batch.hidden_states, [rotary(batch.positions) for rotary in self.rotaries]
        if x is None:
            x = self.embedding_norm.forward(self.all_reduce(self.embed_tokens(batch.token_ids)))
        for index in range(*layers):
            only_rows = batch.logit_rows if index + 1 == len(self.layers) else None
            x = self.layers[index](x, cos_sins[self.rotary_of[index]], batch.query_lengths, only_rows)
        return self.norm.forward(x) if layers[1] == len(self.layers) else x


class ModernBert(Model):
    config: ModernBertConfig
    name_aliases = NAME_ALIASES

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__(config)
        self.model, self.encoder = ModernBertEncoder(config), EncoderSpec(token_types=0)
        self.usual_pooling = config.classifier_pooling
        self.left_out += "head.", "decoder.", "classifier."

    def classifier(self, labels: int) -> list[Layer]:
        config, width = self.config, self.config.hidden_size
        return [
            Dense("head.dense", width, width, bias=config.classifier_bias, activation=config.classifier_activation),
            PooledNorm("head.norm", width, config.norm_eps, bias=config.norm_bias),
            Dense("classifier", width, labels, bias=True),
        ]
