"""Images and video as the engine sees them, and the processor options that resize and normalize them.

Those options are named as in transformers' processors.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

MediaKind = Literal["image", "video"]
Rgb = tuple[float, float, float]
Pixels = Annotated[int, Meta(ge=1, le=2**40)]
Frames = Annotated[int, Meta(ge=1, le=2**16)]
Rate = Annotated[float, Meta(ge=1e-3, le=1e3)]
Level = Annotated[float, Meta(ge=-1e6, le=1e6)]
Spread = Annotated[float, Meta(ge=1e-6, le=1e6)]

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers for its filters.
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
USUAL_FPS = 2
SoftTokens = Literal[70, 140, 280, 560, 1120]  # The budgets that Gemma 4 was trained with.
MOST_SOFT_TOKENS: int = max(get_args(SoftTokens))


class MultiModalItem(Struct, frozen=True, kw_only=True):
    """What a vision encoder encodes in one piece: an image, one tile of an image, or neighbouring frames of a video."""

    key: bytes  # A hash of all that its features depend on: the four fields below. `Request.isolated` salts it.
    shape: tuple[int, int, int]  # Frames, height and width.
    pixels: bytes  # RGB, a byte a channel.
    mean: Rgb  # The vision encoder sees (pixels - mean) / deviation.
    deviation: Rgb

    start: int  # Its features stand in for the prompt's tokens from here up to `stop`.
    stop: int
    row_tokens: int = 0  # If set, one token of text follows each row of so many, but for the last.

    @property
    def tokens(self) -> int:
        """How many vectors the vision encoder gives."""
        span = self.stop - self.start
        return span - span // (self.row_tokens + 1) if self.row_tokens else span

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The runs of its tokens within [start, stop): where each starts and stops, and the index of its features."""
        length = self.row_tokens or self.tokens
        for row, origin in enumerate(range(self.start, self.stop, length + 1)):
            if (first := max(start, origin)) < (last := min(stop, origin + length)):
                yield first, last, row * length + first - origin


def overlapping(mm_items: Sequence[MultiModalItem], start: int, stop: int) -> Sequence[MultiModalItem]:
    """The items of a prompt that have a token in [start, stop)."""
    first = bisect_right(mm_items, start, key=lambda mm_item: mm_item.stop)
    return mm_items[first : bisect_left(mm_items, stop, first, key=lambda mm_item: mm_item.start)]


def item_across(mm_items: Sequence[MultiModalItem], border: int) -> MultiModalItem | None:
    """The item that a chunk would cut if it stopped at `border`."""
    return next(iter(overlapping(mm_items, border, border)), None)


class Processing(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag=True):
    """The options that every image processor has."""

    size_keys: ClassVar[Mapping[str, str]] = {}  # The field that each key of a processor's `size` means.
    size_option: ClassVar[str] = ""  # The field that bounds an item's size, unless that is fixed.
    unlisted: ClassVar[frozenset[str]] = frozenset()  # Fields that are not options.

    do_resize: bool = True
    resample: Annotated[int, Meta(ge=0, le=5)] = BICUBIC
    do_rescale: bool = True
    rescale_factor: Spread = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[Level, Level, Level] = (0.5, 0.5, 0.5)
    image_std: tuple[Spread, Spread, Spread] = (0.5, 0.5, 0.5)

    def most_tokens(self, token_side: int) -> int:
        """The size of the largest item that `size_option` allows."""
        raise NotImplementedError

    def most_tiles(self, tile_side: int) -> int:
        """How many items of a fixed size an image may be cut into, beside the one that shows all of it."""
        return 1

    def normalization(self) -> tuple[Rgb, Rgb]:
        """The mean and the deviation, in the units of a byte."""
        unit = self.rescale_factor if self.do_rescale else 1

        def in_bytes(levels: Rgb) -> Rgb:
            return levels[0] / unit, levels[1] / unit, levels[2] / unit

        mean, deviation = (self.image_mean, self.image_std) if self.do_normalize else ((0, 0, 0), (1, 1, 1))
        return in_bytes(mean), in_bytes(deviation)

    def patched(self, options: Mapping[str, Any], *, from_file: bool = False) -> Self:
        """Returns a copy with `options` applied, or raises ValueError. Unknown ones are refused, unless `from_file`."""
        given = {name: value for name, value in options.items() if value is not None}
        size = given.pop("size", {}) if self.size_keys else {}
        if not isinstance(size, dict):
            raise ValueError(f"`size` must be an object with {' or '.join(self.size_keys)}")
        size = {self.size_keys.get(key, f"size.{key}"): value for key, value in size.items() if value is not None}
        fields, given = asdict(self), size | given
        known = [name for name in fields if name not in self.unlisted]
        if not from_file and (unknown := given.keys() - known):
            listed = ", ".join(["size"] * bool(self.size_keys) + known)
            raise ValueError(f"this model has no option {min(unknown)!r:.100}, only: {listed}")
        return msgspec.convert({name: given.get(name, value) for name, value in fields.items()}, type(self))


