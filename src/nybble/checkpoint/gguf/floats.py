"""Dequantizes a whole tensor with the `gguf` package. That is for small ones: matrices stay quantized."""

from typing import Any

import numpy as np
from gguf import quants
from gguf.constants import GGMLQuantizationType

from nybble.checkpoint.gguf.header import TensorInfo, unsupported_type
from nybble.checkpoint.gguf.stored import Floats


def dequantize(tensor: TensorInfo, content: Any) -> Floats:
    """Returns a float32 copy. `content` is any buffer of the tensor's bytes."""
    rows = np.frombuffer(content, np.uint8).reshape(*tensor.shape[:-1], -1)
    try:
        return np.array(quants.dequantize(rows, GGMLQuantizationType[tensor.type]), np.float32)
    except NotImplementedError:
        raise unsupported_type(str(tensor), f"{tensor.type}, which is not read") from None
