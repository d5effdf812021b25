"""Recognizing and refusing formats, from config files alone."""

import json

import pytest

from nybble.checkpoint.config import read_config
from nybble.checkpoint.formats import detect_format
from nybble.core.errors import StartupError

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 64]}
MODELOPT = {"quant_method": "modelopt"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def ct(weights=(), group=(), **settings):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, **dict(weights)}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, **dict(group)}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | settings


@pytest.mark.parametrize(
    ("config", "name", "description"),
    [
        ({}, "float", "float"),
        ({"quantization_config": None}, "float", "float"),
        ({"quantization_config": AWQ}, "awq", "AWQ, 4 bits, groups of 128"),
        ({"quantization_config": FP8}, "fp8", "FP8, blocks of 128 by 64"),
        ({"text_config": {"quantization_config": AWQ}}, "awq", "AWQ, 4 bits, groups of 128"),
        ({"llm_config": {"quantization_config": AWQ}}, "awq", "AWQ, 4 bits, groups of 128"),
        ({"quantization_config": GPTQ | {"bits": 8, "group_size": -1}}, "gptq", "GPTQ, 8 bits, per channel"),
        ({"quantization_config": GPTQ | {"desc_act": True}}, "gptq", "GPTQ, 4 bits, groups of 128, act-order"),
        (
            {"quantization_config": GPTQ | {"dynamic": {"-:a": {"bits": 2}, "-:b": False, "c": {"bits": 8}}}},
            "gptq",
            "GPTQ, 4 bits, groups of 128 and 8 bits, groups of 128",
        ),
        (
            {"quantization_config": GPTQ | {"dynamic": {"c": {"desc_act": True}}}},
            "gptq",
            "GPTQ, 4 bits, groups of 128, act-order",
        ),
        (
            {"compression_config": ct(sparsity_config={"format": "dense"}, transform_config={})},
            "compressed-tensors",
            "compressed-tensors, 4 bits, groups of 128",
        ),
        (
            {"quantization_config": ct({"strategy": None}, {"format": "pack-quantized"}, format="mixed-precision")},
            "compressed-tensors",
            "compressed-tensors, 4 bits, groups of 128",
        ),
    ],
)
def test_recognized(tmp_path, config, name, description):
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = detect_format(tmp_path, read_config(tmp_path, {}))
    assert (found.name, found.description) == (name, description)


def test_a_side_file_adds_to_config_json_but_does_not_overrule_it(tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 8, "group_size": 32, "desc_act": True}))
    assert detect_format(tmp_path, {}).description == "GPTQ, 8 bits, groups of 32, act-order"
    assert (
        detect_format(tmp_path, {"quantization_config": GPTQ}).description == "GPTQ, 4 bits, groups of 128, act-order"
    )
    assert detect_format(tmp_path, {"quantization_config": {"quant_method": "awq"}}).description.endswith("of 128")


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        (FP8 | {"fmt": "e5m2"}, "type e5m2"),
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"load_in_4bit": True}, "no quant_method"),
        (AWQ | {"version": "GEMV"}, "gemv layout"),
        (AWQ | {"version": "gemv_fast"}, "gemv_fast layout"),
        (AWQ | {"format": "marlin"}, "marlin layout"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq layout"),
        (AWQ | {"bits": 8}, "AWQ with 8 bits"),
        (GPTQ | {"bits": 5}, "GPTQ with 5 bits"),
        (GPTQ | {"dynamic": {"+:a": {"bits": 6}}}, "GPTQ with 6 bits"),
        (GPTQ | {"bits": 3, "pack_dtype": "int8"}, "3 bits and pack_dtype int8"),
        (GPTQ | {"is_marlin_format": True}, "marlin layout"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "bitblas layout"),
        (GPTQ | {"format": "gptq_p"}, "gptq_p layout"),
        (GPTQ | {"pack_dtype": "float16"}, "pack_dtype float16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation: 'hadamard'"),
        (AWQ | {"rotation": "random"}, "rotation: 'random'"),
        (AWQ | {"pack_dtype": "int16"}, "pack_dtype int16"),
        (AWQ | {"dynamic": {"a": {"bits": 8}}}, "AWQ with 8 bits"),
        (ct(sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        (ct(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (ct(format="marlin-24"), "'marlin-24'"),
        (ct(config_groups={}), "no quantized weights"),
        (ct({"type": "float"}), "4-bit float weights"),
        (ct({"num_bits": 7}), "with 7 bits"),
        (ct({"strategy": "token"}), "'token'"),
        (ct({"strategy": "tensor"}), "per tensor, in format 'pack-quantized'"),
        (ct({"type": "float", "num_bits": 6, "group_size": 32}, format="mxfp6-pack-quantized"), "6-bit float"),
        (ct({"type": "float", "num_bits": 8, "symmetric": False}, format="float-quantized"), "asymmetric 8-bit float"),
        (ct({"num_bits": 8}, format="dense"), "'dense'"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "ModelOpt with quant_algo 'NVFP4_AWQ'"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "'MIXED_PRECISION'"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8"),
        (MODELOPT, "quant_algo None"),
    ],
)
def test_unsupported(tmp_path, settings, phrase):
    with pytest.raises(StartupError, match=f"{phrase}.* is not supported.*--quantization int4"):
        detect_format(tmp_path, {"quantization_config": settings})


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [("awq", "JSON object"), (AWQ | {"group_size": "big"}, "group_size"), ({"quant_method": "gptq"}, "bits")],
)
def test_malformed(tmp_path, settings, phrase):
    with pytest.raises(StartupError, match=f"quantization_config in .*config.json.*{phrase}"):
        detect_format(tmp_path, {"quantization_config": settings})
