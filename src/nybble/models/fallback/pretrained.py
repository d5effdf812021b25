"""Builds transformers' own model on the meta device. Its class is always one of the installed library's."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

from nybble.core.errors import StartupError
from nybble.models.base import Task

_GENERATORS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_POOLERS: dict[Task, Any] = {
    "embed": modeling_auto.MODEL_MAPPING_NAMES,
    "classify": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
# Keys that would have transformers fetch code, kernels or quantizers.
_DROPPED_KEYS = ("auto_map", "_implementation", "_implementation_internal", "quantization_config", "fusion_config")
# transformers moves these into rope_parameters.
_ROPE_KEYS = {"rope_scaling", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}


def find_class(config: dict[str, Any]) -> tuple[str, Task] | None:
    """The name of the class that generates with a config's model, and what the checkpoint was saved to do."""
    model_type, named = config.get("model_type"), config.get("architectures") or []
    if not isinstance(model_type, str):
        named_by = (kind for names in _GENERATORS for kind, name in names.items() if name in named)
        model_type = config["model_type"] = next(named_by, None)
    generators = [names[model_type] for names in _GENERATORS if model_type in names]
    if not generators or config.get("is_encoder_decoder"):
        return None
    # A config may name the class of its own code, which transformers spells otherwise or runs as another family's.
    spellings = {name.lower(): name for name in generators}
    spellings.setdefault(f"{CONFIG_MAPPING_NAMES[model_type].removesuffix('Config')}ForCausalLM".lower(), generators[0])
    for name in named or generators:
        if name.lower() in spellings:
            return spellings[name.lower()], "generate"
    tasks = (task for task, names in _POOLERS.items() if names.get(model_type) in named)
    return next(((generators[0], task) for task in tasks), None)


@torch.inference_mode()
def build_pretrained(name: str, config: dict[str, Any]) -> Any:
    """A model whose weights have no values. Its other buffers, such as RoPE's frequencies, do."""
    try:
        settings = CONFIG_MAPPING[config["model_type"]].from_dict(_cleaned(config))
        kind = getattr(transformers, name)
        if isinstance(settings.get_text_config(), kind.config_class):  # It is only the text decoder of that config.
            settings = settings.get_text_config()
        with torch.device("meta"):
            model = kind._from_config(
                settings, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
            )
        model.tie_weights()
        _compute_buffers(model, model)
    except Exception as error:
        remedy = "Install that" if isinstance(error, ImportError) else "Correct it, or patch it with --hf-overrides"
        cause = f"{type(error).__name__}: {shorten(str(error), 300)}"
        raise StartupError(f"transformers cannot build {name} from config.json ({cause}). {remedy}.") from error
    return model.eval().requires_grad_(False)


def _cleaned(value: Any) -> Any:
    """A copy of a config without the dropped keys, and with infinities as numbers."""
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if not isinstance(value, dict):
        return value
    if list(value) == ["__float__"]:
        return float(value["__float__"])
    return {key: _cleaned(each) for key, each in value.items() if not str(key).endswith(_DROPPED_KEYS)}


def _compute_buffers(module: nn.Module, owner: Any) -> None:
    """Fills in the buffers that no checkpoint holds, as `from_pretrained` does."""
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    for child in module.children():
        _compute_buffers(child, owner)
    names = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
    for name in names:
        if getattr(module, name).is_meta:
            module._buffers[name] = torch.zeros(getattr(module, name).shape, dtype=getattr(module, name).dtype)
    if names:
        with torch.no_grad():
            owner._init_weights(module)


def keys_read(model: Any) -> set[str]:
    """The keys of config.json that the model's code names. Some are no field of its config, such as the older ones."""
    config = model.config.get_text_config()
    files = {inspect.getmodule(type(each)) for each in (config, *model.modules())}
    code = "".join(inspect.getsource(each) for each in files if each and ".models." in each.__name__)
    keys = {*config.__dataclass_fields__, *re.findall(r'(?:config\.|")(\w+)', code)}
    return keys | _ROPE_KEYS if "rope_parameters" in keys else keys


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that a checkpoint holds. A tied one is listed under each of its names."""
    return model.state_dict(keep_vars=True)


def first_names(model: nn.Module) -> dict[int, str]:
    """Each weight's name, by the tensor's id. A tied one has the first of its names."""
    return {id(tensor): name for name, tensor in reversed(named_weights(model).items())}


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The transformer layers, which are the members of the outermost lists of modules."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else blocks_of(child)


def run_model(model: Any, token_ids: Tensor, *, use_cache: bool = False) -> Any:
    """The plainest call, with one whole prompt."""
    mask = torch.ones(token_ids.shape, dtype=torch.int64, device=token_ids.device)
    return model(input_ids=token_ids, attention_mask=mask, use_cache=use_cache, return_dict=True)


@contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Undoes changes to the modules' attributes, be they ours or what a forward pass leaves behind."""
    tables: list[dict[str, Any]] = [
        each for module in model.modules() for each in (vars(module), module._parameters, module._buffers)
    ]
    saved = list(map(dict, tables))
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)
