"""`python -m tools.survey [MODEL_TYPE ...]`: a verdict on each causal architecture in transformers.

With no arguments it takes them all. It saves the verdicts for `tools.support_table`. A tiny random
model of each is smoothed and quantized, and is judged by transformers alone.
"""

import json
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from io import StringIO
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import distquant
from distquant.base.paths import statistics_file
from distquant.errors import first_line
from distquant.quant.statistics import FEW_TOKENS
from distquant.store.claim import open_model_of_run
from distquant.store.run import read_run
from distquant.writers.servers import EXPERTS_APART_IN_VLLM
from tools.tiny_models import VOCAB, tiny_model

VERDICTS = Path(__file__).with_name("survey.json")
RIGHT = "right"
WRONG = "wrong"
REFUSED = "refused"
UNBUILT = "not built"

_ROW_LENGTHS = (48, 48, 40, 33, 21)  # They are unequal, so that a micro-batch has padding.


class Wrong(Exception):
    """distquant took the model, and its result fails a check."""


def verdict(model_type: str) -> tuple[str, str]:
    """Return an architecture's verdict, with the share that is quantized or else the reason."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        try:
            model = tiny_model(model_type)
            model.save_pretrained(folder)
            model = load(type(model), folder)
        except Exception as error:  # Each architecture fails in its own way.
            return UNBUILT, first_line(error)
        try:
            share = _quantize_and_check(model, folder, Path(scratch, "run"))
        except distquant.UserError as error:
            return REFUSED, str(error).replace(str(folder), "It")
        except Exception as error:
            return WRONG, f"{type(error).__name__}: {first_line(error)}"
        return RIGHT, f"{share:.0%}"


def load(model_class: Any, folder: Path) -> Any:
    """Load a folder in transformers, which must find every tensor that it needs."""
    model, info = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    model.requires_grad_(False)
    not_found = {*info["missing_keys"], *info["mismatched_keys"]}
    if model.config.model_type in EXPERTS_APART_IN_VLLM:
        stacks = {name for name in not_found if ".experts." in name}
        for name in stacks:
            _fill_stack(model, name, load_file(folder / "model.safetensors"))
        not_found -= stacks
    if not_found:
        raise Wrong(f"transformers doesn't find {min(not_found)}")
    return model


def _fill_stack(model: Any, name: str, tensors: dict[str, Tensor]) -> None:
    """Fill one of a model's stacks of experts from an export's FP8 matrices, as vLLM would.

    transformers reads this family's experts only stacked, so it has left the stack random.
    """
    holder, _, parameter = name.rpartition(".")
    layers = ("gate_proj", "up_proj") if parameter == "gate_up_proj" else (parameter,)
    is_transposed = model.get_submodule(holder).is_transposed
    for number, matrix in enumerate(model.get_parameter(name)):
        parts = []
        for layer in layers:
            module = f"{holder}.{number}.{layer}"
            parts.append(tensors[f"{module}.weight"].float() * tensors[f"{module}.weight_scale"])
        fused = torch.cat(parts)
        matrix.copy_(fused.T if is_transposed else fused)


def whole_model_ranges(model: Any, rows: list[list[int]]) -> dict[str, Tensor]:
    """Return the largest magnitude in each channel of each module's input, by the module's name.

    The model runs on one row of tokens at a time, so there is no padding. The input of an expert's
    `down` is listed under `MODULE.NUMBER`.
    """
    ranges: dict[str, Tensor] = {}

    def record(name: str, inputs: Tensor) -> None:
        if not (inputs.is_floating_point() and inputs.dim() > 1 and inputs.numel()):
            return
        peak = inputs.abs().flatten(0, -2).amax(0).float()
        if name in ranges and ranges[name].shape == peak.shape:
            peak = torch.maximum(ranges[name], peak)
        ranges[name] = peak

    def before_call(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if tensors:
            record(name, tensors[0])
            for number, inner in enumerate(_inner_values_of_experts(module, tensors)):
                record(f"{name}.{number}", inner)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hook = module.register_forward_pre_hook(partial(before_call, name), with_kwargs=True)
            hooks.enter_context(hook)
        for row in rows:
            model(input_ids=torch.tensor([row]), use_cache=False)
    return ranges


def _inner_values_of_experts(module: Any, arguments: list[Tensor]) -> Iterator[Tensor]:
    """Yield the input of each expert's `down`, which no hook can see, if a module holds experts."""
    hidden = arguments[0]
    if type(module).__name__ == "Llama4TextExperts":
        gate_and_up = hidden.unflatten(0, (module.num_experts, -1)) @ module.gate_up_proj
        gate, up = gate_and_up.chunk(2, -1)
        yield from module.act_fn(gate) * up
    elif hasattr(module, "has_gate"):
        chosen = arguments[1]
        parameter = "gate_up_proj" if module.has_gate else "up_proj"
        activate = module._apply_gate if module.has_gate else module.act_fn
        for number, weight in enumerate(getattr(module, parameter)):
            routed_rows = hidden[(chosen == number).any(-1)]
            outputs = routed_rows @ (weight if module.is_transposed else weight.T)
            if module.has_bias:
                outputs = outputs + getattr(module, f"{parameter}_bias")[number]
            yield activate(outputs)


