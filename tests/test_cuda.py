"""These skip without a GPU."""

import contextlib

import diffusers as d
import pytest
import torch

import fewstep
from tests.exact import SCHEDULES
from tests.pipelines import SD_CONFIG, call, stable_diffusion

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SHAPE = (4, 16, 16)


def net(x, t, cond=None):
    return (torch.tanh(x) * (0.5 + t.view(-1, 1, 1, 1) / 2000)).to(x.dtype)


MODEL = fewstep.Model(net, SCHEDULES["sd"], "v")


@pytest.fixture(params=["auto", "dpmpp-3s", "sde-dpmpp-2m", "tuned"])
def solver(request):
    if request.param != "tuned":
        return request.param
    like = torch.zeros(1, device="cuda")
    tuned = fewstep.calibrate(MODEL, SHAPE, 6, samples=256, like=like, progress=False)
    assert tuned.scores[6].fitted
    return tuned


@contextlib.contextmanager
def no_syncs():
    """Copies from the host's own memory synchronise too, so this catches them as well."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_matches_the_cpu(solver):
    x = torch.randn(3, *SHAPE)
    on_cpu, on_gpu, half = (
        fewstep.sample(MODEL, given, 6, solver=solver, seed=torch.Generator().manual_seed(0))
        for given in (x, x.cuda(), x.cuda().half())
    )
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, atol=1e-3, rtol=0)
    torch.testing.assert_close(half.float().cpu(), on_cpu, atol=0.05, rtol=0)


def test_sample_does_not_sync_until_its_loop_is_done(solver):
    x = torch.randn(3, *SHAPE, device="cuda")
    fewstep.sample(MODEL, x, 6, solver=solver)  # puts the weights on the device
    with contextlib.ExitStack() as stack:
        stack.enter_context(no_syncs())

        def allow_the_final_check(step):
            if step.number == 5:
                stack.close()

        result = fewstep.sample(
            MODEL, x, 6, solver=solver, seed=[1, 2, 3], callback=allow_the_final_check
        )
    assert result.isfinite().all()


def test_the_scheduler_does_not_sync_before_its_last_step(solver):
    scheduler = fewstep.Scheduler.from_config(
        d.UniPCMultistepScheduler(**SD_CONFIG).config, solver=solver
    )
    x = torch.randn(3, *SHAPE, device="cuda")
    for guard in (contextlib.nullcontext, no_syncs):
        scheduler.set_timesteps(6, device="cuda")
        with guard():
            for t in scheduler.timesteps[:-1]:
                scheduler.step(x, t, x)
        assert scheduler.step_index == 5


def replayed(function, x):
    function(x)
    static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(static)
    static.copy_(x)
    torch.manual_seed(0)
    graph.replay()
    return result.clone()


@pytest.mark.parametrize("interface", ["sample", "scheduler"])
def test_cuda_graph(solver, interface):
    scheduler = fewstep.Scheduler.from_config(
        d.UniPCMultistepScheduler(**SD_CONFIG).config, solver=solver
    )
    scheduler.set_timesteps(6, device="cuda")

    def draw(x):
        if interface == "sample":
            return fewstep.sample(MODEL, x, 6, solver=solver)
        for t in scheduler.timesteps:
            x = scheduler.step(net(x, t), t, x).prev_sample
        return x

    x = torch.randn(3, *SHAPE, device="cuda")
    result = replayed(draw, x)
    torch.manual_seed(0)
    torch.testing.assert_close(result, draw(x))


def test_guidance_and_thresholding_compile_and_capture():
    options = {
        "guidance": fewstep.ClassifierFree(3.0, 0, 0.5),
        "threshold": fewstep.DynamicThreshold(),
    }
    model, cond = fewstep.Model(net, SCHEDULES["sd"], "v", **options), torch.ones(3, device="cuda")

    def draw(x):
        return fewstep.sample(model, x, 4, cond=cond)

    x = torch.randn(3, *SHAPE, device="cuda")
    torch.testing.assert_close(replayed(draw, x), draw(x))
    pytest.importorskip("torch", minversion="2.13")  # CUDA images ship older compilers
    torch.testing.assert_close(torch.compile(draw, fullgraph=True)(x), draw(x), atol=1e-4, rtol=0)


def test_calibrating_a_half_precision_pipeline():
    pipe = stable_diffusion().to("cuda", torch.float16)
    tuned = fewstep.calibrate(
        pipe, nfe=4, prompts=["a cat"], samples=16, batch_size=8, progress=False
    )
    assert tuned.scores[4].fitted
    scheduler = fewstep.Scheduler.from_config(pipe.scheduler.config, solver=tuned)
    assert call(pipe, stable_diffusion, scheduler, num_inference_steps=4).dtype == torch.float16
