"""Control links over TCP. Each end proves that it knows the start's secret before it reads a message from the other."""

import hmac
import secrets
import socket
import struct
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress

LOOPBACK = "127.0.0.1"
SECRET_VARIABLE = "NYBBLE_RANK_SECRET"  # How a rank gets it, so that it never crosses a link.

_SIZE = 32
_KNOCK = struct.Struct(f"<I{_SIZE}s{_SIZE}s")  # A rank, its own challenge, and its proof.
_ANSWER_SECONDS = 5
_KNOCK_SECONDS = 30
# A host that loses power closes no socket. These find that out in half a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}

Address = tuple[str, int]


class Door:
    """Listens until the ranks that are expected have come."""

    def __init__(self, host: str, secret: str) -> None:
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._secret = secret
        self.address: Address = host, self._listener.getsockname()[1]
        self.links: dict[int, socket.socket] = {}

    def admit(self, ranks: Collection[int], seconds: float) -> bool:
        """Returns whether all of `ranks` are now in `links`. Anyone else is dropped."""
        deadline = time.monotonic() + seconds
        while len(self.links) < len(ranks) and (left := deadline - time.monotonic()) > 0:
            self._listener.settimeout(left)
            with suppress(OSError), ExitStack() as unless_admitted:
                link = unless_admitted.enter_context(self._listener.accept()[0])
                link.settimeout(_ANSWER_SECONDS)
                link.sendall(challenge := secrets.token_bytes(_SIZE))
                rank, theirs, proof = _KNOCK.unpack(_read(link, _KNOCK.size))
                is_expected = rank in ranks and rank not in self.links
                if is_expected and hmac.compare_digest(proof, _proof(self._secret, f"rank {rank}", challenge)):
                    link.sendall(_proof(self._secret, f"door for {rank}", theirs))
                    self.links[rank] = _tuned(link)
                    unless_admitted.pop_all()
        return len(self.links) == len(ranks)

    def close(self) -> None:
        self._listener.close()


def knock(address: Address, secret: str, rank: int) -> socket.socket:
    """Raises OSError."""
    with ExitStack() as unless_admitted:
        link = unless_admitted.enter_context(socket.create_connection(address, _KNOCK_SECONDS))
        challenge = secrets.token_bytes(_SIZE)
        link.sendall(_KNOCK.pack(rank, challenge, _proof(secret, f"rank {rank}", _read(link, _SIZE))))
        if not hmac.compare_digest(_read(link, _SIZE), _proof(secret, f"door for {rank}", challenge)):
            raise ConnectionError("the other end does not know this start's secret")
        unless_admitted.pop_all()
    return _tuned(link)


def _proof(secret: str, role: str, challenge: bytes) -> bytes:
    return hmac.digest(secret.encode(), role.encode() + challenge, "sha256")


def _read(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise ConnectionError("the other end hung up")
        data += more
    return data


def _tuned(link: socket.socket) -> socket.socket:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return link
