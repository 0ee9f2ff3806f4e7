"""`lazyclip lerobot-train` gives the losses that LeRobot's own command does."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lazyclip
from tests._torchrl.lerobot.lerobot_samples import TOP_NAME, add_feature, cell, edit_info
from tests.numbered import run_python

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


PLAIN_LEROBOT = """
import sys, torch
sys.modules["lazyclip"] = None
from lerobot.configs import PreTrainedConfig
from lerobot.datasets import LeRobotDataset
from lerobot.policies import get_policy_class, make_pre_post_processors

root, *folders = sys.argv[1:]
item = LeRobotDataset("local/dataset", root, video_backend="torchcodec")[70]
observation = {key: value for key, value in item.items() if key.startswith("observation")}
for folder in folders:
    config = PreTrainedConfig.from_pretrained(folder)
    batch = make_pre_post_processors(config, folder)[0](dict(observation))
    torch.save({key: batch[key] for key in config.image_features}, folder + "/seen.pt")
    policy = get_policy_class(config.type).from_pretrained(folder)
    assert policy.select_action({key: batch[key] for key in observation}).shape == (1, 2)
"""


def test_a_saved_policy_sees_at_full_size_what_training_saw(v30, tmp_path, monkeypatch, command):
    """The cameras are 96x128 and 64x64."""
    runs = {
        tmp_path / "a": ("act", []),
        tmp_path / "b": ("diffusion", []),
        tmp_path / "c": ("act", ["--keep-aspect"]),
        tmp_path / "d": ("diffusion", ["--keep-aspect", f"--cache-dir={tmp_path / 'frames'}"]),
    }
    trained, update = {}, lerobot_train.update_policy

    def watched(metrics, policy, batch, *args, **kwargs):
        trained[output] = batch
        return update(metrics, policy, batch, *args, **kwargs)

    monkeypatch.setattr(lerobot_train, "update_policy", watched)
    monkeypatch.setattr(lerobot_train.EpisodeAwareSampler, "__iter__", lambda _: iter([33] * 99))
    for output, (policy, flags) in runs.items():
        words = [*arguments(policy, v30, output), "--steps=2", "--size", "40x48", *flags]
        printed = command("lerobot-train", *words, "--cache-bytes=1e7")
        assert "frame cache" in printed and " 0.0% hits" not in printed

    folders = [output / "checkpoints/000002/pretrained_model" for output in runs]
    run_python(PLAIN_LEROBOT, v30, *folders)
    for output, folder in zip(runs, folders, strict=True):
        assert trained[output]["index"].tolist() == [70, 70]
        for camera, deployed in torch.load(folder / "seen.pt").items():
            seen = trained[output][camera].view(2, -1, 3, 40, 48)[:1, -1]
            # Training rounds to whole levels, twice. ImageNet's deviations are about 0.225.
            torch.testing.assert_close(deployed, seen, rtol=0, atol=1.5 / 255 / 0.224)

    resume = [f"--config_path={folders[2]}/train_config.json", "--resume=true", "--steps=3"]
    assert "another size" in command("lerobot-train", *resume, "--size=40x48", status=1)
    command("lerobot-train", *resume, "--size=40x48", "--keep-aspect")
    last = tmp_path / "c/checkpoints/000003/pretrained_model"
    assert len({(one / "policy_preprocessor.json").read_text() for one in (last, folders[2])}) == 1


@pytest.mark.parametrize("keep_aspect", [True, "top_left"])
def test_padding_is_that_of_pi0_and_smolvla(v30, keep_aspect):
    from lerobot.policies.common import vla_utils
    from lerobot.policies.pi0.configuration_pi0 import PI0Config
    from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig

    from lazyclip._lerobot.drop_in import policy_resize

    full = lazyclip.LeRobotDataset("local/dataset", v30)[70][TOP_NAME][None]
    if keep_aspect is True:
        config, theirs = PI0Config(), vla_utils.resize_with_pad_torch(full + 0.01, 64, 64)
    else:
        config = SmolVLAConfig()
        theirs = vla_utils.resize_with_pad(full + 0.01, 64, 64, pad_value=0)
    assert policy_resize.own_padding(config) == keep_aspect

    dataset = lazyclip.LeRobotDataset("local/dataset", v30, size=(64, 64), keep_aspect=keep_aspect)
    ours, batch = dataset[70][TOP_NAME][None], {TOP_NAME: full}
    assert not ours[theirs == 0].any() and (ours - theirs).abs().mean() < 0.02
    for step in policy_resize.steps_for({TOP_NAME: (96, 128)}, {TOP_NAME: (64, 64)}, keep_aspect):
        batch = step.observation(batch)
    torch.testing.assert_close(batch[TOP_NAME], ours, rtol=0, atol=1.5 / 255)


def test_a_resize_that_the_policy_cannot_carry_is_refused(v30, tmp_path, monkeypatch, command):
    make = lerobot_train.make_pre_post_processors
    monkeypatch.setattr(lerobot_train, "update_policy", pytest.fail)
    words = [*arguments("act", v30, tmp_path / "run"), "--size=32x32"]
    with monkeypatch.context() as patch:  # As a policy does that makes its processors anew.
        patch.setattr(lerobot_train, "make_pre_post_processors", lambda cfg, *_, **__: make(cfg))
        assert "drops the resize" in command("lerobot-train", *words, status=1)

    depth = cell(np.full((16, 16), 1500, np.uint16))
    add_feature(v30, "observation.images.z", "image", lambda _: depth)
    feature = {"shape": [16, 16, 1], "names": ["height", "width", "channels"]}
    feature["info"] = {"is_depth_map": True, "depth_unit": "mm"}
    edit_info(v30, lambda info: info["features"]["observation.images.z"].update(feature))
    assert "observation.images.z is depth" in command("lerobot-train", *words, status=1)
