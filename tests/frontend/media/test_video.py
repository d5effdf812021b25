import io
import re
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from PIL import Image

from nybble.core.errors import MediaError
from nybble.frontend.media import reader
from nybble.frontend.media import video_file as ffmpeg
from nybble.frontend.media.pixels import Scaling
from nybble.frontend.media.reader import open_image, video_of_frames
from tests.support.media import (
    CORNERS,
    POOL,
    RED,
    WHITE,
    corner_image,
    has_corners,
    heic_file,
    image_file,
    loopback_server,
    number_of,
    numbered_frames,
    reply,
    video_file,
)

B_FRAMES = {"x264-params": "bframes=2:b-adapt=0:keyint=6:scenecut=0:open-gop=1:qp=10"}
KINDS = [
    ("mp4", "libx264", B_FRAMES),
    ("mov", "libx264", B_FRAMES),
    ("matroska", "libx264", B_FRAMES),
    ("mpegts", "libx264", B_FRAMES),
    ("avi", "libx264", B_FRAMES),
    ("avi", "mpeg4", {"bf": "2", "qmin": "1", "qmax": "1"}),
    ("mpegts", "mpeg2video", {"bf": "2", "qmin": "1", "qmax": "1"}),
    ("webm", "libvpx-vp9", {}),
]


def open_video(data):
    return reader.open_video(data, 2, POOL)


def decode(clip, indices):
    return list(clip.decode(indices, Scaling(clip.size)))


def numbers(clip, indices=None):
    return [number_of(image) for image in decode(clip, indices or range(len(clip.times)))]


def tenths(count):
    return pytest.approx([index / 10 for index in range(count)])


def noise(count):
    return [Image.fromarray(frame) for frame in np.random.default_rng(0).integers(0, 256, (count, 32, 64, 3), np.uint8)]


@pytest.mark.parametrize(("format", "codec", "options"), KINDS)
def test_frames_come_in_the_order_shown(format, codec, options):
    clip = open_video(video_file(numbered_frames(20), format, codec, options=options))
    assert (clip.size, clip.times, clip.duration) == ((64, 32), tenths(20), pytest.approx(2))
    for indices in (list(range(20)), [0], [19], [5, 6, 17], [11, 12]):
        assert numbers(clip, indices) == indices
    assert decode(clip, []) == []


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
def test_a_variable_rate_and_a_late_start(format):
    clip = open_video(video_file(numbered_frames(6), format, stamps=[50, 51, 55, 56, 70, 71], options=B_FRAMES))
    assert clip.times == pytest.approx([0, 0.1, 0.5, 0.6, 2, 2.1])
    assert numbers(clip) == list(range(6))


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_tags_need_not_be_utf8(format):
    def name(stream):
        stream.metadata["title"] = stream.container.metadata["title"] = "cafe"

    data = video_file(numbered_frames(3), format, setup=name)
    assert data.count(b"cafe") == 2
    assert numbers(open_video(data.replace(b"cafe", "café".encode("latin-1")))) == [0, 1, 2]


def test_frames_that_an_avi_dropped_leave_a_gap():
    clip = open_video(video_file(numbered_frames(3), "avi", "mpeg4", stamps=[0, 1, 5]))
    assert (clip.times, numbers(clip)) == (pytest.approx([0, 0.1, 0.5]), [0, 1, 2])


def test_an_edit_list_hides_frames():
    clip = open_video(video_file(numbered_frames(12), stamps=range(-4, 8), options=B_FRAMES))
    assert (clip.times, numbers(clip)) == (tenths(8), list(range(4, 12)))


def test_joined_recordings_whose_clock_and_size_change():
    frames = numbered_frames(6) + numbered_frames(12, (128, 96))[6:]
    clip = open_video(video_file(frames[:6], "mpegts") + video_file(frames[6:], "mpegts"))
    assert (clip.times, numbers(clip)) == (tenths(12), list(range(12)))
    assert {image.size for image in decode(clip, [0, 11])} == {clip.size}


