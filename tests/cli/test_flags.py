import shlex
from pathlib import Path

import pytest
from msgspec.structs import asdict

from nybble.cli import quantize
from nybble.cli.chat import ChatArguments
from nybble.cli.flags import flags_of
from nybble.cli.invocation import ENGINE_FLAGS, FOREIGN_FLAGS, OTHER_FORMS, PLAN_FLAGS, SERVER_FLAGS
from nybble.cli.main import parse
from nybble.compat import flags as compat
from nybble.core.settings import DEFAULT_GAP_SECONDS, MediaLimit
from nybble.quantize.recipe import SAMPLE_TOKENS, Recipe
from tests.cli.lines import changes, refusal

ROOT = Path(__file__).parents[2]
SECTIONS = {
    "Engine": ENGINE_FLAGS,
    "Server": SERVER_FLAGS,
    "Other forms": OTHER_FORMS,
    "Plan": PLAN_FLAGS,
    "Chat": flags_of(ChatArguments),
}
NO_EFFECT = [flag for flag in FOREIGN_FLAGS if flag.field in compat.NO_EFFECT]
REFUSED = [flag for flag in FOREIGN_FLAGS if flag.field in compat.REFUSED]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m", {}),
        ("--model m", {}),
        ("m --max_model_len=32k", {"max_model_len": 32_000}),
        ("m --max-model-len 32K", {"max_model_len": 32_768}),
        ("m --max-model-len auto", {}),
        ("m --max-model-len -1", {}),
        ("m --kv-cache-memory-bytes 1.5G", {"kv_cache_memory_bytes": 3 * 2**29}),
        ("m --kv-cache-memory-bytes 2GiB", {"kv_cache_memory_bytes": 2**31}),
        ("m --kv-cache-memory-bytes '2 GB'", {"kv_cache_memory_bytes": 2 * 10**9}),
        ("-q int4 -tp 2 m", {"quantization": "int4", "tensor_parallel_size": 2}),
        ("m -pp 2 -dp=3 -ep", {"pipeline_parallel_size": 2, "data_parallel_size": 3, "enable_expert_parallel": True}),
        ("m --tensor-parallel 2 --max_model=5", {"tensor_parallel_size": 2, "max_model_len": 5}),
        ("m --no-enable-prefix-caching --enforce-eager", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("m --disable_chunked_prefill --disable-log-requests", {"enable_chunked_prefill": False}),
        (
            "--enable-chunked-prefill False m --disable-prefix-caching=false --enforce-eager True",
            {"enable_chunked_prefill": False, "enforce_eager": True},
        ),
        (
            "m --kv-cache-dtype int8 -sc.method none",
            {"kv_cache_dtype": "int8", "speculative_config": {"method": "none"}},
        ),
        (
            """m -sc '{"prompt_lookup_min": 2}' --speculative-model [ngram] --ngram-prompt-lookup-max 4""",
            {"speculative_config": {"model": "[ngram]", "prompt_lookup_min": 2, "prompt_lookup_max": 4}},
        ),
        (
            "m --limit-mm-per-prompt.image.count 4 --limit-mm-per-prompt.image.width 5",
            {"limit_mm_per_prompt": {"image": MediaLimit(count=4, width=5)}},
        ),
        ("m -cc.mode 3 -cc.cudagraph_mode=NONE", {}),
        ("m --disable-metrics --enable-metrics --disable-log-stats", {"disable_log_stats": True}),
        ("m --device-memory-utilization 0.5 --dtype half", {"gpu_memory_utilization": 0.5, "dtype": "half"}),
        ("m --served-model-name a b --api-key x --api-key y", {"served_model_name": ["a", "b"], "api_key": ["x", "y"]}),
        ("""m --allowed-origins '["https://a"]'""", {"allowed_origins": ["https://a"]}),
        ("m --limit-mm-per-prompt image=4,video=0", {"limit_mm_per_prompt": {"image": 4, "video": 0}}),
        ("m --limit_mm_per_prompt.image 4 --limit-mm.video=0", {"limit_mm_per_prompt": {"image": 4, "video": 0}}),
        (
            "m --hf-overrides.a_b.c x --hf-overrides.a_b.d+ 1,y --hf-overrides.a_b.d+ 2",
            {"hf_overrides": {"a_b": {"c": "x", "d": [1, "y", 2]}}},
        ),
        (
            """m --rope-theta 5 --rope-scaling '{"factor": 2}' --hf_overrides='{"a": null}'""",
            {"hf_overrides": {"rope_theta": 5, "rope_scaling": {"factor": 2}, "a": None}},
        ),
        ("m --task generate --kv-cache-dtype auto --no-enable-lora-bias --tokenizer-mode auto", {"task": "generate"}),
        (
            "m --adapters a=x b=y --lora-modules c=z --max-loras 2 --max-cpu-loras 9 --lora-dtype auto",
            {"lora_modules": ["a=x", "b=y", "c=z"], "max_loras": 2},
        ),
    ],
)
def test_vllms_spellings(line, expected):
    assert changes(line) == expected


