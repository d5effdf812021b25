"""`nybble quantize` runs a hybrid's recurrences on the Triton kernels."""

import pytest
import torch
from safetensors.torch import load_file

from nybble.core.settings import Settings
from nybble.quantize.job import quantize
from nybble.quantize.recipe import Recipe
from tests.support.quantizing import some_text, write_uneven


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen3_5_text", {"layer_types": ["linear_attention"]}), ("nemotron_h", {"hybrid_override_pattern": "M"})],
)
def test_a_gpu_finds_the_scales_that_the_cpu_does(tmp_path, interpreted, family, config):
    source = write_uneven(tmp_path / "float", family, num_hidden_layers=1, max_position_embeddings=16, **config)
    (tmp_path / "text").write_text(some_text(0, 100))
    interpreted(90)
    for device in "cpu", "cuda":
        recipe = Recipe(group_size=32, calibration=tmp_path / "text", samples=1)
        quantize(Settings(model=str(source), device=device), tmp_path / device, recipe)
    on_cpu, on_gpu = (load_file(tmp_path / device / "nybble.folds") for device in ("cpu", "cuda"))
    [name] = (name for name in on_cpu if "out_proj" in name)
    assert on_cpu[name].log().std() > 0.05
    torch.testing.assert_close(on_gpu[name], on_cpu[name], rtol=0.05, atol=0)
