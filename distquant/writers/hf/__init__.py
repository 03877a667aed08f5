"""The `hf` target: a Hugging Face folder with compressed-tensors labels.

transformers, vLLM and SGLang load it. For FP8 and INT8 it also holds `hf_quant_config.json`, which
TensorRT-LLM prefers to those labels.
"""

from functools import partial
from pathlib import Path

from distquant.base.files import write_json
from distquant.config import LayoutOptions
from distquant.model.source import Source
from distquant.quant.formats import LayerFormat
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers import BlockReader, CodeReader, Files, Writer
from distquant.writers.common import check_scheme
from distquant.writers.consumers import assess_support, refuse_if_all_fail
from distquant.writers.hf.folder import check_loadable, folder_files
from distquant.writers.hf.gpt_oss import has_mxfp4_stacks, with_only_experts
from distquant.writers.hf.labels import quantization_config, tensorrt_labels
from distquant.writers.hf.reader import contents, open_folder
from distquant.writers.hf.schemes import SCHEMES
from distquant.writers.hf.servers import SERVERS
from distquant.writers.hf.tensors import COMPRESSED_TENSORS


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    """Add any zero points, and refuse a plan that no loader would take.

    A gpt-oss in MXFP4 keeps all but its experts in float.
    """
    if layout.asymmetric:
        plan = plan.with_formats(LayerFormat.with_zero_points)
    check_scheme("hf", plan, SCHEMES)
    if has_mxfp4_stacks(plan, source.arch):
        plan = with_only_experts(plan, source.arch)
    else:
        check_loadable("hf", plan, source.arch)
    check_some_server_runs(plan, source)
    return plan


def check_some_server_runs(plan: Plan, source: Source) -> None:
    """Refuse a quantized head, or a scheme that is only for servers, unless some server runs it.

    transformers would decode such a folder to floats, and so gain nothing from it.
    """
    has_scheme_for_servers = any(SCHEMES[layer.scheme].needs_server for layer in plan.formats)
    if not has_scheme_for_servers and plan.head.weight is None:
        return

    servers = [server for server in SERVERS if server != "transformers"]
    refuse_if_all_fail(servers, "hf", plan, source, opening="No server would run")


def files(result: Result, layout: LayoutOptions) -> Files:
    """List the export's files."""
    export_files = folder_files(result, COMPRESSED_TENSORS, quantization_config(result))
    labels = tensorrt_labels(result)
    if labels:
        export_files["hf_quant_config.json"] = partial(write_json, content=labels)
    return export_files


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    """Return each server's command for the export in `folder`, or the reason why it has none."""
    return assess_support("hf", result.plan, result.source).lines(folder)


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    """Open the export in `folder`, to read its blocks as floats."""
    return open_folder(COMPRESSED_TENSORS, folder, shapes).floats


def read_codes(folder: Path, shapes: Result) -> CodeReader:
    """Open the export in `folder`, to read its blocks as codes and scales."""
    return open_folder(COMPRESSED_TENSORS, folder, shapes).codes


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    read_codes=read_codes,
    layout_options=("asymmetric",),
    takes_any_model=True,
    takes_head_recipe=True,
    takes_signed_scales=True,
    servers=SERVERS,
)
