"""Searching for a grid, guided by a linear stand-in for the model that costs no calls."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from fewstep.calibration.teacher import Teacher
from fewstep.schedules import Floats, Level, Schedule
from fewstep.store import Arrays

Nodes = tuple[int, ...]  # a grid, as ascending indices into the candidates

HARM = 0.7  # the share of the scatter from a passing slip that the next call leaves uncancelled
USUAL_SCATTER, MOST_SCATTER = 0.65, 0.9  # what exceeds the second is mostly harmless
# In the log of the error: how far off the surrogate may be, and a trial at the least.
DOUBT, LEAST_CHANCE = 0.25, 0.02
REACH = 0.075  # the share of the candidates over which a trial says something
DARING = 0.5  # standard deviations of doubt that count in a grid's favour


class _Profile:
    """Values at each candidate: a guess, corrected by the measurements nearby.

    Without that smoothing, the search would cling to the levels whose measurements were lucky.
    """

    def __init__(self, guess: Floats, most: float) -> None:
        self.values = self._guess = np.clip(guess, 0, most)
        self._most = most
        self._surprises, self._evidence = np.zeros_like(guess), np.full((len(guess), 1), 0.01)

    def learn(self, nodes: Nodes, measured: Floats) -> None:
        count = len(self._guess)
        near = np.exp(-np.square(np.subtract.outer(range(count), nodes) / (REACH * count)) / 2)
        self._surprises += near @ (np.clip(measured, 0, self._most) - self._guess[list(nodes)])
        self._evidence += near.sum(1, keepdims=True)
        self.values = np.clip(self._guess + self._surprises / self._evidence, 0, self._most)


class Surrogate:
    """Predicts the error that `fit_student` would reach on a grid.

    Off the teacher's trajectory by d, the model is taken to move its prediction by a gain times d
    in each band, plus a scatter: a share of that move which no fit can foresee. Every array is
    then a short vector of coordinates in the span of the teacher's record. The lasting part of a
    slip, which the call on it does not reveal, is scattered again by every later call.
    """

    def __init__(
        self, teacher: Teacher, levels: list[Level], openings: Nodes, gram: Floats
    ) -> None:
        """`gram` is that of the teacher's record, followed by the prediction at each opening."""
        self.levels = levels
        values, vectors = np.linalg.eigh(gram)
        root = vectors * np.sqrt(np.maximum(values, 0))[:, None, :]
        record, opened = np.split(root, [teacher.plan.nfe + 2], axis=1)
        ends = [*levels, teacher.plan.end]
        self._states = np.tensordot([teacher.state_weights(e) for e in ends], record, (1, 1))
        self._data = np.tensordot([teacher.data_weights(e) for e in levels], record, (1, 1))
        # Not interpolated: a blend of two answers is better than any that the model would give.
        firsts = self._data[0], *opened.swapaxes(0, 1)
        self.openings = dict(zip((0, *openings), firsts, strict=True))
        self._alpha = np.array([level.alpha for level in levels])
        # Until they are measured, take the gains of the best linear denoiser.
        slopes = _dot(self._data, self._states[:-1]) / (
            _dot(self._states, self._states)[:-1] + 1e-30
        )
        self._gains = _Profile(self._alpha[:, None] * slopes, most=2)
        self._scatter = _Profile(np.full((len(levels), 1), USUAL_SCATTER), MOST_SCATTER)

    def learn(self, nodes: Nodes, trial: Arrays) -> None:
        """Take in what a student measured at each of its calls after the first."""
        self._gains.learn(nodes[1:], trial["gains"][1:])
        self._scatter.learn(nodes[1:], trial["scatter"][1:, None])

    def log_error(self, nodes: Nodes) -> float:
        bands, size = self._data.shape[1:]
        pad = np.zeros((bands, len(nodes)))  # one more coordinate for each call's scatter
        basis = np.zeros((bands, len(nodes) + 1, size + len(nodes)))

        def extend(count: int, vector: Floats) -> None:
            vector = vector - _project(basis[:, :count], vector)
            basis[:, count] = vector / np.sqrt(_dot(vector, vector) + 1e-20)[:, None]

        def missed(count: int, node: int) -> Floats:
            state = np.hstack([self._states[node], pad])
            return _project(basis[:, :count], state) - state

        extend(0, np.hstack([self._states[0], pad]))
        slip = lasting = np.zeros_like(basis[:, 0])
        for index, (node, following) in enumerate(zip(nodes, (*nodes[1:], -1), strict=True)):
            gains, alpha = self._gains.values[node], self._alpha[node] or np.inf
            effect = gains[:, None] / alpha * slip
            harmful = HARM**2 * _dot(effect, effect) + gains**2 * _dot(lasting, lasting)
            effect[:, size + index] = self._scatter.values[node] * np.sqrt(harmful)
            effect[:, :size] += self._data[node] if index else self.openings[node]
            extend(index + 1, effect)
            slip, lasting = missed(index + 2, following), missed(index + 2, node) / alpha
        return math.log(np.sum(slip**2) + 1e-60) / 2


