"""FP8, FP4 and signed bytes, as compressed-tensors, ModelOpt, Mistral, FBGEMM and gpt-oss store them."""

import json
import random

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, preset_name_to_scheme
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nybble.checkpoint.formats import check_quantization, detect_format
from nybble.checkpoint.reader import open_checkpoint
from nybble.core.codes import BlockCodes, PackedCodes
from nybble.core.errors import StartupError
from nybble.core.settings import Settings
from nybble.core.specs import MatrixSlice
from nybble.planning.inventory import take_inventory
from tests.support.checkpoints import write_tiny
from tests.support.scaled_recipes import GPT_OSS, KINDS, SCALED, compress
from tests.support.weight_forms import form_spec

DOWN = "model.layers.0.mlp.down_proj"
SHAPE = DOWN, 320, 128, False


def assert_exact(found, expected):
    """NVFP4's three factors may be multiplied in any order."""
    assert_close(found, expected, rtol=4e-7, atol=0)


def opened(folder, tensors, settings):
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return open_checkpoint(folder, {"quantization_config": settings}, dummy=False)


def forms(folder, *, from_config):
    inventory = take_inventory(Settings(model=str(folder)), folder, from_config=from_config)
    return {name: group.spec for group in inventory.groups for name, _, _ in group.members}


@pytest.mark.parametrize("name", SCALED)
def test_every_module_and_any_part_is_read_exactly_and_as_described(tiny, name):
    model, rng = tiny(name), random.Random(0)
    checkpoint = model.describe()
    for linear in model.linears():
        assert_exact(checkpoint.read_linear(*linear).dequantize(), model.oracle.get_parameter(f"{linear[0]}.weight"))
    whole, spec = model.oracle.get_parameter(f"{DOWN}.weight"), checkpoint.describe_linear(*SHAPE)
    assert not spec.is_float
    for step in 1, 1, 8, 16, 32, 64:
        part = MatrixSlice(*(tuple(sorted(rng.sample(range(0, size + 1, step), 2))) for size in (128, 320)))
        weight = checkpoint.read_linear(*SHAPE, part)
        assert_exact(weight.dequantize(), whole[slice(*part.outputs), slice(*part.inputs)])
        assert weight.group_size == spec.cut(part).group_size
        assert not spec.is_integer or weight.order is not None or weight.spec == spec.cut(part)
    assert forms(model.folder, from_config=True) == forms(model.folder, from_config=False)


@pytest.mark.parametrize("kind", KINDS)
def test_what_the_library_decompresses(tmp_path, kind):
    tensors, _ = compress(torch.randn(128, 320, generator=torch.Generator().manual_seed(0)), kind)
    layout, weights, _ = KINDS[kind]
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    theirs = BaseCompressor.get_value_from_registry(layout).decompress(tensors, scheme)["weight"]
    stored = {f"{DOWN}.{name}": each for name, each in tensors.items()}
    ours = opened(tmp_path, stored, SCALED[f"ct-{kind}"].config([])).read_linear(*SHAPE).dequantize()
    assert_close(ours, theirs.float(), rtol=2**-8 if kind == "nvfp4" else 0, atol=0)  # That one it gives in bfloat16.


def test_what_transformers_makes_of_gpt_oss(tmp_path):
    generator, stack = torch.Generator().manual_seed(0), "mlp.experts.gate_up_proj"
    blocks = torch.randint(256, (3, 80, 2, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 80, 2), generator=generator, dtype=torch.uint8)
    bias = torch.randn(3, 80, generator=generator)
    tensors = {f"{stack}_blocks": blocks, f"{stack}_scales": scales, f"{stack}_bias": bias}
    checkpoint = opened(tmp_path, tensors, json.loads(transformers.Mxfp4Config().to_json_string(use_diff=False)))
    theirs = convert_moe_packed_tensors(blocks, scales).float()
    for expert in range(3):
        for parity, projection in enumerate(["gate_proj", "up_proj"]):
            weight = checkpoint.read_linear(f"mlp.experts.{expert}.{projection}", 64, 40, True)
            assert weight.dequantize().equal(theirs[expert, :, parity::2].T)
            assert weight.bias.equal(bias[expert, parity::2])
    checkpoint.refuse_surplus()


