"""Qwen-VL's layouts of images and video, and their M-RoPE positions."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from nybble.core.errors import MediaError
from nybble.core.multimodal import AreaProcessing
from nybble.core.plan import VisionSpec
from nybble.frontend.media.layouts.base import PromptReplacement, TokenGrid, one_grid
from nybble.frontend.media.pixels import Scaling
from nybble.frontend.media.reader import LazyImage, LazyVideo

START, END = "<|vision_start|>", "<|vision_end|>"
_LEGIBLE_TOKENS = 64  # A video that is too long loses frames rather than shrink them below this.
_LATEST_POSITION = 2**20


def mrope_positions(length: int, placed: Sequence[tuple[int, TokenGrid]]) -> bytes:
    """The M-RoPE positions (time, row, column) of a prompt of `length` tokens, given where each grid starts.

    Text counts on along all three axes at once. A grid spreads out from where the text has got to, and the text after
    it goes on from the furthest coordinate.
    """
    positions = np.empty((length + 1, 3), np.int32)
    done = following = origin = 0
    for start, grid in placed:
        positions[done:start] = np.arange(following, following + start - done)[:, None]
        following += start - done
        if grid.time is None:
            origin = following
        done = start + grid.tokens
        offsets = np.indices((1, grid.rows, grid.columns)).reshape(3, -1).T
        positions[start:done] = offsets + origin + np.array([grid.time or 0, 0, 0])
        following = max(following, int(positions[done - 1].max()) + 1)
    positions[done:] = np.arange(following, following + length + 1 - done)[:, None]
    return positions.tobytes()


class _Area(NamedTuple):
    """Bounds on a number of pixels."""

    fewest: float = 1
    most: float = math.inf


def qwen_image(
    image: LazyImage, processing: AreaProcessing, spec: VisionSpec, placeholder: str, limit: int
) -> PromptReplacement:
    """Qwen-VL's dynamic resolution: one grid of about the image's own proportions, of at most `limit` tokens."""
    rows, columns = _smart_resize(image.size, _area(processing), spec.token_side, limit)
    return one_grid(image, TokenGrid(rows, columns), spec.token_side, processing.resample, placeholder)


def qwen_video(
    video: LazyVideo, processing: AreaProcessing, spec: VisionSpec, placeholder: str, limit: int, frame_limit: int
) -> PromptReplacement:
    """Qwen-VL's video: a grid for each pair of frames, of at most `frame_limit` tokens each and `limit` in all."""
    side, depth = spec.token_side, spec.token_frames
    is_qwen3 = spec.family == "qwen3_vl"  # Its `size` is for the whole video, and it has timestamps as text.
    each, whole = _video_areas(processing, depth, size_is_whole=is_qwen3)
    smallest = min(_LEGIBLE_TOKENS, math.prod(_smart_resize(video.size, each, side, frame_limit)))
    tokens = int(min(limit, whole.most / (depth * side**2)))
    indices = _sample_frames(video, processing, depth, most=max(1, tokens // smallest) * depth)
    times = [video.times[index] for index in indices]
    groups = [times[start : start + depth] for start in range(0, len(times), depth)]
    sharers = len(groups) * depth
    area = _Area(max(each.fewest, whole.fewest / sharers), min(each.most, whole.most / sharers))
    rows, columns = _smart_resize(video.size, area, side, min(frame_limit, limit // len(groups)))
    size = columns * side, rows * side

    def render() -> Iterator[Sequence[Image]]:
        frames = video.decode(indices, Scaling(size, processing.resample))
        for group in groups:
            some = [next(frames) for _ in group]
            yield some + some[-1:] * (depth - len(some))

    if is_qwen3:
        text = "".join(f"<{(group[0] + group[-1]) / 2:.1f} seconds>{START}{placeholder}{END}" for group in groups)
        return PromptReplacement(text, [TokenGrid(rows, columns)] * len(groups), render, replaces=(START, END))
    later = [TokenGrid(rows, columns, time) for time in _later_positions(groups, spec.positions_per_second)]
    return PromptReplacement(placeholder * len(groups), [TokenGrid(rows, columns), *later], render)


def _later_positions(groups: Sequence[Sequence[float]], per_second: float) -> Sequence[int]:
    """The time position of each group of frames but the first. Qwen2-VL counts them; Qwen2.5-VL follows the clock."""
    if not per_second:
        return range(1, len(groups))
    if (groups[-1][0] - groups[0][0]) * per_second > _LATEST_POSITION:
        raise MediaError(f"lasts over {_LATEST_POSITION / per_second:,.0f} seconds. Send a part of it.")
    return [int((group[0] - groups[0][0]) * per_second + 1e-6) for group in groups[1:]]


def _sample_frames(video: LazyVideo, processing: AreaProcessing, depth: int, most: int) -> list[int]:
    """Picks the frames nearest to evenly spaced times, from the first frame to the last."""
    by_rate = min(max(int(video.duration * processing.fps + 1e-6), processing.min_frames), processing.max_frames)
    samples = not video.is_sampled if processing.do_sample_frames is None else processing.do_sample_frames
    count = min((processing.num_frames or by_rate) if samples else len(video.times), most)
    if count >= len(video.times):
        return list(range(len(video.times)))
    moments = np.linspace(video.times[0], video.times[-1], count - count % depth or count)
    return [int(index) for index in np.unique(np.interp(moments, video.times, range(len(video.times))).round())]


def _area(processing: AreaProcessing) -> _Area:
    return _Area(processing.min_pixels, processing.max_pixels) if processing.do_resize else _Area()


def _video_areas(processing: AreaProcessing, depth: int, *, size_is_whole: bool) -> tuple[_Area, _Area]:
    """The bounds on the pixels of each frame, and of all the frames together."""
    asked = _area(processing)
    each: dict[str, float] = {}
    whole: dict[str, float] = {}
    for bound, option in ("fewest", "min_pixels"), ("most", "max_pixels"):
        (whole if size_is_whole and option not in processing.by_name else each)[bound] = getattr(asked, bound)
    if processing.total_pixels:
        whole["most"] = processing.total_pixels * depth
    return _Area(**each), _Area(**whole)


def _smart_resize(size: tuple[int, int], area: _Area, side: int, limit: int) -> tuple[int, int]:
    """Qwen's smart_resize, in rows and columns of tokens, and held to at most `limit` in all."""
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
