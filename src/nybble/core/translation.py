"""How a model that does not go by a checkpoint's names finds its tensors there."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from nybble.core.errors import StartupError


class Source(NamedTuple):
    """The stored tensor that is one of the model's, or the several that `convert` makes it from."""

    names: Sequence[str]
    is_transposed: bool = False  # If it is floats, it is stored as [inputs, outputs], as in GPT-2's Conv1D.
    convert: Callable[[list[Tensor]], Tensor] | None = None


# From the stored tensors' shapes to the source of each of the model's tensors. Those that are left out are ignored.
Translation = Callable[[Mapping[str, tuple[int, ...]]], Mapping[str, Source]]


def cannot_convert(what: str) -> StartupError:
    """A conversion would move quantized values away from their scales."""
    return StartupError(
        f"{what} is quantized, but transformers has to rearrange it for this model. Use the float weights, with "
        "--quantization int4 or int8."
    )
