"""Tiny checkpoints as AutoRound, bitsandbytes and ModelSlim store them, written with none of the readers' code."""

import json
import re
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_tiny
from tests.support.packers import Recipe, quantize, stored_tensors
from tests.support.scaled_recipes import ScaledRecipe


def _named(module, tensors):
    return {f"{module}.{name}": each.contiguous() for name, each in tensors.items()}


@dataclass(frozen=True)
class AutoRoundRecipe(ScaledRecipe):
    """`kind` is the packing_format. `mixed` gives down_proj groups of 32, and in GPTQ's layout 3 bits."""

    method: str = "auto-round"
    kind: str = "auto_round:auto_gptq"

    @property
    def _change(self):
        return {"group_size": 32} | ({} if "awq" in self.kind else {"bits": 3}) if self.mixed else {}

    def store(self, module, values):
        scheme = {"bits": self.bits, "group_size": self.group_size} | (self._change if "down_proj" in module else {})
        method, is_v2 = "awq" if "awq" in self.kind else "gptq", "auto_gptq" not in self.kind
        recipe = Recipe(method, symmetric=self.symmetric, v2=is_v2, old=True, **scheme)
        weight = quantize(values, recipe)
        return _named(module, stored_tensors(weight, recipe)), weight.dequantize()

    def config(self, modules):
        changes = {r".*down_proj.*": self._change, self.skipped: {"bits": 16, "data_type": "fp"}}
        scheme = {"bits": self.bits, "group_size": self.group_size, "sym": self.symmetric, "data_type": "int"}
        extra = changes | ({"lm_head": scheme} if self.head else {})
        return scheme | {"quant_method": self.method, "packing_format": self.kind, "extra_config": extra}


def _normal_floats():
    """As QLoRA derives them: evenly spaced quantiles, eight above zero and seven below."""
    above, below = (torch.special.ndtri(torch.linspace(0.9677083, 0.5, count)[:-1]) for count in (9, 8))
    return torch.cat([-below, torch.zeros(1), above]).sort().values / above.max()


def _in_blocks(values, size, table):
    """Each value's nearest code, each block's absmax, and the values that those stand for."""
    blocks = torch.nn.functional.pad(values, (0, -len(values) % size)).view(-1, size)
    absmax = blocks.abs().amax(1, keepdim=True)
    codes = torch.bucketize(blocks / absmax, (table[1:] + table[:-1]) / 2)
    return codes.flatten()[: len(values)].byte(), absmax[:, 0], (table[codes] * absmax).flatten()[: len(values)]


@dataclass(frozen=True)
class Nf4Recipe(ScaledRecipe):
    method: str = "bitsandbytes"
    nested: bool = True
    storage: torch.dtype = torch.uint8

    def store(self, module, values):
        table, state = _normal_floats(), {"quant_type": "nf4", "blocksize": self.group_size, "shape": values.shape}
        codes, absmax, _ = _in_blocks(values.flatten(), self.group_size, table)
        tensors = {"absmax": absmax, "quant_map": table}
        if self.nested:
            steps, mean = torch.linspace(-1, 1, 256) ** 3, absmax.mean()
            small, outer, centred = _in_blocks(absmax - mean, 256, steps)
            tensors |= {"absmax": small, "nested_absmax": outer, "nested_quant_map": steps}
            state |= {"nested_blocksize": 256, "nested_offset": mean.item()}
            absmax = centred + mean
        tensors["quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        packed = {f"{module}.weight": (codes[::2] << 4 | codes[1::2]).view(self.storage)[:, None]}
        meant = table[codes.long()] * absmax[torch.arange(len(codes)) // self.group_size]
        return packed | _named(f"{module}.weight", tensors), meant.view(values.shape)

    def config(self, modules):
        skipped = [*([] if self.head else ["lm_head"]), self.skipped]
        return {
            "quant_method": self.method,
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": self.nested,
            "llm_int8_skip_modules": skipped,
        }


@dataclass(frozen=True)
class _SignedRecipe(ScaledRecipe):
    def store(self, module, values):
        weight = quantize(values, self, torch.float32)
        tensors = {"weight": (weight.codes - 128).to(torch.int8), "weight_scale": weight.scales}
        return _named(module, tensors | {"weight_offset": weight.zeros - 128.0}), weight.dequantize()


def write_modelslim(
    folder, family="qwen2", kind="W8A8", *, shifted=False, early=False, group_size=-1, skipped="^$", **config
):
    """Like `write_tiny`. `shifted` centres each layer's inputs, which gives norms and matrices a bias.

    An `early` static module has its bias only in quant_bias, and its deq_scale in int64.
    """
    recipe = _SignedRecipe("ascend", 8, group_size, symmetric=kind != "W8A16", skipped=skipped)
    oracle = write_tiny(folder, family, recipe, experts="apart", **{"torch_dtype": "float32"} | config)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    if shifted:
        _shift(tensors)
    modules = {name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")}
    for module in modules if kind in ("W8A8", "W8A8_MIX") else ():
        bias = (tensors.pop if early else tensors.get)(f"{module}.bias", 0)
        scale, offset = torch.tensor([2**-6]), torch.tensor([-11.0])
        step, sums = scale * tensors[f"{module}.weight_scale"][:, 0], tensors[f"{module}.weight"].sum(1)
        static = {"input_scale": scale, "input_offset": offset, "quant_bias": (bias / step - sums * offset).round()}
        static |= {
            "quant_bias": static["quant_bias"].int(),
            "deq_scale": step.view(torch.int32).long() if early else step,
        }
        tensors |= _named(module, static)
        if kind == "W8A8":
            del tensors[f"{module}.weight_scale"], tensors[f"{module}.weight_offset"]
    kinds = {name: kind if name.rpartition(".")[0] in modules else "FLOAT" for name in tensors}
    description = kinds | {"model_quant_type": kind, "version": "1.0.0", "group_size": max(group_size, 0)}
    shard, settings = "quant_model_weights-00001-of-00001.safetensors", json.loads((folder / "config.json").read_text())
    save_file(tensors, folder / shard)
    (folder / "model.safetensors").unlink()
    del settings["quantization_config"]
    for name, content in {
        "config.json": settings,
        "quant_model_description.json": description,
        "quant_model_weights.safetensors.index.json": {"weight_map": dict.fromkeys(tensors, shard)},
        "model.safetensors.index.json": {"weight_map": {"lm_head.weight": "of-the-float-model.safetensors"}},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return oracle


def _shift(tensors):
    """Subtracts a vector from each norm's result, and has the matrices that read it add its product back."""
    readers = {"input": r"self_attn\.[qkv]_proj", "post_attention": r"mlp\.(.*(gate|up)_proj|gate)"}
    generator = torch.Generator().manual_seed(0)
    for name in sorted(tensors):
        if norm := re.fullmatch(r"(.*)\.(input|post_attention)_layernorm\.weight", name):
            shift = torch.randn(len(tensors[name]), generator=generator)
            tensors[name.replace("weight", "bias")] = -shift
            for module in [key[:-7] for key in tensors if re.fullmatch(rf"{norm[1]}\.{readers[norm[2]]}\.weight", key)]:
                values = tensors[f"{module}.weight"] * tensors.get(f"{module}.weight_scale", 1)
                tensors[f"{module}.bias"] = tensors.get(f"{module}.bias", 0) + values @ shift
