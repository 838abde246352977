"""From a schedule, a solver, a grid and a budget to a plan."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fewstep.checks import MAX_NFE, check_count
from fewstep.fileformat import load
from fewstep.fitted import Calibration
from fewstep.grids import HIGH_SIGMA, Grid, Trailing, grid_named, whole_times
from fewstep.plan import Plan
from fewstep.schedules import Level, Schedule
from fewstep.solvers import is_path, solver_named
from fewstep.solvers.base import Solver, Step, is_regular
from fewstep.tape import Tape
from fewstep.targets import sees_data_in_pure_noise
from fewstep.thresholds import Limits, Threshold

SolverLike = str | Solver | Calibration
GridLike = str | Grid | Sequence[float] | Any | None
Stages = tuple[float, ...]
Pins = tuple[tuple[int, float], ...]  # calls, each with a number


def make_plan(
    schedule: Schedule,
    predicts: str,
    nfe: int | None = None,
    solver: SolverLike = "auto",
    grid: GridLike = None,
    start: float | None = None,
    end: float | None = None,
    inverse: bool = False,
    skip: int = 0,
    pins: Pins = (),
) -> Plan:
    """Cached. With `inverse` the run goes from `end` to `start`, towards noise.

    With `skip`, it leaves out that many calls from the beginning and keeps the times of the rest.
    `pins` give the times of some calls, and the grid spaces each stretch between them.
    """
    if nfe is not None:
        nfe = check_count("nfe", nfe)
    if isinstance(solver, Calibration):
        if grid is not None or start is not None or end is not None or inverse or skip:
            raise ValueError(
                "A calibration runs on its own grid, from noise all the way to data. For another "
                "grid, a part-way start or an inversion, use solver='auto'."
            )
        return solver.plan(schedule, nfe)
    start, end = (None if t is None else float(t) for t in (start, end))
    return _closed_form(
        schedule, predicts, nfe, as_solver(solver), as_grid(grid), start, end, inverse, skip, pins
    )


def limits(solver: object, threshold: Threshold | None) -> Limits:
    return solver.limits(threshold) if isinstance(solver, Calibration) else (threshold, threshold)


def read_solver(setting: Any) -> SolverLike:
    """A name, or where a command line gives one, the path of a calibration."""
    solver: SolverLike = load(setting) if is_path(setting) else setting
    return solver if isinstance(solver, Calibration) else as_solver(solver)


def as_solver(solver: str | Solver) -> Solver:
    return solver if isinstance(solver, Solver) else solver_named(solver)


def as_grid(grid: GridLike) -> Grid | tuple[float, ...]:
    if grid is None or isinstance(grid, str):
        return grid_named(grid or "auto")
    if isinstance(grid, Grid):
        return grid
    wanted = f"A grid lists 2 to {MAX_NFE + 1:,} step boundaries"
    if (count := operator.length_hint(grid)) > MAX_NFE + 1:
        raise ValueError(f"{wanted}, not {count:,}.")
    times = np.asarray(grid.tolist() if hasattr(grid, "tolist") else grid, dtype=np.float64)
    if times.ndim != 1 or len(times) < 2:
        raise ValueError(f"{wanted}, but got shape {times.shape}.")
    return tuple(times.tolist())


@functools.lru_cache(maxsize=64)
def _closed_form(
    schedule: Schedule,
    predicts: str,
    nfe: int | None,
    solver: Solver,
    grid: Grid | tuple[float, ...],
    start: float | None,
    end: float | None,
    inverse: bool,
    skip: int,
    pins: Pins,
) -> Plan:
    steps = []
    for (made, top), (stop, bottom) in itertools.pairwise([(0, start), *pins, (nfe, end)]):
        calls = stop and stop - (made or 0)
        for step in _lay_out(schedule, predicts, calls, solver, grid, top, bottom, inverse):
            if skip < len(step) - 1:
                steps.append(step[max(skip, 0) :])
            skip -= len(step) - 1
    return trace(schedule, solver, steps)


def trace(schedule: Schedule, solver: Solver, steps: Sequence[Step]) -> Plan:
    tape = Tape(schedule)
    return tape.finish(solver.trace(tape, steps), steps[-1][-1])


def _lay_out(
    schedule: Schedule,
    predicts: str,
    nfe: int | None,
    solver: Solver,
    grid: Grid | tuple[float, ...],
    start: float | None,
    end: float | None,
    inverse: bool,
) -> list[Step]:
    """Place every model call of a run."""
    if inverse and solver.stochastic:
        raise ValueError(
            "A stochastic solver cannot run towards noise: choose a deterministic one."
        )
    if isinstance(grid, tuple):
        pairs = (start, grid[0]), (end, grid[-1])
        # Times often arrive rounded to float32.
        if not all(t is None or math.isclose(t, listed, rel_tol=1e-6) for t, listed in pairs):
            raise ValueError("With explicit times, start and end can only be the first and last.")
        return _on_explicit_times(schedule, nfe, solver, grid, inverse)
    if nfe is None:
        raise ValueError("Give nfe, the number of model calls, or a grid of explicit times.")

    top, bottom = ends(schedule, predicts, grid, start, end)
    if start is None and schedule.discrete and top.time + 1 < nfe <= schedule.t_noise + 1:
        # The budget needs the top entries of the table after all.
        top, bottom = ends(schedule, predicts, Trailing(), None, end)
    if inverse and not bottom.beta:
        bottom = schedule.level(schedule.t_low)
        if top.sigma <= bottom.sigma:
            raise ValueError(f"An inversion starts at time {bottom.time:g}: until must be noisier.")
    stages = _share_calls(solver, nfe, *((bottom, top) if inverse else (top, bottom)))
    times = grid.times(schedule, top, bottom, len(stages))
    boundaries = [*schedule.levels(times[:-1]), bottom]
    if grid.starts_at_top:
        boundaries[0] = top  # exactly, whatever rounding did on the way
    steps = _with_stages(schedule, boundaries[::-1] if inverse else boundaries, stages)
    if schedule.integer is None:
        distinct = {level.time for step in steps for level in step if level.beta}
        whole_ends = top.time.is_integer() and bottom.time.is_integer()
        if whole_ends and len(distinct) <= top.time - max(bottom.time, 0) + 1:
            return _on_whole_times(schedule, steps)
    return _on_whole_times(schedule, steps) if schedule.integer else steps


def ends(
    schedule: Schedule, predicts: str, grid: Grid, start: float | None, end: float | None
) -> tuple[Level, Level]:
    top = _highest_level(schedule, predicts, grid) if start is None else schedule.level(start)
    bottom = schedule.clean if end is None else schedule.level(end)
    if top.sigma <= bottom.sigma:
        raise ValueError(f"The start, {top.time:g}, must be noisier than the end, {bottom.time:g}.")
    return top, bottom


def _highest_level(schedule: Schedule, predicts: str, grid: Grid) -> Level:
    """The noisiest level at which this kind of model is of use."""
    top = schedule.level(schedule.t_noise)
    if sees_data_in_pure_noise(predicts) or top.sigma <= HIGH_SIGMA:
        return top
    # Errors in a noise prediction reach the data multiplied by sigma.
    if grid.avoids_high_sigma or not (top.alpha or schedule.discrete):
        time = float(schedule.time_at(-np.log(HIGH_SIGMA)))
        return schedule.level(np.floor(time) if schedule.discrete else time)
    return top if top.alpha else schedule.level(schedule.t_noise - 1)


def _stages(solver: Solver, regular_steps: int, calls: int, start: Level, end: Level) -> Stages:
    stages = solver.stages(regular_steps, calls)
    # An infinite step has no midpoint in lambda, and clean data is never shown to the model.
    return stages if is_regular(start, end) or (stages == (1.0,) and end.beta) else ()


def _share_calls(solver: Solver, nfe: int, first: Level, last: Level) -> list[Stages]:
    """Steps that make exactly `nfe` calls between them."""
    inner = Level(0.0, 1.0, 1.0)
    closing: list[Stages] = [] if is_regular(inner, last) else [()]
    layout: list[Stages] = []
    left, skipped = nfe - len(closing), not is_regular(first, inner)
    while left:
        layout.append(
            _stages(solver, len(layout) - skipped, left, inner if layout else first, inner)
        )
        left -= 1 + len(layout[-1])
    return layout + closing


def _on_explicit_times(
    schedule: Schedule, nfe: int | None, solver: Solver, times: tuple[float, ...], inverse: bool
) -> list[Step]:
    boundaries = schedule.levels(times)
    for before, after in itertools.pairwise(boundaries):
        if before.sigma <= after.sigma:
            raise ValueError(
                f"The grid is out of order: it must run from noise towards data, but "
                f"{before.time:g} is followed by {after.time:g}."
            )
    if inverse:
        boundaries.reverse()
        if not boundaries[0].beta:
            raise ValueError("The model cannot be called on clean data: end the grid above it.")
    skipped = not boundaries[0].alpha
    stages = [
        _stages(solver, index - skipped, MAX_NFE, *span)
        for index, span in enumerate(itertools.pairwise(boundaries))
    ]
    calls = check_count("The grid's number of calls", sum(1 + len(s) for s in stages))
    if nfe not in (None, calls):
        raise ValueError(f"This solver makes {calls} calls on this grid, but nfe is {nfe}.")
    steps = _with_stages(schedule, boundaries, stages)
    if not schedule.integer:
        return steps
    steps = _on_whole_times(schedule, steps)
    if [step[0].time for step in steps] != [level.time for level in boundaries[:-1]]:
        raise ValueError(
            "This schedule takes whole times only: the grid must hold whole numbers, far enough "
            "apart for the solver's calls between them."
        )
    return steps


def _with_stages(schedule: Schedule, boundaries: list[Level], stages: list[Stages]) -> list[Step]:
    spans = list(zip(itertools.pairwise(boundaries), stages, strict=True))
    lams = [a.lam + u * (b.lam - a.lam) for (a, b), inner in spans for u in inner if u < 1]
    levels = iter(schedule.levels(schedule.time_at(lams)) if lams else ())
    return [(a, *(next(levels) if u < 1 else b for u in inner), b) for (a, b), inner in spans]


def _on_whole_times(schedule: Schedule, steps: list[Step]) -> list[Step]:
    times = sorted({level.time for step in steps for level in step if level.beta}, reverse=True)
    to_clean = not steps[-1][-1].beta
    low = schedule.t_low if to_clean else round(times[-1])
    whole = schedule.levels(whole_times(times, low, max(round(times[0]), low)))
    rounded = dict(zip(times, whole, strict=True))
    return [tuple(rounded[level.time] if level.beta else level for level in step) for step in steps]
