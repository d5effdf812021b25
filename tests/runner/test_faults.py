import math

import pytest
from safetensors.torch import load_file, save_file

from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.host import instruction_sets
from nybble.core.errors import StartupError
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start


def poison(folder, name, index, value=math.nan):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors[name][index] = value
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "deepseek_v3"])
def test_a_failing_request_leaves_its_neighbours_and_its_blocks_harmless(tmp_path, family):
    write_tiny(tmp_path, family, "awq", vocab_size=2500)
    poison(tmp_path, "model.embed_tokens.weight", 99)
    engine, healthy = start(tmp_path, enable_prefix_caching=False), request(0, [1, 2, 3], logprobs=1)
    [expected], _ = run(engine, [healthy])
    others = [
        request(1, [99] * 40),
        request(2, [5, 99, 5], prompt_logprobs=0, max_tokens=0),
        request(3, [5], allowed_token_ids=[7], bad_words=[[7]]),
    ]
    [*failed, beside], _ = run(engine, [*others, healthy])
    assert [answer.fault.is_client_error for answer in failed] == [False, False, True]
    assert beside == expected
    assert run(engine, [healthy])[0] == [expected]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(("family", "config"), [("deepseek_v3", {}), ("mixtral", {"sliding_window": 2})])
@pytest.mark.parametrize("asked", [{}, {"max_tokens": 0}])
def test_what_is_not_finite_is_never_cached(tmp_path, family, config, value, asked):
    write_tiny(tmp_path, family, "awq", **config)
    poison(tmp_path, "model.embed_tokens.weight", 99, value)
    engine, prompt = start(tmp_path, max_num_batched_tokens=16), [5] * 20 + [99] + [5] * 60
    for attempt in range(2):
        [answer], load = run(engine, [request(attempt, prompt, **asked)])
        assert "not finite" in answer.fault.message
        assert not answer.token_ids
    assert load.prefix_hit_tokens == 16


@pytest.mark.parametrize(("name", "index"), [("model.layers.1.mlp.up_proj.weight", 3), ("model.norm.weight", 0)])
def test_damaged_weights_are_found_at_the_start(tmp_path, name, index):
    write_tiny(tmp_path)
    poison(tmp_path, name, index)
    with pytest.raises(StartupError, match="not finite"):
        start(tmp_path, quantization="int4")


def spoil(monkeypatch, backend, operation):
    """But not a product with the vocabulary's table, which is checked before all others."""
    right = getattr(backend, operation)

    def wrong(*arguments):
        y = right(*arguments)
        return y if operation == "linear" and y.shape[1] == 384 else y * 1.125

    monkeypatch.setattr(backend, operation, wrong)


@pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels")
@pytest.mark.parametrize(
    ("family", "operation", "words"),
    [
        ("qwen2", "linear", r"w4a8 kernel.*layers\.0\.self_attn\.q_proj \(128 inputs"),
        ("qwen2", "gated_linear", r"gated w4a8 kernel.*layers\.1\.mlp \(5 rows"),
        ("qwen2", "paged_attention", "heads of size 32"),
        ("deepseek_v3", "latent_attention", "96 cached values"),
        ("mixtral", "experts", "2 of 4 experts"),
    ],
)
def test_a_wrong_kernel_is_named_with_its_shape(tmp_path, monkeypatch, family, operation, words):
    write_tiny(tmp_path, family, "awq")
    spoil(monkeypatch, CpuBackend, operation)
    with pytest.raises(StartupError, match=words):
        start(tmp_path, enforce_eager=True)
