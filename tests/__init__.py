"""A package, so that spawned workers find it before the `tests` that some wheels install."""
