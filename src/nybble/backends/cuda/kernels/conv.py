"""The depthwise causal convolution before a recurrent layer. Its state is a sequence's last inputs.

A program takes a tile of one sequence's tokens, and slides a window of registers over them. Only a sequence's first
tile reads its state, and a later tile may overwrite that. So the first tiles are one launch, and all others the next.
"""

import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cuda import tiles
from nybble.backends.cuda.kernels.attention import only_decodes
from nybble.backends.cuda.kernels.common import (
    Pointer,
    Scalar,
    await_inputs,
    block_size,
    locate,
    overlapped,
    sum_before,
    zero_rows,
)
from nybble.backends.cuda.kernels.elementwise import activate
from nybble.backends.operands import Activation
from nybble.core.batch import Batch
from nybble.core.devices import Gpu


def causal_conv1d(
    gpu: Gpu, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, states: Tensor, batch: Batch
) -> Tensor:
    y, (tokens, width), sequences = x.new_empty(x.shape), x.shape, len(batch.query_lengths)
    tile = tiles.convolution(len(weight))
    across = triton.cdiv(width, tile.columns)

    def launch(skipped: int, most: int, most_tiles: int) -> None:
        overlapped(_convolve, (across, tiles.grid_height(gpu, tile, across, most_tiles)))(
            *(x, weight, bias, states, y, batch.query_lengths, batch.state_reads, batch.state_writes),
            *(sequences, tokens, skipped, most, x.stride(0)),
            ACTIVATION=activation,
            LENGTH=len(weight),
            WIDTH=width,
            SEQUENCES=block_size(sequences, 256),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            **tile.options,
        )

    launch(0, tile.rows, min(tokens, sequences))
    if tokens > tile.rows and not only_decodes(batch):
        launch(tile.rows, tokens, tokens // tile.rows)
    return y


@triton.jit(do_not_specialize=["sequences", "tokens", "skipped", "most"])
def _convolve(
    x: Pointer, weight: Pointer, bias: Pointer, states: Pointer, y: Pointer,
    query_lengths: Pointer, state_reads: Pointer, state_writes: Pointer,
    sequences: Scalar, tokens: Scalar, skipped: Scalar, most: Scalar, x_stride: Scalar,
    ACTIVATION: tl.constexpr, LENGTH: tl.constexpr, WIDTH: tl.constexpr, SEQUENCES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes at most `most` tokens of each sequence, after its first `skipped`."""
    column, each = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, SEQUENCES)
    is_column = column < WIDTH
    await_inputs()
    all_new = tl.load(query_lengths + each, each < sequences, 0)
    all_tiles = tl.cdiv(tl.minimum(tl.maximum(all_new - skipped, 0), most), ROWS)
    biases = 0.0 if bias is None else tl.load(bias + column, is_column, 0.0)
    taps = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(LENGTH):
        taps += (tl.load(weight + tap * WIDTH + column, is_column, 0.0),)

    for item in range(tl.program_id(1), tl.sum(all_tiles, 0), tl.num_programs(1)):
        sequence, tile = locate(all_tiles, item)
        start, first = sum_before(all_new, sequence).to(tl.int64), skipped + tile * ROWS
        read, new = tl.load(state_reads + sequence).to(tl.int64), tl.load(query_lengths + sequence)
        earlier = ()  # type: tuple[tl.tensor, ...]
        for tap in tl.static_range(LENGTH - 1):
            kept = tl.load(
                states + (read * (LENGTH - 1) + tap) * WIDTH + column, is_column & (read >= 0) & (first == 0), 0.0
            )
            given = tl.load(x + (start + first - (LENGTH - 1) + tap) * x_stride + column, is_column & (first > 0), 0.0)
            earlier += (kept + given.to(tl.float32),)
        tl.debug_barrier()  # Every thread has read the state before any overwrites it.

        for position in range(first, tl.minimum(first + ROWS, new)):
            token = start + position
            write = tl.load(state_writes + token).to(tl.int64)
            window = earlier + (tl.load(x + token * x_stride + column, is_column, 0.0).to(tl.float32),)  # noqa: RUF005
            total, earlier = biases, window[1:]
            for tap in tl.static_range(LENGTH):
                total += window[tap] * taps[tap]
            tl.store(y + token * WIDTH + column, activate(total, ACTIVATION), is_column)
            for tap in tl.static_range(LENGTH - 1):
                tl.store(states + (write * (LENGTH - 1) + tap) * WIDTH + column, earlier[tap], is_column & (write >= 0))
    zero_rows(y + column, is_column, tl.sum(all_new, 0), tokens, WIDTH)
