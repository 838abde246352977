"""A plan: a solver as a table, with one row for each model call."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fewstep.bands import Bands
from fewstep.corrections import Gate, Recall
from fewstep.schedules import Floats, Level

# A float, or a float64 array that broadcasts against one sample or holds one value per band.
Weight = Any

START = -1  # in a row's history, the state that the run began with


def correction_of(row: int) -> int:
    """In a later row's history, what `row` added by its gate and recall."""
    return -2 - row


class Row(NamedTuple):
    """One model call at `level`, and the update that follows it.

    The call's prediction is p = mix[0] x0 + mix[1] eps, and the next state is
    state * x + sum(weight * p[row] for row, weight in history) + fresh * z + offset,
    with z fresh standard normal noise. `gate` and `recall` then add to that.
    """

    level: Level
    mix: tuple[Weight, Weight]
    state: Weight
    history: tuple[tuple[int, Weight], ...]
    fresh: float = 0.0
    offset: Weight | None = None
    gate: Gate | None = None
    recall: Recall | None = None


@dataclass(frozen=True, eq=False)
class Plan:
    """Immutable, and independent of what the model predicts. Threads may share one.

    With `bands`, history weights hold one value for each frequency band, and offsets the
    lowest frequencies.
    """

    rows: tuple[Row, ...]
    end: Level
    bands: Bands | None = None
    axes: Floats | None = None  # columns are the samples' principal axes, for the rows' recalls
    # The executor's forms of this plan, one for each prediction target and kind of array.
    programs: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def nfe(self) -> int:
        return len(self.rows)

    @property
    def levels(self) -> list[Level]:
        """Where the model is called, then where the run ends."""
        return [row.level for row in self.rows] + [self.end]

    @property
    def stochastic(self) -> bool:
        return any(row.fresh for row in self.rows)
