"""Fitting a plan step by step, on the states that it reaches itself."""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from fewstep.bands import Bands
from fewstep.calibration.job import Job
from fewstep.calibration.nonlinear import Corrector, Step
from fewstep.calibration.regression import bounded_least_squares, emphasis, mean_error
from fewstep.calibration.slips import Response, feedback, inflation, response_sums
from fewstep.calibration.space import Space
from fewstep.calibration.teacher import Teacher, combined
from fewstep.corrections import Gate, Recall
from fewstep.plan import START, Plan, Row, correction_of
from fewstep.schedules import Floats, Level
from fewstep.solvers.weights import kernel
from fewstep.store import Arrays
from fewstep.subject import Calls
from fewstep.targets import DATA

WINDOW = 10  # past predictions that a step reads, besides the start noise
MOST_WEIGHT = 5.0  # on a prediction; trained networks seldom want more


def _sources(index: int, corrected: bool) -> list[int]:
    rows = range(max(index + 1 - WINDOW, 0), index + 1)
    # A correction anticipates later predictions, so the steps that have them take much of it back.
    return [START, *rows, *map(correction_of, rows[:-1] if corrected else ())]


def linear_numbers(bands: Bands, budgets: Sequence[int]) -> int:
    """How many numbers a file holds for the weights and offsets of these budgets."""
    reads = sum(len(_sources(index, True)) for nfe in budgets for index in range(nfe))
    return reads * bands.count + sum(budgets) * math.prod(bands.offset_shape)


def fitted_plan(fit: Arrays, levels: Sequence[Level], bands: Bands, axes: Floats | None) -> Plan:
    def part(kind: Any, index: int) -> Any:
        names = _names(kind, index)
        if names[0] not in fit:
            return None
        return kind(*(fit[name] if fit[name].ndim else float(fit[name]) for name in names))

    rows = []
    for index, (start, end) in enumerate(itertools.pairwise(levels)):
        weights = fit[f"weights-{index}"].astype(np.float64)
        offset = fit[f"offset-{index}"].astype(np.float64).reshape(bands.offset_shape)
        terms = {"offset": offset, "gate": part(Gate, index), "recall": part(Recall, index)}
        history = tuple(zip(_sources(index, terms["gate"] is not None), weights, strict=True))
        rows.append(Row(start, DATA, kernel(start, end).keep, history, **terms))
    return Plan(tuple(rows), levels[-1], bands, axes)


def _names(kind: Any, index: int) -> list[str]:
    return [f"{kind.__name__}-{field}-{index}" for field in kind._fields]


class _Batch:
    """One batch of the student's run, with what its next step reads."""

    _data: np.ndarray
    _guess: np.ndarray

    def __init__(self, calls: Calls, record: np.ndarray, space: Space) -> None:
        self._calls, self._record, self._space = calls, record, space
        self._history: dict[int, np.ndarray] = {}
        self._meant: np.ndarray | float = 0.0  # the slip that the last step aimed for

    def call(self, index: int) -> None:
        x, data = self._calls.send(self._guess) if index else next(self._calls)
        self._earlier, self._x, self._data = self._data if index else x, x, data
        self._state, self._history[index] = map(self._space.forward, (self._x, self._data))
        self._history.setdefault(START, self._state)
        if index >= WINDOW:
            del self._history[index - WINDOW]
            self._history.pop(correction_of(index - WINDOW), None)

    def compared(
        self, index: int, truths: Floats, sources: Sequence[int], keep: float, against: float
    ) -> tuple[np.ndarray, Floats]:
        """The step's inputs stacked with its target, and the sums of the call's response.

        `truths` are from `_truths`. The target is the teacher's next state with its surplus noise,
        less `against` times the call's unmeant slip.
        """
        true_state, true_data, target, surplus = combined(truths, self._record)
        slip, effect = self._state - true_state, self._history[index] - true_data
        self._meant = surplus + against * (self._meant - slip)
        target += self._meant - keep * self._state
        stack = np.stack([*(self._history[i] for i in sources), target])
        return stack, response_sums(slip, effect, self._space)

    def advance(self, keep: float, guess: np.ndarray) -> None:
        self._guess = keep * self._x + self._space.inverse(guess)

    def step(self, miss: np.ndarray) -> Step:
        return Step(miss, self._data, self._guess, self._x, self._earlier)

    def correct(self, index: int, correction: np.ndarray) -> None:
        self._history[correction_of(index)] = self._space.forward(correction)
        self._guess += correction


