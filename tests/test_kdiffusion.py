import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fewstep
from tests.exact import SCHEDULES, SD_BETAS, Gaussian, Mixture, normal, rms

NOISE = torch.tensor(normal(8, 2, 4, 4), dtype=torch.float32)
MIXTURE = Mixture.random(32, components=4)


@pytest.fixture(params=["noise", "v"])
def denoiser(request, k_diffusion):
    net = MIXTURE.model(SCHEDULES["sd"], request.param).net
    external = k_diffusion.external
    wrapper = (
        external.DiscreteEpsDDPMDenoiser
        if request.param == "noise"
        else external.DiscreteVDDPMDenoiser
    )
    alphas_cumprod = torch.tensor(np.cumprod(1 - SD_BETAS), dtype=torch.float32)
    return wrapper(lambda x, t, bias=0.0: net(x, t) + bias, alphas_cumprod, False)


@pytest.mark.parametrize(
    ("theirs", "solver"),
    [
        ("euler", "euler"),
        ("heun", "heun"),
        ("dpmpp_2m", "dpmpp-2m"),
        ("dpm_2", "dpm-2"),
        ("lms", fewstep.DEIS(4, "sigma", "ramp")),
        ("euler_ancestral", "ddpm"),
        ("dpmpp_2m_sde", "sde-dpmpp-2m"),
    ],
)
def test_agrees_with_k_diffusion(k_diffusion, denoiser, theirs, solver):
    sigmas, results, calls = denoiser.get_sigmas(9), [], ([], [])
    noisy = (
        {"noise_sampler": lambda a, b: (NOISE * 50 * a).sin()}
        if theirs.endswith(("al", "sde"))
        else {}
    )
    for sampler, own, seen in zip(
        (getattr(k_diffusion.sampling, f"sample_{theirs}"), fewstep.k_sample),
        ({}, {"solver": solver}),
        calls,
        strict=True,
    ):
        results.append(
            sampler(
                denoiser,
                NOISE * sigmas[0],
                sigmas,
                {"bias": 0.01},
                seen.append,
                True,
                **noisy,
                **own,
            )
        )
    torch.testing.assert_close(*results, atol=3e-4, rtol=0)
    for expected, got in zip(*calls, strict=True):
        torch.testing.assert_close(got, {key: expected[key] for key in got}, atol=3e-4, rtol=1e-4)


def converged(k_diffusion, denoiser):
    sigmas = k_diffusion.sampling.get_sigmas_karras(150, denoiser.sigma_min, denoiser.sigma_max)
    return k_diffusion.sampling.sample_heun(denoiser, NOISE * sigmas[0], sigmas, disable=True)


def test_the_default_beats_dpmpp_2m(k_diffusion, denoiser):
    exact = converged(k_diffusion, denoiser)
    karras = k_diffusion.sampling.get_sigmas_karras(12, denoiser.sigma_min, denoiser.sigma_max)
    for sigmas in (karras, denoiser.get_sigmas(12)):
        ours, theirs = (
            rms(sampler(denoiser, NOISE * sigmas[0], sigmas, disable=True), exact)
            for sampler in (fewstep.k_sample, k_diffusion.sampling.sample_dpmpp_2m)
        )
        assert ours < theirs


@pytest.mark.parametrize("made_on", ["betas", "sigmas"])
def test_a_calibration(k_diffusion, denoiser, made_on):
    sigmas = denoiser.get_sigmas(5)
    model = MIXTURE.model(SCHEDULES["sd"])
    if made_on == "sigmas":
        model = fewstep.Model(denoiser, fewstep.VE(float(sigmas[-2]), float(sigmas[0])), "data")
    tuned = fewstep.calibrate(model, (2, 4, 4), 5, samples=128, progress=False)
    exact, x = converged(k_diffusion, denoiser), NOISE * sigmas[0]
    error = rms(fewstep.k_sample(denoiser, x, sigmas, solver=tuned), exact)
    assert error < 0.3 * rms(fewstep.k_sample(denoiser, x, sigmas), exact)
    with pytest.raises(ValueError, match="pure noise"):
        fewstep.k_sample(denoiser, x, sigmas / 2, solver=tuned)


