"""DEIS (Zhang and Chen, 2023): Adams-Bashforth on the noise prediction, with exact kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import roots_sh_legendre

from fewstep.checks import check_count, check_name
from fewstep.schedules import Floats, Level, Schedule
from fewstep.solvers.base import Solver, Step
from fewstep.solvers.single_step import DPMSolver, staged_step
from fewstep.solvers.weights import (
    MOST_CLOSING_GAIN,
    exponential_moments,
    interpolation_weights,
    kernel,
    tamed,
)
from fewstep.tape import Sum, Tape, weighted
from fewstep.targets import NOISE

VARIABLES = {"t": "time", "lambda": "lam", "sigma": "sigma"}
_NODES, _WEIGHTS = roots_sh_legendre(48)


@dataclass(frozen=True)
class DEIS(Solver):
    """A polynomial in `variable` (t, lambda or sigma) through the last `points` predictions.

    `start` is "ddim" (as in the textbook algorithm) or "ramp" (one more point each step), which
    both cap the order at 2, or "full": one DPM-Solver step of `points - 1` calls, then the ramp.
    """

    points: int = 3
    variable: str = "t"
    start: str = "ddim"

    def __post_init__(self) -> None:
        object.__setattr__(self, "variable", check_name("variable", self.variable, VARIABLES))
        object.__setattr__(self, "start", check_name("start", self.start, ("ddim", "ramp", "full")))
        check_count("points", self.points, most=4 if self.start == "full" else 6)

    @property
    def order(self) -> int:
        return self.points if self.start == "full" else min(self.points, 2)

    def stages(self, step: int, calls: int) -> tuple[float, ...]:
        if step or self.start != "full" or self.points < 3:
            return ()
        return DPMSolver(self.points - 1).stages(step, calls)

    def trace(self, tape: Tape, steps: Sequence[Step]) -> Sum:
        x = tape.start
        past: list[tuple[Level, Sum]] = []
        for step in steps:
            start, end = step[0], step[-1]
            if len(step) > 2:
                x, predictions = staged_step(tape, x, step, NOISE)
                past = [(step[-2], predictions[-1]), (start, predictions[0])]
                continue
            exact = kernel(start, end, NOISE)
            x, mean = tape.call(x, start, exact.mix)
            if start.alpha:
                past = [(start, mean), *past][: self.points]
            warm = len(past) == self.points if self.start == "ddim" else True
            finite = end.alpha and (end.beta or self.variable != "lambda")
            # A schedule that keeps some noise at its last time leaves it in no time at all.
            if warm and len(past) > 1 and finite and start.time != end.time:
                levels, values = zip(*past, strict=True)
                weights_for = partial(self._weights, tape.schedule, levels, end)
                crowded = not end.beta and levels[-1].sigma < 2 * start.sigma
                weights = tamed(weights_for, len(past), MOST_CLOSING_GAIN if crowded else math.inf)
                mean = weighted(weights, values[: len(weights)])
            x = exact.step(x, mean)
        return x

    def _weights(
        self, schedule: Schedule, levels: Sequence[Level], end: Level, count: int
    ) -> list[float]:
        start, levels = levels[0], levels[:count]
        *nodes, stop = (getattr(level, VARIABLES[self.variable]) for level in (*levels, end))
        origin, width = nodes[0], stop - nodes[0]
        if self.variable == "lambda":
            moments = exponential_moments(-width, count)
        elif self.variable == "sigma":
            moments = 1 / np.arange(1.0, count + 1)
        else:
            sigmas, density = _quadrature_in_sigma(start.sigma, end.sigma)
            u = (schedule.time_at(-np.log(sigmas)) - origin) / width
            moments = u ** np.arange(count)[:, None] @ density
        return interpolation_weights([(node - origin) / width for node in nodes], moments)


def _quadrature_in_sigma(start: float, end: float) -> tuple[Floats, Floats]:
    """Gauss nodes and weights for a mean over sigma, placed in log sigma for wide steps."""
    if not end:
        return start * _NODES**2, 2 * _NODES * _WEIGHTS
    sigmas = start * (end / start) ** _NODES
    return sigmas, sigmas * _WEIGHTS / (sigmas @ _WEIGHTS)
