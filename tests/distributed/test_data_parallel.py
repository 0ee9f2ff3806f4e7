import json
import random

import pytest
import torch

import lazyclip
from lazyclip.distributed import episodes_for_rank
from tests.distributed.namespace import EXAMPLES, run_isolated


@pytest.mark.slow
def test_ranks_take_disjoint_episodes_and_resume_with_the_same_samples(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", "--master-port=29500"]
    script = [EXAMPLES / "data_parallel.py", tmp_path, "--steps=11", "--save-every=6"]
    for _ in range(2):  # The first run goes five steps past its checkpoint, as if it had crashed.
        run_isolated(*launch, *script, GLOO_SOCKET_IFNAME="lo")

    seen = []
    for rank in range(2):
        log = list(map(json.loads, (tmp_path / f"rank-{rank}.jsonl").read_text().splitlines()))
        assert [row["step"] for row in log] == [*range(1, 12), *range(7, 12)]
        assert log[11:] == log[6:11]
        assert log[6]["slices"] != log[0]["slices"]
        seen.append({episode for row in log for episode, _ in row["slices"]})
    assert sorted([*seen[0], *seen[1]]) == list(range(6))
    first, second = (torch.load(tmp_path / f"step-6-rank-{rank}.pt")["model"] for rank in range(2))
    assert torch.equal(first["module.weight"], second["module.weight"])


@pytest.mark.parametrize("seed", range(20))
def test_shards_are_a_balanced_partition(seed):
    rng = random.Random(seed)
    ranks = rng.randint(1, 9)
    lengths = [rng.randint(1, 500) for _ in range(rng.randint(ranks, 60))]

    shards = [episodes_for_rank(lengths, rank=rank, world_size=ranks) for rank in range(ranks)]

    assert sorted(episode for shard in shards for episode in shard) == list(range(len(lengths)))
    steps = [sum(lengths[episode] for episode in shard) for shard in shards]
    assert min(steps) > 0 and max(steps) - min(steps) <= max(lengths)


def test_a_dict_names_the_episodes_and_torchrun_names_the_rank(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert episodes_for_rank({7: 10, 3: 30, 9: 15}) == [7, 9]


@pytest.mark.parametrize(
    ("lengths", "options", "cause"),
    [
        ([5, 0], {"rank": 0, "world_size": 2}, "among 2 ranks"),
        ([5, 5], {"rank": 2, "world_size": 2}, "rank=2"),
        ([5, 5], {"rank": 0}, "or neither"),
        (4, {}, "count of steps"),
    ],
)
def test_impossible_splits_are_refused(lengths, options, cause):
    with pytest.raises(lazyclip.UsageError, match=cause):
        episodes_for_rank(lengths, **options)
