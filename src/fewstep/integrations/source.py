"""What a diffusers scheduler config says about its model."""

import copy
import functools
import inspect
import math
from collections.abc import Collection, Mapping
from typing import Any

import diffusers

from fewstep.grids import Grid
from fewstep.integrations.flow_grids import KarrasFlowGrid, StockFlowGrid
from fewstep.schedules import DiscreteVP, RectifiedFlow, Schedule
from fewstep.thresholds import Clip, DynamicThreshold

FLOW_CLASSES = ("FlowMatchEulerDiscreteScheduler", "FlowMatchHeunDiscreteScheduler")
BETA_CLASSES = tuple(
    f"{name}Scheduler"
    for name in (
        *("DDPM", "DDPMParallel", "DDIM", "DDIMParallel", "PNDM", "LMSDiscrete", "HeunDiscrete"),
        *("EulerDiscrete", "EulerAncestralDiscrete", "KDPM2Discrete", "KDPM2AncestralDiscrete"),
        *("DPMSolverMultistep", "DPMSolverSinglestep", "DPMSolverSDE", "DEISMultistep"),
        *("UniPCMultistep", "SASolver"),
    )
)
TARGETS = {"epsilon": "noise", "sample": "data", "v_prediction": "v"}
LIMIT_SETTINGS = (
    *("clip_sample", "clip_sample_range"),
    *("thresholding", "dynamic_thresholding_ratio", "sample_max_value"),
)
MODEL_SETTINGS = (
    *LIMIT_SETTINGS,
    *("num_train_timesteps", "trained_betas", "rescale_betas_zero_snr", "prediction_type"),
    *("use_flow_sigmas", "invert_sigmas", "steps_offset", "variance_type", "integer"),
)
RESPACINGS = "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"
REFUSED_SETTINGS = {"stochastic_sampling": True, "timestep_type": "continuous"}


def diffusers_class(name: str) -> Any:
    return getattr(diffusers, name)


@functools.cache
def _defaults(name: str) -> dict[str, Any]:
    parameters = inspect.signature(diffusers_class(name).__init__).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def source_class(config: Mapping[str, Any]) -> str:
    """Only a config read from a file names its class. Others are known by their keys."""
    name = config.get("_class_name")
    if name == "Scheduler":
        name = config.get("_source_class")
    if name is None:
        defaulted = set(config.get("_use_default_values", ()))
        known = [*BETA_CLASSES, *FLOW_CLASSES]
        known += [n for n in dir(diffusers) if n.endswith("Scheduler") and n not in known]
        matches = [
            n for n in known if _defaults(n) and defaulted <= _defaults(n).keys() <= set(config)
        ]
        name = max(matches, key=lambda n: len(_defaults(n)), default=None)
        twins = [n for n in matches if name and _defaults(n).keys() == _defaults(name).keys()]
        if not set(twins) <= {*BETA_CLASSES, *FLOW_CLASSES}:
            name = " or ".join(twins)
    if name is None:
        raise ValueError(
            "This config is not that of a diffusers scheduler. Pass pipe.scheduler.config, or "
            "name the class under '_class_name'."
        )
    if name not in BETA_CLASSES + FLOW_CLASSES:
        raise ValueError(
            f"fewstep cannot stand in for {name}. It serves models trained on a table of betas or "
            "as a rectified flow; distilled, consistency and EDM-scaled schedulers are not those."
            + " To tell these apart, name the class under '_class_name'."
            * (" or " in name)
        )
    return str(name)


def check_overrides(name: str, overrides: Collection[str]) -> None:
    known = {*_defaults(name), "integer", *LIMIT_SETTINGS}
    for key in overrides:
        if key not in known:
            raise ValueError(f"{name} has no setting {key!r}.")
        if not (key.startswith("beta_") or "shift" in key or key in MODEL_SETTINGS):
            raise ValueError(f"{key} would have no effect here: choose with solver= and grid=.")


