"""Drawing samples from a `Model`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fewstep.adaptive import Adaptive
from fewstep.arrays import Array, Backend, backend_of, constant_when_compiled
from fewstep.checks import MAX_NFE, check_count
from fewstep.conditions import count_conditions
from fewstep.executor import Run, finished
from fewstep.fitted import Calibration
from fewstep.grids import Auto, Grid
from fewstep.model import Model
from fewstep.plan import Plan
from fewstep.planning import GridLike, SolverLike, ends, limits, make_plan
from fewstep.program import Program, lower
from fewstep.randomness import Seed
from fewstep.schedules import Schedule
from fewstep.solvers import SOLVERS, solver_name

ADAPTIVE = {"dpm-adaptive": Adaptive()}


class Step(NamedTuple):
    """What a callback gets after each model call, or each accepted step of an adaptive run."""

    number: int  # from 0
    time: float  # the model time now reached
    x: Array  # the state there
    data: Array | None  # the call's prediction of the final sample; None in an adaptive run


def sample(
    model: Model,
    noise: Array,
    nfe: int | None = None,
    *,
    solver: SolverLike | Adaptive = "auto",
    grid: GridLike = None,
    cond: Any = None,
    start: float | None = None,
    end: float | None = None,
    seed: Seed = None,
    callback: Callable[[Step], object] | None = None,
    progress: bool = False,
    grad: bool = False,
) -> Array:
    """Turn standard normal `noise`, batch first, into samples with exactly `nfe` model calls.

    Args:
        solver: A name, a solver object or a calibration. For an adaptive one, `nfe` is a cap.
        grid: A name, a grid object, or step boundaries in model time from noise towards data.
        cond: One condition for each sample: an array, a list, or a dict of those.
        start: Begin at this model time. `noise` is then the state there, as `add_noise` gives it.
        end: Stop at this model time, instead of at clean data.
        seed: For stochastic solvers: an int or a generator, or a list with one for each sample.
        grad: Let PyTorch record gradients through the run.
    """
    backend, x = _checked(model, noise, cond)
    if isinstance(solver, str):
        solver = _named(solver)
    with backend.gradients(grad):
        if isinstance(solver, Adaptive):
            if grid is not None:
                raise ValueError("The adaptive solver chooses its own steps, and takes no grid.")
            x = _adaptive(model, x, noise.dtype, nfe, solver, cond, start, end, callback, progress)
            return finished(x, noise.dtype, backend)
        if isinstance(solver, Calibration):
            solver.check_shape(tuple(x.shape[1:]))
            solver.check_guidance(model.guidance.settings() if model.guidance else {})
        run = _begin(model, x, backend, nfe, solver, grid, start, end, False)
        run.seed(seed, x)
        if start is None:
            x = _scaled(x, model.schedule.prior_scale(run.program.levels[0]))
        x = _finish_run(model, run, x, noise.dtype, cond, callback, progress)
        return finished(x, noise.dtype, backend)


def invert(
    model: Model,
    data: Array,
    nfe: int | None = None,
    *,
    solver: SolverLike = "auto",
    grid: GridLike = None,
    cond: Any = None,
    until: float | None = None,
    callback: Callable[[Step], object] | None = None,
    progress: bool = False,
    grad: bool = False,
) -> Array:
    """Run backwards to the noise that `sample` turns into `data`, or to the state at `until`.

    Explicit times are listed as for `sample`, and `data` is then the state at the last of them.
    """
    backend, x = _checked(model, data, cond)
    with backend.gradients(grad):
        run = _begin(model, x, backend, nfe, solver, grid, until, None, True)
        levels = run.program.levels
        if grid is None or isinstance(grid, str | Grid):  # clean data, moved to the lowest time
            x = _scaled(x, levels[0].alpha)
        x = _finish_run(model, run, x, data.dtype, cond, callback, progress)
        if until is None:
            x = _scaled(x, 1 / model.schedule.prior_scale(levels[-1]))
        return finished(x, data.dtype, backend)


def trajectory(model: Model, noise: Array, nfe: int | None = None, **options: Any) -> list[Step]:
    """Every step of `sample(model, noise, nfe, **options)`. The last one holds the samples."""
    steps: list[Step] = []
    sample(model, noise, nfe, callback=steps.append, **options)
    return steps


def plan_for(
    model: Model, nfe: int | None = None, *, solver: SolverLike = "auto", grid: GridLike = None
) -> Plan:
    """The plan that `sample` would run: its times, weights and, with `model.evaluations`, cost."""
    return make_plan(model.schedule, model.predicts, nfe, solver, grid)


@constant_when_compiled
def _canonical(name: str) -> str:
    return name if name in SOLVERS else solver_name(name, *ADAPTIVE)


def _named(name: str) -> str | Adaptive:
    name = _canonical(name)
    return ADAPTIVE.get(name, name)


def _checked(model: Model, x: Array, cond: Any) -> tuple[Backend, Array]:
    if not isinstance(model, Model):
        raise TypeError(f"Expected fewstep.Model(net, schedule), not {type(model).__name__}.")
    backend = backend_of(x)
    if not backend.is_float(x) or x.ndim == 0 or 0 in x.shape:
        raise ValueError(
            "Expected a floating-point array, batch first and not empty, but got "
            f"{x.dtype} of shape {tuple(x.shape)}."
        )
    if cond is not None and (entries := count_conditions(cond)) != x.shape[0]:
        raise ValueError(f"cond has {entries} entries for a batch of {x.shape[0]}.")
    return backend, backend.widen(x)


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


@constant_when_compiled
def _program(
    schedule: Schedule, predicts: str, thresholded: bool, like: Array, *request: Any
) -> Program:
    plan = make_plan(schedule, predicts, *request)
    return lower(plan, schedule, predicts, thresholded, backend_of(like), like)


def _begin(
    model: Model, x: Array, backend: Backend, nfe: int | None, solver: SolverLike, *request: Any
) -> Run:
    bounds = limits(solver, model.threshold)
    thresholded = bounds[0] is not None
    program = _program(model.schedule, model.predicts, thresholded, x, nfe, solver, *request)
    return Run(program, backend, bounds)


def _finish_run(
    model: Model,
    run: Run,
    x: Array,
    dtype: Any,
    cond: Any,
    callback: Callable[[Step], object] | None,
    progress: bool,
) -> Array:
    instructions, levels = run.program.instructions, run.program.levels
    for index in _shown(range(len(instructions)), progress):
        output = model.output(
            x, levels[index], instructions[index].target, cond, dtype, run.backend
        )
        if callback is None:
            x = run.step(x, output)
        else:
            before, x = x, run.step(x, output)
            data = run.data_prediction(index, before, output)
            callback(Step(index, levels[index + 1].time, x, data))
        del output  # not held during the next call
    return x


def _adaptive(
    model: Model,
    x: Array,
    dtype: Any,
    nfe: int | None,
    solver: Adaptive,
    cond: Any,
    start: float | None,
    end: float | None,
    callback: Callable[[Step], object] | None,
    progress: bool,
) -> Array:
    schedule, backend, threshold = model.schedule, backend_of(x), model.threshold

    def advance(plan: Plan, x: Array, outputs: list[Array]) -> Array:
        program = lower(plan, schedule, model.predicts, threshold is not None, backend, x)
        run = Run(program, backend, (threshold, threshold))
        for index, (instruction, row) in enumerate(
            zip(program.instructions, plan.rows, strict=True)
        ):
            if index == len(outputs):
                output = model.output(x, row.level, instruction.target, cond, dtype, backend)
                outputs.append(backend.copy(output, output.dtype))  # the network may reuse its own
            x = run.step(x, outputs[index])
        return x

    top, bottom = ends(schedule, model.predicts, Auto(), start, end)
    most = MAX_NFE if nfe is None else check_count("nfe", nfe)
    x = _scaled(x, schedule.prior_scale(top) if start is None else 1)
    steps = solver.steps(schedule, advance, x, top, bottom, most)
    for index, (level, x) in enumerate(_shown(steps, progress)):
        if callback is not None:
            callback(Step(index, level.time, x, None))
    return x


def _shown(steps: Iterable[Any], progress: bool) -> Iterable[Any]:
    if not progress:
        return steps
    from tqdm.auto import tqdm

    return tqdm(steps, desc="sampling", unit="step", leave=False)
