"""Embedding models and rerankers: an encoder's config, and the sentence-transformers files that say how to pool."""

import math
from typing import Any, Literal

from nybble.checkpoint.gguf.families.metadata import Config, Metadata, family, given
from nybble.checkpoint.gguf.stored import ReadFloats
from nybble.core.errors import StartupError

_METHODS = {1: "mean", 2: "cls", 3: "lasttoken"}  # By pooling_type. 0 is none, and 4 is a reranker's.
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def bert(file: Metadata, read: ReadFloats) -> Config:
    """Also RoBERTa and XLM-RoBERTa. The converter drops the positions that they skip, so they count as BERT does."""
    header = file.header
    if "cls.output.weight" in header.tensors and "cls.weight" not in header.tensors:
        raise StartupError(
            f"{header.name} lacks cls.weight, the first layer of its classifier, which llama.cpp's converter drops "
            "from a BERT. Its scores would not be the model's. Serve the model from its safetensors."
        )
    file.allow("attention.key_length", file.width // file.heads)
    file.allow("attention.head_count_kv", file.heads)
    config = {
        "vocab_size": header.tensor("token_embd.weight").shape[0],
        "hidden_size": file.width,
        "intermediate_size": file.inputs_of("ffn_down"),
        "num_hidden_layers": len(file.layers),
        "num_attention_heads": file.heads,
        "layer_norm_eps": file.get("attention.layer_norm_epsilon", float),
        "max_position_embeddings": file.size("context_length"),
        "type_vocab_size": math.prod(header.tensor("token_types.weight").shape) // file.width,
    }
    return given(config) | family("bert", "BertModel")


def with_pooler(config: Config, file: Metadata) -> dict[str, Any]:
    """The model's files. No GGUF says whether its embeddings are normalized, and llama.cpp's server does that."""
    method = _METHODS.get(file.get("pooling_type", Literal[0, 1, 2, 3, 4], 0))
    labels = file.get("classifier.output_labels", list[str], [])
    if head := file.header.tensors.get("cls.output.weight"):
        file.allow("classifier.activation", "tanh")
        if config["model_type"] == "bert":
            count = math.prod(head.shape) // file.width
            config |= {"id2label": dict(enumerate(labels))} if labels else {"num_labels": count}
        else:
            config |= {"num_labels": 1}  # Qwen3-Reranker's two rows become one.
        return {"config.json": config | {"architectures": [f"{config['model_type']}ForSequenceClassification"]}}
    if not method:
        return {"config.json": config}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in _MODULES.items()]
    return {"config.json": config, "modules.json": modules, "1_Pooling/config.json": {"pooling_mode": method}}
