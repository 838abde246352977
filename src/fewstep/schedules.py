"""Noise schedules: the path x = alpha(t) x0 + beta(t) eps on which a model was trained."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fewstep.arrays import Array, backend_of

Floats = NDArray[np.float64]


class Level(NamedTuple):
    """One point of a schedule."""

    time: float
    alpha: float
    beta: float

    @property
    def sigma(self) -> float:
        return self.beta / self.alpha if self.alpha else math.inf

    @property
    def lam(self) -> float:
        if not self.beta:
            return math.inf
        return math.log(self.alpha / self.beta) if self.alpha else -math.inf


class Schedule(ABC):
    """Immutable. Times are the model's own, and may run in either direction."""

    t_noise: float  # where sampling starts
    t_low: float  # the least noisy time at which named grids call the model
    t_clean: float  # the data itself: a run may end here, but the model is never called here
    key: str  # equal for equal schedules
    shift = 1.0  # grids spaced in time multiply sigma by this
    integer: bool | None = False  # see DiscreteVP
    discrete = False

    @abstractmethod
    def alpha_beta(self, t: ArrayLike) -> tuple[Floats, Floats]:
        """The signal and noise scales at `t`."""

    @abstractmethod
    def rates(self, t: ArrayLike) -> tuple[Floats, Floats]:
        """The derivatives of alpha and beta in model time."""

    @abstractmethod
    def time_at(self, lam: ArrayLike) -> Floats:
        """The inverse of `lam`."""

    def lam(self, t: ArrayLike) -> Floats:
        """log(alpha / beta), half the log signal-to-noise ratio."""
        alpha, beta = self.alpha_beta(t)
        with np.errstate(divide="ignore"):
            return np.log(alpha) - np.log(beta)

    def drift(self, t: ArrayLike) -> Floats:
        """gamma in the noising SDE dx = gamma x dt + g dW, per unit of time towards noise."""
        return self.direction * self.rates(t)[0] / self.alpha_beta(t)[0]

    def diffusion(self, t: ArrayLike) -> Floats:
        """g in the noising SDE."""
        beta = self.alpha_beta(t)[1]
        return np.sqrt(2 * beta * (self.direction * self.rates(t)[1] - self.drift(t) * beta))

    @property
    def direction(self) -> float:
        """+1 if noise grows with model time, otherwise -1."""
        return math.copysign(1.0, self.t_noise - self.t_clean)

    @property
    def clean(self) -> Level:
        return Level(self.t_clean, 1.0, 0.0)

    def levels(self, times: ArrayLike) -> list[Level]:
        t = np.atleast_1d(self.checked(times))
        alpha, beta = self.alpha_beta(t)
        return list(map(Level, t.tolist(), alpha.tolist(), beta.tolist()))

    def level(self, t: float) -> Level:
        return self.levels([t])[0]

    def checked(self, times: ArrayLike) -> Floats:
        t = np.asarray(times, dtype=np.float64)
        low, high = sorted((self.t_clean, self.t_noise))
        slack = 1e-6 * (high - low)  # times often arrive rounded to float32
        outside = ~((t >= low - slack) & (t <= high + slack))
        if outside.any():
            raise ValueError(
                f"Time {t[outside].flat[0]:g} is out of range: "
                f"{type(self).__name__} runs from {self.t_noise:g} (noise) to {self.t_clean:g}."
            )
        return np.clip(t, low, high)

    def prior_scale(self, start: Level) -> float:
        """What standard normal noise is multiplied by to give the state at `start`."""
        return 1.0

    def add_noise(self, data: Array, noise: Array, t: Any) -> Array:
        """alpha(t) data + beta(t) noise, for one time or one per sample."""
        backend = backend_of(data)
        if not backend.is_float(data):
            raise ValueError(
                f"Expected floating-point data in the model's range, not {data.dtype}."
            )
        times = self.checked(t.tolist() if hasattr(t, "tolist") else t)
        wide = backend.widen(data)
        shape = (-1,) + (1,) * (data.ndim - 1)
        alpha, beta = (
            w.item() if w.size == 1 else backend.constant(w.reshape(shape), wide)
            for w in self.alpha_beta(times)
        )
        return backend.cast(alpha * wide + beta * backend.widen(noise), data.dtype)

    def __eq__(self, other: object) -> bool:
        """Plans are cached by schedule. Someone's subclass may differ in what `key` leaves out."""
        alike = type(other) is type(self) and self._built_in and repr(other) == self.key
        return other is self or alike

    def __setattr__(self, name: str, value: Any) -> None:
        if self._built_in and hasattr(self, "key"):
            raise AttributeError(f"A schedule cannot be changed: make a new one to set {name}.")
        super().__setattr__(name, value)

    @property
    def _built_in(self) -> bool:
        return type(self).__module__ == __name__

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key


