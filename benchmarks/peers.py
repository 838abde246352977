"""The other samplers, at the settings that suit them best."""

import diffusers as d

import fewstep
from fewstep.grids import whole_times


def karras_with_one_more_node(subject, nfe):
    """N + 1 nodes, the last one moved to clean data, as the iPNDM papers use."""
    schedule = subject.schedule
    top, lowest = subject.plan(1).levels[0], schedule.level(schedule.t_low)
    times = fewstep.Karras().times(schedule, top, lowest, nfe)[:-1]
    times[0] = top.time
    if schedule.integer:
        times = whole_times(times, schedule.t_low, top.time)
    return [*times, schedule.t_clean]


def peers(problem, nfe):
    """iPNDM runs as fewstep implements it: diffusers' is for one audio model only."""
    subject, config = problem.subject, problem.stock.config
    karras = karras_with_one_more_node(subject, nfe)
    if not subject.schedule.discrete:
        flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
        return {
            "diffusers flow Euler": d.FlowMatchEulerDiscreteScheduler(),
            "diffusers DPM++ 2M": d.DPMSolverMultistepScheduler(**flow),
            "diffusers UniPC-2": d.UniPCMultistepScheduler(**flow),
            "diffusers UniPC-3": d.UniPCMultistepScheduler(**flow, solver_order=3),
            **{f"iPNDM-{k}, uniform": (f"ipndm-{k}", "trailing") for k in (2, 3, 4)},
            "iPNDM-4, Karras": ("ipndm-4", karras),
        }
    # Only with `thresholding` do these clip, and at a largest value of 1 that is plain clipping.
    shared = {"thresholding": config.clip_sample, "timestep_spacing": "linspace"}
    if config.beta_schedule == "squaredcos_cap_v2":
        shared["lambda_min_clipped"] = -5.1  # as diffusers advises for cosine betas

    def stock(kind, **settings):
        return kind.from_config(config, **shared, **settings)

    spaced = {"use_karras_sigmas": True}
    return {
        "diffusers DDIM, trailing": d.DDIMScheduler.from_config(
            config, timestep_spacing="trailing"
        ),
        "diffusers DPM++ 2M, linspace": stock(d.DPMSolverMultistepScheduler),
        "diffusers DPM++ 2M, Karras": stock(d.DPMSolverMultistepScheduler, **spaced),
        "diffusers UniPC-2, linspace": stock(d.UniPCMultistepScheduler),
        "diffusers UniPC-3, Karras": stock(d.UniPCMultistepScheduler, solver_order=3, **spaced),
        "diffusers DEIS-3, Karras": stock(d.DEISMultistepScheduler, solver_order=3, **spaced),
        "iPNDM-4, Karras": ("ipndm-4", karras),
    }
