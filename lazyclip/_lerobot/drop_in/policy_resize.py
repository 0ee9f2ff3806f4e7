"""Makes a policy's saved preprocessor resize frames as they were resized in training.

It uses only steps that LeRobot has, so the policy loads where lazyclip is not installed.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from lazyclip._decode.padding import TOP_LEFT, Size, corner_of, fit_inside
from lazyclip._lerobot.drop_in import lerobot_private
from lazyclip.errors import UsageError

# The general resize step takes masks for images and fails on windows. This one is given its keys.
_Resize = lerobot_private.find("policies.lawam.processor_lawam", "LaWAMResizeImagesProcessorStep")
_Crop = lerobot_private.find("processor", "ImageCropResizeProcessorStep")
_LEADING = tuple(
    lerobot_private.find("processor", name)
    for name in ("RenameObservationsProcessorStep", "AddBatchDimensionProcessorStep")
)


def own_padding(policy: Any) -> bool | str:
    """How a policy's configuration fits frames to its model, as a value of `keep_aspect`."""
    if getattr(policy, "resize_imgs_with_padding", None):  # SmolVLA and X-VLA.
        return TOP_LEFT
    return policy.type in ("pi0", "pi05", "pi0_fast")


def refuse(cause: str, remedy: str = "Leave out --size.") -> NoReturn:
    raise UsageError(
        f"The saved policy could not resize frames as training would, because {cause}. {remedy}"
    )


def steps_for(
    stored: Mapping[str, Size], sizes: Mapping[str, Size], keep_aspect: bool | str
) -> list[Any]:
    """The steps that take each camera from its stored size to its size in training."""
    cameras: dict[Size, list[str]] = {}
    boxes = {}
    for camera, size in sizes.items():
        if "image" not in camera:
            refuse(f'LeRobot resizes only keys with "image" in them, and {camera} has none')
        inner = fit_inside(*stored[camera], size) if keep_aspect else size
        cameras.setdefault(inner, []).append(camera)
        if inner != size:  # A crop that reaches outside a frame pads it with zeros.
            top, left = corner_of(inner, size, keep_aspect)
            boxes[camera] = [-top, -left, *size]
    steps = [_Resize(image_features=names, image_hw=size) for size, names in cameras.items()]
    return steps + [_Crop(crop_params_dict=boxes)] * bool(boxes)


def _described(steps: list[Any]) -> list[Any]:
    return [(type(step), step.get_config()) for step in steps]


def _spare_resized_frames(step: Any, sizes: Mapping[str, Size]) -> None:
    """In this process, a step must leave alone the frames that the dataset has resized."""
    resize = step.observation

    def unless_resized(observation: dict[str, Any]) -> dict[str, Any]:
        found = [observation.get(camera) for camera in sizes]
        shapes = [None if frames is None else tuple(frames.shape[-2:]) for frames in found]
        return observation if shapes == list(sizes.values()) else resize(observation)

    step.observation = unless_resized


def add_to(
    preprocessor: Any, steps: list[Any], sizes: Mapping[str, Size], resumed: bool
) -> tuple[int, int]:
    """Put `steps` before all that looks at pixels. Returns where they start and stop."""
    theirs = list(preprocessor.steps)
    start = next((at for at, step in enumerate(theirs) if not isinstance(step, _LEADING)), 0)
    stop = start + len(steps)
    if _described(theirs[start:stop]) == _described(steps):
        del theirs[start:stop]
    elif resumed or isinstance(theirs[start], _Resize):
        refuse(
            "its checkpoint was trained at another size, or with other padding",
            "Pass the --size and --keep-aspect of that run, or neither.",
        )
    for step in steps:
        _spare_resized_frames(step, sizes)
    preprocessor.steps = [*theirs[:start], *steps, *theirs[start:]]
    return start, stop


def check_saving(
    processors: tuple[Any, Any], place: tuple[int, int], load: Callable[[str], tuple[Any, Any]]
) -> None:
    """Some policies build their preprocessor anew when they are loaded. So try it."""
    with tempfile.TemporaryDirectory() as folder:
        for processor in processors:
            processor.save_pretrained(folder, config_filename=f"{processor.name}.json")
        try:
            loaded, _ = load(folder)
        except Exception as error:
            refuse(f"LeRobot can't load its preprocessor with the resize in it ({error})")
    ours = slice(*place)
    if _described(list(loaded.steps)[ours]) != _described(processors[0].steps[ours]):
        refuse("LeRobot drops the resize when it loads this kind of policy")
