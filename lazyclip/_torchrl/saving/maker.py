"""Makes the writer's episodes of stored steps."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from tensordict import NestedKey

from lazyclip._index.index import Ints
from lazyclip._lerobot.mixture import ABSOLUTE_INDEX
from lazyclip._torchrl.saving import naming
from lazyclip._torchrl.saving.stored import Key, StoredSteps
from lazyclip._torchrl.saving.survey import BufferContents, chosen, shown
from lazyclip._writing import columns, pixels, writer
from lazyclip._writing.episode import ACTION, OBSERVATION, STATE, Episode

_TASK = ("language_instruction",)


class EpisodeMaker:
    def __init__(
        self,
        steps: StoredSteps,
        survey: BufferContents,
        state: Sequence[NestedKey] | None,
        task: str | None,
    ) -> None:
        self._steps, self._survey, self._task = steps, survey, task
        self.notes: list[str] = []
        self._columns = self._worth_saving()
        observed = survey.observed or [k for k in self._columns if k[0] in ("observation", "state")]
        self._names = naming.names_for(survey.cameras, self._columns, observed)
        lacking = [
            k
            for k, name in self._names.items()
            if name.startswith(OBSERVATION) and k not in survey.observed
        ]
        self._has_final = bool(survey.observed) and not lacking
        if survey.observed and lacking:
            self.notes.append(
                f'{shown(lacking[0])} has no value under "next", so the observation after each '
                "episode's last action is not saved. For a recording, pass the buffer itself."
            )
        named = {self._names[key]: values for key, values in self._columns.items()}
        sample = Episode(len(steps), columns=named)
        if state is None:
            self.state = [
                n for n in columns.usual_state(sample) if not n.endswith("episode_reward")
            ]
            self.notes += [writer.NO_STATE] * (not self.state)
        else:
            choices = [
                k for k in self._columns if self._names[k] in columns.observed_numbers(sample)
            ]
            self.state = [self._names[key] for key in chosen("state", state, choices)]
        parts = [name for name in named if name.startswith("action.")]
        self.action = [ACTION] if ACTION in named else parts
        names = self._names
        if self.state and self.state != [STATE]:
            names = {k: columns.displaced(n) if n == STATE else n for k, n in names.items()}
        self.keys = naming.keys_of(names)

    def _worth_saving(self) -> dict[Key, np.ndarray]:
        """Without what the dataset has of its own, or holds in the following row."""
        found = self._survey.columns
        dropped = {("index",), _TASK, ("next", *_TASK)}
        dropped |= {("next", *key) for key in self._survey.observed}
        if naming.OWN_KEYS.keys() <= found.keys():  # The steps came from a dataset.
            dropped |= {*naming.OWN_KEYS, ABSOLUTE_INDEX}
        for key, values in found.items():
            if values.dtype == object and not all(isinstance(item, str) for item in values):
                self.notes.append(f"{shown(key)} is left out, as it is neither numbers nor text.")
                dropped.add(key)
        return {key: values for key, values in found.items() if key not in dropped}

    def make(self, rows: Ints) -> Episode:
        survey, episode = self._survey, Episode(len(rows), self._has_final)
        for key, values in self._columns.items():
            values = values[rows]
            if self._has_final and key in survey.observed:
                final = survey.columns[("next", *key)][rows[-1:]]
                values = np.concatenate([values, final], dtype=values.dtype, casting="unsafe")
            episode.columns[self._names[key]] = values

        @functools.lru_cache(1)  # The writer asks each camera for the same steps in turn.
        def stored(start: int, stop: int) -> dict[Key, np.ndarray]:
            return self._steps.read(rows[min(start, len(rows) - 1) : stop])

        def read(key: Key, start: int, stop: int) -> np.ndarray:
            block = stored(start, stop)
            frames = block[key][: len(rows) - start]
            if stop > len(rows):
                frames = np.concatenate([frames, block[("next", *key)][-1:]])
            return survey.present(key, frames)

        for key in survey.cameras:
            count, frames = len(rows) + self._has_final, functools.partial(read, key)
            episode.cameras[self._names[key]] = pixels.frames_of(shown(key), count, frames)
        columns.join(episode, ACTION, self.action)
        columns.join(episode, STATE, self.state)
        if self._task is None and _TASK in survey.columns:
            episode.tasks = list(map(str, survey.columns[_TASK][rows]))
        else:
            episode.tasks = self._task or ""
        return episode
