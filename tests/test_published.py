"""Against the outputs of the authors' own programs, on a small Gaussian mixture."""

import json
from pathlib import Path

import numpy as np
import pytest

import fewstep
from tests.exact import Mixture

PUBLISHED = json.loads((Path(__file__).parent / "published_outputs.json").read_text())
SCHEDULE = fewstep.LinearVP(0.1, 20.0)
LAM = np.linspace(*SCHEDULE.lam([1.0, 1e-3]), 1201)


def solve(solver):
    weights, means, stds = PUBLISHED["mixture"].values()
    model = Mixture(weights, means, np.array(stds)[:, None]).model(SCHEDULE, "noise")
    start = np.array(PUBLISHED["x_start"])
    return fewstep.sample(model, start, 12, solver=solver, grid="lambda", end=1e-3)


def solver_of(case):
    if case["method"] == "DPM-Solver-v3":
        lam, k = LAM[:, None], np.arange(3)
        tables = 1 / (1 + np.exp(lam - 1 - 0.3 * k)), -0.2 + 0.1 * np.sin(lam / 2 + k)
        statistics = fewstep.Statistics(LAM, *tables, 0.05 * np.cos(lam / 2 - k))
        flags = {key: case[key] for key in ("corrector", "pseudo_predictor", "pseudo_corrector")}
        return fewstep.DPMSolverV3(statistics, case["order"], **flags)
    multistep, order = case["kind"] == "multistep", case["order"]
    if case["method"] == "DPM-Solver":
        return f"dpm-{order}{'m' * multistep}"
    return f"dpmpp-{order}{'m' if multistep else 's'}" if order > 1 else "ddim"


@pytest.mark.parametrize("case", PUBLISHED["cases"])
def test_matches_the_authors(case):
    np.testing.assert_allclose(solve(solver_of(case)), case["x_end"], rtol=0, atol=1e-8)


@pytest.mark.parametrize(("values", "form"), [((1, 0, 0), "data"), ((0, -1, 0), "noise")])
def test_v3_with_trivial_statistics(values, form):
    lam = np.linspace(LAM[0], LAM[-1], 20_001)
    statistics = fewstep.Statistics(lam, *(np.full(lam.shape, float(v)) for v in values))
    first = solve(fewstep.DPMSolverV3(statistics, 1, corrector=False))
    np.testing.assert_allclose(first, solve("ddim"), atol=1e-5)
    if form == "noise":
        third = solve(fewstep.DPMSolverV3(statistics, 3, corrector=False))
        np.testing.assert_allclose(third, solve(fewstep.DEIS(3, "lambda", "ramp")), atol=1e-5)
    else:  # exact for a data prediction that is linear in lambda, once it has two points
        model = fewstep.Model(lambda x, t: SCHEDULE.lam(t)[:, None], SCHEDULE, "data")
        solver = fewstep.DPMSolverV3(statistics, 2, corrector=False)
        steps = fewstep.trajectory(
            model, np.zeros((1, 1)), 4, solver=solver, grid="lambda", end=1e-3
        )
        start, end = SCHEDULE.levels([steps[-2].time, steps[-1].time])
        keep = end.beta / start.beta
        exact = keep * (steps[-2].x - start.alpha * (start.lam - 1)) + end.alpha * (end.lam - 1)
        np.testing.assert_allclose(steps[-1].x, exact, atol=1e-5)
