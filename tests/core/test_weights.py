"""Whatever is done to a weight, it must still dequantize to the same matrix, or to the right part of it."""

import math
import random
from dataclasses import replace

import pytest
import torch
from msgspec import structs

from nybble.core.specs import SMALLEST_GROUP, MatrixSlice
from nybble.core.weights import NO_INPUT, FloatWeight, IntegerWeight, cut, join
from tests.support.weight_forms import FORMS, random_form

SEEDS = range(40)


def random_group_index(rng):
    """In order, in act-order, or in groups of any size, some of them empty."""
    size = rng.choice([16, 32, 48, 64, 128])
    inputs = rng.choice([size * rng.randint(1, 4), rng.randint(1, 400)])
    index = [k // size for k in range(inputs)]
    kind = rng.choice(["plain", "plain", "shuffled", "uneven"])
    if kind == "shuffled":
        rng.shuffle(index)
    elif kind == "uneven":
        index = [rng.choice([0, 1, 1, 3]) for _ in index]
    return torch.tensor(index)


def random_weight(rng, group_index, bits=4):
    """The weight, and the matrix that it stands for."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    outputs, groups = rng.randint(1, 12), int(group_index.max()) + 1
    codes = torch.randint(2**bits, (len(group_index), outputs), generator=generator, dtype=torch.uint8)
    zeros = torch.randint(2**bits, (groups, outputs), generator=generator, dtype=torch.uint8)
    scales = torch.randn(groups, outputs, generator=generator)
    bias = torch.randn(outputs, generator=generator) if rng.random() < 0.5 else None
    size = int(group_index.bincount().max())
    weight = IntegerWeight.from_group_index(
        bits=bits, codes=codes, scales=scales, zeros=zeros, group_index=group_index, group_size=size
    )
    return replace(weight, bias=bias), ((codes.int() - zeros[group_index].int()) * scales[group_index]).T


def random_span(rng, size):
    start = rng.randrange(0, size, rng.choice([1, 16, 32, 64]))
    return start, rng.choice([size, rng.randint(start + 1, size)])


def assert_stands_for(weight, matrix):
    assert (weight.outputs, weight.inputs) == matrix.shape
    assert torch.equal(weight.dequantize(), matrix)
    if isinstance(weight, IntegerWeight):
        groups = math.ceil(len(weight.codes) / weight.group_size)
        assert weight.scales.shape == weight.zeros.shape == (groups, weight.outputs)
        if weight.order is not None:
            assert len(weight.order) == len(weight.codes) == groups * weight.group_size
            assert sorted(weight.order[weight.order != NO_INPUT].tolist()) == list(range(weight.inputs))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_series_of_cuts_and_paddings_is_exact(seed):
    rng = random.Random(seed)
    for _ in range(10):
        weight, matrix = random_weight(rng, random_group_index(rng), rng.choice([4, 8]))
        if rng.random() < 0.1:
            weight = FloatWeight(matrix, weight.bias)
        bias = weight.bias
        assert_stands_for(weight, matrix)
        for operation in rng.choices(["inputs", "inputs", "outputs", "pad"], k=4):
            if operation == "inputs":
                span = random_span(rng, weight.inputs)
                weight, matrix = weight.cut_inputs(span), matrix[:, slice(*span)]
            elif operation == "outputs":
                span = random_span(rng, weight.outputs)
                weight, matrix = weight.cut_outputs(span), matrix[slice(*span)]
                bias = None if bias is None else bias[slice(*span)]
            elif isinstance(weight, IntegerWeight):
                size = weight.group_size + rng.choice([0, 1, 32])
                weight = weight.pad_groups(size)
                assert len(weight.codes) == size * len(weight.scales)
            assert_stands_for(weight, matrix)
            assert weight.bias is None if bias is None else torch.equal(weight.bias, bias)


@pytest.mark.parametrize("seed", SEEDS)
def test_joining_stacks_outputs_and_fills_in_absent_biases(seed):
    rng = random.Random(seed)
    group_index = random_group_index(rng)
    parts, matrices = zip(*(random_weight(rng, group_index) for _ in range(rng.randint(1, 3))), strict=True)
    if seed % 4 == 0:
        parts = [FloatWeight(matrix, part.bias) for part, matrix in zip(parts, matrices, strict=True)]
    span = random_span(rng, len(group_index))
    parts = [part.cut_inputs(span) for part in parts]
    assert all(parts[0].can_join(part) for part in parts)
    joined = join(parts)
    assert_stands_for(joined, torch.cat(matrices)[:, slice(*span)])
    if all(part.bias is None for part in parts):
        assert joined.bias is None
    else:
        for part, bias in zip(parts, joined.bias.split([part.outputs for part in parts]), strict=True):
            assert torch.equal(bias, torch.zeros(part.outputs) if part.bias is None else part.bias)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_cut_padded_and_joined_exactly_and_as_planned(form):
    rng = random.Random(form)
    for seed in range(12):
        weight, matrix = random_form(form, 768, 10, seed)
        assert torch.equal(weight.dequantize(), matrix)
        part = MatrixSlice(random_span(rng, 10), random_span(rng, 768) if seed % 3 else (rng.randrange(300), 700))
        piece, wanted = cut(weight, part), matrix[slice(*part.outputs), slice(*part.inputs)]
        assert structs.replace(piece.spec, inputs=piece.inputs) == weight.spec.cut(part)
        assert piece.can_join(piece) and torch.equal(join([piece, piece]).dequantize(), torch.cat([wanted, wanted]))
        assert torch.equal(piece.pad_groups(piece.group_size + 16).dequantize(), wanted)


def test_unlike_weights_do_not_join():
    rng = random.Random(0)
    in_order = torch.arange(128) // 64
    weight, matrix = random_weight(rng, in_order)
    unlike = [
        replace(weight, bits=8),
        random_weight(rng, torch.arange(128) // 32)[0],
        random_weight(rng, in_order.flip(0))[0],
        FloatWeight(matrix),
        FloatWeight(matrix.half()),
    ]
    for other in unlike:
        assert [other.can_join(each) for each in (weight, *unlike)] == [each is other for each in (weight, *unlike)]


@pytest.mark.parametrize(
    ("start", "group_size", "needs_order"),
    [(128, 128, False), (64, 64, False), (96, SMALLEST_GROUP, False), (16, SMALLEST_GROUP, True)],
)
def test_a_cut_inside_a_group_refines_it_down_to_the_smallest_size(start, group_size, needs_order):
    weight, _ = random_weight(random.Random(0), torch.arange(384) // 128)
    part = weight.cut_inputs((start, 384))
    assert (part.group_size, part.order is not None) == (group_size, needs_order)
