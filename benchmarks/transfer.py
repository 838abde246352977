"""A calibration outside what it was fitted for: `python -m benchmarks.transfer`.

This goes round fewstep's checks, to show why each use is allowed or refused.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

import fewstep
from benchmarks import small_models
from benchmarks.problems import calibrated, flow, policy, tasks
from benchmarks.tables import show
from fewstep.bands import Layout
from fewstep.calibration.nonlinear import FEWEST_CORRECTED
from fewstep.metrics import sample_errors
from fewstep.model_subject import ModelSubject
from tests.exact import guided_classes

SEEDS = range(64)


def fitted_to(subject, **options):
    cache = small_models.CACHE
    return fewstep.calibrate(subject, nfe=[5, 10], resume=cache, progress=False, **options).plans


def with_conditions(subject, cond):
    return ModelSubject(subject.model, subject.layout.shape, cond)


def points(scale):
    """An exact mixture of 12 classes in the plane, whose samples guidance moves far."""
    model = guided_classes(2, fewstep.RectifiedFlow(), scale)
    return ModelSubject(model, (2,), np.arange(12), like=np.zeros(1, np.float32))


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


def cases():
    own, robot = flow(4).subject, policy().subject
    for fitted_at, scales in ((4, (1, 4, 6, 8)), (1, (1.5, 4))):
        plans = calibrated(f"flow-{fitted_at}").plans
        for scale in scales:
            subject = flow(scale).subject
            yield f"flow-{fitted_at}", f"guidance {scale}", plans, partial(errors, subject)
    plans = fitted_to(points(7.5))
    for scale in (3.75, 1):
        yield "points, guidance 7.5", f"guidance {scale}", plans, partial(errors, points(scale))
    plans = fitted_to(with_conditions(own, torch.arange(5)))
    others = with_conditions(own, torch.arange(5, 10))
    yield "flow-4, digits 0 to 4", "digits 5 to 9", plans, partial(errors, others)
    for count in (1, 4, 16):
        plans = fitted_to(with_conditions(robot, tasks(2)[:count]))
        yield f"policy, {count} of its tasks", "other tasks", plans, partial(errors, robot)
    # Only linear weights can be moved to another size or start.
    name, plans = "flow-4, linear", fitted_to(own, samples=FEWEST_CORRECTED - 1)
    larger = ModelSubject(own.model, (1, 24, 24), torch.arange(10))
    for scale in (4, 8):
        yield name, f"guidance {scale}", plans, partial(errors, flow(scale).subject)
    yield name, "24 x 24", plans, lambda plan: errors(larger, resized(plan, 24))
    yield name, "from the third call", plans, partial(part_way, own)


if __name__ == "__main__":
    table = [
        [fitted, used, *measure(plans[5]), *measure(plans[10])]
        for fitted, used, plans, measure in cases()
    ]
    header = ["fitted to", "used at", "5 calls", "`auto`", "10 calls", "`auto`"]
    show("Error outside the fit", header, table)
