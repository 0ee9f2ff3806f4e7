"""Random lives of training jobs, in which a recorded buffer must do all that a raw one does.

Each operation runs on both, and their rows and results are compared. Jobs fork and are killed, and
their folders are moved, copied and deleted. After `prune()`, no segment may be left that nobody
needs.

    python -m tests._torchrl.recorder.model --seeds 0:200 --steps 250
"""

import argparse
import contextlib
import gc
import glob
import io
import itertools
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field

from lazyclip import cli
from tests._torchrl.recorder import jobs
from tests._torchrl.recorder.jobs import CAPACITY, EDITED, NEXT, SEGMENT, Job

REACH = 17  # Frames that are kept on either side of a row, within its episode.
BATCH = 8
MOST_BUFFERS = 4
CODECS = ("h264", "delta")
WAYS = {
    "list": ["state_dict", "pickle"],
    "tensor": ["dumps", "dumps", "state_dict", "pickle", "directory", "archive"],
    "memmap": ["dumps", "dumps", "state_dict", "directory"],
}
WAYS["reopened"] = WAYS["memmap"]


@dataclass(eq=False)
class Storage:
    kind: str
    paths: tuple = (None, None)  # Of the recorded memmap and the raw one.
    options: tuple = ()
    prunes: bool = False
    # Other storages, or other processes, may have leases on its frames.
    lends: bool = False
    unsure: list = field(default_factory=list)  # The frames that it was writing when killed.


@dataclass(eq=False)
class Buffer:
    """A recorded storage and its raw twin, as one process has them."""

    job: Job
    name: int
    run: str  # The folder of its videos, rows and checkpoints.
    storage: Storage
    upcoming: int | None = None  # The number of its next step, while an episode is open.
    upcoming_elsewhere: int | None = None  # The same for a second environment.
    complete: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)


@dataclass(eq=False)
class Checkpoint:
    way: str
    path: str
    raw_path: str
    storage: Storage


def is_within(path, folder):
    return bool(path) and path.startswith(folder + "/")


