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


def bounded_least_squares(gram: Floats, most: float) -> Floats:
    """With the weakest ridge that holds each weight but the first within `most`, if any is needed.

    A nearly linear model gives nearly collinear predictions, whose tiny differences earn huge
    weights. Those blow up the rare sample that differs more, which a check seldom meets.
    """
    damped = np.diag([0, *[1] * (gram.shape[-1] - 2), 0])
    scale, ridge = (gram * damped).max((1, 2), keepdims=True), np.zeros((len(gram), 1, 1))
    for share in 10.0 ** np.arange(-11, 3):
        weights = least_squares(gram + ridge * damped)
        wild = abs(weights[:, 1:]).max(1) > most
        if not wild.any():
            break
        ridge[wild] = share * scale[wild]
    return weights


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
