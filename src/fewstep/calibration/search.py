"""Searching for a grid on a linear stand-in for the model, which costs no calls."""

from collections.abc import Sequence

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.ndimage import gaussian_filter1d

from fewstep.calibration.teacher import Teacher, positions
from fewstep.schedules import Floats, Level, Schedule

Nodes = tuple[int, ...]  # a grid, as ascending indices into the candidates


class Surrogate:
    """Predicts the error that `fit_student` would reach on a grid.

    Off the teacher's trajectory by d, the model is taken to move its prediction by a gain times d
    in each band, plus a scatter in proportion that no fit can foresee. `caution` scales that
    scatter, as only part of what is measured does harm. Every array is then a
    short vector of coordinates in the span of the teacher's record.
    """

    def __init__(
        self, teacher: Teacher, levels: list[Level], openings: Nodes, gram: Floats
    ) -> None:
        """`gram` is that of the teacher's record, followed by the prediction at each opening."""
        self._levels = levels
        values, vectors = np.linalg.eigh(gram)
        root = vectors * np.sqrt(np.maximum(values, 0))[:, None, :]
        record, opened = np.split(root, [teacher.plan.nfe + 2], axis=1)
        ends = [*levels, teacher.plan.end]
        self._states = np.tensordot([teacher.state_weights(e) for e in ends], record, (1, 1))
        self._data = np.tensordot([teacher.data_weights(e) for e in levels], record, (1, 1))
        self._openings = {
            0: self._data[0],
            **dict(zip(openings, opened.swapaxes(0, 1), strict=True)),
        }
        self._alpha = np.array([level.alpha for level in levels])
        # Until they are measured, take the gains of the best linear denoiser.
        slopes = _dot(self._data, self._states[:-1]) / (
            _dot(self._states, self._states)[:-1] + 1e-30
        )
        self._gains = np.clip(self._alpha[:, None] * slopes, 0, 2)
        self._scatter = np.full(len(levels), 0.5)
        self._measured: dict[int, tuple[Floats, float]] = {}

    def learn(self, nodes: Nodes, gains: Floats, scatter: Floats) -> None:
        """Take in what a student measured at each of its calls after the first."""
        for node, gain, spread in zip(nodes[1:], gains[1:], scatter[1:], strict=True):
            self._measured[node] = np.clip(gain, 0, 2), min(spread, 1.5)
        if not self._measured:
            return
        order, where = sorted(self._measured), positions(self._levels)
        known = {0: self._gains[0], len(where) - 1: self._gains[-1]}
        known |= {node: self._measured[node][0] for node in order}
        gains_by_node = [known[node] for node in sorted(known)]
        self._gains = make_interp_spline(where[sorted(known)], gains_by_node, k=1)(where)
        rough = np.interp(where, where[order], [self._measured[node][1] for node in order])
        self._scatter = gaussian_filter1d(rough, len(where) / 25, mode="nearest")

    def square_error(self, nodes: Nodes, caution: float) -> float:
        bands, size = self._data.shape[1:]
        pad = np.zeros((bands, len(nodes)))  # one more coordinate for each call's scatter
        basis = np.zeros((bands, len(nodes) + 1, size + len(nodes)))

        def extend(count: int, vector: Floats) -> None:
            vector = vector - _project(basis[:, :count], vector)
            basis[:, count] = vector / np.sqrt(_dot(vector, vector) + 1e-20)[:, None]

        extend(0, np.hstack([self._states[0], pad]))
        slip = np.zeros_like(basis[:, 0])
        for index, (node, following) in enumerate(zip(nodes, (*nodes[1:], -1), strict=True)):
            effect = self._gains[node][:, None] / (self._alpha[node] or np.inf) * slip
            effect[:, size + index] = caution * self._scatter[node] * np.sqrt(_dot(effect, effect))
            effect[:, :size] += self._data[node] if index else self._openings[node]
            extend(index + 1, effect)
            target = np.hstack([self._states[following], pad])
            slip = _project(basis[:, : index + 2], target) - target
        return float(np.sum(slip**2))

    def best_grid(self, nfe: int, caution: float, start: Nodes | None) -> Nodes:
        """Descend by small moves, in ever shorter strides."""
        count = len(self._levels)
        best = start or tuple(int(i) for i in np.arange(nfe) * max(0.9 * count / nfe, 1))
        error = self.square_error(best, caution)
        for stride in (8, 4, 2, 1):
            improved = True
            while improved:
                improved = False
                for move in range(4 * nfe + len(self._openings)):
                    trial = self._moved(best, move, stride)
                    if trial[0] in self._openings and np.all(np.diff([*trial, count]) > 0):
                        trial_error = self.square_error(trial, caution)
                        if trial_error < error * (1 - 1e-3):
                            best, error, improved = trial, trial_error, True
        return best

    def _moved(self, nodes: Nodes, move: int, stride: int) -> Nodes:
        """Shift one call, or it and all later ones; or open elsewhere, and squeeze the rest."""
        index, kind = divmod(move, 4)
        if index < len(nodes):
            step, last = stride * (-1) ** kind, len(nodes) if kind > 1 else index + 1
            return tuple(node + step * (index <= i < last) for i, node in enumerate(nodes))
        opening = list(self._openings)[move - 4 * len(nodes)]
        pull = (opening - nodes[0]) / 2 ** np.arange(len(nodes))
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
