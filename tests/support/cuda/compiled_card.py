"""A card on which kernels are compiled for real hardware, and not run. Its memory is PyTorch's meta device.

So a model of any size can start and serve, and whatever mixes up host and card, or reads from the card, fails. As a
program, this takes a capability, a config and options in JSON. It prints what was compiled, and what a request caused.
"""

import io
import json
import random
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
import triton
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.cuda.lone_rank import LoneRank
from nybble.backends.cuda import driver
from nybble.backends.memory import HostMemory
from nybble.core.devices import Card
from nybble.core.messages import Request, Sampling
from nybble.runner import encoder, runner, self_check

SAMPLINGS = [
    {},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05, "logprobs": 3},
    {"prompt_logprobs": 1, "logit_bias": {5: 1.0}, "allowed_token_ids": [0, 5], "min_tokens": 2, "end_token_ids": [5]},
    {"bad_words": [[0, 1], [2]]},
]


class MetaMemory(HostMemory):
    device = torch.device("meta")
    waits = 0

    def upload(self, x):
        assert x.is_cpu
        with _disable_current_modes():
            return torch.empty(x.shape, dtype=x.dtype, device=self.device)

    def download(self, x):
        assert x.is_meta

        def wait():
            self.waits += 1
            return torch.zeros(x.shape, dtype=x.dtype)

        return wait

    def reserve(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device=self.device)


class NoCrossing(TorchDispatchMode):
    """A plain copy between host and card makes the host wait."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        tensors = [x for x in tree_leaves([arguments, keywords, result]) if isinstance(x, torch.Tensor) and x.dim()]
        assert len({x.device for x in tensors}) <= 1, f"{function} crosses between host and card"
        return result


class Recorder:
    def record(self, work):
        with NoCrossing():
            return lambda: None, work()


class Compiler:
    """Also stands in for Triton's driver."""

    def __init__(self, capability):
        self.capability, self.kernels, self.launch = capability, {}, JITFunction.run
        triton.runtime.driver.set_active(self)
        triton.knobs.nvidia.dump_ptxas_log = True
        JITFunction.run = lambda *arguments, grid, warmup, **keywords: self.compile(*arguments, grid=grid, **keywords)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def compile(self, function, *arguments, grid, **keywords):
        assert all(x.is_meta for x in arguments if isinstance(x, torch.Tensor)), f"{function} got a host's tensor"
        assert all(0 < size <= (65535 if axis else 2**31 - 1) for axis, size in enumerate(grid))
        with redirect_stdout(io.StringIO()) as log:
            kernel = self.launch(function, *arguments, grid=grid, warmup=True, **keywords)
        if kernel.hash in self.kernels:
            return
        saved = Path(next(iter(kernel.metadata_group.values()))).with_name("assembler.log")
        if log.getvalue():  # There is none for a kernel that Triton had cached.
            saved.write_text(log.getvalue())
        report = saved.read_text()
        self.kernels[kernel.hash] = {
            "name": kernel.name,
            "constants": keywords,
            "shared_bytes": kernel.metadata.shared,
            "registers": int(re.search(r"Used (\d+) registers", report)[1]),
            "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes spill stores", report))),
            "warnings": re.findall(r"\((C\d+)\)", report),
            "tensor_cores": sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync)", kernel.asm["ptx"]))),
            "cubin": kernel.metadata_group[f"{kernel.name}.cubin"],
        }


def serve_a_little_of_everything(rank):
    chance, limits, engine = random.Random(0), rank.plan.limits, rank.engine
    lengths = [1, 2, 3, 17, 40, 100, 200, 300, 515, 1001, limits.step_tokens + 1]
    waves = [[length] for length in lengths] + [[chance.randrange(1, 9) for _ in range(n)] for n in (2, 7, 33, 70, 128)]
    for wave in waves:
        for number, length in enumerate(wave):
            prompt = [chance.randrange(100) for _ in range(min(length, limits.context_length - 4))]
            pictures = []
            if rank.plan.vision and len(wave) == 1:
                tokens = min(len(prompt), limits.picture_tokens)
                pictures = [replace(self_check.trial_picture(rank.plan.vision, tokens), key=chance.randbytes(8))]
            sampling = Sampling(max_tokens=3, **chance.choice(SAMPLINGS))
            engine.accept(Request(id=number, prompt=prompt, sampling=sampling, pictures=pictures))
        while engine.busy:
            assert not any(output.fault for output in engine.step().outputs)


def main(capability, config, options):
    compiler, memory = Compiler(capability), MetaMemory()
    card = Card(index=0, identity="", name="", capability=capability, multiprocessors=132 if capability == 90 else 108)
    driver.visible_cards, driver.free_bytes = lambda: [card], lambda card: 79 * 2**30
    driver.open_memory, driver.Recorder, driver.start_triton = lambda card: memory, Recorder, lambda: None
    self_check.compare = runner.compare = lambda *_: None
    rank = LoneRank(config, **options)
    at_the_start, launch = len(compiler.kernels), runner.Runner.launch

    def launch_without_waiting(*arguments):
        before = memory.waits
        pending = launch(*arguments)
        assert memory.waits == before, "launching a step waited for the card"
        return pending

    def refuse(message):
        raise AssertionError(message)

    runner.Runner.launch, encoder.logger.exception = launch_without_waiting, refuse
    with NoCrossing():
        serve_a_little_of_everything(rank)
    kernels = list(compiler.kernels.values())
    print(json.dumps({"at_the_start": kernels[:at_the_start], "for_requests": kernels[at_the_start:]}))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
