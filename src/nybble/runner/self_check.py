"""Before the port opens, the matrix and attention kernels meet the reference on this model's own shapes."""

import math
import random

import torch
from torch import Tensor

from nybble.backends.protocol import Backend, Packed
from nybble.backends.reference.backend import ReferenceBackend
from nybble.core.errors import StartupError
from nybble.core.pictures import Picture
from nybble.core.plan import FloatType, Share, VisionSpec
from nybble.core.step import Chunk
from nybble.core.weights import Weight
from nybble.layers.attention import AttentionShape
from nybble.runner.batching import BatchBuffers

_TOLERANCE = 0.05  # Rounding activations to 8 bits costs about a tenth of this.
_TOKENS = 5
_OUTPUTS = 48


def check_linear(backend: Backend, weight: Weight, packed: Packed, share: Share) -> None:
    reference = ReferenceBackend()
    x = _noise(weight.inputs)
    first = max(0, weight.outputs - _OUTPUTS)
    expected = reference.linear(x, reference.pack(weight.cut_outputs((first, weight.outputs))))
    if not expected.isfinite().all():
        raise StartupError(f"The weights of {share.source} are not all finite. Download or quantize the model again.")
    where = f"{share.source} ({weight.inputs} inputs, {weight.outputs} outputs)"
    _compare(backend.linear(x, packed)[:, first:], expected, share.kernel, where)


def check_attention(backend: Backend, shape: AttentionShape, block_size: int, dtype: FloatType) -> None:
    blocks, head_size = math.ceil(_TOKENS / block_size), shape.cache.head_size
    buffers = BatchBuffers(tokens=_TOKENS, sequences=1, context_length=_TOKENS, block_size=block_size)
    buffers.fill([Chunk(request_id=0, start=0, token_ids=[0] * _TOKENS, blocks=list(range(blocks)))])
    widths = [heads * head_size for heads in (shape.query_heads, shape.cache.heads, shape.cache.heads)]
    queries, keys, values = _noise(sum(widths)).split_with_sizes(widths, 1)

    def attend(kernels: Backend) -> Tensor:
        cache = kernels.allocate_cache(shape.cache, blocks, block_size, dtype)
        frequencies = torch.linspace(1, 0, head_size // 2, dtype=torch.float32)
        axes = torch.zeros(head_size // 2, dtype=torch.int32)
        rotation = kernels.rotation(buffers.batch.positions, axes, frequencies, 1.0)
        rotated = kernels.rotate_and_cache(queries, keys, values, rotation, cache, buffers.batch)
        return kernels.paged_attention(rotated, cache, buffers.batch, head_size**-0.5, shape.window)

    where = f"{shape.query_heads} query and {shape.cache.heads} cached heads of size {head_size}"
    _compare(attend(backend), attend(ReferenceBackend()), "attention", where)


def check_segment_attention(backend: Backend, head_size: int) -> None:
    queries, keys, values = _noise(3 * 2 * head_size).chunk(3, 1)
    rotation = None if head_size % 2 else _noise(head_size).cos()
    arguments = queries, keys, values, rotation, torch.tensor([2, _TOKENS - 2], dtype=torch.int32), head_size
    found, expected = backend.segment_attention(*arguments), ReferenceBackend().segment_attention(*arguments)
    _compare(found, expected, "vision attention", f"heads of size {head_size}")


def trial_picture(vision: VisionSpec, tokens: int) -> Picture:
    """A strip of noise, one token high."""
    shape = 1, vision.token_side, tokens * vision.token_side
    mean, deviation = vision.processing["image"].normalization()
    pixels = random.Random(0).randbytes(3 * math.prod(shape))
    return Picture(key=b"", shape=shape, pixels=pixels, mean=mean, deviation=deviation, start=0, stop=tokens)


def _noise(width: int) -> Tensor:
    return torch.randn(_TOKENS, width, dtype=torch.float32, generator=torch.Generator().manual_seed(0))


def _compare(found: Tensor, expected: Tensor, kernel: str, where: str) -> None:
    if not (found - expected).square().sum() <= _TOLERANCE**2 * expected.square().sum():
        raise StartupError(
            f"The {kernel} kernel disagrees with the reference on {where}. This is a fault in Nybble: "
            "please report it, and meanwhile choose other kernels with --kernels."
        )
