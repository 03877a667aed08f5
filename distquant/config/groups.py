"""The groups of options that several commands share."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeVar

from distquant.config.options import choice, integer, local_path, option, switch
from distquant.config.plugins import parse_plugin
from distquant.config.values import (
    DataSource,
    OwnText,
    data_option,
    parse_alpha,
    parse_bits,
    parse_layers,
    parse_own_texts,
    parse_positive,
    parse_seconds,
    parse_share,
    parse_size,
    parse_tasks,
    ray_address,
)
from distquant.quant.formats import GROUP_SIZE
from distquant.quant.numbers import ROUNDING_METHODS
from distquant.quant.plan import RECIPES, Smoothing

GroupT = TypeVar("GroupT")

CACHE_DIR_HELP = "keep downloads from the hub in this folder"
_BITS_HELP = "for mediapipe and mediapipe-bins, store {} in this many bits"
_MILLION = 1_000_000


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The options that choose the calibration text, and say how it becomes tokens."""

    data: str | tuple[DataSource, ...] = data_option("cnn_dailymail", "calibrate")
    split: str | None = option(None, str, "NAME", "read this split of a hub data set or a folder")
    data_config: str | None = option(None, str, "NAME", "read this configuration of a hub data set")
    column: str | None = option(
        None, str, "NAME", "take the text, the chats or the token ids from this column"
    )
    samples: int = option(512, integer(1, _MILLION), "N", "calibrate on N rows that are not blank")
    seq_len: int = option(512, integer(2, _MILLION), "N", "cut each sample at N tokens")
    pack: bool = switch("join short rows to fill each sample, as scoring always does")
    batch_size: int | None = option(
        None,
        integer(1, _MILLION),
        "N",
        "put N samples in each micro-batch (default: chosen from the model's size)",
    )
    seed: int | None = option(
        None, integer(0, 2**32 - 1), "N", "shuffle the rows with this seed (default: no shuffle)"
    )
    cache_dir: str | None = option(None, local_path, "DIR", CACHE_DIR_HELP)


CALIBRATION_OPTIONS = frozenset({"act_scales", *(spec.name for spec in fields(DataOptions))})


@dataclass(frozen=True, kw_only=True)
class EvalText(DataOptions):
    """The options that choose the text to score a model on."""

    data: str | tuple[DataSource, ...] = data_option("wikitext", "score")
    samples: int = option(64, integer(1, _MILLION), "N", "score N windows of the text")
    seq_len: int = option(512, integer(2, _MILLION), "N", "put N tokens in each window")
    all_tokens: bool = switch("score all of a chat's tokens, and not only the assistant's replies")


@dataclass(frozen=True, kw_only=True)
class EvalOptions(EvalText):
    """The options that choose all the texts and tasks to score a model on."""

    data: str | tuple[DataSource, ...] | None = data_option(  # type: ignore[assignment]
        None, "score", " (default: wikitext, unless --text or --tasks is given)"
    )
    text: tuple[OwnText, ...] = option(
        (),
        parse_own_texts,
        "NAME|PATH[,max_kl=X]",
        "score on this text too, with a row and any limits, samples or seq_len of its own; repeat "
        "for several",
        repeated=True,
        parses_structure=True,
    )
    tasks: tuple[str, ...] = option(
        (),
        parse_tasks,
        "NAME|FILE",
        "give both models' accuracy on these tasks of lm-evaluation-harness, or of your own",
        repeated=True,
        several=True,
        parses_structure=True,
    )
    task_samples: int | None = option(
        None, integer(1, _MILLION), "N", "ask only the first N questions of each task"
    )
    shots: int | None = option(
        None, integer(0, 1000), "N", "put N examples before each question (default: the task's)"
    )

    def named_texts(self) -> list[EvalText]:
        """Return the options of the text of --data, if that is given, and then of each --text."""
        shared = group(self, EvalText)
        texts = [shared] if self.data else []
        for text in self.text:
            own = {key: value for key, value in vars(text).items() if key in vars(shared) and value}
            texts.append(replace(shared, **own))
        return texts


@dataclass(frozen=True, kw_only=True)
class GateOptions:
    """The limits that a model's scores are held to."""

    max_kl: float | None = option(
        None,
        parse_positive,
        "X",
        "exit with status 3 if the KL divergence from the float model is over X",
    )
    max_p99_kl: float | None = option(
        None,
        parse_positive,
        "X",
        "exit with status 3 if the tokens' 99th percentile of KL is over X",
    )
    min_recovery: float | None = option(
        None,
        parse_share,
        "X",
        "exit with status 3 if a task's accuracy is under X times the float model's, such as 0.99",
    )


@dataclass(frozen=True, kw_only=True)
class PluginOptions:
    """The option that loads a user's own code."""

    plugin: tuple[str, ...] = option(
        (),
        parse_plugin,
        "MODULE|FILE",
        "first run this Python code, which may register recipes, rounding methods or model "
        "families; repeat for several",
        repeated=True,
    )


