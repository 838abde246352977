"""Textbook methods applied directly to the probability-flow ODE or the reverse SDE."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fewstep.checks import check_count
from fewstep.grids import HIGH_SIGMA
from fewstep.schedules import Level, Schedule
from fewstep.solvers.base import Solver, Step, is_regular
from fewstep.solvers.weights import kernel
from fewstep.tape import FRESH_NOISE, Sum, Tape, weighted
from fewstep.targets import DATA, NOISE, Mix, target_mix


class Frame(NamedTuple):
    """Coordinates in which the ODE has no linear part: d(x / scale) / d(position) = slope."""

    scale: float
    position: float
    slope: Mix

    def advance(self, x: Sum, mean_slope: Sum, to: "Frame") -> Sum:
        return to.scale / self.scale * x + to.scale * (to.position - self.position) * mean_slope


def straight_frame(level: Level, steps: Sequence[Step], highest: float = math.inf) -> Frame:
    """x / alpha against sigma; on a run that reaches `highest`, the rectified flow's frame."""
    if max(steps[0][0].sigma, steps[-1][-1].sigma) < highest:
        return Frame(level.alpha, level.sigma, NOISE)
    scale = level.alpha + level.beta
    return Frame(scale, level.beta / scale, Mix(-1.0, 1.0))


def _model_frame(schedule: Schedule, level: Level, steps: Sequence[Step]) -> Frame:
    """x against model time. A table of betas has no smooth derivative in it, so use sigma."""
    if schedule.discrete:
        return straight_frame(level, steps, HIGH_SIGMA)  # a cosine table reaches 20,000
    return Frame(1.0, level.time, target_mix("velocity", schedule, level) if level.beta else NOISE)


@dataclass(frozen=True)
class Euler(Solver):
    """Euler's method, or with `heun` the explicit trapezoid rule at two calls a step."""

    heun: bool = False

    @property
    def order(self) -> int:
        return 1 + self.heun

    def stages(self, step: int, calls: int) -> tuple[float, ...]:
        return (1.0,) if self.heun and calls > 1 else ()

    def trace(self, tape: Tape, steps: Sequence[Step]) -> Sum:
        x = tape.start
        for step in steps:
            here, there = (_model_frame(tape.schedule, step[i], steps) for i in (0, -1))
            x, slope = tape.call(x, step[0], here.slope)
            forecast = here.advance(x, slope, there)
            if len(step) > 2:
                _, end_slope = tape.call(forecast, step[1], there.slope)
                forecast = here.advance(x, 0.5 * (slope + end_slope), there)
            x = forecast
        return x


@dataclass(frozen=True)
class EulerMaruyama(Solver):
    """On the reverse SDE. Its coefficients are singular at both ends, where DDPM steps in."""

    @property
    def stochastic(self) -> bool:
        return True

    @property
    def order(self) -> int:
        return 1

    def trace(self, tape: Tape, steps: Sequence[Step]) -> Sum:
        x, schedule = tape.start, tape.schedule
        for start, end in steps:
            x, prediction = tape.call(x, start, NOISE if is_regular(start, end) else DATA)
            if not is_regular(start, end):
                x = kernel(start, end, eta=1.0).step(x, prediction)
                continue
            dt = schedule.direction * (start.time - end.time)
            drift, diffusion = (
                float(schedule.drift(start.time)),
                float(schedule.diffusion(start.time)),
            )
            x = (1 - drift * dt) * x - diffusion**2 * dt / start.beta * prediction
            x += diffusion * math.sqrt(dt) * FRESH_NOISE
        return x


_ADAMS_BASHFORTH = (
    (1.0,),
    (3 / 2, -1 / 2),
    (23 / 12, -16 / 12, 5 / 12),
    (55 / 24, -59 / 24, 37 / 24, -9 / 24),
)


@dataclass(frozen=True)
class IPNDM(Solver):
    """Zhang and Chen (2023): Adams-Bashforth's equal-step weights, whatever the grid."""

    points: int = 4

    def __post_init__(self) -> None:
        check_count("points", self.points, most=len(_ADAMS_BASHFORTH))

    @property
    def order(self) -> int:
        return min(self.points, 2)

    def trace(self, tape: Tape, steps: Sequence[Step]) -> Sum:
        x = tape.start
        slopes: list[Sum] = []
        for start, end in steps:
            here = straight_frame(start, steps)
            x, slope = tape.call(x, start, here.slope)
            slopes = [slope, *slopes][: self.points]
            mean = weighted(_ADAMS_BASHFORTH[len(slopes) - 1], slopes)
            x = here.advance(x, mean, straight_frame(end, steps))
        return x
