"""A report's charts, drawn by matplotlib. Each is saved in `charts/`, as SVG and as PDF."""

import io
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distquant.base.files import atomic
from distquant.base.logs import printable
from distquant.base.paths import CHARTS
from distquant.evaluation.replicates import Replicates, find_best_row
from distquant.evaluation.report.tables import describe_options, varied_options
from distquant.quant.diagnosis import QUANTILES, SiteDiagnosis
from distquant.store.decision import Decision
from distquant.store.run import content_digest

Blocks = list[dict[str, SiteDiagnosis]]  # Each block has a diagnosis for each of its sites.
Curves = dict[str, list[Replicates]]  # Each curve has a name, and a row for each of its points.

# This is Okabe and Ito's palette, which suits colour-blind readers, with brown for yellow.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#7a4b1e", "#000000")
_GREY = "#9aa3af"
_MARKERS = "osD^vPX*"
_STYLE: Any = {
    "font.size": 9,
    "axes.grid": True,
    "grid.color": "#e3e7ec",
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # A user's text is never read as a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,  # Publishers ask for TrueType fonts.
    "svg.hashsalt": "distquant",  # With a fixed salt, the same chart gives the same bytes.
}
_WIDTH_INCHES = 5.2
_NEGLIGIBLE_KL = 1e-7  # A smaller KL is floating-point noise, and has no place on a log scale.
_LONGEST_LABEL = 60
_MOST_TICKS = 12
_LEVEL_TICK_CHARACTERS = 45  # Tick labels are tilted if together they are longer than this.
_LEGEND_CHARACTERS = 75  # A line of the legend has room for this many.
_LEGEND_MARKER_CHARACTERS = 7


@contextmanager
def style() -> Iterator[None]:
    """Apply the report's style. Charts must be both drawn and saved inside this context."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def save(figure: Figure, folder: Path, *name_parts: str) -> bytes:
    """Save a chart as SVG and PDF, and return the SVG. The name's parts may be any text."""
    words = [_file_safe(part) for part in name_parts]
    stem = "_".join([*words, content_digest(name_parts)[:4]])

    # Without a date in them, the same chart gives the same files.
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    figure.set_layout_engine("none")  # Laying it out is slow, and once is enough.
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})

    for suffix, content in (("svg", svg), ("pdf", pdf)):
        with atomic(folder / CHARTS / f"{stem}.{suffix}") as path:
            path.write_bytes(content.getvalue())
    return svg.getvalue()


def _file_safe(text: str) -> str:
    """Shorten any text, such as a model's path, to a word that is safe in a file's name."""
    word = re.sub(r"[^A-Za-z0-9.]+", "-", Path(text).name)
    return word[:40].strip("-.")


def against_option(rows: list[Replicates], option: str) -> Figure:
    """Plot KL against one option. A curve joins the rows that differ in this option alone."""
    values = list(dict.fromkeys(row.first.options[option] for row in rows))
    numbers = sorted(value for value in values if type(value) in (int, float))
    unset = [value for value in values if value in (None, "")]
    words = sorted((value for value in values if value not in (None, "", *numbers)), key=str)

    # If some values are no numbers, such as an alpha of `auto`, all are spaced evenly.
    is_numeric = not unset and not words
    if is_numeric:
        positions = {value: value for value in numbers}
    else:
        positions = {value: index for index, value in enumerate([*unset, *numbers, *words])}

    curve_options = _options_that_separate_curves(rows, option)
    figure, axes = _kl_chart(
        rows,
        x_of=lambda row: positions[row.first.options[option]],
        curve_of=lambda row: describe_options(row.first, curve_options),
        joined_xs={positions[number] for number in numbers},
    )

    # Counts that span three doublings, such as numbers of samples, read best on a log scale.
    if is_numeric and isinstance(numbers[0], int) and 0 < 8 * numbers[0] <= numbers[-1]:
        axes.set_xscale("log", base=2)
    if not is_numeric or len(numbers) <= _MOST_TICKS:
        _label_ticks(axes, positions)
    axes.set_xlabel(option)
    axes.margins(x=0.1)
    return figure


def _options_that_separate_curves(rows: list[Replicates], option: str) -> list[str]:
    """List the other options that vary, but not those that only follow from `option`.

    Smoothing follows from the recipe, for example, so it doesn't split a curve over recipes.
    """
    trials = [row.first for row in rows]
    values = {trial.options[option] for trial in trials}
    separating = []
    for other in varied_options(trials):
        pairs = {(trial.options[option], trial.options[other]) for trial in trials}
        if len(pairs) > len(values):
            separating.append(other)
    return separating


