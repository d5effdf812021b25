"""Pixtral's layout, which Mistral 3 has too: an image near its own size, with a token after each row."""

import math

from nybble.core.multimodal import EdgeProcessing
from nybble.core.plan import VisionSpec
from nybble.frontend.media.layouts.base import PromptReplacement, TokenGrid, one_grid
from nybble.frontend.media.reader import LazyImage

END = "[IMG_END]"


def pixtral_rows(
    image: LazyImage, processing: EdgeProcessing, spec: VisionSpec, placeholder: str, limit: int
) -> PromptReplacement:
    """One grid, whose longer side is at most `longest_edge`, and shorter if it would have over `limit` tokens."""
    side, longer = spec.token_side, max(image.size)
    edge = min(longer, processing.longest_edge) if processing.do_resize else longer
    while True:
        columns, rows = (max(1, math.ceil(int(length / (longer / edge)) / side)) for length in image.size)
        if rows * columns <= limit:
            return one_grid(image, TokenGrid(rows, columns), side, processing.resample, placeholder + END)
        edge = (edge - 1) // side * side
