"""Fitting a step's gate and recall to what its linear weights miss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fewstep.arrays import NUMPY
from fewstep.calibration.job import Job
from fewstep.calibration.regression import (
    as_stored,
    emphasis,
    least_squares,
    principal_axes,
    with_fixed_signs,
)
from fewstep.conditions import spread_rows
from fewstep.corrections import INPUTS, Gate, Recall, features, gated
from fewstep.processes import Processes
from fewstep.schedules import Floats
from fewstep.subject import Subject

# With more numbers in a state, or fewer samples, both terms learn more noise than signal.
LARGEST_CORRECTED, FEWEST_CORRECTED = 1024, 256
POWERS = 6
ROW_OVERHEAD = 200  # a row's gate and the description of both terms, in float16 numbers
MOST_AXES, MOST_BUMPS, MOST_PATTERNS = 24, 256, 48
RIDGES = 10.0 ** np.arange(-6, 1)  # as shares of the largest eigenvalue
LEAST_GAIN = 0.005  # for which a recall is worth its time
BLOCK = 64  # samples whose gate features are held at once
MOST_FOLDS = 10
# The share of use that is expected to fall outside the listed conditions.
NEW_CONDITIONS, NEW_LABELS = 1.0, 0.03


class Step(NamedTuple):
    """One batch at one step. All but `miss` are the terms' inputs, in order."""

    miss: np.ndarray
    data: np.ndarray
    guess: np.ndarray
    state: np.ndarray
    earlier: np.ndarray


class Folds(NamedTuple):
    """Groups of conditions, each left out in turn: a term can learn a few conditions by heart."""

    members: list[np.ndarray]  # the samples of each; there is one for an unconditional model
    share: float

    @classmethod
    def of(cls, subject: Subject, seeds: range) -> Self:
        groups = np.array(spread_rows(seeds, subject.conditions)) % MOST_FOLDS
        members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        return cls(members, NEW_LABELS if subject.labelled else NEW_CONDITIONS)

    @property
    def left_out(self) -> list[np.ndarray]:
        return self.members if len(self.members) > 1 else []

    def risk(self, seen: Floats, unseen: Sequence[Floats] = ()) -> float:
        """The mean length of the misses: on fitted conditions, and on each fold when left out."""
        old, new = (np.linalg.norm(x, axis=1) for x in (seen, np.concatenate(unseen or [seen])))
        return float((1 - self.share) * old.mean() + self.share * new.mean())


