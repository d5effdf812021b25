"""Qwen's way: an image is one picture of about its own proportions, and a video one for each pair of frames."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from nybble.core.errors import MediaError
from nybble.core.plan import VisionSpec
from nybble.core.processing import AreaProcessing
from nybble.frontend.media.images import Still
from nybble.frontend.media.layout import Layout, Slot
from nybble.frontend.media.scaling import Scaling
from nybble.frontend.media.video import Clip

START, END = "<|vision_start|>", "<|vision_end|>"
_LEGIBLE_TOKENS = 64  # A video that is too long loses frames rather than shrink them below this.
_LATEST_POSITION = 2**20


class _Area(NamedTuple):
    """Bounds on a number of pixels."""

    fewest: float = 1
    most: float = math.inf


def lay_out_image(still: Still, processing: AreaProcessing, spec: VisionSpec, placeholder: str, limit: int) -> Layout:
    rows, columns = _grid(still.size, _area(processing), spec.token_side, limit)
    size = columns * spec.token_side, rows * spec.token_side

    def render() -> Iterator[Sequence[Image]]:
        yield [still.decode(Scaling(size, processing.resample))]

    return Layout(placeholder, [Slot(rows, columns)], render)


def lay_out_video(
    clip: Clip, processing: AreaProcessing, spec: VisionSpec, placeholder: str, limit: int, picture_limit: int
) -> Layout:
    """`limit` is for all the frames' tokens together."""
    side, depth = spec.token_side, spec.token_frames
    is_qwen3 = spec.family == "qwen3_vl"  # Its `size` is for the whole video, and it spells times out.
    each, whole = _video_areas(processing, depth, size_is_whole=is_qwen3)
    smallest = min(_LEGIBLE_TOKENS, math.prod(_grid(clip.size, each, side, picture_limit)))
    tokens = int(min(limit, whole.most / (depth * side**2)))
    indices = _sample(clip, processing, depth, most=max(1, tokens // smallest) * depth)
    times = [clip.times[index] for index in indices]
    groups = [times[start : start + depth] for start in range(0, len(times), depth)]
    sharers = len(groups) * depth
    area = _Area(max(each.fewest, whole.fewest / sharers), min(each.most, whole.most / sharers))
    rows, columns = _grid(clip.size, area, side, min(picture_limit, limit // len(groups)))
    size = columns * side, rows * side

    def render() -> Iterator[Sequence[Image]]:
        frames = clip.decode(indices, Scaling(size, processing.resample))
        for group in groups:
            some = [next(frames) for _ in group]
            yield some + some[-1:] * (depth - len(some))

    if is_qwen3:
        text = "".join(f"<{(group[0] + group[-1]) / 2:.1f} seconds>{START}{placeholder}{END}" for group in groups)
        return Layout(text, [Slot(rows, columns)] * len(groups), render, replaces=(START, END))
    later = [Slot(rows, columns, time) for time in _later_positions(groups, spec.positions_per_second)]
    return Layout(placeholder * len(groups), [Slot(rows, columns), *later], render)


def _later_positions(groups: Sequence[Sequence[float]], per_second: float) -> Sequence[int]:
    """Of each group but the first. Qwen2-VL counts them, and Qwen2.5-VL follows the clock."""
    if not per_second:
        return range(1, len(groups))
    if (groups[-1][0] - groups[0][0]) * per_second > _LATEST_POSITION:
        raise MediaError(f"lasts over {_LATEST_POSITION / per_second:,.0f} seconds. Send a part of it.")
    return [int((group[0] - groups[0][0]) * per_second + 1e-6) for group in groups[1:]]


def _sample(clip: Clip, processing: AreaProcessing, depth: int, most: int) -> list[int]:
    """The frames nearest to evenly spaced times, from the first frame to the last."""
    by_rate = min(max(int(clip.duration * processing.fps + 1e-6), processing.min_frames), processing.max_frames)
    samples = not clip.is_sampled if processing.do_sample_frames is None else processing.do_sample_frames
    count = min((processing.num_frames or by_rate) if samples else len(clip.times), most)
    if count >= len(clip.times):
        return list(range(len(clip.times)))
    moments = np.linspace(clip.times[0], clip.times[-1], count - count % depth or count)
    return [int(index) for index in np.unique(np.interp(moments, clip.times, range(len(clip.times))).round())]


def _area(processing: AreaProcessing) -> _Area:
    return _Area(processing.min_pixels, processing.max_pixels) if processing.do_resize else _Area()


def _video_areas(processing: AreaProcessing, depth: int, *, size_is_whole: bool) -> tuple[_Area, _Area]:
    """Of each frame, and of all the frames together."""
    asked = _area(processing)
    each: dict[str, float] = {}
    whole: dict[str, float] = {}
    for bound, option in ("fewest", "min_pixels"), ("most", "max_pixels"):
        (whole if size_is_whole and option not in processing.by_name else each)[bound] = getattr(asked, bound)
    if processing.total_pixels:
        whole["most"] = processing.total_pixels * depth
    return _Area(**each), _Area(**whole)


def _grid(size: tuple[int, int], area: _Area, side: int, limit: int) -> tuple[int, int]:
    """Rows and columns of tokens, at most `limit` in all."""
    width, height = size
    most = min(area.most, limit * side**2)
    fewest = min(area.fewest, most)
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > most:
        shrinking = math.sqrt(height * width / most)
        rows, columns = (max(1, math.floor(length / shrinking / side)) for length in (height, width))
    elif rows * columns * side**2 < fewest:
        growth = math.sqrt(fewest / (height * width))
        rows, columns = (math.ceil(length * growth / side) for length in (height, width))
    if rows * columns > limit:  # Rounding up, or a thin strip's one token across, went over.
        short = min(rows, columns, math.isqrt(limit))
        return (short, limit // short) if rows < columns else (limit // short, short)
    return rows, columns
