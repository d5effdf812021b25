"""Turns pixels of any depth and colour space into the opaque 8-bit sRGB that a viewer shows."""

import io
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import Image, ImageCms, ImageFilter

# A lattice of colours, on which to see whether a profile changes anything.
SAMPLES = np.moveaxis(np.mgrid[0:256:51, 0:256:51, 0:256:51], 0, -1).reshape(1, -1, 3).astype(np.uint8)
PQ, HLG, BT2020 = 16, 18, 9  # The codes of ITU-T H.273 for the two HDR transfer functions, and for their primaries.
_BT2020_TO_SRGB = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_WHITE_NITS, _PEAK_NITS = 203, 1000  # The reference white of ITU-R BT.2408, and HLG's usual display.
_KNEE = 0.5  # Light up to this share of white is kept as it is.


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


def tone_mapped(image: Image.Image, transfer: int, primaries: int) -> Image.Image:
    """An RGB frame of HDR video in sRGB, where its raw signal would look dull and grey. Returns any other as it is."""
    return image.filter(_tone_map(transfer, primaries == BT2020)) if transfer in (PQ, HLG) else image


@cache
def _tone_map(transfer: int, is_bt2020: bool) -> ImageFilter.Color3DLUT:
    """Signal becomes light as in ITU-R BT.2100, and Reinhard's curve then brings the highlights under white."""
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
