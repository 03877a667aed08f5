"""The groups of options that several commands share."""

from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from distquant.config.options import choice, integer, local_path, option, switch
from distquant.config.plugins import parse_plugin
from distquant.config.values import (
    DataSource,
    data_option,
    parse_alpha,
    parse_bits,
    parse_layers,
    parse_seconds,
    parse_size,
    ray_address,
)
from distquant.quant.formats import GROUP_SIZE
from distquant.quant.numbers import ROUNDING_METHODS
from distquant.quant.plan import RECIPES, Smoothing

GroupT = TypeVar("GroupT")

_BITS_HELP = "mediapipe and mediapipe-bins: bits of"
_MILLION = 1_000_000


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    data: str | tuple[DataSource, ...] = data_option("cnn_dailymail")
    split: str | None = option(None, str, "NAME", "split of a hub data set or a folder")
    data_config: str | None = option(None, str, "NAME", "configuration of a hub data set")
    column: str | None = option(None, str, "NAME", "column of the text, the chats or the token ids")
    samples: int = option(512, integer(1, _MILLION), "N", "non-blank rows to calibrate on")
    seq_len: int = option(512, integer(2, _MILLION), "N", "tokens in a sample, at most")
    pack: bool = switch("fill each sample with as many rows as it takes; scoring always does")
    batch_size: int | None = option(
        None, integer(1, _MILLION), "N", "samples in a micro-batch (default: from the model)"
    )
    seed: int | None = option(None, integer(0, 2**32 - 1), "N", "shuffle the rows first")
    cache_dir: str | None = option(None, local_path, "DIR", "where hub downloads go")


CALIBRATION_OPTIONS = frozenset({"act_scales", *(spec.name for spec in fields(DataOptions))})


@dataclass(frozen=True, kw_only=True)
class PluginOptions:
    plugin: tuple[str, ...] = option(
        (),
        parse_plugin,
        "MODULE|FILE",
        "repeatable: Python code that registers recipes, rounding methods or families",
        repeated=True,
    )


@dataclass(frozen=True, kw_only=True)
class NumberOptions:
    recipe: str | None = choice(None, RECIPES, "number formats (default: the target's own)")
    smooth: Smoothing | None = choice(
        None, ("all", "norms", "none"), "sites that SmoothQuant treats (default: the recipe's)"
    )
    alpha: float | Literal["auto"] = option(
        "auto", parse_alpha, "auto|A", "smoothing strength; auto chooses it for each site"
    )
    rounding: str | None = choice(
        None,
        ROUNDING_METHODS,
        "gptq needs a pass of its own, and best a backward one (default: the recipe's)",
    )
    scales: str = choice(
        "auto",
        ("auto", "positive", "max"),
        "4-bit groups' scales: searched; searched and never negative; or from the largest weight",
    )
    layers: tuple[str, ...] = option(
        (),
        parse_layers,
        "PATTERN=RECIPE",
        "repeatable: give some layers another recipe, or none",
        repeated=True,
        whole=True,
    )
    promote_to: str | None = choice(
        None, RECIPES, "for the layers that gain most, within --max-size"
    )
    max_size: int | None = option(
        None,
        parse_size,
        "SIZE",
        "of the export, such as 4.5GB: for --promote-to, or for --trial best",
    )
    keep_float: tuple[str, ...] = option(
        (),
        str,
        "PATTERN|auto:N",
        "repeatable: layers to spare, the N most harmed, or none",
        repeated=True,
    )
    group_size: int = option(
        GROUP_SIZE, integer(16, 4096), "N", "w4, w3, w2: weights that share a scale"
    )
    kv_cache: str = choice("none", ("fp8", "int8", "none"), "add calibrated K and V scales")


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    workers: int | None = option(
        None, integer(1, 4096), "N", "default: one per GPU, or one without GPUs"
    )
    device: str = choice("auto", ("auto", "cpu", "cuda"), "what the workers compute on")
    ray: str | None = option(
        None, ray_address, "ADDRESS", "use this Ray cluster, not a private one"
    )
    gpus_per_worker: int = option(1, integer(1, 64), "N", "for a block that one GPU can't hold")
    span: int | None = option(
        None, integer(1, 1000), "N", "blocks that a worker takes at once (default: from its memory)"
    )
    resource_timeout: int = option(600, integer(1, _MILLION), "SECONDS", "to wait for workers")
    checkpoint_every: float | None = option(
        None, parse_seconds, "SECONDS", "between snapshots (default: from their size, 30 at least)"
    )


@dataclass(frozen=True, kw_only=True)
class LayoutOptions:
    tp: int = option(1, integer(1, 1024), "N", "tensorrt-llm: tensor-parallel ranks")
    pp: int = option(1, integer(1, 1024), "N", "tensorrt-llm: pipeline stages")
    pth: bool = switch("npz: also write the whole-model .pth that AMD's runtime loads")
    shards: int = option(1, integer(1, 100), "N", "meta: model-parallel shards")
    meta_layout: str = choice(
        "auto", ("auto", "llama2", "llama3"), "meta: which of Meta's code bases will load it"
    )
    chunk_size: int = option(5, integer(1, 1024), "N", "meta-chunks: layers in a file")
    context_length: int | None = option(
        None, integer(16, _MILLION), "N", "mediapipe: tokens in the KV cache"
    )
    attention_bits: int | None = option(None, parse_bits, "4|8", f"{_BITS_HELP} attention weights")
    feed_forward_bits: int | None = option(
        None, parse_bits, "4|8", f"{_BITS_HELP} feed-forward weights"
    )
    embedding_bits: int | None = option(
        None, parse_bits, "4|8", f"{_BITS_HELP} the embedding and head"
    )
    backend: str = choice("cpu", ("cpu", "gpu"), "mediapipe-bins: the device that will run it")
    asymmetric: bool = switch("mediapipe-bins: round with zero points")


SECTIONS = {
    DataOptions: "data",
    NumberOptions: "numbers",
    WorkerOptions: "workers",
    LayoutOptions: "layout",
}


@dataclass(frozen=True, kw_only=True)
class EvalText(DataOptions):
    data: str | tuple[DataSource, ...] = data_option("wikitext")
    samples: int = option(64, integer(1, _MILLION), "N", "windows to score")
    seq_len: int = option(512, integer(2, _MILLION), "N", "tokens in a window")


def group(config: Any, kind: type[GroupT]) -> GroupT:
    """One group of a command's options, on its own."""
    return kind(**{f.name: getattr(config, f.name) for f in fields(kind)})  # type: ignore[arg-type]
