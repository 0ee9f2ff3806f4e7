"""Finds out how a camera's floats were made of video's 256 levels, if they were."""

from __future__ import annotations

import math

import numpy as np
import torch

from lazyclip._lerobot.saved_frames import FLOAT_FORMS
from lazyclip._torchrl.lerobot.restore import float_table
from lazyclip._writing import pixels


class FloatFrames:
    """Attributes:
    forms: Those that give every value seen so far.
    example: A value that the last of them did not give.
    """

    def __init__(self, dtype: str) -> None:
        self.forms, self.example = list(FLOAT_FORMS), math.nan
        self.lowest, self.highest = math.inf, -math.inf
        wide = torch.float64 if dtype == "float64" else torch.float32
        self._tables = {
            f: float_table(f, getattr(torch, dtype)).to(wide).numpy() for f in self.forms
        }

    def observe(self, block: np.ndarray) -> None:
        # NumPy's, unlike Python's, keep a NaN.
        self.lowest = float(np.minimum(self.lowest, block.min()))
        self.highest = float(np.maximum(self.highest, block.max()))
        for form in list(self.forms):
            misses = (
                self._tables[form][pixels.levels_of(block, 255 if "255" in form else 1)] != block
            )
            if misses.any():
                self.forms.remove(form)
                self.example = float(block[misses][0])
