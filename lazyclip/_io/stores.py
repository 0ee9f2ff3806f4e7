"""One attempt at one request, on each kind of fsspec file system.

`cat_file` hides the response's headers, and only they say which range of which version of an
object arrived. So the common stores are asked one level down, with fsspec's own client and options.
"""

from __future__ import annotations

import asyncio
import base64
import netrc
import os
import string
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

from lazyclip._io import replies, urls
from lazyclip._io.replies import Denied, Failure, Missing, Reply, Transient, failure_for
from lazyclip._io.source import Stamp
from lazyclip._runtime.lru import Lru
from lazyclip._runtime.process import no_fork, per_process
from lazyclip._runtime.settings import REMOTE_CONCURRENCY, REMOTE_TIMEOUT
from lazyclip.errors import BackendError, UsageError

R = TypeVar("R")

# A response slower than this has stalled, even if bytes still trickle in.
_SLOWEST_BYTES_PER_SECOND = 16 << 10
# In the names of the exceptions that AWS's and Google's clients raise.
_DENIALS = ("Credential", "Token", "RefreshError")
_VERSION_KEYS = ("generation", "ETag", "etag", "mtime", "last_modified", "LastModified", "created")

# From a file on the Hub to the signed link that serves it. Forked workers spend no quota on these.
links = per_process(lambda: Lru[str](1 << 15), inherited=True)


class Store:
    """Any file system. It costs a second request, to learn which version was read."""

    def __init__(self, scheme: str, **defaults: Any) -> None:
        """The user's configuration overrides `defaults`: those that are dicts, key by key."""
        import fsspec

        options = fsspec.config.apply_config(fsspec.get_filesystem_class(scheme), {})
        for name, ours in defaults.items():
            theirs = options.get(name) or ours
            options[name] = ours | theirs if isinstance(ours, dict) else theirs
        self.fs = fsspec.filesystem(scheme, **options | {"skip_instance_cache": True})

    def get(self, url: str, start: int, stop: int) -> Reply:
        data = self.fs.cat_file(url, start=start, end=stop)
        stamp = self._stamp(url)
        if len(data) != max(0, min(stop, stamp.size) - start):
            raise Transient("the response had the wrong length")
        return Reply(start, data, stamp)

    def _forget_listings(self) -> None:
        self.fs.invalidate_cache()

    def _stamp(self, url: str) -> Stamp:
        self._forget_listings()
        info = self.fs.info(url)
        if info["type"] == "directory":
            raise IsADirectoryError
        return Stamp(info["size"], next((str(info[k]) for k in _VERSION_KEYS if info.get(k)), ""))

    def list(self, url: str) -> list[str]:
        self._forget_listings()
        root = self.fs._strip_protocol(url).rstrip("/")
        try:
            names = [name for name in self.fs.find(url) if name.startswith(root + "/")]
        except NotImplementedError:
            return []
        return [url.rstrip("/") + name[len(root) :] for name in names if not name.endswith("/")]

    def _run(self, request: Callable[[], Awaitable[R]], count: int = 1 << 20) -> R:
        limit = 2 * REMOTE_TIMEOUT.exact + count / _SLOWEST_BYTES_PER_SECOND
        # Ctrl-C can leave the lock of a `Future` held, and so stop fsspec's one loop for good.
        outcome: SimpleQueue[R | Exception] = SimpleQueue()

        async def bounded() -> None:
            try:
                outcome.put(await asyncio.wait_for(request(), limit))
            except Exception as error:
                outcome.put(error)

        asyncio.run_coroutine_threadsafe(bounded(), self.fs.loop)
        result = outcome.get()
        if isinstance(result, Exception):
            raise result
        return result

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


def _same_host(url: str, other: str) -> bool:
    return urlsplit(url)[:2] == urlsplit(other)[:2]


def _session_options(*, logins: bool) -> dict[str, Any]:
    """For aiohttp's session: proxies, `logins` from .netrc, and redirects left as they were signed.

    Its own `trust_env` costs two trips to a thread per request, and refuses .netrc beside a token.
    """
    from yarl import URL

    proxies, hosts = getproxies(), {}
    with suppress(FileNotFoundError, PermissionError, netrc.NetrcParseError):
        hosts = netrc.netrc(os.environ.get("NETRC")).hosts if logins else {}

    async def prepare(request: Any, send: Callable[[Any], Awaitable[R]]) -> R:
        """Runs for each redirect too."""
        # Some servers redirect to a name with spaces in it, which no request can hold.
        url = quote(str(request.url), safe=string.punctuation, errors="surrogateescape")
        request.url = URL(url, encoded=True)
        proxy = proxies.get(request.url.scheme)
        if proxy and not request.proxy and not proxy_bypass(urlsplit(url).netloc):
            request.update_proxy(URL(proxy if "://" in proxy else f"http://{proxy}"), None, None)
        entry = hosts.get(request.url.host)
        if entry:
            login = base64.b64encode(f"{entry[0]}:{entry[2]}".encode()).decode()
            request.headers.setdefault("Authorization", f"Basic {login}")
        return await send(request)

    return {"requote_redirect_url": False, "middlewares": [prepare]}


