"""Side by side with the installed TorchRL, whose two classes ours replace."""

import pytest
import torch
import torchrl.data
import torchrl.envs.transforms
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ListStorage, ReplayBuffer, SliceSampler

from lazyclip import DecodeVideoTransform, VideoClipRef
from tests.numbered import PUBLIC, needs_torchcodec, numbers

pytestmark = needs_torchcodec

BUILDERS = {
    "path": lambda cls, p: cls(p[0]),
    "index": lambda cls, p: cls(p[1], torch.tensor([[5, 3], [3, 39]])),
    "scalar": lambda cls, p: cls(p[1], torch.tensor(7)),
    "list": lambda cls, p: cls(sources=p[1], frame_index=[1, 2], stream=0),
    "file_id": lambda cls, p: cls(tuple(p), torch.tensor([4, 9, 2]), torch.tensor([0, 1, 2])),
    "out_dtype": lambda cls, p: cls(p[0], out_dtype=torch.float32, out_device="cpu")[3:9],
    "batch_size": lambda cls, p: cls(p[0], torch.arange(4), batch_size=[4]),
    "from_file": lambda cls, p: cls.from_file(p[2]),
    "num_frames": lambda cls, p: cls.from_file(p[2], num_frames=11),
    "frame_index": lambda cls, p: cls.from_file(p[2], frame_index=torch.tensor([8, 1])),
    "bins": lambda cls, p: cls.from_file(p[0], num_bins=7, dtype=torch.bfloat16),
    "bin stacks": lambda cls, p: cls.from_file(p[0], num_bins=6, frames_per_bin=3),
    "from_files": lambda cls, p: cls.from_files([*p, p[0]]),
    "counts": lambda cls, p: cls.from_files(p, num_frames_per_file=[3, 40, 5]),
    "one count": lambda cls, p: cls.from_files(p, num_frames_per_file=6, num_bins=9),
    "times": lambda cls, p: cls.from_timestamps(p[0], torch.arange(27) * 0.05),
    "times, fps": lambda cls, p: cls.from_timestamps(p[0], torch.tensor([[0.2, 3.1]]), fps=10),
    "rebin": lambda cls, p: cls.from_files(p).reshape(4, 30).rebin(13, 2),
    "stack": lambda cls, p: torch.stack([cls(p[0])[2], cls(p[1])[3]]),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_references_give_torchrls_results(build, episodes, backend):
    paths = [str(path) for path in episodes]
    ours, theirs = (build(cls, paths) for cls in (VideoClipRef, torchrl.data.VideoClipRef))

    assert ours.batch_size == theirs.batch_size
    assert torch.equal(ours.frame_index, theirs.frame_index)
    assert ours.source == theirs.source
    if isinstance(theirs.sources, tuple):
        assert ours.sources == theirs.sources
        assert torch.equal(ours.file_id, theirs.file_id)
        assert (ours.stream, ours.out_dtype) == (theirs.stream, theirs.out_dtype)
    for frames in (ours.decode(backend=backend), ours.frames):
        torch.testing.assert_close(frames, theirs.frames, rtol=0, atol=0)
        assert frames.is_contiguous()


def test_every_binning_picks_torchrls_frames():
    for count in (1, 2, 7, 40, 101, 1000, 123_457):
        ours, theirs = (
            cls("unread.mp4", torch.arange(count))
            for cls in (VideoClipRef, torchrl.data.VideoClipRef)
        )
        for bins in (1, 2, 3, 6, 14, 40, 64, 150):
            for per_bin in (None, 1, 2, 5):
                picked = (ref.rebin(bins, per_bin).frame_index for ref in (ours, theirs))
                assert torch.equal(*picked), (count, bins, per_bin)


def test_auto_decode_gives_torchrls_frames(episodes):
    ours, theirs = (
        cls.from_file(episodes[0], auto_decode=True)
        for cls in (VideoClipRef, torchrl.data.VideoClipRef)
    )
    assert torch.equal(ours[3:6], theirs[3:6])
    assert torch.equal(ours[4], theirs[4])


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_the_transform_accepts_torchrls_references(episodes, steps, storage):
    steps["frame"] = torchrl.data.VideoClipRef.from_files(episodes, dtype=torch.float32)
    transform = DecodeVideoTransform(in_keys=["frame"], out_keys=["pixels"])
    buffer = ReplayBuffer(storage=storage(120), batch_size=16, transform=transform)
    buffer.extend(steps)

    sample = buffer.sample()

    assert sample["pixels"].dtype == torch.float32
    assert numbers(sample["pixels"]) == sample["number"].tolist()


def sample_slices(ref, transform_class, slice_len, batch_size):
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(len(ref)),
        sampler=SliceSampler(slice_len=slice_len, traj_key="episode"),
        batch_size=batch_size,
        transform=transform_class(in_keys=["frame"], out_keys=["pixels"]),
    )
    buffer.extend(TensorDict(frame=ref, episode=torch.zeros(len(ref)), batch_size=len(ref)))
    torch.manual_seed(0)
    return buffer.sample()


def test_a_change_of_import_gives_the_same_samples(tmp_path):
    from torchcodec.encoders import VideoEncoder

    path = str(tmp_path / "8x8.mp4")
    levels = 12 * torch.arange(20, dtype=torch.uint8)
    VideoEncoder(levels.view(-1, 1, 1, 1).repeat(1, 3, 8, 8), frame_rate=10).to_file(path)

    ours = sample_slices(VideoClipRef.from_file(path), DecodeVideoTransform, 4, 8)
    theirs = sample_slices(
        torchrl.data.VideoClipRef.from_file(path),
        torchrl.envs.transforms.DecodeVideoTransform,
        4,
        8,
    )

    assert ours["pixels"].shape == (8, 3, 8, 8)
    assert torch.equal(ours["pixels"], theirs["pixels"])


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public test videos")
def test_slices_of_real_footage_equal_torchcodecs_frames():
    from torchcodec.decoders import VideoDecoder

    path = PUBLIC / "nasa_13013.mp4"
    sample = sample_slices(VideoClipRef.from_file(path), DecodeVideoTransform, 8, 64)

    expected = VideoDecoder(path).get_frames_at(sample["frame"].frame_index).data
    assert torch.equal(sample["pixels"], expected)
