"""Finds out whether a Matroska or WebM file is whole. FFmpeg takes its early end for its proper end."""

SIGNATURE = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_MOST_ELEMENTS = 2_000_000  # Bounds the work. A file with more has too many frames anyway.


def is_cut_short(data: bytes) -> bool:
    """Whether it ends inside an element. A live recording gives no size for the whole, but does for each block."""
    if not data.startswith(SIGNATURE):
        return False
    at = 0
    for _ in range(_MOST_ELEMENTS):
        if at >= len(data) or not data[at]:  # No element starts with a zero, but padding does.
            break
        size_at = at + _width(data[at])
        if size_at >= len(data):
            return True
        name, width = data[at:size_at], _width(data[size_at])
        at, unknown = size_at + width, 2 ** (7 * width) - 1
        if (size := int.from_bytes(data[size_at:at]) & unknown) != unknown:  # Otherwise its children come next.
            at += size
            if name == _SEGMENT:
                break
    return at > len(data)


def _width(first_byte: int) -> int:
    """A number has a byte for each of its leading zero bits, and one more."""
    return 9 - first_byte.bit_length()
