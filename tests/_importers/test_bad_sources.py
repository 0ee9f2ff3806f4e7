"""A source that is incomplete, mixed or absurd is read whole and right, or refused."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal as same

from lazyclip import InvalidVideoError, UsageError
from tests._importers import recorded
from tests._importers.recorded import LENGTHS, all_numbers, converted, frames, vectors
from tests.numbered import TESTS

N = all_numbers()
TOP = "observations/images/cam_high"


def half_written(file, name, values):
    file.create_dataset(name, values.shape, values.dtype, chunks=(1, *values.shape[1:]))[:2] = (
        values[:2]
    )


def never_written(file, name, values):
    file.create_dataset(name, values.shape, values.dtype)


def virtual(file, name, values, kept=0):
    h5py = pytest.importorskip("h5py")
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[:] = h5py.VirtualSource("frames.bin", "frames", shape=values.shape)
    file.create_virtual_dataset(name, layout)
    if kept:
        with h5py.File(os.path.join(os.path.dirname(file.filename), "frames.bin"), "w") as other:
            other["frames"] = values[:kept]


def virtual_and_short(file, name, values):
    virtual(file, name, values, 2)


def external_and_short(file, name, values):
    raw = file.filename + ".raw"
    file.create_dataset(name, data=values, external=[(raw, 0, values.nbytes)])
    os.truncate(raw, values.nbytes // 2)


def rewritten(folder, name, write, **options):
    source = recorded.aloha(folder / "aloha", [4])
    with pytest.importorskip("h5py").File(source / "episode_0.hdf5", "a") as file:
        values = file.pop(name)[:]
        write(file, name, values, **options)
    return source


@pytest.mark.parametrize("name", [TOP, "action"])
@pytest.mark.parametrize(
    "write", [half_written, never_written, virtual, virtual_and_short, external_and_short]
)
def test_hdf5_values_that_are_not_in_the_file_are_never_invented(tmp_path, name, write):
    source = rewritten(tmp_path, name, write)
    with pytest.raises(InvalidVideoError, match=f"episode_0.hdf5: .*{name}.* would be invented"):
        converted(source)
    if name == TOP:
        assert converted(source, cameras=["cam_low"]).report.steps == 4


def test_a_whole_virtual_array_converts(tmp_path):
    got = converted(rewritten(tmp_path, TOP, virtual, kept=4))
    same(got.rows["observation.images.cam_high"], frames(range(4)))


def test_room_that_a_stopped_recorder_did_not_fill_is_refused(tmp_path):
    source = recorded.aloha(tmp_path / "aloha", [4])
    with pytest.importorskip("h5py").File(source / "episode_0.hdf5", "a") as file:
        file.visititems(lambda _, item: item.__setitem__(3, 0) if hasattr(item, "shape") else None)
    with pytest.raises(InvalidVideoError, match="all zeros"):
        converted(source)


@pytest.mark.parametrize("chunk", ["img/2.0.0.0", "reward/2", "action/2.0"])
def test_a_missing_zarr_chunk_is_refused_unless_the_user_vouches_for_it(tmp_path, chunk):
    arrays = {"img": frames(N), "action": vectors(N, 2), "reward": N + 1.0}
    source = recorded.zarr_buffer(tmp_path / "a.zarr", arrays)
    (source / "data" / chunk).unlink()

    with pytest.raises(InvalidVideoError, match=f"episode 2: the chunk data/{chunk} is missing"):
        converted(source)
    assert converted(source, skip_damaged=True).report.episodes == 2
    filled = converted(source, tmp_path / "filled", fill_absent_chunks=True)
    same(filled.rows["next.reward"], np.where((N >= 200) & ("reward" in chunk), 0, N + 1))
    assert "Absent chunks" in filled.notes


def test_a_zarr_that_lacks_a_description_or_holds_pickles_is_refused(tmp_path):
    source = recorded.pusht(tmp_path / "pusht.zarr")
    about = json.loads((path := source / "data/state/.zarray").read_text())
    path.write_text(json.dumps(about | {"compressor": {"id": "pickle"}}))
    with pytest.raises(InvalidVideoError, match="pickle"):
        converted(source)
    path.unlink()
    with pytest.raises(InvalidVideoError, match=r"data/state/.* description is missing"):
        converted(source)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minaris_count_may_be_stale(tmp_path, monkeypatch, data_format):
    source, _ = recorded.minari_dataset(tmp_path, monkeypatch, data_format)
    about = json.loads((path := source / "data/metadata.json").read_text())
    path.write_text(json.dumps(about | {"total_episodes": 4}))
    with pytest.raises(InvalidVideoError, match="episode_3: it is missing"):
        converted(source)
    path.write_text(json.dumps(about | {"total_episodes": 1}))
    same(converted(source).rows["action"][:, 0], N)


def test_links_are_followed_and_broken_ones_and_unfinished_downloads_are_refused(tmp_path):
    source = recorded.aloha(tmp_path / "aloha")
    (tmp_path / "disk").mkdir()
    shutil.move(source / "episode_2.hdf5", tmp_path / "disk")
    (source / "later").symlink_to(tmp_path / "disk")
    (source / "loop").symlink_to(source)
    same(converted(source).rows["action"][:, 0], N)

    (source / "episode_3.hdf5.part").touch()
    with pytest.raises(InvalidVideoError, match=r"episode_3\.hdf5\.part is an unfinished"):
        converted(source, tmp_path / "out")
    shutil.rmtree(tmp_path / "disk")
    with pytest.raises(InvalidVideoError, match="later is a link to"):
        converted(source, tmp_path / "out")


def test_mixed_rates_are_refused(tmp_path):
    (source := tmp_path / "tasks").mkdir()
    for name, rate in (("fast", 20), ("slow", 10)):
        about = {"env_args": json.dumps({"env_kwargs": {"control_freq": rate}})}
        recorded.hdf5(recorded.robomimic(source / f"{name}.hdf5", [2]), {}, {"data": about})
    for fps in (None, 20):
        with pytest.raises(
            UsageError, match=r"slow\.hdf5:demo_0 has 10 .* fast\.hdf5:demo_0 has 20"
        ):
            converted(source, fps=fps)
    assert converted(source, fps=None, episodes=[1]).info["fps"] == 10

    arrays = {"action": vectors(N, 2), "timestamp": 1e9 + np.where(N < 200, N / 10, N / 5)}
    with pytest.raises(UsageError, match="differ in rate"):
        converted(recorded.zarr_buffer(tmp_path / "a.zarr", arrays), tmp_path / "out")


def test_names_and_text_that_are_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.hdf5")
    os.rename(recorded.aloha(tmp_path / "aloha", [2]) / "episode_0.hdf5", path)
    got = converted(recorded.hdf5(path, {"operator": np.bytes_(b"Ren\xe9")}))
    assert set(got.tasks) == {"caf\\udce9"}
    assert set(got.rows["episode_metadata.operator"]) == {"Ren\\xe9"}


def test_a_source_that_was_replaced_keeping_its_dates_is_read_again(tmp_path):
    source = recorded.aloha(tmp_path / "aloha", LENGTHS[:2])
    whole = (source / "episode_1.hdf5").read_bytes()
    recorded.hdf5(source / "episode_1.hdf5", {"observations/qvel": vectors([1], 14)})
    with pytest.raises(InvalidVideoError):
        converted(source)
    before = os.stat(first := source / "episode_0.hdf5")
    with pytest.importorskip("h5py").File(first, "a") as file:
        file["action"][0, 0] = 77
    os.utime(first, ns=(before.st_atime_ns, before.st_mtime_ns))
    (source / "episode_1.hdf5").write_bytes(whole)
    assert converted(source).rows["action"][0, 0] == 77


def in_capped_child(*words):
    """Sources that declare huge sizes are opened only where they can't take the machine down."""
    command = [sys.executable, "-m", "tests._importers.hostile", *map(str, words)]
    done = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_sizes_past_a_limit_are_refused_before_anything_is_allocated(tmp_path):
    for package in ("h5py", "zarr", "google_crc32c"):
        pytest.importorskip(package)
    outcomes = in_capped_child("limits", tmp_path)
    assert len(outcomes) == 13
    for case, (message, cpu_seconds, megabytes) in outcomes.items():
        assert message and cpu_seconds < 5 and megabytes < 500, case


@pytest.mark.slow
def test_mutated_sources_convert_or_are_refused(tmp_path):
    for package in ("h5py", "zarr", "google_crc32c", "minari"):
        pytest.importorskip(package)
    counts = in_capped_child("fuzz", tmp_path, 0, 400)
    assert counts["refused"] > 100 and counts["converted"] > 20


def test_a_missing_or_unknown_file_of_instructions_is_never_passed_over(tmp_path):
    source = recorded.robotwin(tmp_path / "task")
    (source / "instructions/episode1.json").write_text('{"text": "lift"}')
    assert "instructions/*.json is left out" in converted(source).notes
    (source / "instructions/episode1.json").unlink()
    with pytest.raises(InvalidVideoError, match=r"episode1\.json is missing"):
        converted(source, tmp_path / "out")
