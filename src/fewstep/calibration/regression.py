"""The linear algebra that the fits share."""

from collections.abc import Sequence

import numpy as np

from fewstep.processes import Processes
from fewstep.schedules import Floats


def least_squares(gram: Floats, ridge: float = 1e-11) -> Floats:
    """For each Gram matrix, the weights that best predict its last array from the others."""
    features = gram[..., :-1, :-1]
    scale = np.einsum("...ii->...i", features)
    # Only rounding is damped, as any stronger ridge costs accuracy. An array that is the same in
    # every sample, like a flow's first prediction, is all rounding once it is centred.
    largest = scale.max(-1, keepdims=True)
    damping = np.where(scale < 1e-10 * largest, largest, ridge * scale) + 1e-30
    damped = features + damping[..., None] * np.eye(scale.shape[-1])
    return np.linalg.solve(damped, gram[..., :-1, -1:])[..., 0]


def mean_error(misses: Sequence[np.ndarray], processes: Processes) -> tuple[float, list[Floats]]:
    """The mean over every process's samples of their RMS miss, and this process's own."""
    rows = (miss.reshape(len(miss), -1) for miss in misses)
    errors = [np.linalg.norm(row, axis=1).astype(float) / row.shape[1] ** 0.5 for row in rows]
    total, count = processes.total([np.array([e.sum(), len(e)]) for e in errors])
    return float(total / count), errors


def emphasis(misses: Sequence[np.ndarray], processes: Processes) -> list[Floats]:
    """Sample weights under which least squares lowers the mean error. Its square is dominated by
    a few samples that change mode."""
    typical, errors = mean_error(misses, processes)
    return [1 / np.maximum(e / (typical + 1e-30), 0.3) for e in errors]


def principal_axes(columns: Sequence[np.ndarray], processes: Processes) -> Floats:
    """As rows, strongest first, with fixed signs, and rounded as a file will hold them."""
    moments = processes.total([c.astype(np.float64) @ c.T for c in columns])
    return as_stored(with_fixed_signs(np.linalg.eigh(moments)[1].T[::-1]))


def with_fixed_signs(rows: Floats) -> Floats:
    return np.asarray(rows * np.sign(np.take_along_axis(rows, abs(rows).argmax(1)[:, None], 1)))


def as_stored(values: Floats, dtype: type[np.floating] = np.float32) -> Floats:
    return values.astype(dtype).astype(np.float64)
