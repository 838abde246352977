"""A pipeline as a black box: it runs with a scheduler that hands each call over to us."""

import atexit
import copy
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from fewstep.arrays import TORCH
from fewstep.bands import Layout
from fewstep.checks import check_count
from fewstep.conditions import spread_rows
from fewstep.integrations.caller import guidance_settings
from fewstep.integrations.cuts import Cuts
from fewstep.integrations.pipelines import PipelineCall
from fewstep.integrations.source import diffusers_class
from fewstep.integrations.step_output import without_variance
from fewstep.integrations.timeline import (
    Request,
    Timeline,
    is_plain_count,
    plan_request,
    timeline_at,
)
from fewstep.integrations.tokens import packs_tokens, token_layout
from fewstep.plan import Plan
from fewstep.planning import GridLike, SolverLike, make_plan
from fewstep.scheduler import Scheduler
from fewstep.schedules import Level
from fewstep.subject import Calls, Subject

Exchange = Callable[[torch.Tensor, torch.Tensor], np.ndarray]  # (state, output) -> next state


class _Stop(BaseException):
    """Leaves the pipeline before it decodes. Its own `except Exception` must not catch this."""


class _Recorder(Scheduler):
    levels: Sequence[Level]
    exchange: Exchange
    mu: float | None = None

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: Any = None,
        timesteps: Any = None,
        sigmas: Any = None,
        mu: float | None = None,
    ) -> None:
        if timesteps is not None or not (sigmas is None or is_plain_count(sigmas)):
            raise ValueError("This pipeline sets its own timesteps, so fewstep cannot choose them.")
        self.mu, levels = mu, [*self.levels, self.source.schedule().clean]
        self._use(timeline_at(self.source, levels, device, Request(None, mu=mu)))

    def set_begin_index(self, begin_index: int = 0) -> None:
        if begin_index:
            raise ValueError("This pipeline starts part-way. Use the one that starts from noise.")

    def step(self, model_output: Any, timestep: Any, sample: Any, **options: Any) -> Any:
        after = self.exchange(sample, without_variance(model_output, sample))
        # DiT steps its unconditional copy of the batch too.
        after = np.concatenate([after] * (len(sample) // len(after)))
        state = torch.from_numpy(after).to(sample.device, model_output.dtype)
        return _Stepped((state, state))


class _ShiftReader(_Recorder):
    def _use(self, timeline: Timeline) -> None:
        raise _Stop  # `mu` is known by now, and the network has not been called


class _Stepped(tuple[torch.Tensor, torch.Tensor]):
    @property
    def prev_sample(self) -> torch.Tensor:
        return self[0]


def _to_numpy(x: torch.Tensor, batch: int) -> np.ndarray:
    return TORCH.to_numpy(x[:batch].float()).copy()


class PipelineSubject(Subject):
    def __init__(self, pipe: Any, batch_size: int | None = None, **inputs: Any) -> None:
        self.call = PipelineCall(pipe, **inputs)
        Cuts.of(self.call.arguments).check_no_hand_off()
        self._config = Scheduler.from_config(pipe.scheduler.config, solver="auto").config
        source = self._source = Scheduler(**self._config).source
        self.schedule, self.predicts = source.schedule(), source.predicts
        self.threshold, self.guidance = source.threshold, guidance_settings(self.call.settings)
        self.conditions, self.conditional = self.call.conditions, bool(self.call.cond)
        self._top = make_plan(self.schedule, self.predicts, 1).levels[0]
        # One call shows the shape of the latents, and the shift that goes with it.
        recorder = self._recorder([self._top])
        with closing(self._exchanges(recorder, range(1))) as exchanges:
            shape = next(exchanges)[0].shape[1:]
        self._shifts = {1: recorder.mu}
        self.schedule, self._layout = source.schedule(recorder.mu), self._find_layout(shape)
        if batch_size is None:
            batch_size = int(np.clip(50_000 // np.prod(shape), 1, 16))
        self.batch_size = check_count("batch_size", batch_size, 2**20)

    @property
    def layout(self) -> Layout:
        return self._layout

    def _shift(self, steps: int) -> float | None:
        """The pipeline's `mu`, which may depend on the number of steps."""
        if steps not in self._shifts and self._shifts[1] is not None:
            reader = _ShiftReader(**self._config)
            reader.levels = [self._top]
            with suppress(_Stop):
                self._run(reader, steps, range(1))
            self._shifts[steps] = reader.mu
        return self._shifts.get(steps)

    def plan(self, nfe: int | None, solver: SolverLike = "auto", grid: GridLike = None) -> Plan:
        """The one that a `Scheduler` would run in this pipeline."""
        return plan_request(self._source, solver, grid, Request(nfe, mu=self._shift(nfe or 1)))

    def _find_layout(self, shape: tuple[int, ...]) -> Layout:
        pipe = self.call.pipe
        if not packs_tokens(pipe, shape):
            return Layout.of(shape)
        default = getattr(pipe, "default_sample_size", 0) * getattr(pipe, "vae_scale_factor", 1)
        height, width = (self.call.settings.get(side) or default for side in ("height", "width"))
        return token_layout(pipe, shape, height, width)

    def describe(self) -> str:
        dtype = self.call.pipe.dtype
        return repr((self.call.describe(), self.schedule, self.predicts, self.threshold, dtype))

    def _run(self, scheduler: Any, steps: int, seeds: Sequence[int]) -> np.ndarray:
        return self.call(scheduler, steps, seeds, spread_rows(seeds, self.conditions))

    def _recorder(self, levels: Sequence[Level]) -> _Recorder:
        recorder = _Recorder(**self._config)
        recorder.levels = levels
        return recorder

    def _calls(self, levels: Sequence[Level], seeds: Sequence[int]) -> Calls:
        with closing(self._exchanges(self._recorder(levels), seeds)) as exchanges:
            x, output = next(exchanges)
            for index, level in enumerate(levels):
                sent = yield x, self.to_data(x, output, level)
                if index + 1 < len(levels):
                    x, output = exchanges.send(sent)

    def _exchanges(self, recorder: _Recorder, seeds: Sequence[int]) -> Calls:
        """The pipeline owns its loop, but a fit needs every batch to pause at the same step. So
        each runs in a thread of its own, and only one thread is ever awake."""
        states: SimpleQueue[np.ndarray | None] = SimpleQueue()
        results: SimpleQueue[Any] = SimpleQueue()

        device = self.call.pipe._execution_device.type
        autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)  # per thread

        def exchange(x: torch.Tensor, output: torch.Tensor) -> np.ndarray:
            results.put((_to_numpy(x, len(seeds)), _to_numpy(output, len(seeds))))
            if (after := states.get()) is None:
                raise _Stop
            return after

        def work() -> None:
            try:
                with torch.autocast(device, *autocast):
                    self._run(recorder, len(recorder.levels), seeds)
                results.put(ValueError("The pipeline made fewer steps than it was asked for."))
            except BaseException as error:  # raised again in the caller's thread
                results.put(error)

        recorder.exchange = exchange
        thread = threading.Thread(target=work, daemon=True)

        def stop() -> None:
            states.put(None)
            if thread.is_alive():
                thread.join()

        atexit.register(stop)  # a thread that wakes while Python shuts down aborts the process
        try:
            thread.start()
            while not isinstance(result := results.get(), BaseException):
                states.put((yield result))
            raise result
        finally:
            stop()
            atexit.unregister(stop)

    def pictures(self, samples: np.ndarray, seeds: Sequence[int]) -> np.ndarray | None:
        """Decoded by the pipeline itself, in a run whose only step returns them."""
        recorder = self._recorder([self._top])
        recorder.exchange = lambda x, output: samples
        decoded = self._run(recorder, 1, seeds)
        decoded = decoded[:, decoded.shape[1] // 2] if decoded.ndim == 5 else decoded
        return decoded if decoded.ndim == 4 else None

    def caption(self, seed: int) -> str:
        prompts = self.call.cond.get("prompt")
        return (
            str(prompts[spread_rows([seed], len(prompts))[0]]) if prompts else super().caption(seed)
        )

    def stock_scheduler(self) -> Any:
        scheduler = self.call.pipe.scheduler
        if not isinstance(scheduler, Scheduler):
            return scheduler
        return diffusers_class(self._config["_source_class"]).from_config(self._config)

    def solve_with(
        self, scheduler: Any, steps: int, seeds: Sequence[int]
    ) -> tuple[np.ndarray, int]:
        scheduler = copy.deepcopy(scheduler)
        step, calls = scheduler.step, itertools.count(1)

        @functools.wraps(step)  # pipelines read its signature
        def watched(*arguments: Any, **options: Any) -> Any:
            output = step(*arguments, **options)
            if next(calls) == len(scheduler.timesteps):
                raise _Stop(output[0])
            return output

        scheduler.step = watched
        try:
            self._run(scheduler, steps, seeds)
        except _Stop as stop:
            return _to_numpy(stop.args[0], len(seeds)), len(scheduler.timesteps)
        raise ValueError("The pipeline stopped before its scheduler's last timestep.")
