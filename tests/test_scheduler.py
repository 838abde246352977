"""The scheduler on its own, in a loop like a pipeline's."""

import copy
from concurrent.futures import ThreadPoolExecutor

import diffusers as d
import pytest
import torch

import fewstep
from fewstep.integrations.source import BETA_CLASSES, FLOW_CLASSES
from tests.exact import Gaussian, normal, rms
from tests.pipelines import SD_CONFIG

NOISE = torch.tensor(normal(3, 4, 2), dtype=torch.float32)
SOURCES = {
    "noise": d.DPMSolverMultistepScheduler(**SD_CONFIG),
    "v": d.DDIMScheduler(
        prediction_type="v_prediction", rescale_betas_zero_snr=True, clip_sample=False
    ),
    "velocity": d.FlowMatchEulerDiscreteScheduler(shift=3.0),
}


def model_for(scheduler, **options):
    return Gaussian().model(scheduler.source.schedule(), scheduler.source.predicts, **options)


def loop(scheduler, x, timesteps=None, edit=lambda x: x, **options):
    net, scale = model_for(scheduler).net, scheduler.source.time_scale
    for t in scheduler.timesteps if timesteps is None else timesteps:
        output = net(x, torch.full(x.shape[:1], float(t) / scale, dtype=torch.float64))
        x = edit(scheduler.step(output, t, x, **options).prev_sample)
    return x


def prepared(source, steps, **options):
    scheduler = fewstep.Scheduler.from_config(source.config, **options)
    scheduler.set_timesteps(steps)
    return scheduler


@pytest.mark.parametrize("predicts", SOURCES)
@pytest.mark.parametrize("solver", fewstep.SOLVERS)
@pytest.mark.parametrize("grid", [None, "karras"])
def test_same_as_sample(solver, predicts, grid):
    scheduler = prepared(SOURCES[predicts], 11, solver=solver, grid=grid)
    assert scheduler.source.predicts == predicts
    assert len(scheduler.timesteps) == 11 and len(scheduler.sigmas) == 12
    seeds = [torch.Generator().manual_seed(0) for _ in range(2)]
    expected = fewstep.sample(
        model_for(scheduler), NOISE, 11, solver=solver, grid=grid, seed=seeds[0]
    )
    torch.testing.assert_close(
        loop(scheduler, NOISE, generator=seeds[1]), expected, atol=2e-4, rtol=1e-4
    )


@pytest.mark.parametrize("solver", ["auto", "dpm-3", "heun", "unipc-2"])
@pytest.mark.parametrize("begin", [90, 91, 92])
@pytest.mark.parametrize("told", [True, False])
def test_a_partial_run_starts_at_the_noise_that_was_added(solver, begin, told):
    scheduler = prepared(SOURCES["noise"], 100, solver=solver, grid="karras")
    timesteps, schedule = scheduler.timesteps[begin:], scheduler.source.schedule()
    if told:
        scheduler.set_begin_index(begin)
    x = scheduler.add_noise(NOISE.flip(0), NOISE, timesteps[:1].repeat(3))
    start = schedule.level(float(timesteps[0]))
    torch.testing.assert_close(x, start.alpha * NOISE.flip(0) + start.beta * NOISE)
    result = loop(scheduler, x, timesteps.tolist())
    assert rms(result, Gaussian().solution(x, start, schedule.clean)) < 4e-3


@pytest.mark.parametrize("solver", ["auto", "unipc-3", "dpmpp-3s", "heun"])
def test_an_edit_between_steps_is_kept(solver):
    scheduler, output = prepared(SOURCES["velocity"], 8, solver=solver), torch.zeros(1, 2)
    for t in scheduler.timesteps[:3]:
        x = scheduler.step(output, t, torch.ones(1, 2)).prev_sample
    plain, edited = (
        copy.deepcopy(scheduler).step(output, scheduler.timesteps[3], x + shift)[0]
        for shift in (0, 1)
    )
    assert ((edited - plain) > 0.5).all()


def test_the_output_is_a_pair_with_the_data_prediction():
    scheduler = prepared(SOURCES["velocity"], 4)
    result = scheduler.step(NOISE.flip(0), scheduler.timesteps[0], NOISE, return_dict=False)
    after, data = result
    assert isinstance(result, tuple) and after is result[0] is result["prev_sample"]
    torch.testing.assert_close(data, NOISE - NOISE.flip(0))
    torch.testing.assert_close(result[-1], result.pred_original_sample)


def test_learned_variance_is_dropped():
    source = d.DDPMScheduler(variance_type="learned_range")
    one, two = prepared(source, 4), prepared(source, 4)
    assert one.config.variance_type == one.config.get("variance_type") == "learned_range"
    doubled = one.step(torch.cat([NOISE, NOISE + 9], dim=1), one.timesteps[0], NOISE)
    assert doubled[0].equal(two.step(NOISE, two.timesteps[0], NOISE)[0])


