"""Measuring solvers on one model, against its converged samples."""

import math
import sys
import time
from functools import partial
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from fewstep.calibration.teacher import teacher_plan
from fewstep.checks import check_count, check_counts
from fewstep.comparison.contenders import Entry, entries, plan_entry
from fewstep.comparison.results import Comparison, Result
from fewstep.files import StrPath
from fewstep.metrics import energy_distance, sample_errors
from fewstep.store import Arrays, Store
from fewstep.subject import Subject

MOST_SAMPLES = 4096
PICTURED = 8


class Runner:
    """Runs entries on fixed seeds, a batch at a time, and keeps each finished batch."""

    def __init__(self, subject: Subject, seeds: range, cache: StrPath | None, bar: Any) -> None:
        self._batches, self._bar = subject.batches(seeds), bar
        self._store = Store(cache, subject)

    def __call__(self, entry: Entry) -> tuple[np.ndarray, int, float]:
        """The samples, the calls made, and the seconds for each sample."""
        parts = []
        for seeds in self._batches:
            name = f"{entry.key}-{seeds.start}-{seeds.stop}"
            parts.append(self._store.fetch(name, partial(_timed, entry, seeds)))
            self._bar.update(entry.nfe * len(seeds))
        samples = np.concatenate([part["samples"] for part in parts])
        if not np.isfinite(samples).all():
            raise FloatingPointError("Its samples hold NaN or infinity.")
        seconds = sum(float(part["seconds"]) for part in parts) / len(samples)
        return samples, int(parts[0]["calls"]), seconds


def _timed(entry: Entry, seeds: range) -> Arrays:
    began = time.perf_counter()
    samples, calls = entry.solve(seeds)
    seconds = time.perf_counter() - began
    return {"samples": samples, "calls": np.array(calls), "seconds": np.array(seconds)}


def check_request(nfe: Any, samples: int, reference_nfe: int, tolerance: float | None) -> list[int]:
    budgets = check_counts("nfe", nfe)
    check_count("samples", samples, MOST_SAMPLES, least=4)
    if not budgets or check_count("reference_nfe", reference_nfe) < 2 * budgets[-1]:
        raise ValueError(
            f"Give at least one nfe, and a reference of twice the largest or more: got "
            f"{budgets} and {reference_nfe}."
        )
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be positive, not {tolerance}.")
    return budgets


def compare_subject(
    subject: Subject,
    solvers: Any,
    budgets: list[int],
    seeds: range,
    reference_nfe: int,
    tolerance: float | None,
    cache: StrPath | None,
    progress: bool,
    title: str,
) -> Comparison:
    contenders = entries(subject, solvers, budgets)
    check_request([entry.nfe for entry in contenders], len(seeds), reference_nfe, tolerance)
    converged = plan_entry(subject, "converged", teacher_plan(subject, reference_nfe))
    halved = plan_entry(subject, "halved", teacher_plan(subject, converged.nfe // 2))
    cost = sum(entry.nfe for entry in (converged, halved, *contenders)) * len(seeds)
    if progress:
        print(
            f"Comparing {len(contenders)} settings on {len(seeds)} samples: {cost:,} evaluations "
            "(model calls times samples), less what is cached.",
            file=sys.stderr,
        )
    results, failures, shown = [], {}, {}
    with tqdm(
        total=cost, desc="comparing", unit="eval", disable=not progress, smoothing=0.1
    ) as bar:
        run = Runner(subject, seeds, cache, bar)
        reference = run(converged)[0]
        moved = float(sample_errors(run(halved)[0], reference).mean())
        shown[f"converged, {converged.nfe} calls"] = reference[:PICTURED]
        for entry in contenders:
            try:
                samples, calls, seconds = run(entry)
            except Exception as error:
                # diffusers breaks in many ways on grids that it does not expect.
                if not (entry.foreign or isinstance(error, FloatingPointError)):
                    raise
                failures[f"{entry.name}, {entry.nfe} calls"] = f"{type(error).__name__}: {error}"
                continue
            results.append(_result(entry, calls, samples, reference, seconds))
            shown[f"{entry.name}, {calls} calls"] = samples[:PICTURED].copy()
    spread = float(np.sqrt(reference.var(axis=0, ddof=1).mean()))
    pictured = seeds[:PICTURED]
    return Comparison(
        title,
        len(seeds),
        converged.nfe,
        moved,
        float(tolerance or 0.05 * spread),
        results,
        failures,
        [subject.caption(seed) for seed in pictured],
        shown,
        partial(_pictures, subject, pictured),
    )


def _result(
    entry: Entry, calls: int, samples: np.ndarray, reference: np.ndarray, seconds: float
) -> Result:
    errors = sample_errors(samples, reference)
    mean, spread = float(errors.mean()), float(errors.std(ddof=1)) / math.sqrt(len(errors))
    error, error_se = (None, None) if entry.stochastic else (mean, spread)
    distance, distance_se = energy_distance(samples, reference)
    return Result(entry.name, calls, error, error_se, distance, distance_se, seconds, entry.code)


def _pictures(subject: Subject, seeds: range, samples: np.ndarray) -> np.ndarray | None:
    parts = []
    for batch in subject.batches(seeds):
        part = subject.pictures(samples[batch.start - seeds.start :][: len(batch)], batch)
        if part is None:
            return None
        parts.append(part)
    return np.concatenate(parts)
