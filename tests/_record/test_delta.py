"""The delta codec: both loops, damage, commands and the stored format. CI sanitizes this too.

Never regenerate tests/data/recording-v2. It was recorded in /srv/delta, in segments of 8 frames,
from `stored_steps()`.
"""

import os
import shutil
import zlib
from functools import partial

import numpy as np
import pytest
import torch
import zstandard
from PIL import Image
from tensordict import TensorDict

import lazyclip
from lazyclip._codec import delta
from lazyclip._codec.base import Codec, CodecError, Picture
from lazyclip._decode import driver, native
from lazyclip._decode.plan import DecodePlan, table
from lazyclip._frames import heap
from lazyclip._sources import segment_index
from tests._frames.test_heap import damaged_packet
from tests._torchrl.recorder import test_failures as failures
from tests._torchrl.recorder.rollouts import NEXT, buffer, check, frames, rollout, videos
from tests.numbered import TESTS, numbers

ROUNDS = int(os.environ.get("LAZYCLIP_TEST_MUTATIONS", 300))

# From uint8 `[steps, 3, H, W]`. Among them they use every table, both orders and each path in C.
FORMS = {
    "bytes": lambda x: x,
    "last": lambda x: x.permute(0, 2, 3, 1),
    "odd": lambda x: x[:, 0, :47, :31],
    "over": lambda x: x / 255,
    "times": lambda x: x.permute(0, 2, 3, 1) * (1 / 255),
    "levels": lambda x: x.half(),
    "brain": lambda x: (x / 255).bfloat16(),
    "double": lambda x: (x / 255).double(),
    "floats": lambda x: (x / 256 - 0.3).masked_fill(x == 0, torch.inf),
    "labels": lambda x: x.permute(0, 2, 3, 1).short() * -100,
}


