"""The models that the benchmarks run, each with its diffusers schedule."""

from typing import NamedTuple

import diffusers
import torch

import fewstep
from benchmarks import small_models
from benchmarks.small_models import CACHE
from fewstep.model_subject import ModelSubject

CIFAR = "google/ddpm-cifar10-32"


class Problem(NamedTuple):
    subject: ModelSubject
    stock: diffusers.SchedulerMixin
    samples: int  # that errors are averaged over: seeds 0, 1, 2, ...


def cifar():
    unet = diffusers.UNet2DModel.from_pretrained(CIFAR).to(memory_format=torch.channels_last)
    stock = diffusers.DDPMScheduler.from_pretrained(CIFAR, clip_sample=False)
    model = fewstep.Model(lambda x, t: unet(x, t).sample, fewstep.DiscreteVP(stock.betas))
    return Problem(ModelSubject(model, (3, 32, 32)), stock, 16)


def flow(scale):
    net = small_models.trained(small_models.Flow, small_models.digits)
    guidance = fewstep.ClassifierFree(scale, small_models.NO_LABEL)
    model = fewstep.Model(net, fewstep.RectifiedFlow(), "velocity", guidance=guidance)
    stock = diffusers.FlowMatchEulerDiscreteScheduler()
    return Problem(ModelSubject(model, (1, 16, 16), torch.arange(10)), stock, 128)


def tasks(seed=1):
    return small_models.motions(256, torch.Generator().manual_seed(seed))[1]


def policy(tasks_seed=1):
    net = small_models.trained(small_models.Policy, small_models.motions)
    model = fewstep.Model(net, net.schedule, threshold=fewstep.Clip())
    return Problem(
        ModelSubject(model, (16, 2), tasks(tasks_seed)), small_models.policy_scheduler(), 512
    )


PROBLEMS = {"cifar": cifar, "flow-1": lambda: flow(1), "flow-4": lambda: flow(4), "policy": policy}


def calibrated(name, method="bands", budgets=(5, 10)):
    """At default settings. Delete the file to calibrate again."""
    path = CACHE / f"{name}-{method}-{'-'.join(map(str, budgets))}.safetensors"
    if not path.exists():
        # The policy is fitted on other tasks than those it is measured on.
        subject = (policy(tasks_seed=2) if name == "policy" else PROBLEMS[name]()).subject
        fewstep.calibrate(subject, nfe=budgets, method=method, resume=CACHE).save(path)
    return fewstep.load(path)
