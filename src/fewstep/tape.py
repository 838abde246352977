"""Turns a solver, written as ordinary algebra on symbols, into the rows of a plan."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fewstep.plan import Plan, Row, Weight
from fewstep.schedules import Level, Schedule

Symbol = tuple[str, int]


def add_weights(a: Weight, b: Weight) -> Weight | None:
    """a + b, or None where only rounding error is left, so that no array is kept for it."""
    total = a + b
    cancelled = abs(total) <= 1e-13 * abs(a)
    return None if (cancelled.all() if isinstance(cancelled, np.ndarray) else cancelled) else total


class Sum:
    """A linear combination of arrays that will only exist when the plan runs."""

    __slots__ = ("terms",)
    __array_ufunc__ = None  # makes `array * sum` call __rmul__

    def __init__(self, terms: dict[Symbol, Weight]) -> None:
        self.terms = terms

    def __add__(self, other: Sum) -> Sum:
        terms = dict(self.terms)
        for symbol, weight in other.terms.items():
            total = add_weights(terms.pop(symbol), weight) if symbol in terms else weight
            if total is not None:
                terms[symbol] = total
        return Sum(terms)

    def __sub__(self, other: Sum) -> Sum:
        return self + -1.0 * other

    def __rmul__(self, factor: Weight) -> Sum:
        return Sum({symbol: factor * weight for symbol, weight in self.terms.items()})


ONE = Sum({("one", 0): 1.0})
FRESH_NOISE = Sum({("fresh", 0): 1.0})


def weighted(weights: Iterable[Weight], values: Iterable[Sum]) -> Sum:
    total = Sum({})
    for weight, value in zip(weights, values, strict=True):
        total += weight * value
    return total


class Tape:
    """Records the model calls of a solver, and the state that each one is given."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.start = Sum({("state", 0): 1.0})
        self._calls: list[tuple[Level, tuple[Weight, Weight]]] = []
        self._results: list[Sum] = []

    def call(self, x: Sum, level: Level, mix: tuple[Weight, Weight]) -> tuple[Sum, Sum]:
        """Call the model on `x`. Return the state it saw, and its prediction in the form `mix`."""
        if self._calls:
            self._results.append(self._from_latest_state(x))
        index = len(self._calls)
        self._calls.append((level, mix))
        return Sum({("state", index): 1.0}), Sum({("prediction", index): 1.0})

    def finish(self, x: Sum, end: Level) -> Plan:
        rows = []
        results = [*self._results, self._from_latest_state(x)]
        for index, ((level, mix), result) in enumerate(zip(self._calls, results, strict=True)):
            terms = result.terms
            history = [(i, w) for (kind, i), w in terms.items() if kind == "prediction"]
            state, fresh = terms.get(("state", index), 0.0), float(terms.get(("fresh", 0), 0.0))
            rows.append(Row(level, mix, state, tuple(history), fresh, terms.get(("one", 0))))
        return Plan(tuple(rows), end)

    def _from_latest_state(self, x: Sum) -> Sum:
        """Rewrite earlier states through the latest one.

        A run then stores no state, and a change that the caller makes between steps is kept.
        """
        latest = len(self._calls) - 1
        oldest = min((i for kind, i in x.terms if kind == "state"), default=latest)
        for index in range(oldest, latest):
            terms, step = dict(x.terms), dict(self._results[index].terms)
            if ("state", index) in terms:
                factor = terms.pop(("state", index)) / step.pop(("state", index))
                x = Sum(terms) + factor * (Sum({("state", index + 1): 1.0}) - Sum(step))
        return x
