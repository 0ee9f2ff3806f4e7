"""Ranks, DataLoader workers, and resuming."""

import json
import pickle
from itertools import islice

import pytest
from torch.utils.data import DataLoader, get_worker_info
from torchrl.data import SliceSampler, tensordict_collate

from lazyclip import PooledLoader, UsageError
from tests._torchrl.pool.pooling import FRAME, buffer_of, epoch, flat, rows, transitions
from tests.numbered import TESTS, numbers

pytestmark = pytest.mark.filterwarnings("ignore:A pool of", "ignore:This DataLoader will create")


@pytest.fixture
def make(episodes):
    steps = transitions(episodes)

    def loader(sampler=None, steps=steps, **options):
        return PooledLoader(
            buffer_of(steps, sampler=sampler), **{"pool_bytes": 90 * FRAME} | options
        )

    return loader


def workers(loader, count=2, **options):
    options |= {"collate_fn": tensordict_collate, "multiprocessing_context": "fork"}
    return DataLoader(loader, batch_size=None, num_workers=count, **options)


@pytest.mark.parametrize(("drop_last", "count", "total"), [(False, 4, 117), (True, 3, 96)])
def test_ranks_get_disjoint_shares_in_equal_counts(make, monkeypatch, drop_last, count, total):
    monkeypatch.setenv("WORLD_SIZE", "4")
    seen = []
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank))
        loader = make(drop_last=drop_last)
        batches = epoch(loader)
        assert len(batches) == len(loader) == count
        seen += flat(batches)
    assert len(seen) == len(set(seen)) == total


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_share_a_rank_and_each_pass_is_the_next_epoch(make, persistent):
    loader = make(rank=0, world_size=2)
    data = workers(loader, persistent_workers=persistent)
    first, second = list(data), list(data)
    loader.set_epoch(0)

    assert rows(data) == rows(first) != rows(second)
    assert [len(batch) for batch in first] == [8] * 7 + [3] and len(data) == 8
    assert all(numbers(batch["frame"]) == batch["number"].tolist() for batch in first)
    assert sorted(flat(first) + flat(workers(make(rank=1, world_size=2)))) == list(range(117))


@pytest.mark.parametrize("slices", [False, True])
@pytest.mark.parametrize("taken", [1, 6, 13])
def test_a_state_resumes_with_the_same_batches(make, slices, taken):
    loader, resumed = (make(SliceSampler(slice_len=4) if slices else None) for _ in range(2))
    loader.set_epoch(3)
    batches = iter(loader)
    list(islice(batches, taken))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert resumed.state_dict() == loader.state_dict()
    resumed.set_epoch(3)

    assert rows(resumed) == rows(batches)
    assert resumed.state_dict() == loader.state_dict()
    assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (4, 0)
    assert rows(epoch(resumed)) == rows(loader)


def test_a_state_counts_on_from_the_one_that_was_loaded(make):
    whole, loader = rows(make()), make()
    for first in (0, 5, 10):
        assert rows(islice(loader, 5)) == whole[first : first + 5]
        state, loader = loader.state_dict(), make()
        loader.load_state_dict(state)
    assert rows(loader) == []


def test_workers_resume_from_the_count_that_the_loop_gives(make):
    loader, resumed = make(), make()
    whole = rows(workers(loader))
    with pytest.raises(UsageError, match=r"state_dict\(batches=n\)"):
        loader.state_dict()
    resumed.load_state_dict(loader.state_dict(batches=5))

    with pytest.raises(UsageError, match="same num_workers"):
        iter(resumed)
    assert rows(workers(resumed)) == whole[5:]


def test_each_worker_saves_and_loads_its_own_state(make):
    """As torchdata's StatefulDataLoader has them do."""

    def with_state(batch):
        return batch["row"].tolist(), get_worker_info().dataset.state_dict()

    def load(worker):
        get_worker_info().dataset.load_state_dict(whole[4 + worker][1])

    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}
    whole = list(DataLoader(make(), collate_fn=with_state, **options))
    resumed = list(DataLoader(make(), collate_fn=with_state, worker_init_fn=load, **options))
    assert resumed == whole[6:] and len(whole) == 15


def test_an_epoch_of_several_laps_resumes_in_a_later_one(make, monkeypatch):
    monkeypatch.setattr("lazyclip._torchrl.pool.shares._LAP_SAMPLES", 40)
    monkeypatch.setattr("lazyclip._torchrl.pool.shares._LAP_POOLS", 0)
    whole, loader, resumed = epoch(make()), make(), make()
    list(islice(loader, 7))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(flat(whole)) == list(range(117)) and rows(epoch(resumed)) == rows(whole[7:])


def test_a_state_from_another_order_is_refused(make, episodes):
    loader = make()
    next(iter(loader))
    state = loader.state_dict()
    for other, message in [
        (make(seed=1), "seed=0.*seed=1"),
        (make(pool_bytes=10**6), "pool_bytes"),
        (make(steps=transitions(episodes).roll(1, 0)), "other rows"),
    ]:
        with pytest.raises(UsageError, match=message):
            other.load_state_dict(state)
    with pytest.raises(UsageError, match="newer lazyclip"):
        loader.load_state_dict(state | {"version": 2})
    with pytest.raises(UsageError, match="not a PooledLoader's"):
        loader.load_state_dict({})


def test_a_pickled_loader_goes_on_by_itself_from_the_pool(make):
    """As a spawned worker gets it, but with no memory shared."""
    loader = make()
    loader.set_epoch(2)
    assert rows(epoch(pickle.loads(pickle.dumps(loader)))) == rows(loader)


def test_a_stored_state_of_version_1_resumes(make):
    stored = json.loads((TESTS / "data" / "pooled-loader-v1.json").read_text())
    loader = make(seed=7)
    loader.load_state_dict(stored["state"])
    assert rows(loader) == stored["rows"]
