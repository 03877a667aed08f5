"""Axes, and the frame of a chart in SVG."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from distquant.evaluation.report.markup import tag

COLOURS = 8  # the classes c0 to c7 in style.css
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 18, 12, 42
_SLOT = 0.14  # of an axis's length

Value = float | str


@dataclass(frozen=True)
class Axis:
    """A scale from its first tick to its last, with slots beside it for labels such as `auto`."""

    title: str
    ticks: list[float]
    log: bool = False
    unit: str = ""
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    end: float | None = None  # where the scale ends, if that is not at its last tick

    def labels(self) -> list[tuple[Value, str]]:
        ticks = [(tick, f"{tick:g}{self.unit}") for tick in self.ticks]
        return [*ticks, *((slot, slot) for slot in self.before + self.after)]

    def share(self, value: Value) -> float:
        """A value's place on the axis, from 0 to 1. A number past an end stays at that end."""
        start, stop = _SLOT * len(self.before), 1 - _SLOT * len(self.after)
        if isinstance(value, str):
            if value in self.before:
                return _SLOT * (self.before.index(value) + 0.2)
            return stop + _SLOT * (self.after.index(value) + 0.8)
        low, high = self.ticks[0], self.ticks[-1] if self.end is None else self.end
        value = min(max(value, low), high)
        if self.log:
            low, high, value = map(math.log, (low, high, value))
        return start + (stop - start) * ((value - low) / (high - low) if high > low else 0.5)


def linear_ticks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    """Round numbers that enclose the range."""
    rough = max(((high - low) or 1.0) / 6, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def log_ticks(low: float, high: float) -> list[float]:
    factors = (1, 2, 5) if high / low < 200 else (1,)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    first = max(tick for tick in ticks if tick <= low)
    last = min(tick for tick in ticks if tick >= high and tick > first)
    return [tick for tick in ticks if first <= tick <= last]


def colour(number: int) -> str:
    return f"c{number}" if number < COLOURS else "rest"


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    width: int = 540
    height: int = 300
    marks: list[Element] = field(default_factory=list)

    def across(self, x: Value) -> float:
        return _LEFT + (self.width - _LEFT - _RIGHT) * self.x.share(x)

    def down(self, y: Value) -> float:
        return self.height - _BOTTOM - (self.height - _BOTTOM - _TOP) * self.y.share(y)

    def path(self, points: Iterable[tuple[float, Value]]) -> str:
        return "M" + " ".join(f"{self.across(x):.1f},{self.down(y):.1f}" for x, y in points)

    def figure(self, legend: list[tuple[str, str]]) -> Element:
        """`legend` holds pairs of a CSS class and its meaning."""
        box = f"0 0 {self.width} {self.height}"
        svg = tag("svg", *self._frame(), *self.marks, viewBox=box, aria_label=self.title)
        keys = [tag("li", tag("i", class_=kind), text) for kind, text in legend]
        return tag("figure", tag("figcaption", self.title), svg, tag("ul", *keys, class_="legend"))

    def _frame(self) -> list[Element]:
        right, bottom = self.width - _RIGHT, self.height - _BOTTOM
        grid, texts = "", []
        for value, label in self.x.labels():
            grid += f"M{self.across(value):.1f},{_TOP}V{bottom}"
            texts.append(tag("text", label, x=self.across(value), y=bottom + 18, class_="x"))
        for value, label in self.y.labels():
            grid += f"M{_LEFT},{self.down(value):.1f}H{right}"
            texts.append(tag("text", label, x=_LEFT - 8, y=self.down(value), class_="y"))
        upright = f"translate(11 {(_TOP + bottom) / 2}) rotate(-90)"
        return [
            tag("path", d=grid, class_="grid"),
            *texts,
            tag("text", self.x.title, x=(_LEFT + right) / 2, y=self.height - 5),
            tag("text", self.y.title, transform=upright),
        ]
