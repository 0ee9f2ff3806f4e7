"""Turns arrays into packets in segment files, and back into observations."""