@pytest.mark.parametrize(("form", "codes"), [("nvfp4", PackedCodes), ("mxfp4", PackedCodes), ("w8a8", BlockCodes)])
def test_codes_stay_in_the_file_and_have_the_form_that_back_ends_are_tested_on(tiny, form, codes):
    checkpoint = tiny(f"ct-{form}").open()
    assert checkpoint.describe_linear(*SHAPE) == form_spec(form, 320, 128)
    for part in None, MatrixSlice((16, 32), (128, 256)):
        assert isinstance(checkpoint.read_linear(*SHAPE, part).codes, codes)


def test_every_finite_fp8_scale_is_read_exactly(tmp_path):
    scales = torch.tensor([byte for byte in range(256) if byte % 128 != 127], dtype=torch.uint8)
    scales, ones = scales.view(torch.float8_e4m3fn)[:, None], torch.full((254, 8), 0x22, dtype=torch.uint8)
    tensors = {"a.weight": ones, "a.weight_scale": scales, "a.weight_scale_2": torch.tensor(1.0)}
    checkpoint = opened(tmp_path, tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert checkpoint.read_linear("a", 16, 254, False).dequantize().equal(scales.float().expand(254, 16))


def test_fp4_in_a_file_whose_data_is_not_aligned(tiny):
    model = tiny("ct-mxfp4")
    content = model.path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    model.path.write_bytes((end - 7).to_bytes(8, "little") + content[8:end] + b" " + content[end:])
    model.assert_reads_exactly()


def test_one_scale_may_serve_a_whole_stack_and_axes_of_one_do_not_count(tmp_path):
    values = torch.randn(3, 256, 256, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    stack, blocks = "a.experts.down_proj", torch.tensor([[1.0, 2], [3, 4]])
    tensors = {stack: values, f"{stack}_weight_scale": torch.tensor(0.5), f"{stack}_input_scale": torch.tensor(2.0)}
    tensors |= {"b.weight": values[0].clone(), "b.weight_scale": blocks.view(2, 1, 2, 1)}
    layers = {"a.experts": {"quant_algo": "FP8"}, "b": {"quant_algo": "fp8_pb_wo"}}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    checkpoint = opened(tmp_path, tensors, settings)
    for expert, stored in enumerate(values.float()):
        assert checkpoint.read_linear(f"a.experts.{expert}.down_proj", 256, 256, False).dequantize().equal(stored / 2)
    expected = values[0].float() * torch.kron(blocks, torch.ones(128, 128))
    assert checkpoint.read_linear("b", 256, 256, False).dequantize().equal(expected)
    checkpoint.refuse_surplus()


def test_gpt_oss_is_planned_with_only_its_experts_quantized(tmp_path):
    write_tiny(tmp_path, "qwen3_moe", GPT_OSS, experts="stacked", num_hidden_layers=1)
    stored = forms(tmp_path, from_config=False)
    assert forms(tmp_path, from_config=True) == stored
    assert all(spec.is_integer == (".experts." in name) for name, spec in stored.items())


def test_modelopts_own_file_is_enough_and_its_wildcards_count(tiny):
    model = tiny("modelopt-nvfp4")
    config = json.loads((model.folder / "config.json").read_text())
    (model.folder / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "model.layers.*.self_attn*"]}
    (model.folder / "hf_quant_config.json").write_text(json.dumps({"producer": {"a": 1}, "quantization": settings}))
    assert model.describe().format.description == "ModelOpt, NVFP4"
    planned = forms(model.folder, from_config=True)
    assert all(spec.is_integer == (".mlp." in name) for name, spec in planned.items())


def test_a_checkpoint_that_quantizes_only_its_cache_is_floats(tiny):
    model = tiny()
    model.change("model.layers.0.self_attn.k_scale", lambda _: torch.ones(1))
    with pytest.raises(StartupError, match=r"no place for tensor .*k_scale"):
        model.describe()
    for settings in (
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8}},
        {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"},
    ):
        for checkpoint in (
            model.describe(quantization_config=settings),
            model.open(dummy=True, quantization_config=settings),
        ):
            assert checkpoint.describe_linear(*SHAPE).is_float and checkpoint.format.can_round


