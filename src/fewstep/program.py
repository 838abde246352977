"""Lowers a plan to the fewest array operations for one prediction target and kind of array."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fewstep.arrays import Array, Backend, Terms
from fewstep.bands import Bands, Constants
from fewstep.corrections import BoundGate, BoundRecall
from fewstep.plan import START, Plan, Weight, correction_of
from fewstep.schedules import Level, Schedule
from fewstep.tape import add_weights
from fewstep.targets import DATA, Mix, conversion, target_mix

# Slots of a run, far from those of a history's sources, which sit at their own numbers.
STATE, OUTPUT, FRESH, FILTERED, EARLIER = range(10**8, 10**8 + 5)


def coefficient_slot(source: int) -> int:
    return source - 10**8


class Instruction(NamedTuple):
    target: Mix  # what the model's output means here
    data: Terms  # the data prediction, from STATE and OUTPUT
    store: Terms  # what later rows read of this call, if anything
    transformed: tuple[int, ...]  # slots whose coefficients are first read here
    filtered: Terms  # the sum taken band by band, if any
    update: Terms
    overwrites: bool  # the update may be summed into its first term
    offset: Array | None  # added to the filtered sum, or without one to the update
    gate: BoundGate | None
    recall: BoundRecall | None
    stochastic: bool
    release: tuple[int, ...]  # slots that no later row reads


class Program(NamedTuple):
    """Plain data throughout, so that torch.compile can hold it as a constant."""

    instructions: tuple[Instruction, ...]
    levels: tuple[Level, ...]
    transform: Constants | None
    keeps_whole: bool  # predictions are read whole, besides their coefficients
    stochastic: bool


def lower(
    plan: Plan, schedule: Schedule, predicts: str, thresholded: bool, backend: Backend, like: Array
) -> Program:
    """With `thresholded`, the executor replaces the output by the limited data prediction."""
    key = schedule, predicts, thresholded, backend.kind(like)
    if key not in plan.programs:
        plan.programs[key] = _lower(plan, schedule, predicts, thresholded, backend, like)
    program: Program = plan.programs[key]
    return program


def _lower(
    plan: Plan, schedule: Schedule, predicts: str, thresholded: bool, backend: Backend, like: Array
) -> Program:
    def bind(weights: dict[int, Weight], spent: Sequence[int] = ()) -> Terms:
        def place(term: tuple[int, Any]) -> tuple[bool, ...]:
            # A leading weight of 1 saves a pass, and a leading spent array an allocation.
            slot, weight = term
            return not (isinstance(weight, float) and weight == 1), slot not in (
                *spent,
                FILTERED,
                FRESH,
            )

        terms = [(slot, _constant(w, backend, like)) for slot, w in weights.items()]
        return tuple(sorted(terms, key=place))

    bands = plan.bands
    last_read = {source: i for i, row in enumerate(plan.rows) for source, _ in row.history}
    scales: dict[int, Weight] = {}
    instructions = []
    for index, row in enumerate(plan.rows):
        target = target_mix(predicts, schedule, row.level)
        data, noise = conversion(target, row.level)
        to_data = _merge({STATE: data[0], OUTPUT: data[1]})
        if thresholded:
            data, noise = conversion(DATA, row.level)
        parts = zip(row.mix, (data, noise), strict=True)
        prediction = _merge(*({STATE: w * part[0], OUTPUT: w * part[1]} for w, part in parts))
        history, update, store = dict(row.history), _merge({STATE: row.state}), {}
        if bands or last_read.get(index, index) > index:
            # Stored up to a factor, which the rows that read it apply.
            scales[index] = prediction[OUTPUT] if np.ndim(prediction[OUTPUT]) == 0 else 1.0
            store = {slot: w / scales[index] for slot, w in prediction.items()}
        elif index in history:
            own = history.pop(index)
            update = _merge(update, {slot: own * w for slot, w in prediction.items()})
        read = {source: w * scales.get(source, 1.0) for source, w in history.items()}
        release = [source for source in read if last_read[source] == index]
        filtered: dict[int, Weight] = {}
        offset: Weight = row.offset
        transformed: tuple[int, ...] = ()
        if bands:
            newest = index, correction_of(index - 1) if index else START
            transformed = tuple(source for source in newest if source in read)
            filtered, read = _split_by_band(bands, read)
            release += map(coefficient_slot, tuple(release))
            offset = bands.corner_offset(offset)
        terms = bind(_merge(update, read, {FRESH: row.fresh}) or {STATE: 0.0}, release)
        instructions.append(
            Instruction(
                target,
                bind(to_data),
                bind(store),
                transformed,
                bind(filtered),
                terms,
                terms[0][0] in (*release, FILTERED, FRESH),
                None if offset is None else _constant(offset, backend, like),
                row.gate and row.gate.bound(backend, like),
                row.recall and row.recall.bound(np.asarray(plan.axes), backend, like),
                bool(row.fresh),
                (STATE, OUTPUT, FRESH, FILTERED, *release),
            )
        )
    transform = None if bands is None else bands.constants(backend, like)
    keeps_whole = bands is not None and bands.has_rest
    return Program(tuple(instructions), tuple(plan.levels), transform, keeps_whole, plan.stochastic)


def _split_by_band(
    bands: Bands, weights: dict[int, Weight]
) -> tuple[dict[int, Weight], dict[int, Weight]]:
    """Weights on the corner's coefficients, and on whole arrays. The last band's weight goes on
    the whole array, and the corner makes up the difference."""
    rest = {source: float(w[-1]) if bands.has_rest else 0.0 for source, w in weights.items()}
    corner = {coefficient_slot(s): w[bands.corner_labels] - rest[s] for s, w in weights.items()}
    return corner, {FILTERED: 1.0, **rest}


def _merge(*parts: dict[int, Weight]) -> dict[int, Weight]:
    """Add weights slot by slot, and drop the zeros."""
    merged: dict[int, Weight] = {}
    for part in parts:
        for slot, weight in part.items():
            total = add_weights(merged.pop(slot, 0.0), weight)
            if total is not None:
                merged[slot] = total
    return merged


def _constant(weight: Weight, backend: Backend, like: Array) -> Any:
    if not isinstance(weight, float) and np.ndim(weight):
        return backend.constant(weight, like)
    return 1.0 if abs(weight - 1) < 1e-14 else float(weight)
