"""Checks a calibration against the pipeline call that is using it."""

import inspect
from collections.abc import Mapping
from typing import Any

from fewstep.fitted import Calibration

# Call arguments that change the guided prediction, with their names in a calibration and the
# values at which they have no effect.
GUIDANCE_ARGUMENTS = {
    "guidance_scale": ("scale", 1),
    "guidance_scale_2": ("second_scale", None),
    "true_cfg_scale": ("true_scale", 1),
    "guidance_rescale": ("rescale", 0),
}


def guidance_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    for argument, (name, neutral) in GUIDANCE_ARGUMENTS.items():
        value: Any = arguments.get(argument)
        value = value.tolist() if hasattr(value, "tolist") else value
        if value not in (None, neutral):
            settings[name] = value
    if settings.get("second_scale") == settings.get("scale", 1):  # Wan's default
        settings.pop("second_scale", None)
    return settings


def check_calling_pipeline(calibration: Calibration, scheduler: object) -> None:
    """A pipeline tells its scheduler neither the guidance nor, where latents are packed, the
    proportions of the image. Only its own frame holds them, so look there."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__call__":
            arguments = frame.f_locals
            if getattr(arguments.get("self"), "scheduler", None) is scheduler:
                calibration.check_guidance(guidance_settings(arguments))
                _check_proportions(calibration, arguments.get("height"), arguments.get("width"))
                return
        frame = frame.f_back


def _check_proportions(calibration: Calibration, height: int | None, width: int | None) -> None:
    for plan in calibration.plans.values():
        if plan.bands and height and width and plan.bands.layout.split != calibration.shape:
            rows, columns = plan.bands.layout.canvas[2:]
            if abs(height * columns - width * rows) > 2 * max(height, width):
                raise ValueError(
                    f"This calibration was made for {columns} x {rows} latents, which do not have "
                    f"the proportions of {width} x {height}. Calibrate at this size."
                )
