"""Reads a dataset's JSON and parquet files, from wherever a source can reach."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from lazyclip._io.locate import open_source
from lazyclip._io.replies import raise_if_short
from lazyclip._io.source import ByteSource
from lazyclip.errors import BackendError, InvalidVideoError, LazyClipError, VideoNotFoundError

T = TypeVar("T")


def arrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise BackendError(
            'LeRobot datasets need pyarrow. Run `pip install ".[lerobot]"` in the lazyclip clone, '
            'or `pip install "./core[lerobot]"` to do without TorchRL.'
        ) from error
    return pyarrow


def missing(path: str) -> VideoNotFoundError:
    return VideoNotFoundError(f"{path} does not exist. Finish copying or downloading the dataset.")


def _refuse_placeholder(name: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise InvalidVideoError(
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
        )


def _text(path: str) -> str:
    source = open_source(path)
    try:
        data = source.read(0, source.stamp().size)
    except VideoNotFoundError:
        raise missing(path) from None
    _refuse_placeholder(source.name, data)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InvalidVideoError(
            f"{source.name} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None


def _object(text: str, path: str, first_line: int) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidVideoError(
            f"{path}, line {first_line + error.lineno - 1}, is not valid JSON: {error.msg}. "
            "Correct it, or restore the file."
        ) from None
    except (RecursionError, ValueError):
        raise InvalidVideoError(
            f"{path}, line {first_line}, is nested too deeply, or has a number of thousands of "
            "digits. Correct it, or restore the file."
        ) from None
    if not isinstance(value, dict):
        raise InvalidVideoError(
            f"{path}, line {first_line}, should hold a JSON object. Restore the file."
        )
    return value


def read_json(path: str) -> dict[str, Any]:
    return _object(_text(path), path, 1)


def read_json_lines(path: str, parse: Callable[[dict[str, Any]], T]) -> list[T]:
    """What `parse` makes of each line. Its failures are blamed on that line."""
    parsed = []
    # str.splitlines would also break at characters that JSON allows inside a string.
    for number, line in enumerate(io.StringIO(_text(path), newline=None), 1):
        # Files joined with `cat` keep a byte order mark at each seam.
        line = line.lstrip("\ufeff").strip()
        if line:
            with expecting(f"{path}, line {number},"):
                parsed.append(parse(_object(line, path, number)))
    return parsed


@contextmanager
def expecting(path: str) -> Iterator[None]:
    """Blame the file for entries that are absent or of the wrong type."""
    try:
        yield
    except LazyClipError:
        raise
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
        raise InvalidVideoError(f"{path} {cause}. Correct it, or restore the file.") from error


@contextmanager
def open_parquet(source: ByteSource, metadata: Any = None) -> Iterator[Any]:
    """Yield a `pyarrow.parquet.ParquetFile`. Passing its `metadata` saves parsing that again."""
    pa = arrow()
    try:
        with source.open() as file:
            yield pa.parquet.ParquetFile(file, metadata=metadata, pre_buffer=False)
    except VideoNotFoundError:
        raise missing(source.name) from None
    except LazyClipError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise_if_short(error, source.name)
        _refuse_placeholder(source.name, source.read(0, 64))
        raise InvalidVideoError(
            f"{source.name} is not a whole parquet file ({str(error).strip()}). Copy or "
            "download it again. A recording that was not finalized leaves such files."
        ) from error
