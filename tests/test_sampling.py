import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fewstep
from fewstep.arrays import NUMPY
from fewstep.executor import Run
from fewstep.program import lower
from tests.exact import SCHEDULES, Gaussian, Mixture, normal, rms

LIBRARIES = {"numpy": np.asarray, "torch": torch.from_numpy, "jax": jnp.asarray}
LINEAR, FLOW = SCHEDULES["linear"], SCHEDULES["flow"]


@pytest.mark.parametrize("shape", [(3,), (2, 5), (2, 3, 4, 4), (1, 2, 3, 4, 5)])
@pytest.mark.parametrize("library", LIBRARIES)
def test_libraries_and_shapes_agree(library, shape):
    x = normal(*shape).astype(np.float32)
    model = Gaussian().model(LINEAR, "v", threshold=fewstep.DynamicThreshold(0.7))
    given = LIBRARIES[library](x.copy())
    result = fewstep.sample(model, given, 8)
    assert type(result) is type(given) and result.dtype == given.dtype
    np.testing.assert_allclose(result, fewstep.sample(model, x.astype(float), 8), atol=2e-5)
    np.testing.assert_array_equal(given, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    def net(x, t):
        assert (x.dtype, t.dtype) == (dtype, torch.float32)
        return torch.ones_like(x)

    # Each step moves the state by less than half precision can hold.
    x = torch.full((1, 2), 16.0, dtype=dtype)
    result = fewstep.sample(fewstep.Model(net, FLOW, "velocity"), x, 500, solver="euler")
    assert result.dtype == dtype and result.tolist() == [[15, 15]]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_seed_for_each_sample_ignores_the_batch(library):
    model, x = Gaussian().model(FLOW), LIBRARIES[library](normal(4, 6).astype(np.float32))
    together = fewstep.sample(model, x, 6, solver="sde-dpmpp-2m", seed=[5, 6, 7, 8])
    alone = fewstep.sample(model, x[2:3], 6, solver="sde-dpmpp-2m", seed=[7])
    other = fewstep.sample(model, x[2:3], 6, solver="sde-dpmpp-2m", seed=[8])
    np.testing.assert_allclose(alone, together[2:3], atol=1e-6)
    assert rms(alone, other) > 0.05


def test_a_seed_does_not_replay_the_start_noise():
    x = torch.randn(1, 4000, generator=torch.Generator().manual_seed(3))
    result = fewstep.sample(Gaussian().model(FLOW), x, 2, solver="ddpm", seed=3)
    assert abs(np.corrcoef(x[0], result[0])[0, 1]) < 0.1


@pytest.mark.parametrize("name", SCHEDULES)
def test_part_way_start(name):
    schedule, problem = SCHEDULES[name], Gaussian()
    start = round(float(schedule.time_at(0.0)), 0 if schedule.discrete else 3)
    x = schedule.add_noise(normal(3, 2, seed=1), normal(3, 2), start)
    result = fewstep.sample(problem.model(schedule, "noise"), x, 25, start=start)
    assert problem.times[0] == start
    assert rms(result, problem.solution(x, schedule.level(start), schedule.clean)) < 2e-3


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(
    ("solver", "predicts"), [("auto", "data"), ("dpm-2", "noise"), ("heun", "v")]
)
def test_inversion_returns_the_noise(name, solver, predicts):
    problem, x = Mixture.random(4), normal(3, 4)
    model = problem.model(SCHEDULES[name], predicts)
    data = fewstep.sample(model, x, 200, solver=solver)
    assert rms(fewstep.invert(model, data, 200, solver=solver), x) < 0.02
    assert len(problem.times) == 400


@pytest.mark.parametrize("name", ["sd", "ve", "flow"])
def test_the_default_inverts_better_than_ddim(name):
    model, x = Mixture.random(4).model(SCHEDULES[name]), normal(8, 4)
    data = fewstep.sample(model, x, 100)
    auto, ddim = (rms(fewstep.invert(model, data, 5, solver=s), x) for s in ("auto", "ddim"))
    assert auto < 0.7 * ddim


def test_trajectory_and_progress(capsys):
    problem, x = Gaussian(), normal(2, 3)
    steps = fewstep.trajectory(problem.model(LINEAR, "noise"), x, 5, progress=True)
    assert "sampling" in capsys.readouterr().err
    assert [step.time for step in steps] == [*problem.times[1:], 0.0]
    np.testing.assert_allclose(steps[0].data, problem.denoise(x, *LINEAR.level(1)[1:]), atol=1e-9)
    np.testing.assert_array_equal(steps[-1].x, fewstep.sample(problem.model(LINEAR, "noise"), x, 5))


def test_gradients_only_when_asked_for():
    model, x = Gaussian().model(LINEAR), torch.tensor(normal(2, 3), requires_grad=True)
    assert not fewstep.sample(model, x, 5).requires_grad
    assert torch.autograd.gradcheck(lambda x: fewstep.sample(model, x, 5, grad=True), x)


def test_a_network_may_reuse_its_output_buffer():
    inner, buffer = Gaussian().model(LINEAR), torch.empty(2, 3)
    reusing, x = (
        fewstep.Model(lambda x, t: buffer.copy_(inner.net(x, t)), LINEAR, "data"),
        torch.ones(2, 3),
    )
    torch.testing.assert_close(fewstep.sample(reusing, x, 8), fewstep.sample(inner, x, 8))


@pytest.mark.parametrize(
    ("solver", "held"),
    [("ddim", 0), ("heun", 1), ("dpmpp-2m", 1), ("dpmpp-3s", 2), ("unipc-2", 2), ("auto", 4)],
)
def test_a_run_holds_only_what_it_will_read(solver, held):
    plan, x = fewstep.plan_for(Gaussian().model(LINEAR), 1000, solver=solver), normal(1, 2)
    assert max(len(row.history) for row in plan.rows) == held + 1
    run, most = Run(lower(plan, LINEAR, "noise", False, NUMPY, x), NUMPY, (None, None)), 0
    for _ in range(plan.nfe):
        run.step(x, x)
        most = max(most, len(run._stored))
    assert most == held and not run._stored
    assert fewstep.plan_for(Gaussian().model(LINEAR), 1000, solver=solver) is plan


@pytest.mark.parametrize("solver", ["auto", "sde-dpmpp-2m"])
def test_jax_jit(solver):
    model = fewstep.Model(lambda x, t: jnp.tanh(x) * t[:, None], FLOW, "velocity")

    def draw(x, key):
        return fewstep.sample(model, x, 5, solver=solver, seed=key)

    arguments = jnp.asarray(normal(2, 3)), jax.random.key(0)
    np.testing.assert_allclose(jax.jit(draw)(*arguments), draw(*arguments), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nfe": 5, "solver": "dpmp-2m"}, "Did you mean 'dpm"),
        ({"nfe": 5, "grid": "karas"}, "Did you mean 'karras'"),
        ({"nfe": 0}, "between 1 and 10,000"),
        ({"nfe": 10**9}, "between 1 and 10,000"),
        ({"nfe": 2.5}, "whole number"),
        ({}, "Give nfe"),
        ({"grid": [0.2, 0.9]}, "out of order"),
        ({"grid": [0.9, 0.9, 0.1]}, "out of order"),
        ({"grid": [999, 0]}, "out of range"),
        ({"grid": [1, float("nan")]}, "out of range"),
        ({"grid": [1.0]}, "step boundaries"),
        ({"nfe": 3, "grid": [1, 0.5, 0.1], "solver": "dpm-2"}, "makes 4 calls"),
        ({"nfe": 3, "start": 0.2, "end": 0.5}, "noisier"),
        ({"nfe": 3, "solver": "ddpm", "seed": [1]}, "1 seeds for a batch of 2"),
        ({"nfe": 3, "solver": "ddpm", "seed": 1.5}, "A seed is an int"),
        ({"nfe": 3, "cond": [1, 2, 3]}, "3 entries for a batch of 2"),
    ],
)
def test_bad_requests_fail_before_any_call(options, message):
    problem = Gaussian()
    with pytest.raises(ValueError, match=message):
        fewstep.sample(problem.model(LINEAR), normal(2, 3), **options)
    assert not problem.times


