"""What lazyclip raises. Each error also derives from the built-in a caller would catch."""


def printable(text: str) -> str:
    """With the bytes of a name that is not UTF-8 written out, as in `caf\\udce9.mp4`."""
    return text.encode(errors="backslashreplace").decode()


class LazyClipError(Exception):
    """Base class of lazyclip's errors."""

    def __str__(self) -> str:
        return printable(super().__str__())


class VideoAccessError(LazyClipError, OSError):
    """The storage refused or failed a read or a write."""


class VideoNotFoundError(VideoAccessError, FileNotFoundError):
    """Nothing is at the path."""


class InvalidVideoError(LazyClipError, ValueError):
    """The file or dataset is not one that can be read."""


class DamagedVideoError(LazyClipError, RuntimeError):
    """A wanted frame is damaged, or depends on one that is."""


class VideoChangedError(LazyClipError, RuntimeError):
    """The file's bytes are not those that the reference was built on."""


class FrameIndexError(LazyClipError, IndexError):
    """A frame index or a time lies outside the video."""


class UsageError(LazyClipError, ValueError):
    """An argument or a reference can't be used as it is, or a limit was passed."""


class BackendError(LazyClipError, RuntimeError):
    """The decoder, device or optional package that was asked for is not available."""


class LazyClipWarning(UserWarning):
    """The frames are right, but there is something the user should know."""
