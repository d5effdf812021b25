"""A roofline of the CPU kernels: each one's rate, as a share of the hardware's ceiling, measured alternately.

python -m benchmarks.kernels [--instruction-set avx2] [--threads N] [WORD...]
"""

import argparse
import ctypes
import math
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from nybble.backends.cpu.backend import CpuBackend, state_slots
from nybble.backends.cpu.layout import activation_bits, kernel_name
from nybble.backends.host import instruction_sets
from nybble.backends.memory import HugePages
from nybble.backends.operands import Expert, Packed
from nybble.checkpoint.dummy import DummyWeights
from nybble.checkpoint.gguf.blocks import BLOCK_TYPES
from nybble.core.batch import Batch
from nybble.core.specs import AttentionSpec, KVCacheDtype, StateSpec, WeightSpec, kv_bytes_per_token
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight, IntegerWeight
from nybble.runner.input_batch import InputBatch

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_FLAGS = {"avx2": _AVX2, "avx-vnni": [*_AVX2, "-DNYBBLE_VNNI"], "avx512": _AVX512}
_FLAGS["avx512-vnni"] = [*_AVX512, "-mavx512vnni", "-DNYBBLE_VNNI"]
_COLD_BYTES = 400 << 20  # More than a cache holds.
_SECONDS = 1.5  # For each kernel.
Work = Callable[[], float]  # Returns the bytes moved, or the operations done.


@dataclass
class Case:
    name: str
    ceiling: str
    make: Callable[[], Work]


def ceilings(instruction_set: str, threads: int) -> dict[str, list[Work]]:
    """Compiles the loops that measure each ceiling. Where there are several, the fastest counts."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("ceilings.cpp"), f"{folder}/ceilings.so"
        options = ["-O2", "-std=c++17", "-shared", "-fPIC", "-DNYBBLE_ISA=isa", *_FLAGS[instruction_set]]
        subprocess.run([os.environ.get("CXX", "c++"), *options, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    pool, parts = ThreadPoolExecutor(threads), HugePages().allocate(_COLD_BYTES).fill_(1).chunk(threads)

    def on_every_thread(name: str, arguments: Callable[[torch.Tensor], list[object]]) -> Work:
        function = getattr(library, name)
        function.restype = ctypes.c_double
        return lambda: sum(pool.map(lambda part: function(*arguments(part)), parts))

    def reading(streams: int) -> Work:
        return on_every_thread(
            "read_memory", lambda part: [ctypes.c_void_p(part.data_ptr()), ctypes.c_int64(len(part)), streams]
        )

    kinds = "int8", "int16", "float32"
    arithmetic = {each: [on_every_thread(f"multiply_{each}", lambda _: [ctypes.c_int64(3_000_000)])] for each in kinds}
    return arithmetic | {"memory": [reading(streams) for streams in (1, 2, 4)]}


def integers(bits: int, inputs: int, outputs: int, group: int) -> IntegerWeight:
    return IntegerWeight(
        codes=torch.randint(1 << bits, (inputs, outputs), dtype=torch.uint8),
        scales=torch.rand(inputs // group, outputs) / 100,
        zeros=torch.full((inputs // group, outputs), 1 << bits - 1, dtype=torch.uint8),
        bits=bits,
        group_size=group,
    )


def in_turn(calls: list[Callable[[], object]], amount: float) -> Work:
    def work() -> float:
        for call in calls:
            call()
        return amount * len(calls)

    return work


def product(backend: CpuBackend, instruction_set: str, spec: WeightSpec, rows: int) -> Work:
    """A linear layer. With few rows, its weights come from memory and not from the caches, as in a step."""
    inputs, outputs = spec.inputs, spec.outputs
    weight, x = DummyWeights().weight("product", spec, bias=False), torch.randn(rows, inputs)
    copies = 1 if rows > 64 else _COLD_BYTES * 8 // (inputs * outputs * spec.bits) // (1 if rows == 1 else 4)
    packed = [backend.pack(weight, kernel_name(spec, instruction_set, exact=False)) for _ in range(copies)]
    y = torch.zeros(rows, outputs)
    calls = [partial(lambda each: backend._kernels.linear(x, each.native, y), each) for each in packed]
    return in_turn(calls, packed[0].data.nbytes if rows == 1 else 2 * rows * inputs * outputs)


def head(backend: CpuBackend) -> Work:
    table = backend.pack_table(FloatWeight(torch.ones(151936, 1536, dtype=torch.float16)))
    return in_turn([partial(backend.linear, torch.ones(1, 1536), table)], table.values.nbytes)


def experts(backend: CpuBackend, rows: int) -> Work:
    """An MoE layer like Granite's, with the top 8 of 32 experts."""
    wide, narrow = integers(4, 1024, 512, 64), integers(4, 512, 1024, 64)

    def layer() -> Packed:
        return backend.pack_experts(
            [Expert(*(backend.pack(each, "w4a8") for each in (wide, wide, narrow))) for _ in range(32)]
        )

    x, (weights, chosen) = torch.randn(rows, 1024), torch.rand(rows, 32).topk(8)
    layers = [layer() for _ in range(24 if rows == 1 else 1)]
    calls = [partial(backend.experts, x, chosen.int(), weights, each) for each in layers]
    return in_turn(calls, 8 * 3 * (layers[0].held[0].up.data.nbytes if rows == 1 else 2 * rows * 1024 * 512))


