"""Quantizes and packs a matrix as each format's maker does, one field at a time and with none of the readers' code."""

from dataclasses import dataclass

import torch

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass(frozen=True)
class Recipe:
    method: str
    bits: int = 4
    group_size: int = 64  # -1 is one group.
    symmetric: bool = True
    act_order: bool = False
    old: bool = False  # Spelled and stored as the maker's early releases did.
    v2: bool = False
    head: bool = False  # Whether an untied lm_head is quantized too.
    mixed: bool = False  # Whether down_proj has 8 bits in groups of 32.
    word_bits: int = 32
    routers: bool = False  # Whether they are quantized too.
    skipped: str = "^$"  # A pattern for the projections that stay float.


@dataclass(frozen=True)
class Quantized:
    codes: torch.Tensor  # [outputs, inputs]
    zeros: torch.Tensor  # [outputs, groups]
    scales: torch.Tensor  # [outputs, groups]
    group_index: torch.Tensor  # [inputs]

    def dequantize(self):
        return (self.codes - self.zeros[:, self.group_index]) * self.scales.float()[:, self.group_index]


@dataclass(frozen=True)
class Blocks:
    values: torch.Tensor  # [outputs, inputs], in FP8
    scales: torch.Tensor  # One for each block.
    each_scale: torch.Tensor  # [outputs, inputs]

    def dequantize(self):
        return self.values.float() * self.each_scale


def quantize_blocks(values, side):
    scales = torch.tensor([[block.abs().max() / 448 for block in band.split(side, 1)] for band in values.split(side)])
    each_scale = torch.kron(scales, torch.ones(side, side))[: values.shape[0], : values.shape[1]]
    return Blocks((values / each_scale).to(torch.float8_e4m3fn), scales, each_scale)


def quantize(values, recipe, scale_dtype=torch.float16):
    if recipe.method == "fp8":
        return quantize_blocks(values, recipe.group_size)
    inputs = values.shape[1]
    group_index = torch.arange(inputs) // (recipe.group_size if recipe.group_size > 0 else inputs)
    if recipe.act_order:  # Layers that share an input share its order.
        group_index = group_index[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    groups = [values[:, group_index == group] for group in range(int(group_index.max()) + 1)]
    low = torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
    high = torch.stack([group.amax(1) for group in groups], 1).clamp(min=0)
    top = 2**recipe.bits - 1
    scales = ((2 * torch.maximum(high, -low) if recipe.symmetric else high - low) / top).to(scale_dtype)
    zeros = torch.full_like(low, (top + 1) // 2) if recipe.symmetric else (-low / scales).round().clamp(0, top)
    codes = ((values / scales[:, group_index]).round() + zeros[:, group_index]).clamp(0, top)
    return Quantized(codes.long(), zeros.long(), scales, group_index)


def pack(fields, bits, order=None, word_bits=32):
    """Packs along the last axis, into signed words."""
    if word_bits % bits:  # Then fields follow each other without gaps, across words.
        return pack((fields[:, :, None] >> torch.arange(bits) & 1).flatten(1), 1, word_bits=word_bits)
    per_word = word_bits // bits
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[1] % per_word))
    words = sum(fields[:, source::per_word] << (bits * place) for place, source in enumerate(order or range(per_word)))
    return words.to(getattr(torch, f"int{word_bits}"))


def awq_tensors(weight, recipe):
    return {
        "qweight": pack(weight.codes.T, 4, AWQ_ORDER),
        "qzeros": pack(weight.zeros.T, 4, AWQ_ORDER),
        "scales": weight.scales.T,
    }


def gptq_tensors(weight, recipe):
    zeros = pack(weight.zeros.T, recipe.bits, word_bits=recipe.word_bits)
    if not recipe.v2 and recipe.bits == 3:
        zeros = pack(weight.zeros.T - 1, 3)
    elif not recipe.v2:
        zeros = zeros - pack(torch.ones_like(weight.zeros.T), recipe.bits, word_bits=recipe.word_bits)
    tensors = {
        "qweight": pack(weight.codes, recipe.bits, word_bits=recipe.word_bits).T,
        "qzeros": zeros,
        "scales": weight.scales.T,
    }
    if recipe.act_order or not recipe.old:
        tensors["g_idx"] = weight.group_index.int()
    return tensors


def compressed_tensors(weight, recipe):
    tensors = {
        "weight_packed": pack(weight.codes, recipe.bits),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.codes.shape),
    }
    if not recipe.symmetric:
        signed = (weight.zeros - 2 ** (recipe.bits - 1)).to(torch.int8)
        tensors["weight_zero_point"] = signed if recipe.old else pack(weight.zeros.T, recipe.bits).T
    if recipe.act_order:
        tensors["weight_g_idx"] = weight.group_index.int()
    elif recipe.old:
        tensors["weight_g_idx"] = torch.full_like(weight.group_index, -1).int()
    return tensors


def fp8_tensors(weight, recipe):
    return {"weight": weight.values, "weight_scale_inv": weight.scales}


def stored_tensors(weight, recipe):
    packers = {"awq": awq_tensors, "gptq": gptq_tensors, "compressed-tensors": compressed_tensors, "fp8": fp8_tensors}
    return {name: tensor.contiguous() for name, tensor in packers[recipe.method](weight, recipe).items()}


def quantization_config(recipe):
    if recipe.method == "fp8":
        return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [recipe.group_size] * 2}
    if recipe.method == "awq":
        if recipe.old:
            return {"w_bit": 4, "q_group_size": recipe.group_size, "zero_point": True, "version": "GEMM"}
        return {"quant_method": "awq", "bits": 4, "group_size": recipe.group_size, "version": "gemm"}
    if recipe.method == "gptq":
        config = {
            "bits": recipe.bits,
            "group_size": recipe.group_size,
            "desc_act": recipe.act_order,
            "sym": recipe.symmetric,
        }
        if recipe.old:
            return config
        return config | {
            "quant_method": "gptq",
            "checkpoint_format": "gptq_v2" if recipe.v2 else "gptq",
            "lm_head": recipe.head,
            "pack_dtype": f"int{recipe.word_bits}",
            "dynamic": {r"+:.*\.down_proj": {"bits": 8, "group_size": 32}} if recipe.mixed else None,
        }
    groups = {"group_0": _config_group("Linear", recipe.bits, recipe.group_size, recipe)}
    if recipe.mixed:
        groups["group_1"] = _config_group("re:.*down_proj", 8, 32, recipe)
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
        "ignore": [] if recipe.head else ["lm_head"],
        "quantization_status": "compressed",
    }


def _config_group(target, bits, group_size, recipe):
    weights = {
        "num_bits": bits,
        "type": "int",
        "symmetric": recipe.symmetric,
        "strategy": "group" if group_size > 0 else "channel",
        "group_size": group_size if group_size > 0 else None,
        "actorder": "group" if recipe.act_order else None,
    }
    return {"targets": [target], "weights": weights, "input_activations": None}
