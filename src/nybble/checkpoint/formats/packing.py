"""Packed words to one code a byte.

Billions of codes pass through here at every start. So each operation is one that NumPy vectorizes, and works on a
block of rows that is small enough to stay in the CPU's cache until the next.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nybble.core.devices import Span

BLOCK_BYTES = 1 << 17


def unpack_rows(words: Tensor, bits: int, rows: Span) -> Tensor:
    """A word holds the codes of consecutive rows of one column, the first in its lowest bits."""
    needed, wanted = _in_words(rows, 8 * words.element_size() // bits)
    words = words[needed]
    packed = words.contiguous().numpy()
    codes = np.empty((len(packed), packed.itemsize, 8 // bits, packed.shape[1]), np.uint8)
    for block in _blocks(words):
        for byte in range(packed.itemsize):
            plane = (packed[block] >> 8 * byte).astype(np.uint8)
            if bits == 8:
                codes[block, byte, 0] = plane
            else:
                np.bitwise_and(plane, 0xF, out=codes[block, byte, 0])
                np.right_shift(plane, 4, out=codes[block, byte, 1])
    return torch.from_numpy(codes).flatten(0, 2)[wanted]


def unpack_columns(words: Tensor, bits: int, columns: int) -> Tensor:
    """A word holds the codes of consecutive columns of one row. For zero points: this transposes the codes."""
    return unpack_rows(words.T, bits, (0, columns)).T.contiguous()


def unpack_interleaved_columns(words: Tensor, columns: Span) -> Tensor:
    """A word's nibbles hold columns 0 2 4 6 1 3 5 7, from the lowest up."""
    needed, wanted = _in_words(columns, 8)
    words = words[:, needed]
    packed = words.numpy().view(np.uint32)
    codes = np.empty((len(packed), 2 * packed.shape[1]), np.uint32)  # Four codes each.
    for block in _blocks(words):
        word, four = packed[block], codes[block]
        # Swapping the two middle bytes leaves columns 0 2 1 3 in the low half, and 4 6 5 7 in the high one.
        difference = (word ^ (word >> 8)) & 0xFF00
        four[:] = (word ^ difference ^ (difference << 8)).view(np.uint16)
        # Of each half, the low nibbles of both bytes stay, and the high nibbles move into the two bytes above.
        four |= four << 12
        four &= 0x0F0F0F0F
    return torch.from_numpy(codes.view(np.uint8))[:, wanted]


def _in_words(codes: Span, per_word: int) -> tuple[slice, slice]:
    """The words that hold some codes, and where the codes lie once just those words are unpacked."""
    start, stop = codes
    skipped = start // per_word * per_word
    return slice(start // per_word, -(-stop // per_word)), slice(start - skipped, stop - skipped)


def _blocks(words: Tensor) -> Iterator[slice]:
    step = max(1, BLOCK_BYTES // (words.shape[1] * words.element_size()))
    return (slice(start, start + step) for start in range(0, len(words), step))
