"""Every tile size, by shape and GPU. Nothing is tuned at run time.

Hopper has 227 KiB of shared memory for a block. All other GPUs get tiles for 99 KiB, which is the least that any has.
"""

from typing import NamedTuple

from nybble.backends.cuda.layout import HOPPER, STEP
from nybble.core.devices import Gpu

MOST_FUSED_ROWS = 512  # Past this, dequantizing once and calling cuBLAS should win.
MOST_TOLD_APART = 4096  # Steps of more tokens all get the same tiles.
MOST_FUSED_FLOAT_ROWS = 32  # Past this, cuBLAS should win with float weights.
MOST_ROWS_TO_SCALE = 32  # Up to here, scaling a group's sums is less work than scaling its weights.
MOST_DECODE_TOKENS = 8  # A sequence with more new tokens is a prompt, to attention and to the scan.
FEWEST_EXPANDED_TOKENS = 128  # MLA expands the context of a prompt with so many new tokens.
PREFETCHED_BYTES = 16 * 2**20  # Of a weight, into the L2 cache, before its input is ready.
_REGISTERS = 2**16  # Of a multiprocessor.
_LARGE_MATRIX = 2**26
_MOST_WAVES = 8  # A wave is as many programs as the GPU runs at once.


class Tile(NamedTuple):
    rows: int
    columns: int  # Outputs of a product, positions of attention, or channels of a recurrent layer.
    warps: int
    stages: int  # Of the loads that are in flight.
    occupancy: int = 1  # The programs that keep one multiprocessor busy. With fewer, sums are split.

    @property
    def options(self) -> dict[str, int]:
        """For Triton's compiler. Registers are capped, so that so many programs do fit."""
        registers = _REGISTERS // (self.occupancy * self.warps * 32) // 8 * 8
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": min(255, registers)}


_HOPPER_PRODUCTS = Tile(16, 128, 4, 4, 4), Tile(32, 128, 4, 4, 3), Tile(64, 128, 4, 4, 2), Tile(128, 128, 8, 4)
_OTHER_PRODUCTS = Tile(16, 128, 4, 4, 3), Tile(32, 128, 4, 4, 2), Tile(64, 128, 8, 3, 1)
_SMALL_PRODUCT = Tile(16, 64, 4, 4, 4)
_FLOAT32_PRODUCT = Tile(16, 64, 8, 2)


def matmul(gpu: Gpu, rows: int, weights: int, *, float32: bool) -> Tile:
    """For `rows` times a matrix of so many weights."""
    if float32:
        return _FLOAT32_PRODUCT
    if rows <= _SMALL_PRODUCT.rows and weights < _LARGE_MATRIX:
        return _SMALL_PRODUCT
    table = _HOPPER_PRODUCTS if _is_hopper(gpu) else _OTHER_PRODUCTS
    return next((tile for tile in table if rows <= tile.rows), table[-1])


def self_test_rows(*, float32: bool) -> list[int]:
    """Each doubles the last, and no tile serves a narrower range than that."""
    return [2**power for power in range(4, 5 if float32 else MOST_TOLD_APART.bit_length())]


def matmul_step(*, quantized: bool) -> int:
    """The inputs that a product takes at a time."""
    return STEP if quantized else STEP // 2


def most_partial_sums(gpu: Gpu) -> tuple[int, int]:
    """The tiles that a split product can have, and the values in all their parts."""
    every = *_HOPPER_PRODUCTS, *_OTHER_PRODUCTS, _SMALL_PRODUCT, _FLOAT32_PRODUCT
    tiles, values = (
        max(each.occupancy for each in every),
        max(each.occupancy * each.rows * each.columns for each in every),
    )
    return gpu.multiprocessors * tiles, gpu.multiprocessors * values


def prefill_attention(gpu: Gpu, value_size: int, key_size: int = 0, *, float32: bool) -> Tile:
    """For prompts and images. A row is one head of one query."""
    if float32:
        return Tile(16, 16, 8, 1)
    if key_size > 256 and not _is_hopper(gpu):
        return Tile(32, 16, 8, 2)
    if value_size > 256:
        return Tile(32, 32, 8, 2) if _is_hopper(gpu) else Tile(16, 32, 8, 2)
    if value_size > 128:
        return Tile(128, 32, 8, 3) if _is_hopper(gpu) else Tile(64, 32, 8, 2)
    return Tile(128, 64, 8, 3) if _is_hopper(gpu) else Tile(128, 32, 8, 3)


def decode_attention(gpu: Gpu, value_size: int, key_size: int = 0, *, float32: bool) -> Tile:
    if float32:
        return Tile(16, 16, 8, 1)
    stages = 5 if _is_hopper(gpu) else 3  # Half of them go to the block table, so five hold two tiles of the cache.
    if key_size > 256:
        return Tile(16, 32, 8, stages) if _is_hopper(gpu) else Tile(16, 16, 4, stages, 2)
    return Tile(16, 32, 4, stages, 2) if value_size > 128 else Tile(16, 64, 4, stages, 3)


def sparse_attention(gpu: Gpu, heads: int, latent_size: int, *, float32: bool) -> Tile:
    """The rows are heads of one token. A taller tile gathers that token's latents fewer times."""
    tall = prefill_attention(gpu, latent_size, float32=float32)
    return tall if heads >= tall.rows > 16 else decode_attention(gpu, latent_size, float32=float32)


def index_scores(*, float32: bool) -> Tile:
    """The rows are positions, and the columns are all of the indexer's heads."""
    return Tile(16, 0, 8, 1) if float32 else Tile(64, 0, 4, 3, 3)


def shortest_split(*, decodes: bool) -> int:
    """The fewest positions of a context that are worth a program of their own, and a merge."""
    return 64 if decodes else 1024


def convolution(length: int) -> Tile:
    """Only a sequence's first tile may reach back into its state, or hold a token that decodes."""
    return Tile(max(2 * MOST_DECODE_TOKENS, length), 512, 4, 1, 5 if length <= 4 else 1)


def decode_scan(key_size: int) -> Tile:
    """A thread holds 32 values of the state.

    Threads outnumber a key's values. Otherwise Triton lays the state out like the key, and sums it all by shuffles.
    """
    return Tile(1, 64, 8, 1, 2) if key_size <= 128 else Tile(1, 64, 16, 1)


def prefill_scan(key_size: int) -> Tile:
    """The rows are a chunk's tokens."""
    return Tile(32, 32, 4, 1, 2) if key_size <= 128 else Tile(16, 16, 8, 1)


def grid_height(gpu: Gpu, tile: Tile, width: int, most_items: int) -> int:
    """For a grid whose rows take the items of work in turns. A step may have few, and an idle program costs time."""
    return min(most_items, max(1, _MOST_WAVES * tile.occupancy * gpu.multiprocessors // width))


def _is_hopper(gpu: Gpu) -> bool:
    return gpu.capability == HOPPER
