"""Grids: where the steps of a run begin and end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from fewstep.checks import as_floats, check_count, check_name
from fewstep.schedules import Floats, Level, RectifiedFlow, Schedule

# Above this sigma a state is 99.5% noise. It stands in for infinity in grids spaced in sigma.
HIGH_SIGMA = 200.0


class Grid(ABC):
    """Subclasses are frozen dataclasses, so that plans can be cached by grid."""

    starts_at_top = True
    avoids_high_sigma = False  # a noise prediction is not asked for above HIGH_SIGMA

    @abstractmethod
    def times(self, schedule: Schedule, top: Level, bottom: Level, steps: int) -> Floats:
        """`steps + 1` times from `top` down to `bottom`, which may be the clean data."""


class _ThroughLowestTime(Grid):
    """On the way to clean data, the last call is at `t_low`, as in k-diffusion and diffusers."""

    def times(self, schedule: Schedule, top: Level, bottom: Level, steps: int) -> Floats:
        if bottom.beta:
            return self.between(schedule, top, bottom, steps + 1)
        lowest = schedule.level(schedule.t_low)
        if lowest.sigma >= top.sigma:
            return np.linspace(top.time, bottom.time, steps + 1)
        return np.append(self.between(schedule, top, lowest, steps), bottom.time)

    @abstractmethod
    def between(self, schedule: Schedule, top: Level, bottom: Level, count: int) -> Floats: ...


def _shifted(schedule: Schedule, top: Level, bottom: Level, way: Floats, shift: float) -> Floats:
    """Times at fractions `way` of the unshifted span, with sigma then multiplied by `shift`."""
    if shift == 1:
        return top.time + way * (bottom.time - top.time)
    first, last = schedule.time_at(np.array([top.lam, bottom.lam]) + math.log(shift))
    return schedule.time_at(schedule.lam(first + way * (last - first)) - math.log(shift))


def _spacing_top(schedule: Schedule, top: Level, bottom: Level) -> float:
    """The sigma from which a grid is spaced. The last entries of a cosine table lie so high
    that spacing from there would waste a third of the calls."""
    exact = top.alpha and not schedule.discrete
    return top.sigma if exact else min(top.sigma, max(HIGH_SIGMA, 2 * bottom.sigma))


@dataclass(frozen=True)
class Trailing(Grid):
    """Equal steps in time, all the way to the clean data. `shift` overrides the schedule's."""

    shift: float | None = None

    def __post_init__(self) -> None:
        if self.shift is not None:
            as_floats(self, "shift")
            if not 0 < self.shift < math.inf:
                raise ValueError(f"shift must be positive, not {self.shift}.")

    def times(self, schedule: Schedule, top: Level, bottom: Level, steps: int) -> Floats:
        way = np.linspace(0, 1, steps + 1)
        return _shifted(schedule, top, bottom, way, self.shift or schedule.shift)


@dataclass(frozen=True)
class Uniform(Grid):
    """Equal steps in time down to `t_low`; the last one goes on to the clean data."""

    def times(self, schedule: Schedule, top: Level, bottom: Level, steps: int) -> Floats:
        lowest = schedule.level(schedule.t_low)
        stop = lowest if not bottom.beta and lowest.sigma < top.sigma else bottom
        return Trailing().times(schedule, top, stop, steps)


@dataclass(frozen=True)
class Leading(Grid):
    """Multiples of one stride above `t_low + offset`. It starts below the top, as DDIM did."""

    offset: int = 0
    starts_at_top = False

    def __post_init__(self) -> None:
        check_count("offset", self.offset, least=0)

    def times(self, schedule: Schedule, top: Level, bottom: Level, steps: int) -> Floats:
        # One stride below its top, a flow's state is already far from pure noise.
        if top.time != schedule.t_noise or bottom.beta or isinstance(schedule, RectifiedFlow):
            return Trailing().times(schedule, top, bottom, steps)
        stride = (top.time - bottom.time) / steps
        if schedule.discrete:
            stride = math.floor(stride)
            if not stride or self.offset + stride * (steps - 1) > top.time:
                raise ValueError(f"The leading grid has no room for {steps} steps in this table.")
        return schedule.t_low + self.offset + stride * np.arange(steps - 1, -2, -1.0)


