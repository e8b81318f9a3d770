"""Fetching a file over a connection that may be slow, busy or cut. With none, it fails at once."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import requests

from imgcls_jax.runtime import terminal

SECONDS_TO_CONNECT = 5
SECONDS_OF_SILENCE = 30  # from a server that has accepted the connection
PAUSES = (0.5, 1, 2, 4)  # seconds, between tries that get no further
LONGEST_PAUSE = 60  # that a server may ask for
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class DownloadError(Exception):
    """Its text is the cause, in a few words."""


class _PassingError(DownloadError):
    """Another try may succeed, after at least `pause` seconds."""

    def __init__(self, cause: str, pause: float = 0) -> None:
        super().__init__(cause)
        self.pause = pause


def download(url: str, target: Path) -> None:
    """Fetch a binary file. What has arrived stays beside `target`, for a later call."""
    _check_connection(url)
    terminal.say(f"Downloading {url}")
    partial = target.with_name(f"{target.name}.part")
    partial.touch()
    _keep_trying(lambda: _fetch_rest(url, partial), lambda: partial.stat().st_size)
    partial.replace(target)


def check_available(url: str) -> None:
    """Raise what `download` would, without fetching the file."""
    _check_connection(url)
    _keep_trying(lambda: _request(url, 0).close(), lambda: 0)


def is_web_page(start: bytes) -> bool:
    """Whether a file that starts with these bytes is HTML or XML."""
    return start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")


def _check_connection(url: str) -> None:
    """In a thread, because no timeout covers a name lookup, or all the addresses of one name."""
    proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
    first_hop = urlsplit(requests.utils.prepend_scheme_if_needed(proxy or url, "http"))
    port = first_hop.port or (443 if first_hop.scheme == "https" else 80)
    connected = threading.Event()

    def connect() -> None:
        with suppress(OSError):
            # Briefly, so that an address that never answers leaves time for the next.
            socket.create_connection((first_hop.hostname, port), SECONDS_TO_CONNECT / 2).close()
            connected.set()

    thread = threading.Thread(target=connect, daemon=True)
    thread.start()
    thread.join(SECONDS_TO_CONNECT)
    if not connected.is_set():
        raise DownloadError("no connection")


def _keep_trying(attempt: Callable[[], None], arrived: Callable[[], int]) -> None:
    most, failures = arrived(), 0
    for tries in count():
        try:
            attempt()
            break
        except requests.Timeout as error:
            if not tries:  # as behind a firewall that swallows requests
                raise DownloadError("no answer") from error
            failure = _PassingError("no answer")
        except requests.exceptions.SSLError as error:
            failure = _PassingError(f"no secure connection: {error}")
        except (requests.exceptions.ProxyError, requests.TooManyRedirects) as error:
            raise DownloadError(f"the proxy or a redirect led nowhere: {error}") from error
        except requests.RequestException:
            failure = _PassingError("it stalled or was cut off")
        except _PassingError as error:
            failure = error
        if arrived() > most:
            most, failures = arrived(), 0
        if failures == len(PAUSES):
            raise failure
        terminal.say(f"Trying again ({failure}).")
        time.sleep(max(PAUSES[failures], min(failure.pause, LONGEST_PAUSE)))
        failures += 1


def _request(url: str, start: int) -> requests.Response:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    response = requests.get(url, headers=headers, stream=True, timeout=SECONDS_OF_SILENCE)
    if response.ok:
        return response
    response.close()
    if start and response.status_code == 416:  # the file is no longer than what we have
        return _request(url, 0)
    cause, pause = f"HTTP {response.status_code}", response.headers.get("Retry-After", "")
    if response.status_code in PASSING_STATUSES:
        raise _PassingError(cause, int(pause) if pause.isdecimal() else 0)
    raise DownloadError(cause)


def _fetch_rest(url: str, partial: Path) -> None:
    with _request(url, have := partial.stat().st_size) as response:
        start = have if response.status_code == 206 else 0  # a server may ignore the range
        length = response.headers.get("Content-Length", "")
        pieces = response.iter_content(2**16)
        first = next(pieces, b"")
        if not start and is_web_page(first):
            raise DownloadError(
                f"a web page came from {urlsplit(response.url).hostname} in place of the data; "
                "this network may want you to sign in"
            )
        with (
            partial.open("ab" if start else "wb") as file,
            terminal.progress(start + int(length) if length.isdecimal() else None) as bar,
        ):
            file.write(first)
            for piece in pieces:
                file.write(piece)
                bar(file.tell(), f"{file.tell() / 1e6:,.0f} MB")
