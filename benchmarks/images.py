"""Whether the CIFAR samples look right, and how fast they come: `python -m benchmarks.images`.

It also draws the README's picture.
"""

import math
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from matplotlib.figure import Figure
from scipy.fft import dctn
from scipy.stats import sem
from torch.nn import functional
from tqdm import tqdm

import fewstep
from benchmarks.accuracy import BUDGETS, CALIBRATED, REFERENCE_NFE, curves, measured
from benchmarks.peers import peers
from benchmarks.problems import CIFAR, calibrated, cifar
from benchmarks.small_models import CACHE
from benchmarks.speed import timed
from benchmarks.tables import show
from fewstep.calibration.teacher import teacher_plan
from fewstep.comparison import Runner
from fewstep.comparison.contenders import entries, plan_entry
from fewstep.metrics import calls_to_reach, sample_errors
from fewstep.model_subject import seeded_noise
from fewstep.pictures import tiled

PROBLEM = cifar()
DINO = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
TUNED = {nfe: calibrated("cifar", budgets=pair) for pair in CALIBRATED for nfe in pair}
RUN = Runner(PROBLEM.subject, range(PROBLEM.samples), CACHE, tqdm(disable=True))
CONVERGED = RUN(plan_entry(PROBLEM.subject, "", teacher_plan(PROBLEM.subject, REFERENCE_NFE)))[0]


def samples(setting, nfe, run=RUN):
    return run(next(e for e in entries(PROBLEM.subject, {"": setting}, [nfe]) if e.nfe == nfe))[0]


def high_frequency_energy(images):
    """Above half the Nyquist frequency."""
    high = np.hypot(*np.ogrid[:32, :32]) > 16
    return np.square(dctn(images, axes=(2, 3), norm="ortho")[..., high]).sum()


@torch.no_grad()
def features(images):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    pixels = torch.from_numpy(images).clamp(-1, 1) / 2 + 0.5
    return DINO((functional.interpolate(pixels, 224, mode="bicubic") - mean) / std).pooler_output


def distances(images, wanted):
    return (1 - functional.cosine_similarity(features(images), wanted)).numpy()


def quality():
    wanted, rows = features(CONVERGED), []

    def distance(images):
        return distances(images, wanted).mean()

    for nfe, tuned in sorted(TUNED.items()):
        ours = samples(tuned, nfe)
        best = min(distance(samples(peer, 2 * nfe)) for peer in peers(PROBLEM, 2 * nfe).values())
        energy = high_frequency_energy(ours) / high_frequency_energy(CONVERGED)
        rows.append([nfe, f"{distance(ours):.3f}", f"{best:.3f}", f"{energy:.0%}"])
    show(
        "Blur", ["calls", "DINOv2 distance", "best peer's at twice the calls", "fine detail"], rows
    )


def more_images():
    """A few images that change into another picture move a mean, so 16 say little about it."""
    run = Runner(PROBLEM.subject, range(16, 272), CACHE, tqdm(disable=True))
    converged = run(plan_entry(PROBLEM.subject, "", teacher_plan(PROBLEM.subject, 80)))[0]
    wanted = features(converged)
    measures = {
        "error": partial(sample_errors, reference=converged),
        "DINOv2": partial(distances, wanted=wanted),
    }
    rows = []
    for nfe, tuned in sorted(TUNED.items()):
        peer = peers(PROBLEM, 2 * nfe)["iPNDM-4, Karras"]
        both = samples(tuned, nfe, run), samples(peer, 2 * nfe, run)
        for name, measure in measures.items():
            ours, theirs = map(measure, both)
            figures = ours.mean(), theirs.mean(), sem(ours - theirs), *np.median([ours, theirs], 1)
            rows.append(
                [nfe, name, *(f"{f:.4f}" for f in figures), f"{np.mean(ours < theirs):.0%}"]
            )
    header = ["calls", "measure", "mean", "peer's", "standard error", "median", "peer's", "wins"]
    show("256 more images", header, rows)


def half_precision():
    """The calibration was fitted in float32. Here only the network is narrower."""
    unet = diffusers.UNet2DModel.from_pretrained(CIFAR).to(torch.bfloat16)
    narrow = fewstep.Model(lambda x, t: unet(x.bfloat16(), t).sample, PROBLEM.subject.schedule)
    noise = torch.from_numpy(seeded_noise(CONVERGED.shape[1:], range(PROBLEM.samples)))
    rows = []
    for solver, nfe in ((TUNED[5], 5), (TUNED[10], 10), ("auto", 10), ("auto", 20)):
        result = fewstep.sample(narrow, noise, nfe, solver=solver).numpy()
        name = "`auto`" if solver == "auto" else "calibrated"
        rows.append([name, nfe, f"{sample_errors(result, CONVERGED).mean():.4f}"])
    show("The network in bfloat16", ["sampler", "calls", "error"], rows)


def throughput():
    """DDPMPipeline passes a generator, which diffusers' UniPC and DEIS do not accept."""

    def usable(nfe):
        return {k: v for k, v in peers(PROBLEM, nfe).items() if "DDIM" in k or "DPM++" in k}

    errors, rows = curves(PROBLEM, usable, BUDGETS)[0], []
    pipe = diffusers.DDPMPipeline.from_pretrained(CIFAR)
    pipe.set_progress_bar_config(disable=True)

    def draw(scheduler, nfe):
        pipe.scheduler = scheduler
        pipe(batch_size=4, num_inference_steps=nfe)

    (result, _) = measured(PROBLEM, TUNED[5], [5]).results
    name = min(errors, key=lambda name: calls_to_reach(errors[name], result.error))
    calls = math.floor(calls_to_reach(errors[name], result.error))  # in the peer's favour
    ours = fewstep.Scheduler.from_config(pipe.scheduler.config, solver=TUNED[5])
    runs = {"calibrated": (ours, 5), name: (usable(calls)[name], calls)}
    seconds = timed([partial(draw, *run) for run in runs.values()])
    for (label, (_, nfe)), each in zip(runs.items(), seconds, strict=True):
        rows.append([label, nfe, f"{4 / each:.2f}"])
    show(
        f"DDPMPipeline at error {result.error:.3f}", ["scheduler", "calls", "images a second"], rows
    )


def picture():
    stock = peers(PROBLEM, 5)["diffusers UniPC-2, linspace"]
    strips = {
        "UniPC, 5 calls": samples(stock, 5),
        "UniPC, 10 calls": samples(stock, 10),
        "calibrated, 5 calls": samples(TUNED[5], 5),
        "converged": CONVERGED,
    }
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    for axes, (label, run) in zip(figure.subplots(len(strips)), strips.items(), strict=True):
        axes.imshow(tiled(PROBLEM.subject.pictures(run[:10], ()), 10), interpolation="nearest")
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
    figure.savefig(Path(__file__).parents[1] / "docs/samples.png", dpi=110, bbox_inches="tight")


if __name__ == "__main__":
    picture()
    quality()
    more_images()
    half_precision()
    throughput()
