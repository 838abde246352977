"""From the arguments of `set_timesteps` to the times of a run, and from a time to its place."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fewstep.arrays import constant_when_compiled
from fewstep.checks import check_count
from fewstep.fitted import Calibration
from fewstep.grids import Auto, Grid, Leading, Trailing, Uniform
from fewstep.integrations.cuts import Cuts
from fewstep.integrations.flow_grids import Along
from fewstep.integrations.source import Source
from fewstep.plan import Plan
from fewstep.planning import GridLike, Pins, SolverLike, as_grid, make_plan
from fewstep.schedules import Level, Schedule


class Request(NamedTuple):
    """The arguments of `set_timesteps`, and how its caller will cut the result."""

    steps: int | None
    timesteps: tuple[float, ...] | None = None
    sigmas: tuple[float, ...] | None = None
    mu: float | None = None
    cuts: tuple[Any, ...] = ()  # `Cuts`, as plain data


class Timeline(NamedTuple):
    """One entry of `timesteps` for each model call. Plain data, like a `Program`."""

    request: tuple[Any, ...]
    labels: tuple[float, ...]  # what the network is told, in training units
    timesteps: torch.Tensor
    sigmas: torch.Tensor
    input_scales: Pins
    result_scales: Pins


def timeline_at(source: Source, levels: Sequence[Level], device: Any, request: Request) -> Timeline:
    labels = tuple(level.time * source.time_scale for level in levels[:-1])
    if request.timesteps and request.sigmas:  # CogView4 names its times apart from their noise
        if len(request.timesteps) != len(labels):
            raise ValueError(
                "With both timesteps and sigmas, a solver must make one call for each."
            )
        labels = request.timesteps
    whole = not source.flow and all(label.is_integer() for label in labels)
    timesteps = torch.tensor(labels, dtype=torch.int64 if whole else torch.float32, device=device)
    # diffusers also puts a finite number where sigma is infinite.
    sigmas = [level.time if source.flow else min(level.sigma, 2.0**16) for level in levels]
    scales = Cuts(*request.cuts).scales(source, levels)
    return Timeline(tuple(request), labels, timesteps, torch.tensor(sigmas), *scales)


def read_request(
    call: Mapping[str, Any], count: int | None, timesteps: Any, sigmas: Any, mu: float | None
) -> Request:
    timesteps, sigmas = (None if v is None else tuple(map(float, v)) for v in (timesteps, sigmas))
    if count is not None or not (timesteps or sigmas):
        count = check_count("num_inference_steps", count)
    mu = None if mu is None else float(mu)
    cuts = Cuts.of(call, len(sigmas or ()) or count or 0)
    return Request(count, timesteps, sigmas, mu, tuple(cuts))


def plan_request(
    source: Source, solver: SolverLike, grid: GridLike, request: Request, skip: int = 0
) -> Plan:
    count, timesteps, sigmas, mu, _ = request
    schedule = source.schedule(mu)
    pins: Pins = ()
    if source.flow and sigmas and not timesteps and is_plain_count(sigmas):
        count, sigmas = len(sigmas), None
    if timesteps or sigmas:
        if grid is not None or isinstance(solver, Calibration):
            raise ValueError(
                "The pipeline passed its own timesteps or sigmas, but this scheduler has a grid "
                "or a calibration, which sets the times. Drop one of the two."
            )
        count, grid = None, _boundaries(source, schedule, timesteps, sigmas, mu)
    elif not isinstance(solver, Calibration):
        grid = as_grid(grid)
        if grid != Auto() or not count:
            grid = _for_source(grid, source, mu)
        elif source.flow:
            grid, pins = _pinned_flow(source, request, count)
        else:
            pins = Cuts(*request.cuts).table_pins(source, count)
    return make_plan(schedule, source.predicts, count, solver, grid, skip=skip, pins=pins)


def _for_source(grid: GridLike, source: Source, mu: float | None) -> GridLike:
    if source.flow and grid in (Trailing(), Uniform(), Leading()):
        return source.flow_grid(mu)
    return Leading(source.steps_offset) if grid == Leading() else grid


def _pinned_flow(source: Source, request: Request, steps: int) -> tuple[Grid, Pins]:
    """The default grid, with the calls at which img2img may start at their stock times."""
    grid, starts = source.default_flow_grid(request.mu), Cuts(*request.cuts).starts
    if not starts:
        return grid, ()
    schedule = source.schedule(request.mu)
    own = grid.times(schedule, schedule.level(schedule.t_noise), schedule.clean, steps).tolist()
    stock = own if request.sigmas else source.stock_times(steps, request.mu)
    return Along(tuple(own)), tuple((call, stock[call]) for call in starts)


def is_plain_count(sigmas: Sequence[float]) -> bool:
    """Flux and its kin spell a number of steps as evenly spaced sigmas."""
    return bool(np.allclose(sigmas, np.linspace(1, 1 / len(sigmas), len(sigmas)), 0, 1e-6))


def _boundaries(
    source: Source,
    schedule: Schedule,
    timesteps: Sequence[float] | None,
    sigmas: Sequence[float] | None,
    mu: float | None,
) -> tuple[float, ...]:
    if not sigmas:
        times = [t / source.time_scale for t in timesteps or ()]
        return tuple(times if times[-1] == schedule.t_clean else [*times, schedule.t_clean])
    sigmas = sigmas[:-1] if sigmas[-1] == 0 else sigmas
    highest = 1.0 if source.flow else schedule.level(schedule.t_noise).sigma * 1.001
    if not (sigmas and all(0 < sigma <= highest for sigma in sigmas)):
        raise ValueError(f"Custom sigmas must be above 0 and at most {highest:.4g}: got {sigmas}.")
    if source.flow:
        return tuple(source.flow_grid(mu).shifted(sigmas).tolist())
    return (*schedule.time_at([-math.log(sigma) for sigma in sigmas]).tolist(), schedule.t_clean)


def rounded_grid(plan: Plan, source: Source, dtype: torch.dtype) -> tuple[float, ...] | None:
    """A plan's times, rounded as its timesteps would be in `dtype`, if they stay apart."""
    labels = torch.tensor([row.level.time * source.time_scale for row in plan.rows]).to(dtype)
    if len(set(labels.tolist())) < plan.nfe:
        return None
    return (*(label / source.time_scale for label in labels.tolist()), plan.end.time)


