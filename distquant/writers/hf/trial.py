"""Finds out whether transformers loads a traced family's export, by loading a small copy of it.

transformers' code for a family may touch a layer's `weight` as it loads, and a packed layer has
none. No table can keep up with that. So our own writer exports a small random model of the same
architecture in the same formats, and that export is loaded and run as the printed line would do it.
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
from distquant.model.layout import Tensors
from distquant.model.opening import open_source
from distquant.model.shrinking import shrink_config
from distquant.model.source import Source
from distquant.quant.block import planned_shapes, rounded_by_target
from distquant.quant.formats import FLOAT, LayerFormat
from distquant.quant.head import planned_head, quantize_head
from distquant.quant.plan import Plan
from distquant.quant.widths import check_widths
from distquant.store.result import Result
from distquant.writers.findings import Obstacle
from distquant.writers.hf.folder import folder_files
from distquant.writers.hf.labels import quantization_config
from distquant.writers.hf.tensors import COMPRESSED_TENSORS
from distquant.writers.hf_classes import loader_name, model_class

_MOST_PARAMETERS = 2 * 10**8
_FEWEST_BLOCKS = 2
_LONGEST_CAUSE = 100  # This many characters of transformers' error are quoted.
_CALIBRATED_SCALE = 0.1  # The small copy is not calibrated, and any finite scale will do.
_TOKENS = torch.arange(10, 18)[None]


def trial_obstacle(plan: Plan, source: Source) -> Obstacle | None:
    """Return why transformers gets no command, or None if a small copy of the export runs in it."""
    if not find_spec("compressed_tensors"):
        remedy = "Install compressed-tensors, and run this again"
        return Obstacle("was not tried on this family", remedy)

    config = source.config.to_dict() | {"architectures": [model_class(source)]}
    dtype = source.dtype
    if any(decodes_to_bfloat16(layer) for layer in plan.requested_formats):
        dtype = torch.bfloat16
    # Some configs hold more about each block than `shrink_config` knows of. They can be made
    # narrower, but must keep all their blocks.
    for blocks in (_blocks_needed(plan, source), source.arch.blocks):
        config_json = json.dumps(shrink_config(config, blocks))
        try:
            return _try_small_export(config_json, _formats_only(plan), loader_name(source), dtype)
        except _NoSmallExport:
            continue
    return Obstacle("was not tried on this family, as no small copy of this model could be made")


def decodes_to_bfloat16(layer: LayerFormat) -> bool:
    """Tell whether compressed-tensors gives a format's weights that type, whatever the model's."""
    return layer.weight is not None and layer.weight.scale in ("e4m3", "e8m0")


class _NoSmallExport(Exception):
    """The small copy could not be built or exported, which says nothing about transformers."""


def _blocks_needed(plan: Plan, source: Source) -> int:
    """Count the leading blocks that hold every kind of block, and every layer in every format."""
    layouts = source.arch.layouts
    last_needed = max(layouts.index(layout) for layout in layouts)

    seen = set()
    for index, linear in source.arch.linears():
        layer_format = plan.layer(index, linear)
        if layer_format != FLOAT and (linear.role, layer_format) not in seen:
            seen.add((linear.role, layer_format))
            last_needed = max(last_needed, index)
    return max(_FEWEST_BLOCKS, last_needed + 1)


def _formats_only(plan: Plan) -> Plan:
    """Return the plan without all that changes values but not the files' layout or labels.

    Such a plan can be rounded without any calibration text.
    """
    return replace(plan.to_nearest(), scales="max", published=(), dtype=None)


@lru_cache(maxsize=32)  # The summary, the card and the refusal all ask.
def _try_small_export(
    config_json: str, plan: Plan, loader: str, dtype: torch.dtype
) -> Obstacle | None:
    """Export a random model of this config, and return an obstacle if transformers fails on it.

    `loader` is the name of the transformers class that loads it. The config is JSON text, so that
    the cache can hash it.
    """
    with TemporaryDirectory() as scratch, _quiet(), torch.random.fork_rng([]), torch.no_grad():
        try:
            source = _random_source(json.loads(config_json), dtype, Path(scratch, "model"))
            export = _write_export(source, plan, Path(scratch))
        except Exception as error:  # Each architecture fails in its own way.
            raise _NoSmallExport from error

        try:
            _load_and_run(loader, export)
        except Exception as error:
            cause = first_line(error).replace(scratch, "")[:_LONGEST_CAUSE]
            reason = f"fails on a small copy of this export ({cause})"
            return Obstacle(reason, "Try --recipe fp8-dynamic")
    return None


def _random_source(fields: dict[str, Any], dtype: torch.dtype, folder: Path) -> Source:
    """Save a model with these config fields and random weights in `folder`, and open it."""
    architecture = getattr(transformers, fields["architectures"][0])
    config = transformers.AutoConfig.for_model(**fields)
    with torch.device("meta"):
        parameters = architecture._from_config(config).num_parameters()
    if parameters > _MOST_PARAMETERS:
        raise ValueError("the shrunken model is still too large")

    torch.default_generator.manual_seed(0)
    model = architecture._from_config(config, dtype=dtype).eval()
    _check_output_finite(model)
    model.save_pretrained(folder)
    return open_source(locate(str(folder)))


def _write_export(source: Source, plan: Plan, scratch: Path) -> Path:
    """Round a small model to nearest, write its `hf` export under `scratch`, and return that."""
    check_widths(plan, source.arch)
    for index, layout in enumerate(source.arch.layouts):
        rounded = layout.unstacked(rounded_by_target(source.block(index), layout, plan, index))
        tensors = {name: tensor.contiguous().clone() for name, tensor in rounded.items()}
        for name in planned_shapes(layout, plan, index).keys() - tensors.keys():
            tensors[name] = torch.full((1,), _CALIBRATED_SCALE)
        save_file(tensors, scratch / block_file(index))
    if plan.stored_head:
        save_file(_uncalibrated_head(source, plan), scratch / block_file(source.arch.blocks))

    result = Result(source, plan, scratch)
    export = scratch / "export"
    export.mkdir()
    files = folder_files(result, COMPRESSED_TENSORS, quantization_config(result))
    for name, write in files.items():
        write(export / name)
    return export


def _uncalibrated_head(source: Source, plan: Plan) -> Tensors:
    """Round a small model's head to nearest, and return the tensors that a run would store."""
    weight = source.read(source.arch.outer["head.weight"])
    weights_only = replace(plan, head=LayerFormat(plan.head.weight))
    tensors = quantize_head({"head.weight": weight}, None, source.arch, weights_only)
    for name in planned_head(weight.shape, plan).keys() - tensors.keys():
        tensors[name] = torch.full((1,), _CALIBRATED_SCALE)
    return tensors


def _load_and_run(loader: str, export: Path) -> None:
    """Load an export with the transformers class named `loader` and run it, or raise an error."""
    model, info = getattr(transformers, loader).from_pretrained(export, output_loading_info=True)
    if info["missing_keys"]:  # transformers has initialized these at random.
        raise ValueError(f"it doesn't find {min(info['missing_keys'])}")
    _check_output_finite(model)


def _check_output_finite(model: Any) -> None:
    """Run a transformers model on a few tokens, and raise an error unless its output is finite."""
    output = model(input_ids=_TOKENS, use_cache=False)[0]
    if not output.isfinite().all():
        raise ValueError("its output is not finite")


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide warnings and progress bars, which the user would take to be about their own model."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
