"""DPM-Solver-v3 (Zheng et al., 2023): a multistep solver built on statistics of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid, trapezoid
from scipy.interpolate import make_interp_spline

from fewstep.checks import check_count
from fewstep.schedules import Floats, Level
from fewstep.solvers.base import Solver, Step, is_regular, usable_points
from fewstep.solvers.weights import kernel
from fewstep.tape import ONE, Sum, Tape, weighted
from fewstep.targets import DATA


class Statistics(NamedTuple):
    """The paper's l, s and b at ascending `lam`. Each entry broadcasts against one sample.

    With f = (beta eps - l x) / alpha, the ODE is d(x / alpha) / d lambda = -l x / alpha - f,
    and s f + b is the best linear guess at df / d lambda.
    """

    lam: Floats
    linear: Floats
    scaling: Floats
    bias: Floats

    def at(self, lam: Floats) -> list[Floats]:
        inside = np.clip(lam, self.lam[0], self.lam[-1])
        return [make_interp_spline(self.lam, table, k=1)(inside) for table in self[1:]]


@dataclass(frozen=True, eq=False)
class DPMSolverV3(Solver):
    """A pseudo-order method takes the k-th derivative from the nearest k + 1 points alone.

    The pseudo-order corrector reads one point more than the predictor.
    """

    statistics: Statistics
    points: int = 3
    corrector: bool = True
    pseudo_predictor: bool = False
    pseudo_corrector: bool = False

    def __post_init__(self) -> None:
        check_count("points", self.points, most=4)

    @property
    def order(self) -> int:
        corrected_start = self.corrector and self.pseudo_corrector
        return min(self.points + 1, 3) if corrected_start else min(self.points, 2)

    def trace(self, tape: Tape, steps: Sequence[Step]) -> Sum:
        x = tape.start
        past: list[tuple[Level, Sum]] = []  # newest first
        guess = Sum({})
        for index, (start, end) in enumerate(steps):
            if not start.alpha:
                x, data = tape.call(x, start, DATA)
                x = kernel(start, end).step(x, data)
                continue
            linear = self.statistics.at(np.array([start.lam]))[0][0]
            x, f = tape.call(x, start, (-linear, (1 - linear) * start.sigma))
            count = len(past) + self.pseudo_corrector
            if self.corrector and past and count > 1:
                points = [past[0], (start, f), *past[1:]][:count]
                x += self._step(points, start, self.pseudo_corrector)[1] - guess
            if not is_regular(start, end):
                x = self._last_step(x, f, start, end)
                continue
            past = [(start, f), *past][: usable_points(self.points, steps, index)]
            keep, guess = self._step(past, end, self.pseudo_predictor)
            x = keep * x + guess
        return x

    def _last_step(self, x: Sum, f: Sum, start: Level, end: Level) -> Sum:
        """To an infinite lambda. Clean data is the data prediction expected at the table's end."""
        here, last = start, self.statistics.lam[-1]
        if not end.beta and start.lam < last:
            here, lam = Level(end.time, 1.0, np.exp(-last)), np.linspace(start.lam, last, 201)
            keep, rest = self._step([(start, f)], here, False)
            _, scaling, bias = self.statistics.at(lam)
            growth = np.exp(cumulative_trapezoid(scaling, lam, axis=0, initial=0))
            x, f = keep * x + rest, growth[-1] * (f + trapezoid(bias / growth, lam, axis=0) * ONE)
        linear = self.statistics.at(np.array([here.lam]))[0][0]
        return kernel(here, end).step(x, (1 - linear) / here.alpha * x - f)

    def _step(
        self, points: Sequence[tuple[Level, Sum]], end: Level, pseudo: bool
    ) -> tuple[Floats, Sum]:
        """From the first of `points` to `end`: the weight of the state, and all the rest."""
        start = points[0][0]
        nodes = np.array([level.lam for level, _ in points])
        table, marks = self.statistics.lam, np.append(nodes, end.lam)
        lam = np.union1d(table[(table > marks.min()) & (table < marks.max())], marks)
        *at_nodes, at_end = np.searchsorted(lam, marks)
        origin = at_nodes[0]

        def integral(values: Floats) -> Floats:
            running = cumulative_trapezoid(values, lam, axis=0, initial=0)
            return np.asarray(running - running[origin])

        linear, scaling, bias = self.statistics.at(lam)
        total_linear, total_scaling = integral(linear), integral(scaling)
        total_bias = integral(np.exp(-total_scaling) * bias)
        kernel_weight = -end.alpha * np.exp(total_linear + total_scaling - total_linear[at_end])
        offsets = (lam - start.lam).reshape((-1,) + (1,) * (linear.ndim - 1))
        moments = [integral(kernel_weight * offsets**k)[at_end] for k in range(len(points))]
        weights = np.tensordot(_taylor_terms(nodes - start.lam, pseudo).T, moments, axes=1)
        values = [
            np.exp(-total_scaling[i]) * f - total_bias[i] * ONE
            for i, (_, f) in zip(at_nodes, points, strict=True)
        ]
        keep = end.alpha / start.alpha * np.exp(-total_linear[at_end])
        return keep, weighted(weights, values) + integral(kernel_weight * total_bias)[at_end] * ONE


def _taylor_terms(nodes: Floats, pseudo: bool) -> Floats:
    """Row k holds the weights that give the k-th Taylor coefficient from the values at `nodes`."""
    terms = np.zeros((len(nodes), len(nodes)))
    for k in range(len(nodes)):
        count = k + 1 if pseudo else len(nodes)
        terms[k, :count] = np.linalg.inv(np.vander(nodes[:count], increasing=True))[k]
    return terms
