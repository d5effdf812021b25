"""The pre-norm transformer decoder that the families fill in. Attributes are named as their tensors are."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

from torch import Tensor, nn

from nybble.core.batch import Batch, LayerCache
from nybble.core.devices import Span
from nybble.layers.attention import Attention
from nybble.layers.base import CachingLayer, Layer
from nybble.layers.mlp import GatedMlp
from nybble.layers.rotary import Rotary
from nybble.layers.vocabulary import Embedding, LMHead
from nybble.models.base import Model, ResidualStream
from nybble.models.config import DecoderConfig

# A decoder's names beside a vision encoder: as transformers has them in memory, and as published.
LANGUAGE_MODEL_ALIASES = {
    "model.": ("model.language_model.", "language_model.model.", "model."),
    "lm_head": ("language_model.lm_head", "lm_head"),
}


class DecoderLayer(ResidualStream):
    """One transformer layer: a mixer of tokens and then an MLP, each with a norm before it and a residual connection.

    The mixer is attention or a recurrent layer, whose tensors are under `mixer_name`.
    """

    def __init__(
        self,
        config: DecoderConfig,
        mixer: CachingLayer,
        mlp: Layer,
        *,
        mixer_name: str = "self_attn",
        norms_outputs: bool = False,
    ) -> None:
        super().__init__()
        self.input_layernorm = config.norm(config.hidden_size)
        self.mixer_name = mixer_name
        self.add_module(mixer_name, mixer)
        self.attention_output_norm = config.norm(config.hidden_size) if norms_outputs else None
        self.post_attention_layernorm = config.norm(config.hidden_size)
        self.mlp = mlp
        self.mlp_output_norm = config.norm(config.hidden_size) if norms_outputs else None
        self.scale = config.scales().update

    def forward(
        self, hidden_states: Tensor, residual: Tensor | None, cos_sin: Tensor, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        """Each output is added to the residual stream by the norm that follows it, so a back end can fuse the two."""
        x, residual = self.mix_tokens(hidden_states, residual, cos_sin, batch, cache)
        update = self.backend.on_rows(batch.only_rows, self.mlp, x)
        return self.all_reduce(update, self.scale, self.mlp_output_norm), residual

    def mix_tokens(
        self, hidden_states: Tensor, residual: Tensor | None, cos_sin: Tensor, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        """The first half of the layer. Returns the MLP's input, and the residual stream."""
        x, residual = self.input_layernorm.after_adding(hidden_states, residual)
        x = getattr(self, self.mixer_name)(x, cos_sin, batch, cache)
        hidden_states = self.all_reduce(x, self.scale, self.attention_output_norm)
        return self.post_attention_layernorm.after_adding(hidden_states, residual)


