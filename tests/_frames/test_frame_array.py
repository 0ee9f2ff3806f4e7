"""`FrameArray` against a NumPy array. Never regenerate tests/data/frame-array-v1.pkl.

It holds `stored_arrays()`.
"""

import copy
import gc
import multiprocessing
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from lazyclip import DamagedVideoError, FrameArray, UsageError
from tests._frames.scenes import SIDE, frame, stack

STORED = Path(__file__).parents[1] / "data" / "frame-array-v1.pkl"

# The shape, and how many of its axes lead.
SHAPES = [
    ((9, 3, 4, 6, 5), 2),
    ((9, 2, 6, 7, 4), 2),
    ((9, 2, 7, 7, 6), 2),
    ((9, 4, 6, 7), 2),
    ((9, 6, 7, 3), 1),
    ((9, 6, 7), 1),
    ((9, 70), 1),
]
DTYPES = ["u1", "u1", "f4", "f2", "f8", ">i2", "?", "c8", "M8[s]", "u1,<f4"]


def same(got, expected):
    assert type(got) is np.ndarray and (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert got.tobytes() == expected.tobytes()


def some_index(rng, shape, axes):
    count = int(rng.integers(4))

    def part(size):
        first, stop = rng.integers(-size - 1, size + 2, 2).tolist()
        numbers = rng.integers(-size, size, count)
        choices = [int(rng.integers(-size, size)), np.int32(rng.integers(size)), slice(None)]
        choices += [slice(first, stop, int(rng.choice([1, 2, -1]))), numbers, numbers.tolist()]
        choices += [numbers[:, None].astype(np.int8), rng.random(size) < 0.5]
        return choices[rng.integers(len(choices))]

    if axes >= 2 and rng.random() < 0.05:
        return rng.random(shape[:2]) < 0.3
    parts = [part(size) for size in shape[: rng.integers(1, axes + 1)]]
    parts += [[], [], [...], [slice(None)] * (len(parts) < len(shape))][rng.integers(4)]
    return parts[0] if len(parts) == 1 else tuple(parts)


def some_row(rng, before):
    """Noise, or the row before with a small change or shifted as a stack is."""
    noise = np.frombuffer(rng.bytes(before.nbytes), before.dtype).reshape(before.shape).copy()
    if before.dtype.kind == "b":
        noise = noise.view(np.uint8) > 127
    if before.dtype.kind == "f" and rng.random() < 0.5:
        noise = (rng.integers(256, size=before.shape) / 255).astype(before.dtype)
    choice, row = rng.integers(8), before.copy()
    if choice < 3:
        row.flat[rng.integers(row.size, size=choice)] = noise.flat[0]
        return row
    axis, width = (0, 1) if row.shape[0] == 4 else (-1, 3 if row.shape[-1] == 6 else 1)
    shifted = np.concatenate(
        [np.delete(row, range(width), axis), noise.take(range(width), axis)], axis
    )
    return noise if choice == 3 else shifted.astype(before.dtype)


@pytest.mark.parametrize("seed", range(35))
def test_it_does_what_a_numpy_array_does(either_heap, seed):
    rng = np.random.default_rng(seed)
    (shape, leading), dtype = SHAPES[seed % len(SHAPES)], np.dtype(DTYPES[seed % len(DTYPES)])
    ours = [FrameArray(shape, dtype)]
    ours.append(ours[0].sibling())
    theirs, row = [np.zeros(shape, dtype) for _ in ours], np.zeros(shape[leading:], dtype)
    for _ in range(250 if either_heap == "C" else 40):
        which, action = rng.integers(2), rng.random()
        index = some_index(rng, shape, leading if action < 0.5 else len(shape))
        try:
            expected = theirs[which][index]
        except IndexError:
            with pytest.raises(IndexError):
                ours[which][index]
            continue
        if action < 0.5:
            value = np.empty_like(
                expected[:1] if rng.random() < 0.1 and expected.ndim > row.ndim else expected
            )
            for place in np.ndindex(value.shape[: value.ndim - row.ndim]):
                row = value[place] = some_row(rng, row)
            theirs[which][index] = ours[which][index] = value
        elif action < 0.52:
            ours = pickle.loads(pickle.dumps(ours)) if which else copy.deepcopy(ours)
        elif action < 0.53:
            ours[which], theirs[which] = copy.copy(ours[1 - which]), theirs[1 - which].copy()
        else:
            same(np.asarray(ours[which][index]), np.asarray(expected))
    for array, expected in zip(ours, theirs, strict=True):
        same(array[:], expected)
        array[...] = np.zeros((), dtype)
    assert ours[0]._shared.storage.heap.frame_count() <= 2


def test_writes_cast_and_broadcast_and_keep_every_bit(either_heap):
    array, expected = FrameArray((5, 4, 8, 8), np.float32), np.zeros((5, 4, 8, 8), np.float32)
    odd = np.array([0x7FC00001, 0xFFC00000, 0x80000000, 1, 0, 0x7F800000, 5, 6], np.uint32)
    values = 7, np.ones((1, 4, 8, 8), np.uint8), odd.view(np.float32), [0.1] * 8, -0.0
    for row, value in enumerate(values):
        array[row] = expected[row] = value

    same(array[:], expected)
    with pytest.raises(UsageError, match="can't be broadcast"):
        array[0] = np.ones((2, 4, 8, 8))


def test_a_write_that_would_be_lost_raises():
    array = FrameArray((5, 9, SIDE, SIDE), np.uint8)
    for view in array[0], array[np.int64(1)], array[1:3], array[0, 1, 2:]:
        with pytest.raises(ValueError, match="read-only"):
            np.copyto(view, 1)
    with pytest.raises(UsageError, match="whole rows"):
        array[0, 0, 3] = 1

    assert array[[0]].flags.writeable and not array[:].any()


@pytest.mark.parametrize(
    "use", [np.asarray, list, np.mean, lambda a: a + 1, lambda a: a == 0, lambda a: np.ones(1) * a]
)
def test_nothing_decodes_it_all_by_accident(use):
    with pytest.raises(TypeError):
        use(FrameArray((1_000_000, 1, 4, 84, 84), np.uint8))


def test_torch_does_not_decode_it_all_either():
    torch = pytest.importorskip("torch")
    array = FrameArray((50, 4, 8, 8), np.uint8)
    with pytest.raises((TypeError, RuntimeError)):
        torch.as_tensor(array)
    array[torch.tensor([1, 2])] = torch.ones(2, 4, 8, 8, dtype=torch.uint8)
    assert array[torch.tensor([0, 2])].sum() == 256


def test_a_read_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setenv("LAZYCLIP_MAX_DECODE_BYTES", str(20 << 20))
    with pytest.raises(UsageError, match="Read fewer rows"):
        FrameArray((1000, 4, 84, 84), np.uint8)[:]


@pytest.mark.parametrize(
    ("shape", "dtype"), [(5, "u1"), ((5, 0), "u1"), ((-1, 4), "u1"), ((5, 4), object)], ids=str
)
def test_what_it_can_not_hold_is_refused(shape, dtype):
    with pytest.raises(UsageError):
        FrameArray(shape, dtype)


def play(steps, shape, see, ahead=1):
    observations = FrameArray(shape, see(0).dtype)
    following = observations.sibling()
    for step in range(steps):
        observations[step % shape[0]], following[step % shape[0]] = see(step), see(step + ahead)
    return observations, following


def frames_in(array):
    return array._shared.storage.heap.frame_count()


@pytest.mark.parametrize("ahead", [1, 3])
@pytest.mark.parametrize("environments", [(), (1,), (3,)])
@pytest.mark.parametrize(("depth", "channels"), [(4, 1), (3, 3)])
@pytest.mark.parametrize("last", [False, True])
def test_each_frame_is_stored_once_and_small(
    either_heap, last, depth, channels, environments, ahead
):
    def see(step):
        stacks = [stack(1000 * env + step, depth, channels, last) for env in range(3)]
        return np.stack(stacks[: environments[0]]) if environments else stacks[0]

    observations, following = play(40, (40, *see(0).shape), see, ahead)
    distinct = (39 + depth + ahead) * int(np.prod(environments))

    same(observations[:], np.stack([see(step) for step in range(40)]))
    same(following[:], np.stack([see(step + ahead) for step in range(40)]))
    # With no axis of environments, each plane of a stack is a row of its own.
    assert frames_in(observations) == distinct * (channels if not (environments or last) else 1)
    if either_heap == "C":
        assert observations.nbytes + following.nbytes < 2 * 40 * see(0).nbytes / 12


def test_floats_that_are_bytes_over_255_take_a_byte_each(either_heap):
    pixels = np.random.default_rng(0).integers(256, size=(8, 64, 64, 3)).astype(np.float32) / 255
    array = FrameArray.from_array(pixels)

    same(array[:], pixels)
    assert array.nbytes < pixels.nbytes / 3.7


def test_noise_takes_little_more_than_raw(either_heap):
    noise = np.random.default_rng(0).integers(256, size=(30, 2, 3, 64, 64), dtype=np.uint8)
    assert noise.nbytes < FrameArray.from_array(noise).nbytes < 1.1 * noise.nbytes


def test_memory_stays_flat_over_twenty_laps():
    array, sizes = FrameArray((300, 1, 4, SIDE, SIDE), np.uint8), []
    for step in range(20 * 300):
        array[step % 300] = stack(step)
        if step % 300 == 299:
            sizes.append(array.nbytes)
    assert max(sizes) < 1.2 * sizes[0]


def test_a_sibling_that_is_gone_frees_its_frames(either_heap):
    observations, following = play(20, (20, 1, 4, SIDE, SIDE), stack, ahead=500)
    alone = pickle.loads(pickle.dumps(observations))
    del following
    gc.collect()

    for array in observations, alone:
        assert array.nbytes and frames_in(array) == 23
        same(array[7, 0], stack(7))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_copies_stay_compressed_and_shared_and_apart_from_the_original(duplicate):
    pair = play(200, (200, 1, 4, SIDE, SIDE), stack)
    observations, following = duplicate(pair)
    observations[0], following[0] = stack(900), stack(901)

    assert len(pickle.dumps(pair)) < 20_000 and frames_in(observations) == 204 + 5
    same(pair[0][0, 0], stack(0))
    same(following[:2, 0], np.stack([stack(901), stack(2)]))


def stored_arrays():
    """Stacks with channels last, with their sibling, and floats under a table and under none."""
    observations, following = play(12, (14, 1, SIDE, SIDE, 4), lambda n: stack(n, last=True))
    floats = np.stack([frame(n)[0] // 16 for n in range(6)]) / np.float32(255)
    floats[4:] += 2
    return [observations, following, FrameArray.from_array(floats)]


def test_a_version_1_pickle_opens_and_takes_more_rows(either_heap):
    loaded = pickle.loads(STORED.read_bytes())
    loaded[0][3] = stack(77, last=True)
    same(loaded[0][3, 0], stack(77, last=True))
    loaded[0][3] = stack(3, last=True)

    for array, expected in zip(loaded, stored_arrays(), strict=True):
        same(array[:], expected[:])


def test_a_damaged_pickle_raises_or_is_still_right():
    arrays = stored_arrays()[:2]
    whole, damaged = pickle.dumps(arrays), 0
    for at in range(0, len(whole), 3):
        data = bytearray(whole)
        data[at] ^= 1
        try:
            loaded = pickle.loads(data)
        except Exception as error:
            damaged += isinstance(error, DamagedVideoError)
        else:
            for array, expected in zip(loaded, arrays, strict=False):
                same(array[:], expected[:])
    assert damaged > len(whole) / 4


def test_a_newer_pickle_asks_for_an_upgrade():
    load, (version, *rest) = FrameArray((2, 4), "u1")._shared.__reduce__()
    with pytest.raises(UsageError, match="Upgrade lazyclip"):
        load(version + 1, *rest)


def is_some_stack(row):
    number = int(row[0, 0, :4].copy().view(np.uint32)[0])
    return not row.any() or np.array_equal(row, stack(number))


def check_rows(array):
    assert all(map(is_some_stack, array[:, 0]))


def write_and_check(array):
    array[0] = stack(5)
    check_rows(array)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_readers_pickles_and_forks_see_whole_rows_while_a_thread_writes(either_heap):
    array, stop, written = FrameArray((8, 1, 4, SIDE, SIDE), np.uint8), threading.Event(), []

    def write():
        while not stop.is_set():
            array[len(written) % 8] = stack(len(written))
            written.append(None)

    writer, interval = threading.Thread(target=write), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    writer.start()
    try:
        while len(written) < 100:
            check_rows(array)
            check_rows(pickle.loads(pickle.dumps(array)))
        for _ in range(3):
            child = multiprocessing.get_context("fork").Process(
                target=write_and_check, args=[array]
            )
            child.start()
            child.join(30)
            assert child.exitcode == 0
    finally:
        stop.set()
        writer.join()
        sys.setswitchinterval(interval)


def test_it_needs_only_numpy_and_lz4_and_says_once_that_it_was_not_compiled():
    code = """if True:
        import sys, warnings
        absent = "torch av zstandard PIL tensordict tqdm lazyclip._frames._heap"
        sys.modules.update(dict.fromkeys(absent.split()))
        import lazyclip
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for value in 1, 2:
                array = lazyclip.FrameArray((10**6, 4, 8, 8), "u1")
                array[value] = value
                assert array[:3].max((1, 2, 3))[value] == value
        print(*(warning.message for warning in caught))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.count("Install a C compiler") == 1, done.stderr


def test_an_ellipsis_that_only_reorders_axes_is_refused():
    array, some = FrameArray((3, 2, 8, 8), np.uint8), np.array([0, 1])
    with pytest.raises(IndexError, match="stands for no axis"):
        array[:1, :, some, ..., some]
    assert array[some, ..., some, :, 0].shape == (2, 8)
