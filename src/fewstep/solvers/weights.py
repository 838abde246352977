"""The integrals that exponential integrators are made of."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import hyp1f1

from fewstep.schedules import Floats, Level
from fewstep.tape import FRESH_NOISE, Sum
from fewstep.targets import DATA, NOISE, Mix

MOST_CLOSING_GAIN = 12.0  # no later call corrects the step to clean data


class Kernel(NamedTuple):
    """The exact step x_end = keep x + gain mean(p) + fresh z.

    The mean of the prediction p is over u, which runs from 0 to 1 linearly in lambda, with a
    density proportional to exp(rate u).
    """

    mix: Mix
    keep: float
    gain: float
    rate: float
    fresh: float = 0.0

    def step(self, x: Sum, mean: Sum) -> Sum:
        x = self.keep * x + self.gain * mean
        return x + self.fresh * FRESH_NOISE if self.fresh else x


def kernel(start: Level, end: Level, mix: Mix = DATA, eta: float = 0.0) -> Kernel:
    """For the ODE, or with `eta` the reverse SDE. Out of pure noise only the data form exists."""
    h = end.lam - start.lam
    if mix == NOISE and start.alpha:
        keep = end.alpha / start.alpha
        return Kernel(NOISE, keep, end.beta - keep * start.beta, -h)
    decay = math.exp(-eta * h) if eta else 1.0
    keep = end.beta / start.beta * decay
    fresh = end.beta * math.sqrt(-math.expm1(-2 * eta * h)) if eta else 0.0
    return Kernel(DATA, keep, end.alpha - keep * start.alpha, (1 + eta) * h, fresh)


def fractions(levels: Sequence[Level], start: Level, end: Level) -> list[float]:
    """Where `levels` lie in u."""
    origin = start.lam
    h = end.lam - origin
    return [(level.lam - origin) / h for level in levels]


def exponential_moments(rate: float, count: int) -> Floats:
    """The means of 1, u, u^2, ... Kummer's function does not cancel where the phi functions do."""
    k = np.arange(1.0, count + 1)
    integrals = hyp1f1(k, k + 1, rate) / k
    return np.asarray(integrals / integrals[0])


def interpolation_weights(nodes: Sequence[float], moments: Floats) -> list[float]:
    """Weights on the values at `nodes` that integrate their interpolating polynomial."""
    powers = np.asarray(nodes) ** np.arange(len(nodes))[:, None]
    weights: list[float] = np.linalg.solve(powers, moments).tolist()
    return weights


def exact_weights(nodes: Sequence[float], rate: float) -> list[float]:
    return interpolation_weights(nodes, exponential_moments(rate, len(nodes)))


def midpoint_weights(second_node: float) -> list[float]:
    """The value at u = 1/2 of the line through u = 0 and `second_node`."""
    return [1 - 0.5 / second_node, 0.5 / second_node]


def tamed(weights_for: Callable[[int], Sequence[float]], points: int, most: float) -> list[float]:
    """The weights on as many of the newest points as magnify their errors by `most` or less.

    A long step after calls that crowd together would magnify rounding a millionfold.
    """
    while sum(map(abs, weights := weights_for(points))) > most and points > 1:
        points -= 1
    return list(weights)
