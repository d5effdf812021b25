"""A layer's experts, as one grouped product for each kind of weight among them. Nearly always there is one kind."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nybble.backends.cuda.kernels import inputs, routing, rowwise
from nybble.backends.cuda.kernels.product import Grouping, Multiplier
from nybble.backends.cuda.packing import Matrices, stack
from nybble.backends.protocol import Expert


@dataclass(frozen=True)
class _Stack:
    weights: Matrices
    slots: Tensor  # As in `Grouping`.


class StackedExperts:
    def __init__(self, experts: Sequence[Expert | None], multiplier: Multiplier, device: torch.device) -> None:
        self._multiplier = multiplier
        self._inward, self._outward = _stacks(experts, ("gate", "up"), device), _stacks(experts, ("down",), device)
        self._is_held = torch.tensor([each is not None for each in experts], dtype=torch.int32).to(device)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        by_expert = routing.sort_by_expert(chosen, len(self._is_held))
        wide = self._project(x, self._inward, chosen, by_expert)
        results = self._project(rowwise.gated_silu_of_halves(wide), self._outward, chosen, by_expert)
        return routing.mix(results, chosen, weights, self._is_held)

    def _project(self, x: Tensor, stacks: list[_Stack], chosen: Tensor, by_expert: tuple[Tensor, Tensor]) -> Tensor:
        y = x.new_empty(len(stacks[0].slots) * chosen.numel(), stacks[0].weights.outputs)
        for each in stacks:
            own = x
            if each.weights.order is not None:
                slots = each.slots.index_select(1, chosen.flatten())
                own = inputs.gather(x, each.weights.order, slots, chosen.numel() // len(x))
            self._multiplier.multiply(own, each.weights, y, Grouping(*by_expert, each.slots))
        return y


def _stacks(experts: Sequence[Expert | None], projections: tuple[str, ...], device: torch.device) -> list[_Stack]:
    by_kind: defaultdict[object, dict[tuple[int, int], Matrices]] = defaultdict(dict)
    for number, expert in enumerate(experts):
        for index, name in enumerate(projections if expert else ()):
            weight: Matrices = getattr(expert, name)
            by_kind[weight.kind][index, number] = weight
    stacks = []
    for alike in by_kind.values():
        slots = torch.full((len(projections), len(experts)), -1, dtype=torch.int32)
        slots[tuple(zip(*alike, strict=True))] = torch.arange(len(alike), dtype=torch.int32)
        stacks.append(_Stack(stack(list(alike.values())), slots.to(device)))
    return stacks
