"""Workers, shared buffers, and saving in one process to load in another."""

import multiprocessing
import pickle
import shutil
import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ListStorage, ReplayBuffer

import lazyclip
from lazyclip import DecodeVideoTransform, VideoClipRef
from tests.numbered import numbers, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


def load_in_workers(steps, context, workers=2, backend="auto"):
    transform = DecodeVideoTransform(in_keys=["frame"], num_threads=2, backend=backend)
    loader = DataLoader(
        steps,
        batch_size=16,
        shuffle=True,
        num_workers=workers,
        collate_fn=transform,
        multiprocessing_context=context,
        timeout=120,
    )
    data = torch.cat(list(loader))
    assert len(data) == len(steps)
    assert numbers(data["frame"]) == data["number"].tolist()


def test_forked_workers_after_the_parent_has_decoded(steps, backend):
    steps["frame"].decode(backend=backend, size=(20, 20))
    load_in_workers(steps, "fork", backend=backend)


@pytest.mark.slow
def test_forked_workers_while_the_parent_is_decoding(steps, backend):
    stop, results = threading.Event(), []

    def decode_until_stopped():
        while not stop.is_set():
            lazyclip.clear_video_decoder_cache()
            results.append(steps["frame"].decode(backend=backend)[77].clone())

    thread = threading.Thread(target=decode_until_stopped)
    thread.start()
    try:
        for _ in range(3):
            load_in_workers(steps, "fork", backend=backend)
    finally:
        stop.set()
        thread.join()
    assert set(numbers(torch.stack(results))) == {137}


@pytest.mark.slow
def test_spawned_workers_follow_relocated_data(steps, episodes, tmp_path):
    old = shutil.copytree(episodes[0].parent, tmp_path / "old")
    steps["frame"] = VideoClipRef.from_files([old / path.name for path in episodes])
    lazyclip.relocate(old, old.rename(tmp_path / "new"))
    load_in_workers(steps, "spawn", workers=1)


def write_file(buffer, template, path):
    template["frame"] = VideoClipRef.from_file(path)
    buffer.extend(template)


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.slow
def test_a_shared_buffer_written_by_another_process(steps, episodes, tmp_path, storage):
    transform = DecodeVideoTransform(in_keys=["frame"])
    buffer = ReplayBuffer(storage=storage(80), transform=transform, shared=True)
    buffer.extend(steps[:40])
    unseen = shutil.copy(episodes[2], tmp_path)
    context = multiprocessing.get_context()
    child = context.Process(target=write_file, args=(buffer, steps[80:].clone(), unseen))
    child.start()
    child.join(120)

    assert numbers(buffer[:]["frame"]) == [*range(40), *range(200, 240)]


LOAD_EVERY_WAY = """
import pickle, sys, torch
from pathlib import Path
from tests.numbered import numbers
from tensordict import TensorDict
from torchrl import data as rl
from lazyclip import DecodeVideoTransform

folder = Path(sys.argv[1])
transform = DecodeVideoTransform(in_keys=["frame"])
buffers = {"pickled buffer": pickle.loads((folder / "buffer.pkl").read_bytes())}
for name in ("LazyTensorStorage", "LazyMemmapStorage", "ListStorage"):
    def empty():
        return rl.ReplayBuffer(storage=getattr(rl, name)(120), transform=transform.clone())
    buffers[name + " state_dict"] = buffer = empty()
    buffer.load_state_dict(torch.load(folder / f"{name}.pt", weights_only=True))
    if name != "ListStorage":
        buffers[name + " loads"] = buffer = empty()
        buffer.loads(folder / name)
loaded = {name: buffer[torch.arange(120)] for name, buffer in buffers.items()} | {
    "pickle": transform(pickle.loads((folder / "steps.pkl").read_bytes())),
    "torch.load": transform(torch.load(folder / "steps.pt", weights_only=True)),
    "load_memmap": transform(TensorDict.load_memmap(folder / "memmap").clone(False)),
}
for name, data in loaded.items():
    assert numbers(data["frame"]) == data["number"].tolist(), name
print(len(loaded))
"""


@pytest.mark.slow
def test_every_way_of_saving_loads_in_a_fresh_process(steps, tmp_path):
    (tmp_path / "steps.pkl").write_bytes(pickle.dumps(steps))
    torch.save(steps, tmp_path / "steps.pt")
    steps.memmap(tmp_path / "memmap")
    for storage in (ListStorage, LazyMemmapStorage, LazyTensorStorage):
        transform = DecodeVideoTransform(in_keys=["frame"], cache_bytes=10**6)
        buffer = ReplayBuffer(storage=storage(120), transform=transform)
        buffer.extend(steps)
        buffer.sample(4)
        torch.save(buffer.state_dict(), tmp_path / f"{storage.__name__}.pt")
        if storage is not ListStorage:  # TorchRL can't dump it.
            buffer.dumps(tmp_path / storage.__name__)
    (tmp_path / "buffer.pkl").write_bytes(pickle.dumps(buffer))

    assert run_python(LOAD_EVERY_WAY, tmp_path, LAZYCLIP_CACHE=tmp_path / "new").split()[-1] == "9"


UNDER_LOAD = """
import gc, os, resource, shutil, signal, sys, threading, time, torch
from pathlib import Path
from tests.numbered import numbers, write_video
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler
from lazyclip import DecodeVideoTransform, VideoClipRef

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
folder, *episodes = map(Path, sys.argv[1:])
short = [write_video(folder / f"short-{n}.mp4", [100 * n]) for n in range(3)]
paths = [folder / f"{n}.mp4" for n in range(10_000)]
for n, path in enumerate(paths):
    os.link(short[n % 3], path)
ref = VideoClipRef.from_files(paths, num_frames_per_file=1)
for start in range(0, 10_000, 1000):
    shown = numbers(ref[start : start + 1000].decode())
    assert shown == [n % 3 * 100 for n in range(start, start + 1000)]

ref = VideoClipRef.from_files([shutil.copy(episodes[n % 3], f"{paths[n]}.mp4") for n in range(60)])
buffer = ReplayBuffer(
    storage=LazyTensorStorage(len(ref)),
    sampler=SliceSampler(slice_len=20, traj_key="episode"),
    batch_size=500,
    prefetch=2,
    transform=DecodeVideoTransform(in_keys=["frame"]),
)
buffer.extend(TensorDict(frame=ref, episode=ref.file_id, batch_size=len(ref)))

def usage_after(batches):
    for _ in range(batches):
        buffer.sample()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    descriptors = len(os.listdir("/proc/self/fd"))
    return pages * resource.getpagesize(), descriptors, threading.active_count()

early, late = usage_after(40), usage_after(160)
assert late[0] < early[0] + 40e6 and late[1] <= early[1] + 4 and late[2] <= early[2], (early, late)

interrupts = 0
for delay in (0.01, 0.03, 0.07, 0.15):
    try:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            ref.decode()
    except KeyboardInterrupt:
        interrupts += 1
    assert numbers(ref[38:42].decode()) == [38, 39, 100, 101]
buffer.sample()  # Exits with batches in flight.
print(interrupts)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_many_files_a_long_run_interrupts_and_exit(episodes, tmp_path):
    assert run_python(UNDER_LOAD, tmp_path, *episodes).split()[-1] == "4"
