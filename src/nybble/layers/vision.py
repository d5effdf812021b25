"""The parts of a vision encoder. Families name them differently, so each takes its names as arguments.

Its last step merges each square of `merge` by `merge` patches into one token. So patches are kept in the order of
their tokens, and merging is only a change of shape.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn.functional import interpolate

from nybble.core.config_sections import Section
from nybble.core.plan import VisionSpec
from nybble.layers.base import Layer, Matrix, WeightLoader
from nybble.layers.mlp import Mlp
from nybble.layers.norm import LayerNorm, RmsNorm
from nybble.layers.vocabulary import Table

CHANNELS = 3
RopeBase = Annotated[float, Meta(gt=1)]


class AxialRope(Section, frozen=True, kw_only=True):
    """A vision encoder's `rope_parameters`. Each family has its own default base."""

    rope_theta: RopeBase | None = None
    rope_type: Literal["axial", "default"] = "axial"


class VisionEncoder(Layer, ABC):
    """A vision transformer (ViT). It encodes one image at a time, so features never depend on other requests."""

    def __init__(self, spec: VisionSpec, *, patches_per_token: int, depth: int = 1) -> None:
        super().__init__()
        self.spec, self.patches_per_token, self.depth = spec, patches_per_token, depth

    def reaches(self, layer: int) -> bool:
        """Whether a stage that begins with this layer of the decoder needs the features."""
        return layer == 0 or layer + 1 < self.depth

    @abstractmethod
    def forward(self, pixels: Tensor) -> Tensor:
        """Takes [frames, height, width, channels], normalized. Returns [tokens, depth, the decoder's hidden size].

        The first of a token's vectors is its embedding. DeepStack adds any others after the decoder's first layers.
        """


@dataclass(frozen=True)
class PatchGrid:
    """An image's size, in tokens."""

    rows: int
    columns: int
    merge: int

    def in_token_order(self, patches: Tensor) -> Tensor:
        """Takes [rows of patches, columns of patches, ...], and returns a row for each patch."""
        squares = patches.view(self.rows, self.merge, self.columns, self.merge, *patches.shape[2:])
        return squares.transpose(1, 2).reshape(self.rows * self.columns * self.merge**2, -1)

    def coordinates(self) -> Tensor:
        """Each patch's row and column."""
        sides = (torch.arange(side * self.merge, dtype=torch.int32) for side in (self.rows, self.columns))
        return self.in_token_order(torch.stack(torch.meshgrid(*sides, indexing="ij"), 2))


class PatchEmbedding(Layer):
    """Stored as a convolution whose steps do not overlap, which is one product with each patch's pixels."""

    def __init__(self, width: int, *, side: int, merge: int, frames: int | None = None, bias: bool) -> None:
        super().__init__()
        self.width, self.side, self.merge, self.frames, self.bias = width, side, merge, frames, bias

    def matrices(self, path: str) -> list[Matrix]:
        shape = (CHANNELS, *([self.frames] if self.frames else []), self.side, self.side)
        inputs = math.prod(shape)
        return [
            Matrix(name=path, inputs=inputs, outputs=self.width, bias=self.bias, fewest_bits=None, kernel_shape=shape)
        ]

    def load(self, path: str, loader: WeightLoader) -> None:
        [run] = loader.linears(self.matrices(path))
        self.weight = run.weight

    def forward(self, pixels: Tensor) -> tuple[Tensor, PatchGrid]:
        """Takes [frames, height, width, channels]. A still image stands for every frame."""
        side = self.side
        patches = pixels.expand(self.frames or 1, -1, -1, -1).unfold(1, side, side).unfold(2, side, side)
        grid = PatchGrid(patches.shape[1] // self.merge, patches.shape[2] // self.merge, self.merge)
        return self.backend.linear(grid.in_token_order(patches.permute(1, 2, 3, 0, 4, 5)), self.weight), grid


class PositionTable(Table):
    """A learned vector for each patch of a square, stretched to fit the image."""

    def forward(self, grid: PatchGrid) -> Tensor:
        side = math.isqrt(self.vocabulary_size)
        every = torch.arange(side * side, dtype=torch.int32, device=self.backend.memory.device)
        square = self.backend.embed(every, self.table).view(1, side, side, -1)
        size = grid.rows * grid.merge, grid.columns * grid.merge
        stretched = interpolate(square.permute(0, 3, 1, 2), size, mode="bilinear", align_corners=True)
        return grid.in_token_order(stretched[0].permute(1, 2, 0))


class VisionBlock(Layer):
    def __init__(self, **parts: nn.Module) -> None:
        """Takes a norm, attention, another norm and an MLP, in that order, and then any norms of those two results."""
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x: Tensor, cos_sin: Tensor | None = None, lengths: Tensor | None = None) -> Tensor:
        first_norm, attention, second_norm, mlp, *output_norms = self.children()
        after_attention, after_mlp = output_norms or [nn.Identity()] * 2
        lengths = torch.full([1], len(x), dtype=torch.int32) if lengths is None else lengths
        x = self.backend.add(x, after_attention(attention(first_norm(x), cos_sin, lengths)))
        return self.backend.add(x, after_mlp(mlp(second_norm(x))))


class Merger(Mlp):
    """Turns each square of patches into one vector for the decoder."""

    def __init__(self, names: tuple[str, str, str], norm: LayerNorm | RmsNorm, width: int, outputs: int) -> None:
        """`names` are the norm's and the two projections'. The norm's size is one patch's, or the whole square's."""
        super().__init__(names[1:], width, width, outputs, "gelu")
        self.add_module(names[0], norm)
        self.norm_name, self.norm_size, self.width = names[0], norm.size, width

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.get_submodule(self.norm_name)(x.view(-1, self.norm_size))
        return super().forward(normalized.view(-1, self.width))