def test_the_tables_name_only_flags_that_exist():
    assert {*compat.ALIASES, *compat.MEANS_DEFAULT} <= {
        flag.field for flag in ENGINE_FLAGS + SERVER_FLAGS + OTHER_FORMS + FOREIGN_FLAGS
    }


@pytest.mark.parametrize("own", [SERVER_FLAGS + PLAN_FLAGS, SECTIONS["Chat"]], ids=["serve and plan", "chat"])
def test_no_name_or_field_has_two_meanings(own):
    flags = own + ENGINE_FLAGS + OTHER_FORMS + FOREIGN_FLAGS
    names = [name for flag in flags for name in (flag.field, *flag.names, *flag.opposites)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("quantize m --group_size=64 o --over --samples 1k", {"group_size": 64, "overwrite": True, "samples": 1000}),
        ("compare --chunk_t 8 a '--dtype=half -q int4'", {"chunk_tokens": 8, "a": "a", "b": "--dtype=half -q int4"}),
        ("compare a '--hf-overrides.a 3' --json --no-json", {"b": "--hf-overrides.a 3", "json": False}),
        ("compare -- a --enforce-eager", {"b": "--enforce-eager"}),
        ("bench [::1]:80 --token-ids 1 2 --token-ids 3 4", {"url": ["[::1]:80"], "token_ids": (3, 4)}),
        ("bench a b --workload gap long --workload decode", {"url": ["a", "b"], "workload": ["gap", "long", "decode"]}),
    ],
)
def test_every_command_takes_the_same_spellings(line, expected):
    assert asdict(parse(shlex.split(line)).invocation).items() >= expected.items()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve m --tensor-paralel-size 2", "did you mean --tensor-parallel-size?"),
        ("serve m -tensor-parallel-size 2", "did you mean --tensor-parallel-size?"),
        ("serve m --api-key []", "--api-key is empty"),
        ("serve m --max-num 5", "could be any of --max-num-batched-tokens, "),
        ("serve --frobnicate 3 m", "--frobnicate is not"),
        ("serve m --port 70000", "--port takes a whole number from 0 to 65535"),
        ("serve m --stream-gap-seconds=-1", "--stream-gap-seconds takes a number from 0 to"),
        ("serve m --block-size many", "--block-size"),
        ("serve m --gpu-memory-utilization nan", "--gpu-memory-utilization"),
        ("serve m --hf-overrides [1]", "--hf-overrides"),
        ("serve m --hf-overrides {", "--hf-overrides"),
        ("serve m --hf-overrides.a", "a value after it"),
        ("serve m --port.a 1", "takes JSON"),
        ("serve m --limit-mm-per-prompt images=4", "image=4,video=1"),
        ("serve m --device-ids a", "such as 2,3"),
        ("serve m --dtype int3", "bfloat16"),
        ("serve api_server m --device maca", "ascend"),
        ("serve m --device-memory 80GiB", "`nybble plan` alone"),
        ("chat m\udcff", "not UTF-8"),
        ("serve m --hf-overrides.a \udcff", "text in UTF-8"),
        (f"chat m --hf-overrides.a {2**64}", "over 64 bits"),
        ("chat m --port 1", "`nybble serve` alone"),
        ("chat m --temperature 3", "from 0 to 2"),
        ("chat m --api-key k", "for the server at a URL"),
        ("chat 127.0.0.1:1 -q int4", "-q sets how a model is loaded"),
        ("quantize m o --group-size 48", "takes one of 32, 64, 128"),
        ("quantize m", "required: OUT. See `nybble quantize --help`."),
        ("quantize m o --model n", "--model is not"),
        ("bench u --workload decode short", "one of crowd, decode"),
        ("bench u --repeet 2", "did you mean --repeat?"),
        ("check-env --json", "--json is not"),
        ("", "COMMAND"),
        ("srve m", "invalid choice"),
    ],
)
def test_a_bad_flag_is_one_line_that_names_it(line, words, capsys):
    code, message = refusal(line, capsys)
    assert code == 2 and words in message


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "Name one model"),
        ("a --model b", "Name one model"),
        ("m --ep 4 --tp 3", "--ep 4 must be"),
        ("m --ep 2 --dp 4", "--ep 2 must be"),
        ("m -sc.method eagle3", "needs a head"),
        ("m -sc.method eagle -sc.model e -sc.eagle_key 1", "by eagle is not supported. Use the method ngram"),
        ("api_server m --speculative-algorithm deepseek_mtp --speculative-model d", "by mtp uses no model"),
        ("m -sc.method draft_model", "needs a small model"),
        ("m --speculative-model=", "length >= 1"),
        ("m -sc.method ngram -sc.model d", "uses no model"),
        ("m -sc.num_tokens 3", "no key num_tokens"),
        ("m -sc.num_speculative_tokens many", "num_speculative_tokens"),
        ("m --speculative-model d --ngram-prompt-lookup-max 3", "prompt_lookup_max is not for"),
        ("m --ngram-prompt-lookup-min 4 --ngram-prompt-lookup-max 3", "Lower it"),
        ("m --kv-cache-dtype fp8_e4m3", "Use --kv-cache-dtype int8"),
        ("api_server m --quant-policy 4", "Use --quant-policy 8"),
        ("m --cache-max-entry-count 1.5", "whole number of blocks"),
        ("m --ssl", "SSL_KEYFILE"),
        ("m -tp 2 --distributed-executor-backend uni", "Use mp"),
        ("m -tp 1000 -dp 1000", "the most is 1,024"),
    ],
)
def test_flags_that_cannot_be_honoured(line, words, capsys):
    code, message = refusal(f"serve {line}", capsys)
    assert code == 1 and words in message


