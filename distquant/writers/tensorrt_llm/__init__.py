"""TensorRT-LLM's engine-build checkpoint: `config.json` and one safetensors file for each rank."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import yaml

from distquant.base.files import write_json
from distquant.config import LayoutOptions
from distquant.model.source import Source
from distquant.quant.formats import FP8, W4, W8
from distquant.quant.plan import FLOAT_PLAN, Plan
from distquant.store.result import Result
from distquant.writers import Files, Writer
from distquant.writers.common import language_model_only
from distquant.writers.hf.config import model_config as hf_config
from distquant.writers.listing import Entry, list_tensor_files
from distquant.writers.side_files import copied_companions
from distquant.writers.tensorrt_llm.float_layers import in_every_stage, spares_any
from distquant.writers.tensorrt_llm.model_config import (
    attention_windows,
    max_positions,
    model_config,
)
from distquant.writers.tensorrt_llm.names import algorithm, rank_file
from distquant.writers.tensorrt_llm.ranks import rank_tensors
from distquant.writers.tensorrt_llm.reader import read_back
from distquant.writers.tensorrt_llm.stored import as_computed, as_stored
from distquant.writers.tensorrt_llm.support import check_support

_TOKENIZER = "tokenizer"
_SERVE_OPTIONS = "serve.yaml"
_USE_16_BITS = "run again with --dtype float16."


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    check_support(plan, source, layout)
    return replace(
        in_every_stage(plan, source.arch, layout.pp),
        explicit_smoothers=algorithm(plan).smoother is not None,
        rounded_by_target=algorithm(plan).rounds,
        shared_kv_scale=plan.kv_cache is not None,
    )


def files(result: Result, layout: LayoutOptions) -> Files:
    source = result.source
    config = model_config(source, result.plan, layout)
    written: Files = {"config.json": partial(write_json, content=config)}
    for stage in range(layout.pp):
        for part in range(layout.tp):
            tensors = partial(rank_tensors, layout=layout, stage=stage, part=part)
            write = partial(result.write_safetensors, tensors=tensors)
            written[rank_file(layout, stage, part)] = write
    if windows := attention_windows(source):
        options = yaml.safe_dump({"kv_cache_config": {"max_attention_window": windows}})
        written[_SERVE_OPTIONS] = partial(Path.write_text, data=options)
    # The tokenizer has a folder of its own, since transformers reads `config.json` to load it.
    float_config = hf_config(Result(source, FLOAT_PLAN))
    written[f"{_TOKENIZER}/config.json"] = partial(write_json, content=float_config)
    return written | copied_companions(source, f"{_TOKENIZER}/")


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    source, plan = result.source, result.plan
    if source.dtype_name == "float32" and plan.attention.scheme in (W8, W4):
        return [f"TensorRT-LLM can't build `{plan.recipe}` in float32: {_USE_16_BITS}"]
    engine = f"{folder.name.lstrip('-')}-engine"  # or it would pass for a flag
    build = ["trtllm-build", "--checkpoint_dir", str(folder), "--output_dir", engine]
    build += ["--max_seq_len", str(max_positions(source))]
    if plan.attention.scheme == FP8 and getattr(source.config, "mlp_bias", False):
        build += ["--use_fused_mlp", "disable"]  # fusing FP8 layers loses their biases
    if plan.attention.scheme == FP8 and spares_any(plan, source.arch, "o"):
        build += ["--use_fp8_context_fmha", "disable"]  # that kernel must feed an FP8 layer
    serve = ["trtllm-serve", engine, "--backend", "tensorrt"]
    serve += ["--tokenizer", str(folder / _TOKENIZER)]
    serve += ["--tp_size", str(layout.tp), "--pp_size", str(layout.pp)]
    if attention_windows(source):
        serve += ["--extra_llm_api_options", str(folder / _SERVE_OPTIONS)]
    lines = [
        f"Build: {shlex.join(build)}",
        f"Serve: {shlex.join(serve)}",
        "For TensorRT-LLM 1.0 to 1.2. From 1.3 on there is no trtllm-build: export to modelopt, "
        "which says whether its PyTorch backend takes this model.",
    ]
    if attention_windows(source):
        lines.append(f"An engine has no sliding window of its own: {_SERVE_OPTIONS} sets it.")
    if plan.float_layers and layout.pp > 1:
        lines.append(
            "Stages share one list of float layers, so each spares the same places: "
            f"{len(plan.float_layers)} layers in all."
        )
    if source.dtype_name == "float32" and plan.attention.weight:
        lines.append(f"Its quantized kernels want 16 bits: {_USE_16_BITS}")
    return lines + language_model_only(source)


def contents(folder: Path) -> Iterable[Entry]:
    return list_tensor_files(folder.glob("rank*.safetensors"))


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    layout_options=("tp", "pp"),
    tolerance=2**-8,  # int8-static and w4 keep a smoother's reciprocal in the model's type.
    as_stored=as_stored,
    as_computed=as_computed,
)
