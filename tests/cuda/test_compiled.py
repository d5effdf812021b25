"""Real models start and serve on GPUs that only compile. That takes every kernel through NVIDIA's assembler.

For Hopper, most are compiled by the oldest Triton that is allowed, since its assembler makes a race that the newest
hides. `make test-slow` unpacks it aside.
"""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from nybble.backends.cuda import layout
from tests.support.cuda import sass
from tests.support.rehearsal import shallow

ROOT = Path(__file__).parents[2]
OLDEST_TRITON = re.search(r'"triton>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}  # sm_86 has less than sm_80's 163 KiB.
MOST_SPILLED_BYTES = 128
PRODUCTS = {"_matmul", "_attend", "_attend_segments", "_attend_expanded", "_shrink", "_expand"}
EARLY_READERS = {"_attend", "_merge", "_norm", "_route"}  # Of weights and lengths, which no kernel writes.
ADAPTERS = {"enable_lora": True, "max_lora_rank": 64}
INT8_CACHE = {"kv_cache_dtype": "int8"}
CASE_A = {"tensor_parallel_size": 4, "max_num_seqs": 32, "block_size": 64} | ADAPTERS
LONG_STEPS = {"tensor_parallel_size": 2, "max_model_len": 32767, "max_num_batched_tokens": 32767, "dtype": "float16"}
EIGHTH, SIXTEENTH = ({"tensor_parallel_size": ranks, "max_model_len": 8192} for ranks in (8, 16))
SHORT_STEPS = {"max_num_batched_tokens": 32, "max_num_seqs": 32, "max_model_len": 1024}  # They need few products.
EIGHT_BITS = {"quantization_config": {"quant_method": "gptq", "bits": 8, "group_size": 32}}
ACT_ORDER = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}}
WINDOW = {"use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 0}
SOFTMAX_ROUTER = {"model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"]}
SOFTMAX_ROUTER |= {"scoring_func": "softmax", "topk_method": "group_limited_greedy"}
SPARSE = {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]}


def report_of(program, *arguments, oldest):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(ROOT / ".pytest_cache" / "triton")}
    env["TRITON_DISABLE_LINE_INFO"] = "1"  # It only slows the assembler and the disassembler.
    if oldest:
        folder = Path(sys.prefix, f"triton-{OLDEST_TRITON}")
        assert folder.is_dir(), f"Run `make .venv/{folder.name}` first."
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))
    command = [sys.executable, "-m", f"tests.support.cuda.{program}", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert not oldest or report["triton"].startswith(f"{OLDEST_TRITON}.")
    return report


def assert_no_races(kernel):
    assert not kernel["hazards"], kernel
    reads = set() if kernel["name"] in EARLY_READERS else {"LDG"}
    assert not {"EXIT", "STG", "ATOMG", "RED", "REDG", "LDGSTS", *reads}.intersection(kernel["early"] or ()), kernel


def assert_scan_is_lean(kernel):
    """A decode that changed its state's layout would pass it through shared memory, and sum it by shuffles."""
    if kernel["constants"]["ROWS"] == 1:
        assert kernel["shared_bytes"] <= 2048, kernel
    else:
        assert kernel["tensor_cores"], kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "triton", "name", "options", "changes"),
    [
        (90, "oldest", "Qwen2.5-VL-7B-Instruct-AWQ", CASE_A | INT8_CACHE, {}),
        (90, "oldest", "DeepSeek-R1-AWQ", EIGHTH, {}),
        (90, "oldest", "DeepSeek-R1", SIXTEENTH, SPARSE),
        (90, "oldest", "Qwen3.5-27B-AWQ", SHORT_STEPS, {}),
        (90, "installed", "Qwen2.5-VL-72B-Instruct-AWQ", LONG_STEPS, {}),
        (80, "installed", "Qwen2.5-VL-7B-Instruct-AWQ", CASE_A | INT8_CACHE, ACT_ORDER | WINDOW),
        (80, "installed", "DeepSeek-R1", SIXTEENTH, SOFTMAX_ROUTER),
        (80, "installed", "DeepSeek-R1-AWQ", EIGHTH | ADAPTERS | {"dtype": "float32"}, EIGHT_BITS),
        (80, "installed", "Nemotron-3.5-30B-A3B", SIXTEENTH | SHORT_STEPS | {"dtype": "float16"}, {}),
        (100, "installed", "Qwen2-VL-72B-Instruct", {"tensor_parallel_size": 4}, {}),
    ],
)
def test_cuda_kernels_compile_at_real_shapes_and_never_for_a_request(
    tmp_path, capability, triton, name, options, changes
):
    path = shallow(name, tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    report = report_of("compiled_gpu", str(capability), tmp_path, json.dumps(options), oldest=triton == "oldest")
    assert report["for_requests"] == []
    for kernel in report["at_the_start"]:
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        assert kernel["spilled_bytes"] <= MOST_SPILLED_BYTES, kernel
        assert_no_races(kernel)
        if kernel["name"] in PRODUCTS and options.get("dtype") != "float32":
            assert kernel["tensor_cores"], kernel
        if capability == 90 and kernel["name"] in ("_matmul", "_attend_expanded"):
            assert "wgmma.mma_async" in kernel["tensor_cores"], kernel
        if kernel["name"] == "_scan":
            assert_scan_is_lean(kernel)
    assert any(kernel["early"] for kernel in report["at_the_start"]) == (capability == 90)
    print(f"Steps took {report['memory_used']:.0%} of their planned memory.")
    print(f"{len(report['at_the_start'])} kernels. The most of each:")
    for figure in "shared_bytes", "registers", "spilled_bytes":
        print(figure, *max((each[figure], each["name"]) for each in report["at_the_start"]))


@pytest.mark.slow
def test_cuda_kernels_have_no_register_race_in_their_other_forms_and_the_product_has_one_without_its_wait():
    report = report_of("wgmma_forms", oldest=True)
    checked = [each for each in report["forms"] if each["hazards"] is not None]
    assert Counter(each["name"] for each in checked) == {"_matmul": 12, "_attend": 2, "_attend_segments": 1}
    for kernel in report["forms"]:
        assert_no_races(kernel)
        assert kernel["name"] != "_matmul" or not kernel["moves_weights"], kernel
    assert report["without_the_wait"]["hazards"] > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "triton", "forms"),
    [
        (90, "oldest", ["q4_k", "q6_k", "iq4_xs", "nvfp4", "mxfp4", "q5_1"]),
        (90, "installed", ["q2_k", "nf4", "gptq3", "q8_0"]),
        (80, "installed", ["q6_k", "iq4_nl", "q4_k"]),
    ],
)
def test_cuda_weight_forms_are_dequantized_in_registers(capability, triton, forms):
    *products, embedding = report_of("wgmma_forms", str(capability), *forms, oldest=triton == "oldest")["forms"]
    assert len(products) == len(forms) and embedding["name"] == "_dequantize"
    for kernel in products:
        assert kernel["tensor_cores"] == ["wgmma.mma_async" if capability == 90 else "mma.sync"], kernel
        assert not kernel["moves_weights"], kernel
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        assert kernel["spilled_bytes"] <= MOST_SPILLED_BYTES, kernel
        assert_no_races(kernel)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "triton", "with_wgmma"),
    [(90, "oldest", ["_attend", "_attend_segments", "_matmul"]), (80, "installed", [])],
)
def test_cuda_kernels_fit_with_the_largest_heads_and_every_option(capability, triton, with_wgmma):
    forms = report_of("wgmma_forms", str(capability), "options", oldest=triton == "oldest")["forms"]
    assert [each["name"] for each in forms if each["hazards"] is not None] == with_wgmma
    assert sum(each["constants"].get("KEY_SIZE") == layout.LARGEST_HEAD for each in forms) == 2
    for kernel in forms:
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        assert kernel["spilled_bytes"] <= MOST_SPILLED_BYTES, kernel
        assert kernel["tensor_cores"] or kernel["name"] not in PRODUCTS, kernel
        assert_no_races(kernel)


