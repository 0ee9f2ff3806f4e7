"""How a reference shows itself, at a prompt and in a notebook."""

from __future__ import annotations

import base64
import io
import os
from html import escape
from typing import Any

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._reference import sheet as _sheet
from lazyclip._reference.rows import References, group_rows
from lazyclip.errors import LazyClipError

_FILES_LISTED, _RANGES_LISTED, _THUMBNAILS = 4, 4, 8


def frame_ranges(frames: Ints, most: int | None = None) -> str:
    """Such as "0-39, 52", in the order given."""
    breaks = np.flatnonzero((np.diff(frames) != 1) | (frames[:-1] < 0))
    firsts, lasts = frames[np.append(0, breaks + 1)], frames[np.append(breaks, -1)]
    pairs = zip(firsts[:most].tolist(), lasts[:most].tolist(), strict=True)
    listed = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in pairs)
    return listed + (", ..." if most is not None and len(firsts) > most else "")


def text(ref: Any) -> str:
    """Reads no video, and never raises: debuggers and error messages call it."""
    head = f"VideoClipRef(batch_size={list(ref.shape)}"
    try:
        rows = References.of(ref)
    except (LazyClipError, AttributeError):
        return f"{head}, with rows that are unwritten, padding or altered)"
    listed = group_rows(rows.which, np.flatnonzero(rows.which < _FILES_LISTED))
    parts = [
        f"{_sheet.printable(rows.addresses[file].path)}: frame{'s' * (len(mine) > 1)} "
        + frame_ranges(rows.frames[mine], _RANGES_LISTED)
        for file, mine in listed
    ]
    if len(rows.addresses) > _FILES_LISTED:
        parts.append(f"and {len(rows.addresses) - _FILES_LISTED:,} more sources")
    return (",\n    " if len(parts) > 1 else ", ").join([head, *parts]) + ")"


def html(ref: Any) -> str:
    summary = f"<pre>{escape(text(ref))}</pre>"
    if not ref.shape.numel():
        return summary
    try:
        shown = _sheet.spread(References.of(ref).request(None), _THUMBNAILS)
        thumbnails, labels = _sheet.strip(shown, 112)
        if len(ref.sources) > 1:
            for place, number in enumerate(shown.which):
                address: Any = shown.videos[number]
                labels[place] += f"\n{os.path.basename(address.path)[-20:]}"
    except LazyClipError as error:
        return f"{summary}<p>{escape(str(error))}</p>"
    picture = io.BytesIO()
    _sheet.contact_sheet(thumbnails, labels, _THUMBNAILS).save(picture, "PNG")
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'{summary}<img src="data:image/png;base64,{encoded}">'
