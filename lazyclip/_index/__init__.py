"""From a file's bytes to an immutable index of its frames."""
