"""What the configs of all models share. Fields are spelled as in config.json, with transformers' defaults."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

import msgspec
from msgspec import Meta

from nybble.backends.operands import Activation, ExpertActivation, Routing
from nybble.core.config_sections import KeyPath, Section
from nybble.core.errors import StartupError
from nybble.core.specs import AttentionSpec
from nybble.layers.attention import AttentionShape
from nybble.layers.experts import MixtureShape
from nybble.layers.norm import RmsNorm
from nybble.layers.rotary import AnyRope, NoRope, Rope

Size = Annotated[int, Meta(ge=1, lt=2**31)]
Depth = Annotated[int, Meta(ge=1, le=4096)]
ExpertCount = Annotated[int, Meta(ge=1, le=4096)]
Few = Annotated[int, Meta(ge=0, le=4096)]
ConvLength = Annotated[int, Meta(ge=2, le=4096)]
Factor = Annotated[float, Meta(gt=0, lt=1e30)]
Epsilon = Annotated[float, Meta(ge=0)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
ActivationName = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "silu", "swish"]

# The words in the name of a key that bears on attention, on positions, or on the scale of activations.
_ARITHMETIC_WORDS = re.compile(
    r"(^|_)(attention|attn|causal|bidirectional|window|sliding|swa|qk|qkv|kv_shared|sinks?|layer_types"
    r"|m?rope|rotary|nope|yarn|ntk|logn|alibi|position_embedding_type|interpolate_factor|llama_4_scaling"
    r"|softcap(ping)?|(logits?|softmax)_scal(e|ing)|(embedding|residual)_multiplier|scale_(emb|depth|(q|kv)_lora)"
    r"|swiglu_limit)(_|$)"
)
_HARMLESS_NAMES = re.compile(
    r"dropout|pdrop"  # Training.
    r"|^_|implementation|backend|flash|memory_efficient|softmax_in_fp32"  # Ways to compute the same thing.
    r"|(attention|attn|qkv)_(\w+_)?bias$|qk_layer_?norms?$"  # The tensors show these.
    r"|^pooler_|^qk_head_dim$|^max_window_layers$|^use_sliding_window$"  # Unused, derived, or idle with no window.
)
_ALWAYS_ON = re.compile(r"(^|_)causal(_|$)|^(use|apply)_(rope|rotary)(_emb\w*)?$|^scale_(attention|attn_weights)$")
_SCALING_KEYS = {"rope_type", "type", *(key for rope in get_args(AnyRope) for key in rope.__struct_fields__)}


def activation(name: ActivationName) -> Activation:
    if name == "swish":
        return "silu"
    return "gelu_tanh" if name in ("gelu_new", "gelu_pytorch_tanh") else name


class Infinity(msgspec.Struct, frozen=True):
    """JSON has no such number, so transformers 5 writes this object. Earlier versions wrote the bare word."""

    name: Literal["Infinity"] = msgspec.field(name="__float__")


TimeStepLimit = tuple[Annotated[float, Meta(ge=0, lt=1e30)], Annotated[float, Meta(gt=0)] | Infinity]
NO_LIMIT = 0.0, math.inf


def bounds(limit: TimeStepLimit | None) -> tuple[float, float]:
    low, high = limit or NO_LIMIT
    return low, math.inf if isinstance(high, Infinity) else high


def check_layer_types(layer_types: Sequence[str] | None, layers: int, key: str = "layer_types") -> None:
    if layer_types and len(layer_types) < layers:
        raise ValueError(f"{key} lists {len(layer_types)} of the {layers} layers")


class Multipliers(NamedTuple):
    """Constant factors on the embedding, on each update of the residual stream, and on the logits."""

    embedding: float = 1.0
    update: float = 1.0
    logits: float = 1.0


def bears_on_arithmetic(key: str) -> bool:
    """Whether a key at the top of a config, or of a vision encoder's, must be applied or refused."""
    return bool(_ARITHMETIC_WORDS.search(key) and not _HARMLESS_NAMES.search(key))


class OpenSection(Section, frozen=True, kw_only=True):
    """A section in which trainers leave notes of every kind. There a key's name tells whether it may matter."""

    def is_harmless(self, key: str, value: Any) -> bool:
        """A feature that is switched off is harmless, whatever its name."""
        return not value or not bears_on_arithmetic(key) or super().is_harmless(key, value)


class DualChunkAttention(Section, frozen=True, kw_only=True):
    """Dual chunk attention (An et al., 2024). Within its first chunk it is ordinary attention, which is what runs."""

    chunk_size: Size
    local_size: Annotated[int, Meta(ge=0)]
    original_max_position_embeddings: Size | None = None  # Past this, it also scales the scores.

    def __post_init__(self) -> None:
        if self.local_size >= self.chunk_size:
            raise ValueError("local_size must be less than chunk_size")

    @property
    def first_chunk(self) -> int:
        return min(self.chunk_size - self.local_size, self.original_max_position_embeddings or self.chunk_size)

    def is_harmless(self, key: str, value: Any) -> bool:
        return key.startswith("sparse_attention")  # An approximation, for speed.


