"""What the pipeline call that is using a scheduler asks for."""

import inspect
from collections.abc import Mapping
from typing import Any

from fewstep.fitted import Calibration
from fewstep.integrations.cuts import Cuts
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


def pipeline_arguments(scheduler: object, or_its_original: bool = False) -> Mapping[str, Any]:
    """Those of the call that is using `scheduler`, or none outside a pipeline.

    A pipeline tells its scheduler neither the guidance, nor where it will start or stop, nor the
    proportions of packed latents. Only its own frame holds them, so look there.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__call__":
            names = frame.f_locals
            modular = "block_state" in names
            used = getattr(names.get("components" if modular else "self"), "scheduler", None)
            if used is scheduler or (or_its_original and type(used) is type(scheduler)):
                return vars(names["block_state"]) if modular else names
        frame = frame.f_back
    return {}


def check_call(calibration: Calibration, arguments: Mapping[str, Any]) -> None:
    Cuts.of(arguments).check_no_hand_off()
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
