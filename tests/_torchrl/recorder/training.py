"""Small buffers that prune, and jobs that fill them and are killed."""

import gc
import multiprocessing
import os
import signal

from tests._torchrl.recorder.rollouts import buffer, rollout

SEGMENT = 20
# 50 rows, their last observations, the margin kept behind them, and one round of new segments.
MOST_FILES = 7


def pruned(folder, *, grace_seconds=None, **options):
    options = {"capacity": 50, "segment_frames": SEGMENT, "codec": "delta", **options}
    rb, recorder = buffer(folder, **options)
    recorder.prune_with(rb, grace_seconds=grace_seconds)
    return rb, recorder


def train(rb, first=1000, episodes=8):
    for batch in rollout([25] * episodes, first).split(10):
        rb.extend(batch)


def killed_after(job):
    """Run `job` in a process that gets no chance to clear up. It may return what must live on."""

    def run():
        gc.disable()
        multiprocessing.set_start_method("fork", force=True)  # Its locks leave nothing behind.
        _alive = job()
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
