"""Sizes are worked out from a header, by our own arithmetic. They must be those of transformers' processors."""

import random

import numpy as np
import pytest
from PIL import Image
from transformers import Gemma3ImageProcessorPil, Idefics3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from nybble.core.multimodal import (
    BILINEAR,
    LANCZOS,
    AreaProcessing,
    BudgetProcessing,
    EdgeProcessing,
    SquareProcessing,
    TileProcessing,
)
from nybble.core.plan import VisionSpec
from nybble.frontend.media.layouts.gemma import gemma3_squares, gemma4_image, gemma4_video
from nybble.frontend.media.layouts.pixtral import pixtral_rows
from nybble.frontend.media.layouts.qwen import qwen_image, qwen_video
from nybble.frontend.media.layouts.smolvlm import smolvlm_tiles
from nybble.frontend.media.reader import LazyImage, open_image, video_of_frames
from tests.support.vision import noise

QWEN = VisionSpec(family="qwen2_5_vl", placeholders={}, processing={}, token_side=28, token_frames=2)
SMOL = VisionSpec(family="smolvlm", placeholders={}, processing={}, token_side=16, tile_side=64)
GEMMA3 = VisionSpec(family="gemma3", placeholders={}, processing={}, token_side=8, tile_side=32)
GEMMA4 = VisionSpec(family="gemma4", placeholders={}, processing={}, token_side=48)
PIXTRAL = VisionSpec(family="pixtral", placeholders={}, processing={}, token_side=28)


def sizes(count, longest):
    chance = random.Random(0)
    drawn = ((int(longest ** chance.random()), int(longest ** chance.random())) for _ in range(count))
    return [(1, 1), (200, 1), (1, 200), *(size for size in drawn if max(size) <= 200 * min(size))]


@pytest.mark.parametrize(("fewest", "most"), [(3136, 12845056), (200704, 1003520), (3136, 50176)])
def test_qwen_sizes(fewest, most):
    processing = AreaProcessing(min_pixels=fewest, max_pixels=most)
    for width, height in sizes(3000, 9000):
        [grid] = qwen_image(LazyImage((width, height), None), processing, QWEN, "", 10**6).grids
        assert (28 * grid.rows, 28 * grid.columns) == smart_resize(height, width, 28, fewest, most)


@pytest.mark.parametrize("limit", [1, 3, 64, 1000])
def test_a_limit_on_tokens_is_kept_whatever_the_shape(limit):
    processing = AreaProcessing(min_pixels=200704, max_pixels=12845056)
    for size in sizes(1000, 9000):
        [grid] = qwen_image(LazyImage(size, None), processing, QWEN, "", limit).grids
        [budgeted] = gemma4_image(LazyImage(size, None), BudgetProcessing(), GEMMA4, "", limit).grids
        [rows] = pixtral_rows(LazyImage(size, None), EdgeProcessing(longest_edge=1540), PIXTRAL, "", limit).grids
        assert all(1 <= each.tokens <= limit for each in (grid, budgeted, rows))
        for frames in 1, 3, 41:
            clip = video_of_frames([LazyImage(size, None)] * frames, list(range(frames)), frames)
            for lay_out, options, spec in (qwen_video, processing, QWEN), (gemma4_video, BudgetProcessing(), GEMMA4):
                grids = lay_out(clip, options, spec, "", limit, 50).grids
                assert sum(grid.tokens for grid in grids) <= limit and 1 <= grids[0].tokens <= 50


@pytest.mark.parametrize(
    "options", [{"size": {"longest_edge": edge}} for edge in (64, 150, 256)] + [{"do_image_splitting": False}]
)
def test_smolvlm_tiles_have_the_same_pixels(options):
    options = {"size": {"longest_edge": 256}} | options
    theirs = Idefics3ImageProcessorPil(max_image_size={"longest_edge": 64}, do_normalize=False, do_rescale=False)
    ours = TileProcessing(longest_edge=1, resample=LANCZOS).patched(options)
    for size in sizes(40, 500):
        image = noise(*size)
        [expected] = theirs([image], **options)["pixel_values"]
        layout = smolvlm_tiles(open_image(image, None), ours, SMOL, "", 10**6)
        found = np.stack([tile for [tile] in layout.render()]).transpose(0, 3, 1, 2)
        assert np.array_equal(found, expected), size


def test_smolvlm_has_fewer_tiles_where_tokens_are_short():
    still, processing = open_image(Image.new("RGB", (500, 500)), None), TileProcessing(longest_edge=256)
    counts = [len(smolvlm_tiles(still, processing, SMOL, "", 16 * tiles).grids) for tiles in (17, 16, 9, 4, 0)]
    assert counts == [17, 10, 5, 1, 1]


@pytest.mark.parametrize("most", [1, 4])
def test_gemma3_crops_have_the_same_pixels(most):
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20, "pan_and_scan_max_num_crops": most}
    options |= {"pan_and_scan_min_ratio_to_activate": 1.2}
    theirs = Gemma3ImageProcessorPil(size={"height": 32, "width": 32}, do_normalize=False, do_rescale=False)
    for size in [(101, 33), (41, 97), (45, 40), *sizes(40, 500)]:
        image = noise(*size)
        layout = gemma3_squares(open_image(image, None), SquareProcessing(resample=BILINEAR, **options), GEMMA3, "", 99)
        found = np.stack([square for [square] in layout.render()]).transpose(0, 3, 1, 2)
        assert np.array_equal(found, theirs([image], input_data_format="channels_last", **options)["pixel_values"]), (
            size
        )


def test_gemma3_has_fewer_crops_where_tokens_are_short():
    strip, processing = LazyImage((2000, 300), None), SquareProcessing(do_pan_and_scan=True)
    counts = [len(gemma3_squares(strip, processing, GEMMA3, "", 16 * room).grids) for room in (9, 4, 3, 2, 0)]
    assert counts == [5, 4, 3, 1, 1]


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_gemma4_sizes(budget):
    for width, height in [(500, 500), (960, 672), *sizes(3000, 9000)]:
        [grid] = gemma4_image(
            LazyImage((width, height), None), BudgetProcessing(max_soft_tokens=budget), GEMMA4, "", 10**6
        ).grids
        assert (48 * grid.rows, 48 * grid.columns) == get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)


@pytest.mark.parametrize("edge", [1540, 1000])
def test_pixtral_sizes(edge):
    for width, height in sizes(3000, 9000):
        [grid] = pixtral_rows(
            LazyImage((width, height), None), EdgeProcessing(longest_edge=edge), PIXTRAL, "", 10**6
        ).grids
        pixels = np.broadcast_to(0, (3, height, width))
        assert (28 * grid.rows, 28 * grid.columns) == get_resize_output_image_size(pixels, edge, 28, "channels_first")