def test_a_loop_may_repeat_or_restart_without_set_timesteps():
    scheduler = prepared(SOURCES["noise"], 6)
    first = loop(scheduler, NOISE)
    loop(scheduler, NOISE, scheduler.timesteps[:3])
    assert loop(scheduler, NOISE).equal(first)


def test_threads_share_a_scheduler():
    scheduler = prepared(SOURCES["noise"], 5)

    def draw(steps):
        scheduler.set_timesteps(steps)
        return loop(scheduler, NOISE.repeat(500, 1, 1))

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(draw, range(30, 38)))
    assert all(x.equal(draw(steps)) for steps, x in zip(range(30, 38), together, strict=True))


def test_clipping_counts_only_where_the_source_clips():
    clipping = d.DDPMScheduler(
        100, beta_schedule="squaredcos_cap_v2", clip_sample=True, clip_sample_range=0.5
    )
    scheduler = prepared(clipping, 5)
    assert scheduler.timesteps.dtype == torch.int64
    assert loop(scheduler, NOISE).abs().max() == 0.5
    assert loop(prepared(clipping, 5, clip_sample=False), NOISE).abs().max() > 0.5
    converted = d.DPMSolverMultistepScheduler.from_config(clipping.config)
    assert converted.config.clip_sample and prepared(converted, 5).source.threshold is None
    dynamic = prepared(d.DDPMScheduler(thresholding=True, sample_max_value=1.5), 5)
    assert dynamic.source.threshold == fewstep.DynamicThreshold(0.995, 1.5)


def test_overrides_take_effect_or_are_refused():
    assert loop(prepared(SOURCES["noise"], 5, clip_sample=True), 9 * NOISE).abs().max() == 1
    with pytest.raises(ValueError, match="solver= and grid="):
        prepared(SOURCES["noise"], 5, use_karras_sigmas=True)


@pytest.mark.parametrize("name", [*BETA_CLASSES, FLOW_CLASSES[0]])
def test_every_served_class_is_known_by_its_keys(name):
    assert len(prepared(getattr(d, name)(), 3).timesteps) == 3


def test_a_policy_may_use_every_timestep():
    cosine = d.DDPMScheduler(100, beta_schedule="squaredcos_cap_v2")
    assert prepared(cosine, 100).timesteps.tolist() == list(range(99, -1, -1))
    t = torch.tensor([3, 50, 99])
    expected = cosine.get_velocity(NOISE, NOISE.flip(0), t)
    torch.testing.assert_close(prepared(cosine, 5).get_velocity(NOISE, NOISE.flip(0), t), expected)


def test_a_worker_thread_follows_new_timesteps():
    scheduler = prepared(SOURCES["noise"], 5)
    with ThreadPoolExecutor(1) as pool:
        for steps in (5, 20):
            scheduler.set_timesteps(steps)
            assert pool.submit(lambda: len(scheduler.timesteps)).result() == steps


def test_default_flow_config_and_switching_back():
    scheduler = prepared(d.FlowMatchEulerDiscreteScheduler(), 4)
    assert (
        scheduler.timesteps.tolist() == [1000, 750, 500, 250] and scheduler.config.max_shift == 1.15
    )
    assert (
        d.DDIMScheduler.from_config(prepared(SOURCES["noise"], 4).config).config.beta_end == 0.012
    )
    assert prepared(SOURCES["velocity"], 1000).sigmas[-2] == pytest.approx(0.003, abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"invert_sigmas": True},
        {"use_dynamic_shifting": True, "shift_terminal": 0.1},
        {"use_dynamic_shifting": True, "time_shift_type": "linear"},
        {"shift": 2.0, "use_karras_sigmas": True},
    ],
)
def test_flow_settings_give_the_stock_steps(settings):
    stock = d.FlowMatchEulerDiscreteScheduler(**settings)
    scheduler, results = fewstep.Scheduler.from_config(stock.config, solver="euler"), []
    for each in (stock, scheduler):
        each.set_timesteps(sigmas=[1.0, 0.8, 0.3, 0.2], mu=0.9)
        x = NOISE
        for t in each.timesteps:
            x = each.step(x.sin() * t / 1000, t, x).prev_sample
        results.append(x)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (d.LCMScheduler(), "LCMScheduler"),
        (d.LCMScheduler.from_config(SOURCES["noise"].config), "LCMScheduler"),
        (d.TCDScheduler(), "TCDScheduler"),
        (d.CMStochasticIterativeScheduler(), "CMStochasticIterativeScheduler"),
        (d.FlowMapEulerDiscreteScheduler(), "FlowMapEulerDiscreteScheduler"),
        (d.EDMEulerScheduler(), "EDMEulerScheduler"),
        (d.FlowMatchLCMScheduler(), "FlowMatchLCMScheduler"),
        (d.CogVideoXDDIMScheduler(), "CogVideoXDDIMScheduler"),
        (d.EulerDiscreteScheduler(timestep_type="continuous"), "timestep_type"),
        (d.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True), "stochastic_sampling"),
    ],
)
def test_configs_that_cannot_be_honoured(source, message):
    with pytest.raises(ValueError, match=message):
        fewstep.Scheduler.from_config(source.config)


