import json

import diffusers as d
import numpy as np
import pytest

import fewstep
from fewstep.integrations.recording import PipelineSubject
from fewstep.metrics import calls_to_reach, energy_distance
from fewstep.model_subject import seeded_noise
from tests.exact import LINEAR_BETAS, Gaussian, normal, rms
from tests.pipelines import CASES, call, flux, sd3, stable_diffusion

SCHEDULE = fewstep.DiscreteVP(LINEAR_BETAS)


def compare(problem, **options):
    options = {"nfe": [4, 8, 16], "samples": 32, "progress": False} | options
    return fewstep.compare(problem.model(SCHEDULE, "noise"), (3, 4, 4), **options)


def test_errors_are_against_the_true_solution_and_the_advice_runs():
    problem = Gaussian()
    stock = d.DDIMScheduler(timestep_spacing="trailing", clip_sample=False)
    comparison = compare(problem, solvers=["auto", "ddim@trailing", stock, "ddpm"], tolerance=0.01)
    noise, model = seeded_noise((3, 4, 4), range(32)), problem.model(SCHEDULE, "noise")
    exact = problem.solution(noise, SCHEDULE.level(999), SCHEDULE.clean)
    by_name = {result.name: result for result in comparison.results if result.nfe == 8}
    ddim = rms(fewstep.sample(model, noise, 8, solver="ddim", grid="trailing"), exact)
    assert by_name["ddim@trailing"].error == pytest.approx(ddim, abs=2e-4)
    assert by_name["DDIMScheduler"].error == pytest.approx(ddim, abs=2e-4)
    assert by_name["ddpm"].error is None and by_name["ddpm"].distribution > 0
    assert 0 < comparison.reference_error < 1e-3
    best, names = comparison.recommendation, {"fewstep": fewstep, "model": model, "noise": noise}
    exec(best.code, names)
    assert rms(names["x"], exact) < 0.01 and best.code in str(comparison)
    assert all(r.error is None or r.error > 0.009 for r in comparison.results if r.nfe < best.nfe)
    assert "No setting" in str(compare(problem, solvers="ddim", tolerance=1e-6))


def test_the_cache_serves_one_model_only(tmp_path):
    problem = Gaussian()
    first = compare(problem, cache=tmp_path)
    assert compare(problem, cache=tmp_path).results == first.results
    assert len(problem.times) == 35  # only the probe
    assert compare(Gaussian(0.3, 0.6), cache=tmp_path).results[0].error != first.results[0].error


def test_energy_distance():
    reference = normal(200, 5)
    same, spread = energy_distance(normal(200, 5, seed=1), reference)
    assert abs(same) < 3 * spread < 0.02
    narrow, spread = energy_distance(0.5 * normal(200, 5, seed=1), reference)
    assert narrow > 3 * spread


def test_calls_to_reach():
    curve = {4: 0.16, 8: 0.04, 16: 0.01}
    assert [calls_to_reach(curve, e) for e in (1, 0.02, 1e-9)] == pytest.approx([4, 8 * 2**0.5, 16])


def test_a_pipelines_page_keeps_text_as_text(tmp_path):
    text = '<script>alert("x")</script> $a^{$'
    comparison = fewstep.compare(
        stable_diffusion(),
        nfe=[2, 3],
        solvers={text: "auto", "stock": "stock"},
        samples=4,
        reference_nfe=6,
        prompts=[text],
        title=text,
    )
    assert [result.nfe for result in comparison.results] == [2, 3, 3, 4]  # PNDM adds a call
    comparison.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert (
        "<script" not in page and "&lt;script&gt;" in page and "http" not in page.split("base64")[0]
    )
    assert page.count("data:image/png") == 5
    comparison.save_json(tmp_path / "data.json")
    assert json.loads((tmp_path / "data.json").read_text())["results"][0]["name"] == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solvers": ["auto", "unipc"]}, "Did you mean"),
        ({"solvers": ["stock"]}, "Only a pipeline"),
        ({"solvers": []}, "at least one"),
        ({"nfe": 50}, "twice the largest"),
        ({"tolerance": np.nan}, "positive"),
    ],
)
def test_bad_requests_cost_nothing(options, message):
    problem = Gaussian()
    with pytest.raises(ValueError, match=message):
        compare(problem, **options)
    assert not problem.times


def test_our_own_schedulers_are_told_apart(tmp_path):
    config = d.DDIMScheduler(clip_sample=False).config
    settings = {
        "auto": {},
        "ddim": {"solver": "ddim", "grid": fewstep.Karras(5)},
        "clipped": {"clip_sample": True, "clip_sample_range": 0.2},
        "ddpm": {"solver": "ddpm"},
    }
    solvers = {name: fewstep.Scheduler.from_config(config, **s) for name, s in settings.items()}
    solvers["pair"] = "ddim", fewstep.Karras(5)
    auto, ddim, clipped, ddpm, pair = compare(
        Gaussian(), nfe=6, solvers=solvers, cache=tmp_path
    ).results
    assert auto.error < ddim.error < clipped.error and ddpm.error is None
    assert ddim.error == pytest.approx(pair.error, rel=1e-3)
    assert "solver='ddim', grid=fewstep.Karras(rho=5" in ddim.code


@pytest.mark.parametrize("build", [sd3, flux])
def test_a_flow_pipeline_is_measured_on_the_grid_that_the_advice_runs(build):
    pipe, (cond, arguments) = build(), CASES[build]
    pipe.scheduler.register_to_config(shift_terminal=0.1)
    scheduler = fewstep.Scheduler.from_config(pipe.scheduler.config, solver="ddim", grid="uniform")
    sizes = {"nfe": 4, "samples": 4, "reference_nfe": 8, "progress": False}
    named, run = fewstep.compare(
        pipe, solvers=["ddim@uniform", scheduler], cond=cond, **sizes, **arguments
    ).results
    assert named.error == pytest.approx(run.error, rel=1e-3) and named.code == run.code


def test_planning_for_a_pipeline_that_shifts_by_size_calls_no_network():
    pipe, (cond, arguments), calls = flux(), CASES[flux], []
    subject = PipelineSubject(pipe, cond=cond, **arguments)
    pipe.transformer.register_forward_hook(lambda *_: calls.append(1))
    planned = [1000 * level.time for level in subject.plan(5).levels[:-1]]
    assert not calls
    call(pipe, flux, fewstep.Scheduler.from_config(pipe.scheduler.config), num_inference_steps=5)
    assert planned == pytest.approx(pipe.scheduler.timesteps.tolist())
