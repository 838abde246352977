"""How far samples are from the converged ones."""

import math
from collections.abc import Mapping

import numpy as np
from scipy.spatial.distance import cdist

from fewstep.schedules import Floats


def sample_errors(samples: np.ndarray, reference: np.ndarray) -> Floats:
    """The RMS difference of each sample."""
    difference = (samples - reference).reshape(len(samples), -1)
    return np.asarray(np.sqrt(np.mean(np.square(difference), axis=1, dtype=np.float64)))


def calls_to_reach(errors: Mapping[int, float], target: float) -> float:
    """Where a curve of error by calls first falls to `target`, interpolated on log axes.

    A curve that never does gives its largest budget, which is then a lower bound.
    """
    budgets = sorted(errors)
    for fewer, more in zip([budgets[0], *budgets], budgets, strict=False):
        if errors[more] <= target:
            if fewer == more or not errors[more]:
                return more
            way = math.log(errors[fewer] / target) / math.log(errors[fewer] / errors[more])
            return float(fewer * (more / fewer) ** way)
    return budgets[-1]


def energy_distance(samples: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """2 E|x - y| - E|x - x'| - E|y - y'| over E|y - y'|, and its jackknife standard error.

    It is unbiased, so near 0 for equal distributions. Rows with one index share their start
    noise, and are never compared.
    """
    x, y = (np.reshape(rows, (len(rows), -1)) for rows in (samples, reference))
    across, within = cdist(x, y), cdist(y, y)
    pairs = across + across.T - cdist(x, x) - within
    np.fill_diagonal(pairs, 0)
    count, scale = len(x), within.sum() or 1.0
    left_out = (pairs.sum() - 2 * pairs.sum(1)) * count / (count - 2)
    return float(pairs.sum() / scale), float(left_out.std() * math.sqrt(count - 1) / scale)
