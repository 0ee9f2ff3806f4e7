"""Frames that show their own number on a background that does not compress."""

import numpy as np

SIDE = 32
_BACKGROUND = np.random.default_rng(0).integers(256, size=(3, SIDE, SIDE), dtype=np.uint8)


def frame(number, channels=1):
    picture = _BACKGROUND[:channels].copy()
    picture[:, 0, :4] = np.frombuffer(np.uint32(number).tobytes(), np.uint8)
    picture[:, 1 + number % 31, number // 31 % 32] ^= 0xFF
    return picture


def stack(number, depth=4, channels=1, last=False):
    joined = np.concatenate([frame(number + age, channels) for age in range(depth)])
    return joined.transpose(1, 2, 0) if last else joined
