"""Heads that are too large for the packed layout."""

import pytest

from nybble.backends.base import ReferenceBackend
from nybble.core.specs import AttentionSpec
from tests.backends.on_gpu import OnNpu, assert_agree
from tests.backends.test_attention import attend, make_sequences


@pytest.mark.parametrize(("head_size", "window"), [(256, None), (200, 5), (512, 130)])
def test_ascend_large_heads_run_on_the_vendors_attention(ascend_backend, head_size, window):
    npu, spec = OnNpu(ascend_backend("float16")), AttentionSpec(2, head_size)
    sequences, options = make_sequences([300, 1, 280, 33], 4, spec), {"dtype": "float16", "window": window}
    found = attend(npu, sequences, spec, chunks=(1, 1, 1, 7, 60), **options)
    assert_agree(npu, found, attend(ReferenceBackend(), sequences, spec, **options), rtol=0, size=3)
    assert "paged_attention" not in npu.backend.reference_operations
