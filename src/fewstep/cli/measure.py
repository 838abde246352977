"""`fewstep calibrate` and `fewstep compare`."""

import shlex
import shutil
from pathlib import Path
from typing import Any

import click

from fewstep.calibration import METHODS, check_budgets, fitting_seeds
from fewstep.checks import check_name
from fewstep.cli.loading import ModelOptions, launched_processes
from fewstep.comparison import check_request
from fewstep.comparison.contenders import split_setting
from fewstep.files import check_writable
from fewstep.measuring import calibrate, compare
from fewstep.planning import as_grid, read_solver


def _check_new(out: Path, suffixes: tuple[str, ...], overwrite: bool) -> None:
    if out.suffix != suffixes[0]:
        raise ValueError(f"--out must end in {suffixes[0]}, but is {out}.")
    paths = list(map(out.with_suffix, suffixes))
    for path in paths:
        check_writable(path)
    if not overwrite and (taken := " and ".join(str(path) for path in paths if path.exists())):
        raise ValueError(f"This would replace {taken}. Choose another --out, or --overwrite.")


def run_calibrate(
    out: Path, nfe: list[int], method: str, samples: int | None, overwrite: bool, **shared: Any
) -> None:
    options = ModelOptions(**shared)
    inputs = options.inputs()
    check_budgets(nfe)
    fitting_seeds(options.seed, samples)
    check_name("method", method, METHODS)
    _check_new(out, (".safetensors",), overwrite)
    partial = out.with_name(f"{out.name}.fewstep-resume")
    with launched_processes() as processes:
        calibration = calibrate(
            options.pipeline(),
            nfe=nfe,
            method=method,
            samples=samples,
            seed=options.seed,
            resume=partial,
            distributed=processes.count > 1,
            batch_size=options.batch_size,
            **inputs,
        )
        if processes.rank == 0:
            calibration.save(out)
            shutil.rmtree(partial)
            use = ["--solver", str(out), "--nfe", str(calibration.budgets[0]), *options.binding()]
            click.echo(f"Wrote {out}. Use it with {shlex.join(use)}")


def run_compare(
    out: Path,
    nfe: list[int],
    solvers: tuple[str, ...],
    samples: int,
    reference_nfe: int,
    tolerance: float | None,
    cache: Path,
    overwrite: bool,
    **shared: Any,
) -> None:
    import fewstep.comparison.page  # noqa: F401  (a missing extra shows before the work)

    options = ModelOptions(**shared)
    inputs = options.inputs()
    check_request(nfe, samples, reference_nfe, tolerance)
    for solver, grid in map(split_setting, set(solvers) - {"stock"}):
        read_solver(solver)
        as_grid(grid)
    _check_new(out, (".html", ".json"), overwrite)
    comparison = compare(
        options.pipeline(),
        nfe=nfe,
        solvers=solvers or None,
        samples=samples,
        seed=options.seed,
        reference_nfe=reference_nfe,
        tolerance=tolerance,
        cache=cache,
        title=f"Solvers on {options.model}",
        batch_size=options.batch_size,
        **inputs,
    )
    click.echo(comparison)
    comparison.save_json(out.with_suffix(".json"))
    comparison.save_html(out)
    click.echo(f"Wrote {out} and {out.with_suffix('.json')}.")
