"""The scheduler inside real pipeline classes."""

import copy
from dataclasses import replace

import diffusers as d
import numpy as np
import pytest
import torch

import fewstep
from tests.exact import SCHEDULES, Gaussian
from tests.pipelines import (
    CASES,
    SD_CONFIG,
    call,
    ddpm,
    dit,
    embeds,
    flux,
    ltx,
    sd3,
    sdxl,
    stable_diffusion,
    wan,
)

IMAGE = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def ours(pipe, **options):
    return fewstep.Scheduler.from_config(pipe.scheduler.config, **options)


def assert_same(a, b, tolerance=1e-4):
    assert (a - b).abs().max() <= tolerance * b.abs().max()


def variant(pipe, kind):
    other = kind(
        **dict(pipe.components.items()),
        **({"requires_safety_checker": False} if "safety_checker" in pipe.components else {}),
    )
    other.set_progress_bar_config(disable=True)
    return other


@pytest.mark.parametrize("build", CASES)
def test_one_line_swap_makes_n_calls(build):
    pipe, calls = build(), []
    network = getattr(pipe, "unet", None) or pipe.transformer
    network.register_forward_hook(lambda *_: calls.append(1))
    result = call(pipe, build, ours(pipe), num_inference_steps=7)
    assert result.isfinite().all()
    assert len(calls) == (14 if build is wan else 7)  # Wan guides with a second call


@pytest.mark.parametrize("build", [stable_diffusion, sdxl, dit])
@pytest.mark.parametrize(
    ("stock", "settings", "solver", "grid"),
    [
        (d.DDIMScheduler, {"clip_sample": False, "timestep_spacing": "leading"}, "ddim", "leading"),
        (d.DPMSolverMultistepScheduler, {"timestep_spacing": "trailing"}, "dpmpp-2m", "trailing"),
        (d.UniPCMultistepScheduler, {"timestep_spacing": "trailing"}, "unipc-2", "trailing"),
        (
            d.UniPCMultistepScheduler,
            {"timestep_spacing": "trailing", "solver_order": 3},
            "unipc-3",
            "trailing",
        ),
    ],
)
def test_agrees_with_diffusers_on_betas(build, stock, settings, solver, grid):
    pipe = build()
    expected = call(
        pipe, build, stock.from_config(pipe.scheduler.config, **settings), num_inference_steps=8
    )
    assert_same(
        call(pipe, build, ours(pipe, solver=solver, grid=grid), num_inference_steps=8),
        expected,
        3e-4,
    )


def test_agrees_with_diffusers_euler():
    pipe, noise = sdxl(), embeds(1, 4, 8, 8)
    stock = d.EulerDiscreteScheduler.from_config(pipe.scheduler.config, timestep_spacing="trailing")
    expected = call(pipe, sdxl, stock, num_inference_steps=8, latents=noise)
    # diffusers' Euler starts from beta * noise here, and its other schedulers from the noise.
    beta = (1 - stock.alphas_cumprod[-1]).sqrt()
    result = call(
        pipe,
        sdxl,
        ours(pipe, solver="euler", grid="trailing"),
        num_inference_steps=8,
        latents=beta * noise,
    )
    assert_same(result, expected)


@pytest.mark.parametrize("build", [sd3, flux])
@pytest.mark.parametrize("sigmas", [np.linspace(1, 1 / 6, 6).tolist(), [1.0, 0.9, 0.5, 0.45, 0.1]])
def test_agrees_with_diffusers_flow_euler(build, sigmas):
    pipe = build()
    expected = call(pipe, build, sigmas=sigmas)
    assert_same(call(pipe, build, ours(pipe, solver="euler"), sigmas=sigmas), expected)


def test_agrees_with_wans_unipc():
    pipe = wan()
    stock = pipe.scheduler
    stock.set_timesteps(6)
    stock.timesteps, grid = stock.sigmas[:-1] * 1000, stock.sigmas.tolist()  # it truncates them
    stock.set_timesteps = lambda *_, **__: None
    expected = call(pipe, wan, num_inference_steps=6)
    result = call(pipe, wan, ours(pipe, solver="unipc-2", grid=grid), num_inference_steps=6)
    assert_same(result, expected)


