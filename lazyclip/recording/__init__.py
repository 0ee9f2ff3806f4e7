"""Live pixels, stored as video."""

from lazyclip.recording.footage import Recording
from lazyclip.recording.transform import RecordVideoTransform
from lazyclip.video import catalog
from lazyclip.video.address import RECORDING

catalog.register_kind(RECORDING, Recording)

__all__ = ["RecordVideoTransform"]
