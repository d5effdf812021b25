"""The limits on connections, over real sockets."""

import asyncio
import http.client
import json
import re
import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from nybble.server import access, http_server
from nybble.server.http_server import LimitedConnection
from tests.support.server import eventually


@contextmanager
def listening():
    """Serves an application that echoes the body, and that may take its time, have much to say, or never answer."""

    async def app(scope, receive, send):
        with suppress(ClientDisconnect):
            body = await Request(scope, receive).body()
            if scope["path"] == "/endless":
                server.waiting += 1
                while (await receive())["type"] != "http.disconnect":
                    pass
                server.waiting -= 1
            await asyncio.sleep(0.6 * (scope["path"] == "/slow"))
            await Response(bytes(2**24) if scope["path"] == "/large" else body)(scope, receive, send)

    server = uvicorn.Server(http_server.uvicorn_config(app, log_config=None))
    with closing(access.Port("127.0.0.1", 0)) as own:
        listener = own.open()
        server.address, server.waiting = listener.getsockname(), 0
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield server
        finally:
            server.should_exit, server.force_exit = True, bool(server.waiting)
            thread.join()


def exchange(address, data):
    with socket.create_connection(address) as link:
        link.sendall(data)
        answer = http.client.HTTPResponse(link)
        answer.begin()
        return answer.status, answer.read()


def test_a_head_has_a_limit_wherever_its_bytes_are(server):
    def head(size):
        return b"GET /health HTTP/1.1\r\nX: ".ljust(size - 4, b"x") + b"\r\n\r\n"

    trailers = b"POST /tokenize HTTP/1.1\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n"
    assert exchange(server.address, head(2**16))[0] == 200
    for data in head(2**16 + 1), head(2**24), b"GET /" + b"x" * 10**5, trailers + b"X: y\r\n" * 10**5:
        status, body = exchange(server.address, data)
        assert status == 431 and "64 KiB" in json.loads(body)["message"]


@pytest.mark.parametrize(
    "headers",
    [
        b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\nContent-Length: 15",
        b"Connection: Upgrade, close\r\nUpgrade: h2c\r\nContent-Length: 15",
        b"Content-Length: " + b"15".zfill(5000),
    ],
    ids=["Java's", "closing", "zeros"],
)
def test_odd_but_valid_headers_keep_their_body(server, headers):
    request = b'POST /detokenize HTTP/1.1\r\nContent-Type: application/json\r\n%b\r\n\r\n{"tokens": [2]}' % headers
    assert exchange(server.address, request) == (200, b'{"prompt":"<|im_end|>"}')


def test_a_request_has_a_deadline_and_its_answer_has_none(monkeypatch):
    monkeypatch.setattr(http_server, "REQUEST_SECONDS", 0.3)
    with listening() as server, ExitStack() as stack:
        beginnings = b"", b"\r\n", b"GET / HTTP/1.1\r\nX", b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"
        links = [stack.enter_context(socket.create_connection(server.address, 60)) for _ in beginnings]
        for link, data in zip(links, beginnings, strict=True):
            link.sendall(data)
        assert [link.recv(1) for link in links] == [b""] * len(links)
        assert exchange(server.address, b"GET /slow HTTP/1.1\r\n\r\n")[0] == 200
        with socket.create_connection(server.address) as link:  # A large body earns its time.
            link.sendall(b"POST / HTTP/1.1\r\nContent-Length: 1000001\r\n\r\n" + bytes(10**6))
            time.sleep(0.6)
            link.sendall(b"!")
            assert link.recv(12) == b"HTTP/1.1 200"


def test_connections_have_a_limit(monkeypatch):
    monkeypatch.setattr(http_server, "connection_limit", lambda: 4)
    with listening() as server:
        with ExitStack() as stack:
            for _ in range(4):
                stack.enter_context(socket.create_connection(server.address))
            eventually(lambda: LimitedConnection.open_count == 4)
            assert exchange(server.address, b"GET / HTTP/1.1\r\n\r\n")[0] == 503
        eventually(lambda: not LimitedConnection.open_count)
        assert exchange(server.address, b"GET / HTTP/1.1\r\n\r\n")[0] == 200


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_client_that_never_reads_is_dropped(monkeypatch):
    monkeypatch.setattr(access, "UNREAD_SECONDS", 1)
    with listening() as server, socket.create_connection(server.address) as link:
        link.sendall(b"GET /large HTTP/1.1\r\n\r\n")
        eventually(lambda: LimitedConnection.open_count)
        eventually(lambda: not LimitedConnection.open_count, 60)


