"""Live pixels, stored as video."""

__all__: list[str] = []
