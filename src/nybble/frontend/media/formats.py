"""Tells the format of an image file by its first bytes, without parsing it."""

import re

FORMATS = "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF"
# By Pillow's names. AVIF and HEIF files list their brands, of which the first may be a general one.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WEBP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp((mif1|msf1)(....){1,8})?avi[fs]",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
}
_HEIF_SEQUENCE = rb"....ftyp(hev[cxms]|msf1)"


def image_format(data: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, data, re.DOTALL)), None)


def is_animation_or_image(data: bytes) -> bool:
    """Whether Pillow reads it when it is sent as a video. A HEIF sequence has a track like an MP4's, for FFmpeg."""
    format = image_format(data)
    return format is not None and not (format == "HEIF" and re.match(_HEIF_SEQUENCE, data, re.DOTALL))
