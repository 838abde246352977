import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fewstep
from fewstep.grids import GRIDS, whole_times
from fewstep.planning import make_plan
from tests.exact import LINEAR_BETAS, SCHEDULES, SD_BETAS, Gaussian, normal, rms

TRIG = fewstep.CustomSchedule(lambda t: math.sin(t), lambda t: math.cos(t), (0, math.pi / 2))
ALL = {**SCHEDULES, "custom": TRIG}


def interior(schedule):
    return schedule.t_clean + np.array([0.00031, 0.2137, 0.6071, 0.99937]) * (
        schedule.t_noise - schedule.t_clean
    )


@pytest.mark.parametrize("schedule", ALL.values(), ids=ALL)
def test_lambda_inverts_and_rates_are_derivatives(schedule):
    t = interior(schedule)
    np.testing.assert_allclose(schedule.time_at(schedule.lam(t)), t, rtol=1e-8, atol=1e-10)
    h = 1e-7 * abs(schedule.t_noise - schedule.t_clean)
    slopes = (np.array(schedule.alpha_beta(t + h)) - schedule.alpha_beta(t - h)) / (2 * h)
    np.testing.assert_allclose(schedule.rates(t), slopes, rtol=1e-5, atol=1e-9)


def test_drift_and_diffusion():
    t = np.array([0.1, 0.7])
    rate = 0.1 + 19.9 * t
    np.testing.assert_allclose(fewstep.LinearVP().drift(t), -rate / 2)
    np.testing.assert_allclose(fewstep.LinearVP().diffusion(t) ** 2, rate)
    np.testing.assert_allclose(fewstep.VE().diffusion(t) ** 2, 2 * t)
    np.testing.assert_allclose(SCHEDULES["reversed"].diffusion(1 - t) ** 2, 2 * t / (1 - t))


def test_discrete_table():
    schedule = fewstep.DiscreteVP(torch.tensor(LINEAR_BETAS))
    alpha, beta = schedule.alpha_beta(np.arange(1000))
    np.testing.assert_allclose(alpha**2, np.cumprod(1 - LINEAR_BETAS))
    np.testing.assert_allclose(alpha**2 + beta**2, 1)
    assert schedule.lam(10.5) == pytest.approx(schedule.lam([10, 11]).mean())
    assert SCHEDULES["zero-snr"].level(999)[1:] == (0, 1)


def test_noising_takes_a_time_for_each_sample():
    data, noise = torch.ones(2, 3, dtype=torch.bfloat16), torch.full((2, 3), 3.0)
    noised = SCHEDULES["flow"].add_noise(data, noise, torch.tensor([0.25, 1.0]))
    assert noised.dtype == torch.bfloat16
    assert noised[:, 0].tolist() == [1.5, 3.0]


def test_a_custom_exploding_schedule_scales_its_noise_to_the_start():
    schedule, x = fewstep.CustomSchedule(lambda t: 1.0, lambda t: 0.01 * 34800**t), normal(3, 2)
    assert rms(fewstep.sample(Gaussian().model(schedule, "noise"), x, 30), 0.3 + 0.5 * x) < 5e-3


def test_time_may_run_from_noise_to_data():
    x, problem = normal(3, 2), Gaussian()
    usual = fewstep.sample(problem.model(SCHEDULES["flow"], "velocity"), x, 6)
    flipped = fewstep.sample(problem.model(SCHEDULES["reversed"], "velocity"), x, 6)
    np.testing.assert_allclose(flipped, usual, atol=1e-12)
    assert problem.times == sorted(problem.times)
    custom = fewstep.sample(problem.model(TRIG, "velocity"), x, 30)
    assert rms(custom, 0.3 + 0.5 * x) < 2e-3


@pytest.mark.parametrize("schedule", ALL.values(), ids=ALL)
@pytest.mark.parametrize("grid", GRIDS)
def test_grids_descend_to_clean_data(schedule, grid):
    for nfe in (1, 2, 7, 300):
        levels = make_plan(schedule, "data", nfe, "ddim", grid).levels
        assert len(levels) == nfe + 1 and levels[-1] == schedule.clean
        assert (np.diff([level.lam for level in levels]) > 0).all()


