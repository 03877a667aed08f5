"""The charts, by matplotlib. Each is saved in `charts/`, as SVG and as PDF."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distquant.base.files import atomic
from distquant.base.logs import printable
from distquant.base.paths import CHARTS
from distquant.evaluation.replicates import Replicates, best_of
from distquant.evaluation.report.tables import settings, varied_options
from distquant.quant.diagnosis import QUANTILES, SiteDiagnosis
from distquant.store.run import content_digest

Blocks = list[dict[str, SiteDiagnosis]]
# Okabe and Ito's, which stay apart for colour-blind readers, with brown for yellow.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#7a4b1e", "#000000")
_GREY, _MARKERS = "#9aa3af", "osD^vPX*"
_STYLE: Any = {"font.size": 9, "axes.grid": True, "grid.color": "#e3e7ec", "axes.axisbelow": True}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
_STYLE |= {"text.parse_math": False, "text.usetex": False}  # a user's text stays text
_STYLE |= {"pdf.fonttype": 42, "svg.hashsalt": "distquant"}  # as publishers ask; the same bytes
_NEGLIGIBLE = 1e-7  # a smaller KL is floating-point noise, and has no place on a log scale
_LONGEST_LABEL = 60


@contextmanager
def style() -> Iterator[None]:
    """Make and save figures within this."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def save(figure: Figure, folder: Path, *name: str) -> bytes:
    """Returns the SVG. The parts of a `name` may be any text."""
    words = (re.sub(r"[^A-Za-z0-9.]+", "-", Path(part).name)[:40].strip("-.") for part in name)
    stem, saved = "_".join([*words, content_digest(name)[:4]]), dict[str, io.BytesIO]()
    for kind, date in (("svg", "Date"), ("pdf", "CreationDate")):
        figure.savefig(saved.setdefault(kind, io.BytesIO()), format=kind, metadata={date: None})
        figure.set_layout_engine("none")  # once is enough
        with atomic(folder / CHARTS / f"{stem}.{kind}") as path:
            path.write_bytes(saved[kind].getvalue())
    return saved["svg"].getvalue()


def against_option(rows: list[Replicates], option: str) -> Figure:
    """A curve joins the rows that differ in this option alone."""
    values = list(dict.fromkeys(row.first.options[option] for row in rows))
    numbers = sorted(value for value in values if type(value) in (int, float))
    unset = [v for v in values if v in (None, "")]
    words = [v for v in values if v not in (None, "", *numbers)]
    places = {value: value for value in numbers}
    if unset or words:  # such as an alpha of `auto`
        places = {
            value: number
            for number, value in enumerate([*unset, *numbers, *sorted(words, key=str)])
        }
    others = [name for name in varied_options([row.first for row in rows]) if name != option]
    # An option that only follows from this one, as smoothing does from a recipe, parts no curves.
    each = [row.first.options for row in rows]
    others = [n for n in others if len({(own[option], own[n]) for own in each}) > len(values)]
    figure, axes = _kl_chart(
        rows,
        lambda row: places[row.first.options[option]],
        lambda row: settings(row.first, others),
        joined={places[number] for number in numbers},
    )
    if not (unset or words) and 0 < 8 * numbers[0] <= numbers[-1] and isinstance(numbers[0], int):
        axes.set_xscale("log", base=2)
    if unset or words or len(numbers) <= 12:
        labels = [_short("none" if value in unset else str(value), 24) for value in places]
        tilted: Any = {"rotation": 25, "ha": "right"} if sum(map(len, labels)) > 45 else {}
        axes.set_xticks(list(places.values()), labels, **tilted)
    axes.set_xlabel(option)
    axes.margins(x=0.1)
    return figure


def against_size(rows: list[Replicates]) -> Figure:
    unit, scale = ("GB", 1e9) if max(row.mean("size_bytes") for row in rows) >= 1e9 else ("MB", 1e6)
    figure, axes = _kl_chart(
        rows, lambda row: row.mean("size_bytes") / scale, lambda row: row.first.options["recipe"]
    )
    axes.set_xlabel(f"size in {unit}")
    return figure


