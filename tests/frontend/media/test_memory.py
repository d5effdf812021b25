"""Decoding a large picture makes no second copy of it, runs beside no other large one, and needs the memory."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from nybble import LLM, RequestError
from nybble.frontend.media import decoders, scaling
from nybble.frontend.media.decoders import LARGE_BYTES, Decoders
from nybble.frontend.media.images import open_image
from nybble.frontend.media.scaling import Scaling
from tests.support.checkpoints import write_tiny
from tests.support.media import image_file, video_file
from tests.support.vision import noise, user

MEASURE = """
import re, sys
from pathlib import Path
from nybble.frontend.media.images import open_image
from nybble.frontend.media.scaling import Scaling

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

still, before = open_image(sys.stdin.buffer.read()), peak()
still.decode(Scaling((448, 448), 2))
print(peak() - before, still.working_bytes((448, 448)))
"""


def turned(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "LA", "I;16"])
def test_bands_give_the_pixels_of_the_whole(monkeypatch, mode, orientation):
    image = noise(90, 70)
    image.putalpha(noise(90, 70, 1).convert("L"))
    image = Image.fromarray(np.asarray(image)[..., 0] * np.uint16(200)) if mode == "I;16" else image.convert(mode)
    still = open_image(image_file(image, exif=turned(orientation)))
    expected = still.decode().resize((28, still.size[1]), 3).resize((28, 56), 3)
    monkeypatch.setattr(scaling, "MOST_WHOLE_PIXELS", 1000)
    monkeypatch.setattr(scaling, "BAND_PIXELS", 1000)
    assert still.decode(Scaling((28, 56), 3)).tobytes() == expected.tobytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("mode", "format", "options", "copies"),
    [
        ("RGB", "JPEG", {}, 1),
        ("CMYK", "JPEG", {"progressive": True}, 3),
        ("RGBA", "PNG", {"compress_level": 1}, 1),
        ("I;16", "PNG", {"compress_level": 1}, 3),
        ("RGBA", "WEBP", {"lossless": True, "method": 0}, 3),
    ],
)
def test_the_peak_is_within_the_estimate(mode, format, options, copies):
    data = image_file(Image.new(mode, (5000, 4000)), format, exif=turned(6), **options)
    output = subprocess.run([sys.executable, "-c", MEASURE], input=data, capture_output=True, check=True).stdout
    peak, estimate = map(int, output.split())
    assert peak < estimate < (copies + 0.5) * 4 * 5000 * 4000


def test_large_decodes_take_turns_and_small_ones_pass(monkeypatch):
    monkeypatch.setattr(decoders, "free_bytes", lambda: 2**40)
    gate, begun, release = Decoders(), threading.Semaphore(0), threading.Event()

    def stall():
        begun.release()
        return release.wait(60)

    with ThreadPoolExecutor(8) as pool:
        large = [pool.submit(gate.run, LARGE_BYTES + 1, stall) for _ in range(3)]
        assert begun.acquire(timeout=60)
        threads = set(pool.map(lambda _: gate.run(LARGE_BYTES, threading.get_ident), range(50)))
        assert len(threads) == 1 and not begun.acquire(blocking=False)
        release.set()
        assert all(each.result() for each in large)


def test_what_the_free_memory_cannot_hold_is_refused(tmp_path, monkeypatch):
    write_tiny(tmp_path, "qwen2_vl")
    llm, large = LLM(tmp_path), Image.new("RGB", (1000, 1000))
    monkeypatch.setattr(decoders, "free_bytes", lambda: 4 * 2**20)
    videos = [{"type": "video", "video": each} for each in (video_file([large]), [noise(56, 56), large])]
    for part in large, *videos:
        with pytest.raises(RequestError, match=r"content\[0\]` needs about .* MiB .* only 4.0 MiB is free. Scale it"):
            llm.chat([user(part)])
    assert llm.chat([user(noise(56, 56))])
