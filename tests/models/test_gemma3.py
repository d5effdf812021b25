"""What Gemma 3 cannot do is refused by name."""

import pytest

from nybble import StartupError
from nybble.core.devices import Device
from tests.support.checkpoints import write_tiny
from tests.support.ranks import plan_for


@pytest.mark.parametrize(("kind", "kernels"), [("cuda", "triton"), ("ascend", "torch_npu")])
def test_a_gpu_never_runs_it_in_float16(tmp_path, kind, kernels):
    write_tiny(tmp_path, "gemma3_text", "awq", torch_dtype="float16")
    gpu = Device(kind=kind, kernels=kernels, threads=1, free_bytes=2**32)
    assert plan_for(tmp_path, [gpu])[0].dtype == "bfloat16"
    with pytest.raises(StartupError, match=r"outgrow --dtype half.*--dtype bfloat16"):
        plan_for(tmp_path, [gpu], dtype="half")
