"""What the conformance suite's small shapes do not reach: rows in parts and in turns, and a prompt's dense start."""

import pytest

from nybble.backends.cuda import layout, tiles
from nybble.backends.cuda.kernels import mla
from nybble.core.specs import IndexerSpec
from tests.backends.test_sparse_attention import SMALL, check_attention, check_choices
from tests.cuda.test_attention import backend  # noqa: F401

pytestmark = pytest.mark.slow


def test_cuda_chooses_from_rows_in_parts_that_take_turns_in_the_workspace(backend, monkeypatch):  # noqa: F811
    """With so few values to score, equal ones lie in every part."""
    monkeypatch.setattr(layout, "SELECTION_BYTES", 40_000)
    check_choices(backend, IndexerSpec(1, 8, 900, interleaved=False), [(1, 2300), (9, 9), (1, 1100)], "float16")


def test_cuda_expands_what_a_prompt_has_before_its_first_choice(backend, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tiles, "FEWEST_EXPANDED_TOKENS", 10)
    expanded, expand = [], mla.expand
    monkeypatch.setattr(mla, "expand", lambda *arguments: expanded.append(arguments[-1]) or expand(*arguments))
    check_attention(backend, 2, SMALL, [(1, 200), (16, 23), (11, 11), (10, 25)], "float16")
    assert expanded == [(13, 20), (11, 11)]
