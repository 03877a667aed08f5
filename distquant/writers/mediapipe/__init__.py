"""A TFLite graph with prefill and decode signatures, bundled for Google's LiteRT-LM.

Most of this package needs the `mediapipe` extra, so those modules are imported when used.
"""

import shlex
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers import BlockReader, Files, Writer
from distquant.writers.bits import BITS_OPTIONS
from distquant.writers.common import language_model_only
from distquant.writers.listing import Entry
from distquant.writers.mediapipe.limits import GROUP_STEP, check_model, context_length, runtime_plan

LITERTLM, TASK = "model.litertlm", "model.task"


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    check_model(source, layout)
    plan = runtime_plan(plan, source.arch, layout)
    _require_extra()
    from distquant.writers.mediapipe.text import read_text_format

    read_text_format(source)  # it refuses a tokenizer that can't be bundled
    return plan


def files(result: Result, layout: LayoutOptions) -> Files:
    from distquant.writers.mediapipe.bundles import write_litertlm, write_task
    from distquant.writers.mediapipe.text import sentencepiece_model

    context = context_length(result.source, layout)
    written: Files = {LITERTLM: partial(write_litertlm, result, context)}
    if sentencepiece_model(result.source) is not None:
        written[TASK] = partial(write_task, result, context)
    return written


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    plan, context = result.plan, context_length(result.source, layout)
    layers = plan.attention, plan.feed_forward, plan.head
    lines = [
        f"Run it with LiteRT-LM: litert-lm run {shlex.quote(str(folder / LITERTLM))}",
        f"It holds {context} tokens of context. Such files are tested on a CPU only: never on a "
        "phone, a GPU or MediaPipe's own engines.",
        *language_model_only(result.source),
    ]
    if (folder / TASK).exists():
        lines.append(
            f"{TASK} is the same graph for MediaPipe. Set its maximum tokens to {context}."
        )
    groups = {fmt.weight.group_size for fmt in layers if fmt.weight}
    if GROUP_STEP in groups and 4 in (getattr(layout, option) for option in BITS_OPTIONS):
        lines.append(
            f"Its 4-bit layers are in groups of {GROUP_STEP}. For another size, use the w4 recipe "
            "with --group-size, and set the other layers to 8 bits."
        )
    if any(fmt.weight and not fmt.input for fmt in layers):
        lines.append(
            "The runtime expands weight-only INT8 to float32, so it saves disk but no memory. "
            "The int8 recipe saves both."
        )
    return lines


def contents(folder: Path) -> Iterable[Entry]:
    _require_extra()
    from distquant.writers.mediapipe.reader import entries

    tasks = [folder / TASK] if (folder / TASK).exists() else []
    return [entry for path in (folder / LITERTLM, *tasks) for entry in entries(path)]


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    _require_extra()
    from distquant.writers.mediapipe.reader import block_reader

    return block_reader(folder / LITERTLM)


def _require_extra() -> None:
    if not all(map(find_spec, ("ai_edge_litert", "flatbuffers", "litert_lm_builder"))):
        raise UserError(
            "The mediapipe target needs Google's schema packages. Install them with "
            "`pip install 'distquant[mediapipe]'`."
        )


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    layout_options=("context_length", *BITS_OPTIONS),
)
