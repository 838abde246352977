"""The solver's own time and memory: `python -m benchmarks.speed [cpu|cuda]`.

The network returns a stored array, so only the solver is timed. Each figure is the median over
repeats, which take turns with the figures beside them. Each follows an untimed run of its own.
"""

import statistics
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from unittest import mock

import diffusers
import numpy as np
import torch
from torch.profiler import profile

import fewstep
from benchmarks.tables import show
from fewstep import planning
from fewstep.calibration import nonlinear

STEPS = 20
SHAPES = [(16, 2), (4, 128, 128), (16, 21, 60, 104), (50, 14), (16, 96, 168)]
BETAS = diffusers.DDPMScheduler(clip_sample=False)
STOCK = {
    "euler": diffusers.FlowMatchEulerDiscreteScheduler(),
    "dpmpp-2m": diffusers.DPMSolverMultistepScheduler(),
    "unipc-2": diffusers.UniPCMultistepScheduler(),
}


def timed(functions, device="cpu", seconds=0.3):
    """Seconds for one call of each."""
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    times = [[] for _ in functions]
    while len(times[0]) < 7 or sum(map(sum, times)) < seconds * len(functions):
        for function, own in zip(functions, times, strict=True):
            function()  # or it would pay for the heap and the caches that the last one left
            finish()
            began = time.perf_counter()
            function()
            finish()
            own.append(time.perf_counter() - began)
    return [statistics.median(own) for own in times]


def per_step(functions, device="cpu", steps=STEPS):
    return [f"{1e6 * seconds / steps:,.0f}" for seconds in timed(functions, device)]


def loop(scheduler, x, output, steps=STEPS, **options):
    """A whole run, as a pipeline makes it."""
    scheduler.set_timesteps(steps, device=x.device)
    scheduler.set_begin_index(0)
    for t in scheduler.timesteps:
        x = scheduler.step(output, t, x, return_dict=False, **options)[0]


def interfaces(stock, solver, x, output, steps=STEPS):
    ours = fewstep.Scheduler.from_config(stock.config, solver=solver)
    model = fewstep.Model(lambda x, t: output, ours.source.schedule(), ours.source.predicts)
    return [
        partial(loop, stock, x, output, steps),
        partial(loop, ours, x, output, steps),
        partial(fewstep.sample, model, x, steps, solver=solver),
    ]


def bare_sum(x, output):
    older = output.clone()

    def run(x=x):
        for _ in range(STEPS):
            x = (x * 0.9).add_(output, alpha=0.1).add_(older, alpha=0.1)

    return run


def calibration_for(shape):
    """Fitted on a thin slice of a video, as frames share their weights."""
    model = fewstep.Model(lambda x, t: x.tanh(), fewstep.DiscreteVP(BETAS.betas), "v")
    thin = (shape[0], 2, *shape[2:]) if len(shape) == 4 else shape
    if np.prod(shape) <= nonlinear.LARGEST_CORRECTED:
        with mock.patch.object(nonlinear, "LEAST_GAIN", -np.inf):  # the dearest kind of step
            return fewstep.calibrate(model, shape, 10, progress=False)
    tuned = fewstep.calibrate(model, thin, 10, samples=8, progress=False)
    plan = tuned.plans[10]
    bands = replace(plan.bands, layout=type(plan.bands.layout).of(shape))
    return replace(tuned, shape=shape, plans={10: replace(plan, bands=bands)})


def steps(device):
    rows = []
    for shape in SHAPES:
        x, output = torch.randn(2, 1, *shape, device=device)
        name = "x".join(map(str, shape))
        for solver, stock in STOCK.items():
            functions = [*interfaces(stock, solver, x, output), bare_sum(x, output)]
            rows.append([name, solver, *per_step(functions, device)])
        for solver, label in (("auto", "auto"), (calibration_for(shape), "calibrated")):
            functions = interfaces(STOCK["unipc-2"], solver, x, output, 10)
            rows.append([name, label, *per_step(functions, device, 10), ""])
    header = ["state", "solver", "diffusers", "`Scheduler`", "`sample`", "bare three-term sum"]
    show(f"Microseconds a step, {device}", header, rows)


