"""`lazyclip lerobot-train` gives the losses that LeRobot's own command does."""

import os
import sys
from pathlib import Path

import pytest

from tests._torchrl.lerobot.lerobot_samples import TOP_NAME, edit_info

pytest.importorskip("lerobot.configs")

from lerobot.scripts import lerobot_train

POLICIES = {
    "act": "chunk_size=4 n_action_steps=4 dim_model=16 n_heads=2 dim_feedforward=16 "
    "n_encoder_layers=1 n_vae_encoder_layers=1",
    "diffusion": "horizon=8 n_action_steps=4 down_dims=[16,32] diffusion_step_embed_dim=8 "
    "spatial_softmax_num_keypoints=4 use_separate_rgb_encoder_per_camera=false",
}


def arguments(policy, root, output):
    settings = f"type={policy} device=cpu push_to_hub=false pretrained_backbone_weights=null "
    return [
        *(f"--policy.{setting}" for setting in (settings + POLICIES[policy]).split()),
        *("--dataset.repo_id=local/dataset", f"--dataset.root={root}", f"--output_dir={output}"),
        *("--dataset.episodes=[4,1,2]", "--dataset.video_backend=torchcodec"),
        *("--batch_size=2", "--steps=4", "--save_freq=2", "--num_workers=0"),
        "--trackio.enable=false",
    ]


@pytest.fixture
def losses(monkeypatch):
    found, update = [], lerobot_train.update_policy

    def watched(*args, **kwargs):
        metrics, output = update(*args, **kwargs)
        found.append(metrics.loss.val)
        return metrics, output

    monkeypatch.setattr(lerobot_train, "update_policy", watched)
    return found


@pytest.mark.parametrize("policy", POLICIES)
def test_losses_are_equal_with_spawned_workers_and_through_a_resume(
    policy, v30, tmp_path, monkeypatch, losses, command
):
    def resume(name):
        config = tmp_path / name / "checkpoints/000002/pretrained_model/train_config.json"
        return [f"--config_path={config}", "--resume=true", "--save_checkpoint=false"]

    # Diffusion Policy needs cameras of one size.
    edit_info(v30, lambda info: info["features"].pop(TOP_NAME))
    for words in (arguments(policy, v30, tmp_path / "theirs"), resume("theirs")):
        monkeypatch.setattr(sys, "argv", ["lerobot-train", *words])
        lerobot_train.main()
    expected, losses[:] = losses.copy(), []

    monkeypatch.setattr("lerobot.datasets.dataset_reader.decode_video_frames", None)
    command("lerobot-train", *arguments(policy, v30, tmp_path / "ours"))
    monkeypatch.setenv("LAZYCLIP_CACHE", str(tmp_path / "cache"))
    spawned = ["--num_workers=1", "--dataloader_multiprocessing_context=spawn"]
    assert f"lazyclip reads {v30}" in command("lerobot-train", *resume("ours"), *spawned)

    assert losses == expected and len(set(losses[:4])) == 4 and len(losses) == 6
    # Only a process that decodes with lazyclip indexes videos, and only the worker decoded.
    assert list(Path(os.environ["LAZYCLIP_CACHE"]).glob("index-*/*"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--dataset.streaming=true", "bypasses"), ("--job.target=cpu-basic", "A remote job")],
)
def test_what_would_bypass_the_reader_is_refused(
    v30, tmp_path, monkeypatch, command, flag, message
):
    for name in ("submit_to_hf", "make_train_eval_datasets"):
        monkeypatch.setattr(lerobot_train, name, pytest.fail)
    words = arguments("act", v30, tmp_path / "run")
    assert message in command("lerobot-train", *words, flag, status=1)


def test_a_trainer_that_makes_its_own_dataset_is_refused(v30, tmp_path, monkeypatch, command):
    monkeypatch.setattr(lerobot_train, "make_train_eval_datasets", lambda config: (object(), None))
    words = arguments("act", v30, tmp_path / "run")
    assert "dataset of another class" in command("lerobot-train", *words, status=1)
