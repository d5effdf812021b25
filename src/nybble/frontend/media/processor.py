"""The multimodal processor: expands a prompt's placeholders into tokens, M-RoPE positions and `MultiModalItem`s."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any

from nybble.core.errors import RequestError, StartupError
from nybble.core.multimodal import (
    USUAL_FPS,
    AnyProcessing,
    AreaProcessing,
    BudgetProcessing,
    EdgeProcessing,
    MediaKind,
    MultiModalItem,
    SquareProcessing,
    TileProcessing,
)
from nybble.core.plan import Limits, VisionSpec
from nybble.core.settings import Settings
from nybble.frontend.media.connector import MediaConnector
from nybble.frontend.media.layouts.base import PromptReplacement, TokenGrid, check_ratio
from nybble.frontend.media.layouts.gemma import gemma3_squares, gemma4_image, gemma4_video
from nybble.frontend.media.layouts.pixtral import pixtral_rows
from nybble.frontend.media.layouts.qwen import mrope_positions, qwen_image, qwen_video
from nybble.frontend.media.layouts.smolvlm import smolvlm_tiles
from nybble.frontend.media.parts import Attachment, MultiModalPrompt
from nybble.frontend.media.reader import MediaReader
from nybble.frontend.tokenizer import TokenizedPrompt, Tokenizer

MOST_ATTACHMENT_TOKENS = 16384  # Bounds the pixels of one video, where the context would allow gigabytes.
_FEWEST_SHARED_TOKENS = 64
_LOW_DETAIL_PIXELS = 512 * 512
_ROOM_FOR_A_REPLY = 256
# Each layout, by the type of its options.
_IMAGE_LAYOUTS: Mapping[type, Callable[..., PromptReplacement]] = {
    AreaProcessing: qwen_image,
    TileProcessing: smolvlm_tiles,
    SquareProcessing: gemma3_squares,
    BudgetProcessing: gemma4_image,
    EdgeProcessing: pixtral_rows,
}
_VIDEO_LAYOUTS: Mapping[type, Callable[..., PromptReplacement]] = {
    AreaProcessing: qwen_video,
    BudgetProcessing: gemma4_video,
}


@dataclass(frozen=True)
class _Opened:
    """An attachment whose header has been read."""

    attachment: Attachment
    processing: AnyProcessing
    lay_out: Callable[[int], PromptReplacement]  # Takes a limit on tokens, and keeps to it if it can.


class MultiModalProcessor:
    """Turns a `MultiModalPrompt` into tokens for one model. Pixels are decoded only for a valid prompt."""

    def __init__(
        self, spec: VisionSpec, limits: Limits, settings: Settings, tokenizer: Tokenizer, connector: MediaConnector
    ) -> None:
        self._spec, self._limits, self._settings = spec, limits, settings
        self._tokenizer, self._connector = tokenizer, connector
        self.placeholders: dict[MediaKind, str] = {}
        self._as_text: dict[int, list[int]] = {}  # For each placeholder, ordinary tokens that spell the same.
        for kind, token_id in spec.placeholders.items():
            self.placeholders[kind] = text = tokenizer.decode([token_id])
            if self._encode(text) != [token_id]:
                raise _missing_token(token_id, f"each {kind}")
            self._as_text[token_id] = self._encode(text[:1]) + self._encode(text[1:])
        self._row_break = self._encode(spec.row_break) if spec.row_break else []
        if len(self._row_break) > 1:
            raise _missing_token(spec.row_break, "the rows of an image")

    def expand(
        self, prompt: MultiModalPrompt, options: Mapping[str, Any], add_special_tokens: bool, field: str
    ) -> TokenizedPrompt:
        """Tokenizes a prompt, and scales its attachments down together if they overflow the context.

        Their limit falls by halves, so that an image keeps its size, and its cache, as a conversation grows a little.
        """
        reader = MediaReader(self._connector)
        opened = [self._open(attachment, options, reader) for attachment in prompt.attachments]
        context = self._limits.context_length
        room = context - min(context // 8, _ROOM_FOR_A_REPLY)
        limit = max(1, min(self._limits.attachment_tokens, MOST_ATTACHMENT_TOKENS))
        while True:
            layouts = [self._lay_out(each, limit) for each in opened]
            is_last = not opened or limit // 2 < _FEWEST_SHARED_TOKENS
            mm_item_tokens = sum(grid.tokens for layout in layouts for grid in layout.grids)
            if is_last or mm_item_tokens <= room:
                expansion = self._assemble(prompt.texts, opened, layouts, add_special_tokens, field)
                is_hopeless = len(expansion.token_ids) - mm_item_tokens > 2 * room  # The text alone is far too long.
                if is_last or is_hopeless or len(expansion.token_ids) <= room:
                    self._check_sizes(opened, layouts)
                    return expansion
            limit //= 2

    def check_counts(self, attachments: Sequence[Attachment]) -> None:
        """Refuses a kind of attachment that the model does not take, and more than --limit-mm-per-prompt."""
        counts: Counter[MediaKind] = Counter()
        for attachment in attachments:
            kind = attachment.kind
            counts[kind] += 1
            if kind not in self.placeholders:
                raise attachment.error(f"is a {kind}, which this model does not take. Send some frames as images.")
            if counts[kind] > (most := self._settings.media_limit(kind)):
                raise attachment.error(
                    f"is one {kind} too many: at most {most} may be in one prompt (--limit-mm-per-prompt)."
                )

    def _check_sizes(self, opened: list[_Opened], layouts: list[PromptReplacement]) -> None:
        for each, layout in zip(opened, layouts, strict=True):
            if objection := self._limits.objection_to_image(max(grid.tokens for grid in layout.grids)):
                raise each.attachment.error(objection)

    def _open(self, attachment: Attachment, options: Mapping[str, Any], reader: MediaReader) -> _Opened:
        spec, placeholder = self._spec, self.placeholders[attachment.kind]
        try:
            processing = spec.processing[attachment.kind].patched(options)
        except ValueError as error:
            raise RequestError(f"Invalid `mm_processor_kwargs`: {error}.", "mm_processor_kwargs") from None
        try:
            processing = processing.patched(attachment.options)
        except ValueError as error:
            raise attachment.error(f"has an invalid option: {error}.") from None
        largest = self._limits.mm_item_tokens
        with attachment.named_in_errors():
            if attachment.kind == "video" and isinstance(processing, AreaProcessing | BudgetProcessing):
                video = reader.video(attachment.source, processing.fps or USUAL_FPS)
                check_ratio(video.size)
                lay_out = partial(_VIDEO_LAYOUTS[type(processing)], video, processing, spec, placeholder)
                return _Opened(attachment, processing, partial(lay_out, frame_limit=largest))
            image = reader.image(attachment.source)
            check_ratio(image.size)
        lay_out = partial(_IMAGE_LAYOUTS[type(processing)], image, processing, spec, placeholder)
        if spec.tile_side:  # The image may be several items.
            return _Opened(attachment, processing, lay_out)
        return _Opened(attachment, processing, lambda limit: lay_out(min(limit, largest)))

    def _lay_out(self, opened: _Opened, limit: int) -> PromptReplacement:
        if opened.attachment.low_detail:
            limit = min(limit, _LOW_DETAIL_PIXELS // self._spec.token_side**2)
        with opened.attachment.named_in_errors():
            return opened.lay_out(limit)

    def _assemble(
        self,
        texts: Sequence[str],
        opened: list[_Opened],
        layouts: list[PromptReplacement],
        add_special_tokens: bool,
        field: str,
    ) -> TokenizedPrompt:
        """Tokenizes the whole text with one placeholder for each grid, and then repeats each to fill its grid."""
        pieces = [texts[0]]
        meanings: list[TokenGrid | None] = self._written_in(texts[0])  # For each placeholder in the text.
        for layout, text in zip(layouts, texts[1:], strict=True):
            before, after = layout.replaces
            if pieces[-1].endswith(before) and text.startswith(after):
                pieces[-1], text = pieces[-1].removesuffix(before), text.removeprefix(after)
            pieces += layout.text, text
            meanings += [*layout.grids, *self._written_in(text)]
        text = "".join(pieces)
        encoded = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, field=field)
        if sum(token in self._as_text for token in encoded) != len(meanings):
            raise RequestError(f"`{field}` has text that runs into a placeholder. Put a space between them.", field)

        token_ids: list[int] = []
        placed: list[tuple[int, TokenGrid]] = []
        meaning, borders, feature_token = iter(meanings), self._spec.borders or (), self._spec.feature_token
        for token in encoded:
            if token not in self._as_text:
                token_ids.append(token)
            elif grid := next(meaning):
                token_ids += borders[:1]
                placed.append((len(token_ids), grid))
                row = [token if feature_token is None else feature_token] * grid.columns
                token_ids += [*(row + self._row_break) * (grid.rows - 1), *row, *borders[1:]]
            else:
                token_ids += self._as_text[token]
        positions = mrope_positions(len(token_ids), placed) if placed and self._spec.has_mrope else b""
        size = sum(map(self._pixel_bytes, opened, layouts))
        render = partial(_render, opened, layouts, placed, has_row_breaks=bool(self._row_break))
        return TokenizedPrompt(token_ids, text, positions, lambda: list(render()), size)

    def _pixel_bytes(self, opened: _Opened, layout: PromptReplacement) -> int:
        frames = self._spec.token_frames if opened.attachment.kind == "video" else 1
        return 3 * frames * self._spec.token_side**2 * sum(grid.tokens for grid in layout.grids)

    def _written_in(self, text: str) -> list[TokenGrid | None]:
        """A None for each placeholder that the text itself spells. Those stay text."""
        return [None] * sum(map(text.count, self.placeholders.values()))

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, field="prompt")


def _missing_token(token: int | str, marked: str) -> StartupError:
    return StartupError(
        f"The tokenizer has no token {token}, which marks {marked} for this model. "
        "Name the model's own with --tokenizer, or pass --language-model-only."
    )


def _render(
    opened: list[_Opened], layouts: list[PromptReplacement], placed: list[tuple[int, TokenGrid]], has_row_breaks: bool
) -> Iterator[MultiModalItem]:
    """Decodes the pixels of each grid, and hashes them for the prefix cache and the encoder cache."""
    places = iter(placed)
    for each, layout in zip(opened, layouts, strict=True):
        mean, deviation = each.processing.normalization()
        with each.attachment.named_in_errors():
            for frames in layout.render():
                start, grid = next(places)
                shape = len(frames), frames[0].height, frames[0].width
                pixels = b"".join(frame.tobytes() for frame in frames)
                key = sha256(repr((shape, mean, deviation)).encode())
                key.update(pixels)
                yield MultiModalItem(
                    key=key.digest(),
                    shape=shape,
                    pixels=pixels,
                    mean=mean,
                    deviation=deviation,
                    start=start,
                    stop=start + grid.tokens + has_row_breaks * (grid.rows - 1),
                    row_tokens=has_row_breaks * grid.columns,
                )
