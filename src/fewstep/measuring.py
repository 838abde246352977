"""The entry points that run a `Model` or a diffusers pipeline many times over."""

from collections.abc import Sequence
from typing import Any

from fewstep.calibration import FIRST_SEED, calibrate_subject, check_budgets
from fewstep.checks import check_count
from fewstep.comparison import check_request, compare_subject
from fewstep.comparison.results import Comparison
from fewstep.files import StrPath
from fewstep.fitted import Calibration
from fewstep.model import Model
from fewstep.model_subject import ModelSubject
from fewstep.processes import Processes
from fewstep.subject import Subject

MODEL_INPUTS = "cond", "like", "batch_size", "channel_axis"


def calibrate(
    model: Any,
    shape: Sequence[int] | None = None,
    nfe: int | Sequence[int] = (5, 10),
    *,
    method: str = "bands",
    samples: int | None = None,
    seed: int = 0,
    resume: StrPath | None = None,
    distributed: bool = False,
    progress: bool = True,
    **inputs: Any,
) -> Calibration:
    """Fit a solver to a `Model` or a diffusers pipeline, for each budget in `nfe`.

    Args:
        shape: Of one sample of a `Model`.
        method: "bands", "residual" or "dpm-v3".
        samples: Noises to fit on; by default 32 to 2,048, the more the smaller the state.
        resume: A folder for finished work, from which an interrupted run continues.
        distributed: Share the work over torch.distributed's default group. All must call this.
        inputs: `batch_size`. For a `Model`: `cond`, a few conditions used in turn; `like`, an
            array of the library, device and dtype that the network takes; `channel_axis`.
            For a pipeline: `prompts`, and any argument of its call, such as `guidance_scale`.
    """
    budgets = check_budgets(nfe)
    subject = as_subject(model, shape, **inputs)
    return calibrate_subject(
        subject, budgets, method, samples, seed, resume, Processes(distributed), progress
    )


def compare(
    model: Any,
    shape: Sequence[int] | None = None,
    nfe: int | Sequence[int] = (5, 8, 12, 20),
    *,
    solvers: Any = None,
    samples: int = 12,
    seed: int = 0,
    reference_nfe: int = 80,
    tolerance: float | None = None,
    cache: StrPath | None = None,
    progress: bool = True,
    title: str = "Solver comparison",
    **inputs: Any,
) -> Comparison:
    """Measure solvers on a `Model` or a diffusers pipeline. `shape` and `inputs` as in `calibrate`.

    Args:
        solvers: A list, or a dict by label, of: a name, "name@grid", a (solver, grid) pair, a
            calibration or its path, a diffusers scheduler, or "stock". A calibration runs at its
            own budgets.
        tolerance: The error to stay within; by default 5% of the samples' standard deviation.
        cache: A folder that keeps the converged samples and every finished run.
    """
    budgets = check_request(nfe, samples, reference_nfe, tolerance)
    seeds = range(check_count("seed", seed, FIRST_SEED - samples, least=0), seed + samples)
    subject = as_subject(model, shape, **inputs)
    return compare_subject(
        subject, solvers, budgets, seeds, reference_nfe, tolerance, cache, progress, title
    )


def as_subject(model: Any, shape: Sequence[int] | None, **inputs: Any) -> Subject:
    if isinstance(model, Subject):
        return model
    if isinstance(model, Model):
        if shape is None:
            raise ValueError("Give shape, that of one sample, such as (3, 32, 32).")
        if unknown := inputs.keys() - MODEL_INPUTS:
            raise TypeError(
                f"For a Model the options are {', '.join(MODEL_INPUTS)}, not {min(unknown)}. "
                "Conditions go in cond, and like sets the device and dtype."
            )
        return ModelSubject(model, shape, **inputs)
    if not hasattr(model, "scheduler"):
        raise TypeError(f"Expected a fewstep.Model or a pipeline, not {type(model).__name__}.")
    if shape is not None:
        raise ValueError("A pipeline takes height and width, not shape.")
    from fewstep.integrations.recording import PipelineSubject

    return PipelineSubject(model, **inputs)
