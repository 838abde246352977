"""Models whose probability-flow ODE has a known solution."""

import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.special import softmax

import fewstep
from fewstep.targets import TARGETS as TARGETS

SD_BETAS = np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2
LINEAR_BETAS = np.linspace(1e-4, 0.02, 1000)
_COSINE = np.cos((np.arange(1001) / 1000 + 0.008) / 1.008 * np.pi / 2) ** 2
COSINE_BETAS = np.minimum(1 - _COSINE[1:] / _COSINE[:-1], 0.999)

SCHEDULES = {
    "linear": fewstep.LinearVP(),
    "cosine": fewstep.CosineVP(),
    "sd": fewstep.DiscreteVP(SD_BETAS),
    "zero-snr": fewstep.DiscreteVP(SD_BETAS, zero_terminal_snr=True),
    "ve": fewstep.VE(),
    "flow": fewstep.RectifiedFlow(),
    "shifted": fewstep.RectifiedFlow(3.0),
    "reversed": fewstep.RectifiedFlow(noise_to_data=True),
}


def as_target(predicts, schedule, t, data, noise):
    """Written from the definitions, apart from the library's own conversions."""
    alpha, beta = map(float, schedule.alpha_beta(t))
    if predicts == "velocity":
        alpha_rate, beta_rate = map(float, schedule.rates(t))
        return alpha_rate * data + beta_rate * noise
    return {"noise": noise, "data": data, "score": -noise / beta, "v": alpha * noise - beta * data}[
        predicts
    ]


class Denoiser:
    def model(self, schedule, predicts="data", **options):
        """The times of its calls collect in `self.times`."""
        self.times = []

        def net(x, t):
            assert t.shape == x.shape[:1]
            self.times.append(float(t[0]))
            alpha, beta = map(float, schedule.alpha_beta(self.times[-1]))
            data = self.denoise(x, alpha, beta)
            return as_target(predicts, schedule, self.times[-1], data, (x - alpha * data) / beta)

        return fewstep.Model(net, schedule, predicts, **options)


class Gaussian(Denoiser):
    """Works on any array library."""

    def __init__(self, mean=0.3, std=0.5):
        self.mean, self.std = mean, std

    def denoise(self, x, alpha, beta):
        gain = alpha * self.std**2 / (alpha**2 * self.std**2 + beta**2)
        return self.mean + gain * (x - alpha * self.mean)

    def solution(self, x, start, end):
        before, after = (np.hypot(e.alpha * self.std, e.beta).item() for e in (start, end))
        return end.alpha * self.mean + after / before * (x - start.alpha * self.mean)


class Mixture(Denoiser):
    """Gaussians with diagonal covariances, over flattened samples."""

    def __init__(self, weights, means, stds):
        self.means = np.array(means, dtype=float)
        self.weights, self.variances = np.array(weights), np.square(stds) + 0 * self.means

    @classmethod
    def random(cls, size, seed=0, components=12, scale=0.6):
        rng = np.random.default_rng(seed)
        spectrum = 1 / np.arange(1, size + 1) ** 0.7
        spectrum *= 0.7 * scale / np.sqrt(np.mean(spectrum**2))
        means, log_stds = rng.standard_normal((2, components, size))
        return cls(np.ones(components), spectrum * means, spectrum * np.exp(0.4 * log_stds))

    def denoise(self, x, alpha, beta):
        if isinstance(x, torch.Tensor):
            return torch.from_numpy(self.denoise(x.numpy(), alpha, beta))
        offsets = x.reshape(len(x), 1, -1) - alpha * self.means
        variances = alpha**2 * self.variances + beta**2
        log_p = np.log(self.weights) - (offsets**2 / variances + np.log(variances)).sum(-1) / 2
        p = np.exp(log_p - log_p.max(1, keepdims=True))
        each = self.means + alpha * self.variances / variances * offsets
        data = np.einsum("nk,nkd->nd", p / p.sum(1, keepdims=True), each)
        return data.reshape(x.shape).astype(x.dtype)

    def solution(self, x, start, end):
        """By SciPy, in the frame of a rectified flow."""

        def velocity(tau, z):
            data = self.denoise(z.reshape(x.shape), 1 - tau, tau)
            return (z - data.ravel()) / tau

        first, last = (max(e.beta / (e.alpha + e.beta), 1e-9) for e in (start, end))
        z = (x / (start.alpha + start.beta)).ravel()
        z = solve_ivp(velocity, (first, last), z, "DOP853", rtol=1e-11, atol=1e-12).y[:, -1]
        return z.reshape(x.shape) * (end.alpha + end.beta)


def guided_classes(size, schedule, scale, classes=12, modes=4):
    """Each class is a few narrow modes around its own centre. Label -1 stands for all classes."""
    means = 0.6 * normal(classes, 1, size, seed=1) + 0.3 * normal(classes, modes, size, seed=2)
    means, owners, variance = means.reshape(-1, size), np.arange(classes).repeat(modes), 0.15**2

    def net(x, t, labels):
        _, alpha, beta = schedule.level(float(t[0]))
        total, labels = alpha**2 * variance + beta**2, labels[:, None]
        log_p = alpha * (x @ means.T - alpha * np.square(means).sum(1) / 2) / total
        mean = softmax(np.where((labels == owners) | (labels < 0), log_p, -np.inf), 1) @ means
        return (mean + alpha * variance / total * (x - alpha * mean)).astype(x.dtype)

    return fewstep.Model(net, schedule, "data", guidance=fewstep.ClassifierFree(scale, -1))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def rms(a, b):
    difference = np.asarray(a, dtype=float) - np.asarray(b, dtype=float)
    return np.sqrt(np.mean(difference.reshape(len(a), -1) ** 2, axis=1)).mean()
