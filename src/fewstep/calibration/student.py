"""Fitting a plan step by step, on the states that it reaches itself."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np

from fewstep.calibration.job import Job
from fewstep.calibration.space import Space
from fewstep.calibration.teacher import Teacher, combined
from fewstep.plan import START, Plan, Row
from fewstep.schedules import Floats, Level
from fewstep.solvers.weights import kernel
from fewstep.store import Arrays
from fewstep.targets import DATA

WINDOW = 10  # past predictions that a step reads, besides the start noise


def _sources(index: int) -> list[int]:
    return [START, *range(max(index + 1 - WINDOW, 0), index + 1)]


def fitted_plan(fit: Arrays, levels: Sequence[Level], space: Space) -> Plan:
    rows = []
    for index, (start, end) in enumerate(itertools.pairwise(levels)):
        weights = fit[f"weights-{index}"].astype(np.float64)
        history = tuple(zip(_sources(index), weights, strict=True))
        offset = fit[f"offset-{index}"].astype(np.float64).reshape(space.bands.offset_shape)
        rows.append(Row(start, DATA, kernel(start, end).keep, history, offset=offset))
    return Plan(tuple(rows), levels[-1], space.bands)


def fit_student(
    job: Job, teacher: Teacher, records: Sequence[np.ndarray], space: Space, levels: Sequence[Level]
) -> Arrays:
    """Each step keeps DDIM's share of its state, and regresses the rest of the teacher's state.

    So it also repairs what earlier steps got wrong. Besides the weights and the final error, the
    result holds the gain with which the model passed each band's state error on to its prediction,
    and the scatter around that.
    """
    fit: Arrays = {}
    gains, scatter = [], []
    with ExitStack() as stack:
        batches = job.batches(job.seeds)
        calls = [stack.enter_context(closing(job.subject.calls(levels[:-1], b))) for b in batches]
        histories: list[dict[int, np.ndarray]] = [{} for _ in batches]
        states: list[np.ndarray] = []
        for index, (start, end) in enumerate(itertools.pairwise(levels)):
            keep, kept, stacks, responses = kernel(start, end).keep, [], [], []
            for batch, (call, history, record) in enumerate(
                zip(calls, histories, records, strict=True)
            ):
                x, data = call.send(states[batch]) if index else next(call)
                job.spend(len(x))
                state, history[index] = space.forward(x), space.forward(data)
                history.setdefault(START, state)
                if index >= WINDOW:
                    del history[index - WINDOW]
                reads = teacher.state_weights(start), teacher.data_weights(start)
                true_state, true_data, target = combined(
                    np.stack([*reads, teacher.state_weights(end)]), record
                )
                slip, effect = state - true_state, history[index] - true_data
                pairs = (slip, effect), (slip, slip), (effect, effect)
                responses.append(np.stack([space.band_products(*pair) for pair in pairs]))
                kept.append(keep * x)
                stacks.append(
                    np.stack([*(history[i] for i in _sources(index)), target - keep * state])
                )
            # True of any model: moving every prediction moves the state as it would move DDIM's.
            tie = None
            if job.few_conditions:
                tie = np.array([0, *[1] * (len(_sources(index)) - 1), kernel(start, end).gain])
            weights, offset, guesses, errors = _regress(stacks, space, tie)
            states = [x + space.inverse(guess) for x, guess in zip(kept, guesses, strict=True)]
            fit[f"weights-{index}"], fit[f"offset-{index}"] = weights, offset
            cross, slips, effects = job.processes.total(responses) + 1e-30
            gains.append(start.alpha * cross / slips)
            scatter.append(np.sqrt(abs(effects.sum() / np.sum(cross**2 / slips) - 1)))
    samples = len(job.seeds)
    fit["gains"], fit["scatter"] = np.array(gains), np.array(scatter)
    fit["error"] = job.processes.total([e.sum() for e in errors]) / samples
    return fit


def _regress(
    stacks: Sequence[np.ndarray], space: Space, tie: Floats | None
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray], list[Floats]]:
    """Predict the last array of each stack from the others: weights, offset, guesses, errors.

    `tie` is one more value for each array, which every band's weights must predict too.
    """
    processes = space.processes
    emphasis = [np.ones(stack.shape[1]) for stack in stacks]
    for _ in range(2):  # the second pass discounts the samples that the first fitted worst
        means = space.means(stacks, emphasis)
        gram = space.gram(stacks, emphasis, means)
        if tie is not None:
            gram += np.einsum("bii->b", gram)[:, None, None] * np.outer(tie, tie)
        weights = least_squares(gram).T.astype(np.float32)
        spread = weights.take(space.labels, axis=1)
        guesses = [np.einsum("kc,knc->nc", spread, stack[:-1]) for stack in stacks]
        misses = [stack[-1] - guess for stack, guess in zip(stacks, guesses, strict=True)]
        offset = _shrunk_mean(misses, emphasis, space).astype(np.float32)
        for guess, miss in zip(guesses, misses, strict=True):
            guess[:, space.low] += offset
            miss[:, space.low] -= offset
        errors = [
            np.linalg.norm(miss, axis=1).astype(float) / miss.shape[1] ** 0.5 for miss in misses
        ]
        # The aim is the mean error, not its square, which a few samples that change mode dominate.
        typical = processes.total([e.sum() for e in errors]) / processes.total(
            list(map(len, errors))
        )
        emphasis = [1 / np.maximum(e / (typical + 1e-30), 0.3) for e in errors]
    return weights, offset, guesses, errors


def least_squares(gram: Floats) -> Floats:
    """For each Gram matrix, the weights that best predict its last array from the others."""
    features = gram[..., :-1, :-1]
    scale = np.einsum("...ii->...i", features)
    # Only rounding is damped, as any stronger ridge costs accuracy. An array that is the same in
    # every sample, like a flow's first prediction, is all rounding once it is centred.
    largest = scale.max(-1, keepdims=True)
    ridge = np.where(scale < 1e-10 * largest, largest, 1e-11 * scale) + 1e-30
    damped = features + ridge[..., None] * np.eye(scale.shape[-1])
    return np.linalg.solve(damped, gram[..., :-1, -1:])[..., 0]


def _shrunk_mean(misses: Sequence[np.ndarray], emphasis: Sequence[Floats], space: Space) -> Floats:
    """Each coefficient's mean, shrunk in each band by how much of it is sampling noise."""
    mean, square = space.means([np.stack([miss, miss**2]) for miss in misses], emphasis)
    count = space.processes.total([len(miss) for miss in misses])
    bands = space.labels[space.low[0]]
    noise, signal = np.bincount(bands, (square - mean**2) / count), np.bincount(bands, mean**2)
    return np.asarray(mean * np.clip(1 - noise / np.maximum(signal, 1e-30), 0, 1)[bands])
