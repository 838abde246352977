"""Pipelines that run only a part of the timesteps: img2img, and SDXL with its refiner."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, Self

from fewstep.integrations.source import Source
from fewstep.planning import Pins, make_plan
from fewstep.schedules import Level


class Cuts(NamedTuple):
    """From the arguments of a pipeline's call. Each is empty or 0 where it cuts nothing."""

    starts: tuple[int, ...] = ()  # the calls at which its strength may begin the run
    denoising_start: float = 0.0
    denoising_end: float = 0.0

    @classmethod
    def of(cls, call: Mapping[str, Any], steps: int = 0) -> Self:
        # SDXL ignores shares that are not floats.
        shares = map(call.get, ("denoising_start", "denoising_end"))
        start, end = (float(v) if isinstance(v, float) and 0 < v < 1 else 0.0 for v in shares)
        strength: Any = call.get("strength")
        if start or not (isinstance(strength, Real) or getattr(strength, "shape", None) == ()):
            return cls((), start, end)
        kept = steps * strength  # in the caller's precision; pipelines round it either way
        calls = {int(steps - kept), steps - int(kept)}
        return cls(tuple(sorted(call for call in calls if 0 < call < steps)), start, end)

    @property
    def _hand_offs(self) -> list[float]:
        return [share for share in (self.denoising_start, self.denoising_end) if share]

    def check_no_hand_off(self) -> None:
        if self._hand_offs:
            name = "denoising_start" if self.denoising_start else "denoising_end"
            raise ValueError(
                f"Calibrations and comparisons run from noise all the way to data, which {name} "
                "cuts short. Use solver='auto' in both the base pipeline and its refiner."
            )

    def table_pins(self, source: Source, steps: int) -> Pins:
        """The calls that keep their stock times, so that each cut falls at its usual noise."""
        if not any(self):
            return ()
        top = make_plan(source.schedule(), source.predicts, 1).levels[0].time
        if steps > top + 1:  # every whole time has its call
            return ()
        stock = source.stock_times(steps) if self.starts else []
        wanted = {call: stock[call] for call in self.starts}
        # The other pipeline's scheduler is unknown, so meet it where SDXL's own would.
        times = [1.0 + len(source.betas) // steps * left for left in reversed(range(steps))]
        for first in (_calls_before(share, times, source) for share in self._hand_offs[::-1]):
            if first:
                wanted |= {call: times[call] for call in (first - 1, first) if call < steps}
            else:  # its first time lies below the cut and ours above, so one call leads there
                wanted[1] = times[0]
        pins = [(steps, -1.0)]
        for call in sorted(wanted.keys() - {0, steps}, reverse=True):
            later, lower = pins[-1]  # every call keeps room for a whole time of its own
            pins.append((call, min(max(round(wanted[call]), lower + later - call), top - call)))
        return tuple(pins[:0:-1])

    def scales(self, source: Source, levels: Sequence[Level]) -> tuple[Pins, Pins]:
        """A call whose input, and one whose result, is multiplied by a number.

        Latents pass from base to refiner divided by alpha, as SDXL's own scheduler keeps them.
        """
        if source.flow or not self._hand_offs:
            return (), ()
        times = [level.time for level in levels[:-1]]
        first = _calls_before(self.denoising_start, times, source)
        stop = _calls_before(self.denoising_end, times, source)
        return (
            ((first, levels[first].alpha),) if self.denoising_start else (),
            ((stop - 1, 1 / levels[stop].alpha),) if self.denoising_end and stop else (),
        )


def _calls_before(share: float, times: Sequence[float], source: Source) -> int:
    cutoff = round(len(source.betas) - share * len(source.betas))
    return sum(time >= cutoff for time in times)
