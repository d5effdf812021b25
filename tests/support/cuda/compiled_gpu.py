"""A GPU on which kernels are compiled for real hardware, and not run. Its memory is PyTorch's meta device.

So a model of any size can start and serve, and whatever mixes up host and GPU, or reads from the GPU, fails. As a
program, this takes a capability, a config and options in JSON. It prints what was compiled, and what a request caused.
"""

import io
import json
import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, is_dataclass
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.cuda.lone_rank import LoneRank
from nybble.backends.cuda import driver
from nybble.core.devices import Gpu
from nybble.runner import model_runner, self_check
from tests.support.cuda import sass
from tests.support.rehearsal import MetaMemory, NoCrossing, serve_within_the_plan

# In Triton's IR: a step's dequantized weights, sent to other threads or to shared memory.
MOVED_WEIGHTS = r"(convert_layout|local_alloc) %.*tensor<\d+x128xb?f16.*(opIdx = 0|memdesc)"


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
        report, cubin = saved.read_text(), kernel.metadata_group[f"{kernel.name}.cubin"]
        tensor_cores = sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync|tcgen05\.mma)", kernel.asm["ptx"])))
        self.kernels[kernel.hash] = {
            "name": kernel.name,
            "constants": {name: asdict(x) if is_dataclass(x) else x for name, x in keywords.items()},
            "shared_bytes": kernel.metadata.shared,
            "registers": int(re.search(r"Used (\d+) registers", report)[1]),
            "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes spill stores", report))),
            "warnings": re.findall(r"\((C\d+)\)", report),
            "tensor_cores": tensor_cores,
            "moves_weights": bool(re.search(MOVED_WEIGHTS, kernel.asm["ttgir"])),
            "starts_early": kernel.metadata.launch_pdl,
            "hazards": None,
            "early": None,
            "cubin": cubin,
        }

    def report(self):
        """The kernels in the order of their first launch, with what Hopper's machine code shows."""
        kernels = list(self.kernels.values())
        if self.capability == 90:
            codes = sass.disassemble(Path(each["cubin"]).read_bytes() for each in kernels)
            for kernel, code in zip(kernels, codes, strict=True):
                if "wgmma.mma_async" in kernel["tensor_cores"]:
                    kernel["hazards"] = len(sass.wgmma_hazards(code))
                if kernel["starts_early"]:
                    kernel["early"] = sorted(sass.before_the_inputs(code))
        return kernels


def gpu(capability):
    return Gpu(index=0, identity="", name="", capability=capability, multiprocessors=132 if capability == 90 else 108)


def main(capability, config, options):
    compiler, memory = Compiler(capability), MetaMemory()
    driver.visible_gpus, driver.free_bytes = lambda: [gpu(capability)], lambda gpu: 79 * 2**30
    driver.open_memory, driver.Recorder, driver.start_triton = lambda gpu: memory, Recorder, lambda: None
    self_check.compare, self_check.is_repeatable = lambda *_, **__: None, lambda run: True
    rank = LoneRank(config, **options)
    at_the_start, launch = len(compiler.kernels), model_runner.ModelRunner.launch

    def launch_without_waiting(*arguments):
        before = memory.waits
        pending = launch(*arguments)
        assert memory.waits == before, "launching a step waited for the GPU"
        return pending

    def refuse(message):
        raise AssertionError(message)

    model_runner.ModelRunner.launch, model_runner.logger.exception = launch_without_waiting, refuse
    memory_used = serve_within_the_plan(rank)
    kernels = compiler.report()
    report = {"at_the_start": kernels[:at_the_start], "for_requests": kernels[at_the_start:]}
    print(json.dumps(report | {"memory_used": memory_used, "triton": triton.__version__}))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