def check_ranges(model: Any, run: Path, rows: list[list[int]]) -> None:
    """Raise `Wrong` unless each site's range in a run is the one that hooks see in `model`."""
    arch = open_model_of_run(read_run(run), None).arch
    expected = whole_model_ranges(model, rows)
    for name in list(expected):  # Gemma 3's language model is opened without its wrapper.
        expected[name.replace("model.language_model.", "model.")] = expected[name]

    for index, layout in enumerate(arch.layouts):
        statistics = load_file(run / statistics_file(index))
        for site in layout.sites:
            module = layout.module_to_hook(site).partition(".*")[0]
            for number, key in enumerate(layout.site_keys(site)):
                name = f"{arch.family.blocks}.{index}.{module}"
                if site.per_expert:
                    name += f".{number}"
                    if statistics[f"{key}.tokens"] < FEW_TOKENS:
                        continue  # Such an expert is also run on tokens that weren't routed to it.
                peak = torch.maximum(statistics[f"{key}.absmax"], statistics[f"{key}.first_absmax"])
                if _relative_error(peak, expected[name]) > 1e-3:
                    raise Wrong(f"the range at {name} is not the whole model's")


def _quantize_and_check(model: Any, folder: Path, run: Path) -> float:
    """Smooth and quantize the model in `folder`, and return the quantized share of its blocks.

    Raise `Wrong` if the statistics or either export disagree with transformers' own `model`.
    """
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCAB)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(5, 300, (n,), generator=generator).tolist() for n in _ROW_LENGTHS]
    (float_export,) = distquant.quantize(
        folder,
        out=run,
        recipe="float",
        data=rows,
        samples=len(rows),
        seq_len=max(_ROW_LENGTHS),
        smooth="all",
        alpha=0.5,
    ).exports
    check_ranges(model, run, rows)

    tokens = torch.randint(5, 300, (1, 40), generator=generator)
    error = _median_logit_error(float_export, model, tokens)
    if not error < 1e-4:
        raise Wrong(f"smoothing alone moves the logits by {error:.2g}")

    (fp8_export,) = distquant.export(run, to="hf:fp8-dynamic").exports
    error = _median_logit_error(fp8_export, model, tokens)
    if not 1e-5 < error < 0.5:
        raise Wrong(f"`fp8-dynamic` moves the logits by {error:.2g}")

    share = _quantized_share(model, run, fp8_export)
    if share < 0.5:
        raise Wrong(f"only {share:.0%} of the blocks' weights are quantized")
    return share


def _median_logit_error(export: Path, model: Any, tokens: Tensor) -> float:
    """Return the relative error of an export's logits, against `model`, at the median token.

    The median is used since rounding can tip a router for a few tokens.
    """
    expected = model(input_ids=tokens, use_cache=False).logits[0]
    actual = load(type(model), export)(input_ids=tokens, use_cache=False).logits[0]
    errors = sorted(map(_relative_error, actual, expected))
    return errors[len(errors) // 2]


def _quantized_share(model: Any, run: Path, export: Path) -> float:
    """Return the FP8 values in an export's file, as a share of the weights in a model's blocks."""
    source = open_model_of_run(read_run(run), None)
    blocks = source.arch.family.blocks
    if source.has_vision:
        blocks = blocks.replace("model.", "model.language_model.")
    total = sum(parameter.numel() for parameter in model.get_submodule(blocks).parameters())
    stored = load_file(export / "model.safetensors").values()
    return sum(tensor.numel() for tensor in stored if tensor.dtype == torch.float8_e4m3fn) / total


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def _start_worker() -> None:
    """Limit a process of the pool to one thread, and silence it."""
    torch.set_num_threads(1)
    sys.stderr = StringIO()  # This takes our progress bars, and those of compressed-tensors.
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.utils.logging.disable_progress_bar()


def _save(verdicts: dict[str, tuple[str, str]]) -> None:
    """Write the verdicts as JSON, with one on each line so that a diff shows what has changed."""
    lines = [f"  {json.dumps(name)}: {json.dumps(result)}" for name, result in verdicts.items()]
    body = ",\n".join(lines)
    version = transformers.__version__
    VERDICTS.write_text(f'{{"transformers": "{version}", "verdicts": {{\n{body}\n}}}}\n')


def _update(verdicts: dict[str, tuple[str, str]]) -> None:
    """Replace some of the saved verdicts, unless those are for another release of transformers."""
    survey = json.loads(VERDICTS.read_text())
    if survey["transformers"] != transformers.__version__:
        return
    saved = survey["verdicts"]
    _save({name: verdicts.get(name, old_verdict) for name, old_verdict in saved.items()})


def main(model_types: list[str]) -> int:
    """Print a verdict on each model type, or on all, and return 1 if any of them is wrong."""
    names = model_types or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    verdicts = {}
    with get_context("fork").Pool(initializer=_start_worker) as pool:
        for name, (outcome, detail) in zip(names, pool.imap(verdict, names), strict=True):
            verdicts[name] = (outcome, detail)
            print(f"{name}: {outcome} ({detail})", flush=True)

    counts = Counter(outcome for outcome, _ in verdicts.values())
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    if model_types:
        _update(verdicts)
    else:
        _save(verdicts)
    return 1 if WRONG in counts else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
