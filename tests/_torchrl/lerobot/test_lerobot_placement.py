"""Datasets that were edited: each row gets its own frame, or the dataset is refused."""

import pickle
import re
import shutil
import warnings

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from lazyclip import InvalidVideoError, LazyClipWarning, LeRobotReplayBuffer, load_lerobot
from tests._torchrl.lerobot.lerobot_samples import (
    DATA,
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
from tests.numbered import write_video

EDITED = DATA / "edited"
WRIST_30 = f"videos/{WRIST_NAME}/chunk-000/file-000.mp4"  # Episodes 0 to 4.

pytestmark = pytest.mark.filterwarnings("error::lazyclip.LazyClipWarning")


def bars(frames):
    """The frames of these datasets show their number in ten bars. `truth` is the right one."""
    bits = (frames[..., 0, 10, 8::16] > 128).numpy()
    return (bits << np.arange(bits.shape[-1])).sum(-1).tolist()


@pytest.mark.parametrize(
    "name", ["first_rows_dropped", "every_third_row", "video_starts_late", "both_ends_trimmed"]
)
def test_rows_get_their_own_frames(name, command):
    steps = load_lerobot(EDITED / name)
    assert bars(steps[TOP].decode()) == steps["truth"].tolist()
    assert "no problem" in command("verify", EDITED / name)


@pytest.mark.parametrize("name", ["every_third_row", "both_ends_trimmed"])
def test_a_window_gives_a_camera_the_rows_that_it_gives_a_column(name):
    fps = LeRobotReplayBuffer(EDITED / name, batch_size=1).metadata.fps
    window = [-2 / fps, 0, 1 / fps]
    buffer = LeRobotReplayBuffer(
        EDITED / name,
        batch_size=1,
        delta_timestamps={TOP_NAME: window, "truth": window},
        transitions=True,
        key_map={"index": ("next", "reward"), "truth": ("observation", "truth")},
    )
    batch = buffer[:]
    for half in (batch, batch["next"]):
        assert bars(half[TOP]) == half["observation", "truth"].tolist()
        assert half[(*TOP[:2], "top_is_pad")].equal(half["observation", "truth_is_pad"])


def test_a_doubt_is_refused_at_every_opening_and_fails_verify(command):
    root = EDITED / "first_clip_too_long"
    for _ in range(2):
        with pytest.raises(InvalidVideoError, match="Rows may be misplaced in episodes 1, 2"):
            LeRobotReplayBuffer(root, batch_size=1)
        with pytest.warns(LazyClipWarning, match="Rows may be misplaced in episodes 1, 2"):
            allowed = LeRobotReplayBuffer(root, batch_size=1, allow_misplaced_rows=True)
    assert len(pickle.loads(pickle.dumps(allowed))) == len(allowed)
    assert "Rows may be misplaced" in command("verify", root, status=1)
    first = load_lerobot(root, episodes=[0])
    assert bars(first[TOP].decode()) == first["truth"].tolist()


@pytest.mark.parametrize("spare", [1, 2, 4])
@pytest.mark.parametrize("too_long", [0, 1, 2])
@pytest.mark.parametrize("length", [8, 9])
def test_spare_frames_are_harmless_only_at_the_end_of_a_file(v30, length, too_long, spare):
    """Three episodes, encoded apart with a keyframe every 2 as LeRobot does, and then joined."""
    firsts = [0x000, 0xFF0, 0x010]  # Whose pictures differ in most cells.
    with av.open(v30 / WRIST_30, "w") as joined:
        for episode, first in enumerate(firsts):
            frames = range(first, first + length + spare * (episode == too_long))
            options = {"g": "2", "bf": "0", "sc_threshold": "0"}
            with av.open(write_video(v30 / "clip.mp4", frames, options=options)) as clip:
                if not episode:
                    stream, count = joined.add_stream_from_template(clip.streams.video[0]), 0
                for packet in list(clip.demux())[:-1]:
                    packet.pts = packet.dts = count * packet.duration
                    packet.stream, count = stream, count + 1
                    joined.mux(packet)
    keep_rows(v30, [row for episode in range(6) for row in rows_of(episode)[:length]])
    edit_table(v30 / EPISODES_30, lambda table: table.slice(0, 3))
    edit_info(v30, lambda info: info.update(total_episodes=3))
    for name, edge in ("from", 0), ("to", 1):
        times = (np.arange(3) + edge) * length / 30
        set_column(v30 / EPISODES_30, f"videos/{WRIST_NAME}/{name}_timestamp", times)

    if too_long < 2:
        with pytest.raises(InvalidVideoError, match=r"misplaced|can't be trusted"):
            load_lerobot(v30, cameras=[WRIST_NAME])
    else:
        frames = load_lerobot(v30, cameras=[WRIST_NAME])[WRIST].decode()
        assert shown(frames) == [first + row for first in firsts for row in range(length)]


@pytest.mark.parametrize("episodes", [None, [0], [1]])
def test_episodes_that_claim_the_same_frames_are_all_refused(episodes):
    with pytest.raises(InvalidVideoError, match=r"file-001\.mp4.*claim the same frames"):
        load_lerobot(EDITED / "all_name_one_file", episodes=episodes)


def keep_rows(root, kept):
    """Drop rows as editing tools do: renumber the rest, and leave times and videos alone."""
    lengths = []
    for path in data_files(root):
        edit_table(path, lambda t: t.filter(np.isin(t["index"], kept)))
        counts = np.unique(pq.read_table(path)["episode_index"], return_counts=True)[1]
        set_column(path, "frame_index", np.concatenate([np.arange(n) for n in counts]))
        lengths += counts.tolist()
    set_column(root / EPISODES_30, "length", lengths)


def test_rows_dropped_anywhere_are_placed_by_their_timestamps(v30):
    kept = [row for row in range(240) if row % 7 not in (2, 3)]
    keep_rows(v30, kept)
    for steps in (load_lerobot(v30), LeRobotReplayBuffer(v30, batch_size=1, decode_video=False)[:]):
        assert shown(steps[TOP].decode()) == shown(steps[WRIST].decode()) == kept


def test_dropped_rows_with_times_that_name_no_frame_are_refused(v30, command):
    keep_rows(v30, [row for row in range(240) if row not in (40, 41)])
    set_column(data_files(v30)[0], "timestamp", lambda t: t["timestamp"].to_numpy() + 1000)
    with pytest.raises(InvalidVideoError, match=r"episode 1: .*20 frames for its 18 rows"):
        load_lerobot(v30)
    assert "episode 1" in command("verify", v30, status=1)
    assert shown(load_lerobot(v30, episodes=[0, 2])[WRIST].decode()) == rows_of(0, 2)


def test_spare_frames_beside_clock_times_may_be_anywhere(v30):
    keep_rows(v30, [row for row in range(240) if row not in (37, 38)])
    set_column(data_files(v30)[0], "timestamp", lambda t: np.full(len(t), 1.7e9, "f4"))
    with pytest.raises(InvalidVideoError, match="Rows may be misplaced in episode 1 "):
        load_lerobot(v30)


def test_witnesses_that_contradict_each_other_are_refused(v30):
    """The metadata trims two frames from the start, and the timestamps skip them again."""
    keep_rows(v30, [row for row in range(240) if row not in (37, 38)])
    starts = [frame / 30 for frame in (0, 39, 57, 115, 144, 0)]
    set_column(v30 / EPISODES_30, f"videos/{WRIST_NAME}/from_timestamp", starts)
    with pytest.raises(InvalidVideoError, match=r"episode 1: by position .* 39 to 56, but by time"):
        load_lerobot(v30)


def test_following_an_errors_advice_never_gives_wrong_frames_silently(tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    for trial in range(40):
        root = shutil.copytree(DATA / "v30", tmp_path / str(trial))
        frames, bounds = list(range(189)), np.array([0, 37, 57, 115, 144, 189])
        at, count, episode = rng.integers(1, 185), rng.integers(1, 4), rng.integers(1, 5)
        if trial % 4 == 0:
            del frames[at : at + count]
        elif trial % 4 == 1:
            frames[bounds[episode] : bounds[episode]] = [999] * count
        elif trial % 4 == 2:
            bounds[episode:] += count * rng.choice([-1, 1])
        else:
            bounds[episode] += count * rng.choice([-1, 1])
        if len(frames) != 189:
            write_video(root / WRIST_30, frames, size=(16, 16))
        for name, times in (("from", [*bounds[:-1] / 30, 0]), ("to", [*bounds[1:] / 30, 1.7])):
            set_column(root / EPISODES_30, f"videos/{WRIST_NAME}/{name}_timestamp", times)

        episodes = list(range(6))
        while True:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".* more frame")
                    steps = load_lerobot(root, episodes=episodes, cameras=[WRIST_NAME])
                break
            except (InvalidVideoError, LazyClipWarning) as error:
                advice = re.search(r"(?:leave out|misplaced in) episodes? ([\d, ]+)", str(error))
                episodes = [e for e in episodes if str(e) not in re.findall(r"\d+", advice[1])]
                outcomes.add(type(error))
        assert shown(steps[WRIST].decode(size=(16, 16))) == rows_of(*episodes), trial
    assert InvalidVideoError in outcomes
