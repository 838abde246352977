"""A diffusers scheduler that runs any fixed-step solver. Saved pipelines name this module."""

import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from diffusers.configuration_utils import ConfigMixin
from diffusers.schedulers.scheduling_utils import SchedulerMixin

from fewstep.arrays import TORCH, constant_when_compiled
from fewstep.executor import Run, finished
from fewstep.fitted import Calibration
from fewstep.integrations import saving
from fewstep.integrations.caller import check_call, pipeline_arguments
from fewstep.integrations.source import Source, completed, source_class
from fewstep.integrations.step_output import StepOutput, step_output, without_variance
from fewstep.integrations.timeline import (
    Request,
    Timeline,
    plan_request,
    position_of,
    read_request,
    rounded_grid,
    scaled_at,
    timeline_at,
)
from fewstep.planning import GridLike, SolverLike, as_grid, as_solver, limits, make_plan
from fewstep.program import Program, lower
from fewstep.solvers.single_step import DDIM


@dataclass
class _Session:
    """What one thread is doing with the scheduler."""

    timeline: Timeline
    timesteps: torch.Tensor
    inherited: bool = False  # another thread set the timesteps
    begin_index: int | None = None
    run: Run | None = None
    first: int = 0  # the entry of `timesteps` at which the run began
    once: int | None = None  # the entry last stepped, if its step read earlier ones

    @property
    def expected(self) -> int | None:
        return self.first + self.run.index if self.run else self.begin_index


