"""`fewstep sample`."""

import hashlib
from pathlib import Path
from typing import Any

import click
import numpy as np
from tqdm.auto import tqdm

from fewstep.checks import check_count
from fewstep.cli.loading import ModelOptions, launched_processes
from fewstep.cli.outputs import output_for
from fewstep.fitted import Calibration
from fewstep.planning import as_grid, read_solver

MOST_SAMPLES = 10_000_000


def run(
    out: Path,
    nfe: int,
    solver: str,
    grid: str | None,
    count: int | None,
    overwrite: bool,
    **shared: Any,
) -> None:
    options = ModelOptions(**shared)
    inputs, chosen = options.inputs(), read_solver(solver)
    check_count("--nfe", nfe)
    count = len(inputs.get("prompts", range(16))) if count is None else count
    check_count("--count", count, MOST_SAMPLES)
    method = {"nfe": nfe, "solver": repr(chosen), "grid": repr(as_grid(grid))}
    if isinstance(chosen, Calibration):
        chosen.plan_of(nfe)
        method["solver"] = hashlib.sha256(Path(solver).read_bytes()).hexdigest()
    output = output_for(out, options.identity() | method, count)
    output.check(overwrite)

    from fewstep.integrations.pipelines import PipelineCall
    from fewstep.scheduler import Scheduler

    with launched_processes() as processes:
        pipe = options.pipeline()
        call = PipelineCall(pipe, **inputs)
        scheduler = Scheduler.from_config(pipe.scheduler.config, solver=chosen, grid=grid)
        size = options.batch_size or (1 if call.cond else 16)
        missing = processes.gather(output.missing())[0]
        batches = [missing[start : start + size] for start in range(0, len(missing), size)]
        own = processes.share(batches)
        with tqdm(
            total=count, initial=count - len(missing), unit="sample", disable=bool(processes.rank)
        ) as bar:

            def draw(batch: list[int]) -> np.ndarray:
                samples = call(scheduler, nfe, [options.seed + index for index in batch])
                if not np.isfinite(samples).all():
                    raise FloatingPointError("The decoder returned NaN. Try --dtype float32.")
                return samples

            # Nothing on disk changes until the settings have made a batch.
            first = [draw(batch) for batch in own[:1]]
            if processes.rank == 0 and missing:
                output.open()
            processes.gather(None)
            for batch in own:
                for index, sample in zip(batch, first.pop() if first else draw(batch), strict=True):
                    output.write(index, sample)
                bar.update(min(len(batch) * processes.count, count - bar.n))
        processes.gather(None)
        output.close(processes)
        if processes.rank == 0:
            click.echo(f"{count:,} samples of {nfe} calls each are in {out}.")
