"""A reference whose tensors come from different writes shows its old or its new frame."""

import contextlib
import itertools
import multiprocessing

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorStorage
from torchrl.envs import ExcludeTransform

from lazyclip import LazyClipWarning, UsageError
from lazyclip._torchrl import reads
from tests._torchrl.recorder.rollouts import NEXT, buffer, check, frames, rollout

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

FIELDS = ("record", "frame_index", "episode", "guard")


@pytest.fixture(params=["one track", "two tracks"])
def written(request, tmp_path):
    """A buffer whose row 1 is the old one and whose row 12 is the new, and its stored rows."""
    storage = LazyMemmapStorage(16, scratch_dir=tmp_path / "rows")
    rb, recorder = buffer(tmp_path / "videos", storage=storage, codec="delta")
    rb.extend(rollout([8]))
    if request.param == "two tracks":
        recorder.close()
    rb.extend(rollout([3, 5], 100))
    return rb, rb.storage[:]["pixels"]


def shown(batch):
    """Which of the two frames a row has, with the right next frame."""
    (number,) = (n for n in (1, 105) if torch.equal(batch["pixels"], frames(n)))
    assert torch.equal(batch[NEXT], frames(number + 1))
    return number


def test_a_reference_still_takes_296_bytes(written):
    assert written[1][0].to_tensordict().bytes() == 296 and written[1].record[0, 4] == 2


def test_any_mix_of_two_writes_shows_one_of_their_frames(written):
    rb, stored = written
    old, new = stored[1].clone(), stored[12].clone()
    for sources in itertools.product([old, new], repeat=len(FIELDS)):
        for name, source in zip(FIELDS, sources, strict=True):
            stored.get(name)[1] = source.get(name)
        drawn = rb.storage[1].clone()
        stored[1] = new  # The writer finishes.
        with reads.reading(reads.Read(rb)):
            assert shown(rb.transform(drawn)) == (1 if sources[0] is old else 105)


def test_a_row_that_may_be_torn_is_refused_where_another_transform_comes_first(written):
    rb, stored = written
    drawn = rb.storage[1].clone()
    drawn["pixels"].frame_index = stored.frame_index[12]
    rb.insert_transform(0, ExcludeTransform("unused"))
    with pytest.raises(UsageError, match="another process"), reads.reading(reads.Read(rb)):
        rb.transform(drawn)


def test_sampling_beside_a_process_that_writes_the_same_rows_gives_no_third_frame(tmp_path):
    """Frame n is in the first track and frame 300 + n in the second, so a mix shows."""
    rb, recorder = buffer(tmp_path, storage=LazyMemmapStorage(512), codec="delta")
    rb.extend(rollout([256]))
    recorder.close()
    rb.extend(rollout([256], 300))
    references = rb.storage[:]["pixels"]
    choices = references[:256].clone(), references[256:].clone()[torch.arange(256).roll(1)]
    fork = multiprocessing.get_context("fork")
    going = fork.RawValue("b", True)

    def write():
        torch.set_num_threads(1)
        for turn in itertools.takewhile(lambda _: going.value, itertools.count()):
            for name in FIELDS:
                references.get(name)[:256] = choices[turn % 2].get(name)

    (writer := fork.Process(target=write)).start()
    allowed = frames(torch.arange(256)), frames(300 + torch.arange(256).roll(1))
    try:
        for _ in range(100):
            with contextlib.suppress(UsageError):  # The record itself was cut.
                got = rb[:256]["pixels"]
                same = [(got == one).flatten(1).all(1) for one in allowed]
                assert (same[0] | same[1]).all()
    finally:
        going.value = False
        writer.join()


def test_a_checkpoint_of_any_mix_is_mended_on_loading(written, tmp_path):
    rb, stored = written
    old, new = stored[1].clone(), stored[12].clone()
    state = rb.state_dict()
    for sources in list(itertools.product([old, new], repeat=len(FIELDS)))[1:-1]:
        saved = TensorDict({}, []).update(rb.storage[:].clone())
        for name, source in zip(FIELDS, sources, strict=True):
            saved["pixels"].get(name)[1] = source.get(name)
        state["_storage"]["_storage"] = saved.auto_batch_size_(1).state_dict()
        with pytest.warns(LazyClipWarning, match="Rows 1 of .* old or its new frame"):
            rb.load_state_dict(state)
        assert shown(rb[1]) == (1 if sources[0] is old else 105)


@pytest.mark.parametrize("cut", [8, 40, 240, 256])
def test_a_record_that_was_cut_in_the_middle_is_mended_when_the_storage_is_opened(
    written, tmp_path, cut
):
    rb, stored = written
    stored.record[1, :cut] = stored.record[12, :cut].clone()
    if torch.equal(stored.record[1, :cut], stored.record[0, :cut]):
        return check(rb[:])  # Rows of one track begin alike.
    with pytest.raises(UsageError, match="cut short"):
        rb[1]

    copy = TensorDict.load_memmap(tmp_path / "rows").clone()
    with pytest.warns(LazyClipWarning, match="Rows 1 of"):
        rb, _ = buffer(tmp_path / "videos", storage=TensorStorage(copy))
    check(rb[:])


def test_a_row_beyond_mending_is_named_on_loading_and_can_be_replaced(written, tmp_path):
    rb, stored = written
    stored.record[3:5, 20:250] = 7
    stored.guard[3:5] = 0
    rb.dumps(tmp_path / "checkpoint")
    rb, _ = buffer(tmp_path / "videos", 16, codec="delta")
    with pytest.warns(LazyClipWarning, match="Rows 3.4 of .* point at no frame"):
        rb.loads(tmp_path / "checkpoint")

    rb.storage[3:5] = rb.storage[5:7]
    check(rb[:])


def test_assigning_frame_index_works_and_survives_a_checkpoint(written, tmp_path):
    rb, stored = written
    moved = stored[:3].clone()
    moved.frame_index = moved.frame_index + 2
    assert torch.equal(moved.decode(), frames([2, 3, 4]))

    stored.frame_index[0] += 5
    rb[1:4] = rb.storage[1:4].clone().set("pixels", moved)
    rb.dumps(tmp_path / "checkpoint")
    rb, _ = buffer(tmp_path / "videos", 16)
    rb.loads(tmp_path / "checkpoint")
    assert torch.equal(rb[:4]["pixels"], frames([5, 2, 3, 4]))


def test_casts_are_still_noticed(written):
    rb, _ = written
    rows = rb.storage[:].select("pixels").clone()
    assert torch.equal(rows.float()["pixels"].decode(), rb[:]["pixels"])
    with pytest.raises(UsageError, match="cast"):
        rows.half()["pixels"].decode()
