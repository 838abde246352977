"""Grids that follow a diffusers config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import diffusers
import numpy as np

from fewstep.grids import Bell, Grid, Karras, Lambda, Leading, Trailing, Uniform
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
class StrengthGrid(Grid):
    """img2img skips the first steps. These keep the stock spacing, so that a strength adds the
    noise that it did before, and the bell spaces the rest."""

    stock: Grid
    strength: float
    starts_at_top = False

    def times(self, schedule: Schedule, top: Level, bottom: Level, steps: int) -> Floats:
        left = max(int(steps * self.strength), 1)
        *skipped, start = self.stock.times(schedule, top, bottom, steps)[: steps - left + 1]
        rest = Bell().times(schedule, schedule.level(start), bottom, left)
        return np.array([*skipped, start, *rest[1:]])


def table_spacing(settings: Mapping[str, Any]) -> Grid:
    """The grid nearest to the one that a scheduler lays over its betas."""
    if settings.get("use_karras_sigmas"):
        return Karras()
    if settings.get("use_exponential_sigmas") or settings.get("use_lu_lambdas"):
        return Lambda()
    spacings = {"leading": Leading(settings.get("steps_offset", 0)), "trailing": Trailing()}
    return spacings.get(settings.get("timestep_spacing", ""), Uniform())
