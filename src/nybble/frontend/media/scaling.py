"""Brings stored pixels to the way up and the size that a model sees, whether they come from a file or a caller."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from PIL import ExifTags, Image
from PIL.Image import Transpose
from PIL.ImageFile import ImageFile

from nybble.core.errors import MediaError
from nybble.frontend.media.colours import to_eight_bits, to_rgb

MOST_PIXELS = 80_000_000
_TURN_FOR_ORIENTATION = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_SIDEWAYS = (Transpose.TRANSPOSE, Transpose.ROTATE_270, Transpose.TRANSVERSE, Transpose.ROTATE_90)


class Scaling(NamedTuple):
    size: tuple[int, int]
    resample: int = Image.Resampling.NEAREST
    via: tuple[int, int] | None = None  # A size to scale to first.


def scaled(image: Image.Image, turn: Transpose | None, scaling: Scaling) -> Image.Image:
    """A new RGB image, as a viewer shows the stored one. Pillow scales it in one call, as it does for transformers."""
    image = to_eight_bits(image)
    image = to_rgb(image)
    if turn is not None:
        image = image.transpose(turn)
    if scaling.via:
        image = image.resize(scaling.via, scaling.resample)
    image = image.resize(scaling.size, scaling.resample)
    image.info = {}  # Its orientation and profile must not be applied again.
    return image


def turn_of(image: Image.Image) -> Transpose | None:
    """The turn that the EXIF of an opened file asks for.

    Pillow copies EXIF to whatever is made from an image, even by turning it, so there it says nothing of the pixels.
    """
    if isinstance(image, ImageFile) and image.format != "TIFF":  # Pillow turns a TIFF itself.
        with suppress(Exception):  # Damaged EXIF does not spoil the picture.
            # PNG's own getexif decodes every pixel to look for EXIF behind them, where browsers ignore it.
            return _TURN_FOR_ORIENTATION.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return None


def turned_size(size: tuple[int, int], turn: Transpose | None) -> tuple[int, int]:
    return (size[1], size[0]) if turn in _SIDEWAYS else size


def check_size(size: tuple[int, int]) -> None:
    width, height = size
    if width <= 0 or height <= 0:
        raise MediaError("has no pixels. Send a picture of at least 1x1.")
    if width * height > MOST_PIXELS:
        raise MediaError(f"has {width}x{height} pixels; the limit is {MOST_PIXELS:,}. Scale it down.")


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except MediaError:
        raise
    except MemoryError:
        raise MediaError("needs more memory to decode than the system allows. Scale it down.") from None
    except Image.DecompressionBombError:
        raise MediaError(f"has too many pixels; the limit is {MOST_PIXELS:,}. Scale it down.") from None
    except Exception:  # For a damaged file, Pillow raises nothing narrower.
        raise MediaError(
            "is damaged, cut short or of a rare kind. Send the whole file, or save it again in a common format."
        ) from None
