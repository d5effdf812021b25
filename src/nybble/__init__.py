"""Nybble: an inference server and library for 4-bit and 8-bit language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nybble.core.version import VERSION

if TYPE_CHECKING:
    from nybble.core.errors import EngineError, NybbleError, RequestError, StartupError
    from nybble.frontend.adapters import LoRARequest
    from nybble.frontend.logprobs import Logprob
    from nybble.frontend.options import (
        GuidedDecodingParams,
        RepetitionDetectionParams,
        SamplingParams,
        StructuredOutputsParams,
    )
    from nybble.frontend.outputs import CompletionOutput, RequestOutput
    from nybble.frontend.pooling.options import PoolingParams
    from nybble.frontend.pooling.outputs import PoolingRequestOutput
    from nybble.llm import LLM

__version__ = VERSION
__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineError",
    "GuidedDecodingParams",
    "LoRARequest",
    "Logprob",
    "NybbleError",
    "PoolingParams",
    "PoolingRequestOutput",
    "RepetitionDetectionParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
]
# Where those are, with the quickest to import first.
_HOMES = (
    "core.errors",
    "frontend.options",
    "frontend.pooling.options",
    "frontend.adapters",
    "frontend.logprobs",
    "frontend.outputs",
    "frontend.pooling.outputs",
    "llm",
)


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, since ranks and `nybble --help` import this package too."""
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := import_module(f"nybble.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'nybble' has no attribute {name!r}")
