"""`load_video` and `decode_video_frames`, on every kind of input."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import lazyclip
from lazyclip import UsageError, VideoInfo, VideoMetadata, decode_video_frames, load_video
from lazyclip._decode.reader import Reader
from lazyclip.sampling import default_sample_indices_fn
from tests.numbered import AWKWARD, EXPECTED, awkward_numbers, draw, numbers, play, write_video
from tests.references import VideoClipRef, needs_torchrl

DRAWN = np.stack([draw(number) for number in range(12)])
RGB_FILES = [
    name
    for name, entry in EXPECTED.items()
    if entry != "error" and "damaged" not in entry and not name.startswith("depth")
]


def shown(frames, read=numbers):
    assert frames.dtype == np.uint8 and frames.shape[-1] == 3 and frames.flags.c_contiguous
    return read(frames.transpose(0, 3, 1, 2))


@pytest.fixture
def folder(tmp_path):
    for number, frame in enumerate(DRAWN):
        Image.fromarray(frame).save(tmp_path / f"cam1_{number}.{'PNG' if number % 2 else 'bmp'}")
    (tmp_path / "notes.txt").write_text("not a frame")
    (tmp_path / "._cam1_0.png").write_text("left by macOS")
    return tmp_path


def test_frames_and_metadata(episodes, backend):
    frames, metadata = load_video(episodes[1], num_frames=6, backend=backend)

    indices = [0, 6, 13, 20, 26, 33]
    assert np.array_equal(frames, play(episodes[1])[indices].permute(0, 2, 3, 1))
    assert shown(frames) == [100 + index for index in indices]
    used = "pyav" if backend == "auto" else backend
    assert metadata == VideoMetadata(40, 30.0, 64, 48, 40 / 30, used, indices)
    assert metadata.timestamps == [index / 30 for index in indices]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, list(range(40))),
        ({"fps": 3}, [0, 10, 20, 30]),
        ({"num_frames": 80}, [k // 2 for k in range(80)]),
        ({"sample_indices_fn": lambda _: [31, 2, 31, 0]}, [31, 2, 31, 0]),
        ({"sample_indices_fn": lambda _: range(3), "num_frames": 9, "fps": 1}, [0, 1, 2]),
        ({"sample_indices_fn": lambda m, n: torch.tensor([m.total_num_frames - n]), "n": 1}, [39]),
    ],
)
def test_indices_are_those_of_the_frames(episodes, options, expected):
    frames, metadata = load_video(episodes[0], **options)
    assert shown(frames) == metadata.frames_indices == expected


def test_a_callback_can_wrap_the_default_rule(episodes):
    def after_one_second(metadata, **kwargs):
        indices = default_sample_indices_fn(metadata, num_frames=10, **kwargs)
        return indices[indices > metadata.fps]

    frames, _ = load_video(episodes[0], sample_indices_fn=after_one_second, unused=True)
    assert shown(frames) == [32, 36]


INPUTS = {
    "text": lambda path, folder: str(path),
    "file url": lambda path, folder: path.as_uri(),
    "bytes": lambda path, folder: path.read_bytes(),
    "bytearray": lambda path, folder: bytearray(path.read_bytes()),
    "reference": lambda path, folder: VideoClipRef.from_file(path),
    "folder": lambda path, folder: folder,
    "array": lambda path, folder: DRAWN,
    "gray array": lambda path, folder: DRAWN[..., 0],
    "planar tensor": lambda path, folder: torch.from_numpy(DRAWN).permute(0, 3, 1, 2),
    "arrays": lambda path, folder: list(DRAWN),
    "rgba images": lambda path, folder: [Image.fromarray(f).convert("RGBA") for f in DRAWN],
    "image paths": lambda path, folder: [next(folder.glob(f"cam1_{n}.*")) for n in range(12)],
}


@pytest.mark.parametrize("kind", INPUTS)
def test_every_kind_of_input_is_sampled(kind, folder):
    if kind == "reference":
        pytest.importorskip("tensordict")
    video = INPUTS[kind](write_video(folder / "v.mp4", range(12)), folder)

    frames, metadata = load_video(video, num_frames=5)
    small = decode_video_frames(video, target_fps=10, size=(24, 32))

    assert shown(frames) == metadata.frames_indices == [0, 2, 4, 7, 9]
    assert (metadata.total_num_frames, metadata.height, metadata.width) == (12, 48, 64)
    assert shown(small.array) == small.indices == [0, 4, 7, 11]
    assert small.array.shape == (4, 24, 32, 3)
    assert small.timestamps == pytest.approx([index / 30 for index in small.indices])


def test_a_whole_array_passes_through_without_a_copy():
    frames, metadata = load_video(DRAWN)
    assert frames is DRAWN
    assert metadata == VideoMetadata(12, width=64, height=48, frames_indices=list(range(12)))


def test_a_folder_is_exact_in_natural_order_and_opens_only_what_is_wanted(folder):
    assert np.array_equal(load_video(folder)[0], DRAWN)
    (folder / "cam1_1.PNG").write_bytes((folder / "cam1_1.PNG").read_bytes()[:100])
    assert shown(load_video(folder, 6)[0]) == [0, 2, 4, 6, 8, 10]
    with pytest.raises(lazyclip.InvalidVideoError, match=r"cam1_1\.PNG can't be read"):
        load_video(folder)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_images_are_turned_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(draw(5))).save(tmp_path / f"0.{suffix}", exif=exif)
    frames, metadata = load_video(tmp_path)
    assert shown(frames) == [5] and (metadata.height, metadata.width) == (48, 64)


def test_images_of_mixed_sizes_need_a_size(folder):
    Image.fromarray(draw(12, 96, 128)).save(folder / "cam1_12.png")
    with pytest.raises(lazyclip.InvalidVideoError, match=r"cam1_12\.png is 96x128"):
        load_video(folder)
    assert shown(decode_video_frames(folder, size=(48, 64)).array) == list(range(13))


@needs_torchrl
def test_a_reference_can_span_files(episodes):
    frames, metadata = load_video(VideoClipRef.from_files(episodes)[30:50], 4)
    assert shown(frames) == [30, 35, 100, 105]
    assert (metadata.frames_indices, metadata.fps) == ([0, 5, 10, 15], None)
    assert metadata.timestamps == [1, 35 / 30, 0, 5 / 30]


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize("name", RGB_FILES)
def test_awkward_files_are_counted_whatever_their_headers_say(name):
    entry = EXPECTED[name]
    video = decode_video_frames((AWKWARD / name).read_bytes(), num_frames=5)
    assert video.info.num_frames == len(entry["frames"]) == video.indices[-1] + 1
    assert shown(video.array, awkward_numbers) == [entry["frames"][i] for i in video.indices]
    assert video.array.shape[1:3] == (entry["height"], entry["width"])


def test_truncated_bytes_warn():
    with pytest.warns(lazyclip.LazyClipWarning, match="truncated"):
        load_video((AWKWARD / "truncated_moov_front.mp4").read_bytes(), 2)


def test_timestamps_are_real_at_a_variable_rate(tmp_path):
    path = write_video(tmp_path / "v.mp4", range(5), pts=[0, 1, 2, 30, 60])
    expected = pytest.approx([0, 1 / 30, 2 / 30, 1, 2])
    assert load_video(path)[1].timestamps == expected
    assert decode_video_frames(path).timestamps == expected


def test_sampled_video(episodes, backend):
    options = {"sampling": "walk", "start_frame": 2, "end_frame": 30, "threads": 1}
    video = decode_video_frames(episodes[0], target_fps=3, backend=backend, **options)
    video = pickle.loads(pickle.dumps(video))

    assert shown(np.stack(video.frames)) == video.indices == [2, 12, 22, 30]
    assert np.array_equal(np.stack(video.images), video.array)
    assert video.info == VideoInfo(fps=30.0, num_frames=40, width=64, height=48)


def test_default_fps_stands_in_for_a_missing_rate(folder):
    video = decode_video_frames(folder, target_fps=1, default_fps=4)
    assert (video.indices, video.timestamps, video.info.fps) == ([0, 6, 11], [0, 1.5, 2.75], None)


def test_the_byte_budget_comes_before_any_pixel(tmp_path, monkeypatch):
    path = write_video(tmp_path / "v.mp4", range(37), size=(64, 64))
    video = decode_video_frames(path, max_decoded_bytes=50_000, min_frames=9)
    assert shown(video.array) == video.indices == [0, 12, 24, 36]
    assert len(decode_video_frames(path, max_decoded_bytes=50_000, size=(32, 32)).frames) == 16

    monkeypatch.setattr(Reader, "read", lambda *_: pytest.fail("decoded"))
    with pytest.raises(UsageError, match=r"v\.mp4 takes 12,288 bytes"):
        decode_video_frames(path, max_decoded_bytes=12_287)
    monkeypatch.setenv("LAZYCLIP_MAX_DECODE_BYTES", "50000")
    with pytest.raises(UsageError, match=r"37 frames of .*v\.mp4.*num_frames="):
        load_video(path)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"num_frames": 2, "start_frame": 30}, None),
        ({"max_frames": 3}, 3),
        ({"max_frames": 9, "max_decoded_bytes": 5 * 48 * 64 * 3 + 1}, 5),
    ],
)
def test_sample_indices_gets_the_count_the_rate_and_the_limit(episodes, options, limit):
    calls = []

    def rule(*arguments):
        calls.append(arguments)
        return (4, 4, 39)

    video = decode_video_frames(episodes[0], sample_indices=rule, **options)
    assert shown(video.array) == video.indices == [4, 4, 39]
    assert calls == [(40, 30.0, limit)]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([0, 1, 2, 3], "too many .* allow 3"),
        ([5, 4], "frame 4 .* after frame 5"),
        ([0, 40], "frame 40, which is out of range"),
        ([-1], "frame -1, which is out of range"),
        ([0.5], "whole numbers"),
        ([True, False], "whole numbers"),
        ([], "empty"),
        ([[1, 2]], "flat list"),
        (None, "flat list"),
    ],
)
def test_a_callbacks_bad_indices_are_explained(episodes, returned, message):
    with pytest.raises(lazyclip.LazyClipError, match=message) as caught:
        decode_video_frames(episodes[0], sample_indices=lambda *_: returned, max_frames=3)
    assert "0.mp4" in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "decord"}, "'decord'.*pyav, torchcodec"),
        ({"num_frames": 2, "fps": 1}, "mutually exclusive"),
        ({"num_frame": 2}, "no argument 'num_frame'"),
        ({"num_frames": 0}, "num_frames"),
        ({"fps": 60}, r"0\.mp4: fps=60 is above"),
        ({"sample_indices_fn": lambda _: [40]}, r"0\.mp4 has 40 frames"),
    ],
)
def test_bad_options_are_explained(episodes, options, message):
    with pytest.raises(lazyclip.LazyClipError, match=message):
        load_video(episodes[0], **options)


@pytest.mark.parametrize(
    ("video", "message"),
    [
        (b"", "empty"),
        (b"just some text", "<bytes>"),
        (AWKWARD / "missing.mp4", "does not exist"),
        (AWKWARD / "depth16.mkv", "holds depth"),
        (AWKWARD / "zeroed_frames.mp4", "damaged"),
        ([AWKWARD / "gray.mp4"], "pass its path alone"),
        ([], "no frames"),
        (DRAWN[:0], "no frames"),
        (DRAWN[0], "single frame in a list"),
        (DRAWN / 255, "float64"),
        ([DRAWN[0], None], "Frame 1 of the sequence"),
        ([Image.new("I;16", (8, 8))], "over 8 bits"),
        (None, "got NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_videos_are_explained(video, message):
    with pytest.raises(lazyclip.LazyClipError, match=message):
        load_video(video)


def test_a_folder_without_images_is_explained(episodes):
    with pytest.raises(lazyclip.InvalidVideoError, match="holds no images"):
        load_video(episodes[0].parent)


def test_peak_memory_is_the_result_and_later_calls_leave_it_alone(tmp_path):
    path = write_video(tmp_path / "v.mp4", range(4), size=(240, 320))
    VideoClipRef.from_file(path)
    tracemalloc.start()
    try:
        video = decode_video_frames(path, sample_indices=lambda *_: [0] * 100 + [3], threads=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert video.array.nbytes <= peak < 1.2 * video.array.nbytes

    kept = video.array[-2:]
    del video
    gc.collect()
    decode_video_frames(path, sample_indices=lambda *_: [1] * 101)
    assert shown(kept) == [0, 3]
