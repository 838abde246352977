"""The default method: a searched grid, with weights for each frequency band."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

import numpy as np

from fewstep.calibration.job import Job
from fewstep.calibration.search import Nodes, Surrogate, candidates
from fewstep.calibration.space import Space, principal_bands
from fewstep.calibration.student import fit_student, fitted_plan
from fewstep.calibration.teacher import Teacher
from fewstep.plan import Plan
from fewstep.schedules import Level
from fewstep.store import Arrays

# Each budget tries one grid on the real model for each of these. See `Surrogate`.
CAUTIONS = (0.6, 0.8, 0.45)
# The first call sees the start noise, but says more about the sample if told a lower sigma.
OPENING_SIGMAS = (80, 40, 20, 12, 8, 5)


def cost(budgets: Sequence[int], samples: int) -> int:
    return (len(OPENING_SIGMAS) + len(CAUTIONS) * sum(budgets)) * samples


def fit(
    job: Job, teacher: Teacher, records: list[np.ndarray], budgets: Sequence[int]
) -> dict[int, Plan]:
    """Alternate: search on the surrogate, fit on the model, correct the surrogate."""
    processes = job.processes
    bands = principal_bands(job.subject.layout, [record[-1] for record in records], processes)
    space = Space(bands, processes)
    levels = candidates(job.subject.schedule, teacher.levels)
    inverse_sigmas = [level.alpha / level.beta for level in levels[:-1]]
    found = np.searchsorted(inverse_sigmas, 1 / np.array(OPENING_SIGMAS))
    # A lower opening leaves out the data's mean, which the fit must then learn to put back.
    openings = () if job.few_conditions else tuple(sorted(set(found.tolist()) - {0}))
    for index, seeds in enumerate(job.batches(job.seeds)):  # in place, to hold one copy
        opened = [_opening(job, levels[node], seeds) for node in openings]
        records[index] = np.stack([space.forward(array) for array in (*records[index], *opened)])
    evenly = [np.ones(record.shape[1]) for record in records]
    gram = space.gram(records, evenly, space.means(records, evenly))
    surrogate = Surrogate(teacher, levels, openings, gram / (len(job.seeds) * space.labels.size))
    records = [record[: teacher.plan.nfe + 2] for record in records]
    fits: dict[int, dict[Nodes, Arrays]] = {nfe: {} for nfe in budgets}

    def best(nfe: int) -> Nodes:
        return min(fits[nfe], key=lambda nodes: float(fits[nfe][nodes]["error"]))

    def grid(nodes: Nodes) -> list[Level]:
        return [*(levels[node] for node in nodes), teacher.plan.end]

    for caution in CAUTIONS:
        for nfe in budgets:
            nodes = surrogate.best_grid(nfe, caution, best(nfe) if fits[nfe] else None)
            nodes = processes.gather(nodes)[0]  # machines may round differently
            if nodes not in fits[nfe]:
                key = "fit", teacher.plan.nfe, job.seeds.start, job.seeds.stop, *nodes
                compute = partial(fit_student, job, teacher, records, space, grid(nodes))
                own = nfe * sum(map(len, evenly))
                fits[nfe][nodes] = result = job.joint_piece("-".join(map(str, key)), own, compute)
                surrogate.learn(nodes, result["gains"], result["scatter"])
    return {nfe: fitted_plan(fits[nfe][best(nfe)], grid(best(nfe)), space) for nfe in budgets}


def _opening(job: Job, level: Level, seeds: range) -> np.ndarray:
    def compute() -> Arrays:
        with closing(job.subject.calls([level], seeds)) as calls:
            data = next(calls)[1]
        job.spend(len(seeds))
        return {"data": data}

    return job.piece(f"opening-{level.time}-{seeds.start}-{seeds.stop}", len(seeds), compute)[
        "data"
    ]