def _truths(teacher: Teacher, start: Level, end: Level, miss: float) -> Floats:
    """Weights on a record: the state, prediction, next state, and the noise to add to that."""
    following = teacher.state_weights(end)
    noise = following - end.alpha * teacher.data_weights(end) if end.beta else 0 * following
    reads = teacher.state_weights(start), teacher.data_weights(start)
    return np.stack([*reads, following, inflation(start, end, miss) * noise])


def fit_student(
    job: Job,
    teacher: Teacher,
    records: Sequence[np.ndarray],
    space: Space,
    corrector: Corrector | None,
    levels: Sequence[Level],
    seeds: range,
) -> Arrays:
    """Each step keeps DDIM's share of its state, and regresses the rest of the teacher's state.

    So it also repairs what earlier steps got wrong. Besides the weights and the final error, the
    result holds each call's response. `seeds` are the job's, or the first of them.
    """
    fit: Arrays = {}
    responses, shares, error = [], job.first(len(seeds), records), 0.0
    with ExitStack() as stack:
        batches = []
        for share, record in shares.items():
            calls = stack.enter_context(closing(job.subject.calls(levels[:-1], share)))
            batches.append(_Batch(calls, np.ascontiguousarray(record), space))
        for index, (start, end) in enumerate(itertools.pairwise(levels)):
            for batch, share in zip(batches, shares, strict=True):
                batch.call(index)
                job.spend(len(share))
            ddim, sources = kernel(start, end), _sources(index, corrector is not None)
            truths = _truths(teacher, start, end, error)
            # An opening's level is too far from the next for their answers to cancel.
            against = feedback(start, end) if index else 0.0
            compared = [b.compared(index, truths, sources, ddim.keep, against) for b in batches]
            responses.append(Response.of(job.processes.total([s for _, s in compared]), start))
            # True of any model: moving every prediction moves the state as it would move DDIM's.
            tie = np.array([0, *[1] * (len(sources) - 1), ddim.gain])
            weights, offset, guesses, misses = _regress(
                [arrays for arrays, _ in compared], space, tie if job.few_conditions else None
            )
            del compared
            fit[f"weights-{index}"], fit[f"offset-{index}"] = weights, offset
            for batch, guess in zip(batches, guesses, strict=True):
                batch.advance(ddim.keep, guess)
            if corrector:
                misses = list(map(space.inverse, misses))
                *terms, sums = corrector.fit(list(map(_Batch.step, batches, misses)), seeds)
                for term in filter(None, terms):
                    fit.update(zip(_names(type(term), index), map(np.asarray, term), strict=True))
                for batch, miss, correction in zip(batches, misses, sums, strict=True):
                    batch.correct(index, correction)
                    miss -= correction
            error = mean_error(misses, job.processes)[0]
    fit["gains"], fit["scatter"] = map(np.array, zip(*responses, strict=True))
    fit["error"] = np.array(error)
    return fit


def _regress(
    stacks: Sequence[np.ndarray], space: Space, tie: Floats | None
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """Predict the last array of each stack from the others: weights, offset, guesses, misses.

    `tie` is one more value for each array, which every band's weights must predict too.
    """
    emphases = [np.ones(stack.shape[1]) for stack in stacks]
    for _ in range(2):  # the second pass discounts the samples that the first fitted worst
        means = space.means(stacks, emphases)
        gram = space.gram(stacks, emphases, means)
        if tie is not None:
            gram += np.einsum("bii->b", gram)[:, None, None] * np.outer(tie, tie)
        weights = bounded_least_squares(gram, MOST_WEIGHT).T.astype(np.float32)
        spread = weights.take(space.labels, axis=1)
        guesses = [np.einsum("kc,knc->nc", spread, stack[:-1]) for stack in stacks]
        misses = [stack[-1] - guess for stack, guess in zip(stacks, guesses, strict=True)]
        offset = _shrunk_mean(misses, emphases, space).astype(np.float32)
        for guess, miss in zip(guesses, misses, strict=True):
            guess[:, space.low] += offset
            miss[:, space.low] -= offset
        emphases = emphasis(misses, space.processes)
    return weights, offset, guesses, misses


def _shrunk_mean(misses: Sequence[np.ndarray], emphases: Sequence[Floats], space: Space) -> Floats:
    """Each coefficient's mean, shrunk in each band by how much of it is sampling noise."""
    mean, square = space.means([np.stack([miss, miss**2]) for miss in misses], emphases)
    count = space.processes.total([len(miss) for miss in misses])
    bands = space.labels[space.low[0]]
    noise, signal = np.bincount(bands, (square - mean**2) / count), np.bincount(bands, mean**2)
    return np.asarray(mean * np.clip(1 - noise / np.maximum(signal, 1e-30), 0, 1)[bands])
