"""ModelOpt calibrates and exports a tiny model. Nybble must read what ModelOpt's own dequantization gives.

The package is large and is no dependency, so this runs only where nvidia-modelopt is installed.
"""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from nybble.core.settings import Settings
from nybble.planning.inventory import take_inventory
from tests.support.checkpoints import write_tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # It warns of every newer transformers.
DOWN, OUTPUTS, INPUTS = "model.layers.0.mlp.down_proj", 256, 384


@pytest.mark.parametrize(
    ("preset", "kind", "blocks"),
    [
        ("FP8_DEFAULT_CFG", "FP8QTensor", None),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8QTensor", None),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "FP8QTensor", {-1: 128, -2: 128}),
        ("MXFP8_DEFAULT_CFG", "MXFP8QTensor", {-1: 32}),
        ("NVFP4_DEFAULT_CFG", "NVFP4QTensor", {-1: 16}),
        ("W4A8_NVFP4_FP8_CFG", "NVFP4QTensor", {-1: 32}),
        ("MXFP4_DEFAULT_CFG", "MXFP4QTensor", {-1: 32}),
        ("INT8_WEIGHT_ONLY_CFG", "INT8QTensor", None),
    ],
)
def test_what_modelopt_exports(tmp_path, preset, kind, blocks):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    export = pytest.importorskip("modelopt.torch.export")
    model = write_tiny(tmp_path / "float", "llama", num_hidden_layers=1, hidden_size=OUTPUTS, intermediate_size=INPUTS)
    source = model.get_parameter(f"{DOWN}.weight").clone()
    quantization.quantize(model, copy.deepcopy(getattr(quantization, preset)), lambda m: m(torch.arange(32)[None]))
    export.export_hf_checkpoint(model, export_dir=tmp_path)

    stored = load_file(tmp_path / "model.safetensors")
    scale = stored[f"{DOWN}.weight_scale"].squeeze()
    scale = scale.reshape(-1, 1) if scale.ndim == 1 or kind == "MXFP4QTensor" else scale
    packed = getattr(quantization.qtensor, kind)(source.shape, torch.float32, stored[f"{DOWN}.weight"])
    theirs = packed.dequantize(scale=scale, double_scale=stored.get(f"{DOWN}.weight_scale_2"), block_sizes=blocks)
    assert (theirs - source).norm() < 0.15 * source.norm()

    settings = Settings(model=str(tmp_path))
    read, planned = (take_inventory(settings, tmp_path, from_config=each) for each in (False, True))
    assert_close(read.checkpoint.read_linear(DOWN, INPUTS, OUTPUTS, False).dequantize(), theirs, rtol=4e-7, atol=0)
    quantized = [
        {group.role: group.spec for group in each.groups if not group.spec.is_float} for each in (read, planned)
    ]
    assert quantized[0] == quantized[1]
