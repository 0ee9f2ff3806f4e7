"""One attempt at one request, on each kind of fsspec file system.

`cat_file` hides the response's headers, and only they say which range of which version of an
object arrived. So the common stores are asked one level down, with fsspec's own client and options.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlencode, urlsplit

from lazyclip._io import urls
from lazyclip._io.replies import (
    Denied,
    Failure,
    Missing,
    Reply,
    Transient,
    check_length,
    failure_for,
    reply_from,
)
from lazyclip._io.source import Stamp
from lazyclip._runtime.lru import Lru
from lazyclip._runtime.process import no_fork, per_process
from lazyclip._runtime.settings import (
    REMOTE_CONCURRENCY,
    REMOTE_TIMEOUT,
)
from lazyclip.errors import BackendError, UsageError

R = TypeVar("R")

# A response slower than this has stalled, even if bytes still trickle in.
_SLOWEST_BYTES_PER_SECOND = 16 << 10
# In the names of the exceptions that AWS's and Google's clients raise.
_DENIALS = ("Credential", "Token", "RefreshError")
_VERSION_KEYS = ("generation", "ETag", "etag", "mtime", "last_modified", "LastModified", "created")


def _range(start: int, stop: int) -> str:
    return f"bytes={start}-{stop - 1}"


def _configured(*schemes: str) -> dict[str, Any]:
    from fsspec.config import conf

    return {name: value for scheme in schemes for name, value in conf.get(scheme, {}).items()}


class Store:
    """Any file system. It costs a second request, to learn which version was read."""

    def __init__(self, scheme: str, **options: Any) -> None:
        import fsspec

        self.fs = fsspec.filesystem(scheme, skip_instance_cache=True, **options)

    def get(self, url: str, start: int, stop: int) -> Reply:
        data = self.fs.cat_file(url, start=start, end=stop)
        stamp = self._stamp(url)
        if len(data) != max(0, min(stop, stamp.size) - start):
            raise Transient("the response had the wrong length")
        return Reply(start, data, stamp)

    def _stamp(self, url: str) -> Stamp:
        self.fs.invalidate_cache()
        info = self.fs.info(url)
        if info["type"] == "directory":
            raise IsADirectoryError
        return Stamp(info["size"], next((str(info[k]) for k in _VERSION_KEYS if info.get(k)), ""))

    def list(self, url: str) -> list[str]:
        self.fs.invalidate_cache()
        root = self.fs._strip_protocol(url).rstrip("/")
        names = (name for name in self.fs.find(url) if name.startswith(root + "/"))
        return [url.rstrip("/") + name[len(root) :] for name in names if not name.endswith("/")]

    def _run(self, request: Callable[[], Awaitable[R]], count: int) -> R:
        import asyncio

        limit = 2 * REMOTE_TIMEOUT.exact + count / _SLOWEST_BYTES_PER_SECOND

        async def bounded() -> R:
            async with asyncio.timeout(limit):
                return await request()

        return asyncio.run_coroutine_threadsafe(bounded(), self.fs.loop).result()

    def classify(self, error: Exception) -> Failure:
        name = type(error).__name__
        if isinstance(error, FileNotFoundError):
            return Missing(name)
        if isinstance(error, IsADirectoryError):
            return Failure("it is a folder")
        if isinstance(error, PermissionError) or any(word in name for word in _DENIALS):
            return Denied(name)
        if isinstance(error, TimeoutError) or "Timeout" in name:
            return Transient("the request timed out")
        if "Certificate" in name or "SSL" in name:
            return Failure(f"the TLS connection was refused ({name})")
        if isinstance(error, ValueError | TypeError | NotImplementedError):
            return Failure(f"the URL or the storage options are not valid ({name})")
        return Transient(f"the connection failed ({name})")


class Web(Store):
    """A file system with an aiohttp session."""

    async def _session(self) -> Any:
        return await self.fs._set_session()

    def request(
        self, url: str, start: int, stop: int, options: dict[str, Any]
    ) -> tuple[Reply, str]:
        """Returns the URL that answered too, after any redirects."""
        import aiohttp
        import yarl

        seconds = REMOTE_TIMEOUT.exact
        timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
        ours = {"Range": _range(start, stop), "Accept-Encoding": "identity"}
        options = {"timeout": timeout, **options, "headers": {**options.get("headers", {}), **ours}}

        async def request() -> tuple[Reply, str]:
            session = await self._session()
            async with session.get(yarl.URL(url, encoded=True), **options) as response:
                status, headers = response.status, response.headers
                if status == 416:  # The file ends before `start`.
                    size = headers.get("Content-Range", "").rpartition("/")[2]
                    return Reply(start, b"", Stamp(int(size) if size.isdecimal() else 0, "")), url
                if status not in (200, 206) or (status == 206 and "Content-Range" not in headers):
                    raise failure_for(status, headers.get("Retry-After", ""))
                parts, length = [], 0
                if status == 200:
                    check_length(response.content_length or 0)
                async for part in response.content.iter_any():
                    parts.append(part)
                    length += len(part)
                    if length > stop - start:
                        check_length(length)
                return reply_from(headers, b"".join(parts), start), str(response.url)

        return self._run(request, max(stop - start, 1 << 20))


class Http(Web):
    def __init__(self, scheme: str) -> None:
        import aiohttp

        async def get_client(**options: Any) -> Any:
            options.setdefault("trust_env", any(n.lower().endswith("_proxy") for n in os.environ))
            if "connector" not in options:
                options["connector"] = aiohttp.TCPConnector(limit=0)  # Our pool is the bound.
            return aiohttp.ClientSession(**options)

        super().__init__(scheme, **{"get_client": get_client} | _configured("http", "https"))

    def get(self, url: str, start: int, stop: int) -> Reply:
        return self.request(urls.private(url), start, stop, self.fs.kwargs)[0]

    async def _session(self) -> Any:
        return await self.fs.set_session()

    def list(self, url: str) -> list[str]:
        return []  # HTTP has no listing, and the links on an index page may lead anywhere.


class S3(Store):
    def __init__(self, scheme: str) -> None:
        seconds = REMOTE_TIMEOUT.exact
        ours = {
            "max_pool_connections": REMOTE_CONCURRENCY.value,
            "retries": {"total_max_attempts": 1},
            "connect_timeout": seconds,
            "read_timeout": seconds,
        }
        theirs = _configured("s3", "s3a").get("config_kwargs", {})
        super().__init__(scheme, config_kwargs=ours | theirs)
        self.fs.retries = 1  # Or three layers of retries would multiply.
        self.fs.connect()

    def get(self, url: str, start: int, stop: int) -> Reply:
        bucket, key, version = self.fs.split_path(url)
        options = {"Bucket": bucket, "Key": key, "Range": _range(start, stop)}
        options |= {"VersionId": version} if version else {}

        async def request() -> Reply:
            response = await self.fs._call_s3("get_object", self.fs.kwargs, **options)
            try:
                if "ContentRange" not in response:
                    check_length(response.get("ContentLength", 0))
                data = await response["Body"].read()
            finally:
                response["Body"].close()
            return reply_from(response["ResponseMetadata"]["HTTPHeaders"], data, start)

        try:
            return self._run(request, stop - start)
        except OSError as error:
            if self._status(error) != 416:
                raise
        return Reply(start, b"", self._stamp(url))

    @staticmethod
    def _status(error: Exception) -> int | None:
        response = getattr(error.__cause__ or error, "response", None)
        metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        return metadata.get("HTTPStatusCode")

    def classify(self, error: Exception) -> Failure:
        status = self._status(error)
        if status is None or isinstance(error, PermissionError):
            return super().classify(error)
        return failure_for(status)


class Gcs(Web):
    def get(self, url: str, start: int, stop: int) -> Reply:
        # Not through gcsfs's own call, whose retries would multiply ours.
        billing = urlencode(self.fs._get_params({}))
        link = self.fs.url(url) + "&" * bool(billing) + billing
        return self.request(link, start, stop, {"headers": self.fs._get_headers(None)})[0]

    def classify(self, error: Exception) -> Failure:
        if isinstance(code := getattr(error, "code", None), int):
            return failure_for(code)
        return failure_for(403) if str(error).startswith("Forbidden") else super().classify(error)


class Hub(Store):
    """Asks the Hub where a file is once, and its storage from then on: the Hub limits its rate."""

    def __init__(self, scheme: str) -> None:
        super().__init__(scheme)
        self._http = Http("https")
        self._targets: Lru[str] = Lru(1 << 15)

    def get(self, url: str, start: int, stop: int) -> Reply:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        # A file is first opened at its start, and must then be the present one.
        if start and (target := self._targets.get(url)):
            try:
                return self._http.request(target, start, stop, {})[0]
            except Failure:  # Such links expire.
                self._targets.put(url, "")
        file = self.fs.resolve_path(url)
        if hasattr(file, "repo_id"):
            repo = {"repo_type": file.repo_type, "revision": file.revision}
            link = hf_hub_url(file.repo_id, file.path_in_repo, endpoint=self.fs.endpoint, **repo)
        else:
            link = self.fs.url(url)
        headers = build_hf_headers(token=self.fs.token)
        reply, target = self._http.request(link, start, stop, {"headers": headers})
        self._targets.put(url, "" if urlsplit(target).netloc == urlsplit(link).netloc else target)
        return reply

    def classify(self, error: Exception) -> Failure:
        status = getattr(getattr(error, "response", None), "status_code", None)
        return failure_for(status) if isinstance(status, int) else super().classify(error)


_KINDS: dict[str, Callable[[str], Store]] = {
    **dict.fromkeys(("http", "https"), Http),
    **dict.fromkeys(("s3", "s3a"), S3),
    **dict.fromkeys(("gs", "gcs"), Gcs),
    "hf": Hub,
}

_stores = per_process(dict[str, Store])
_lock = per_process(threading.Lock)


def forget(url: str | None = None) -> None:
    """Have the next request read the configuration again, and make new connections."""
    if url is None:
        _stores().clear()
    else:
        _stores().pop(url.partition("://")[0], None)


def store_for(url: str) -> Store:
    scheme = url.partition("://")[0]
    if store := _stores().get(scheme):
        return store
    with _lock(), no_fork():
        return _stores().get(scheme) or _stores().setdefault(scheme, _connect(scheme, url))


def _connect(scheme: str, url: str) -> Store:
    try:
        import fsspec

        if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
            raise UsageError(f"{url}: fsspec has no scheme {scheme}://. Check the URL.")
        return _KINDS.get(scheme, Store)(scheme)
    except ImportError as error:
        remedy = 'Run `pip install ".[remote]"` in the lazyclip clone'
        remedy += "" if scheme in _KINDS else f", and install fsspec's package for {scheme}://"
        raise BackendError(f"{url} needs a package that is not installed. {remedy}.") from error
    except UsageError:
        raise
    except Exception as error:
        name = type(error).__name__
    raise UsageError(
        f"{url}: the client for {scheme}:// did not start ({name}). Check its credentials and "
        f"options, for example by calling fsspec.filesystem({scheme!r})."
    )
