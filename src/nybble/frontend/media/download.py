"""Fetches a URL that a stranger chose: from allowed addresses only, and within the request's allowance."""

import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from ipaddress import ip_address
from typing import Any

import httpx

from nybble.core.errors import MediaError
from nybble.frontend.media.addresses import Domain, is_public, port_of
from nybble.frontend.media.allowance import Allowance

MOST_REDIRECTS = 5
CONNECT_SECONDS = 4.0  # For an address that is not the last, so that a dead one leaves time for the others.
HEADERS = {"User-Agent": "Nybble (media fetcher)", "Accept": "*/*", "Accept-Encoding": "identity"}
COMPRESSIONS = {"gzip", "x-gzip", "deflate", "br", "zstd", "compress"}
REMEDY = "Check the URL, or send the file as a data: URL."


def download(text: str, domains: Sequence[Domain], allowance: Allowance) -> bytes:
    url = _follow(httpx.URL(), text, fault="has an invalid URL")
    with allowance.fetching() as deadline:
        for redirects in range(MOST_REDIRECTS + 1):
            addresses = _allowed_addresses(url, domains, deadline, verb="redirects to" if redirects else "is at")
            with _get(url, addresses, deadline) as response:
                if not response.has_redirect_location:
                    return _read_body(response, allowance)
                url = _follow(url, response.headers["Location"], fault="redirects to no valid http or https URL")
    raise MediaError(f"redirects more than {MOST_REDIRECTS} times. Send the URL of the file itself.")


def resolve(host: str) -> list[str]:
    return [str(address[0]) for *_, address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def _follow(base: httpx.URL, link: str, fault: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = base.join(link)
        if url.scheme in ("http", "https") and url.host and 0 < port_of(url) < 2**16:
            return url
    raise MediaError(f"{fault}. {REMEDY}")


def _allowed_addresses(url: httpx.URL, domains: Sequence[Domain], deadline: float, verb: str) -> list[str]:
    if domains and not any(domain.covers(url) for domain in domains):
        raise MediaError(
            f"{verb} a host that --allowed-media-domains does not name. Add it there, or send the file as a data: URL."
        )
    addresses = _resolve_by(deadline, url.raw_host.decode("ascii"))
    if addresses and (domains or all(is_public(ip_address(address)) for address in addresses)):
        return addresses
    if domains:
        raise MediaError(f"{verb} a host that cannot be found. {REMEDY}")
    # One message for both causes, or it would tell which names exist on the private network.
    raise MediaError(
        f"{verb} a host that is not public or cannot be found. {REMEDY} "
        "To allow a private host, start the server with --allowed-media-domains."
    )


def _resolve_by(deadline: float, host: str) -> list[str]:
    """The system's resolver takes no timeout, so it runs on a thread that can be left behind."""
    answer: Future[list[str]] = Future()

    def look_up() -> None:
        try:
            answer.set_result(resolve(host))
        except (OSError, ValueError):
            answer.set_result([])

    timeout = _seconds_until(deadline)
    threading.Thread(target=look_up, daemon=True).start()
    return answer.result(timeout)


@contextmanager
def _get(url: httpx.URL, addresses: list[str], deadline: float) -> Iterator[httpx.Response]:
    # Unlike a client, a bare transport uses no proxy, keeps no cookie, follows no redirect and logs no URL.
    with httpx.HTTPTransport(verify=_tls_context()) as transport, _hanging_up_at(deadline) as trace:
        try:
            with closing(_send(transport, url, addresses, deadline, trace)) as response:
                yield response
        except httpx.TransportError as error:
            _seconds_until(deadline)
            raise MediaError(f"could not be fetched: {_explain(error)}. {REMEDY}") from None
        _seconds_until(deadline)  # To a body of no declared length, our hanging up looks like its end.


def _send(
    transport: httpx.HTTPTransport, url: httpx.URL, addresses: list[str], deadline: float, trace: Callable[..., None]
) -> httpx.Response:
    def send_to(address: str, connect_seconds: float) -> httpx.Response:
        timeout = httpx.Timeout(None, connect=min(connect_seconds, _seconds_until(deadline)))
        name = url.raw_host.decode("ascii").removesuffix(".")
        # The request goes to the address that was checked: a second look-up of the name could give another.
        request = httpx.Request(
            "GET",
            url.copy_with(host=address),
            headers={**HEADERS, "Host": url.netloc.decode("ascii")},
            extensions={"sni_hostname": name, "timeout": timeout.as_dict(), "trace": trace},
        )
        if url.userinfo:
            request = next(httpx.BasicAuth(url.username, url.password).auth_flow(request))
        return transport.handle_request(request)

    for address in addresses[:-1]:
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return send_to(address, CONNECT_SECONDS)
    return send_to(addresses[-1], float("inf"))


@contextmanager
def _hanging_up_at(deadline: float) -> Iterator[Callable[..., None]]:
    """A trace hook that cuts connections at the deadline. httpx times each read, which a trickle never trips."""

    def hang_up(connection: socket.socket) -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def trace(event: str, details: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            # A duplicate, as TLS takes the original over.
            connection = cleanup.enter_context(details["return_value"].get_extra_info("socket").dup())
            timer = threading.Timer(deadline - time.monotonic(), hang_up, [connection])
            timer.start()
            cleanup.callback(timer.join)
            cleanup.callback(timer.cancel)

    with ExitStack() as cleanup:
        yield trace


def _read_body(response: httpx.Response, allowance: Allowance) -> bytes:
    if not response.is_success:
        raise MediaError(f"could not be fetched: its host answered with status {response.status_code}. {REMEDY}")
    if COMPRESSIONS.intersection(map(str.lower, response.headers.get_list("Content-Encoding", split_commas=True))):
        raise MediaError("was sent compressed by its host. Serve it with no Content-Encoding, or as a data: URL.")
    if (declared := response.headers.get("Content-Length", "")).isdecimal():
        allowance.check_room(int(declared))
    body = bytearray()
    for chunk in response.iter_raw():
        allowance.spend(len(chunk))
        body += chunk
    return bytes(body)


def _explain(error: httpx.TransportError) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return "its host's TLS certificate is not valid"
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return "no connection to its host could be made"
    return "its host's reply was broken or cut short"


def _seconds_until(deadline: float) -> float:
    """Raises TimeoutError if there are none."""
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()  # Slow, as it reads every trusted certificate.