def _floats(values: ArrayLike) -> Floats:
    return np.asarray(values, dtype=np.float64)


def _digest(values: Floats) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()[:16]


class LinearVP(Schedule):
    """Variance preserving, with a noise rate linear in t. Time runs from 0 (data) to 1."""

    t_noise, t_low, t_clean = 1.0, 1e-3, 0.0

    def __init__(self, beta_min: float = 0.1, beta_max: float = 20.0) -> None:
        if not 0 < beta_min <= beta_max < math.inf:
            raise ValueError(f"Need 0 < beta_min <= beta_max, not {beta_min} and {beta_max}.")
        self._start, self._slope = float(beta_min), float(beta_max) - float(beta_min)
        self.key = f"LinearVP({beta_min}, {beta_max})"

    def alpha_beta(self, t: ArrayLike) -> tuple[Floats, Floats]:
        t = _floats(t)
        integral = t * (self._start + self._slope * t / 2)
        return np.exp(-integral / 2), np.sqrt(-np.expm1(-integral))

    def rates(self, t: ArrayLike) -> tuple[Floats, Floats]:
        alpha, beta = self.alpha_beta(t)
        rate = -alpha * (self._start + self._slope * _floats(t)) / 2
        return rate, -alpha * rate / beta

    def time_at(self, lam: ArrayLike) -> Floats:
        integral = np.logaddexp(0, -2 * _floats(lam))
        root = np.sqrt(self._start**2 + 2 * self._slope * integral)
        return _floats(2 * integral / (self._start + root))


class CosineVP(Schedule):
    """The cosine schedule of Nichol and Dhariwal. Time runs from 0 (data) to 1, where alpha = 0."""

    t_noise, t_low, t_clean = 1.0, 1e-3, 0.0

    def __init__(self, offset: float = 0.008) -> None:
        if not 0 <= offset < math.inf:
            raise ValueError(f"offset must be zero or more, not {offset}.")
        self._speed = math.pi / 2 / (1 + float(offset))
        self._norm = math.sin(self._speed)
        self.key = f"CosineVP({offset})"

    def alpha_beta(self, t: ArrayLike) -> tuple[Floats, Floats]:
        t = _floats(t)
        # sin^2 a - sin^2 b as a product keeps beta accurate near t = 0.
        variance = np.sin(self._speed * t) * np.sin(self._speed * (2 - t))
        return np.sin(self._speed * (1 - t)) / self._norm, np.sqrt(variance) / self._norm

    def rates(self, t: ArrayLike) -> tuple[Floats, Floats]:
        alpha, beta = self.alpha_beta(t)
        rate = -self._speed * np.cos(self._speed * (1 - _floats(t))) / self._norm
        return rate, -alpha * rate / beta

    def time_at(self, lam: ArrayLike) -> Floats:
        alpha = np.exp(-np.logaddexp(0, -2 * _floats(lam)) / 2)
        return _floats(1 - np.arcsin(alpha * self._norm) / self._speed)