@pytest.mark.parametrize(
    ("name", "part"),
    [
        *(("ct-nvfp4", part) for part in ("weight_packed", "weight_scale", "weight_global_scale")),
        *(("modelopt-mixture", part) for part in ("weight", "weight_scale", "weight_scale_2")),
        ("ct-w8a8-asymmetric", "weight_zero_point"),
        ("ct-mxfp8", "weight_scale"),
        ("mistral", "weight_scale_inv"),
    ],
)
def test_a_misshapen_mistyped_or_missing_tensor_is_refused_by_name(tiny, name, part):
    model, tensor = tiny(name), f"{DOWN}.{part}"
    stored = model.tensors()[tensor]
    for wrong, phrase in (torch.stack([stored] * 2), "has shape"), (stored.double(), "has type F64"), (None, "missing"):
        model.change(tensor, lambda _, wrong=wrong: wrong)
        with pytest.raises(StartupError, match=f"{tensor} .*{phrase}"):
            model.describe()


def test_tensors_that_would_change_the_answer_are_not_passed_over(tiny):
    model = tiny("modelopt-nvfp4")
    model.change(f"{DOWN}.pre_quant_scale", lambda _: torch.ones(320))
    with pytest.raises(StartupError, match=r"no place for tensor .*pre_quant_scale"):
        model.describe()


def test_bytes_that_hold_more_bits_than_the_config_says(tiny):
    model = tiny("ct-w4a8-bytes")
    model.change(f"{DOWN}.weight", lambda values: values * 2)
    with pytest.raises(StartupError, match=f"{DOWN}.weight has values.*4 bits"):
        model.open().read_linear(*SHAPE)


def test_the_targets_decide_between_groups_whose_tensors_look_alike(tiny):
    model = tiny("ct-w8a8")
    narrow = {"targets": ["re:.*unused"], "weights": {"num_bits": 4, "strategy": "channel"}}
    config = json.loads((model.folder / "config.json").read_text())
    config["quantization_config"]["config_groups"] = {"first": narrow} | config["quantization_config"]["config_groups"]
    (model.folder / "config.json").write_text(json.dumps(config))
    assert model.assert_reads_exactly().describe_linear(*SHAPE).bits == 8


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A8", "NVFP4", "MXFP4", "MXFP8A16"])
def test_the_librarys_presets_are_accepted_and_the_log_mentions_their_activations(tmp_path, preset):
    groups = {"group_0": preset_name_to_scheme(preset, ["Linear"])}
    settings = json.loads(json.dumps(QuantizationConfig(config_groups=groups).model_dump(), default=str))
    found = detect_format(tmp_path, {"quantization_config": settings | {"format": "mixed-precision"}})
    assert bool(found.notes()) != preset.endswith("A16")
    assert found.can_round == ("FP8" in preset)


@pytest.mark.parametrize(
    ("name", "accepted", "refused"),
    [
        ("ct-channel", "compressed-tensors int4 int8", "fp8"),
        ("ct-mixture", "compressed-tensors", "int4 int8"),
        ("modelopt-tensor", "modelopt int4", "compressed-tensors"),
        ("modelopt-nvfp4", "modelopt modelopt_fp4 modelopt_mixed", "int4 mxfp4"),
        ("mistral", "fp8 int8", "fbgemm_fp8"),
        ("fbgemm", "fbgemm_fp8 int4", "modelopt"),
        ("gpt-oss", "mxfp4 int4 int8", "fp8"),  # Those two round its float attention.
    ],
)
def test_the_quantization_flag(tmp_path, name, accepted, refused):
    stored = detect_format(tmp_path, {"quantization_config": SCALED.get(name, GPT_OSS).config([DOWN])})
    for value in accepted.split():
        check_quantization(value, stored)
    for value in refused.split():
        with pytest.raises(StartupError, match=f"--quantization {value} is for .*Leave the flag out"):
            check_quantization(value, stored)
