"""What PEFT's adapter_config.json says of each module, and the refusal of every variant that is not plain LoRA."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, ValidationError, convert

from nybble.checkpoint.config import read_json
from nybble.core.errors import StartupError

CONFIG_FILE = "adapter_config.json"
MERGE = "Merge it into the model with PEFT's merge_and_unload(), and serve the result"

Rank = Annotated[int, Meta(ge=1)]
Modules = str | list[str] | None  # A pattern for the whole name, or its possible endings.
Value = TypeVar("Value")

# These describe the adapter or its training. PEFT too turns fan_in_fan_out off for a linear layer. The last line is
# from Axolotl and ms-swift.
_HARMLESS = """auto_mapping task_type inference_mode runtime_config lora_dropout fan_in_fan_out layers_pattern
megatron_config megatron_core qalora_group_size ensure_weight_tying merge_weights
astra_config corda_config eva_config loftq_config lora_ga_config monteclora_config velora_config
mora_type nvfp4_merge_aware lora_dtype lorap_lr_ratio lorap_emb_lr"""
# A trainer's notes to itself, as unsloth_training_method, and a library's version. PEFT loads adapters without them.
_NOTE = re.compile(r"(unsloth|axolotl|llama_?factory|trl)_\w+|\w+_version|_name_or_path|_commit_hash")
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "lora_bias": "biases",
    "modules_to_save": "whole modules",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "updates of experts or other bare parameters",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "use_mora": "MoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# The others, such as PiSSA, take what they start from out of the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftConfig(Struct, frozen=True, kw_only=True):
    peft_type: str = "LORA"
    base_model_name_or_path: str = ""
    revision: str | None = None  # Of that model.
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: Modules = None
    exclude_modules: Modules = None
    layers_to_transform: int | list[int] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True

    def __post_init__(self) -> None:
        given = self.target_modules, self.exclude_modules
        for pattern in *self.rank_pattern, *self.alpha_pattern, *(each for each in given if isinstance(each, str)):
            try:
                re.compile(f"({pattern})")
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str, layer: int) -> bool:
        if self.exclude_modules and _names(self.exclude_modules, module):
            return False
        if self.target_modules is None or self.target_modules == "all-linear":
            return True
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        is_listed = isinstance(self.target_modules, list) and module in self.target_modules  # In full, in any layer.
        return is_listed or (_names(self.target_modules, module) and layer in (layers or [layer]))


def read_peft_config(folder: Path) -> PeftConfig:
    path = folder / CONFIG_FILE
    if not path.is_file():
        nearby = sorted(folder.glob(f"*/{CONFIG_FILE}"))
        remedy = f"Did you mean {nearby[0].parent}?" if nearby else "Give a folder that PEFT's save_pretrained() wrote."
        raise StartupError(f"{folder} has no {CONFIG_FILE}. {remedy}")
    values = {key: value for key, value in read_json(path).items() if value is not None}
    _refuse_variants(values)
    try:
        return convert(values, PeftConfig)
    except ValidationError as error:
        raise StartupError(f"{path} is invalid: {error}. Correct it, or save the adapter again.") from None


def _refuse_variants(values: Mapping[str, Any]) -> None:
    """A key that is new to us may change the answers, so it is refused too, unless it is turned off."""
    if (kind := values.get("peft_type", "LORA")) != "LORA":
        raise StartupError(f"Its peft_type is {kind}, and only LORA is supported. {MERGE}.")
    if (bias := values.get("bias", "none")) != "none":
        raise StartupError(f"It has trained biases (bias is {bias!r}), which are not supported. {MERGE}.")
    if (start := values.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise StartupError(
            f"Its init_lora_weights is {start!r}, so it was trained on changed base weights. Save it with PEFT's "
            "path_initial_model_for_weight_conversion; or if this model has those weights, set the key to true."
        )
    for key, value in values.items():
        if value and key in _VARIANTS:
            raise StartupError(f"It needs {_VARIANTS[key]} ({key} in {CONFIG_FILE}), which is not supported. {MERGE}.")
        if value and key not in (*PeftConfig.__struct_fields__, *_HARMLESS.split()) and not _NOTE.fullmatch(key):
            raise StartupError(
                f"Its {CONFIG_FILE} sets {key}, which is not supported. {MERGE}; or if the key only concerns training, "
                "delete it."
            )


def _by_pattern(patterns: Mapping[str, Value], module: str, default: Value) -> Value:
    """As in PEFT, the first pattern that matches the end of the name wins."""
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def _names(modules: str | list[str], module: str) -> bool:
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return f".{module}".endswith(tuple(f".{ending}" for ending in modules))