@dataclass(frozen=True)
class Quadratic(_ThroughLowestTime):
    """Equal steps in the square root of time."""

    def between(self, schedule: Schedule, top: Level, bottom: Level, count: int) -> Floats:
        origin = schedule.t_low if schedule.discrete else schedule.t_clean
        ends = np.sqrt(np.abs([top.time - origin, bottom.time - origin]))
        return np.asarray(origin + schedule.direction * np.linspace(ends[0], ends[1], count) ** 2)


@dataclass(frozen=True)
class Lambda(_ThroughLowestTime):
    """Equal steps in lambda."""

    def between(self, schedule: Schedule, top: Level, bottom: Level, count: int) -> Floats:
        return schedule.time_at(
            np.linspace(-math.log(_spacing_top(schedule, top, bottom)), bottom.lam, count)
        )


@dataclass(frozen=True)
class Karras(_ThroughLowestTime):
    """Equal steps in sigma ** (1 / rho)."""

    rho: float = 7.0

    def __post_init__(self) -> None:
        as_floats(self, "rho")
        if not 0 < self.rho < math.inf:
            raise ValueError(f"rho must be positive, not {self.rho}.")

    def between(self, schedule: Schedule, top: Level, bottom: Level, count: int) -> Floats:
        ends = np.array([_spacing_top(schedule, top, bottom), bottom.sigma]) ** (1 / self.rho)
        return schedule.time_at(-self.rho * np.log(np.linspace(ends[0], ends[1], count)))


@dataclass(frozen=True)
class Bell(Grid):
    """Dense where the data takes shape, around sigma = 2, and ending lower as the budget grows."""

    avoids_high_sigma = True

    def times(self, schedule: Schedule, top: Level, bottom: Level, steps: int) -> Floats:
        lowest = bottom if bottom.beta else schedule.level(schedule.t_low)
        if lowest.sigma >= top.sigma:
            return np.linspace(top.time, bottom.time, steps + 1)
        centre, sharpness = 2.4, 0.38
        first, last = expit(
            sharpness
            * np.log(np.array([_spacing_top(schedule, top, lowest), lowest.sigma]) / centre)
        )
        # The step to clean data spans more than the others when calls are few, and less when many.
        closing = 1.0 if bottom.beta else 1.3 * (steps / 10) ** -0.6
        way = np.minimum(np.arange(steps + 1) / (steps - 1 + closing), 1)
        return schedule.time_at(-logit(first + way * (last - first)) / sharpness - math.log(centre))


@dataclass(frozen=True)
class Auto(Grid):
    """A rectified flow keeps the shifted grid that it was tuned for. Others get the bell."""

    avoids_high_sigma = True

    def times(self, schedule: Schedule, top: Level, bottom: Level, steps: int) -> Floats:
        grid = Trailing() if isinstance(schedule, RectifiedFlow) else Bell()
        return grid.times(schedule, top, bottom, steps)


GRIDS: dict[str, Grid] = {
    "auto": Auto(),
    "uniform": Uniform(),
    "trailing": Trailing(),
    "leading": Leading(),
    "quadratic": Quadratic(),
    "lambda": Lambda(),
    "karras": Karras(),
    "bell": Bell(),
}


def grid_named(name: str) -> Grid:
    return GRIDS[check_name("grid", name, GRIDS)]


def whole_times(times: Sequence[float], low: float, high: float) -> Floats:
    """Round descending times to distinct whole numbers in [low, high], moving few of them."""
    if len(times) > high - low + 1:
        raise ValueError(
            f"{len(times)} calls need as many distinct whole times, but there are only "
            f"{high - low + 1:g} from {high:g} to {low:g}. Lower nfe, or allow fractional times."
        )
    rank = np.arange(len(times))[::-1]
    floor = np.maximum(np.rint(times) - rank, low)
    return np.asarray(np.minimum(np.maximum.accumulate(floor[::-1])[::-1], high - rank[0]) + rank)
