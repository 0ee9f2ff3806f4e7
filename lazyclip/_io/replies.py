"""What one ranged request gives, whatever the store, and how its failures are told apart."""

from __future__ import annotations

import errno
import re
from collections.abc import Mapping
from typing import NamedTuple

from lazyclip._io.source import Stamp, is_shortage, naming_shortages

# The largest object that is taken whole from a server that ignores Range.
WHOLE_BYTES = 64 << 20


class Reply(NamedTuple):
    start: int
    data: bytes
    stamp: Stamp  # Of the object that the data came from. Its version is empty if unknown.


class Failure(Exception):
    """Its text is ours alone: what libraries and servers say may quote a credential."""


class Missing(Failure):
    pass


class Denied(Failure):
    pass


class Transient(Failure):
    def __init__(self, cause: str, wait_seconds: float = 0.0) -> None:
        super().__init__(cause)
        self.wait_seconds = wait_seconds


class Throttled(Transient):
    """A quota is spent, and the server says when it is renewed."""


def failure_for(status: int, headers: Mapping[str, str]) -> Failure:
    """`headers` must find a name in lower case."""
    cause = f"the server answered {status}"
    if status in (404, 410):
        return Missing(cause)
    if status in (401, 403):
        return Denied(cause)
    if status not in (408, 429) and status < 500:
        return Failure(cause)
    # As in `RateLimit: "resolvers";r=0;t=55`: no requests remain for the next 55 seconds.
    waits = re.findall(r";\s*r=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    waits += re.findall(r"^\d+$", headers.get("retry-after", ""))
    kind = Throttled if waits and status == 429 else Transient
    return kind(cause, max(map(float, waits), default=0))


def raise_if_short(error: BaseException | None, url: str) -> None:
    """Raise the shortage behind a client's `error`, if there is one: the store is not to blame."""
    while error is not None:
        if is_shortage(error) or (type(error) is RuntimeError and "new thread" in str(error)):
            code = errno.ENOMEM if isinstance(error, MemoryError) else errno.EAGAIN
            with naming_shortages(url):  # A new error, since the client's may quote a secret.
                raise OSError(getattr(error, "errno", code), "") from None
        error = error.__cause__ or error.__context__


def check_length(length: int) -> None:
    if length > WHOLE_BYTES:
        raise Failure(
            f"the server ignores Range requests, and the file is over {WHOLE_BYTES >> 20} MiB, "
            "too large to fetch whole for each read"
        )


def reply_from(headers: Mapping[str, str], data: bytes, asked_start: int) -> Reply:
    """Check a successful HTTP response against its own headers, looked up in lower case."""
    version = headers.get("etag", "").removeprefix("W/") or headers.get("last-modified", "")
    if "content-range" not in headers:
        encoded = headers.get("content-encoding", "identity") != "identity"
        if not encoded and int(headers.get("content-length", len(data))) != len(data):
            raise Transient("the response was cut short")
        return Reply(0, data, Stamp(len(data), version))
    match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers["content-range"].strip())
    if match is None:
        raise Failure("the server does not say how large the file is")
    first, last, size = map(int, match.groups())
    if not first <= asked_start <= last < size:
        raise Transient("the server sent another range than the one asked for")
    if len(data) != last + 1 - first:
        raise Transient("the response was cut short")
    return Reply(first, data, Stamp(size, version))
