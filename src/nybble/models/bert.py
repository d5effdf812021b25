"""BERT, a post-norm encoder with learned positions, and RoBERTa and XLM-RoBERTa, which count those differently."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from nybble.core.batch import Batch, LayerCache, RowChoice
from nybble.core.devices import Span
from nybble.core.pooling import EncoderSpec
from nybble.layers.attention import SegmentAttention
from nybble.layers.mlp import Mlp
from nybble.layers.norm import LayerNorm
from nybble.layers.pooler import Dense
from nybble.layers.vocabulary import Embedding, EmbeddingLookup
from nybble.models.base import Model, ResidualStream
from nybble.models.config import ActivationName, Depth, Epsilon, ModelConfig, Size, TokenId, activation

NAME_ALIASES = {
    "model.embed_tokens": ("model.embeddings.word_embeddings",),
    "model.embed_positions": ("model.embeddings.position_embeddings",),
    "model.embed_types": ("model.embeddings.token_type_embeddings",),
    "model.embedding_norm": ("model.embeddings.LayerNorm",),
    "model.layers.": ("model.encoder.layer.",),
    ".self_attn.q_proj": (".attention.self.query",),
    ".self_attn.k_proj": (".attention.self.key",),
    ".self_attn.v_proj": (".attention.self.value",),
    ".self_attn.o_proj": (".attention.output.dense",),
    ".attention_norm": (".attention.output.LayerNorm",),
    ".mlp.up_proj": (".intermediate.dense",),
    ".mlp.down_proj": (".output.dense",),
    ".mlp_norm": (".output.LayerNorm",),
    ".LayerNorm.weight": (".LayerNorm.gamma", ".LayerNorm.weight"),
    ".LayerNorm.bias": (".LayerNorm.beta", ".LayerNorm.bias"),
    "model.": ("bert.", "roberta.", ""),
}
# The heads of pretraining and of classifiers, and buffers that follow from the config.
UNREAD = (
    "cls.",
    "lm_head.",
    "classifier.",
    "model.pooler.",
    "model.embeddings.position_ids",
    "model.embeddings.token_type_ids",
)


class BertConfig(ModelConfig, frozen=True, kw_only=True):
    vocab_size: Size = 30522
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    harmless_keys: ClassVar[frozenset[str]] = frozenset({"use_bidirectional_attention"})

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"{self.num_attention_heads} heads do not divide a width of {self.hidden_size}")
        if self.is_decoder:
            raise ValueError("is_decoder is set, and this family runs only as an encoder")
        if self.context_length < 1:
            raise ValueError(f"max_position_embeddings is {self.max_position_embeddings}, which leaves no position")

    def neutral_values(self) -> Mapping[str, Any]:
        return {"is_causal": False}

    def encoder(self) -> EncoderSpec:
        return EncoderSpec(token_types=self.type_vocab_size)


class RobertaConfig(BertConfig, frozen=True, kw_only=True):
    vocab_size: Size = 50265
    pad_token_id: TokenId = 1

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def encoder(self) -> EncoderSpec:
        return EncoderSpec(token_types=self.type_vocab_size, counts_from=self.pad_token_id)


class XlmRobertaConfig(RobertaConfig, frozen=True, kw_only=True):
    vocab_size: Size = 30522


class EncoderLayer(ResidualStream):
    position_bias: Tensor | None = None

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width, heads, epsilon = config.hidden_size, config.num_attention_heads, config.layer_norm_eps
        projections, nonlinearity = ("q_proj", "k_proj", "v_proj"), activation(config.hidden_act)
        self.self_attn = SegmentAttention(width, heads, inputs=projections, output="o_proj", split=True)
        self.attention_norm = LayerNorm(width, epsilon)
        self.mlp = Mlp(("up_proj", "down_proj"), width, config.intermediate_size, width, nonlinearity, split=True)
        self.mlp_norm = LayerNorm(width, epsilon)

    def forward(self, x: Tensor, lengths: Tensor, only_rows: RowChoice | None) -> Tensor:
        attended = self.self_attn(x, None, lengths, self.position_bias)
        x = self.attention_norm.forward(self.backend.add(x, self.all_reduce(attended)))
        return self.mlp_norm.forward(self.backend.add(x, self.all_reduce(self.backend.on_rows(only_rows, self.mlp, x))))


class BertEncoder(ResidualStream):
    def __init__(self, config: BertConfig, layer: Callable[[Any], EncoderLayer]) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.embed_positions = EmbeddingLookup(config.max_position_embeddings, config.hidden_size)
        types = config.encoder().token_types
        self.embed_types = EmbeddingLookup(types, config.hidden_size) if types else None
        self.embedding_norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.layers = nn.ModuleList(layer(config) for _ in range(config.num_hidden_layers))

    def forward(self, batch: Batch, kv_caches: Sequence[LayerCache], layers: Span) -> Tensor:
        """Encodes a batch. Each sequence is a whole prompt, and `query_lengths` is on the host."""
        x = self._embed(batch) if batch.hidden_states is None else batch.hidden_states
        for index in range(*layers):
            x = self.layers[index](x, batch.query_lengths, batch.logit_rows if index + 1 == len(self.layers) else None)
        return x

    def _embed(self, batch: Batch) -> Tensor:
        def add_places(x: Tensor) -> None:
            """The kernel takes its rows from a vector, so a captured step cannot read them from the columns."""
            positions, types, _ = batch.positions[: len(x)].T.contiguous()
            places = self.embed_positions(positions)
            x.add_(self.backend.add(places, self.embed_types(types)) if self.embed_types else places)

        x = self.all_reduce(self.embed_tokens(batch.token_ids))
        self.backend.between_kernels(add_places, x)
        return self.embedding_norm.forward(x)


class Bert(Model):
    name_aliases = NAME_ALIASES
    usual_pooling = "cls"
    classifier_names = "model.pooler.dense", "classifier"
    layer: Callable[[Any], EncoderLayer] = EncoderLayer

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.model, self.encoder = BertEncoder(config, self.layer), config.encoder()
        self.left_out += UNREAD

    def classifier(self, labels: int) -> list[Dense]:
        width, (first, second) = self.config.hidden_size, self.classifier_names
        return [Dense(first, width, width, bias=True, activation="tanh"), Dense(second, width, labels, bias=True)]


class Roberta(Bert):
    classifier_names = "classifier.dense", "classifier.out_proj"
