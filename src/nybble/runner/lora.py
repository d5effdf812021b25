"""Multi-LoRA serving: one rank's shard of each active adapter, in slots that a captured step reads."""

import torch
from torch import Tensor

from nybble.backends.base import Backend
from nybble.backends.operands import LoraSlots
from nybble.core.messages import Adapter
from nybble.core.plan import Plan
from nybble.core.specs import MatrixSlice
from nybble.models.base import Model
from nybble.planning.adapters import held_parts


class AdapterSlots:
    def __init__(self, model: Model, plan: Plan, rank: int, backend: Backend, token_slots: Tensor) -> None:
        """Allocates the slots and hands them to the layers, which find each token's slot in `token_slots`."""
        self._backend, self._dtype = backend, getattr(torch, plan.dtype)
        self._shape = plan.limits.adapter_slots, plan.limits.adapter_rank
        layers = list(held_parts(model, plan.ranks[rank].weights))
        self._parts = {name: part for _, parts in layers for name, part in parts.items()}
        self.shapes = set(map(_sides, self._parts.values()))
        self._ranks = backend.memory.reserve((len(self._parts), plan.limits.adapter_slots), torch.int32).zero_()
        self._updates: dict[str, LoraSlots] = {}
        for (name, part), ranks in zip(self._parts.items(), self._ranks, strict=True):
            down, up = map(self._reserve, _sides(part))
            self._updates[name] = LoraSlots(down, up, ranks)
        for layer, parts in layers:
            layer.adapt([self._updates[name] for name in parts], token_slots)

    def load(self, slot: int, adapter: Adapter) -> None:
        upload, ranks = self._backend.memory.upload, []
        for name, part in self._parts.items():
            update, slots = adapter.updates.get(name), self._updates[name]
            ranks.append(update.rank if update else 0)
            if update:
                for whole, span, target in (update.down, part.inputs, slots.down), (update.up, part.outputs, slots.up):
                    values = torch.frombuffer(whole, dtype=torch.float32).view(update.rank, -1)[:, slice(*span)]
                    target[slot, : update.rank].copy_(upload(values.to(self._dtype).contiguous()))
        self._ranks[:, slot].copy_(upload(torch.tensor(ranks, dtype=torch.int32)))

    def _reserve(self, width: int) -> Tensor:
        return self._backend.memory.reserve((*self._shape, width), self._dtype).zero_()


def _sides(part: MatrixSlice) -> tuple[int, int]:
    """How many inputs it has, and how many outputs."""
    return part.inputs[1] - part.inputs[0], part.outputs[1] - part.outputs[0]
