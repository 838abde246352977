"""A list of conditions: an array, a sequence, or a mapping of those."""

import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewstep.arrays import backend_of


def count_conditions(cond: Any) -> int:
    if isinstance(cond, Mapping):
        sizes = {count_conditions(part) for part in cond.values()}
        if len(sizes) != 1:
            raise ValueError(f"Each key of cond needs as many entries, but they have {sizes}.")
        return sizes.pop()
    if cond is None:
        return 1
    listed = isinstance(cond, list | tuple | range) or getattr(cond, "ndim", 0) > 0
    if not listed or len(cond) == 0:
        raise ValueError(f"Expected a list or array of at least one condition, not {cond!r}.")
    return len(cond)


def are_labels(cond: Any) -> bool:
    """Whether each condition is one whole number."""
    if isinstance(cond, Mapping):
        return all(map(are_labels, cond.values()))
    first: Any = None if cond is None else cond[0]
    return isinstance(first.item() if getattr(first, "ndim", None) == 0 else first, int)


def spread_rows(seeds: Sequence[int], count: int) -> list[int]:
    """Any `count` seeds in a row pick each condition once, and fewer are spread over the list."""
    stride = next(s for s in itertools.count(round(0.618 * count)) if math.gcd(s, count) == 1)
    return [seed * stride % count for seed in seeds]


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
