"""The examples that choose frames."""

import runpy

import pytest
import torch
from PIL import Image

from tests.numbered import TESTS, numbers, write_video

EXAMPLES = TESTS.parent / "examples"


def test_classification_clips_last_two_seconds_at_any_rate(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "video_classification.py"))
    videos = [(write_video(tmp_path / f"{r}.mp4", range(4 * r), rate=r), 0) for r in (16, 24)]
    clips = example["Clips"](videos, train=True)

    for position, step in enumerate((2, 3)):
        drawn = torch.tensor([numbers(clips[position]["video"].decode()) for _ in range(6)])
        assert drawn.diff().unique().tolist() == [step]
        assert len(drawn[:, 0].unique()) > 1
    frames, labels = next(iter(clips.loader(workers=0)))
    assert frames.shape == (2, 16, 3, 32, 32) and labels.tolist() == [0, 0]


def test_classification_trains(tmp_path, capsys):
    example = runpy.run_path(str(EXAMPLES / "video_classification.py"))
    example["make_videos"](tmp_path, per_label=3)
    example["fit"](tmp_path, epochs=1, workers=0)
    assert "of 2 held-out videos right" in capsys.readouterr().out


def test_the_timeline_is_drawn(episodes, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("sys.argv", ["plot", str(episodes[0]), "--out", str(tmp_path / "out.png")])
    runpy.run_path(str(EXAMPLES / "plot_sampling_rules.py"), run_name="__main__")
    with Image.open(tmp_path / "out.png") as picture:
        assert (31, 95, 168) in {c for _, c in picture.convert("RGB").getcolors(1 << 24)}
