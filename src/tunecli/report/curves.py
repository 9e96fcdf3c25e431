"""Turns metrics.jsonl into charts. Coordinates are percentages, so a chart takes any width and its text stays put."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median_low
from typing import Any

from tunecli.report.content import RunContent

Point = tuple[float, float]

_TICKS = 5
_LOG_FROM = 20  # times the median; a linear axis would press most of such a curve flat
_MAX_POINTS = 150
_MAX_DOTS = 40
_NOT_METRICS = {"step", "epoch", "skipped", "eval"}
_FIRST, _LAST = ("loss", "learning_rate"), ("grad_norm",)


@dataclass(frozen=True)
class Axis:
    low: float  # on a logarithmic axis, the ends and ticks are exponents
    high: float
    ticks: list[tuple[float, str]]
    is_log: bool = False

    def place(self, value: float) -> float:
        """Returns the value's position along the axis, from 0 to 100."""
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
    """Returns an axis with round ticks for finite values, of which there is at least one."""
    low, high = min(values), max(values)
    if low > 0 and high > _LOG_FROM * median_low(values):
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


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    step: int
    value: float


@dataclass(frozen=True)
class Curve:
    run: int
    training: str  # an SVG path
    held_out: str
    dots: list[Dot]
    faults: list[float]  # where along the steps a value was not finite


@dataclass(frozen=True)
class Chart:
    name: str
    x: Axis
    y: Axis
    curves: list[Curve]
    averaged: int  # the most steps that one point stands for


@dataclass(frozen=True)
class _Series:
    training: list[list[Point]]  # in pieces, since a line must not bridge steps that have no value
    held_out: list[Point]
    faults: list[int]
    averaged: int

    @property
    def values(self) -> list[float]:
        return [value for piece in (*self.training, self.held_out) for _, value in piece]


def charts(runs: Sequence[RunContent]) -> list[Chart]:
    """Returns a chart for each metric that any of the runs has, with all runs on the same axes."""
    lines = [line for run in runs for line in (*run.lines, *(each["eval"] for each in run.evaluations))]
    found = dict.fromkeys(name for line in lines for name in line if name not in _NOT_METRICS)
    x, made = step_axis(max(run.steps for run in runs)), []
    first = ("reward", "answer_tokens") if any(run.samples for run in runs) else _FIRST  # their loss is near zero
    for name in sorted(found, key=lambda name: (name not in first, name in _LAST, name != first[0])):
        series = [_series(run, name) for run in runs]
        if any(each.values or each.faults for each in series):
            y = value_axis([value for each in series for value in each.values] or [0])
            curves = [_curve(index, each, x, y) for index, each in enumerate(series)]
            made.append(Chart(name, x, y, curves, max(each.averaged for each in series)))
    return made


def _series(run: RunContent, name: str) -> _Series:
    steps = [(line["step"], line[name]) for line in run.lines if name in line]
    held_out = [(line["step"], line["eval"][name]) for line in run.evaluations if name in line["eval"]]
    size = max(1, math.ceil(len(steps) / _MAX_POINTS))
    means = [_mean(steps[start : start + size]) for start in range(0, len(steps), size)]
    return _Series(
        [[point for point in piece if point] for is_drawn, piece in itertools.groupby(means, bool) if is_drawn],
        [(step, value) for step, value in held_out if _is_finite(value)],
        [step for step, value in (*steps, *held_out) if not _is_finite(value)],
        size,
    )


def _mean(points: Sequence[tuple[int, Any]]) -> Point | None:
    finite = [(step, value) for step, value in points if _is_finite(value)]
    return (fmean(step for step, _ in finite), fmean(value for _, value in finite)) if finite else None


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _curve(run: int, series: _Series, x: Axis, y: Axis) -> Curve:
    def path(points: Sequence[Point]) -> str:
        # A line of no length is drawn as its round cap, so a lone point shows.
        places = "L".join(f"{x.place(step):g} {100 - y.place(value):.4g}" for step, value in points)
        return f"M{places}h0" if points else ""

    held_out = series.held_out
    dotted = [*held_out[: -1 : max(1, math.ceil(len(held_out) / _MAX_DOTS))], *held_out[-1:]]
    dots = [Dot(x.place(step), round(100 - y.place(value), 2), int(step), value) for step, value in dotted]
    faults = sorted({round(x.place(step) * 2) / 2 for step in series.faults})
    return Curve(run, "".join(map(path, series.training)), path(held_out), dots, faults)


def sweep_charts(sweep: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns a plot of the trials' last held-out metric against each swept key."""
    trials, made = [trial for trial in sweep["trials"] if _is_finite(trial["held_out"])], []
    y = value_axis([trial["held_out"] for trial in trials])
    for key in trials[0]["settings"]:
        values = [trial["settings"][key] for trial in trials]
        if all(_is_finite(value) and not isinstance(value, bool) for value in values):
            is_log = min(values) > 0 and max(values) >= 10 * min(values)
            x = _log_axis(math.log10(min(values)), math.log10(max(values))) if is_log else value_axis(values)
        else:
            names = list(dict.fromkeys(map(str, values)))
            x = Axis(-0.5, len(names) - 0.5, [(float(place), name[-24:]) for place, name in enumerate(names)])
            values = [names.index(str(value)) for value in values]
        dots = [
            (x.place(value), round(100 - y.place(trial["held_out"]), 2), trial)
            for value, trial in zip(values, trials, strict=True)
        ]
        made.append({"key": key, "x": x, "y": y, "dots": dots})
    return made