def test_ddim_pipeline_with_eta_and_clipping():
    unet = ddpm().unet
    pipe = d.DDIMPipeline(unet, d.DDIMScheduler(prediction_type="v_prediction"))
    options = {"num_inference_steps": 10, "eta": 0.6, "use_clipped_model_output": True}
    expected = call(pipe, ddpm, **options)
    assert_same(call(pipe, ddpm, ours(pipe, solver="ddim", grid="leading"), **options), expected)
    with pytest.raises(ValueError, match="needs solver='ddim'"):
        call(pipe, ddpm, ours(pipe, solver="auto"), **options)


@pytest.mark.parametrize(
    "kind", [d.StableDiffusionImg2ImgPipeline, d.StableDiffusionInpaintPipeline]
)
def test_img2img_and_inpainting_agree_with_diffusers(kind):
    pipe = variant(stable_diffusion(), kind)
    options = {"image": IMAGE, "strength": 0.6, "num_inference_steps": 10}
    if kind is d.StableDiffusionInpaintPipeline:
        options["mask_image"] = (torch.arange(16) < 8).float().expand(1, 1, 16, 16)
    stock = d.DPMSolverMultistepScheduler.from_config(
        pipe.scheduler.config, timestep_spacing="trailing"
    )
    expected = call(pipe, stable_diffusion, stock, **options)
    assert_same(
        call(pipe, stable_diffusion, ours(pipe, solver="dpmpp-2m", grid="trailing"), **options),
        expected,
    )
    for solver in ("auto", "dpm-3", "heun", "ddpm"):
        assert call(pipe, stable_diffusion, ours(pipe, solver=solver), **options).isfinite().all()


def test_flux_img2img_agrees_with_diffusers():
    pipe = variant(flux(), d.FluxImg2ImgPipeline)
    options = {"image": IMAGE, "strength": 0.5, "num_inference_steps": 8}
    expected = call(pipe, flux, **options)
    assert_same(call(pipe, flux, ours(pipe, solver="euler"), **options), expected)


@pytest.mark.parametrize(("solver", "tolerance"), [("ddim", 1e-5), ("auto", 0.002)])
def test_sdxl_hands_off_to_its_refiner(solver, tolerance):
    base = sdxl()
    part = call(base, sdxl, ours(base, solver=solver), num_inference_steps=30, denoising_end=0.7)
    grid = [*base.scheduler.timesteps.tolist(), -1]
    alpha = base.scheduler.alphas_cumprod[grid[base.scheduler.step_index]].sqrt()
    refiner = variant(base, d.StableDiffusionXLImg2ImgPipeline)
    rest = call(refiner, sdxl, ours(base), num_inference_steps=30, denoising_start=0.7, image=part)
    whole = call(base, sdxl, ours(base, solver=solver, grid=grid), num_inference_steps=30)
    assert (alpha * part - whole).abs().max() > 0.1 * whole.abs().max()
    assert (part - whole).abs().max() > 2 * tolerance * whole.abs().max()
    assert_same(rest, whole, tolerance)


