"""From addresses to frames. Internal, and free of torchrl and tensordict.

addresses -> catalog (index) -> plan -> fetch bytes -> decode packets -> batch
"""