class Search:
    """One budget's trials on the real model, and the grid to try next.

    A Gaussian process learns where the surrogate misjudges the log of the error. Trials run on
    few samples, which favour some grids by chance and by overfitting. So they are held against a
    `twin` of the surrogate that is built on the same few, and shares those leanings.
    """

    def __init__(self, surrogate: Surrogate, twin: Surrogate, nfe: int, chance: float) -> None:
        """`chance` is the standard error that few samples leave in the log of a trial's error."""
        self._surrogate, self._twin, self._nfe = surrogate, twin, nfe
        self._chance = max(chance, LEAST_CHANCE)
        self.errors: dict[Nodes, float] = {}

    def best(self) -> Nodes:
        """Like grids pool their trials, so one lucky trial does not decide."""
        return min(self.errors, key=self._forecast(daring=0))

    def proposal(self) -> Nodes:
        if not self.errors:
            even = np.arange(self._nfe) * max(0.9 * len(self._surrogate.levels) / self._nfe, 1)
            return self._descend(self._surrogate.log_error, tuple(map(int, even)))
        hope = self._forecast(DARING)
        return self._descend(lambda n: math.inf if n in self.errors else hope(n), self.best())

    def _forecast(self, daring: float) -> Callable[[Nodes], float]:
        """Of a grid's log error, up to a constant, less `daring` standard deviations of doubt."""
        tried, reach = np.array(list(self.errors)), REACH * len(self._surrogate.levels)

        def covariance(nodes: Nodes) -> Floats:
            return np.asarray(DOUBT**2 * np.exp(-np.square((tried - nodes) / reach).sum(1) / 2))

        found = np.log(np.array(list(self.errors.values())) + 1e-30)
        misjudged = found - list(map(self._twin.log_error, self.errors))
        known = np.array([covariance(nodes) for nodes in self.errors])
        precision = np.linalg.inv(known + self._chance**2 * np.eye(len(tried)))

        def forecast(nodes: Nodes) -> float:
            near = covariance(nodes)
            share = precision @ near
            doubt = math.sqrt(max(DOUBT**2 - float(share @ near), 0))
            expected = self._surrogate.log_error(nodes) + share @ (misjudged - misjudged.mean())
            return float(expected - daring * doubt)

        return forecast

    def _descend(self, loss: Callable[[Nodes], float], best: Nodes) -> Nodes:
        """By small moves, in ever shorter strides."""
        count, openings = len(self._surrogate.levels), list(self._surrogate.openings)
        loss = functools.cache(loss)
        for stride in (8, 4, 2, 1):
            improved = True
            while improved:
                improved = False
                for move in range(4 * len(best) + len(openings)):
                    trial = _moved(best, move, stride, openings)
                    valid = trial[0] in openings and np.all(np.diff([*trial, count]) > 0)
                    if valid and loss(trial) < loss(best) - 5e-4:
                        best, improved = trial, True
        return best


def _moved(nodes: Nodes, move: int, stride: int, openings: Sequence[int]) -> Nodes:
    """Shift one call, or it and all later ones; or open elsewhere, and squeeze the rest."""
    index, kind = divmod(move, 4)
    if index < len(nodes):
        step, last = stride * (-1) ** kind, len(nodes) if kind > 1 else index + 1
        return tuple(node + step * (index <= i < last) for i, node in enumerate(nodes))
    pull = (openings[move - 4 * len(nodes)] - nodes[0]) / 2 ** np.arange(len(nodes))
    return tuple(int(node) for node in np.rint(nodes + pull))


def candidates(schedule: Schedule, nodes: Sequence[Level]) -> list[Level]:
    """The teacher's levels, and three more between each two."""
    times = np.interp(np.arange(4 * len(nodes) - 3) / 4, range(len(nodes)), [n.time for n in nodes])
    if schedule.integer is not False:
        times = np.unique(np.rint(times))[::-1]
    return schedule.levels(times)


def _dot(a: Floats, b: Floats) -> Floats:
    return np.asarray(np.einsum("...i,...i->...", a, b))


def _project(basis: Floats, vector: Floats) -> Floats:
    return np.asarray(((basis @ vector[..., None]).mT @ basis)[:, 0])
