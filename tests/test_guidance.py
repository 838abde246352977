import numpy as np
import pytest
import torch
import torch.utils.checkpoint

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


@pytest.mark.parametrize(
    ("cond", "null"),
    [
        (torch.ones(3, 2).half(), torch.zeros(2)),
        (torch.ones(3, 2), np.zeros((1, 2))),
        (torch.ones(3, 2), [0, 0]),
        (torch.ones(3, 2, dtype=torch.bool), 0),
    ],
)
def test_null_takes_the_type_of_the_conditions(cond, null):
    seen, guidance = [], fewstep.ClassifierFree(3, null)
    model = fewstep.Model(lambda x, t, c: seen.append(c) or x, LINEAR, guidance=guidance)
    fewstep.sample(model, X, 1, cond=cond)
    torch.testing.assert_close(seen[0], torch.cat([cond, torch.zeros_like(cond)]))


@pytest.mark.parametrize(("null", "message"), [(None, "not None"), ([0, 0, 0], "has shape")])
def test_a_null_that_fits_no_condition(null, message):
    model = fewstep.Model(lambda x, t, c: x, LINEAR, guidance=fewstep.ClassifierFree(3, null))
    with pytest.raises(ValueError, match=message):
        fewstep.sample(model, X, 1, cond=torch.ones(3, 2))


@pytest.mark.parametrize(
    ("name", "interval"),
    [
        ("sd", (0.2, 0.9)),
        ("sd", (0, 1)),
        ("flow", (200, 800)),
        ("flow", (0.5,)),
        ("ve", (np.nan, 1)),
    ],
)
def test_an_interval_that_would_switch_guidance_off(name, interval):
    with pytest.raises(ValueError, match="model time"):
        Gaussian().model(SCHEDULES[name], guidance=fewstep.ClassifierFree(3, 0, interval=interval))


def classified(log_prob, x=X, **options):
    guidance = fewstep.ClassifierGuidance.from_log_prob(log_prob, 1.0)
    model = fewstep.Model(
        lambda x, t: x.tanh().to(torch.bfloat16), LINEAR, "data", guidance=guidance
    )
    return fewstep.sample(model, x, 3, cond=torch.ones(3), start=0.3, **options)


def test_classifiers_as_people_write_them():
    def plain(x, t, cond):
        assert x.dtype == X.dtype
        return x.sin().sum(1) * cond

    def checkpointed(*arguments):
        return torch.utils.checkpoint.checkpoint(plain, *arguments, use_reentrant=False)

    expected = classified(plain)
    torch.testing.assert_close(classified(checkpointed), expected)
    with torch.inference_mode():
        torch.testing.assert_close(classified(plain), expected)
    with pytest.raises(ValueError, match="no_grad"):
        classified(torch.no_grad()(plain))
    with pytest.raises(ValueError, match="one number for each sample"):
        classified(lambda x, t, cond: x.log_softmax(1))


def test_gradients_pass_through_a_classifier():
    guidance = fewstep.ClassifierGuidance.from_log_prob(lambda x, t, c: x.sin().sum(1), 1.0)
    model = Gaussian().model(LINEAR, guidance=guidance)
    assert torch.autograd.gradcheck(
        lambda x: fewstep.sample(model, x, 2, start=0.3, grad=True), X.clone().requires_grad_()
    )
