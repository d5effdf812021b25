"""Which family a config.json describes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from nybble.core.config_sections import refuse_unapplied
from nybble.core.errors import StartupError
from nybble.core.multimodal import MediaKind
from nybble.models.base import Model, Task
from nybble.models.bert import Bert, BertConfig, Roberta, RobertaConfig, XlmRobertaConfig
from nybble.models.bidirectional import make_bidirectional
from nybble.models.config import ModelConfig
from nybble.models.decoder import LanguageModel
from nybble.models.deepseek import Deepseek, DeepseekV2Config, DeepseekV3Config, Glm4MoeLiteConfig
from nybble.models.deepseek_v32 import DeepseekV32Config, GlmMoeDsaConfig, SparseDeepseek
from nybble.models.gemma2 import Gemma2, Gemma2Config
from nybble.models.gemma3 import Gemma3, Gemma3Config
from nybble.models.gemma4 import Gemma4
from nybble.models.gemma4_config import Gemma4Config, Gemma4UnifiedConfig
from nybble.models.glm4_moe import Glm4Moe, Glm4MoeConfig
from nybble.models.gpt_oss import GptOss, GptOssConfig
from nybble.models.granite import Granite, GraniteConfig
from nybble.models.granite_hybrid import GraniteHybrid, GraniteHybridConfig
from nybble.models.granite_moe import GraniteMoe, GraniteMoeConfig
from nybble.models.kimi_k25 import KimiK25, KimiK25Config
from nybble.models.lfm2 import Lfm2, Lfm2Config
from nybble.models.lfm2_moe import Lfm2Moe, Lfm2MoeConfig
from nybble.models.llama import Llama, LlamaConfig
from nybble.models.minimax_m2 import MiniMaxM2, MiniMaxM2Config
from nybble.models.ministral3 import Ministral3, Ministral3Config, Mistral3, Mistral3Config
from nybble.models.mistral import Mistral, MistralConfig
from nybble.models.mixtral import Mixtral, MixtralConfig
from nybble.models.modernbert import ModernBert, ModernBertConfig
from nybble.models.mpnet import Mpnet, MpnetConfig
from nybble.models.nemotron_h import NemotronH, NemotronHConfig
from nybble.models.phi3 import Phi3, Phi3Config
from nybble.models.qwen2 import Qwen2, Qwen2Config
from nybble.models.qwen2_5_vl import Qwen25VL, Qwen25VLConfig
from nybble.models.qwen2_moe import Qwen2Moe, Qwen2MoeConfig
from nybble.models.qwen2_vl import Qwen2VL, Qwen2VLConfig
from nybble.models.qwen3 import Qwen3, Qwen3Config
from nybble.models.qwen3_5 import Qwen35, Qwen35Config
from nybble.models.qwen3_5_moe import Qwen35Moe, Qwen35MoeConfig
from nybble.models.qwen3_moe import Qwen3Moe, Qwen3MoeConfig
from nybble.models.qwen3_next import Qwen3Next, Qwen3NextConfig
from nybble.models.qwen3_vl import Qwen3VL, Qwen3VLConfig
from nybble.models.qwen3_vl_moe import Qwen3VLMoe, Qwen3VLMoeConfig
from nybble.models.smolvlm import SmolVLM, SmolVLMConfig

_UNKNOWN_CHOICE = re.compile(r"Invalid enum value (.+) - at `\$\.(.+)`")


def _plain(name: str) -> str:
    """A name without its case or underscores, in which classes and model types differ."""
    return name.lower().replace("_", "")


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    config: type[ModelConfig]
    build: Callable[[Any], Model]

    @property
    def tasks(self) -> dict[str, Task]:
        """Each name that a config may give it, in its plain form, and what such a checkpoint was saved to do."""
        stem, _, head = self.architecture.removesuffix("Model").partition("For")
        usual: Task = "generate" if head else "embed"
        tasks: dict[str, Task] = {}
        for each in stem, self.model_type:
            tasks |= {f"{each}Model": "embed", f"{each}ForSequenceClassification": "classify"}
        if usual == "embed":
            tasks |= {f"{stem}ForMaskedLM": usual, f"{stem}ForPreTraining": usual}
        tasks |= {self.architecture: usual, self.model_type: usual}
        return {_plain(name): task for name, task in tasks.items()}


FAMILIES = (
    Family("llama", "LlamaForCausalLM", LlamaConfig, Llama),
    Family("mistral", "MistralForCausalLM", MistralConfig, Mistral),
    Family("ministral3", "Ministral3ForCausalLM", Ministral3Config, Ministral3),
    Family("mistral3", "Mistral3ForConditionalGeneration", Mistral3Config, Mistral3),
    Family("qwen2", "Qwen2ForCausalLM", Qwen2Config, Qwen2),
    Family("qwen3", "Qwen3ForCausalLM", Qwen3Config, Qwen3),
    Family("gemma2", "Gemma2ForCausalLM", Gemma2Config, Gemma2),
    Family("gemma3_text", "Gemma3ForCausalLM", Gemma3Config, Gemma3),
    Family("gemma3", "Gemma3ForConditionalGeneration", Gemma3Config, Gemma3),
    Family("gemma4_text", "Gemma4ForCausalLM", Gemma4Config, Gemma4),
    Family("gemma4", "Gemma4ForConditionalGeneration", Gemma4Config, Gemma4),
    Family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", Gemma4UnifiedConfig, Gemma4),
    Family("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", Gemma4UnifiedConfig, Gemma4),
    Family("phi3", "Phi3ForCausalLM", Phi3Config, Phi3),
    Family("mixtral", "MixtralForCausalLM", MixtralConfig, Mixtral),
    Family("gpt_oss", "GptOssForCausalLM", GptOssConfig, GptOss),
    Family("glm4_moe", "Glm4MoeForCausalLM", Glm4MoeConfig, Glm4Moe),
    Family("minimax_m2", "MiniMaxM2ForCausalLM", MiniMaxM2Config, MiniMaxM2),
    Family("granite", "GraniteForCausalLM", GraniteConfig, Granite),
    Family("granitemoe", "GraniteMoeForCausalLM", GraniteMoeConfig, GraniteMoe),
    Family("qwen2_moe", "Qwen2MoeForCausalLM", Qwen2MoeConfig, Qwen2Moe),
    Family("qwen3_moe", "Qwen3MoeForCausalLM", Qwen3MoeConfig, Qwen3Moe),
    Family("deepseek_v2", "DeepseekV2ForCausalLM", DeepseekV2Config, Deepseek),
    Family("deepseek_v3", "DeepseekV3ForCausalLM", DeepseekV3Config, Deepseek),
    Family("glm4_moe_lite", "Glm4MoeLiteForCausalLM", Glm4MoeLiteConfig, Deepseek),
    Family("kimi_k25", "KimiK25ForConditionalGeneration", KimiK25Config, KimiK25),
    Family("deepseek_v32", "DeepseekV32ForCausalLM", DeepseekV32Config, SparseDeepseek),
    Family("glm_moe_dsa", "GlmMoeDsaForCausalLM", GlmMoeDsaConfig, SparseDeepseek),
    Family("lfm2", "Lfm2ForCausalLM", Lfm2Config, Lfm2),
    Family("lfm2_moe", "Lfm2MoeForCausalLM", Lfm2MoeConfig, Lfm2Moe),
    Family("granitemoehybrid", "GraniteMoeHybridForCausalLM", GraniteHybridConfig, GraniteHybrid),
    Family("nemotron_h", "NemotronHForCausalLM", NemotronHConfig, NemotronH),
    Family("qwen2_vl", "Qwen2VLForConditionalGeneration", Qwen2VLConfig, Qwen2VL),
    Family("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", Qwen25VLConfig, Qwen25VL),
    Family("qwen3_vl", "Qwen3VLForConditionalGeneration", Qwen3VLConfig, Qwen3VL),
    Family("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", Qwen3VLMoeConfig, Qwen3VLMoe),
    Family("qwen3_5", "Qwen3_5ForConditionalGeneration", Qwen35Config, Qwen35),
    Family("qwen3_5_text", "Qwen3_5ForCausalLM", Qwen35Config, Qwen35),
    Family("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", Qwen35MoeConfig, Qwen35Moe),
    Family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", Qwen35MoeConfig, Qwen35Moe),
    Family("qwen3_next", "Qwen3NextForCausalLM", Qwen3NextConfig, Qwen3Next),
    Family("idefics3", "Idefics3ForConditionalGeneration", SmolVLMConfig, SmolVLM),
    Family("smolvlm", "SmolVLMForConditionalGeneration", SmolVLMConfig, SmolVLM),
)
ENCODERS = (
    Family("bert", "BertModel", BertConfig, Bert),
    Family("roberta", "RobertaModel", RobertaConfig, Roberta),
    Family("xlm-roberta", "XLMRobertaModel", XlmRobertaConfig, Roberta),
    Family("mpnet", "MPNetModel", MpnetConfig, Mpnet),
    Family("modernbert", "ModernBertModel", ModernBertConfig, ModernBert),
)

# Published names that mean a family's arithmetic exactly.
_OTHER_MODEL_TYPES = {"kimi_k2": "deepseek_v3", "joyai_llm_flash": "deepseek_v3", "ministral": "mistral"}


class _Identity(msgspec.Struct):
    architectures: list[str] | None = None
    model_type: str | None = None


def build_model(config: dict[str, Any], is_wanted: Callable[[MediaKind], object] = lambda kind: True) -> Model:
    """The whole model as shapes, with no weights. It has a vision encoder only if images or video are wanted."""
    try:
        family, task = _find_family(msgspec.convert(config, _Identity))
        model = family.build(msgspec.convert(config, family.config))
    except msgspec.ValidationError as error:
        if unknown := _UNKNOWN_CHOICE.fullmatch(str(error)):  # Patching it would run another model than the weights'.
            raise StartupError(
                f"config.json has {unknown[1]} in {unknown[2]}, which Nybble does not support. Use another checkpoint."
            ) from None
        raise StartupError(
            f"config.json is not usable: {error}. Correct the file, or patch it with --hf-overrides."
        ) from None
    model.stored_task = task
    refuse_unapplied(model.config.unapplied(config), "config.json")
    if isinstance(model, LanguageModel) and model.config.is_bidirectional:
        make_bidirectional(model)
    if model.visual and not any(map(is_wanted, model.visual.spec.placeholders)):
        model.drop_vision_encoder()
    return model


def is_native(config: dict[str, Any]) -> bool:
    """Whether a config is a native family's, or is so malformed that `build_model` should say why."""
    try:
        _find_family(msgspec.convert(config, _Identity))
    except StartupError:
        return False
    except msgspec.ValidationError:
        pass
    return True