def _label_ticks(axes: Axes, positions: dict[Any, Any]) -> None:
    """Put a tick on the x axis for each of an option's values, at the position given for it."""
    labels = []
    for value in positions:
        text = "none" if value in (None, "") else str(value)
        labels.append(_shorten(text, 24))
    if sum(len(label) for label in labels) > _LEVEL_TICK_CHARACTERS:
        axes.set_xticks(list(positions.values()), labels, rotation=25, ha="right")
    else:
        axes.set_xticks(list(positions.values()), labels)


def against_size(rows: list[Replicates]) -> Figure:
    """Plot KL against the export's size, with a colour for each recipe."""
    unit_bytes, label = _size_axis(max(row.size_bytes for row in rows))
    figure, axes = _kl_chart(
        rows,
        x_of=lambda row: row.size_bytes / unit_bytes,
        curve_of=lambda row: row.first.options["recipe"],
    )
    axes.set_xlabel(label)
    return figure


def against_position(rows: list[Replicates]) -> Figure:
    """Plot KL against the tokens' position, for as many of the first rows as there are colours."""
    figure = Figure((_WIDTH_INCHES, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="position in the window", ylabel="KL")
    handles: dict[str, Artist] = {}
    for row, colour, marker in zip(rows, _COLOURS, _MARKERS, strict=False):
        kls = list(row.kl_by_position.values())
        (line,) = axes.plot(kls, lw=1.2, ms=4.5, color=colour, marker=marker)
        handles[_shorten(row.first.name)] = line

    _label_ticks(axes, {span: number for number, span in enumerate(rows[0].kl_by_position)})
    axes.set_ylim(bottom=0)
    _add_legend(figure, handles)
    return figure


def _size_axis(largest_bytes: float) -> tuple[float, str]:
    """Return the unit of an axis of sizes, in bytes, and the axis's label."""
    return (1e9, "size in GB") if largest_bytes >= 1e9 else (1e6, "size in MB")


def decision_by_size(decision: Decision) -> Figure:
    """Plot the KL of each candidate of `choose` against its size, with the limits and the choice.

    A candidate that was dropped has only its screened KL, and is hollow.
    """
    unit_bytes, label = _size_axis(max(each.size_bytes for each in decision.candidates))
    figure = Figure((1.25 * _WIDTH_INCHES, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel=label, ylabel="KL")

    handles: dict[str, Artist] = {}
    names = []
    for candidate in decision.candidates:
        kl = candidate.screened_kl if candidate.kl is None else candidate.kl
        if kl is None or candidate.refusal:
            continue
        point = (candidate.size_bytes / unit_bytes, max(kl, _NEGLIGIBLE_KL))
        if candidate.kl is None:
            (handles["only screened"],) = axes.plot(*point, "o", ms=5, mfc="white", mec=_GREY)
        else:
            (handles["scored"],) = axes.plot(*point, "o", ms=5, color=_COLOURS[0])
        if candidate.name in (decision.chosen, decision.nearest):
            role = "chosen" if decision.chosen else "nearest"
            (handles[role],) = axes.plot(*point, "o", ms=11, mfc="none", mec="black")
        names.append((_shorten(candidate.name.partition(" at ")[0], 24), point))

    limit_look: dict[str, Any] = {"color": _COLOURS[3], "lw": 1, "ls": "--"}
    if decision.max_kl is not None:
        handles["limit"] = axes.axhline(decision.max_kl, **limit_look)
    # A limit far beyond every candidate would squeeze them all into a corner.
    if decision.max_size is not None and decision.max_size / unit_bytes < 2 * axes.get_xlim()[1]:
        handles["limit"] = axes.axvline(decision.max_size / unit_bytes, **limit_look)
    axes.margins(x=0.15, y=0.08)
    _use_log_scale(axes)
    _name_points(axes, names)
    _add_legend(figure, handles)
    return figure


def _name_points(axes: Axes, names: list[tuple[str, tuple[float, float]]]) -> None:
    """Write each name to the right of its point, or to the left if it would run into another."""
    to_axes = axes.transData + axes.transAxes.inverted()
    taken: list[tuple[float, float]] = []  # The names on the right begin at these places.
    for name, point in sorted(names, key=lambda named: -named[1][0]):
        x, y = to_axes.transform(point)
        is_crowded = any(abs(x - left) < 0.15 and abs(y - level) < 0.04 for left, level in taken)
        if not is_crowded:
            taken.append((x, y))
        offset, alignment = (-8, "right") if is_crowded else (8, "left")
        place: dict[str, Any] = {"textcoords": "offset points", "ha": alignment, "va": "center"}
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.annotate(name, point, (offset, 0), fontsize=8, bbox=backing, **place)


def _kl_chart(
    rows: list[Replicates],
    x_of: Callable[[Replicates], float],
    curve_of: Callable[[Replicates], str],
    joined_xs: Collection[float] = (),
) -> tuple[Figure, Axes]:
    """Plot each row's KL with its error bar, and circle the best row.

    Rows for which `curve_of` gives the same name share a colour, and a line joins those of them
    that lie at `joined_xs`.
    """
    kls = [row.kl for row in rows if row.kl >= _NEGLIGIBLE_KL]
    is_log = len(kls) > 0 and max(kls) >= 10 * min(kls)
    has_seeds = any(len(row.trials) > 1 for row in rows)
    plotted = [row for row in rows if not is_log or row.kl >= _NEGLIGIBLE_KL]
    curves: Curves = {}
    for row in plotted:
        curves.setdefault(curve_of(row), []).append(row)

    label_by_curve = _legend_labels(curves)
    labels = list(dict.fromkeys(label_by_curve.values()))
    legend_lines = min(len(labels), len(_COLOURS) + 1)
    figure = Figure((_WIDTH_INCHES, 3.1 + 0.17 * legend_lines), layout="constrained")
    axes = figure.add_subplot()

    handles = {}
    for name, curve in curves.items():
        label = label_by_curve[name]
        colour_index = labels.index(label)
        handle = _draw_curve(axes, curve, x_of, joined_xs, colour_index, has_seeds)
        if colour_index >= len(_COLOURS):
            handles[f"{len(labels) - len(_COLOURS)} more"] = handle
        elif label:
            handles[_shorten(label)] = handle
    best = find_best_row(rows)
    if best is not None and best in plotted:
        (circle,) = axes.plot(x_of(best), best.kl, "o", ms=11, mfc="none", mec="black", zorder=4)
        handles["best"] = circle

    if is_log:
        _use_log_scale(axes)
    else:
        headroom = 0.05 * max(kls, default=0)
        axes.set_ylim(bottom=0, top=axes.get_ylim()[1] + headroom)
    bars = "sd over seeds" if has_seeds else "standard error"
    axes.set_ylabel(f"KL (bars: {bars})")
    _add_legend(figure, handles)
    return figure, axes


def _legend_labels(curves: Curves) -> dict[str, str]:
    """Give each curve a label in the legend: its name, or its recipe if colours would run out."""
    recipes = {name: curve[0].first.options["recipe"] for name, curve in curves.items()}
    if len(curves) > len(_COLOURS) and len(set(recipes.values())) > 1:
        return recipes
    return {name: name for name in curves}


def _draw_curve(
    axes: Axes,
    rows: list[Replicates],
    x_of: Callable[[Replicates], float],
    joined_xs: Collection[float],
    colour_index: int,
    has_seeds: bool,
) -> Artist:
    """Draw one curve of a KL chart, in grey if the colours have run out, and return its markers."""
    look: dict[str, Any] = {"color": _GREY, "zorder": 2}
    marker = "."
    if colour_index < len(_COLOURS):
        look = {"color": _COLOURS[colour_index], "zorder": 3}
        marker = _MARKERS[colour_index]

    rows = sorted(rows, key=x_of)
    xs = [x_of(row) for row in rows]
    kls = [row.kl for row in rows]
    errors = [row.kl_sd if has_seeds else row.kl_stderr for row in rows]
    bars = [error or 0.0 for error in errors]
    drawn = axes.errorbar(xs, kls, bars, fmt=marker, ms=4.5, elinewidth=1, **look)

    joined = [row for row in rows if x_of(row) in joined_xs]
    if len(joined) > 1:
        axes.plot([x_of(row) for row in joined], [row.kl for row in joined], lw=1.2, **look)
    return drawn[0]


def errors_by_block(blocks: Blocks) -> Figure:
    """Plot the relative error of each site's layers against the block's index."""
    figure = Figure((_WIDTH_INCHES, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="block", ylabel="relative error of the output")
    marker = "." if len(blocks) <= 40 else ""

    handles: dict[str, Artist] = {}
    for number, site in enumerate(_site_names(blocks)):
        errors = _values_by_block(blocks, site, lambda diagnosis: diagnosis.error)
        colour = _COLOURS[number % len(_COLOURS)]
        (line,) = axes.plot(errors, lw=1.2, color=colour, marker=marker)
        handles[_shorten(site)] = line

    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    _add_legend(figure, handles)
    return figure


def ranges_by_block(blocks: Blocks) -> Figure:
    """Plot each site's outlier channels against the block's index, before and after smoothing."""
    sites = _site_names(blocks)
    rows = math.ceil(len(sites) / 2)
    columns = min(len(sites), 2)
    figure = Figure((_WIDTH_INCHES, 0.7 + 1.35 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flatten()

    handles = {}
    for axes, site in zip(panels, sites, strict=False):
        handles["before smoothing"] = _draw_ranges(axes, blocks, site, lambda d: d.before, _GREY)
        diagnoses = [block[site] for block in blocks if site in block]
        if any(diagnosis.before != diagnosis.after for diagnosis in diagnoses):
            line = _draw_ranges(axes, blocks, site, lambda d: d.after, _COLOURS[0])
            handles["after smoothing"] = line
        axes.set_title(_shorten(site, 30), fontsize=9)

    # The panels share their axes, so setting the first sets all.
    first_panel = panels[0]
    first_panel.set_ylim(1, max(2, first_panel.get_ylim()[1]))
    _use_log_scale(first_panel)
    first_panel.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    if len(panels) > len(sites):
        panels[-1].set_visible(False)
    for axes in panels[-columns:]:
        axes.set_xlabel("block")
    figure.supylabel("a channel's range / the median channel's", fontsize=9)
    _add_legend(figure, handles)
    return figure


def _draw_ranges(
    axes: Axes,
    blocks: Blocks,
    site: str,
    quantiles_of: Callable[[SiteDiagnosis], list[float]],
    colour: str,
) -> Artist:
    """Draw a site's widest channel as a line, over a shade that covers 99% of its channels."""
    p99_index = QUANTILES.index(0.99)
    p99 = _values_by_block(blocks, site, lambda diagnosis: quantiles_of(diagnosis)[p99_index])
    widest = _values_by_block(blocks, site, lambda diagnosis: quantiles_of(diagnosis)[-1])
    axes.fill_between(range(len(blocks)), 1, p99, color=colour, alpha=0.25, lw=0)
    marker = "." if len(blocks) <= 8 else ""
    (line,) = axes.plot(widest, color=colour, lw=1.2, marker=marker)
    return line


def _site_names(blocks: Blocks) -> list[str]:
    """List the sites of all blocks, each once, in order."""
    all_sites: dict[str, SiteDiagnosis] = {}
    for block in blocks:
        all_sites.update(block)
    return list(all_sites)


def _values_by_block(
    blocks: Blocks, site: str, value_of: Callable[[SiteDiagnosis], float | None]
) -> list[float]:
    """Return a site's value in each block. Where it has none, NaN leaves a gap in the line."""
    values = []
    for block in blocks:
        value = value_of(block[site]) if site in block else None
        if value is None or not math.isfinite(value):
            value = math.nan
        values.append(value)
    return values


def _use_log_scale(axes: Axes) -> None:
    """Make the y axis logarithmic. A narrow range also gets ticks at 2 and 5 in each decade."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    ticks_in_a_decade = (1, 2, 5) if high < 50 * low else (1,)
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=ticks_in_a_decade))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(ticker.NullLocator())


def _add_legend(figure: Figure, handles: dict[str, Artist]) -> None:
    """Put a legend under the chart, in as many columns as fit, up to four."""
    if not handles:
        return
    column_width = max(len(label) for label in handles) + _LEGEND_MARKER_CHARACTERS
    columns = max(1, min(4, _LEGEND_CHARACTERS // column_width))
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=columns)


def _shorten(label: str, longest: int = _LONGEST_LABEL) -> str:
    """Make a label one printable line. Of a long one keep the end, which is where paths differ."""
    valid_text = label.encode(errors="replace").decode()
    line = printable(" ".join(valid_text.split()))
    if len(line) <= longest:
        return line
    kept = longest - len("...")
    return f"...{line[-kept:]}"
