"""A wrong argument raises before a kernel touches memory."""

from dataclasses import replace

import pytest
import torch

from nybble.core.plan import CacheSpec
from nybble.core.rounding import round_to_integers
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight
from nybble.runner.batching import BatchBuffers
from tests.backends.random_weights import fp8_weight


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    "x", [torch.ones(2, 63), torch.ones(2, 64).double(), torch.ones(64, 2).T, torch.ones(2, 1, 64)]
)
def test_a_product_checks_its_input(cpu, x):
    weight = FloatWeight(torch.ones(8, 64))
    for packed in (
        cpu.pack_table(weight),
        cpu.pack(weight, "w32a32"),
        cpu.pack(round_to_integers(weight, 4, 64), "w4a8"),
        cpu.pack(round_to_integers(weight, 4, 48), "w4a8"),
        cpu.pack(fp8_weight(64, 8, 32), "fp8a32"),
    ):
        with pytest.raises(ValueError, match=r"^x "):
            cpu.linear(x, packed)


@pytest.mark.parametrize(
    "damage", [{"group_size": 0}, {"scales": torch.ones(8, 3)}, {"bias": torch.ones(7)}, {"values": torch.ones(8, 64)}]
)
def test_packing_checks_an_fp8_weight(cpu, damage):
    with pytest.raises(ValueError, match=f"^{next(iter(damage))} "):
        cpu.pack(replace(fp8_weight(64, 8, 32), **damage), "fp8a32")


@pytest.mark.parametrize(("token_id", "row"), [(-2, -1), (8, 8)])
def test_a_table_checks_its_indices(cpu, token_id, row):
    table = cpu.pack_table(FloatWeight(torch.ones(8, 64)))
    with pytest.raises(IndexError, match="token id"):
        cpu.embed(ints(0, token_id), table)
    with pytest.raises(IndexError, match="weight row"):
        cpu.linear_rows(torch.ones(1, 64), table, ints(row))


@pytest.mark.parametrize(
    "damage",
    [
        {"slots": ints(0, 1, 8)},
        {"slots": ints(-1, 1, 2)},
        {"block_tables": ints(2, 0)[None]},
        {"query_lengths": ints(2)},
        {"query_lengths": ints(4)},
        {"query_lengths": ints(0)},
        {"context_lengths": ints(2)},
        {"context_lengths": ints(9)},
    ],
)
def test_attention_checks_the_batch(cpu, damage):
    buffers = BatchBuffers(tokens=3, sequences=1, context_length=8, block_size=4)
    buffers.fill([Chunk(request_id=0, start=0, token_ids=[0, 0, 0], blocks=[1])])
    cache, x = cpu.allocate_cache(CacheSpec(1, 16), 2, 4, "float16"), torch.ones(3, 16)

    def attend(batch):
        return cpu.paged_attention(cpu.rotate_and_cache(x, x, x, x, cache, batch), cache, batch, 1.0, None)

    attend(buffers.batch)
    with pytest.raises(IndexError):
        attend(replace(buffers.batch, **damage))


@pytest.mark.parametrize(
    ("positions", "axes", "error"),
    [
        (ints(1, 2)[None], ints(0, 2), IndexError),
        (ints(1, 2)[None], ints(-1, 0), IndexError),
        (ints(1, 2)[None], ints(0), ValueError),
        (ints(1, 2)[None], ints(0, 1).long(), ValueError),
        (ints(1, 2), ints(0, 0), ValueError),
    ],
)
def test_rotation_checks_positions_and_axes(cpu, positions, axes, error):
    with pytest.raises(error, match=r"^(axis|axes|positions) "):
        cpu.rotation(positions, axes, torch.ones(2), 1.0)


def test_small_operations_check_their_shapes(cpu):
    x = torch.ones(2, 8)
    with pytest.raises(ValueError, match=r"^weight "):
        cpu.layer_norm(x, torch.ones(4), torch.ones(8), 1e-6)
    with pytest.raises(ValueError, match=r"^bias "):
        cpu.layer_norm(x, torch.ones(8), torch.ones(7), 1e-6)
    with pytest.raises(ValueError, match=r"^b "):
        cpu.add(x, x[:1])
    with pytest.raises(ValueError, match=r"^x "):
        cpu.activate(x.T, "gelu")


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        ({"lengths": ints(2, 3)}, IndexError),
        ({"lengths": ints(2, 5)}, IndexError),
        ({"lengths": ints(-1, 7)}, IndexError),
        ({"lengths": ints(0, 6)}, IndexError),
        ({"lengths": ints(6).long()}, ValueError),
        ({"keys": torch.ones(5, 12)}, ValueError),
        ({"values": torch.ones(12, 6).T}, ValueError),
        ({"rotation": torch.ones(6, 2)}, ValueError),
        ({"rotation": torch.ones(6, 3), "head_size": 3}, ValueError),
        ({"rotation": None, "head_size": 5}, ValueError),
        ({"rotation": None, "head_size": 0}, ValueError),
    ],
)
def test_segment_attention_checks_its_arguments(cpu, damage, error):
    x = torch.ones(6, 12)
    sound = {"queries": x, "keys": x, "values": x, "rotation": x[:, :4], "lengths": ints(2, 4), "head_size": 4}
    cpu.segment_attention(**sound)
    with pytest.raises(error):
        cpu.segment_attention(**sound | damage)
