"""Embedding models and rerankers: an encoder's config, and the sentence-transformers files that say how to pool."""

import math
from typing import Any, Literal

from nybble.checkpoint.gguf.families.gemma import gemma3
from nybble.checkpoint.gguf.families.metadata import Config, Count, Metadata, family, given
from nybble.checkpoint.gguf.stored import ReadFloats
from nybble.core.errors import StartupError

_METHODS = {1: "mean", 2: "cls", 3: "lasttoken"}  # By pooling_type. 0 is none, and 4 is a reranker's.


def bert(file: Metadata, read: ReadFloats) -> Config:
    """Also RoBERTa and XLM-RoBERTa. The converter drops the positions that they skip, so they count as BERT does."""
    header = file.header
    if "cls.output.weight" in header.tensors and "cls.weight" not in header.tensors:
        raise StartupError(
            f"{header.name} lacks cls.weight, the first layer of its classifier, which llama.cpp's converter drops "
            "from a BERT. Its scores would not be the model's. Serve the model from its safetensors."
        )
    own = {
        "layer_norm_eps": file.get("attention.layer_norm_epsilon", float),
        "type_vocab_size": math.prod(header.tensor("token_types.weight").shape) // file.width,
    }
    return _encoder(file) | own | family("bert", "BertModel")


def modern_bert(file: Metadata, read: ReadFloats) -> Config:
    """Absent keys mean what they do to llama.cpp. Converters have put the one epsilon under either name."""
    epsilon = file.get("attention.layer_norm_rms_epsilon", float, None)
    window = file.get("attention.sliding_window", int, 0)
    file.allow("rope.scaling.type", "none")
    own = {
        "norm_eps": file.get("attention.layer_norm_epsilon", float, epsilon),
        "hidden_activation": file.get("hidden_activation", str, None),
        "local_attention": window or None,
        "global_attn_every_n_layers": file.get("attention.sliding_window_pattern", Count, 3) if window else 1,
        "global_rope_theta": file.get("rope.freq_base", float, 1e4),
        "local_rope_theta": file.get("rope.freq_base_swa", float, 1e4),
        "classifier_pooling": _METHODS[file.get("classifier.pooling_type", Literal[1, 2], 1)],
        "classifier_activation": file.get("classifier.activation", str, None),
        "classifier_bias": "cls.bias" in file.header.tensors,
        "norm_bias": "output_norm.bias" in file.header.tensors,
        "attention_bias": file.has("attn_qkv.bias"),
        "mlp_bias": file.has("ffn_up.bias"),
    }
    return _encoder(file) | given(own) | family("modernbert", "ModernBertModel")


def embedding_gemma(file: Metadata, read: ReadFloats) -> Config:
    return gemma3(file, read) | {"use_bidirectional_attention": True} | family("gemma3_text", "Gemma3TextModel")


def _encoder(file: Metadata) -> Config:
    file.allow("attention.key_length", file.width // file.heads)
    file.allow("attention.head_count_kv", file.heads)
    config = {
        "vocab_size": file.header.tensor("token_embd.weight").shape[0],
        "hidden_size": file.width,
        "intermediate_size": file.inputs_of("ffn_down"),
        "num_hidden_layers": len(file.layers),
        "num_attention_heads": file.heads,
        "max_position_embeddings": file.size("context_length"),
    }
    return given(config)


def with_pooler(config: Config, file: Metadata) -> dict[str, Any]:
    """The model's files. No GGUF says whether its embeddings are normalized, and llama.cpp's server does that."""
    method = _METHODS.get(file.get("pooling_type", Literal[0, 1, 2, 3, 4], 0))
    labels = file.get("classifier.output_labels", list[str], [])
    if head := file.header.tensors.get("cls.output.weight"):
        file.allow("classifier.activation", "tanh")
        if config["model_type"] in ("bert", "modernbert"):
            count = math.prod(head.shape) // file.width
            config |= {"id2label": dict(enumerate(labels))} if labels else {"num_labels": count}
        else:
            config |= {"num_labels": 1}  # Qwen3-Reranker's two rows become one.
        return {"config.json": config | {"architectures": [f"{config['model_type']}ForSequenceClassification"]}}
    if not method:
        return {"config.json": config}
    modules = {"1_Pooling": {"pooling_mode": method}} | _dense_modules(file)
    paths = {"": "Transformer"} | {path: path.partition("_")[2] for path in (*modules, "4_Normalize")}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for path, kind in paths.items()]
    configs = {f"{path}/config.json": each for path, each in modules.items()}
    return {"config.json": config, "modules.json": listed} | configs


def _dense_modules(file: Metadata) -> dict[str, Config]:
    """The linear layers after EmbeddingGemma's pooling, if the converter was asked to keep them."""
    modules = {}
    for number in 2, 3:
        if weight := file.header.tensors.get(f"dense_{number}.weight"):
            file.allow(f"dense_{number}_feat_in")
            file.allow(f"dense_{number}_feat_out")
            sizes = {"in_features": weight.shape[-1], "out_features": weight.shape[0]}
            modules[f"{number}_Dense"] = sizes | {"bias": False, "activation_function": "torch.nn.Identity"}
    return modules