def test_names_may_be_typed_loosely():
    model, x = Gaussian().model(LINEAR), normal(2, 3)
    loose = fewstep.sample(model, x, np.int64(4), solver="DPM++ 2M", grid="Karras")
    np.testing.assert_array_equal(
        loose, fewstep.sample(model, x, 4, solver="dpmpp-2m", grid="karras")
    )


@pytest.mark.parametrize("threshold", [None, fewstep.Clip(), fewstep.DynamicThreshold()])
@pytest.mark.parametrize("library", LIBRARIES)
def test_nan_is_never_silent(library, threshold):
    model = fewstep.Model(
        lambda x, t: x * (np.nan if t[0] > 0.9 else 1), LINEAR, threshold=threshold
    )
    with pytest.raises(FloatingPointError, match="NaN"):
        fewstep.sample(model, LIBRARIES[library](normal(2, 3)), 4)


def test_bad_outputs_and_inputs():
    x = torch.zeros(2, 3)
    with pytest.raises(ValueError, match=r"shape \(2, 1\) for a state of shape \(2, 3\)"):
        fewstep.sample(fewstep.Model(lambda x, t: x[:, :1], LINEAR), x, 2)
    with pytest.raises(TypeError, match="net returned tuple"):
        fewstep.sample(fewstep.Model(lambda x, t: (x,), LINEAR), x, 2)
    with pytest.raises(ValueError, match="floating-point"):
        fewstep.sample(Gaussian().model(LINEAR), x.long(), 2)
    with pytest.raises(ValueError, match="stochastic"):
        fewstep.invert(Gaussian().model(LINEAR), x, 2, solver="ddpm")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("solver", ["dpmpp-2m", "auto"])
