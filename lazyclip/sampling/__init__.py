"""Rules that choose frames."""

__all__: list[str] = []
