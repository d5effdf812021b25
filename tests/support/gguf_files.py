"""Writes GGUF files with the `gguf` package: random blocks of any type, and a tiny Qwen3 made of them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, GGUFWriter, quants
from transformers import Qwen3Config, Qwen3ForCausalLM

from tests.support.tiny_tokenizer import CHAT_TEMPLATE, write_tokenizer

WIDTH, MLP_WIDTH, VOCABULARY, HEADS, KV_HEADS, HEAD_SIZE = 256, 512, 400, 4, 2, 64
# Each module's name in a GGUF and in transformers, its shape, and its type. The types differ, as in real files.
OUTER = [("token_embd", "embed_tokens", (VOCABULARY, WIDTH), "Q6_K"), ("output_norm", "norm", (WIDTH,), "F32")]
LAYER = [
    ("attn_norm", "input_layernorm", (WIDTH,), "F32"),
    ("attn_q", "self_attn.q_proj", (HEADS * HEAD_SIZE, WIDTH), "Q4_K"),
    ("attn_k", "self_attn.k_proj", (KV_HEADS * HEAD_SIZE, WIDTH), "Q4_K"),
    ("attn_v", "self_attn.v_proj", (KV_HEADS * HEAD_SIZE, WIDTH), "Q8_0"),
    ("attn_output", "self_attn.o_proj", (WIDTH, HEADS * HEAD_SIZE), "Q5_K"),
    ("attn_q_norm", "self_attn.q_norm", (HEAD_SIZE,), "F32"),
    ("attn_k_norm", "self_attn.k_norm", (HEAD_SIZE,), "F32"),
    ("ffn_norm", "post_attention_layernorm", (WIDTH,), "F32"),
    ("ffn_gate", "mlp.gate_proj", (MLP_WIDTH, WIDTH), "IQ4_XS"),
    ("ffn_up", "mlp.up_proj", (MLP_WIDTH, WIDTH), "IQ3_S"),
    ("ffn_down", "mlp.down_proj", (WIDTH, MLP_WIDTH), "Q3_K"),
]
MODULES = OUTER + [(f"blk.0.{stored}", f"layers.0.{own}", *rest) for stored, own, *rest in LAYER]


def dequantized(kind, content):
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.array(quants.dequantize(content, GGMLQuantizationType[kind]), np.float32))


def random_blocks(kind, shape, seed=0, *, largest=(0, 1e30)):
    """A tensor's bytes. They are random, but only blocks whose largest value lies within `largest` are kept."""
    generator, (values, size) = np.random.default_rng(seed), GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = generator.integers(256, size=(4096, size), dtype=np.uint8)
    peaks = dequantized(kind, blocks).abs().amax(1).numpy()
    blocks = blocks[(largest[0] <= peaks) & (peaks < largest[1])]
    return blocks[generator.integers(len(blocks), size=np.prod(shape) // values)].reshape(*shape[:-1], -1)


@dataclass(frozen=True)
class Contents:
    metadata: dict
    tensors: dict = field(default_factory=dict)  # Each one's type and bytes.

    def changed(self, metadata=None, tensors=None):
        """A value of None removes an entry."""
        merged = self.metadata | (metadata or {}), self.tensors | (tensors or {})
        return Contents(*({key: value for key, value in each.items() if value is not None} for each in merged))

    def write(self, path, **options):
        """With `split_max_tensors`, the parts are named after `path`."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        writer = GGUFWriter(path, self.metadata["general.architecture"], **options)
        for key, value in self.metadata.items():
            if key != "general.architecture":
                is_count = type(value) is int and value >= 0  # llama.cpp takes those only as unsigned.
                writer.add_key_value(key, value, GGUFValueType.UINT32 if is_count else GGUFValueType.get_type(value))
        for name, (kind, content) in self.tensors.items():
            writer.add_tensor(name, content, raw_dtype=GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def read_contents(path):
    reader = GGUFReader(path)
    metadata = {key: each.contents() for key, each in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {each.name: (each.tensor_type.name, np.array(each.data).view(np.uint8)) for each in reader.tensors}
    return Contents(metadata, tensors)


def tiny_qwen3(scratch, every_type=None):
    """Returns a GGUF's contents, and the float32 model that holds exactly its dequantized weights."""
    write_tokenizer(scratch, VOCABULARY)
    tokenizer = json.loads((scratch / "tokenizer.json").read_text())
    special = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    known = {id: token for token, id in tokenizer["model"]["vocab"].items()} | special
    metadata = {
        "general.architecture": "qwen3",
        "general.name": "Tiny",
        "qwen3.block_count": 1,
        "qwen3.context_length": 256,
        "qwen3.embedding_length": WIDTH,
        "qwen3.feed_forward_length": MLP_WIDTH,
        "qwen3.attention.head_count": HEADS,
        "qwen3.attention.head_count_kv": KV_HEADS,
        "qwen3.attention.key_length": HEAD_SIZE,
        "qwen3.attention.value_length": HEAD_SIZE,
        "qwen3.attention.layer_norm_rms_epsilon": 1e-6,
        "qwen3.rope.freq_base": 10000.0,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [known.get(id, f"[PAD{id}]") for id in range(VOCABULARY)],
        "tokenizer.ggml.token_type": [3 if id in special else 1 if id in known else 5 for id in range(VOCABULARY)],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": next(id for id, token in special.items() if token == "<|im_end|>"),
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
    config = Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=MLP_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_SIZE,
        max_position_embeddings=256,
        tie_word_embeddings=True,
    )
    model, contents = Qwen3ForCausalLM(config).eval().requires_grad_(False), Contents(metadata)
    for seed, (stored, own, shape, kind) in enumerate(MODULES):
        kind, sizes = (every_type or kind, (0.05, 0.3)) if len(shape) > 1 else (kind, (0.5, 1.5))
        content = random_blocks(kind, shape, seed, largest=sizes)
        contents.tensors[f"{stored}.weight"] = kind, content
        model.model.get_submodule(own).weight.copy_(dequantized(kind, content))
    return contents, model
