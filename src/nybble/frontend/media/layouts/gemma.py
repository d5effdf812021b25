"""The layouts of Gemma 3, which sees squares of one size, and of Gemma 4, which sees any shape within a budget."""

import math
from collections.abc import Iterator, Sequence

from PIL.Image import Image

from nybble.core.multimodal import BudgetProcessing, SquareProcessing
from nybble.core.plan import VisionSpec
from nybble.frontend.media.layouts.base import PromptReplacement, TokenGrid, one_grid
from nybble.frontend.media.pixels import Scaling
from nybble.frontend.media.reader import LazyImage, LazyVideo

Box = tuple[int, int, int, int]  # Left, top, right and bottom.


def gemma3_squares(
    image: LazyImage, processing: SquareProcessing, spec: VisionSpec, placeholder: str, limit: int
) -> PromptReplacement:
    """The whole image as a square, and then any crops of pan and scan, with the words that Gemma 3 was trained on."""
    crops = _pan_and_scan(image.size, processing, limit // spec.tile_tokens - 1) if processing.do_pan_and_scan else []

    def render() -> Iterator[Sequence[Image]]:
        for crop in None, *crops:
            yield [image.decode(Scaling((spec.tile_side, spec.tile_side), processing.resample, crop=crop))]

    text = square = f"\n\n{placeholder}\n\n"
    if crops:
        text = f"Here is the original image {square} and here are some crops to help you see better "
        text += " ".join([square] * len(crops))
    side = spec.tile_side // spec.token_side
    return PromptReplacement(text, [TokenGrid(side, side)] * (1 + len(crops)), render)


def _pan_and_scan(size: tuple[int, int], processing: SquareProcessing, most: int) -> list[Box]:
    """Cuts a long image across into nearly square crops, if there is room for them and they would not be too small."""
    long, short, smallest = max(size), min(size), processing.pan_and_scan_min_crop_size
    count = min(max(2, min(int(long / short + 0.5), long // smallest)), processing.pan_and_scan_max_num_crops)
    if long / short < processing.pan_and_scan_min_ratio_to_activate or most < min(2, count):
        return []
    length = math.ceil(long / min(count, most))
    spans = [(start, min(start + length, long)) for start in range(0, long, length)]
    if min(length, short) < smallest:
        return []
    return [(start, 0, stop, short) if size[0] >= size[1] else (0, start, short, stop) for start, stop in spans]


def gemma4_image(
    image: LazyImage, processing: BudgetProcessing, spec: VisionSpec, placeholder: str, limit: int
) -> PromptReplacement:
    grid = _largest_grid(image.size, spec.token_side, min(processing.max_soft_tokens, limit))
    return one_grid(image, grid, spec.token_side, processing.resample, placeholder)


def gemma4_video(
    video: LazyVideo, processing: BudgetProcessing, spec: VisionSpec, placeholder: str, limit: int, frame_limit: int
) -> PromptReplacement:
    """Evenly spaced frames, each after its time. A video that is too long loses frames."""
    side, total = spec.token_side, len(video.times)
    grid = _largest_grid(video.size, side, min(processing.max_soft_tokens, frame_limit, limit))
    count = min(total, limit // grid.tokens)
    if not video.is_sampled if processing.do_sample_frames is None else processing.do_sample_frames:
        by_rate = max(1, int(video.duration * processing.fps + 1e-6)) if processing.fps else total
        count = min(count, processing.num_frames, by_rate)
    indices = [number * total // count for number in range(count)]

    def render() -> Iterator[Sequence[Image]]:
        scaling = Scaling((grid.columns * side, grid.rows * side), processing.resample)
        return ([frame] for frame in video.decode(indices, scaling))

    times = (divmod(int(video.times[index] + 1e-6), 60) for index in indices)
    text = " ".join(f"{minutes:02}:{seconds:02} {placeholder}" for minutes, seconds in times)
    return PromptReplacement(text, [grid] * count, render)


def _largest_grid(size: tuple[int, int], side: int, budget: int) -> TokenGrid:
    """The grid of about the image's proportions that has at most `budget` tokens. A small image is scaled up."""
    width, height = size
    factor = math.sqrt(budget * side**2 / (width * height))
    rows, columns = int(factor * height / side), int(factor * width / side)
    if rows and columns:
        return TokenGrid(rows, columns)
    along = min(max(size) // min(size), budget)  # A strip that is thinner than one token.
    return TokenGrid(1, along) if width >= height else TokenGrid(along, 1)
