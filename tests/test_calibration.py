from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch
from scipy.fft import dctn, idctn

import fewstep
from fewstep.arrays import NUMPY, TORCH
from fewstep.bands import Bands, Layout, Transform
from fewstep.calibration import METHODS, banded
from fewstep.calibration.teacher import Teacher, combined, teacher_plan
from fewstep.conditions import spread_rows
from fewstep.model_subject import ModelSubject, seeded_noise
from tests.exact import LINEAR_BETAS, SCHEDULES, Gaussian, Mixture, guided_classes, normal, rms

SHAPE, LIKE = (2, 4, 4), np.zeros(1, np.float32)
MIXTURE, NOISE = Mixture.random(32, components=4), normal(64, *SHAPE, seed=9)


def calibrate(model, shape=SHAPE, nfe=5, **options):
    return fewstep.calibrate(
        model, shape, nfe, **{"like": LIKE, "samples": 128, "progress": False} | options
    )


@pytest.fixture(scope="module")
def tuned():
    return calibrate(MIXTURE.model(SCHEDULES["sd"], "noise"), nfe=[4, 6])


@pytest.mark.parametrize("name", ["linear", "sd", "ve", "flow", "reversed", "zero-snr"])
def test_beats_twice_the_calls_of_unipc(name):
    schedule = SCHEDULES[name]
    model, top = MIXTURE.model(schedule), schedule.level(schedule.t_noise)
    exact = MIXTURE.solution(NOISE * schedule.prior_scale(top), top, schedule.clean)
    calibration = calibrate(model)
    MIXTURE.times.clear()
    error = rms(fewstep.sample(model, NOISE, 5, solver=calibration), exact)
    assert len(MIXTURE.times) == 5
    assert error < rms(fewstep.sample(model, NOISE, 10, solver="unipc-2"), exact)
    assert calibration.scores[5].error == pytest.approx(error, rel=0.5)


