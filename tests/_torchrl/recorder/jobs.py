"""Training jobs in processes of their own, which do all to a recorded buffer and to a raw one."""

import contextlib
import copy
import gc
import itertools
import logging
import multiprocessing
import os
import select
import signal
import sys
import tempfile
import traceback
import warnings
from multiprocessing import reduction
from multiprocessing.connection import Connection

import numpy as np
import torch
from tensordict import TensorDict
from torchrl import data as rl
from torchrl.checkpoint import Checkpoint

import lazyclip
from lazyclip import RecordVideoTransform
from lazyclip._reference.rows import References
from lazyclip._sources.track import track_at
from lazyclip._torchrl.recorder.registry import registry

CAPACITY, SEGMENT = 12, 6
OFFSETS = np.array([-3, 0, 2])
NEXT = ("next", "pixels")
EDITED = 2**30  # Frames from this number on were put into rows, and follow no other.


def frames(numbers):
    """Gray `[N, 1, 16, 16]`. The top shows the bytes of their numbers, and the rest stays."""
    words = np.tile(np.arange(64, dtype="<u4") * 0x01F3A5C7, (len(numbers), 1))
    words[:, :8] = np.array(numbers, "<u4")[:, None]
    return torch.from_numpy(words.view(np.uint8)).view(-1, 1, 16, 16)


def steps(numbers, done):
    following = {"pixels": frames(np.add(numbers, 1)), "done": torch.tensor(done)[:, None]}
    entries = {"pixels": frames(numbers), "reward": torch.tensor(numbers) % 97, "next": following}
    return TensorDict(entries, [len(numbers)])


def shown(pixels):
    words = pixels.contiguous().numpy().reshape(-1, 256).view("<u4")
    assert frames(words[:, 0]).view(pixels.shape).equal(pixels), "a frame is not exact"
    return words[:, 0].astype(int).reshape(pixels.shape[:-3])


def plain(batch):
    """Without windows, once those are seen to hold the row's own history or marked padding."""
    batch = batch.clone()
    for key in ("pixels",), NEXT:
        is_pad = batch.pop((*key[:-1], "pixels_is_pad"), None)
        if is_pad is not None:
            numbers = shown(batch[key])
            edited = (numbers >= EDITED).any(-1, keepdims=True)
            follows = numbers == numbers[..., 1:2] + OFFSETS
            assert (is_pad.numpy() | follows | edited).all(), "a window is wrong"
            pixels = batch.pop(key)[..., 1, :, :, :]
            batch[key] = pixels
    return batch


def assert_same(got, raw):
    got = plain(got)
    assert set(got.keys(True, True)) == set(raw.keys(True, True)), "other keys than raw"
    for key, value in raw.items(True, True):
        assert torch.equal(got[key], value), f"{key} differs from raw"


def new_buffer(kind, path, recorder=None):
    # Without `compilable`, a forked copy would share its length and cursor, but not its rows.
    storage = {
        "tensor": lambda: rl.LazyTensorStorage(CAPACITY, compilable=True),
        "list": lambda: rl.LazyStackStorage(CAPACITY),
        "memmap": lambda: rl.LazyMemmapStorage(CAPACITY, scratch_dir=path),
        "reopened": lambda: rl.TensorStorage(TensorDict.load_memmap(path)),
    }[kind]()
    writer = rl.RoundRobinWriter(compilable=kind in ("tensor", "list"))
    return rl.ReplayBuffer(storage=storage, writer=writer, transform=recorder)


def new_recorder(folder, codec, windows):
    options = {"segment_frames": SEGMENT, "keyframe_interval": 3, "num_threads": 1}
    offsets = OFFSETS.tolist() if windows else None
    return RecordVideoTransform(folder, in_keys=["pixels"], codec=codec, offsets=offsets, **options)


def save(buffer, way, path):
    if way == "dumps":
        buffer.dumps(path)
    elif way in ("directory", "archive"):
        Checkpoint(format=way, buffer=buffer).save(path)
    else:
        torch.save(buffer.state_dict() if way == "state_dict" else buffer, path)


def load(buffer, way, path):
    if way == "pickle":
        return torch.load(path, weights_only=False)
    if way == "dumps":
        buffer.loads(path)
    elif way == "state_dict":
        buffer.load_state_dict(torch.load(path, weights_only=True))
    else:
        Checkpoint(buffer=buffer).load(path)
    return buffer


