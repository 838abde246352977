"""Estimating DPM-Solver-v3's statistics, pooled over positions and smoothed over lambda."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from fewstep.calibration.job import Job
from fewstep.calibration.teacher import Teacher, combined
from fewstep.plan import Plan
from fewstep.schedules import Floats, Level
from fewstep.solvers.v3 import DPMSolverV3, Statistics
from fewstep.store import Arrays

PROBES = 12  # levels at which the Jacobian is probed
STEP = 0.02  # of the finite differences, in units of the noise scale
TRIAL_SAMPLES = 16
# Points, and whether predictor and corrector are of pseudo-order. The paper tunes these by budget.
VARIANTS = ((2, False, True), (3, True, True), (3, False, False))


def cost(budgets: Sequence[int], samples: int) -> int:
    trials = 2 * len(VARIANTS) * sum(budgets) * min(samples, TRIAL_SAMPLES)
    return (2 * PROBES + 1) * samples + trials


def fit(
    job: Job, teacher: Teacher, records: list[np.ndarray], budgets: Sequence[int]
) -> dict[int, Plan]:
    statistics = estimate(job, teacher, records)

    def plans(nfe: int) -> Iterator[Plan]:
        # Where pixels differ much, pooled statistics misjudge the long way on from the last call.
        last = job.subject.plan(nfe, DPMSolverV3(statistics)).rows[-1].level.lam
        lam = np.linspace(statistics.lam[0], max(last, statistics.lam[1]), len(statistics.lam))
        for table in statistics, Statistics(lam, *statistics.at(lam)):
            for points, *pseudo in VARIANTS:
                yield job.subject.plan(nfe, DPMSolverV3(table, points, True, *pseudo))

    def error(plan: Plan) -> float:
        trials = job.first(TRIAL_SAMPLES, records)
        errors = [job.errors(plan, seeds, record[-1]).sum() for seeds, record in trials.items()]
        return float(job.processes.total(errors))

    return {nfe: min(plans(nfe), key=error) for nfe in budgets}


def estimate(job: Job, teacher: Teacher, records: Sequence[np.ndarray]) -> Statistics:
    levels = [level for level in teacher.levels if level.alpha]
    lam = np.array([level.lam for level in levels])
    picks = np.unique(np.linspace(0, len(levels) - 1, PROBES).round().astype(int))
    gains = []
    for seeds, record in zip(job.batches(job.seeds), records, strict=True):
        compute = partial(_probe, job, teacher, record, seeds, [levels[i] for i in picks])
        name = f"jacobian-{teacher.plan.nfe}-{seeds.start}-{seeds.stop}"
        gains.append(job.piece(name, (2 * len(picks) + 1) * len(seeds), compute)["gains"])
    # l = beta d(eps)/dx = 1 - alpha d(x0)/dx.
    gain = job.processes.total(gains) / len(job.seeds)
    # The gain falls as 1 / sigma^2, so interpolate what is left without that.
    decay = expit(2 * lam).reshape((-1,) + (1,) * (gain.ndim - 1))
    linear = 1 - decay * make_interp_spline(lam[picks], gain / decay[picks], k=1)(lam)

    def f_values(record: np.ndarray) -> Floats:
        states = combined(np.array([teacher.state_weights(e) / e.alpha for e in levels]), record)
        data = combined(np.array([teacher.data_weights(e) for e in levels]), record)
        return np.asarray((1 - linear[:, None]) * states - data)

    sums = []
    for f in map(f_values, records):
        change = np.gradient(f, lam, axis=0)
        sums.append(np.stack([_pooled(job, v) for v in (f, change, f * f, f * change)]))
    mean, mean_change, square, product = job.processes.total(sums) / len(job.seeds)
    # Where l has made f nearly constant, the slope is noise over noise. So lean towards l - 1,
    # which both data and noise prediction obey.
    prior = 1e-3 * job.processes.total([record[-1].var() * record.shape[1] for record in records])
    prior = prior / len(job.seeds) + 1e-20
    scaling = (product - mean * mean_change + prior * (linear - 1)) / (square - mean**2 + prior)
    scaling = gaussian_filter1d(scaling, 1.0, axis=0, mode="nearest")
    bias = gaussian_filter1d(mean_change - scaling * mean, 1.0, axis=0, mode="nearest")
    table = np.linspace(lam[0], lam[-1], 1201)
    return Statistics(table, *Statistics(lam, linear, scaling, bias).at(table))


def _probe(
    job: Job, teacher: Teacher, record: np.ndarray, seeds: range, levels: Sequence[Level]
) -> Arrays:
    """Hutchinson's estimate of the diagonal of alpha d(x0)/dx, by central differences."""
    rng = np.random.default_rng(seeds.start)
    twice = itertools.chain.from_iterable((level, level) for level in levels)
    gains = []
    with closing(job.subject.calls([teacher.levels[0], *twice], seeds)) as calls:
        next(calls)  # a run always begins on its own noise
        job.spend(len(seeds))
        for level in levels:
            x = combined(teacher.state_weights(level), record)
            signs, size = rng.choice(np.array([-1, 1], np.float32), x.shape), STEP * level.beta
            change = calls.send(x + size * signs)[1] - calls.send(x - size * signs)[1]
            gains.append(level.alpha * change * signs / (2 * size))
            job.spend(2 * len(seeds))
    return {"gains": _pooled(job, np.stack(gains))}


def _pooled(job: Job, values: np.ndarray) -> Floats:
    """(levels, samples, ...) summed over samples, and averaged over all but the channel axis."""
    layout = job.subject.layout
    channel = layout.axes[0] if layout.split == layout.shape else None
    others = tuple(1 + axis for axis in range(len(layout.shape)) if axis != channel)
    return np.asarray(values.sum(1, dtype=np.float64).mean(others, keepdims=True))