class World:
    def __init__(self, root, seed, codec):
        self.root, self.random, self.codec = os.path.realpath(root), random.Random(seed), codec
        self.names, self.frames = itertools.count(1), itertools.count(0, 1000)
        self.temporary, self.runs = self.folder(), [self.folder(), self.folder()]
        self.buffers, self.checkpoints = [], []
        self.left = []  # Of memmap storages whose processes have ended: each with its run.
        self.recorded = {}  # The storage of each run of the recorder.
        self.segments, self.done, self.history = set(), Counter(), []

    def path(self, folder=None):
        return f"{folder or self.root}/{next(self.names)}"

    def folder(self):
        os.mkdir(path := self.path())
        return path

    def ask(self, buffer, method, *arguments):
        self.history.append((buffer.name, buffer.job.pid, method, *map(str, arguments)))
        return buffer.job.ask(method, buffer.name, *arguments)

    def new(self, job, run, storage, name=None):
        self.buffers.append(Buffer(job, name or next(self.names), run, storage))
        return self.buffers[-1]

    # Jobs and buffers begin and end.

    def start(self, kind=None, job=None, late=False):
        run = self.random.choice(self.runs)
        kind = kind or self.random.choice(["tensor", "tensor", "list", "memmap"])
        paths = (self.path(run), self.path()) if kind == "memmap" else (None, None)
        videos = self.random.choice([None, f"{run}/videos", f"{run}/videos"])
        options = videos, self.codec, self.random.random() < 0.4
        buffer = self.new(job or Job(self.temporary), run, Storage(kind, paths, options))
        first_rows = self.steps(buffer, BATCH) if late else None
        self.ask(buffer, "start", kind, paths, options, first_rows)
        self.choose_pruning(buffer)
        return buffer

    def choose_pruning(self, buffer):
        if buffer.storage.options[0] is None or self.random.random() < 0.9:
            buffer.storage.prunes = True
            self.ask(buffer, "prune_with")

    def begin(self, _):
        buffer = self.start(late=self.random.random() < 0.3)
        self.write(buffer)
        return buffer

    def beside(self, other):
        """Another storage in the same process: a new one, or a deep copy."""
        if other.storage.kind in ("tensor", "list") and self.random.random() < 0.5:
            storage = Storage(other.storage.kind, options=other.storage.options)
            buffer = self.new(other.job, other.run, storage)
            self.ask(buffer, "deepcopy", other.name)
            self.choose_pruning(buffer)
            return buffer
        buffer = self.start(job=other.job)
        self.write(buffer)
        return buffer

    def restart(self, _):
        if not self.checkpoints:
            return self.begin(None)
        checkpoint = self.random.choice(self.checkpoints)
        kind, options = checkpoint.storage.kind, checkpoint.storage.options
        if checkpoint.way == "pickle":
            run = os.path.dirname(options[0]) if options[0] else self.random.choice(self.runs)
            buffer = self.new(Job(self.temporary), run, Storage(kind, options=options))
            self.ask(buffer, "load", "pickle", (checkpoint.path, checkpoint.raw_path))
            self.choose_pruning(buffer)
            return buffer
        buffer = self.start("list" if kind == "list" else self.random.choice(["tensor", "memmap"]))
        if buffer.storage.kind == "memmap":
            self.write(buffer)  # Or TorchRL puts its rows elsewhere.
        return self.load(buffer, checkpoint)

    def reopen(self, _):
        if not self.left:
            return None
        run, old = self.left.pop(self.random.randrange(len(self.left)))
        if old.kind == "partly written" or self.random.random() < 0.3:
            return shutil.rmtree(old.paths[0])
        old.kind = "reopened"
        buffer = self.new(Job(self.temporary), run, old)
        self.ask(buffer, "start", "reopened", old.paths, old.options)
        self.ask(buffer, "agree_after_a_kill", old.unsure)
        old.prunes = True
        self.ask(buffer, "prune_with")
        return buffer

    def fork(self, parent):
        job = Job(self.temporary, parent.job)
        for other in [one for one in self.buffers if one.job is parent.job]:
            old = other.storage
            storage = old if old.paths[0] else Storage(old.kind, options=old.options)
            if storage is old and not old.prunes:  # Each process that has it will be asked to.
                for sharer in [one for one in self.buffers if one.storage is old]:
                    self.ask(sharer, "prune_with")
            old.lends = storage.prunes = True
            buffer = self.new(job, other.run, storage, other.name)
            self.ask(buffer, "prune_with")
            self.look_at(buffer)

    def ended(self, job):
        job.kill()
        gone = [buffer for buffer in self.buffers if buffer.job is job]
        self.buffers = [buffer for buffer in self.buffers if buffer.job is not job]
        for buffer in gone:
            storage = buffer.storage
            if storage.paths[0] and all(other.storage is not storage for other in self.buffers):
                storage.kind = storage.kind if len(buffer.rows) == CAPACITY else "partly written"
                self.left.append((buffer.run, storage))

    def close(self, buffer):
        buffer.job.ask("close", None)
        self.ended(buffer.job)

    def kill(self, buffer):
        """Kill a job, mostly in the middle of a call."""
        storage, job, after = buffer.storage, buffer.job, self.random.randrange(30)
        during = self.random.choice(["write", "write", "save", "save", "prune" * storage.prunes])
        if sum(other.storage is storage for other in self.buffers) > 1 or not buffer.rows:
            during = ""  # It might die holding one of TorchRL's locks.
        self.history.append((buffer.name, job.pid, "killed", during, after))
        if during == "write":
            storage.unsure, done = self.steps(buffer, self.random.randint(1, BATCH))
            job.die_during("write", buffer.name, storage.unsure, done, after=after)
        elif during == "prune":
            job.die_during("prune", buffer.name, after=after)
        elif during == "save" and storage.kind != "list":
            return self.kill_during_dumps(buffer)
        return self.ended(job)

    def kill_during_dumps(self, buffer):
        """TorchRL's own files may be left half written, so the old ones are put back."""
        old = self.overwritable(buffer, "dumps")
        path, backup = old.path if old else self.path(buffer.run), self.path()
        if old:
            shutil.copytree(path, backup, ignore=shutil.ignore_patterns("*.mkv", "*.idx"))
        after = self.random.randrange(150)
        buffer.job.die_during("save", buffer.name, "dumps", (path, None), after=after)
        self.ended(buffer.job)
        if old:
            manifests = [f"{one}/storage/lazyclip-frames/frames.json" for one in (path, backup)]
            if len({os.stat(manifest).st_mtime_ns for manifest in manifests}) == 1:
                shutil.copytree(backup, path, dirs_exist_ok=True)
            else:  # The new save's rows and frames were both complete.
                self.checkpoints.remove(old)

    # Rows come, change and go.

    def steps(self, buffer, count, ends=0.1):
        numbers, done = [], []
        for _ in range(count):
            if self.random.random() < 0.1:
                buffer.upcoming, buffer.upcoming_elsewhere = (
                    buffer.upcoming_elsewhere,
                    buffer.upcoming,
                )
            numbers.append(buffer.upcoming or next(self.frames) + 1)
            done.append(self.random.random() < ends or numbers[-1] % 1000 == 990)
            buffer.upcoming = None if done[-1] else numbers[-1] + 1
        return numbers, done

    def write(self, buffer):
        self.ask(buffer, "write", *self.steps(buffer, self.random.randint(2, BATCH)))

    def add(self, buffer):
        self.ask(buffer, "write", *self.steps(buffer, 1))

    def some_rows(self, buffer):
        count = len(buffer.rows)
        return self.random.sample(range(count), self.random.randint(1, min(count, 4)))

    def assign(self, buffer):
        index = self.some_rows(buffer)
        self.ask(buffer, "assign", [next(self.frames) + 1 for _ in index], index)

    def edited_frame(self):
        return EDITED + next(self.frames)

    def write_back(self, buffer):
        edit = not buffer.storage.options[2] and self.random.random() < 0.4 and self.edited_frame()
        self.ask(buffer, "prune") if buffer.storage.prunes else None  # It may move frames.
        took_disk = self.ask(buffer, "write_back", self.some_rows(buffer), edit)
        assert edit or not took_disk, "unchanged frames were recorded again"

    def assign_key(self, buffer):
        self.ask(buffer, "assign_key", self.random.randrange(100))

    def edit(self, buffer):
        # A window is a copy, and so is a key of a list storage.
        ways = [] if buffer.storage.options[2] else ["view"]
        if buffer.storage.kind != "list":
            ways += ["set_at_", *["key"] * len(ways)]
        if ways:
            how, key = self.random.choice(ways), self.random.choice(["pixels", NEXT])
            self.ask(buffer, "edit", how, key, self.some_rows(buffer)[0], self.edited_frame())

    def read(self, buffer):
        keys = ["reward", ("next", "done")] + ["pixels", NEXT] * (not buffer.storage.options[2])
        self.ask(buffer, "read", self.random.choice(keys), self.some_rows(buffer)[0])

    def copy_rows(self, buffer):
        """From a buffer of the same job and run, so that deleting the run ends them both."""
        near = [b for b in self.buffers if (b.job, b.run) == (buffer.job, buffer.run) and b.rows]
        source = self.random.choice(near)
        if source.storage.options[0] and buffer.storage.kind != "list":
            source.storage.lends = True
            self.ask(buffer, "copy_rows", source.name)

    def empty(self, buffer):
        self.ask(buffer, "empty")

    def sample(self, buffer):
        self.ask(buffer, "sample", self.random.randrange(1000))

    def prune(self, buffer):
        if buffer.storage.prunes:
            self.ask(buffer, "prune")
            self.ask(buffer, "prune")  # The first may have closed the tracks that no row is in.
            self.check_nothing_leaked(buffer)

    def command(self, buffer):
        """This gives up the frames of ended runs, but never those of a buffer or a checkpoint."""
        if os.path.isdir(buffer.run):
            with contextlib.redirect_stdout(io.StringIO()):
                assert cli.main(["prune", buffer.run, "--ended", "--delete"]) == 0

    # Checkpoints, and what happens to their folders.

    def overwritable(self, buffer, way):
        near = [c for c in self.checkpoints if c.way == way and is_within(c.path, buffer.run)]
        return self.random.choice(near) if near and self.random.random() < 0.6 else None

    def save(self, buffer):
        way = self.random.choice(WAYS[buffer.storage.kind])
        old = self.overwritable(buffer, way)
        paths = old.path if old else self.path(buffer.run), self.path()
        self.ask(buffer, "save", way, paths)
        self.checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint is not old]
        self.checkpoints.append(Checkpoint(way, *paths, buffer.storage))

    def load(self, buffer, checkpoint=None):
        is_list = buffer.storage.kind == "list"
        fitting = [c for c in self.checkpoints if c.way != "pickle"]
        fitting = [c for c in fitting if (c.storage.kind == "list") == is_list]
        if checkpoint or fitting:
            checkpoint = checkpoint or self.random.choice(fitting)
            adopts = self.random.random() < 0.2
            path = checkpoint.raw_path if adopts else checkpoint.path
            self.ask(buffer, "load", checkpoint.way, (path, checkpoint.raw_path))
            self.done["raw checkpoints adopted"] += adopts
        return buffer

    def move_checkpoint(self, _):
        if self.checkpoints:
            checkpoint, path = self.random.choice(self.checkpoints), self.path()
            os.rename(checkpoint.path, path)
            checkpoint.path = path

    def delete_checkpoint(self, _):
        if self.checkpoints:
            path = self.checkpoints.pop(self.random.randrange(len(self.checkpoints))).path
            shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)

    def copy_run(self, _):
        """As `cp -r` does. Later jobs may work in the copy."""
        run = self.random.choice(self.runs)
        self.runs.append(shutil.copytree(run, self.path()))
        for one in [c for c in self.checkpoints if is_within(c.path, run)]:
            path = self.runs[-1] + one.path.removeprefix(run)
            self.checkpoints.append(Checkpoint(one.way, path, one.raw_path, one.storage))

    def remove_run(self, _):
        """End a run's jobs, and then rename or delete its folder."""
        run = self.runs.pop(self.random.randrange(len(self.runs)))
        for job in dict.fromkeys(buffer.job for buffer in self.buffers if buffer.run == run):
            self.ended(job)
        self.left = [(where, storage) for where, storage in self.left if where != run]
        inside = [checkpoint for checkpoint in self.checkpoints if is_within(checkpoint.path, run)]
        if self.random.random() < 0.5:
            os.rename(run, moved := self.path())
            for checkpoint in inside:
                checkpoint.path = moved + checkpoint.path.removeprefix(run)
            self.runs.append(moved)
        else:
            shutil.rmtree(run)
            self.checkpoints = [one for one in self.checkpoints if one not in inside]
            self.runs += [] if self.runs else [self.folder()]

    # The checks.

    def look_at(self, buffer):
        folder, run, buffer.rows, buffer.complete = buffer.job.ask("describe", buffer.name)
        self.recorded[folder, run] = buffer.storage
        return folder, run

    def check_nothing_leaked(self, buffer):
        folder, own = self.look_at(buffer)
        needed = set()
        for track, length, frame, start, stop in buffer.rows:
            last = min(frame + REACH, stop - 1) if stop > 0 else frame + REACH
            first = max(frame - REACH, start)
            needed |= {(track, n) for n in range(first // length, last // length + 1)}
        names = [name[:-4].split("-")[1:] for name in glob.glob("*.idx", root_dir=folder)]
        lasts = dict(sorted((track, int(number)) for _, track, number in names))
        lasts |= buffer.complete  # Environments that share files wait for the slowest.
        running = [other.storage for other in self.buffers]
        for run, track, number in names:
            storage = self.recorded.get((folder, run))
            if storage is None or storage.lends or (track, int(number)) in needed:
                continue
            if run == own:  # A track that may go on keeps what its next row could need.
                leaked = int(number) < lasts[track] - REACH // SEGMENT - 1
            else:
                leaked = storage.prunes and not storage.paths[0] and storage not in running
            assert not leaked, f"buffer {buffer.name} leaks {run}-{track}-{number}"

    def check_temporary_folders(self):
        """Just after a buffer has made its own: those of ended jobs are gone."""
        lasting = [buffer.storage for buffer in self.buffers]
        for (folder, _), storage in self.recorded.items():
            if is_within(folder, self.temporary) and storage not in lasting and not storage.lends:
                shared = any(f == folder and s.lends for (f, _), s in self.recorded.items())
                assert shared or not os.path.exists(folder), f"an ended job leaks {folder}"

    def step(self, actions):
        buffer = self.random.choice(self.buffers) if self.buffers else None
        choices = dict(actions)
        for name in GROW if len(self.buffers) >= MOST_BUFFERS else ():
            del choices[name]
        for name in NEED_ROWS if buffer and not buffer.rows else ():
            del choices[name]
        action = self.random.choices(list(choices), list(choices.values()))[0]
        action, known = action if buffer else "restart", set(self.recorded)
        buffer = getattr(self, action)(buffer) or buffer
        self.done[action] += 1
        segments = set(glob.glob("*/**/*.mkv", root_dir=self.temporary))
        segments.update(glob.glob("*/videos/*.mkv", root_dir=self.root))
        segments.update(glob.glob("*/*/lazyclip-videos/*.mkv", root_dir=self.root))
        deleted, self.segments = self.segments - segments, segments
        self.done["segments deleted"] += len(deleted)
        # Its own next call stores an edit in place, and only then can other processes see that.
        for other in sorted(self.buffers, key=lambda one: one is not buffer):
            if deleted or (buffer and other.storage is buffer.storage):
                self.ask(other, "compare")
                self.look_at(other)
        made = self.recorded.keys() - known
        if action != "fork" and any(is_within(folder, self.temporary) for folder, _ in made):
            self.check_temporary_folders()

    def end(self):
        for job in {buffer.job for buffer in self.buffers}:
            job.kill()


GROW = {"begin": 0.5, "restart": 3, "reopen": 1.5, "beside": 0.8, "fork": 0.6}
NEED_ROWS = {"assign": 5, "write_back": 4, "assign_key": 2, "edit": 5, "read": 3, "sample": 6}
NEED_ROWS |= {"copy_rows": 2, "save": 7}
ACTIONS = GROW | NEED_ROWS | {"add": 20, "write": 22, "empty": 2, "prune": 6, "load": 3}
ACTIONS |= {"kill": 2.5, "close": 0.4, "command": 0.5}
ACTIONS |= {"move_checkpoint": 1, "delete_checkpoint": 1, "copy_run": 0.4, "remove_run": 0.8}


def live(root, seed, steps, codec, actions=ACTIONS):
    """Returns a count of what was done."""
    world = World(root, seed, codec)
    try:
        for _ in range(steps):
            world.step(actions)
    except Exception as error:
        last = [f"{entry!s:.200}" for entry in world.history if entry[2] != "compare"][-8:]
        error.add_note("\n".join([f"Seed {seed}, {codec}, step {_}, after:", *last]))
        raise
    finally:
        world.end()
    return world.done


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", default="0:200", help="FIRST:STOP. Odd ones use delta.")
    parser.add_argument("--steps", type=int, default=250, help="for each seed")
    arguments, failures, done = parser.parse_args(), 0, Counter()
    with tempfile.TemporaryDirectory() as folder:
        jobs.warm_up(folder)
    gc.freeze()
    for seed in range(*map(int, arguments.seeds.split(":"))):
        with tempfile.TemporaryDirectory() as folder:
            try:
                done += live(folder, seed, arguments.steps, CODECS[seed % 2])
            except Exception as error:
                failures += 1
                print("FAILED", repr(error)[:40], error, *error.__notes__, sep="\n", flush=True)
    gc.unfreeze()
    print(f"{failures} seed(s) failed. The others did: {dict(done)}")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