class Script:
    """What runs inside a job. Each method takes the name of one of its pairs of buffers."""

    def __init__(self, pipe):
        self.pipe, self.pairs = pipe, {}

    def _recorder(self, name):
        return self.pairs[name][0].transform[0]

    def start(self, name, kind, paths, options, first_rows=None):
        """With `first_rows`, the recorder comes only after they were stored raw."""
        recorder = new_recorder(*options)
        recorded = new_buffer(kind, paths[0], None if first_rows else recorder)
        self.pairs[name] = recorded, new_buffer(kind, paths[1])
        if first_rows:
            self.write(name, *first_rows)
            recorded.insert_transform(0, recorder)

    def deepcopy(self, name, other):
        self.pairs[name] = tuple(map(copy.deepcopy, self.pairs[other]))

    def prune_with(self, name):
        self._recorder(name).prune_with(self.pairs[name][0], grace_seconds=0)

    def prune(self, name):
        self._recorder(name).prune()

    def write(self, name, numbers, done):
        for buffer in self.pairs[name]:
            batch = steps(numbers, done)
            buffer.add(batch[0]) if len(numbers) == 1 else buffer.extend(batch)

    def assign(self, name, numbers, index):
        for buffer in self.pairs[name]:
            buffer[torch.tensor(index)] = steps(numbers, [True] * len(index))

    def write_back(self, name, index, edit):
        """Relabel some rows, and return whether that took any disk."""
        before = self._frames_on_disk(name)
        for buffer in self.pairs[name]:
            batch = buffer[torch.tensor(index)].contiguous().clone()
            batch["reward"] += 1
            if edit:
                batch["pixels"][0] = frames([edit])[0]
            buffer[torch.tensor(index)] = batch
        return self._frames_on_disk(name) > before

    def assign_key(self, name, value):
        for buffer in self.pairs[name]:
            rewards = torch.arange(len(buffer)) + value
            if buffer is self.pairs[name][0]:
                buffer["reward"] = rewards
            else:  # TorchRL drops that assignment unless the storage is full.
                buffer.storage[:].set_("reward", rewards)

    def edit(self, name, how, key, row, number):
        for buffer in self.pairs[name]:
            frame = frames([number])[0]
            if how == "view":
                buffer[row][key].copy_(frame)
            elif how == "key":
                buffer[key][row] = frame
            else:
                buffer.set_at_(key, frame, row)

    def read(self, name, key, row):
        recorded, raw = self.pairs[name]
        assert_same(recorded[row], raw[row])
        assert torch.equal(recorded[key], raw[key]), f"{key} differs from raw"

    def copy_rows(self, name, other):
        """As references, which the other buffer's storage gives."""
        for buffer, source in zip(self.pairs[name], self.pairs[other], strict=True):
            buffer.extend(source.storage[:3].contiguous().clone())

    def empty(self, name):
        for buffer in self.pairs[name]:
            buffer.empty()

    def sample(self, name, seed):
        batches = []
        for buffer in self.pairs[name]:
            torch.manual_seed(seed)
            batches.append(buffer.sample(3))
        assert_same(*batches)

    def save(self, name, way, paths):
        for buffer, path in zip(self.pairs[name], paths, strict=True):
            save(buffer, way, path)

    def load(self, name, way, paths):
        pairs = zip(self.pairs.get(name, (None, None)), paths, strict=True)
        self.pairs[name] = tuple(load(buffer, way, path) for buffer, path in pairs)

    def agree_after_a_kill(self, name, written):
        """The recorded rows were being written, and the raw ones not yet."""
        recorded, raw = self.pairs[name]
        rows = plain(recorded[:])
        for got, old in zip(shown(rows["pixels"]), shown(raw[:]["pixels"]), strict=True):
            assert got == old or got in written, "a row shows a frame that was never written to it"
        raw.storage[:].update_(rows)

    def compare(self, name):
        lazyclip.clear_video_decoder_cache()
        recorded, raw = self.pairs[name]
        assert len(recorded) == len(raw)
        if len(raw):
            assert_same(recorded[:], raw[:])

    def close(self, _):
        self.pairs.clear()
        gc.collect()

    def fork(self, _):
        theirs = Connection(reduction.recv_handle(self.pipe))
        if pid := os.fork():
            theirs.close()
            return pid
        self.pipe.close()
        self.pipe = theirs
        self.serve()

    def _own(self, name):
        return next(iter(registry().of(self.pairs[name][0].storage).values()))

    def _frames_on_disk(self, name):
        own = self._own(name)
        return sum(e.stat().st_size for e in os.scandir(own.home) if own.run in e.name)

    def describe(self, name):
        """The folder and run of a pair, its rows, and how far its open files are complete.

        A row is the id in its files' names, their length, its frame, and its episode's bounds.
        """
        own, storage = self._own(name), self.pairs[name][0].storage
        rows, complete = [], {}
        if len(storage):
            found = References.of(storage[:]["pixels"])
            tracks = [track_at(found.addresses[at]).in_lane(0) for at in found.which]
            numbers = zip(tracks, found.frames, found.starts, found.stops, strict=True)
            rows = [(track.id, track.segment_frames, *map(int, rest)) for track, *rest in numbers]
        for lane in own.writer._lanes.values():
            files, last = lane.group.writers[0].track.id, (lane.length(0) - 1) // SEGMENT
            complete[files] = min(last, complete.get(files, last))
        return own.home, own.run, rows, complete

    def serve(self):
        try:
            while True:
                method, name, arguments, dies_after = self.pipe.recv()
                try:
                    if dies_after is not None:
                        self.pairs[name] = self.pairs[name][0], _Idle()
                        sys.setprofile(_killer(dies_after))
                    result = getattr(self, method)(name, *arguments)
                    if dies_after is not None:
                        os.kill(os.getpid(), signal.SIGKILL)
                    self.pipe.send((None, result))
                except Exception:
                    self.pipe.send((traceback.format_exc(), None))
        finally:
            os._exit(0)


