"""The grids that diffusers' schedulers lay over a flow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import diffusers
import numpy as np

from fewstep.grids import Grid
from fewstep.schedules import Floats, Level, Schedule


@dataclass(frozen=True)
class StockFlowGrid(Grid):
    """The model's own spacing, by diffusers' own code, shifted once."""

    settings: tuple[tuple[str, Any], ...]
    mu: float | None

    def shifted(self, sigmas: Sequence[float] | Floats) -> Floats:
        kind: Any = diffusers.FlowMatchEulerDiscreteScheduler
        stock = kind(**dict(self.settings))
        if len(sigmas) == 1:  # stretching one sigma to a terminal value divides by zero
            stock.register_to_config(shift_terminal=None)
        stock.set_timesteps(sigmas=list(sigmas), mu=self.mu)
        return np.array(stock.sigmas.tolist())

    def times(self, schedule: Schedule, top: Level, bottom: Level, steps: int) -> Floats:
        return self.shifted(np.linspace(1, 1 / steps, steps))


@dataclass(frozen=True)
class KarrasFlowGrid(Grid):
    """UniPC spaces a flow's ratio of noise to data, where the flow schedulers space its time."""

    sigma_min: float | None
    sigma_max: float | None
    starts_at_top = False

    def times(self, schedule: Schedule, top: Level, bottom: Level, steps: int) -> Floats:
        kind: Any = diffusers.UniPCMultistepScheduler
        stock = kind(use_flow_sigmas=True, use_karras_sigmas=True, **vars(self))
        stock.set_timesteps(steps)
        return np.array(stock.sigmas.tolist())


@dataclass(frozen=True)
class Along(Grid):
    """Spaces any stretch as the whole run's `boundaries` are spaced there."""

    boundaries: tuple[float, ...]

    def times(self, schedule: Schedule, top: Level, bottom: Level, steps: int) -> Floats:
        places, noises = range(len(self.boundaries)), schedule.levels(self.boundaries)
        first, last = np.interp([-top.beta, -bottom.beta], [-n.beta for n in noises], places)
        return np.asarray(np.interp(np.linspace(first, last, steps + 1), places, self.boundaries))
