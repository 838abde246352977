"""The options that every command shares."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


class Budgets(click.ParamType[list[int]]):
    name = "N,N,..."

    def convert(self, value: Any, param: Any, ctx: Any) -> list[int]:
        return [click.INT.convert(part, param, ctx) for part in re.findall(r"[^\s,\[\]]+", value)]


class Size(click.ParamType[tuple[int, int]]):
    name = "WIDTHxHEIGHT"

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[int, int]:
        match = re.fullmatch(r"\s*([1-9]\d*)(?:\s*[xX\u00d7*,]\s*([1-9]\d*))?\s*", value)
        if not match:
            self.fail(f"{value!r} is not a size such as 512 or 768x512.", param, ctx)
        return int(match[1]), int(match[2] or match[1])


_OPTIONS = (
    click.argument("model"),
    click.option("--prompt", multiple=True, help="A prompt or class label. Repeat for more."),
    click.option(
        "--prompt-file",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="UTF-8 text with one prompt a line.",
    ),
    click.option("--negative-prompt"),
    click.option("--guidance", type=float, help="Guidance scale.  [default: the pipeline's]"),
    click.option("--size", type=Size(), help="In pixels.  [default: the pipeline's]"),
    click.option("--frames", type=click.IntRange(1), help="For a video pipeline."),
    click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, help="The first seed."),
    click.option("--batch-size", type=click.IntRange(1), help="Samples in each model call."),
    click.option(
        "--device", help="Such as cpu, cuda:1 or mps.  [default: the accelerator, if any]"
    ),
    click.option(
        "--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), default="float32"
    ),
)


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
