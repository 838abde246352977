"""Every solver converges at the order that it declares."""

import itertools

import numpy as np
import pytest

import fewstep
from fewstep.planning import make_plan
from tests.exact import SCHEDULES, Gaussian, Mixture, normal, rms

DETERMINISTIC = [solver for solver in fewstep.SOLVERS.values() if not solver.stochastic]
VARIANTS = [
    *(fewstep.DEIS(k, v, "full") for k, v in itertools.product((3, 4), ("lambda", "sigma"))),
    fewstep.DEIS(3, start="ramp"),
    fewstep.UniPC(2, "noise"),
    fewstep.DPMSolverMultistep(3, curvature=1.0),
]


def lambda_grid(schedule, steps, first=-1.0, last=1.5):
    return schedule.time_at(np.linspace(first, last, steps + 1))


@pytest.mark.parametrize("name", ["linear", "flow", "ve"])
@pytest.mark.parametrize("solver", DETERMINISTIC + VARIANTS, ids=str)
def test_order(solver, name):
    schedule, problem, x = SCHEDULES[name], Gaussian(0.3, 0.8), normal(4, 3)
    errors = []
    # As fine as rounding allows, so that the leading term dominates.
    for steps in (320, 640) if solver.order > 2 else (600, 1200):
        times = lambda_grid(schedule, steps)
        result = fewstep.sample(
            problem.model(schedule), x, solver=solver, grid=times, start=times[0]
        )
        errors.append(rms(result, problem.solution(x, *schedule.levels(times[[0, -1]]))))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(solver.order, abs=0.2)


@pytest.mark.parametrize("solver", ["heun", "dpm-3", "dpmpp-3s", "deis-4-full", "unipc-2", "auto"])
def test_order_on_a_nonlinear_problem(solver):
    schedule, problem, x = SCHEDULES["cosine"], Mixture.random(3, components=3), normal(4, 3)
    exact = problem.solution(x, *schedule.levels(lambda_grid(schedule, 1)))
    model = problem.model(schedule, "noise")
    coarse, fine = (
        rms(fewstep.sample(model, x, solver=solver, grid=lambda_grid(schedule, steps)), exact)
        for steps in (160, 320)
    )
    assert np.log2(coarse / fine) == pytest.approx(fewstep.SOLVERS[solver].order, abs=0.2)


def final_moments(plan, problem):
    """On Gaussian data a plan is linear, so its mean and variance need no sampling."""
    one, start, *fresh = np.eye(plan.nfe + 2)
    first = plan.levels[0]
    x = first.alpha * problem.mean * one + np.hypot(first.alpha * problem.std, first.beta) * start
    predictions = []
    for row, z in zip(plan.rows, fresh, strict=True):
        _, alpha, beta = row.level
        data = Gaussian(problem.mean * one, problem.std).denoise(x, alpha, beta)
        predictions.append(row.mix[0] * data + row.mix[1] * (x - alpha * data) / beta)
        x = row.state * x + sum(w * predictions[i] for i, w in row.history) + row.fresh * z
    return np.array([x[0], x[1:] @ x[1:]])


STOCHASTIC = [solver for solver in fewstep.SOLVERS.values() if solver.stochastic]


@pytest.mark.parametrize("name", ["linear", "flow", "reversed"])
@pytest.mark.parametrize("solver", [*STOCHASTIC, fewstep.DDIM(0.5)], ids=str)
def test_weak_order(solver, name):
    schedule, problem, errors = SCHEDULES[name], Gaussian(0.3, 0.8), []
    for steps in (160, 320):
        plan = make_plan(schedule, "data", None, solver, lambda_grid(schedule, steps))
        _, alpha, beta = plan.end
        exact = [alpha * problem.mean, (alpha * problem.std) ** 2 + beta**2]
        errors.append(np.linalg.norm(final_moments(plan, problem) - exact))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(solver.order, abs=0.2)


@pytest.mark.parametrize(("curvature", "share"), [(0.5, 0.5), (1.0, 1.0)])
def test_share_of_the_curvature_term_in_3m(curvature, share):
    schedule = SCHEDULES["ve"]
    times = np.exp(-np.array([-0.8, -0.4, 0.0, 0.4]))
    model = fewstep.Model(lambda x, t: schedule.lam(t)[:, None] ** 2, schedule, "data")
    solver = fewstep.DPMSolverMultistep(3, curvature=curvature)
    *_, before, after = fewstep.trajectory(model, np.zeros((1, 1)), solver=solver, grid=times)
    integral = 0.4**2 - 2 * 0.4 + 2 - 2 * np.exp(-0.4)
    assert (after.x - np.exp(-0.4) * before.x).item() == pytest.approx(share * integral)


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("name", ["linear", "flow", "sd"])
def test_adaptive_error_follows_the_tolerance(order, name):
    schedule, problem, x = SCHEDULES[name], Mixture.random(4), normal(4, 4)
    exact = problem.solution(x, schedule.level(schedule.t_noise), schedule.clean)
    errors, calls = [], []
    for tolerance in (0.05, 0.001):
        solver = fewstep.Adaptive(order, tolerance, tolerance / 6)
        errors.append(rms(fewstep.sample(problem.model(schedule), x, solver=solver), exact))
        calls.append(len(problem.times))
    assert errors[1] < min(errors[0] / 3, 3e-3)
    assert calls[0] < calls[1] < 600


def test_adaptive_stops_at_its_cap():
    problem = Gaussian()
    with pytest.raises(ValueError, match="more than 7 calls"):
        fewstep.sample(problem.model(SCHEDULES["linear"]), normal(2, 2), 7, solver="dpm-adaptive")
    assert len(problem.times) <= 7


@pytest.mark.parametrize("std", [0.1, 0.5, 3.0])
@pytest.mark.parametrize("name", SCHEDULES)
def test_adaptive_does_not_leap_over_the_data(name, std):
    schedule, problem, x = SCHEDULES[name], Gaussian(0.0, std), normal(4, 64)
    top = schedule.level(schedule.t_noise)
    exact = problem.solution(x * schedule.prior_scale(top), top, schedule.clean)
    assert rms(fewstep.sample(problem.model(schedule), x, solver="dpm-adaptive"), exact) < std / 20
