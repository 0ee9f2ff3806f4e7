"""What lazyclip assumes of TorchRL's private names, and that one module alone uses them."""

import ast
import inspect
import re
import threading
from pathlib import Path

import cloudpickle
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl import data as rl
from torchrl.data import OfflineToOnlineReplayBuffer as Mixed
from torchrl.envs import Compose, Transform

import lazyclip
from lazyclip._torchrl import reads
from lazyclip._torchrl import torchrl_private as private

# TorchRL documents these as the methods that a transform overrides.
HOOKS = {"_call", "_inv_call", "_reset"}
# These folders are given none of TorchRL's objects, so an equal name there is another library's.
ENGINE = {"_runtime", "_io", "_codec", "_index", "_sources", "_decode", "_importers", "_writing"}
RANKS = {"alpha": 1, "beta": 1}


def rows():
    return TensorDict({"x": torch.arange(4.0), "episode": torch.zeros(4, dtype=int)}, [4])


def filled(kind=rl.TensorDictReplayBuffer, **options):
    buffer = kind(storage=rl.LazyTensorStorage(4), batch_size=2, **options)
    buffer.extend(rows())
    return buffer


def test_no_other_module_uses_private_names():
    class Plain(lazyclip.VideoClipRef.__base__):
        x: torch.Tensor

    buffer = filled()
    theirs = [buffer, buffer.storage, buffer.sampler, buffer.writer, Compose(), rows()]
    theirs += [lazy_stack([rows()]), Plain(x=torch.ones(1))]
    names = {name for value in theirs for name in (*dir(value), *vars(value))}
    names = {name for name in names if name[0] == "_" and name[-1] != "_"} - HOOKS
    assert {"_replay_lock", "_storage", "_container", "_tensordict", "_from_tensordict"} <= names

    for path in Path(lazyclip.__file__).parent.rglob("*.py"):
        # The whole job of lerobot/pickling.py is TorchRL's pickled state.
        if path.name in ("torchrl_private.py", "pickling.py"):
            continue
        if path.parent.name in ENGINE and not re.search("torchrl|tensordict", path.read_text()):
            continue
        used, own = set(), set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                assigned = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
                (own if assigned else used).add(node.attr)
            elif isinstance(node, ast.FunctionDef):
                own.add(node.name)
            elif isinstance(node, ast.Constant):
                used.add(node.value)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name in (f"{getattr(node, 'module', '')}.{a.name}" for a in node.names):
                    ours = not name.lstrip(".").startswith(("torchrl", "tensordict"))
                    assert ours or "._" not in name, f"{path} imports {name}"
        borrowed = (used - own) & names
        assert not borrowed, path


def test_a_save_holds_the_replay_lock_until_it_has_saved_the_transform(tmp_path):
    free = []

    class Probe(Transform):
        def get_extra_state(self):
            lock = private.replay_lock(buffer)
            other = threading.Thread(target=lambda: free.append(lock.acquire(blocking=False)))
            other.start()
            other.join()
            return 0

    buffer = filled(transform=Probe())
    buffer.dumps(tmp_path)

    assert free == [False]
    assert private.replay_lock(buffer.storage) is None


def test_allocated_rows_are_the_storages_own():
    storage = rl.LazyTensorStorage(10)
    assert private.allocated_rows(storage) is private.allocated_rows(rl.ListStorage(4)) is None

    storage.set(range(4), rows())

    assert private.allocated_rows(storage).shape == (10,)
    assert private.allocated_rows(storage)["x"].data_ptr() == storage[:]["x"].data_ptr()


def test_the_next_row_goes_round_the_ring():
    buffer = filled()
    buffer.extend(rows()[:3])
    assert private.next_row(buffer.writer) == 3
    assert private.next_row(rl.ImmutableDatasetWriter()) is None


def test_a_pickled_transform_names_its_compose():
    compose = Compose(Transform())
    assert private.pickled_container(compose[0].__getstate__()) is compose
    assert private.pickled_container(Transform().__getstate__()) is None


