"""Identities between solvers, and the cases on which other samplers break."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.stats import kstest

import fewstep
from fewstep.grids import GRIDS
from tests.exact import COSINE_BETAS, SCHEDULES, TARGETS, Gaussian, Mixture, normal, rms

MIXTURE, X = Mixture.random(4), normal(5, 4)
STOCHASTIC = [name for name, solver in fewstep.SOLVERS.items() if solver.stochastic]


def test_three_forms_of_the_ddim_step():
    schedule = SCHEDULES["linear"]
    s, t = schedule.levels([0.7, 0.4])
    data = MIXTURE.denoise(X, s.alpha, s.beta)
    noise = (X - s.alpha * data) / s.beta
    step = fewstep.sample(MIXTURE.model(schedule, "noise"), X, solver="ddim", grid=[0.7, 0.4])
    for form in (
        t.alpha / s.alpha * X + t.alpha * (t.sigma - s.sigma) * noise,
        t.beta / s.beta * X + t.beta * (1 / t.sigma - 1 / s.sigma) * data,
        t.alpha * data + t.beta * noise,
    ):
        np.testing.assert_allclose(step, form, atol=1e-12)


@pytest.mark.parametrize("name", SCHEDULES)
def test_first_order_solvers_coincide(name):
    model = MIXTURE.model(SCHEDULES[name])
    ddim = fewstep.sample(model, X, 9, solver="ddim")
    for solver in ("deis-1", "dpm-1", fewstep.DPMSolver(1, "data"), fewstep.IPNDM(1)):
        np.testing.assert_allclose(fewstep.sample(model, X, 9, solver=solver), ddim, atol=1e-10)
    same = np.allclose(fewstep.sample(model, X, 9, solver="euler"), ddim)
    assert same == (name not in ("linear", "cosine"))


def test_deis_is_the_textbook_algorithm():
    schedule, times = SCHEDULES["linear"], np.linspace(1, 0.05, 7)
    model, x, noises = MIXTURE.model(schedule, "noise"), X, []

    def coefficient(nodes, j, end):
        def integrand(u):
            (alpha, beta), (alpha_rate, beta_rate) = schedule.alpha_beta(u), schedule.rates(u)
            basis = np.prod([(u - n) / (nodes[j] - n) for n in nodes if n != nodes[j]])
            return (beta_rate * alpha - beta * alpha_rate) / alpha**2 * basis

        return quad(integrand, nodes[0], end)[0]

    for i, (s, t) in enumerate(itertools.pairwise(times)):
        noises.insert(0, model.net(x, np.full(len(x), s)))
        nodes = times[i::-1][: 3 if i >= 2 else 1]
        integral = sum(coefficient(nodes, j, t) * noises[j] for j in range(len(nodes)))
        x = schedule.level(t).alpha * (x / schedule.level(s).alpha + integral)
    np.testing.assert_allclose(fewstep.sample(model, X, solver="deis-3", grid=times), x, atol=1e-9)


@pytest.mark.parametrize("solver", fewstep.SOLVERS)
def test_every_target_gives_the_same_sample(solver):
    models = [MIXTURE.model(SCHEDULES["linear"], predicts) for predicts in TARGETS]
    first, *rest = (fewstep.sample(model, X, 7, solver=solver, seed=1) for model in models)
    for other in rest:
        np.testing.assert_allclose(other, first, atol=1e-8)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    *map(st.sampled_from, (sorted(fewstep.SOLVERS), sorted(SCHEDULES), sorted(GRIDS), TARGETS)),
    st.integers(1, 30),
)
def test_any_combination_is_finite_in_exactly_nfe_calls(solver, name, grid, predicts, nfe):
    problem = Gaussian()
    model = problem.model(SCHEDULES[name], predicts)
    assert np.isfinite(fewstep.sample(model, X, nfe, solver=solver, grid=grid)).all()
    assert len(problem.times) == nfe


@pytest.mark.parametrize("solver", ["dpm-3", "dpmpp-3s"])
def test_third_order_to_zero_noise(solver):
    for nfe in range(1, 31):
        result = fewstep.sample(MIXTURE.model(SCHEDULES["ve"]), X, nfe, solver=solver)
        assert np.isfinite(result).all() and len(MIXTURE.times) == nfe


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("solver", sorted(set(fewstep.SOLVERS) - set(STOCHASTIC)))
def test_converges_from_noise_to_data(solver, name):
    schedule, problem = SCHEDULES[name], Gaussian()
    result = fewstep.sample(problem.model(schedule), X, 200, solver=solver)
    top = schedule.level(schedule.t_noise)
    exact = problem.solution(schedule.prior_scale(top) * X, top, schedule.clean)
    assert rms(result, exact) < (0.02 if fewstep.SOLVERS[solver].order == 1 else 0.003)


@pytest.mark.parametrize("name", ["linear", "ve", "flow", "reversed", "zero-snr"])
@pytest.mark.parametrize("solver", STOCHASTIC)
def test_stochastic_solvers_draw_the_right_distribution(solver, name):
    model = Gaussian(0.3, 0.5).model(SCHEDULES[name])
    samples = fewstep.sample(model, normal(1, 4000), 400, solver=solver, seed=0)[0]
    assert kstest((samples - 0.3) / 0.5, "norm").pvalue > 0.002
    assert abs(np.corrcoef(samples, normal(4000))[0, 1]) < 0.1


def test_cosine_betas_on_a_karras_grid():
    schedule, problem = fewstep.DiscreteVP(COSINE_BETAS, integer=True), Gaussian()
    result = fewstep.sample(
        problem.model(schedule, "noise"), X, 20, solver="dpmpp-2m", grid="karras"
    )
    assert len(set(problem.times)) == 20
    assert rms(result, 0.3 + 0.5 * X) < 0.04


def test_zero_terminal_snr():
    problem, schedule = Gaussian(), SCHEDULES["zero-snr"]
    for predicts, first in (("noise", 998), ("v", 999)):
        result = fewstep.sample(problem.model(schedule, predicts), X, 40, grid="trailing")
        assert problem.times[0] == first
        assert rms(result, 0.3 + 0.5 * X) < 0.01
    with pytest.raises(ValueError, match="lower noise level"):
        fewstep.sample(problem.model(schedule, "noise"), X, grid=[999, 500, 0])
    assert not problem.times


def test_a_flow_is_shifted_once():
    plan = fewstep.plan_for(Gaussian().model(SCHEDULES["shifted"]), 1000)
    assert plan.rows[-1].level.beta == pytest.approx(0.003, abs=1e-5)


@pytest.mark.parametrize("solver", STOCHASTIC)
def test_stochastic_solvers_on_one_denoising_step(solver):
    model = MIXTURE.model(SCHEDULES["ve"])
    result = fewstep.sample(model, X, solver=solver, grid=[2.0, 0.0], start=2.0)
    np.testing.assert_allclose(result, MIXTURE.denoise(X, 1.0, 2.0))


def test_threads_share_a_solver():
    def draw(seed):
        return fewstep.sample(Gaussian().model(SCHEDULES["sd"]), normal(2, 5000, seed=seed), 50)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(draw, range(8)))
    np.testing.assert_array_equal(together, [draw(seed) for seed in range(8)])


@pytest.mark.parametrize("solver", ["auto", "deis-4"])
@pytest.mark.parametrize(
    ("name", "start", "nfe"),
    [("sd", 20, 50), ("sd", 99.9, 50), ("sd", 999, 1001), ("linear", 0.0011, 10)],
)
def test_crowded_calls_do_not_magnify_rounding(solver, name, start, nfe):
    problem, schedule, x = Gaussian(), SCHEDULES[name], normal(4, 64)
    model, options = problem.model(schedule, "noise"), {"solver": solver, "start": start}
    rounded = fewstep.sample(model, x.astype(np.float16), nfe, **options)
    half_a_unit = np.finfo(np.float16).eps / 2
    assert rms(rounded, fewstep.sample(model, x, nfe, **options)) < 12 * half_a_unit


@pytest.mark.parametrize("grid", ["trailing", "quadratic"])
def test_heun_comes_down_from_the_top_of_a_cosine_table(grid):
    model = Gaussian(0.0).model(fewstep.DiscreteVP(COSINE_BETAS), "v")
    x = normal(4, 64)
    assert rms(fewstep.sample(model, x, 20, solver="heun", grid=grid), x / 2) < 0.05


@pytest.mark.parametrize("grid", ["lambda", "leading"])
def test_deis_on_a_schedule_that_ends_with_noise_left(grid):
    model = Gaussian(0.0).model(fewstep.CustomSchedule(lambda t: 1.0, lambda t: 0.01 * 5000**t))
    x = normal(4, 64)
    assert rms(fewstep.sample(model, x, 40, solver="deis-3", grid=grid), x / 2) < 0.02
