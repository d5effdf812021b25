"""Packs and unpacks the integer codes of a quantized weight.

Billions of codes pass through at every start. So they stay packed in a file's words or blocks while cuts and joins
fall between those, and the CPU's back end repacks them from there. Unpacking uses only operations that NumPy
vectorizes, on a block of rows that is small enough to stay in the CPU's cache until the next.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nybble.core.devices import Span

BLOCK_BYTES = 1 << 17


@dataclass(frozen=True)
class PackedCodes:
    """A [rows, outputs] matrix of codes, still packed in int32 words as GPTQ, compressed-tensors or AWQ stores it."""

    values: Tensor  # int32
    bits: int
    layout: Literal["rows", "transposed_rows", "interleaved_columns"]

    @property
    def shape(self) -> tuple[int, int]:
        first, second = self.values.shape[:: -1 if self.layout == "transposed_rows" else 1]
        return (first, second * 8) if self.layout == "interleaved_columns" else (first * 32 // self.bits, second)

    @property
    def outputs_axis(self) -> int:
        return 0 if self.layout == "transposed_rows" else 1

    def __len__(self) -> int:
        return self.shape[0]


class BitPlane(NamedTuple):
    """Some bits of every code in a block. A run of bytes holds `run` codes in its lowest bits, the next `run` above
    them, and so on. Then the next run begins. So with `per_byte = 8 // bits`, code k has its bits in

        block[offset + k // (run * per_byte) * run + k % run] >> k // run % per_byte * bits
    """

    offset: int
    bits: int  # 1, 2, 4 or 8
    run: int


@dataclass(frozen=True)
class BlockCodes:
    """A [rows, outputs] matrix of codes, still in blocks of `block_size` rows of one output, as GGUF stores it."""

    pieces: tuple[Tensor, ...]  # Runs of outputs, each [outputs, blocks, bytes] in uint8. Joining copies none.
    block_size: int
    planes: tuple[BitPlane, ...]  # From a code's lowest bits to its highest.
    is_signed: bool = False  # The bytes are int8, and a code is 128 more.

    @property
    def shape(self) -> tuple[int, int]:
        return self.pieces[0].shape[1] * self.block_size, sum(map(len, self.pieces))

    def __len__(self) -> int:
        return self.shape[0]


Codes = Tensor | PackedCodes | BlockCodes  # The tensor is [rows, outputs], in uint8.


def from_rows(words: Tensor, bits: int, rows: Span) -> Codes:
    """Takes a range of rows from words in the layout of `unpack_rows`. They stay packed if they can."""
    per_word = 32 // bits
    if words.dtype != torch.int32 or bits not in (4, 8) or rows[0] % per_word or rows[1] % per_word:
        return unpack_rows(words, bits, rows)
    words = words[rows[0] // per_word : rows[1] // per_word]
    return PackedCodes(words, bits, "rows") if words.stride(1) == 1 else PackedCodes(words.T, bits, "transposed_rows")


def from_interleaved_columns(words: Tensor, columns: Span) -> Codes:
    """Takes a range of columns from words in AWQ's layout. They stay packed if they can."""
    if columns[0] % 8 or columns[1] % 8:
        return unpack_interleaved_columns(words, columns)
    return PackedCodes(words[:, columns[0] // 8 : columns[1] // 8], 4, "interleaved_columns")


def as_bytes(codes: Codes) -> Tensor:
    """Unpacks codes to one byte each, if they are packed."""
    if isinstance(codes, Tensor):
        return codes
    if isinstance(codes, BlockCodes):
        return _unpack_blocks(codes)
    if codes.layout == "interleaved_columns":
        return unpack_interleaved_columns(codes.values, (0, codes.shape[1]))
    return unpack_rows(codes.values if codes.layout == "rows" else codes.values.T, codes.bits, (0, len(codes)))


def cut_columns(codes: Codes, span: Span) -> Codes:
    start, stop = span
    if isinstance(codes, Tensor):
        return codes[:, start:stop]
    if isinstance(codes, BlockCodes):
        firsts = accumulate(map(len, codes.pieces), initial=0)
        cuts = [each[max(start - at, 0) : max(stop - at, 0)] for each, at in zip(codes.pieces, firsts, strict=False)]
        return replace(codes, pieces=tuple(filter(len, cuts)) or (cuts[0],))
    if codes.layout == "interleaved_columns":
        return from_interleaved_columns(codes.values, span)
    return replace(codes, values=codes.values[start:stop] if codes.outputs_axis == 0 else codes.values[:, start:stop])


def join_columns(parts: Sequence[Codes]) -> Codes:
    blocks = [part for part in parts if isinstance(part, BlockCodes)]
    if len(blocks) == len(parts) and len({(part.block_size, part.planes) for part in blocks}) == 1:
        return replace(blocks[0], pieces=tuple(piece for part in blocks for piece in part.pieces))
    words = [part for part in parts if isinstance(part, PackedCodes)]
    if len(words) < len(parts) or len({part.layout for part in words}) > 1:
        return torch.cat(list(map(as_bytes, parts)), 1)
    return replace(words[0], values=torch.cat([part.values for part in words], words[0].outputs_axis))


def unpack_rows(words: Tensor, bits: int, rows: Span) -> Tensor:
    """Unpacks GPTQ's layout, in which a word holds consecutive rows of one column, the first in its lowest bits."""
    if bits not in (4, 8):
        return _unpack_bit_stream(words, bits, rows)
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


def _unpack_bit_stream(words: Tensor, bits: int, rows: Span) -> Tensor:
    """`unpack_rows` for any width. Codes follow each other without gaps, so one may lie across two words."""
    word_bits = 8 * words.element_size()
    needed, wanted = _in_words(rows, word_bits)  # So many codes fill exactly `bits` words.
    runs = needed.stop - needed.start
    stored = words[needed.start * bits : needed.stop * bits].numpy().view(f"u{words.element_size()}")
    packed = np.zeros((runs, bits, words.shape[1]), stored.dtype)
    packed.reshape(runs * bits, -1)[: len(stored)] = stored
    codes = np.empty((runs, word_bits, words.shape[1]), np.uint8)
    for place in range(word_bits):
        word, shift = divmod(place * bits, word_bits)
        field = packed[:, word] >> shift
        if shift + bits > word_bits:
            field |= packed[:, word + 1] << (word_bits - shift)
        codes[:, place] = field & (2**bits - 1)
    return torch.from_numpy(codes).flatten(0, 1)[wanted]


def unpack_interleaved_columns(words: Tensor, columns: Span) -> Tensor:
    """Unpacks AWQ's layout, in which a word's nibbles hold columns 0 2 4 6 1 3 5 7, from the lowest up."""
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


def unpack_planes(blocks: NDArray[np.uint8], count: int, planes: Sequence[BitPlane]) -> NDArray[np.uint8]:
    """Unpacks the `count` codes of each block, whose bytes lie along the last axis."""
    shape, low_bits = blocks.shape[:-1], 0
    codes = np.zeros((*shape, count), np.uint8)
    for offset, bits, run in planes:
        per_byte, word = 8 // bits, np.dtype(f"u{min(run, 8)}")  # Up to eight bytes are shifted as one word.
        packed = np.ascontiguousarray(blocks[..., offset : offset + count // per_byte]).view(word)
        target = codes.view(word).reshape(-1, per_byte, run // word.itemsize)
        mask = word.type(int.from_bytes(bytes([2**bits - 1]) * word.itemsize))
        for place in range(per_byte):
            field = (packed >> word.type(place * bits) & mask) << word.type(low_bits)
            target[:, place] |= field.reshape(len(target), -1)
        low_bits += bits
    return codes


def _unpack_blocks(codes: BlockCodes) -> Tensor:
    unpacked, done = np.empty(codes.shape[::-1], np.uint8), 0
    for piece in filter(len, codes.pieces):
        for block in _blocks(piece.flatten(1)):
            rows = unpack_planes(piece[block].numpy(), codes.block_size, codes.planes).reshape(-1, len(codes))
            np.bitwise_xor(rows, 128 * codes.is_signed, out=unpacked[done : done + len(rows)])
            done += len(rows)
    return torch.from_numpy(unpacked).T


def pack_nibbles(codes: Tensor, order: Sequence[int] = range(8)) -> Tensor:
    """Packs each row's 4-bit codes in int32 words. `order` says which of eight each nibble holds, lowest first."""
    nibbles = codes.reshape(len(codes), -1, 8)[:, :, list(order)]
    return (nibbles[:, :, ::2] | nibbles[:, :, 1::2] << 4).flatten().view(torch.int32).view(len(codes), -1)


def _in_words(codes: Span, per_word: int) -> tuple[slice, slice]:
    """The words that hold some codes, and where the codes lie once just those words are unpacked."""
    start, stop = codes
    skipped = start // per_word * per_word
    return slice(start // per_word, -(-stop // per_word)), slice(start - skipped, stop - skipped)


def _blocks(words: Tensor) -> Iterator[slice]:
    step = max(1, BLOCK_BYTES // (words.shape[1] * words.element_size()))
    return (slice(start, start + step) for start in range(0, len(words), step))
