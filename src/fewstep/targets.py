"""Prediction targets. Each is a fixed mix of the data x0 and the noise eps behind a state."""

from typing import NamedTuple

from fewstep.checks import check_name
from fewstep.schedules import Level, Schedule

TARGETS = ("noise", "data", "score", "v", "velocity")


class Mix(NamedTuple):
    """data * x0 + noise * eps."""

    data: float
    noise: float


DATA, NOISE = Mix(1.0, 0.0), Mix(0.0, 1.0)


def check_target(name: str) -> str:
    return check_name("prediction target", name, TARGETS)


def sees_data_in_pure_noise(predicts: str) -> bool:
    """At alpha = 0 the noise is the state itself, so predicting it says nothing about x0."""
    return predicts not in ("noise", "score")


def target_mix(predicts: str, schedule: Schedule, level: Level) -> Mix:
    match predicts:
        case "noise":
            return NOISE
        case "data":
            return DATA
        case "score":
            return Mix(0.0, -1 / level.beta)
        case "v":
            return Mix(-level.beta, level.alpha)
    return Mix(*map(float, schedule.rates(level.time)))


def conversion(target: Mix, level: Level) -> tuple[tuple[float, float], tuple[float, float]]:
    """x0, then eps, each as its weights on the state and on the model's output."""
    determinant = level.alpha * target.noise - level.beta * target.data
    if not determinant:
        raise ValueError(
            f"At time {level.time:g} (alpha = {level.alpha:g}, beta = {level.beta:g}) this model's "
            "output does not determine the data. Start the grid at a lower noise level."
        )
    return (
        (target.noise / determinant, -level.beta / determinant),
        (-target.data / determinant, level.alpha / determinant),
    )