def test_custom_timesteps_and_sigmas_with_any_solver():
    pipe = stable_diffusion()
    timesteps = [999, 850, 736, 545, 343, 124, 24]
    sigmas = np.exp(-ours(pipe).source.schedule().lam(timesteps)).tolist()
    for solver in ("deis-3", "unipc-2", "dpmpp-2s"):
        by_time = call(pipe, stable_diffusion, ours(pipe, solver=solver), timesteps=timesteps)
        assert set(timesteps) <= set(pipe.scheduler.timesteps.tolist())
        assert_same(call(pipe, stable_diffusion, sigmas=[*sigmas, 0.0]), by_time, 1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    pipe, noise = flux(), embeds(1, 24, 16)
    expected = call(pipe, flux, ours(pipe), num_inference_steps=9, latents=noise)
    pipe.to(dtype)
    half = {name: value.to(dtype) for name, value in CASES[flux][0].items()}
    result = call(pipe, flux, num_inference_steps=9, latents=noise, **half)
    assert result.dtype == dtype
    assert_same(result.float(), expected, 0.05)
    timesteps = pipe.scheduler.timesteps
    assert timesteps.to(dtype).float().equal(timesteps)


def test_a_list_of_generators_ignores_the_batch():
    pipe = ddpm()
    pipe.scheduler = ours(pipe, solver="sde-dpmpp-2m")

    def draw(*seeds):
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        return pipe(len(seeds), generators, 5, output_type="np").images

    np.testing.assert_allclose(draw(1, 2, 3)[1:2], draw(2), atol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"solver": fewstep.DEIS(3, "lambda", "ramp"), "grid": fewstep.Karras(5)}]
)
def test_saving_and_copying(tmp_path, options):
    pipe = stable_diffusion()
    expected = call(pipe, stable_diffusion, ours(pipe, **options), num_inference_steps=5)
    pipe.save_pretrained(tmp_path)
    for other in (d.DiffusionPipeline.from_pretrained(tmp_path), copy.deepcopy(pipe)):
        assert_same(call(other, stable_diffusion, num_inference_steps=5), expected, 1e-6)


@pytest.mark.parametrize("calibrated", [False, True])
def test_saving_after_switching_back_to_a_stock_scheduler(tmp_path, calibrated):
    pipe, options = ddpm(), {"solver": fewstep.UniPC(), "grid": fewstep.Karras(5)}
    if calibrated:
        options = {"solver": fewstep.calibrate(pipe, nfe=3, samples=8, progress=False)}
    stock = d.DDIMScheduler.from_config(ours(pipe, **options).config)
    expected = call(pipe, ddpm, stock, num_inference_steps=3)
    pipe.save_pretrained(tmp_path)
    loaded = d.DiffusionPipeline.from_pretrained(tmp_path)
    assert_same(call(loaded, ddpm, num_inference_steps=3), expected)
    assert ours(loaded).solver == "auto"


@pytest.mark.parametrize("build", CASES)
def test_calibrating_as_a_black_box(build, tmp_path):
    pipe, (cond, arguments) = build(), CASES[build]
    stock = pipe.scheduler
    tuned = fewstep.calibrate(pipe, nfe=3, samples=16, cond=cond, progress=False, **arguments)
    assert pipe.scheduler is stock and tuned.scores[3].fitted
    converged = call(pipe, build, ours(pipe, grid="bell"), num_inference_steps=60)
    default = call(pipe, build, ours(pipe, solver="auto"), num_inference_steps=3)
    result = call(pipe, build, ours(pipe, solver=tuned), num_inference_steps=3)
    assert (result - converged).norm() < (default - converged).norm()
    pipe.scheduler.save_pretrained(tmp_path)
    reloaded = fewstep.Scheduler.from_pretrained(tmp_path)
    assert_same(call(pipe, build, reloaded, num_inference_steps=3), result, 1e-6)
    if build is flux:
        assert tuned.plans[3].bands.layout.canvas == (4, 1, 8, 12)
        with pytest.raises(ValueError, match="proportions"):
            call(pipe, build, num_inference_steps=3, height=24, width=16)


def test_flux_latents_are_unpacked_as_the_pipeline_does():
    from fewstep.arrays import TORCH
    from fewstep.bands import Layout

    latents = embeds(2, 4, 8, 12)
    packed, layout = (
        d.FluxPipeline._pack_latents(latents, 2, 4, 8, 12),
        Layout.packed((24, 16), 4, 6),
    )
    assert layout.to_canvas(packed, TORCH)[:, :, 0].equal(latents)
    assert layout.from_canvas(latents[:, :, None], TORCH).equal(packed)


def test_video_tokens_are_unpacked_and_another_size_with_as_many_is_refused():
    from fewstep.arrays import TORCH

    pipe, (cond, arguments) = ltx(), CASES[ltx]
    tuned = fewstep.calibrate(pipe, nfe=3, samples=8, progress=False, **cond, **arguments)
    latents = embeds(2, 8, 4, 4, 8)
    assert tuned.plans[3].bands.layout.to_canvas(pipe._pack_latents(latents), TORCH).equal(latents)
    for height, width, frames in [(64, 32, 13), (64, 128, 1)]:
        size = {"height": height, "width": width, "num_frames": frames}
        with pytest.raises(ValueError, match="8 x 4 latents in 4 frames"):
            call(pipe, ltx, ours(pipe, solver=tuned), num_inference_steps=3, **size)


