"""Splits a URL into the part that references may hold, and secrets that stay in this process."""

from __future__ import annotations

import hashlib
import re
from urllib.parse import quote

from lazyclip._runtime.process import per_process
from lazyclip.errors import UsageError, VideoAccessError

_PARTS = re.compile(r"([^:]+)://(?:([^/?#]*)@)?([^?#]*)(?:\?([^#]*))?", re.DOTALL)
_WITHHELD = "lazyclip-withheld="
_HARMLESS = {"alt", "dl", "download", "generation", "raw", "snapshot", "versionid"}
# These grant access and never select an object, so a renewed URL names the same video.
_SIGNING = {
    "signature": "signature expires policy key-pair-id awsaccesskeyid googleaccessid",
    "sig": "sig sv ss srt sp se st spr sr si sip sdd ses skoid sktid skt ske sks skv",
}

# From the public form to the user's: all that precedes the query, and the query.
_given = per_process(dict[str, tuple[str, str]], inherited=True)


def public(url: str) -> str:
    """The form of `url` without secrets. `private` gives them back, in this process."""
    match = _PARTS.match(url)
    assert match is not None
    scheme, user, place, query = match.groups("")
    scheme = scheme.lower()
    if scheme not in ("http", "https"):
        # A secret key may hold slashes, which hide it from the usual syntax.
        if re.match(r"[^:]+://[^/@]*:(?!\d+/)[^@]*@", url):
            raise UsageError(
                f"A {scheme}:// URL holds a password or key, which references would store. "
                "Put it in the environment or in fsspec's configuration instead."
            )
        return scheme + url[len(scheme) :]
    if _WITHHELD in query:
        return url
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in query.split("&") if pair]
    names = {name for name, _ in pairs}
    signing = {name for mark in names & _SIGNING.keys() for name in _SIGNING[mark].split()}
    signing |= {name for name in names if name.startswith(("x-amz-", "x-goog-"))}
    kept = [pair for name, pair in pairs if name in _HARMLESS]
    # Any other parameter may be a secret, or may be what tells two videos apart.
    if unknown := [pair for name, pair in pairs if name not in _HARMLESS | signing]:
        digest = hashlib.blake2b(ascii((place, unknown)).encode(), digest_size=8)
        kept.append(_WITHHELD + digest.hexdigest())
    result = f"{scheme}://{place}" + "?" * bool(kept) + "&".join(kept)
    if user or signing or unknown:
        _given()[result.rstrip("/")] = (f"{scheme}://{user}{'@' * bool(user)}{place}", query)
    return result


def private(url: str) -> str:
    """What to request for a public HTTP URL. A folder's secrets apply to the files under it."""
    prefix, given = url, _given()
    while given and prefix not in given and "/" in prefix:
        prefix = prefix.rpartition("/")[0]
    if prefix in given:
        base, query = given[prefix]
        below = url[len(prefix) :]
        url = (base.rstrip("/") + below if below else base) + "?" * bool(query) + query
    elif _WITHHELD in url:
        raise VideoAccessError(
            f"{url}: the URL's query may be a secret, so references don't hold it. Call "
            "VideoClipRef.from_file(url) with the full URL once in this process."
        )
    # Escapes that are already there must stay as they are: a signature covers them.
    url = re.sub("%(?![0-9a-fA-F]{2})", "%25", url)
    return quote(url, safe="%/:?@!$&'()*+,;=[]", errors="surrogateescape")
