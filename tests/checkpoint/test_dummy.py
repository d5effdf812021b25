import pytest
import torch

from nybble.checkpoint.reader import open_checkpoint
from tests.support.checkpoints import RECIPES
from tests.support.packers import quantization_config

UP = "model.layers.0.mlp.up_proj"


def dummy(folder, weight_format):
    settings = quantization_config(RECIPES[weight_format]) if weight_format in RECIPES else None
    return open_checkpoint(folder, {"torch_dtype": "float16", "quantization_config": settings}, dummy=True)


@pytest.mark.parametrize("weight_format", ["float", "awq", "gptq-8bit", "gptq-ragged", "ct", "ct-per-row", "fp8"])
def test_modules_have_the_form_of_a_real_checkpoint(tiny, weight_format):
    model = tiny(weight_format, torch_dtype="float16")
    real, made_up = model.open(), model.open(dummy=True)
    assert not made_up.has("lm_head")
    for linear in model.linears():
        spec, weight = made_up.describe_linear(*linear), made_up.read_linear(*linear)
        assert spec == real.describe_linear(*linear)
        assert (weight.inputs, weight.outputs, weight.bias is not None) == linear[1:]
        if spec.is_integer:
            assert (weight.bits, weight.group_size) == (spec.bits, spec.group_size)
            assert int(weight.codes.max()) < 2**spec.bits
        elif spec.is_float:
            assert weight.values.dtype == torch.float16


@pytest.mark.parametrize("weight_format", ["float", "awq", "gptq-8bit", "fp8"])
def test_weights_are_seeded_by_name_and_keep_the_size_of_their_input(tmp_path, weight_format):
    def matrix(module):
        return dummy(tmp_path, weight_format).read_linear(module, 512, 1024, False).dequantize()

    up = matrix(UP)
    assert torch.equal(up, matrix(UP))
    assert not torch.equal(up, matrix("model.layers.1.mlp.up_proj"))
    outputs = up @ torch.ones(512)
    assert abs(outputs.mean()) < 0.2
    assert 0.8 < outputs.std() < 1.2
    assert len(up.unique(dim=0)) == len(up)


@pytest.mark.parametrize(
    ("weight_format", "exceptions"),
    [
        ("fp8", {"modules_to_not_convert": ["model.language_model.layers.0.linear_attn.in_proj_a", "mlp.gate"]}),
        ("awq", {"modules_to_not_convert": ["linear_attn", "gate", "model.layers.1."]}),
        ("ct", {"ignore": ["re:.*in_proj_[ab]$", "re:(", "lm_head"]}),
        ("gptq", {"dynamic": {"-:.*attn.*": {}, "+:.*mlp.*": {"bits": 4}}}),
    ],
)
def test_modules_that_the_config_leaves_out_are_floats(tmp_path, weight_format, exceptions):
    config = {"quantization_config": quantization_config(RECIPES[weight_format]) | exceptions}
    aliases = {"model.": ["model.language_model.", "model."]}
    made_up = open_checkpoint(tmp_path, config, dummy=True, name_aliases=aliases)
    modules = "0.linear_attn.in_proj_a", "0.mlp.gate_proj", "10.mlp.experts.3.up_proj"
    specs = [made_up.describe_linear(f"model.layers.{module}", 128, 128, False) for module in modules]
    assert [spec.is_float for spec in specs] == [True, False, False]
