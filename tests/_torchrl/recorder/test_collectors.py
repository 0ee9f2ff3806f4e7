"""Collectors and other processes that share a recording buffer."""

import multiprocessing
from functools import partial

import pytest
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import SerialEnv, TransformedEnv

from lazyclip import RecordVideoTransform, UsageError
from tests._torchrl.recorder.rollouts import Counting, buffer, check, check_windows, rollout, videos

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

STACK = [-3, -2, -1, 0]
FORK = multiprocessing.get_context("fork")
ENVS = [partial(Counting, 0), partial(Counting, 2000)]


@pytest.mark.parametrize("kind", [None, TensorDictReplayBuffer])
@pytest.mark.parametrize("extend", [True, False])
def test_a_collector_that_writes_to_the_buffer(tmp_path, extend, kind):
    rb, _ = buffer(tmp_path, offsets=STACK, **({"kind": kind} if kind else {}))
    options = {"frames_per_batch": 10, "total_frames": 40, "extend_buffer": extend}
    for _ in Collector(Counting(), replay_buffer=rb, **options):
        check_windows(rb.sample(), STACK)

    assert len(rb) == 40 and len(videos(tmp_path)) == 1


def test_flattened_batches_from_several_environments(tmp_path):
    rb, _ = buffer(tmp_path, offsets=STACK)
    for batch in Collector(SerialEnv(2, ENVS), frames_per_batch=10, total_frames=60):
        rb.extend(batch.reshape(-1))

    check_windows(rb[:], STACK)
    assert len(videos(tmp_path)) == 2


@pytest.fixture
def start_method(request):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.parametrize(
    ("kind", "storage", "start_method"),
    [
        (MultiSyncCollector, LazyTensorStorage, "spawn"),
        (MultiAsyncCollector, LazyMemmapStorage, "fork"),
    ],
    indirect=["start_method"],
)
@pytest.mark.slow
def test_workers_record_while_the_learner_samples_and_prunes(tmp_path, kind, storage, start_method):
    rb, recorder = buffer(tmp_path, storage=storage(40), offsets=STACK, segment_frames=16)
    recorder.prune_with(rb, grace_seconds=0)
    collector = kind(ENVS, replay_buffer=rb, frames_per_batch=20, total_frames=400)
    try:
        for _ in collector:
            check_windows(rb.sample(), STACK)
    finally:
        collector.shutdown()
    recorder.prune()

    check_windows(rb[:], STACK)
    assert rb.write_count >= 400 and len(videos(tmp_path)) <= 14


def in_child(target, context=FORK):
    """Start `target(pipe)`, and return a function that sends it a message and awaits its reply."""
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(theirs,), daemon=True)
    process.start()

    def ask(message=None):
        ours.send(message)
        assert ours.poll(60), f"no reply; exit code {process.exitcode}"
        return ours.recv()

    return process, ask


def test_another_process_samples_a_row_as_soon_as_it_is_added(tmp_path):
    steps = rollout([9, 9])
    rb, _ = buffer(tmp_path, storage=LazyMemmapStorage(50), segment_frames=4)
    rb.add(steps[0])

    def read(pipe):
        while (row := pipe.recv()) is not None:
            check(rb[row])
            pipe.send(rb[row]["number"].item())
        pipe.send(None)

    process, ask = in_child(read)
    for step in steps[1:]:
        assert ask(rb.add(step)) == step["number"]
    ask()
    process.join()


def test_another_process_gets_a_grace_period_for_the_rows_it_drew(tmp_path):
    rb, recorder = buffer(tmp_path, storage=LazyMemmapStorage(20), segment_frames=10)
    recorder.prune_with(rb)
    rb.extend(rollout([20]))

    def draw_then_decode(pipe):
        drawn = rb.storage[:].clone()
        pipe.send(pipe.recv())
        pipe.recv()
        check(recorder(drawn))
        pipe.send("decoded")

    process, ask = in_child(draw_then_decode)
    ask()
    for batch in rollout([20] * 5, 100).split(10):
        rb.extend(batch)
    assert recorder.prune() == 0 and ask() == "decoded"
    process.join()
    assert recorder.prune() > 0


def test_a_forked_copy_of_a_private_buffer_keeps_its_frames(tmp_path):
    rb, recorder = buffer(tmp_path, 100, segment_frames=10)
    recorder.prune_with(rb, grace_seconds=0)
    rb.extend(rollout([50]))

    def live_apart(pipe):
        for batch in rollout([50], 500).split(10):
            rb.extend(batch)
        pipe.send(pipe.recv())
        pipe.recv()
        check(rb[:])
        pipe.send("decoded")

    process, ask = in_child(live_apart)
    ask()
    for batch in rollout([50] * 4, 1000).split(10):
        rb.extend(batch)
    recorder.prune()
    assert ask() == "decoded"
    process.join()

    assert recorder.prune() > 0 and len(videos(tmp_path)) <= 13
    check(rb[:])


def test_a_recorder_on_an_environment_is_refused(tmp_path):
    with pytest.raises(UsageError, match="belongs to a replay buffer"):
        TransformedEnv(Counting(), RecordVideoTransform(tmp_path, in_keys=["pixels"])).reset()