class ModelConfig(OpenSection, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Depth
    max_position_embeddings: Size
    tie_word_embeddings: bool = True
    auto_map: dict[str, Any] | None = None
    gguf_metadata: Section | None = None  # The keys of a GGUF that nothing has read, so each one is refused.

    outgrows_float16: ClassVar[bool] = False  # Whether its activations overflow float16.

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def usual_context(self) -> int:
        """What is served unless the user names a length."""
        return self.context_length

    def notes(self, context: int) -> list[str]:
        """What may surprise someone who serves it with that context."""
        if any(name.startswith("AutoModel") for name in self.auto_map or ()):
            return ["The model code that auto_map names in config.json is not run. Nybble's own for the family is."]
        return []

    def known_keys(self) -> Sequence[str]:
        return self.__struct_fields__

    def check_context(self, length: int) -> None:
        """Refuses a length that the user asked for, if the model would attend otherwise than Nybble does."""


class DecoderConfig(ModelConfig, frozen=True, kw_only=True):
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: ActivationName = "silu"
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False
    max_position_embeddings: Size = 2048
    rope_theta: float = 10000.0
    partial_rotary_factor: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # Since transformers 5: all three of the above.
    original_max_position_embeddings: Size | None = None
    rope_sliding_parameters: dict[str, Any] | None = None  # See checkpoint/config.py.
    dual_chunk_attention_config: DualChunkAttention | None = None
    is_causal: bool | None = None
    use_bidirectional_attention: bool | None = None

    has_partial_rope: ClassVar[bool] = False  # Or else a partial_rotary_factor is refused.
    interleaves_axes: ClassVar[bool | None] = None  # None if positions have only one axis.

    def __post_init__(self) -> None:
        if self.num_attention_heads % (kv_heads := self.num_key_value_heads or 1):
            raise ValueError(f"{kv_heads} KV heads do not divide {self.num_attention_heads} attention heads")
        if odd := [size for size in (self.head_size, self.rotary_size) if size % 2 or not size]:
            raise ValueError(f"rotary positions need an even head size, and an even part of it, not {odd[0]}")
        for rope in self.ropes():
            if rope.share_of_head < 1 and not self.has_partial_rope:
                raise ValueError("this family applies RoPE to whole heads, so partial_rotary_factor must be 1")
            rope.frequencies(self.rotary_size)
        self.rotary_axes()
        self.mixture()

    def neutral_values(self) -> Mapping[str, Any]:
        return {
            **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), 1),
            **dict.fromkeys(("full_attn_mod", "interpolate_factor"), 1),
            "rope_type": self.rope().__struct_config__.tag,
            "no_rope_layers": [1] * self.num_hidden_layers,
            "position_embedding_type": "rope" if self.has_rope else "nope",
            "rotary_dim": self.rotary_size,
            "rotary_pct": self.rotary_size / self.head_size,
            "attention_multiplier": self.head_size**-0.5,
            "query_pre_attn_scalar": self.head_size,
        }

    def is_harmless(self, key: str, value: Any) -> bool:
        if key == "layer_types":  # In a family without windows.
            return isinstance(value, list) and all(kind == "full_attention" for kind in value)
        return value is True if _ALWAYS_ON.search(key) else super().is_harmless(key, value)

    def unapplied(self, given: Mapping[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
        """A family without windows may have been converted from one with them, and keep a window that is idle."""
        window = given.get("sliding_window")
        if given.get("use_sliding_window") is False or (isinstance(window, int) and window >= self.context_length):
            given = {**given, "sliding_window": None}
        yield from super().unapplied(given, path)
        for layer in {bool(self.window(layer)): layer for layer in range(self.num_hidden_layers)}.values():
            settings, place = self.rope_settings(layer), self._place_of_rope(layer)
            yield from self.rope(layer).unapplied(settings, place)
            interleaved = settings.get("mrope_interleaved")
            if None not in (interleaved, self.interleaves_axes) and interleaved != self.interleaves_axes:
                yield (*place, "mrope_interleaved"), interleaved

    def _place_of_rope(self, layer: int) -> KeyPath:
        if self.window(layer) and self.rope_sliding_parameters:
            return "rope_parameters", "sliding_attention"
        return ("rope_scaling" if self.rope_scaling else "rope_parameters",)

    @property
    def context_length(self) -> int:
        return max(self.max_position_embeddings, *(rope.scaled_context() for rope in self.ropes()))

    @property
    def usual_context(self) -> int:
        longest, chunks = self.context_length, self.dual_chunk_attention_config
        return min(chunks.first_chunk if chunks else longest, *(rope.usual_context(longest) for rope in self.ropes()))

    def check_context(self, length: int) -> None:
        for rope in self.ropes():
            rope.check_context(length)
        if (chunks := self.dual_chunk_attention_config) and length > chunks.first_chunk:
            raise StartupError(
                f"Past {chunks.first_chunk:,} tokens this model needs its dual_chunk_attention_config, which Nybble "
                f"does not apply. Lower --max-model-len to {chunks.first_chunk}, or accept worse answers there with "
                """--hf-overrides '{"dual_chunk_attention_config": null}'."""
            )

    @property
    def mlp_activation(self) -> Activation:
        return activation(self.hidden_act)

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size

    @property
    def is_bidirectional(self) -> bool:
        return self.is_causal is False or self.use_bidirectional_attention in (True, "all")

    @property
    def logit_cap(self) -> float | None:
        """The soft cap on the LM head's logits."""
        return None

    @property
    def has_rope(self) -> bool:
        return True

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        """How many of a head's values RoPE applies to."""
        return int(self.head_size * self.rope().share_of_head)

    def notes(self, context: int) -> list[str]:
        notes = super().notes(context) + [note for rope in self.ropes() for note in rope.notes(context)]
        if chunks := self.dual_chunk_attention_config:
            reach = f"{chunks.first_chunk:,} tokens"
            notes.append(f"The context is at most {reach}, up to which dual_chunk_attention_config changes nothing.")
        return notes

    def mixture(self) -> MixtureShape | None:
        return None

    def mixture_of(self, experts: int, width: int, routing: Routing, *, biased: bool = False) -> MixtureShape:
        """The usual experts, which are gated MLPs with the model's activation."""
        function = ExpertActivation(self.mlp_activation)
        return MixtureShape(experts=experts, width=width, routing=routing, biased=biased, activation=function)

    def scales(self) -> Multipliers:
        return Multipliers()

    def norm(self, size: int) -> RmsNorm:
        return RmsNorm(size, self.rms_norm_eps)

    def window(self, layer: int) -> int | None:
        """How many positions each query sees, if not all."""
        return None

    def attention_shape(self, layer: int) -> AttentionShape:
        return AttentionShape(
            hidden_size=self.hidden_size,
            query_heads=self.num_attention_heads,
            cache=AttentionSpec(
                self.num_key_value_heads or self.num_attention_heads, self.head_size, self.window(layer)
            ),
            rotary_size=self.rotary_size,
        )

    def rotary_axes(self) -> list[int]:
        """For each pair of a head's dimensions, whether RoPE encodes time (0), the row (1) or the column (2)."""
        return [0] * (self.rotary_size // 2)

    def rope_settings(self, layer: int = 0) -> dict[str, Any]:
        stored = self.rope_parameters or {}
        if self.rope_scaling:  # Added to a newer config, as model cards advise, it replaces only the scaling.
            replaced = _SCALING_KEYS - set(Rope.__struct_fields__)
            stored = {key: value for key, value in stored.items() if key not in replaced} | self.rope_scaling
        return stored

    def ropes(self) -> list[Rope]:
        """The distinct RoPE settings of the layers."""
        return list(dict.fromkeys(map(self.rope, range(self.num_hidden_layers))))

    def rope(self, layer: int = 0) -> Rope:
        if not self.has_rope:
            return NoRope(rope_theta=10000)
        defaults = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "max_position_embeddings": self.max_position_embeddings,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        outer = {"original_max_position_embeddings": self.original_max_position_embeddings}  # It wins in transformers.
        sources = defaults, self.rope_settings(layer), outer
        fields = {name: value for source in sources for name, value in source.items() if value is not None}
        kind = fields.get("rope_type") or fields.get("type") or "default"
        if kind == "mrope":  # That is about axes, not frequencies.
            kind = "default"
        kinds = [rope.__struct_config__.tag for rope in get_args(AnyRope)]
        if kind not in kinds:
            raise ValueError(f"the RoPE type {kind!r} is not one of {', '.join(kinds)}")
        try:
            rope: Rope = msgspec.convert(fields | {"rope_type": kind}, AnyRope)
        except msgspec.ValidationError as error:
            raise ValueError(f"in the RoPE settings: {error}") from None
        return rope


class WindowedConfig(DecoderConfig, frozen=True, kw_only=True):
    sliding_window: Size | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        check_layer_types(self.layer_types, self.num_hidden_layers)
        super().__post_init__()

    def rope_settings(self, layer: int = 0) -> dict[str, Any]:
        return (self.rope_sliding_parameters if self.window(layer) else None) or super().rope_settings(layer)

    def window(self, layer: int) -> int | None:
        return None if self.layer_types and self.layer_types[layer] == "full_attention" else self.sliding_window
