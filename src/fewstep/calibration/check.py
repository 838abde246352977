"""Checking fitted plans on fresh noise, against the default solver."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fewstep.calibration.job import Job
from fewstep.calibration.teacher import Teacher
from fewstep.fitted import Score
from fewstep.metrics import calls_to_reach, sample_errors
from fewstep.plan import Plan


def _ladder(budgets: Sequence[int], teacher: Teacher) -> list[int]:
    """Budgets at which the default solver runs. Near the teacher's, it would be flattered."""
    longer = [2 * nfe for nfe in budgets] + [3 * max(budgets)]
    return sorted({*budgets, *(nfe for nfe in longer if nfe <= 0.75 * teacher.plan.nfe)})


def cost(budgets: Sequence[int], teacher: Teacher, samples: int) -> int:
    return (teacher.plan.nfe + sum(budgets) + sum(_ladder(budgets, teacher))) * samples


def checked(
    job: Job, teacher: Teacher, plans: Mapping[int, Plan], seeds: range
) -> tuple[dict[int, Plan], dict[int, Score]]:
    """The plans with their scores. One that does not clearly beat the default is replaced by it."""
    batches = job.batches(seeds)

    def solved(plan: Plan, batch: range) -> np.ndarray:
        name, cost = (
            f"check-{teacher.plan.nfe}-{plan.nfe}-{batch.start}-{batch.stop}",
            plan.nfe * len(batch),
        )
        return job.piece(name, cost, lambda: {"x": job.solve(plan, batch)})["x"]

    def pooled(errors: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(job.processes.gather([e for batch in errors for e in batch]))

    converged = [(batch, solved(teacher.plan, batch)) for batch in batches]
    default = {
        nfe: pooled(
            sample_errors(solved(job.subject.plan(nfe), batch), x) for batch, x in converged
        )
        for nfe in _ladder(list(plans), teacher)
    }
    curve = {nfe: float(values.mean()) for nfe, values in default.items()}
    kept, scores = {}, {}
    for nfe, plan in plans.items():
        own = pooled(job.errors(plan, batch, x) for batch, x in converged)
        gain, error = default[nfe] - own, float(own.mean())
        if gain.mean() > gain.std() / np.sqrt(len(gain)):
            kept[nfe] = plan
            scores[nfe] = Score(error, error, curve[nfe], calls_to_reach(curve, error))
        else:
            kept[nfe] = job.subject.plan(nfe)
            scores[nfe] = Score(curve[nfe], error, curve[nfe], nfe)
    return kept, scores
