"""Restates Llama 4's mixture in terms of transformers' interface for experts.

Its own code runs every expert on every token, and zeroes the inputs of those that were not chosen. As ever, `check`
compares the result with that code.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def restate_mixtures(model: nn.Module) -> None:
    """Changes the model for a trace."""
    for module in model.modules():
        if type(module).__name__ == "Llama4TextMoe":
            module.forward = partial(_mix, module)
            layout = {"is_concatenated": True, "is_transposed": True, "has_gate": True, "has_bias": False}
            vars(module.experts).update(layout, _apply_gate=partial(_apply_gate, module.experts))


def _apply_gate(experts: Any, gate_up: Tensor) -> Any:
    gate, up = gate_up.chunk(2, -1)
    return experts.act_fn(gate) * up


def _mix(mixture: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """A score scales an expert's input, and not its output. So each of a token's experts takes a call of its own."""
    x = hidden_states.reshape(-1, mixture.hidden_dim)
    scores, logits = mixture.router(x)
    y = mixture.shared_expert(x)
    for score, chosen in zip(*(each.split(1, 1) for each in scores.topk(mixture.top_k)), strict=True):
        y = y + mixture.experts(x * score, chosen, torch.ones_like(score))
    return y, logits
