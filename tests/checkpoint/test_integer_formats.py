"""AutoRound, bitsandbytes and ModelSlim: what their own packages write, and what is refused."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from nybble.checkpoint.formats import check_quantization, detect_format
from nybble.core.errors import StartupError
from nybble.core.specs import MatrixSlice
from tests.support.checkpoints import write_tiny
from tests.support.integer_recipes import AutoRoundRecipe, Nf4Recipe, write_modelslim
from tests.support.marks import slow
from tests.support.ranks import plan_for
from tests.support.wheels import unpacked

AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
ASCEND = {"quant_method": "ascend", "model_quant_type": "W8A8"}
DOWN, NORM = "model.layers.0.mlp.down_proj", "model.layers.0.input_layernorm"


@pytest.mark.parametrize(
    ("maker", "variants", "tolerance"),
    # AutoRound's quantizer multiplies by its scales before they are rounded to float16 for the file.
    [slow("bitsandbytes", 4, 1e-6), slow("auto_round", 3, 1e-3), slow("msmodelslim", 5, 1e-6)],
)
def test_what_the_maker_writes(tmp_path, maker, variants, tolerance):
    if maker == "msmodelslim" and not find_spec(maker):
        pytest.skip("msmodelslim is large, and is not fetched")
    # Blocks of 64 run across down_proj's rows.
    write_tiny(tmp_path / "source", num_hidden_layers=1, intermediate_size=160, torch_dtype="float32")
    path = os.pathsep.join(filter(None, [str(unpacked("quantizers")), os.getenv("PYTHONPATH")]))
    command = [sys.executable, "-m", "tests.support.run_quantizers", maker, tmp_path / "source", tmp_path / "made"]
    offline = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}  # bitsandbytes looks for kernels on the hub.
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=offline)
    folders = list((tmp_path / "made").iterdir())
    assert len(folders) == variants
    for folder in folders:
        _, _, checkpoint = plan_for(folder, kernels="reference")
        meant = torch.load(folder / "meant.pt")
        assert DOWN in meant
        for module, values in meant.items():
            outputs, inputs = values.shape
            whole = checkpoint.read_linear(module, inputs, outputs, False)
            assert whole.spec == checkpoint.describe_linear(module, inputs, outputs, False)
            assert_close(whole.dequantize(), values, rtol=tolerance, atol=0)
            part = checkpoint.read_linear(module, inputs, outputs, False, MatrixSlice((3, 17), (37, 101)))
            assert part.dequantize().equal(whole.dequantize()[3:17, 37:101])


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotated.*rotation_config"),
        (AUTO_ROUND | {"extra_config": {"a": {"rotation_config": {"block_size": 32}}}}, "rotation_config"),
        (AUTO_ROUND | {"spinquant_config": {"r1": True}}, "spinquant_config"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format 'auto_round:llm_compressor'"),
        (AUTO_ROUND | {"extra_config": {"a": {"data_type": "mx_fp"}}}, "data_type 'mx_fp'"),
        (AUTO_ROUND | {"extra_config": {"a": {"super_bits": 6}}}, "extra_config.a.super_bits"),
        (AUTO_ROUND | {"bits": 7}, "AutoRound with 7 bits"),
        (NF4 | {"bnb_4bit_quant_type": "af4"}, "'af4'"),
        (NF4 | {"load_in_8bit": True}, "exactly one of"),
        (ASCEND | {"a.weight": "W4A8_DYNAMIC"}, "W4A8_DYNAMIC"),
        (ASCEND | {"model_quant_type": "W8A8SC"}, "W8A8SC"),
        (ASCEND | {"metadata": {"quarot": {"heads_rotation": {}}}}, "metadata.*quarot"),
    ],
)
def test_refused_configs(tmp_path, settings, phrase):
    with pytest.raises(StartupError, match=phrase):
        detect_format(tmp_path, {"quantization_config": settings})


@pytest.mark.parametrize(
    ("flag", "settings"), [("auto-round", AUTO_ROUND), ("inc", AUTO_ROUND), ("bitsandbytes", NF4), ("ascend", ASCEND)]
)
def test_flags(tmp_path, flag, settings):
    stored = detect_format(tmp_path, {"quantization_config": settings})
    check_quantization(flag, stored)
    with pytest.raises(StartupError, match="rounding them again"):
        check_quantization("int4", stored)
    with pytest.raises(StartupError, match=f"--quantization {flag} is for"):
        check_quantization(flag, detect_format(tmp_path, {}))


def test_float_weights_are_not_quantized_by_bitsandbytes_at_load(tiny):
    with pytest.raises(StartupError, match=r"--load-format bitsandbytes is for.*int4"):
        plan_for(tiny().folder, load_format="bitsandbytes")


def test_a_mislabelled_packing_is_refused(tiny):
    checkpoint = tiny(AutoRoundRecipe())
    with pytest.raises(StartupError, match='Set "packing_format": "auto_round:auto_gptq"'):
        checkpoint.open(quantization_config={"packing_format": "auto_round"}).read_linear(*checkpoint.linears()[1])


@pytest.mark.parametrize(
    ("part", "edit", "phrase"),
    [
        ("weight.quant_state.bitsandbytes__nf4", lambda state: state[:-2], "damaged"),
        ("weight.quant_state.bitsandbytes__nf4", lambda state: None, "missing"),
        ("weight.nested_absmax", lambda scales: scales.repeat(2), "has shape"),
        ("weight", lambda codes: codes[:-1], "has shape"),
    ],
)
def test_damaged_nf4(tiny, part, edit, phrase):
    checkpoint = tiny(Nf4Recipe())
    checkpoint.change(f"{DOWN}.{part}", edit)
    with pytest.raises(StartupError, match=f"{part}.*{phrase}"):
        checkpoint.describe()


def test_only_modelslim_may_give_a_norm_a_bias(tiny):
    checkpoint = tiny("gptq")
    checkpoint.change(f"{NORM}.bias", lambda _: checkpoint.tensors()[f"{NORM}.weight"])
    with pytest.raises(StartupError, match=f"no place for tensor {NORM}.bias"):
        plan_for(checkpoint.folder)


@pytest.mark.parametrize(
    ("kind", "name", "source", "added", "phrase"),
    [
        ("W8A8", f"{NORM}.module.weight", f"{NORM}.weight", 0, None),
        ("W8A8", f"{NORM}.module.weight", f"{NORM}.weight", 1, "no copy of"),
        ("W8A8", f"{DOWN}.div.mul_scale", f"{NORM}.weight", 0, "no place for tensor"),
        ("W8A8_DYNAMIC", f"{DOWN}.weight_offset", f"{DOWN}.weight_offset", 1, "are not 0"),
        ("W8A16", f"{DOWN}.weight_offset", f"{DOWN}.weight_offset", 0.5, "not whole numbers"),
    ],
)
def test_modelslims_other_tensors(tmp_path, kind, name, source, added, phrase):
    weight = write_modelslim(tmp_path, kind=kind, num_hidden_layers=1).get_submodule(DOWN).weight
    [path] = tmp_path.glob("*.safetensors")
    tensors = {key: each.clone() for key, each in load_file(path).items()}
    save_file(tensors | {name: tensors[source] + added}, path)

    def read():
        return plan_for(tmp_path)[2].read_linear(DOWN, *weight.shape[::-1], False)

    if phrase:
        with pytest.raises(StartupError, match=phrase):
            read()
    else:
        assert read().dequantize().equal(weight) and read().bias is None