class Http(Store):
    def __init__(self, scheme: str, *, logins: bool = True) -> None:
        import aiohttp

        ours = _session_options(logins=logins)

        async def get_client(**options: Any) -> Any:
            if "connector" not in options:
                options["connector"] = aiohttp.TCPConnector(limit=0)  # Our pool is the bound.
            return aiohttp.ClientSession(**ours | options)

        super().__init__(scheme, get_client=get_client)

    async def _session(self) -> Any:
        return await self.fs.set_session()

    async def _send(self, method: str, url: str, headers: dict[str, str], **options: Any) -> Any:
        from aiohttp import ClientTimeout
        from yarl import URL

        seconds, session = REMOTE_TIMEOUT.exact, await self._session()
        options.setdefault("timeout", ClientTimeout(sock_connect=seconds, sock_read=seconds))
        return await session.request(method, URL(url, encoded=True), headers=headers, **options)

    def follow(self, url: str, headers: dict[str, str]) -> str:
        """Where `url` redirects to. Asked with no range, or the link would serve only that one."""

        async def request() -> str:
            async with await self._send("HEAD", url, headers) as response:
                # Storage may refuse a HEAD, as its link is signed for a GET.
                if not response.ok and _same_host(str(response.url), url):
                    raise failure_for(response.status, response.headers)
                return str(response.url)

        return self._run(request)

    def read(self, url: str, start: int, stop: int, **options: Any) -> Reply:
        ours = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options["headers"] = {**options.get("headers", {}), **ours}

        async def request() -> Reply:
            async with await self._send("GET", url, **options) as response:
                status, headers = response.status, response.headers
                if status == 416:  # The file ends before `start`.
                    size = headers.get("Content-Range", "").rpartition("/")[2]
                    return Reply(start, b"", Stamp(int(size) if size.isdecimal() else 0, ""))
                if status not in (200, 206) or (status == 206 and "Content-Range" not in headers):
                    raise failure_for(status, headers)
                parts, length = [], 0
                if status == 200:
                    replies.check_length(response.content_length or 0)
                async for part in response.content.iter_any():
                    parts.append(part)
                    length += len(part)
                    if length > stop - start:
                        replies.check_length(length)
                return replies.reply_from(headers, b"".join(parts), start)

        return self._run(request, max(stop - start, 1 << 20))

    def get(self, url: str, start: int, stop: int) -> Reply:
        return self.read(urls.private(url), start, stop, **self.fs.kwargs)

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
        super().__init__(scheme, config_kwargs=ours)
        self.fs.retries = 1  # Or three layers of retries would multiply.
        self.fs.connect()

    def get(self, url: str, start: int, stop: int) -> Reply:
        options = self._object(url) | {"Range": f"bytes={start}-{stop - 1}"}

        async def request() -> Reply:
            response = await self.fs._call_s3("get_object", self.fs.kwargs, **options)
            try:
                if "ContentRange" not in response:
                    replies.check_length(response.get("ContentLength", 0))
                data = await response["Body"].read()
            finally:
                response["Body"].close()
            return replies.reply_from(response["ResponseMetadata"]["HTTPHeaders"], data, start)

        try:
            return self._run(request, stop - start)
        except OSError as error:
            if self._response(error).get("HTTPStatusCode") != 416:
                raise
        return Reply(start, b"", self._stamp(url))

    def _object(self, url: str) -> dict[str, str]:
        """s3fs drops a URL's version unless it is `version_aware`, which changes its listings."""
        url, version = urls.without_version(url)
        bucket, key, _ = self.fs.split_path(url)
        return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

    def _stamp(self, url: str) -> Stamp:
        found = self.fs.call_s3("head_object", self.fs.kwargs, **self._object(url))
        return Stamp(found["ContentLength"], found.get("ETag", ""))

    @staticmethod
    def _response(error: Exception) -> dict[str, Any]:
        response = getattr(error.__cause__ or error, "response", None)
        return response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}

    def classify(self, error: Exception) -> Failure:
        response = self._response(error)
        if "HTTPStatusCode" not in response or isinstance(error, PermissionError):
            return super().classify(error)
        return failure_for(response["HTTPStatusCode"], response.get("HTTPHeaders", {}))