def position_of(timeline: Timeline, timestep: Any, expected: int | None) -> int:
    """Which call `timestep` stands for, found without reading from a device where possible."""
    if isinstance(timestep, torch.Tensor):
        if torch.compiler.is_compiling():
            return _traced_position(timeline.labels, timestep) if expected is None else expected
        entries = timeline.timesteps
        index = (timestep.data_ptr() - entries.data_ptr()) // entries.element_size()
        if 0 <= index < len(timeline.labels):  # a view of our own tensor
            return int(timestep.storage_offset())
        if not timestep.is_cpu and expected is not None:
            return expected
        timestep, *others = set(timestep.flatten().tolist())
        if others:
            raise ValueError("Every sample of a batch must be at the same timestep.")
    return _position_by_value(timeline.labels, timestep, expected)


def _position_by_value(labels: tuple[float, ...], timestep: float, expected: int | None) -> int:
    if expected is not None and expected < len(labels) and labels[expected] == timestep:
        return expected
    distances = [abs(label - timestep) for label in labels]
    nearest = min(distances)
    if nearest > 0.005 * abs(timestep) + 1e-4:  # bf16 rounds by less
        raise ValueError(f"Timestep {timestep} is not one of this scheduler's timesteps.")
    if expected is not None and expected < len(labels) and distances[expected] == nearest:
        return expected
    return len(distances) - 1 - distances[::-1].index(nearest)  # Heun repeats times


@constant_when_compiled
def _traced_position(labels: tuple[float, ...], timestep: torch.Tensor) -> int:
    return _position_by_value(labels, timestep.flatten()[0].item(), None)


def scaled_at(position: int, x: torch.Tensor, scales: Pins) -> torch.Tensor:
    for call, scale in scales:
        if call == position:
            return x * scale
    return x
