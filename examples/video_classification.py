"""Train a small 3D network on random 2-second clips from labelled videos.

    python examples/video_classification.py [FOLDER]

FOLDER has a subfolder of videos for each label. Without one, the script makes videos of a square
that rises or falls, which no single frame can tell apart.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lazyclip import AugmentClipTransform, VideoClipRef
from lazyclip.sampling import to_model_input

CLIP_SECONDS, CLIP_LEN = 2.0, 16
SIZE, CROP = (36, 48), 32
SUFFIXES = (".avi", ".mkv", ".mov", ".mp4", ".webm")

Labelled = list[tuple[Path, int]]


class Clips(Dataset):
    """One clip per video, as a reference: at a random time for training, else in the middle."""

    def __init__(self, videos: Labelled, train: bool) -> None:
        self.videos, self.train = videos, train
        self.augment = AugmentClipTransform(in_keys=["video"], crop=CROP, flip=0.5, train=train)

    def __len__(self) -> int:
        return len(self.videos)

    def __getitem__(self, position: int) -> TensorDict:
        path, label = self.videos[position]
        # Choosing by time gives the same speed of motion at any frame rate.
        end = VideoClipRef.from_file(path, frame_index=-1).timestamps.item()
        start = max(0, end - CLIP_SECONDS) * (torch.rand(()).item() if self.train else 0.5)
        times = np.linspace(start, start + CLIP_SECONDS, CLIP_LEN, endpoint=False).clip(max=end)
        return TensorDict(video=VideoClipRef.from_timestamps(path, times), label=label)

    def collate(self, clips: list[TensorDict]) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs in a worker. Frames stay uint8 until they reach the model's device."""
        batch = torch.stack(clips)
        batch["video"] = batch["video"].decode(size=SIZE)
        return self.augment(batch)["video"], batch["label"]

    def loader(self, workers: int) -> DataLoader:
        return DataLoader(
            self,
            batch_size=8,
            shuffle=self.train,
            collate_fn=self.collate,
            num_workers=workers,
            persistent_workers=workers > 0,
        )


def make_videos(folder: Path, per_label: int = 20) -> None:
    rng = np.random.default_rng(0)
    for label, direction in (("falling", 1), ("rising", -1)):
        (folder / label).mkdir()
        for number in range(per_label):
            fps = int(rng.choice([24, 30, 60]))
            scene = np.full((72, 96, 3), rng.integers(0, 80, 3), np.uint8)
            left, top, speed = rng.integers(24, 52), rng.integers(72), rng.uniform(25, 45)
            scene[:20, left : left + 20] = rng.integers(170, 256, 3)
            with av.open(str(folder / label / f"{number}.mp4"), "w") as container:
                stream = container.add_stream("libx264", rate=fps, options={"g": "30"})
                stream.height, stream.width = scene.shape[:2]
                for frame in range(4 * fps):
                    pixels = np.roll(scene, top + round(direction * speed * frame / fps), axis=0)
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                container.mux(stream.encode())


def fit(folder: Path, epochs: int, workers: int) -> None:
    paths = sorted(path for path in folder.glob("*/*") if path.suffix.lower() in SUFFIXES)
    labels = sorted({path.parent.name for path in paths})
    if len(labels) < 2:
        raise SystemExit(f"{folder} needs a subfolder of videos for each of two or more labels.")
    videos = [(path, labels.index(path.parent.name)) for path in paths]
    training = Clips([v for at, v in enumerate(videos) if at % 4], train=True).loader(workers)
    held_out = Clips(videos[::4], train=False).loader(workers)

    model = nn.Sequential(
        *(nn.Conv3d(3, 8, 3, stride=(1, 2, 2)), nn.GroupNorm(1, 8), nn.ReLU()),
        *(nn.Conv3d(8, 16, 3, stride=2), nn.GroupNorm(1, 16), nn.ReLU()),
        *(nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(16, len(labels))),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def predict(frames: torch.Tensor) -> torch.Tensor:
        return model(to_model_input(frames, mean=0.45, std=0.225))  # (N, C, T, H, W)

    for epoch in range(1, epochs + 1):
        for frames, label in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(predict(frames), label).backward()
            optimizer.step()
        with torch.no_grad():
            right = torch.cat([predict(frames).argmax(1) == label for frames, label in held_out])
        print(f"epoch {epoch}: {right.sum()} of {len(right)} held-out videos right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if args.folder is None:
            make_videos(Path(scratch))
        fit(args.folder or Path(scratch), args.epochs, args.workers)


if __name__ == "__main__":
    main()
