import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import pytest

from nybble.cluster.door import LOOPBACK, Door, knock
from nybble.cluster.link import Inbox, frame
from nybble.cluster.wire import Note, ToRank


def test_only_an_expected_rank_with_the_secret_gets_in():
    with closing(Door(LOOPBACK, "secret")) as door, ThreadPoolExecutor() as pool:
        admitted = pool.submit(door.admit, [1, 2], 60)
        with socket.create_connection(door.address) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        first = knock(door.address, "secret", 1)
        for secret, rank in ("another", 2), ("secret", 3), ("secret", 1):
            with pytest.raises(ConnectionError):
                knock(door.address, secret, rank)
        with first, knock(door.address, "secret", 2) as second:
            assert admitted.result()
            second.sendall(frame(Note("key", b"value")))
            assert next(iter(Inbox(door.links[2], ToRank))) == Note("key", b"value")


def test_a_door_gives_up():
    with closing(Door(LOOPBACK, "secret")) as door:
        assert not door.admit([0], 0.01)


def test_a_rank_does_not_trust_a_door_without_the_secret():
    with socket.create_server((LOOPBACK, 0)) as listener, ThreadPoolExecutor() as pool:
        knocking = pool.submit(knock, listener.getsockname(), "secret", 0)
        with listener.accept()[0] as link:
            link.sendall(bytes(64))
            with pytest.raises(ConnectionError, match="secret"):
                knocking.result()


def test_messages_arrive_whole_however_they_are_cut_and_only_known_ones():
    notes = [Note(str(size), bytes(size)) for size in (0, 300, 5)]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        inbox, found = Inbox(ours, ToRank), []
        for byte in b"".join(map(frame, notes)):
            theirs.sendall(bytes([byte]))
            found += inbox.arrived()
        assert found == notes
        theirs.sendall(frame({"type": "Other"}))
        with pytest.raises(msgspec.ValidationError):
            inbox.arrived()
