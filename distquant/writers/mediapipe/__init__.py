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
from distquant.writers.common import vision_dropped_notice
from distquant.writers.listing import Entry
from distquant.writers.mediapipe.limits import GROUP_STEP, check_model, context_length, runtime_plan

LITERTLM = "model.litertlm"
TASK = "model.task"
_EXTRA_MODULES = ("ai_edge_litert", "flatbuffers", "litert_lm_builder")


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    """Refuse what can't be bundled, and return the plan in the formats that the runtime uses."""
    check_model(source, layout)
    plan = runtime_plan(plan, source.arch, layout)
    _require_extra()
    from distquant.writers.mediapipe.text import read_text_format

    read_text_format(source)  # This refuses a tokenizer that can't be bundled.
    return plan


def files(result: Result, layout: LayoutOptions) -> Files:
    """Return the export's bundles. MediaPipe's is only for a model with a SentencePiece file."""
    from distquant.writers.mediapipe.bundles import write_litertlm, write_task
    from distquant.writers.mediapipe.text import sentencepiece_model

    context = context_length(result.source, layout)
    file_writers: Files = {LITERTLM: partial(write_litertlm, result, context)}
    if sentencepiece_model(result.source) is not None:
        file_writers[TASK] = partial(write_task, result, context)
    return file_writers


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    """Return lines for the user on how to run the bundles, and on what their formats cost."""
    context = context_length(result.source, layout)
    lines = [
        f"Run it with LiteRT-LM: litert-lm run {shlex.quote(str(folder / LITERTLM))}",
        f"It holds {context} tokens of context. Such files are tested on a CPU only: never on a "
        "phone, a GPU or MediaPipe's own engines.",
        *vision_dropped_notice(result.source),
    ]
    if (folder / TASK).exists():
        lines.append(
            f"{TASK} is the same graph for MediaPipe. Set its maximum tokens to {context}."
        )

    layer_formats = (result.plan.attention, result.plan.feed_forward, result.plan.head)
    group_sizes = {layer.weight.group_size for layer in layer_formats if layer.weight}
    asks_for_4_bits = 4 in (layout.attention_bits, layout.feed_forward_bits, layout.embedding_bits)
    if asks_for_4_bits and GROUP_STEP in group_sizes:
        lines.append(
            f"Its 4-bit layers are in groups of {GROUP_STEP}. For another size, use the w4 recipe "
            "with --group-size, and set the other layers to 8 bits."
        )
    if any(layer.weight and not layer.input for layer in layer_formats):
        lines.append(
            "The runtime expands weight-only INT8 to float32, so it saves disk but no memory. "
            "The int8 recipe saves both."
        )
    return lines


def contents(folder: Path) -> Iterable[Entry]:
    """List the parameters in each of the export's bundles."""
    _require_extra()
    from distquant.writers.mediapipe.reader import list_parameters

    entries = list(list_parameters(folder / LITERTLM))
    if (folder / TASK).exists():
        entries += list_parameters(folder / TASK)
    return entries


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    """Return a function that reads one block of the export, or the tensors outside the blocks."""
    _require_extra()
    from distquant.writers.mediapipe.reader import block_reader

    return block_reader(folder / LITERTLM)


def _require_extra() -> None:
    """Refuse to go on if the packages of the `mediapipe` extra are not installed."""
    if not all(find_spec(module) for module in _EXTRA_MODULES):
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
