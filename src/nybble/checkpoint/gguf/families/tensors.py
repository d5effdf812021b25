"""The model's name for each tensor of a decoder or an encoder, with the converter's changes undone.

The converter joins some projections, reorders the rows of others to suit llama.cpp's kernels, and works constants into
a few vectors. Matrices are only ever cut and reordered here, so they stay quantized.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from nybble.checkpoint.gguf.families.metadata import Count, Few, Metadata
from nybble.checkpoint.gguf.header import TensorInfo
from nybble.checkpoint.gguf.stored import Computed, Floats, Source, Stored

_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.+?)(\.weight|\.bias|)")
_ONE_EXPERT = re.compile(r"ffn_(gate|up|down)\.(\d+)")  # In Mixtral's first files.
_IN_CONFIG = ("rope_freqs", "rope_factors_long", "rope_factors_short")
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "cls.output": "score",
}
# A place in braces is filled from a `Spelling`, or with an expert's number. A name that ends in $ takes no suffix.
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{letter}": f"{{attention}}.{letter}_proj" for letter in "qkv"},
    "attn_output": "{attention}.o_proj",
    "attn_q_norm": "{attention}.q_norm",
    "attn_k_norm": "{attention}.k_norm",
    "attn_sinks": "{attention}.sinks$",
    "attn_q_a": "{attention}.q_a_proj",
    "attn_q_a_norm": "{attention}.q_a_layernorm",
    "attn_q_b": "{attention}.q_b_proj",
    "attn_kv_a_mqa": "{attention}.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "{attention}.kv_a_layernorm",
    "attn_kv_b": "{attention}.kv_b_proj",
    "indexer.attn_q_b": "{attention}.indexer.wq_b",
    "indexer.attn_k": "{attention}.indexer.wk",
    "indexer.k_norm": "{attention}.indexer.k_norm",
    "indexer.proj": "{attention}.indexer.weights_proj",
    **{f"ffn_{part}": f"{{mlp}}.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"{{mlp}}.{{shared}}.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"{{mlp}}.experts.{{expert}}.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
    "ffn_gate_inp": "{mlp}.gate",
    "ffn_gate_inp_shexp": "{mlp}.shared_expert_gate",
    "exp_probs_b": "{mlp}.gate.e_score_correction_bias$",
    "ffn_latent_down": "{mlp}.fc1_latent_proj",
    "ffn_latent_up": "{mlp}.fc2_latent_proj",
    "ssm_in": "{recurrent}.in_proj",
    "ssm_conv1d": "{recurrent}.conv1d",
    "ssm_a": "{recurrent}.A_log$",
    "ssm_d": "{recurrent}.D$",
    "ssm_dt": "{recurrent}.dt_bias$",
    "ssm_norm": "{recurrent}.norm",
    "ssm_out": "{recurrent}.out_proj",
    **{f"nextn.{part}": part for part in ("eh_proj", "enorm", "hnorm")},
    "nextn.shared_head_norm": "shared_head.norm",
}
_DELTA_NET = {
    "post_attention_norm": "post_attention_layernorm",
    **{f"ssm_{letter}": f"linear_attn.in_proj_{letter}" for letter in "qkv"},  # The pieces of attn_qkv.
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_in": "linear_attn.in_proj_qkvz",  # Qwen3-Next's first files have this as it was published.
    "ssm_ba": "linear_attn.in_proj_ba",
}
_BY_VALUE_HEAD = ("ssm_v", "attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt")


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """How a family's names differ from the usual ones, and what the converter did to its tensors."""

    outside_layers: Mapping[str, str] = field(default_factory=dict)
    in_layers: Mapping[str, str] = field(default_factory=dict)
    attention: str = "self_attn"
    recurrent: str = "mamba"
    mlp: str = "mlp"
    shared: str = "shared_experts"
    pairs_adjacent: bool = False  # In queries and keys, the two halves of each head were interleaved, for RoPE.
    norms_hold_one: bool = False  # The 1 that the family adds to a norm's weight was added already.
    value_heads_tiled: bool = False  # Value head h shares key head h mod their number, and not the one of its group.
    joins_qkv: bool = False  # The model too has queries, keys and values as one module.


