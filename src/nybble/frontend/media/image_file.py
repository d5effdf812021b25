"""Reads an image file with Pillow, as a viewer shows it. Sent as a video, an animation gives all its frames."""

import io
import random
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from itertools import accumulate

from PIL import AvifImagePlugin, Image, ImageFile, PngImagePlugin, features

from nybble.core.errors import MediaError
from nybble.frontend.media.file_checks import (
    CUT_SHORT,
    IMAGE_FORMATS,
    gif_is_cut_short,
    image_format,
    jpeg_has_every_scan,
)
from nybble.frontend.media.jobs import MediaHeader, MediaJob
from nybble.frontend.media.pixels import MOST_PIXELS, check_size, exif_orientation, oriented_size, scaled

_OTHER_FILES = {rb"\s*(<\?xml.{0,500})?<svg": "an SVG drawing", rb"%PDF": "a PDF document"}
_SEQUENCES = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")  # The other images in a JPEG or HEIC are previews and depth maps.
_SHORTEST_DELAY, _USUAL_DELAY = 10, 100  # In milliseconds. Browsers show a frame of up to the first for the second.


def configure_pillow() -> None:
    """Sets Pillow's global options, so only a worker may call it."""
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # It refuses at twice this, even for a later frame.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = sys.maxsize  # The worker's own limits bound it.
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # The other cores are the engine's.
    Image.preinit()


def read(job: MediaJob) -> Iterator[MediaHeader | bytes]:
    """Yields a job's results."""
    if job.fps and not job.scaling and image_format(job.data) == "GIF" and gif_is_cut_short(job.data):
        raise MediaError(CUT_SHORT)
    file = _open(job.data)
    orientation = exif_orientation(file)
    if job.scaling is None:
        size = oriented_size(file.size, orientation)
        yield MediaHeader(size) if job.fps is None else MediaHeader(size, *_frame_times(file, job.fps))
    elif job.fps is not None and (numbers := _frame_numbers(file)):
        for index in job.indices:
            file.seek(numbers[index])
            yield scaled(file, orientation, job.scaling).tobytes()
    else:
        del file  # No name here holds the stored pixels, so `scaled` can let them go.
        yield scaled(_loaded(job.data), orientation, job.scaling).tobytes()


def _frame_times(file: ImageFile.ImageFile, fps: float) -> tuple[list[float], float]:
    """When each frame of an animation is shown, and its duration, in seconds."""
    delays: list[float] = []
    for number in _frame_numbers(file):
        file.seek(number)
        file.load()  # Some formats tell a frame's delay only then.
        delay = file.info.get("duration")
        delays.append(1000 / fps if delay is None else delay if delay > _SHORTEST_DELAY else _USUAL_DELAY)
    *times, duration = (moment / 1000 for moment in accumulate(delays or [1000 / fps], initial=0.0))
    return times, duration


def _frame_numbers(file: ImageFile.ImageFile) -> range:
    """An animation's frames, or none for a still. A PNG's first image may be only for viewers that cannot play it."""
    count = getattr(file, "n_frames", 1) if file.format in _SEQUENCES else 1
    return range(bool(file.info.get("default_image")), count) if count > 1 else range(0)


def _open(data: bytes) -> ImageFile.ImageFile:
    if not data:
        raise MediaError(f"is empty. Send a {IMAGE_FORMATS} image.")
    if (format := image_format(data)) is None:
        for signature, kind in _OTHER_FILES.items():
            if re.match(signature, data[:1024], re.DOTALL):
                raise MediaError(f"is {kind}, which is not supported. Convert it to {IMAGE_FORMATS}.")
        raise MediaError(f"is not a {IMAGE_FORMATS} image. Convert it to one of those.")
    if format == "HEIF":
        _add_heif()
    if format == "AVIF" and not features.check("avif"):
        raise MediaError("is an AVIF image, and Pillow was built without AVIF. Install PyPI's, or convert it to JPEG.")
    if format == "TIFF":  # Some Pillows rotate the pixels by this key of XMP, but not the size that they announce.
        data = data.replace(b"tiff:Orientation", b"tiff:orientation")
    ImageFile.LOAD_TRUNCATED_IMAGES = True  # For the header alone, so that damaged metadata is passed over.
    try:
        file = Image.open(io.BytesIO(data), formats=[format])
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False
    check_size(file.size)
    if format == "PNG" and "transparency" in file.info:
        _scale_transparent_colour(file, data)
    return file


def _loaded(data: bytes) -> ImageFile.ImageFile:
    file = _open(data)
    try:
        file.load()
    except OSError:
        if image_format(data) != "JPEG" or not jpeg_has_every_scan(data):
            raise
        return _without_end_marker(data)
    return file


def _add_heif() -> None:
    try:
        import_module("pillow_heif").register_heif_opener(decode_threads=1)
    except ModuleNotFoundError:
        raise MediaError(
            "is a HEIC image, which needs Nybble's `heic` extra. Install that, or run `pip install pillow-heif`, "
            "where the model is served. Or convert it to JPEG."
        ) from None


def _scale_transparent_colour(file: ImageFile.ImageFile, data: bytes) -> None:
    """Scales the colour that marks a PNG's transparent pixels to 8 bits, as Pillow scales the pixels themselves."""
    depth, colour = data[data.index(b"IHDR") + 12], file.info["transparency"]
    if file.mode == "RGB" and depth == 16:
        file.info["transparency"] = tuple(level >> 8 for level in colour)
    elif file.mode == "L" and colour < 2**depth:  # Pillow 13.1 has scaled it already.
        file.info["transparency"] = colour * 255 // (2**depth - 1)


def _without_end_marker(data: bytes) -> ImageFile.ImageFile:
    """Decodes a JPEG that lacks nothing but its end marker.

    Given the marker, libjpeg makes up whatever is missing before it. So noise is put there in two more tries, with
    each restart marker that the decoder may be looking for. Only a file that is whole gives the same pixels each time.
    """

    def ended(filler: bytes) -> ImageFile.ImageFile:
        file = _open(data.rstrip(b"\xff") + filler + b"\xff\xd9")
        file.load()
        return file

    def noise(first: int) -> bytes:
        rng = random.Random(first)
        markers = (0xD0 + (first + step) % 8 for step in range(8))
        return b"".join(bytes([*rng.choices(range(255), k=256), 0xFF, marker]) for marker in markers)

    file = ended(b"")
    # It skips to a marker that is one or two ahead of the one it awaits, so the two tries start four apart.
    if any(ended(noise(first)).tobytes() != file.tobytes() for first in (0, 4)):
        raise MediaError(CUT_SHORT)
    return file
