"""Binds the four tensors of a reference to a recording, so that a torn row can be told.

A storage writes a row one tensor at a time, and a save reads it so. A row may therefore end up
with the record of one write and the numbers of another. So a version 2 record ends in a copy of
its frame and episode, with a check, and `guard` is tagged with that check:

    The tag is the record's   The numbers beside the record stand. They may have been assigned.
    It is not                 The row is torn, and the record's own numbers stand.
"""

from __future__ import annotations

import operator
import struct

import numpy as np

from lazyclip._reference.record import ADDRESS_BYTES, ALTERED, SEALED, VERSION_AT
from lazyclip.errors import UsageError

# `guard` holds this, to show what casts the integers beside it have been through.
# float64 keeps it, float32 drops its last bit, and anything narrower destroys it.
GUARD = 2**40 + 2**17 + 1
# The bits of `guard` that hold the tag. float32 keeps the high ones.
_HIGH, _LOW = 2**40 - 2**18, 2**11 - 2
TAG = _HIGH | _LOW

# In 64-bit words of a record.
_NUMBERS, _CHECK = slice(ADDRESS_BYTES // 8, -1), -1
_WEIGHTS = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93], np.uint64
).view(np.int64)
_PLAIN_WEIGHTS = _WEIGHTS.tolist()


def is_sealed(records: np.ndarray) -> np.ndarray:
    return records[:, VERSION_AT] == SEALED


def numbers(records: np.ndarray) -> np.ndarray:
    """A view of each record's frame, episode start and episode stop."""
    return records.view("<i8")[:, _NUMBERS]


def _checks(records: np.ndarray) -> np.ndarray:
    # The first word holds the CRC-32 of the address.
    return records.view("<i8")[:, 0] * _WEIGHTS[0] + numbers(records) @ _WEIGHTS[1:]


def is_whole(records: np.ndarray) -> np.ndarray:
    return _checks(records) == records.view("<i8")[:, _CHECK]


def guards(records: np.ndarray) -> np.ndarray:
    return records.view("<i8")[:, _CHECK] >> 23 & TAG | GUARD


def expected_guards(records: np.ndarray) -> np.ndarray:
    """The guard that was written with each record. Raises if a seal is broken."""
    sealed, whole = is_sealed(records), is_whole(records)
    if whole.all():
        return guards(records)
    if (sealed & ~whole).any():
        raise UsageError(ALTERED)
    return np.where(sealed, guards(records), GUARD)


def close(records: np.ndarray) -> np.ndarray:
    """Give records the check of their `numbers`, in place, and return their guards."""
    records.view("<i8")[:, _CHECK] = _checks(records)
    return guards(records)


def close_one(record: bytes, frame: int, start: int, stop: int) -> tuple[bytes, int]:
    """Like `close`, for one record that has no numbers yet. NumPy would take far longer."""
    words = int.from_bytes(record[:8], "little"), frame, start, stop
    check = sum(map(operator.mul, words, _PLAIN_WEIGHTS)) % 2**64
    sealed = record[:ADDRESS_BYTES] + struct.pack("<qqqQ", frame, start, stop, check)
    return sealed, check >> 23 & TAG | GUARD


def is_torn(records: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Whether each guard in `given` was written with another record."""
    expected = np.where(is_sealed(records), guards(records), GUARD)
    return (expected ^ given) & (_HIGH | _LOW * (given & 1)) != 0
