"""Each GGUF architecture's config.json, and the model's name for each of its tensors.

metadata        Reads an architecture's keys, and knows which were not read.
common_keys     The parts of a config that many decoders share.
decoders        The config of each language model, but for those in `gemma` and `mixtures`.
pooling         The config of an encoder, and the way that any model pools.
tensors         The names of their tensors, with the converter's changes undone.
projectors      Reads a vision encoder from its mmproj file.
projector_types The config and the tensors of each vision encoder.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nybble.checkpoint.gguf.families import decoders, gemma, mixtures, pooling, projector_types, projectors, tensors
from nybble.checkpoint.gguf.families.metadata import Config, Metadata
from nybble.checkpoint.gguf.families.projectors import ProjectorType
from nybble.checkpoint.gguf.families.tensors import Spelling
from nybble.checkpoint.gguf.header import Header
from nybble.checkpoint.gguf.stored import ReadFloats, Source
from nybble.core.errors import StartupError


@dataclass(frozen=True)
class GgufArchitecture:
    config: Callable[[Metadata, ReadFloats], Config]
    spelling: Spelling = tensors.PLAIN
    projectors: tuple[ProjectorType, ...] = ()


ARCHITECTURES = {
    "llama": GgufArchitecture(decoders.llama, tensors.LLAMA, (projector_types.IDEFICS3, projector_types.PIXTRAL)),
    "mistral3": GgufArchitecture(decoders.mistral3, tensors.LLAMA, (projector_types.PIXTRAL,)),
    "qwen2": GgufArchitecture(decoders.qwen2),
    "qwen2moe": GgufArchitecture(decoders.qwen2_moe, tensors.QWEN2_MOE),
    "qwen2vl": GgufArchitecture(decoders.qwen2, projectors=(projector_types.QWEN2_VL, projector_types.QWEN2_5_VL)),
    "qwen3": GgufArchitecture(decoders.qwen3),
    "qwen3moe": GgufArchitecture(decoders.qwen3_moe),
    "qwen3vl": GgufArchitecture(decoders.qwen3, projectors=(projector_types.QWEN3_VL,)),
    "qwen3vlmoe": GgufArchitecture(decoders.qwen3_moe, projectors=(projector_types.QWEN3_VL,)),
    "qwen3next": GgufArchitecture(decoders.qwen3_next, tensors.QWEN3_NEXT),
    "qwen35": GgufArchitecture(decoders.qwen3_5, tensors.QWEN3_5, (projector_types.QWEN3_VL,)),
    "qwen35moe": GgufArchitecture(decoders.qwen3_5_moe, tensors.QWEN3_5, (projector_types.QWEN3_VL,)),
    "gemma2": GgufArchitecture(gemma.gemma2, tensors.GEMMA3),
    "gemma3": GgufArchitecture(gemma.gemma3, tensors.GEMMA3, (projector_types.GEMMA3,)),
    "gemma4": GgufArchitecture(gemma.gemma4, tensors.GEMMA4, (projector_types.GEMMA4, projector_types.GEMMA4_UNIFIED)),
    "phi3": GgufArchitecture(decoders.phi3, tensors.PHI3),
    "deepseek2": GgufArchitecture(decoders.deepseek),
    "deepseek32": GgufArchitecture(decoders.deepseek_v32),
    "glm-dsa": GgufArchitecture(decoders.glm_dsa),
    "gpt-oss": GgufArchitecture(mixtures.gpt_oss, tensors.POST_ATTENTION),
    "glm4moe": GgufArchitecture(mixtures.glm4_moe, tensors.POST_ATTENTION),
    "minimax-m2": GgufArchitecture(mixtures.minimax_m2),
    "granite": GgufArchitecture(decoders.granite, tensors.LLAMA),
    "granitemoe": GgufArchitecture(decoders.granite, tensors.LLAMA),
    "granitehybrid": GgufArchitecture(decoders.granite, tensors.LLAMA),
    "lfm2": GgufArchitecture(decoders.lfm2, tensors.LFM2),
    "lfm2moe": GgufArchitecture(decoders.lfm2_moe, tensors.LFM2),
    "nemotron_h": GgufArchitecture(decoders.nemotron_h, tensors.NEMOTRON_H),
    "nemotron_h_moe": GgufArchitecture(decoders.nemotron_h, tensors.NEMOTRON_H),
    "bert": GgufArchitecture(pooling.bert, tensors.BERT),
    "modern-bert": GgufArchitecture(pooling.modern_bert, tensors.MODERN_BERT),
    "gemma-embedding": GgufArchitecture(pooling.embedding_gemma, tensors.EMBEDDING_GEMMA),
}


def takes_projector(model: Header) -> bool:
    """Whether it may be a vision model. SmolVLM and Mistral Small 3 are Llamas, so only a vocabulary shows that."""
    if model.architecture == "llama":
        tokens = model.get("tokenizer.ggml.tokens", list, [])
        return "<fake_token_around_image>" in tokens or "[IMG_BREAK]" in tokens
    return bool(_architecture(model).projectors)


def config_files(model: Header, projector: Header | None, read: ReadFloats) -> dict[str, Any]:
    """The content of config.json, and of any other JSON files that describe the model, by their paths."""
    architecture, metadata = _architecture(model), Metadata(model)
    config = architecture.config(metadata, read) | {"dtype": _float_type(model)}
    files = pooling.with_pooler(config, metadata)
    unread = metadata.unread()
    if projector:
        tower = projectors.metadata_of(projector)
        files |= projectors.with_vision(files["config.json"], model, tower, architecture.projectors)
        unread |= tower.unread()
    # The model refuses these by name, unless --hf-overrides removes them.
    files["config.json"] |= {"gguf_metadata": unread} if unread else {}
    return files


def name_tensors(model: Header, projector: Header | None) -> dict[str, Source | None]:
    """Each tensor under the model's own name for it. One that is left out is refused as surplus.

    A tensor that the model has no use for is given under its name in the file, as None.
    """
    architecture = _architecture(model)
    sources = tensors.name_all(Metadata(model), architecture.spelling)
    return sources | (projectors.name_all(projector, architecture.projectors) if projector else {})


def _architecture(model: Header) -> GgufArchitecture:
    if model.architecture not in ARCHITECTURES:
        raise StartupError(
            f"{model.name} has the architecture {model.architecture!r:.80}, which is not supported. "
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model.architecture]


def _float_type(model: Header) -> str:
    """The type that most of the file is in. Quantized models were nearly all trained in bfloat16."""
    sizes = Counter[str]()
    for tensor in model.tensors.values():
        sizes[tensor.type] += tensor.size
    return {"F32": "float32", "F16": "float16"}.get(max(sizes, key=sizes.__getitem__), "bfloat16")
