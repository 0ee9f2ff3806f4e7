"""What lazyclip's transforms share.

Whatever TorchRL calls in them is marked `torch.compiler.disable`: it works on files, threads and
NumPy, which `torch.compile` can't trace.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.envs.transforms import Transform

from lazyclip._decode.frame_cache import CacheInfo
from lazyclip._decode.reader import Reader
from lazyclip._decode.request import Request
from lazyclip._index.index import Ints
from lazyclip._reference.rows import References
from lazyclip._runtime.versions import refuse_newer
from lazyclip._torchrl import cuda_streams, reads, torchrl_refs, torn_rows
from lazyclip._torchrl.entries import key_list, next_key, pad_key
from lazyclip.errors import UsageError
from lazyclip.ref import holds_references, output_device

# Where frames go, and their references.
Output = tuple[NestedKey, References]
Outputs = Iterable[Output]


class BufferTransform(Transform):
    """A transform of a buffer's batches. Environments are refused, unless a subclass takes them."""

    _newest_format = 1

    def __init__(self, in_keys: Any = (), out_keys: Any = None) -> None:
        in_keys = key_list(in_keys)
        out_keys = list(in_keys) if out_keys is None else key_list(out_keys)
        if len(in_keys) != len(out_keys):
            raise UsageError(f"There are {len(in_keys)} in_keys but {len(out_keys)} out_keys.")
        super().__init__(in_keys=in_keys, out_keys=out_keys)
        reads.watch()
        cuda_streams.watch()

    def __getstate__(self) -> dict[str, Any]:
        # A stored format, so subclasses add plain values and none of our classes.
        return super().__getstate__() | {"_format": self._newest_format}

    def __setstate__(self, state: dict[str, Any]) -> None:
        refuse_newer("This transform", state.get("_format", 1), self._newest_format)
        super().__setstate__(state)
        reads.watch()
        cuda_streams.watch()

    def _entry(self, data: TensorDictBase, key: NestedKey, optional: bool = False) -> Any:
        value = data.get(key, None)
        if value is None and not (optional or self.missing_tolerance):
            raise KeyError(f"{key!r} is not in the data, whose keys are {list(data.keys())}.")
        return value

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        raise UsageError(
            f"{type(self).__name__} belongs to a replay buffer, not to an environment, which gives "
            "one step at a time. Pass it as ReplayBuffer(transform=...), or call it on a rollout."
        )

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> Any:
        return self._call(tensordict_reset)


class DecodingTransform(BufferTransform):
    """Decodes the references at `in_keys`, planned together."""

    device: Any
    dtype: torch.dtype | None
    _offsets: list[Ints | None]
    _reader: Reader
    _works_row_by_row = _decodes_on_demand = True
    _decodes = True  # If false, samples keep their references.
    _if_no_references = "Check in_keys, and that nothing decoded it before."

    def cache_info(self) -> CacheInfo:
        """The hit rate and the size of the frame cache, over this process and its workers."""
        return self._reader.cache_info()

    def _outputs(self, out_key: NestedKey, rows: References, offsets: Ints | None) -> Outputs:
        return [(out_key, rows)]

    def _requests(self, wanted: list[Output]) -> list[Request]:
        """What `_read` asks of the reader."""
        return [rows.request(self.dtype) for _, rows in wanted]

    def _read(self, wanted: list[Output], device: Any) -> list[torch.Tensor]:
        """For each key, a tensor with an entry for each of its rows."""
        return self._reader.read(self._requests(wanted), device)

    def _is_wanted(self, read: reads.Read, out_key: NestedKey) -> bool:
        names = out_key, next_key(out_key)
        return read.keys is None or any(read.wants(n) or read.wants(pad_key(n)) for n in names)

    def requests(self, data: TensorDictBase) -> list[tuple[Reader, Request]]:
        """The frames that transforming `data` would decode."""
        groups = self._wanted(data, optional=False)[0].values() if self._decodes else ()
        return [(self._reader, request) for group in groups for request in self._requests(group)]

    def _decode(self, data: TensorDictBase, optional: bool = False) -> dict[NestedKey, Any]:
        """The entries to add to `data`."""
        wanted, results = self._wanted(data, optional)
        for device, group in wanted.items():
            for (name, rows), frames in zip(group, self._read(group, device), strict=True):
                results[name] = rows.shaped(frames)
        return results

    def _wanted(
        self, data: TensorDictBase, optional: bool
    ) -> tuple[dict[torch.device, list[Output]], dict[NestedKey, Any]]:
        """The references to decode onto each device, and the masks of their windows."""
        wanted: dict[torch.device, list[Output]] = {}
        masks, read = {}, reads.current()
        for key, out_key, offsets in zip(self.in_keys, self.out_keys, self._offsets, strict=True):
            value = torchrl_refs.convert(self._entry(data, key, optional))
            if value is None:
                continue
            if not holds_references(value):
                raise TypeError(
                    f"{type(self).__name__} expected a VideoClipRef at {key!r}, got "
                    f"{type(value).__name__}. {self._if_no_references}"
                )
            if read is not None and not self._is_wanted(read, out_key):
                continue
            given = References.of(value if read is None else torn_rows.whole(value, read, self))
            device = output_device(self.device, given, value)
            for name, rows in self._outputs(out_key, given, offsets):
                if offsets is not None:
                    rows, is_pad = rows.window(offsets)
                    masks[pad_key(name)] = torch.from_numpy(is_pad).to(device)
                if read is None or read.wants(name):
                    wanted.setdefault(device, []).append((name, rows))
        return wanted, masks
