"""Samples from a trained diffusion or flow model in as few network calls as possible."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewstep._api import *  # noqa: F403
    from fewstep.scheduler import Scheduler as Scheduler

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Names load on first use: `--help` needs no SciPy, and only `Scheduler` needs diffusers."""
    module = "fewstep.scheduler" if name == "Scheduler" else "fewstep._api"
    if name == "_api" or not hasattr(loaded := importlib.import_module(module), name):
        raise AttributeError(f"module 'fewstep' has no attribute {name!r}")
    globals()[name] = getattr(loaded, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "Scheduler", "__version__"]