class _Idle:
    """Takes the place of the raw buffer in a job that is about to be killed."""

    def __getattr__(self, name):
        os.kill(os.getpid(), signal.SIGKILL)


def warm_up(folder):
    """Do here what each job would otherwise pay for on first use, such as lazy imports."""
    script = Script(None)
    for name, (codec, kind) in enumerate([("h264", "memmap"), ("delta", "list")]):
        paths = [f"{folder}/{name}{which}" for which in "abcd"]
        script.start(name, kind, paths[:2], (f"{folder}/videos", codec, name))
        script.prune_with(name)
        script.write(name, [1, 2], [False, False])
        script.write(name, [3], [True])
        script.save(name, way := "archive" if kind == "memmap" else "pickle", paths[2:])
        script.load(name, way, paths[2:])
        script.sample(name, 0)
    script.close(None)


def _killer(count):
    """Kills the process as it is about to change a file or a tensor for the `count`th time."""
    changes = itertools.count()
    names = {"open", "pwrite", "replace", "unlink", "write", "flock", "link"}

    def watch(frame, event, called):
        if event == "c_call" and called.__name__ in names and not isinstance(called.__self__, str):
            due = next(changes) == count
        else:
            due = event == "call" and frame.f_code.co_name == "_set_item" and next(changes) == count
        if due:
            os.kill(os.getpid(), signal.SIGKILL)

    return watch


class Job:
    """A process that is new, with its temporary files in `folder`, or a fork of `parent`."""

    def __init__(self, folder, parent=None):
        self.pipe, theirs = multiprocessing.Pipe()
        self.is_child = parent is None
        if parent:
            parent.pipe.send(("fork", None, (), None))
            reduction.send_handle(parent.pipe, theirs.fileno(), parent.pid)
            self.pid = parent.pipe.recv()[1]
        elif pid := os.fork():
            self.pid = pid
        else:
            self.pipe.close()
            gc.freeze()
            multiprocessing.set_start_method("fork", force=True)  # Its locks leave nothing behind.
            tempfile.tempdir = folder
            torch.set_num_threads(1)
            warnings.simplefilter("ignore")
            logging.disable()
            Script(theirs).serve()
        theirs.close()
        self._process = os.pidfd_open(self.pid)

    def ask(self, method, name, *arguments):
        self.pipe.send((method, name, arguments, None))
        assert self.pipe.poll(120), f"{method} hangs"
        error, result = self.pipe.recv()
        assert error is None, error
        return result

    def die_during(self, method, name, *arguments, after):
        self.pipe.send((method, name, arguments, after))
        ready = select.select([self._process, self.pipe], [], [], 120)[0]
        if ready == [self.pipe]:
            with contextlib.suppress(EOFError, ConnectionError):
                raise AssertionError(self.pipe.recv()[0])
        assert ready, f"{method} hangs"

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._process, signal.SIGKILL)
        select.select([self._process], [], [])  # Only now are its locks gone.
        if self.is_child:
            os.waitpid(self.pid, 0)
        os.close(self._process)
        self.pipe.close()
