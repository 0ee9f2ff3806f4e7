"""Decides how each camera of a buffer is stored, and what gives it back its form."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lazyclip._lerobot.depth import details, is_depth
from lazyclip._lerobot.saved_frames import SavedFrames
from lazyclip._observations import pictures
from lazyclip._torchrl.saving.origins import LoadedDataset
from lazyclip._torchrl.saving.stored import Key
from lazyclip._torchrl.saving.survey import BufferContents, shown
from lazyclip._writing import kinds, pixels
from lazyclip._writing.coding import KIND
from lazyclip._writing.episode import FrameReader
from lazyclip.errors import UsageError

_AS_DECODED = SavedFrames(), SavedFrames(channels=1, dtype="float32")  # Video, and depth.
_OVERSHOOT = 0.1  # Of a resize that rings.


class SavedCamera:
    """Attributes:
    form: What the dataset records, if its frames were not as references decode them.
    is_inherited: Whether that is the form of the datasets that the steps were loaded from.
    """

    def __init__(
        self, key: Key, survey: BufferContents, datasets: Sequence[LoadedDataset], lossless: bool
    ) -> None:
        self._name, self._stated = shown(key), survey.stated.by_name.get(key)
        self.notes: list[str] = []
        self._shape, self._dtype = survey.frame_shapes[key], survey.dtypes[key]
        self._array_dtype = np.dtype("float32" if self._dtype == "bfloat16" else self._dtype)
        axes = pictures.axes(self._shape, "first")
        assert axes is not None
        self._axes, self.size = axes, (self._shape[axes.height], self._shape[axes.width])
        channels = 1 if axes.channels is None else self._shape[axes.channels]
        self._kind, self._unit = self._kind_and_unit(key, survey, datasets, channels)
        self._scale, floats = 1, None
        if self._kind != kinds.DEPTH and self._array_dtype.kind == "f":
            floats = self._float_form(survey, key, channels, lossless or self._kind == kinds.LABELS)
        in_millimetres = (
            self._kind == kinds.DEPTH
            and (self._unit or kinds.usual_unit(self._array_dtype)) == "mm"
        )
        form = SavedFrames(
            channels, axes.channels, self._dtype, floats, in_millimetres, *survey.stacking(key)
        )
        self.form = None if form == _AS_DECODED[self._kind == kinds.DEPTH] else form
        inherited = {each.frames.get(each.names.get(key, "")) for each in datasets}
        self.is_inherited = self.form is None and len(inherited) == 1
        if self.is_inherited:
            self.form = inherited.pop()

    def _kind_and_unit(
        self, key: Key, survey: BufferContents, datasets: Sequence[LoadedDataset], channels: int
    ) -> tuple[str, str | None]:
        stated, unit = self._stated, survey.stated.depth_unit
        features = [each.feature(key) for each in datasets]
        if channels == 1 and self._array_dtype.kind == "f" and any(map(is_depth, features)):
            return kinds.DEPTH, "m"  # As it was decoded.
        for feature in features:
            stated = stated or details(feature).get(KIND)
        shape = (*self.size, channels)
        kind = kinds.kind_of(".".join(key), shape, self._array_dtype, stated, is_camera=True)
        if kind is None:
            raise UsageError(
                f"{self._name} is {self._dtype} {list(self._shape)}, which is neither video nor "
                "depth. Leave it out of cameras=, and it is saved as numbers."
            )
        return kind, unit

    def _float_form(self, survey: BufferContents, key: Key, channels: int, exact: bool) -> str:
        floats = survey.floats[key]
        if floats.forms:
            self._scale = 255 if "255" in floats.forms[0] else 1
            return floats.forms[0]
        self._scale = 255 if floats.highest <= 1 + _OVERSHOOT else 1
        top = 255 / self._scale
        fits = floats.lowest >= -_OVERSHOOT * top and floats.highest <= (1 + _OVERSHOOT) * top
        # One channel that runs past 1 is as likely to be metres.
        may_be_depth = channels == 1 and self._scale == 1 and self._stated != kinds.COLOUR
        if exact or not fits or may_be_depth:
            remedy = "Save the frames from before they were normalised"
            if fits:
                remedy = (
                    "To round them, drop lossless="
                    if exact
                    else "To round them, name it in colour="
                )
            remedy += ". If it is depth, name it in depth=." if channels == 1 else "."
            raise pixels.not_levels(self._name, floats.example, remedy)
        self.notes.append(
            f"{self._name} is taken for pictures with values from 0 to {top:g}, and is rounded to "
            "256 levels." + " If it is depth, name it in depth=." * (channels == 1)
        )
        return "float32 / 255" if self._scale == 255 else "float32"

    def frames(self, stored: FrameReader) -> FrameReader:
        """`stored` gives single frames, as the buffer holds them."""

        def channels_last(block: np.ndarray) -> np.ndarray:
            axis = self._axes.channels
            return block[..., None] if axis is None else np.moveaxis(block, 1 + axis, 3)

        stored = stored.mapped(channels_last)
        if self._kind == kinds.DEPTH:
            exact = stored.mapped(self._refuse_rounding)
            return pixels.depth_frames(self._name, exact, self._array_dtype, self._unit)
        if self._array_dtype.kind == "f":
            stored = stored.mapped(lambda block: pixels.levels_of(block, self._scale))
        return stored._replace(kind=self._kind)

    def _refuse_rounding(self, block: np.ndarray) -> np.ndarray:
        if not np.array_equal(block.astype(np.float32, copy=False), block, equal_nan=True):
            raise UsageError(
                f"{self._name} holds depth that needs 64 bits, and LeRobot's depth images have 32. "
                "Round it to float32, or leave the camera out by naming the others."
            )
        return block

    def lead(self, first_stack: np.ndarray) -> np.ndarray | None:
        """Of the frames of an episode's first stack, the older ones as they are decoded."""
        frames = self.frames(FrameReader(len(first_stack), lambda start, stop: first_stack))
        block = frames.read(0, len(first_stack))
        if (block == block[-1]).all():
            return None
        if frames.unit:
            block = block.astype(np.float32) / np.float32(1000 if frames.unit == "mm" else 1)
        return block[:-1]
