"""A slip is how far a call's state lies off the teacher's. This is what the model makes of it."""

import math
from typing import NamedTuple, Self

import numpy as np

from fewstep.calibration.space import Space
from fewstep.schedules import Floats, Level

FEEDBACK, MOST_FEEDBACK = 1.15, 0.7
SETTLED = 0.07  # below this sigma little is left to decide, so all levels count as near
INFLATION = 0.02


def feedback(start: Level, end: Level) -> float:
    """How much of the slip at `start` the call at `end` should repeat, in the opposite direction.

    The model answers a slip differently in each sample, which no weight can undo. But it answers
    much alike at a nearby level, so that opposite slips cancel.
    """
    if not (start.alpha and end.beta):
        return 0.0
    nearness = (end.sigma + SETTLED) / (start.sigma + SETTLED)
    return float(min(FEEDBACK * nearness, MOST_FEEDBACK) * end.alpha / start.alpha)


def inflation(start: Level, end: Level, miss: float) -> float:
    """How much more noise than the teacher's the call at `end` should see, as a share of it.

    Late in a run, part of that noise is about to become detail. No weight can say which part, so a
    step falls short there, and a little more noise makes up for it. It is held to half of the
    last step's `miss`, or it would put a floor under the error.
    """
    if not (start.alpha and end.beta):
        return 0.0
    return float(min(INFLATION / (1 + end.sigma) ** 2, miss / start.alpha / end.sigma / 2))


def response_sums(slip: np.ndarray, effect: np.ndarray, space: Space) -> Floats:
    """`effect` is how far the call's prediction lies off the teacher's."""
    pairs = (slip, effect), (slip, slip), (effect, effect)
    return np.stack([space.band_products(*pair) for pair in pairs])


class Response(NamedTuple):
    gains: Floats  # with which each band's slip reaches the prediction
    scatter: float  # the rest of the effect, as a share of what the gains explain

    @classmethod
    def of(cls, sums: Floats, level: Level) -> Self:
        cross, slips, effects = sums + 1e-30
        explained = np.sum(cross**2 / slips)
        return cls(level.alpha * cross / slips, math.sqrt(max(effects.sum() / explained - 1, 0)))
