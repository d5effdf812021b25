"""Where a step's time goes on the CPU: each operation's share, for a prefill, a decode and a crowd.

    python -m benchmarks.operations MODEL [--dummy]

The engine runs eagerly, so that each call can be timed. Python's own time between the calls is left out.
"""

import argparse
import random
import time
from collections import Counter
from functools import wraps

from nybble import LLM, SamplingParams
from nybble.backends.base import Backend
from nybble.backends.cpu.backend import CpuBackend

WORKLOADS = {"prefill": (1, 512, 1), "decode": (1, 1, 64), "16 streams": (16, 1, 32)}  # Streams, tokens in and out.
FUSED = "gated_linear", "add_rms_norm"  # Their references are other operations.
ROUNDS = 3


def time_operations(seconds):
    def timed(operation):
        @wraps(operation)
        def run(*arguments, **keywords):
            start = time.perf_counter()
            result = operation(*arguments, **keywords)
            seconds[operation.__name__] += time.perf_counter() - start
            return result

        return run

    for name, operation in vars(CpuBackend).copy().items():
        if name in FUSED or hasattr(getattr(Backend, name, None), "__wrapped__"):  # A kernel has a reference.
            setattr(CpuBackend, name, timed(operation))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dummy", action="store_true", help="use random weights")
    arguments, seconds = parser.parse_args(), Counter()
    time_operations(seconds)
    options = {"enforce_eager": True, "max_model_len": 1024, "speculative_config": {"method": "none"}}
    llm = LLM(arguments.model, device="cpu", load_format="dummy" if arguments.dummy else "auto", **options)
    for name, (streams, tokens_in, tokens_out) in WORKLOADS.items():
        sampling = SamplingParams(max_tokens=tokens_out, top_k=20, ignore_eos=True)
        for number in range(ROUNDS + 1):
            if number == 1:  # The first round warms up.
                seconds.clear()
            llm.generate(
                [random.choices(range(100, 300), k=tokens_in) for _ in range(streams)], sampling, use_tqdm=False
            )
        shares = ", ".join(f"{each} {spent / seconds.total():.1%}" for each, spent in seconds.most_common(8))
        print(f"{name}: {1000 * seconds.total() / ROUNDS / tokens_out:.1f} ms a step; {shares}")


if __name__ == "__main__":
    main()
