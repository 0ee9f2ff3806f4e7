"""Random lives of training jobs, checked after each step against a plain model of the rules.

Nothing lost: every live row, memmap storage and kept checkpoint decodes to its own frames. A row is
decoded again whenever a file that its window could touch has appeared, grown or gone.

Nothing leaked: a segment that nobody needs is gone before its pruner has written or dropped `LAG`
more rows, and at once after `prune()`.

    PYTHONPATH=tests python -m recording.model --seeds 0:400 --steps 250
"""

import argparse
import contextlib
import functools
import gc
import io
import itertools
import os
import random
import shutil
import struct
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace

from recording import jobs
from recording.jobs import CAPACITY, SEGMENT, Job
from tensordict import TensorDict

from lazyclip import RecordVideoTransform, cli

REACH = 17  # Frames that are kept on either side of a row, within its episode.
BATCH = 8
LAG = SEGMENT + 2 * CAPACITY  # Between two surveys, with one batch or `empty` at either end.
MOST_BUFFERS = 4
CODECS = ("h264", "delta")


@functools.lru_cache(maxsize=4096)
def segments_near(reference, reach, within_episode=True):
    track = reference[12:20].hex()
    frame, start, stop = struct.unpack_from("<3q", reference, 264)
    low = max(frame - reach, start * within_episode)
    high = min(frame + reach, stop - 1) if stop > 0 and within_episode else frame + reach
    return frozenset((track, n) for n in range(low // SEGMENT, high // SEGMENT + 1))


def needs_of(references):
    return frozenset().union(*(segments_near(reference, REACH) for reference in references))


def ahead_of(segments):
    return {(track, n + more) for track, n in segments for more in range(REACH // SEGMENT + 2)}


@dataclass(eq=False)
class Storage:
    kind: str
    path: str | None  # Of a memmap.
    numbers: list = field(default_factory=list)
    references: list = field(default_factory=list)
    cursor: int = 0
    pruned: bool = False  # `prune_with` was called on it.
    may_be_pruned: bool = False  # Or on one that took it over.
    held: set = field(default_factory=set)  # By the leases that its ended processes left.
    line: set = field(default_factory=set)

    def extend(self, numbers):
        for number in numbers:
            self.numbers[self.cursor : self.cursor + 1] = [number]
            self.cursor = (self.cursor + 1) % CAPACITY


@dataclass(eq=False)
class Buffer:
    """A storage as one process has it."""

    job: Job
    name: int
    folder: str
    storage: Storage
    line: set  # Its storage, and those that it was resumed from.
    parted: dict = field(default_factory=dict)  # When it, or an ancestor, left each of those.
    recorder: object = field(default_factory=object)
    prunes: bool = False
    keep: int | None = None
    changed: int = 0
    just_pruned: bool = False
    upcoming: int | None = None  # The number of its next step, while an episode is open.
    held: set = field(default_factory=set)  # What it needs, or did a short while ago.
    since: dict = field(default_factory=dict)

    def overdue(self, topic, things):
        """Those of `things` that it has had time to deal with."""
        before = self.since.get(topic, {})
        now = self.since[topic] = {thing: before.get(thing, self.changed) for thing in things}
        return {thing for thing, at in now.items() if self.just_pruned or self.changed - at > LAG}


@dataclass(eq=False)
class Checkpoint:
    way: str
    path: str
    content: Storage
    folder: str
    line: set
    parted: dict
    time: int


@dataclass(eq=False)
class Note:
    """A buffer's claim on a checkpoint that it saved, or was `resumed` from."""

    checkpoint: Checkpoint
    buffer: Buffer
    noted: int
    resumed: bool = False
    counts: bool = False
    tied: bool = False

    def __post_init__(self):
        self.needs = needs_of(self.checkpoint.content.references)


def releasable(notes, buffer, running):
    """The rule of `keep_checkpoints`."""
    line = {one for one in buffer.line if one is buffer.storage or one not in running}
    made = ((note.buffer.storage, note.noted) for note in notes if note.needs)
    line -= {storage for storage, at in made if at > buffer.parted.get(storage, at)}
    notes = [n for n in notes if n.buffer.storage in line and not n.tied and n.needs]
    times = sorted({note.checkpoint.time for note in notes if note.counts})
    if buffer.keep is None or len(times) < buffer.keep:
        return set()
    own = [n for n in notes if n.buffer.storage is buffer.storage and (n.counts or n.resumed)]
    return {note for note in notes if note.checkpoint.time < times[-buffer.keep]} - set(own[-1:])


class World:
    def __init__(self, root, seed, codec):
        self.root, self.random, self.codec = str(root), random.Random(seed), codec
        self.folders = [f"{root}/videos{number}" for number in range(3)]
        self.reader = jobs.new_recorder(f"{root}/reader")
        self.names, self.frames = itertools.count(1), itertools.count(0, 10_000)
        self.buffers, self.left = [], []  # `left`: memmap storages whose processes have ended.
        # A kill leaves doubt, and releasing takes a while: so what must be kept, and what may be.
        self.must, self.may, self.latest, self.last_needs = [], [], {}, {}
        self.sizes, self.places, self.writers, self.verified = {}, {}, {}, {}
        self.done, self.history = Counter(), []

    # Jobs and buffers begin and end.

    def path(self):
        return f"{self.root}/{next(self.names)}"

    def ask(self, buffer, method, *arguments):
        self.history.append((buffer.name, buffer.job.pid, method, *map(str, arguments)))
        result, buffer.storage.references = buffer.job.ask(method, buffer.name, *arguments)
        return result

    def new(self, job, folder, storage, name=None, line=()):
        buffer = Buffer(job, name or next(self.names), folder, storage, {storage, *line})
        self.buffers.append(buffer)
        return buffer

    def new_storage(self, kinds=("tensor", "tensor", "list", "memmap")):
        kind = self.random.choice(kinds)
        return Storage(kind, self.path() if kind == "memmap" else None)

    def choose_policy(self, buffer, always=False):
        if always or self.random.random() < 0.9:
            buffer.keep = self.random.choice([1, 1, 2, None])
            buffer.prunes = buffer.storage.pruned = True
            self.ask(buffer, "prune_with", buffer.keep)

    def start(self, storage=None, policy=True):
        storage = storage or self.new_storage()
        buffer = self.new(Job(), self.random.choice(self.folders), storage)
        self.ask(buffer, "start", buffer.folder, self.codec, storage.kind, storage.path)
        if policy:
            self.choose_policy(buffer)
        return buffer

    def begin(self, _):
        self.write(self.start())

    def restart(self, _):
        if not (checkpoint := self.loadable()):
            return self.begin(None)
        kind = checkpoint.content.kind
        if checkpoint.way == "pickle":
            buffer = self.new(Job(), checkpoint.folder, Storage(kind, None))
        else:
            kinds = ["list"] if kind == "list" else ["tensor", "tensor", "memmap"]
            buffer = self.start(self.new_storage(kinds), policy=False)
            if buffer.storage.path:
                self.write(buffer)  # Or TorchRL puts its rows elsewhere.
        first = checkpoint.way != "pickle" and self.random.random() < 0.5
        if first:
            self.choose_policy(buffer, always=True)
            self.settle()
        if any(note.checkpoint is checkpoint for note in self.must):
            self.load(buffer, checkpoint)
        if not first:
            self.choose_policy(buffer, always=True)
            self.resumed(buffer, checkpoint)

    def reopen(self, _):
        if not self.left:
            return
        old = self.left.pop(self.random.randrange(len(self.left)))
        if len(old.numbers) < CAPACITY or self.random.random() < 0.3:
            return shutil.rmtree(old.path)
        buffer = self.start(Storage("reopened", old.path, old.numbers), policy=False)
        buffer.line |= old.line
        buffer.parted = dict.fromkeys(old.line, next(self.names))
        buffer.held |= old.held | self.written_by(old)
        self.choose_policy(buffer, always=True)

    def beside(self, other):
        """Another storage in the same process, with the very recorder or a copy of it."""
        how = self.random.choice(["same", "clone", "deepcopy"])
        if how == "deepcopy" and other.storage.kind == "tensor":
            checkpoint = self.saved(other, "deepcopy", None)
            buffer = self.new(other.job, other.folder, Storage("tensor", None))
            self.ask(buffer, "deepcopy", other.name)
            self.loaded(buffer, checkpoint)
            self.choose_policy(buffer, always=True)
            return self.resumed(buffer, checkpoint)
        buffer = self.new(other.job, other.folder, storage := self.new_storage())
        buffer.recorder = buffer.recorder if how == "clone" else other.recorder
        self.ask(buffer, "beside", other.name, how, storage.kind, storage.path)
        self.choose_policy(buffer)
        self.write(buffer)

    def fork(self, parent):
        job = Job(parent.job)
        for other in [one for one in self.buffers if one.job is parent.job]:
            old = other.storage
            storage = old if old.path else Storage(old.kind, None, [*old.numbers], [], old.cursor)
            buffer = self.new(job, other.folder, storage, other.name, other.line - {old})
            buffer.parted, buffer.recorder = other.parted, other.recorder
            if not old.path:
                buffer.held = other.held | ahead_of(self.written_by(old))
            self.ask(buffer, "prune_with", other.keep)
            buffer.prunes, buffer.keep, storage.pruned = True, other.keep, True

    def ended(self, job):
        job.kill()
        gone = [buffer for buffer in self.buffers if buffer.job is job]
        self.buffers = [buffer for buffer in self.buffers if buffer.job is not job]
        for buffer in gone:
            storage = buffer.storage
            storage.held |= buffer.held
            storage.line |= buffer.line
            for other in self.buffers:
                if other.storage is storage:
                    other.held |= buffer.held | self.written_by(storage)
                    other.since.clear()
            if storage.path and storage not in self.running():
                self.left.append(storage)

    def close(self, buffer):
        buffer.job.ask("close", None)
        self.ended(buffer.job)

    def kill(self, buffer):
        """Kill a job, mostly in the middle of a call."""
        storage, after = buffer.storage, self.random.randrange(30)
        during = self.random.choice(["write", "write", "save", "prune" * buffer.prunes])
        if sum(other.storage is storage for other in self.buffers) > 1:
            during = ""  # It might die holding one of TorchRL's locks.
        self.history.append((buffer.name, buffer.job.pid, "killed", during, after))
        written = replace(storage, numbers=[*storage.numbers])
        if during == "write":
            numbers, done = self.steps(buffer, self.random.randint(1, BATCH))
            buffer.job.die_during("write", buffer.name, numbers, done, after=after)
            written.extend(numbers)
        elif during == "save":
            buffer.job.die_during("save", buffer.name, "cut short", None, False, after=after // 2)
            self.saved(buffer, "cut short", None)
        elif during:
            buffer.job.die_during("prune", buffer.name, after=after)
        self.settle()
        self.ended(buffer.job)
        if during == "write" and storage.path and storage.numbers:
            rows = TensorDict.load_memmap(storage.path)[: len(storage.numbers)].select("pixels")
            storage.references, found = jobs.as_bytes(rows["pixels"]), jobs.shown(self.reader(rows))
            for number, *choices in zip(found, storage.numbers, written.numbers, strict=False):
                assert number in choices, "a row shows a frame that was never written to it"
            storage.numbers = found

    # Rows come and go.

    def steps(self, buffer, count, ends=0.1):
        numbers, done = [], []
        for _ in range(count):
            numbers.append(buffer.upcoming or next(self.frames) + 1)
            done.append(self.random.random() < ends)
            buffer.upcoming = None if done[-1] else numbers[-1] + 1
        return numbers, done

    def write(self, buffer, count=None):
        numbers, done = self.steps(buffer, count or self.random.randint(2, BATCH))
        self.ask(buffer, "write", numbers, done)
        buffer.storage.extend(numbers)
        buffer.changed += len(numbers)

    def add(self, buffer):
        self.write(buffer, 1)

    def assign(self, buffer):
        if rows := buffer.storage.numbers:
            index = self.random.sample(range(len(rows)), self.random.randint(1, min(len(rows), 4)))
            numbers = [next(self.frames) + 1 for _ in index]
            self.ask(buffer, "assign", numbers, [True] * len(index), index)
            for row, number in zip(index, numbers, strict=True):
                rows[row] = number
            buffer.changed += len(index)

    def copy_rows(self, buffer):
        source = self.random.choice([*self.running(), *self.left])
        if numbers := source.numbers[:3]:
            for track in {reference[12:20].hex() for reference in source.references[:3]}:
                self.writers[track].storage.may_be_pruned = True  # If it shares the recorder.
            self.ask(buffer, "receive", source.references[:3])
            buffer.storage.extend(numbers)
            buffer.changed += len(numbers)

    def empty(self, buffer):
        self.ask(buffer, "empty")
        buffer.changed += len(buffer.storage.numbers)
        buffer.storage.numbers, buffer.storage.cursor = [], 0

    def sample(self, buffer):
        if buffer.storage.numbers:
            index, numbers = self.ask(buffer, "sample")
            assert numbers == [buffer.storage.numbers[row] for row in index]

    def prune(self, buffer):
        if buffer.prunes:
            self.ask(buffer, "prune")
            buffer.just_pruned = True

    def command(self, buffer):
        if os.path.isdir(buffer.folder):
            with contextlib.redirect_stdout(io.StringIO()):
                assert cli.main(["prune", buffer.folder, "--delete"]) == 0

    # Checkpoints.

    def saved(self, buffer, way, path, tied=False):
        content = replace(buffer.storage, numbers=[*buffer.storage.numbers])
        time, latest = next(self.names), self.latest.get(buffer)
        if repeats := latest is not None and latest[1] == needs_of(content.references):
            time = latest[0]  # Saves that need the same segments count as one.
        checkpoint = Checkpoint(
            way, path, content, buffer.folder, {*buffer.line}, buffer.parted, time
        )
        for notes in self.must, self.may:
            for note in notes:
                if note.buffer is buffer and not repeats and note.checkpoint.way != "cut short":
                    note.counts |= notes is self.must or way != "cut short"
            if notes is self.may or way != "cut short":
                notes.append(Note(checkpoint, buffer, time, tied=tied))
        if any(other is not buffer and other.storage is buffer.storage for other in self.buffers):
            self.may[-1].needs |= ahead_of(self.written_by(buffer.storage))  # They might write.
        self.last_needs[buffer] = self.may[-1].needs
        self.latest[buffer] = None if tied else (time, needs_of(content.references))
        return checkpoint

    def save(self, buffer):
        ways = {"tensor": ["dumps", "state_dict", "pickle"], "list": ["state_dict", "pickle"]}
        way = self.random.choice(ways.get(buffer.storage.kind, ["dumps", "state_dict"]))
        latest, needs = self.latest.get(buffer), needs_of(buffer.storage.references)
        tied = self.random.random() < 0.3 and hasattr(RecordVideoTransform, "keep_checkpoint")
        tied &= bool(needs) and (latest is None or latest[1] != needs)
        self.ask(buffer, "save", way, path := self.path(), tied)
        checkpoint = self.saved(buffer, way, path, tied)
        for other in self.buffers if tied else ():  # Their latest saves might be in there too.
            shares = other is not buffer and (other.job, other.recorder) == (
                buffer.job,
                buffer.recorder,
            )
            if shares and other in self.last_needs:
                self.may.append(Note(checkpoint, other, next(self.names), tied=True))
                self.may[-1].needs = self.last_needs[other]

    def delete(self, _):
        if tied := [note.checkpoint for note in self.may if note.tied]:
            checkpoint = self.random.choice(tied)
            (shutil.rmtree if checkpoint.way == "dumps" else os.unlink)(checkpoint.path)
            for notes in self.must, self.may:
                notes[:] = [note for note in notes if note.checkpoint is not checkpoint]

    def loadable(self, fits=lambda checkpoint: True):
        kept = [note.checkpoint for note in self.must if note.checkpoint.path and note.needs]
        kept = [checkpoint for checkpoint in kept if fits(checkpoint)]
        return (
            self.random.choice(kept[-4:] if self.random.random() < 0.7 else kept) if kept else None
        )

    def loaded(self, buffer, checkpoint):
        content = checkpoint.content
        buffer.storage.numbers, buffer.storage.cursor = [*content.numbers], content.cursor
        buffer.line |= checkpoint.line
        now, before = next(self.names), buffer.parted
        buffer.parted = before | {
            one: max(checkpoint.parted.get(one, now), before.get(one, 0))
            for one in checkpoint.line - {buffer.storage}
        }

    def resumed(self, buffer, checkpoint):
        self.latest[buffer], running = None, self.running() - {buffer.storage}
        attempts = {
            n.buffer for n in self.may if n.resumed and n.checkpoint.time == checkpoint.time
        }
        for note in [n for n in self.may if n.buffer in attempts and n.buffer not in self.buffers]:
            if note.checkpoint.way == "cut short":  # It might be whole, so this job takes it over.
                self.may.append(replace(note, buffer=buffer, noted=next(self.names)))
        for notes in self.must, self.may:
            same = [note for note in notes if note.checkpoint.time == checkpoint.time]
            counts = (any if notes is self.must else all)(note.counts for note in same)
            # The claims of earlier attempts pass to this one, and leave the count of their lines.
            for note in [n for n in same if n.resumed and n.buffer.storage not in running]:
                note.counts = False
                if notes is self.must:
                    notes.remove(note)
            tied = any(note.tied for note in same)
            notes.append(Note(checkpoint, buffer, next(self.names), True, counts, tied))
        self.last_needs[buffer] = self.may[-1].needs

    def load(self, buffer, checkpoint=None):
        def fits(checkpoint):
            lists = {checkpoint.content.kind == "list", buffer.storage.kind == "list"}
            return checkpoint.way != "pickle" and len(lists) == 1 and buffer.prunes

        if checkpoint := checkpoint or self.loadable(fits):
            self.ask(buffer, "load", checkpoint.way, checkpoint.path)
            self.loaded(buffer, checkpoint)
            if buffer.prunes:
                self.resumed(buffer, checkpoint)

    # The checks.

    def running(self):
        return dict.fromkeys(buffer.storage for buffer in self.buffers).keys()

    def written_by(self, storage):
        return {segment for segment in self.sizes if self.writers[segment[0]].storage is storage}

    def settle(self):
        """Look at the disk, and let the model's rules take their course."""
        sizes, running = {}, self.running()
        for folder in filter(os.path.isdir, self.folders):
            for entry in os.scandir(folder):
                if entry.name.startswith("pixels"):
                    track, number = entry.name[24:40], int(entry.name[41:-4])
                    sizes[track, number] = sizes.get((track, number), 0) + entry.stat().st_size
                    if track not in self.writers:
                        _, pid, *_ = last = next(h for h in self.history[::-1] if h[2] in WRITES)
                        writers = (b for b in self.buffers if (b.name, b.job.pid) == (last[0], pid))
                        self.writers[track] = next(writers)
        for buffer in self.buffers:
            for storage in buffer.line if buffer.prunes else ():
                storage.may_be_pruned = True
            # A checkpoint that has yet to be released still counts.
            counting = [note for note in self.may if note.counts] + self.must
            over = releasable(self.must, buffer, running) | releasable(counting, buffer, running)
            self.must = [note for note in self.must if note not in over]
            over = buffer.overdue("notes", releasable(self.may, buffer, running))
            self.may = [note for note in self.may if note not in over]
            needs = needs_of(buffer.storage.references)
            buffer.held = (buffer.held - buffer.overdue("rows", buffer.held - needs)) | needs
        gone, changed = self.sizes.keys() - sizes.keys(), self.sizes.items() ^ sizes.items()
        self.sizes = sizes
        for track, _ in gone:
            assert self.writers[track].storage.may_be_pruned, "deleted without prune_with"
        self.done["segments deleted"] += len(gone)
        changed = {segment for segment, _ in changed}
        self.verified = {r: n for r, n in self.verified.items() if changed.isdisjoint(window(r))}

    def check_nothing_lost(self):
        contents = [*self.running(), *self.left, *(note.checkpoint.content for note in self.must)]
        rows = {pair for one in contents for pair in zip(one.references, one.numbers, strict=True)}
        self.verified = {row: self.verified.get(row) for row, _ in rows}
        if unseen := [row for row, number in self.verified.items() if number is None]:
            numbers = jobs.shown(self.reader(jobs.from_bytes(unseen)))
            self.verified.update(zip(unseen, numbers, strict=True))
            self.done["rows decoded"] += len(unseen)
        assert all(self.verified[row] == number for row, number in rows), "a wrong frame"

    def check_nothing_leaked(self):
        running, lasts = self.running(), dict(sorted(self.sizes))
        spare = set(self.sizes).difference(
            *(note.needs for note in self.may),
            *(buffer.held for buffer in self.buffers),
            *(storage.held | self.written_by(storage) for storage in self.left),
        )
        # A track that may go on keeps what its next row could need.
        open_ends = {s for s in spare if s[1] >= lasts[s[0]] - REACH // SEGMENT - 1}
        for segment in open_ends:
            if self.writers[segment[0]] in self.buffers:
                spare.remove(segment)
        for buffer in self.buffers:
            duty = set()
            for segment in spare if buffer.prunes else ():
                writer = self.writers[segment[0]]
                if writer.storage in running:
                    idle = writer is not buffer and writer in self.buffers
                    mine = writer.storage is buffer.storage and not idle
                else:
                    here = writer.storage.pruned and writer.folder == buffer.folder
                    mine = here or writer.storage in buffer.line
                duty |= {segment} if mine else set()
            leaked = buffer.overdue("segments", duty)
            assert not leaked, f"buffer {buffer.name} leaks {sorted(leaked)}"
            buffer.just_pruned = False

    def step(self, actions):
        room = len(self.buffers) < MOST_BUFFERS
        choices = {name: weight for name, weight in actions.items() if room or name not in GROW}
        action = self.random.choices(list(choices), list(choices.values()))[0]
        action = action if self.buffers else "restart"
        getattr(self, action)(self.buffers and self.random.choice(self.buffers))
        self.done[action] += 1
        self.settle()
        self.check_nothing_lost()
        self.check_nothing_leaked()

    def end(self):
        for job in {buffer.job for buffer in self.buffers}:
            job.kill()


def window(reference):
    return segments_near(reference, 4, within_episode=False)


WRITES = {"write", "assign", "killed"}
GROW = {"begin": 0.3, "restart": 1.5, "reopen": 1, "beside": 0.6, "fork": 0.6}
ACTIONS = GROW | {"add": 30, "write": 22, "assign": 6, "copy_rows": 2, "empty": 3, "sample": 12}
ACTIONS |= {"prune": 7, "save": 6, "load": 1.5, "delete": 1.5, "kill": 2, "close": 0.4}
ACTIONS |= {"command": 0.5}


def live(root, seed, steps, codec, actions=ACTIONS):
    """Returns a count of what was done."""
    world = World(root, seed, codec)
    try:
        for _ in range(steps):
            world.step(actions)
    except Exception as error:
        last = "\n".join(f"{entry!s:.200}" for entry in world.history[-8:])
        error.add_note(f"Seed {seed}, {codec}, step {_}, after:\n{last}")
        raise
    finally:
        world.end()
    return world.done


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", default="0:400", help="FIRST:STOP. Odd ones use delta.")
    parser.add_argument("--steps", type=int, default=250, help="for each seed")
    arguments, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        jobs.warm_up(folder)
    gc.freeze()
    for seed in range(*map(int, arguments.seeds.split(":"))):
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = dict(live(folder, seed, arguments.steps, CODECS[seed % 2]))
            except Exception as error:
                failures, result = failures + 1, f"FAILED {error!r} {error.__notes__}"
        print(seed, result, flush=True)
    gc.unfreeze()
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
