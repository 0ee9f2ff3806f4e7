"""`VideoClipRef`. Pickles and memmaps name this module, so the class must stay here."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from lazyclip._runtime.imports import require

require("tensordict")

import numpy as np
import torch
from tensordict import TensorClass, TensorDict, is_tensor_collection

from lazyclip._decode.reader import Reader
from lazyclip._io.paths import PathLike
from lazyclip._reference import build as _build
from lazyclip._reference import display as _display
from lazyclip._reference import rows as _rows
from lazyclip._reference.mend import mend_torn, resealed
from lazyclip._reference.record import Defaults, wants_auto_decode
from lazyclip._reference.rows import References
from lazyclip._sources import catalog
from lazyclip.errors import UsageError


class VideoClipRef(TensorClass["nocast"]):  # type: ignore[misc,name-defined]
    """A batch of video frames, by address: 296 bytes of plain tensors for each.

    It indexes, stacks, pickles and sits in a storage like any tensordict. Nothing is decoded
    until `decode`, or a `DecodeVideoTransform`, asks.

    Args:
        sources: A path or URL, or several.
        frame_index: Frame numbers within their files, of any shape, which becomes the batch
            size. Negative ones count from the end. By default, every frame.
        file_id: For each frame, the position of its file in `sources`. By default, the first.
        stream: The stream's index among all streams of the file. By default, the main video.
        auto_decode: Whether `ref[...]` returns frames. Tensordicts and buffers stay lazy.
        out_device: The default device of decoded frames.
        out_dtype: Their default dtype. It casts without scaling.
    """

    record: torch.Tensor
    frame_index: torch.Tensor
    episode: torch.Tensor
    guard: torch.Tensor

    def __init__(
        self,
        sources: PathLike | Sequence[PathLike] | None = None,
        frame_index: Any = None,
        file_id: Any = None,
        *,
        stream: int | None = None,
        auto_decode: bool = False,
        out_device: Any = None,
        out_dtype: torch.dtype | None = None,
        **fields: torch.Tensor,
    ) -> None:
        if sources is None and {*fields, "frame_index"} == set(_rows.FIELDS):
            fields["frame_index"] = frame_index  # tensordict is rebuilding a reference.
        elif fields:
            raise TypeError(f"VideoClipRef() got an unexpected argument {next(iter(fields))!r}.")
        else:
            names = _path_list(sources)
            defaults = _build.defaults_of(auto_decode, out_device, out_dtype)
            if frame_index is None:
                if file_id is not None:
                    raise UsageError("file_id needs a frame_index of the same shape.")
                fields = _build.whole_files(names, None, stream, defaults)
            else:
                frames = _rows.integers(frame_index, "frame_index")
                which = _rows.integers(0 if file_id is None else file_id, "file_id")
                if which.ndim and which.shape != frames.shape:
                    raise UsageError(f"file_id is {which.shape} but frame_index {frames.shape}.")
                files = _build.find(names, stream, scan=False)
                which = np.broadcast_to(which, frames.shape)
                fields = _build.chosen_frames(files, which, frames, defaults)
        if not self.ndim:
            self.batch_size = fields["frame_index"].shape
        for name in _rows.FIELDS:
            self.set(name, fields[name])

    @classmethod
    def from_file(
        cls,
        path: PathLike,
        *,
        stream: int | None = None,
        num_frames: int | None = None,
        frame_index: Any = None,
        num_bins: int | None = None,
        frames_per_bin: int | None = None,
        auto_decode: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> VideoClipRef:
        """Refer to a file's frames: all, the first `num_frames`, or those in `frame_index`.

        Either of those puts off indexing the file until it is decoded. `num_bins` and
        `frames_per_bin` apply `rebin`.
        """
        options: dict[str, Any] = {"stream": stream, "auto_decode": auto_decode}
        if frame_index is None:
            options |= {"num_bins": num_bins, "frames_per_bin": frames_per_bin}
            return cls.from_files(
                [path], num_frames_per_file=num_frames, device=device, dtype=dtype, **options
            )
        if num_bins is not None or frames_per_bin is not None:
            raise UsageError("frame_index is mutually exclusive with num_bins and frames_per_bin.")
        return cls(path, frame_index, out_device=device, out_dtype=dtype, **options)

    @classmethod
    def from_files(
        cls,
        paths: Sequence[PathLike],
        *,
        num_frames_per_file: int | Sequence[int] | None = None,
        num_bins: int | None = None,
        frames_per_bin: int | None = None,
        stream: int | None = None,
        auto_decode: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> VideoClipRef:
        """Refer to the frames of several files, end to end. Each file is one episode.

        Args:
            paths: Paths or URLs.
            num_frames_per_file: Take only so many frames from the start of each file: one count,
                or one for each. This puts off indexing a file until it is decoded.
            num_bins: Apply `rebin` to all the frames together.
            frames_per_bin: As in `rebin`.
            stream: The stream's index among all streams of a file. By default, the main video.
            auto_decode: Whether `ref[...]` returns frames.
            device: The default device of decoded frames.
            dtype: Their default dtype. It casts without scaling.
        """
        if frames_per_bin is not None and num_bins is None:
            raise UsageError("frames_per_bin requires num_bins.")
        defaults = _build.defaults_of(auto_decode, device, dtype)
        fields = _build.whole_files(_path_list(paths), num_frames_per_file, stream, defaults)
        ref = from_fields(fields, cls)
        return ref if num_bins is None else ref.rebin(num_bins, frames_per_bin)

    @classmethod
    def from_timestamps(
        cls,
        path: PathLike,
        timestamps: Any,
        *,
        stream: int | None = None,
        fps: float | None = None,
        tolerance: float | None = None,
        auto_decode: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> VideoClipRef:
        """Refer to the frames nearest to `timestamps`, in seconds since the first frame.

        Args:
            fps: Ignore the file's timestamps, and take frame i to be at `i / fps`.
            tolerance: The most seconds that a frame may lie from the time asked for. By default
                any time within the video passes, or within two frame periods of its ends.
        """
        if fps is not None and not 0 < fps < np.inf:
            raise UsageError(f"fps must be above 0, got {fps}.")
        address, video = catalog.describe(path, stream)
        shown = video.index.seconds() if fps is None else np.arange(video.length()) / float(fps)
        times = torch.as_tensor(timestamps, dtype=torch.float64).numpy(force=True)
        frames = np.asarray(_build.nearest_frames(shown, times, tolerance, video.name))
        defaults = _build.defaults_of(auto_decode, device, dtype)
        fields = _rows.build([address], np.zeros_like(frames), frames, 0, len(shown), defaults)
        return from_fields(fields, cls)

    def rebin(self, num_bins: int, frames_per_bin: int | None = None) -> VideoClipRef:
        """Split the frames into even bins, and keep each one's middle frame.

        With `frames_per_bin`, keep that many across each bin: `[num_bins, frames_per_bin]`.
        """
        flat = self.reshape(-1)
        return flat._take(_build.bin_positions(flat.shape[0], int(num_bins), frames_per_bin))

    def with_episodes(self, episode: Any) -> VideoClipRef:
        """A copy whose windows stay inside episodes, for files that hold several.

        `episode` has an id for each frame. An episode runs from the first to the last frame
        that has its id in a file, so call this before slicing or shuffling.
        """
        ids = _rows.integers(episode, "episode")
        if ids.shape not in (tuple(self.shape), (*self.shape, 1)):
            raise UsageError(f"episode needs the shape {tuple(self.shape)}, got {ids.shape}.")
        marked = self._whole_copy()
        if ids.size:
            rows = References.of(self)
            rows = rows.settled() if rows.frames.min() < 0 else rows
            bounds = _build.episode_bounds(rows, ids.reshape(-1))
            marked.episode = torch.from_numpy(bounds).view(*self.shape, 2).to(self.record.device)
        return resealed(marked)

    @torch.compiler.disable
    def window(self, offsets: Sequence[int]) -> VideoClipRef:
        """Refer to the frames at `offsets` from each frame: `[*batch, len(offsets)]`.

        Offsets count frames of the video. Past its episode, a window repeats the edge frame.
        """
        windows, _ = References.of(self).window(_rows.window_offsets(offsets))
        repeated = self._whole_copy().unsqueeze(-1).expand(*windows.shape).clone()
        frames = torch.from_numpy(windows.frames).view(windows.shape)
        repeated.frame_index = frames.to(self.record.device)
        return resealed(repeated)

    @torch.compiler.disable
    def decode(
        self,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        size: Sequence[int] | None = None,
        backend: str = "auto",
        num_threads: int | None = None,
    ) -> torch.Tensor:
        """Decode to uint8 `[*batch, 3, H, W]`, or uint16 `[*batch, 1, H, W]` for depth.

        The device is `device`, else `out_device`, else that of the reference itself.
        The other options are those of `DecodeVideoTransform`.
        """
        rows = References.of(self)
        reader = Reader(size=size, backend=backend, num_threads=num_threads)
        (frames,) = reader.read([rows.request(dtype)], output_device(device, rows, self))
        return rows.shaped(frames)

    @property
    def frames(self) -> torch.Tensor:
        """The same as `decode()`."""
        return self.decode()

    @property
    @torch.compiler.disable
    def timestamps(self) -> torch.Tensor:
        """When each frame is shown: float64 seconds since the first frame of its file."""
        rows = References.of(self)
        seconds = np.empty(len(rows.frames))
        for source, mine in rows.by_source(np.arange(len(seconds))):
            seconds[mine] = source.seconds(source.resolve(rows.frames[mine]))
        return torch.from_numpy(seconds).view(rows.shape)

    @property
    @torch.compiler.disable
    def is_last(self) -> torch.Tensor:
        """Whether each frame is the last of its episode: the `end_key` for a `SliceSampler`.

        Unlike `file_id`, which counts from 0 in each batch, it stays right as files are appended.
        """
        rows = References.of(self).settled()
        return torch.from_numpy(rows.frames + 1 == rows.stops).view(rows.shape)

    def _whole_copy(self) -> VideoClipRef:
        """A copy to assign numbers to, which a torn row would ignore."""
        copy = self.clone()
        mend_torn(copy)
        return copy

    def _files(self) -> tuple[tuple[str, ...], np.ndarray]:
        addresses, which, _ = _rows.distinct(self.record)
        names, places = _rows.numbered([catalog.whereabouts(address) for address in addresses])
        return tuple(names), places[which]

    @property
    def sources(self) -> tuple[str, ...]:
        """The absolute paths that this batch uses, in order of first use."""
        return self._files()[0]

    @property
    def file_id(self) -> torch.Tensor:
        """For each frame, the position of its file in `sources`. It is no id of an episode."""
        return torch.from_numpy(self._files()[1]).view(self.shape).to(self.record.device)

    @property
    def source(self) -> str | list[str]:
        """The path if there is only one, else a flat list with each frame's path."""
        names, ids = self._files()
        return names[0] if len(names) == 1 else [names[i] for i in ids.tolist()]

    def _first_record(self) -> torch.Tensor:
        return self.record[(0,) * self.ndim] if self.shape.numel() else self.record

    def _defaults(self) -> Defaults:
        return _rows.distinct(self._first_record())[2]

    @property
    def stream(self) -> int | None:
        """The `stream` that the first frame was given."""
        return next((a.stream for a in _rows.distinct(self._first_record())[0]), None)

    @property
    def auto_decode(self) -> bool:
        return self._defaults().auto_decode

    @property
    def out_device(self) -> torch.device | None:
        return self._defaults().device

    @property
    def out_dtype(self) -> torch.dtype | None:
        return self._defaults().dtype

    def __repr__(self) -> str:
        return _display.text(self)

    def _repr_html_(self) -> str:
        return _display.html(self)

    def __len__(self) -> int:
        # tensordict answers 0, so torch.as_tensor would take frames for empty lists of numbers.
        return self.shape[0] if self.ndim else self.__array__()

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "A VideoClipRef holds the addresses of frames, not their pixels: it is no array, and "
            "a single frame's has no length. Call decode() for the frames."
        )

    __dlpack__ = __dlpack_device__ = __array__

    def _take(self, index: Any) -> VideoClipRef:
        """Index without decoding, whatever `auto_decode` is."""
        parts = index if isinstance(index, tuple) else (index,)
        drawn = 0 < len(parts) == self.ndim and all(_plain(p) and p.ndim for p in parts)
        ordinary = type(self) is VideoClipRef and not torch.compiler.is_compiling()
        if drawn and ordinary and self.is_contiguous():
            fields = {name: self.get(name) for name in _rows.FIELDS}
            if _plain(fields["guard"]) and not any(self.names):
                # Torch would copy the records on its OpenMP threads, which then spin for
                # milliseconds on the cores that are about to decode.
                rows = tuple(part.numpy() for part in parts)
                taken = {name: torch.from_numpy(f.numpy()[rows]) for name, f in fields.items()}
                return from_fields(taken, device=self.device)
        return self.__getitems__(index)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.get(index)
        taken = self._take(index)
        # A tensordict indexes its leaves through this same method, and must get references.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.partition(".")[0] in ("tensordict", "torchrl") or not self.shape.numel():
            return taken
        return taken.decode() if wants_auto_decode(self._first_record()) else taken


torch.serialization.add_safe_globals([VideoClipRef])


def _plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.int64 and value.is_cpu


def _path_list(sources: Any) -> list[PathLike]:
    names = [sources] if isinstance(sources, PathLike) else [] if sources is None else list(sources)
    if not names:
        raise UsageError("A reference needs at least one path. Check the folder or the pattern.")
    return names


def from_fields(
    fields: dict[str, torch.Tensor], cls: Any = VideoClipRef, device: Any = None
) -> VideoClipRef:
    """Wrap what `_rows.build` returns."""
    return cls.from_tensordict(TensorDict(fields, fields["frame_index"].shape, device))


def output_device(asked: Any, rows: References, ref: Any) -> torch.device:
    choices = (asked, rows.defaults.device, ref.device, "cpu")
    return torch.device(next(choice for choice in choices if choice is not None))


def holds_references(value: Any) -> bool:
    """True also for a plain TensorDict, which is what `load_state_dict` leaves of a reference."""
    return is_tensor_collection(value) and set(_rows.FIELDS) <= set(value.keys())
