"""The non-linear terms that small states get."""

from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fewstep
from fewstep.calibration import nonlinear
from fewstep.conditions import are_labels
from tests.exact import SCHEDULES, Mixture, normal, rms
from tests.test_cli import in_two_processes

SHAPE, FLOW = (16, 2), SCHEDULES["flow"]
MIXTURE, NOISE = Mixture.random(32, components=4), normal(128, *SHAPE, seed=9)


def two_modes(x, t):
    """Roughly the denoiser of data near all ones or all minus ones, in any array library."""
    beta = t.reshape((-1, 1))
    rows, alpha = x.reshape((len(x), -1)), 1 - beta
    variance = (alpha / 2) ** 2 + beta**2
    evidence = alpha * rows.sum(1)[:, None] / variance
    mode = evidence / (1 + evidence**2) ** 0.5
    return (mode + alpha / 4 / variance * (rows - alpha * mode)).reshape(x.shape)


PORTABLE = fewstep.Model(two_modes, FLOW, "data")


def calibrate(model, shape=SHAPE, nfe=4, **options):
    defaults = {"like": np.zeros(1, np.float32), "samples": 512, "progress": False}
    return fewstep.calibrate(model, shape, nfe, **defaults | options)


def corrected(calibration):
    rows = [row for plan in calibration.plans.values() for row in plan.rows]
    return all(row.gate for row in rows) and any(row.recall for row in rows)


def calibrate_with_recalls(**options):
    """On this easy model, a recall would earn its place only by chance."""
    with mock.patch.object(nonlinear, "LEAST_GAIN", -np.inf):
        return calibrate(PORTABLE, **options)


@pytest.fixture(scope="module")
def portable():
    calibration = calibrate_with_recalls()
    assert corrected(calibration)
    return calibration


def test_they_beat_linear_weights_on_new_noise(monkeypatch):
    model, exact = MIXTURE.model(FLOW), MIXTURE.solution(NOISE, FLOW.level(1), FLOW.clean)
    with_them = calibrate(model, samples=1024)
    monkeypatch.setattr(nonlinear, "LARGEST_CORRECTED", 0)
    without = calibrate(model, samples=1024)
    assert corrected(with_them) and not corrected(without)
    errors = [rms(fewstep.sample(model, NOISE, solver=c), exact) for c in (with_them, without)]
    assert errors[0] < 0.85 * errors[1]


def test_a_few_conditions_are_not_learnt_by_heart():
    def net(x, t, means):
        _, alpha, beta = FLOW.level(t[0])
        return means + MIXTURE.denoise(x - alpha * means, alpha, beta)

    model, means = fewstep.Model(net, FLOW, "data"), normal(132, *SHAPE, seed=1).astype("f4")
    listed, new = means[:4], means[4:]
    exact = new + MIXTURE.solution(NOISE, FLOW.level(1), FLOW.clean)
    with_them, without = (calibrate(model, cond=listed, samples=n) for n in (512, 255))
    errors = [
        rms(fewstep.sample(model, NOISE, solver=c, cond=new), exact) for c in (with_them, without)
    ]
    assert errors[0] < 1.2 * errors[1]


def test_only_whole_numbers_are_labels():
    assert all(map(are_labels, [range(3), [1], np.arange(3), {"y": torch.arange(3)}]))
    others = [None, ["a"], [0.5], torch.ones(3), torch.ones(3, 2).long(), {"y": [1], "z": [0.1]}]
    assert not any(map(are_labels, others))


def test_every_library_and_batch_size_agree(portable):
    def draw(x):
        return fewstep.sample(PORTABLE, x, solver=portable)

    expected, x = draw(NOISE), NOISE.astype(np.float32)
    with torch.autocast("cpu"):
        results = draw(x), draw(torch.from_numpy(x)).numpy(), jax.jit(draw)(jnp.asarray(x))
    for result in (*results, draw(x[:1])):
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, expected[: len(result)], atol=5e-4)


def test_gradients(portable):
    x = torch.tensor(NOISE[:1], requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: fewstep.sample(PORTABLE, x, solver=portable, grad=True), x, fast_mode=True
    )


@pytest.mark.parametrize(
    "shape, nfe", [((1, 16, 16), [2]), ((1, 16, 16), [9, 31, 32]), ((16, 8, 8), [5, 10])]
)
def test_the_file_is_under_a_megabyte_and_loses_nothing(shape, nfe, tmp_path, monkeypatch):
    monkeypatch.setattr("fewstep.calibration.banded._trials", lambda samples: (samples, 1))
    monkeypatch.setattr("fewstep.calibration.search.Search._descend", lambda _, loss, even: even)
    calibration = calibrate_with_recalls(shape=shape, nfe=nfe, samples=256)
    assert all(row.recall for plan in calibration.plans.values() for row in plan.rows)
    calibration.save(tmp_path / "c")
    assert (tmp_path / "c").stat().st_size < 1e6
    x, loaded = normal(4, *shape), fewstep.load(tmp_path / "c")
    np.testing.assert_array_equal(
        *(fewstep.sample(PORTABLE, x, nfe[0], solver=c) for c in (calibration, loaded))
    )


def test_a_file_of_format_1_still_samples():
    stored = fewstep.load(Path(__file__).parent / "format-1.safetensors")
    assert stored.threshold == fewstep.Clip(5) and corrected(stored)
    x = normal(512, 2, 2, 2, seed=3)
    result = fewstep.sample(PORTABLE, x, solver=stored)
    assert rms(result, fewstep.sample(PORTABLE, x, 60)) < stored.scores[2].error
    np.testing.assert_allclose(
        result[0, 0], [[0.105238, -2.192602], [-0.699747, -1.193627]], atol=1e-6
    )


def test_a_file_of_format_2_still_samples():
    stored = fewstep.load(Path(__file__).parent / "format-2.safetensors")
    result = fewstep.sample(PORTABLE, normal(512, 2, 2, 2, seed=3), solver=stored)
    np.testing.assert_allclose(
        result[0, 0], [[0.116499, -2.181556], [-0.695111, -1.188257]], atol=1e-6
    )


def test_two_processes_match_one(portable, tmp_path, monkeypatch):
    """The trials fill one batch, so one process has no share of them."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent))
    (tmp_path / "script.py").write_text(
        "import sys\n"
        "from fewstep.cli.loading import launched_processes\n"
        "from tests.test_corrections import calibrate_with_recalls\n"
        "with launched_processes() as processes:\n"
        "    calibrate_with_recalls(distributed=True).save(f'{sys.argv[1]}/{processes.rank}')\n"
    )
    in_two_processes(tmp_path / "script.py", tmp_path)
    expected = fewstep.sample(PORTABLE, NOISE, solver=portable)
    for rank in "01":
        result = fewstep.sample(PORTABLE, NOISE, solver=fewstep.load(tmp_path / rank))
        assert rms(result, expected) < 0.05 * portable.scores[4].error


def test_they_narrow_the_guidance_that_is_served(portable):
    portable.check_guidance({"scale": 1.5})
    with pytest.raises(ValueError, match=r"up to scale 1\.5"):
        portable.check_guidance({"scale": 2})
