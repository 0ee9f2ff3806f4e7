"""The rules that look at the frames."""

import tracemalloc

import av
import numpy as np
import pytest
import torch

from lazyclip import UsageError
from lazyclip.sampling import _inputs, importance_indices, scene_indices, scene_starts
from tests.numbered import X264, numbers, write_video
from tests.references import VideoClipRef, needs_torchrl


def encode(path, frames):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=30, options=dict(X264))
        stream.height, stream.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def shot(colour, places):
    """A textured picture around one colour, panned to each of `places`."""
    y, x = np.mgrid[:120, :160]
    texture = 18 * np.sin(x * np.pi / 20) + 18 * np.sin(y / 9)
    picture = (texture[..., None] + colour).astype(np.uint8)
    return [np.roll(picture, place, axis=1) for place in places]


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Cuts at 10, 20 and 22. The first changes only red."""
    shots = [((60, 60, 60), 10), ((190, 60, 60), 10), ((60, 190, 60), 2), ((60, 60, 190), 18)]
    frames = [frame for colour, length in shots for frame in shot(colour, range(length))]
    return encode(tmp_path_factory.mktemp("film") / "film.mp4", frames)


@pytest.fixture(params=["whole", "in chunks"])
def chunks(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(_inputs, "CHUNK_BYTES", 1)


def test_each_scene_gives_its_frames_once(film, chunks, backend):
    assert scene_starts(film, backend=backend).tolist() == [0, 10, 20, 22]
    assert scene_indices(film).tolist() == [0, 5, 10, 15, 20, 21, 22, 31]
    assert scene_indices(film, 3).tolist() == [0, 3, 6, 10, 13, 16, 20, 21, 22, 28, 34]
    assert scene_indices(film, 1, min_scene_len=5).tolist() == [0, 10, 20]


@needs_torchrl
def test_picks_index_the_reference_that_they_came_from(film):
    ref = VideoClipRef.from_file(film)[5:21]
    assert ref[scene_starts(ref)].frame_index.tolist() == [5, 10, 20]


def white(share):
    frame = np.zeros((10, 10, 3), np.uint8)
    frame[: round(10 * share)] = 255
    return frame


def test_the_distance_is_bhattacharyyas():
    assert scene_starts([white(0), white(0.5)]).tolist() == [0, 1]
    assert scene_starts([white(0.4), white(0.6)]).tolist() == [0]
    for pair, distance in (([white(0), white(0.5)], 0.541), ([white(0.4), white(0.6)], 0.142)):
        assert len(scene_starts(pair, threshold=distance - 0.001)) == 2
        assert len(scene_starts(pair, threshold=distance + 0.001)) == 1


def test_fewer_bins_overlook_flicker():
    flicker = [white(0) + level for level in (100, 101, 100, 200)]
    assert scene_starts(flicker).tolist() == [0, 1, 2, 3]
    assert scene_starts(flicker, bins=16).tolist() == [0, 3]


def test_one_frame_is_one_scene_and_the_best_frame():
    assert scene_indices([white(0)]).tolist() == importance_indices([white(0)]).tolist() == [0]


def test_motion_is_the_default_score(tmp_path, chunks):
    steps = np.zeros(40, int)
    steps[[5, 12, 24, 39]] = 3, 12, 8, 10  # 12 and 24 are keyframes, where chunks start.
    path = encode(tmp_path / "v.mp4", shot((120, 120, 120), steps.cumsum()))
    assert importance_indices(path, 3).tolist() == [12, 24, 39]
    assert importance_indices(path, 4, size=(30, 40)).tolist() == [5, 12, 24, 39]
    assert importance_indices(path, 99).tolist() == list(range(40))


def test_a_score_function_sees_each_frame_once_and_may_keep_it(episodes, chunks):
    seen = []

    def score(frames):
        seen.append(frames)
        return [{1: 0.9, 2: 0.3, 30: 0.8}.get(number, 0.1) for number in numbers(frames)]

    assert importance_indices(episodes[0], 2, score=score, batch_size=7).tolist() == [1, 30]
    assert numbers(torch.cat(seen)) == list(range(40))
    assert max(map(len, seen)) == 7 and seen[0].shape[1:] == (3, 48, 64)
    assert importance_indices(episodes[0], 5, score=score).tolist() == [0, 1, 2, 3, 30]


class Features(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.norm = shape, torch.nn.BatchNorm2d(3)

    def forward_features(self, frames):
        assert frames.max() <= 1 and not torch.is_grad_enabled()
        return self.norm(frames).reshape(len(frames), *self.shape)


@pytest.mark.parametrize("shape", [(3, 10, 10), (30, 10), (300,), (300, 1, 1)])
def test_a_models_features_score_by_their_variance(shape):
    frames = [white(share) for share in (0.1, 0.5, 0, 0.6, 0.9)]
    model = Features(shape)
    assert importance_indices(frames, 2, model=model, batch_size=2).tolist() == [1, 3]
    assert model.norm.training and model.norm.num_batches_tracked == 0


def test_a_models_single_output_is_the_score():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 1)).double()
    torch.nn.init.ones_(model[1].weight)
    frames = [white(share) for share in (0.1, 0.9, 0.3, 0.8, 0.2)]
    assert importance_indices(frames, 3, model=model, size=(2, 2)).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (scene_indices, {"frames_per_scene": 0}, "frames_per_scene"),
        (scene_indices, {"threshold": 30}, "between 0 and 1"),
        (scene_indices, {"bins": 512}, "at most 256"),
        (importance_indices, {"max_frames": 0}, "max_frames"),
        (importance_indices, {"score": lambda f: 1.0}, "one number per frame"),
        (importance_indices, {"score": lambda f: None}, "one number per frame"),
        (importance_indices, {"score": lambda f: [np.nan] * len(f)}, r"0\.mp4 scored NaN"),
        (importance_indices, {"score": len, "model": torch.nn.Identity()}, "not both"),
        (importance_indices, {"model": len}, "Pass it as score="),
        (importance_indices, {"model": torch.nn.Flatten(0)}, "a row per frame"),
    ],
)
def test_bad_options_are_explained(episodes, rule, options, message):
    with pytest.raises(UsageError, match=message):
        rule(episodes[0], **options)


def test_memory_does_not_grow_with_the_video(tmp_path, monkeypatch):
    path = write_video(tmp_path / "v.mp4", range(1200), options={"g": "1200", "preset": "fast"})
    VideoClipRef.from_file(path)
    monkeypatch.setattr(_inputs, "CHUNK_BYTES", 2 << 20)
    for rule in (scene_indices, importance_indices):
        tracemalloc.start()
        try:
            rule(path)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 1200 * 48 * 64 * 3 / 2
