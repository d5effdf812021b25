"""A start under a limit on what the process may map, which counts each mapped tensor beside its copy."""

import pytest
import torch

from nybble.backends import host
from nybble.checkpoint.tensors import Tensors
from nybble.cluster.crew import Crew
from nybble.cluster.wire import Phase
from nybble.core.errors import StartupError
from tests.cluster.test_changing_files import restart
from tests.support.checkpoints import write_tiny


def test_no_tensor_is_mapped_twice(tmp_path, monkeypatch):
    names, read = [], Tensors.read
    monkeypatch.setattr(Tensors, "read", lambda self, name: names.append(name) or read(self, name))
    write_tiny(tmp_path, vocab_size=2500)
    [rank] = restart(tmp_path).ranks
    assert rank.shortlist or not rank.device.has_cpu_kernels
    assert len(names) == len(set(names))


def test_an_allocation_that_fails_names_the_limit(tmp_path, monkeypatch):
    def tell(phase):
        if phase == Phase("weights", "lm_head"):
            torch.empty(2**60, dtype=torch.uint8)

    write_tiny(tmp_path)
    monkeypatch.setattr(host, "free_bytes", lambda root=None: 2**33)
    monkeypatch.setattr(host, "mapping_limits", lambda: [host.MappingLimit("ulimit -v", 2**32)])
    with pytest.raises(StartupError, match=r"lack of memory.*`ulimit -v`"):
        restart(tmp_path, crew=Crew(tell=tell))
