"""Reads episodes in other formats than LeRobot's. A format is a module in `formats.FORMATS`."""
