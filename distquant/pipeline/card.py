"""The model card of an export for servers. It is published, so it names nothing of this machine.

It is the user's to edit, so the export's record doesn't list it. Its last line is a digest of the
rest, by which we know a card that is still ours to write.
"""

import hashlib
import re
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from distquant import __version__
from distquant.base import remote
from distquant.base.files import atomic
from distquant.config import DataSource, NumberOptions, QuantizeConfig
from distquant.config.arguments import as_command
from distquant.model.formats.hub import CARD, Location
from distquant.quant.figures import Figures
from distquant.quant.keep_float import auto_count
from distquant.quant.layer_groups import all_groups
from distquant.quant.plan import Part
from distquant.store.result import Result, quantized_share
from distquant.store.run import Run
from distquant.store.study import Text
from distquant.writers.hf.folder import SOURCE_CARD
from distquant.writers.request import Export
from distquant.writers.servers import consumers, describe_servers, servers_of

CARD_BYTES = 6000  # a size budget leaves this for it
_HERE = "THIS_MODEL"
_SCORES = re.compile(r"(?m)^## Scores\n(?s:.*?)(?=^## )")
_LONGEST = 600  # characters of a list of layers


def card_for(run: Run, export: Export, result: Result, numbers: NumberOptions) -> str | None:
    if not (servers := servers_of(export.target)):
        return None
    source, plan, location = result.source, export.plan, result.source.location
    base = _hub_id(location) or _hub_id(location.weights)
    front: dict[str, Any] = {"base_model": base, "base_model_relation": "quantized"}
    front = front if base and not plan.is_float else {}
    front |= _inherited(location.weights) | _inherited(location)
    front |= {"library_name": "transformers", "tags": ["distquant", *plan.name.split("+")]}
    adapted = ", with a LoRA adapter merged in" * bool(source.adapter_digest)
    origin = _code(base) if base else "a local model"
    rows = {
        "Recipe": _code(plan.describe()),
        **{f"Recipe {n}": _code(part.describe()) for n, part in enumerate(plan.mix, 2)},
        "Quantized": f"{quantized_share(source, plan):.1%} of the weights",
        f"In {source.dtype_name}": _code(", ".join(_float_layers(result))),
        "Calibration": _calibration(run) if plan.needs_statistics else "none",
    }
    serving = [line for line in describe_servers(servers, result, Path(_HERE)) if _HERE in line]
    able = consumers(servers, result)
    judge = "vllm" if "vLLM" in able else "hf" if "transformers" in able else None
    lm_eval = f"lm_eval --model {judge} --model_args pretrained={_HERE} --tasks lambada_openai"
    parts = [
        f"---\n{yaml.safe_dump(front, sort_keys=False, allow_unicode=True)}---",
        f"# {_code(base or source.arch.model_type)} in {plan.name}",
        f"Quantized by distquant {__version__} from {origin}{adapted}."
        + f" Its own card is [{SOURCE_CARD}]({SOURCE_CARD})." * bool(source.card),
        "\n".join(f"- **{label}:** {text}" for label, text in rows.items()),
        "## Scores\n\nNone yet. `distquant eval RUN` adds them.",
        f"## Using it\n\n`{_HERE}` is this folder, or its id on the hub.",
        _fenced(serving or ["No server is known to run it."]),
        *(["To score it on tasks:", _fenced([lm_eval])] if judge else []),
        "## Making it again",
        _fenced(_commands(run, export, result, numbers)),
    ]
    return "\n\n".join(parts) + "\n\n"


def write_card(folder: Path, old: Path, text: str | None) -> None:
    """Into a new `folder`. One that the user has edited in the `old` one goes along instead."""
    if (old / CARD).is_file() and _ours(old) is None:
        (folder / CARD).write_bytes((old / CARD).read_bytes())
    elif text is not None:
        (folder / CARD).write_text(_signed(text), encoding="utf-8")


