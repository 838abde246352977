"""Guidance: ways to push a conditional model towards its condition."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from fewstep.arrays import Array, Backend, backend_of
from fewstep.checks import as_floats, check_output_shape
from fewstep.schedules import Level, Schedule
from fewstep.targets import Mix

Net = Callable[[Array, Any], Array]  # the network at a fixed time: (state, condition) -> output


class Guidance(ABC):
    scale: float

    @abstractmethod
    def output(self, net: Net, x: Array, cond: Any, level: Level, target: Mix, dtype: Any) -> Array:
        """The guided output, from exactly one call of `net`, which gets `x` in `dtype`."""

    def check(self, schedule: Schedule) -> None:  # noqa: B027
        """Refuse settings that were meant for another schedule."""

    def evaluations(self, level: Level) -> int:
        """Rows that the network sees for each sample."""
        return 1

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What a calibration must find unchanged. Empty if guidance has no effect."""


@dataclass(frozen=True, eq=False)
class ClassifierFree(Guidance):
    """uncond + scale (cond - uncond), from one call on a doubled batch.

    `null` is the empty condition of one sample. `rescale` (Lin et al., 2024) blends the output
    back to the conditional one's spread. Outside `interval`, two model times, only the
    conditional half is run.
    """

    scale: float
    null: Any
    rescale: float = 0.0
    interval: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        as_floats(self, "scale", "rescale")
        if not (math.isfinite(self.scale) and 0 <= self.rescale <= 1):
            raise ValueError(
                f"Need a finite scale and 0 <= rescale <= 1, not {self.scale} and {self.rescale}."
            )
        if self.interval is not None:
            times = tuple(map(float, self.interval))
            if len(times) != 2 or any(map(math.isnan, times)):
                raise ValueError(f"interval is two model times, not {self.interval}.")
            object.__setattr__(self, "interval", times)

    def check(self, schedule: Schedule) -> None:
        if self.interval is None:
            return
        low, high = sorted((schedule.t_low + schedule.discrete, schedule.t_noise))
        if max(self.interval) <= low or min(self.interval) > high:
            raise ValueError(
                f"The interval {self.interval} would switch guidance off: it is in model time, "
                f"which here runs from {schedule.t_low:g} to {schedule.t_noise:g}."
            )

    def evaluations(self, level: Level) -> int:
        inside = self.interval is None or min(self.interval) <= level.time <= max(self.interval)
        return 2 if inside and self.scale != 1 else 1

    def settings(self) -> dict[str, Any]:
        interval = self.interval is not None and sorted(self.interval)
        extras = {"rescale": self.rescale, "interval": interval}
        return scale_settings(self.scale) and {
            **scale_settings(self.scale),
            **{name: value for name, value in extras.items() if value},
        }

    def output(self, net: Net, x: Array, cond: Any, level: Level, target: Mix, dtype: Any) -> Array:
        if cond is None:
            raise ValueError("Classifier-free guidance needs a condition for each sample.")
        if self.evaluations(level) == 1:
            return net(x, cond)
        backend, batch = backend_of(x), x.shape[0]
        both = backend.widen(net(backend.xp.concatenate([x, x]), _with_null(cond, self.null)))
        halves = {0: both[:batch], 1: both[batch:]}
        guided = backend.combine(halves, ((0, self.scale), (1, 1.0 - self.scale)))
        if not self.rescale:
            return guided
        ratio = _spread(halves[0]) / _spread(guided)
        return guided * (self.rescale * ratio + 1 - self.rescale)


def scale_settings(scale: float) -> dict[str, Any]:
    return {} if scale == 1 else {"scale": float(scale)}


def _spread(x: Array) -> Array:
    rows = x.reshape(x.shape[0], -1)
    variance = ((rows - rows.mean(1)[:, None]) ** 2).mean(1) + 1e-24
    return (variance**0.5).reshape((-1,) + (1,) * (x.ndim - 1))


def _with_null(cond: Any, null: Any) -> Any:
    if isinstance(cond, Mapping):
        if not isinstance(null, Mapping) or not cond.keys() <= null.keys():
            raise ValueError(f"null must hold a value for each key of cond: {list(cond)}.")
        return {key: _with_null(value, null[key]) for key, value in cond.items()}
    if isinstance(cond, list | tuple | range):
        return [*cond, *[null] * len(cond)]
    backend: Backend = backend_of(cond)
    if null is None:
        raise ValueError("cond is an array, so null must be a number or an array, not None.")
    if not (isinstance(null, int | float) or backend.owns(null)):
        null = backend.constant(null.tolist() if hasattr(null, "tolist") else null, cond)
    shape = tuple(getattr(null, "shape", ()))
    sizes = zip(shape[::-1], cond.shape[::-1], strict=False)
    if len(shape) > cond.ndim or any(own not in (1, wanted) for own, wanted in sizes):
        raise ValueError(f"null has shape {shape}, but a condition has {tuple(cond.shape[1:])}.")
    empty = backend.cast(backend.xp.zeros_like(cond) + null, cond.dtype)
    return backend.xp.concatenate([cond, empty])


@dataclass(frozen=True, eq=False)
class ClassifierGuidance(Guidance):
    """Adds `scale * gradient(x, t, cond)` to the score. The network is called without `cond`."""

    gradient: Callable[[Array, Array, Any], Array]
    scale: float = 1.0

    def __post_init__(self) -> None:
        as_floats(self, "scale")

    @classmethod
    def from_log_prob(cls, log_prob: Callable[[Array, Array, Any], Array], scale: float) -> Self:
        """For a PyTorch or JAX classifier that returns log p(cond | x) for each sample."""

        def checked(x: Array, t: Array, cond: Any) -> Array:
            values = log_prob(x, t, cond)
            if math.prod(values.shape) not in (1, x.shape[0]):
                raise ValueError(
                    f"log_prob must return one number for each sample, that of its own condition, "
                    f"but returned shape {tuple(values.shape)}."
                )
            return values

        return cls(
            lambda x, t, cond: backend_of(x).gradient(lambda x: checked(x, t, cond), x), scale
        )

    def settings(self) -> dict[str, Any]:
        return {"classifier_scale": float(self.scale)} if self.scale else {}

    def output(self, net: Net, x: Array, cond: Any, level: Level, target: Mix, dtype: Any) -> Array:
        backend = backend_of(x)
        output = backend.widen(net(x, None))
        if not level.alpha:  # pure noise says nothing about the class
            return output
        # eps moves by -beta g, and x0 by beta^2 g / alpha, so that the state stays as it is.
        gain = self.scale * level.beta * (target.data * level.sigma - target.noise)
        gradient = self.gradient(backend.copy(x, dtype), backend.times(level.time, x), cond)
        check_output_shape(gradient, x, "classifier's gradient")
        return output + gain * backend.widen(gradient)