def test_a_large_state_is_summed_like_a_small_one(solver, layout):
    model = Gaussian().model(SCHEDULES["sd"], "noise")
    x = torch.from_numpy(normal(2, 4, 96, 96)).float().contiguous(memory_format=layout)
    results = []
    for given in (x, x[:, :, :4].clone()):
        with torch.autocast("cpu"):
            result = fewstep.sample(model, given.requires_grad_(), 6, solver=solver, grad=True)
        results.append(torch.stack([result, *torch.autograd.grad(result.sum(), given)]))
    torch.testing.assert_close(results[0][..., :4, :], results[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
@pytest.mark.parametrize("solver", ["auto", "dpm-adaptive"])
def test_a_network_may_write_to_its_input_and_reuse_its_output(array, solver):
    clean, x = Gaussian().model(SCHEDULES["sd"], "noise"), array(normal(4, 8))
    buffer = array(normal(4, 8))

    def net(x, t):
        buffer[:] = clean.net(x, t)
        x *= 0
        return buffer

    result = fewstep.sample(fewstep.Model(net, clean.schedule), x, 60, solver=solver)
    np.testing.assert_array_equal(x, normal(4, 8))
    np.testing.assert_array_equal(result, fewstep.sample(clean, x, 60, solver=solver))


def test_jax_seeds_for_each_sample():
    model, x = Gaussian().model(SCHEDULES["flow"]), jnp.ones((3, 4))

    def draw(seed):
        return fewstep.sample(model, x, 3, solver="ddpm", seed=seed)

    np.testing.assert_array_equal(draw(jnp.arange(3)), draw([0, 1, 2]))
    for key in (jax.random.key(0), jax.random.PRNGKey(0)):
        keys = jax.random.split(key, 3)
        np.testing.assert_array_equal(draw(keys), draw(list(keys)))
        np.testing.assert_array_equal(draw(key), draw(jax.random.key(0)))


def test_values_from_pytorch_count_as_numbers():
    def draw(number, times):
        model = Gaussian().model(fewstep.LinearVP(number(0.125), number(20.0)))
        x = fewstep.sample(model, normal(2, 4), 4, grid=fewstep.Karras(number(5.0)))
        return fewstep.sample(model, x, grid=times([0.6, 0.3, 0.0]), start=0.6)

    np.testing.assert_allclose(draw(torch.tensor, torch.tensor), draw(float, list), rtol=1e-5)


def test_a_flow_starts_from_pure_noise_on_the_leading_grid():
    model = Gaussian().model(SCHEDULES["shifted"])
    assert fewstep.plan_for(model, 5, grid="leading").levels == fewstep.plan_for(model, 5).levels


def test_slips_that_are_named_at_once():
    problem, schedule = Gaussian(), SCHEDULES["linear"]
    model, x = problem.model(schedule), normal(2, 4)
    for options in ({"threshold": 1.0}, {"threshold": fewstep.Clip}, {"guidance": 7.5}):
        with pytest.raises(TypeError, match="must be one such as"):
            problem.model(schedule, **options)
    with pytest.raises(ValueError, match="until must be noisier"):
        fewstep.invert(model, x, 5, until=schedule.t_low)
    with pytest.raises(ValueError, match="step boundaries"):
        fewstep.sample(model, x, grid=range(10**12))
    with pytest.raises(ValueError, match="offset"):
        fewstep.Leading(-1)
    assert not problem.times
