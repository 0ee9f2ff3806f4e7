import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from tensordict import TensorDict, is_floating, lazy_stack
from torchrl.data import LazyTensorStorage, ReplayBuffer

from lazyclip import DecodeVideoTransform, FrameIndexError, UsageError, VideoClipRef
from lazyclip._decode.reader import Reader
from tests.numbered import AWKWARD, EXPECTED, awkward_numbers, numbers, write_video


def test_a_reference_is_tensors_of_at_most_300_bytes_a_step(steps):
    ref = steps["frame"]
    assert all(isinstance(value, torch.Tensor) for value in ref.values())
    assert sum(value.nbytes for value in ref.values()) <= 300 * len(ref)
    assert numbers(pickle.loads(pickle.dumps(ref[[41, 2]])).decode()) == [101, 2]


@pytest.mark.parametrize("auto_decode", [False, True])
def test_handling_references_decodes_nothing(episodes, monkeypatch, auto_decode):
    ref = VideoClipRef.from_files(episodes, auto_decode=auto_decode)
    data = TensorDict(frame=ref, batch_size=[120])
    buffer = ReplayBuffer(storage=LazyTensorStorage(200), batch_size=4)
    with monkeypatch.context() as patch:
        patch.delattr(Reader, "read")
        buffer.extend(data)
        buffer.add(data[0])
        assert isinstance(buffer.sample()["frame"], VideoClipRef)
        made = [
            torch.stack([data[1], data[41]])["frame"],
            torch.cat([data[1:2], data[41:42]])["frame"],
            lazy_stack([data[1], data[41]])["frame"],
            data.view(3, 40)[:2, 1]["frame"],
            buffer[[1, 41]]["frame"],
        ]
    assert [numbers(item.decode()) for item in made] == [[1, 101]] * 5


def test_references_take_writes_in_place(episodes):
    ref = VideoClipRef.from_file(episodes[0])[:3]
    ref[1] = VideoClipRef.from_file(episodes[2])[9]
    ref.frame_index += 1
    assert numbers(ref.decode()) == [1, 210, 3]


def test_out_of_range_fails_at_decode_or_as_soon_as_the_length_is_known(episodes):
    message = r"0\.mp4 has 40 frames, so frame (40|-41) is out of range"
    unchecked = VideoClipRef(episodes[0], [0, 40])
    with pytest.raises(FrameIndexError, match=message):
        unchecked.decode()
    for build in (
        lambda: VideoClipRef(episodes[0], [0, 40]),
        lambda: VideoClipRef(episodes[0], [-41]),
        lambda: VideoClipRef.from_file(episodes[0], num_frames=41),
    ):
        with pytest.raises(FrameIndexError, match=message):
            build()


def test_negative_indices_count_from_the_end(episodes):
    for _ in ("not indexed yet", "indexed"):
        assert numbers(VideoClipRef(episodes[1], [-1, 39, -40]).decode()) == [139, 139, 100]


def test_an_empty_reference_decodes_to_an_empty_batch(steps, episodes):
    assert steps["frame"][:0].decode().shape[:2] == (0, 3)
    assert VideoClipRef(episodes[0], []).decode(size=(8, 6)).shape == (0, 3, 8, 6)
    transform = DecodeVideoTransform(in_keys=["frame"], offsets=[0, 1])
    assert transform(steps[:0])["frame"].shape[:3] == (0, 2, 3)


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("long") / "long.mp4", range(305))


@pytest.mark.parametrize(
    "cast",
    [
        TensorDict.float,
        TensorDict.double,
        lambda data: data.to("cpu"),
        lambda data: data.float().to(torch.int64),
        lambda data: data.bfloat16(cast_filter=is_floating),
    ],
)
def test_exact_casts_keep_the_frame(long_video, cast):
    data = cast(TensorDict(frame=VideoClipRef(long_video, [301]), batch_size=[1]))
    assert numbers(data["frame"].decode()) == [301]


