"""Whatever stops a caller, the pool of threads serves the next one."""

import itertools
import sys
import threading

import pytest

from lazyclip._runtime.threads import Pool


def assert_two_threads_serve(pool):
    both = threading.Barrier(2, timeout=10)
    assert sorted(pool.map(lambda _: both.wait(), "ab", 2)) == [0, 1]


def interrupt_at(step):
    """A profile function that acts as Ctrl-C does: on entering a function, or after a C call."""
    steps = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    return profile


@pytest.mark.parametrize("started", [True, False])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_step_leaves_the_pool_usable(started):
    pool = Pool("test")
    for step in itertools.count():
        if started:
            assert_two_threads_serve(pool)
        else:
            pool = Pool("test")
        try:
            sys.setprofile(interrupt_at(step))
            result = pool.map(abs, [-1, -2, -3], 2)
        except KeyboardInterrupt:
            assert_two_threads_serve(pool)
        else:
            break
        finally:
            sys.setprofile(None)
    assert step > 10 and result == [1, 2, 3]


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_thread_that_cannot_start_is_an_error_that_passes(allowed, monkeypatch):
    pool, count, start = Pool("test"), itertools.count(), threading.Thread.start

    def limited(thread):
        if next(count) == allowed:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    with pytest.raises(OSError, match="refused a new thread"):
        pool.map(abs, [-1, -2], 2)
    assert_two_threads_serve(pool)
