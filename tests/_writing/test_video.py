"""The one check of written video, for datasets and for `optimize`."""

from fractions import Fraction

import numpy as np
import pytest

from lazyclip import DamagedVideoError
from lazyclip._codec.base import Picture
from lazyclip._codec.encoder import EncoderSetup
from lazyclip._writing import video

SHAPE = (32, 32, 3)


def scene(count):
    """A pattern that drifts, so that each frame differs from the next."""
    phase = np.arange(32) / 3 + np.arange(count)[:, None, None] / 2 + np.arange(32)[:, None] / 5
    return (128 + 100 * np.sin(phase))[..., None].repeat(3, 3).astype(np.uint8)


def checked(path, source, written, crf):
    setup = EncoderSetup("h264", crf, 4, Picture(*SHAPE), live=False)
    sampler = video.Sampler(len(source), SHAPE, np.uint8, crf is None)
    for block in np.array_split(source, 3):
        sampler.take(block)
    with video.muxing(path, setup, Fraction(30), Fraction(1, 30)) as muxer:
        for packet in video.ClipEncoder(setup, 1).encode(written, True):
            muxer.append(*packet)
    copy = video.open_written("clip", path, np.arange(len(source)) / 30)
    return video.check("clip", copy, 0, sampler.samples)


def late_from(first):
    return lambda frames: np.concatenate([frames[:first], frames[first - 1 : -1]])


def nearer_the_next(frames):
    """Its squared error is about 100, against 20 from the next frame."""
    following = np.concatenate([frames[1:], frames[-1:]])
    return (frames + 0.7 * (following - frames.astype(float))).astype(np.uint8)


@pytest.mark.parametrize(
    "count, crf, change, message",
    [
        (8, None, lambda frames: frames ^ (frames == frames.max()), "is not exact"),
        (8, 20, lambda frames: frames[:-1], "has 7 frames in place of 8"),
        (8, 20, lambda frames: 255 - frames, "does not show"),
        (8, 20, late_from(1), "out of step"),
        (8, 20, lambda frames: frames[[0, 1, 2, 3, 5, 4, 6, 7]], "out of step"),
        (2000, 20, late_from(1700), "out of step"),
        (40, 10, nearer_the_next, "out of step"),
    ],
)
def test_wrong_frames_are_refused(tmp_path, count, crf, change, message):
    source = scene(count) // 2 if change is nearer_the_next else scene(count)
    with pytest.raises(DamagedVideoError, match=message):
        checked(tmp_path / "clip.mp4", source, change(source), crf)


def specks(count):
    frames = np.zeros((count, *SHAPE), np.uint8)
    rows, columns = np.random.default_rng(0).integers(32, size=(2, count))
    frames[np.arange(count), rows, columns] = 255
    return frames


def noise(count):
    return np.random.default_rng(0).integers(256, size=(count, *SHAPE), dtype=np.uint8)


@pytest.mark.parametrize("make", [scene, specks, noise])
@pytest.mark.parametrize("count, crf", [(1, 20), (2, 40), (9, None), (600, 40)])
def test_right_frames_pass_however_coarse(tmp_path, make, count, crf):
    error = checked(tmp_path / "clip.mp4", make(count), make(count), crf)
    assert error == 0 if crf is None else error < 128**2
