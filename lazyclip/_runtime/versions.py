"""The check on the version of a stored format."""

from lazyclip.errors import UsageError


def refuse_newer(subject: str, version: int, newest: int) -> None:
    if version > newest:
        raise UsageError(
            f"{subject} was written by a newer lazyclip (format {version}). Upgrade lazyclip."
        )