def times(schedule, nfe, grid):
    return [row.level.time for row in make_plan(schedule, "data", nfe, "ddim", grid).rows]


def test_grid_spacings():
    table, linear = fewstep.DiscreteVP(SD_BETAS), fewstep.LinearVP()
    assert times(table, 4, "trailing") == [999, 749, 499, 249]
    assert times(table, 4, fewstep.Leading(offset=1)) == [751, 501, 251, 1]
    assert times(table, 3, "uniform") == [999, 666, 333]
    assert times(SCHEDULES["shifted"], 2, None) == pytest.approx([1, 0.75])
    assert times(SCHEDULES["flow"], 2, fewstep.Trailing(shift=3)) == pytest.approx([1, 0.75])
    for spaced in (
        linear.lam(times(linear, 6, "lambda")),
        np.sqrt(times(linear, 6, "quadratic")),
        np.array(times(fewstep.VE(), 6, "karras")) ** (1 / 7),
    ):
        np.testing.assert_allclose(np.diff(spaced, 2), 0, atol=1e-9)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 30), min_size=1, max_size=31))
def test_whole_times_are_distinct_and_in_range(values):
    whole = whole_times(sorted(values, reverse=True), 0, 30)
    assert (np.diff(whole) < 0).all() and (whole % 1 == 0).all()
    assert whole[-1] >= 0 and whole[0] <= 30


@pytest.mark.parametrize("solver", ["auto", "dpm-3", "heun", "deis-4-full"])
def test_weights_are_for_the_rounded_times(solver):
    schedule, problem = fewstep.DiscreteVP(np.linspace(1e-3, 0.15, 100), integer=True), Gaussian()
    x = normal(3, 2)
    result = fewstep.sample(problem.model(schedule, "noise"), x, 60, solver=solver, grid="karras")
    assert all(time.is_integer() for time in problem.times)
    assert rms(result, problem.solution(x, schedule.level(99), schedule.clean)) < 3e-3
    with pytest.raises(ValueError, match="only 100"):
        fewstep.sample(problem.model(schedule), x, 101)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fewstep.DiscreteVP([0.1, 1.5, 0.2]), "between 0 and 1"),
        (lambda: fewstep.DiscreteVP([0.1, float("nan"), 0.2]), "between 0 and 1"),
        (lambda: fewstep.DiscreteVP(0.1), "3 or more"),
        (lambda: fewstep.VE(2, 1), "sigma_min <= sigma_max"),
        (lambda: fewstep.RectifiedFlow(0), "positive"),
        (lambda: fewstep.CustomSchedule(lambda t: 1, lambda t: (t - 0.5) ** 2), "strictly"),
    ],
)
def test_bad_schedules(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_cached_plan_serves_no_other_schedule():
    class Scaled(fewstep.VE):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def alpha_beta(self, t):
            return tuple(self.factor * scale for scale in super().alpha_beta(t))

    for schedule, alpha in [(Scaled(2), 2), (Scaled(3), 3), (fewstep.VE(), 1)]:
        assert fewstep.plan_for(fewstep.Model(abs, schedule), 3).levels[0].alpha == alpha
    with pytest.raises(AttributeError, match="make a new one"):
        fewstep.RectifiedFlow().shift = 3.0


def test_pixels_and_alphas_are_not_taken_for_data_and_betas():
    with pytest.raises(ValueError, match="floating-point"):
        fewstep.RectifiedFlow().add_noise(np.full((1, 4), 200, np.uint8), np.ones((1, 4)), 0.5)
    with pytest.raises(ValueError, match="Give the betas"):
        fewstep.DiscreteVP(np.cumprod(1 - SD_BETAS))


def test_a_custom_schedule_in_float32():
    def angle(t):
        return np.float32(t * np.pi / 2)

    schedule = fewstep.CustomSchedule(lambda t: np.cos(angle(t)), lambda t: np.sin(angle(t)))
    x = normal(4, 8)
    assert rms(fewstep.sample(Gaussian(0.0).model(schedule, "v"), x, 20), x / 2) < 5e-3