class Scheduler(SchedulerMixin, ConfigMixin):  # type: ignore[misc]
    """`pipe.scheduler = Scheduler.from_config(pipe.scheduler.config)`.

    `num_inference_steps` is the number of model calls. Latents stay in the model's own scale.
    """

    order = 1  # entries of `timesteps` for each call, whatever the solver
    init_noise_sigma = 1.0

    def __init__(self, **config: Any) -> None:
        if "_solver" not in config:
            raise TypeError("Make one with fewstep.Scheduler.from_config(pipe.scheduler.config).")
        self.register_to_config(**config)  # type: ignore[no-untyped-call]
        self._source_config, self._source = self.config, Source(config)
        self.solver: SolverLike = saving.decode("solver", config["_solver"])
        self.grid: GridLike = saving.decode("grid", config["_grid"])
        self._sessions: dict[int, _Session] = {}
        self._latest: Timeline | None = None

    @classmethod
    def from_config(  # type: ignore[override]
        cls,
        config: Mapping[str, Any],
        *,
        solver: SolverLike | None = None,
        grid: GridLike = None,
        **overrides: Any,
    ) -> Self:
        """`overrides` replace entries of the config; `integer` is as for `DiscreteVP`."""
        if not isinstance(config, Mapping):
            raise TypeError(f"Expected pipe.scheduler.config, not a {type(config).__name__}.")
        name = source_class(config)
        config = completed(config, name, overrides)
        if solver is None and config.get("_class_name") == "Scheduler":
            solver = saving.decode("solver", config["_solver"])
            grid = saving.decode("grid", config["_grid"]) if grid is None else grid
        solver = solver or "auto"
        if not isinstance(solver, Calibration):
            as_solver(solver)
        elif grid is not None:
            raise ValueError("A calibration runs on its own grid: leave out grid.")
        if isinstance(checked := as_grid(grid), tuple):
            grid = checked
        ours = {"_class_name": "Scheduler", "_source_class": name}
        ours |= {"_solver": saving.held(solver), "_grid": saving.held(grid)}
        return cls(**config | ours)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, name_or_path: str | Path, subfolder: str | None = None, **options: Any
    ) -> Self:
        """`options` are those of a download, and those of `from_config`."""
        loaded: Any = cls.load_config(name_or_path, True, subfolder=subfolder, **options)
        config, chosen = loaded
        chosen = {key: value for key, value in chosen.items() if key not in saving.FOR_WEIGHTS}
        folder = Path(name_or_path, subfolder or "")
        config["_solver"] = saving.decode("solver", config.get("_solver"), folder)
        return cls.from_config(config, **chosen)

    def save_pretrained(self, save_directory: Any, *args: Any, **options: Any) -> None:
        self.to_json_string()  # fails before any file is touched
        if isinstance(self.solver, Calibration):
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            self.solver.save(Path(save_directory, saving.CALIBRATION_FILE))
        super().save_pretrained(save_directory, *args, **options)

    def to_json_string(self) -> str:
        saved = {key: value for key, value in self.config.items() if key != "_use_default_values"}
        return json.dumps(saved, indent=2, sort_keys=True, default=saving.encode) + "\n"

    def __repr__(self) -> str:
        source = self.config["_source_class"]
        return f"fewstep.Scheduler(for {source}, solver={self.solver!r}, grid={self.grid})"

    def __len__(self) -> int:
        return int(self.config["num_train_timesteps"])

    @property
    def source(self) -> Source:
        if self._source_config is not self.config:  # pipelines rewrite configs
            self._source_config, self._source = self.config, Source(self.config)
        return self._source

    @property
    def timesteps(self) -> torch.Tensor:
        return self._session().timesteps if self._latest else torch.arange(len(self)).flip(0)

    @timesteps.setter
    def timesteps(self, part: torch.Tensor) -> None:
        self._session().timesteps = part

    @property
    def sigmas(self) -> torch.Tensor:
        return self._session().timeline.sigmas

    @property
    def num_inference_steps(self) -> int | None:
        return self._latest and len(self._session().timeline.labels)

    @property
    def begin_index(self) -> int | None:
        return self._latest and self._session().begin_index

    @property
    def step_index(self) -> int | None:
        session = self._latest and self._session()
        return session.first + session.run.index if session and session.run else None

    @property
    def betas(self) -> torch.Tensor:
        betas: torch.Tensor = self.source.betas
        return betas

    @property
    def alphas_cumprod(self) -> torch.Tensor:
        return torch.cumprod(1 - self.betas, dim=0)

    def _session(self) -> _Session:
        thread = _thread()
        session = self._sessions.get(thread)
        if session is None or (
            session.inherited and not session.run and session.timeline is not self._latest
        ):
            if self._latest is None:
                raise ValueError("Call set_timesteps first.")
            session = self._sessions[thread] = _Session(self._latest, self._latest.timesteps, True)
        return session

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: Any = None,
        timesteps: Any = None,
        sigmas: Any = None,
        mu: float | None = None,
    ) -> None:
        self._use(_timeline(self, device, num_inference_steps, timesteps, sigmas, mu))

    def _use(self, timeline: Timeline) -> None:
        self._latest = timeline
        self._sessions[_thread()] = _Session(timeline, timeline.timesteps)

    def set_begin_index(self, begin_index: int = 0) -> None:
        session = self._session()
        session.begin_index, session.run, session.once = int(begin_index), None, None

    def scale_model_input(self, sample: torch.Tensor, timestep: Any = None) -> torch.Tensor:
        if not (self._latest and (session := self._session()).timeline.input_scales):
            return sample
        position = position_of(session.timeline, timestep, session.expected)
        return scaled_at(position, sample, session.timeline.input_scales)

    def add_noise(self, original_samples: Any, noise: Any, timesteps: Any) -> Any:
        source = self.source
        times = torch.as_tensor(timesteps).cpu().double() / source.time_scale
        return source.schedule().add_noise(original_samples, noise, times)

    def get_velocity(self, sample: Any, noise: Any, timesteps: Any) -> Any:
        """The training target of a v-prediction model."""
        return self.add_noise(noise, -sample, timesteps)

    def scale_noise(self, sample: Any, timestep: Any, noise: Any) -> Any:
        return self.add_noise(sample, noise, timestep)

    def step(
        self,
        model_output: torch.Tensor,
        timestep: Any,
        sample: torch.Tensor,
        *,
        generator: Any = None,
        eta: float = 0.0,
        use_clipped_model_output: bool | None = None,
        per_token_timesteps: Any = None,
        return_dict: bool = True,
    ) -> StepOutput:
        """The result is a tuple and has named fields, whichever `return_dict` asks for."""
        if per_token_timesteps is not None:
            raise ValueError("per_token_timesteps is not supported: all tokens share one time.")
        session = self._session()
        run, timeline, expected = session.run, session.timeline, session.expected
        position = position_of(timeline, timestep, expected)
        x = scaled_at(position, TORCH.widen(sample), timeline.input_scales)
        output = without_variance(model_output, sample)
        if run is None or position != expected:
            if position == session.once:
                raise ValueError(
                    f"step was called twice in a row at timestep {timeline.labels[position]:g}, "
                    "but this solver builds on its earlier steps. Give each latent its own copy of "
                    "the scheduler, or use solver='ddim'. To restart here, call set_begin_index."
                )
            program = _program(
                self, timeline.request, timeline.timesteps, position, eta, sample.dtype, x
            )
            run = session.run = Run(program, TORCH, limits(self.solver, self._source.threshold))
            session.first = position
            if generator is None and program.stochastic:
                generator = _withheld_generator(self, len(x))
            run.seed(generator, x)
        session.once = position if run.remembers else None
        after = scaled_at(position, run.step(x, output), timeline.result_scales)
        if position + 1 == len(timeline.labels):
            after, session.run = finished(after, output.dtype, TORCH), None
        return step_output(after, run, x, output)


