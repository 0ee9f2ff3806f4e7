"""Makes the writer's episodes of stored steps."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from tensordict import NestedKey

from lazyclip._index.index import Ints
from lazyclip._lerobot.dataset import task_texts
from lazyclip._lerobot.extension import SavedColumn
from lazyclip._lerobot.mixture import ABSOLUTE_INDEX, DATASET
from lazyclip._lerobot.transitions import FLAGS_AND_REWARD, OUTCOMES
from lazyclip._torchrl.saving import naming
from lazyclip._torchrl.saving.cameras import SavedCamera
from lazyclip._torchrl.saving.origins import (
    LoadedDataset,
    Origin,
    is_mask_of_mixture,
    names_of_elements,
)
from lazyclip._torchrl.saving.stored import Key, StoredSteps
from lazyclip._torchrl.saving.survey import BufferContents, chosen, shown
from lazyclip._writing import columns, writer
from lazyclip._writing.episode import ACTION, OBSERVATION, STATE, Episode, FrameReader, column_name
from lazyclip._writing.plan import SavedBuffer
from lazyclip.errors import UsageError

TASK = ("language_instruction",)
_JITTER_SECONDS = 1e-3


class EpisodeMaker:
    """`datasets` are those that the steps were loaded from, if any."""

    def __init__(
        self,
        steps: StoredSteps,
        survey: BufferContents,
        datasets: Sequence[LoadedDataset],
        state: Sequence[NestedKey] | None,
        task: str | None,
        lossless: bool,
    ) -> None:
        self._steps, self._survey, self._task, self._lossless = steps, survey, task, lossless
        self.notes: list[str] = []
        self.mapping = {
            shown(key): "left out, as cameras= does not name it" for key in survey.unwanted
        }
        self._own, self._datasets = survey.own, datasets
        self._columns = self._worth_saving()
        self._cameras = {
            key: SavedCamera(key, survey, datasets, lossless) for key in survey.cameras
        }
        self.notes += [note for camera in self._cameras.values() for note in camera.notes]
        observed = survey.observed or [k for k in self._columns if k[0] in ("observation", "state")]
        self._names = naming.names_for(survey.cameras, self._columns, observed, self._known())
        self._note_what_the_datasets_had()
        self._observed = [key for key, name in self._names.items() if name.startswith(OBSERVATION)]
        lacking = [key for key in self._observed if key not in survey.observed]
        self._has_final = bool(survey.observed) and not lacking
        if survey.observed and lacking:
            self.notes.append(
                f'{shown(lacking[0])} has no value under "next", so the observation after each '
                "episode's last action is not saved. For a recording, pass the buffer itself."
            )
        labels = {self._names[key]: names_of_elements(datasets, key) for key in self._columns}
        self._labels = {name: names for name, names in labels.items() if names}
        self._choose_state_and_action(state)
        names = self._names
        if self.state and self.state != [STATE]:
            names = {k: columns.displaced(n) if n == STATE else n for k, n in names.items()}
        self.mapping |= {shown(key): name for key, name in names.items()}
        self.saved = self._saved_buffer(names)

    def _saved_buffer(self, names: dict[Key, str]) -> SavedBuffer:
        """What the dataset records, so that it loads as these steps are."""
        forms = {names[key]: one.form for key, one in self._cameras.items() if one.form}
        robots = {each.metadata.info.get("robot_type") for each in self._datasets}
        robot = robots.pop() if len(robots) == 1 else None
        keys = naming.keys_of(names)
        for key in FLAGS_AND_REWARD:
            if self._is_as_a_dataset_stores_it(key):
                del keys[names[key]]
        return SavedBuffer(keys, forms, self._column_forms(names), robot)

    def _known(self) -> dict[Key, str]:
        """The datasets' names. Only under `observation.` can a final observation be stored."""
        known = naming.shared_names([each.names for each in self._datasets])
        if self._survey.observed or any(one.metadata._has_final.any() for one in self._datasets):
            for key in known.keys() & {*self._survey.observed, *self._survey.cameras}:
                if not known[key].startswith(OBSERVATION):
                    del known[key]
        return known

    def _note_what_the_datasets_had(self) -> None:
        notes = []
        for dataset in self._datasets:
            for key, name in dataset.names.items():
                if self._names.get(key, name) != name:
                    notes.append(f"{name} is saved as {self._names[key]}.")
            for name in dataset.unloaded:
                if name in dataset.texts:
                    self.mapping[name] = column_name(name, is_text=True)
                else:
                    self.mapping[name] = "left out, as it is neither numbers nor text"
                    notes.append(f"{name} is {self.mapping[name]}.")
        self.notes += dict.fromkeys(notes)

    def _is_as_a_dataset_stores_it(self, key: Key) -> bool:
        """Then the dtype of a reward or a flag is no choice of the user's, and is not restored."""
        name = ".".join(key)
        return self._names.get(key) == name and any(
            each.names.get(key) == name and name not in each.metadata._extension.keys
            for each in self._datasets
        )

    def _was_users_form(self, key: Key) -> bool:
        """For a dataset's steps: whether loading restored this column to a saved form."""
        return all(one.names.get(key) in one.metadata._extension.columns for one in self._datasets)

    def _column_forms(self, names: dict[Key, str]) -> dict[str, SavedColumn]:
        """LeRobot has no bfloat16, and rewards and flags would load as TorchRL has them."""
        forms = {}
        for key, values in self._columns.items():
            dtype = self._survey.dtypes[key]
            scalar = key in FLAGS_AND_REWARD and values.ndim == 1
            is_odd_flag = key in OUTCOMES and dtype != "bool" and self._was_users_form(key)
            if dtype and (scalar or is_odd_flag or dtype == "bfloat16"):
                forms[names[key]] = SavedColumn(dtype, scalar)
        return forms

    def _has_uneven_timestamps(self) -> bool:
        """The writer numbers the steps at the dataset's rate, so others would be lost."""
        if not self._datasets or "timestamp" not in self._own:
            return False
        times, frames = (self._survey.columns[self._own[n]] for n in ("timestamp", "frame_index"))
        even = frames / self._datasets[0].metadata.fps
        return times.shape == even.shape and not np.allclose(times, even, atol=_JITTER_SECONDS)

    def _worth_saving(self) -> dict[Key, np.ndarray]:
        """Without what the dataset has of its own, or holds in the following row."""
        found = self._survey.columns
        dropped = {("index",), TASK, ("next", *TASK)}
        dropped |= {("next", *key) for key in self._survey.observed}
        if self._own:
            dropped |= {
                *self._own.values(),
                ABSOLUTE_INDEX,
                DATASET,
                *filter(is_mask_of_mixture, found),
            }
        elif ("index",) in found:
            self.mapping["'index'"] = "left out, as TorchRL keeps a buffer's positions there"
        if self._has_uneven_timestamps():
            dropped.remove(self._own["timestamp"])
            self.notes.append(
                "The steps' timestamps are not those of the dataset's rate. They are saved as a "
                "column of their own, and the videos run at that rate."
            )
        for key, values in found.items():
            if values.dtype == object and not all(isinstance(item, str) for item in values):
                self.mapping[shown(key)] = "left out, as it is neither numbers nor text"
                self.notes.append(f"{shown(key)} is {self.mapping[shown(key)]}.")
                dropped.add(key)
        return {key: values for key, values in found.items() if key not in dropped}

    def _choose_state_and_action(self, state: Sequence[NestedKey] | None) -> None:
        named = {self._names[key]: values for key, values in self._columns.items()}
        sample = Episode(len(self._steps), columns=named)
        if state is None:
            # A dataset that had no state gets none.
            usual = [*named.keys() & {STATE}] if self._datasets else columns.usual_state(sample)
            self.state = [name for name in usual if not name.endswith("episode_reward")]
            self.notes += [] if self.state or self._datasets else [writer.NO_STATE]
        else:
            numbers = columns.observed_numbers(sample)
            choices = [key for key in self._columns if self._names[key] in numbers]
            self.state = [self._names[key] for key in chosen("state", state, choices)]
        parts = [name for name in named if name.startswith("action.") and not self._datasets]
        self.action = [ACTION] if ACTION in named else parts

    def make(self, rows: Ints, origin: Origin | None) -> Episode:
        survey = self._survey

        @functools.lru_cache(1)  # The writer asks each camera for the same steps in turn.
        def stored(start: int, stop: int) -> dict[Key, np.ndarray]:
            return self._steps.read(rows[start:stop])

        def read(key: Key, start: int, stop: int) -> np.ndarray:
            blocks = []
            if start < len(rows):
                block = stored(start, min(stop, len(rows)))
                if self._lossless:
                    survey.refuse_broken_stacks(key, block)
                blocks.append(survey.present(key, block[key]))
            if stop > len(rows):
                blocks.append(finals[key])
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

        finals = self._finals(rows, origin)
        episode = Episode(len(rows), bool(finals), labels=dict(self._labels))
        for key, values in self._columns.items():
            parts = [values[rows], finals[key]] if key in finals else [values[rows]]
            joined = np.concatenate(parts, dtype=values.dtype, casting="unsafe")
            episode.columns[self._names[key]] = joined
        for key, camera in self._cameras.items():
            name = self._names[key]
            frames = FrameReader(len(rows) + bool(finals), functools.partial(read, key))
            episode.cameras[name] = camera.frames(frames)
            episode.sizes.add(camera.size)
            if camera.form is None or camera.form.depth == 1:
                continue
            if camera.is_inherited:
                lead = origin.lead(key, camera.form) if origin else None
            else:
                lead = camera.lead(survey.unstacked(key, stored(0, 1)[key]))
            if lead is not None:
                episode.leads[name] = lead
        for name, texts in origin.texts().items() if origin else ():
            episode.columns.setdefault(column_name(name, is_text=True), texts)
        columns.join(episode, ACTION, self.action)
        columns.join(episode, STATE, self.state)
        episode.tasks = self._tasks(rows, origin)
        return episode

    def _tasks(self, rows: Ints, origin: Origin | None) -> str | list[str]:
        found = self._survey.columns
        if self._task is None and TASK in found:
            return list(map(str, found[TASK][rows]))
        if self._task is None and origin:
            return list(task_texts(origin.dataset.metadata, found[self._own["task_index"]][rows]))
        return self._task or ""

    def _finals(self, rows: Ints, origin: Origin | None) -> dict[Key, np.ndarray]:
        """A row of each observation, from after the last action. Empty if there is none."""
        survey = self._survey
        if (
            origin
            and origin.is_to_the_end
            and not origin.dataset.metadata._has_final[origin.position]
        ):
            return {}  # What a loader put under "next" there is only the last one again.
        is_left_behind = not self._has_final and origin is not None and origin.is_to_the_end
        if not (self._has_final or is_left_behind):
            return {}
        prefix = ("next",) if self._has_final else ()
        last, found = self._steps.read(rows[-1:]) if survey.cameras else {}, {}
        for key in self._observed:
            if key in survey.cameras:
                found[key] = survey.present(key, last[(*prefix, *key)])
            else:
                found[key] = survey.columns[(*prefix, *key)][rows[-1:]]
        if origin and is_left_behind:
            return {key: _final_in_dataset(origin, key, last) for key, last in found.items()}
        return found


def _final_in_dataset(origin: Origin, key: Key, last: np.ndarray) -> np.ndarray:
    """It stands for these steps' own only if they end as the dataset's do."""
    both = origin.values(key, origin.stop + np.arange(-1, 1))
    if both is None or not np.array_equal(both[0].ravel(), last.ravel(), equal_nan=True):
        raise UsageError(
            f"{origin.dataset.metadata.root} has a final observation for each episode, which would "
            f"be lost, as {shown(key)} is no longer as it was loaded. Load with transitions=True, "
            'and make the same change under "next".'
        )
    return both[1:].reshape(last.shape).astype(last.dtype)