def test_a_recording_that_starts_between_key_frames():
    data = video_file(numbered_frames(20), "mpegts", options=B_FRAMES)
    with av.open(io.BytesIO(data)) as container:
        third_packet = list(container.demux())[2].pos
    assert numbers(open_video(data[third_packet:])) == list(range(6, 20))


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_has_all_its_frames_and_their_delays(format):
    first, *others = numbered_frames(3)
    data = image_file(first, format, save_all=True, append_images=others, duration=[100, 500, 200])
    clip = open_video(data)
    assert (clip.times, clip.duration, numbers(clip)) == (pytest.approx([0, 0.1, 0.6]), pytest.approx(0.8), [0, 1, 2])
    for end in range(len(data) - 30, len(data) // 2, -7):
        with pytest.raises(MediaError, match="cut short"):
            numbers(open_video(data[:end]))


def test_the_pages_of_a_tiff_are_frames():
    first, *others = numbered_frames(3)
    clip = open_video(image_file(first, "TIFF", save_all=True, append_images=others))
    assert (clip.times, numbers(clip)) == ([0, 0.5, 1], [0, 1, 2])


def test_a_photo_in_tiles_is_one_whole_frame():
    clip = open_video(heic_file(corner_image((256, 128)), tile_size=64))
    assert (clip.size, clip.times) == ((256, 128), [0]) and has_corners(decode(clip, [0])[0])


def test_a_gif_has_a_white_background():
    cut_out = corner_image(colours=[(*RED, 255), *[(0, 0, 0, 0)] * 3])
    assert has_corners(decode(open_video(image_file(cut_out, "GIF")), [0])[0], [RED, WHITE, WHITE, WHITE])


@pytest.mark.parametrize(
    ("anticlockwise", "mirrored", "order"),
    [(0, False, "0123"), (90, False, "1302"), (180, False, "3210"), (-90, False, "2031"), (0, True, "1032")],
)
def test_rotation(anticlockwise, mirrored, order):
    clip = open_video(
        video_file([corner_image()], setup=lambda s: s.set_display_rotation(anticlockwise, hflip=mirrored))
    )
    (image,) = decode(clip, [0])
    assert image.size == clip.size == ((32, 64) if anticlockwise % 180 else (64, 32))
    assert has_corners(image, [CORNERS[int(corner)] for corner in order])


def test_wide_pixels_are_stretched_before_they_are_turned():
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(90)

    clip = open_video(video_file([corner_image()], setup=setup))
    assert decode(clip, [0])[0].size == clip.size == (32, 96)


def test_the_colour_matrix_of_hd_video_is_honoured():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", 10, {"colorspace": "bt709"}, width=64, height=32, pix_fmt="yuv444p")
        red = np.tile(np.array([63, 102, 240], np.uint8)[:, None, None], (1, 32, 64))  # From BT.709's colour bars.
        container.mux(stream.encode(av.VideoFrame.from_ndarray(red, "yuv444p")) + stream.encode())
    assert has_corners(decode(open_video(file.getvalue()), [0])[0], [RED] * 4, within=4)


@pytest.mark.parametrize(
    ("transfer", "signals"), [("smpte2084", [0, 0.38, 0.58, 0.75]), ("arib-std-b67", [0, 0.38, 0.75, 1])]
)
def test_hdr_video_is_tone_mapped(transfer, signals):
    """The signals are BT.2408's for black, an 18% grey GPU, white paper and a highlight."""
    greys = corner_image(colours=[(round(255 * signal),) * 3 for signal in signals])
    options = {"x264-params": f"qp=1:transfer={transfer}:colorprim=bt2020"}
    [image] = decode(open_video(video_file([greys], options=options)), [0])
    assert has_corners(image, [(level,) * 3 for level in (0, 100, 225, 249)], within=10)


@pytest.mark.parametrize("with_cover", [False, True])
def test_sound_is_no_video(with_cover):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        sound = container.add_stream("aac", 8000, layout="mono")
        if with_cover:
            cover = container.add_stream("png", width=64, height=32, pix_fmt="rgb24")
            cover.disposition = Disposition.attached_pic.value
            container.mux(cover.encode(av.VideoFrame.from_image(corner_image())) + cover.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(sound.encode(silence) + sound.encode())
    with pytest.raises(MediaError, match="no video track"):
        open_video(file.getvalue())


def packet_places(data):
    with av.open(io.BytesIO(data)) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def assert_cut_short(data, ends):
    assert len(open_video(data).times) == 6
    for end in ends:
        with pytest.raises(MediaError, match="whole"):
            open_video(data[:end])


@pytest.mark.parametrize("format", ["mp4", "mov", "matroska", "avi"])
def test_a_truncated_file_wherever_it_is_cut(format, tmp_path):
    data = video_file(noise(6), format)
    if format == "mov":  # With its index first, as for the web.
        with (
            av.open(io.BytesIO(data)) as old,
            av.open(path := tmp_path / "a.mov", "w", options={"movflags": "faststart"}) as new,
        ):
            stream = new.add_stream_from_template(old.streams.video[0])
            for packet in list(old.demux())[:-1]:
                packet.stream = stream
                new.mux(packet)
        data = re.sub(b"(?s)....mdat", b"\0\0\0\0mdat", path.read_bytes())  # As long as the file is.
    assert len(open_video(data + b"A camera's own notes").times) == 6
    assert_cut_short(data, [start + part for start, size in packet_places(data)[:-1] for part in (0, size // 2, size)])


@pytest.mark.parametrize("format", ["matroska", "avi"])
def test_a_download_that_left_zeros_for_the_rest(format):
    data = video_file(noise(6), format)
    with pytest.raises(MediaError, match="cut short"):
        open_video(data[: packet_places(data)[3][0]].ljust(len(data), b"\0"))


def test_an_avi_that_was_written_to_a_pipe():
    data = re.sub(b"(?s)(RIFF|LIST)....(AVI |movi)", b"\\1\xff\xff\xff\xff\\2", video_file(noise(6), "avi"))
    assert_cut_short(data, [start + part for start, _ in packet_places(data)[1:] for part in (-3, 0, 9)])


def test_fragments_are_cut_short_inside_one_or_before_the_end_of_their_index():
    data = video_file(noise(6), muxing={"movflags": "empty_moov+frag_every_frame+default_base_moof"})
    boxes = [found.start() - 4 for found in re.finditer(b"moof|mdat", data)]
    assert_cut_short(data, [*boxes[1::2], *(start + 3 for start in boxes), *(start + 30 for start in boxes)])
    index = struct.pack(">I4s22xHI8x", 44, b"sidx", 1, data.index(b"mfra") - 4 - boxes[0])
    assert_cut_short(data[: boxes[0]] + index + data[boxes[0] :], [start + len(index) for start in boxes[::2]])


def test_fragments_that_end_before_their_declared_duration():
    data = video_file(
        noise(6), rate=1, options={"bf": "0"}, muxing={"movflags": "empty_moov+frag_every_frame+default_base_moof"}
    )
    data = bytearray(data.replace(b"mvex", b"mvex" + struct.pack(">I4s4xI", 16, b"mehd", 6000)))
    for box in b"moov", b"mvex":
        at = data.index(box) - 4
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + 16).to_bytes(4)
    assert_cut_short(bytes(data), [found.start() - 4 for found in re.finditer(b"moof", data)][1:])


def test_a_live_matroska_file_that_declares_more_than_it_holds():
    data = video_file(noise(6), "webm", "libvpx", options={"g": "1"}, muxing={"cluster_size_limit": "1"})
    clusters = [found.start() for found in re.finditer(b"\x1f\x43\xb6\x75", data)]
    size_at = data.index(b"\x18\x53\x80\x67") + 4
    assert_cut_short(data[:size_at] + b"\x01" + b"\xff" * 7 + data[size_at + 8 :], clusters[2:5])


@pytest.mark.parametrize(
    ("codec", "options", "muxing"),
    [
        ("libx264", {}, {}),
        ("libx264", {"profile": "baseline"}, {"mpegts_m2ts_mode": "1"}),
        ("libx264", {}, {"omit_video_pes_length": "0"}),
        ("libx265", {"x265-params": "log-level=none"}, {}),
        ("mpeg2video", {}, {}),
    ],
)
def test_a_transport_stream_that_ends_inside_a_packet_or_a_frame(codec, options, muxing):
    data = video_file(noise(6), "mpegts", codec, options=options, muxing=muxing)
    stride, starts = 192 if "mpegts_m2ts_mode" in muxing else 188, [start for start, _ in packet_places(data)]
    assert_cut_short(
        data, [len(data) - 1, *(start + part for start in starts[1:] for part in (50, stride, 2 * stride))]
    )


@pytest.mark.parametrize("sized_clusters", [True, False], ids=["ffmpeg", "browser"])
def test_a_live_recording_is_whole_or_refused(sized_clusters):
    data = video_file(noise(20), "webm", "libvpx", muxing={"live": "1"}, options={"g": "5"})
    if not sized_clusters:
        data, count = re.subn(rb"(?s)(\x1f\x43\xb6\x75)[\x40-\x7f].", b"\\1\x7f\xff", data)
        assert count
    assert len(open_video(data).times) == len(open_video(data + bytes(9)).times) == 20
    for end in (len(data) * 3 // 10, len(data) * 7 // 10, len(data) - 1):
        with pytest.raises(MediaError, match="cut short"):
            open_video(data[:end])


@pytest.mark.parametrize(("format", "codec", "options"), KINDS)
def test_a_damaged_file_gives_every_frame_or_a_refusal(format, codec, options):
    data, random = video_file(noise(8), format, codec, options=options), np.random.default_rng(0)
    for _ in range(10):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(len(data), size=20)] = random.integers(256, size=20)
        try:
            clip = open_video(damaged.tobytes())
            sizes = [image.size for image in decode(clip, range(len(clip.times)))]
        except MediaError:
            continue
        assert sizes == [clip.size] * len(clip.times)
        assert list(clip.times) == sorted(set(clip.times)) and clip.duration > clip.times[-1]


def test_other_files_are_refused_and_playlists_open_nothing(tmp_path, monkeypatch):
    segment = video_file(numbered_frames(3), "mpegts")
    (tmp_path / "a.ts").write_bytes(segment)
    monkeypatch.chdir(tmp_path)
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    with loopback_server({"/a.ts": reply(segment)}) as server:
        url = f"http://127.0.0.1:{server.server_port}/a.ts"
        texts = ["", "text", "ffconcat version 1.0\nfile a.ts\n", playlist.format("a.ts"), playlist.format(url)]
        for data in map(str.encode, texts):
            with pytest.raises(MediaError, match="MP4, MOV"):
                open_video(data)
    assert not server.requests


def test_a_frame_size_past_the_limit():
    gif = image_file(corner_image(), "GIF")
    with pytest.raises(MediaError, match="80,000,000"):
        open_video(gif[:6] + (9000).to_bytes(2, "little") * 2 + gif[10:])


def test_a_frame_size_that_grows_past_the_limit(monkeypatch):
    monkeypatch.setitem(ffmpeg.DECODER_OPTIONS, "max_pixels", "10000")
    small, large = numbered_frames(20), numbered_frames(5, (256, 256))
    with pytest.raises(MediaError, match="larger than the limit"):
        joined = video_file(small, "mpegts") + video_file(large, "mpegts", stamps=range(30, 35))
        list(ffmpeg.VideoFile(joined).decode([24], Scaling((8, 8))))


def test_too_many_frames(monkeypatch):
    monkeypatch.setattr(ffmpeg, "MOST_FRAMES", 4)
    with pytest.raises(MediaError, match="Send a shorter"):
        ffmpeg.VideoFile(video_file(numbered_frames(5)))


def test_a_list_of_frames():
    clip = video_of_frames([open_image(corner_image(size), POOL) for size in [(8, 4), (2, 2), (6, 6)]], [0, 1, 2], 3)
    assert (clip.size, clip.times, clip.duration) == ((8, 4), [0, 1, 2], 3)
    assert all(image.size == (8, 4) and has_corners(image) for image in decode(clip, [0, 2]))