def with_scores(card: str, figures: Figures, text: Text) -> str:
    error = "" if figures.kl_stderr is None else f" ± {figures.kl_stderr:.4f}"
    scores = (
        f"## Scores\n\nAgainst the float model, on {len(text.windows)} windows of "
        f"{len(text.windows[0])} tokens of {_named(text.settings)}, with the server's rounding "
        "simulated.\n\n"
        "| KL | Perplexity | Float perplexity | Top-1 agreement |\n|---|---|---|---|\n"
        f"| {figures.kl:.4f}{error} | {figures.perplexity:.3f} | {figures.float_perplexity:.3f} | "
        f"{figures.top1_agreement:.1%} |\n\n"
    )
    return _SCORES.sub(lambda _: scores, card, 1)


def add_scores(folder: Path, figures: Figures, text: Text) -> None:
    if (card := _ours(folder)) is not None:
        with suppress(OSError), atomic(folder / CARD) as path:  # a run may be read-only
            path.write_text(_signed(with_scores(card, figures, text)), encoding="utf-8")


def _signed(text: str) -> str:
    return f"{text}<!-- distquant {hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def _ours(folder: Path) -> str | None:
    """The card without its last line, unless it is missing or edited."""
    card = (folder / CARD).read_text("utf-8", "replace") if (folder / CARD).is_file() else ""
    text = card.rpartition("<!-- distquant ")[0]
    return text if _signed(text) == card else None


def _hub_id(location: Location) -> str | None:
    return location.name if location.revision and not remote.is_url(location.name) else None


def _inherited(location: Location) -> dict[str, str]:
    """The licence, from the source's card. A link that is no URL would point into its folder."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        stated = metadata_load(location.folder / CARD) or {}
        keys = ("license", "license_name", "license_link", "pipeline_tag")
        found = {key: stated[key] for key in keys if isinstance(stated.get(key), str)}
        return {k: v for k, v in found.items() if k != "license_link" or v.startswith("https://")}
    return {}


def _float_layers(result: Result) -> list[str]:
    arch, plan, names = result.arch, result.plan, ["the embedding", "the head", "norms"]
    names += dict.fromkeys(name for layout in arch.layouts for name in layout.ignore)
    names += ["all outside the language model"] * bool(
        result.source.carried or result.source.extras
    )
    spared = [g for g in all_groups(arch) if not plan.layer(g.block, g.linears[0]).weight]
    layers = Part("", plan.attention, "none", tuple(name for g in spared for name in g.names))
    return names + [layers.describe().removeprefix(": ")] * bool(spared)


def _calibration(run: Run) -> str:
    assert run.calibration is not None
    if (record := run.calibration).imported:
        return "imported maxima"
    return f"{record.samples} samples, {record.tokens:,} tokens, of {_named(record.settings)}"


def _public(settings: dict[str, Any]) -> dict[str, Any]:
    """With `DATA` in place of each path and URL, and of rows from Python."""

    def public(name: str) -> str:
        return "DATA" if name.startswith(("/", "<")) or remote.is_url(name) else name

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
    name, asked = _hub_id(result.source.location), export.asked or export.plan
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
    to = ["--to", export.target] * (export.target != "hf")
    again = shlex.join(["distquant", "export", "RUN", *to, "--dtype", str(export.plan.dtype)])
    return [as_command("quantize", config), *[again] * bool(export.plan.dtype)]


def _code(text: str) -> str:
    text = " ".join(text.split())
    text = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
    ticks = _ticks(text, least=1)
    return f"{ticks}{' ' * ('`' in text)}{text}{' ' * ('`' in text)}{ticks}"


def _fenced(lines: list[str]) -> str:
    text = "\n".join(lines)
    ticks = _ticks(text, least=3)
    return f"{ticks}\n{text}\n{ticks}"


def _ticks(text: str, least: int) -> str:
    """Markdown leaves what is between backticks alone, if there are more of them than inside."""
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
