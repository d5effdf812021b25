"""Images and videos with known colours in known places, and a network that ends at the test's own servers."""

import io
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import av
import numpy as np
import pillow_heif
import psutil
import pytest
from PIL import Image, ImageDraw, ImageFont

from nybble.frontend.media.pool import DecoderPool
from tests.support.server import eventually

POOL = DecoderPool()  # Tests share its workers, which end with their process.
RED, GREEN, BLUE, YELLOW = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)
WHITE, BLACK = (255, 255, 255), (0, 0, 0)
CORNERS = [RED, GREEN, BLUE, YELLOW]  # Top left, top right, bottom left, bottom right.


def corner_image(size=(64, 32), colours=CORNERS):
    return Image.fromarray(np.array(colours, np.uint8).reshape(2, 2, -1)).resize(size, Image.Resampling.NEAREST)


def has_corners(image, colours=CORNERS, within=12):
    found = [image.getpixel((image.width * x // 4, image.height * y // 4)) for y in (1, 3) for x in (1, 3)]
    return image.mode == "RGB" and np.abs(np.subtract(found, colours)).max() <= within


def image_file(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def numbered_frames(count, size=(64, 32)):
    """Up to 25 frames, which `number_of` tells apart by their shade of grey."""
    return [Image.new("RGB", size, (10 * number,) * 3) for number in range(count)]


def number_of(image):
    return round(image.getpixel((8, 8))[1] / 10)


def video_file(frames, format="mp4", codec="libx264", *, stamps=None, rate=10, options=None, muxing=None, setup=None):
    """`stamps` count in 1/`rate` seconds. `setup` may change the stream before anything is written."""
    file = io.BytesIO()
    with av.open(file, "w", format, container_options=muxing or {}) as container:
        stream = container.add_stream(codec, rate, options={"threads": "1", **(options or {})})
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        stream.codec_context.pix_fmt = "yuv420p"
        if setup:
            setup(stream)
        for image, stamp in zip(frames, stamps or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = stamp, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def heic_file(image, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, **options)
    return file.getvalue()


def media_workers(parent=None):
    """The live worker processes of a process, by default this one."""
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            found += [child] if "nybble.frontend.media.worker" in child.cmdline() else []
    return found


def suspend_busy_workers(parent, count):
    """Waits for so many workers to be deep in a frame of 6000 by 6000, and suspends them. They then stay busy."""
    caught = []

    def catch():
        for worker in set(media_workers(parent)).difference(caught):
            with suppress(psutil.Error):
                worker.suspend()
                if worker.memory_info().rss > 200 * 2**20:  # No idle worker is so large.
                    caught.append(worker)
                else:
                    worker.resume()
        return len(caught) >= count

    eventually(catch, 60)
    return caught


def reply(body=b"", status=200, **headers):
    """The bytes of an HTTP reply. A header given as None is left out."""
    headers = {"Content_Length": len(body), **headers}
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items() if value is not None]
    return f"HTTP/1.1 {status} Status\r\n{''.join(lines)}\r\n".encode() + body


@contextmanager
def loopback_server(pages, tls=None):
    """`pages` maps a path to a `reply`, or to a function that writes one. The server lists its `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self)
            page = pages.get(self.path, reply(b"secret", 404))
            with suppress(OSError):
                page(self.wfile) if callable(page) else self.wfile.write(page)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Network:
    """Stands in for name resolution and routing. No real name is looked up, and only its own servers are reached."""

    def __init__(self, cleanup):
        self.names = {}  # The addresses of each.
        self.lookups = []
        self.dialled = []
        self._servers = {}
        self._cleanup = cleanup

    def serve(self, address, port, pages, tls=None):
        """Starts a loopback server, which then seems to be at `address` and `port`."""
        self._servers[address, port] = self._cleanup.enter_context(loopback_server(pages, tls))
        return self._servers[address, port]

    def getaddrinfo(self, host, port, real=socket.getaddrinfo, **options):
        self.lookups.append(host)
        numbers = self.names.get(host, [host])
        return [found for number in numbers for found in real(number, port, flags=socket.AI_NUMERICHOST, **options)]

    async def connect_tcp(self, remote_host, remote_port, local_host=None, real=anyio.connect_tcp):
        self.dialled.append(address := (remote_host, remote_port))
        if address not in self._servers:
            raise ConnectionRefusedError
        return await real(*self._servers[address].server_address)

    def check_own(self, address):
        assert address in [server.server_address for server in self._servers.values()], "the seal is broken"


@contextmanager
def sealed_network():
    def connect(connection, address, real=socket.socket.connect):
        network.check_own(address)  # In case httpx comes to connect in another way.
        return real(connection, address)

    with ExitStack() as cleanup, pytest.MonkeyPatch.context() as patch:
        network = Network(cleanup)
        patch.setattr(socket, "getaddrinfo", network.getaddrinfo)
        patch.setattr(anyio, "connect_tcp", network.connect_tcp)
        patch.setattr(socket.socket, "connect", connect)
        patch.setattr(socket, "getfqdn", str)  # Which http.server calls as it starts.
        yield network


def sign(word, size=(800, 600), background="white"):
    image = Image.new("RGBA", size, background)
    pen, (width, height) = ImageDraw.Draw(image), size
    pen.ellipse((0.1 * width, 0.1 * height, 0.3 * width, 0.35 * height), "red")
    pen.text((width / 2, 0.6 * height), word, "black", ImageFont.load_default(height // 5), anchor="mm")
    return image
