"""What every stage of a calibration shares."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fewstep.metrics import sample_errors
from fewstep.plan import Plan
from fewstep.processes import Processes
from fewstep.schedules import Floats
from fewstep.store import Arrays, Store
from fewstep.subject import Subject

DIVERGED = 1e30


@dataclass
class Job:
    subject: Subject
    store: Store
    processes: Processes
    bar: Any  # a tqdm bar that counts evaluations
    seeds: range  # of the samples that are fitted
    evaluations: int = 0  # of this process, work that was resumed included

    @property
    def few_conditions(self) -> bool:
        """Too few to show how the data's mean moves from one condition to another."""
        return self.subject.conditional and self.subject.conditions < 4

    def batches(self, seeds: range) -> list[range]:
        """This process's share. The batches are the same however many processes there are."""
        return list(self.processes.share(self.subject.batches(seeds)))

    def first(self, count: int, records: Sequence[np.ndarray]) -> dict[range, np.ndarray]:
        """This process's records by their seeds, cut down to the first `count` samples."""
        shares = zip(self.batches(self.seeds[:count]), records, strict=False)
        return {seeds: record[:, : len(seeds)] for seeds, record in shares}

    def spend(self, evaluations: int) -> None:
        self.evaluations += evaluations
        # Shares may be uneven, so the other processes' progress is an estimate.
        self.bar.update(min(evaluations * self.processes.count, self.bar.total - self.bar.n))

    def piece(self, name: str, cost: int, compute: Callable[[], Arrays]) -> Arrays:
        """One process's own piece of work. `compute` calls `spend` as it goes."""
        if self.store.has(name):
            self.spend(cost)
        return self.store.fetch(name, compute)

    def joint_piece(self, name: str, cost: int, compute: Callable[[], Arrays]) -> Arrays:
        """A piece that the processes compute together, so all resume it or none does."""
        if all(self.processes.gather(self.store.has(name))):
            return self.piece(name, cost, compute)
        arrays = compute()
        self.store.put(name, arrays)
        return arrays

    def solve(self, plan: Plan, seeds: range) -> np.ndarray:
        result = self.subject.solve(plan, seeds)
        self.spend(plan.nfe * len(seeds))
        return result

    def errors(self, plan: Plan, seeds: range, converged: np.ndarray) -> Floats:
        """Of a plan on trial. One that diverges has lost, and does not end the calibration."""
        self.spend(plan.nfe * len(seeds))
        with np.errstate(all="ignore"), contextlib.suppress(FloatingPointError):
            errors = sample_errors(self.subject.solve(plan, seeds), converged)
            return np.where(errors < DIVERGED, errors, DIVERGED)
        return np.full(len(seeds), DIVERGED)