def completed(config: Mapping[str, Any], name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A stock scheduler that is swapped back in replaces the entries marked as defaults."""
    check_overrides(name, overrides)
    defaulted = {*config.get("_use_default_values", ()), *(_defaults(name).keys() - config.keys())}
    marks = {
        "_use_default_values": sorted(defaulted - overrides.keys()),
        "_overridden": sorted({*config.get("_overridden", ()), *overrides}),
    }
    return {**_defaults(name), **config, **overrides, **marks}


class Source:
    """Only the settings that the source class itself reads count: a config also carries along
    those of the schedulers that it was converted from."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        name = source_class(config)
        own = {key: config.get(key, default) for key, default in _defaults(name).items()}
        own |= {key: config[key] for key in config.get("_overridden", ())}
        if name.startswith("EulerDiscrete") and own["prediction_type"] == "sample":
            raise ValueError(
                f"fewstep cannot stand in for {name} with prediction_type='sample': the latent "
                "upscalers that use it scale their latents by sigma."
            )
        if name in FLOW_CLASSES and "sigma_data" in config:
            raise ValueError(
                f"fewstep cannot stand in for {name} with sigma_data: Cosmos Predict2 uses its "
                "sigmas as EDM's."
            )
        for key, value in REFUSED_SETTINGS.items():
            if own.get(key) == value:
                raise ValueError(f"fewstep cannot stand in for {name} with {key}={value!r}.")
        self.flow = name in FLOW_CLASSES or bool(own.get("use_flow_sigmas"))
        self.time_scale = float(own["num_train_timesteps"]) if self.flow else 1.0
        self.steps_offset: int = own.get("steps_offset", 0)
        targets = {"flow_prediction": "velocity"} if self.flow else TARGETS
        target = own.get("prediction_type", "flow_prediction")
        if target not in targets:
            raise ValueError(f"fewstep cannot read prediction_type={target!r} in this {name}.")
        self.predicts = targets[target]
        self.threshold: Clip | DynamicThreshold | None = None
        if own.get("thresholding"):
            quantile, largest = (
                own.get("dynamic_thresholding_ratio", 0.995),
                own.get("sample_max_value", 1.0),
            )
            self.threshold = DynamicThreshold(quantile, largest)
        elif own.get("clip_sample"):
            self.threshold = Clip(own.get("clip_sample_range", 1.0))
        own["skip_prk_steps"] = True  # PNDM's warm-up adds entries to its timesteps
        self._stock = diffusers_class(name)(**{key: own[key] for key in _defaults(name)})
        self._karras_grid: Grid | None = None
        if self.flow:
            shared = _defaults(FLOW_CLASSES[0])
            self._flow = {**shared, **{key: own[key] for key in shared if key in own}}
            self._flow["shift"] = own.get("shift", own.get("flow_shift"))
            if name not in FLOW_CLASSES:  # where these settings mean something else
                self._flow |= dict.fromkeys(RESPACINGS, False)
            if name == "UniPCMultistepScheduler" and own["use_karras_sigmas"]:
                self._karras_grid = KarrasFlowGrid(own["sigma_min"], own["sigma_max"])
        else:
            self.betas = self._stock.betas
            self._table = DiscreteVP(self.betas, integer=config.get("integer"))

    def schedule(self, mu: float | None = None) -> Schedule:
        if not self.flow:
            return self._table
        shift = self._flow["shift"]
        if self._flow["use_dynamic_shifting"] and mu is not None:
            shift = math.exp(mu) if self._flow["time_shift_type"] == "exponential" else mu
        return RectifiedFlow(shift, noise_to_data=self._flow["invert_sigmas"])

    def stock_times(self, steps: int, mu: float | None = None) -> list[float]:
        """Where the source would begin each step."""
        stock = copy.copy(self._stock)
        shifts = self.flow and self._flow["use_dynamic_shifting"]
        stock.set_timesteps(steps, **({"mu": mu} if shifts else {}))
        return list((stock.sigmas if self.flow else stock.timesteps)[:: stock.order].tolist())

    def default_flow_grid(self, mu: float | None) -> Grid:
        return self._karras_grid or self.flow_grid(mu)

    def flow_grid(self, mu: float | None) -> StockFlowGrid:
        if self._flow["use_dynamic_shifting"] and mu is None:
            raise ValueError("This config shifts by resolution, so set_timesteps needs mu.")
        return StockFlowGrid(tuple(self._flow.items()), mu)
