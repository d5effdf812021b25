"""What every layout gives: placeholder text, token grids, and a way to make their pixels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from PIL.Image import Image

from nybble.core.errors import MediaError
from nybble.frontend.media.pixels import Scaling
from nybble.frontend.media.reader import LazyImage

LARGEST_RATIO = 200


@dataclass(frozen=True)
class TokenGrid:
    """The tokens of one `MultiModalItem`: an image, a tile or a pair of frames."""

    rows: int
    columns: int
    time: int | None = None  # For a video's later frames: how many positions after its start they come.

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class PromptReplacement:
    """What takes the place of one attachment's placeholder in the prompt, and how to make its pixels."""

    text: str  # With one placeholder for each grid.
    grids: Sequence[TokenGrid]
    render: Callable[[], Iterator[Sequence[Image]]]  # Yields each grid's frames, at their final size.
    replaces: tuple[str, str] = ("", "")  # What the template puts around a placeholder, if `text` brings its own.


def check_ratio(size: tuple[int, int]) -> None:
    if max(size) > LARGEST_RATIO * min(size):
        raise MediaError(
            f"is {size[0]} by {size[1]} pixels, and the ratio of the sides may be at most {LARGEST_RATIO}. "
            "Crop it, or pad it."
        )


def one_grid(image: LazyImage, grid: TokenGrid, side: int, resample: int, text: str) -> PromptReplacement:
    """A whole image, stretched to a grid whose tokens are squares of `side` pixels."""

    def render() -> Iterator[Sequence[Image]]:
        yield [image.decode(Scaling((grid.columns * side, grid.rows * side), resample))]

    return PromptReplacement(text, [grid], render)
