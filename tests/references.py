"""`VideoClipRef` for the tests of the core, which also run where tensordict is not installed.

There, a stand-in builds and reads the same fields, and offers only what those tests use.
"""

import importlib.util

import numpy as np
import pytest
import torch

from lazyclip._decode.reader import Reader
from lazyclip._reference import build
from lazyclip._reference.rows import References

HAS_TORCHRL = importlib.util.find_spec("torchrl") is not None
needs_torchrl = pytest.mark.skipif(not HAS_TORCHRL, reason="needs TorchRL")


class PlainReference:
    def __init__(self, fields):
        self.fields, self.get = fields, fields.get
        self.shape = self.batch_size = fields["frame_index"].shape

    @classmethod
    def from_file(cls, path, stream=None):
        return cls.from_files([path], stream)

    @classmethod
    def from_files(cls, paths, stream=None):
        return cls(build.whole_files(paths, None, stream, build.defaults_of(False, None, None)))

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index):
        return type(self)({name: field[index] for name, field in self.fields.items()})

    def decode(self, dtype=None, **options):
        rows = References.of(self)
        return rows.shaped(Reader(**options).read([rows.request(dtype)])[0])

    @property
    def timestamps(self):
        rows = References.of(self)
        ((source, _),) = rows.by_source(np.arange(len(rows.frames)))
        return torch.from_numpy(source.seconds(rows.frames))


if HAS_TORCHRL:
    from lazyclip import VideoClipRef
else:
    VideoClipRef = PlainReference
