"""Uses an installed lazyclip: `FrameArray` and, given a dataset's folder, `lazyclip.lerobot`."""

import importlib.util
import pickle
import sys

import numpy as np

import lazyclip

raw = np.zeros((100, 4, 84, 84), np.uint8)
for step in range(100):
    raw[step, :, step % 80, :4] = step
frames = lazyclip.FrameArray(raw.shape, raw.dtype)
frames[:] = raw
assert np.array_equal(pickle.loads(pickle.dumps(frames))[[7, 99]], raw[[7, 99]])
assert len(pickle.dumps(frames)) < raw.nbytes / 10

if len(sys.argv) > 1:
    from lazyclip.lerobot import LeRobotDataset

    item = LeRobotDataset("local/v30", sys.argv[1])[3]
    assert int(item["frame_index"]) == 3 and item["observation.images.top"].shape[0] == 3
elif importlib.util.find_spec("av") is None:
    try:
        lazyclip.load_video  # noqa: B018
    except ImportError as error:
        assert "core[video]" in str(error)
    else:
        raise AssertionError("load_video was imported without PyAV")
print(f"lazyclip {lazyclip.__version__} works on Python {sys.version.split()[0]}")