class AreaProcessing(Processing, frozen=True, kw_only=True):
    """Qwen-VL's options, which keep an image's proportions and bring its area within bounds."""

    size_keys = {
        "shortest_edge": "min_pixels",  # Despite their names, these are areas.
        "longest_edge": "max_pixels",
        "min_pixels": "min_pixels",
        "max_pixels": "max_pixels",
    }
    size_option = "max_pixels"
    unlisted = frozenset({"by_name"})

    min_pixels: Pixels
    max_pixels: Pixels
    # Which of those two a user gave by name. They then bound each frame, where Qwen3-VL's `size` bounds a whole video.
    by_name: frozenset[str] = frozenset()
    total_pixels: Pixels | None = None  # Of a video. As in Qwen's clients, frames that share tokens count once.
    do_sample_frames: bool | None = None  # Unset, it is true unless the frames come as sampled.
    fps: Rate = USUAL_FPS
    min_frames: Frames = 4
    max_frames: Frames = 768
    num_frames: Frames | None = None

    def most_tokens(self, token_side: int) -> int:
        return max(1, self.max_pixels // token_side**2)

    def patched(self, options: Mapping[str, Any], *, from_file: bool = False) -> Self:
        result = super().patched(options, from_file=from_file)
        if from_file:  # Files that turn sampling off count on a client's library to have done it.
            return replace(result, do_sample_frames=self.do_sample_frames)
        sized = {self.size_keys[key] for key, value in (options.get("size") or {}).items() if value is not None}
        named = {name for name in ("min_pixels", "max_pixels") if options.get(name) is not None}
        return replace(result, by_name=self.by_name - sized | named)


class TileProcessing(Processing, frozen=True, kw_only=True):
    """SmolVLM's options, which scale an image to a given longest edge and cut it into squares."""

    size_keys = {"longest_edge": "longest_edge"}

    longest_edge: Pixels
    do_image_splitting: bool = True

    def most_tiles(self, tile_side: int) -> int:
        return math.ceil(self.longest_edge / tile_side) ** 2 if self.do_image_splitting else 1


class SquareProcessing(Processing, frozen=True, kw_only=True):
    """Gemma 3's options, which stretch an image to one square. Pan and scan adds crops of a long one."""

    unlisted = frozenset({"do_resize"})

    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Pixels = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=16)] = 4
    pan_and_scan_min_ratio_to_activate: Annotated[float, Meta(ge=0, le=1e6)] = 1.2

    def most_tiles(self, tile_side: int) -> int:
        return self.pan_and_scan_max_num_crops if self.do_pan_and_scan else 1


class BudgetProcessing(Processing, frozen=True, kw_only=True):
    """Gemma 4's options, which keep the proportions of an image or a frame, and scale it to a budget of tokens."""

    size_option = "max_soft_tokens"
    unlisted = frozenset({"do_resize"})

    max_soft_tokens: SoftTokens = 280
    do_sample_frames: bool | None = None  # Unset, it is true unless the frames come as sampled.
    num_frames: Frames = 32
    fps: Rate | None = None  # If set, a short video gets fewer than `num_frames`.

    def most_tokens(self, token_side: int) -> int:
        return self.max_soft_tokens

    def patched(self, options: Mapping[str, Any], *, from_file: bool = False) -> Self:
        result = super().patched(options, from_file=from_file)
        return replace(result, do_sample_frames=self.do_sample_frames) if from_file else result


class EdgeProcessing(Processing, frozen=True, kw_only=True):
    """Pixtral's options, which keep an image's proportions and scale it down to a given longest edge."""

    size_keys = {"longest_edge": "longest_edge"}
    size_option = "longest_edge"

    longest_edge: Pixels

    def most_tokens(self, token_side: int) -> int:
        return math.ceil(self.longest_edge / token_side) ** 2


AnyProcessing = AreaProcessing | TileProcessing | SquareProcessing | BudgetProcessing | EdgeProcessing
