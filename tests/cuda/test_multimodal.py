import pytest

pytest.importorskip("av", reason="a machine that is set up for kernels alone cannot read media")

from tests.models.test_vision import error
from tests.support.checkpoints import write_tiny
from tests.support.vision import VisionOracle, noise, user


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [
        ("qwen2_5_vl", "float16", 0.05),
        ("qwen2_vl", "bfloat16", 0.4),
        ("qwen3_vl", "float32", 1e-3),
        ("idefics3", "float16", 0.05),
        ("gemma3", "bfloat16", 0.4),
    ],
)
def test_cuda_sees_as_transformers_does(gpu, tmp_path, family, dtype, tolerance):
    oracle, images = VisionOracle(tmp_path, write_tiny(tmp_path, family, "awq")), [noise(150, 60), noise(60, 60, 1)]
    messages, options = [user("What is", *images)], {"device": "cuda", "dtype": dtype, "max_num_batched_tokens": 32}
    options |= {"num_gpu_blocks_override": 32}
    assert error(oracle, oracle.inputs(messages, images), messages, **options) < tolerance
