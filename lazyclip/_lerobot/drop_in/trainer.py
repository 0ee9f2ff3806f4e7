"""Runs LeRobot's trainer with some of its functions replaced."""

from __future__ import annotations

import importlib
import sys
from typing import Any
from unittest.mock import patch

import numpy as np

from lazyclip._decode.padding import Size
from lazyclip._decode.reader import Reader
from lazyclip._lerobot.drop_in import lerobot_private
from lazyclip._lerobot.drop_in.dataset import LeRobotDataset
from lazyclip.errors import UsageError

_TRAINER = "scripts.lerobot_train"


def _refuse_remote(config: Any) -> None:
    raise UsageError(
        "A remote job would run LeRobot's own reader. Leave out --job.target, or use lerobot-train."
    )


def _resizing() -> Any:
    """It needs parts of LeRobot that training at full size does not."""
    return importlib.import_module("lazyclip._lerobot.drop_in.policy_resize")


class TrainingRun:
    """One run of the trainer.

    Args:
        sizes: By camera. The size under "" is for all the others.
        keep_aspect: None to do as the policy does.
        options: For `LeRobotDataset`.
    """

    def __init__(
        self, sizes: dict[str, Size], keep_aspect: bool | None, options: dict[str, Any]
    ) -> None:
        self._asked_sizes, self._asked_aspect, self._options = sizes, keep_aspect, options
        self._make_datasets = lerobot_private.find(_TRAINER, "make_train_eval_datasets")
        self._make_processors = lerobot_private.find(_TRAINER, "make_pre_post_processors")
        self._update_policy = lerobot_private.find(_TRAINER, "update_policy")
        self._made: list[LeRobotDataset] = []
        self._keep_aspect: bool | str = False
        self._updates, self._resize_is_saved = 0, False

    def run(self) -> None:
        lerobot_private.find(_TRAINER, "submit_to_hf")
        lerobot_private.find("datasets.factory", "LeRobotDataset")
        with patch.multiple(
            f"lerobot.{_TRAINER}",
            make_train_eval_datasets=self._datasets,
            make_pre_post_processors=self._processors,
            update_policy=self._update,
            submit_to_hf=_refuse_remote,
        ):
            lerobot_private.find(_TRAINER, "main")()
        self._report()

    def _datasets(self, config: Any) -> Any:
        if config.dataset.streaming:
            raise UsageError("--dataset.streaming bypasses lazyclip's reader. Leave it out.")
        self._config, self._keep_aspect = config, bool(self._asked_aspect)
        if self._asked_sizes and config.is_reward_model_training:
            _resizing().refuse("it is a reward model")
        if self._asked_sizes and self._asked_aspect is not False:
            self._keep_aspect = _resizing().own_padding(config.policy) or self._keep_aspect
        with patch("lerobot.datasets.factory.LeRobotDataset", self._dataset):
            datasets = self._make_datasets(config)
        if not all(dataset is None or isinstance(dataset, LeRobotDataset) for dataset in datasets):
            raise lerobot_private.changed("its trainer made a dataset of another class")
        self._made = [datasets[0]]
        print(f"lazyclip reads {datasets[0].root}", file=sys.stderr)
        return datasets

    def _dataset(self, *args: Any, **kwargs: Any) -> LeRobotDataset:
        size = self._sizes if self._asked_sizes else None
        resizing: dict[str, Any] = {"size": size, "keep_aspect": self._keep_aspect}
        dataset = LeRobotDataset(*args, **kwargs, **resizing, **self._options)
        if self._made:  # The sets for training and for evaluation have one cache between them.
            dataset._reader().share_cache(self._made[0]._reader())
        self._made.append(dataset)
        return dataset

    def _sizes(self, cameras: list[str]) -> dict[str, Size]:
        sizes = dict(self._asked_sizes)
        common = sizes.pop("", None)
        return sizes if common is None else dict.fromkeys(cameras, common) | sizes

    def _processors(self, policy_cfg: Any, *args: Any, **kwargs: Any) -> Any:
        processors = self._make_processors(policy_cfg, *args, **kwargs)
        if not self._asked_sizes:
            return processors
        resizing, dataset = _resizing(), self._made[0]
        stored, sizes = {}, {}
        for camera, size in self._sizes(dataset.meta.camera_keys).items():
            key = self._config.rename_map.get(camera, camera)
            if key not in policy_cfg.input_features:
                continue
            if camera in dataset.meta.depth_keys or camera not in dataset._reader().steps.cameras:
                resizing.refuse(
                    f"{camera} is depth or not RGB, which LeRobot's steps would blend and clip",
                    "Name the colour cameras alone, as in --size CAMERA=224x224.",
                )
            sizes[key], stored[key] = size, _stored_size(dataset, camera)
        if sizes:
            steps = resizing.steps_for(stored, sizes, self._keep_aspect)
            place = resizing.add_to(processors[0], steps, sizes, self._config.resume)
            resizing.check_saving(
                processors, place, lambda at: self._make_processors(policy_cfg, at)
            )
        self._resize_is_saved = True
        return processors

    def _update(self, *args: Any, **kwargs: Any) -> Any:
        if self._asked_sizes and not self._resize_is_saved:
            raise lerobot_private.changed("its trainer made a preprocessor in another way")
        self._updates += 1
        if self._config.log_freq > 0 and self._updates % self._config.log_freq == 0:
            self._report()
        return self._update_policy(*args, **kwargs)

    def _report(self) -> None:
        info = self._made[0].cache_info() if self._made else None
        if info and info.capacity:
            print(
                f"lazyclip's frame cache: {info.hit_rate:.1%} hits so far, "
                f"{info.nbytes / 1e9:.2f} of {info.capacity / 1e9:.2f} GB used",
                file=sys.stderr,
            )


def _stored_size(dataset: LeRobotDataset, camera: str) -> Size:
    """From a frame, since the shape in info.json may be stale."""
    first = np.zeros(1, np.int64)
    request = dataset._reader().steps.request(camera, first, first)
    _, height, width = Reader().formats(request)[0].shape
    return height, width
