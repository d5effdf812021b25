"""What the formats of byte-pair encoding (BPE) have in common, in the terms of the tokenizers library."""

from collections.abc import Iterable, Mapping

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers

# Byte-level BPE writes a printable byte as itself, and the others, in order, as the letters from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
BYTE_LETTERS = "".join(chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256))
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # As SentencePiece writes it.
_LONGEST_MERGED = 1024  # In characters. Real tokens are far shorter, and finding a token's merges is quadratic.


def set_byte_level(tokenizer: Tokenizer, patterns: Iterable[str]) -> None:
    """Makes the tokenizer split a text into words by each pattern in turn, and work on the bytes of each word."""
    words = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*words, letters]), decoders.ByteLevel()


def sentencepiece_decoder(*, has_prefix: bool) -> decoders.Decoder:
    """`has_prefix` says that encoding puts a space before the text, which decoding then drops."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)


def merges_by_cost(costs: Mapping[str, float]) -> list[tuple[str, str]]:
    """Returns merges that join whichever neighbours make the cheapest token, as tiktoken and SentencePiece do.

    Of equal costs, which Llama's runs of spaces have, those libraries take the leftmost. Merges cannot say that, but
    taking the longest comes to the same, since a run then grows from its left end.
    """
    tokens = sorted((token for token in costs if len(token) <= _LONGEST_MERGED), key=len, reverse=True)
    return [
        (left, right)
        for token in sorted(tokens, key=costs.__getitem__)
        for cut in range(len(token) - 1, 0, -1)
        if (left := token[:cut]) in costs and (right := token[cut:]) in costs
    ]