@pytest.mark.parametrize(
    "cast",
    [
        TensorDict.bfloat16,
        TensorDict.half,
        lambda data: data.to(torch.uint8),
        lambda data: data.bfloat16().float(),
        lambda data: data.apply(lambda leaf: leaf.bfloat16().to(leaf.dtype)),
        lambda data: data + 1,
        TensorDict.zero_,
    ],
)
def test_casts_and_arithmetic_that_could_change_the_frame_are_refused(long_video, cast):
    data = cast(TensorDict(frame=VideoClipRef(long_video, [301]), batch_size=[1]))
    with pytest.raises(UsageError, match=r"cast|all zeros"):
        data["frame"].decode()


@pytest.mark.parametrize(
    "mix",
    [
        lambda data: data[:2].lerp(data[21:23], 0.25),
        lambda data: data[:8].reshape(2, 4).mean(1),
        lambda data: data[:2].set(("frame", "frame_index"), torch.tensor([1.0, 1.5])),
        lambda data: data[:1].set(("frame", "frame_index"), torch.tensor([torch.nan])),
        lambda data: data[:1].set(("frame", "episode"), torch.tensor([[0, 19.5]])),
    ],
)
def test_fractional_frame_numbers_are_refused(steps, mix):
    ref = mix(steps.float())["frame"]
    for use in ref.decode, lambda: ref.window([0]), lambda: ref.timestamps:
        with pytest.raises(UsageError, match=r"0\.mp4 hold a fractional"):
            use()


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32, torch.bfloat16])
def test_whole_frame_numbers_can_be_assigned(steps, dtype):
    ref = steps["frame"][40:42]
    ref.frame_index = torch.tensor([7, 3], dtype=dtype)
    assert numbers(ref.decode()) == [107, 103]


@pytest.mark.parametrize(
    "convert", [torch.as_tensor, torch.tensor, torch.asarray, np.asarray, torch.ones(1).new_tensor]
)
def test_a_reference_is_not_taken_for_an_array(steps, convert):
    ref = steps["frame"]
    for given in ref[:8], ref[0], ref[:0], ref.view(3, 40), [ref[0], ref[1]], [ref[:2], ref[2:4]]:
        with pytest.raises(TypeError, match=r"decode\(\)"):
            convert(given)


def test_collating_keeps_references(steps):
    ref = steps["frame"]
    batch = torch.utils.data.default_collate([{"frame": ref[3]}, {"frame": ref[41]}])
    assert numbers(batch["frame"].decode()) == [3, 101]
    assert numbers(next(iter(torch.utils.data.DataLoader(ref, 2))).decode()) == [0, 1]


def test_names_that_are_not_utf8_display(episodes, tmp_path):
    path = shutil.copy(episodes[0], tmp_path / os.fsdecode(b"caf\xe9.mp4"))
    ref = VideoClipRef.from_files([path, episodes[1]])

    assert rb"caf\udce9.mp4: frames 0-39" in repr(ref).encode()
    assert b"<img" in ref._repr_html_().encode()
    os.remove(path)
    assert ref._repr_html_().encode().count(rb"caf\udce9.mp4") >= 2


def test_float32_is_refused_where_it_cannot_count():
    with pytest.raises(UsageError, match="cast"):
        VideoClipRef("unread.mp4", [2**24 + 1]).float().decode()


@pytest.mark.parametrize(
    "build",
    [
        lambda path: VideoClipRef(path, [0.5]),
        lambda path: VideoClipRef(path, [True]),
        lambda path: VideoClipRef(path, [0], [1]),
        lambda path: VideoClipRef(path, [0], [0, 0]),
        lambda path: VideoClipRef(path, stream=-2),
        lambda path: VideoClipRef([3]),
        lambda path: VideoClipRef.from_files([]),
        lambda path: VideoClipRef.from_files([path], num_frames_per_file=[1, 2]),
        lambda path: VideoClipRef.from_file(path, frames_per_bin=2),
        lambda path: VideoClipRef.from_file(path, num_bins=0),
        lambda path: VideoClipRef.from_file(path).decode(size=32),
        lambda path: VideoClipRef.from_file(path).decode(backend="opencv"),
        lambda path: VideoClipRef.from_timestamps(path, [float("nan")]),
    ],
)
def test_bad_arguments_are_refused(episodes, build):
    with pytest.raises(UsageError):
        build(episodes[0])


