"""Each kernel beside its peer or its ceiling, measured in the same run."""

import sys

from msgspec.structs import replace

from benchmarks.cuda.bench import Bench, int4
from benchmarks.cuda.figures import Figure
from benchmarks.cuda.recurrent import Convolution, DeltaRule, Ssm
from nybble.backends.cuda import layout, tiles
from nybble.core.specs import AttentionSpec, FloatType, MLAAttentionSpec, WeightSpec
from tests.support.weight_forms import form_spec

LARGE = {"72B gate and up": int4(8192, 2 * 29568), "72B down": int4(29568, 8192)}
SMALL = {"7B qkv": int4(3584, 4608), "7B gate and up": int4(3584, 2 * 18944), "7B down": int4(18944, 3584)}
FORMS = "q4_k", "q6_k", "iq4_xs", "nvfp4", "mxfp4"
ROWS = {1: 3.3, 16: 3.3, 64: None, 256: None, 512: None, 4096: 0.9}  # With their targets.
GQA_72B, GQA_7B = (AttentionSpec(8, 128), 64), (AttentionSpec(4, 128), 28)
MLA, EXPERTS = (MLAAttentionSpec(512, 64), 16), (256, 8, 7168, 256)  # Both are an eighth of DeepSeek-R1.
GQA_27B, CONVOLUTION, DELTA_RULE = (AttentionSpec(4, 256), 24), Convolution(10240, 4), DeltaRule(48, 16, 128, 128)
MAMBA = Ssm(64, 8, 128, 64)  # Nemotron-H's. The three above are Qwen3.5-27B's.
GQA_GPT_OSS, GQA_GEMMA_4, GEMMA_4_EXPERTS = (AttentionSpec(8, 64), 64), (AttentionSpec(2, 512), 16), (128, 8, 2816, 704)


def measure_products(
    bench: Bench, dtype: FloatType, name: str, spec: WeightSpec, rows: dict[int, float | None]
) -> None:
    kernel = layout.kernel_name(spec, bench.gpu.capability, exact=False)
    ours, peer = bench.products(spec, kernel), bench.products(replace(spec, element=dtype, group_size=0), "")
    for count, target in rows.items():
        seconds = bench.seconds(ours(count))
        work = f"{kernel} product, {name}, {count:,} rows ({seconds * 1e6:,.1f} µs)"
        Figure(work, bench.seconds(peer(count)) / seconds, f"times cuBLAS {dtype}", target).tell()


def measure_reading(bench: Bench) -> None:
    """The kernels whose ceiling is the memory's bandwidth."""
    bandwidth, experts = bench.bandwidth(), bench.experts(*EXPERTS)
    Figure("Memory bandwidth, by a copy", bandwidth / 1e9, "GB/s").tell()
    for work, make, target in [
        ("Decode attention, 1 x 131,072 tokens", lambda: bench.attention(*GQA_72B, 1, 131072), 80),
        ("Decode attention, 32 x 16,384 tokens", lambda: bench.attention(*GQA_72B, 32, 16384), 80),
        ("Decode attention, 256 x 1,024 tokens", lambda: bench.attention(*GQA_72B, 256, 1024), None),
        ("Attention of 1 token over 32,768, 7B", lambda: bench.attention(*GQA_7B, 1, 32768), None),
        ("Attention of 5 tokens over 32,768, 7B", lambda: bench.attention(*GQA_7B, 1, 32768, new=5), None),
        ("Attention of 30 tokens over 32,768, 7B", lambda: bench.attention(*GQA_7B, 1, 32768, new=30), None),
        ("Decode attention, heads of 256, 32 x 16,384 tokens", lambda: bench.attention(*GQA_27B, 32, 16384), 80),
        ("Decode attention, heads of 64, 32 x 16,384 tokens", lambda: bench.attention(*GQA_GPT_OSS, 32, 16384), None),
        ("Decode attention, heads of 512, 32 x 16,384 tokens", lambda: bench.attention(*GQA_GEMMA_4, 32, 16384), None),
        ("MLA decode, 32 x 16,384 tokens", lambda: bench.attention(*MLA, 32, 16384), 80),
        ("Experts, 1 token", lambda: experts(1), None),
        ("Experts, 32 tokens", lambda: experts(32), None),
        ("Experts, 256 tokens", lambda: experts(256), None),
        ("Experts of Gemma 4, 32 tokens", lambda: bench.experts(*GEMMA_4_EXPERTS)(32), None),
        ("Convolution, 256 sequences", lambda: bench.recurrent(CONVOLUTION, 256), None),
        ("Delta rule, 1 sequence", lambda: bench.recurrent(DELTA_RULE, 1), None),
        ("Delta rule, 256 sequences", lambda: bench.recurrent(DELTA_RULE, 256), 80),
        ("Mamba-2 scan, 256 sequences", lambda: bench.recurrent(MAMBA, 256), 80),
    ]:
        calls, size = make()
        seconds = bench.seconds(calls)
        Figure(
            f"{work} ({seconds * 1e6:,.1f} µs)", 100 * size / seconds / bandwidth, "% of the bandwidth", target
        ).tell()


def measure_prefill(bench: Bench, tokens: int = 8192) -> None:
    """The arithmetic that is counted is that of the expanded form, for MLA."""
    for name, (spec, heads), sizes in [
        ("Causal attention", GQA_72B, 128 + 128),
        ("Causal attention, heads of 256", GQA_27B, 256 + 256),
        ("Causal attention, heads of 512", GQA_GEMMA_4, 512 + 512),
        ("MLA prefill", MLA, 192 + 128),
    ]:
        seconds = bench.seconds(bench.attention(spec, heads, 1, tokens, new=tokens)[0][:1])
        Figure(f"{name}, {tokens:,} tokens", tokens**2 * heads * sizes / seconds / 1e12, "TFLOP/s").tell()
    for name, layer in ("Convolution", CONVOLUTION), ("Delta rule", DELTA_RULE), ("Mamba-2 scan", MAMBA):
        seconds = bench.seconds(bench.recurrent(layer, 1, new=tokens)[0][:1])
        Figure(f"{name}, a prompt of {tokens:,} tokens", seconds / tokens * 1e9, "ns a token").tell()


def main(*, small: bool) -> None:
    half, brain = Bench("float16", small=small), Bench("bfloat16", small=small)
    with half.backend.stepping():
        for name, spec in list((LARGE | SMALL).items())[: 1 if small else None]:
            measure_products(half, "float16", name, spec, ROWS if name in LARGE else dict.fromkeys((1, 16, 256)))
        measure_reading(half)
        measure_prefill(half)
        name, spec = next(iter(LARGE.items()))
        for element in "int4", "int8", "fp8":
            measure_products(brain, "bfloat16", name, replace(spec, element=element), dict.fromkeys((1, 1024)))
        for form in FORMS[: 1 if small else None]:
            in_form = form_spec(form, spec.inputs, spec.outputs)
            measure_products(brain, "bfloat16", f"{name} in {form}", in_form, dict.fromkeys((1, 64)))
        for name, spec in list(SMALL.items())[: 1 if small else None]:
            floats = replace(spec, element="bfloat16", group_size=0)
            measure_products(brain, "bfloat16", name, floats, dict.fromkeys((1, tiles.MOST_FUSED_FLOAT_ROWS)))


if __name__ == "__main__":
    main(small="--small" in sys.argv)