def peak_arrays(function, x):
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        function()
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return round(np.cumsum(sizes).max() / x.nbytes)


def memory():
    x, output = torch.randn(2, 1, 4, 128, 128)
    rows = [
        [solver, *(peak_arrays(f, x) for f in interfaces(stock, solver, x, output))]
        for solver, stock in STOCK.items()
    ]
    show("Peak memory, in states", ["solver", "diffusers", "`Scheduler`", "`sample`"], rows)


def plans():
    schedule, rows = fewstep.DiscreteVP(BETAS.betas), []

    def build(solver, nfe, cached=False):
        if not cached:
            planning._closed_form.cache_clear()
        planning.make_plan(schedule, "noise", nfe, solver)

    for solver in ("auto", "dpmpp-2m", "unipc-3", "deis-4", "dpm-3"):
        builds = [partial(build, solver, 20), partial(build, solver, 1000)]
        seconds = [*timed(builds), *timed([partial(build, solver, 20, True)])]
        rows.append([solver, *(f"{1e3 * each:.3f}" for each in seconds)])
    show("Milliseconds to build a plan", ["solver", "20 steps", "1,000 steps", "again"], rows)


def extras():
    import jax
    import jax.numpy as jnp

    rows, schedule = [], fewstep.DiscreteVP(BETAS.betas)
    for shape in [(64, 16, 2), (4, 4, 128, 128)]:
        x, output = torch.randn(2, *shape)
        doubled, seeds = torch.cat([output, output]), range(len(x))
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]

        def ours(x=x, output=output, solver="dpmpp-2m", cond=None, seed=None, **options):
            model = fewstep.Model(lambda *_: output, schedule, **options)
            return fewstep.sample(model, x, STEPS, solver=solver, cond=cond, seed=seed)

        def theirs(x=x, output=output, generator=None, **settings):
            stock = diffusers.DPMSolverMultistepScheduler(**settings)
            return partial(loop, stock, x, output, generator=generator)

        on_jax, jitted = (jnp.asarray(x), jnp.asarray(output)), jax.jit(ours)
        guidance = fewstep.ClassifierFree(5.0, 0.0)
        cases = {
            "NumPy": (partial(ours, x.numpy(), output.numpy()), theirs()),
            "JAX": (lambda a=on_jax: ours(*a).block_until_ready(), theirs()),
            "JAX under `jit`": (lambda a=on_jax, f=jitted: f(*a).block_until_ready(), theirs()),
            "guidance": (partial(ours, x, doubled, cond=x[:, 0, 0], guidance=guidance), theirs()),
            "dynamic thresholding": (
                partial(ours, threshold=fewstep.DynamicThreshold()),
                theirs(thresholding=True),
            ),
            "SDE, a seed for each sample": (
                partial(ours, solver="sde-dpmpp-2m", seed=seeds),
                theirs(generator=generators, algorithm_type="sde-dpmsolver++"),
            ),
        }
        rows += [["x".join(map(str, shape)), k, *per_step(pair)] for k, pair in cases.items()]
    show("Microseconds a DPM++ 2M step", ["batch", "case", "fewstep", "diffusers"], rows)


def fit():
    rows = []
    model = fewstep.Model(lambda x, t: x.tanh(), fewstep.DiscreteVP(BETAS.betas), "v")
    for shape in [(3, 32, 32), (4, 88, 88), (16, 128, 128)]:
        began = time.perf_counter()
        tuned = fewstep.calibrate(model, shape, [5, 10], progress=False)
        rows.append([shape, f"{tuned.evaluations:,}", f"{time.perf_counter() - began:.1f}"])
    show("Calibration round a network that costs nothing", ["state", "evaluations", "s"], rows)


def start_up():
    command = [sys.executable, "-m", "fewstep", "--help"]
    (seconds,) = timed([partial(subprocess.run, command, check=True, capture_output=True)])
    print(f"\n`fewstep --help`: {seconds:.2f} s")


if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("Skipped: there is no CUDA device.")
    steps(device)
    if device == "cpu":
        for part in (memory, plans, extras, fit, start_up):
            part()