def test_a_default_that_the_help_spells_out_is_the_real_one():
    helps = {flag.field: flag.describe()[0] for flag in ENGINE_FLAGS + flags_of(quantize._Arguments)}
    assert f"(default: {DEFAULT_GAP_SECONDS}," in helps["stream_gap_seconds"]
    assert f"{SAMPLE_TOKENS} tokens (default: {Recipe().samples})" in helps["samples"]
    assert f"(default: {Recipe().seed})" in helps["seed"]


def manual():
    """The part of docs/flags.md that comes from the table."""

    def listed(flags):
        return ", ".join(f"`{name}`" for flag in flags for name in flag.names)

    lines = []
    for title, flags in SECTIONS.items():
        lines += [
            f"## {title}",
            "",
            "| Flag | Meaning |",
            "|---|---|",
            *(f"| {listed([flag])} | {flag.describe()[0]} |" for flag in flags),
            "",
        ]
    lines += [
        "## Accepted with no effect",
        "",
        listed(NO_EFFECT),
        "",
        "## Refused, as not built yet",
        "",
        "| Feature | Flags |",
        "|---|---|",
    ]
    for feature in compat.MISSING_FEATURES:
        lines.append(f"| {feature.name} | {listed(flag for flag in REFUSED if flag.field in feature.flags)} |")
    return "\n".join([*lines, ""])


def test_the_manual_lists_every_flag_as_the_table_describes_it():
    assert (ROOT / "docs/flags.md").read_text().endswith(manual()), f"docs/flags.md should end with:\n{manual()}"
