"""A comparison as one self-contained HTML page."""

import base64
import io
from importlib.resources import files

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from fewstep.comparison.results import Comparison, Result
from fewstep.pictures import png, tiled

MOST_PIXELS = 192  # along the longer side of each pictured sample


def render(comparison: Comparison) -> str:
    template = (files("fewstep.comparison") / "page.html").read_text(encoding="utf-8")
    return (
        jinja2.Environment(autoescape=True)
        .from_string(template)
        .render(
            comparison=comparison,
            chart=_data_uri("svg+xml", _chart(comparison)),
            strips=_strips(comparison),
        )
    )


def _data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _strips(comparison: Comparison) -> list[tuple[str, str]]:
    """The converged row, then the settings from fewest calls to most."""
    converged, *_ = comparison.shown
    by_calls = sorted(comparison.results, key=lambda result: result.nfe)
    strips = []
    for label in (converged, *(f"{result.name}, {result.nfe} calls" for result in by_calls)):
        pictures = comparison.decode(comparison.shown[label])
        if pictures is None:
            return []
        strip = tiled(pictures, len(pictures))
        strip.thumbnail((MOST_PIXELS * len(pictures), MOST_PIXELS))
        strips.append((label, _data_uri("png", png(strip))))
    return strips


def _chart(comparison: Comparison) -> bytes:
    curves: dict[str, list[Result]] = {}
    for result in comparison.results:
        if result.error:
            curves.setdefault(result.name, []).append(result)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 11}):
        figure = Figure(figsize=(11, 4.8), layout="constrained")
        by_calls, by_time = figure.subplots(1, 2, sharey=True)
        for axes, field, label in (
            (by_calls, "nfe", "model calls"),
            (by_time, "seconds", "seconds for each sample"),
        ):
            lines = [
                axes.errorbar(
                    [getattr(result, field) for result in curve],
                    [result.error for result in curve],
                    [result.error_se for result in curve],
                    marker="os^Dv"[index % 5],
                    markersize=4,
                    capsize=2,
                )
                for index, curve in enumerate(curves.values())
            ]
            lines.append(axes.axhline(comparison.tolerance, color="gray", linestyle="--"))
            axes.set(xscale="log", yscale="log", xlabel=label)
            axes.grid(alpha=0.2, which="both")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter(NullFormatter())
        by_calls.set(ylabel="error, with its standard error", xticks=comparison.budgets)
        figure.legend(
            lines, [*curves, "tolerance"], loc="outside lower center", ncols=4, frameon=False
        )
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
