"""The spellings of an image or a video: OpenAI's, vLLM's and transformers' content parts, and `multi_modal_data`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from nybble.core.errors import RequestError
from nybble.core.pictures import MediaKind
from nybble.frontend.media.attachment import Attachment

KINDS: Mapping[str, MediaKind] = {
    "image_url": "image",
    "image": "image",
    "image_pil": "image",
    "video_url": "video",
    "video": "video",
}


class Part(Struct):
    """A part of a message's content. An image or a video is under the key that `type` names, or `url` or `path`."""

    type: str
    text: str | None = None
    image_url: Any = None
    image: Any = None
    image_pil: Any = None
    video_url: Any = None
    video: Any = None
    url: Any = None
    path: Any = None
    min_pixels: Any = None  # Qwen's clients set these three for each part. The processor checks them.
    max_pixels: Any = None
    fps: Any = None

    def attachment(self, name: str, *, trusted: bool) -> Attachment:
        """From a `trusted` caller, a path is read wherever it leads, unless it is given as a URL."""
        places = getattr(self, self.type), self.url, self.path
        source: Any = next((each for each in places if each is not None), None)
        detail = None
        if isinstance(source, dict):
            source, detail = source.get("url"), source.get("detail")
        if trusted and not self.type.endswith("_url") and self.url is None:
            source = _with_paths(source)
        options = {"min_pixels": self.min_pixels, "max_pixels": self.max_pixels, "fps": self.fps}
        return Attachment(KINDS[self.type], name, source, options, low_detail=detail == "low")


def read_multi_modal_data(data: object) -> list[Attachment]:
    """vLLM's `{"image": one or a list, "video": one or a list}`."""
    if not isinstance(data, Mapping) or not data.keys() <= {"image", "video"}:
        raise RequestError('`multi_modal_data` must be a dict with "image", "video" or both.', "multi_modal_data")
    attachments = []
    for kind, given in data.items():
        is_several = isinstance(given, list | tuple) and not (kind == "video" and _is_one_video(given))
        for index, source in enumerate(given if is_several else [] if given is None else [given]):
            attachments.append(Attachment(kind, f"multi_modal_data.{kind}[{index}]", _with_paths(source)))
    return attachments


def _is_one_video(items: list[Any] | tuple[Any, ...]) -> bool:
    """Frames in memory, or frames with their metadata. Paths and URLs in a list are each a video."""
    return bool(items) and (
        isinstance(items[-1], Mapping) or hasattr(items[0], "getbands") or getattr(items[0], "ndim", 4) < 4
    )


def _with_paths(source: object) -> object:
    if isinstance(source, list):
        return [_with_paths(frame) for frame in source]
    is_path = isinstance(source, str) and not re.match(r"\s*(data:|file:|\w+://)", source, re.IGNORECASE)
    return Path(str(source)) if is_path else source
