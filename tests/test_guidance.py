import numpy as np
import pytest
import torch

import fewstep
from tests.exact import SCHEDULES, TARGETS, Gaussian, normal, rms

LINEAR = SCHEDULES["linear"]
X = torch.tensor(normal(3, 4))


def conditional(rows):
    """The condition is the mean of the data."""

    def net(x, t, mean):
        rows.append(len(x))
        mean = mean["mean"] if isinstance(mean, dict) else torch.as_tensor(mean, dtype=x.dtype)
        return Gaussian(mean.reshape(-1, 1)).denoise(x, *LINEAR.level(float(t[0]))[1:])

    return net


@pytest.mark.parametrize(
    ("cond", "null"),
    [(torch.ones(3), 0.25), ([1.0] * 3, 0.25), ({"mean": torch.ones(3)}, {"mean": 0.25})],
)
def test_classifier_free_is_one_batched_call(cond, null):
    rows = []
    model = fewstep.Model(
        conditional(rows), LINEAR, "data", guidance=fewstep.ClassifierFree(3, null)
    )
    expected = fewstep.sample(Gaussian(0.25 + 3 * 0.75).model(LINEAR), X, 6)
    torch.testing.assert_close(fewstep.sample(model, X, 6, cond=cond), expected)
    assert rows == [6] * 6


def test_an_interval_saves_evaluations_and_they_are_reported():
    rows, guidance = [], fewstep.ClassifierFree(3, 0.0, interval=(0.3, 0.7))
    model = fewstep.Model(conditional(rows), LINEAR, "data", guidance=guidance)
    fewstep.sample(model, X, 5, grid="trailing", cond=torch.ones(3))
    assert rows == [3, 3, 6, 6, 3]
    assert model.evaluations(fewstep.plan_for(model, 5, grid="trailing")) == 7


def test_rescale_restores_the_conditional_spread():
    guidance = fewstep.ClassifierFree(5, 0.0, rescale=1.0)
    model = fewstep.Model(lambda x, t, c: x * c[:, None], LINEAR, "data", guidance=guidance)
    torch.testing.assert_close(fewstep.sample(model, X, 1, cond=torch.ones(3)), X)


@pytest.mark.parametrize("predicts", TARGETS)
def test_classifier_guidance_reaches_the_class(predicts):
    def log_prob(x, t, mean):  # log p(x | class) - log p(x), for two Gaussians
        _, alpha, beta = LINEAR.level(float(t[0]))
        gap = (x - alpha * 0.3) ** 2 - (x - alpha * mean[:, None]) ** 2
        return gap.sum(1) / (2 * (0.25 * alpha**2 + beta**2))

    guidance = fewstep.ClassifierGuidance.from_log_prob(log_prob, 1.0)
    model = Gaussian(0.3).model(LINEAR, predicts, guidance=guidance)
    guided = fewstep.sample(model, X, 10, cond=torch.full((3,), -1.0))
    assert rms(guided, fewstep.sample(Gaussian(-1.0).model(LINEAR), X, 10)) < 1e-6


@pytest.mark.parametrize("solver", fewstep.SOLVERS)
def test_clipping_holds_the_result_in_range(solver):
    model = Gaussian(0.5, 2.0).model(LINEAR, "noise", threshold=fewstep.Clip(0.8))
    assert fewstep.sample(model, X, 6, solver=solver, seed=0).abs().max() <= 0.8


def test_dynamic_thresholding_uses_each_samples_quantile():
    data = normal(3, 50) * [[0.1], [2], [30]]
    limit = np.quantile(abs(data), 0.9, axis=1, keepdims=True).clip(1, 10)
    result = fewstep.DynamicThreshold(0.9, 10)(torch.tensor(data))
    np.testing.assert_allclose(result, data.clip(-limit, limit) / limit)
