"""Wrote rlds/, with tensorflow-datasets 4.9.10. Step t of episode e has the number 100 * e + t."""

import os
import tempfile
from pathlib import Path
from shutil import copytree

os.environ["NO_GCE_CHECK"] = "true"

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

SIZE = (16, 24)
RAMP = np.arange(16 * 24).reshape(*SIZE, 1)


def step(episode, time, length):
    n = 100 * episode + time
    pixels = ((RAMP + n) * [1, 2, 3]).astype(np.uint8)
    return {
        "observation": {
            "image": pixels,
            "raw": pixels,
            "depth": (37 * RAMP + n).astype(np.uint16),
            "range": (RAMP / 8 + n).astype(np.float32),
            "state": n + np.arange(3) / 4,
            "pose": n + np.eye(2) / 10,
            "serial": np.uint64(2**63 + n),
        },
        "action": {"world_vector": np.float32([n, -n]), "gripper": bool(n % 2)},
        "language_instruction": f"wipe {episode} é",
        "skill": n % 2,
        "boxes": np.ones((time, 4), np.float32),
        "reward": n / 4 * (time < length),
        "is_first": time == 0,
        "is_last": time == length,
        "is_terminal": time == length and episode == 0,
    }


class Made(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        kinds = tfds.features
        observation = {
            "image": kinds.Image(shape=(*SIZE, 3)),
            "raw": kinds.Tensor(shape=(*SIZE, 3), dtype=np.uint8, encoding="bytes"),
            "depth": kinds.Image(shape=(*SIZE, 1), dtype=np.uint16),
            "range": kinds.Image(shape=(*SIZE, 1), dtype=np.float32),
            "state": kinds.Tensor(shape=(3,), dtype=np.float64),
            "pose": kinds.Tensor(shape=(2, 2), dtype=np.float64, encoding="zlib"),
            "serial": np.uint64,
        }
        action = {"world_vector": kinds.Tensor(shape=(2,), dtype=np.float32), "gripper": np.bool_}
        steps = {"observation": observation, "action": action, "reward": np.float32}
        steps |= {"language_instruction": kinds.Text(), "skill": kinds.ClassLabel(num_classes=2)}
        steps["boxes"] = kinds.Tensor(shape=(None, 4), dtype=np.float32, encoding="bytes")
        steps |= dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
        features = kinds.FeaturesDict({"steps": kinds.Dataset(steps), "run": np.int64})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, _):
        return {"train": self._generate_examples([0, 1]), "val": self._generate_examples([2])}

    def _generate_examples(self, episodes):
        for e in episodes:
            length = (5, 3, 4)[e]
            yield e, {"steps": [step(e, t, length) for t in range(length + 1)], "run": e}


if __name__ == "__main__":
    gcs_utils._is_gcs_disabled = True  # Or it would look for the dataset online.
    with tempfile.TemporaryDirectory() as folder:
        Made(data_dir=folder).download_and_prepare()
        copytree(Path(folder, "made"), Path(__file__).with_name("rlds"))