READS_R8_TO_R11 = "HGMMA.64x16x16.F32 R24, R8, gdesc[UR4], R24, gsb0"
ANOTHER = "HGMMA.64x16x16.F32 R24, gdesc[UR4], R24, gsb0"


@pytest.mark.parametrize(
    ("lines", "unsafe"),
    [
        ([READS_R8_TO_R11, "MOV R11, RZ", "MOV R12, RZ", "STS [R0], R8", "WAIT 0", "MOV R8, RZ"], [1]),
        ([READS_R8_TO_R11, "LDS.128 R4, [R0]", "LDSM.16.M88.2 R7, [R0]", "LOP3.LUT P0, R9, R0, R1, RZ"], [2, 3]),
        ([READS_R8_TO_R11, "WAIT 1", "MOV R8, RZ", ANOTHER, "WAIT 1", "MOV R8, RZ"], [2]),
        ([READS_R8_TO_R11.removesuffix(", gsb0"), "WAIT 0", "MOV R8, RZ"], [2]),
        (["MOV R9, RZ", READS_R8_TO_R11, "@P0 BRA 0x0", "WAIT 0"], [0]),
        (["MOV R9, RZ", READS_R8_TO_R11, "WAIT 0", "@P0 BRA 0x0"], []),
        ([READS_R8_TO_R11, "@P0 BRA 0x30", "WAIT 0", "MOV R8, RZ"], [3]),
    ],
)
def test_cuda_hazards_are_the_writes_on_any_path_before_the_wait(lines, unsafe):
    spelled = (line.replace("WAIT ", "WARPGROUP.DEPBAR.LE gsb0, 0x") for line in [*lines, "EXIT"])
    code = sass.parse("\n".join(f"/*{16 * number:04x}*/  {line} ;" for number, line in enumerate(spelled)))
    assert [write // 16 for write, _ in sass.wgmma_hazards(code)] == unsafe


@pytest.mark.parametrize(
    ("lines", "early"),
    [
        (["LDG.E R0, [R2]", "ACQBULK", "STG.E [R2], R0"], {"LDG"}),
        (["@P0 BRA 0x20", "ACQBULK", "STG.E [R2], R0"], {"BRA", "STG", "EXIT"}),
        (["@P0 EXIT", "ACQBULK"], {"EXIT"}),
    ],
)
def test_cuda_finds_what_runs_before_earlier_kernels_have_ended(lines, early):
    listing = "\n".join(f"/*{16 * number:04x}*/  {line} ;" for number, line in enumerate([*lines, "EXIT"]))
    assert sass.before_the_inputs(sass.parse(listing)) == early
