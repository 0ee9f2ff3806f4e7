"""Training jobs in processes of their own, which do as they are told, by public names."""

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
import traceback
import warnings
from multiprocessing import reduction
from multiprocessing.connection import Connection

import numpy as np
import torch
from tensordict import TensorDict
from torchrl import data as rl

from lazyclip import RecordVideoTransform, VideoClipRef

CAPACITY, SEGMENT = 12, 6
FIELDS = ("record", "frame_index", "episode", "guard")
OFFSETS = np.array([-3, 0, 2])


def frames(numbers):
    """Gray `[N, 1, 16, 16]`, filled with the bytes of their own numbers."""
    row = np.array(numbers, "<u4").view(np.uint8).reshape(-1, 4)
    return torch.from_numpy(np.tile(row, 64)).view(-1, 1, 16, 16)


def shown(batch):
    """The number that each row shows, once its window and its next frame are seen to fit that."""
    found = []
    for key in ("pixels",), ("next", "pixels"):
        words = batch[key].contiguous().numpy().reshape(-1, len(OFFSETS), 256).view("<u4")
        numbers, is_pad = words[..., 0].astype(int), batch[(*key[:-1], "pixels_is_pad")].numpy()
        assert (words == words[..., :1]).all(), "a frame is not exact"
        assert (is_pad | (numbers == numbers[:, 1:2] + OFFSETS)).all(), "a window is wrong"
        found.append(numbers[:, 1])
    assert (found[1] == found[0] + 1).all(), "a next frame is wrong"
    return found[0].tolist()


def new_recorder(folder, codec="h264"):
    options = {"segment_frames": SEGMENT, "offsets": OFFSETS.tolist(), "num_threads": 1}
    return RecordVideoTransform(folder, in_keys=["pixels"], codec=codec, **options)


def steps(numbers, done):
    following = {"pixels": frames(np.add(numbers, 1)), "done": torch.tensor(done)[:, None]}
    return TensorDict({"pixels": frames(numbers), "next": following}, [len(numbers)])


def as_bytes(references):
    """The 296 bytes of each row."""
    arrays = [references.get(name).numpy() for name in FIELDS]
    count = arrays[1].size
    joined = np.hstack([array.reshape(count, -1).view(np.uint8) for array in arrays])
    return list(map(bytes, joined))


def from_bytes(rows):
    table = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)
    numbers = table[:, 264:].view("<i8")
    arrays = table[:, :264], numbers[:, 0], numbers[:, 1:3], numbers[:, 3]
    fields = {name: torch.tensor(array) for name, array in zip(FIELDS, arrays, strict=True)}
    done = torch.ones(len(rows), 1, dtype=bool)
    references = VideoClipRef.from_tensordict(TensorDict(fields, [len(rows)]))
    return TensorDict({"pixels": references, "next": {"done": done}}, [len(rows)])


