"""A trained network, with what is needed to read its output."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fewstep.arrays import Array, Backend
from fewstep.guidance import Guidance
from fewstep.plan import Plan
from fewstep.schedules import Level, Schedule
from fewstep.targets import Mix, check_target
from fewstep.thresholds import Threshold


@dataclass(frozen=True, eq=False)
class Model:
    """`net(x, t)`, or `net(x, t, cond)` when a run has a condition, returns `predicts`.

    `t` holds one model time for each sample, in float32, or float64 if `x` is. `predicts` is
    "noise", "data", "score", "v" (alpha eps - beta x0) or "velocity" (dx/dt in model time).
    """

    net: Callable[..., Array]
    schedule: Schedule
    predicts: str = "noise"
    _: KW_ONLY
    threshold: Threshold | None = None
    guidance: Guidance | None = None

    def __post_init__(self) -> None:
        if not callable(self.net):
            raise TypeError(f"net must be callable as net(x, t), not {type(self.net).__name__}.")
        if not isinstance(self.schedule, Schedule):
            raise TypeError(
                "schedule must be a fewstep schedule such as DiscreteVP(betas), not "
                f"{type(self.schedule).__name__}."
            )
        if isinstance(self.threshold, type) or not (
            self.threshold is None or callable(self.threshold)
        ):
            raise TypeError(f"threshold must be one such as Clip(1.0), not {self.threshold!r}.")
        if not isinstance(self.guidance, Guidance | None):
            raise TypeError(
                f"guidance must be one such as ClassifierFree(scale, null), not {self.guidance!r}."
            )
        if self.guidance:
            self.guidance.check(self.schedule)
        object.__setattr__(self, "predicts", check_target(self.predicts))

    def evaluations(self, plan: Plan) -> int:
        """Rows that the network sees for each sample: `plan.nfe`, plus the cost of guidance."""
        guidance = self.guidance
        return sum(guidance.evaluations(row.level) for row in plan.rows) if guidance else plan.nfe

    def output(
        self, x: Array, level: Level, target: Mix, cond: Any, dtype: Any, backend: Backend
    ) -> Array:
        """One call of the network, which gets the state in `dtype`."""

        def call(state: Array, cond: Any) -> Array:
            # The network may write to its input.
            given = backend.copy(state, dtype) if state is x else backend.cast(state, dtype)
            return self._call(given, backend.times(level.time, state), cond, backend)

        if self.guidance is None:
            return call(x, cond)
        return self.guidance.output(call, x, cond, level, target, dtype)

    def _call(self, x: Array, t: Array, cond: Any, backend: Backend) -> Array:
        output = self.net(x, t) if cond is None else self.net(x, t, cond)
        if type(output) is not type(x) and not backend.owns(output):
            raise TypeError(
                f"net returned {type(output).__name__} for a {type(x).__name__}. It must return "
                "one array of the same library: for a diffusers model, `unet(x, t).sample`."
            )
        return output
