"""Epochs over a buffer of references, through a pool of decoded frames."""
