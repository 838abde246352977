"""How the default calibration aims its calls, and picks among grids."""

from types import SimpleNamespace

import numpy as np
import pytest

import fewstep
from fewstep.bands import Bands, Layout
from fewstep.calibration import banded
from fewstep.calibration.search import Search, _Profile
from fewstep.calibration.slips import Response, inflation, response_sums
from fewstep.calibration.space import Space
from fewstep.processes import Processes
from tests.exact import SCHEDULES, normal, rms
from tests.test_calibration import MIXTURE, NOISE, SHAPE, calibrate

FLOW = SCHEDULES["flow"]


def test_opposite_slips_cancel(monkeypatch):
    mixing = normal(32, 32) / 2  # rough enough for slips to set the error, not the weights' bound

    def net(x, t):
        return np.tanh(x.reshape(len(x), -1) @ mixing).reshape(x.shape)

    model = fewstep.Model(net, FLOW, "velocity")

    def error():
        result = fewstep.sample(model, NOISE, solver=calibrate(model, nfe=7))
        return rms(result, fewstep.sample(model, NOISE, 200))

    aimed = error()
    monkeypatch.setattr("fewstep.calibration.slips.MOST_FEEDBACK", 0.0)
    assert aimed < 0.9 * error()


def test_a_plan_opens_where_the_model_was_asked(monkeypatch):
    measured, opening = {FLOW.t_noise}, banded._opening

    def noted(job, level, seeds):
        measured.add(level.time)
        return opening(job, level, seeds)

    monkeypatch.setattr(banded, "_opening", noted)
    plans = calibrate(MIXTURE.model(FLOW), nfe=[4, 6, 8]).plans.values()
    assert {FLOW.t_noise} != {plan.levels[0].time for plan in plans} <= measured


def test_surplus_noise_vanishes_with_the_error():
    start, end = FLOW.level(0.3), FLOW.level(0.2)
    none, slight, most = (inflation(start, end, miss) for miss in (0.0, 1e-5, 1.0))
    assert none == 0 < slight < 1e-4 < most < 0.02


def test_a_known_response_is_recovered():
    space, level = Space(Bands.of(Layout.of(SHAPE)), Processes()), FLOW.level(0.5)
    slip, other = normal(2, 4000, 32)
    response = Response.of(response_sums(slip, 2 * slip + other, space), level)
    np.testing.assert_allclose(response.gains, 2 * level.alpha, rtol=0.03)
    assert response.scatter == pytest.approx(0.5, rel=0.03)


def test_a_lucky_measurement_leaves_no_notch():
    profile = _Profile(np.ones((100, 1)), most=2)
    profile.learn((40,), np.array([[0.2]]))
    profile.learn((41,), np.array([[0.8]]))
    np.testing.assert_allclose(profile.values[39:43], 0.5, atol=0.02)
    assert profile.values[-1] == pytest.approx(1)


def picked(guesses, errors, chance):
    surrogate = SimpleNamespace(log_error=guesses.get, levels=range(100))
    search = Search(surrogate, surrogate, 1, chance)
    search.errors.update(errors)
    return search.best()


def test_a_noisy_trial_overrules_only_a_slight_preference():
    errors = {(10,): 1.06, (12,): 1.0}
    assert picked({(10,): 0.0, (12,): 0.1}, errors, chance=0.0) == (12,)
    assert picked({(10,): 0.0, (12,): 0.1}, errors, chance=0.07) == (10,)
    assert picked({(10,): 0.0, (12,): 0.005}, errors, chance=0.07) == (12,)


def test_like_grids_pool_their_trials():
    errors = {(10,): 1.1, (11,): 0.95, (12,): 1.1, (50,): 1.0, (51,): 1.0}
    assert picked(dict.fromkeys(errors, 0.0), errors, chance=0.07)[0] >= 50
