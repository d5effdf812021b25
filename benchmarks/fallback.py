"""The transformers fallback's speed beside a native family's: `python -m benchmarks.fallback [MODEL]`.

Two engines with the same model take turns, so that a machine that drifts slows both alike. Each reads a new prompt of
512 tokens, and decodes 64 after it. A ratio is the median over the rounds.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from nybble.checkpoint.files import locate
from nybble.compat.options import make_settings
from nybble.core.messages import Request, Sampling
from nybble.executor.local import LocalEngine

PROMPT_TOKENS, OUTPUT_TOKENS = 512, 64


def measure_rates(engine: LocalEngine, prompt: list[int], clock: Callable[[], float]) -> tuple[float, float]:
    """The tokens a second of prefill, and of decode."""
    start, arrivals = clock(), []
    engine.send([Request(id=0, prompt=prompt, sampling=Sampling(max_tokens=OUTPUT_TOKENS + 1))])
    while engine.busy:
        arrivals += [clock() for output in engine.step().outputs for _ in output.token_ids]
    return len(prompt) / (arrivals[0] - start), (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", default="int8", help="none leaves the checkpoint as it is")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, for a machine that is busy")
    given = parser.parse_args()
    clock = time.process_time if given.cpu_time else time.perf_counter
    options: dict[str, Any] = {"model": given.model, "max_model_len": 1024, "threads": 1 if given.cpu_time else None}
    options["quantization"] = None if given.quantization == "none" else given.quantization
    options["speculative_config"] = {"method": "none"}
    files, chance = locate(given.model), random.Random(0)
    engines = [LocalEngine(make_settings(options | {"model_impl": name}), files) for name in ("native", "transformers")]
    rounds = []
    for number in range(given.rounds):
        prompt, order = chance.choices(range(1000, 30000), k=PROMPT_TOKENS), -1 if number % 2 else 1
        rounds.append([measure_rates(engine, prompt, clock) for engine in engines[::order]][::order])
    print("| Tokens a second | Native | Fallback | Ratio |\n|---|---|---|---|")
    for phase, name in enumerate(("Prefill", "Decode")):
        native, fallback = (statistics.median(each[side][phase] for each in rounds) for side in (0, 1))
        ratio = statistics.median(second[phase] / first[phase] for first, second in rounds)
        print(f"| {name} | {native:,.1f} | {fallback:,.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