# Everything below runs outside a compiled graph, which then holds only the arithmetic.


@constant_when_compiled
def _thread() -> int:
    return threading.get_ident()


@constant_when_compiled
def _withheld_generator(scheduler: Scheduler, batch: int) -> Any:
    """DiT and the flow pipelines pass none to `step`, as their own schedulers draw no noise."""
    generator = pipeline_arguments(scheduler, or_its_original=True).get("generator")
    # DiT steps its unconditional copy of the batch too.
    return generator * (batch // len(generator)) if isinstance(generator, list) else generator


@constant_when_compiled
def _timeline(scheduler: Scheduler, device: Any, *arguments: Any) -> Timeline:
    source, solver, call = scheduler.source, scheduler.solver, pipeline_arguments(scheduler)
    request = read_request(call, *arguments)
    if isinstance(solver, Calibration):
        check_call(solver, call)
    plan = plan_request(source, solver, scheduler.grid, request)
    return timeline_at(source, plan.levels, device, request)


@constant_when_compiled
def _program(
    scheduler: Scheduler,
    arguments: tuple[Any, ...],
    timesteps: torch.Tensor,
    position: int,
    eta: float,
    dtype: torch.dtype,
    x: torch.Tensor,
) -> Program:
    source, solver, request = scheduler.source, scheduler.solver, Request(*arguments)
    schedule, grid = source.schedule(request.mu), scheduler.grid
    if eta:
        if isinstance(solver, Calibration) or not isinstance(as_solver(solver), DDIM):
            raise ValueError(f"eta={eta} needs solver='ddim', not {solver!r}.")
        solver = DDIM(eta)
    plan = plan_request(source, solver, grid, request, position)
    if isinstance(solver, Calibration):
        solver.check_shape(tuple(x.shape[1:]))
    elif (
        source.flow
        and dtype.itemsize < 4
        and not (request.timesteps or as_solver(solver).stages(0, 2))
    ):
        # Flux casts t to the dtype of its latents. Move to times that survive that, in place,
        # as the pipeline is already iterating over them.
        rounded = rounded_grid(plan, source, dtype)
        if rounded:
            plan = make_plan(schedule, source.predicts, None, solver, rounded)
            timesteps[position:] = timesteps[position:].to(dtype)
    thresholded = limits(solver, source.threshold)[0] is not None
    return lower(plan, schedule, source.predicts, thresholded, TORCH, x)
