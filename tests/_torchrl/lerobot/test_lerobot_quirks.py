"""What published datasets get wrong: each is read correctly, or refused with its cause."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lazyclip import (
    InvalidVideoError,
    LazyClipError,
    LazyClipWarning,
    LeRobotMetadata,
    load_lerobot,
)
from lazyclip._io.locate import open_source
from lazyclip._lerobot import frame_times, metadata
from lazyclip._sources import catalog
from tests._torchrl.lerobot.lerobot_samples import (
    EPISODES_30,
    TOP,
    TOP_NAME,
    WRIST,
    WRIST_NAME,
    data_files,
    edit_info,
    edit_table,
    rows_of,
    set_column,
    shown,
)
from tests.numbered import AWKWARD, write_video

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
WRIST_30 = f"videos/{WRIST_NAME}/chunk-000/file-000.mp4"  # Episodes 0 to 4.
WRIST_21 = f"videos/chunk-000/{WRIST_NAME}/episode_000001.mp4"
BOUNDS = [0, 37, 57, 115, 144, 189]


def assert_reads(root, *episodes):
    steps = load_lerobot(root, episodes=episodes or None)
    rows = rows_of(*episodes or range(6))
    assert steps["observation", "state"][:, 0].tolist() == rows
    assert shown(steps[WRIST].decode(size=(32, 32))) == rows


def claim(root, bounds, fps=30):
    """Have the metadata put the episodes of WRIST_30 between these frames."""
    times = [bound / fps for bound in bounds]
    set_column(root / EPISODES_30, f"videos/{WRIST_NAME}/from_timestamp", [*times[:-1], 0])
    set_column(root / EPISODES_30, f"videos/{WRIST_NAME}/to_timestamp", [*times[1:], 1.7])


def test_an_episode_that_names_the_previous_data_file(v30):
    set_column(v30 / EPISODES_30, "data/file_index", [0] * 6)
    assert_reads(v30)
    assert_reads(v30, 4)


def test_scrambled_row_ranges_and_clock_times_are_not_used(v30):
    set_column(v30 / EPISODES_30, "dataset_from_index", [500, 3, 0, 0, 9, 1])
    set_column(v30 / EPISODES_30, "dataset_to_index", [9999] * 6)
    for path in data_files(v30):
        set_column(path, "timestamp", lambda table: np.full(len(table), 1.7e9, "f4"))
    assert_reads(v30)


def test_rows_out_of_order(either):
    for path in data_files(either):
        edit_table(path, lambda table: table.take(np.random.default_rng(0).permutation(len(table))))
    assert_reads(either)


@pytest.mark.parametrize("can_list", [True, False])
def test_episode_tables_whose_names_repeat_across_chunks(v30, monkeypatch, can_list):
    table = pq.read_table(v30 / EPISODES_30)
    (v30 / "meta/episodes/chunk-001").mkdir()
    for part, name in enumerate(["000/file-001", "001/file-000", "000/file-000"]):
        pq.write_table(table.slice(2 * part, 2), v30 / f"meta/episodes/chunk-{name}.parquet")
    (v30 / "meta/episodes/chunk-000/._file-000.parquet").write_bytes(b"\0\5\x16\7")
    if not can_list:
        monkeypatch.setattr(metadata, "list_files", lambda folder: [])
    assert_reads(v30)


@pytest.mark.filterwarnings("ignore:Rows may be misplaced")  # The videos outlast the rest.
def test_episodes_that_the_metadata_lost_are_reported(v30):
    edit_table(v30 / EPISODES_30, lambda table: table.slice(0, 4))
    with pytest.warns(LazyClipWarning, match="lists 4 episodes, but info.json counts 6"):
        steps = load_lerobot(v30, allow_misplaced_rows=True)
    assert shown(steps[WRIST].decode()) == rows_of(0, 1, 2, 3)


def test_cameras_are_found_by_type_and_described_by_their_files(v21):
    for folder in v21.glob(f"videos/*/{TOP_NAME}"):
        folder.rename(folder.with_name("wrist_image_left"))
    stale = {"dtype": "video", "shape": [3, 9, 9], "video_info": {"video.codec": "h264"}}
    edit_info(v21, lambda info: info["features"].pop(TOP_NAME))
    edit_info(v21, lambda info: info["features"].update(wrist_image_left=stale))

    frames = load_lerobot(v21)["wrist_image_left"][100:102].decode()
    assert frames.shape == (2, 3, 96, 128) and shown(frames) == [100, 101]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"storage_format": "lance"}, "stored as lance"),
        ({"codebase_version": "v1.6"}, "a v1.6 dataset"),
        ({"fps": 0}, "fps is 0"),
        ({"features": {"action": {}}}, "lacks 'dtype'"),
        ({"video_path": None}, "video_path"),
        ({"data_path": "../{file_index}.parquet"}, "outside the dataset"),
        ({"data_path": "{shard}.parquet"}, "lacks 'shard'"),
    ],
)
def test_an_info_file_that_cannot_be_followed(v30, change, message):
    edit_info(v30, lambda info: info.update(change))
    with pytest.raises(InvalidVideoError, match=f"info.json.*{message}"):
        load_lerobot(v30)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n"), ("utf-8", " \r")]
)
def test_metadata_as_editors_save_it(v21, encoding, newline):
    before = LeRobotMetadata(v21).stats["action"]["std"].tolist()
    for path in (v21 / "meta").iterdir():
        text = "\n" + path.read_text().replace("the cube", "the\u2028café")
        path.write_bytes(text.replace("\n", newline).encode(encoding))

    assert_reads(v21)
    assert LeRobotMetadata(v21).tasks == ["pick up the\u2028café", "open the drawer"]
    assert LeRobotMetadata(v21).stats["action"]["std"].tolist() == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"episode_index": 6, "len', "line 7, is not valid JSON"),
        ('{"episode_index": 6}', "line 7, lacks 'length'"),
        ('{"episode_index": 6, "length": null}', "line 7, .*whole number.*found None"),
        ('{"episode_index": 6, "length": "n/a"}', "line 7, .*whole number.*found 'n/a'"),
        ('{"episode_index": 6, "length": -1}', "found -1"),
        ('{"episode_index": 5, "length": 51}', "episode 5 twice"),
    ],
)
def test_a_bad_line_of_metadata(v21, line, message):
    with open(v21 / "meta/episodes.jsonl", "a") as file:
        file.write(line)
    with pytest.raises(InvalidVideoError, match=f"episodes.jsonl.*{message}"):
        load_lerobot(v21)


def edit_lines(path, change):
    path.write_text("\n".join(change(path.read_text().splitlines())))


@pytest.mark.parametrize("kept", [0, 5])
def test_statistics_that_lack_an_episode_are_refused(v21, kept):
    edit_lines(v21 / "meta/episodes_stats.jsonl", lambda lines: lines[:kept])
    with pytest.raises(InvalidVideoError, match=f"stats.jsonl has no line for episode {kept}"):
        _ = LeRobotMetadata(v21).stats


def test_statistics_count_each_listed_episode_once(v21):
    edit_lines(v21 / "meta/episodes_stats.jsonl", lambda lines: lines + lines[:2])
    edit_lines(v21 / "meta/episodes.jsonl", lambda lines: lines[:5])
    edit_info(v21, lambda info: info.update(total_episodes=5))
    index = LeRobotMetadata(v21).stats["index"]
    assert (index["count"].item(), index["mean"].item()) == (189, 94)


def test_a_null_statistic_is_reported(v30):
    (v30 / "meta/stats.json").write_text('{"action": {"std": [null, 2]}, "index": {"std": [1]}}')
    with pytest.warns(LazyClipWarning, match=r"stats.json has null.*\['action'\]"):
        assert LeRobotMetadata(v30).stats["action"]["std"][1] == 2


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ("", "task_index 0, but meta/ lists no such task"),
        ('{"task_index": 0, "task": null}', "tasks.jsonl, line 1, .*text of task 0"),
    ],
)
def test_a_step_whose_task_is_lost_is_refused(v21, first, message):
    edit_lines(v21 / "meta/tasks.jsonl", lambda lines: [first, *lines[1:]])
    with pytest.raises(InvalidVideoError, match=message):
        load_lerobot(v21, columns=["task"])


@pytest.mark.parametrize("name", [WRIST_21, "data/chunk-000/episode_000001.parquet"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "does not exist.*episode 1"),
        (lambda path: path.write_text(LFS_POINTER), "git lfs pull"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "again"),
        (lambda path: path.write_bytes(b""), "again"),
    ],
)
def test_a_file_that_did_not_arrive_is_reported_on_opening(v21, name, damage, message):
    damage(v21 / name)
    with pytest.raises(LazyClipError, match=f"{name}.*{message}"):
        load_lerobot(v21)
    assert_reads(v21, 0, 2)


def test_part_of_a_download_can_be_read(v30):
    data_files(v30)[0].unlink()
    (v30 / WRIST_30).unlink()
    assert_reads(v30, 5)
    with pytest.raises(FileNotFoundError, match=r"file-000\.parquet.*episode 0"):
        load_lerobot(v30, cameras=[])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: edit_table(path, lambda t: t.slice(1)), "19 rows but its length is 20"),
        (lambda path: edit_table(path, lambda t: pa.concat_tables([t, t])), "40 rows"),
        (lambda path: set_column(path, "frame_index", range(1, 21)), "the frame_index 0"),
        (lambda path: set_column(path, "frame_index", [0, 0, *range(2, 20)]), "the frame_index 1"),
        (lambda path: set_column(path, "episode_index", [0] * 20), "the episode_index 0"),
    ],
)
def test_rows_that_do_not_match_their_episode(v21, change, message):
    change(data_files(v21)[1])
    with pytest.raises(InvalidVideoError, match=f"000001.parquet, episode 1: .*{message}"):
        load_lerobot(v21)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_video_shorter_than_its_table(v21, container):
    write_video(v21 / WRIST_21, range(37, 56), format=container)
    with pytest.raises(InvalidVideoError, match=r"mp4, episode 1: .* 19 frames for its 20 rows"):
        load_lerobot(v21)
    assert shown(load_lerobot(v21, cameras=[TOP_NAME])[TOP][37:39].decode()) == [37, 38]


def test_a_video_longer_than_its_table(v21):
    write_video(v21 / WRIST_21, [*range(37, 57), 999, 999])
    with pytest.warns(LazyClipWarning, match="2 more frame.* than episode 1 has rows"):
        assert shown(load_lerobot(v21)[WRIST][56].window([0, 1]).decode()) == [56, 56]


def test_a_video_at_twice_the_rate_of_its_table(v21):
    write_video(v21 / WRIST_21, range(40), rate=60)
    assert shown(load_lerobot(v21, episodes=[1])[WRIST].decode()) == list(range(0, 40, 2))
    edit_info(v21, lambda info: info["features"].pop("timestamp"))
    with pytest.raises(InvalidVideoError, match=r"episode 1: .*40 frames.*not 30 per second"):
        load_lerobot(v21)


def test_a_frame_for_each_row_is_enough_whatever_their_times(v21):
    write_video(v21 / WRIST_21, range(37, 57), rate=60, pts=[n + n // 5 for n in range(20)])
    assert_reads(v21)


def test_a_spare_frame_shifts_the_episodes_after_it(v30):
    write_video(v30 / WRIST_30, [*range(57), 999, *range(57, 189)])
    claim(v30, [0, 37, 58, 116, 145, 190])
    with pytest.warns(LazyClipWarning, match="episode 1"):
        assert_reads(v30)


def test_gaps_between_episodes_are_followed_by_their_real_times(v30):
    pts = [n + (n >= 57) + (n >= 144) for n in range(189)]
    write_video(v30 / WRIST_30, range(189), pts=pts)
    claim(v30, [0, 37, 58, 116, 146, 191])
    assert_reads(v30)


def test_start_times_a_little_off_are_rounded(v30):
    claim(v30, [0, 37.1, 56.8, 115.3, 143.6, 189])
    assert_reads(v30)


@pytest.mark.parametrize(
    ("frames", "bounds"),
    [
        (range(189), [0, 37, 58, 116, 145, 190]),  # The sum of durations ran ahead.
        (range(189), [0, 37, 56, 114, 143, 188]),  # It fell behind.
        ([*range(56), *range(57, 189)], BOUNDS),  # A frame is lost, and the metadata doesn't know.
        ([*range(57), 999, *range(57, 189)], BOUNDS),  # Or one is added.
    ],
)
def test_a_one_frame_error_in_start_times_never_gives_a_neighbouring_frame(v30, frames, bounds):
    write_video(v30 / WRIST_30, frames)
    claim(v30, bounds)
    with pytest.raises(InvalidVideoError, match=r"file-000\.mp4, episode 3: .*from_timestamp"):
        load_lerobot(v30, episodes=[3])
    assert_reads(v30, 5)


def test_a_dropped_frame_spoils_only_its_episode(v30):
    kept = [n for n in range(189) if n != 70]
    write_video(v30 / WRIST_30, kept, pts=kept)
    with pytest.raises(InvalidVideoError, match=r"57 frames for its 58 rows.*leave out episode 2 "):
        load_lerobot(v30)
    assert_reads(v30, 0, 1, 3, 4)


@pytest.mark.filterwarnings("ignore:.*is truncated")
def test_a_truncated_video_spoils_only_the_episodes_it_lacks(v30):
    path = write_video(v30 / WRIST_30, range(189), container_options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InvalidVideoError, match=r"episode 4: .*truncated"):
        load_lerobot(v30)
    assert_reads(v30, 0, 3)


def test_a_video_replaced_after_opening_is_refused(v21):
    steps = load_lerobot(v21)
    shutil.copy(v21 / WRIST_21.replace("01.mp4", "02.mp4"), v21 / WRIST_21)
    with pytest.raises(LazyClipError, match="has changed"):
        steps[WRIST][40].decode()


@pytest.mark.filterwarnings("ignore:.*is truncated")
def test_a_header_gives_the_times_that_a_scan_does_or_nothing():
    trusted = set()
    for path in AWKWARD.iterdir():
        if (quick := frame_times.from_header(open_source(str(path)))) is not None:
            index = catalog.describe(path)[1].index
            np.testing.assert_allclose(quick.seconds, index.seconds(), err_msg=path.name)
            trusted.add(path.stem)
    assert {"av1_gop2", "h264_bpyramid", "vfr_dropped", "start_offset", "audio_first"} <= trusted


def test_a_mangled_header_never_raises_anything_else(tmp_path):
    whole = (AWKWARD / "moov_front.mp4").read_bytes()
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(300):
        data = bytearray(whole)
        data[rng.integers(whole.index(b"mdat"))] = rng.integers(256)
        (tmp_path / "a.mp4").write_bytes(data)
        outcomes.add(frame_times.from_header(open_source(str(tmp_path / "a.mp4"))) is None)
    assert outcomes == {True, False}
