"""Fitting plans to one model, with forward passes only and no data set."""

import math
import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from tqdm.auto import tqdm

from fewstep.calibration import banded, check, residual, statistics
from fewstep.calibration.job import Job
from fewstep.calibration.teacher import Teacher, teacher_plan
from fewstep.checks import check_count, check_counts, check_name
from fewstep.files import StrPath
from fewstep.fitted import Calibration
from fewstep.plan import Plan
from fewstep.processes import Processes
from fewstep.store import Store
from fewstep.subject import Subject
from fewstep.thresholds import Clip, DynamicThreshold

MOST_CALLS, MOST_CALLS_IN_ALL = 32, 72  # the second keeps a file under 1 MB
MOST_SAMPLES = 8192
FIRST_SEED = 2**31  # far from the seeds that people sample and measure with


class Method(Protocol):
    def cost(self, budgets: Sequence[int], samples: int) -> int:
        """Its most evaluations, besides the teacher's."""

    def fit(
        self, job: Job, teacher: Teacher, records: list[np.ndarray], budgets: Sequence[int]
    ) -> dict[int, Plan]: ...


METHODS: dict[str, Method] = {"bands": banded, "residual": residual, "dpm-v3": statistics}


def check_budgets(nfe: Any) -> list[int]:
    budgets = check_counts("A calibration's nfe", nfe, MOST_CALLS)
    if not 0 < sum(budgets) <= MOST_CALLS_IN_ALL:
        raise ValueError(
            f"A calibration holds budgets that add up to between 1 and {MOST_CALLS_IN_ALL}, "
            f"not {sum(budgets)}."
        )
    return budgets


def fitting_seeds(seed: int, samples: int | None, default: int = 32) -> range:
    first = FIRST_SEED + 2 * MOST_SAMPLES * check_count("seed", seed, 100_000, least=0)
    count = default if samples is None else check_count("samples", samples, MOST_SAMPLES, least=8)
    return range(first, first + count)


def _default_samples(size: int) -> int:
    """Small states give the fit few numbers each, and are cheap. The smallest fit recalls too."""
    return 2048 if size <= 256 else max(16 * (12_288 // size), 32)


def calibrate_subject(
    subject: Subject,
    budgets: Sequence[int],
    method: str,
    samples: int | None,
    seed: int,
    resume: StrPath | None,
    processes: Processes,
    progress: bool,
) -> Calibration:
    method = check_name("method", method, METHODS)
    if not isinstance(subject.threshold, Clip | DynamicThreshold | None):
        raise ValueError("A calibration can only store a Clip or a DynamicThreshold.")
    teacher = Teacher(teacher_plan(subject, max(40, 4 * max(budgets))))
    if teacher.plan.nfe <= max(budgets):
        raise ValueError(f"This schedule has only {teacher.plan.nfe} times: lower nfe.")
    size = math.prod(subject.layout.shape)
    fitted = fitting_seeds(seed, samples, _default_samples(size))
    samples = len(fitted)
    held_out = range(fitted.stop, fitted.stop + max(samples // 4, 8))
    cost = teacher.plan.nfe * samples + METHODS[method].cost(budgets, samples)
    cost += check.cost(budgets, teacher, len(held_out))

    quiet = not progress or processes.rank > 0
    if not quiet:
        print(
            f"Calibrating for nfe={list(budgets)}: at most {cost:,} evaluations (model calls times "
            f"samples), and {4e-6 * size * samples * (teacher.plan.nfe + 2):,.0f} MB of teacher.",
            file=sys.stderr,
        )
        if subject.conditions > samples:
            print(f"It fits on {samples} of the {subject.conditions} conditions.", file=sys.stderr)
    with tqdm(total=cost, desc="calibrating", unit="eval", disable=quiet, smoothing=0) as bar:
        job = Job(subject, Store(resume, subject), processes, bar, fitted)
        records = [teacher.record(job, batch) for batch in job.batches(fitted)]
        plans = METHODS[method].fit(job, teacher, records, budgets)
        del records
        plans, scores = check.checked(job, teacher, plans, held_out)
        bar.total = bar.n  # a search that has settled skips its last rounds
    spent = int(processes.total([job.evaluations]))
    shape, top = subject.layout.shape, teacher.levels[0]
    calibration = Calibration(
        method, shape, top, plans, scores, spent, subject.threshold, subject.guidance
    )
    if not quiet:
        print(calibration, file=sys.stderr)
    return calibration