class Decoder(ResidualStream):
    def __init__(self, config: DecoderConfig, layers: Iterable[ResidualStream]) -> None:
        super().__init__()
        self.config, self.scales = config, config.scales()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = config.norm(config.hidden_size)
        # Once this one has written its keys and values, only the rows that need logits have to go on.
        self.last_caching_layer = len(self.layers) - 1
        self.make_rotaries(context=0)
        self.tapped_layers: Sequence[int] = ()  # For a draft head: their inputs are returned beside the result.

    def make_rotaries(self, context: int) -> None:
        """Makes one `Rotary` for each set of RoPE settings and size of head that some layer has."""
        config, axes = self.config, self.config.rotary_axes()
        by_layer = [(config.rope(n), config.attention_shape(n).rotary_size) for n in range(len(self.layers))]
        kinds = list(dict.fromkeys(by_layer))
        self.rotaries = nn.ModuleList(
            Rotary(rope.frequencies(size, context), axes if any(axes) else [0] * (size // 2), rope.magnitude())
            for rope, size in kinds
        )
        self.rotary_of = list(map(kinds.index, by_layer))

    def forward(self, batch: Batch, kv_caches: Sequence[LayerCache], layers: Span) -> Tensor:
        """Runs some of the layers. Unless they end the model, the result is the next stage's `hidden_states`."""
        hidden_states = self.embed(batch) if batch.hidden_states is None else batch.hidden_states
        return self.run_layers(hidden_states, batch, kv_caches, layers)

    def embed(self, batch: Batch) -> Tensor:
        embedded = self.all_reduce(self.embed_tokens(batch.token_ids), self.scales.embedding)
        return self._add_mm_embeddings(embedded, batch, 0)

    def run_layers(
        self,
        hidden_states: Tensor,
        batch: Batch,
        kv_caches: Sequence[LayerCache],
        layers: Span,
        own_inputs: Sequence[Tensor] = (),
    ) -> Tensor:
        """If there are `own_inputs`, each layer gets the next of them as a last argument."""
        (first, stop), residual, tapped = layers, None, []
        cos_sins = [rotary(batch.positions) for rotary in self.rotaries]
        narrowed = replace(batch, only_rows=batch.logit_rows)
        first_narrowed = max([self.last_caching_layer, *self.tapped_layers])
        for index, cache in enumerate(kv_caches, first):
            if index in self.tapped_layers:
                stream = hidden_states if residual is None else self.backend.add(hidden_states, residual)
                tapped += [stream] * self.tapped_layers.count(index)
            seen = narrowed if index >= first_narrowed else batch
            cos_sin, own = cos_sins[self.rotary_of[index]], own_inputs[index - first : index - first + 1]
            hidden_states, residual = self.layers[index](hidden_states, residual, cos_sin, seen, cache, *own)
            hidden_states = self._add_mm_embeddings(hidden_states, batch, index + 1)
        if residual is not None and stop < len(self.layers):
            return self.backend.add(hidden_states, residual)
        hidden_states, _ = self.norm.after_adding(hidden_states, residual)
        return reduce(self.backend.concatenate, tapped, self.scaled(hidden_states, self.scales.logits))

    def _add_mm_embeddings(self, hidden_states: Tensor, batch: Batch, depth: int) -> Tensor:
        if batch.mm_embeddings is None or depth >= batch.mm_embeddings.shape[1]:
            return hidden_states
        return self.backend.add(hidden_states, batch.mm_embeddings[:, depth])


class LanguageModel(Model):
    """A causal language model. A family overrides `decoder_layer`, `attention` or `mlp`, and may add a vision encoder.

    The runner calls the vision encoder on new images, and the head on just the positions that need logits.
    """

    config: DecoderConfig
    model: Decoder
    usual_pooling = "lasttoken"

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.model = self.decoder(map(self.decoder_layer, range(config.num_hidden_layers)))
        self.lm_head = LMHead(config.vocab_size, config.hidden_size, config.logit_cap)

    def decoder(self, layers: Iterable[ResidualStream]) -> Decoder:
        return Decoder(self.config, layers)

    def decoder_layer(self, layer: int) -> ResidualStream:
        return DecoderLayer(self.config, self.attention(layer), self.mlp(layer))

    def mtp_layer(self) -> DecoderLayer | None:
        """The layer of the family's head for multi-token prediction, if it has one that Nybble runs."""
        return None

    def attention(self, layer: int) -> CachingLayer:
        return Attention(self.config.attention_shape(layer))

    def mlp(self, layer: int) -> Layer:
        return self.gated_mlp(bias=False)

    def gated_mlp(self, *, bias: bool) -> GatedMlp:
        config = self.config
        return GatedMlp(config.hidden_size, config.mlp_width, bias=bias, activation=config.mlp_activation)

    def limit_context(self, length: int) -> None:
        self.model.make_rotaries(length)

    def pool_into(self, layers: Iterable[Layer]) -> None:
        """Also accepts the tensor names of a model that was saved without a head, which lack `model.`."""
        super().pool_into(layers)
        self.left_out += "lm_head.", "score."
        aliases = dict(self.name_aliases)
        aliases.setdefault("model.", ["model."])
        self.name_aliases = {
            own: [*ways, *(way.removeprefix("model.") for way in ways)] if not own.startswith(".") else ways
            for own, ways in aliases.items()
        }
