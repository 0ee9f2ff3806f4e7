"""Live pixels, stored as video."""

from lazyclip.recording.transform import RecordVideoTransform

__all__ = ["RecordVideoTransform"]