@pytest.mark.parametrize(
    "read",
    [
        lambda t: filled(rl.ReplayBuffer, transform=t).sample(),
        lambda t: filled(transform=t).sample(),
        lambda t: filled(transform=t, prefetch=1).sample(),
        lambda t: filled(transform=t)[:],
        lambda t: filled(transform=t).query(trajectory_key="episode"),
        lambda t: filled(rl.PrioritizedReplayBuffer, **RANKS, transform=t).sample(),
        lambda t: filled(rl.TensorDictPrioritizedReplayBuffer, **RANKS, transform=t).sample(),
        lambda t: rl.ReplayBufferEnsemble(filled(transform=t), filled(transform=t)).sample(2),
        lambda t: rl.ReplayBufferEnsemble(filled(), filled(), transform=t).sample(2),
        lambda t: Mixed(filled(), online_capacity=4, transform=t).sample(2),
    ],
)
def test_every_way_to_read_rows_is_on_record_while_it_transforms_them(read):
    seen = []

    def probe(batch):
        seen.append(reads.current() is not None)
        return batch

    reads.watch()
    read(probe)

    assert seen and all(seen)
    assert reads.current() is None


def test_a_read_is_on_record_for_other_threads_from_before_its_rows_are_drawn():
    seen = []

    class Storage(rl.LazyTensorStorage):
        def get(self, index):
            other = threading.Thread(target=lambda: seen.append(reads.on_other_threads()))
            other.start()
            other.join()
            return super().get(index)

    reads.watch()
    buffer = rl.ReplayBuffer(storage=Storage(4))
    buffer.extend(rows())
    buffer.sample(2)

    assert threading.get_ident() in [read.thread for read in seen[-1]]


def test_a_class_that_is_sent_by_value_as_ray_sends_actors_is_still_watched():
    reads.watch()
    actor = type("Actor", (rl.ReplayBuffer,), {"_sample": rl.ReplayBuffer._sample})
    actor = cloudpickle.loads(cloudpickle.dumps(actor))
    before, seen = actor._sample, []
    reads.watch()

    def probe(batch):
        seen.append(len(reads._reads()))
        return batch

    filled(actor, transform=probe).sample()

    assert seen == [1] and actor._sample is before


def test_what_pruning_reads_of_a_list_storage():
    buffer = rl.ReplayBuffer(storage=rl.LazyStackStorage(4))
    buffer.extend(rows())
    before = private.listed_items(buffer.storage)
    buffer.extend(rows()[3:])
    after = private.listed_items(buffer.storage)

    assert [new is old for new, old in zip(after, before, strict=True)] == [False, *[True] * 3]
    assert private.entries_of(private.item_reader(buffer.storage)(0))["x"] == 3
    assert private.write_count(buffer) == 5 and private.storage_of(buffer) is buffer.storage
    assert private.members(rl.ReplayBufferEnsemble(buffer)) == private.members(buffer) == [buffer]
    assert private.buffers_of(buffer.storage)[0] is buffer


def test_only_a_memmap_in_the_users_folder_outlasts_its_process(tmp_path):
    kept = rl.LazyMemmapStorage(4, scratch_dir=tmp_path)
    assert private.memmap_file(kept) == str(tmp_path / "meta.json")
    for storage in kept, (temporary := rl.LazyMemmapStorage(4)):
        storage.set(range(4), rows())
    kept.load_state_dict(kept.state_dict())

    assert Path(private.memmap_file(kept)).samefile(tmp_path / "meta.json")
    assert private.memmap_file(temporary) is private.memmap_file(filled().storage) is None


def test_the_buffers_that_are_not_wrapped_hand_their_work_to_one_that_is():
    lazyclip.RecordVideoTransform(in_keys=["pixels"])
    for kind in filter(private._is_torchrls, private._family(rl.ReplayBuffer)):
        for name in vars(kind).keys() & vars(rl.ReplayBuffer).keys():
            base, own = vars(rl.ReplayBuffer)[name], vars(kind)[name]
            if hasattr(base, "watched_by_lazyclip") and not hasattr(own, "watched_by_lazyclip"):
                elsewhere = kind is rl.RayReplayBuffer or kind is rl.ReplayBufferEnsemble
                inherited = inspect.unwrap(own) is inspect.unwrap(base)
                assert elsewhere or inherited or "super()" in inspect.getsource(own), (kind, name)
