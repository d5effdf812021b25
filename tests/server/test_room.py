"""The pixels of live requests are bounded, and come free however a request ends."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from starlette.exceptions import HTTPException

from nybble.server.limits import room
from nybble.server.limits.room import PixelRoom
from nybble.server.limits.workers import Workers
from tests.support import server as support
from tests.support.checkpoints import write_tiny
from tests.support.media import image_file, loopback_server, reply
from tests.support.server import eventually, serving
from tests.support.vision import noise, user

CHAT = "/v1/chat/completions"
PNG = image_file(noise(140, 84))
# Any picture fills this server's room, and no request waits for it.
TINY_ROOM = "from nybble.server.limits import room; room.affordable_bytes = lambda: 1; room.PATIENCE_SECONDS = 0; "


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_tiny(folder := tmp_path_factory.mktemp("room"), "qwen2_vl", max_position_embeddings=2**17)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "NYBBLE", [*support.NYBBLE[:-1], TINY_ROOM + support.NYBBLE[-1]])
        with serving(folder, "--allowed-media-domains", "127.0.0.1") as running:
            yield running
            assert "Traceback" not in running.log


def body(*contents, **fields):
    return {"messages": [user(*contents)], "max_tokens": 2} | fields


def has_room(server):
    return server.post(CHAT, body(PNG)).status_code == 200


@contextmanager
def holding(pixels, size):
    with pixels.visit() as reserve:
        reserve(size)
        yield


def test_a_full_server_refuses_only_pictures_until_a_client_leaves(server):
    endless = body(PNG, stream=True, ignore_eos=True, max_tokens=100_000)
    with httpx.stream("POST", server.url + CHAT, json=endless, timeout=600) as stream:
        assert stream.status_code == 200
        refusal = server.post(CHAT, body(PNG, stream=True))
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "5")
        assert "Try again" in refusal.json()["error"]["message"]
        assert server.post(CHAT, body("Hello")).status_code == 200
        assert server.post("/tokenize", body(PNG)).status_code == 200
    eventually(lambda: has_room(server), 60)


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (body(PNG, n=3), 200),
        (body(PNG, stream=True), 200),
        (body(PNG, stop=list("abcdefghijklmnopqrstuvwxyz"), max_tokens=200), 200),
        (body(PNG, PNG[:-200]), 400),
        (body(PNG, allowed_token_ids=[20], stop_token_ids=[20], min_tokens=1), 400),
    ],
    ids=["whole", "streamed", "stopped", "undecodable", "failed in the engine"],
)
def test_every_ending_gives_the_room_back(server, request_, status):
    assert server.post(CHAT, request_).status_code == status
    assert has_room(server)


def test_a_client_that_leaves_before_admission_takes_no_room_with_it(server):
    asked, release = threading.Event(), threading.Event()

    def stall(connection):
        asked.set()
        release.wait(60)
        connection.write(reply(PNG))

    with loopback_server({"/": stall}) as site:
        part = {"type": "image", "url": f"http://127.0.0.1:{site.server_port}/"}
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(server.url + CHAT, json=body(part), timeout=httpx.Timeout(600, read=0.5))
        assert asked.wait(60)
        release.set()
        for _ in range(3):
            eventually(lambda: has_room(server), 60)


def test_requests_fit_up_to_the_capacity_or_alone(monkeypatch):
    monkeypatch.setattr(room, "PATIENCE_SECONDS", 0)
    pixels = PixelRoom(10)
    with holding(pixels, 4), holding(pixels, 6), pytest.raises(HTTPException), holding(pixels, 1):
        pass
    with holding(pixels, 99), pytest.raises(HTTPException), holding(pixels, 1):
        pass
    with holding(pixels, 10):
        pass


def test_a_request_waits_for_room_and_is_not_overtaken(monkeypatch):
    pixels = PixelRoom(10)

    def is_refused():
        try:
            with holding(pixels, 1):
                return False
        except HTTPException:
            return True

    monkeypatch.setattr(room, "PATIENCE_SECONDS", 60)
    with ThreadPoolExecutor(1) as pool, pixels.visit() as reserve:
        monkeypatch.setattr(room, "PATIENCE_SECONDS", 0)
        with holding(pixels, 5):
            waiting = pool.submit(reserve, 8)
            eventually(is_refused, 60)
            assert not waiting.done()
        waiting.result(60)


def test_an_image_does_not_wait_for_videos(monkeypatch):
    monkeypatch.setattr(room, "PATIENCE_SECONDS", 0)
    pixels = PixelRoom(2**28)
    with holding(pixels, 2**28), holding(pixels, 2**20), pytest.raises(HTTPException), holding(pixels, 2**25):
        pass


def test_a_cancelled_request_leaves_the_queue_and_takes_no_room(monkeypatch):
    monkeypatch.setattr(room, "PATIENCE_SECONDS", 600)
    pixels, begun, ended = PixelRoom(10), threading.Event(), threading.Event()

    def work(reserve):
        begun.set()
        try:
            reserve(8)
        finally:
            ended.set()

    async def cancel():
        with pixels.visit() as reserve:
            waiting = asyncio.create_task(Workers().run(lambda: work(reserve)))
            assert await asyncio.to_thread(begun.wait, 60)
            waiting.cancel()
            await asyncio.wait([waiting], timeout=60)
            assert ended.is_set()  # Or its thread could take room after its request had given all back.

    with holding(pixels, 5):
        asyncio.run(cancel())
        monkeypatch.setattr(room, "PATIENCE_SECONDS", 0)
        with holding(pixels, 5):
            pass
