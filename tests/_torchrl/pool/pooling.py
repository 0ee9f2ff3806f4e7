"""Buffers for the loader, and a check that its batches come from the pool."""

import threading
from contextlib import contextmanager
from unittest import mock

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

from lazyclip import DecodeVideoTransform, VideoClipRef
from lazyclip._decode import driver

FRAME = 3 * 48 * 64 + 64  # What a frame of `episodes` takes in a pool.
KEYS = ["frame", ("next", "frame")]


def transitions(paths):
    """Each step has its `row`, and the `number` that its frame shows."""
    videos = [VideoClipRef.from_file(path) for path in paths]
    steps = torch.cat(
        [
            TensorDict(
                frame=video[:-1],
                next={"frame": video[1:]},
                episode=torch.full([len(video) - 1], k),
                number=100 * k + torch.arange(len(video) - 1),
                batch_size=[len(video) - 1],
            )
            for k, video in enumerate(videos)
        ]
    )
    return steps.set("row", torch.arange(len(steps)))


def buffer_of(steps, batch_size=8, transform=None, storage=None, kind=ReplayBuffer, **options):
    buffer = kind(
        storage=LazyTensorStorage(200) if storage is None else storage,
        batch_size=batch_size,
        transform=DecodeVideoTransform(in_keys=KEYS) if transform is None else transform,
        **options,
    )
    buffer.extend(steps)
    return buffer


def rows(batches):
    return [batch["row"].tolist() for batch in batches]


def flat(batches):
    return [row for batch in batches for row in batch["row"].flatten().tolist()]


@contextmanager
def all_from_the_pool():
    """Yields a list of the counts of frames decoded, all of which must be in the background."""
    counts, strays, decode = [], [], driver.decode

    def logged(videos, wanted, *rest):
        background = threading.current_thread().name == "lazyclip-pool"
        (counts if background else strays).append(len(wanted.frame))
        decode(videos, wanted, *rest)

    with mock.patch.object(driver, "decode", logged):
        yield counts
    assert counts and not strays


def epoch(loader):
    with all_from_the_pool():
        return list(loader)


def assert_same(batch, expected):
    assert batch.shape == expected.shape
    assert set(batch.keys(True, True)) == set(expected.keys(True, True))
    for key, value in expected.items(True, True):
        assert (batch[key].dtype, batch[key].stride()) == (value.dtype, value.stride()), key
        assert torch.equal(batch[key], value), key
