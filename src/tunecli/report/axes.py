"""Scales with round ticks."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_TICKS = 5
_LOG_FROM = 20  # times the median; a linear axis would press most of such a curve flat


@dataclass(frozen=True)
class Axis:
    low: float  # on a logarithmic axis, the ends and ticks are exponents
    high: float
    ticks: list[tuple[float, str]]
    is_log: bool = False

    def place(self, value: float) -> float:
        """From 0 to 100."""
        return self._percent(math.log10(value) if self.is_log else value)

    @property
    def marks(self) -> list[tuple[float, str]]:
        return [(self._percent(tick), label) for tick, label in self.ticks]

    def _percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def step_axis(last: int) -> Axis:
    last = max(last, 1)
    gap = max(1, round(_round_gap(last)))
    ticks = [
        (float(step), f"{step // 1000:,}k" if gap >= 5000 and step else f"{step:,}") for step in range(0, last + 1, gap)
    ]
    return Axis(0, last, ticks)


def value_axis(values: Sequence[float]) -> Axis:
    """For finite values, of which there is at least one."""
    low, high = min(values), max(values)
    if low > 0 and high > _LOG_FROM * statistics.median_low(values):
        return _log_axis(math.log10(low), math.log10(high))
    if high - low <= 1e-4 * max(abs(low), abs(high)):  # as good as constant
        low, high = (min(0, low), max(0, high)) if high else (0, 1)
    gap = _round_gap(high - low)
    ticks = [number * gap for number in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]
    return Axis(ticks[0], ticks[-1], [(tick, _label(tick, gap)) for tick in ticks])


def _log_axis(low: float, high: float) -> Axis:
    gap = math.ceil((high - low) / _TICKS)
    powers = range(math.floor(low / gap) * gap, math.ceil(high / gap) * gap + 1, gap)
    ticks = [(float(power), f"{10.0**power:,g}" if abs(power) < 4 else f"1e{power}") for power in powers]
    return Axis(powers[0], powers[-1], ticks, is_log=True)


def _round_gap(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / _TICKS))
    return next(digit * power for digit in (1, 2, 5, 10, 20) if digit * power * _TICKS >= span * (1 - 1e-9))


def _label(tick: float, gap: float) -> str:
    if not tick:
        return "0"
    if 1e-3 <= gap < 1e4:
        return f"{tick:,.{max(0, -math.floor(math.log10(gap) + 1e-9))}f}"
    digits, _, power = f"{tick:.4e}".partition("e")
    return f"{float(digits):g}e{int(power)}"