PLAIN = Spelling()
LLAMA = Spelling(pairs_adjacent=True)
POST_ATTENTION = Spelling(in_layers={"post_attention_norm": "post_attention_layernorm"})  # In place of ffn_norm.
QWEN2_MOE = Spelling(shared="shared_expert")
QWEN3_NEXT = replace(QWEN2_MOE, in_layers=_DELTA_NET, recurrent="linear_attn", norms_hold_one=True)
QWEN3_5 = replace(QWEN3_NEXT, value_heads_tiled=True)
GEMMA3 = Spelling(
    in_layers={"post_attention_norm": "attention_output_norm", "post_ffw_norm": "mlp_output_norm"}, norms_hold_one=True
)
GEMMA4 = Spelling(
    outside_layers={
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    in_layers={
        **GEMMA3.in_layers,
        **{f"ffn_{part}_exps": f"experts.{{expert}}.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
        **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in (1, 2)},
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.norm.weight",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "layer_output_scale": "layer_scalar$",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
)
PHI3 = Spelling(in_layers={"ffn_up": "mlp.gate_up_proj"})
LFM2 = Spelling(
    outside_layers={"token_embd_norm": "model.norm"},
    in_layers={f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
)
NEMOTRON_H = replace(LLAMA, in_layers={"attn_norm": "norm"}, attention="mixer", recurrent="mixer", mlp="mixer")
BERT = Spelling(
    outside_layers={
        "position_embd": "model.embed_positions",
        "token_types": "model.embed_types",
        "token_embd_norm": "model.embedding_norm",
        "cls": "model.pooler.dense",
        "cls.output": "classifier",
    },
    in_layers={"attn_output_norm": "attention_norm", "layer_output_norm": "mlp_norm"},
)
MODERN_BERT = Spelling(
    outside_layers={
        "token_embd_norm": "model.embedding_norm",
        "cls": "head.dense",
        "cls.norm": "head.norm",
        "cls.output": "classifier",
    },
    in_layers={
        "attn_norm": "attn_norm",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.Wo",
        "ffn_norm": "mlp_norm",
        "ffn_up": "mlp.gate_up_proj",
    },
    joins_qkv=True,
)
EMBEDDING_GEMMA = replace(GEMMA3, outside_layers={f"dense_{number}": f"{number}_Dense/linear" for number in (2, 3)})


def name_all(file: Metadata, spelling: Spelling) -> dict[str, Source | None]:
    outside, inside = {**_OUTSIDE_LAYERS, **spelling.outside_layers}, {**_IN_LAYERS, **spelling.in_layers}
    predictors = range(len(file.layers), file.get("block_count", Few))
    sources: dict[str, Source | None] = {}
    for tensor in file.header.tensors.values():
        if not (match := _NAME.fullmatch(tensor.name)):
            continue
        number, module, suffix = match.groups()
        if module in _IN_CONFIG or (number and int(number) in predictors):
            sources[tensor.name] = None  # Only a drafter reads a layer for multi-token prediction.
        if not number and module in outside:
            whole = _one_label(file, tensor) if outside[module] == "score" else Stored(tensor)
            sources[outside[module] + suffix] = _less_one(whole, module, spelling)
        elif number:
            for piece, expert, source in _pieces(file, spelling, int(number), module, tensor):
                if source is None:
                    sources[tensor.name] = None
                elif piece in inside:
                    name = inside[piece].format(**vars(spelling), expert=expert) + suffix
                    sources[f"model.layers.{number}.{name.partition('$')[0]}"] = _less_one(source, piece, spelling)
    return sources


def _pieces(
    file: Metadata, spelling: Spelling, layer: int, module: str, tensor: TensorInfo
) -> Iterator[tuple[str, int | None, Source | None]]:
    """What a layer's tensor holds: each piece's name in GGUF's terms, its expert, and its values if they are used."""
    if module.endswith("_exps"):
        if tensor.shape[0] != (count := file.get("expert_count", Few)) or len(tensor.shape) < 2:
            raise file.header.invalid(f"its tensor {tensor.name} is no stack of {count} experts")
        yield from ((module, expert, Stored(tensor, expert)) for expert in range(count))
    elif module == "ffn_down_exps.scale" and (down := file.tensor(layer, "ffn_down_exps.weight")):
        # Beside NVFP4 it is that type's own factor, into which the converter has multiplied the router's.
        yield module, None, _computed(Stored(tensor), np.ones_like) if down.type == "NVFP4" else Stored(tensor)
    elif match := _ONE_EXPERT.fullmatch(module):
        yield f"ffn_{match[1]}_exps", int(match[2]), Stored(tensor)
    elif module in ("attn_k_b", "attn_v_b"):
        is_needed = module == "attn_k_b" and not file.tensor(layer, "attn_kv_b.weight")
        yield "attn_kv_b", None, _joined_kv_b(file, layer, tensor) if is_needed else None
    else:
        outputs = tensor.shape[0]
        sizes = {module: outputs} if spelling.joins_qkv else _joined_sizes(file, layer, module, outputs)
        if min(sizes.values()) < 1:
            raise file.header.invalid(f"its tensor {tensor.name} has too few rows for the heads")
        for (piece, size), stop in zip(sizes.items(), accumulate(sizes.values()), strict=True):
            rows = range(stop - size, stop) if len(sizes) > 1 else None
            yield piece, None, _as_trained(_in_order(file, spelling, piece, Stored(tensor, rows=rows)), piece)


def _joined_sizes(file: Metadata, layer: int, module: str, rows: int) -> dict[str, int]:
    """The rows of each projection in a tensor, which may hold several."""
    if module == "ssm_beta_alpha":
        return {"ssm_beta": rows // 2, "ssm_alpha": rows - rows // 2}
    if module not in ("attn_qkv", "attn_qkv_gate"):
        return {module: rows}
    if not file.tensor(layer, "ssm_out.weight"):
        if file.get("attention.key_length_swa", Count, None):  # The layers differ in their heads.
            keys = (rows - file.header.tensor(f"blk.{layer}.attn_output.weight").shape[-1]) // 2
        else:
            keys = file.kv_heads * file.head_size
        return {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}
    keys = file.size("ssm.group_count") * file.size("ssm.state_size")
    gate = {"attn_gate": file.size("ssm.inner_size")} if module == "attn_qkv_gate" else {}
    return {"ssm_q": keys, "ssm_k": keys, "ssm_v": rows - 2 * keys - sum(gate.values()), **gate}


def _in_order(file: Metadata, spelling: Spelling, piece: str, stored: Stored) -> Stored:
    rows = stored.rows or range(stored.shape[0])
    if spelling.pairs_adjacent and piece in ("attn_q", "attn_k"):
        return halves_apart(file, stored, file.heads if piece == "attn_q" else file.kv_heads)
    if not spelling.value_heads_tiled or piece not in (*_BY_VALUE_HEAD, "ssm_conv1d", "ssm_out"):
        return stored
    key_heads, value_heads = file.size("ssm.group_count"), file.size("ssm.time_step_rank")
    tiles = 1, value_heads // key_heads, key_heads, -1
    if key_heads == value_heads:
        return stored
    if piece == "ssm_out":
        return replace(stored, columns=_swapped(file, stored, range(stored.shape[-1]), tiles))
    others = 2 * key_heads * file.size("ssm.state_size") if piece == "ssm_conv1d" else 0  # Queries and keys.
    return replace(stored, rows=[*rows[:others], *_swapped(file, stored, rows[others:], tiles)])


def halves_apart(file: Metadata, stored: Stored, heads: int) -> Stored:
    """For its RoPE, llama.cpp interleaves the two halves of each head in some families' queries and keys."""
    return replace(stored, rows=_swapped(file, stored, stored.rows or range(stored.shape[0]), (heads, -1, 2, 1)))


def _swapped(file: Metadata, stored: Stored, places: Sequence[int], shape: tuple[int, int, int, int]) -> list[int]:
    """Lays places out in a shape, and swaps its two middle axes."""
    if not places or 0 in shape or len(places) % math.prod(shape):
        raise file.header.invalid(f"its tensor {stored.tensor.name} does not divide into its heads")
    return list(np.reshape(places, shape).swapaxes(1, 2).ravel().tolist())


def _as_trained(stored: Stored, piece: str) -> Source:
    """A recurrent layer's rates are stored as -exp(A_log), and Mamba's norm with a row for each group."""
    if piece == "ssm_a":
        return _computed(stored, lambda rates: np.log(np.maximum(-rates, np.finfo(np.float32).tiny)))
    return _computed(stored, np.ravel) if piece == "ssm_norm" else stored


def _less_one(source: Source, module: str, spelling: Spelling) -> Source:
    if spelling.norms_hold_one and module.endswith("norm") and module != "ssm_norm" and isinstance(source, Stored):
        return _computed(source, lambda weight: weight - 1)
    return source


def _computed(stored: Stored, function: Callable[[Floats], Floats]) -> Computed:
    """A vector that follows from a stored one."""
    rows = slice(None) if stored.rows is None else list(stored.rows)
    return Computed([stored.tensor], (math.prod(stored.shape),), lambda values: function(values[rows]))


def _joined_kv_b(file: Metadata, layer: int, keys: TensorInfo) -> Computed:
    """Newer files split MLA's kv_b_proj into each head's keys, transposed, and its values."""
    values = file.header.tensor(f"blk.{layer}.attn_v_b.weight")
    if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise file.header.invalid(f"its tensors {keys.name} and {values.name} do not fit together")
    heads, latent_size, key_size = keys.shape
    shape = heads * (key_size + values.shape[1]), latent_size
    return Computed([keys, values], shape, lambda k, v: np.concatenate([k.swapaxes(1, 2), v], 1))


def _one_label(file: Metadata, head: TensorInfo) -> Computed:
    """Qwen3-Reranker has the head's rows for yes and no. The softmax of two is the sigmoid of their difference."""
    if file.get("classifier.output_labels", list[str], []) != ["yes", "no"] or head.shape[:-1] != (2,):
        raise file.header.invalid(f"its {head.name} does not have the labels yes and no, as a decoder's must")
    return Computed([head], head.shape[1:], lambda rows: rows[0] - rows[1])