def test_a_pipeline_that_names_no_guidance_is_not_taken_as_unguided():
    pipe = ddpm()
    tuned = fewstep.calibrate(pipe, nfe=3, samples=8, progress=False)
    expected = call(pipe, ddpm, ours(pipe, solver=tuned), num_inference_steps=3)
    guided = ours(pipe, solver=replace(tuned, guidance={"scale": 7.5}))
    assert call(pipe, ddpm, guided, num_inference_steps=3).equal(expected)


def test_a_calibration_refuses_a_hand_off_to_the_refiner():
    base, cond = sdxl(), CASES[sdxl][0]
    tuned = fewstep.calibrate(base, nfe=3, samples=8, progress=False, **cond)
    whole = call(base, sdxl, ours(base, solver=tuned), num_inference_steps=3, denoising_end=1.0)
    with pytest.raises(ValueError, match="denoising_end"):
        call(base, sdxl, num_inference_steps=3, denoising_end=0.8)
    refiner = variant(base, d.StableDiffusionXLImg2ImgPipeline)
    with pytest.raises(ValueError, match="denoising_start"):
        call(refiner, sdxl, num_inference_steps=3, denoising_start=0.99, image=whole)
    with pytest.raises(ValueError, match="denoising_end"):
        fewstep.calibrate(base, nfe=3, denoising_end=0.8, **cond)


def test_a_calibration_travels_with_its_pipeline_and_refuses_misuse(tmp_path):
    pipe = stable_diffusion()
    tuned = fewstep.calibrate(
        pipe, nfe=4, prompts=["a cat", "a dog"], samples=16, guidance_scale=np.float32(3)
    )
    options = {"num_inference_steps": 4, "guidance_scale": 3}
    expected = call(pipe, stable_diffusion, ours(pipe, solver=tuned), **options)
    pipe.save_pretrained(tmp_path)
    assert_same(
        call(d.DiffusionPipeline.from_pretrained(tmp_path), stable_diffusion, **options), expected
    )
    for change, message in [
        ({"guidance_scale": 7}, "guidance"),
        ({"num_inference_steps": 5}, r"nfe in \[4\]"),
        ({"height": 32, "width": 32}, "shape"),
        ({"timesteps": [900, 500, 200, 50]}, "own timesteps"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(pipe, stable_diffusion, **options | change)
    with pytest.raises(ValueError, match="as prompts"):
        fewstep.calibrate(pipe, cond=["a cat"])
    img2img = variant(pipe, d.StableDiffusionImg2ImgPipeline)
    with pytest.raises(ValueError, match="part-way"):
        call(img2img, stable_diffusion, image=IMAGE, strength=0.5, **options)


def timesteps_called(pipe, build, scheduler, **options):
    times = []

    def note(_, given, named):
        times.append(float((given[1] if given[1:] else named["timestep"]).flatten()[0]))

    network = getattr(pipe, "unet", None) or pipe.transformer
    with network.register_forward_pre_hook(note, with_kwargs=True):
        call(pipe, build, scheduler, **options)
    return times


@pytest.mark.parametrize(
    "strength", [0.1, 0.3, 0.33, 0.75, 0.9999, np.float32(0.7), torch.tensor(0.3)]
)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (d.EulerDiscreteScheduler, {"timestep_spacing": "leading"}),
        (d.UniPCMultistepScheduler, {"timestep_spacing": "linspace"}),
        (d.DPMSolverMultistepScheduler, {"use_karras_sigmas": True}),
        (d.DPMSolverMultistepScheduler, {"use_beta_sigmas": True}),
    ],
)
@pytest.mark.parametrize("solver", ["auto", "dpm-3"])
def test_a_strength_adds_the_noise_that_it_did_before_the_swap(kind, settings, strength, solver):
    pipe = variant(stable_diffusion(), d.StableDiffusionImg2ImgPipeline)
    options = {"image": IMAGE, "strength": strength, "num_inference_steps": 20}
    stock = kind.from_config(pipe.scheduler.config, **settings)
    before = timesteps_called(pipe, stable_diffusion, stock, **options)
    after = timesteps_called(pipe, stable_diffusion, ours(pipe, solver=solver), **options)
    assert (len(after), after[0]) == (len(before), before[0])


