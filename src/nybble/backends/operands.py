"""What a back end's operations take beside tensors: activation functions, routing, experts, LoRA and MLA's heads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from nybble.core.specs import MLAAttentionSpec

Packed = Any  # A weight in a back end's own layout.
Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu", "sigmoid", "relu2", "identity"]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "relu2": lambda x: x.relu().square(),
    "identity": lambda x: x,
}


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How an MoE router chooses a token's experts from its logits, and weights them."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # Whether the chosen experts' scores are divided by their sum.
    scale: float = 1.0  # Multiplies the weights, after any normalizing.
    groups: int = 1  # For DeepSeek's group-limited routing: the experts are in so many equal groups.
    topk_groups: int = 1  # Experts are chosen from only the best so many groups.
    scores_per_group: int = 1  # A group is ranked by the sum of its best so many scores.


@dataclass(frozen=True)
class ExpertActivation:
    """What an expert does between its products: `function(gate) * (up + offset)`, or with no gate, `function(up)`."""

    function: Activation = "silu"
    limit: float = math.inf  # Where there is a gate, it is first capped at this, and up is clamped to ± this.
    offset: float = 0.0

    def __call__(self, gate: Tensor | None, up: Tensor) -> Tensor:
        function = ACTIVATIONS[self.function]
        if gate is None:
            return function(up)
        return function(gate.clamp(max=self.limit)) * (up.clamp(-self.limit, self.limit) + self.offset)


SWIGLU = ExpertActivation()


@dataclass(frozen=True)
class Expert:
    """One expert: an MLP, with an `ExpertActivation` before `down`.

    Each weight is as `pack` returned it, of any form, with or without a bias. A layer's experts all have a gate, or
    none has.
    """

    gate: Packed | None
    up: Packed
    down: Packed


@dataclass(frozen=True)
class LoraSlots:
    """The LoRA weights of one matrix, for each adapter slot. They may change between steps, and are always finite."""

    down: Tensor  # [slots, most rank, inputs]: in the activations' type on a GPU, and in any float type on a CPU
    up: Tensor  # [slots, most rank, outputs]: in the type of `down`
    ranks: Tensor  # [slots], int32: how many rows of each count. 0 if the slot's adapter leaves this matrix alone.


@dataclass(frozen=True, kw_only=True)
class LatentHeads:
    """The heads of multi-head latent attention (MLA). A query or a key is a part without RoPE, then a part with it."""

    cache: MLAAttentionSpec
    qk_nope_head_dim: int
    value_size: int
    interleaved: bool  # RoPE pairs dimension 2i with 2i + 1, instead of i with i + half.
