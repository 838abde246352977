"""What a closed-form solver provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from fewstep.schedules import Level
from fewstep.tape import Sum, Tape

Step = tuple[Level, ...]  # where it starts, where its further calls are made, where it ends


class Solver(ABC):
    """Subclasses are frozen dataclasses, so that plans can be cached by solver."""

    @property
    @abstractmethod
    def order(self) -> int:
        """Global order of convergence, start included; weak order for a stochastic solver."""

    @property
    def stochastic(self) -> bool:
        return False

    def stages(self, step: int, calls: int) -> tuple[float, ...]:
        """A step's further calls, as fractions of it in lambda. It may make `calls` in all."""
        return ()

    @abstractmethod
    def trace(self, tape: Tape, steps: Sequence[Step]) -> Sum:
        """Take the steps on symbols, and return the last state."""


def is_regular(start: Level, end: Level) -> bool:
    """False for a step out of pure noise or into clean data, which is infinite in lambda."""
    return math.isfinite(start.lam) and math.isfinite(end.lam)


def usable_points(points: int, steps: Sequence[Step], index: int) -> int:
    """Long histories overshoot in the wide steps just before clean data, so taper them."""
    return points if steps[-1][-1].beta else min(points, len(steps) - index)
