from pathlib import Path

import pytest

from nybble.cli.invocation import FOREIGN_FLAGS
from nybble.compat import flags as compat
from nybble.compat.options import settings_from_keywords
from tests.cli.lines import DEFAULTS, changes, invocation, refusal

NO_EFFECT = [flag for flag in FOREIGN_FLAGS if flag.field in compat.NO_EFFECT]
REFUSED = [flag for flag in FOREIGN_FLAGS if flag.field in compat.REFUSED]
LMDEPLOY = {
    "port": 23333,
    "block_size": 64,
    "max_num_batched_tokens": 8192,
    "stream_gap_seconds": 0.5,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 1,
    "cache_max_entry_count": 0.8,
    "allow_long_max_model_len": True,
}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model-format hf --quant-policy 0 --rope-scaling-factor 0.0", {}),
        (
            "--server-name ::1 --server-port 5 --model-name a --tp 4",
            {"host": "::1", "port": 5, "served_model_name": ["a"], "tensor_parallel_size": 4},
        ),
        (
            "--session-len 9 --max-batch-size 3 --eager-mode",
            {"max_model_len": 9, "max_num_seqs": 3, "enforce_eager": True},
        ),
        ("--cache-block-seq-len 32 --quant-policy 8", {"block_size": 32, "kv_cache_dtype": "int8"}),
        ("--no-enable-chunked-prefill", {"enable_chunked_prefill": False, "stream_gap_seconds": None}),
        ("--max-prefill-token-num 1k", {"max_num_batched_tokens": 1000, "stream_gap_seconds": None}),
        (
            "--speculative-draft-model d --speculative-num-draft-tokens 3",
            {"speculative_config": {"model": "d", "num_speculative_tokens": 3}},
        ),
        ("--cache-max-entry-count 0.6 --model-format awq", {"cache_max_entry_count": 0.6, "quantization": "awq"}),
        ("--cache-max-entry-count 300", {"num_gpu_blocks_override": 300}),
        ("--cache-max-entry-count 1.0", {"cache_max_entry_count": 1}),
        ("--allow-origins=[]", {"allowed_origins": []}),
        ("--tp 8 --dp 4 --ep 8", {"tensor_parallel_size": 2, "data_parallel_size": 4, "enable_expert_parallel": True}),
        ("-q int4 --model-format hf", {"quantization": "int4"}),
        ("--ep 4", {"tensor_parallel_size": 4, "enable_expert_parallel": True}),
        ("--ep 4 --dp 2", {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}),
        ("--api-keys a b --log-level ERROR", {"api_key": ["a", "b"], "log_level": "error", "allowed_origins": ["*"]}),
        ("--ssl", {"ssl_keyfile": "key", "ssl_certfile": "certificate"}),
    ],
)
def test_lmdeploys_spellings_and_defaults(flags, expected, monkeypatch):
    monkeypatch.setenv("SSL_KEYFILE", "key")
    monkeypatch.setenv("SSL_CERTFILE", "certificate")
    assert (
        changes(f"api_server {flags} m")
        == changes(f"api_server m {flags}")
        == {name: value for name, value in (LMDEPLOY | expected).items() if value != DEFAULTS[name]}
    )


def test_vllms_variables_are_defaults(monkeypatch, capsys):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "4")
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert changes("m") == {"device": "cpu", "kv_cache_memory_bytes": 2**32, "allow_long_max_model_len": True}
    assert changes("m --kv-cache-memory-bytes 5 --no-allow-long-max-model-len") == {
        "device": "cpu",
        "kv_cache_memory_bytes": 5,
    }
    assert "kv_cache_memory_bytes" not in changes("m --device cuda")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "4GB")
    assert "number of GiB" in refusal("serve m", capsys)[1]


def typed(flag, name):
    return name if flag.nargs == 0 else f"{name} {'pytorch' if name == '--backend' else 7}"


def test_flags_that_only_tune_change_nothing_and_are_named_in_one_line():
    line = " ".join(typed(flag, flag.names[0]) for flag in NO_EFFECT) + " -O3 --compilation-config.mode 3"
    [note] = invocation(f"m {line}").notes
    assert not changes(f"m {line}")
    assert all(flag.names[0] in note for flag in NO_EFFECT)
    assert not invocation("m").notes


def test_command_lines_for_hybrid_models_run_or_say_what_to_change(capsys):
    tuning = (
        "--mamba_ssm_cache_dtype float16 --mamba-cache-dtype auto --mamba-cache-mode align --mamba-block-size 8 "
        "--mamba-backend flashinfer --enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds 5 "
        "--gdn-prefill-backend triton --no-disable-hybrid-kv-cache-manager"
    )
    assert not changes(f"m {tuning}") and "--gdn-prefill-backend" in invocation(f"m {tuning}").notes[0]
    assert "Leave it out: the chat template" in refusal("serve m --reasoning-parser-plugin nano_v3.py", capsys)[1]
    assert "Use the method ngram" in refusal("serve m -sc.method medusa", capsys)[1]


def test_what_is_not_built_is_refused_by_name(capsys):
    for flag in REFUSED:
        for name in flag.names:
            code, message = refusal(f"serve m {typed(flag, name)}", capsys)
            assert code == 1
            assert flag.names[0] in message and compat.REFUSED[flag.field].name in message


def test_speculation_is_spelled_alike_in_flags_and_keywords(caplog):
    typed = invocation("m --speculative-draft-model d --num-speculative-tokens 2 -sc.enforce_eager true")
    keywords = {"speculative_draft_model": Path("d"), "num_speculative_tokens": 2, "speculative_algorithm": None}
    settings = settings_from_keywords({"model": "m", "speculative_config": {"enforce_eager": True}, **keywords})
    assert settings == typed.settings and settings.speculative_config == {"model": "d", "num_speculative_tokens": 2}
    assert caplog.messages == typed.notes == ["These keys of --speculative-config have no effect: enforce_eager."]
