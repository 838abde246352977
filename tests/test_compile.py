"""The whole loop as one graph, with nothing read back from the device."""

import diffusers as d
import numpy as np
import pytest
import torch

import fewstep
from tests.exact import SCHEDULES, Mixture

SOURCE = d.DDPMScheduler(100, beta_schedule="squaredcos_cap_v2")


def net(x, t, cond=None):
    shift = 0 if cond is None else cond.reshape(-1, 1, 1)
    return torch.tanh(x + shift) * (1 + t.reshape(-1, 1, 1) / 100) / 2


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.fixture(scope="module")
def tuned():
    model = Mixture.random(32).model(fewstep.DiscreteVP(SOURCE.betas), threshold=fewstep.Clip())
    calibration = fewstep.calibrate(model, (16, 2), 4, samples=512, progress=False)
    assert any(row.recall for row in calibration.plans[4].rows)
    return calibration


@pytest.mark.parametrize("solver", ["auto", "dpm-2", "DPM++ 2M", "ddpm", "tuned"])
def test_sample(solver, tuned):
    model = fewstep.Model(net, fewstep.DiscreteVP(SOURCE.betas), "v", threshold=fewstep.Clip())
    solver, x = tuned if solver == "tuned" else solver, torch.randn(3, 16, 2)

    def draw(x):
        return fewstep.sample(model, x, 4, solver=solver)

    results = []
    for function in (compiled(draw), draw):
        torch.manual_seed(0)
        results.append(function(x))
    torch.testing.assert_close(*results)


def test_guided_sample_follows_its_arguments():
    def draw(model, x, nfe):
        return fewstep.sample(model, x, nfe, cond=torch.ones(3))

    fast, x = compiled(draw), torch.randn(3, 16, 2)
    options = {
        "guidance": fewstep.ClassifierFree(3.0, 0.0, 0.5),
        "threshold": fewstep.DynamicThreshold(),
    }
    for name in ("flow", "linear"):
        model = fewstep.Model(net, SCHEDULES[name], "v", **options)
        torch.testing.assert_close(fast(model, x, 3), draw(model, x, 3))


@pytest.mark.parametrize("solver", ["auto", "tuned"])
@pytest.mark.parametrize("inside", [True, False])
def test_a_policy_loop_round_the_scheduler(solver, inside, tuned):
    scheduler = fewstep.Scheduler.from_config(
        SOURCE.config, solver=tuned if solver == "tuned" else solver
    )
    scheduler.set_timesteps(4)

    def act(x):
        if inside:
            scheduler.set_timesteps(4)
        for t in scheduler.timesteps:
            output = net(x, t.expand(len(x)))
            x = (
                scheduler.step(output, t, x).prev_sample
                if inside
                else scheduler.step(output, t, x, return_dict=False)[0]
            )
        return x

    fast = compiled(act)
    for x in torch.randn(2, 3, 16, 2):
        torch.testing.assert_close(fast(x), act(x))


def test_no_step_reads_a_value():
    """A tensor on the meta device has none to read."""
    x = torch.empty(3, 16, 2, device="meta")
    model = fewstep.Model(net, SCHEDULES["sd"], threshold=fewstep.DynamicThreshold())
    assert fewstep.sample(model, x, 5, solver="sde-dpmpp-2m").shape == x.shape
    scheduler = fewstep.Scheduler.from_config(SOURCE.config)
    scheduler.set_timesteps(5, device="meta")
    for t in scheduler.timesteps:
        x = scheduler.step(x, t, x).prev_sample
    assert x.is_meta


@pytest.mark.parametrize("shape", [(2, 60, 60), (2, 3, 30, 60)])
def test_a_large_state_with_linear_weights(shape):
    model = fewstep.Model(lambda x, t: x.tanh(), SCHEDULES["linear"], "v")
    calibration = fewstep.calibrate(model, shape, 3, samples=8, progress=False)
    assert calibration.scores[3].fitted

    def draw(x):
        return fewstep.sample(model, x, solver=calibration)

    x = torch.randn(10, *shape)  # enough rows for the product to run as a convolution
    torch.testing.assert_close(compiled(draw)(x), draw(x))
    on_numpy = fewstep.Model(lambda x, t: np.tanh(x), SCHEDULES["linear"], "v")
    expected = fewstep.sample(on_numpy, x.numpy(), solver=calibration)
    np.testing.assert_allclose(draw(x), expected, atol=1e-3)
