"""Tiny random checkpoints in every format, each with the transformers model that it should behave as."""

import copy
import json
import re
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.encoder_tokenizers import write_encoder_tokenizer
from tests.support.families import ENCODER_CONFIG, FAMILIES, GEMMA4_SIZES, RELATIVES, SHARED_CONFIG
from tests.support.packers import Recipe, quantization_config, quantize, stored_tensors
from tests.support.scaled_recipes import SCALED, ScaledRecipe
from tests.support.tiny_tokenizer import END_OF_TEXT, TURN_END, write_tokenizer

CT = "compressed-tensors"
RECIPES = {
    "awq": Recipe("awq", symmetric=False),
    "awq-old": Recipe("awq", group_size=32, symmetric=False, old=True),
    "gptq": Recipe("gptq"),
    "gptq-v2": Recipe("gptq", symmetric=False, v2=True),
    "gptq-8bit": Recipe("gptq", bits=8, symmetric=False),
    "gptq-actorder": Recipe("gptq", symmetric=False, act_order=True),
    "gptq-channel": Recipe("gptq", group_size=-1),
    "gptq-ragged": Recipe("gptq", group_size=128, act_order=True),  # The MLP is two and a half groups wide.
    "gptq-old": Recipe("gptq", symmetric=False, old=True),
    "gptq-head": Recipe("gptq", head=True),
    "gptq-mixed": Recipe("gptq", mixed=True),
    "ct": Recipe(CT),
    "ct-asymmetric": Recipe(CT, symmetric=False),
    "ct-8bit": Recipe(CT, bits=8, symmetric=False),
    "ct-per-row": Recipe(CT, bits=8, group_size=-1),
    "ct-actorder": Recipe(CT, act_order=True),
    "ct-old": Recipe(CT, symmetric=False, old=True),
    "ct-mixed": Recipe(CT, mixed=True),
    "fp8": Recipe("fp8", group_size=128),  # With partial blocks along both axes.
    "fp8-head": Recipe("fp8", group_size=48, head=True),
}
WEIGHT_FORMATS = ("float", *RECIPES)


def write_tiny(folder, family="qwen2", weight_format="float", *, seed=0, experts=None, **config_overrides):
    """Writes a checkpoint, and returns the float32 model that holds exactly its dequantized weights.

    `experts` may be stored "apart", "stacked" or "transposed". The default is as the family was published.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    kind = (FAMILIES | GEMMA4_SIZES | RELATIVES)[family]
    config = {"model_type": family, "architectures": [kind.architecture]} | SHARED_CONFIG | kind.config
    if kind.text_config:
        config["text_config"] = {key: config.pop(key) for key in SHARED_CONFIG} | kind.text_config
        config["tie_word_embeddings"] = False
    config |= config_overrides
    if "dtype" not in config:
        config.setdefault("torch_dtype", "bfloat16")
    model = _random_model(config, seed)
    model.name_or_path = str(folder)  # As if it had been loaded from there. PEFT names it as an adapter's base.
    recipe = None if weight_format == "float" else (RECIPES | SCALED).get(weight_format, weight_format)
    dtype = getattr(torch, config.get("dtype") or config["torch_dtype"])
    tensors = _store(model, recipe, dtype, experts or kind.experts)
    tensors = {kind.published_name(name): tensor for name, tensor in tensors.items()}

    weights_name = "model.safetensors"
    if isinstance(recipe, ScaledRecipe):
        modules = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
        config["quantization_config"] = recipe.config(modules)
    elif recipe and recipe.old and recipe.method == "awq":
        _write_json(folder / "quant_config.json", quantization_config(recipe))
    elif recipe and recipe.old and recipe.method == "gptq":
        _write_json(folder / "quantize_config.json", quantization_config(recipe))
        weights_name = f"gptq_model-{recipe.bits}bit-{recipe.group_size}g.safetensors"
    elif recipe:
        config["compression_config" if recipe.old else "quantization_config"] = quantization_config(recipe)
    save_file(tensors, folder / weights_name, metadata={"format": "pt"})
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {"eos_token_id": [TURN_END, END_OF_TEXT]})
    write_tokenizer(folder, model.config.get_text_config().vocab_size, kind.placeholders)
    if kind.processor:
        _write_json(folder / "preprocessor_config.json", kind.processor)
    return model


ENCODER_EXTRAS = {"modernbert": {"local_attention": 8, "pad_token_id": 1}}


def write_pooling(folder, architecture, weight_format="float", *, renames=None, **config_overrides):
    """Like `write_tiny`, for any of transformers' classes, such as BertModel or Qwen3ForSequenceClassification."""
    folder, kind = Path(folder), getattr(transformers, architecture)
    folder.mkdir(parents=True, exist_ok=True)
    family = kind.config_class.model_type
    decoder = FAMILIES.get(family) or FAMILIES.get(family.removesuffix("_text"))
    shape = SHARED_CONFIG | decoder.config if decoder else ENCODER_CONFIG | ENCODER_EXTRAS.get(family, {})
    config = {"model_type": family, "architectures": [architecture], "dtype": "float32"} | shape | config_overrides
    model, recipe = _random_model(config, 0, kind._from_config), RECIPES.get(weight_format)
    tensors = _store(model, recipe, torch.float32, "apart")
    for old, new in (renames or {}).items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    _write_json(
        folder / "config.json", config | ({"quantization_config": quantization_config(recipe)} if recipe else {})
    )
    if decoder:
        write_tokenizer(folder, config["vocab_size"])
    else:
        write_encoder_tokenizer(folder, family)
    return model


