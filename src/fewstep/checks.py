"""Argument checks whose messages name the cause."""

import difflib
import numbers
from collections.abc import Collection, Iterable
from typing import Any

MAX_NFE = 10_000


def check_name(kind: str, name: object, known: Collection[str]) -> str:
    """Return the entry of `known` that `name` spells, whatever its case and separators."""
    typed = str(name).strip().lower().replace("++", "pp").replace("_", "-").replace(" ", "-")
    if typed in known:
        return typed
    nearest = difflib.get_close_matches(typed, known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(known)}.")


def check_count(name: str, value: object, most: int = MAX_NFE, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be between {least} and {most:,}, not {value}.")
    return int(value)


def check_counts(name: str, values: Any, most: int = MAX_NFE) -> list[int]:
    """One count or several, as a sorted list without repeats."""
    listed = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return sorted({check_count(name, each, most) for each in listed})


def as_floats(frozen: object, *fields: str) -> None:
    """A scalar from an array library would bring its type into the arithmetic, and into files."""
    for field in fields:
        object.__setattr__(frozen, field, float(getattr(frozen, field)))


def check_output_shape(output: Any, x: Any, source: str = "model") -> None:
    if output.shape != x.shape:
        raise ValueError(
            f"The {source} returned shape {tuple(output.shape)} for a state of shape "
            f"{tuple(x.shape)}. They must be equal."
        )
