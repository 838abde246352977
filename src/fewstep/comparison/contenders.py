"""The settings that a comparison runs."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fewstep.fitted import Calibration
from fewstep.grids import Grid
from fewstep.model_subject import ModelSubject
from fewstep.plan import Plan
from fewstep.planning import GridLike, SolverLike, read_solver
from fewstep.solvers.base import Solver
from fewstep.subject import Subject

DEFAULT_SOLVERS = ("auto", "unipc-2@uniform", "dpmpp-2m@karras", "ipndm-3", "ddim@trailing")


@dataclass(frozen=True)
class Entry:
    """One setting at one budget."""

    name: str
    nfe: int
    stochastic: bool
    key: str  # equal only for entries that compute the same thing
    code: str
    solve: Callable[[Sequence[int]], tuple[np.ndarray, int]]  # seeds -> samples, calls made
    foreign: bool = False  # it runs another library's code


def entries(subject: Subject, solvers: Any, budgets: Sequence[int]) -> list[Entry]:
    """Planned up front, so that a bad name or calibration is refused before any work."""
    if solvers is None:
        solvers = [*DEFAULT_SOLVERS, *["stock"] * (subject.stock_scheduler() is not None)]
    if not isinstance(solvers, Mapping):
        listed = (
            solvers if isinstance(solvers, Iterable) and not isinstance(solvers, str) else [solvers]
        )
        solvers = {}
        for setting in listed:
            name = _name(setting)
            if solvers.setdefault(name, setting) != setting:
                solvers[f"{name} ({len(solvers) + 1})"] = setting
    if not solvers:
        raise ValueError("Give at least one solver to compare.")
    found = []
    for name, setting in solvers.items():
        if isinstance(setting, str) and setting == "stock":
            if (setting := subject.stock_scheduler()) is None:
                raise ValueError("Only a pipeline has a stock scheduler.")
            name = f"stock ({type(setting).__name__})" if name == "stock" else name
        if _is_our_scheduler(setting):
            found += _our_scheduler_entries(subject, name, setting, budgets)
        elif hasattr(setting, "set_timesteps"):
            found += [_scheduler_entry(subject, name, setting, nfe) for nfe in budgets]
        else:
            found += _own_entries(subject, name, setting, budgets)
    return found


def plan_entry(subject: Subject, name: str, plan: Plan, code: str = "") -> Entry:
    def solve(seeds: Sequence[int]) -> tuple[np.ndarray, int]:
        return subject.solve(plan, seeds), plan.nfe

    return Entry(name, plan.nfe, plan.stochastic, _hash(plan.rows), code, solve)


def _name(setting: Any) -> str:
    if isinstance(setting, Calibration):
        return f"calibrated ({setting.method})"
    return type(setting).__name__ if hasattr(setting, "set_timesteps") else str(setting)


def split_setting(setting: Any) -> tuple[Any, GridLike]:
    if isinstance(setting, str) and "@" in setting and not setting.endswith(".safetensors"):
        setting = tuple(setting.split("@", 1))
    return (setting[0], setting[1]) if isinstance(setting, tuple) else (setting, None)


def _is_our_scheduler(setting: Any) -> bool:
    """Told without importing diffusers."""
    return hasattr(setting, "set_timesteps") and setting.config.get("_class_name") == "Scheduler"


def _our_scheduler_entries(
    subject: Subject, name: str, scheduler: Any, budgets: Sequence[int]
) -> list[Entry]:
    """It runs as it is, since its config may differ from the model's."""
    config, setting = scheduler.config, (scheduler.solver, scheduler.grid)
    overrides = "".join(f", {key}={config[key]!r}" for key in config["_overridden"])
    return [
        replace(
            entry,
            key=_hash((entry.key, _settings(config))),
            solve=partial(subject.solve_with, scheduler, entry.nfe),
        )
        for entry in _own_entries(subject, name, setting, budgets, overrides)
    ]


def _settings(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    return sorted((key, repr(value)) for key, value in config.items() if key[0] != "_")


def _written(value: Any) -> str:
    return f"fewstep.{value!r}" if isinstance(value, Solver | Grid) else repr(value)


def _own_entries(
    subject: Subject, name: str, setting: Any, budgets: Sequence[int], overrides: str = ""
) -> list[Entry]:
    setting, grid = split_setting(setting)
    solver: SolverLike = read_solver(setting)
    written = _written(setting)
    if isinstance(solver, Calibration):
        solver.check_shape(subject.layout.shape)
        solver.check_guidance(subject.guidance)
        if solver.threshold != subject.threshold:
            raise ValueError(
                f"{name} was calibrated with threshold {solver.threshold}, but this model has "
                f"{subject.threshold}, so they converge to different samples."
            )
        budgets = solver.budgets
        written = "calibration" if solver is setting else f"fewstep.load({str(setting)!r})"
    options = f"solver={written}" + ("" if grid is None else f", grid={_written(grid)}")
    return [
        plan_entry(
            subject, name, subject.plan(nfe, solver, grid), _code(subject, options, overrides, nfe)
        )
        for nfe in budgets
    ]


def _code(subject: Subject, options: str, overrides: str, nfe: int) -> str:
    if isinstance(subject, ModelSubject):
        return f"x = fewstep.sample(model, noise, nfe={nfe}, {options})"
    swap = f"fewstep.Scheduler.from_config(pipe.scheduler.config, {options}{overrides})"
    return f"pipe.scheduler = {swap}  # num_inference_steps={nfe}"


def _scheduler_entry(subject: Subject, name: str, scheduler: Any, nfe: int) -> Entry:
    kind, config = type(scheduler).__name__, scheduler.config
    stochastic = (
        any(mark in kind for mark in ("DDPM", "Ancestral", "SDE", "SASolver", "LCM"))
        or ("DPMSolver" in kind and config["algorithm_type"].startswith("sde"))
        or bool(config.get("stochastic_sampling"))
    )
    steps = -(-nfe // scheduler.order)
    settings = _settings(config)
    stock = getattr(subject.stock_scheduler(), "config", {})
    defaulted = config.get("_use_default_values", ())
    changes = "".join(
        f", {key}={value}"
        for key, value in settings
        if key not in defaulted and (key not in stock or value != repr(stock[key]))
    )
    code = f"pipe.scheduler = diffusers.{kind}.from_config(pipe.scheduler.config{changes})"
    solve = partial(subject.solve_with, scheduler, steps)
    key = _hash((kind, settings, steps))
    return Entry(name, nfe, stochastic, key, f"{code}  # num_inference_steps={steps}", solve, True)


def _hash(value: Any) -> str:
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return hashlib.sha256(repr(value).encode()).hexdigest()[:20]
