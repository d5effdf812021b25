"""Before the port opens, the kernels meet the reference on this model's own shapes."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from nybble.backends.protocol import Backend, Expert, LatentHeads, Packed
from nybble.backends.reference.backend import ReferenceBackend
from nybble.core.batch import Batch, PagedCache
from nybble.core.errors import StartupError
from nybble.core.pictures import Picture
from nybble.core.plan import AnyCacheSpec, FloatType, VisionSpec
from nybble.core.step import Chunk
from nybble.core.weights import FloatWeight, Weight
from nybble.layers.attention import Attention, AttentionShape
from nybble.layers.experts import Experts, MixtureShape
from nybble.layers.latent_attention import LatentAttention
from nybble.layers.vision import SegmentAttention
from nybble.runner.batching import BatchBuffers

_TOLERANCE = 0.05  # Rounding activations to 8 bits costs about a tenth of this.
_TOKENS = 5
_OUTPUTS = 48
_HEADS = 2

Trial = Callable[[Backend], Tensor]


def check_linear(backend: Backend, weight: Weight, packed: Packed, kernel: str, name: str) -> None:
    reference = ReferenceBackend()
    x = _noise(weight.inputs)
    first = max(0, weight.outputs - _OUTPUTS)
    expected = reference.linear(x, reference.pack(weight.cut_outputs((first, weight.outputs))))
    if not expected.isfinite().all():
        raise StartupError(f"The weights of {name} are not all finite. Download or quantize the model again.")
    where = f"{name} ({weight.inputs} inputs, {weight.outputs} outputs)"
    _compare(backend.linear(x, packed)[:, first:], expected, kernel, where)


def check_layers(model: nn.Module, backend: Backend, block_size: int, dtype: FloatType) -> None:
    trials: dict[tuple[str, str], Trial] = {}
    paging = _Paging(block_size, dtype)
    for layer in model.modules():
        if isinstance(layer, Attention):
            shape = layer.shape
            where = f"{shape.query_heads} query and {shape.cache.heads} cached heads of size {shape.cache.head_size}"
            trials["attention", where + (f", in a window of {shape.window}" if shape.window else "")] = partial(
                _attend, shape, paging
            )
        elif isinstance(layer, LatentAttention):
            trials["latent attention", f"latents of size {layer.cache.width}"] = partial(
                _attend_latent, layer.heads, paging
            )
        elif isinstance(layer, SegmentAttention):
            trials["vision attention", f"heads of size {layer.head_size}"] = partial(_attend_segments, layer.head_size)
        elif isinstance(layer, Experts):
            where = f"{layer.shape.routing.chosen} of {layer.shape.experts} experts"
            trials["experts", where] = partial(_mix, layer.shape)
    for (kernel, where), trial in trials.items():
        _compare(trial(backend), trial(ReferenceBackend()), kernel, where)


@dataclass(frozen=True)
class _Paging:
    block_size: int
    dtype: FloatType

    def prepare(self, backend: Backend, spec: AnyCacheSpec, rotary_size: int) -> tuple[Tensor, PagedCache, Batch]:
        """The rotation, cache and batch of one short prompt."""
        blocks = math.ceil(_TOKENS / self.block_size)
        buffers = BatchBuffers(tokens=_TOKENS, sequences=1, context_length=_TOKENS, block_size=self.block_size)
        buffers.fill([Chunk(request_id=0, start=0, token_ids=[0] * _TOKENS, blocks=list(range(blocks)))])
        frequencies = torch.linspace(1, 0, rotary_size // 2, dtype=torch.float32)
        axes = torch.zeros(rotary_size // 2, dtype=torch.int32)
        rotation = backend.rotation(buffers.batch.positions, axes, frequencies, 1.0)
        return rotation, backend.allocate_cache(spec, blocks, self.block_size, self.dtype), buffers.batch


def _attend(shape: AttentionShape, paging: _Paging, backend: Backend) -> Tensor:
    size = shape.cache.head_size
    widths = [heads * size for heads in (shape.query_heads, shape.cache.heads, shape.cache.heads)]
    queries, keys, values = _noise(sum(widths)).split_with_sizes(widths, 1)
    rotation, cache, batch = paging.prepare(backend, shape.cache, size)
    rotated = backend.rotate_and_cache(queries, keys, values, rotation, cache, batch)
    return backend.paged_attention(rotated, cache, batch, size**-0.5, shape.window)


def _attend_latent(heads: LatentHeads, paging: _Paging, backend: Backend) -> Tensor:
    latent, rotary = heads.cache.latent_size, heads.cache.rotary_size
    widths = [_HEADS * (heads.plain_size + rotary), latent, rotary]
    queries, latents, keys = _noise(sum(widths)).split_with_sizes(widths, 1)
    weight = FloatWeight(_noise(latent, _HEADS * (heads.plain_size + heads.value_size)) / latent**0.5)
    rotation, cache, batch = paging.prepare(backend, heads.cache, rotary)
    expansion, scale = backend.pack_expansion(weight, heads), (heads.plain_size + rotary) ** -0.5
    return backend.latent_attention(queries, latents, keys, rotation, expansion, cache, batch, scale)


def _attend_segments(head_size: int, backend: Backend) -> Tensor:
    queries, keys, values = _noise(3 * _HEADS * head_size).chunk(3, 1)
    rotation = None if head_size % 2 else _noise(head_size).cos()
    lengths = torch.tensor([2, _TOKENS - 2], dtype=torch.int32)
    return backend.segment_attention(queries, keys, values, rotation, lengths, head_size)


def _mix(shape: MixtureShape, backend: Backend) -> Tensor:
    """The model's routing, over a few small experts. Its own matrices were checked as they were packed."""
    few = [backend.pack(FloatWeight(part), "w32a32") for part in _noise(_OUTPUTS, 3 * _OUTPUTS).chunk(3)]
    experts = [Expert(*(few[(number + place) % 3] for place in range(3))) for number in range(shape.experts)]
    chosen, weights = backend.route(_noise(shape.experts), shape.routing, None)
    return backend.experts(_noise(_OUTPUTS), chosen, weights, backend.pack_experts(experts))


def trial_picture(vision: VisionSpec, tokens: int) -> Picture:
    """A strip of noise, one token high."""
    shape = 1, vision.token_side, tokens * vision.token_side
    mean, deviation = vision.processing["image"].normalization()
    pixels = random.Random(0).randbytes(3 * math.prod(shape))
    return Picture(key=b"", shape=shape, pixels=pixels, mean=mean, deviation=deviation, start=0, stop=tokens)


def _noise(width: int, rows: int = _TOKENS) -> Tensor:
    return torch.randn(rows, width, dtype=torch.float32, generator=torch.Generator().manual_seed(0))


def _compare(found: Tensor, expected: Tensor, kernel: str, where: str) -> None:
    if not (found - expected).square().sum() <= _TOLERANCE**2 * expected.square().sum():
        raise StartupError(
            f"The {kernel} kernel disagrees with the reference on {where}. This is a fault in Nybble: "
            "please report it, and meanwhile choose other kernels with --kernels."
        )
