"""What the conformance suite's small shapes do not reach: split contexts of any tile, and MLA's slabs."""

import pytest
import torch
from msgspec.structs import replace

from nybble.backends.cuda import layout, tiles
from nybble.backends.cuda.backend import CudaBackend
from nybble.backends.cuda.kernels import mla
from nybble.core.specs import AttentionSpec
from tests.backends import test_attention as paged
from tests.backends import test_latent_attention as latent
from tests.backends.on_gpu import OnGpu, assert_agree


@pytest.fixture
def backend(cuda_backend, gpu):
    """With enough multiprocessors to split for."""
    wide = replace(gpu, multiprocessors=max(16, gpu.multiprocessors))
    return OnGpu(CudaBackend(wide, cuda_backend("float16").memory, "float16"))


@pytest.mark.parametrize("window", [None, 150])
def test_cuda_splits_the_contexts_of_drafts_and_of_prompts(backend, reference, monkeypatch, window):
    """A prompt's first tile sees fewer positions than it has splits, so some of those are empty."""
    monkeypatch.setattr(tiles, "shortest_split", lambda decodes: 64)
    spec = AttentionSpec(1, 16)
    sequences, options = paged.make_sequences([300, 20], 3, spec), {"dtype": "float16", "window": window}
    expected = paged.attend(reference, sequences, spec, **options)
    for chunks in (280,), (1, 8, 9, 130):
        assert_agree(backend, paged.attend(backend, sequences, spec, chunks=chunks, **options), expected, size=3)


@pytest.mark.parametrize("window", [None, 70])
def test_cuda_counts_a_sink_once_and_sees_ahead_across_splits(backend, reference, monkeypatch, window):
    monkeypatch.setattr(tiles, "shortest_split", lambda decodes: 32)
    spec = AttentionSpec(1, 16)
    sequences, options = paged.make_sequences([140], 2, spec), {"dtype": "float16", "window": window, "chunks": (137,)}
    options |= {"soft_cap": 2.0, "sinks": torch.tensor([5.0, -torch.inf]), "images": [range(20, 100), range(136, 140)]}
    found, expected = (paged.attend(each, sequences, spec, **options) for each in (backend, reference))
    assert_agree(backend, found, expected, size=3)


@pytest.mark.parametrize("slab_bytes", [1, 60_000, 2**20])
def test_cuda_expands_long_prompts_in_slabs_beside_absorbed_ones(backend, reference, monkeypatch, slab_bytes):
    monkeypatch.setattr(layout, "EXPANSION_BYTES", slab_bytes)
    monkeypatch.setattr(tiles, "FEWEST_EXPANDED_TOKENS", 20)
    expanded, expand = [], mla.expand
    monkeypatch.setattr(mla, "expand", lambda *arguments: expanded.append(arguments[-1]) or expand(*arguments))
    weight, sequences = latent.make_weight(2, latent.ODD), latent.make_sequences([19, 2, 230, 20], 2, latent.ODD)
    options = {"dtype": "float16", "block_size": 48}
    found = latent.attend(backend, weight, latent.ODD, sequences, chunks=(140,), **options)
    assert_agree(backend, found, latent.attend(reference, weight, latent.ODD, sequences, **options), size=4)
    assert expanded == [(140, 140), (20, 20), (90, 230)]