def test_bad_use():
    scheduler = prepared(SOURCES["noise"], 3)
    with pytest.raises(ValueError, match="not one of"):
        scheduler.step(NOISE, 600, NOISE)
    with pytest.raises(ValueError, match="same timestep"):
        scheduler.step(NOISE, scheduler.timesteps.clone(), NOISE)
    x = NOISE.clone()
    result = scheduler.step(NOISE, scheduler.timesteps[0], x)
    x.copy_(result.prev_sample)
    with pytest.raises(RuntimeError, match="before writing"):
        result[1]
    with pytest.raises(ValueError, match="num_inference_steps"):
        scheduler.set_timesteps(0)
    with pytest.raises(ValueError, match="no setting 'slover'"):
        prepared(SOURCES["noise"], 3, slover="ddim")
    with pytest.raises(FloatingPointError):
        loop(scheduler, NOISE * torch.nan)


@pytest.mark.parametrize("steps", [2, 6])
def test_two_latents_cannot_share_a_history(steps):
    def in_turns(scheduler):
        a, b = NOISE, -NOISE
        for t in scheduler.timesteps:
            a, b = (loop(scheduler, x, [t]) for x in (a, b))
        return a

    with pytest.raises(ValueError, match="twice in a row"):
        in_turns(prepared(SOURCES["noise"], steps))
    ddim = prepared(SOURCES["noise"], steps, solver="ddim")
    torch.testing.assert_close(in_turns(ddim), loop(ddim, NOISE))


def test_a_step_can_be_taken_again_after_set_begin_index():
    scheduler = prepared(SOURCES["noise"], 6)
    alone = loop(scheduler, NOISE, scheduler.timesteps[2:])
    loop(scheduler, NOISE, scheduler.timesteps[:3])
    scheduler.set_begin_index(2)
    assert loop(scheduler, NOISE, scheduler.timesteps[2:]).equal(alone)


def test_from_pretrained_takes_overrides(tmp_path):
    d.DDPMScheduler().save_pretrained(tmp_path)
    options = {"prediction_type": "v_prediction", "clip_sample": False, "solver": "ddim"}
    loaded = fewstep.Scheduler.from_pretrained(
        tmp_path, local_files_only=True, dtype=torch.float16, **options
    )
    assert (loaded.source.predicts, loaded.source.threshold, loaded.solver) == ("v", None, "ddim")
    with pytest.raises(ValueError, match="no setting 'slover'"):
        fewstep.Scheduler.from_pretrained(tmp_path, slover="ddim")
    with pytest.raises(TypeError, match="from_config"):
        fewstep.Scheduler(**d.DDPMScheduler().config)


def test_a_stock_scheduler_comes_out_the_same_after_a_swap():
    source = d.PNDMScheduler(**SD_CONFIG)
    swapped = prepared(source, 4, beta_end=0.02, prediction_type="v_prediction").config
    back = d.EulerDiscreteScheduler.from_config(swapped).config
    assert back.timestep_spacing == "linspace" != source.config.timestep_spacing
    assert (back.beta_end, back.prediction_type) == (0.02, "v_prediction")


def test_unipcs_karras_sigmas_on_a_flow():
    flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
    stock = d.UniPCMultistepScheduler(**flow, use_karras_sigmas=True, sigma_min=0.01, sigma_max=200)
    stock.set_timesteps(6)
    torch.testing.assert_close(prepared(stock, 6).sigmas, stock.sigmas)


def test_a_pipelines_copy_of_its_scheduler_follows_its_generator():
    class WithAudio:
        scheduler = prepared(SOURCES["velocity"], 4, solver="ddpm")

        def __call__(self, generator):
            return loop(copy.deepcopy(self.scheduler), NOISE)

    first, second = (WithAudio()(torch.Generator().manual_seed(0)) for _ in range(2))
    assert first.equal(second)


def test_a_flow_scheduler_that_cosmos_has_rewritten():
    stock = d.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    stock.register_to_config(sigma_max=80.0, sigma_data=1.0)
    with pytest.raises(ValueError, match="Cosmos"):
        fewstep.Scheduler.from_config(stock.config)
