"""Least-squares weights against each step's residual, for the best of several targets."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from fewstep.calibration.job import Job
from fewstep.calibration.regression import least_squares
from fewstep.calibration.teacher import Teacher
from fewstep.plan import Plan
from fewstep.schedules import Floats, Level, Schedule
from fewstep.tape import Sum, Tape, weighted
from fewstep.targets import target_mix

POINTS = 3
# A score is a multiple of the noise, so it would give the same plan.
CANDIDATES = ("data", "noise", "v", "velocity")


def cost(budgets: Sequence[int], samples: int) -> int:
    return 0


def fit(
    job: Job, teacher: Teacher, records: list[np.ndarray], budgets: Sequence[int]
) -> dict[int, Plan]:
    """The surrogate trajectory is the teacher's, so this makes no call of its own."""
    flats = (record.reshape(len(record), -1).astype(np.float64) for record in records)
    gram = job.processes.total([flat @ flat.T for flat in flats])
    plans = {}
    for nfe in budgets:
        levels = job.subject.plan(nfe).levels
        targets = [name for name in CANDIDATES if levels[0].alpha or name != "noise"]
        fits = [_fit_target(job.subject.schedule, teacher, gram, levels, name) for name in targets]
        plans[nfe] = min(fits, key=lambda fitted: fitted[0])[1]
    return plans


def _fit_target(
    schedule: Schedule, teacher: Teacher, gram: Floats, levels: Sequence[Level], target: str
) -> tuple[float, Plan]:
    tape, total = Tape(schedule), 0.0
    x = tape.start
    symbols: list[Sum] = []
    values: list[Floats] = []
    for start, end in itertools.pairwise(levels):
        mix = target_mix(target, schedule, start)
        x, prediction = tape.call(x, start, mix)
        state, data = teacher.state_weights(start), teacher.data_weights(start)
        value = mix.data * data + mix.noise * (state - start.alpha * data) / start.beta
        symbols, values = [prediction, *symbols][:POINTS], [value, *values][:POINTS]
        keep = _propagator(target, start, end)
        vectors = np.array([*values, teacher.state_weights(end) - keep * state])
        products = vectors @ gram @ vectors.T
        weights = least_squares(products)
        residual = np.append(weights, -1)
        total += residual @ products @ residual
        x = keep * x + weighted(weights.tolist(), symbols)
    return total, tape.finish(x, levels[-1])


def _propagator(target: str, start: Level, end: Level) -> float:
    """How the state grows over a step in which the target is zero."""
    match target:
        case "data":
            return end.beta / start.beta
        case "noise":
            return end.alpha / start.alpha
        case "v":
            return math.hypot(end.alpha, end.beta) / math.hypot(start.alpha, start.beta)
    return 1.0
