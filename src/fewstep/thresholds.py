"""Limits on the data prediction: the one step of sampling that is not linear."""

from collections.abc import Callable
from dataclasses import dataclass

from fewstep.arrays import Array, backend_of
from fewstep.checks import as_floats

Threshold = Callable[[Array], Array]
Limits = tuple[Threshold | None, Threshold | None]  # on each data prediction; on the final sample


@dataclass(frozen=True)
class Clip:
    """Clip every data prediction to [-limit, limit]."""

    limit: float = 1.0

    def __post_init__(self) -> None:
        as_floats(self, "limit")
        if not self.limit > 0:
            raise ValueError(f"The clipping limit must be positive, not {self.limit}.")

    def __call__(self, data: Array) -> Array:
        return data.clip(-self.limit, self.limit)


@dataclass(frozen=True)
class DynamicThreshold:
    """Imagen's thresholding: clip each sample at a quantile of its magnitudes, and divide by that.

    The quantile is held between 1 and `largest`.
    """

    quantile: float = 0.995
    largest: float = float("inf")

    def __post_init__(self) -> None:
        as_floats(self, "quantile", "largest")
        if not (0 < self.quantile <= 1 and self.largest >= 1):
            raise ValueError(f"Need 0 < quantile <= 1 and largest >= 1, but got {self}.")

    def __call__(self, data: Array) -> Array:
        sizes = abs(data).reshape(data.shape[0], -1)
        count = sizes.shape[1]
        if count == 1:
            return data.clip(-1, 1)
        position = self.quantile * (count - 1)
        rank = min(int(position), count - 2)
        low, high = backend_of(data).nth_smallest(sizes, rank)
        limit = (low + (position - rank) * (high - low)).clip(1, self.largest)
        return (data / limit.reshape((-1,) + (1,) * (data.ndim - 1))).clip(-1, 1)
