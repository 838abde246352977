"""The public names, apart from `Scheduler`."""

from fewstep.adaptive import Adaptive
from fewstep.comparison.results import Comparison
from fewstep.fileformat import load
from fewstep.fitted import Calibration
from fewstep.grids import Grid, Karras, Leading, Trailing
from fewstep.guidance import ClassifierFree, ClassifierGuidance
from fewstep.integrations.kdiffusion import k_sample
from fewstep.measuring import calibrate, compare
from fewstep.model import Model
from fewstep.plan import Plan
from fewstep.sampling import Step, invert, plan_for, sample, trajectory
from fewstep.schedules import (
    VE,
    CosineVP,
    CustomSchedule,
    DiscreteVP,
    LinearVP,
    RectifiedFlow,
    Schedule,
)
from fewstep.solvers import SOLVERS
from fewstep.solvers.base import Solver
from fewstep.solvers.classical import IPNDM
from fewstep.solvers.deis import DEIS
from fewstep.solvers.multistep import DPMSolverMultistep, UniPC
from fewstep.solvers.single_step import DDIM, DPMSolver
from fewstep.solvers.v3 import DPMSolverV3, Statistics
from fewstep.thresholds import Clip, DynamicThreshold

__all__ = [
    "DDIM",
    "DEIS",
    "IPNDM",
    "SOLVERS",
    "VE",
    "Adaptive",
    "Calibration",
    "ClassifierFree",
    "ClassifierGuidance",
    "Clip",
    "Comparison",
    "CosineVP",
    "CustomSchedule",
    "DPMSolver",
    "DPMSolverMultistep",
    "DPMSolverV3",
    "DiscreteVP",
    "DynamicThreshold",
    "Grid",
    "Karras",
    "Leading",
    "LinearVP",
    "Model",
    "Plan",
    "RectifiedFlow",
    "Schedule",
    "Solver",
    "Statistics",
    "Step",
    "Trailing",
    "UniPC",
    "calibrate",
    "compare",
    "invert",
    "k_sample",
    "load",
    "plan_for",
    "sample",
    "trajectory",
]
