"""A layer's experts as grouped GEMMs, one for each kind of weight. Nearly always there is one kind."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nybble.backends.cuda.kernels import elementwise, moe, quantization
from nybble.backends.cuda.kernels.matmul import Grouping, Matmul
from nybble.backends.cuda.layout import FLOATS, PANEL
from nybble.backends.cuda.packing import Matrices, stack
from nybble.backends.operands import Expert, ExpertActivation


@dataclass(frozen=True)
class _Stack:
    weights: Matrices
    slots: Tensor  # As in `Grouping`.


class StackedExperts:
    def __init__(self, experts: Sequence[Expert | None], matmul: Matmul, device: torch.device) -> None:
        def stacks(*projections: str) -> list[_Stack]:
            return _stacks([[getattr(each, name) for name in projections if each] for each in experts], device)

        self._matmul, self._down = matmul, stacks("down")
        self._is_held = torch.tensor([each is not None for each in experts], dtype=torch.int32).to(device)
        held = [each for each in experts if each]
        can_join = all(each.gate and _can_join(each.gate, each.up) for each in held)
        self._joined = stacks("gate", "up") if can_join else []
        self._gate = stacks("gate") if held[0].gate and not can_join else []
        self._up = [] if can_join else stacks("up")

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, activation: ExpertActivation) -> Tensor:
        by_expert = moe.sort_by_expert(chosen, len(self._is_held))

        def project(x: Tensor, stacks: list[_Stack], fused: ExpertActivation | None = None) -> Tensor:
            y = x.new_empty(chosen.numel(), stacks[0].weights.outputs // (2 if stacks is self._joined else 1))
            for each in stacks:
                own = x
                if each.weights.order is not None:
                    slots = each.slots.index_select(0, chosen.flatten().clamp(min=0))
                    own = quantization.gather(x, each.weights.order, slots, chosen.numel() // len(x))
                self._matmul(own, each.weights, y, Grouping(*by_expert, each.slots), fused)
            return y

        if self._gate:
            gate, up = project(x, self._gate), project(x, self._up)
            wide = elementwise.apply(activation.function, gate, up, limit=activation.limit, offset=activation.offset)
            del gate, up
        else:
            wide = project(x, self._joined or self._up, activation)
        return moe.mix(project(wide, self._down), chosen, weights, self._is_held)


def _can_join(gate: Matrices, up: Matrices) -> bool:
    """Whether the two, one after the other in memory, are one weight."""
    return gate.kind == up.kind and gate.order is None and (gate.form == FLOATS or gate.outputs % PANEL == 0)


def _stacks(experts: Sequence[list[Matrices]], device: torch.device) -> list[_Stack]:
    """Each expert has one weight, two to join, or none if another rank holds it."""
    by_kind: defaultdict[object, dict[int, list[Matrices]]] = defaultdict(dict)
    for number, weights in enumerate(experts):
        if weights:
            by_kind[weights[0].kind][number] = weights
    stacks = []
    for alike in by_kind.values():
        slots = torch.full((len(experts),), -1, dtype=torch.int32)
        slots[list(alike)] = torch.arange(len(alike), dtype=torch.int32)
        whole = stack([weight for weights in alike.values() for weight in weights])
        joined = len(whole.values) // len(alike)  # The kernel finds a slot by the outputs, not by the tensors' shapes.
        stacks.append(_Stack(replace(whole, outputs=joined * whole.outputs), slots.to(device)))
    return stacks
