"""The one executor. It runs any plan a step at a time, and knows no solver."""

from collections.abc import Callable
from typing import Any

from fewstep.arrays import Array, Backend
from fewstep.bands import Transform
from fewstep.checks import check_output_shape
from fewstep.corrections import gated, recalled, stacked
from fewstep.plan import START, correction_of
from fewstep.program import EARLIER, FILTERED, FRESH, OUTPUT, STATE, Program, coefficient_slot
from fewstep.randomness import NoiseSource, Seed
from fewstep.thresholds import Limits


class Run:
    """One batch on its way through a program. It holds only what later rows will read."""

    def __init__(self, program: Program, backend: Backend, limits: Limits) -> None:
        self.program, self.backend = program, backend
        self.threshold, self._final_threshold = limits
        self._transform = (
            None if program.transform is None else Transform(program.transform, backend)
        )
        self.index = 0
        self._stored: dict[int, Array] = {}
        self.draw: Callable[[Array, int], Array] | None = None  # fresh noise for a row

    @property
    def remembers(self) -> bool:
        """Whether later steps will read earlier ones."""
        return bool(self._stored)

    def seed(self, seed: Seed, like: Array) -> None:
        """Call before the first step. It costs nothing for a deterministic plan."""
        if self.program.stochastic:
            self.draw = NoiseSource(seed, self.backend, like).draw

    def data_prediction(self, index: int, x: Array, output: Array) -> Array:
        terms = self.program.instructions[index].data
        data = self.backend.combine({STATE: x, OUTPUT: output}, terms)
        return data if self.threshold is None else self.threshold(data)

    def step(self, x: Array, output: Array) -> Array:
        """The next state, from the current one and the model's output on it."""
        index, slots, combine = self.index, self._stored, self.backend.combine
        step, transform = self.program.instructions[index], self._transform
        check_output_shape(output, x)
        output = self.backend.cast(output, x.dtype)
        if self.threshold is not None:
            output = self.data_prediction(index, x, output)
        slots[STATE], slots[OUTPUT] = x, output
        if step.store:
            slots[index] = combine(slots, step.store)
        if transform is not None:
            if index == 0:
                slots[START] = self.backend.copy(x, x.dtype)  # the caller may write to its own
            wholes = [
                slots[source] if self.program.keeps_whole else slots.pop(source)
                for source in step.transformed
            ]
            found = transform.forward_each(wholes, small=step.gate is not None)
            for source, coefficients in zip(step.transformed, found, strict=True):
                slots[coefficient_slot(source)] = coefficients
            del wholes, found
            coefficients = combine(slots, step.filtered)
            coefficients += step.offset
            slots[FILTERED] = transform.inverse(coefficients)
        if step.stochastic:
            assert self.draw is not None, "seed() comes before the first step"
            slots[FRESH] = self.draw(x, index)
        x = combine(slots, step.update, step.overwrites)
        if transform is None and step.offset is not None:
            x += step.offset
        if step.gate is not None:
            state = slots[STATE]
            data = output if self.threshold else self.data_prediction(index, state, output)
            inputs = stacked((data, x, state, slots.get(EARLIER, state)), self.backend)
            correction = gated(step.gate, inputs, self.backend)
            if step.recall is not None:
                correction = correction + recalled(step.recall, inputs, self.backend)
            correction = correction.reshape(x.shape)
            x, slots[EARLIER], slots[correction_of(index)] = x + correction, data, correction
        for slot in step.release:
            slots.pop(slot, None)
        self.index = index + 1
        if self._final_threshold is not None and not self.program.levels[index + 1].beta:
            # A last step of higher order extrapolates, and can leave the range.
            return self._final_threshold(x)
        return x


def finished(x: Array, dtype: Any, backend: Backend) -> Array:
    """The result of a run. NaN survives every step, so one look at the end finds it."""
    x = backend.cast(x, dtype)
    if backend.known_nonfinite(x):
        raise FloatingPointError(
            "The samples hold NaN or infinity: the model returned them, or the input held them. "
            "Check the prediction target and the schedule, and try the model in float32."
        )
    return x
