"""Draft heads: one decoder layer that reads the target model's hidden states, and guesses the tokens that come next.

Its row for position p takes the target's hidden state at p and the token at p + 1, and predicts the token at p + 2. To
guess further, it takes its own hidden state in place of the target's.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, structs
from torch import Tensor, nn

from nybble.core.batch import Batch, LayerCache
from nybble.core.config_sections import refuse_unapplied
from nybble.core.devices import Span
from nybble.core.errors import StartupError
from nybble.layers.attention import Attention
from nybble.layers.linear import RowLinear
from nybble.layers.mlp import GatedMlp
from nybble.layers.vocabulary import LMHead
from nybble.models.base import Model
from nybble.models.config import DecoderConfig, Few, OpenSection, Size
from nybble.models.decoder import Decoder, DecoderLayer, LanguageModel
from nybble.models.llama import LlamaConfig


class HeadDecoder(Decoder):
    """A decoder of one layer, which may look tokens up in the target's embedding."""

    def __init__(self, config: DecoderConfig, layer: DecoderLayer, target: LanguageModel, has_embedding: bool) -> None:
        super().__init__(config, [layer])
        self._look_up = (self if has_embedding else target.model).embed_tokens.forward
        if not has_embedding:
            del self.embed_tokens

    def embed(self, batch: Batch) -> Tensor:
        return self.all_reduce(self._look_up(batch.token_ids))