@dataclass(frozen=True)
class Corrector:
    job: Job
    axes: Floats
    bumps: int
    patterns: int

    @classmethod
    def of(cls, job: Job, samples: Sequence[np.ndarray], rows: int, room: int) -> Self | None:
        """`room` is how many bytes the recalls of all `rows` may add to the file."""
        size, count = math.prod(job.subject.layout.shape), len(job.seeds)
        # Both terms depend on where the data lie, which a few conditions do not show.
        if size > LARGEST_CORRECTED or count < FEWEST_CORRECTED or job.few_conditions:
            return None
        flat = [x.reshape(len(x), -1).astype(np.float64) for x in samples]
        mean = job.processes.total([x.sum(0) for x in flat]) / count
        axes = principal_axes([(x - mean).T for x in flat], job.processes)[:MOST_AXES].T
        coordinates = INPUTS * axes.shape[1]
        halves = (room - 4 * axes.size) // (2 * rows) - 2 * coordinates - ROW_OVERHEAD
        patterns = min(MOST_PATTERNS, size, 2 * halves // (3 * (size + coordinates)))
        if patterns < 1:
            return None
        bumps = (halves - patterns * (size + coordinates)) // (patterns + axes.shape[1])
        return cls(job, axes, min(bumps, MOST_BUMPS), patterns)

    def fit(
        self, steps: Sequence[Step], seeds: range
    ) -> tuple[Gate, Recall | None, list[np.ndarray]]:
        """Both terms, and their sum on each batch."""
        shares, subject = self.job.batches(seeds), self.job.subject
        whole, folds = self._everyones(steps, shares), Folds.of(subject, seeds)
        gate, total = _fit_gate(whole, folds)
        left, bumps = whole._replace(miss=whole.miss - total), min(self.bumps, len(seeds) // 4)
        recall, guesses = _fit_recall(left, folds, self.axes, bumps, self.patterns)
        sums = (total + guesses).astype(np.float32).reshape(-1, *subject.layout.shape)
        return gate, recall, [sums[s.start - seeds.start : s.stop - seeds.start] for s in shares]

    def _everyones(self, steps: Sequence[Step], shares: Sequence[range]) -> Step:
        """Every process's samples as rows, in the order of their seeds."""
        own = {seeds.start: step for seeds, step in zip(shares, steps, strict=True)}
        found = {start: x for part in self.job.processes.gather(own) for start, x in part.items()}
        whole = np.concatenate([found[start] for start in sorted(found)], 1, dtype=np.float64)
        return Step(*whole.reshape(*whole.shape[:2], -1))


def _fit_gate(step: Step, folds: Folds) -> tuple[Gate, Floats]:
    miss, inputs = step.miss, np.stack(step[1:])
    centre = float(step.data.mean())
    scale = max(float(step.data.std()), 1e-3 * abs(centre), 1e-20)
    root, opening = _root_emphasis(miss), np.tanh((step.data - centre) / scale)

    def gram(rows: np.ndarray) -> Floats:
        columns = [np.stack([np.ones_like(miss[rows]), *inputs[:, rows]]) * root[rows]]
        while len(columns) < POWERS:
            columns.append(columns[-1] * opening[rows])
        flat = np.concatenate([*columns, [miss[rows] * root[rows]]]).reshape(-1, miss[rows].size)
        return np.asarray(flat @ flat.T)

    def solved(total: Floats, rows: np.ndarray | slice) -> tuple[Gate, Floats]:
        weights = as_stored(least_squares(total, ridge=1e-9)).reshape(POWERS, -1)
        fitted = Gate(centre, scale, weights)
        return fitted, gated(fitted.bound(NUMPY, miss), inputs[:, rows], NUMPY)

    blocks = (np.array_split(rows, len(rows) // BLOCK + 1) for rows in folds.members)
    grams = np.array([sum(map(gram, fold)) for fold in blocks])
    fitted, guesses = solved(grams.sum(0), slice(None))
    rests = zip(folds.left_out, grams.sum(0) - grams, strict=False)
    unseen = [miss[rows] - solved(rest, rows)[1] for rows, rest in rests]
    if folds.risk(miss - guesses, unseen) < folds.risk(miss):
        return fitted, guesses
    return fitted._replace(weights=0 * fitted.weights), np.zeros_like(miss)


def _fit_recall(
    step: Step, folds: Folds, axes: Floats, bumps: int, patterns: int
) -> tuple[Recall | None, Floats]:
    """Ridge regression, and its guess for each sample had that sample been left out.

    Those guesses choose the ridge, and make the states that the next step is fitted on as wrong
    as those of new samples will be.
    """
    miss, inputs = step.miss, np.stack(step[1:])
    points = (inputs @ axes).swapaxes(0, 1)
    spreads = np.sqrt(points.var(0).sum(1))
    # An input can be the same in every sample, up to rounding, like a flow's first prediction.
    varies = spreads > 1e-3 * np.sqrt(np.square(points).mean((0, 2)))
    origins, scales = as_stored(points.mean(0)), as_stored(varies / (spreads + 1e-30))
    centres = as_stored((points[:bumps, 0] - origins[0]) * scales[0], np.float16)
    recall = Recall(origins, scales, 0.0, centres, np.zeros(0), np.zeros(0))
    root = _root_emphasis(miss)
    design = root * features(recall.bound(axes, NUMPY, miss), inputs, NUMPY)
    squares, right = np.linalg.eigh(design.T @ design)
    rotated, wanted = design @ right, root * miss
    products = rotated.T @ wanted

    unseen: list[list[Floats]] = [[] for _ in RIDGES]
    for rows in folds.left_out:
        own = rotated[rows]
        rest, turn = np.linalg.eigh(np.diag(squares) - own.T @ own)
        turned, others = own @ turn / root[rows], turn.T @ (products - own.T @ wanted[rows])
        for ridge, misses in zip(RIDGES, unseen, strict=True):
            misses.append(miss[rows] - turned / (rest + ridge * squares[-1]) @ others)

    def trial(ridge: float, misses: list[Floats]) -> tuple[float, Floats, Floats]:
        inverse = 1 / (squares + ridge * squares[-1])
        values = inverse[:, None] * products
        left = (wanted - rotated @ values) / (1 - rotated**2 @ inverse)[:, None] / root
        return folds.risk(left, misses), values, left

    risk, values, left = min(map(trial, RIDGES, unseen), key=lambda result: result[0])
    if not risk < (1 - LEAST_GAIN) * folds.risk(miss):
        return None, np.zeros_like(miss)
    strongest = np.linalg.svd(np.sqrt(abs(squares))[:, None] * values, full_matrices=False)[2]
    kept = as_stored(with_fixed_signs(strongest[:patterns]), np.float16)
    values = right @ values @ kept.T
    gain = float(abs(values).max())
    values = as_stored(values / gain, np.float16)
    return recall._replace(gain=gain, values=values, patterns=kept), (miss - left) @ kept.T @ kept


def _root_emphasis(miss: Floats) -> Floats:
    return np.sqrt(emphasis([miss], Processes())[0])[:, None]
