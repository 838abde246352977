"""The default method: a searched grid, with weights for each frequency band."""

from collections.abc import Sequence
from contextlib import closing
from functools import cache, partial

import numpy as np

from fewstep.calibration.job import Job
from fewstep.calibration.nonlinear import Corrector
from fewstep.calibration.search import Nodes, Search, Surrogate, candidates
from fewstep.calibration.space import Space, principal_bands
from fewstep.calibration.student import fit_student, fitted_plan, linear_numbers
from fewstep.calibration.teacher import Teacher
from fewstep.plan import Plan
from fewstep.schedules import Level
from fewstep.store import Arrays

FITS = 3  # what a budget may cost, in runs on every sample
# The first call sees the start noise, but says more about the sample if told a lower sigma.
OPENING_SIGMAS = (80, 50, 32, 20, 12, 8, 5)
SPREAD = 0.3  # between samples, in the log of the ratio of two good grids' errors
FILE_BYTES = 940_000  # which leaves room for the description in 1 MB


def cost(budgets: Sequence[int], samples: int) -> int:
    return (len(OPENING_SIGMAS) + FITS * sum(budgets)) * samples


def _trials(samples: int) -> tuple[int, int]:
    """On how many samples a grid is tried, and how many grids. The best is then fitted to all."""
    few = max(samples // 8, 16)
    return (few, (FITS - 1) * samples // few) if 2 * few <= samples else (samples, FITS)


def fit(
    job: Job, teacher: Teacher, records: list[np.ndarray], budgets: Sequence[int]
) -> dict[int, Plan]:
    """Alternate: search on the surrogate, try on the model, correct the surrogate."""
    processes = job.processes
    bands = principal_bands(job.subject.layout, [record[-1] for record in records], processes)
    room = FILE_BYTES - 4 * linear_numbers(bands, budgets)
    corrector = Corrector.of(job, [record[-1] for record in records], sum(budgets), room)
    axes = corrector.axes if corrector else None
    sizes = *bands.corner, *((corrector.bumps, corrector.patterns) if corrector else (0, 0))
    space = Space(bands, processes)
    levels = candidates(job.subject.schedule, teacher.levels)
    inverse_sigmas = [level.alpha / level.beta for level in levels[:-1]]
    found = np.searchsorted(inverse_sigmas, 1 / np.array(OPENING_SIGMAS))
    # A lower opening leaves out the data's mean, which the fit must then learn to put back.
    openings = () if job.few_conditions else tuple(sorted(set(found.tolist()) - {0}))
    for index, seeds in enumerate(job.batches(job.seeds)):  # in place, to hold one copy
        opened = [_opening(job, levels[node], seeds) for node in openings]
        records[index] = np.stack([space.forward(array) for array in (*records[index], *opened)])

    def surrogate_on(count: int) -> Surrogate:
        stacks = list(job.first(count, records).values())
        evenly = [np.ones(stack.shape[1]) for stack in stacks]
        gram = space.gram(stacks, evenly, space.means(stacks, evenly))
        return Surrogate(teacher, levels, openings, gram / (count * space.labels.size))

    trial_samples, trials = _trials(len(job.seeds))
    surrogates = surrogate_on(len(job.seeds)), surrogate_on(trial_samples)
    records = [record[: teacher.plan.nfe + 2] for record in records]
    chance = SPREAD * (1 / trial_samples - 1 / len(job.seeds)) ** 0.5
    searches = {nfe: Search(*surrogates, nfe, chance) for nfe in budgets}

    def grid(nodes: Nodes) -> list[Level]:
        return [*(levels[node] for node in nodes), teacher.plan.end]

    @cache
    def fitted(nodes: Nodes, count: int) -> Arrays:
        seeds = job.seeds[:count]
        key = "fit", teacher.plan.nfe, job.seeds.start, job.seeds.stop, count, *sizes, *nodes
        compute = partial(fit_student, job, teacher, records, space, corrector, grid(nodes), seeds)
        cost = len(nodes) * sum(map(len, job.batches(seeds)))
        return job.joint_piece("-".join(map(str, key)), cost, compute)

    for _ in range(trials):
        for search in searches.values():
            nodes = processes.gather(search.proposal())[0]  # machines may round differently
            trial = fitted(nodes, trial_samples)
            search.errors[nodes] = float(trial["error"])
            for surrogate in surrogates:
                surrogate.learn(nodes, trial)
    best = processes.gather([search.best() for search in searches.values()])[0]
    return {len(n): fitted_plan(fitted(n, len(job.seeds)), grid(n), bands, axes) for n in best}


def _opening(job: Job, level: Level, seeds: range) -> np.ndarray:
    def compute() -> Arrays:
        with closing(job.subject.calls([level], seeds)) as calls:
            data = next(calls)[1]
        job.spend(len(seeds))
        return {"data": data}

    return job.piece(f"opening-{level.time}-{seeds.start}-{seeds.stop}", len(seeds), compute)[
        "data"
    ]
