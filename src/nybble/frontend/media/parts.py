"""Reads images and video from content parts (OpenAI's, vLLM's and transformers') and from `multi_modal_data`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import defstruct
from msgspec.structs import asdict

from nybble.core.errors import MediaError, RequestError
from nybble.core.multimodal import MediaKind, SquareProcessing, TileProcessing

KINDS: Mapping[str, MediaKind] = {
    "image_url": "image",
    "image": "image",
    "image_pil": "image",
    "video_url": "video",
    "video": "video",
}
DETAILS = ("low", "high", "auto", "original")


@dataclass(frozen=True, eq=False)
class Attachment:
    """An image or a video as a request gives it, before anything is fetched."""

    kind: MediaKind
    name: str  # What errors call it, such as messages[0].content[1].
    source: object  # A URL, or a list of them for frames. From Python, also a Path, bytes, a PIL image or an array.
    options: Mapping[str, Any] = field(default_factory=dict)  # For the processor.
    low_detail: bool = False

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Turns a `MediaError` into a `RequestError` that begins with this attachment's name."""
        try:
            yield
        except MediaError as error:
            raise self.error(str(error)) from None

    def error(self, fault: str) -> RequestError:
        return RequestError(f"`{self.name}` {fault}", re.split(r"\W", self.name)[0])


@dataclass(frozen=True)
class MultiModalPrompt:
    """A prompt as texts with attachments between them. A placeholder that a text spells stays text."""

    texts: Sequence[str]  # One more than there are attachments.
    attachments: Sequence[Attachment]


def interleave(text: str, marks: Mapping[MediaKind, str], attachments: Sequence[Attachment]) -> MultiModalPrompt | None:
    """Puts the attachments of each kind, in order, at that kind's marks. None if their numbers differ."""
    waiting = {mark: [each for each in reversed(attachments) if each.kind == kind] for kind, mark in marks.items()}
    pieces = re.split(f"({'|'.join(map(re.escape, waiting))})", text)
    texts, found = pieces[::2], pieces[1::2]
    if len(found) != len(attachments) or any(found.count(mark) != len(some) for mark, some in waiting.items()):
        return None
    return MultiModalPrompt(texts, [waiting[mark].pop() for mark in found])


# The keys of a part that would change its pixels. Each is applied or refused, and others, like `uuid`, are ignored.
# The second line of each has the keys that no processor takes, which are read only to be refused.
_VIDEO_ONLY = (
    *("total_pixels", "do_sample_frames", "fps", "min_frames", "max_frames", "num_frames"),
    *("nframes", "video_start", "video_end", "sample_fps", "raw_fps", "frames_indices", "video_metadata"),
)
_OF_SQUARES = dict.fromkeys(TileProcessing.__struct_fields__ + SquareProcessing.__struct_fields__)
_FOR_IMAGES = (
    *("detail", "size", "min_pixels", "max_pixels", "max_soft_tokens", *_OF_SQUARES),
    *("shortest_edge", "resized_height", "resized_width", "max_image_size", "crop_size"),
)
_OPTIONS = _FOR_IMAGES + _VIDEO_ONLY
_OptionFields: Any = defstruct("_OptionFields", [(name, Any, None) for name in _OPTIONS], kw_only=True)


class Part(_OptionFields):  # type: ignore[misc]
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

    def attachment(self, name: str, *, trusted: bool) -> Attachment:
        """The part's image or video. A `trusted` caller's path is read wherever it leads, unless it is a URL."""
        places = getattr(self, self.type), self.url, self.path
        source: Any = next((each for each in places if each is not None), None)
        beside_url: Mapping[str, Any] = {}
        if isinstance(source, dict):
            source, beside_url = source.get("url"), source
        if trusted and not self.type.endswith("_url") and self.url is None:
            source = _with_paths(source)
        given = *asdict(self).items(), *beside_url.items()  # Those beside the URL win.
        options = {key: value for key, value in given if key in _OPTIONS and value is not None}
        detail = str(options.pop("detail", "") or "auto").lower()
        attachment = Attachment(KINDS[self.type], name, source, options, low_detail=detail == "low")
        if detail not in DETAILS:
            raise attachment.error(f"has an invalid option: `detail` must be one of {', '.join(DETAILS)}.")
        if attachment.kind == "image" and (for_video := options.keys() & _VIDEO_ONLY):
            raise attachment.error(f"has an invalid option: {min(for_video)!r} is not for an image. Leave it out.")
        return attachment


def read_multi_modal_data(data: object) -> list[Attachment]:
    """Reads vLLM's `{"image": one or a list, "video": one or a list}`."""
    if not isinstance(data, Mapping) or not data.keys() <= {"image", "video"}:
        raise RequestError('`multi_modal_data` must be a dict with "image", "video" or both.', "multi_modal_data")
    attachments = []
    for kind, given in data.items():
        is_several = isinstance(given, list | tuple) and not (kind == "video" and _is_one_video(given))
        for index, source in enumerate(given if is_several else [] if given is None else [given]):
            attachments.append(Attachment(kind, f"multi_modal_data.{kind}[{index}]", _with_paths(source)))
    return attachments


def _is_one_video(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether a list is one video: frames in memory, or frames and metadata. Paths and URLs are each a video."""
    return bool(items) and (
        isinstance(items[-1], Mapping) or hasattr(items[0], "getbands") or getattr(items[0], "ndim", 4) < 4
    )


def _with_paths(source: object) -> object:
    if isinstance(source, list | tuple):
        return [_with_paths(each) for each in source]
    is_path = isinstance(source, str) and not re.match(r"\s*(data:|file:|\w+://)", source, re.IGNORECASE)
    return Path(str(source)) if is_path else source
