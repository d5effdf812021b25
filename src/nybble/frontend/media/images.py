"""Opens a picture as a viewer shows it. Its size is known before any pixel is decoded."""

import io
import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
from nybble.frontend.media.colours import is_deep
from nybble.frontend.media.scaling import Scaling, scaled, scaling_bytes, turned_size


class _WebP(WebPImageFile):
    def load_prepare(self) -> None:
        self._decoder = None  # It has given its frame, and would keep two more copies of it.
        super().load_prepare()


MOST_PIXELS = 80_000_000
FORMATS = "JPEG, PNG, WebP, GIF, BMP or TIFF"
# By how a file starts. Image.open would warn of a large size before we could refuse it.
READERS: dict[bytes, Callable[[io.BytesIO], ImageFile]] = {
    rb"\xff\xd8\xff": JpegImageFile,
    rb"\x89PNG": PngImageFile,
    rb"RIFF....WEBP": _WebP,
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

# Pillow reads a caller's image from its file on first use, and one image may be in many requests.
_callers_images = threading.Lock()


@dataclass(frozen=True)
class Still:
    size: tuple[int, int]  # Width and height, as displayed.
    _load: Callable[[], Image.Image]  # Gives the stored pixels, which may be the caller's own.
    _turn: Transpose | None = None
    _bytes_a_pixel: int = 4  # While they are loaded.

    def decode(self, scaling: Scaling | None = None) -> Image.Image:
        """A new RGB image, of `size` unless it is scaled."""
        with _refusing_damage():
            return scaled(self._load, self._turn, scaling or Scaling(self.size))

    def working_bytes(self, wanted: tuple[int, int]) -> int:
        """About the most memory that decoding it to that size takes."""
        return self.size[0] * self.size[1] * self._bytes_a_pixel + scaling_bytes(self.size, wanted)


def open_image(source: bytes | Image.Image | NDArray[Any]) -> Still:
    if isinstance(source, np.ndarray):
        pixels = _channels_last(source)
        check_size(size := (pixels.shape[1], pixels.shape[0]))
        return Still(size, lambda: Image.fromarray(pixels))
    if isinstance(source, Image.Image):
        with _callers_images:
            return _still_of(source, lambda: _loaded(source))
    with _refusing_damage():
        return _still_of(_read_header(source), lambda: _read_pixels(source))


def is_still(data: bytes) -> bool:
    """Whether it is an image file of a kind that is never read as a video."""
    return _reader_of(data) not in (None, GifImageFile)


def check_size(size: tuple[int, int]) -> None:
    width, height = size
    if width <= 0 or height <= 0:
        raise MediaError("has no pixels. Send a picture of at least 1x1.")
    if width * height > MOST_PIXELS:
        raise MediaError(f"has {width}x{height} pixels; the limit is {MOST_PIXELS:,}. Scale it down.")


def _still_of(header: Image.Image, load: Callable[[], Image.Image]) -> Still:
    check_size(header.size)
    turn = _turn_of(header)
    return Still(turned_size(header.size, turn), load, turn, _bytes_a_pixel(header))


def _bytes_a_pixel(header: Image.Image) -> int:
    """Pillow holds 4. A decoder that cannot work row by row, and the scaling of deep grey, hold more beside them."""
    is_progressive = header.info.get("progressive")
    return 12 if is_progressive or is_deep(header) or isinstance(header, WebPImageFile | TiffImageFile) else 4


def _turn_of(header: Image.Image) -> Transpose | None:
    if isinstance(header, TiffImageFile):  # Pillow turns these itself.
        return None
    with suppress(Exception):  # Damaged EXIF does not spoil the picture.
        # PNG's own getexif decodes every pixel to look for EXIF behind them, where browsers ignore it.
        exif = Image.Image.getexif(header)
        if isinstance(header, ImageFile) or _lies_as_stored(header, exif):
            return TURN_FOR_ORIENTATION.get(exif.get(ExifTags.Base.Orientation, 1))
    return None


def _lies_as_stored(image: Image.Image, exif: Image.Exif) -> bool:
    """Pillow copies EXIF to whatever is made from an image, even by turning it. The recorded proportions tell."""
    tags = exif.get_ifd(ExifTags.IFD.Exif)
    width, height = tags.get(ExifTags.Base.ExifImageWidth, 0), tags.get(ExifTags.Base.ExifImageHeight, 0)
    return bool(abs(image.width * height - image.height * width) < max(width, height))


def _reader_of(data: bytes) -> Callable[[io.BytesIO], ImageFile] | None:
    return next((reader for signature, reader in READERS.items() if re.match(signature, data, re.DOTALL)), None)


def _read_header(data: bytes) -> ImageFile:
    if not data:
        raise MediaError(f"is empty. Send a {FORMATS} image.")
    if reader := _reader_of(data):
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


def _loaded(image: Image.Image) -> Image.Image:
    with _callers_images:
        file = getattr(image, "fp", None)
        has_file = file is not None and not getattr(file, "closed", False)
        try:
            image.load()
        except Exception:
            if has_file:
                raise
            raise MediaError("is a PIL image that has been closed. Pass it while it is open, or pass a copy.") from None
    return image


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
