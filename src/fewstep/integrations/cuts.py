"""Pipelines that run only a part of the timesteps: img2img, and SDXL with its refiner."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, Self

from fewstep.integrations.source import Source
from fewstep.planning import Pins, make_plan
from fewstep.schedules import Level


class Cuts(NamedTuple):
    """The arguments of a pipeline's call, each 0 where it cuts nothing."""

    strength: float = 0.0
    denoising_start: float = 0.0
    denoising_end: float = 0.0

    @classmethod
    def of(cls, call: Mapping[str, Any]) -> Self:
        shares = (float(v) if isinstance(v := call.get(name), Real) else 0 for name in cls._fields)
        strength, start, end = (share if 0 < share < 1 else 0.0 for share in shares)
        return cls(0.0 if start else strength, start, end)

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

    def pins(self, source: Source, steps: int) -> Pins:
        """The calls that keep their stock times, so that each cut falls at its usual noise."""
        if source.flow or not any(self):
            return ()
        calls = {steps - int(steps * self.strength)}
        if shares := self._hand_offs:
            # The other pipeline's scheduler is unknown, so meet it where SDXL's own would.
            stride = len(source.betas) // steps
            times = [1.0 + stride * left for left in reversed(range(steps))]
            calls |= {_calls_before(s, times, source) - back for s in shares for back in (0, 1)}
        else:
            times = source.stock_times(steps)
        pins, above = [], make_plan(source.schedule(), source.predicts, 1).levels[0].time
        for call in sorted(calls):
            if 0 < call < steps and round(times[call]) < above:
                pins.append((call, above := round(times[call])))
        return tuple(pins)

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
