"""Gemma 4's decoder: wider heads in global layers, and by size, experts beside the MLP, or per-layer embeddings and
shared KV caches."""

from collections.abc import Iterable, Sequence
from functools import partial

from torch import Tensor, nn

from nybble.core.batch import Batch, KVCache, LayerCache
from nybble.core.devices import Span
from nybble.layers.attention import Attention, SharedCacheAttention
from nybble.layers.base import WeightLoader
from nybble.layers.experts import Experts, MoeRouter
from nybble.layers.linear import ColumnLinear, RowLinear
from nybble.layers.mlp import GatedMlp
from nybble.layers.norm import RmsNorm
from nybble.layers.vocabulary import PerLayerEmbedding
from nybble.models.base import ResidualStream
from nybble.models.decoder import LANGUAGE_MODEL_ALIASES, Decoder, DecoderLayer, LanguageModel
from nybble.models.gemma2 import NORM_ALIASES
from nybble.models.gemma4_config import Gemma4Config
from nybble.models.gemma4_vision import vision_encoder

NAME_ALIASES = NORM_ALIASES | {
    ".router.norm.weight": (".router.scale",),
    ".experts.": (".moe.experts.", ".experts."),  # Some quantizers keep the block that once held them.
    **LANGUAGE_MODEL_ALIASES,
    "visual.blocks.": ("visual.encoder.layers.",),
    "visual.projector.": ("model.embed_vision.multimodal_embedder.", "model.embed_vision."),
    "visual.": ("model.vision_tower.", "model.vision_embedder.", "model.embed_vision."),
    "audio.projector.": ("model.embed_audio.",),
    "audio.": ("model.audio_tower.",),
}


class Gemma4Attention(Attention):
    """Values are normalized too. With `k_eq_v` they have no projection, and begin as the keys do."""

    def __init__(self, config: Gemma4Config, layer: int, *, sees_whole_images: bool) -> None:
        shape, bias = config.attention_shape(layer), config.attention_bias
        super().__init__(
            shape,
            qkv_bias=bias,
            output_bias=bias,
            head_norm=config.norm,
            scale=1,
            sees_whole_images=sees_whole_images,
            kv_projections=["k_proj"] if config.attention_k_eq_v and not shape.cache.window else ["k_proj", "v_proj"],
        )
        self.v_norm = RmsNorm(shape.cache.head_size, config.rms_norm_eps, weighted=False)

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        if not self.o_proj.is_held:
            return self.zeros_like(x)
        projected, batch = self.qkv.forward(x), batch.for_window(self.shape.cache.window)
        (queries, keys), values = self.before_rope(projected[0], projected[1], batch), self.v_norm(projected[-1])
        queries = self.backend.apply_rope_and_cache(queries, keys, values, cos_sin, cache, batch)
        return self.project_out(self.attend(queries, cache, batch), batch)


class Gemma4Layer(DecoderLayer):
    """It ends by multiplying the whole stream by `layer_scalar`. The last update gets that from its norm's weight."""

    def __init__(self, config: Gemma4Config, attention: Attention, mlp: GatedMlp) -> None:
        super().__init__(config, attention, mlp, norms_outputs=True)
        size, mixture = config.hidden_size, config.mixture()
        self.experts = Experts(size, mixture) if mixture else None
        if mixture:
            norm = RmsNorm(size, config.rms_norm_eps, factor=size**-0.5)
            self.router = nn.ModuleDict({"norm": norm, "proj": MoeRouter(size, mixture)})
            self.pre_feedforward_layernorm_2 = config.norm(size)
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = config.norm(size), config.norm(size)
        self.post_per_layer_input_norm: RmsNorm | None = None
        if width := config.hidden_size_per_layer_input:
            self.per_layer_input_gate = ColumnLinear(size, {"per_layer_input_gate": width}, bias=False)
            self.per_layer_projection = RowLinear("per_layer_projection", width, size, bias=False)
            self.post_per_layer_input_norm, self.activation = config.norm(size), config.mlp_activation

    def vectors(self, path: str) -> dict[str, int]:
        return {f"{path}.layer_scalar": 1}

    def load(self, path: str, loader: WeightLoader) -> None:
        """A layer is loaded before its norms."""
        self.is_sharded = loader.num_shards > 1
        self.scalar = float(loader.vector(f"{path}.layer_scalar", 1))
        last_norm = self.post_per_layer_input_norm or self.mlp_output_norm
        assert last_norm
        last_norm.factor = self.scalar

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None,
        cos_sin: Tensor,
        batch: Batch,
        cache: LayerCache,
        own_input: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        assert self.mlp_output_norm
        x, residual = self.mix_tokens(hidden_states, residual, cos_sin, batch, cache)
        if self.experts:
            both = partial(self._with_experts, self.experts)
            update = self.mlp_output_norm(self.backend.on_rows(batch.only_rows, both, x, residual))
        else:
            update = self.all_reduce(self.backend.on_rows(batch.only_rows, self.mlp, x), norm=self.mlp_output_norm)
        if self.post_per_layer_input_norm:
            residual = self.backend.add(update, residual)
            [gate] = self.per_layer_input_gate.forward(residual)
            gated = self.backend.activate(gate, self.activation, own_input)
            update = self.post_per_layer_input_norm(self.per_layer_projection.forward(gated))
        return update, self.scaled(residual, self.scalar)

    def _with_experts(self, experts: Experts, x: Tensor, stream: Tensor) -> Tensor:
        """Each of the two results has a norm of its own, so they are summed over the shards apart, side by side."""
        dense, choices = self.mlp(x), self.router["proj"](self.router["norm"](stream))
        routed = experts.forward(self.pre_feedforward_layernorm_2(stream), *choices)
        if self.is_sharded:
            dense, routed = self.all_reduce(self.backend.concatenate(dense, routed)).chunk(2, 1)
        return self.backend.add(self.post_feedforward_layernorm_1(dense), self.post_feedforward_layernorm_2(routed))


