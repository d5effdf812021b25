"""Turns pixels of any depth and colour space into the opaque 8-bit sRGB that a viewer shows."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms

# A lattice of colours, on which to see whether a profile changes anything.
SAMPLES = np.moveaxis(np.mgrid[0:256:51, 0:256:51, 0:256:51], 0, -1).reshape(1, -1, 3).astype(np.uint8)


def to_rgb(image: Image.Image) -> Image.Image:
    """Of an 8-bit image. Never changes `image`, and returns it if there is nothing to do."""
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
    return image if image.mode == mode else image.convert(mode)  # Which would copy even so.


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey, which Pillow would clip at 255. Returns any other image as it is."""
    if not is_deep(image):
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
    """32-bit pixels have no agreed range, so they get the first customary one that fits, or else their own."""
    if mode.startswith("I;16"):
        return 0, 65535
    if mode == "F" and darkest > -0.5 and brightest < 1.5:  # Filters overshoot a little.
        return 0, 1
    for white in (255, 65535):
        if darkest >= 0 and brightest <= white:
            return 0, white
    return min(darkest, 0), max(brightest, 0)


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """As viewers do, ignores a profile that is broken or is for another kind of pixel."""
    with suppress(ImageCms.PyCMSError, OSError, TypeError, ValueError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), image.mode, "RGB")
        if image.mode != "RGB" or _changes_colours(transform):
            return transform.apply(image)
    return image


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    """sRGB profiles go by many names, and converting from one would only add rounding errors."""
    converted = np.asarray(transform.apply(Image.fromarray(SAMPLES)), dtype=np.int16)
    return bool(np.abs(converted - SAMPLES).max() > 2)
