"""The whole engine without HTTP, on made-up weights of a real model's shapes."""

import json
import random
import sys
import time
from collections import defaultdict
from typing import NamedTuple

import torch

from benchmarks.cuda.figures import Figure
from benchmarks.cuda.lone_rank import CONFIGS, LoneRank
from nybble.core.messages import Request, Sampling
from nybble.engine.engine import Engine

PROMPT, REPLY, LONG_PROMPT = 128, 256, 2000
_STEPS_BEFORE_PROFILE = 40


class Model(NamedTuple):
    label: str
    config: str
    targets: dict[int, float | None]  # Tokens a second, by the number of streams.
    ranks: int = 1


MODELS = {
    "7b": Model("Qwen2.5-7B AWQ shape", "Qwen2.5-7B-Instruct-AWQ", {1: 400, 32: None, 256: 22_000}),
    "72b": Model("Qwen2.5-VL-72B AWQ shape", "Qwen2.5-VL-72B-Instruct-AWQ", {1: 60, 32: None}),
    "r1": Model(
        "An eighth of DeepSeek-R1 AWQ, collectives left out", "DeepSeek-R1-AWQ", {1: 200, 32: None, 256: None}, ranks=8
    ),
    "27b": Model("Qwen3.5-27B AWQ shape", "Qwen3.5-27B-AWQ", {1: None, 32: None, 128: None}),
}
_SHALLOW = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "full_attention_interval": 2}
_SMALL = _SHALLOW | {"vocab_size": 512, "intermediate_size": 256, "hidden_size": 256, "n_routed_experts": 16}
_SMALL |= {"q_lora_rank": 128, "kv_lora_rank": 64, "moe_intermediate_size": 512, "num_experts_per_tok": 2}
_SMALL |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


def serve(engine: Engine, streams: int, prompt: int, reply: int) -> tuple[float, float]:
    """Returns the seconds until all have a token, and the tokens a second from then until the first one ends."""
    start, started = time.perf_counter(), set()
    for number in range(streams):
        tokens = random.choices(range(500), k=prompt)
        engine.accept(Request(id=number, prompt=tokens, sampling=Sampling(max_tokens=reply, ignore_eos=True)))
    marks, drawn, has_any_ended = [], 0, False
    while engine.busy:
        outputs = engine.step().outputs
        if faults := [output.fault.message for output in outputs if output.fault]:
            raise RuntimeError(faults[0])
        started |= {output.request_id for output in outputs}
        drawn += len(outputs)
        if len(started) == streams and not has_any_ended:
            marks.append((time.perf_counter(), drawn))
        has_any_ended |= any(output.finish for output in outputs)
    (began, before), (ended, after) = marks[0], marks[-1]
    return began - start, (after - before) / (ended - began)


def profile_one_step(engine: Engine, streams: int) -> None:
    """Prints where a decode step's time goes. Kernels overlap, so each is charged from the end of the one before."""
    for number in range(streams):
        sampling = Sampling(max_tokens=2 * _STEPS_BEFORE_PROFILE, ignore_eos=True)
        engine.accept(Request(id=number, prompt=random.choices(range(500), k=PROMPT), sampling=sampling))
    for _ in range(_STEPS_BEFORE_PROFILE):
        engine.step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        engine.step()
        torch.cuda.synchronize()
    while engine.busy:
        engine.step()
    kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    charged, now = defaultdict(list), 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
        charged[kernel.name[:60]].append(kernel.time_range.end - max(now, kernel.time_range.start))
        now = kernel.time_range.end
    print(f"One step of {streams} streams: microseconds, launches and kernel.")
    for name, times in sorted(charged.items(), key=lambda item: -sum(item[1])):
        print(f"{sum(times):9,.1f} {len(times):5} {name}", flush=True)


def main(model: Model, *, small: bool, compile_only: bool) -> None:
    """Two layers need the same kernels as all, so they can be compiled while the GPU does something else."""
    config, options = CONFIGS / model.config, {"max_num_seqs": max(model.targets), "max_model_len": 4096}
    declared = json.loads((config / "config.json").read_text())
    if small or compile_only:
        changes = _SMALL | {"num_attention_heads": 2, "num_key_value_heads": 2} if small else _SHALLOW
        options |= {"hf_overrides": {key: value for key, value in changes.items() if key in declared}}
        options |= {"num_gpu_blocks_override": 256}
    if small:
        options |= {"max_num_batched_tokens": 8, "language_model_only": True}
    start = time.perf_counter()
    rank = LoneRank(config, tensor_parallel_size=model.ranks, **options)
    if compile_only:
        return
    Figure(f"{model.label}: start", time.perf_counter() - start, "s").tell()
    with rank.backend.stepping():
        for streams, target in list(model.targets.items())[: 2 if small else None]:
            _, rate = serve(rank.engine, *((min(streams, 2), 2, 3) if small else (streams, PROMPT, REPLY)))
            Figure(f"{model.label}: decode, {streams} at once", rate, "tokens/s", target).tell()
        prompt = 9 if small else LONG_PROMPT
        seconds = min(serve(rank.engine, 1, prompt, 2)[0] for _ in range(1 if small else 3))
        Figure(f"{model.label}: prefill of {prompt:,} tokens", prompt / seconds, "tokens/s").tell()
        for streams in () if small else model.targets:
            profile_one_step(rank.engine, streams)


if __name__ == "__main__":
    main(MODELS[sys.argv[1]], small="--small" in sys.argv, compile_only="--compile-only" in sys.argv)