class PerLayerDecoder(Decoder):
    """Per-layer embeddings (PLE): each layer has an input of its own, made from the token and its embedding.

    They are made for all layers at once. A pipeline's stage sends on those that are yet to be used, beside its result.
    """

    def __init__(self, config: Gemma4Config, layers: Iterable[ResidualStream]) -> None:
        super().__init__(config, layers)
        size, self.width = config.hidden_size, config.hidden_size_per_layer_input
        total, rows = self.width * len(self.layers), config.vocab_size_per_layer_input
        self.embed_tokens_per_layer = PerLayerEmbedding(rows, total, config.pad_token_id or 0)
        self.per_layer_model_projection = ColumnLinear(size, {"per_layer_model_projection": total}, bias=False)
        # Dividing a norm's input by sqrt(size) is the same as multiplying its epsilon by that size.
        self.per_layer_projection_norm = RmsNorm(self.width, config.rms_norm_eps * size, factor=0.5**0.5)

    def forward(self, batch: Batch, kv_caches: Sequence[LayerCache], layers: Span) -> Tensor:
        if batch.hidden_states is None:
            hidden_states = self.embed(batch)
            inputs = self._per_layer_inputs(hidden_states, batch)
        else:
            hidden_states, inputs = batch.hidden_states.tensor_split([self.config.hidden_size], 1)
        result = self.run_layers(hidden_states, batch, kv_caches, layers, inputs.split(self.width, 1))
        unused = inputs[:, len(kv_caches) * self.width :]
        return self.backend.concatenate(result, unused) if unused.shape[1] else result

    def _per_layer_inputs(self, embedded: Tensor, batch: Batch) -> Tensor:
        table = self.embed_tokens_per_layer
        rows = table.forward(batch.token_ids) if batch.mm_embeddings is None else table.padded(batch.token_ids)
        [projected] = self.per_layer_model_projection.forward(embedded)
        looked_up = self.all_reduce(rows, (self.width / 2) ** 0.5)
        return self.backend.add(looked_up, self.per_layer_projection_norm(projected))


class Gemma4(LanguageModel):
    config: Gemma4Config
    name_aliases = NAME_ALIASES

    def __init__(self, config: Gemma4Config) -> None:
        super().__init__(config)
        if config.vision_config:
            self.visual = vision_encoder(config, config.vision_config, config.hidden_size)
        else:
            self.drop_vision_encoder()
        self.left_out += "audio.", "audio.projector."
        self.model.last_caching_layer -= config.num_kv_shared_layers
        for layer in range(config.num_hidden_layers - config.num_kv_shared_layers, config.num_hidden_layers):
            self.idle_modules += (f"model.layers.{layer}.self_attn.{name}" for name in ("k_proj", "v_proj", "k_norm"))

    def stream_width(self, layer: int) -> int:
        config = self.config
        return config.hidden_size + config.hidden_size_per_layer_input * (config.num_hidden_layers - layer)

    def decoder(self, layers: Iterable[ResidualStream]) -> Decoder:
        has_inputs = self.config.hidden_size_per_layer_input
        return PerLayerDecoder(self.config, layers) if has_inputs else super().decoder(layers)

    def decoder_layer(self, layer: int) -> Gemma4Layer:
        return Gemma4Layer(self.config, self.attention(layer), self.mlp(layer))

    def attention(self, layer: int) -> Attention:
        config, bias = self.config, self.config.attention_bias
        sees = config.use_bidirectional_attention == "vision" and bool(config.window(layer))
        if (source := config.cache_source(layer)) is None:
            return Gemma4Attention(config, layer, sees_whole_images=sees)
        shape = config.attention_shape(layer)
        norm = config.norm(shape.cache.head_size)
        return SharedCacheAttention(shape, source, bias=bias, q_norm=norm, scale=1, sees_whole_images=sees)

    def mlp(self, layer: int) -> GatedMlp:
        config = self.config
        is_doubled = config.use_double_wide_mlp and config.cache_source(layer) is not None
        width = config.intermediate_size * (2 if is_doubled else 1)
        return GatedMlp(config.hidden_size, width, bias=False, activation=config.mlp_activation)
