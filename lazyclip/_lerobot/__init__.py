"""A LeRobot dataset's rows, as NumPy arrays."""
