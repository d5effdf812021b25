"""Reads an image file with Pillow, as a viewer shows it. Sent as a video, an animation gives all its frames."""

import io
import random
import re
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import accumulate

from PIL import AvifImagePlugin, Image, ImageFile, PngImagePlugin

from nybble.core.errors import MediaError
from nybble.frontend.media import truncation
from nybble.frontend.media.formats import FORMATS, image_format
from nybble.frontend.media.jobs import Header
from nybble.frontend.media.scaling import MOST_PIXELS, Scaling, check_size, scaled, turn_of, turned_size

_OTHER_FILES = {rb"\s*(<\?xml.{0,500})?<svg": "an SVG drawing", rb"%PDF": "a PDF document"}
_SEQUENCES = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")  # The other images in a JPEG or HEIC are previews and depth maps.
_SHORTEST_DELAY, _USUAL_DELAY = 10, 100  # In milliseconds. Browsers show a frame of up to the first for the second.


def configure_pillow() -> None:
    """Sets what Pillow keeps in globals, so it is only for a worker."""
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # It refuses at twice this, even for a later frame.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = sys.maxsize  # The worker's own limits bound it.
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # The other cores are the engine's.
    Image.preinit()


def image_header(data: bytes) -> Header:
    file = _open(data)
    return Header(turned_size(file.size, turn_of(file)))


def image(data: bytes, scaling: Scaling) -> Image.Image:
    turn = turn_of(_open(data))
    return scaled(_loaded(data), turn, scaling)  # No name here holds the stored pixels, so `scaled` can let them go.


def animation_header(data: bytes, fps: float) -> Header:
    if image_format(data) == "GIF" and truncation.gif_is_cut_short(data):
        raise MediaError(truncation.CUT_SHORT)
    file = _open(data)
    size = turned_size(file.size, turn_of(file))
    delays: list[float] = []
    for number in _frame_numbers(file):
        file.seek(number)
        file.load()  # Some formats tell a frame's delay only then.
        delay = file.info.get("duration")
        delays.append(1000 / fps if delay is None else delay if delay > _SHORTEST_DELAY else _USUAL_DELAY)
    *times, duration = (moment / 1000 for moment in accumulate(delays or [1000 / fps], initial=0.0))
    return Header(size, times, duration)


def animation_frames(data: bytes, indices: Sequence[int], scaling: Scaling) -> Iterator[Image.Image]:
    file = _open(data)
    turn, numbers = turn_of(file), _frame_numbers(file)
    if not numbers:
        yield image(data, scaling)
        return
    for index in indices:
        file.seek(numbers[index])
        yield scaled(file, turn, scaling)


def _frame_numbers(file: ImageFile.ImageFile) -> range:
    """Empty for a still. An animated PNG may begin with a picture that is only for viewers that cannot play it."""
    count = getattr(file, "n_frames", 1) if file.format in _SEQUENCES else 1
    return range(bool(file.info.get("default_image")), count) if count > 1 else range(0)


def _open(data: bytes) -> ImageFile.ImageFile:
    if not data:
        raise MediaError(f"is empty. Send a {FORMATS} image.")
    if (format := image_format(data)) is None:
        for signature, kind in _OTHER_FILES.items():
            if re.match(signature, data[:1024], re.DOTALL):
                raise MediaError(f"is {kind}, which is not supported. Convert it to {FORMATS}.")
        raise MediaError(f"is not a {FORMATS} image. Convert it to one of those.")
    if format == "HEIF":
        _add_heif()
    if format == "AVIF" and not AvifImagePlugin.SUPPORTED:
        raise MediaError("is an AVIF image, and Pillow was built without AVIF. Install PyPI's, or convert it to JPEG.")
    ImageFile.LOAD_TRUNCATED_IMAGES = True  # For the header alone, so that damaged metadata is passed over.
    try:
        file = Image.open(io.BytesIO(data), formats=[format])
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False
    check_size(file.size)
    if format == "TIFF":
        file.info.pop("xmp", None)  # Pillow would turn the pixels by it, but not the size that it announced.
    if format == "PNG" and "transparency" in file.info:
        _scale_transparent_colour(file)
    return file


def _loaded(data: bytes) -> ImageFile.ImageFile:
    file = _open(data)
    try:
        file.load()
    except OSError:
        if image_format(data) != "JPEG" or not truncation.jpeg_has_every_scan(data):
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


def _scale_transparent_colour(file: ImageFile.ImageFile) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but not the colour that marks the transparent ones."""
    layout, colour = file.tile[0].args, file.info["transparency"]
    if layout == "RGB;16B":
        file.info["transparency"] = tuple(level >> 8 for level in colour)
    elif layout in ("L;2", "L;4"):
        file.info["transparency"] = colour * 255 // (3 if layout == "L;2" else 15)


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
        chance = random.Random(first)
        markers = (0xD0 + (first + step) % 8 for step in range(8))
        return b"".join(bytes([*chance.choices(range(255), k=256), 0xFF, marker]) for marker in markers)

    file = ended(b"")
    # It skips to a marker that is one or two ahead of the one it awaits, so the two tries start four apart.
    if any(ended(noise(first)).tobytes() != file.tobytes() for first in (0, 4)):
        raise MediaError(truncation.CUT_SHORT)
    return file
