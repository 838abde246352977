"""A calibration: plans fitted to one model, with what they were fitted for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fewstep.files import StrPath
from fewstep.plan import Plan
from fewstep.schedules import Level, Schedule
from fewstep.thresholds import Clip, DynamicThreshold, Limits, Threshold

_RECALIBRATE = "Calibrate with this guidance, or use solver='auto'."


class Score(NamedTuple):
    """How one budget did on noise that it was not fitted to."""

    error: float  # of the plan that was kept
    fit_error: float  # of the fitted one
    default_error: float  # of solver="auto" with as many calls
    default_calls: float  # that "auto" needs for the same error; a lower bound beyond its trials

    @property
    def fitted(self) -> bool:
        """False where the fit lost, and the plan is that of "auto"."""
        return self.error == self.fit_error != self.default_error


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Goes wherever a solver name goes. Made by `calibrate`, or read by `load`."""

    method: str
    shape: tuple[int, ...]
    top: Level  # of the start noise; a plan's first call may name a lower one
    plans: Mapping[int, Plan]
    scores: Mapping[int, Score]
    evaluations: int  # model calls times samples, spent on making it
    threshold: Clip | DynamicThreshold | None = None
    guidance: Mapping[str, Any] = field(default_factory=dict)
    # Checking a schedule costs as much as a step on a small state, so it is done once.
    _matches: set[tuple[Schedule, int]] = field(default_factory=set, init=False)

    @property
    def budgets(self) -> list[int]:
        return sorted(self.plans)

    def plan_of(self, nfe: int | None) -> Plan:
        if nfe is None and len(self.plans) == 1:
            nfe = self.budgets[0]
        if nfe is None or nfe not in self.plans:
            raise ValueError(
                f"This calibration holds plans for nfe in {self.budgets} only. Give one of those, "
                "or calibrate again."
            )
        return self.plans[nfe]

    def plan(self, schedule: Schedule, nfe: int | None) -> Plan:
        plan = self.plan_of(nfe)
        if (schedule, plan.nfe) in self._matches:
            return plan
        times, alpha, beta = np.array([row.level for row in plan.rows]).T
        ends = sorted((schedule.t_clean, schedule.t_noise))
        inside = ends[0] <= times.min() and times.max() <= ends[1]
        # Loose enough for one table of betas held in float32 and in float64.
        if not (inside and np.allclose(schedule.alpha_beta(times), (alpha, beta), 1e-3, 1e-6)):
            raise ValueError(f"This calibration was made for another schedule than {schedule}.")
        if schedule.integer and (times % 1).any():
            raise ValueError("This calibration uses fractional times, which the schedule forbids.")
        self._matches.add((schedule, plan.nfe))
        return plan

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            raise ValueError(
                f"This calibration was made for samples of shape {self.shape}, not {shape}. "
                "Calibrate at this size, or use solver='auto'."
            )

    def check_guidance(self, guidance: Mapping[str, Any]) -> None:
        """A fit holds near its own classifier-free scale. Far above or below, it does harm."""
        nonlinear = any(plan.axes is not None for plan in self.plans.values())
        used, fitted = dict(guidance), dict(self.guidance)
        for name in ("scale", "true_scale"):
            scale, own = (max(settings.pop(name, 1), 1) for settings in (used, fitted))
            low, high = max(min(own / 2, own - 3), 1), (1.5 if nonlinear else 2) * own
            if not low <= scale <= high:
                raise ValueError(
                    f"This calibration serves guidance {f'from {low:g} ' * (low > 1)}up to "
                    f"{name} {high:g}, not {scale:g}. {_RECALIBRATE}"
                )
        # Without guidance, its rescale and interval have no effect.
        if used != fitted and (guidance or "classifier_scale" in fitted):
            raise ValueError(
                f"This calibration was made with the guidance settings {fitted or 'at default'}, "
                f"not {used or 'at default'}. {_RECALIBRATE}"
            )

    def limits(self, threshold: Threshold | None) -> Limits:
        """Predictions are limited as they were in the fit; the caller's limit holds at the end."""
        return self.threshold, threshold or self.threshold

    def save(self, path: StrPath) -> None:
        from fewstep.fileformat import save  # the format's module builds on this one

        save(self, path)

    def __repr__(self) -> str:
        return f"Calibration(method={self.method!r}, shape={self.shape}, nfe={self.budgets})"

    def __str__(self) -> str:
        lines = [
            f"{self.method} calibration for shape {self.shape}, from {self.evaluations:,} "
            "evaluations. On noise it was not fitted to:",
            "  nfe     error   auto's error   auto needs   pays off after",
        ]
        for nfe in self.budgets:
            error, fit_error, default_error, calls = score = self.scores[nfe]
            saved = calls - nfe
            payback = f"{self.evaluations / saved:,.0f} samples" if saved > 0 else "never"
            line = f"{nfe:5} {error:9.4f} {default_error:14.4f} {calls:6.1f} calls   {payback}"
            lines.append(
                line + f" (auto: the fit was no better, {fit_error:.4f})" * (not score.fitted)
            )
        return "\n".join(lines)

    def __deepcopy__(self, memo: object) -> "Calibration":
        return self  # immutable
