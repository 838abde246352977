"""The two non-linear terms that a calibration may add to a step, for small states.

Both read four inputs: the data prediction, the step's linear result, its state, and the data
prediction before.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fewstep.arrays import Array, Backend
from fewstep.schedules import Floats

INPUTS = 4


class Gate(NamedTuple):
    """Weights that follow each number's own prediction: near the edge of the data's range, it
    moves differently than in the middle."""

    centre: float
    scale: float
    weights: Floats  # for each power of the opening: a constant, then one weight for each input

    def bound(self, backend: Backend, like: Array) -> "BoundGate":
        opening = np.array([-self.centre, 1, *[0] * (INPUTS - 1)]) / self.scale
        rows = np.vstack([opening, self.weights[::-1]])
        return BoundGate(*(backend.constant(p.copy(), like) for p in (rows[:, :1], rows[:, 1:])))


class BoundGate(NamedTuple):
    """Affine maps of the inputs: the opening's argument, then the highest power's factor first."""

    constants: Array
    weights: Array


def stacked(inputs: Sequence[Array], backend: Backend) -> Array:
    """As (inputs, samples, numbers), which both terms take. They give (samples, numbers)."""
    return backend.xp.stack(inputs).reshape(INPUTS, inputs[0].shape[0], -1)


def gated(gate: BoundGate, inputs: Array, backend: Backend) -> Array:
    sums = backend.matmul(gate.weights, inputs.reshape(INPUTS, -1))
    argument, total, *terms = sums + gate.constants
    opening = backend.xp.tanh(argument)
    for term in terms:
        total = backend.multiply_add(total, opening, term)
    return total.reshape(inputs.shape[1:])


class Recall(NamedTuple):
    """What the step missed on like calibration samples: a regression on each input's point along
    a plan's axes, and on Gaussian bumps around remembered points of the data prediction."""

    origins: Floats  # (inputs, axes)
    scales: Floats  # (inputs,)
    gain: float  # keeps what follows within the range of float16
    centres: Floats  # (bumps, axes)
    values: Floats  # (bumps + inputs * axes, patterns)
    patterns: Floats  # (patterns, numbers in a sample)

    def bound(self, axes: Floats, backend: Backend, like: Array) -> "BoundRecall":
        scales = self.scales[:, None, None]
        parts = [scales * axes, scales * self.origins[:, None], 2 * self.centres.T]
        parts += [(self.centres**2).sum(1), self.values, self.gain * self.patterns]
        return BoundRecall(*(backend.constant(np.ascontiguousarray(p), like) for p in parts))


class BoundRecall(NamedTuple):
    axes: Array
    origins: Array
    doubled_centres: Array
    square_lengths: Array
    values: Array
    patterns: Array


def features(recall: BoundRecall, inputs: Array, backend: Backend) -> Array:
    point, *others = backend.matmul(inputs, recall.axes) - recall.origins
    products = backend.matmul(point, recall.doubled_centres)
    bumps = backend.xp.exp(products - recall.square_lengths - (point * point).sum(1)[:, None])
    return backend.xp.hstack([bumps, point, *others])


def recalled(recall: BoundRecall, inputs: Array, backend: Backend) -> Array:
    amounts = backend.matmul(features(recall, inputs, backend), recall.values)
    return backend.matmul(amounts, recall.patterns)