def _random_model(config, seed, build=None):
    settings = {key: value for key, value in copy.deepcopy(config).items() if key not in ("dtype", "torch_dtype")}
    auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    if settings.get("attn_logit_softcapping"):  # SDPA would leave the cap out.
        settings["attn_implementation"] = "eager"
    with torch.random.fork_rng():
        model = (build or auto.from_config)(AutoConfig.for_model(**settings), dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in _parameters(model.eval().requires_grad_(False)):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("weight") and parameter.ndim == 1:
            parameter.add_(0.2 * noise)  # A norm's starts at whatever changes nothing.
            if name.endswith("q_norm.weight") and "vis" not in name and config["model_type"].startswith("gemma4"):
                parameter.mul_(len(parameter) ** -0.5)  # Attention has no scale of its own.
        elif name.endswith(("layer_scalar", "router.scale", "per_expert_scale", "std_scale")):
            parameter.copy_((0.3 * noise).exp() * (8 if name.endswith("router.scale") else 1))
        elif name.endswith(("put_min", "put_max")):  # Each clamps a good part of the values.
            parameter.copy_((0.3 * noise).exp() * (1.5 if name.endswith("max") else -1.5))
        elif name.endswith("A_log"):
            parameter.copy_(noise - 3)  # So a state lasts for tens of tokens.
        elif name.endswith(("bias", "position_embedding_table", "pos_embedding")):
            parameter.copy_(0.2 * noise)
        else:
            gain = 2.5 if "embed_tokens" in name or "lm_head" in name else 1  # The deviation of the logits.
            parameter.copy_(gain * noise / (parameter[0, 0] if ".experts." in name else parameter[0]).numel() ** 0.5)
    return model


def _store(model, recipe, dtype, experts):
    """The tensors to save. The model's parameters become what those stand for."""
    tensors = {}
    for name, parameter in _parameters(model):
        if ".experts." in name and model.config.model_type == "gpt_oss":
            tensors |= _store_interleaved(name, parameter, recipe, dtype, experts)
        elif parameter.ndim != 3 or ".experts." not in name:
            tensors |= _store_one(name, parameter, recipe, dtype)
        elif experts == "apart":
            block, _, stack = name.rpartition(".")
            projections = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            for number, expert in enumerate(parameter):
                for projection, part in zip(projections, expert.chunk(len(projections)), strict=True):
                    tensors |= _store_one(f"{block}.{number}.{projection}.weight", part, recipe, dtype)
        else:
            each = [_store_one(f"{name}.weight", expert, recipe, dtype) for expert in parameter]
            for key in each[0]:
                stack = torch.stack([expert[key] for expert in each])
                short = re.sub(r"\.(blocks|scales)$", r"_\1", key) if recipe and recipe.method == "mxfp4" else key
                short = re.sub(r"\.weight(?=$|_scale_inv)", "", short)
                tensors[short] = stack.mT.contiguous() if experts == "transposed" and stack.ndim == 3 else stack
    return tensors


def _store_interleaved(name, parameter, recipe, dtype, experts):
    """One of gpt-oss's stacks, as [experts, inputs, outputs] or a bias, with gate and up in turn among the outputs.

    Only floats and MXFP4 stay "stacked". If they are "listed", each expert's gate and up stay one module.
    """
    is_mxfp4, is_bias = recipe and recipe.method == "mxfp4", name.endswith("_bias")
    if experts == "stacked" and (not recipe or (is_mxfp4 and is_bias)):
        return _store_one(name, parameter, None, dtype)
    if is_mxfp4:
        each = [_store_one("experts_proj.weight", expert.T, recipe, dtype) for expert in parameter]
        return {f"{name}_{key.partition('.')[2]}": torch.stack([own[key] for own in each]) for key in each[0]}
    (block, _, stack), tensors = name.removesuffix("_bias").rpartition("."), {}
    projections = ["gate_proj", "up_proj"] if stack == "gate_up_proj" and experts != "listed" else [stack]
    for number, expert in enumerate(parameter if is_bias else parameter.mT):
        for at, projection in enumerate(projections):
            part = expert[at :: len(projections)]
            own = part.contiguous()
            tensors |= _store_one(
                f"{block}.{number}.{projection}.{'bias' if is_bias else 'weight'}", own, recipe, dtype
            )
            part.copy_(own)
    numbered = r"experts\.(\d+)\.(\w+)"
    return {re.sub(numbered, r"experts.\2s.\1", key) if experts == "listed" else key: tensors[key] for key in tensors}


def _store_one(name, parameter, recipe, dtype):
    module = name.removesuffix(".weight")
    if (
        isinstance(recipe, ScaledRecipe)
        and module != name
        and (_is_quantized(module, recipe) or recipe.kind_of(module))
    ):
        tensors, meant = recipe.store(module, parameter.detach().clone())
        parameter.copy_(meant)
        return tensors
    if not recipe or not _is_quantized(module, recipe):
        stored = parameter.to(dtype, copy=True)
        parameter.copy_(stored)
        return {name: stored}
    own = replace(recipe, bits=8, group_size=32) if recipe.mixed and module.endswith("down_proj") else recipe
    weight = quantize(parameter, own, dtype if recipe.method == CT else torch.float16)
    parameter.copy_(weight.dequantize())
    tensors = {f"{module}.{part}": tensor for part, tensor in stored_tensors(weight, own).items()}
    if recipe.method == "gptq" and not recipe.v2:  # As AutoGPTQ does. A real bias comes next, and replaces it.
        tensors[f"{module}.bias"] = torch.zeros(len(parameter), dtype=torch.float16)
    return tensors


def _is_quantized(module, recipe):
    if module.endswith(("gate", "router")):
        return recipe.routers
    if ".indexer." in module:  # As published, the weights of its heads stay floats.
        return module.endswith((".wq_b", ".wk"))
    if module.endswith(("_proj", "_with_mqa", "put_linear", ".w1", ".w2", ".w3", "_qkv", "_qkvz", "_z")):
        return "vis" not in module and not re.search(recipe.skipped, module)
    if module.endswith((".Wqkv", ".Wi", ".Wo")):
        return True
    if "encoder.layer." in module:
        return module.endswith(("query", "key", "value", "dense"))
    return module == "lm_head" and recipe.head


def _parameters(model):
    """A tied head is not listed."""
    stored = "_bias", "layer_scalar", "std_scale", "put_min", "put_max"
    return [*model.named_parameters(), *(each for each in model.named_buffers() if each[0].endswith(stored))]


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=2))