def test_an_upgrade_offer_keeps_its_body_wherever_the_packets_end():
    body = b"a\r\nUpgrade: b\r\n\r\n"
    request = b"POST / HTTP/1.1\r\nConnection: Upgrade\r\nuPgrade: h2c\r\nContent-Length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )
    with listening() as server, socket.create_connection(server.address, 60) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for cut in range(1, len(request)):
            link.sendall(request[:cut])
            time.sleep(0.002)
            link.sendall(request[cut:])
            (answer := http.client.HTTPResponse(link)).begin()
            assert answer.read() == body


@pytest.mark.parametrize(
    "framing", [b"Content-Length: 11\r\n\r\n%b", b"Transfer-Encoding: chunked\r\n\r\nb\r\n%b\r\n0\r\n\r\n"]
)
def test_an_upgrade_offer_keeps_its_body_behind_another_request_in_the_same_packet(framing):
    offer = b"POST / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
    bodies = [b"\nupgrade: %d" % number for number in range(3)]
    last = b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n"
    with listening() as server, socket.create_connection(server.address, 60) as link, link.makefile("rb") as replies:
        link.sendall(b"".join(offer + framing % body for body in bodies) + last)
        assert re.findall(rb"(?s)\r\n\r\n(.*?)(?=HTTP/|\Z)", replies.read()) == [*bodies, b""]


def test_pipelined_requests_are_answered_past_the_deadline_and_a_stray_line_holds_no_connection(monkeypatch):
    monkeypatch.setattr(http_server, "REQUEST_SECONDS", 0.3)
    with listening() as server, socket.create_connection(server.address, 60) as link, link.makefile("rb") as replies:
        link.sendall(b"".join(b"POST /slow HTTP/1.1\r\nContent-Length: 2\r\n\r\n%d\n\r\n" % n for n in (1, 2)))
        assert [next(line for line in replies if re.fullmatch(rb"\d\n", line)) for _ in range(2)] == [b"1\n", b"2\n"]
        link.sendall(b"\r\n")  # This stops uvicorn's own timer for idle connections.
        assert replies.read() == b""


def test_pipelined_requests_are_answered_in_order_however_many_and_large():
    bodies = [b"%d;" % number * (2**19 if number in (1, 2, 300) else 1) for number in range(301)]
    requests = b"".join(b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body) for body in bodies)
    requests = b"GET /slow HTTP/1.1\r\n\r\n%bGET / HTTP/1.1\r\nConnection: close\r\n\r\n" % requests
    with listening() as server, socket.create_connection(server.address, 60) as link, link.makefile("rb") as replies:
        (sender := threading.Thread(target=link.sendall, args=(requests,))).start()
        assert [reply.partition(b"\r\n\r\n")[2] for reply in replies.read().split(b"HTTP/")[2:-1]] == bodies
        sender.join()


def test_pipelined_requests_are_read_only_up_to_a_limit():
    with listening() as server, socket.create_connection(server.address, 1) as link, pytest.raises(TimeoutError):
        link.sendall(b"GET /endless HTTP/1.1\r\n\r\n" * 2**21)


@pytest.mark.parametrize("is_one_packet", [True, False])
def test_a_request_learns_that_its_client_has_gone_though_others_wait_behind_it(is_one_packet):
    request = b"POST /endless HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}"
    with listening() as server:
        with socket.create_connection(server.address) as link:
            link.sendall(request * (3 if is_one_packet else 1))
            eventually(lambda: server.waiting)
            link.sendall(request)
        eventually(lambda: not server.waiting)


def test_a_request_of_http_0_9_cannot_be_pipelined():
    with listening() as server, socket.create_connection(server.address, 60) as link:
        link.sendall(b"GET /slow HTTP/1.1\r\n\r\nGET /\n\r\n")
        assert link.recv(1) == b""


def test_what_is_not_http_is_refused_at_once():
    with listening() as server:
        assert exchange(server.address, b"\x16\x03\x01 the start of a TLS handshake")[0] == 400
