"""The heap in C against the one in Python, on damage that no checksum stops. CI sanitizes this."""

import os

import lz4.block
import numpy as np
import pytest

from lazyclip import DamagedVideoError
from lazyclip._frames import heap, packets

ROUNDS = int(os.environ.get("LAZYCLIP_TEST_MUTATIONS", 300))


def both(size, dtype, compresses=True):
    options = size, np.dtype(dtype).itemsize, packets.tables(dtype).tobytes(), compresses
    return heap._native()(*options), heap.FrameHeap(*options)


def drifting(rng, samples, dtype):
    frames = np.repeat(rng.integers(4, size=(1, samples)), 8, 0)
    for number in range(1, 8):
        frames[number:, [rng.integers(samples), -1]] = rng.integers(256)
    frames[5] = rng.integers(256, size=samples)
    return frames.astype(dtype)


def damaged_packet(rng, packet):
    """Mostly inside a valid LZ4 block, so that the damage reaches our own checks."""
    head, body = packet[0], bytearray(packets._body(packet, 1 << 20))
    choice = rng.integers(6)
    if choice == 0:
        head ^= 1 << int(rng.integers(8))
    elif choice == 1:
        del body[max(len(body) - rng.choice([1, 8, 64, len(body)]), 0) :]
    elif choice == 2:
        body += bytes(int(rng.choice([1, 8, 100_000])))
    elif choice == 3:
        body[rng.integers(min(len(body), 24))] ^= 1 << int(rng.integers(8))
    elif choice == 4:
        body[:16] = b"\xff" * 16
    else:
        return packet[: rng.integers(1, len(packet))]
    compressed = lz4.block.compress(bytes(body), store_size=False)
    return bytes([head]) + (compressed if packet[0] & 0x40 else body)


def read(one, index, data, table, size):
    """The frames, or None. Reading must stay between the guard rows."""
    rows = np.full((len(table) + 2, size), 0xA5, np.uint8)
    try:
        one.load(index, data)
        one.keep_only([table])
        one.get([(rows[1:-1], table)], None, 1, 1)
    except DamagedVideoError:
        return None
    finally:
        assert (rows[[0, -1]] == 0xA5).all()
    return rows[1:-1].tobytes()


@pytest.mark.parametrize(("samples", "dtype"), [(741, "u1"), (512, "u1"), (99, "f4"), (70, "f2")])
def test_both_heaps_agree_on_damage(samples, dtype):
    rng, refused = np.random.default_rng(0), 0
    frames, table = drifting(rng, samples, dtype), np.zeros(8, heap.ID)
    size = frames[0].nbytes
    writer = both(size, dtype)[0]
    writer.put(frames, table, None, 1, 1, np.zeros(1, heap.ID))
    index, data = writer.dump()
    whole = np.frombuffer(index, "<u4").reshape(-1, 2)
    assert whole[:, 1].any()
    for one in both(size, dtype):
        assert read(one, index, data, table, size) == frames.tobytes()

    for _ in range(ROUNDS):
        entries, ids, at = whole.copy(), table.copy(), rng.integers(len(whole))
        parts = [
            bytes(part) for part in np.split(np.frombuffer(data, "u1"), whole[:-1, 0].cumsum())
        ]
        choice, number = rng.integers(8), rng.choice([0, 1, 2, 8, 9, 2**31, 2**32 - 1])
        if choice < 2:
            entries[at, choice] = number
        elif choice == 2:
            ids[at] = number
        else:
            parts[at] = damaged_packet(rng, parts[at])
            entries[at, 0] = len(parts[at])
        given = entries.tobytes(), b"".join(parts), ids, size
        in_c, in_python = (read(one, *given) for one in both(size, dtype))
        assert in_c == in_python
        refused += in_c is None
    assert ROUNDS / 2 < refused < ROUNDS


@pytest.mark.parametrize("samples", [1, 7, 8, 63, 64, 65, 511, 512, 513, 4099])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_both_heaps_pack_the_same_frames_as_keyframes_and_as_changes(samples, dtype):
    frames, found = drifting(np.random.default_rng(0), samples, dtype), []
    for one in both(frames[0].nbytes, dtype, compresses=False):
        ids = np.zeros(8, heap.ID)
        one.put(frames, ids, None, 1, 1, np.zeros(1, heap.ID))
        made = one.pack(ids.tolist(), [0] * 8, np.zeros(1, heap.SEQUENCE), 3)
        for packet, frame in zip(made, frames, strict=True):
            if packet[0] & packets.KEY:
                stored = key = packets.unpack_key(packet, samples)
            else:
                stored = packets.unpack_change(packet, key)
            assert stored == frame.astype("u1").tobytes()
        found.append([packet[0] & packets.KEY > 0 for packet in made])

    assert found[0] == found[1]
    assert samples < 511 or found[0] == [1, 0, 0, 1, 0, 1, 1, 0]


def test_arrays_that_do_not_fit_are_refused_in_c():
    one, table, latest = both(16, "u1")[0], np.zeros((4, 2), heap.ID), np.zeros(1, heap.ID)
    stacks = np.ones((1, 32), np.uint8)
    for positions, depth, pieces in [
        ([4], 2, 1),
        ([-1], 2, 1),
        ([0, 1], 2, 1),
        ([0], 0, 1),
        ([0], 2, 3),
    ]:
        with pytest.raises(ValueError, match="do not fit"):
            one.put(stacks, table, np.array(positions), depth, pieces, latest)
        with pytest.raises(ValueError, match="do not fit"):
            one.get([(stacks, table)], np.array(positions), depth, pieces)
    for ids, lanes in ([9], [0]), ([-1], [0]), ([1], [1]), ([1], []):
        with pytest.raises(ValueError, match="do not fit"):
            one.pack(ids, lanes, np.zeros(1, heap.SEQUENCE), 8)
