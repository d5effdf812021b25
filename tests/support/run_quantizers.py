"""Has a maker's own package quantize a tiny model: `python -m tests.support.run_quantizers MAKER SOURCE FOLDER`.

Each variant gets a folder, with the maker's dequantization in `meant.pt`. This runs in a process of its own, since
transformers and PEFT change their ways once these packages can be imported.
"""

import json
import shutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def bitsandbytes(source, folder):
    from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    for name, options in {
        "nested": nf4 | {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["model.layers.0.self_attn"]},
        "fsdp": nf4 | {"bnb_4bit_quant_storage": "float32"},
        "fp4": {"load_in_4bit": True},
        "int8": {"load_in_8bit": True},
    }.items():
        config = BitsAndBytesConfig(**options)
        model = AutoModelForCausalLM.from_pretrained(
            source, quantization_config=config, dtype="float32", device_map="cpu"
        )
        model.save_pretrained(folder / name)
        meant = {}
        for path, module in model.named_modules():
            if isinstance(module, Linear4bit):
                meant[path] = dequantize_4bit(module.weight.data, module.weight.quant_state)
            elif isinstance(module, Linear8bitLt):
                meant[path] = int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
        torch.save(meant, folder / name / "meant.pt")


def auto_round(source, folder):
    """Its quantizer and its packers. The tuning between them needs a data set, and only moves the codes."""
    sys.modules["datasets"] = MagicMock(__spec__=ModuleSpec("datasets", None))
    from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    for packing, is_symmetric, widths in [
        ("auto_round:auto_gptq", True, (4, 2, 3, 8)),
        ("auto_round", False, (4, 2, 3, 8)),
        ("auto_round:auto_awq", False, (4,)),
    ]:
        tensors, meant, extra = load_file(source / "model.safetensors"), {}, {}
        for number, path in enumerate(name[:-7] for name in sorted(tensors) if name.endswith("_proj.weight")):
            values, bits = tensors.pop(f"{path}.weight").float(), widths[number % len(widths)]
            linear, extra[path] = torch.nn.Linear(*values.shape[::-1], bias=False), {"bits": bits}
            meant[path], scales, zeros = (quant_tensor_sym if is_symmetric else quant_tensor_asym)(values, bits, 32)
            linear.weight.data, scales = meant[path], scales.view(len(values), -1)
            zeros = zeros.view(len(values), -1) if torch.is_tensor(zeros) else zeros
            if "awq" in packing:
                layer = WQLinear_GEMM.from_linear(linear, bits, 32, scales=scales.T, zeros=zeros.T)
            else:
                packer = qlinear_torch_zp if "auto_gptq" in packing else qlinear_torch
                layer = packer.QuantLinear(bits, 32, *values.shape[::-1], bias=False)
                layer.device = "cpu"
                layer.pack(linear, scales, zeros)
            tensors |= {f"{path}.{name}": each.contiguous() for name, each in layer.state_dict().items()}
        target = shutil.copytree(source, folder / packing.replace(":", "-"))
        settings = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32}
        config = json.loads((source / "config.json").read_text())
        config["quantization_config"] = settings | {"sym": is_symmetric, "extra_config": extra}
        (target / "config.json").write_text(json.dumps(config))
        save_file(tensors, target / "model.safetensors")
        torch.save(meant, target / "meant.pt")


def msmodelslim(source, folder):
    """Its quantizer and its saver, on random activations."""
    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config, AscendV1Saver
    from msmodelslim.core.quantizer.linear import LinearQConfig, LinearQuantizer
    from msmodelslim.ir.api import dequantize
    from msmodelslim.ir.qal import QDType, QStorage
    from msmodelslim.model.base import BaseModelAdapter

    def scheme(scope, is_symmetric=True, dtype="int8", **ext):
        method = "none" if dtype == "float" else "gptq" if ext else "minmax"
        return {"dtype": dtype, "scope": scope, "symmetric": is_symmetric, "method": method, "ext": ext}

    floats = scheme("per_tensor", dtype="float")
    for name, act, weight in [
        ("static", scheme("per_tensor", False), scheme("per_channel")),
        ("dynamic", scheme("per_token"), scheme("per_channel")),
        ("mix", scheme("pd_mix", False), scheme("per_channel")),
        ("w8a16", floats, scheme("per_channel", False, percdamp=0.01)),
        ("w8a16-groups", floats, scheme("per_group", False, group_size=32)),
    ]:
        model, meant = AutoModelForCausalLM.from_pretrained(source, dtype="float32"), {}
        for path, linear in [(path, each) for path, each in model.named_modules() if path.endswith("_proj")]:
            quantizer = LinearQuantizer(LinearQConfig(act=act, weight=weight))
            quantizer.setup(linear)
            quantizer(torch.randn(8, linear.in_features, generator=torch.Generator().manual_seed(0)) + 1)
            model.set_submodule(path, deployed := quantizer.deploy())
            weights = quantizer.weight_quantizer
            stored = QStorage(QDType.INT8, deployed.weight.data)
            meant[path] = dequantize(stored.T, weights.get_q_param()).T.value
        (target := folder / name).mkdir(parents=True)
        saver = AscendV1Saver(model, AscendV1Config(save_directory=str(target)), BaseModelAdapter("tiny", source))
        saver.pre_run()
        saver.post_run()
        torch.save(meant, target / "meant.pt")


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
