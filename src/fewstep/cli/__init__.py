"""The command line. Commands import what they need when they run, so that help is instant."""

from pathlib import Path
from typing import Any

import click

from fewstep import __version__
from fewstep.cli.options import Budgets, model_options


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (ValueError, OSError, FloatingPointError) as error:
            raise click.ClickException(str(error)) from error
        except RuntimeError as error:
            # PyTorch has a class for this on accelerators only.
            if not any(words in str(error) for words in ("out of memory", "allocate memory")):
                raise
            raise click.ClickException(
                f"Out of memory: lower --batch-size, --size or --frames. ({error})"
            ) from error
        except ModuleNotFoundError as error:
            raise click.ClickException(
                f"This command needs the module {error.name}. Install fewstep with its extras: "
                'pip install ".[all]" in its folder.'
            ) from error


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 100})
@click.version_option(__version__)
def main() -> None:
    """Sample from a diffusion or flow model in as few network calls as possible.

    MODEL is a diffusers pipeline: its name on the Hugging Face Hub, or its folder.
    """


_path = click.Path(path_type=Path)
_overwrite = click.option("--overwrite", is_flag=True, help="Replace another run's output.")


@main.command()
@click.option("--out", type=_path, required=True, help="A .png grid, a .npz archive, or a folder.")
@click.option("--nfe", type=int, help="Model calls for each sample.  [default: 10]")
@click.option("--solver", help="A name or a calibration file.  [default: the saved one, or auto]")
@click.option("--grid", help="A grid's name.  [default: auto]")
@click.option("--count", type=int, help="Samples.  [default: one for each prompt, or 16]")
@_overwrite
@model_options
def sample(**arguments: Any) -> None:
    """Draw samples. Run the same command again to resume it."""
    from fewstep.cli.sample import run

    run(**arguments)


@main.command()
@click.option("--out", type=_path, required=True, help="The .safetensors file to write.")
@click.option("--nfe", type=Budgets(), default="5,10", help="The budgets to serve.")
@click.option("--method", default="bands", help="bands, residual or dpm-v3.")
@click.option("--samples", type=int, help="Noises to fit on.  [default: 32 to 2,048, by size]")
@_overwrite
@model_options
def calibrate(**arguments: Any) -> None:
    """Fit a solver to a model. Run the same command again to resume it."""
    from fewstep.cli.measure import run_calibrate

    run_calibrate(**arguments)


@main.command()
@click.option("--out", type=_path, default="comparison.html", help="The page; JSON goes beside it.")
@click.option("--nfe", type=Budgets(), default="5,8,12,20", help="The budgets to try.")
@click.option(
    "--solver",
    "solvers",
    multiple=True,
    help="NAME, NAME@GRID, a calibration file or 'stock'. Repeat for more.  [default: six]",
)
@click.option("--samples", type=int, default=12, help="Samples that errors are averaged over.")
@click.option("--reference-nfe", type=int, default=80, help="Calls for the converged samples.")
@click.option("--tolerance", type=float, help="Error to stay within.  [default: 5% of the spread]")
@click.option("--cache", type=_path, default="~/.cache/fewstep", help="Keeps finished runs.")
@_overwrite
@model_options
def compare(**arguments: Any) -> None:
    """Measure solvers on a model, and recommend one."""
    from fewstep.cli.measure import run_compare

    run_compare(**arguments)
