"""Memory and speed of Stable-Baselines3's replay buffer, beside lazyclip.sb3 and two rivals.

    python benchmarks/frame_array.py [WORKLOAD ...] [--save results.json]
    python benchmarks/frame_array.py --draw results.json docs/images/memory-speed.png
    python benchmarks/frame_array.py --dqn

Every buffer gets the same steps of random play, one `add` at a time, on one thread. Buffers take
turns, and times are medians over the turns. Samples are compared with the frames that went in.
No step is given twice, since lazyclip would store it only once. A timed buffer holds half of the
steps: its first lap writes to memory that is new to it, and its second to memory that it has.

Memory is the growth of resident memory, in a process of its own, as a buffer is made and filled.
For sb3-extra-buffers it is the length of its compressed rows, which is in its favour: the `zstd`
package keeps each in an allocation as large as the raw row, and that took as much as SB3 here.

The rivals are sb3-extra-buffers with zstd at level 3, its authors' best setting, and cpprb with
`next_of` and `stack_compress`, which needs the frames of a stack on its last axis.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import json
import multiprocessing
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from footage import DEFAULT_FOLDER
from gymnasium import spaces
from simulators import WORKLOADS, Transitions, transitions
from stable_baselines3.common import buffers
from workloads import machine

from lazyclip import sb3

BATCH_SIZES, TURN = (32, 256), 128
RAW, OURS = "SB3", "lazyclip"


class Sb3Like:
    def __init__(self, kind: Any, steps: Transitions, size: int, **options: Any) -> None:
        space = spaces.Box(0, 255, steps.observations.shape[1:], np.uint8)
        self.steps = steps
        self.buffer = kind(size, space, spaces.Discrete(len(steps.done)), "cpu", **options)

    def arguments(self, row: int) -> tuple[Any, ...]:
        """Fresh copies, as an environment gives them."""
        before, after, done = (column[row : row + 1].copy() for column in self.steps)
        return before, after, np.array([row]), np.zeros(1), done, [{}]

    def add(self, *arguments: Any) -> None:
        self.buffer.add(*arguments)

    def sample(self, size: int) -> tuple[Any, Any, Any]:
        batch = self.buffer.sample(size)
        return batch.actions, batch.observations, batch.next_observations

    def as_given(self, frames: Any) -> np.ndarray:
        return frames.numpy()


class Cpprb(Sb3Like):
    def __init__(self, steps: Transitions, size: int, depth: int) -> None:
        import cpprb

        self.steps, self.depth, self.shape = steps, depth, steps.observations.shape[1:]
        shape = self.frames_last(steps.observations[:1]).shape[1:]
        columns = {"obs": {"shape": shape, "dtype": np.uint8}, "act": {"dtype": np.int64}}
        options = {"stack_compress": "obs"} if depth > 1 else {}
        self.buffer = cpprb.ReplayBuffer(
            size, columns | {"rew": {}, "done": {}}, next_of="obs", **options
        )

    def frames_last(self, stacks: np.ndarray) -> np.ndarray:
        return np.moveaxis(stacks.reshape(len(stacks), self.depth, -1), 1, 2).copy()

    def arguments(self, row: int) -> tuple[Any, ...]:
        before, after, *rest = super().arguments(row)
        return self.frames_last(before), self.frames_last(after), *rest[:3]

    def add(self, *arguments: Any) -> None:
        self.buffer.add(
            **dict(zip(("obs", "next_obs", "act", "rew", "done"), arguments, strict=True))
        )
        if arguments[-1]:
            self.buffer.on_episode_end()

    def sample(self, size: int) -> tuple[Any, Any, Any]:
        batch = {key: torch.from_numpy(value) for key, value in self.buffer.sample(size).items()}
        return batch["act"], batch["obs"], batch["next_obs"]

    def as_given(self, frames: Any) -> np.ndarray:
        return np.moveaxis(frames.numpy(), 2, 1).reshape(-1, *self.shape)


def extra_buffers(steps: Transitions, size: int) -> Sb3Like:
    from sb3_extra_buffers.compressed import CompressedReplayBuffer, find_buffer_dtypes

    dtypes = find_buffer_dtypes(steps.observations.shape[1:], np.uint8, "zstd3")
    return Sb3Like(CompressedReplayBuffer, steps, size, dtypes=dtypes, compression_method="zstd3")


def make(contestant: str, workload: str, steps: Transitions, size: int) -> Sb3Like:
    if contestant == "cpprb":
        return Cpprb(steps, size, WORKLOADS[workload].depth)
    if contestant == "sb3-extra-buffers":
        return extra_buffers(steps, size)
    return Sb3Like(sb3.ReplayBuffer if contestant == OURS else buffers.ReplayBuffer, steps, size)


def resident_bytes_per_step(contestant: str, workload: str, steps: Transitions) -> float:
    """Huge pages would round each array up to megabytes, so this process does without them."""
    libc = ctypes.CDLL(None)
    libc.prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE

    def resident() -> int:
        libc.malloc_trim(0)  # Or memory that was freed before would serve, and not be counted.
        return psutil.Process().memory_info().rss

    def filled(count: int) -> Sb3Like:
        one = make(contestant, workload, steps, count)
        for row in range(count):
            one.add(*one.arguments(row))
        return one

    filled(32)  # This loads its code.
    before, one = resident(), filled(len(steps.done))
    if contestant == "sb3-extra-buffers":
        rows = *one.buffer.observations.flat, *one.buffer.next_observations.flat
        return sum(map(len, rows)) / len(steps.done)
    return (resident() - before) / len(steps.done)


def in_a_child(function: Any, *arguments: Any) -> Any:
    fork = multiprocessing.get_context("fork")
    answers = fork.SimpleQueue()
    child = fork.Process(target=lambda: answers.put(function(*arguments)))
    child.start()
    child.join()
    assert child.exitcode == 0
    return answers.get()


def measure(
    workload: str, contestants: list[str], steps: Transitions
) -> dict[str, dict[str, float]]:
    sizes = {
        name: in_a_child(resident_bytes_per_step, name, workload, steps) for name in contestants
    }
    half = len(steps.done) // 2
    everyone = {name: make(name, workload, steps, half) for name in contestants}
    seconds: dict[tuple[str, str], list[float]] = {}
    for start in range(0, len(steps.done), TURN):
        for name, one in everyone.items():
            spent = 0.0
            for row in range(start, start + TURN):
                arguments = one.arguments(row)
                began = time.perf_counter()
                one.add(*arguments)
                spent += time.perf_counter() - began
            seconds.setdefault((name, "first lap" if start < half else "add"), []).append(
                spent / TURN
            )
    for size in BATCH_SIZES * 4:
        for name, one in everyone.items():
            for _ in range(1024 // size):
                began = time.perf_counter()
                rows, before, after = one.sample(size)
                seconds.setdefault((name, str(size)), []).append(time.perf_counter() - began)
            rows = rows.numpy().ravel()
            assert (one.as_given(before) == steps.observations[rows]).all(), name
            assert (one.as_given(after) == steps.next_observations[rows]).all(), name
    results = {name: {"bytes": size} for name, size in sizes.items()}
    for (name, column), times in seconds.items():
        results[name][column] = 1e6 * float(np.median(times))
    return results


def print_rows(workload: str, results: dict[str, dict[str, float]]) -> None:
    raw = results[RAW]
    for name, own in results.items():
        cells = [workload, name, f"{own['bytes']:,.0f} ({raw['bytes'] / own['bytes']:.1f}x)"]
        for column in "first lap", "add", *map(str, BATCH_SIZES):
            cells.append(f"{own[column]:,.0f} ({own[column] / raw[column]:.2f}x)")
        print(f"| {' | '.join(cells)} |", flush=True)


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot, ticker

    titles = {"pong": "Pong", "pacman": "Ms. Pac-Man", "crafter": "Crafter", "walker": "Walker"}
    colours = {RAW: "#555555", OURS: "#d1495b", "sb3-extra-buffers": "#00798c", "cpprb": "#c98a00"}
    figure, panels = pyplot.subplots(
        1, len(results), figsize=(11, 3.4), sharex=True, sharey=True, layout="constrained"
    )
    for panel, (workload, rows) in zip(np.atleast_1d(panels), results.items(), strict=True):
        for (name, own), marker in zip(rows.items(), "so^D", strict=False):
            point = own["bytes"] / 1000, 256 / own["256"] * 1000
            label = "SB3's own buffer" if name == RAW else name
            panel.plot(*point, marker, color=colours[name], markersize=9, label=label)
        panel.set(title=titles[workload], xscale="log")
        panel.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panel.set_ylim(0)
    panel.set_xlim(0.1, 300)
    figure.supxlabel("GB of memory for a million steps (less is better)", fontsize=10)
    figure.supylabel("Sampled steps a millisecond", fontsize=10)
    figure.legend(
        *panel.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=110)


def dqn(steps: int) -> None:
    """Two learners of Pong take turns. Each trains on 32 stacks after every fourth step."""
    import ale_py
    import gymnasium
    from simulators import shrink
    from stable_baselines3 import DQN

    gymnasium.register_envs(ale_py)
    space, models, seconds = spaces.Box(0, 255, (84, 84), np.uint8), [], np.zeros((steps // 16, 2))
    for kind in buffers.ReplayBuffer, sb3.ReplayBuffer:
        env = gymnasium.make("ALE/Pong-v5", obs_type="grayscale")
        env = gymnasium.wrappers.TransformObservation(env, lambda frame: shrink(frame)[0], space)
        env = gymnasium.wrappers.FrameStackObservation(env, 4)
        options = {"buffer_size": 20_000, "learning_starts": 0, "seed": 0, "device": "cpu"}
        models.append(DQN("CnnPolicy", env, replay_buffer_class=kind, **options))
    for turn, which in np.ndindex(seconds.shape):
        which = which ^ turn % 2
        models[which].set_random_seed(turn)
        began = time.perf_counter()
        models[which].learn(16, reset_num_timesteps=False)
        seconds[turn, which] = time.perf_counter() - began
    assert all(map(torch.equal, *(model.policy.parameters() for model in models)))
    raw, ours = seconds[2:].mean(0)
    print(f"DQN: {16 / ours:.1f} steps/s against {16 / raw:.1f} raw: {ours / raw:.3f}x the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--no-rivals", action="store_true", help="they need their own packages")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="for frames (210 MB)")
    parser.add_argument("--steps", type=int, help="a multiple of 256; by default 2,048 to 8,192")
    parser.add_argument("--save", type=Path, help="a JSON file for the results")
    parser.add_argument("--draw", type=Path, nargs=2, metavar=("JSON", "PNG"))
    parser.add_argument("--dqn", type=int, nargs="?", const=1024, metavar="STEPS")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.draw:
        return draw(json.loads(args.draw[0].read_text()), args.draw[1])
    print(machine())
    if args.dqn:
        return dqn(args.dqn)
    contestants, results = [RAW, OURS] + ["sb3-extra-buffers", "cpprb"] * (not args.no_rivals), {}
    print("| Frames | Buffer | Bytes a step | us: add, first lap | add | Sample 32 | Sample 256 |")
    for workload in args.workloads or WORKLOADS:
        steps = transitions(workload, args.folder, args.steps)
        results[workload] = measure(workload, contestants, steps)
        print_rows(workload, results[workload])
        gc.collect()
    if args.save:
        args.save.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