@pytest.mark.parametrize("name", ["sd", "flow"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_improves_and_survives_its_file(method, name, tmp_path):
    model = Gaussian(0.3, 0.2).model(SCHEDULES[name], "v")
    calibration = calibrate(model, method=method)
    exact = Gaussian(0.3, 0.2).solution(NOISE, calibration.top, model.schedule.clean)
    result = fewstep.sample(model, NOISE, solver=calibration)
    assert rms(result, exact) < 0.5 * rms(fewstep.sample(model, NOISE, 5), exact)
    calibration.save(tmp_path / "c.safetensors")
    loaded = fewstep.load(tmp_path / "c.safetensors")
    np.testing.assert_allclose(fewstep.sample(model, NOISE, solver=loaded), result, atol=1e-4)
    assert (loaded.scores, str(loaded)) == (calibration.scores, str(calibration))


def test_v3_statistics_of_a_gaussian():
    from tqdm import tqdm

    from fewstep.calibration.job import Job
    from fewstep.calibration.statistics import estimate
    from fewstep.processes import Processes
    from fewstep.store import Store

    subject = ModelSubject(Gaussian(0.0, 0.5).model(SCHEDULES["ve"]), SHAPE, like=LIKE)
    job = Job(subject, Store(None, subject), Processes(), tqdm(total=0, disable=True), range(8))
    teacher = Teacher(teacher_plan(subject, 40))
    statistics = estimate(job, teacher, [teacher.record(job, job.seeds)])
    exact = 1 / (1 + 0.25 * np.exp(2 * statistics.lam))
    np.testing.assert_allclose(statistics.linear[:, 0, 0, 0], exact, atol=0.03)


@pytest.mark.parametrize("name", ["linear", "flow"])
def test_the_teacher_is_accurate_between_its_calls(name):
    schedule, problem = SCHEDULES[name], Gaussian()
    subject = ModelSubject(problem.model(schedule), SHAPE, like=LIKE)
    teacher = Teacher(teacher_plan(subject, 40))
    steps = list(subject.steps(teacher.plan, range(4)))
    record = np.stack([steps[0][0], *(step[1] for step in steps), steps[-1][2]])
    for level in schedule.levels([0.93, 0.5, 0.123, 0.02, 0]):
        exact = problem.solution(seeded_noise(SHAPE, range(4)), teacher.levels[0], level)
        assert rms(combined(teacher.state_weights(level), record), exact) < 2e-4


@pytest.mark.parametrize(
    "shape",
    [
        *[(), (7,), (200,), (16, 2), (2, 1030), (6, 6, 3), (20, 4, 6), (2, 3, 4, 5)],
        *[(2, 50, 60), (2, 2, 30, 60)],  # with a band for the rest
    ],
)
def test_any_shape_of_state(shape):
    model = Gaussian().model(SCHEDULES["flow"])
    calibration, x = calibrate(model, shape, 3, samples=32), normal(2, *shape)
    assert rms(fewstep.sample(model, x, solver=calibration), 0.3 + 0.5 * x) < 1e-3
    bands = Bands.of(Layout.of(shape))
    transform = Transform(bands.constants(NUMPY, x, whole=True), NUMPY)
    assert np.linalg.norm(transform.forward(x)) == pytest.approx(np.linalg.norm(x))
    np.testing.assert_allclose(transform.inverse(transform.forward(x)), x, atol=1e-12)


@pytest.mark.parametrize("side", [12, 64])
def test_bands_fit_what_scalar_weights_cannot(side):
    """Gaussian images whose low frequencies are stronger. At 64 there is a band for the rest."""
    lowest = np.add.outer(np.arange(side), np.arange(side)) == 0
    schedule, stds = SCHEDULES["flow"], np.where(lowest, 20.0, 0.1)

    def net(x, t):
        denoised = Gaussian(0.0, stds).denoise(
            dctn(x, axes=(2, 3), norm="ortho"), *schedule.level(t[0])[1:]
        )
        return idctn(denoised, axes=(2, 3), norm="ortho")

    model, x = fewstep.Model(net, schedule, "data"), normal(2, 2, side, side)
    exact = idctn(stds * dctn(x, axes=(2, 3), norm="ortho"), axes=(2, 3), norm="ortho")
    calibration = calibrate(model, (2, side, side), 1, samples=16)
    assert rms(fewstep.sample(model, x, solver=calibration), exact) < 0.01 * exact.std()


def test_runs_on_every_library_and_under_autocast(tuned):
    model = Gaussian().model(SCHEDULES["sd"], "v")
    expected, x = fewstep.sample(model, NOISE, 4, solver=tuned), NOISE.astype(np.float32)
    with torch.autocast("cpu"):
        for given in (x, torch.from_numpy(x), jnp.asarray(x)):
            np.testing.assert_allclose(
                fewstep.sample(model, given, 4, solver=tuned), expected, atol=2e-4
            )


def test_conditions_and_guidance():
    schedule, seen = SCHEDULES["flow"], set()

    def net(x, t, means):
        seen.update(means.tolist())
        return Gaussian(means.view(-1, 1, 1, 1)).denoise(x, *schedule.level(float(t[0]))[1:])

    def guided(scale):
        return fewstep.Model(net, schedule, "data", guidance=fewstep.ClassifierFree(scale, 0.0))

    calibration = calibrate(guided(3), nfe=3, cond=torch.tensor([-1.0, 0.5, 1.0]), like=None)
    assert seen == {-1, 0, 0.5, 1}
    x, cond = torch.tensor(NOISE), torch.full((64,), 0.25)
    assert rms(fewstep.sample(guided(3), x, solver=calibration, cond=cond), 0.75 + 0.5 * x) < 1e-3
    assert rms(fewstep.sample(guided(2), x, solver=calibration, cond=cond), 0.5 + 0.5 * x) < 1e-3
    with pytest.raises(ValueError, match="guidance up to scale 6"):
        fewstep.sample(guided(7), x, solver=calibration, cond=cond)


@pytest.mark.parametrize(
    ("fitted", "used", "refusal"),
    [
        ({"scale": 7.5}, {"scale": 3.75}, None),
        ({"scale": 7.5}, {"scale": 3.5}, "from 3.75 up to scale 15, not 3.5"),
        ({"scale": 7.5}, {}, "not 1"),
        ({"scale": 4, "rescale": 0.5}, {}, None),
        ({"scale": 4}, {"scale": 0}, None),
        ({"scale": 4, "rescale": 0.5}, {"scale": 4}, "rescale"),
        ({"scale": 3.5, "true_scale": 4}, {"scale": 3.5, "true_scale": 3}, None),
        ({"true_scale": 4}, {"true_scale": 9}, "true_scale 8"),
        ({"classifier_scale": 2}, {"classifier_scale": 1}, "classifier_scale"),
        ({"classifier_scale": 2}, {}, "classifier_scale"),
    ],
)
def test_the_guidance_that_is_served(tuned, fitted, used, refusal):
    with pytest.raises(ValueError, match=refusal) if refusal else nullcontext():
        replace(tuned, guidance=fitted).check_guidance(used)


def test_no_sample_blows_up_on_a_model_that_is_linear_within_its_modes():
    model, labels = guided_classes(512, SCHEDULES["sd"], 7.5), np.arange(480) % 12
    calibration = calibrate(model, (512,), 10, cond=np.arange(12), samples=32)
    x = normal(len(labels), 512)
    converged = fewstep.sample(model, x, 100, cond=labels)
    worst, default_worst = (
        (fewstep.sample(model, x, 10, solver=solver, cond=labels) - converged).std(1).max()
        for solver in (calibration, "auto")
    )
    assert worst < default_worst


def test_one_condition_carries_over_to_others():
    schedule = SCHEDULES["flow"]

    def net(x, t, means):
        _, alpha, beta = schedule.level(t[0])
        means = np.reshape(means, (-1, 1, 1, 1)).astype(x.dtype)
        return means + MIXTURE.denoise(x - alpha * means, alpha, beta)

    model, cond = fewstep.Model(net, schedule, "data"), [2.0] * len(NOISE)
    calibration = calibrate(model, nfe=8, cond=[0.0])
    exact = 2 + MIXTURE.solution(NOISE, schedule.level(1), schedule.clean)
    error = rms(fewstep.sample(model, NOISE, solver=calibration, cond=cond), exact)
    assert error < rms(fewstep.sample(model, NOISE, 8, cond=cond), exact)


def test_few_samples_are_spread_over_many_conditions():
    rows = spread_rows(range(2**31, 2**31 + 100), 100)
    assert sorted(rows) == list(range(100))
    assert np.diff(sorted(rows[:12])).max() < 20


def test_a_fit_that_loses_is_replaced_by_the_default(monkeypatch):
    monkeypatch.setattr(banded, "fit", lambda job, *_: {5: job.subject.plan(5, "ddim", "karras")})
    model = MIXTURE.model(SCHEDULES["linear"])
    calibration = calibrate(model)
    assert "no better" in str(calibration)
    np.testing.assert_array_equal(
        fewstep.sample(model, NOISE, solver=calibration), fewstep.sample(model, NOISE, 5)
    )


class Counting:
    def __init__(self, problem, stop_after=None):
        self.inner, self.rows, self.stop_after = problem.model(SCHEDULES["linear"]), 0, stop_after
        self.model = fewstep.Model(self, self.inner.schedule, "data")

    def __call__(self, x, t):
        self.rows += len(x)
        if self.stop_after and self.rows > self.stop_after:
            raise KeyboardInterrupt
        return self.inner.net(x, t)


@pytest.mark.parametrize("method", METHODS)
def test_the_cost_is_announced_and_counted(method, capsys):
    counter = Counting(MIXTURE)
    calibration = calibrate(counter.model, method=method, progress=True)
    announced = int(capsys.readouterr().err.split("at most ")[1].split()[0].replace(",", ""))
    assert counter.rows == calibration.evaluations <= announced


def test_the_default_cost_on_a_cifar_sized_model(capsys):
    with pytest.raises(KeyboardInterrupt):
        fewstep.calibrate(Counting(Gaussian(), 1).model, (3, 32, 32), [5, 10])
    assert int(capsys.readouterr().err.split("at most ")[1].split()[0].replace(",", "")) <= 8000


def test_an_interrupted_run_resumes_and_another_model_starts_afresh(tmp_path):
    options = {"resume": tmp_path, "batch_size": 32}
    whole = calibrate(Counting(MIXTURE).model, batch_size=32)
    with pytest.raises(KeyboardInterrupt):
        calibrate(Counting(MIXTURE, stop_after=6800).model, **options)
    second, other = Counting(MIXTURE), Counting(Gaussian())
    assert calibrate(second.model, **options).scores == whole.scores
    assert second.rows < whole.evaluations - 6400
    assert calibrate(other.model, **options).evaluations <= other.rows


@pytest.mark.parametrize("change", ["null", "network"])
def test_a_change_at_middle_levels_alone_starts_afresh(change, tmp_path):
    schedule = SCHEDULES["sd"]

    def model(mean):
        def net(x, t, means):
            means = np.reshape(means, (-1, 1, 1, 1)).astype(x.dtype)
            means = means + mean * (change == "network" and 400 < t[0] < 600)
            return Gaussian(means).denoise(x, *schedule.level(t[0])[1:])

        guidance = fewstep.ClassifierFree(4, mean * (change == "null"), interval=(400, 600))
        return fewstep.Model(net, schedule, "data", guidance=guidance)

    options = {"cond": [0.5], "samples": 16}
    calibrate(model(0.0), resume=tmp_path, **options)
    resumed = calibrate(model(1.0), resume=tmp_path, **options)
    assert resumed.scores == calibrate(model(1.0), **options).scores


@pytest.mark.parametrize("piece", ["teacher", "fit", "probe"])
def test_a_piece_that_is_cut_short_is_computed_again(piece, tmp_path):
    model = MIXTURE.model(SCHEDULES["sd"])
    whole = calibrate(model, samples=16, resume=tmp_path)
    path = next(tmp_path.rglob(f"{piece}*"))
    content = path.read_bytes()
    path.write_bytes(content[:-10])
    assert calibrate(model, samples=16, resume=tmp_path).scores == whole.scores
    assert path.read_bytes() == content


def test_the_largest_file_is_under_a_megabyte(tmp_path):
    from fewstep.calibration.student import _sources
    from fewstep.fitted import Score
    from fewstep.plan import Plan, Row

    # Weights that float16 cannot hold, as a real fit's are.
    bands = Bands.of(Layout.of((128, 128, 128)), np.pi * np.eye(128))
    level = SCHEDULES["linear"].level(0.1234)

    def plan(nfe):
        histories = [
            tuple((j, np.full(bands.count, np.pi)) for j in _sources(i, False)) for i in range(nfe)
        ]
        rows = (Row(level, (1.0, 0.0), np.pi, h, offset=np.full(1024, np.pi)) for h in histories)
        return Plan(tuple(rows), level, bands)

    plans = {nfe: plan(nfe) for nfe in (9, 31, 32)}
    scores = dict.fromkeys(plans, Score(1, 1, 1, 1))
    fewstep.Calibration("bands", (128,) * 3, level, plans, scores, 1).save(tmp_path / "c")
    assert (tmp_path / "c").stat().st_size < 1e6


def test_misuse_is_refused(tuned):
    model = MIXTURE.model(SCHEDULES["sd"])
    for other, x, options, message in [
        (model, NOISE, {"nfe": 5}, r"nfe in \[4, 6\]"),
        (model, NOISE, {"nfe": 4, "start": 500}, "part-way"),
        (model, NOISE, {"nfe": 4, "grid": "karras"}, "own grid"),
        (model, normal(1, 2, 8, 8), {"nfe": 4}, "shape"),
        (MIXTURE.model(SCHEDULES["flow"]), NOISE, {"nfe": 4}, "another schedule"),
        (MIXTURE.model(fewstep.DiscreteVP(LINEAR_BETAS)), NOISE, {"nfe": 4}, "another schedule"),
    ]:
        with pytest.raises(ValueError, match=message):
            fewstep.sample(other, x, solver=tuned, **options)


@pytest.mark.parametrize("path", ["c.safetensors", Path("c")])
def test_a_path_for_a_solver_says_to_load_it(path):
    with pytest.raises(ValueError, match=r"solver=fewstep\.load\('c"):
        fewstep.sample(MIXTURE.model(SCHEDULES["sd"]), NOISE, 4, solver=path)


def test_an_option_of_pipelines_on_a_model():
    with pytest.raises(TypeError, match="not prompts"):
        calibrate(MIXTURE.model(SCHEDULES["sd"]), prompts=["a cat"])


def test_bad_files(tuned, tmp_path):
    path = tmp_path / "c.safetensors"
    tuned.save(path)
    whole = path.read_bytes()
    for content, message in [
        (whole[:-100], "truncated"),
        (b"", "truncated"),
        (b"\x80\x04 a pickle", "not a fewstep calibration"),
        (safetensors.numpy.save({"w": np.zeros(3)}), "not a fewstep calibration"),
        (whole.replace(b'"version":"2"', b'"version":"9"'), "version 9"),
        (whole[:-4] + b"\1\2\3\4", "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            fewstep.load(path)
    with pytest.raises(FileNotFoundError):
        fewstep.load(tmp_path / "absent")


def test_saving_under_the_home_folder_in_one_that_is_new(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tuned.save("~/new/c.safetensors")
    assert (tmp_path / "new/c.safetensors").is_file()
    assert fewstep.load("~/new/c.safetensors").scores == tuned.scores
    with pytest.raises(ValueError, match="new: it is a folder"):
        tuned.save("~/new")


@pytest.mark.parametrize("scalar", [np.float32, torch.tensor])
def test_settings_that_are_array_scalars_are_saved(scalar, tmp_path):
    inner = Gaussian().model(SCHEDULES["sd"])
    model = fewstep.Model(
        lambda x, t, cond: inner.net(x, t),
        inner.schedule,
        "data",
        threshold=fewstep.Clip(scalar(1.3)),
        guidance=fewstep.ClassifierFree(scalar(3.3), 0, scalar(0.7), (scalar(100), scalar(900))),
    )
    calibration = calibrate(model, nfe=3, samples=8, cond=[1], like=None)
    calibration.save(tmp_path / "c")
    results = [
        fewstep.sample(model, torch.tensor(NOISE), solver=solver, cond=[1] * len(NOISE))
        for solver in (calibration, fewstep.load(tmp_path / "c"))
    ]
    assert rms(*results) < 1e-4


def test_a_failed_save_leaves_the_old_file(tuned, tmp_path, monkeypatch):
    path = tmp_path / "c.safetensors"
    path.write_text("old")

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tuned.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nfe": 33}, "between 1 and 32"),
        ({"nfe": []}, "add up"),
        ({"nfe": [30, 31, 32]}, "add up"),
        ({"method": "band"}, "Did you mean 'bands'"),
        ({"samples": 2}, "samples"),
        ({"shape": (3, 0)}, "shape"),
        ({"shape": None}, "shape"),
        ({"cond": []}, "at least one"),
        ({"resume": True}, "Give a folder"),
    ],
)
def test_bad_requests_cost_nothing(options, message):
    counter = Counting(MIXTURE)
    with pytest.raises(ValueError, match=message):
        calibrate(counter.model, **options)
    assert counter.rows == 0


def test_nan_stops_a_calibration():
    with pytest.raises(FloatingPointError, match="at time 1"):
        calibrate(fewstep.Model(lambda x, t: x * np.nan, SCHEDULES["linear"]))


def test_a_large_batch_is_transformed_alike_by_pytorch():
    bands, x = Bands.of(Layout.of((2, 60, 70))), normal(10, 2, 60, 70).astype(np.float32)
    given = torch.from_numpy(x)
    transform = Transform(bands.constants(TORCH, given), TORCH)
    expected = dctn(x, axes=(2, 3), norm="ortho")[:, :, None, :41, :48]
    with torch.autocast("cpu"):
        np.testing.assert_allclose(transform.forward(given), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("shape", "corner"),
    [
        ((3, 32, 32), (32, 32)),
        ((4, 128, 128), (48, 48)),
        ((16, 60, 104), (28, 48)),
        ((16, 21, 60, 104), (23, 40)),
        ((8, 256, 16), (48, 16)),
        ((4, 512, 64), (48, 24)),
        ((2, 100), (1, 100)),
    ],
)
def test_corner(shape, corner):
    assert Bands.of(Layout.of(shape)).corner == corner


def test_a_wide_file_of_format_1_keeps_its_corner(tmp_path):
    model = fewstep.Model(
        lambda x, t: np.tanh(x + np.roll(x, 1, -1)), SCHEDULES["flow"], "velocity"
    )
    stored = fewstep.load(Path(__file__).parent / "format-1-wide.safetensors")
    stored.save(tmp_path / "again.safetensors")
    for calibration in (stored, fewstep.load(tmp_path / "again.safetensors")):
        result = fewstep.sample(model, normal(1, 1, 40, 96), solver=calibration)
        np.testing.assert_allclose(result[0, 0, 0, :3], [-0.288955, 0.076607, 0.271185], atol=1e-6)