def moving(count):
    """Noise with a numbered corner that changes, so that most packets are changes."""
    seen = (torch.arange(3 * 48 * 32) ** 2 // 7 % 256).byte().view(3, 48, 32).repeat(count, 1, 1, 1)
    seen[:, :, :24] = frames(range(count))
    seen[:, :, 24:32] = frames(range(count))[:, :, :8] ^ 1
    return seen


def stored_steps():
    """Each form, and stacks of two whose next stack is three steps on, or at the episode's end."""
    seen, now = moving(12), torch.arange(1, 11)
    ahead = (11 - now).clamp(max=3)
    steps = TensorDict({"steps_to_next_obs": ahead, ("next", "done"): now == 10}, [10])
    for key, last in ("pixels", now), (NEXT, now + ahead):
        steps[key] = torch.cat([seen[last - 1], seen[last]], 1)
    return steps.update({name: form(seen[now]) for name, form in FORMS.items()})


def assert_same(got, given):
    for key, value in given.items(True, True):
        assert got[key].dtype == value.dtype and got[key].equal(value), key


def test_a_version_2_recording_gives_its_observations_in_each_loop(tmp_path, backend):
    shutil.copytree(TESTS / "data" / "recording-v2", tmp_path / "run")
    lazyclip.relocate("/srv/delta", tmp_path / "run")
    rows = torch.load(tmp_path / "run" / "rows.pt", weights_only=True)
    recorder = lazyclip.RecordVideoTransform(tmp_path, in_keys=["pixels", *FORMS], backend=backend)
    driver.runs_by_loop().clear()

    assert_same(recorder(rows), stored_steps())
    assert set(driver.runs_by_loop()) == {driver.PYAV if backend == "pyav" else driver.NATIVE}


def test_each_loop_decodes_what_is_recorded_today(tmp_path, backend):
    steps = stored_steps()
    rb, _ = buffer(tmp_path, in_keys=["pixels", *FORMS], codec="delta", backend=backend)
    rb.extend(steps)
    picks = torch.randint(10, (25,))

    assert_same(rb[picks], steps[picks])


def in_c(decoder, packets, picture):
    """The last frame's bytes, or None if the loop gave up. It must stay between the guard rows."""
    sizes, count = np.array([len(packet) for packet in packets]), len(packets)
    places = {"offset": sizes.cumsum() - sizes, "size": sizes, "rank": range(count)}
    columns = {"number": range(count), **places, "crc": list(map(zlib.crc32, packets)), "flags": 0}
    plan = DecodePlan(
        table(video=[0], offset=0, length=sizes.sum(), first_run=0, stop_run=1),
        table(first_packet=[0], stop_packet=count, first_output=0, stop_output=1),
        table(**{n: columns[n] for n in ("number", "offset", "size", "crc", "rank", "flags")}),
        table(rank=[count - 1], batch=0, row=0),
    )
    size = picture.channels * picture.height * picture.width * np.dtype(picture.dtype).itemsize
    rows, data = np.full((3, size), 0xA5, np.uint8), np.frombuffer(b"".join(packets), np.uint8)
    state = np.zeros(1, np.int64), np.zeros(1, bool), np.array([b""])
    try:
        decoder.decode(plan, plan.reads, *state, memoryview(data.copy()), [rows[1:2]])
    except CodecError:
        return None
    finally:
        assert (rows[[0, 2]] == 0xA5).all()
    return rows[1].tobytes()


def in_python(decoder, packets, picture):
    try:
        *_, (_, frame) = decoder.decode((memoryview(packet), 0) for packet in packets)
    except CodecError:
        return None
    return decoder.planes(frame, picture, False).tobytes()


def format_2_packets(frames, table):
    """As the last release wrote them. `frames` are bytes, under `table`."""
    words = [np.frombuffer(frame + bytes(-len(frame) % 8), np.uint64) for frame in frames]
    made = [bytes([0x80 | table]) + zstandard.compress(frames[0])]
    for change in map(np.bitwise_xor, words, words[1:]):
        mask = np.packbits(change > 0, bitorder="little").tobytes()
        body = mask + bytes(-len(mask) % 8) + change[change > 0].tobytes()
        made.append(bytes([table]) + zstandard.compress(body))
    return made


def format_3_packets(frames):
    frames_heap, ids = (
        heap.new_heap(frames[0].nbytes, frames.dtype, compresses=False),
        np.zeros(4, "u4"),
    )
    frames_heap.put(frames, ids, None, 1, 1, np.zeros(1, "u4"))
    return frames_heap.pack(ids.tolist(), [0] * 4, np.zeros(1, heap.SEQUENCE), 8)


def gathered(decoder, packets, picture, path):
    """Like `in_c`, by the way that needs no plan."""
    path.write_bytes(b"".join(packets))
    offsets = np.cumsum([0, *map(len, packets)])[:-1].tolist()
    entries = segment_index.pack_entries(
        0, offsets, packets, [packet[0] >> 7 for packet in packets]
    )
    rows = np.full((3, 741 * np.dtype(picture.dtype).itemsize), 0xA5, np.uint8)
    wanted = np.array([[0, len(packets) - 1, 0, 0]])
    whole = decoder.gather([(bytes(path), entries)], wanted, [rows[1:2]], [])
    assert (rows[[0, 2]] == 0xA5).all()
    return rows[1].tobytes() if whole else None


def damaged(rng, packet):
    """Mostly inside a valid zstd frame, so that the damage reaches our own checks."""
    head, body = packet[:1], bytearray(zstandard.decompress(packet[1:]))
    match rng.integers(6):
        case 0:
            head = bytes([rng.choice([0, 1, 5, 6, 127]) | rng.choice([0, 128])])
        case 1:
            body = body[: max(len(body) - rng.choice([1, 8, 64, len(body)]), 0)]
        case 2:
            body += bytes(int(rng.choice([1, 8, 100_000])))
        case 3:
            body[rng.integers(min(len(body), 24))] ^= 1 << rng.integers(8)
        case 4:
            body[:8] = b"\xff" * 8
        case 5:
            return packet[: rng.integers(1, len(packet))]
    return head + zstandard.compress(bytes(body))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize("version", [2, 3])
def test_both_loops_agree_on_damaged_packets_that_pass_their_checksum(
    tmp_path, version, dtype, packed
):
    assert not native.obstacle()
    rng, picture, refused = np.random.default_rng(0), Picture(13, 19, 3, dtype), 0
    frame, shown = rng.integers(256, size=741), np.empty((4, 741), dtype)
    for row in shown:
        frame[rng.integers(741, size=9)], frame[-1] = rng.integers(256, size=9), rng.integers(256)
        row[:] = frame
    codec, whole = delta.codec_of(picture, packed), format_3_packets(shown)
    if version == 2:
        table = 3 * (shown.dtype.kind == "f")
        stored = [row.astype(np.uint8 if table else dtype).tobytes() for row in shown]
        codec, whole = Codec(*codec[:4]), format_2_packets(stored, table)
    quick = native.NativeDecoder(codec, picture, (13, 19))
    reference = delta.DeltaDecoder(codec, picture)
    rounds = ROUNDS // 2
    for _ in range(rounds):
        # In format 3, the last frame needs only its own packet and its keyframe.
        packets = whole.copy() if version == 2 else whole[::3]
        at = rng.integers(len(packets))
        packets[at] = (damaged if version == 2 else damaged_packet)(rng, packets[at])
        packets = packets[rng.random() < 0.05 :]
        found = in_c(quick, packets, picture)
        assert found == in_python(reference, packets, picture)
        if version == 3 and not packets[-1][0] >> 7:
            assert found == gathered(quick, packets, picture, tmp_path / "packets")
        refused += found is None

    planes = frame.reshape(-1, 3).T if packed else frame
    assert in_c(quick, whole, picture) == planes.astype(dtype).tobytes()
    assert [packet[0] >> 7 for packet in whole] == [1, 0, 0, 0] and rounds / 2 < refused < rounds


def test_any_one_damaged_byte_gives_the_right_frames_or_an_error(tmp_path, backend):
    rb, _ = buffer(tmp_path, codec="delta", backend=backend)
    rb.extend(rollout([11]))
    rng, (video,), errors = np.random.default_rng(0), videos(tmp_path), 0
    for path in [video, video.with_suffix(".idx")] * 20:
        failures.flip(path, at := rng.integers(path.stat().st_size))
        lazyclip.clear_video_decoder_cache()
        try:
            check(rb[:])
        except lazyclip.LazyClipError as error:
            errors += video.stem in str(error)
        failures.flip(path, at)

    assert errors > 25


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("event", ["kill", "interrupt", "error", "stranger"])
def test_failures_lose_no_more_than_with_video(tmp_path, monkeypatch, event):
    monkeypatch.setattr(failures, "buffer", partial(buffer, codec="delta"))
    if event == "kill":
        failures.test_nothing_acknowledged_is_lost_to_kill_9(tmp_path)
    elif event == "stranger":
        failures.test_a_file_in_the_way_is_left_alone_and_recording_goes_on(tmp_path, ".idx")
    else:
        error = KeyboardInterrupt() if event == "interrupt" else OSError(28, "No space left")
        failures.test_a_batch_can_be_added_again_whichever_write_failed(
            tmp_path, monkeypatch, error
        )

    assert any(b"DELTA" in path.read_bytes()[:512] for path in tmp_path.rglob("*.mkv"))


def test_commands_read_a_delta_folder(tmp_path, command):
    folder, steps = tmp_path / "videos", rollout([20])
    steps.update({name: form(steps["pixels"]) for name, form in FORMS.items()})
    steps.update({"rgbd": torch.rand(20, 4, 24, 32), "mask": steps["pixels"][:, :2] > 99})
    keys = ["pixels", "rgbd", "mask", *FORMS]
    rb, _ = buffer(folder, in_keys=keys, codec="delta")
    rb.extend(steps)
    (video,) = folder.glob("pixels-*.mkv")

    assert "Keep the two together" in command("inspect", shutil.copy(video, tmp_path), status=1)
    assert command("inspect", folder).count("delta ") >= len(keys)
    command("verify", folder)
    command("preview", folder, "--rows", len(keys), "-o", tmp_path / "sheet.png")
    for name in "bytes", "over":
        command("preview", *folder.glob(f"{name}-*.mkv"), "-o", tmp_path / f"{name}.png")
    whole, floats = (np.array(Image.open(tmp_path / f"{n}.png"), int) for n in ("bytes", "over"))
    assert abs(whole - floats).mean() < 30
    assert numbers(lazyclip.VideoClipRef.from_file(video).decode()) == list(range(21))

    failures.flip(video, -20)
    assert video.name in command("verify", folder, status=1)
