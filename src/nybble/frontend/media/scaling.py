"""Brings stored pixels to the size that a model sees, without a second copy of a large picture."""

from collections.abc import Callable
from typing import NamedTuple

from PIL import Image
from PIL.Image import Transpose

from nybble.frontend.media.colours import to_eight_bits, to_rgb

# Up to here Pillow scales in one call, as for transformers. Past it we order the two passes, which may round otherwise.
MOST_WHOLE_PIXELS = 2**24
BAND_PIXELS = 2**20
_SIDEWAYS = (Transpose.TRANSPOSE, Transpose.ROTATE_270, Transpose.TRANSVERSE, Transpose.ROTATE_90)
_FROM_THE_END = (Transpose.ROTATE_180, Transpose.FLIP_TOP_BOTTOM, Transpose.TRANSVERSE, Transpose.ROTATE_90)
_COPIES = 3  # The most that converting and turning hold at once, at 4 bytes a pixel.


class Scaling(NamedTuple):
    size: tuple[int, int]
    resample: int = Image.Resampling.NEAREST


def turned_size(size: tuple[int, int], turn: Transpose | None) -> tuple[int, int]:
    return (size[1], size[0]) if turn in _SIDEWAYS else size


def scaled(load: Callable[[], Image.Image], turn: Transpose | None, scaling: Scaling) -> Image.Image:
    """A new RGB image, as a viewer shows the one from `load`, which is let go as soon as it can be."""
    image = to_eight_bits(load())  # Its range is the whole picture's.
    is_whole = image.width * image.height <= MOST_WHOLE_PIXELS
    image = _shown(image, turn) if is_whole else _narrowed(image, turn, scaling)
    image = image.resize(*scaling)
    image.info = {}  # Its orientation and profile must not be applied again.
    return image


def scaling_bytes(shown: tuple[int, int], wanted: tuple[int, int]) -> int:
    """About the most that `scaled` takes beside the stored pixels."""
    pixels = shown[0] * shown[1]
    at_once = pixels if pixels <= MOST_WHOLE_PIXELS else 2 * BAND_PIXELS  # Freed bands linger in the allocator.
    return 4 * (_COPIES * at_once + wanted[0] * (shown[1] + wanted[1]))


def _shown(image: Image.Image, turn: Transpose | None) -> Image.Image:
    image = to_rgb(image)
    return image if turn is None else image.transpose(turn)


def _narrowed(stored: Image.Image, turn: Transpose | None, scaling: Scaling) -> Image.Image:
    """Converts, turns and scales across, a band of rows at a time."""
    width, height = turned_size(stored.size, turn)
    narrow, step = Image.new("RGB", (scaling.size[0], height)), max(1, BAND_PIXELS // width)
    for top in range(0, height, step):
        rows = min(step, height - top)
        start = height - top - rows if turn in _FROM_THE_END else top
        box = (start, 0, start + rows, width) if turn in _SIDEWAYS else (0, start, width, start + rows)
        narrow.paste(_shown(stored.crop(box), turn).resize((narrow.width, rows), scaling.resample), (0, top))
    return narrow
