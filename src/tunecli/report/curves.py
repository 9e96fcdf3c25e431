"""From metrics.jsonl to charts. Coordinates are percentages, so that a chart takes any width and its text stays put."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tunecli.report.axes import Axis, step_axis, value_axis
from tunecli.report.content import RunContent

Point = tuple[float, float]

_MOST_POINTS = 150
_MOST_DOTS = 40
_NOT_FIGURES = {"step", "epoch", "skipped", "eval"}
_FIRST, _LAST = ("loss", "learning_rate"), ("grad_norm",)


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
    """One for each figure that any of the runs has, with all runs on the same axes."""
    lines = [line for run in runs for line in (*run.lines, *(each["eval"] for each in run.evaluations))]
    found = dict.fromkeys(name for line in lines for name in line if name not in _NOT_FIGURES)
    x, made = step_axis(max(run.steps for run in runs)), []
    for name in sorted(found, key=lambda name: (name not in _FIRST, name in _LAST, name != "loss")):
        series = [_series(run, name) for run in runs]
        if any(each.values or each.faults for each in series):
            y = value_axis([value for each in series for value in each.values] or [0])
            curves = [_curve(index, each, x, y) for index, each in enumerate(series)]
            made.append(Chart(name, x, y, curves, max(each.averaged for each in series)))
    return made


def _series(run: RunContent, name: str) -> _Series:
    steps = [(line["step"], line[name]) for line in run.lines if name in line]
    held_out = [(line["step"], line["eval"][name]) for line in run.evaluations if name in line["eval"]]
    size = max(1, math.ceil(len(steps) / _MOST_POINTS))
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
    dotted = [*held_out[: -1 : max(1, math.ceil(len(held_out) / _MOST_DOTS))], *held_out[-1:]]
    dots = [Dot(x.place(step), round(100 - y.place(value), 2), int(step), value) for step, value in dotted]
    faults = sorted({round(x.place(step) * 2) / 2 for step in series.faults})
    return Curve(run, "".join(map(path, series.training)), path(held_out), dots, faults)
