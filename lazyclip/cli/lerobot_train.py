"""Run LeRobot's trainer, with lazyclip reading the dataset. It takes lerobot-train's arguments."""

from __future__ import annotations

import argparse
import importlib
import sys
from typing import Any
from unittest.mock import patch

from lazyclip.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prefix_chars = "\0"  # Every option is LeRobot's, even --help.
    parser.add_argument("words", nargs="*", metavar="ARGS")


def _refuse_remote(config: Any) -> None:
    raise UsageError(
        "A remote job would run LeRobot's own reader. Leave out --job.target, or use lerobot-train."
    )


def run(arguments: argparse.Namespace) -> int:
    from lazyclip._lerobot.drop_in import lerobot_private
    from lazyclip._lerobot.drop_in.dataset import LeRobotDataset

    make_datasets = lerobot_private.find("scripts.lerobot_train", "make_train_eval_datasets")
    lerobot_private.find("scripts.lerobot_train", "submit_to_hf")
    lerobot_private.find("datasets.factory", "LeRobotDataset")
    trainer = importlib.import_module("lerobot.scripts.lerobot_train")

    def make_ours(config: Any) -> Any:
        if config.dataset.streaming:
            raise UsageError("--dataset.streaming bypasses lazyclip's reader. Leave it out.")
        with patch("lerobot.datasets.factory.LeRobotDataset", LeRobotDataset):
            datasets = make_datasets(config)
        if not all(dataset is None or isinstance(dataset, LeRobotDataset) for dataset in datasets):
            raise lerobot_private.changed("its trainer made a dataset of another class")
        print(f"lazyclip reads {datasets[0].root}", file=sys.stderr)
        return datasets

    with (
        patch.multiple(trainer, make_train_eval_datasets=make_ours, submit_to_hf=_refuse_remote),
        patch.object(sys, "argv", [sys.argv[0], *arguments.words]),
    ):
        lerobot_private.find("scripts.lerobot_train", "main")()
    return 0