@pytest.mark.parametrize("strength", [0.1, 0.3, 0.55])
@pytest.mark.parametrize("solver", ["auto", "heun", "dpm-3"])
@pytest.mark.parametrize(
    ("build", "kind"), [(flux, d.FluxImg2ImgPipeline), (sd3, d.StableDiffusion3Img2ImgPipeline)]
)
def test_a_strength_adds_the_stock_noise_on_a_flow(build, kind, solver, strength):
    pipe = variant(build(), kind)
    options = {"image": IMAGE, "strength": strength, "num_inference_steps": 10}
    before = timesteps_called(pipe, build, pipe.scheduler, **options)
    after = timesteps_called(pipe, build, ours(pipe, solver=solver), **options)
    assert (len(after), after[0]) == (len(before), pytest.approx(before[0]))


class OwnPipeline:
    def __init__(self, stock, **options):
        config = {**stock.config, "_class_name": type(stock).__name__}
        self.scheduler = fewstep.Scheduler.from_config(config, **options)

    def __call__(self, steps, strength, denoising_end=None, **options):
        self.scheduler.set_timesteps(steps, **options)
        return self.scheduler.timesteps


@pytest.mark.parametrize("solver", ["auto", "dpm-3"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (d.FlowMatchEulerDiscreteScheduler, {"use_dynamic_shifting": True, "shift_terminal": 0.1}),
        (d.FlowMatchEulerDiscreteScheduler, {"invert_sigmas": True}),
        (d.FlowMatchEulerDiscreteScheduler, {"use_karras_sigmas": True}),
        (d.FlowMatchHeunDiscreteScheduler, {"shift": 3.0}),
        (d.UniPCMultistepScheduler, {"flow_shift": 5.0}),
        (
            d.UniPCMultistepScheduler,
            {"use_karras_sigmas": True, "sigma_min": 0.01, "sigma_max": 200},
        ),
        (d.DPMSolverMultistepScheduler, {"flow_shift": 3.0}),
    ],
)
def test_a_strength_on_each_kind_of_flow_config(kind, settings, solver):
    if "Flow" not in kind.__name__:
        settings = settings | {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
    stock, mu = kind(**settings), {"mu": 1.1} if "use_dynamic_shifting" in settings else {}
    stock.set_timesteps(12, **mu)
    for call_index in (1, 6, 11):
        times = OwnPipeline(stock, solver=solver)(12, (12.5 - call_index) / 12, **mu)
        assert len(times) == 12
        assert abs(times[call_index] - stock.timesteps[call_index * stock.order]) < 1


@pytest.mark.parametrize(("kept", "strength"), [(2, 0.3), (4, 0.6), (10, 0.6)])
def test_a_strength_whose_steps_are_rounded_up(kept, strength):
    """As AnimateDiff counts them with enforce_inference_steps."""
    stock, steps = d.DDIMScheduler(**SD_CONFIG), int(kept / strength)
    stock.set_timesteps(steps)
    assert OwnPipeline(stock)(steps, strength)[-kept] == stock.timesteps[-kept]


def test_a_hand_off_does_not_move_the_start_of_a_strength():
    stock = d.EulerDiscreteScheduler(**SD_CONFIG, use_karras_sigmas=True)
    stock.set_timesteps(20)
    assert OwnPipeline(stock)(20, 0.5, denoising_end=0.9)[10] == stock.timesteps[10].round()


@pytest.mark.parametrize("integer", [None, True])
@pytest.mark.parametrize(("steps", "strength"), [(20, 0.1), (50, 0.06), (100, 0.1), (100, 0.98)])
@pytest.mark.parametrize("betas", ["scaled_linear", "squaredcos_cap_v2"])
def test_a_start_among_crowded_stock_times_leaves_room(betas, steps, strength, integer):
    stock = d.DPMSolverMultistepScheduler(beta_schedule=betas, use_exponential_sigmas=True)
    times = OwnPipeline(stock, integer=integer)(steps, strength)
    assert len(times) == steps
    assert (times.diff() <= -1).all()
    assert times[-1] >= 0


def test_a_modular_pipelines_strength():
    from diffusers.modular_pipelines.stable_diffusion_xl import before_denoise

    pipe = before_denoise.StableDiffusionXLImg2ImgSetTimestepsStep().init_pipeline()
    stock, firsts = d.EulerDiscreteScheduler(**SD_CONFIG, timestep_spacing="leading"), []
    for scheduler in (stock, fewstep.Scheduler.from_config(stock.config)):
        pipe.update_components(scheduler=scheduler)
        firsts += pipe(num_inference_steps=20, batch_size=1, strength=0.3, output="timesteps")[:1]
    assert firsts == [251, 251]


@pytest.mark.parametrize("strength", [0.8, 1.0])
@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [
        ("auto", "other config", 0.02),
        ("heun", "dpm-3", 0.02),
        ("auto", "stock", 0.05),
        ("stock", "auto", 0.05),
    ],
)
def test_base_and_refiner_meet_whichever_is_swapped(first, second, tolerance, strength):
    pipe, problem = variant(sdxl(), d.StableDiffusionXLImg2ImgPipeline), Gaussian(0.0)
    net, seen = problem.model(SCHEDULES["sd"], "noise").net, []
    pipe.unet.forward = lambda x, t, **_: seen.append(x[:1]) or (net(x, t.expand(len(x))),)
    stock = d.EulerDiscreteScheduler(**SD_CONFIG, timestep_spacing="leading")
    named = {
        "stock": stock,
        "other config": fewstep.Scheduler.from_config(
            d.UniPCMultistepScheduler(**SD_CONFIG).config
        ),
    }
    base, refiner = (
        named[name] if name in named else fewstep.Scheduler.from_config(stock.config, solver=name)
        for name in (first, second)
    )
    steps = {"num_inference_steps": 60}
    part = call(pipe, sdxl, base, image=IMAGE, strength=strength, denoising_end=0.5, **steps)
    result = call(pipe, sdxl, refiner, image=part, denoising_start=0.5, **steps)
    start = SCHEDULES["sd"].level(problem.times[0])
    assert_same(result, problem.solution(seen[0], start, SCHEDULES["sd"].clean), tolerance)


