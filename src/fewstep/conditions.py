"""A list of conditions: an array, a sequence, or a mapping of those."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewstep.arrays import backend_of


def count_conditions(cond: Any) -> int:
    parts = cond.values() if isinstance(cond, Mapping) else [cond]
    sizes = {1} if cond is None else {len(part) for part in parts}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError("Give at least one prompt or condition, and as many under each key.")
    return sizes.pop()


def picked(cond: Any, rows: list[int]) -> Any:
    if cond is None:
        return None
    if isinstance(cond, Mapping):
        return {key: picked(value, rows) for key, value in cond.items()}
    return [cond[row] for row in rows] if isinstance(cond, Sequence) else cond[np.array(rows)]


def digest(cond: Any) -> str:
    if isinstance(cond, Mapping):
        return repr({key: digest(value) for key, value in cond.items()})
    if isinstance(cond, list | tuple):
        return repr([digest(value) for value in cond])
    if hasattr(cond, "getpixel"):  # an image, whose repr holds its address
        cond = np.asarray(cond)
    if not getattr(cond, "ndim", 0):
        return repr(cond)
    backend = backend_of(cond)
    return hashlib.sha256(backend.to_numpy(backend.widen(cond)).tobytes()).hexdigest()
