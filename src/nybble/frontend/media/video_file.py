"""Reads a video file with PyAV (FFmpeg): its frames' times from the packets alone, and their pixels on demand."""

import io
import struct
from bisect import bisect_left
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import accumulate, pairwise
from typing import NamedTuple, cast

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.reformatter import VideoReformatter
from PIL import Image
from PIL.Image import Transpose

from nybble.core.errors import MediaError
from nybble.frontend.media.file_checks import CUT_SHORT, fragmented_mp4_seconds, video_is_cut_short
from nybble.frontend.media.jobs import MediaHeader, MediaJob
from nybble.frontend.media.pixels import MOST_PIXELS, Scaling, check_size, oriented_size, scaled, tone_mapped

MOST_FRAMES = 500_000
ASSUMED_FRAME_RATE = 25
_SLACK_SECONDS = 0.25  # A declared duration may count an encoder's delay, or be rounded.
FORMATS = "MP4, MOV, Matroska, WebM, AVI, MPEG-TS or GIF"
# Other formats, such as playlists, name files and URLs for FFmpeg to open.
CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts", "protocol_whitelist": "none"}
DECODER_OPTIONS = {"threads": "1", "max_pixels": str(MOST_PIXELS)}
# By the signs of a, b, c and d in the display matrix, which moves (x, y) to (ax + cy, bx + dy).
_DISPLAY_MATRICES = {
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
    (0, -1, 1, 0): Transpose.ROTATE_90,
}
UNDECODABLE = (
    f"has frames that are damaged, or larger than the limit of {MOST_PIXELS:,} pixels. Encode it again as H.264."
)


class _PacketTiming(NamedTuple):
    """A packet's presentation and decoding timestamps and its duration, in ticks of its stream's time base."""

    pts: int | None
    dts: int | None
    duration: int


def read(job: MediaJob) -> Iterator[MediaHeader | bytes]:
    """Yields a job's results."""
    if job.scaling is None:
        _check_whole(job.data)
        yield VideoFile(job.data).header
    else:
        yield from (image.tobytes() for image in VideoFile(job.data).decode(job.indices, job.scaling))


def _check_whole(data: bytes) -> None:
    with _open(data) as (container, stream):
        demuxer = container.format.name
        if (
            video_is_cut_short(data, demuxer)
            or (demuxer.startswith("mov") and _lacks_declared_samples(data, container, stream))
            or (demuxer == "mpegts" and _ends_in_a_frame(container, stream))
        ):
            raise MediaError(CUT_SHORT)


class VideoFile:
    """A file's bytes and its frames' times. It opens the bytes anew for each pass."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        with _open(data) as (container, stream):
            check_size((stream.codec_context.width or 1, stream.codec_context.height or 1))
            # An edit list may hide packets, though later frames refer to them.
            shown = (packet for packet in _packets(container, stream) if not packet.is_discard)
            timings = [_PacketTiming(packet.pts, packet.dts, max(packet.duration or 0, 0)) for packet in shown]
            # AVI stores no presentation times, and FFmpeg's guesses are wrong for B-frames.
            stamps = None if container.format.name == "avi" else _presentation_stamps(timings)
            tick = float(stream.time_base or 1)  # In seconds.
            usual_duration = 1 / float(stream.guessed_rate or ASSUMED_FRAME_RATE) / tick
            pixel_aspect = stream.sample_aspect_ratio or 1
        with closing(_decode_all(data)) as decoded:
            first = next(decoded, None)
        if not timings:
            raise MediaError("has no frames. Send the whole file.")
        if first is None:
            raise MediaError(UNDECODABLE)
        self._stored_size = (max(1, round(first.width * pixel_aspect)), first.height)
        check_size(self._stored_size)
        self._orientation = _display_orientation(first)

        # A recording that was cut may start with frames that refer to lost ones, and so are never shown.
        self._stamps = stamps[stamps.index(first.pts) :] if stamps and first.pts in stamps else None
        ticks = self._stamps or _inferred_stamps(timings, usual_duration)
        last = next(timing for timing in timings if timing.pts == ticks[-1]) if self._stamps else timings[-1]
        times = [(stamp - ticks[0]) * tick for stamp in ticks]
        duration = times[-1] + (last.duration or usual_duration) * tick
        self.header = MediaHeader(oriented_size(self._stored_size, self._orientation), times, duration)

    def decode(self, indices: Sequence[int], scaling: Scaling) -> Iterator[Image.Image]:
        converter = VideoReformatter()
        with closing(self._frames_in_order()) as frames:
            numbered = enumerate(frames)
            for wanted in indices:
                frame = next((frame for index, frame in numbered if index == wanted), None)
                if frame is None:
                    raise MediaError(UNDECODABLE)
                image = scaled(self._image(frame, converter), self._orientation, scaling)
                yield tone_mapped(image, frame.color_trc, frame.color_primaries)

    def _frames_in_order(self) -> Generator[av.VideoFrame, None, None]:
        """Yields a frame for each of the header's `times`. Where a packet gives none, the one before is repeated."""
        count, previous = 0, None
        with closing(_decode_all(self._data)) as frames:
            for frame in frames:
                index = bisect_left(self._stamps, frame.pts) if self._stamps and frame.pts is not None else count
                while count <= index:
                    yield frame if count == index or previous is None else previous
                    count += 1
                previous = frame
        if previous is not None:
            yield previous  # The last packet may be one of those.

    def _image(self, frame: av.VideoFrame, converter: VideoReformatter) -> Image.Image:
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        try:
            converted = converter.reformat(
                frame, *self._stored_size, "rgba" if has_alpha else "rgb24", interpolation="BICUBIC", threads=1
            )
        except MemoryError:
            raise
        except av.FFmpegError:
            raise MediaError("has a pixel format that is not supported. Encode it again as H.264.") from None
        return Image.fromarray(converted.to_ndarray())


