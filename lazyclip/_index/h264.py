"""The two facts that we need from deep inside H.264's headers."""

from __future__ import annotations

import functools
from itertools import islice

_PROFILES_WITHOUT_CHROMA_FORMAT = (66, 77, 88)


def _unescape(unit: bytes) -> bytes:
    return unit.replace(b"\0\0\3", b"\0\0")


def has_recovery_point(sei: bytes) -> bool:
    """Whether one of the unit's messages says that decoding can start at this picture."""
    rest = _unescape(sei[1:])
    while len(rest) > 2 and rest[0] != 6:
        body = rest[1:].lstrip(b"\xff") or b"\0"  # Each such byte adds 255 to the size.
        rest = body[1 + 255 * (len(rest) - 1 - len(body)) + body[0] :]
    return len(rest) > 2


@functools.lru_cache(maxsize=64)
def allows_fields(sps: bytes) -> bool:
    """Whether this is a sequence parameter set whose frame_mbs_only_flag is clear."""
    if len(sps) < 5 or sps[0] & 0x1F != 7:
        return False
    bits = (bit for byte in _unescape(sps[4:]) for bit in f"{byte:08b}")

    def read(layout: str) -> int:
        """Pass over flags (f) and exp-Golomb numbers (n), and return the last."""
        for kind in layout:
            zeros = 0
            while kind == "n" and next(bits, "1") == "0":
                zeros += 1
            digits = "".join(islice(bits, zeros if kind == "n" else 1))
            value = int("1" + digits, 2) - 1 if kind == "n" else int(digits or "1")
        return value

    read("n")
    if sps[1] not in _PROFILES_WITHOUT_CHROMA_FORMAT:
        full_chroma = read("n") == 3
        scaling_lists = read("f" * full_chroma + "nnff") * (12 if full_chroma else 8)
        for number in range(scaling_lists):
            scale, left = 8, read("f") * (16 if number < 6 else 64)
            while scale and left:
                code = read("n")
                scale, left = (
                    (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256,
                    left - 1,
                )
    order_type = read("nn")
    cycle = min(read("fnnn"), 255) if order_type == 1 else order_type == 0
    return not read("n" * cycle + "nfnnf")
