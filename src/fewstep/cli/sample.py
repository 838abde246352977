"""`fewstep sample`."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np
from tqdm.auto import tqdm

from fewstep.checks import check_count
from fewstep.cli.loading import ModelOptions, launched_processes
from fewstep.cli.outputs import Output, output_for
from fewstep.fitted import Calibration
from fewstep.planning import SolverLike, as_grid, as_solver, read_solver
from fewstep.processes import Processes
from fewstep.weights_checksum import weights_checksum

DEFAULT_NFE = 10
MOST_SAMPLES = 10_000_000


def run(
    out: Path,
    nfe: int | None,
    solver: str | None,
    grid: str | None,
    count: int | None,
    overwrite: bool,
    **shared: Any,
) -> None:
    options = ModelOptions(**shared)
    inputs, chosen = options.inputs(), None if solver is None else read_solver(solver)
    _budget(nfe, chosen)
    as_grid(grid)
    count = len(inputs.get("prompts", range(16))) if count is None else count
    output = output_for(out, check_count("--count", count, MOST_SAMPLES))

    from fewstep.integrations.pipelines import PipelineCall
    from fewstep.scheduler import Scheduler

    with launched_processes() as processes:
        pipe = options.pipeline()
        call = PipelineCall(pipe, **inputs)
        scheduler = Scheduler.from_config(pipe.scheduler.config, solver=chosen, grid=grid)
        calls = _budget(nfe, scheduler.solver)
        method = {
            "weights": weights_checksum(pipe.components.values()),
            "parts": _digest(list(map(_chosen_settings, pipe.components.values()))),
            "nfe": calls,
            "solver": _describe(scheduler.solver),
            "config": _digest(_settings(scheduler.config)),
            "grid": repr(as_grid(scheduler.grid)),
        }
        output.claim({"seed": options.seed, "dtype": options.dtype} | inputs | method, overwrite)

        def draw(batch: list[int]) -> np.ndarray:
            seeds, rows = [options.seed + i for i in batch], [i % call.conditions for i in batch]
            samples = call(scheduler, calls, seeds, rows)
            if not np.isfinite(samples).all():
                raise FloatingPointError("The decoder returned NaN. Try --dtype float32.")
            return samples

        _fill(output, draw, options.batch_size or (1 if call.cond else 16), processes)
        if processes.rank == 0:
            click.echo(f"{count:,} samples of {calls} calls each are in {out}.")


def _describe(solver: SolverLike) -> str:
    # A calibration's scores differ whenever its weights do.
    return _digest(solver.scores) if isinstance(solver, Calibration) else repr(as_solver(solver))


def _settings(config: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return sorted(item for item in config.items() if item[0][0] != "_")


def _chosen_settings(part: Any) -> list[tuple[str, Any]]:
    """Of a diffusers network. Its defaults are left out, as a new release may add to them."""
    config = getattr(part, "config", None)
    if not (isinstance(config, Mapping) and hasattr(part, "state_dict")):
        return []
    defaults = config.get("_use_default_values", ())
    return [item for item in _settings(config) if item[0] not in defaults]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _budget(nfe: int | None, solver: SolverLike | None) -> int:
    if isinstance(solver, Calibration):
        return solver.plan_of(nfe).nfe
    return DEFAULT_NFE if nfe is None else check_count("--nfe", nfe)


def _fill(
    output: Output, draw: Callable[[list[int]], np.ndarray], size: int, processes: Processes
) -> None:
    missing, count = processes.gather(output.missing())[0], output.count
    own = processes.share([missing[i : i + size] for i in range(0, len(missing), size)])
    quiet = processes.rank > 0
    with tqdm(total=count, initial=count - len(missing), unit="sample", disable=quiet) as bar:
        # Nothing on disk changes until the settings have made a batch.
        first = [draw(batch) for batch in own[:1]]
        if processes.rank == 0:
            output.open()
        processes.wait()
        for batch in own:
            for index, sample in zip(batch, first.pop() if first else draw(batch), strict=True):
                output.write(index, sample)
            bar.update(min(len(batch) * processes.count, count - bar.n))
    processes.wait()
    output.close(processes)
