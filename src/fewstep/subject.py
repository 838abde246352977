"""A model as calibration and comparison see it: seeds in, NumPy arrays out."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from fewstep.arrays import NUMPY
from fewstep.bands import Layout
from fewstep.executor import Run
from fewstep.plan import Plan
from fewstep.planning import GridLike, SolverLike, make_plan
from fewstep.program import lower
from fewstep.schedules import Level, Schedule
from fewstep.targets import conversion, target_mix
from fewstep.thresholds import Threshold

# Yields a state and its data prediction at each level, and is sent the next state.
Calls = Generator[tuple[np.ndarray, np.ndarray], np.ndarray, None]

PROBE_CALLS = 32


class Subject(ABC):
    """A seed fixes a sample's start noise, and picks its condition from the list."""

    schedule: Schedule
    predicts: str
    threshold: Threshold | None
    guidance: Mapping[str, Any]
    batch_size: int
    conditional: bool
    conditions: int  # how many there are to pick from
    labelled = False  # they are class labels, not examples of many more

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def _calls(self, levels: Sequence[Level], seeds: Sequence[int]) -> Calls: ...

    @abstractmethod
    def describe(self) -> str:
        """Its settings and conditions, and a checksum of the weights that can be reached."""

    @abstractmethod
    def pictures(self, samples: np.ndarray, seeds: Sequence[int]) -> np.ndarray | None:
        """Samples as (n, height, width, channels) between 0 and 1, if they are images."""

    @abstractmethod
    def solve_with(
        self, scheduler: Any, steps: int, seeds: Sequence[int]
    ) -> tuple[np.ndarray, int]:
        """The samples of a diffusers scheduler, and the calls that it made."""

    def caption(self, seed: int) -> str:
        return f"seed {seed}"

    def stock_scheduler(self) -> Any:
        """The diffusers scheduler that the model came with, if any."""
        return None

    def calls(self, levels: Sequence[Level], seeds: Sequence[int]) -> Calls:
        """The first call is made on the start noise, each later one on the state that is sent."""
        with closing(self._calls(levels, seeds)) as inner:
            x, data = next(inner)
            for index, level in enumerate(levels):
                if not np.isfinite(data).all():
                    raise FloatingPointError(
                        f"The model returned NaN or infinity at time {level.time:g}. Check the "
                        "prediction target and the schedule, and try the model in float32."
                    )
                sent = yield x, data if self.threshold is None else self.threshold(data)
                if index + 1 < len(levels):
                    x, data = inner.send(sent)

    def batches(self, seeds: range) -> list[range]:
        return [seeds[i : i + self.batch_size] for i in range(0, len(seeds), self.batch_size)]

    def plan(self, nfe: int | None, solver: SolverLike = "auto", grid: GridLike = None) -> Plan:
        return make_plan(self.schedule, self.predicts, nfe, solver, grid)

    def within_table(self, calls: int) -> int:
        """A model that takes few whole times only is stepped through every one of them."""
        if self.schedule.integer is False:
            return calls
        return min(calls, int(self.plan(1).levels[0].time) + 1)

    def steps(self, plan: Plan, seeds: Sequence[int]) -> Iterator[tuple[np.ndarray, ...]]:
        """Run a plan. Each call gives its state, its data prediction and the next state."""
        with closing(self.calls(plan.levels[:-1], seeds)) as calls:
            x, data = next(calls)
            program = lower(plan, self.schedule, "data", False, NUMPY, x)
            run = Run(program, NUMPY, (None, self.threshold))
            run.seed(seeds, x)
            for index in range(plan.nfe):
                after = run.step(x, data)
                yield x, data, after
                if index + 1 < plan.nfe:
                    x, data = calls.send(after)

    def solve(self, plan: Plan, seeds: Sequence[int]) -> np.ndarray:
        for *_, result in self.steps(plan, seeds):  # noqa: B007
            pass
        return result

    def probe(self) -> np.ndarray:
        """A few quick samples, which tell networks apart even if their weights are out of reach."""
        batches = self.batches(range(min(self.conditions, 16)))
        quick = [self.solve(self.plan(3, "ddim", "lambda"), b) for b in batches]
        # A guidance interval, an adapter or an expert may act on a few levels only.
        dense = self.solve(self.plan(self.within_table(PROBE_CALLS), "ddim", "bell"), range(1))
        return np.concatenate([*quick, dense])

    def to_data(self, x: np.ndarray, output: np.ndarray, level: Level) -> np.ndarray:
        target = target_mix(self.predicts, self.schedule, level)
        on_state, on_output = conversion(target, level)[0]
        return np.asarray(on_state * x + on_output * output)
