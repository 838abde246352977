"""`auto` on Gaussian mixtures with other schedules: `python -m benchmarks.analytic`.

Each entry is auto's error over that of the best of 20 pairs of peer and grid, picked afterwards
for that very problem and budget, and then over that of the best single pair for the schedule.
"""

import itertools

import numpy as np

import fewstep
from benchmarks.peers import karras_with_one_more_node
from benchmarks.tables import show
from fewstep.model_subject import ModelSubject
from tests.exact import COSINE_BETAS, SCHEDULES, Mixture, normal, rms

BUDGETS = (5, 8, 10, 20)
PEERS = ("dpmpp-2m", "unipc-2", "unipc-3", "ipndm-3", "ipndm-4")
NAMED = {
    "linear VP": SCHEDULES["linear"],
    "Stable Diffusion betas": SCHEDULES["sd"],
    "cosine betas": fewstep.DiscreteVP(COSINE_BETAS),
    "zero terminal SNR": SCHEDULES["zero-snr"],
    "EDM": SCHEDULES["ve"],
    "rectified flow": SCHEDULES["flow"],
}


def log_errors(schedule, problem):
    """By budget, for auto and then for each peer."""
    model, noise, top = problem.model(schedule), normal(64, 32), schedule.level(schedule.t_noise)
    exact = problem.solution(noise * schedule.prior_scale(top), top, schedule.clean)
    table = []
    for nfe in BUDGETS:
        longer = karras_with_one_more_node(ModelSubject(model, (32,), like=noise), nfe)
        pairs = [("auto", None), *itertools.product(PEERS, ("uniform", "karras", "lambda", longer))]
        table.append(
            [rms(fewstep.sample(model, noise, nfe, solver=s, grid=g), exact) for s, g in pairs]
        )
    return np.log(table)


if __name__ == "__main__":
    problems = [Mixture.random(32, seed, scale=s) for seed, s in ((11, 0.5), (12, 1.0), (13, 1.5))]
    rows = []
    for name, schedule in NAMED.items():
        errors = np.array([log_errors(schedule, problem) for problem in problems])
        ours, others = errors[..., 0], errors[..., 1:]
        hindsight = np.exp((ours - others.min(-1)).mean(0))
        single = np.exp(ours.mean() - others.mean((0, 1)).min())
        rows.append([name, *(f"{ratio:.2f}" for ratio in (*hindsight, single))])
    show("auto's error over the best peer's", ["schedule", *BUDGETS, "against one pair"], rows)
