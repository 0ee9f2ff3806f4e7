"""Which GPU "cuda" means, and which streams its NVDEC takes."""

from __future__ import annotations

import threading
import weakref

import torch

from lazyclip._codec import torchcodec
from lazyclip._codec.base import Codec, CodecError
from lazyclip._codec.pyav import PyAVDecoder
from lazyclip._index.index import KEY
from lazyclip._runtime.process import per_process, warn_once
from lazyclip._sources.frame_source import Video
from lazyclip.errors import BackendError

# Not VP8: torchcodec gives its hidden frames' timestamps to other frames.
_NVDEC_CODECS = ("h264", "hevc", "av1", "vp9")
_NVDEC_FORMATS = ("yuv420p", "yuvj420p", "yuv420p10le")
# Of FFmpeg's AVColorSpace. The others, and untagged video, are converted as BT.601.
_MATRICES = {1: "BT.709", 4: "FCC", 7: "SMPTE 240M", 9: "BT.2020", 10: "BT.2020"}

_main_gpu = per_process(lambda: [0])
# Why NVDEC can't take something, or nothing. A file's own faults are kept apart from what a GPU
# can do with a coding, so that one odd file does not decide for others.
_file_verdicts = per_process(weakref.WeakKeyDictionary[Video, str])
_coding_verdicts = per_process(dict[tuple[Codec, torch.device], str])


class CallersGpu:
    """Resolves "cuda" to the current device of the thread that samples.

    That is 0 in any new thread, such as a buffer's prefetch threads. But a buffer draws its first
    batch on the caller's thread, so those threads take the device that was seen then.
    """

    def __init__(self) -> None:
        self._seen: int | None = None

    def resolve(self, device: torch.device) -> torch.device:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            raise BackendError(
                f'device="{device}" was asked for, but torch sees {count or "no"} CUDA GPU(s). '
                'Pass device="cpu", or check the driver and that torch is a CUDA build.'
            )
        if device.index is not None:
            return device
        current = torch.cuda.current_device()
        if threading.current_thread() is threading.main_thread():
            self._seen = _main_gpu()[0] = current
        elif current or self._seen is None:
            self._seen = current or _main_gpu()[0]
        return torch.device("cuda", self._seen)


def _tags_are_in_bitstream(video: Video) -> bool:
    """NVDEC's colour conversion does not see tags that only the container has."""
    index, codec = video.index, video.index.codec
    if not index.contiguous or (codec.color_space == 2 and codec.color_range != 2):
        return True
    first = index.entry_packets[0]
    data = video.source.read(int(index.offsets[first]), int(index.sizes[first]))
    packet, tags = (memoryview(data + bytes(64))[: len(data)], 0, KEY, None), []
    for each in (codec, codec._replace(color_space=2, color_range=0)):
        frames = [frame for _, frame in PyAVDecoder(each).decode([packet])]
        tags.append([(_MATRICES.get(f.colorspace), f.color_range == 2) for f in frames])
    return tags[0] == tags[1]


def _probe(video: Video, device: torch.device | str) -> str:
    """torchcodec falls back to the CPU by itself, and only its VideoDecoder admits to that."""
    with video.source.open() as file:
        options = {"stream_index": video.index.stream, "seek_mode": "approximate"}
        status = torchcodec.library().VideoDecoder(file, device=device, **options).cpu_fallback
    return f"torchcodec reports {status}" if status else ""


def _fault_of_file(video: Video, probe: bool) -> str:
    try:
        if not _tags_are_in_bitstream(video):
            return "NVDEC would miss the colour tags of its container"
        return _probe(video, "cpu") if probe else ""
    except (RuntimeError, ValueError, CodecError):
        return "torchcodec can't open it"


def _obstacle(video: Video, device: torch.device) -> str:
    index, codec = video.index, video.index.codec
    if torchcodec.obstacle():
        return torchcodec.obstacle()
    if codec.name not in _NVDEC_CODECS or codec.pixel_format not in _NVDEC_FORMATS:
        return f"NVDEC does not take {codec.name} in {codec.pixel_format}"
    if index.picture.channels == 1:
        return "NVDEC's colour conversion would not keep its samples exact"
    if not index.reusable:
        return "its coding parameters change midway, or it is irregular"
    if type(video) is not Video:
        return "it is a segment of a recording, which may still grow"
    if video not in _file_verdicts():
        _file_verdicts()[video] = _fault_of_file(
            video, probe=(codec, device) not in _coding_verdicts()
        )
    if not _file_verdicts()[video] and (codec, device) not in _coding_verdicts():
        try:
            with torch.cuda.device(device):
                _coding_verdicts()[codec, device] = _probe(video, device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # It opens on the CPU, so this is no verdict: memory may be short.
            return "NVDEC could not open it just now"
    return _file_verdicts()[video] or _coding_verdicts()[codec, device]


def nvdec_takes(video: Video, device: torch.device) -> bool:
    """Warns once for each reason that it does not."""
    obstacle = _obstacle(video, device)
    if obstacle:
        warn_once(
            obstacle,
            f"{video.name} is decoded on the CPU and copied to {device}, because {obstacle}. "
            'Pass backend="pyav" to choose that and silence this warning.',
        )
    return not obstacle
