"""Exponential integrators that keep no history: DDIM and the single-step DPM-Solvers."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fewstep.checks import check_count, check_name
from fewstep.solvers.base import Solver, Step
from fewstep.solvers.weights import Kernel, exact_weights, fractions, kernel, midpoint_weights
from fewstep.tape import Sum, Tape, weighted
from fewstep.targets import DATA, NOISE, Mix

FORMS = {"data": DATA, "noise": NOISE}


def form_mix(form: str) -> Mix:
    return FORMS[check_name("form", form, FORMS)]


@dataclass(frozen=True)
class DDIM(Solver):
    """Song et al. (2021). `eta` is the share of DDPM's noise added in each step."""

    eta: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.eta <= 1:
            raise ValueError(f"eta must be between 0 and 1, not {self.eta}.")

    @property
    def order(self) -> int:
        return 1

    @property
    def stochastic(self) -> bool:
        return self.eta > 0

    def trace(self, tape: Tape, steps: Sequence[Step]) -> Sum:
        x = tape.start
        for start, end in steps:
            x, data = tape.call(x, start, DATA)
            fresh = self.eta and self.eta * kernel(start, end, eta=1.0).fresh
            keep = math.sqrt(max(end.beta**2 - fresh**2, 0.0)) / start.beta
            x = Kernel(DATA, keep, end.alpha - keep * start.alpha, 0.0, fresh).step(x, data)
        return x


@dataclass(frozen=True)
class DPMSolver(Solver):
    """Lu et al. (2022), with `calls` model calls a step. The data form is DPM-Solver++."""

    calls: int = 2
    form: str = "noise"

    def __post_init__(self) -> None:
        check_count("calls", self.calls, most=3)
        form_mix(self.form)

    @property
    def order(self) -> int:
        return self.calls

    def stages(self, step: int, calls: int) -> tuple[float, ...]:
        calls = min(calls, self.calls)
        return tuple(stage / calls for stage in range(1, calls))

    def trace(self, tape: Tape, steps: Sequence[Step]) -> Sum:
        x, mix = tape.start, form_mix(self.form)
        for step in steps:
            x, _ = staged_step(tape, x, step, mix)
        return x


def staged_step(tape: Tape, x: Sum, step: Step, mix: Mix) -> tuple[Sum, list[Sum]]:
    """One DPM-Solver step and its predictions. Each stage reads the first and the latest."""
    start = step[0]
    first_kernel = kernel(start, step[1], mix)
    x, first = tape.call(x, start, first_kernel.mix)
    result, predictions = first_kernel.step(x, first), [first]
    for stage, end in itertools.pairwise(step[1:]):
        _, latest = tape.call(result, stage, mix)
        predictions.append(latest)
        exact, (u,) = kernel(start, end, mix), fractions([stage], start, end)
        weights = midpoint_weights(u) if len(step) == 3 else exact_weights([0, u], exact.rate)
        result = exact.step(x, weighted(weights, [first, latest]))
    return result, predictions