@pytest.mark.parametrize(("steps", "share"), [(2, 0.3), (3, 0.3), (4, 0.2)])
def test_a_hand_off_above_sdxls_first_time_meets_there(steps, share):
    base, options = sdxl(), {"num_inference_steps": steps}
    refiner = variant(base, d.StableDiffusionXLImg2ImgPipeline)
    part = call(base, sdxl, ours(base), denoising_end=share, **options)
    stock = d.EulerDiscreteScheduler(**SD_CONFIG, timestep_spacing="leading")
    for scheduler in (stock, ours(base, solver="heun")):
        times = timesteps_called(
            refiner, sdxl, scheduler, image=part, denoising_start=share, **options
        )
        assert times[0] == base.scheduler.timesteps[base.scheduler.step_index]


def test_a_share_that_sdxl_ignores_changes_nothing():
    pipe = sdxl()
    whole = call(pipe, sdxl, ours(pipe), num_inference_steps=6)
    assert call(pipe, sdxl, num_inference_steps=6, denoising_end=np.float32(0.5)).equal(whole)


@pytest.mark.parametrize("build", [dit, flux, wan])
def test_a_stochastic_solver_follows_a_generator_that_step_is_not_given(build):
    pipe = build()
    scheduler = ours(pipe, solver="sde-dpmpp-2m")
    first, second = (call(pipe, build, scheduler, num_inference_steps=4) for _ in range(2))
    assert first.equal(second)
