import json

import psutil
import pytest

from nybble.backends.cuda.platform import CudaPlatform
from nybble.backends.memory import HugePages
from nybble.core.devices import Device
from nybble.core.errors import StartupError
from tests.support.checkpoints import write_tiny
from tests.support.engines import request, run, start
from tests.support.ranks import Rank, plan_for

GIB = 2**30
TOKEN = 130 * 2**10  # Of the 8B model's cache on a CPU: 128 KiB of 16-bit integers, and their scales.
LLAMA_8B = {  # 8.03 billion weights.
    "model_type": "llama",
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))

    def make(gib, **options):
        device = Device(kernels="avx2", threads=8, free_bytes=gib * GIB)
        return plan_for(tmp_path, [device], load_format="dummy", **options)[0]

    return make


def test_a_context_that_does_not_fit_shrinks_and_says_so(plan):
    small = plan(24)
    [rank], limits = small.ranks, small.limits
    assert rank.weight_bytes == pytest.approx(2 * 8.03e9 + 6.98e9 / 128 + 128256 * 4096 * 17 / 32, rel=1e-3)
    assert rank.cache_bytes == limits.context_length * TOKEN
    assert 0 <= 0.9 * 24 * GIB - rank.weight_bytes - rank.step_bytes - rank.cache_bytes < 16 * TOKEN
    assert f"cut to {limits.context_length:,} tokens" in small.notes[0]
    with pytest.raises(StartupError, match=f"Lower --max-model-len to {limits.context_length}"):
        plan(24, max_model_len=131072)
    assert not plan(24, max_model_len=limits.context_length).notes


def test_the_shortlist_gives_way_to_a_context_that_was_asked_for(plan):
    longest = plan(24, enable_head_shortlist=False).limits.context_length
    squeezed = plan(24, max_model_len=longest)
    assert plan(24).limits.context_length < longest == squeezed.limits.context_length
    assert not squeezed.ranks[0].shortlist
    assert "shortlist does not fit" in squeezed.notes[-1]


def test_a_large_host_gives_one_context_but_not_all_of_its_memory(plan):
    assert plan(48).limits.context_length == 131072
    assert 16 * GIB < plan(1000).ranks[0].cache_bytes < 250 * GIB
    assert plan(1000, max_model_len=64, max_num_seqs=2).limits.num_kv_blocks == 8


def test_the_advice_for_a_model_that_does_not_fit_works(plan):
    with pytest.raises(StartupError, match=r"weights take 15\.3 GiB.*--quantization int4"):
        plan(12)
    assert plan(12, quantization="int4").limits.context_length > 8192


def test_a_quantized_model_is_not_told_to_quantize(plan):
    with pytest.raises(StartupError, match="smaller model"):
        plan(4, hf_overrides={"quantization_config": {"quant_method": "awq"}})


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])
def test_no_float_matrix_takes_more_than_was_planned(tmp_path, monkeypatch, family, stored):
    """The linear layers' float32 is halved, but not that of tables, routers and MLA's kv_b_proj."""
    write_tiny(tmp_path, family, torch_dtype=stored, tie_word_embeddings=False)
    sizes, allocate = [], HugePages.allocate
    monkeypatch.setattr(HugePages, "allocate", lambda pages, size: sizes.append(size) or allocate(pages, size))
    planned = Rank(tmp_path, max_model_len=64).share.weight_bytes
    assert 0.9 * planned < sum(sizes) < 1.001 * planned  # So small a kv_b_proj has a little padding.


def test_room_is_left_for_unpacking(plan):
    weights = plan(24, enable_head_shortlist=False).ranks[0].weight_bytes
    with pytest.raises(StartupError, match=r"loading them 224\.0 MiB more"):
        plan(weights / GIB + 0.2, gpu_memory_utilization=1, enable_head_shortlist=False, max_num_batched_tokens=16)


def test_a_leader_has_room_to_unpack_its_whole_quantized_head(tmp_path):
    """The head's codes take a byte each meanwhile: 128,256 x 4,096 are 501 MiB."""
    quantization = {"quant_method": "gptq", "bits": 8, "group_size": 128, "lm_head": True}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"quantization_config": quantization}))
    devices = [Device(kernels="avx2", threads=8, free_bytes=GIB)] * 2
    with pytest.raises(StartupError, match=r"On rank 0.*loading them 501\.0 MiB more"):
        plan_for(tmp_path, devices, load_format="dummy", tensor_parallel_size=2)


