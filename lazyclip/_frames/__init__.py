"""Frames in memory, each distinct one once, and the packets that they are compressed to."""
