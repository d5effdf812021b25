"""How bodies are received, and on which threads they are worked on."""

import asyncio
import threading
from functools import partial

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from nybble.core.errors import BusyError
from nybble.frontend.media.allowance import Allowance
from nybble.frontend.media.loader import read_file
from nybble.frontend.media.waiting import FairSemaphore
from nybble.server.limits.intake import MAX_BODY_BYTES, Intake
from nybble.server.limits.workers import LONG_TEXT_THREADS, TEXT_THREADS, Workers

MIB = 2**20


def receive(intake, body, pieces, length=None):
    """Takes the pieces that it reads from the list."""

    async def next_message():
        return {"type": "http.request", "body": pieces.pop(), "more_body": bool(pieces)}

    headers = [(b"content-type", b"application/json"), *([(b"content-length", b"%d" % length)] if length else [])]
    return asyncio.run(intake.receive(Request({"type": "http", "headers": headers}, next_message), body))


@pytest.mark.parametrize(("length", "read"), [(MAX_BODY_BYTES + 1, 0), (None, 33)])
def test_too_large_a_body_is_read_no_further_than_it_takes_to_know(length, read):
    intake, pieces = Intake(), [b" " * MIB] * 100
    with intake.visit() as body, pytest.raises(HTTPException, match=r"413.*32 MiB"):
        receive(intake, body, pieces, length)
    assert len(pieces) == 100 - read


@pytest.mark.parametrize("large", [b" " * MIB, b"0," * 2**14], ids=["bytes", "values"])
def test_large_bodies_share_one_room_and_small_ones_always_pass(large):
    intake = Intake(4 * MIB)
    with intake.visit() as first:
        receive(intake, first, [b" " * MIB] * 4)
        with intake.visit() as second, pytest.raises(BusyError, match="4 MiB"):
            receive(intake, second, [large])
        with intake.visit() as small:
            assert receive(intake, small, [b"{}"]) == b"{}"
        intake.release(first)
    with intake.visit() as third:
        receive(intake, third, [b" " * MIB] * 4)
        with intake.visit() as fourth, pytest.raises(BusyError):  # Nothing was given back twice.
            receive(intake, fourth, [large])


def test_what_a_download_reads_after_its_request_has_ended_takes_no_room():
    intake = Intake(4 * MIB)
    with intake.visit() as gone:
        pass
    intake.add(gone, 3 * MIB)
    with intake.visit() as body:
        assert len(receive(intake, body, [b" " * MIB] * 4)) == 4 * MIB


def test_the_files_that_a_body_names_count_as_the_body_does(tmp_path):
    (tmp_path / "file").write_bytes(bytes(3 * MIB))
    intake = Intake(4 * MIB)

    def read(body):
        return asyncio.run(
            Workers().run(lambda: read_file(tmp_path / "file", Allowance()), 0, partial(intake.add, body))
        )

    for _ in range(2):
        with intake.visit() as first, intake.visit() as second:
            read(first)
            with pytest.raises(BusyError, match="4 MiB"):
                read(second)


def test_requests_that_wait_give_up_their_turns_up_to_a_limit(monkeypatch):
    monkeypatch.setattr("nybble.server.limits.workers.MOST_WAITING", TEXT_THREADS)
    (taken := FairSemaphore(1)).acquire()

    async def run():
        workers = Workers()
        waiting = [asyncio.create_task(workers.run(taken.acquire)) for _ in range(TEXT_THREADS + 1)]
        [refused], _ = await asyncio.wait(waiting, timeout=60, return_when=asyncio.FIRST_COMPLETED)
        assert "are waiting for images" in str(refused.exception())
        assert await workers.run(lambda: "text") == "text"
        workers.stop(BusyError("Stopped."))
        errors = await asyncio.gather(*waiting, return_exceptions=True)
        assert list(map(str, errors)).count("Stopped.") == TEXT_THREADS

    asyncio.run(run())


def test_long_texts_hold_up_neither_the_loop_nor_short_ones_nor_parsing():
    release = threading.Event()

    async def run():
        workers = Workers()
        long = [asyncio.create_task(workers.run(lambda: release.wait(60), MIB)) for _ in range(64)]
        assert len(long) > LONG_TEXT_THREADS
        await asyncio.sleep(0)
        assert await workers.look_through(threading.get_ident, MIB) != threading.get_ident()
        assert await workers.run(lambda: "short", 100) == "short"
        assert not any(task.done() for task in long)
        release.set()
        assert all(await asyncio.gather(*long))

    asyncio.run(run())
