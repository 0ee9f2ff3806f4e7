"""A dataset's rows as NumPy arrays, with no tensordict."""

import json

import numpy as np
import pytest

from lazyclip._decode.padding import read_padded
from lazyclip._decode.reader import Reader
from lazyclip._lerobot.metadata import LeRobotMetadata
from lazyclip._lerobot.mixture import Mixture
from lazyclip._lerobot.selection import Selection
from tests._torchrl.lerobot.lerobot_samples import DATA, TOP, TOP_NAME, WRIST_NAME, rows_of, shown


def selection_of(version, **choices):
    return Selection(LeRobotMetadata(DATA / version), None, shared=True, **choices)


@pytest.mark.parametrize("version", ["v21", "v30"])
def test_each_step_has_its_numbers_and_its_frame(version):
    selection = selection_of(version, episodes=[3, 1])
    steps = selection.runs.locate(np.arange(selection.runs.total))
    (frames,) = Reader().read([selection.steps.request(TOP_NAME, *steps)])
    tasks = json.loads((DATA / version / "expected.json").read_text())["tasks"]

    assert shown(frames) == selection.rows(*steps)["observation", "state"][:, 0].tolist()
    assert shown(frames) == rows_of(3, 1)
    assert set(selection.labels(*steps)["language_instruction",]) == {tasks[1]}


def test_a_mixture_marks_the_camera_that_a_dataset_lacks():
    selections = [selection_of("v21", cameras=[WRIST_NAME]), selection_of("v30")]
    rows = Mixture(selections, several=True).rows(np.array([245, 7]))
    assert rows[(*TOP[:2], "top_is_missing")].tolist() == [False, True]
    assert rows[TOP]["frame_index"].tolist() == [5, 0]
    assert rows["observation", "state"][:, 0].tolist() == [5, 7]


def test_frames_that_keep_their_aspect_are_centred_on_zeros():
    request = selection_of("v30").steps.request(TOP_NAME, np.array([0, 1]), np.array([5, 2]))
    request = request._replace(among=np.array([True, False, True]))
    (frames,) = read_padded(Reader(size=(64, 64)), [request], keep_aspect=True)
    assert shown(frames[[0, 2], :, 8:56]) == [5, 39]
    assert not (frames[1].any() or frames[:, :, :8].any() or frames[:, :, 56:].any())
