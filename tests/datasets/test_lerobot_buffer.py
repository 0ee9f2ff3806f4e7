import json

import pytest
import torch
from lerobot_samples import DATA, TOP, WRIST, shown

from lazyclip import LeRobotReplayBuffer

KEYS = {
    "observation.images.top": TOP,
    "observation.images.wrist": WRIST,
    "observation.images.top_is_pad": ("observation", "image", "top_is_pad"),
    "observation.images.wrist_is_pad": ("observation", "image", "wrist_is_pad"),
    "episode_index": "episode",
    "frame_index": "frame",
    "task": "language_instruction",
}


def as_item(step, names):
    """A step in the form of expected.json."""
    item = {}
    for name in names:
        value = step[KEYS.get(name, tuple(name.split(".")))]
        if KEYS.get(name) in (TOP, WRIST):
            assert value.dtype == torch.uint8
            item[name] = shown(value)
        elif name == "task":
            item[name] = value
        else:
            item[name] = value.item() if name.startswith("next.") else value.tolist()
    return item


@pytest.mark.parametrize("version", ["v21", "v30"])
def test_items_are_those_of_lerobots_reader(version):
    expected = json.loads((DATA / version / "expected.json").read_text())
    items = {item["index"]: item for item in expected["items"]}
    buffer = LeRobotReplayBuffer(
        DATA / version, batch_size=64, delta_timestamps=expected["delta_timestamps"]
    )

    batch = buffer[list(items)]
    for step, item in zip(batch, items.values(), strict=True):
        assert as_item(step, item) == item
    assert as_item(buffer[239], items[239]) == items[239]
    assert batch[TOP].shape[1:] == (4, 3, 96, 128)

    while items:
        for step in buffer.sample():
            if item := items.pop(int(step["index"]), None):
                assert as_item(step, item) == item
