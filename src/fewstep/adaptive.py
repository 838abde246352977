"""DPM-Solver's step-size control (Lu et al., 2022, Appendix C), around one-step plans."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fewstep.arrays import Array, backend_of
from fewstep.checks import check_count
from fewstep.grids import HIGH_SIGMA
from fewstep.plan import Plan
from fewstep.planning import trace
from fewstep.schedules import Level, Schedule
from fewstep.solvers.single_step import DPMSolver

# Runs a plan from a state. It takes model outputs from the list first, and adds new ones to it.
Advance = Callable[[Plan, Array, list[Array]], Array]

# In lambda. In pure noise both orders agree, so a step could grow past all that happens later.
LONGEST_STEP = 1.5


@dataclass(frozen=True)
class Adaptive:
    """Each step is taken at `order` and, from the same calls, at one order lower.

    The batch shares its steps, and its worst sample sets their size.
    """

    order: int = 3
    rtol: float = 0.05
    atol: float = 0.0078

    def __post_init__(self) -> None:
        check_count("order", self.order, most=3, least=2)
        if not (self.rtol >= 0 and self.atol > 0):
            raise ValueError(f"Need rtol >= 0 and atol > 0, but got {self}.")

    def steps(
        self, schedule: Schedule, advance: Advance, x: Array, top: Level, bottom: Level, most: int
    ) -> Iterator[tuple[Level, Array]]:
        """The accepted levels and states, from at most `most` calls."""
        if schedule.integer:
            raise ValueError("The adaptive solver needs a schedule that allows fractional times.")
        solver, calls = DPMSolver(self.order), 0

        def take(step: tuple[Level, ...], outputs: list[Array]) -> Array:
            nonlocal calls
            calls += len(step) - 1 - min(len(outputs), len(step) - 1)
            if calls > most:
                raise ValueError(
                    f"The adaptive solver needs more than {most} calls at rtol={self.rtol}. "
                    "Raise nfe or the tolerances."
                )
            return advance(trace(schedule, solver, [step]), x, outputs)

        here, stop = top, bottom if bottom.beta else schedule.level(schedule.t_low)
        if not top.alpha:
            here = schedule.level(float(schedule.time_at(min(-math.log(HIGH_SIGMA), stop.lam))))
            x = take((top, here), [])
            yield here, x
        h, previous = 0.05, x
        while here.lam < stop.lam - 1e-9:
            h = min(h, LONGEST_STEP, stop.lam - here.lam)
            lams = [here.lam + h * u for u in (*solver.stages(0, self.order), 1.0)]
            *stages, there = schedule.levels(schedule.time_at(lams))
            outputs: list[Array] = []
            fine = take((here, *stages, there), outputs)
            coarse = take((here, *stages[:-1], there), outputs)
            error = self._error(fine, coarse, previous)
            if error <= 1:
                here, x, previous = there, fine, coarse
                yield here, x
            h *= 0.9 * max(error, 1e-12) ** (-1 / self.order)
        if not bottom.beta:
            yield bottom, take((here, bottom), [])

    def _error(self, fine: Array, coarse: Array, previous: Array) -> float:
        size = backend_of(fine).xp.maximum(abs(coarse), abs(previous))
        scaled = (fine - coarse) / (self.rtol * size).clip(self.atol, None)
        error = math.sqrt((scaled**2).reshape(fine.shape[0], -1).mean(1).max().item())
        if not math.isfinite(error):
            raise FloatingPointError("The model returned NaN or infinity.")
        return error
