"""The outcome of a comparison, as data, as a table and as JSON."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from fewstep.files import StrPath, save_to


@dataclass(frozen=True)
class Result:
    """One setting at one budget. Each `_se` is a standard error over samples."""

    name: str
    nfe: int  # the calls really made
    error: float | None  # mean RMS distance to the converged sample; None if stochastic
    error_se: float | None
    distribution: float  # relative energy distance to the converged samples; 0 is a match
    distribution_se: float
    seconds: float  # for each sample, the model included
    code: str


@dataclass(frozen=True)
class Comparison:
    title: str
    samples: int
    reference_nfe: int
    reference_error: float  # how far the reference moves when its calls are halved
    tolerance: float
    results: list[Result]
    failures: dict[str, str]  # settings that could not run, and why
    # The first few samples of each setting. They are decoded only if a page is written.
    captions: list[str] = field(repr=False)
    shown: dict[str, np.ndarray] = field(repr=False)
    decode: Callable[[np.ndarray], np.ndarray | None] = field(repr=False)

    @property
    def recommendation(self) -> Result | None:
        """The fewest calls whose error, plus its standard error, is within the tolerance."""
        within = [
            (result.nfe, result.error, result)
            for result in self.results
            if result.error is not None and result.error + (result.error_se or 0) <= self.tolerance
        ]
        return min(within, key=lambda entry: entry[:2])[2] if within else None

    @property
    def convergence(self) -> str:
        text = (
            f"The reference takes {self.reference_nfe} calls, and halving them moves it by "
            f"{self.reference_error:.2g}."
        )
        unsure = self.reference_error > self.tolerance / 2
        return text + " That is too far for this tolerance: give it more calls." * unsure

    @property
    def advice(self) -> str:
        best = self.recommendation
        if best is None:
            return f"No setting is within {self.tolerance:.3g}. Try more calls, or calibrate."
        return f"Cheapest within {self.tolerance:.3g}: {best.name} with {best.nfe} calls."

    @property
    def budgets(self) -> list[int]:
        return sorted({result.nfe for result in self.results})

    def cells(self, stochastic: bool) -> dict[str, list[str]]:
        """For each setting of one kind, its figure at each budget."""
        rows: dict[str, list[str]] = {}
        for result in self.results:
            if (result.error is None) == stochastic:
                row = rows.setdefault(result.name, [""] * len(self.budgets))
                row[self.budgets.index(result.nfe)] = (
                    f"{result.distribution:.3f} ±{result.distribution_se:.3f}"
                    if stochastic
                    else f"{result.error:.4f}"
                )
        return rows

    def __str__(self) -> str:
        headings = {
            False: f"Error by calls: mean RMS distance of {self.samples} samples to converged",
            True: "Stochastic solvers: energy distance to the converged samples; 0 is a match",
        }
        lines = []
        for stochastic, heading in headings.items():
            if rows := self.cells(stochastic):
                table = [["", *map(str, self.budgets)], *([name, *r] for name, r in rows.items())]
                first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
                lines.append(heading)
                for name, *row in table:
                    cells = (cell.rjust(width) for cell, width in zip(row, widths, strict=True))
                    lines.append("  ".join([name.ljust(first), *cells]).rstrip())
                lines.append("")
        lines += [f"{name} failed: {reason}" for name, reason in self.failures.items()]
        lines += [self.convergence, self.advice]
        if best := self.recommendation:
            lines.append(f"    {best.code}")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        plain = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        best = self.recommendation
        return plain | {
            "results": list(map(asdict, self.results)),
            "recommendation": best and asdict(best),
        }

    def save_json(self, path: StrPath) -> None:
        save_to(path, json.dumps(self.to_dict(), indent=2).encode())

    def save_html(self, path: StrPath) -> None:
        from fewstep.comparison.page import render  # needs the `report` extra

        save_to(path, render(self).encode())
