"""Splits a URL into the part that references may hold, and secrets that stay in this process."""

from __future__ import annotations

import hashlib
import re
from urllib.parse import quote, unquote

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

# How S3 and Google Cloud Storage name one version of an object.
_VERSION = re.compile(r"(?:\?versionid=|\?generation=|#(?=\d+$))([^&]+)$", re.IGNORECASE)

# A URL that lost its shape, as by `Path(url)`, a stray space or quote, or a missing scheme.
_MISTYPED = re.compile(
    r"""
    (^|[\s"'<(/]) (https?|s3a?|gs|gcs|hf|az|abfss?|ftp) (:[/\\] | ;?//)
    | ^ [^/:]+ : [^/]* @ [\w.:-]+ /
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SECRET_PARAMETER = re.compile(
    r"([?&;]|%3F|%26)[\w-]*(sig|signature|token|key|secret|password|credential)(=|%3D)",
    re.IGNORECASE,
)
# A password with `/`, `?` or `#` in it ends the host early, so that the true one seems a folder.
_SPLIT_PASSWORD = re.compile(
    r"""
    [^:]+:// (?! [^/?#]*@ ) (
        [^/?#:\[]* : (?! \d* ([/?#]|$) )
        | (?! localhost\b ) [^/?#.\[]* [/?#] [^@]* @ [\w-]+ (\.[\w-]+)+ (:\d+)? /
    )
    """,
    re.VERBOSE,
)

# From the public form to the user's: all that precedes the query, and the query.
_given = per_process(dict[str, tuple[str, str]], inherited=True)


def holds_secret(text: str) -> bool:
    """Whether text that may be a URL, however mistyped, could hold a secret."""
    return bool(_MISTYPED.search(text) or _SECRET_PARAMETER.search(text))


def mistyped(text: str, cause: str) -> UsageError:
    """An error that shows only the name of the file, as any other part may be the secret."""
    names = re.findall(r"/([\w.-]+\.\w{2,7})(?:$|[?&;%\s\"'>])", text.rpartition("@")[2])
    subject = f"The URL of {names[0]}" if names else "A URL"
    return UsageError(f"{subject} {cause} It is not shown, as it may hold a secret.")


def without_version(url: str) -> tuple[str, str]:
    """The URL of an object in a bucket, and the version that it names, if any."""
    match = _VERSION.search(url)
    if match is None or (match[0][0] == "#" and url.startswith("s3")):
        return url, ""
    return url[: match.start()], unquote(match[1])


def _with_query(url: str, query: str) -> str:
    return f"{url}?{query}" if query else url


def public(url: str) -> str:
    """The form of `url` without secrets. `private` gives them back, in this process."""
    match = _PARTS.match(url)
    assert match is not None
    scheme, user, place, query = match.groups("")
    scheme = scheme.lower()
    if scheme not in ("http", "https"):
        # A secret key may hold slashes, which hide it from the usual syntax.
        if re.match(r"[^:]+://[^/@]*:(?!\d+/)[^@]*@", url) or _SECRET_PARAMETER.search(url):
            raise UsageError(
                f"A {scheme}:// URL holds a password or key, which references would store. "
                "Put it in the environment or in fsspec's configuration instead."
            )
        return scheme + url[len(scheme) :]
    if _SPLIT_PASSWORD.match(url) or "@" in place.partition("/")[0]:
        raise mistyped(url, "has no clear host. Percent-encode any /, ?, # or @ in its password.")
    if _SECRET_PARAMETER.search(place) or _MISTYPED.match(place):
        raise mistyped(url, "is malformed. It needs one scheme, and a ? before its query.")
    if _WITHHELD in query:
        return url
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in query.split("&") if pair]
    names = {name for name, _ in pairs}
    signing = {name for mark in names & _SIGNING.keys() for name in _SIGNING[mark].split()}
    signing |= {name for name in names if name.startswith(("x-amz-", "x-goog-"))}
    kept = [pair for name, pair in pairs if name in _HARMLESS]
    # Any other parameter may be a secret, or may be what tells two videos apart.
    unknown = [pair for name, pair in pairs if name not in _HARMLESS | signing]
    if unknown:
        digest = hashlib.blake2b(ascii((place, unknown)).encode(), digest_size=8)
        kept.append(_WITHHELD + digest.hexdigest())
    result = _with_query(f"{scheme}://{place}", "&".join(kept))
    if user or signing or unknown:
        login = f"{user}@" if user else ""
        _given()[result.rstrip("/")] = (f"{scheme}://{login}{place}", query)
    return result


def private(url: str) -> str:
    """What to request for a public HTTP URL. A folder's secrets apply to the files under it."""
    prefix, given = url, _given()
    while given and prefix not in given and "/" in prefix:
        prefix = prefix.rpartition("/")[0]
    if prefix in given:
        base, query = given[prefix]
        below = url[len(prefix) :]
        url = _with_query(base.rstrip("/") + below if below else base, query)
    elif _WITHHELD in url:
        raise VideoAccessError(
            f"{url}: the URL's query may be a secret, so references don't hold it. Call "
            "VideoClipRef.from_file(url) with the full URL once in this process."
        )
    # Escapes that are already there must stay as they are: a signature covers them.
    url = re.sub("%(?![0-9a-fA-F]{2})", "%25", url)
    return quote(url, safe="%/:?@!$&'()*+,;=[]", errors="surrogateescape")
