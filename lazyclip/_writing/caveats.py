"""What a user should know of a new dataset, mostly where LeRobot 0.7.1 falls short. Pure."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction

from lazyclip._writing.columns import DEPTH, NUMBERS, VIDEO
from lazyclip._writing.plan import FilePlan
from lazyclip._writing.video import fits_cut_timescale

_OUR_WAY = "To do that, load the episodes with lazyclip, and save them with save_lerobot."


def of_dataset(plan: FilePlan, rate: Fraction) -> Iterator[str]:
    if plan.padded:
        yield (
            f"Some episodes lack {', '.join(plan.padded)}, or have fewer values there than "
            "others. NaN stands in for those values."
        )
    grids = [name for name, feature in plan.of_kind(NUMBERS).items() if len(feature.shape) > 1]
    if grids:
        yield (
            f"The rows of {', '.join(grids)} have several axes. LeRobot 0.7.1 trains on any "
            f"dataset that has such rows, but can't delete or split its episodes. {_OUR_WAY}"
        )
    if plan.of_kind(VIDEO) and not fits_cut_timescale(rate):
        yield (
            f"At {float(rate):g} fps, LeRobot 0.7.1's tools change a video's clock when they cut "
            f"it, and then can't merge the result with a dataset that they have not cut. {_OUR_WAY}"
        )
    depths = plan.of_kind(DEPTH)
    if depths:
        yield (
            f"LeRobot offers depth ({', '.join(depths)}) to a policy as a camera, but ACT takes "
            "only RGB. To train it, name its inputs with --policy.input_features."
        )
