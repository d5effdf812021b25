"""The plan's memory against what each rank's process really holds, with its cache full and after its largest step."""

import json
from contextlib import closing

import pytest
from safetensors.torch import load_file, save_file

from nybble.checkpoint.files import locate
from nybble.core.settings import Settings
from nybble.executor.multiprocess import MultiprocessEngine
from tests.support.checkpoints import write_tiny
from tests.support.engines import process_of, request

LARGE = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 8192,
}
LARGE_LAYERS = 14
FULL = {"num_gpu_blocks_override": 128, "max_num_batched_tokens": 512, "max_model_len": 2048}


def write_large(folder, weight_format):
    """Its layers are copies of one, since quantizing each would take longer than the measurement."""
    write_tiny(folder, "llama", weight_format, num_hidden_layers=1, **LARGE)
    weights, config = folder / "model.safetensors", folder / "config.json"
    one = load_file(weights)
    copies = {name.replace("layers.0.", f"layers.{layer}."): name for name in one for layer in range(LARGE_LAYERS)}
    save_file({copy: one[name].clone() for copy, name in copies.items()}, weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": LARGE_LAYERS}))


def measure(folder, prompts=([5] * 2040,), **options):
    """Each rank's planned bytes and resident bytes."""
    with closing(MultiprocessEngine(Settings(model=str(folder), **FULL | options), locate(str(folder)))) as ranks:
        plan = ranks.ready.plan
        for number, prompt in enumerate(prompts):
            ranks.send([request(number, prompt, max_tokens=1, prompt_logprobs=0)])
            while not ranks.step().outputs:
                pass
        return [
            (each.weight_bytes + each.step_bytes + each.cache_bytes, process_of(ranks, number).memory_info().rss)
            for number, each in enumerate(plan.ranks)
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weight_format", "options"),
    [("awq", {}), ("gptq-actorder", {"tensor_parallel_size": 2}), ("float", {"pipeline_parallel_size": 2})],
)
def test_the_plan_foresees_the_memory_used(tmp_path, weight_format, options):
    write_large(tmp_path / "large", weight_format)
    write_tiny(tmp_path / "tiny", "llama", weight_format)
    assert_foreseen(tmp_path, **options)


@pytest.mark.slow
def test_the_plan_foresees_the_memory_of_recurrent_states(tmp_path):
    """Snapshots fill every slot, and the slots are most of the memory."""
    heads = {"linear_num_value_heads": 32, "linear_key_head_dim": 256, "linear_value_head_dim": 256}
    write_tiny(tmp_path / "large", "qwen3_5_text", **heads)
    write_tiny(tmp_path / "tiny", "qwen3_5_text")
    prompts = [[token] * 512 for token in (5, 6, 7)]
    assert_foreseen(tmp_path, prompts=prompts, max_model_len=520)


def assert_foreseen(root, **options):
    large, tiny = (measure(root / name, **options) for name in ("large", "tiny"))

    # A tiny model's ranks stand for what the interpreter and its libraries take.
    for (planned, used), (base_planned, base_used) in zip(large, tiny, strict=True):
        ratio = (used - base_used) / (planned - base_planned)
        print(f"planned {planned / 2**20:.0f} MiB, used {ratio:.2f} of that")
        assert 0.8 < ratio < 1.1
