"""The model card of an export for servers. It is published, so it names nothing of this machine.

It is the user's to edit, so the export's record doesn't list it. `card_marks.py` tells our lines
from theirs.
"""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from distquant import __version__
from distquant.base.files import atomic, folder_bytes
from distquant.base.paths import CARD, SOURCE_CARD, is_url
from distquant.config import DataSource, NumberOptions, QuantizeConfig
from distquant.config.arguments import as_command
from distquant.model.formats.hub import Location
from distquant.pipeline.card_marks import NO_CARD, Card, marked, with_card, with_part
from distquant.quant.keep_float import auto_count
from distquant.quant.layer_groups import all_groups
from distquant.quant.plan import Part
from distquant.store.result import Result, quantized_share
from distquant.store.run import Run
from distquant.store.scores import Score
from distquant.writers.consumers import support_of
from distquant.writers.request import Export
from distquant.writers.servers import servers_of

CARD_BYTES = 6000  # a size budget leaves this for it
_HERE = "THIS_MODEL"
_NO_SCORES = "## Scores\n\nNone yet. `distquant eval RUN` adds them."
_LONGEST = 600  # characters of a list of layers


def card_for(run: Run, export: Export, result: Result, numbers: NumberOptions) -> Card | None:
    if not servers_of(export.target):
        return None
    plan = export.plan
    location = result.source.location
    support = support_of(export.target, plan, result.source)
    base = _hub_id(location) or _hub_id(location.weights)
    metadata: dict[str, Any] = {}
    if base and not plan.is_float:
        metadata = {"base_model": base, "base_model_relation": "quantized"}
    metadata |= _inherited(location.weights) | _inherited(location)
    if support.library:
        metadata["library_name"] = support.library
    metadata["tags"] = ["distquant", *plan.name.split("+")]

    usage = [
        f"## Using it\n\n`{_HERE}` is this folder, or its id on the hub.",
        _fenced(support.lines(Path(_HERE))),
        *support.notes,
    ]
    if lm_eval := support.lm_eval(Path(_HERE)):
        usage += ["To score it on tasks:", _fenced([lm_eval])]
    usage += ["## Making it again", _fenced(_commands(run, export, result, numbers))]
    summary = _summary(run, result, base)
    return Card(metadata, {"summary": summary, "scores": _NO_SCORES, "usage": "\n\n".join(usage)})


def _summary(run: Run, result: Result, base: str | None) -> str:
    source = result.source
    plan = result.plan
    origin = _code(base) if base else "a local model"
    if source.adapter_digest:
        origin += ", with a LoRA adapter merged in"
    sentence = f"Quantized by distquant {__version__} from {origin}."
    if source.card:
        sentence += f" Its own card is [{SOURCE_CARD}]({SOURCE_CARD})."
    rows = {
        "Recipe": _code(plan.describe()),
        **{f"Recipe {n}": _code(part.describe()) for n, part in enumerate(plan.mix, 2)},
        "Quantized": f"{quantized_share(source, plan):.1%} of the weights",
        f"In {source.dtype_name}": _code(", ".join(_float_layers(result))),
        "Calibration": _calibration(run) if plan.needs_statistics else "none",
    }
    facts = "\n".join(f"- **{label}:** {text}" for label, text in rows.items())
    return f"# {_code(base or source.arch.model_type)} in {plan.name}\n\n{sentence}\n\n{facts}"


def write_card(folder: Path, old: Path, card: Card | None) -> None:
    """Write a new export's card, with all that the user has added to the one in `old`."""
    if not (old / CARD).is_file():
        text = card.text() if card else ""
    elif (merged := with_card(_read(old), card or NO_CARD)) is not None:
        text = merged
    else:
        (folder / CARD).write_bytes((old / CARD).read_bytes())
        return
    if text.strip():
        (folder / CARD).write_bytes(_encoded(text))


def show_scores(folder: Path, scores: Sequence[Score], max_size: int | None) -> None:
    """Rewrite the card's table from all the scores of the files beside it. Where the export has a
    size to keep within, the oldest rows make way."""
    if not (folder / CARD).is_file():
        return
    by_age = sorted(scores, key=lambda score: score.scored_at)
    by_text = {score.scored_text.tokens: score for score in by_age if score.scored_text}
    shown = [score for score in by_age if any(score is each for each in by_text.values())]
    old = _read(folder)
    other_bytes = folder_bytes(folder) - (folder / CARD).stat().st_size
    for first in range(len(shown) + 1):
        text = with_part(old, "scores", _scores_part(shown[first:]))
        if text is None:
            return
        if max_size is None or other_bytes + len(_encoded(text)) <= max_size:
            with atomic(folder / CARD) as path:
                path.write_bytes(_encoded(text))
            return


def room_for(score: Score) -> int:
    """Count the bytes that a first score adds to a card."""
    before, after = (marked("scores", _scores_part(scores)) for scores in ([], [score]))
    return len(_encoded(after)) - len(_encoded(before))


