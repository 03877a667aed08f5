"""TensorRT-LLM's engine-build checkpoint: `config.json` and one safetensors file for each rank.

A rank is one GPU. Its `stage` is its place in the pipeline (`--pp`), and its `tp_rank` is its place
among the GPUs that split that stage's layers (`--tp`).
"""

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
from distquant.writers.common import vision_dropped_notice
from distquant.writers.hf.config import model_config as hf_config
from distquant.writers.listing import Entry, list_tensor_files
from distquant.writers.side_files import side_file_writers
from distquant.writers.tensorrt_llm.float_layers import keeps_any_in_float, same_in_every_stage
from distquant.writers.tensorrt_llm.model_config import (
    attention_windows,
    max_positions,
    model_config,
)
from distquant.writers.tensorrt_llm.names import algorithm_for, rank_file
from distquant.writers.tensorrt_llm.ranks import rank_tensors
from distquant.writers.tensorrt_llm.reader import read_back
from distquant.writers.tensorrt_llm.stored import as_computed, as_stored
from distquant.writers.tensorrt_llm.support import check_support

_TOKENIZER = "tokenizer"
_SERVE_OPTIONS = "serve.yaml"
_USE_16_BITS = "run again with --dtype float16."


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    """Refuse what TensorRT-LLM can't build, and adapt the plan to its quantization algorithm."""
    check_support(plan, source, layout)
    algorithm = algorithm_for(plan)
    return replace(
        same_in_every_stage(plan, source.arch, layout.pp),
        explicit_smoothers=algorithm.smoother_name is not None,
        rounded_by_target=algorithm.loader_rounds,
        shared_kv_scale=plan.kv_cache is not None,
    )


def files(result: Result, layout: LayoutOptions) -> Files:
    """Return the export's files: the config, each rank's tensors and the tokenizer."""
    source = result.source
    config = model_config(source, result.plan, layout)
    file_writers: Files = {"config.json": partial(write_json, content=config)}

    for stage in range(layout.pp):
        for tp_rank in range(layout.tp):
            tensors = partial(rank_tensors, layout=layout, stage=stage, tp_rank=tp_rank)
            name = rank_file(layout, stage, tp_rank)
            file_writers[name] = partial(result.write_safetensors, tensors=tensors)

    windows = attention_windows(source)
    if windows:
        options = yaml.safe_dump({"kv_cache_config": {"max_attention_window": windows}})
        file_writers[_SERVE_OPTIONS] = partial(Path.write_text, data=options)

    # The tokenizer has a folder of its own, since transformers reads `config.json` to load it.
    float_config = hf_config(Result(source, FLOAT_PLAN))
    file_writers[f"{_TOKENIZER}/config.json"] = partial(write_json, content=float_config)
    return file_writers | side_file_writers(source, f"{_TOKENIZER}/")


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    """Return the commands that build and serve an engine, and notes on them for the user."""
    source = result.source
    plan = result.plan
    if source.dtype_name == "float32" and plan.attention.scheme in (W8, W4):
        return [f"TensorRT-LLM can't build `{plan.recipe}` in float32: {_USE_16_BITS}"]

    engine = f"{folder.name.lstrip('-')}-engine"  # A leading dash would make it a flag.
    lines = [
        f"Build: {shlex.join(_build_command(result, folder, engine))}",
        f"Serve: {shlex.join(_serve_command(source, layout, folder, engine))}",
        "These commands are for TensorRT-LLM 1.0 to 1.2. From 1.3 on there is no trtllm-build: "
        "export to modelopt, and the job will say whether TensorRT-LLM can load the result.",
    ]
    if attention_windows(source):
        lines.append(f"An engine has no sliding window of its own: {_SERVE_OPTIONS} sets it.")
    if plan.float_layers and layout.pp > 1:
        lines.append(
            "Pipeline stages share one list of float layers, so a layer that stays in float does "
            f"so in every stage: {len(plan.float_layers)} layers in all."
        )
    if source.dtype_name == "float32" and not plan.is_float:
        lines.append(f"TensorRT-LLM's quantized kernels want 16 bits: {_USE_16_BITS}")
    return lines + vision_dropped_notice(source)


def _build_command(result: Result, folder: Path, engine: str) -> list[str]:
    """Return the `trtllm-build` command that compiles the export in `folder` into `engine`."""
    source = result.source
    command = ["trtllm-build", "--checkpoint_dir", str(folder), "--output_dir", engine]
    command += ["--max_seq_len", str(max_positions(source))]
    if result.plan.attention.scheme == FP8:
        # Fusing FP8 layers loses their biases.
        if getattr(source.config, "mlp_bias", False):
            command += ["--use_fused_mlp", "disable"]
        # The FP8 attention kernel must feed an FP8 layer.
        if keeps_any_in_float(result.plan, source.arch, "o"):
            command += ["--use_fp8_context_fmha", "disable"]
    return command


def _serve_command(source: Source, layout: LayoutOptions, folder: Path, engine: str) -> list[str]:
    """Return the `trtllm-serve` command for an engine that was built from the export `folder`."""
    command = ["trtllm-serve", engine, "--backend", "tensorrt"]
    command += ["--tokenizer", str(folder / _TOKENIZER)]
    command += ["--tp_size", str(layout.tp), "--pp_size", str(layout.pp)]
    if attention_windows(source):
        command += ["--extra_llm_api_options", str(folder / _SERVE_OPTIONS)]
    return command


def contents(folder: Path) -> Iterable[Entry]:
    """List the tensors in every rank's file."""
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
