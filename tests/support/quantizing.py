"""Tiny float models to quantize, and the command that does it."""

import json
import random
import re

import torch
from safetensors.torch import load_file, save_file

from nybble.core.settings import Settings
from nybble.quantize.job import quantize
from nybble.quantize.recipe import Recipe
from tests.support.checkpoints import write_tiny

LETTERS = "abcdefghijklmnopqrstuvwxyz     .,"
UNEVEN = r"layers\.\d+\.(\w*norm|\w+\.(v_proj|up_proj|w3|norm)|conv\.in_proj)\.(weight|bias)$"


def some_text(seed, characters=2048):
    return "".join(random.Random(seed).choices(LETTERS, k=characters))


def write_uneven(folder, family="llama", weight_format="float", **config):
    """As in a trained model, some channels are far stronger than others. Among equal ones, any scales would be 1."""
    write_tiny(folder, family, weight_format, **config)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if re.search(UNEVEN, name) and tensor.itemsize > 1:
            gains = (torch.randn(len(tensor), *[1] * (tensor.ndim - 1), generator=generator) - 1).exp()
            # So many gains multiply before the next matrix, whose inputs should be as uneven as in other families.
            gains **= 1 / (3 if "conv.in_proj" in name else 2 if "mixer.up_proj" in name else 1)
            offset = float(family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next")) and "layernorm" in name)
            tensors[name] = ((tensor + offset) * gains - offset).to(tensor.dtype)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def quantized(model, out, *, overwrite=False, **options):
    """Unless told otherwise, it calibrates on a little text from a file."""
    if options.get("method") != "rtn" and "calibration" not in options:
        options["calibration"] = model.parent / "calibration.txt"
        options["calibration"].write_text(some_text(0))
    recipe = Recipe(**{"group_size": 32, "samples": 2} | options)
    quantize(Settings(model=str(model), device="cpu"), out, recipe, overwrite=overwrite)
    return out


def tensors_of(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())
