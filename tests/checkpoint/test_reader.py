import pytest
import torch

from nybble.checkpoint.config import read_config
from nybble.checkpoint.reader import open_checkpoint
from tests.support.checkpoints import FAMILIES, WEIGHT_FORMATS, write_tiny


@pytest.mark.parametrize(
    ("family", "weight_format"),
    [*(("qwen2", name) for name in WEIGHT_FORMATS), *((name, "gptq") for name in FAMILIES if name != "qwen2")],
)
def test_every_weight_is_read_exactly(tmp_path, family, weight_format):
    oracle = write_tiny(tmp_path, family, weight_format)
    checkpoint = open_checkpoint(tmp_path, read_config(tmp_path, {}), dummy=False)
    for name, module in oracle.named_modules():
        if name.endswith("norm"):
            assert torch.equal(checkpoint.read_vector(f"{name}.weight", len(module.weight)), module.weight)
        elif isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            outputs, inputs = module.weight.shape
            bias = getattr(module, "bias", None)
            spec = checkpoint.describe_linear(name, inputs, outputs, bias is not None)
            weight = checkpoint.read_linear(name, inputs, outputs, bias is not None)
            assert torch.equal(weight.dequantize(), module.weight)
            assert weight.bias is None if bias is None else torch.equal(weight.bias, bias)
            if name.endswith("_proj"):
                assert spec.is_integer == (weight_format != "float")
            if spec.is_integer:
                assert (spec.bits, spec.group_size) == (weight.bits, weight.group_size)
    checkpoint.refuse_surplus()