def _kl_chart(
    rows: list[Replicates],
    across: Callable[[Replicates], float],
    series: Callable[[Replicates], str],
    joined: Any = (),
) -> tuple[Figure, Axes]:
    kls = [kl for row in rows if (kl := row.mean("kl")) >= _NEGLIGIBLE]
    is_log, has_seeds = bool(kls) and max(kls) >= 10 * min(kls), any(row.trials[1:] for row in rows)
    curves: dict[str, list[Replicates]] = {}
    for row in (row for row in rows if not is_log or row.mean("kl") >= _NEGLIGIBLE):
        curves.setdefault(series(row), []).append(row)
    # Where there are more curves than colours, a colour stands for a recipe.
    many = len(curves) > len(_COLOURS)
    keys = {name: own[0].first.options["recipe"] if many else name for name, own in curves.items()}
    if len(labels := list(dict.fromkeys(keys.values()))) == 1 and many:
        keys, labels = {name: name for name in curves}, list(curves)
    figure, handles = Figure((5.2, 3.1 + 0.17 * min(len(labels), 9)), layout="constrained"), {}
    axes = figure.add_subplot()
    for name, own in curves.items():
        number, own = labels.index(keys[name]), sorted(own, key=across)
        known = number < len(_COLOURS)
        look: Any = {"color": _COLOURS[number] if known else _GREY, "zorder": 3 if known else 2}
        xs, ys = [across(row) for row in own], [row.mean("kl") for row in own]
        bars = [(row.spread("kl") if has_seeds else row.kl_stderr) or 0.0 for row in own]
        marker = _MARKERS[number] if known else "."
        dots = axes.errorbar(xs, ys, bars, fmt=marker, ms=4.5, elinewidth=1, **look)
        line = [(x, y) for x, y in zip(xs, ys, strict=True) if x in joined]
        if len(line) > 1:
            axes.plot(*zip(*line, strict=True), lw=1.2, **look)
        handles[_short(keys[name]) if known else f"{len(labels) - len(_COLOURS)} more"] = dots[0]
    if (best := best_of(rows)) and any(best in own for own in curves.values()):
        ring = {"ms": 11, "mfc": "none", "mec": "black", "zorder": 4}
        (handles["best"],) = axes.plot(across(best), best.mean("kl"), "o", **ring)  # type: ignore[arg-type]
    _log_scale(axes) if is_log else axes.set_ylim(
        bottom=0, top=axes.get_ylim()[1] + 0.05 * max(kls, default=0)
    )
    axes.set_ylabel(f"KL (bars: {'sd over seeds' if has_seeds else 'standard error'})")
    _legend(figure, {label: handle for label, handle in handles.items() if label})
    return figure, axes


def errors_by_block(blocks: Blocks) -> Figure:
    figure, handles = Figure((5.2, 3.4), layout="constrained"), {}
    axes = figure.add_subplot(xlabel="block", ylabel="relative error of the output")
    for number, site in enumerate(_sites(blocks)):
        errors = _along(blocks, site, lambda found: found.error)
        look: Any = {
            "color": _COLOURS[number % len(_COLOURS)],
            "marker": "." if len(blocks) <= 40 else "",
        }
        (handles[_short(site)],) = axes.plot(errors, lw=1.2, **look)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    _legend(figure, handles)
    return figure


def ranges_by_block(blocks: Blocks) -> Figure:
    """A panel for each site. The line is its widest channel, and the shade covers 99% of them."""
    sites, handles = _sites(blocks), {}
    lines, columns = math.ceil(len(sites) / 2), min(len(sites), 2)
    figure = Figure((5.2, 0.7 + 1.35 * lines), layout="constrained")
    panels = figure.subplots(lines, columns, sharex=True, sharey=True, squeeze=False).flatten()
    for axes, site in zip(panels, sites, strict=False):
        smoothed = any(own[site].before != own[site].after for own in blocks if site in own)
        for when, colour in [("before", _GREY), ("after", _COLOURS[0])][: 1 + smoothed]:
            bulk, widest = (
                _along(blocks, site, lambda found, when=when, n=n: getattr(found, when)[n])
                for n in (QUANTILES.index(0.99), -1)
            )
            axes.fill_between(range(len(blocks)), 1, bulk, color=colour, alpha=0.25, lw=0)
            marker = "." if len(blocks) <= 8 else ""
            (handles[f"{when} smoothing"],) = axes.plot(widest, color=colour, lw=1.2, marker=marker)
        axes.set_title(_short(site, 30), fontsize=9)
    panels[0].set_ylim(1, max(2, panels[0].get_ylim()[1]))
    _log_scale(panels[0])
    panels[0].xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    panels[-1].set_visible(len(panels) == len(sites))
    for axes in panels[-columns:]:
        axes.set_xlabel("block")
    figure.supylabel("a channel's range, over the median's", fontsize=9)
    _legend(figure, handles)
    return figure


def _sites(blocks: Blocks) -> list[str]:
    return list(dict.fromkeys(site for block in blocks for site in block))


def _along(blocks: Blocks, site: str, value: Callable[..., float | None]) -> list[float]:
    """A block that wasn't measured leaves a gap."""
    found = (value(block[site]) if site in block else None for block in blocks)
    return [each if each is not None and math.isfinite(each) else math.nan for each in found]


def _log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(ticker.NullLocator())


def _legend(figure: Figure, handles: dict[str, Any]) -> None:
    if handles:
        columns = max(1, min(4, 75 // (max(map(len, handles)) + 7)))
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=columns)


def _short(label: str, most: int = _LONGEST_LABEL) -> str:
    """Its end, which is where paths differ."""
    label = printable(" ".join(label.encode(errors="replace").decode().split()))
    return label if len(label) <= most else f"...{label[3 - most :]}"
