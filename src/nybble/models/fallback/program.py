"""A compiled forward pass: a list of instructions on activations of the form [tokens, width]."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from nybble.core.batch import Batch, LayerCache
from nybble.core.devices import Span
from nybble.layers.base import Layer
from nybble.models.base import ResidualStream


@dataclass(eq=False)
class Value:
    """An activation, or with no width, the batch or a KV cache."""

    width: int = 0


@dataclass(eq=False)
class Instruction:
    run: Callable[..., Any]  # Returns its output, or a sequence of them.
    inputs: list[Value]
    outputs: list[Value]
    layer: int  # The decoder layer that it belongs to.
    # For sharding.py: whether it works on each value alone, or on each run of `head_size` values, or only cuts a row.
    reach: Literal["value", "head", "row", "slice"] = "row"
    head_size: int = 1
    takes_none: bool = False  # It runs even if an input is absent from this shard.

    @property
    def owner(self) -> Layer | None:
        """The layer whose method it calls."""
        owner = getattr(self.run, "__self__", None)
        return owner if isinstance(owner, Layer) else None


Schedule = list[tuple[Instruction, list[Value]]]  # Each instruction, with the values that it is the last to use.


class Program(ResidualStream):
    """Runs the instructions. It computes only through the back end, which can therefore capture it as any decoder."""

    def __init__(self) -> None:
        super().__init__()
        self.instructions: list[Instruction] = []
        self.layers: dict[str, tuple[Layer, int]] = {}  # By path, each with the decoder layer that it belongs to.
        self.batch, self.token_ids, self.positions, self.output = Value(), Value(1), Value(3), Value()
        self.caches: list[Value] = []
        self.borders: dict[int, Value] = {}  # The hidden states that enter a decoder layer, where a stage may begin.
        self._schedules: dict[Span, Schedule] = {}

    def forward(self, batch: Batch, kv_caches: Sequence[LayerCache], layers: Span) -> Tensor:
        if layers not in self._schedules:
            self._schedules[layers] = self.stage(layers)
        given: dict[Value, Any] = dict(zip(self.caches[slice(*layers)], kv_caches, strict=True))
        if layers[0]:
            given[self.borders[layers[0]]] = batch.hidden_states
        return self.run(self._schedules[layers], batch, given)[self._output_of(layers)]

    def stage(self, layers: Span) -> Schedule:
        return schedule(self.instructions, self._output_of(layers), [self.borders[layers[0]]] if layers[0] else [])

    def _output_of(self, layers: Span) -> Value:
        return self.output if layers[1] == len(self.caches) else self.borders[layers[1]]

    def run(self, steps: Schedule, batch: Batch, given: Mapping[Value, Any]) -> dict[Value, Tensor]:
        """A value is dropped after its last use, so that its memory is reused. It is None if no part of it is here."""
        values = {self.batch: batch, self.token_ids: batch.token_ids, self.positions: batch.positions, **given}
        for instruction, finished in steps:
            inputs = [values[each] for each in instruction.inputs]
            results = instruction.run(*inputs) if inputs[0] is not None or instruction.takes_none else None
            if not isinstance(results, list | tuple):
                results = [results] * len(instruction.outputs)
            values.update(zip(instruction.outputs, results, strict=True))
            for each in finished:
                del values[each]
        return values


def schedule(instructions: Sequence[Instruction], output: Value, given: Collection[Value] = ()) -> Schedule:
    """The instructions that are needed to compute `output` from the `given` values."""
    needed, steps = {output}, []
    for instruction in reversed(instructions):
        if any(each in needed and each not in given for each in instruction.outputs):
            used = dict.fromkeys([*instruction.inputs, *instruction.outputs])
            steps.append((instruction, [each for each in used if each not in needed]))
            needed = (needed - set(instruction.outputs)) | set(instruction.inputs)
    return steps[::-1]
