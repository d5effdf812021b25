"""A picture whose size is known before any pixel is decoded: a file, or a caller's PIL image or array."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nybble.core.errors import MediaError
from nybble.frontend.media.decoders import Decoders
from nybble.frontend.media.jobs import ImageHeaderJob, ImageJob
from nybble.frontend.media.scaling import Scaling, check_size, refusing_damage, scaled, turn_of, turned_size

# Pillow reads a caller's image from its file on first use, and one image may be in many requests.
_callers_images = threading.Lock()


@dataclass(frozen=True)
class Still:
    size: tuple[int, int]  # Width and height, as displayed.
    decode: Callable[[Scaling], Image.Image]  # Gives a new RGB image.


def open_image(source: bytes | Image.Image | NDArray[Any], decoders: Decoders) -> Still:
    """A file goes to a worker. What the caller has opened in this process is scaled here."""
    if isinstance(source, np.ndarray):
        pixels = _channels_last(source)
        check_size(size := (pixels.shape[1], pixels.shape[0]))
        return Still(size, lambda scaling: scaled(Image.fromarray(pixels), None, scaling))
    if isinstance(source, Image.Image):
        check_size(source.size)
        with _callers_images:
            turn = turn_of(source)
        return Still(turned_size(source.size, turn), partial(_decode_callers, source, turn))
    [header] = decoders.run(ImageHeaderJob(source))

    def decode(scaling: Scaling) -> Image.Image:
        [frame] = decoders.run(ImageJob(source, scaling), math.prod(header.size))
        return Image.frombytes("RGB", scaling.size, frame.pixels)

    return Still(header.size, decode)


def _decode_callers(image: Image.Image, turn: Image.Transpose | None, scaling: Scaling) -> Image.Image:
    with refusing_damage():
        return scaled(_loaded(image), turn, scaling)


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
