"""Opens a picture as a viewer shows it. Its size is known before any pixel is decoded."""

import io
import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.Image import Transpose
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from nybble.core.errors import MediaError
from nybble.frontend.media.colours import to_rgb

MOST_PIXELS = 80_000_000
FORMATS = "JPEG, PNG, WebP, GIF, BMP or TIFF"
# By how a file starts. Image.open would warn of a large size before we could refuse it.
READERS: dict[bytes, Callable[[io.BytesIO], ImageFile]] = {
    rb"\xff\xd8\xff": JpegImageFile,
    rb"\x89PNG": PngImageFile,
    rb"RIFF....WEBP": WebPImageFile,
    rb"GIF8[79]a": GifImageFile,
    rb"BM": BmpImageFile,
    rb"II[*+]\0|MM\0[*+]": TiffImageFile,
}
OTHER_FILES = {
    rb"....ftyp(hei[cx]|avi[fs]|mif1)": "a HEIC or AVIF image",
    rb"\s*(<\?xml.{0,500})?<svg": "an SVG drawing",
    rb"%PDF": "a PDF document",
}
TURN_FOR_ORIENTATION = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
SIDEWAYS_TURNS = (Transpose.TRANSPOSE, Transpose.ROTATE_270, Transpose.TRANSVERSE, Transpose.ROTATE_90)

# Pillow reads a caller's image from its file on first use, and one image may be in many requests.
_callers_images = threading.Lock()


@dataclass(frozen=True)
class Still:
    size: tuple[int, int]  # Width and height, as displayed.
    _load: Callable[[], Image.Image]  # Gives the stored pixels, in an image that nobody else holds.
    _turn: Transpose | None = None

    def decode(self) -> Image.Image:
        """A new RGB image of `size`."""
        with _refusing_damage():
            image = to_rgb(self._load())
        if self._turn is not None:
            image = image.transpose(self._turn)
        image.info = {}  # Its orientation and profile must not be applied again.
        return image


def open_image(source: bytes | Image.Image | NDArray[Any]) -> Still:
    if isinstance(source, np.ndarray):
        pixels = _channels_last(source)
        check_size(size := (pixels.shape[1], pixels.shape[0]))
        return Still(size, lambda: Image.fromarray(pixels))
    if isinstance(source, Image.Image):
        with _callers_images:
            return _still_of(source, lambda: _copy(source))
    with _refusing_damage():
        return _still_of(_read_header(source), lambda: _read_pixels(source))


def check_size(size: tuple[int, int]) -> None:
    width, height = size
    if width <= 0 or height <= 0:
        raise MediaError("has no pixels. Send a picture of at least 1x1.")
    if width * height > MOST_PIXELS:
        raise MediaError(f"has {width}x{height} pixels; the limit is {MOST_PIXELS:,}. Scale it down.")


def turned_size(size: tuple[int, int], turn: Transpose | None) -> tuple[int, int]:
    return (size[1], size[0]) if turn in SIDEWAYS_TURNS else size


def _still_of(header: Image.Image, load: Callable[[], Image.Image]) -> Still:
    check_size(header.size)
    turn = _turn_of(header)
    return Still(turned_size(header.size, turn), load, turn)


def _turn_of(header: Image.Image) -> Transpose | None:
    if isinstance(header, TiffImageFile):  # Pillow turns these itself.
        return None
    try:
        # PNG's own getexif decodes every pixel to look for EXIF behind them, where browsers ignore it.
        return TURN_FOR_ORIENTATION.get(Image.Image.getexif(header).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged EXIF does not spoil the picture.
        return None


def _read_header(data: bytes) -> ImageFile:
    if not data:
        raise MediaError(f"is empty. Send a {FORMATS} image.")
    for signature, reader in READERS.items():
        if re.match(signature, data, re.DOTALL):
            if reader is GifImageFile:  # Which may allocate its canvas as it opens.
                width, height = struct.unpack_from("<HH", data, 6)
                check_size((width or 1, height or 1))
            return reader(io.BytesIO(data))
    for signature, kind in OTHER_FILES.items():
        if re.match(signature, data[:1024], re.DOTALL):
            raise MediaError(f"is {kind}, which is not supported. Convert it to {FORMATS}.")
    raise MediaError(f"is not a {FORMATS} image. Convert it to one of those.")


def _read_pixels(data: bytes) -> Image.Image:
    image = _read_header(data)
    if isinstance(image, TiffImageFile):
        image.info.pop("xmp", None)  # Pillow would turn the pixels by it, but not the size that it announced.
    if isinstance(image, PngImageFile) and "transparency" in image.info:
        _scale_transparent_colour(image)
    image.load()
    return image


def _scale_transparent_colour(image: PngImageFile) -> None:
    """Pillow scales the pixels to 8 bits, but not the colour that marks the transparent ones."""
    layout, colour = image.tile[0].args, image.info["transparency"]
    if layout == "RGB;16B":
        image.info["transparency"] = tuple(level >> 8 for level in colour)
    elif layout in ("L;2", "L;4"):
        image.info["transparency"] = colour * 255 // (3 if layout == "L;2" else 15)


def _copy(image: Image.Image) -> Image.Image:
    with _callers_images:
        return image.copy()


def _channels_last(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype == np.uint8:
        if array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)):
            return array
        if array.ndim == 3 and array.shape[0] == 3:
            return array.transpose(1, 2, 0)
    raise MediaError(
        f"is a {array.dtype} array of shape {list(array.shape)}. "
        "Pass uint8 of shape [height, width], [height, width, 3 or 4] or [3, height, width]."
    )


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (MediaError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise MediaError(f"has too many pixels; the limit is {MOST_PIXELS:,}. Scale it down.") from None
    except Exception:  # For a damaged file, Pillow raises nothing narrower.
        raise MediaError(
            "is damaged, cut short or of a rare kind. Send the whole file, or save it again as a JPEG or PNG."
        ) from None
