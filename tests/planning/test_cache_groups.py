"""How the plan divides one budget among full attention, sliding windows and recurrent states."""

import json

import pytest

from nybble.backends.base import ReferenceBackend
from nybble.core.devices import Device
from nybble.core.errors import StartupError
from nybble.core.specs import SharedCacheSpec
from nybble.layers.attention import Attention
from nybble.models.llama import Llama
from nybble.planning.summary import overview
from nybble.runner.kv_cache import allocate_kv_caches
from tests.support.checkpoints import write_tiny
from tests.support.ranks import plan_for

GIB = 2**30
GEMMA_27B = {
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
}
QWEN_27B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
}


@pytest.fixture
def plan(tmp_path):
    def make(config, gib, kind="cpu", ranks=1, **options):
        (tmp_path / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
        device = Device(kind=kind, kernels="avx2" if kind == "cpu" else "triton", free_bytes=int(gib * GIB))
        return plan_for(tmp_path, [device] * ranks, load_format="dummy", quantization="int4", **options)[0]

    return make


def test_windows_take_little_of_a_long_context(plan):
    alone, usual = (plan(GEMMA_27B, 36, max_model_len=131072, max_num_seqs=each) for each in (1, 128))
    assert 10 * GIB < alone.ranks[0].cache_bytes < 11.5 * GIB < usual.ranks[0].cache_bytes < 14 * GIB
    assert any(line.startswith("Sliding window: layers that see 1,024 tokens") for line in overview(usual))


def test_a_window_as_long_as_the_context_is_full_attention(plan):
    assert not plan(GEMMA_27B, 36, max_model_len=1024).limits.window_blocks


def test_a_model_with_only_windows_fits_any_context(plan):
    mistral = {"model_type": "mistral", "max_position_embeddings": 2**20, "sliding_window": 4096}
    assert plan(mistral, 8, "cuda").limits.context_length == 2**20


def test_what_windows_give_back_serves_more_long_requests(plan):
    gemma = plan(GEMMA_27B, 80, "cuda")
    in_windows = gemma.limits.blocks_in(1024) * 16 * 52 * 8192
    assert gemma.whole_contexts == 2 and 0.45 < in_windows / gemma.ranks[0].cache_bytes < 0.6
    mistral = plan({"model_type": "mistral", "max_position_embeddings": 32768, "sliding_window": 4096}, 16, "cuda")
    assert mistral.whole_contexts >= 16


@pytest.mark.parametrize("change", [{"max_position_embeddings": 512}, {"full_attention_interval": 65}])
def test_states_grow_where_keys_and_values_have_no_use_for_the_memory(plan, change):
    assert plan(QWEN_27B | change, 80, "cuda").whole_contexts >= 120


def test_the_plan_shows_the_states(plan):
    found = plan(QWEN_27B, 64)
    slots, [rank] = found.limits.state_slots, found.ranks
    assert slots >= 32 and rank.state_bytes == slots * 48 * 4 * (48 * 128 * 128 + 3 * 10240)
    assert f"Recurrent states: {slots} of 149.6 MiB (running requests, drafts, snapshots)" in "".join(overview(found))


@pytest.mark.parametrize("gib", [22, 24, 32, 80])
@pytest.mark.parametrize("config", [GEMMA_27B, QWEN_27B], ids=["windows", "states"])
def test_a_context_that_is_cut_leaves_room_for_several_requests_within_the_budget(plan, config, gib):
    found = plan(config, gib, "cuda")
    limits, [rank] = found.limits, found.ranks
    used = rank.weight_bytes + rank.step_bytes + rank.cache_bytes
    assert 0 <= 0.9 * gib * GIB - used < GIB / 5
    assert limits.state_slots >= 4 or limits.blocks_in(1024) * limits.block_size >= min(2048, limits.context_length)
    assert plan(config, gib, "cuda", max_model_len=limits.context_length).limits == limits


def test_a_cache_too_small_for_the_states_names_the_flag(plan):
    with pytest.raises(StartupError, match="raise --kv-cache-memory-bytes"):
        plan(QWEN_27B, 64, kv_cache_memory_bytes=GIB // 2)


@pytest.mark.parametrize("family", ["gemma3_text", "nemotron_h"])
def test_the_runner_allocates_what_was_planned(tmp_path, family):
    write_tiny(tmp_path, family)
    found = plan_for(tmp_path, dtype="float32", kv_cache_memory_bytes=2**22)[0]
    caches = allocate_kv_caches(ReferenceBackend(), found.ranks[0], found.limits, "float32")
    tensors = [x for each in caches if each for x in (each if isinstance(each, tuple) else (each.keys, each.values))]
    assert 0.95 * 2**22 < sum(x.nbytes for x in tensors) == found.ranks[0].cache_bytes <= 2**22


def test_a_layer_may_read_anothers_cache_and_then_stays_on_its_stage(plan, monkeypatch):
    class Reader(Attention):
        def cache_spec(self, span_of):
            return SharedCacheSpec(1)

    llama = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 128}
    whole = plan(llama, 4, num_gpu_blocks_override=8)
    monkeypatch.setattr(
        Llama, "attention", lambda self, n: (Reader if n > 1 else Attention)(self.config.attention_shape(n))
    )
    shared = plan(llama, 4, ranks=2, pipeline_parallel_size=2, num_gpu_blocks_override=8)
    assert [rank.layers for rank in shared.ranks] == [(0, 1), (1, 4)]
    assert sum(rank.cache_bytes for rank in shared.ranks) == whole.ranks[0].cache_bytes // 2
    own, *readers = allocate_kv_caches(ReferenceBackend(), shared.ranks[1], shared.limits, "float32")
    assert [each is own for each in readers] == [True, True]
    with pytest.raises(StartupError, match=r"share a KV cache .* on one stage\. Lower it to 2"):
        plan(llama, 4, ranks=3, pipeline_parallel_size=3)