@pytest.mark.parametrize("name", ["vfr_dropped.mp4", "vfr_dropped.mkv"])
def test_timestamps_are_right_across_dropped_frames(name):
    kept = EXPECTED[name]["frames"]
    ref = VideoClipRef.from_timestamps(AWKWARD / name, [n / 30 for n in kept], tolerance=1e-3)

    assert awkward_numbers(ref.decode()) == kept
    assert (ref.timestamps * 30).tolist() == pytest.approx(kept, abs=0.02)
    assert awkward_numbers(VideoClipRef.from_timestamps(AWKWARD / name, 26 / 30).frames) == 30
    with pytest.raises(FrameIndexError, match=f"{name} has no frame near"):
        VideoClipRef.from_timestamps(AWKWARD / name, [26 / 30], tolerance=0.02)


@pytest.mark.parametrize(
    "name", ["start_offset.mkv", "start_offset.mp4", "h264.ts", "h264_bframes.avi", "raw.h264"]
)
def test_time_counts_from_the_first_frame(name):
    times = VideoClipRef.from_file(AWKWARD / name).timestamps
    assert times.dtype == torch.float64
    assert (times * 30).tolist() == pytest.approx(list(range(60)), abs=0.02)


def test_timestamps_hours_into_a_file(tmp_path):
    ticks = [0, *range(36_000_000, 36_000_009)]  # Ten hours in, at 1,000 frames a second.
    options = {"bf": "0"}
    path = write_video(tmp_path / "long.mkv", range(10), rate=1000, pts=ticks, options=options)

    ref = VideoClipRef.from_timestamps(path, [tick / 1000 for tick in ticks], tolerance=1e-6)

    assert numbers(ref.decode()) == list(range(10))


@pytest.mark.parametrize("seconds", [-1.0, 1.5, 1e9])
def test_a_time_far_outside_the_video_is_an_error(episodes, seconds):
    with pytest.raises(FrameIndexError, match=r"0\.mp4 .* runs from 0 to 1\.3"):
        VideoClipRef.from_timestamps(episodes[0], [0.0, seconds])


def test_the_far_end_of_the_last_frame_is_inside_the_video(episodes):
    assert VideoClipRef.from_timestamps(episodes[0], [40 / 30]).frame_index.tolist() == [39]


def test_a_long_gap_does_not_widen_what_counts_as_inside(tmp_path):
    path = write_video(tmp_path / "gap.mkv", range(5), pts=[0, 1, 2, 9000, 9001])
    with pytest.raises(FrameIndexError):
        VideoClipRef.from_timestamps(path, [310.0])


@pytest.mark.parametrize(
    "index",
    [
        (torch.tensor([2, -1, 2]), torch.tensor([0, 39, 7])),
        (torch.tensor([[0], [1]]), torch.tensor([3, 4, 5])),
        (torch.tensor([], dtype=torch.long),) * 2,
    ],
)
def test_drawn_rows_are_copied_without_torchs_threads(steps, index, monkeypatch):
    ref = steps["frame"].view(3, 40).to("cpu")
    expected = ref.__getitems__(index)
    monkeypatch.setattr(VideoClipRef, "__getitems__", None)

    taken = ref[index]

    assert (taken.shape, taken.device) == (expected.shape, expected.device)
    assert all(torch.equal(taken.get(name), field) for name, field in expected.items())
    with pytest.raises(IndexError):
        ref[torch.tensor([3]), torch.tensor([0])]


def test_errors_print_names_that_are_not_utf8(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        VideoClipRef.from_file(bytes(tmp_path) + b"/caf\xe9.mp4")
    assert b"caf\\udce9.mp4" in str(caught.value).encode()