@dataclass(frozen=True, kw_only=True)
class NumberOptions:
    """The options that choose each layer's number format, and how values are rounded to it."""

    recipe: str | None = choice(
        None,
        RECIPES,
        "quantize to this recipe's number formats (default: the target's own recipe)",
    )
    smooth: Smoothing | None = choice(
        None,
        ("all", "norms", "none"),
        "apply SmoothQuant to all layers' inputs, only to those that follow a norm, or to none "
        "(default: the recipe's choice)",
    )
    alpha: float | Literal["auto"] = option(
        "auto",
        parse_alpha,
        "auto|A",
        "smooth with this strength, from 0 to 1; auto chooses one for each smoothed input",
    )
    rounding: str | None = choice(
        None,
        ROUNDING_METHODS,
        "round the weights by this method; gptq takes a forward pass of its own, and best takes a "
        "backward pass too (default: best for 4 bits or fewer, and otherwise nearest)",
    )
    scales: str = choice(
        "auto",
        ("auto", "positive", "max"),
        "choose how groups of 6 bits or fewer get their scales: auto searches for them, positive "
        "searches among positive ones only, and max takes them from the largest weight",
    )
    layers: tuple[str, ...] = option(
        (),
        parse_layers,
        "PATTERN=RECIPE",
        "give another recipe to the layers that match, as in self_attn=fp8; repeat for several, "
        "or give none to clear them",
        repeated=True,
        parses_structure=True,
    )
    promote_to: str | None = choice(
        None,
        RECIPES,
        "give this wider recipe to the layers that gain most, as far as --max-size allows",
    )
    max_size: int | None = option(
        None,
        parse_size,
        "SIZE",
        "keep the export within this size, such as 4.5GB; gguf then chooses each tensor's type, "
        "and other targets need --promote-to or --trial best",
    )
    keep_float: tuple[str, ...] = option(
        (),
        str,
        "PATTERN|auto:N",
        "leave in float the layers that match, or the N fused groups of layers that cause most KL "
        "divergence; repeat for several, or give none to clear them",
        repeated=True,
    )
    group_size: int = option(
        GROUP_SIZE, integer(16, 4096), "N", "let N weights share each scale in w2 to w6"
    )
    head: str | None = choice(
        None,
        RECIPES,
        "for hf, quantize the head to this recipe, which unties it (default: float)",
    )
    kv_cache: str = choice(
        "none", ("fp8", "int8", "none"), "add calibrated scales for a KV cache of this type"
    )


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """The options that say where the work runs. None of them changes a result."""

    workers: int | None = option(
        None,
        integer(1, 4096),
        "N",
        "divide the work among N workers (default: one for each GPU, or one if there is no GPU)",
    )
    device: str = choice("auto", ("auto", "cpu", "cuda"), "compute on this kind of device")
    ray: str | None = option(
        None, ray_address, "ADDRESS", "use this Ray cluster instead of starting a private one"
    )
    gpus_per_worker: int = option(
        1, integer(1, 64), "N", "give each worker N GPUs, if one GPU can't hold a block"
    )
    span: int | None = option(
        None,
        integer(1, 1000),
        "N",
        "let a worker hold N consecutive blocks at once (default: chosen from its memory)",
    )
    resource_timeout: int = option(
        600, integer(1, _MILLION), "SECONDS", "wait this long for the cluster to provide workers"
    )
    checkpoint_every: float | None = option(
        None,
        parse_seconds,
        "SECONDS",
        "save a snapshot to resume from this often (default: chosen from the snapshot's size, and "
        "at least 30)",
    )


@dataclass(frozen=True, kw_only=True)
class LayoutOptions:
    """The options that only one or two targets take, which shape those targets' files."""

    tp: int = option(
        1, integer(1, 1024), "N", "for tensorrt-llm, split the model over N tensor-parallel ranks"
    )
    pp: int = option(
        1, integer(1, 1024), "N", "for tensorrt-llm, split the model into N pipeline stages"
    )
    pth: bool = switch("for npz, also write the whole-model .pth file that AMD's runtime loads")
    shards: int = option(1, integer(1, 100), "N", "for meta, write N model-parallel shards")
    meta_layout: str = choice(
        "auto",
        ("auto", "llama2", "llama3"),
        "for meta, lay the shards out for this one of Meta's code bases",
    )
    chunk_size: int = option(5, integer(1, 1024), "N", "for meta-chunks, put N layers in each file")
    context_length: int | None = option(
        None, integer(16, _MILLION), "N", "for mediapipe, size the KV cache for N tokens"
    )
    attention_bits: int | None = option(
        None, parse_bits, "4|8", _BITS_HELP.format("the attention weights")
    )
    feed_forward_bits: int | None = option(
        None, parse_bits, "4|8", _BITS_HELP.format("the feed-forward weights")
    )
    embedding_bits: int | None = option(
        None, parse_bits, "4|8", _BITS_HELP.format("the embedding and the head")
    )
    backend: str = choice(
        "cpu", ("cpu", "gpu"), "for mediapipe-bins, pack the weights for this kind of device"
    )
    asymmetric: bool = switch(
        "for hf and mediapipe-bins, round integer weights with zero points, where the inputs are "
        "not quantized"
    )


def group(config: Any, kind: type[GroupT]) -> GroupT:
    """Copy the options of the class `kind` out of a command's config, as an instance of `kind`."""
    values = {spec.name: getattr(config, spec.name) for spec in fields(kind)}  # type: ignore[arg-type]
    return kind(**values)