def attention(backend: CpuBackend, heads: int, spec: AttentionSpec, dtype: KVCacheDtype, rows: int) -> Work:
    """PagedAttention for the last rows of a context of 4,096."""
    context = 4096
    layers = _COLD_BYTES // (context * kv_bytes_per_token(spec, dtype)) if rows == 1 else 1
    buffers = InputBatch(tokens=rows, sequences=1, context_length=context, block_size=16)
    buffers.fill([Chunk(request_id=0, start=context - rows, token_ids=[0] * rows, blocks=list(range(context // 16)))])
    kv_caches = [backend.allocate_kv_cache(spec, context // 16, 16, dtype) for _ in range(layers)]
    for cache in kv_caches:
        cache.keys.fill_(1), cache.values.fill_(1)
        if cache.scales is not None:
            cache.scales.fill_(1)
    queries = torch.randn(rows, heads * spec.head_size)
    calls = [partial(backend.paged_attention, queries, cache, buffers.batch, 0.1, None) for cache in kv_caches]
    return in_turn(calls, 2 * kv_caches[0].keys.nbytes if rows == 1 else 4 * queries.numel() * (context - rows / 2))


def vision_attention(backend: CpuBackend) -> Work:
    x, lengths = torch.randn(1024, 768), torch.tensor([1024], dtype=torch.int32)
    return in_turn([partial(backend.segment_attention, x, x, x, None, lengths, 64)], 4 * x.numel() * len(x))


def recurrent_step(backend: CpuBackend, shape: tuple[int, ...], rows: int) -> tuple[list[torch.Tensor], Batch]:
    """Some layers' states, and a step that updates them in place. For one row, they outgrow the caches."""
    spec = StateSpec((shape,))
    buffers = InputBatch(tokens=rows, sequences=1, context_length=rows, block_size=rows, with_states=True)
    buffers.fill([Chunk(request_id=0, start=0, token_ids=[0] * rows, blocks=[0], state_read=0, state_writes={rows: 0})])
    layers = _COLD_BYTES // spec.size if rows == 1 else 1
    return [backend.allocate_states(spec, 1)[0].fill_(1) for _ in range(layers)], buffers.batch


def convolution(backend: CpuBackend, rows: int) -> Work:
    """Qwen3.5-27B's. Its inputs and its outputs count, though a cache may hold them."""
    ([states], batch), weight = recurrent_step(backend, (3, 10240), rows), torch.randn(4, 10240)
    x, y = torch.randn(2, rows, 10240)
    given = x, weight, None, backend._module.Activation.silu, states, *state_slots(batch), y
    return in_turn([partial(backend._kernels.causal_conv1d, *given)], 2 * x.nbytes)


def scan(backend: CpuBackend, name: str, rows: int) -> Work:
    """Qwen3.5-27B's delta rule, or Nemotron-H's Mamba-2. A decode reads and writes each state, and both count.

    A cell of the state takes a multiply-add to decay, one to be updated, and one for each of its read-outs.
    """
    if name == "gated_delta_rule":
        shape, widths, multiply_adds = (48, 128, 128), [2048, 2048, 6144, 48, 48], 4
        vectors = [-torch.rand(48), torch.randn(48)]
    else:
        shape, widths, multiply_adds = (64, 128, 64), [4096, 1024, 1024, 64], 3
        vectors = [-torch.rand(64), torch.randn(64), torch.randn(64), (0.0, math.inf)]
    (layers, batch), inputs = recurrent_step(backend, shape, rows), torch.randn(rows, sum(widths)).split(widths, 1)
    kernel, y = getattr(backend._kernels, name), torch.zeros(rows, shape[0] * shape[2])
    calls = [partial(kernel, *inputs, *vectors, states, *state_slots(batch), y) for states in layers]
    return in_turn(calls, 2 * (layers[0].nbytes if rows == 1 else multiply_adds * rows * math.prod(shape)))


def cases(backend: CpuBackend, instruction_set: str) -> Iterator[Case]:
    """All the cases. The shapes are Qwen2.5-1.5B's, where no other model's are named."""
    forms = {f"w{bits}a8": WeightSpec(inputs=0, outputs=0, element=f"int{bits}", group_size=128) for bits in (4, 8)}
    forms["bfloat16"] = WeightSpec(inputs=0, outputs=0, element="bfloat16")
    forms["fp8"] = WeightSpec(inputs=0, outputs=0, element="fp8", group_size=128)
    forms |= {name: each.form for name, each in BLOCK_TYPES.items()}
    for form, rows, inputs, outputs in [
        ("w4a8", 4, 1536, 17920),
        *((form, 16, 1536, 17920) for form in ("w4a8", "Q4_K", "Q6_K")),
        *((form, 512, 8960, 1536) for form in ("w4a8", "Q4_K", "Q6_K")),
        *((form, rows, 1536, 17920) for form in forms for rows in (1, 512)),
    ]:
        name, spec = f"{form}, {rows} by {inputs} by {outputs}", replace(forms[form], inputs=inputs, outputs=outputs)
        bits = activation_bits(kernel_name(spec, instruction_set, exact=False))
        ceiling = "memory" if rows == 1 else "float32" if bits == 32 else f"int{bits}"
        yield Case(name, ceiling, partial(product, backend, instruction_set, spec, rows))
    yield Case("float16 head, 1 row", "memory", partial(head, backend))
    yield Case("experts, 1 row", "memory", partial(experts, backend, 1))
    yield Case("experts, 512 rows", "int8", partial(experts, backend, 512))
    for heads, spec, dtype in [
        (12, AttentionSpec(2, 128), "int16"),
        (12, AttentionSpec(2, 128), "int8"),
        (24, AttentionSpec(4, 256), "int16"),  # The sizes of Qwen3.5.
        (16, AttentionSpec(2, 256), "int16"),
        (8, AttentionSpec(2, 256), "int16"),
    ]:
        name, make = (
            f"attention in {dtype}, {heads} heads of {spec.head_size}",
            partial(attention, backend, heads, spec, dtype),
        )
        yield Case(f"{name}, 1 row", "memory", partial(make, 1))
        yield Case(f"{name}, 128 rows", "int16", partial(make, 128))
    yield Case("causal_conv1d, 512 rows", "memory", partial(convolution, backend, 512))
    for name in "gated_delta_rule", "ssm_scan":
        yield Case(f"{name}, 1 row", "memory", partial(scan, backend, name, 1))
        yield Case(f"{name}, 512 rows", "float32", partial(scan, backend, name, 512))
    yield Case("vision attention", "int16", partial(vision_attention, backend))


def best_rates(works: list[Work]) -> list[float]:
    best, deadline = [0.0] * len(works), time.monotonic() + _SECONDS
    while time.monotonic() < deadline:
        for number, work in enumerate(works):
            start = time.perf_counter()
            best[number] = max(best[number], work() / (time.perf_counter() - start))
    return best


def main() -> None:
    offered = [each for each in instruction_sets() if each in _FLAGS]
    if not offered:
        print(f"The ceilings are written for x86 processors with AVX2, and this is {platform.machine()}.")
        return
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--instruction-set", choices=offered, default=offered[0])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("words", nargs="*", help="Only the kernels with one of these in their names")
    options = parser.parse_args()
    backend = CpuBackend(options.instruction_set, options.threads, exact=False)
    print(f"{options.instruction_set}, {options.threads} threads\n")
    print("| Kernel | Rate | Ceiling | Share |\n|---|---|---|---|")
    with backend.stepping():
        bounds = ceilings(options.instruction_set, options.threads)
        for case in cases(backend, options.instruction_set):
            if any(word in case.name for word in options.words or [""]):
                rate, *ways = best_rates([case.make(), *bounds[case.ceiling]])
                unit, most = "GB/s" if case.ceiling == "memory" else "Gop/s", max(ways)
                row = case.name, f"{rate / 1e9:.0f} {unit}", f"{most / 1e9:.0f} ({case.ceiling})", f"{rate / most:.0%}"
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