class Script:
    """What runs inside a job. Each method takes the name of one of its buffers."""

    def __init__(self, pipe):
        self.pipe, self.buffers = pipe, {}

    def _recorder(self, name):
        return self.buffers[name].transform[0]

    def _build(self, name, recorder, kind, path):
        # Without `compilable`, a forked copy would share its length and cursor, but not its rows.
        private = kind in ("tensor", "list")
        storage = {
            "tensor": lambda: rl.LazyTensorStorage(CAPACITY, compilable=True),
            "list": lambda: rl.LazyStackStorage(CAPACITY),
            "memmap": lambda: rl.LazyMemmapStorage(CAPACITY, scratch_dir=path),
            "reopened": lambda: rl.TensorStorage(TensorDict.load_memmap(path)),
        }[kind]()
        writer = rl.RoundRobinWriter(compilable=private)
        self.buffers[name] = rl.ReplayBuffer(storage=storage, writer=writer, transform=recorder)

    def start(self, name, folder, codec, kind, path):
        self._build(name, new_recorder(folder, codec), kind, path)

    def beside(self, name, other, how, kind, path):
        recorder = self._recorder(other)
        self._build(name, recorder.clone() if how == "clone" else recorder, kind, path)

    def deepcopy(self, name, other):
        self.buffers[name] = copy.deepcopy(self.buffers[other])
        self._move_on(other)

    def prune_with(self, name, keep):
        self._recorder(name).prune_with(self.buffers[name], keep_checkpoints=keep, grace_seconds=0)

    def prune(self, name):
        self._recorder(name).prune()

    def write(self, name, numbers, done):
        rb, batch = self.buffers[name], steps(numbers, done)
        rb.add(batch[0]) if len(numbers) == 1 else rb.extend(batch)

    def assign(self, name, numbers, done, index):
        self.buffers[name][torch.tensor(index)] = steps(numbers, done)

    def receive(self, name, rows):
        self.buffers[name].extend(from_bytes(rows))

    def empty(self, name):
        self.buffers[name].empty()

    def sample(self, name):
        batch, info = self.buffers[name].sample(3, return_info=True)
        return info["index"].tolist(), shown(batch)

    def _move_on(self, name):
        if len(self.buffers[name]):
            self.buffers[name].sample(1)

    def save(self, name, way, path, ties):
        rb = self.buffers[name]
        if way == "dumps":
            rb.dumps(path)
        elif way == "cut short":
            rb.state_dict()
        else:
            torch.save(rb.state_dict() if way == "state_dict" else rb, path)
            self._move_on(name)
        if ties:
            self._recorder(name).keep_checkpoint(path)

    def load(self, name, way, path):
        if way == "dumps":
            self.buffers[name].loads(path)
        elif way == "state_dict":
            self.buffers[name].load_state_dict(torch.load(path, weights_only=False))
        else:
            self.buffers[name] = torch.load(path, weights_only=False)

    def close(self, _):
        self.buffers.clear()
        gc.collect()

    def fork(self, _):
        theirs = Connection(reduction.recv_handle(self.pipe))
        if pid := os.fork():
            theirs.close()
            return pid
        self.pipe.close()
        self.pipe = theirs
        self.serve()

    def _rows(self, name):
        storage = self.buffers[name].storage if name in self.buffers else ()
        if isinstance(storage, rl.ListStorage):
            return [row for at in range(len(storage)) for row in as_bytes(storage[at]["pixels"])]
        return as_bytes(storage[:]["pixels"]) if len(storage) else []

    def serve(self):
        try:
            while True:
                method, name, arguments, dies_after = self.pipe.recv()
                try:
                    if dies_after is not None:
                        sys.setprofile(_killer(dies_after))
                    result = getattr(self, method)(name, *arguments)
                    if dies_after is not None:
                        os.kill(os.getpid(), signal.SIGKILL)
                    self.pipe.send((None, result, self._rows(name)))
                except Exception:
                    self.pipe.send((traceback.format_exc(), None, None))
        finally:
            os._exit(0)


def warm_up(folder):
    """Do here what each job would otherwise pay for on first use, such as lazy imports."""
    script = Script(None)
    for name, (codec, kind) in enumerate([("h264", "memmap"), ("delta", "list")]):
        script.start(name, f"{folder}/videos", codec, kind, f"{folder}/rows{name}")
        script.prune_with(name, 1)
        script.write(name, [1, 2], [False, False])
        script.write(name, [3], [True])
        script.save(name, way := "dumps" if kind == "memmap" else "pickle", f"{folder}/{name}", 0)
        script.load(name, way, f"{folder}/{name}")
        script.sample(name)
    script.close(None)


def _killer(count):
    """Kills the process as it is about to change a file or a tensor for the `count`th time."""
    changes = itertools.count()
    names = {"open", "pwrite", "replace", "unlink", "write", "flock"}

    def watch(frame, event, called):
        if event == "c_call" and called.__name__ in names:
            due = next(changes) == count
        else:
            due = event == "call" and frame.f_code.co_name == "_set_item" and next(changes) == count
        if due:
            os.kill(os.getpid(), signal.SIGKILL)

    return watch


class Job:
    """A process that is new or, if it has a `parent`, a fork of that."""

    def __init__(self, parent=None):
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
            torch.set_num_threads(1)
            torch.manual_seed(0)
            warnings.simplefilter("ignore")
            logging.disable()
            Script(theirs).serve()
        theirs.close()
        self._process = os.pidfd_open(self.pid)

    def ask(self, method, name, *arguments):
        """The result, and the references that the buffer then holds."""
        self.pipe.send((method, name, arguments, None))
        assert self.pipe.poll(120), f"{method} hangs"
        error, result, rows = self.pipe.recv()
        assert error is None, error
        return result, rows

    def die_during(self, method, name, *arguments, after):
        self.pipe.send((method, name, arguments, after))
        assert select.select([self._process], [], [], 120)[0], f"{method} failed or hangs"

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._process, signal.SIGKILL)
        select.select([self._process], [], [])  # Only now are its locks gone.
        if self.is_child:
            os.waitpid(self.pid, 0)
        os.close(self._process)
        self.pipe.close()
