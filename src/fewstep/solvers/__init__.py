"""The closed-form solvers, by name. A solver listed here is available in every interface."""

import os

from fewstep.checks import check_name
from fewstep.solvers.auto import Auto
from fewstep.solvers.base import Solver
from fewstep.solvers.classical import IPNDM, Euler, EulerMaruyama
from fewstep.solvers.deis import DEIS
from fewstep.solvers.multistep import DPMSolverMultistep, UniPC
from fewstep.solvers.single_step import DDIM, DPMSolver

SOLVERS: dict[str, Solver] = {
    "auto": Auto(),
    "euler": Euler(),
    "heun": Euler(heun=True),
    "ddim": DDIM(),
    **{f"deis-{k}": DEIS(k) for k in (1, 2, 3, 4)},
    **{f"deis-{k}-full": DEIS(k, start="full") for k in (3, 4)},
    **{f"dpm-{k}": DPMSolver(k) for k in (1, 2, 3)},
    "dpm-2m": DPMSolverMultistep(2, "noise"),
    **{f"dpmpp-{k}s": DPMSolver(k, "data") for k in (2, 3)},
    **{f"dpmpp-{k}m": DPMSolverMultistep(k) for k in (2, 3)},
    **{f"unipc-{k}": UniPC(k) for k in (1, 2, 3)},
    **{f"ipndm-{k}": IPNDM(k) for k in (2, 3, 4)},
    "ddpm": DDIM(eta=1.0),
    "euler-maruyama": EulerMaruyama(),
    **{f"sde-dpmpp-{k}m": DPMSolverMultistep(k, eta=1.0) for k in (2, 3)},
}


def solver_named(name: str) -> Solver:
    if "adaptive" in str(name).lower():
        raise ValueError("The adaptive solver has no fixed steps: only fewstep.sample can run it.")
    return SOLVERS[solver_name(name)]


def solver_name(name: object, *others: str) -> str:
    if is_path(name):
        raise ValueError(f"To use a calibration file, pass solver=fewstep.load({str(name)!r}).")
    return check_name("solver", name, [*SOLVERS, *others])


def is_path(setting: object) -> bool:
    """No solver's name has a dot or a slash."""
    return isinstance(setting, os.PathLike) or (
        isinstance(setting, str) and ("." in setting or os.sep in setting)
    )
