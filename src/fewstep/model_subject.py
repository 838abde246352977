"""A `Model` as a subject."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from fewstep.arrays import NUMPY, TORCH, Array, backend_of
from fewstep.bands import Layout
from fewstep.checks import check_count, check_output_shape
from fewstep.conditions import are_labels, count_conditions, digest, picked, spread_rows
from fewstep.model import Model
from fewstep.schedules import Level
from fewstep.subject import Calls, Subject
from fewstep.targets import target_mix
from fewstep.weights_checksum import weights_checksum


def seeded_noise(shape: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
    """Standard normal float32 noise in which each sample depends on its own seed alone."""
    rows = [np.random.default_rng(seed).standard_normal(shape) for seed in seeds]
    return np.stack(rows).astype(np.float32)


class ModelSubject(Subject):
    """`like` is an array whose library, device and dtype the network expects.

    By default that is the first parameter of a PyTorch module, or else a float32 CPU tensor.
    """

    def __init__(
        self,
        model: Model,
        shape: Sequence[int],
        cond: Any = None,
        like: Array = None,
        batch_size: int | None = None,
        channel_axis: int | None = None,
    ) -> None:
        if not isinstance(shape, Sequence):
            raise ValueError(f"Give the shape of one sample, such as (3, 32, 32), not {shape!r}.")
        shape = tuple(check_count("Each entry of shape", size, 2**31) for size in shape)
        self.model, self.schedule, self.predicts = model, model.schedule, model.predicts
        self.threshold = model.threshold
        self.guidance = model.guidance.settings() if model.guidance else {}
        self._layout = Layout.of(shape, channel_axis)
        if batch_size is None:
            batch_size = int(np.clip(50_000 // np.prod(shape), 2, 256))
        self.batch_size = check_count("batch_size", batch_size, 2**20)
        self._cond = [cond] if isinstance(cond, str) else cond
        self.conditions, self.conditional = count_conditions(self._cond), cond is not None
        self.labelled = are_labels(self._cond)
        if like is None:
            parameters: Any = getattr(model.net, "parameters", tuple)()
            like = next(iter(parameters), TORCH.xp.zeros(()))
        self._like, self._backend = like, backend_of(like)

    @property
    def layout(self) -> Layout:
        return self._layout

    def describe(self) -> str:
        settings = self.schedule, self.predicts, self.threshold, self.guidance, self._layout
        weights = weights_checksum([self.model.net])
        conditions = digest([self._cond, getattr(self.model.guidance, "null", None)])
        return repr((*settings, self._like.dtype, conditions, weights))

    def _output(self, x: np.ndarray, level: Level, seeds: Sequence[int]) -> np.ndarray:
        backend, target = self._backend, target_mix(self.predicts, self.schedule, level)
        cond = picked(self._cond, spread_rows(seeds, self.conditions))
        with backend.gradients(False):
            state = backend.constant(x, backend.widen(self._like.reshape(-1)[:1]))
            output = self.model.output(state, level, target, cond, self._like.dtype, backend)
        check_output_shape(output, x)
        return backend.to_numpy(backend.widen(output)).astype(np.float32)

    def _calls(self, levels: Sequence[Level], seeds: Sequence[int]) -> Calls:
        x = seeded_noise(self._layout.shape, seeds) * self.schedule.prior_scale(levels[0])
        for level in levels:
            x = yield x, self.to_data(x, self._output(x, level, seeds), level)

    def pictures(self, samples: np.ndarray, seeds: Sequence[int]) -> np.ndarray | None:
        if len(self._layout.shape) != 3 or self._layout.canvas[0] not in (1, 3):
            return None
        canvas: np.ndarray = self._layout.to_canvas(samples / 2 + 0.5, NUMPY)
        return np.moveaxis(canvas[:, :, 0], 1, -1)

    def solve_with(
        self, scheduler: Any, steps: int, seeds: Sequence[int]
    ) -> tuple[np.ndarray, int]:
        torch, scheduler = TORCH.xp, copy.deepcopy(scheduler)
        scheduler.set_timesteps(steps)
        time_scale = 1 if self.schedule.discrete else scheduler.config.num_train_timesteps
        scaled = getattr(scheduler, "scale_model_input", lambda x, t: x)
        x = torch.from_numpy(seeded_noise(self._layout.shape, seeds))
        x = x * getattr(scheduler, "init_noise_sigma", 1)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds[0])
            for t in scheduler.timesteps:
                level = self.schedule.level(float(t) / time_scale)
                output = self._output(scaled(x, t).numpy(), level, seeds)
                x = scheduler.step(torch.from_numpy(output), t, x).prev_sample
        return x.numpy(), len(scheduler.timesteps)
