"""A local file that is read by its sample tables, so that no checksum vouches for its bytes."""

from __future__ import annotations

from typing import BinaryIO

from lazyclip._index.mp4 import NeedsFullScan
from lazyclip._io.source import ByteSource, Stamp


class UnscannedFile(ByteSource):
    """It has no `path`, so every read passes through here, and every packet is inspected.

    It asks for a scan once the file has been written to. It also does once reads add up to the
    file's size: a scan then costs no more than they did, and makes later reads quicker.
    """

    def __init__(self, file: ByteSource, stamp: Stamp, fingerprint: bytes) -> None:
        self.name, self.file, self.fingerprint = file.name, file, fingerprint
        self.first_stamp, self._allowance = stamp, stamp.size

    def stamp(self) -> Stamp:
        return self.file.stamp()

    def read_into(self, start: int, buffer: memoryview) -> int:
        count = self.file.read_into(start, buffer)
        self._allowance -= count
        if self._allowance < 0 or self.file.stamp() != self.first_stamp:
            raise NeedsFullScan
        return count

    def open(self) -> BinaryIO:
        return self.file.open()