def _find_family(identity: _Identity) -> tuple[Family, Task]:
    """The family, which the model type decides as in transformers, and the task, which the architecture names."""
    named, task = _find_architecture(identity)
    model_type = (identity.model_type or named.model_type).lower()
    if _OTHER_MODEL_TYPES.get(model_type, model_type) in (named.model_type, f"{named.model_type}_text"):
        return named, task
    for family in FAMILIES if named in FAMILIES else ENCODERS:
        if family.model_type == model_type:
            return family, task
    raise StartupError(
        f"config.json names the architecture of {named.model_type!r}, but its model_type is {identity.model_type!r}, "
        "which may compute otherwise. Use another checkpoint, or if you know that the two are the same, add "
        f"""--hf-overrides '{{"model_type": "{named.model_type}"}}'."""
    )


def _find_architecture(identity: _Identity) -> tuple[Family, Task]:
    names = identity.architectures or [identity.model_type or ""]
    for name in names:
        for family in *FAMILIES, *ENCODERS:
            if task := family.tasks.get(_plain(name)):
                return family, task
    found = f"the architecture {names[0]!r}, which Nybble does not run" if names[0] else "no architecture"
    supported = ", ".join(family.architecture for family in (*FAMILIES, *ENCODERS))
    raise StartupError(
        f"config.json names {found}. Use a decoder that docs/architectures.md lists, without "
        f"--model-impl native, or one of these, or its ForSequenceClassification: {supported}."
    )