@pytest.mark.parametrize("name", ["zero-snr", "cosine"])
def test_a_calibration_that_starts_at_infinite_sigma(name):
    model, sigmas = MIXTURE.model(SCHEDULES[name]), torch.tensor([4500.0, 9, 3, 1, 0])
    tuned = fewstep.calibrate(model, (2, 4, 4), 4, samples=32, progress=False)

    def denoiser(x, sigma):
        return MIXTURE.denoise(x, 1.0, float(sigma[0]))

    result = fewstep.k_sample(denoiser, NOISE * sigmas[0], sigmas, solver=tuned)
    assert rms(result, fewstep.sample(model, NOISE, solver=tuned)) < 1e-3
    with pytest.raises(ValueError, match="pure noise"):
        fewstep.k_sample(denoiser, NOISE, sigmas / 300, solver=tuned)


@pytest.mark.parametrize("host", ["ComfyUI", "web UI"])
def test_a_calibration_refuses_guidance_far_above_its_own(host):
    model = MIXTURE.model(SCHEDULES["flow"])
    unnamed = fewstep.calibrate(model, (2, 4, 4), 3, samples=16, progress=False)
    guided = replace(unnamed, guidance={"scale": 3.0, "rescale": 0.5})

    def draw(solver, scale):
        def denoiser(x, sigma, cond_scale=None):
            return model.net(x, sigma)

        denoiser.inner_model = SimpleNamespace(cfg=scale) if host == "ComfyUI" else None
        extra_args = {"cond_scale": scale} if host == "web UI" else {}
        return fewstep.k_sample(denoiser, NOISE, torch.linspace(1, 0, 4), extra_args, solver=solver)

    assert torch.equal(draw(guided, 6), draw(unnamed, 7.5))
    with pytest.raises(ValueError, match="up to scale 6"):
        draw(guided, 7.5)


def test_a_shifted_flow_needs_no_option():
    model, way = MIXTURE.model(SCHEDULES["flow"]), torch.linspace(1, 0, 9)
    sigmas = 3 * way / (1 + 2 * way)
    exact = fewstep.sample(model, NOISE, 100, grid="bell")
    euler = fewstep.k_sample(model.net, NOISE, sigmas, solver="euler")
    assert rms(fewstep.k_sample(model.net, NOISE, sigmas), exact) < rms(euler, exact)


def test_rising_and_repeated_sigmas(denoiser):
    sigmas = np.geomspace(10, 0.05, 30).tolist()
    data = fewstep.k_sample(denoiser, 10 * NOISE, [sigmas[0], *sigmas])
    assert rms(fewstep.k_sample(denoiser, data, sigmas[::-1]) / 10, NOISE) < 0.02


def test_flows():
    model, sigmas = Gaussian().model(SCHEDULES["flow"]), torch.linspace(1, 0, 21)
    assert rms(fewstep.k_sample(model.net, NOISE, sigmas), 0.3 + 0.5 * NOISE) < 3e-3
    result = fewstep.k_sample(model.net, NOISE, sigmas, solver="ddpm", flow=True, seed=0)
    torch.testing.assert_close(result, fewstep.sample(model, NOISE, 20, solver="ddpm", seed=0))
    with pytest.raises(ValueError, match="flow=True"):
        fewstep.k_sample(model.net, NOISE, sigmas, solver="ddpm")


def test_sigmas_that_turn_back_are_refused(denoiser):
    with pytest.raises(ValueError, match="out of order"):
        fewstep.k_sample(denoiser, NOISE, [10.0, 5, 2, 5, 2, 1, 0])


@pytest.mark.parametrize("solver", ["dpmpp-2m", "ddpm"])
def test_low_sigmas_are_read_as_the_model_says(denoiser, solver):
    def draw(model, **options):
        return fewstep.k_sample(model, NOISE, [0.9, 0.5, 0.2, 0], solver=solver, seed=0, **options)

    def comfy(sigma_max):
        model = SimpleNamespace(model_sampling=SimpleNamespace(sigma_max=torch.tensor(sigma_max)))
        wrapped = functools.partial(denoiser)
        wrapped.inner_model = SimpleNamespace(inner_model=model)
        return wrapped

    exploding, flow = draw(denoiser, flow=False), draw(denoiser, flow=True)
    assert not exploding.equal(flow)
    assert draw(denoiser).equal(exploding) and draw(comfy(14.6)).equal(exploding)
    assert draw(comfy(1.0)).equal(flow)
