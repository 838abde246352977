"""Multistep exponential integrators in lambda: DPM-Solver++ 2M and 3M, their SDE forms, UniPC."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fewstep.checks import check_count
from fewstep.schedules import Level
from fewstep.solvers.base import Solver, Step, is_regular, usable_points
from fewstep.solvers.single_step import form_mix
from fewstep.solvers.weights import (
    exponential_moments,
    fractions,
    interpolation_weights,
    kernel,
    midpoint_weights,
)
from fewstep.tape import Sum, Tape, weighted

History = Sequence[tuple[Level, Sum]]  # the step's own start comes first


def _mean(history: History, end: Level, rate: float, curvature: float = 1.0) -> Sum:
    """The mean prediction over a step, by the rules that these solvers were published with."""
    levels, values = zip(*history, strict=True)
    if len(history) == 1:
        return history[0][1]
    nodes = fractions(levels, levels[0], end)
    if len(history) == 2:
        return weighted(midpoint_weights(nodes[1]), values)
    moments = exponential_moments(rate, len(nodes))
    moments[2] *= curvature
    return weighted(interpolation_weights(nodes, moments), values)


@dataclass(frozen=True)
class DPMSolverMultistep(Solver):
    """Lu et al. (2023), through the last `points` predictions. With `eta`, it solves the SDE.

    The published 3M applies half of the curvature term; `curvature=1` applies all of it.
    """

    points: int = 2
    form: str = "data"
    eta: float = 0.0
    curvature: float = 0.5

    def __post_init__(self) -> None:
        check_count("points", self.points, most=3)
        if not 0 <= self.eta < math.inf or (form_mix(self.form).noise and self.eta):
            raise ValueError(f"eta must be 0 or more, and needs the data form, but got {self}.")

    @property
    def order(self) -> int:
        return min(self.points, 2)  # the first step is DDIM

    @property
    def stochastic(self) -> bool:
        return self.eta > 0

    def trace(self, tape: Tape, steps: Sequence[Step]) -> Sum:
        x, mix = tape.start, form_mix(self.form)
        past: History = []
        for index, (start, end) in enumerate(steps):
            exact = kernel(start, end, mix, self.eta)
            x, prediction = tape.call(x, start, exact.mix)
            if is_regular(start, end):
                past = [(start, prediction), *past][: usable_points(self.points, steps, index)]
                prediction = _mean(past, end, exact.rate, self.curvature)
            x = exact.step(x, prediction)
        return x


@dataclass(frozen=True)
class UniPC(Solver):
    """Zhao et al. (2023), variant bh2: each call also corrects the step that led to it."""

    points: int = 2
    form: str = "data"

    def __post_init__(self) -> None:
        check_count("points", self.points, most=4)
        form_mix(self.form)

    @property
    def order(self) -> int:
        return min(self.points + 1, 3)  # the first step is of second order once corrected

    def trace(self, tape: Tape, steps: Sequence[Step]) -> Sum:
        x, mix = tape.start, form_mix(self.form)
        past: History = []
        previous = None
        for index, (start, end) in enumerate(steps):
            exact = kernel(start, end, mix)
            x, mean = tape.call(x, start, exact.mix)
            newest = start, mean
            if previous is not None:
                taken, guess = previous
                x += taken.gain * (_mean([*past, newest], start, taken.rate) - guess)
            if is_regular(start, end):
                past = [newest, *past][: usable_points(self.points, steps, index)]
                mean = _mean(past, end, exact.rate)
                previous = exact, mean
            x = exact.step(x, mean)
        return x
