"""A GPU that is really this host's memory, Triton's interpreter and Gloo. It replaces `backends/cuda/driver.py`.

It is strict where a GPU is: new memory holds rubbish, a copy is a copy, and a graph replays the launches that it
recorded, with the addresses and numbers that they had, and none of the Python around them.
"""

import math
import os
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from nybble.backends.collectives import gloo_group
from nybble.backends.cuda import driver, tiles
from nybble.backends.memory import HostMemory
from nybble.core.devices import Gpu
from tests.support.cuda import drop_reserves, interpreter

VARIABLE = "NYBBLE_TEST_GPUS"  # Their capabilities, for a child process. See sitecustomize.py.
tapes = []  # The one that is being recorded, if any.


def gpu(capability=90, index=0):
    """Few multiprocessors keep the grids small, and still make sums split."""
    return Gpu(index=index, identity=f"GPU {index}", name=f"sm_{capability}", capability=capability, multiprocessors=4)


def environment(*capabilities):
    folders = os.path.dirname(__file__) + "/site", __file__.partition("/tests/")[0]  # noqa: PTH120
    return {VARIABLE: ",".join(map(str, capabilities)), "PYTHONPATH": os.pathsep.join(folders), "TRITON_INTERPRET": "1"}


def rubbish(x):
    return x.fill_(math.nan if x.is_floating_point() else torch.iinfo(x.dtype).max // 2)


class CopyingMemory(HostMemory):
    def upload(self, x):
        assert not tapes, "a graph would repeat this copy from a buffer that has been reused"
        return x.clone(memory_format=torch.contiguous_format)

    def download(self, x):
        return super().download(x.clone())

    def reserve(self, shape, dtype):
        x = super().reserve(shape, dtype)
        return rubbish(x) if x.numel() < 2**24 else x


def queue(work):
    """Now, or if a graph is being recorded, only when it replays."""
    if tapes:
        tapes[-1].append(work)
    else:
        work()


class Recording(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        call, name = partial(function, *arguments, **(keywords or {})), function.overloadpacket.__name__
        if function.is_view or "empty" in name:
            return call()
        if not function._schema.is_mutable:  # Its inputs hold rubbish until the replay, which would not do as indices.
            arguments = tree_map_only(torch.Tensor, torch.zeros_like, arguments)
        result = function(*arguments, **(keywords or {}))
        assert all(isinstance(x, torch.Tensor) for x in tree_leaves(result)), f"{function} would wait for the GPU"
        queue(lambda: tree_map(torch.Tensor.copy_, result, call()))
        return tree_map(rubbish, result) if not function._schema.is_mutable or "out" in (keywords or {}) else result


class Recorder:
    def record(self, work):
        tapes.append(tape := [])
        try:
            with Recording():
                result = work()
        finally:
            tapes.pop()
        return lambda: [each() for each in tape] and None, result


class Group:
    """Gloo, with a sum that a graph can record."""

    def __init__(self, store, name, rank, size, address, timeout_seconds):
        self.gloo = gloo_group(store, rank, size, address, timeout_seconds)

    def allreduce(self, tensors, options):
        queue(lambda: self.gloo.allreduce(tensors, options).wait())
        return self

    def wait(self):
        pass

    def __getattr__(self, name):
        assert not tapes
        return getattr(self.gloo, name)


def start_interpreter():
    """Once for a process."""
    if hasattr(InterpretedFunction, "run_now"):
        return
    interpreter.install()
    InterpretedFunction.run_now = InterpretedFunction.run

    def run(*arguments, **keywords):
        with _disable_current_modes():
            queue(partial(InterpretedFunction.run_now, *arguments, **keywords))

    InterpretedFunction.run = run


def plug_in(replace, *capabilities, free_bytes=2**29):
    """`replace` is `setattr`, or a monkeypatch's."""
    start_interpreter()
    gpus = [gpu(capability, index) for index, capability in enumerate(capabilities)]
    new_empty = torch.Tensor.new_empty

    def new_rubbish(*arguments, **keywords):
        with _disable_current_modes():
            x = new_empty(*arguments, **keywords)
            return rubbish(x) if x.numel() < 2**24 else x

    replace(torch.Tensor, "new_empty", new_rubbish)
    replace(driver, "count_gpus", lambda: len(gpus))
    replace(driver, "visible_gpus", lambda: gpus)
    replace(driver, "free_bytes", lambda gpu: free_bytes)
    replace(tiles, "self_test_rows", lambda float32: [16])  # Each further tile would cost every start seconds.
    drop_reserves(replace)
    replace(driver, "start_triton", lambda: None)
    replace(driver, "open_memory", lambda gpu: CopyingMemory())
    replace(driver, "Recorder", Recorder)
    replace(driver, "join_group", Group)