class Gcs(Http):
    list = Store.list

    def __init__(self, scheme: str) -> None:
        Store.__init__(self, scheme, session_kwargs=_session_options(logins=False))

    async def _session(self) -> Any:
        return await self.fs._set_session()

    def get(self, url: str, start: int, stop: int) -> Reply:
        # Not through gcsfs's own call, whose retries would multiply ours.
        url, generation = urls.without_version(url)
        query = self.fs._get_params({"generation": generation} if generation else {})
        link = self.fs.url(url)
        if query:
            link += f"&{urlencode(query)}"
        return self.read(link, start, stop, headers=self.fs._get_headers(None))

    def classify(self, error: Exception) -> Failure:
        code = 403 if str(error).startswith("Forbidden") else getattr(error, "code", None)
        return failure_for(code, {}) if isinstance(code, int) else super().classify(error)


class Hub(Store):
    """Asks the Hub where a file is once, and its storage from then on: the Hub has a quota."""

    def __init__(self, scheme: str) -> None:
        # Ctrl-C would wait for the threads of a parallel listing, and they have no timeout.
        super().__init__(scheme, max_workers=1)
        self._http = Http("https", logins=False)
        # Threads that lack the same answer ask once: about a file, or under "" about repositories.
        self._asking: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def _forget_listings(self) -> None:
        self.fs.dircache.clear()  # And keep what is known of repositories.

    def _headers(self, link: str) -> dict[str, str]:
        from huggingface_hub.utils import build_hf_headers

        return build_hf_headers(token=self.fs.token) if _same_host(link, self.fs.endpoint) else {}

    def _resolve(self, url: str) -> str:
        from huggingface_hub import hf_hub_url

        with self._asking[""]:
            file = self.fs.resolve_path(url)
        if hasattr(file, "repo_id"):
            repo = {"repo_type": file.repo_type, "revision": file.revision}
            link = hf_hub_url(file.repo_id, file.path_in_repo, endpoint=self.fs.endpoint, **repo)
        else:
            link = self.fs.url(url)
        return self._http.follow(link, self._headers(link))

    def get(self, url: str, start: int, stop: int) -> Reply:
        known = links().get(url)
        if known:
            try:
                return self._http.read(known, start, stop, headers=self._headers(known))
            except Failure as failure:  # A refusal by the storage means that the link has expired.
                if isinstance(failure, Transient) or _same_host(known, self.fs.endpoint):
                    raise
        with self._asking[url]:
            link = links().get(url)  # Another thread may have renewed it.
            if not link or link is known:
                link = self._resolve(url)
                links().put(url, link)
        return self._http.read(link, start, stop, headers=self._headers(link))

    def classify(self, error: Exception) -> Failure:
        if type(error).__name__ == "OfflineModeIsEnabled":
            return Failure("HF_HUB_OFFLINE is set")
        if isinstance(error, FileNotFoundError):
            self.fs.invalidate_cache()  # Or a private repository stays missing after a login.
        response = getattr(error, "response", None)
        if response is not None:
            return failure_for(response.status_code, response.headers)
        return super().classify(error)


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
        links().clear()
    else:
        _stores().pop(url.partition("://")[0], None)
        links().put(url, "")


def store_for(url: str) -> Store:
    scheme = url.partition("://")[0]
    store = _stores().get(scheme)
    if store:
        return store
    with _lock(), no_fork():
        return _stores().get(scheme) or _stores().setdefault(scheme, _connect(scheme, url))


def _connect(scheme: str, url: str) -> Store:
    try:
        import fsspec.asyn

        if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
            raise UsageError(f"{url}: fsspec has no scheme {scheme}://. Check the URL.")
        with fsspec.asyn.get_lock():  # fsspec keeps its loop even if the thread did not start.
            fsspec.asyn.loop[0] = fsspec.asyn.iothread[0] and fsspec.asyn.loop[0]
        return _KINDS.get(scheme, Store)(scheme)
    except UsageError:
        raise
    except Exception as error:
        replies.raise_if_short(error, url)
        if isinstance(error, ImportError):
            remedy = 'Run `pip install ".[remote]"`, or "./core[remote]", in the lazyclip clone'
            remedy += "" if scheme in _KINDS else f", and install fsspec's package for {scheme}://"
            raise BackendError(f"{url} needs a package that is missing. {remedy}.") from error
        name = type(error).__name__
    raise UsageError(
        f"{url}: the client for {scheme}:// did not start ({name}). Check its credentials and "
        f"options, for example by calling fsspec.filesystem({scheme!r})."
    )
