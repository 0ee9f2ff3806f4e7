"""Data-parallel training: ranks take disjoint episodes, and resume with the same samples.

    torchrun --nproc-per-node 2 examples/data_parallel.py RUN_FOLDER [VIDEO ...]

Each video, a path or a URL, is one episode. Without any, a few are generated. The model learns to
predict the next frame. Run the command again with more --steps, and it goes on from its checkpoint.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import av
import numpy as np
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch.nn.parallel import DistributedDataParallel
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

from lazyclip import DecodeVideoTransform, VideoClipRef
from lazyclip.distributed import episodes_for_rank

SLICES, SLICE_LEN = 4, 4


def generate(path: Path, frames: int) -> None:
    """A bar that drifts to the right."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=30, width=64, height=48)
        for step in range(frames):
            pixels = np.zeros((48, 64, 3), np.uint8)
            pixels[:, step : step + 8] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def make_buffer(videos: list[str]) -> TensorDictReplayBuffer:
    """A buffer over this rank's episodes."""
    frames = VideoClipRef.from_files(videos)
    steps = TensorDict(pixels=frames, episode=frames.file_id, step=frames.frame_index)
    steps.batch_size = frames.shape
    mine = episodes_for_rank(steps["episode"].bincount())
    steps = steps[torch.isin(steps["episode"], torch.tensor(mine))]
    print(f"Rank {dist.get_rank()} has episodes {mine}: {len(steps)} steps.")
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(len(steps)),
        sampler=SliceSampler(slice_len=SLICE_LEN, traj_key="episode"),
        transform=DecodeVideoTransform(in_keys=["pixels"], size=(48, 64), dtype=torch.float32),
        batch_size=SLICES * SLICE_LEN,
        # A generator of its own is saved with the buffer, and nothing else draws from it.
        generator=torch.Generator().manual_seed(dist.get_rank()),
    )
    buffer.extend(steps)
    return buffer


def save(folder: Path, step: int, parts: dict) -> None:
    """A checkpoint counts only once every rank has written its file."""
    state = {name: part.state_dict() for name, part in parts.items()}
    torch.save(state, folder / f"step-{step}-rank-{dist.get_rank()}.pt")
    dist.barrier()
    if dist.get_rank() == 0:
        draft = folder / "latest.tmp"
        draft.write_text(json.dumps({"step": step, "world_size": dist.get_world_size()}))
        draft.replace(folder / "latest.json")


def restore(folder: Path, parts: dict) -> int:
    """Returns the count of steps done."""
    if not (folder / "latest.json").exists():
        return 0
    latest = json.loads((folder / "latest.json").read_text())
    if latest["world_size"] != dist.get_world_size():
        raise SystemExit(f"{folder} was trained on {latest['world_size']} ranks. Use as many.")
    state = torch.load(folder / f"step-{latest['step']}-rank-{dist.get_rank()}.pt")
    for name, part in parts.items():
        part.load_state_dict(state[name])
    return latest["step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for checkpoints and logs")
    parser.add_argument("videos", nargs="*")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=10)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    args.folder.mkdir(parents=True, exist_ok=True)
    videos = args.videos or [str(args.folder / f"episode-{k}.mp4") for k in range(6)]
    if rank == 0:
        for number, path in enumerate(videos):
            if not args.videos and not Path(path).exists():
                generate(Path(path), 24 + 6 * number)
        VideoClipRef.from_files(videos)  # The other ranks then find the indexes in the cache.
    dist.barrier()

    buffer = make_buffer(videos)
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Conv2d(3, 3, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts = {"buffer": buffer, "model": model, "optimizer": optimizer}

    with open(args.folder / f"rank-{rank}.jsonl", "a", buffering=1) as log:
        for step in range(restore(args.folder, parts) + 1, args.steps + 1):
            batch = buffer.sample().reshape(SLICES, SLICE_LEN)
            pixels = batch["pixels"] / 255
            now, then = pixels[:, :-1].flatten(0, 1), pixels[:, 1:].flatten(0, 1)
            loss = torch.nn.functional.mse_loss(model(now), then)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            slices = torch.stack([batch["episode"][:, 0], batch["step"][:, 0]], 1).tolist()
            print(json.dumps({"step": step, "slices": slices, "loss": loss.item()}), file=log)
            if step % args.save_every == 0:
                save(args.folder, step, parts)
                print(f"Rank {rank} saved step {step}, with loss {loss.item():.4f}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
