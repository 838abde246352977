"""A calibration outside what it was fitted for: `python -m benchmarks.transfer`.

This goes round fewstep's checks, to show why each use is allowed or refused.
"""

from dataclasses import replace

import numpy as np
import torch

import fewstep
from benchmarks import small_models
from benchmarks.problems import calibrated, flow
from benchmarks.tables import show
from fewstep.bands import Layout
from fewstep.metrics import sample_errors
from fewstep.model_subject import ModelSubject

SEEDS = range(64)


def errors(subject, plan):
    converged = subject.solve(subject.plan(60, "auto", "bell"), SEEDS)
    plans = plan, subject.plan(plan.nfe)
    return [f"{sample_errors(subject.solve(p, SEEDS), converged).mean():.4f}" for p in plans]


def resized(plan, side):
    """The same weight at each frequency in cycles per pixel, and the same mean offset."""
    bands = replace(plan.bands, layout=Layout.of((1, side, side)))
    nearest = np.arange(side) * 16 // side
    old_labels = plan.bands.labels()[..., nearest[:, None], nearest].ravel()
    pick = old_labels[np.unique(bands.labels(), return_index=True)[1]]
    rows = [
        row._replace(
            history=tuple((source, weights[pick]) for source, weights in row.history),
            offset=row.offset[..., :1, :1] * side / 16,
        )
        for row in plan.rows
    ]
    return replace(plan, rows=tuple(rows), bands=bands)


def part_way(subject, plan, skip=2):
    """From the true state at a later call, with the predictions that it missed set to its own."""
    rows = []
    for row in plan.rows[skip:]:
        history = {}
        for source, weights in row.history:
            moved = source if source < 0 else max(source - skip, 0)
            history[moved] = history.get(moved, 0) + weights
        rows.append(row._replace(history=tuple(history.items())))
    start, model = plan.rows[skip].level.time, subject.model
    data, labels = small_models.digits(len(SEEDS), torch.Generator().manual_seed(4))
    x = model.schedule.add_noise(
        data, torch.randn(data.shape, generator=torch.Generator().manual_seed(5)), start
    )
    forced = replace(calibrated("flow-4"), plans={len(rows): replace(plan, rows=tuple(rows))})
    converged = fewstep.sample(model, x, 60, grid="bell", start=start, cond=labels).numpy()
    results = (
        fewstep.sample(model, x, solver=forced, cond=labels),
        fewstep.sample(model, x, len(rows), start=start, cond=labels),
    )
    return [f"{sample_errors(result.numpy(), converged).mean():.4f}" for result in results]


if __name__ == "__main__":
    table = []
    for nfe, fitted in calibrated("flow-4").plans.items():
        own = flow(4).subject
        larger = ModelSubject(own.model, (1, 24, 24), torch.arange(10))
        table += [[nfe, f"guidance {s}", *errors(flow(s).subject, fitted)] for s in (1, 4, 8)]
        table.append([nfe, "24 x 24", *errors(larger, resized(fitted, 24))])
        table.append([nfe, "from the third call", *part_way(own, fitted)])
    for nfe, fitted in calibrated("flow-1").plans.items():
        table += [
            [nfe, f"guidance {s}, fitted at 1", *errors(flow(s).subject, fitted)] for s in (2, 4)
        ]
    show("Fitted at guidance 4 on 16 x 16", ["calls", "used at", "calibrated", "`auto`"], table)
