"""Whether transformers loads a traced family's export, found by loading a shrunken one.

Its code for a family may touch a layer's `weight` as it loads, and a packed layer has none. No
table can keep up with that, so a small random model of the same make is written by our own writer,
in the same formats, and is loaded and run as the printed line would do it.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from distquant.base.paths import block_file
from distquant.errors import first_line
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.shrinking import shrunken
from distquant.model.source import Source
from distquant.quant.block import planned_shapes, rounded_by_target
from distquant.quant.formats import FLOAT
from distquant.quant.plan import Plan
from distquant.quant.widths import check_widths
from distquant.store.result import Result
from distquant.writers.hf.folder import folder_files
from distquant.writers.hf.labels import quantization_config
from distquant.writers.hf.tensors import COMPRESSED_TENSORS
from distquant.writers.hf_classes import loader_name, model_class

_MOST_WEIGHTS = 2 * 10**8
_TOKENS = torch.arange(10, 18)[None]


def trial_failure(plan: Plan, source: Source) -> str | None:
    """Why transformers gets no command; None once the shrunken export has loaded and run."""
    if not find_spec("compressed_tensors"):
        return "not tried on this family; install compressed-tensors, and run this again"
    config = source.config.to_dict() | {"architectures": [model_class(source)]}
    has_fp4 = any(fmt.weight and fmt.weight.number == "fp4" for fmt in plan.formats)
    dtype = torch.bfloat16 if has_fp4 else source.dtype
    # Some configs hold more about each block than `shrunken` knows, and can only be made narrow.
    for blocks in (_blocks_needed(plan, source), source.arch.blocks):
        small = json.dumps(shrunken(config, blocks))
        try:
            return _failure(small, _formats_only(plan), loader_name(source), dtype)
        except _NoSmallExport:
            continue
    return "not tried on this family, as no small copy of this model could be made"


class _NoSmallExport(Exception):
    """The shrinking is at fault, which says nothing of transformers."""


def _blocks_needed(plan: Plan, source: Source) -> int:
    """How many of the first blocks hold each kind of block, and each layer in each format."""
    first: dict[object, int] = {}
    for index, layout in enumerate(source.arch.layouts):
        first.setdefault(source.arch.layouts.index(layout), index)
        for role, linear in layout.linears.items():
            if (fmt := plan.layer(index, linear)) != FLOAT:
                first.setdefault((role, fmt), index)
    return max(2, 1 + max(first.values()))


def _formats_only(plan: Plan) -> Plan:
    """Drop all that changes values and not the files' layout, so that no text is needed."""
    return replace(plan.to_nearest(), scales="max", published=(), dtype=None)


@lru_cache(maxsize=32)  # the summary, the card and the refusal all ask
def _failure(config: str, plan: Plan, loader: str, dtype: torch.dtype) -> str | None:
    with TemporaryDirectory() as scratch, _quiet(), torch.random.fork_rng([]), torch.no_grad():
        try:
            source = _random_source(json.loads(config), dtype, Path(scratch, "model"))
            export = _exported(source, plan, Path(scratch))
        except Exception as error:  # each architecture fails in its own way
            raise _NoSmallExport from error
        try:
            _load_and_run(loader, export)
        except Exception as error:
            cause = first_line(error).replace(scratch, "")[:100]
            return f"fails on a small copy of this export ({cause}); try --recipe fp8-dynamic"
    return None


def _random_source(fields: dict[str, Any], dtype: torch.dtype, folder: Path) -> Source:
    kind = getattr(transformers, fields["architectures"][0])
    config = transformers.AutoConfig.for_model(**fields)
    with torch.device("meta"):
        if kind._from_config(config).num_parameters() > _MOST_WEIGHTS:
            raise ValueError("it is still too large")
    torch.default_generator.manual_seed(0)
    model = kind._from_config(config, dtype=dtype).eval()
    _run(model)
    model.save_pretrained(folder)
    return open_source(locate(str(folder)))


def _exported(source: Source, plan: Plan, scratch: Path) -> Path:
    check_widths(plan, source.arch)
    for index, layout in enumerate(source.arch.layouts):
        stored = layout.unstacked(rounded_by_target(source.block(index), layout, plan, index))
        stored = {name: tensor.contiguous().clone() for name, tensor in stored.items()}
        calibrated = planned_shapes(layout, plan, index).keys() - stored.keys()
        stored |= {name: torch.full((1,), 0.1) for name in calibrated}
        save_file(stored, scratch / block_file(index))
    result = Result(source, plan, scratch)
    export = scratch / "export"
    export.mkdir()
    for name, write in folder_files(
        result, COMPRESSED_TENSORS, quantization_config(result)
    ).items():
        write(export / name)
    return export


def _load_and_run(loader: str, export: Path) -> None:
    model, info = getattr(transformers, loader).from_pretrained(export, output_loading_info=True)
    if info["missing_keys"]:  # it would draw these at random
        raise ValueError(f"it doesn't find {min(info['missing_keys'])}")
    _run(model)


def _run(model: Any) -> None:
    if not model(input_ids=_TOKENS, use_cache=False)[0].isfinite().all():
        raise ValueError("its output is not finite")


@contextmanager
def _quiet() -> Iterator[None]:
    """Warnings and progress bars about the small copy would pass for news of the user's model."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
