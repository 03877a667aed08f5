"""Charts of one trial: error by block and site, and channel ranges around smoothing."""

import itertools
import math
from xml.etree.ElementTree import Element

from distquant.evaluation.report.chart import Axis, Chart, colour, linear_ticks, log_ticks
from distquant.evaluation.report.markup import note, row, table, tag
from distquant.evaluation.report.tables import shown
from distquant.quant.diagnosis import QUANTILES, SiteDiagnosis, describe_idle_experts

Blocks = list[dict[str, SiteDiagnosis]]

_WORST = 8
_MOST_DOTS = 40  # With more blocks than this, dots would hide the lines.
_BULK = QUANTILES.index(0.99)


def site_charts(blocks: Blocks) -> list[Element]:
    sites = list(dict.fromkeys(site for block in blocks for site in block))
    last = len(blocks) - 1
    x = Axis("block", [tick for tick in linear_ticks(0, last, 1) if tick <= last], end=last)
    peaks = [p for b in blocks for found in b.values() for p in (found.before[-1], found.after[-1])]
    ticks = log_ticks(1, max([2.0, *filter(math.isfinite, peaks)]))
    # All sites share this axis, so that their charts can be compared.
    y = Axis("range over the median", ticks, log=True)
    idle = {
        i: [n for found in b.values() for n in found.idle_experts] for i, b in enumerate(blocks)
    }
    return [
        tag("div", _errors(blocks, sites, x), _worst(blocks), class_="charts"),
        tag("div", *(_ranges(blocks, site, x, y) for site in sites), class_="charts small"),
        *map(note, describe_idle_experts(idle)),
    ]


def _errors(blocks: Blocks, sites: list[str], x: Axis) -> Element:
    errors = {site: [_error(block.get(site)) for block in blocks] for site in sites}
    largest = max(error or 0 for values in errors.values() for error in values)
    y = Axis("relative error of the output", linear_ticks(0, largest), unit="%")
    chart = Chart("Error by block and site", x, y)
    for number, site in enumerate(sites):
        chart.marks.append(_curve(chart, errors[site], site, colour(number)))
    return chart.figure([(colour(number), site) for number, site in enumerate(sites)])


def _error(found: SiteDiagnosis | None) -> float | None:
    """The site's error in percent, or None if it has no finite one."""
    if found is None or found.error is None or not math.isfinite(found.error):
        return None
    return 100 * found.error


def _worst(blocks: Blocks) -> Element:
    found = [(index, *item) for index, block in enumerate(blocks) for item in block.items()]
    found = [entry for entry in found if _error(entry[2]) is not None]
    found.sort(key=lambda entry: entry[2].error or 0, reverse=True)
    rows = [
        row(
            [str(index), site],
            [
                f"{seen.error:.2%}",
                shown(None if seen.alpha is None else round(seen.alpha, 3)),
                f"{seen.before[-1]:,.1f}",
                f"{seen.after[-1]:,.1f}",
            ],
        )
        for index, site, seen in found[:_WORST]
    ]
    listing = table(["block", "site"], ["error", "alpha", "widest before", "widest after"], rows)
    return tag("figure", tag("figcaption", "Sites with the largest error"), listing)


def _ranges(blocks: Blocks, site: str, x: Axis, y: Axis) -> Element:
    chart = Chart(f"Channel ranges: {site}", x, y, width=280, height=210)
    before = [block[site].before if site in block else None for block in blocks]
    after = [block[site].after if site in block else None for block in blocks]
    stages = [("before", "rest", before), ("after", "c0", after)]
    if before == after:
        stages = [("not smoothed", "rest", before)]
    for label, kind, spreads in stages:
        for run in _runs([spread[_BULK] if spread else None for spread in spreads]):
            outline = chart.path([(run[0][0], 1.0), *run, (run[-1][0], 1.0)])
            chart.marks.append(tag("path", d=outline, class_=f"area {kind}"))
        widest = [spread[-1] if spread else None for spread in spreads]
        chart.marks.append(_curve(chart, widest, label, kind))
    return chart.figure([(kind, label) for label, kind, _ in stages])


def _curve(chart: Chart, values: list[float | None], label: str, kind: str) -> Element:
    """A line through each block's value. Dots are paths of no length, to keep the page small."""
    runs = _runs(values)
    dotted = [run for run in runs if len(run) == 1 or len(values) <= _MOST_DOTS]
    dots = "".join(f"{chart.path([point])}h0" for run in dotted for point in run)
    line = tag("path", d="".join(map(chart.path, runs)), class_="line")
    return tag("g", tag("title", label), line, tag("path", d=dots, class_="dots"), class_=kind)


def _runs(values: list[float | None]) -> list[list[tuple[float, float]]]:
    """Stretches of (block, value). A block that wasn't measured leaves a gap."""
    points = [(index, math.nan if value is None else value) for index, value in enumerate(values)]
    stretches = itertools.groupby(points, lambda point: math.isfinite(point[1]))
    return [list(run) for measured, run in stretches if measured]