@pytest.mark.parametrize(("ranks", "options", "size"), [(1, {}, "2.6"), (2, {"enable_expert_parallel": True}, "1.3")])
def test_a_gpu_has_room_to_stack_one_layers_experts(tmp_path, ranks, options, size):
    """Mixtral 8x7B's are 8 x 3 x 4,096 x 14,336 values of 2 bytes: 2.6 GiB."""
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral", "num_hidden_layers": 4}))
    gpus = [Device(kind="cuda", kernels="triton", free_bytes=13 * GIB // ranks)] * ranks
    with pytest.raises(StartupError, match=f"loading them {size} GiB more"):
        plan_for(tmp_path, gpus, load_format="dummy", tensor_parallel_size=ranks, **options)


def test_a_context_past_the_models_own_may_be_allowed(plan):
    long = plan(64, max_model_len=200_000, allow_long_max_model_len=True)
    assert long.limits.context_length == 200_000
    assert "may degrade" in long.notes[0]


def test_a_mistyped_override_is_pointed_out(plan):
    [note] = plan(48, hf_overrides={"max_position_embedding": 64, "num_hidden_layers": 2}).notes
    assert note.endswith("no effect: max_position_embedding.")


def test_exact_sizes_are_honoured(plan):
    limits = plan(24, num_gpu_blocks_override=10, block_size=5, max_num_batched_tokens=7).limits
    assert (limits.num_kv_blocks, limits.context_length, limits.max_num_batched_tokens, limits.max_num_seqs) == (
        10,
        50,
        7,
        7,
    )
    assert plan(24, kv_cache_memory_bytes=GIB).limits.num_kv_blocks == GIB // (16 * TOKEN)
    assert plan(24, kv_cache_memory_bytes=GIB, dtype="float32").limits.num_kv_blocks == 256
    assert plan(24, enable_chunked_prefill=False, max_model_len=3000).limits.max_num_batched_tokens == 3000


def test_without_chunked_prefill_the_step_shrinks_with_the_context(plan):
    small = plan(24, enable_chunked_prefill=False)
    [rank] = small.ranks
    assert 8192 < small.limits.context_length == small.limits.max_num_batched_tokens < 131072
    assert rank.weight_bytes + rank.step_bytes + rank.cache_bytes <= 0.9 * 24 * GIB


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_model_len": 131073}, "own limit of 131072"),
        ({"max_model_len": 1}, "Raise --max-model-len"),
        ({"num_gpu_blocks_override": 10**6}, "Lower --num-gpu-blocks-override"),
        ({"num_gpu_blocks_override": 2, "max_model_len": 33}, "raise --num-gpu-blocks-override"),
        ({"kv_cache_memory_bytes": 100}, "raise --kv-cache-memory-bytes"),
        ({"gpu_memory_utilization": 0.1}, "raise --gpu-memory-utilization"),
        ({"block_size": 2**30}, "--block-size"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "--max-num-batched-tokens is 64"),
    ],
)
def test_limits_that_cannot_be_met_name_the_flag(plan, options, words):
    with pytest.raises(StartupError, match=words):
        plan(24, **options)


def test_room_is_kept_for_a_gpus_libraries(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(CudaPlatform, "library_bytes", GIB)
    monkeypatch.setattr(CudaPlatform, "collective_bytes", GIB // 2)

    def unused(ranks=1, **options):
        gpus = [Device(kind="cuda", kernels="triton", free_bytes=24 * GIB)] * ranks
        rank = plan_for(tmp_path, gpus, load_format="dummy", tensor_parallel_size=ranks, **options)[0].ranks[0]
        return (24 * GIB - rank.weight_bytes - rank.step_bytes - rank.cache_bytes) / GIB

    assert unused() == pytest.approx(2.4, abs=0.01)  # The tenth that the default leaves is enough.
    assert unused(gpu_memory_utilization=1) == pytest.approx(1, abs=0.01)
    assert unused(2, gpu_memory_utilization=1) == pytest.approx(1.5, abs=0.01)
    all_of_it = int((unused(kv_cache_memory_bytes=GIB) + 0.5) * GIB)
    with pytest.raises(StartupError, match=r"less 1\.0 GiB for the device's libraries.*Lower --kv-cache-memory-bytes"):
        unused(kv_cache_memory_bytes=all_of_it)


def test_the_cache_is_touched_only_as_it_is_used(tmp_path):
    config = {"model_type": "llama", "vocab_size": 64, "hidden_size": 256, "intermediate_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    before = psutil.Process().memory_info().rss
    engine = start(tmp_path, load_format="dummy", kv_cache_memory_bytes=GIB, dtype="float16")
    run(engine, [request(n, [n] * 100) for n in range(4)])
    assert engine.ready.plan.ranks[0].cache_bytes == GIB
    assert psutil.Process().memory_info().rss - before < GIB / 10