@contextmanager
def _open(data: bytes) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    if not data:
        raise MediaError(f"is empty. Send an {FORMATS} video.")
    try:
        container = av.open(io.BytesIO(data), "r", options=DECODER_OPTIONS, container_options=CONTAINER_OPTIONS)
    except (av.FFmpegError, OSError, ValueError):
        raise MediaError(f"is not a whole {FORMATS} video. Send all of the file, or convert it to MP4.") from None
    with container:
        stream = _main_stream(container)
        for other in container.streams:
            if other is not stream:
                other.discard = Discard.all
        try:
            yield container, stream
        except (MediaError, MemoryError):
            raise
        except (av.FFmpegError, OSError, ValueError):  # The last two are BytesIO's, for a seek to nowhere.
            raise MediaError(UNDECODABLE) from None


def _lacks_declared_samples(data: bytes, container: InputContainer, stream: av.VideoStream) -> bool:
    """Whether an MP4 ends before the samples that its index lists, or before the time that its header declares."""
    seconds = max(
        float((max(each.start_time or 0, 0) + (each.duration or 0)) * (each.time_base or 0))
        for each in container.streams
    )
    is_early = 0 < seconds < fragmented_mp4_seconds(data) - _SLACK_SECONDS
    return is_early or any(each.pos + each.size > len(data) for each in stream.index_entries)


def _ends_in_a_frame(container: InputContainer, stream: av.VideoStream) -> bool:
    """Whether the last frame of a transport stream is incomplete. It has no declared length, so it is decoded."""
    group: list[bytes] = []  # From the last key frame on.
    for packet in _packets(container, stream):
        if packet.is_keyframe:
            group.clear()
        group.append(bytes(packet))

    def last_frame(filler: bytes) -> bytes | None:
        """Decodes the last frame, with `filler` after its bytes. None if the decoder finds it damaged."""
        decoder = cast(av.VideoCodecContext, av.CodecContext.create(stream.codec_context.name, "r"))
        decoder.options, decoder.thread_count = dict(DECODER_OPTIONS), 1
        decoder.extradata = stream.codec_context.extradata
        for earlier in group[:-1]:
            with suppress(av.InvalidDataError):
                decoder.decode(av.Packet(earlier))
        last = av.Packet(group[-1] + filler)
        last.pts = 0  # The others have none.
        try:
            found = [frame for frame in decoder.decode(last) + decoder.decode(None) if frame.pts == 0]
        except av.InvalidDataError:
            return None
        if any(frame.is_corrupt for frame in found):
            return None
        return b"".join(frame.to_ndarray(format="rgb24").tobytes() for frame in found)

    if not group:
        return False
    image = last_frame(b"")
    # HEVC's decoder makes up what is missing. Only if nothing is, do bytes after the end leave the frame as it was.
    return image is None or (stream.codec_context.name == "hevc" and last_frame(bytes(range(37, 250))) != image)


def _main_stream(container: InputContainer) -> av.VideoStream:
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise MediaError("has no video track. Send a file with video frames, not only sound or cover art.")
    # A track of one frame is a still, as at the start of a HEIF sequence.
    stream = max(streams, key=lambda stream: (stream.frames != 1, bool(stream.disposition & Disposition.default)))
    if stream.codec_context is None:
        raise MediaError("has a codec that is not supported. Encode it again as H.264.")
    stream.codec_context.options = dict(DECODER_OPTIONS)
    stream.codec_context.thread_count = 1
    return stream


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator["av.Packet[av.VideoStream]"]:
    """Yields a stream's packets from the first key frame on, as nothing before it can be decoded."""
    last = None
    for count, packet in enumerate(container.demux(stream)):
        if count > MOST_FRAMES:  # PyAV ends with an empty packet.
            raise MediaError(f"has more than {MOST_FRAMES:,} frames, which is the limit. Send a shorter video.")
        if packet.size and (packet.is_keyframe or last is not None):
            last = packet
            yield packet
    # In a transport stream, that flag only says that a packet's counter was out of order.
    if last is not None and last.is_corrupt and container.format.name != "mpegts":
        raise MediaError(CUT_SHORT)


def _presentation_stamps(timings: list[_PacketTiming]) -> list[int] | None:
    """The frames' sorted timestamps. None if one lacks its own, or the clock restarts, as in joined recordings."""
    stamps = sorted({timing.pts for timing in timings if timing.pts is not None})
    clock = [timing.dts for timing in timings if timing.dts is not None]
    return stamps if len(stamps) == len(timings) and clock == sorted(clock) else None


def _inferred_stamps(timings: list[_PacketTiming], usual_duration: float) -> list[float]:
    """Makes up timestamps, taking frames to be shown at the pace at which they are decoded."""

    def step(this: _PacketTiming, following: _PacketTiming) -> float:
        if this.dts is not None and following.dts is not None and following.dts > this.dts:
            return following.dts - this.dts
        return this.duration or usual_duration

    return list(accumulate((step(*pair) for pair in pairwise(timings)), initial=0.0))


def _decode_all(data: bytes) -> Generator[av.VideoFrame, None, None]:
    with _open(data) as (container, stream):
        for packet in _packets(container, stream):
            yield from stream.decode(packet)
        yield from stream.decode(None)  # The frames that the decoder held back to reorder them.


def _display_orientation(frame: av.VideoFrame) -> Transpose | None:
    """The transposition that the display matrix asks for. PyAV's `rotation` leaves mirroring out."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    a, b, c, d = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)  # The nearest right angle.
    a, b, c, d = ((value > 0) - (value < 0) for value in (a, b, c, d))
    return _DISPLAY_MATRICES.get((a, b, c, d))
