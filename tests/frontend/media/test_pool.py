"""Files are decoded by workers that have limits, and that end when they are no longer wanted."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from PIL import Image

from nybble.core.errors import EngineError, MediaError
from nybble.frontend.media.budgets import FairSemaphore
from nybble.frontend.media.pixels import Scaling
from nybble.frontend.media.pool import LARGE, SMALL, DecoderPool
from nybble.frontend.media.reader import open_image, open_video
from tests.support.checkpoints import write_tiny
from tests.support.media import (
    corner_image,
    has_corners,
    heic_file,
    image_file,
    media_workers,
    numbered_frames,
    suspend_busy_workers,
    video_file,
)
from tests.support.server import eventually, is_gone

MIB = 2**20
PNG, BLANK = image_file(corner_image()), image_file(Image.new("1", (4000, 4000)))
# Has no main guard, and calls from a running event loop.
SCRIPT = """
import asyncio, io, sys
import psutil
from PIL import Image
from nybble import LLM

def ask(part):
    return llm.chat([{"role": "user", "content": [part]}], use_tqdm=False)

def file(size):
    Image.new("1", size).save(written := io.BytesIO(), "PNG")
    return written.getvalue()

async def in_a_loop():
    return ask({"type": "image", "image": file((56, 56))})

llm = LLM(sys.argv[1])
print(len(psutil.Process().children()), len(asyncio.run(in_a_loop())), flush=True)
try:
    ask({"type": "video", "video": [file((6000, 6000))] * 600})
except KeyboardInterrupt:
    print("interrupted", flush=True)
input()
print(len(asyncio.run(in_a_loop())))
llm.close()
print(len(psutil.Process().children()))
"""


def decode(pool, data):
    return open_image(data, pool).decode(Scaling((64, 32), Image.Resampling.LANCZOS))


def test_a_worker_starts_on_first_use_is_kept_and_is_replaced_if_it_dies():
    others = set(media_workers())
    with closing(DecoderPool()) as pool:
        assert set(media_workers()) == others
        decode(pool, PNG)
        [worker] = set(media_workers()) - others
        with pytest.raises(MediaError):
            decode(pool, PNG[:-40])
        assert has_corners(decode(pool, PNG)) and set(media_workers()) - others == {worker}
        worker.kill()
        eventually(lambda: is_gone(worker), 60)
        assert has_corners(decode(pool, PNG))
    assert set(media_workers()) == others
    with pytest.raises(EngineError, match="closed"):
        decode(pool, PNG)


def test_a_stream_that_grows_is_held_to_the_limit_on_memory():
    quick = {"preset": "ultrafast"}
    # There are enough large frames for the parent to look at the worker several times meanwhile.
    large = video_file([Image.new("RGB", (4096, 2304))] * 24, "mpegts", options=quick, stamps=range(60, 84))
    data = video_file(numbered_frames(60), "mpegts") + large + video_file(numbered_frames(3), "mpegts")
    with closing(DecoderPool(*(lane._replace(memory_bytes=100 * MIB) for lane in (SMALL, LARGE)))) as pool:
        clip = open_video(data, 2, pool)
        assert clip.size == (64, 32)
        with pytest.raises(MediaError, match=r"more than 100.* MiB of memory to decode, which is the limit"):
            list(clip.decode(range(len(clip.times)), Scaling(clip.size)))


def test_a_job_that_outgrows_the_small_lane_is_done_in_the_large_one_within_what_is_free(monkeypatch):
    others = set(media_workers())
    with closing(DecoderPool(SMALL._replace(workers=1, seconds=0), LARGE._replace(workers=1))) as pool:
        decode(pool, PNG)
        workers = set(media_workers()) - others
        assert decode(pool, BLANK).getextrema() == ((0, 0),) * 3
        assert set(media_workers()) - others == workers, "it went on where it was"
        monkeypatch.setattr(FairSemaphore, "try_acquire", lambda _: False)
        assert decode(pool, BLANK).getextrema() == ((0, 0),) * 3
        assert workers.isdisjoint(media_workers()), "with no place free, it started again"
        monkeypatch.undo()
        monkeypatch.setattr("nybble.frontend.media.pool.free_bytes", lambda: -MIB)
        with pytest.raises(MediaError, match="all that is free"):
            decode(pool, BLANK)


def test_a_tiny_image_waits_for_no_photo():
    photo = image_file(Image.new("LA", (5700, 5700)), compress_level=1)
    with ThreadPoolExecutor() as threads, closing(DecoderPool(SMALL._replace(workers=1, seconds=600))) as pool:
        slow = threads.submit(decode, pool, photo)
        suspend_busy_workers(None, 1)
        assert has_corners(threads.submit(decode, pool, PNG).result(30)) and not slow.done()


def test_the_limit_on_time():
    pool = DecoderPool(*(lane._replace(seconds=0.01) for lane in (SMALL, LARGE)))
    with closing(pool), pytest.raises(MediaError, match=r"takes more than 0\.01 s to decode"):
        decode(pool, BLANK)


def test_a_missing_extra_is_named_and_spoils_nothing_else(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(av=None, pillow_heif=None)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with closing(DecoderPool()) as pool:
        with pytest.raises(MediaError, match=r"is a video file, .* `video` extra.* `pip install av`"):
            open_video(video_file([corner_image()]), 2, pool)
        for read in lambda data: open_image(data, pool), lambda data: open_video(data, 2, pool):
            with pytest.raises(MediaError, match=r"is a HEIC image, .* `heic` extra.* `pip install pillow-heif`"):
                read(heic_file(corner_image()))
            assert read(image_file(corner_image(), "GIF")).size == (64, 32)


def test_workers_decode_under_a_limit_on_address_space(tmp_path):
    program = """if True:
        import sys
        from nybble.frontend.media import pixels, pool, reader
        pool = pool.DecoderPool()
        for path in sys.argv[1:]:
            clip = reader.open_video(open(path, "rb").read(), 2, pool)
            print(next(clip.decode([0], pixels.Scaling((2, 2)))).width)
    """
    files = video_file([corner_image()]), heic_file(corner_image()), image_file(corner_image(), "AVIF")
    for number, data in enumerate(files):
        (tmp_path / str(number)).write_bytes(data)
    command = ["sh", "-c", 'ulimit -v 1000000; OPENBLAS_NUM_THREADS=1 exec "$@"', "sh", sys.executable, "-c", program]
    assert subprocess.check_output([*command, *map(str, tmp_path.iterdir())], text=True).split() == ["2"] * 3


@pytest.mark.slow
def test_ctrl_c_in_a_script_kills_the_worker_and_leaves_the_llm_usable(tmp_path):
    write_tiny(tmp_path, "qwen2_vl")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script, tmp_path], stdin=-1, stdout=-1, text=True) as process:
        try:
            assert process.stdout.readline() == "0 1\n"
            [worker] = suspend_busy_workers(process.pid, 1)
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "interrupted\n" and is_gone(worker)
            assert process.communicate("\n", timeout=60)[0] == "1\n0\n"
        finally:
            process.kill()
