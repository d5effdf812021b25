"""Tiny checkpoints in FP8, FP4 and signed bytes. The compressed-tensors library quantizes, packs and dequantizes them.

The other makers store the same numbers under other names, so their tensors are made from that library's.
"""

import re
from dataclasses import dataclass

import torch

from tests.support.packers import Recipe

CT = "compressed-tensors"
MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
ACTIVATIONS = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
# The format and the weights of a config group, and ModelOpt's name for the same.
KINDS = {
    "tensor": ("float-quantized", {"type": "float", "strategy": "tensor"}, "FP8"),
    "channel": ("float-quantized", {"type": "float", "strategy": "channel"}, "FP8_PER_CHANNEL_PER_TOKEN"),
    "block": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [128, 128]}, "FP8_PB_WO"),
    "mxfp8": ("mxfp8-quantized", MX, "MXFP8"),
    "mxfp4": ("mxfp4-pack-quantized", MX | {"num_bits": 4}, "MXFP4"),
    "nvfp4": (
        "nvfp4-pack-quantized",
        MX | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
        "NVFP4",
    ),
    "w8a8": ("int-quantized", {"strategy": "channel"}, "W8A16"),
    "w8a8-asymmetric": ("int-quantized", {"strategy": "channel", "symmetric": False}, None),
    "w8a8-tensor": ("naive-quantized", {"strategy": "tensor"}, None),
    "w4a8-bytes": ("int-quantized", {"num_bits": 4, "strategy": "group", "group_size": 64}, None),
    **{
        f"w{bits}": ("pack-quantized", {"num_bits": bits, "group_size": 32, "symmetric": bits % 2 == 0}, None)
        for bits in (2, 3, 4, 5, 6)
    },
}


@dataclass(frozen=True)
class ScaledRecipe(Recipe):
    kind: str = "channel"
    others: tuple[tuple[str, str], ...] = ()  # Patterns for modules of other kinds. These may be tables too.

    def kind_of(self, module):
        return next((kind for pattern, kind in self.others if re.search(pattern, module)), None)

    def store(self, module, values):
        """A module's tensors, and the matrix that they stand for."""
        tensors, meant = compress(values, self.kind_of(module) or self.kind)
        tensors["input_scale"] = torch.tensor(0.25)
        if self.method == "modelopt":
            tensors["weight"] = tensors.pop("weight_packed", tensors.get("weight"))
            if "weight_global_scale" in tensors:
                tensors["weight_scale_2"] = 1 / tensors.pop("weight_global_scale")[0]
        elif self.method == "fp8" and not self.old:
            tensors["weight_scale_inv"] = tensors.pop("weight_scale")[0]
            tensors["activation_scale"] = tensors.pop("input_scale")
        elif self.method == "mxfp4":
            tensors = {"blocks": tensors["weight_packed"].unflatten(1, (-1, 16)), "scales": tensors["weight_scale"]}
            if module.endswith("gate_up_proj"):
                tensors = {name: torch.stack(each.chunk(2), 1).flatten(0, 1) for name, each in tensors.items()}
        tensors = {f"{module}.{name}": each.contiguous() for name, each in tensors.items()}
        if module.endswith("k_proj"):
            tensors[f"{module if self.method == 'modelopt' else module.removesuffix('.k_proj')}.k_scale"] = torch.ones(
                1
            )
        return tensors, meant

    def config(self, modules):
        """The `quantization_config`, given the names of the quantized modules."""
        if self.method == "modelopt":
            config = {"quant_algo": KINDS[self.kind][2], "kv_cache_quant_algo": "FP8", "ignore": ["lm_head"]}
            if self.others:
                layers = {name: {"quant_algo": KINDS[self.kind_of(name) or self.kind][2]} for name in modules}
                config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        elif self.method == CT:
            targets = [("Linear", self.kind), *((f"re:.*({pattern})", kind) for pattern, kind in self.others)]
            config = {
                "format": "mixed-precision" if self.others else KINDS[self.kind][0],
                "config_groups": {f"group_{n}": _group(*each) for n, each in enumerate(targets)},
                "ignore": [] if "lm_head" in modules else ["lm_head"],
                "kv_cache_scheme": ACTIVATIONS,
            }
        else:
            config = {"activation_scheme": "static", "weight_block_size": None} if self.method == "fp8" else {}
        return {"quant_method": self.method} | config


def _group(target, kind):
    layout, weights, _ = KINDS[kind]
    return {"targets": [target], "format": layout, "weights": weights, "input_activations": ACTIVATIONS}


def compress(values, kind):
    """The library's tensors for a matrix, and its own dequantization in float32."""
    from compressed_tensors.compressors import BaseCompressor  # It is slow to import.
    from compressed_tensors.quantization import QuantizationScheme, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationScheme(targets=["Linear"], weights=KINDS[kind][1])
    weights, (outputs, inputs) = scheme.weights, values.shape
    rows, columns = weights.block_structure or (outputs if weights.strategy == "tensor" else 1, weights.group_size)
    blocks = torch.nn.functional.pad(values, (0, -inputs % (columns or inputs), 0, -outputs % rows))
    blocks = blocks.unflatten(1, (-1, columns or inputs)).unflatten(0, (-1, rows))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if weights.strategy == "tensor":
        low, high = low[0], high[0]
    whole = generate_gparam(low.min(), high.max()) if kind == "nvfp4" else None
    scale, zero = calculate_qparams(low, high, weights, whole)
    given = {"weight": values, "weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": whole}
    given = {name: each for name, each in given.items() if each is not None}
    tensors = BaseCompressor.get_value_from_registry(KINDS[kind][0]).compress(given, scheme)
    return tensors, fake_quantize(values, scale, zero, weights, global_scale=whole)


TABLES = "embed_tokens|lm_head"
SCALED = {
    **{f"ct-{kind}": ScaledRecipe(CT, kind=kind) for kind in KINDS},
    **{f"modelopt-{kind}": ScaledRecipe("modelopt", kind=kind) for kind in KINDS if KINDS[kind][2]},
    "ct-mixture": ScaledRecipe(
        CT, kind="nvfp4", others=(("q_proj", "block"), ("[kv]_proj", "channel"), ("down_proj", "w8a8"), (TABLES, "w4"))
    ),
    "modelopt-mixture": ScaledRecipe("modelopt", kind="tensor", others=((r"mlp\..*_proj|lm_head", "nvfp4"),)),
    "mistral": ScaledRecipe("fp8", kind="tensor"),
    "autofp8": ScaledRecipe("fp8", kind="tensor", old=True),
    "fbgemm": ScaledRecipe("fbgemm_fp8"),
}
GPT_OSS = ScaledRecipe("mxfp4", kind="mxfp4", skipped="attn")
