"""The default solver: a predictor-corrector whose basis functions suit a denoiser."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import roots_sh_legendre

from fewstep.schedules import RectifiedFlow, Schedule
from fewstep.solvers.base import Solver, Step
from fewstep.solvers.multistep import UniPC
from fewstep.solvers.weights import MOST_CLOSING_GAIN, kernel, tamed
from fewstep.tape import Sum, Tape, weighted
from fewstep.targets import DATA

_NODES, _WEIGHTS = roots_sh_legendre(12)
MOST_GAIN = 100.0


@dataclass(frozen=True)
class Auto(Solver):
    """UniPC's scheme on past data predictions, with polynomials moved to the velocity.

    In z = x / (s alpha + beta) and tau = beta / (s alpha + beta), the data prediction is
    s (z - tau dz/dtau). The velocity dz/dtau is taken as a polynomial in
    u = log((sigma + low) / (sigma + high)), which follows lambda in between but stays finite at
    both ends, so the steps out of pure noise and into clean data keep their full order.
    """

    @property
    def order(self) -> int:
        return 3  # the first step is of second order once corrected

    def trace(self, tape: Tape, steps: Sequence[Step]) -> Sum:
        if steps[0][0].lam > steps[0][-1].lam:
            # Towards noise, errors in the data prediction grow with sigma.
            return UniPC(2, "noise").trace(tape, steps)
        points, equations = _collocation(tape.schedule, steps)
        x = tape.start
        past: list[Sum] = []  # newest first
        for index, (start, end) in enumerate(steps):
            x, data = tape.call(x, start, DATA)
            if past:
                system, known = equations[index - 1], len(past)
                change = np.subtract(
                    _weights(system, 0, known + 1), [0, *_weights(system, 1, known)]
                )
                gain = kernel(steps[index - 1][0], start).gain
                x += weighted((gain * change).tolist(), [data, *past])
            # A table of betas says nothing below its first entry, so do not extrapolate there.
            beyond = tape.schedule.discrete and start.time <= tape.schedule.t_low
            past = [data] if beyond else [data, *past][:points]
            most = MOST_GAIN if end.beta else MOST_CLOSING_GAIN
            weights = tamed(partial(_weights, equations[index], 1), len(past), most)
            del past[len(weights) :]
            x = kernel(start, end).step(x, weighted(weights, past))
        return x


def _collocation(schedule: Schedule, steps: Sequence[Step]) -> tuple[int, np.ndarray]:
    """For each step and basis function: its value at the end, the start and the earlier calls,
    then its mean over the step."""
    # Flow grids are already spaced for the model, and their velocity is close to constant.
    if isinstance(schedule, RectifiedFlow):
        points, (s, low, high) = 3, schedule.shift * np.array([2.0, 0.7, 1.4])
    else:
        points, (s, low, high) = 4, np.array([20.0, 0.3, 200.0])

    def variable(tau: np.ndarray) -> np.ndarray:
        return np.asarray(np.log((low + (s - low) * tau) / (high + (s - high) * tau)))

    _, alpha, beta = np.array([steps[0][0], *(end for _, end in steps)]).T
    window = np.maximum(np.arange(1, len(steps) + 1)[:, None] - np.arange(points + 1), 0)
    tau = (beta / (s * alpha + beta))[window]
    start, u = tau[:, 1:2], variable(tau)
    origin, width = u[:, 1:2], u[:, :1] - u[:, 1:2]
    # Squared nodes crowd towards low noise, where u bends most.
    inside = np.minimum(tau, start)[..., None] + abs(tau - start)[..., None] * _NODES**2
    powers = np.arange(points + 1)
    samples = ((variable(inside) - origin[..., None]) / width[..., None])[..., None, :]
    integrals = (tau - start)[..., None] * (samples ** powers[:, None] @ (2 * _NODES * _WEIGHTS))
    values = integrals - tau[..., None] * ((u - origin) / width)[..., None] ** powers
    means = integrals[:, :1] * (start / (start - tau[:, :1]))[..., None]
    return points, np.concatenate([values, means], axis=1)


def _weights(system: np.ndarray, first: int, count: int) -> list[float]:
    solved = np.linalg.solve(system[first : first + count, :count].T, system[-1, :count])
    return list(solved.tolist())
