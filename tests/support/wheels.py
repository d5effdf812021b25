"""Wheels that tests read, and that cannot be installed beside Nybble. The Makefile unpacks them in the environment."""

import sys
from pathlib import Path


def unpacked(name):
    """The folder of one: `torch-npu`, `packers` or `quantizers`."""
    folder = Path(sys.prefix, name)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is missing. `make test` or `make test-slow` fetches it.")
    return folder
