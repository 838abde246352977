"""The teacher: accurate trajectories, from which the state at any level can be read."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import roots_sh_legendre

from fewstep.calibration.job import Job
from fewstep.grids import HIGH_SIGMA, Bell
from fewstep.plan import Plan
from fewstep.schedules import Floats, Level
from fewstep.solvers.weights import kernel
from fewstep.store import Arrays
from fewstep.subject import Subject

_NODES, _WEIGHTS = roots_sh_legendre(8)


def teacher_plan(subject: Subject, calls: int) -> Plan:
    calls = subject.within_table(calls)
    plan = subject.plan(calls, "auto", Bell())
    if not subject.schedule.discrete or calls == 1:
        return plan
    # Converged, such a model's sample is its data prediction at the lowest time.
    *times, _ = (row.level.time for row in plan.rows)
    lowest = min(subject.schedule.t_low, plan.rows[-1].level.time)
    return subject.plan(None, "auto", [*times, lowest, plan.end.time])


@dataclass(frozen=True)
class Teacher:
    """A record holds a batch's start, its data prediction at every call, and its result.

    The state and the prediction at any level are linear in those, with the weights given here.
    """

    plan: Plan

    def record(self, job: Job, seeds: range) -> np.ndarray:
        def compute() -> Arrays:
            record = np.empty((self.plan.nfe + 2, len(seeds), *job.subject.layout.shape), "f4")
            for index, (x, data, after) in enumerate(job.subject.steps(self.plan, seeds)):
                if index == 0:
                    record[0] = x
                record[index + 1], record[-1] = data, after
                job.spend(len(seeds))
            return {"record": record}

        name = f"teacher-{self.plan.nfe}-{seeds.start}-{seeds.stop}"
        return job.piece(name, self.plan.nfe * len(seeds), compute)["record"]

    @cached_property
    def levels(self) -> list[Level]:
        return self.plan.levels[:-1]

    @cached_property
    def _inverse_sigmas(self) -> Floats:
        return np.array([level.alpha / level.beta for level in self.levels])

    @cached_property
    def _spline(self) -> CubicSpline:
        selectors = np.eye(self.plan.nfe + 2)[1:-1]
        return CubicSpline(_position(self._inverse_sigmas), selectors)

    @cached_property
    def _node_states(self) -> list[Floats]:
        states = [np.eye(self.plan.nfe + 2)[0]]
        for start, end in zip(self.levels, self.levels[1:], strict=False):
            states.append(self._advance(states[-1], start, end))
        return states

    def _advance(self, state: Floats, start: Level, end: Level) -> Floats:
        # The exact step averages the data prediction uniformly over 1 / sigma.
        first, last = start.alpha / start.beta, end.alpha / end.beta
        mean = _WEIGHTS @ self._spline(_position(first + (last - first) * _NODES))
        exact = kernel(start, end)
        return np.asarray(exact.keep * state + exact.gain * mean)

    def state_weights(self, level: Level) -> Floats:
        if not level.beta:
            return np.eye(self.plan.nfe + 2)[-1, :]
        node = max(int(np.searchsorted(self._inverse_sigmas, level.alpha / level.beta)) - 1, 0)
        return self._advance(self._node_states[node], self.levels[node], level)

    def data_weights(self, level: Level) -> Floats:
        return np.asarray(self._spline(_position(np.float64(level.alpha / level.beta))))


def combined(weights: Floats, record: np.ndarray) -> np.ndarray:
    return np.tensordot(weights.astype(record.dtype), record, axes=1)


def _position(inverse_sigma: Floats | np.float64) -> Floats:
    """Lambda, bent to stay finite at both ends."""
    bent = (1 + HIGH_SIGMA * inverse_sigma) / (1 + 0.02 * inverse_sigma)
    return np.asarray(np.log(bent) - math.log(HIGH_SIGMA))
