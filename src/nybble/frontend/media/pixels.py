"""Turns decoded pixels into what a viewer shows, opaque 8-bit sRGB and upright, at the size that a model sees.

Pillow does the work. Its `convert("RGB")` alone would clip deep pixels, and ignore transparency and ICC profiles.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFilter
from PIL.Image import Transpose
from PIL.ImageFile import ImageFile

from nybble.core.errors import MediaError

MOST_PIXELS = 80_000_000
_EXIF_ORIENTATIONS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_SIDEWAYS = (Transpose.TRANSPOSE, Transpose.ROTATE_270, Transpose.TRANSVERSE, Transpose.ROTATE_90)

# A lattice of colours, on which to see whether a profile changes anything.
_SAMPLES = np.moveaxis(np.mgrid[0:256:51, 0:256:51, 0:256:51], 0, -1).reshape(1, -1, 3).astype(np.uint8)
PQ, HLG, BT2020 = 16, 18, 9  # The codes of ITU-T H.273 for the two HDR transfer functions, and for their primaries.
_BT2020_TO_SRGB = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_WHITE_NITS, _PEAK_NITS = 203, 1000  # The reference white of ITU-R BT.2408, and HLG's usual display.
_KNEE = 0.5  # Light up to this share of white is kept as it is.


class Scaling(NamedTuple):
    """The size to resize to, and Pillow's filter for it."""

    size: tuple[int, int]
    resample: int = Image.Resampling.NEAREST
    via: tuple[int, int] | None = None  # A size to scale to first.
    crop: tuple[int, int, int, int] | None = None  # The part to keep, before any scaling: left, top, right and bottom.


def scaled(image: Image.Image, orientation: Transpose | None, scaling: Scaling) -> Image.Image:
    """Returns a new RGB image, upright and resized. It is resized by the same call as in transformers."""
    image = _to_eight_bits(image)
    image = _to_rgb(image)
    if orientation is not None:
        image = image.transpose(orientation)
    if scaling.crop:
        image = image.crop(scaling.crop)
    if scaling.via:
        image = image.resize(scaling.via, scaling.resample)
    image = image.resize(scaling.size, scaling.resample)
    image.info = {}  # Its orientation and profile must not be applied again.
    return image


def exif_orientation(image: Image.Image) -> Transpose | None:
    """The transposition that an opened file's EXIF asks for.

    Pillow copies EXIF to whatever is made from an image, even by rotating it, so there it says nothing of the pixels.
    `ImageOps.exif_transpose` trusts it anyway, and gives no size without decoding.
    """
    if isinstance(image, ImageFile) and image.format != "TIFF":  # Pillow turns a TIFF itself.
        with suppress(Exception):  # Damaged EXIF does not spoil the image.
            # PNG's own getexif decodes every pixel to look for EXIF behind them, where browsers ignore it.
            return _EXIF_ORIENTATIONS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return None


def oriented_size(size: tuple[int, int], orientation: Transpose | None) -> tuple[int, int]:
    return (size[1], size[0]) if orientation in _SIDEWAYS else size


def check_size(size: tuple[int, int]) -> None:
    width, height = size
    if width <= 0 or height <= 0:
        raise MediaError("has no pixels. Send an image of at least 1x1.")
    if width * height > MOST_PIXELS:
        raise MediaError(f"has {width}x{height} pixels; the limit is {MOST_PIXELS:,}. Scale it down.")


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Turns a decoder's errors into a `MediaError`."""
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


def _to_rgb(image: Image.Image) -> Image.Image:
    """Converts an 8-bit image to sRGB on white. Never changes `image`, and returns it if there is nothing to do."""
    profile = image.info.get("icc_profile")
    is_grey = image.mode in ("1", "L", "LA", "La")
    alpha = None
    if image.has_transparency_data and image.mode not in ("CMYK", "LAB"):
        image = _in_mode(image, "LA" if is_grey else "RGBA")
        alpha = image.getchannel("A")
    if image.mode != "CMYK":
        image = _in_mode(image, "L" if is_grey else "RGB")
    if profile:
        image = _apply_profile(image, profile)
    image = _in_mode(image, "RGB")
    if alpha is None:
        return image
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=alpha)
    return page


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # `convert` would copy it.


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit and 32-bit grey to 8 bits. Returns any other image as it is."""
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.array(image, dtype=np.float32)
    key = image.info.get("transparency")
    opaque = None if key is None else levels != key
    np.nan_to_num(levels, copy=False, posinf=0, neginf=0)
    black, white = _black_and_white(image.mode, float(levels.min()), float(levels.max()))
    scale = 255 / (white - black)
    levels *= scale
    levels -= black * scale
    grey = Image.fromarray(levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8))
    if opaque is not None:
        grey.putalpha(Image.fromarray(opaque))
    grey.info["icc_profile"] = image.info.get("icc_profile")
    return grey


def _black_and_white(mode: str, darkest: float, brightest: float) -> tuple[float, float]:
    """The range of deep pixels. 32-bit ones have none agreed, so the first customary one that fits is taken."""
    if mode.startswith("I;16"):
        return 0, 65535
    if mode == "F" and darkest > -0.5 and brightest < 1.5:  # Filters overshoot a little.
        return 0, 1
    for white in (255, 65535):
        if darkest >= 0 and brightest <= white:
            return 0, white
    return min(darkest, 0), max(brightest, 0)


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Converts from an ICC profile to sRGB. As viewers do, it ignores one that is broken or is for another mode."""
    with suppress(ImageCms.PyCMSError, OSError, TypeError, ValueError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), image.mode, "RGB")
        if image.mode != "RGB" or _changes_colours(transform):
            return transform.apply(image)
    return image


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether a profile is other than sRGB, which goes by many names. Converting that would only add errors."""
    converted = np.asarray(transform.apply(Image.fromarray(_SAMPLES)), dtype=np.int16)
    return bool(np.abs(converted - _SAMPLES).max() > 2)


def tone_mapped(image: Image.Image, transfer: int, primaries: int) -> Image.Image:
    """Tone-maps a frame of HDR video (PQ or HLG) to sRGB, and returns any other as it is.

    FFmpeg's own tone mapping takes seconds to set up, and clips highlights.
    """
    return image.filter(_tone_map(transfer, primaries == BT2020)) if transfer in (PQ, HLG) else image


@cache
def _tone_map(transfer: int, is_bt2020: bool) -> ImageFilter.Color3DLUT:
    """The look-up table for that: signal to light as in ITU-R BT.2100, then Reinhard's curve for the highlights."""
    steps = np.linspace(0, 1, 52)
    signal = np.stack(np.meshgrid(steps, steps, steps, indexing="ij")[::-1], -1)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        nits = 10000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = _PEAK_NITS * scene * (scene @ [0.2627, 0.6780, 0.0593])[..., None] ** 0.2
    light = np.maximum(nits @ _BT2020_TO_SRGB.T if is_bt2020 else nits, 0) / _WHITE_NITS
    brightest = np.maximum(light.max(-1, keepdims=True), _KNEE)  # Scaling all channels alike keeps the hue.
    excess = (brightest - _KNEE) / (1 - _KNEE)
    light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / brightest
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(len(steps), encoded.astype(np.float32))
