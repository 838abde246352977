"""Samplers with k-diffusion's signature, as ComfyUI and its kin call them."""

from collections.abc import Callable
from itertools import groupby
from numbers import Real
from typing import Any

from tqdm.auto import trange

from fewstep.arrays import TORCH, Array
from fewstep.executor import Run, finished
from fewstep.fitted import Calibration
from fewstep.plan import Plan
from fewstep.planning import SolverLike, limits, make_plan
from fewstep.program import lower
from fewstep.randomness import Seed
from fewstep.schedules import VE, RectifiedFlow, Schedule

PURE_NOISE = 1000.0  # hosts put a sigma of a few thousand where the schedule's is infinite


def k_sample(
    model: Callable[..., Array],
    x: Array,
    sigmas: Array,
    extra_args: dict[str, Any] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    disable: bool | None = None,
    *,
    solver: SolverLike = "auto",
    flow: bool | None = None,
    seed: Seed = None,
    noise_sampler: Callable[[Array, Array], Array] | None = None,
) -> Array:
    """`model(x, sigma, **extra_args)` returns the denoised x; `sigmas` are the step boundaries.

    `flow` says that x = (1 - sigma) x0 + sigma eps. It is assumed where the model's sigmas, or
    failing those `sigmas`, stay at or below 1. A calibration takes only its budget from `sigmas`.
    """
    boundaries = [sigma for sigma, _ in groupby(TORCH.xp.as_tensor(sigmas).tolist())]
    dtype, state = x.dtype, TORCH.widen(x)
    if len(boundaries) < 2:
        return x
    assumed = flow is None and max(boundaries) <= 1
    if assumed and (highest := _highest_sigma(model)) is not None:
        flow, assumed = highest <= 1, False
    if isinstance(solver, Calibration):
        solver.check_shape(tuple(x.shape[1:]))
        _check_guidance(solver, model, extra_args or {})
        plan, flow = _calibrated(solver, boundaries)
        start = plan.levels[0] if solver.top.alpha == 1 else solver.top  # EDM scales its noise
        state = state * (start.beta / boundaries[0])
    flow = flow or assumed
    schedule: Schedule = RectifiedFlow() if flow else VE(max(boundaries), max(boundaries))
    if not isinstance(solver, Calibration):
        rising = boundaries[0] < boundaries[-1]
        grid = boundaries[::-1] if rising else boundaries
        plan = make_plan(schedule, "data", None, solver, grid, inverse=rising)
    if plan.stochastic and assumed:
        raise ValueError(
            "Sigmas that start at 1 or below may be a flow's, which needs other noise from a "
            "stochastic solver. Say flow=True or flow=False."
        )
    bounds = limits(solver, None)
    run = Run(lower(plan, schedule, "data", bounds[0] is not None, TORCH, state), TORCH, bounds)
    run.seed((extra_args or {}).get("seed") if seed is None else seed, state)
    if noise_sampler is not None:
        at = TORCH.xp.tensor(boundaries)
        run.draw = lambda like, i: noise_sampler(at[i], at[i + 1]).to(like, copy=True)
    # The callback fires once a step, on the last call at the step's first time.
    times = [row.level.time for row in plan.rows]
    starts = times if isinstance(solver, Calibration) else boundaries[:-1]
    last_call = {time: call for call, time in enumerate(times)}
    step_of = {last_call[time]: step for step, time in enumerate(starts)}
    with TORCH.gradients(False):
        for index in trange(plan.nfe, disable=disable):
            level = plan.rows[index].level
            if flow or level.alpha == 1:
                given, sigma = state, level.beta
            else:
                sigma = min(level.sigma, boundaries[0]) if level.sigma > PURE_NOISE else level.sigma
                given = state * (sigma / level.beta)
            given, sigma = TORCH.cast(given, dtype), TORCH.times(sigma, state)
            denoised = model(given, sigma, **(extra_args or {}))
            if callback is not None and index in step_of:
                where = {"i": step_of[index], "sigma": sigma[0], "sigma_hat": sigma[0]}
                callback({"x": given, "denoised": denoised, **where})
            state = run.step(state, denoised)
    return finished(state, dtype, TORCH)


def _highest_sigma(model: object) -> float | None:
    """k-diffusion's wrappers hold it, and ComfyUI's `model_sampling`, under layers of guidance."""
    for _ in range(4):
        holder = getattr(model, "model_sampling", model)
        if (highest := getattr(holder, "sigma_max", None)) is not None:
            return float(highest)
        model = getattr(model, "inner_model", None)
    return None


def _check_guidance(calibration: Calibration, model: object, extra_args: dict[str, Any]) -> None:
    """The web UI passes its scale as an argument, and ComfyUI keeps it on the model's guider.

    A calibration that names no scale may have had one inside its network, so it is not checked.
    """
    scale = extra_args.get("cond_scale", getattr(getattr(model, "inner_model", None), "cfg", None))
    if isinstance(scale, Real) and "scale" in calibration.guidance:
        calibration.check_guidance({**calibration.guidance, "scale": scale})


def _calibrated(calibration: Calibration, boundaries: list[float]) -> tuple[Plan, bool]:
    plan = calibration.plan_of(len(boundaries) - 1)
    top = calibration.top
    flow = not top.alpha and all(abs(e.alpha + e.beta - 1) < 1e-9 for e in plan.levels)
    needed = 1.0 if flow else min(top.sigma, PURE_NOISE)
    if boundaries[-1] or boundaries[0] < 0.99 * needed or (flow and boundaries[0] > 1):
        raise ValueError(
            f"This calibration runs from pure noise (sigma {needed:.4g}) to 0, but the sigmas run "
            f"from {boundaries[0]:.4g} to {boundaries[-1]:.4g}. Use solver='auto' for those."
        )
    return plan, flow
