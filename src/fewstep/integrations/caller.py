"""What the pipeline call that is using a scheduler asks for."""

import inspect
from collections.abc import Mapping
from numbers import Real
from typing import Any

from fewstep.fitted import Calibration
from fewstep.integrations.tokens import packs_tokens, token_layout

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


def hand_off(arguments: Mapping[str, Any]) -> str | None:
    """The argument with which SDXL or its refiner cuts the timesteps, if any does."""
    names = "denoising_start", "denoising_end"
    return next((name for name in names if 0 < (arguments.get(name) or 0) < 1), None)


def strength_of(arguments: Mapping[str, Any]) -> float:
    """The share of the timesteps that an img2img call runs."""
    strength = arguments.get("strength")
    return float(strength) if isinstance(strength, Real) and 0 < float(strength) < 1 else 1.0


def check_whole_run(arguments: Mapping[str, Any]) -> None:
    if name := hand_off(arguments):
        raise ValueError(
            f"Calibrations and comparisons run from noise all the way to data, which {name} "
            "cuts short. Use solver='auto' in both the base pipeline and its refiner."
        )


def pipeline_arguments(scheduler: object) -> Mapping[str, Any]:
    """Those of the call that is using `scheduler`, or none outside a pipeline.

    A pipeline tells its scheduler neither the guidance, nor where it will start or stop, nor the
    proportions of packed latents. Only its own frame holds them, so look there.
    """
    frame = inspect.currentframe()
    while frame is not None:
        called = frame.f_code.co_name == "__call__"
        if called and getattr(frame.f_locals.get("self"), "scheduler", None) is scheduler:
            return frame.f_locals
        frame = frame.f_back
    return {}


def check_call(calibration: Calibration, arguments: Mapping[str, Any]) -> None:
    check_whole_run(arguments)
    # Someone's own loop may guide under other names, which says nothing of its scale.
    if any(name in arguments for name in GUIDANCE_ARGUMENTS):
        calibration.check_guidance(guidance_settings(arguments))
    _check_proportions(calibration, *map(arguments.get, ("self", "height", "width")))


def _check_proportions(calibration: Calibration, pipe: Any, height: Any, width: Any) -> None:
    shape = calibration.shape
    if not (height and width and packs_tokens(pipe, shape)):
        return
    used = token_layout(pipe, shape, height, width)
    for plan in calibration.plans.values():
        if plan.bands and plan.bands.layout.split not in (shape, used.split):
            frames, rows, columns = plan.bands.layout.canvas[1:]
            raise ValueError(
                f"This calibration was made for {columns} x {rows} latents"
                + f" in {frames} frames" * (frames > 1)
                + f", and {width} x {height} pixels give other sizes or proportions. Calibrate "
                "at this size, or use solver='auto'."
            )
