"""What the packed layout does not take: large heads, images that are seen whole, and soft caps."""

import pytest
import torch

from nybble.backends import attention as reference
from nybble.backends.ascend import attention
from nybble.backends.base import ReferenceBackend
from nybble.core.specs import AttentionSpec
from tests.backends.feeding import feed
from tests.backends.on_gpu import OnNpu, assert_agree
from tests.backends.test_attention import attend, make_sequences


@pytest.mark.parametrize(("head_size", "window"), [(256, None), (200, 5), (512, 130)])
def test_ascend_large_heads_run_on_the_vendors_attention(ascend_backend, head_size, window):
    npu, spec = OnNpu(ascend_backend("float16")), AttentionSpec(2, head_size)
    sequences, options = make_sequences([300, 1, 280, 33], 4, spec), {"dtype": "float16", "window": window}
    found = attend(npu, sequences, spec, chunks=(1, 1, 1, 7, 60), **options)
    assert_agree(npu, found, attend(ReferenceBackend(), sequences, spec, **options), rtol=0, size=3)
    assert "paged_attention" not in npu.backend.reference_operations


@pytest.mark.parametrize(
    ("head_size", "window", "images"),
    [(64, 20, ()), (256, None, ()), (64, None, [range(100, 160)]), (256, 20, [range(3, 9), range(150, 200)])],
)
def test_ascend_sinks_and_whole_images_run_on_the_vendors_attention(
    ascend_backend, monkeypatch, head_size, window, images
):
    monkeypatch.setattr(attention, "_MASK_BYTES", 10_000)  # So that a prompt takes several masks.
    npu, spec = OnNpu(ascend_backend("float16")), AttentionSpec(2, head_size)
    sequences, options = make_sequences([230, 225, 2], 4, spec), {"dtype": "float16", "window": window}
    options |= {"sinks": torch.linspace(5, -1, 4), "images": images, "chunks": (1, 70, 70)}
    found, expected = (attend(each, sequences, spec, **options) for each in (npu, ReferenceBackend()))
    assert_agree(npu, found, expected, rtol=0, size=3)
    assert "paged_attention" not in npu.backend.reference_operations


def test_ascend_soft_caps_run_on_the_reference_a_few_queries_at_a_time(ascend_backend, monkeypatch):
    npu, spec = OnNpu(ascend_backend("float16")), AttentionSpec(2, 16)
    sequences, options = make_sequences([5, 40], 4, spec), {"soft_cap": 2.0, "window": 9, "images": [range(3, 20)]}
    whole = attend(ReferenceBackend(), sequences, spec, dtype="float16", **options)
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 1000)
    assert_agree(npu, attend(npu, sequences, spec, **options), whole, rtol=0, size=3)
    assert "paged_attention" in npu.backend.reference_operations


def test_ascend_reads_a_padded_cache_with_queries_that_were_only_rotated(ascend_backend):
    npu, spec = OnNpu(ascend_backend("float16")), AttentionSpec(1, 64)

    def run(backend):
        def step(x, cos_sin, cache, batch):
            queries, keys, values = x.split([128, 64, 64], 1)
            backend.apply_rope_and_cache(queries, keys, values, cos_sin, cache, batch)
            return backend.paged_attention(backend.apply_rope(queries, cos_sin, 64), cache, batch, 0.1, None)

        return feed(backend, step, make_sequences([9, 3], 2, spec), spec, 32, dtype="float16", chunks=(1, 5))

    assert_agree(npu, run(npu), run(ReferenceBackend()), rtol=0, size=3)
