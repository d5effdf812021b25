"""Tensor parallelism for a program, as in Megatron-LM.

Where a product reads only what some earlier products gave, through operations on single values or heads, those are
split by outputs and it is split by inputs. That is shown on the program itself, so it needs no plan from the model.
Every shard computes the rest whole.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from torch import Tensor

from nybble.layers.base import Matrix, Split, Units
from nybble.models.fallback.layers import PagedAttention, Projections
from nybble.models.fallback.program import Instruction, Program, Value


def shard(program: Program) -> None:
    makers = {value: each for each in program.instructions for value in each.outputs}
    users: defaultdict[Value, list[Instruction]] = defaultdict(list)
    for instruction in program.instructions:
        for value in instruction.inputs:
            users[value].append(instruction)
    calls = Counter(each.owner for each in program.instructions)
    for last in list(program.instructions):
        layer = last.owner
        if not isinstance(layer, Projections) or len(layer.declared) > 1 or layer.declared[0].exact:
            continue
        [source], [output] = last.inputs, last.outputs
        if not (units := _split_back_from(source, makers)):
            continue
        inner = {last, *(makers[value] for value in units)}
        firsts = {value: maker for value in units if isinstance((maker := makers[value]).owner, Projections)}
        entering = next(iter(firsts.values())).inputs[0]
        is_closed = all(user in inner for value in units for user in users[value])
        is_fresh = not any(_matrix(maker, value).split for value, maker in firsts.items())
        if not (is_closed and is_fresh) or entering.width != output.width:
            continue
        if any(calls[each.owner] > 1 for each in inner if isinstance(each.owner, Projections)):
            continue
        for value, maker in firsts.items():
            assert isinstance(maker.owner, Projections)
            split = Split("outputs", units[value])
            maker.owner.declared[maker.outputs.index(value)] = replace(_matrix(maker, value), split=split)
        for each in inner:
            if isinstance(each.owner, PagedAttention):
                each.owner.is_split = True
        layer.declared[0] = replace(layer.declared[0], split=Split("inputs", units[source]))
        _add_all_reduce(program, last, entering)


def _matrix(maker: Instruction, value: Value) -> Matrix:
    assert isinstance(maker.owner, Projections)
    return maker.owner.declared[maker.outputs.index(value)]


def _split_back_from(source: Value, makers: dict[Value, Instruction]) -> dict[Value, Units] | None:
    """How each value is split, back to the products that begin an attention layer or an MLP."""
    attention, unseen = None, [source]
    while unseen and not attention:
        if (maker := makers.get(unseen.pop())) and isinstance(maker.owner, PagedAttention):
            attention = maker.owner
        elif maker and maker.reach == "value" and len(unseen) < 8:
            unseen += maker.inputs
    found: dict[Value, Units] = {}
    pending = [(source, attention.query_heads if attention else Units("MLP width", source.width))]
    while pending:
        value, units = pending.pop()
        maker = makers.get(value)
        if not maker or found.setdefault(value, units) != units or value.width % units.number:
            return None
        if isinstance(layer := maker.owner, PagedAttention) and layer is attention:
            pending += zip(maker.inputs[:3], (layer.query_heads, layer.kv_heads, layer.kv_heads), strict=True)
        elif maker.reach in ("value", "head") and value.width // units.number % maker.head_size == 0:
            pending += ((each, units) for each in maker.inputs)
        elif not isinstance(layer, Projections):
            return None
    return found


def _add_all_reduce(program: Program, last: Instruction, entering: Value) -> None:
    """A shard with no heads has no product, and adds zeros, which it makes from the value `entering`."""

    def all_reduce(term: Tensor | None, like: Tensor) -> Tensor:
        return program.all_reduce(program.zeros_like(like) if term is None else term)

    outputs, last.outputs = last.outputs, [Value(entering.width)]
    instruction = Instruction(all_reduce, [*last.outputs, entering], outputs, last.layer, takes_none=True)
    program.instructions.insert(program.instructions.index(last) + 1, instruction)
