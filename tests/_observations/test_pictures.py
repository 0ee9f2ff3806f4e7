"""The one rule for a picture's shape."""

import pytest

from lazyclip._observations.pictures import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    NO_CHANNELS,
    axes,
    likely_height,
)


@pytest.mark.parametrize(
    ("shape", "in_torch", "elsewhere"),
    [
        ((32, 48), NO_CHANNELS, NO_CHANNELS),
        ((3, 32, 48), CHANNELS_FIRST, CHANNELS_FIRST),
        ((1, 32, 48), CHANNELS_FIRST, CHANNELS_FIRST),
        ((32, 48, 3), CHANNELS_LAST, CHANNELS_LAST),
        ((32, 48, 1), CHANNELS_LAST, CHANNELS_LAST),
        ((8, 8, 3), CHANNELS_LAST, CHANNELS_LAST),
        ((3, 32, 3), CHANNELS_FIRST, CHANNELS_LAST),
        ((1, 32, 3), CHANNELS_FIRST, CHANNELS_LAST),
        ((4, 32, 48), None, None),
        ((32,), None, None),
        ((2, 3, 32, 48), None, None),
    ],
)
def test_axes(shape, in_torch, elsewhere):
    assert (axes(shape, "first"), axes(shape, "last")) == (in_torch, elsewhere)


def test_a_caller_may_accept_alpha():
    assert axes((32, 48, 4), channels=(1, 3, 4)) == CHANNELS_LAST


@pytest.mark.parametrize(
    ("shape", "avoid", "height"),
    [
        ((4, 84, 84), -1, 1),
        ((84, 84, 12), -1, 0),
        ((4, 32, 32, 3), -1, 1),
        ((32, 32, 3, 4), -1, 0),
        ((8, 8, 8), -1, 1),
        ((8, 8, 8), 2, 0),
        ((8, 8, 8), 1, None),
        ((8,), -1, None),
    ],
)
def test_likely_height(shape, avoid, height):
    assert likely_height(shape, avoid) == height