class DiscreteVP(Schedule):
    """A DDPM table of betas. Time runs from 0 to len(betas) - 1, and -1 is the clean data.

    Fractional times interpolate log sigma linearly. `zero_terminal_snr` rescales the table so
    that its last alpha is 0. Named grids land on whole times, which the network was trained on,
    while there are enough of them. `integer=True` refuses any other time, and `integer=False`
    never rounds.
    """

    t_low, t_clean, discrete = 0.0, -1.0, True

    def __init__(
        self, betas: Any, *, zero_terminal_snr: bool = False, integer: bool | None = None
    ) -> None:
        table = _floats(betas.tolist() if hasattr(betas, "tolist") else betas)
        if table.ndim != 1 or len(table) < 3:
            raise ValueError(f"betas must list 3 or more numbers, but has shape {table.shape}.")
        if not ((table > 0).all() and (table[:-1] < 1).all() and table[-1] <= 1):
            raise ValueError("Every beta must lie between 0 and 1; only the last may equal 1.")
        if table[0] > 0.9:
            raise ValueError(f"These start at {table[0]:g}, as alphas do. Give the betas.")
        alpha = np.sqrt(np.cumprod(1 - table))
        if zero_terminal_snr:
            alpha = (alpha - alpha[-1]) * alpha[0] / (alpha[0] - alpha[-1])
        finite = alpha[alpha > 0]
        self._log_sigma = np.log1p(-(finite**2)) / 2 - np.log(finite)
        self._last = len(finite) - 1
        self._times = np.arange(len(finite), dtype=np.float64)
        self._slopes = np.diff(self._log_sigma)
        self.t_noise, self.integer = len(table) - 1.0, integer
        self.key = f"DiscreteVP({len(table)} steps {_digest(alpha)}, integer={integer})"

    def _tangent(self, t: Floats) -> tuple[Floats, Floats]:
        """sigma as a fraction. Past the table's finite part, one of the two falls linearly to 0."""
        sigma = np.exp(np.interp(t, self._times, self._log_sigma))
        return sigma * np.minimum(t + 1, 1), np.minimum(self._last + 1 - t, 1)

    def alpha_beta(self, t: ArrayLike) -> tuple[Floats, Floats]:
        noise, signal = self._tangent(_floats(t))
        norm = np.hypot(noise, signal)
        return signal / norm, noise / norm

    def rates(self, t: ArrayLike) -> tuple[Floats, Floats]:
        t = _floats(t)
        noise, signal = self._tangent(t)
        slope = self._slopes[np.clip(np.ceil(t).astype(int) - 1, 0, self._last - 1)]
        outside = np.exp(self._log_sigma[np.where(t < 0, 0, -1)])
        turn = np.where((t < 0) | (t > self._last), outside, noise * slope) / (noise**2 + signal**2)
        alpha, beta = self.alpha_beta(t)
        return -beta * turn, alpha * turn

    def time_at(self, lam: ArrayLike) -> Floats:
        log_sigma = -_floats(lam)
        below = np.expm1(np.minimum(log_sigma - self._log_sigma[0], 0))
        above = -np.expm1(np.minimum(self._log_sigma[-1] - log_sigma, 0))
        inside = np.interp(log_sigma, self._log_sigma, self._times)
        return _floats(np.minimum(inside + below + above, self.t_noise))


class VE(Schedule):
    """Variance exploding, as in EDM: x = x0 + sigma eps, and model time is sigma itself."""

    t_clean = 0.0

    def __init__(self, sigma_min: float = 0.002, sigma_max: float = 80.0) -> None:
        if not 0 < sigma_min <= sigma_max < math.inf:
            raise ValueError(f"Need 0 < sigma_min <= sigma_max, not {sigma_min} and {sigma_max}.")
        self.t_low, self.t_noise = float(sigma_min), float(sigma_max)
        self.key = f"VE({self.t_low}, {self.t_noise})"

    def alpha_beta(self, t: ArrayLike) -> tuple[Floats, Floats]:
        return np.ones_like(_floats(t)), _floats(t)

    def rates(self, t: ArrayLike) -> tuple[Floats, Floats]:
        return np.zeros_like(_floats(t)), np.ones_like(_floats(t))

    def time_at(self, lam: ArrayLike) -> Floats:
        return np.exp(-_floats(lam))

    def prior_scale(self, start: Level) -> float:
        return start.beta