def _read(folder: Path) -> str:
    return (folder / CARD).read_text("utf-8-sig", "surrogateescape")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _scores_part(scores: Sequence[Score]) -> str:
    if not scores:
        return _NO_SCORES
    lines = [
        "## Scores",
        "",
        "Against the float model, from these files, with the server's rounding simulated.",
        "",
        "| KL | Perplexity | Float perplexity | Top-1 agreement | Text | Gate |",
        "|---|---|---|---|---|---|",
    ]
    for score in scores:
        cells = [*_figure_cells(score), _text_cell(score), _gate_cell(score)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _figure_cells(score: Score) -> list[str]:
    figures = score.figures
    if figures is None:  # the error itself may name a path
        return ["not finite" if "non-finite" in str(score.error) else "failed", "", "", ""]
    error = "" if figures.kl_stderr is None else f" ± {figures.kl_stderr:.4f}"
    return [
        f"{figures.kl:.4f}{error}",
        f"{figures.perplexity:.3f}",
        f"{figures.float_perplexity:.3f}",
        f"{figures.top1_agreement:.1%}",
    ]


def _text_cell(score: Score) -> str:
    """Private texts all have one name, so the start of a digest tells them apart."""
    text = score.scored_text
    assert text is not None
    name = _named(text.settings).replace("|", "\\|")
    cell = f"{text.windows} windows of {text.seq_len} tokens of {name} (`{text.tokens[:6]}`)"
    if score.overlap:
        cell += f". **Not held out:** {score.overlap.describe()}"
    return cell


def _gate_cell(score: Score) -> str:
    if score.max_kl is None:
        return "none"
    if score.fails(score.max_kl):
        return f"**failed** at {score.max_kl:g}"
    return f"passed at {score.max_kl:g}"


def _hub_id(location: Location) -> str | None:
    return location.name if location.revision and not is_url(location.name) else None


def _inherited(location: Location) -> dict[str, str]:
    """The licence, from the source's card. A link that is no URL would point into its folder."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        stated = metadata_load(location.folder / CARD) or {}
        keys = ("license", "license_name", "license_link", "pipeline_tag")
        found = {key: stated[key] for key in keys if isinstance(stated.get(key), str)}
        return {k: v for k, v in found.items() if k != "license_link" or v.startswith("https://")}
    return {}


def _float_layers(result: Result) -> list[str]:
    arch = result.arch
    plan = result.plan
    names = ["the embedding", "the head", "norms"]
    names += dict.fromkeys(name for layout in arch.layouts for name in layout.ignore)
    if result.source.carried or result.source.extras:
        names.append("all outside the language model")
    spared = [g for g in all_groups(arch) if not plan.layer(g.block, g.linears[0]).weight]
    if spared:
        layers = Part("", plan.attention, "none", tuple(name for g in spared for name in g.names))
        names.append(layers.describe().removeprefix(": "))
    return names


def _calibration(run: Run) -> str:
    assert run.calibration is not None
    if (record := run.calibration).imported:
        return "imported maxima"
    return f"{record.samples} samples, {record.tokens:,} tokens, of {_named(record.settings)}"


def _public(settings: dict[str, Any]) -> dict[str, Any]:
    """With `DATA` in place of each path and URL, and of rows from Python."""

    def public(name: str) -> str:
        return "DATA" if name.startswith(("/", "<")) or is_url(name) else name

    if "act_scales" in settings:
        return {"act_scales": "FILE"}
    if isinstance(given := settings["data"], str):
        return settings | {"data": public(given)}
    return settings | {"data": tuple(DataSource(**s | {"data": public(s["data"])}) for s in given)}


def _named(settings: dict[str, Any]) -> str:
    given = _public(settings)["data"]
    names = [given] if isinstance(given, str) else [source.data for source in given]
    return ", ".join(dict.fromkeys("private text" if n == "DATA" else _code(n) for n in names[:9]))


def _commands(run: Run, export: Export, result: Result, numbers: NumberOptions) -> list[str]:
    assert run.model is not None
    had_text = export.needs_statistics or auto_count(numbers.keep_float)
    name = _hub_id(result.source.location)
    asked = export.asked or export.plan
    settings = _public(run.calibration.settings) if run.calibration and had_text else {}
    config = QuantizeConfig(
        model=name or "MODEL",
        revision=run.model.revision if name else None,
        out="RUN",
        dtype=run.model.dtype,
        rotate=run.model.rotated,
        export=(export.target,),
        **vars(replace(numbers, recipe=asked.alias or asked.recipe)) | settings,
    )
    commands = [as_command("quantize", config)]
    if export.plan.dtype:
        to = [] if export.target == "hf" else ["--to", export.target]
        commands.append(
            shlex.join(["distquant", "export", "RUN", *to, "--dtype", export.plan.dtype])
        )
    return commands


def _code(text: str) -> str:
    text = " ".join(text.split())
    text = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
    ticks = _ticks(text, least=1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"{ticks}{text}{ticks}"


def _fenced(lines: list[str]) -> str:
    text = "\n".join(lines)
    ticks = _ticks(text, least=3)
    return f"{ticks}\n{text}\n{ticks}"


def _ticks(text: str, least: int) -> str:
    """Markdown leaves what is between backticks alone, if there are more of them than inside."""
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
