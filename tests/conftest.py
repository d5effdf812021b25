import gc
import logging
import os
import signal
from functools import partial

import pytest
import torch

from nybble.backends.ascend.backend import AscendBackend
from nybble.backends.cuda import driver
from nybble.backends.memory import HostMemory
from nybble.backends.registry import create_backend
from nybble.core.devices import Device

# A shell makes its background jobs ignore Ctrl-C. The servers that tests start would inherit that, and never stop.
signal.signal(signal.SIGINT, signal.default_int_handler)

# With PyTorch and transformers loaded, a full collection takes most of a second.
gc.set_threshold(50_000)

if not torch.cuda.device_count():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.


SECONDS_ALLOWED = {"slow": 900, "soak": 3600, "quantized": 3600}
# These have the longest tests. Started last, one would leave the other worker idle.
FIRST_FILES = "tests/real/test_install.py", "tests/cuda/test_compiled.py", "tests/cuda/test_command.py"


@pytest.hookimpl(trylast=True)  # After the hooks that mark tests as slow.
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(FIRST_FILES))
    for item in items:
        for kind, seconds in SECONDS_ALLOWED.items():
            if item.get_closest_marker(kind) and not item.get_closest_marker("timeout"):
                item.add_marker(pytest.mark.timeout(seconds))


@pytest.fixture(autouse=True)
def log_as_it_was():
    """A command that runs in this process takes over the log, which would then write into later tests' output."""
    logger = logging.getLogger("nybble")
    handlers, level = list(logger.handlers), logger.level
    yield
    logger.handlers = handlers
    logger.setLevel(level)


@pytest.fixture
def gpu(monkeypatch):
    """The first real GPU, if there is one. Otherwise a Hopper GPU that is interpreted."""
    if not torch.cuda.device_count():
        from tests.support.cuda.interpreted_gpu import plug_in

        plug_in(monkeypatch.setattr, 90)
    return driver.visible_gpus()[0]


@pytest.fixture
def one_run_under_the_interpreter(monkeypatch):
    """It runs one program at a time, so the start's repeats would only cost time."""
    if not torch.cuda.device_count():
        monkeypatch.setattr("nybble.runner.self_check.is_repeatable", lambda run: True)


@pytest.fixture
def cuda_backend(gpu):
    """Makes one, for a type of activations."""
    return lambda dtype: create_backend(Device(kind="cuda", kernels="triton", threads=1, gpu=gpu, free_bytes=0), dtype)


@pytest.fixture
def npus(monkeypatch):
    """Plugs in Ascend NPUs that are the stand-in, and returns their `torch_npu`."""
    from tests.support.ascend.host import plug_in

    return partial(plug_in, monkeypatch.setattr)


@pytest.fixture
def ascend_backend(npus):
    """Makes one, for a type of activations."""
    return lambda dtype: AscendBackend(npus(), HostMemory(), dtype)


@pytest.fixture(autouse=True)
def only_cuda_tests_see_gpus(request):
    with pytest.MonkeyPatch.context() as patch:  # Asking for the fixture would undo every test's patches last.
        if torch.cuda.device_count() and "cuda" not in request.node.nodeid:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(driver, "count_gpus", lambda: 0)
        yield
