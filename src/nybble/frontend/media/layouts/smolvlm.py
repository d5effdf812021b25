"""SmolVLM's layout of an image as tiles."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from PIL.Image import Image

from nybble.core.multimodal import TileProcessing
from nybble.core.plan import VisionSpec
from nybble.frontend.media.layouts.base import PromptReplacement, TokenGrid
from nybble.frontend.media.pixels import Scaling
from nybble.frontend.media.reader import LazyImage

BORDER, WHOLE = "<fake_token_around_image>", "<global-img>"
LONGEST_EDGE = 4096


def smolvlm_tiles(
    image: LazyImage, processing: TileProcessing, spec: VisionSpec, placeholder: str, limit: int
) -> PromptReplacement:
    """SmolVLM's image splitting: square tiles, each under its own label, and then one tile of the whole."""
    side = spec.tile_side
    edge = min(processing.longest_edge if processing.do_resize else max(image.size), LONGEST_EDGE)
    while True:
        scaled = _scaled(image.size, edge)
        columns, rows = _tiles(scaled, side) if processing.do_image_splitting else (1, 1)
        if rows * columns == 1 or (rows * columns + 1) * spec.tile_tokens <= limit:
            break
        edge = (edge - 1) // side * side
    tiles = list(product(range(rows), range(columns))) if rows * columns > 1 else []

    def render() -> Iterator[Sequence[Image]]:
        # Scaling twice gives the pixels that the model was trained on.
        whole = image.decode(Scaling((columns * side, rows * side), processing.resample, via=scaled))
        for row, column in tiles:
            yield [whole.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))]
        yield [whole.resize((side, side), processing.resample)]

    labelled = "".join(
        f"{BORDER}<row_{row + 1}_col_{column + 1}>{placeholder}" + "\n" * (column == columns - 1)
        for row, column in tiles
    )
    text = labelled + "\n" * bool(tiles) + f"{BORDER}{WHOLE}{placeholder}{BORDER}"
    grids = [TokenGrid(side // spec.token_side, side // spec.token_side)] * (len(tiles) + 1)
    return PromptReplacement(text, grids, render)


def _scaled(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """The size at which the longer side is `edge`, and the shorter is rounded to an even number."""
    short = _shorter_side(size, edge)
    short = max(1, short + short % 2)
    return (edge, short) if size[0] >= size[1] else (short, edge)


def _tiles(size: tuple[int, int], side: int) -> tuple[int, int]:
    """Counts columns and rows of tiles: the longer side is stretched to whole tiles, and then the shorter."""
    along = math.ceil(max(size) / side)
    across = max(1, math.ceil(_shorter_side(size, along * side) / side))
    return (along, across) if size[0] >= size[1] else (across, along)


def _shorter_side(size: tuple[int, int], longer: int) -> int:
    ratio = size[0] / size[1]
    return int(longer / ratio if ratio >= 1 else longer * ratio)