class RectifiedFlow(Schedule):
    """The straight path x = (1 - t) x0 + t eps.

    `shift` moves grids towards noise, as in SD3. With `noise_to_data`, time 0 is noise and 1 is
    data, and a velocity points towards the data.
    """

    def __init__(self, shift: float = 1.0, *, noise_to_data: bool = False) -> None:
        if not 0 < shift < math.inf:
            raise ValueError(f"shift must be positive, not {shift}.")
        self.shift = float(shift)
        self.t_noise, self.t_clean = (0.0, 1.0) if noise_to_data else (1.0, 0.0)
        self.t_low = abs(self.t_clean - 1e-3)
        self.key = f"RectifiedFlow({self.shift}, noise_to_data={noise_to_data})"

    def alpha_beta(self, t: ArrayLike) -> tuple[Floats, Floats]:
        return np.abs(self.t_noise - _floats(t)), np.abs(_floats(t) - self.t_clean)

    def rates(self, t: ArrayLike) -> tuple[Floats, Floats]:
        rate = np.full_like(_floats(t), self.direction)
        return -rate, rate

    def time_at(self, lam: ArrayLike) -> Floats:
        return _floats(np.abs(self.t_clean - 1 / (1 + np.exp(_floats(lam)))))


class CustomSchedule(Schedule):
    """Your own alpha(t) and beta(t) on `t_range`. Which end is noise is read from their values."""

    def __init__(
        self,
        alpha: Callable[[float], float],
        beta: Callable[[float], float],
        t_range: tuple[float, float] = (0.0, 1.0),
    ) -> None:
        self._functions = [np.vectorize(f, otypes=[np.float64]) for f in (alpha, beta)]
        self._range = min(t_range), max(t_range)
        probe = np.linspace(*self._range, 257)
        scales = np.stack(self.alpha_beta(probe))
        turns = np.diff(self._angle(probe))
        if not ((scales >= 0).all() and ((turns > 0).all() or (turns < 0).all())):
            raise ValueError(
                f"On {t_range}, alpha and beta must not be negative, and beta / alpha must "
                "strictly rise or strictly fall."
            )
        self.t_clean, self.t_noise = map(float, self._range[:: 1 if turns[0] > 0 else -1])
        inset = 0.0 if self.level(self.t_clean).beta else 1e-3
        self.t_low = self.t_clean + inset * (self.t_noise - self.t_clean)
        self.key = f"CustomSchedule({self._range}, {_digest(scales)})"

    def _angle(self, t: ArrayLike) -> Floats:
        alpha, beta = self.alpha_beta(t)
        return np.arctan2(beta, alpha)

    def alpha_beta(self, t: ArrayLike) -> tuple[Floats, Floats]:
        alpha, beta = (f(t) for f in self._functions)
        # The ends must be recognised as singular, but cos(pi / 2) is 6e-17, or -4e-8 in float32.
        alpha, beta = (np.where((v > -1e-6) & (v < 1e-14), 0, v) for v in (alpha, beta))
        return alpha, beta

    def rates(self, t: ArrayLike) -> tuple[Floats, Floats]:
        from scipy.differentiate import derivative

        t = _floats(t)
        low, high = self._range
        room = np.minimum(t - low, high - t)
        step = np.where(room > 0, room / 2, 1e-3 * (high - low))
        inwards = np.where(room > 0, 0, np.where(t <= low, 1, -1))
        alpha, beta = (
            _floats(derivative(f, t, initial_step=step, step_direction=inwards).df)
            for f in self._functions
        )
        return alpha, beta

    def time_at(self, lam: ArrayLike) -> Floats:
        from scipy.optimize.elementwise import find_root

        ends = self._angle([self.t_clean, self.t_noise])
        angle = np.clip(np.arctan(np.exp(-_floats(lam))), ends[0], ends[1])

        def miss(t: Floats, wanted: Floats) -> Floats:
            return self._angle(t) - wanted

        return _floats(find_root(miss, self._range, args=(angle,)).x)

    def prior_scale(self, start: Level) -> float:
        top = self.level(self.t_noise)
        exploding = top.beta > 1.5  # where the prior's scale follows the start
        return math.hypot(*(start if exploding else top)[1:])