class DraftHead(Model):
    """A model whose `Batch.hidden_states` come from a target. With no `lm_head`, it uses the target's."""

    config: DecoderConfig
    model: HeadDecoder
    token_ids: Tensor | None = None  # If its vocabulary is a part of the target's: each token's id there.

    def fuse(self, target_states: Tensor) -> Tensor:
        """Its `hidden_states`, from the target's."""
        return target_states

    def before_lm_head(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def limit_context(self, length: int) -> None:
        self.model.make_rotaries(length)


class MtpDecoder(HeadDecoder):
    def __init__(self, config: DecoderConfig, layer: DecoderLayer, target: LanguageModel, has_embedding: bool) -> None:
        super().__init__(config, layer, target, has_embedding)
        self.enorm, self.hnorm = config.norm(config.hidden_size), config.norm(config.hidden_size)
        self.eh_proj = RowLinear("eh_proj", 2 * config.hidden_size, config.hidden_size, bias=False)

    def forward(self, batch: Batch, kv_caches: Sequence[LayerCache], layers: Span) -> Tensor:
        both = self.backend.concatenate(self.enorm(self.embed(batch)), self.hnorm(batch.hidden_states))
        return self.run_layers(self.eh_proj(both), batch, kv_caches, layers)


class MtpHead(DraftHead):
    """Multi-token prediction (MTP; DeepSeek-AI, 2024): a layer of the target's own kind, trained and stored with it."""

    def __init__(self, target: LanguageModel, layer: DecoderLayer, *, has_embedding: bool) -> None:
        super().__init__(structs.replace(target.config, num_hidden_layers=1))
        self.model = MtpDecoder(self.config, layer, target, has_embedding)


def mtp_spellings(target: LanguageModel) -> list[dict[str, str]]:
    """The ways in which checkpoints name an MTP head's modules: DeepSeek's (and GGUF's), Qwen's and Nemotron's."""
    after_the_last = f"model.layers.{target.config.num_hidden_layers}."
    own = "model.layers.0.", "model.eh_proj", "model.enorm", "model.hnorm", "model.norm"
    deepseek = [after_the_last + name for name in ("", "eh_proj", "enorm", "hnorm", "shared_head.norm")]
    qwen = ["mtp." + name for name in ("layers.0.", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
    nemotron = {
        **{f"model.{name}": f"mtp.layers.0.{name}" for name in ("eh_proj", "enorm", "hnorm")},
        "model.layers.0.input_layernorm": "mtp.layers.0.norm",
        "model.layers.0.self_attn": "mtp.layers.0.mixer",
        "model.layers.0.post_attention_layernorm": "mtp.layers.1.norm",
        "model.layers.0.mlp": "mtp.layers.1.mixer",
        "model.norm": "mtp.layers.1.final_layernorm",
    }
    return [*(dict(zip(own, stored, strict=True)) for stored in (deepseek, qwen)), nemotron]


TappedLayers = Annotated[list[Few], Meta(min_length=1)]


class EagleOptions(OpenSection, frozen=True, kw_only=True):
    eagle_aux_hidden_state_layer_ids: TappedLayers | None = None  # The layers whose outputs it reads.
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False

    def __post_init__(self) -> None:
        if not self.use_aux_hidden_state:
            raise ValueError("use_aux_hidden_state is false")


class Eagle3Config(LlamaConfig, frozen=True, kw_only=True):
    num_hidden_layers: Literal[1] = 1
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # The target's hidden states are normalized together,
    fc_norm: bool = False  # or each alone, as in EAGLE 3.1.
    norm_output: bool = False  # To guess further, it takes its own hidden state after the last norm.
    eagle_aux_hidden_state_layer_ids: TappedLayers | None = None  # The layers whose inputs it reads.
    eagle_config: EagleOptions | None = None

    @property
    def norms_inputs(self) -> bool:
        return self.norm_before_fc or bool(self.eagle_config and self.eagle_config.norm_before_fc)

    def tapped_layers(self, depth: int) -> list[int]:
        """The layers of a target whose inputs it reads: by default a low one, a middle one and a high one."""
        outputs = self.eagle_config.eagle_aux_hidden_state_layer_ids if self.eagle_config else None
        listed = self.eagle_aux_hidden_state_layer_ids or [layer + 1 for layer in outputs or ()]
        return sorted(listed or [2, depth // 2, depth - 3])


class Eagle3Attention(Attention):
    """Attention whose input is twice as wide as its output."""

    def __init__(self, config: Eagle3Config) -> None:
        shape, bias = config.attention_shape(0), config.attention_bias
        super().__init__(replace(shape, hidden_size=2 * shape.hidden_size), qkv_bias=bias)
        self.o_proj = RowLinear("o_proj", self.o_proj.inputs, shape.hidden_size, bias=bias, units=self.query_heads)

    def zeros_like(self, x: Tensor) -> Tensor:
        return super().zeros_like(x.chunk(2, 1)[0])


class Eagle3Layer(DecoderLayer):
    """A Llama layer whose attention reads the token's embedding beside the hidden state."""

    def __init__(self, config: Eagle3Config) -> None:
        size, activation = config.hidden_size, config.mlp_activation
        mlp = GatedMlp(size, config.mlp_width, bias=config.mlp_bias, activation=activation)
        super().__init__(config, Eagle3Attention(config), mlp)
        self.hidden_norm, self.norms_residual = config.norm(size), config.norm_before_residual

    def mix_tokens(
        self, hidden_states: Tensor, residual: Tensor | None, cos_sin: Tensor, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        """`hidden_states` are the embeddings, which do not enter the residual stream."""
        normed = self.hidden_norm(residual)
        both = self.backend.concatenate(self.input_layernorm(hidden_states), normed)
        attended = self.all_reduce(getattr(self, self.mixer_name)(both, cos_sin, batch, cache))
        return self.post_attention_layernorm.after_adding(attended, normed if self.norms_residual else residual)


class Eagle3Decoder(HeadDecoder):
    def __init__(self, config: Eagle3Config, target: LanguageModel, has_embedding: bool) -> None:
        super().__init__(config, Eagle3Layer(config), target, has_embedding)
        count, width = len(target.model.tapped_layers), target.config.hidden_size
        self.input_norm = config.norm(count * width) if config.norms_inputs else None
        self.fc_norm = nn.ModuleList(config.norm(width) for _ in range(count) if config.fc_norm)
        self.fc = RowLinear("fc", count * width, config.hidden_size, bias=False)
        self.norms_output = config.norm_output

    def fuse(self, states: Tensor) -> Tensor:
        if self.input_norm:
            states = self.input_norm.forward(states)
        if self.fc_norm:
            each = zip(self.fc_norm, states.chunk(len(self.fc_norm), 1), strict=True)
            states = reduce(self.backend.concatenate, (norm(own.contiguous()) for norm, own in each))
        return self.fc.forward(states)

    def forward(self, batch: Batch, kv_caches: Sequence[LayerCache], layers: Span) -> Tensor:
        cos_sin = self.rotaries[0](batch.positions)
        update, residual = self.layers[0](self.embed(batch), batch.hidden_states, cos_sin, batch, *kv_caches)
        return self.norm.after_adding(update, residual)[0] if self.norms_output else self.backend.add(update, residual)


class Eagle3Head(DraftHead):
    """EAGLE-3 (Li et al., 2025), which fuses several of the target's layers, and scores only the common tokens."""

    model: Eagle3Decoder
    name_aliases = {  # noqa: RUF012
        "model.layers.0.": ("midlayer.", "model.layers.0.", "layers.0."),
        "model.": ("model.", ""),
    }

    def __init__(self, config: Eagle3Config, target: LanguageModel, *, has_embedding: bool, has_lm_head: bool) -> None:
        """Also tells the target which of its hidden states to return."""
        super().__init__(config)
        target.model.tapped_layers = config.tapped_layers(target.config.num_hidden_layers)
        self.model = Eagle3Decoder(config, target, has_embedding)
        if has_lm_head:
            self.lm_head = LMHead(config.draft_vocab_size or config.vocab_size, config.hidden_size)
        self.scratch_width = 4 * self.model.fc.inputs  # The target holds its states, and joins them one by one.
        self.left_out += "t2d", "d2t", "verifier_"

    def fuse(self, target_states: Tensor) -> Tensor:
        return self.model.fuse(target_states)

    def before_lm_head(self, hidden_states: Tensor) -> Tensor:
        return hidden_states if self.model.norms_output else self.model.norm.forward(hidden_states)


def is_eagle3(config: dict[str, Any]) -> bool:
    names = config.get("architectures"), config.get("speculators_model_type")
    return "draft_vocab_size" in config or "eagle3" in str(names).lower()


def read_eagle3_config(config: dict[str, Any]) -> Eagle3Config:
    """Reads the layout of EAGLE and SpecForge, or that of `speculators`, which nests its layer's config."""
    if isinstance(layer := config.get("transformer_layer_config"), dict):
        config = {"norm_before_residual": True} | layer | config
    try:
        read = msgspec.convert(config, Eagle3Config)
    except msgspec.ValidationError as error:
        raise StartupError(f"its config.json is not that of a one-layer EAGLE-3 head: {error}. Use another.") from None
    refuse_unapplied(read.unapplied(config), "its config.json")
    return read
