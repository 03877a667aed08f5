"""`python -m tools.survey [MODEL_TYPE ...]`: a verdict on each causal architecture in transformers.

With no arguments it takes them all, and saves the verdicts for `tools.support_table`. A tiny random
model of each is smoothed and quantized, and is judged by transformers alone.
"""

import json
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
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
from distquant.store.claim import source_of
from distquant.store.run import read_run
from tools.tiny_models import VOCAB, tiny_model

VERDICTS = Path(__file__).with_name("survey.json")
RIGHT, WRONG, REFUSED, UNBUILT = "right", "wrong", "refused", "not built"


class Wrong(Exception):
    """distquant took the model, and its result fails a check."""


def verdict(model_type: str) -> tuple[str, str]:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        try:
            model = tiny_model(model_type)
            model.save_pretrained(folder)
            model = load(type(model), folder)
        except Exception as error:  # each architecture fails in its own way
            return UNBUILT, first_line(error)
        try:
            return RIGHT, _judge(model, folder, Path(scratch, "run"))
        except distquant.UserError as error:
            return REFUSED, str(error).replace(str(folder), "It")
        except Exception as error:
            return WRONG, f"{type(error).__name__}: {first_line(error)}"


def load(kind: Any, folder: Path) -> Any:
    """In transformers, which must find every tensor that it needs."""
    model, info = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if faults := [*info["missing_keys"], *info["mismatched_keys"]]:
        raise Wrong(f"transformers doesn't find {min(faults)}")
    return model.requires_grad_(False)


def whole_model_ranges(model: Any, rows: list[list[int]]) -> dict[str, Tensor]:
    """Each module's largest input in each channel, with one row at a time and so no padding."""
    ranges: dict[str, Tensor] = {}

    def note(name: str, inputs: Tensor) -> None:
        if inputs.is_floating_point() and inputs.dim() > 1 and inputs.numel():
            peak = inputs.abs().flatten(0, -2).amax(0).float()
            known = ranges.get(name, peak)
            ranges[name] = torch.maximum(known, peak) if known.shape == peak.shape else peak

    def hook(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        for own, inputs in _expert_inputs(module, given) if given else ():
            note(name + own, inputs)

    hooks = [
        module.register_forward_pre_hook(partial(hook, name), with_kwargs=True)
        for name, module in model.named_modules()
    ]
    for row in rows:
        model(input_ids=torch.tensor([row]), use_cache=False)
    for each in hooks:
        each.remove()
    return ranges


def _expert_inputs(module: Any, given: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """A module's input; and for experts, each one's inner values, which no hook can see."""
    yield "", given[0]
    if type(module).__name__ == "Llama4TextExperts":
        both = given[0].unflatten(0, (module.num_experts, -1)) @ module.gate_up_proj
        gate, up = both.chunk(2, -1)
        yield from ((f".{n}", inner) for n, inner in enumerate(module.act_fn(gate) * up))
    if hasattr(module, "has_gate"):
        name = "gate_up_proj" if module.has_gate else "up_proj"
        for number, weight in enumerate(getattr(module, name)):
            inner = (
                given[0][(given[1] == number).any(-1)] @ (weight.T, weight)[module.is_transposed]
            )
            inner = inner + getattr(module, f"{name}_bias")[number] if module.has_bias else inner
            yield f".{number}", (module._apply_gate if module.has_gate else module.act_fn)(inner)


def check_ranges(model: Any, run: Path, rows: list[list[int]]) -> nn.Module:
    """Returns the model's blocks."""
    source, theirs = source_of(read_run(run), None), whole_model_ranges(model, rows)
    arch, blocks = source.arch, source.arch.family.blocks
    theirs |= {name.replace("model.language_model.", "model."): t for name, t in theirs.items()}
    for index, layout in enumerate(arch.layouts):
        ours = load_file(run / statistics_file(index))
        for site in layout.sites:
            module = layout.watched_at(site).partition(".*")[0]
            for number, key in enumerate(layout.site_keys(site)):
                peak = torch.maximum(ours[f"{key}.absmax"], ours[f"{key}.first_absmax"])
                name = f"{blocks}.{index}.{module}" + f".{number}" * site.per_expert
                idle = site.per_expert and ours[f"{key}.tokens"] < 32  # these are topped up
                if not idle and _error(peak, theirs[name]) > 1e-3:
                    raise Wrong(f"the range at {name} is not the whole model's")
    return model.get_submodule(
        blocks.replace("model.", "model.language_model.") if source.has_vision else blocks
    )


def _judge(model: Any, folder: Path, run: Path) -> str:
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCAB)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(5, 300, (n,), generator=generator).tolist() for n in (48, 48, 40, 33, 21)]
    job: dict[str, Any] = {
        "data": rows,
        "samples": len(rows),
        "seq_len": 48,
        "smooth": "all",
        "alpha": 0.5,
    }
    (floats,) = distquant.quantize(folder, out=run, recipe="float", **job).exports
    blocks = check_ranges(model, run, rows)
    tokens = torch.randint(5, 300, (1, 40), generator=generator)
    exact = model(input_ids=tokens, use_cache=False).logits

    def error(export: Path) -> float:
        """By the median token, since rounding can tip a router for a few."""
        logits = load(type(model), export)(input_ids=tokens, use_cache=False).logits
        return sorted(map(_error, logits[0], exact[0]))[tokens.shape[1] // 2]

    if not (moved := error(floats)) < 1e-4:
        raise Wrong(f"smoothing alone moves the logits by {moved:.2g}")
    (quantized,) = distquant.export(run, to="hf:fp8-dynamic").exports
    if not 1e-5 < (moved := error(quantized)) < 0.5:
        raise Wrong(f"`fp8-dynamic` moves the logits by {moved:.2g}")
    if (share := _quantized_share(blocks, quantized)) < 0.5:
        raise Wrong(f"only {share:.0%} of the blocks' weights are quantized")
    return f"{share:.0%}"


def _quantized_share(blocks: nn.Module, export: Path) -> float:
    """Counted in the export's file."""
    total = sum(parameter.numel() for parameter in blocks.parameters())
    stored = load_file(export / "model.safetensors").values()
    return sum(t.numel() for t in stored if t.dtype == torch.float8_e4m3fn) / total


def _error(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm())


def _quiet() -> None:
    torch.set_num_threads(1)
    sys.stderr = StringIO()  # progress, ours and compressed-tensors'
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.utils.logging.disable_progress_bar()


def main(model_types: list[str]) -> int:
    names, verdicts = model_types or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), {}
    with get_context("fork").Pool(initializer=_quiet) as pool:
        for name, found in zip(names, pool.imap(verdict, names), strict=True):
            verdicts[name] = found
            print(f"{name}: {found[0]} ({found[1]})", flush=True)
    counts = Counter(kind for kind, _ in verdicts.values())
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    if not model_types:
        lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in verdicts.items())
        version = transformers.__version__
        VERDICTS.write_text(f'{{"transformers": "{version}", "verdicts": {{\n{lines}\n}}}}\n')
    return int(WRONG in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
