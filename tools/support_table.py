"""`python -m tools.support_table > docs/support.md`: family by recipe by target.

Whether a cell is possible comes from the target's `resolve`. How far it is proven comes from
`EVIDENCE`, so a family or recipe that no test there covers claims nothing.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from distquant.base.files import read_json, write_json
from distquant.config import TARGETS, LayoutOptions, NumberOptions
from distquant.errors import UserError
from distquant.model.families import FAMILIES
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.source import Source
from distquant.quant.formats import FP8_BLOCK, MXFP4
from distquant.quant.plan import RECIPES, Plan
from distquant.writers.consumers import verdict_of
from distquant.writers.request import plan_export
from tools.consumer_table import UNUSUAL, consumers_section, markdown, unusual_section
from tools.survey import REFUSED, RIGHT, UNBUILT, VERDICTS, WRONG
from tools.tiny_models import NAMED, named_model

_FALCON_RW = {"multi_query": False, "hidden_size": 2048, "num_attention_heads": 32}
_FALCON_RW |= {"num_hidden_layers": 24, "vocab_size": 50304}
_FALCON_40B = {"hidden_size": 8192, "num_attention_heads": 128, "num_kv_heads": 8}
# Families whose layouts fare differently. Any other is one row, of transformers' default sizes.
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "mistral": {"mistral": {}, "mistral, no window": {"sliding_window": None}},
    # mediapipe-bins takes only the published sizes.
    "gemma": {"gemma": {"num_hidden_layers": 28}},
    "gemma2": {"gemma2": {"num_hidden_layers": 26}},
    "opt": {"opt": {}, "opt-350m": {"do_layer_norm_before": False, "word_embed_proj_dim": 512}},
    "falcon": {
        "falcon-rw": _FALCON_RW | {"alibi": True, "bias": True, "parallel_attn": False},
        "falcon-7b": {},
        "falcon-40b": _FALCON_40B | {"new_decoder_architecture": True},
    },
}


@dataclass(frozen=True)
class Evidence:
    target: str
    rows: tuple[str, ...] | None  # None: the test takes every family in tests/support/models.py
    recipes: tuple[str, ...]
    test: str
    claim: str
    level: str | None = None  # if it falls short of the target's entry in PROOFS
    but: tuple[tuple[str, str], ...] = ()  # rows and recipes that it leaves out


# `run`: the real consumer runs the target's files in the tests. `matched`: they equal a reference.
PROOFS = dict.fromkeys(("hf", "modelopt", "ryzen-ai", "meta", "mediapipe"), "run")
PROOFS |= dict.fromkeys(("tensorrt-llm", "npz", "meta-chunks", "mediapipe-bins"), "matched")

_LLAMAS = ("llama", "mistral", "qwen2", "qwen3")
_GEMMAS = ("gemma", "gemma2", "gemma3_text")

_MODELOPTS = ("fp8", "fp8-block", "nvfp4", "nvfp4-weights")
# What tests/writers/test_hf_vllm.py gives to vLLM's ModelOpt loader.
VLLM_MODELOPT = dict.fromkeys(("llama", "mixtral"), _MODELOPTS)

EVIDENCE = (
    Evidence(
        "hf",
        None,
        ("fp8", "fp8-dynamic", "int8", "int8-static", "w8", "w4"),
        "test_transformers_computes_what_eval_simulates",
        "transformers loads the export, and its logits are close to those that `eval` simulates. "
        "It leaves the inputs of experts unrounded, and can't load their `int8` or `int8-static`",
        but=tuple(product(("mixtral", "qwen3_moe"), ("int8", "int8-static"))),
    ),
    Evidence(
        "hf",
        ("llama", "phi3"),
        ("nvfp4", "nvfp4-weights", "mxfp4", "mxfp4-weights"),
        "test_transformers_runs_fp4",
        "so it does for FP4, whose weights it decodes to bfloat16",
    ),
    Evidence(
        "hf",
        ("llama", "phi3"),
        ("fp8-block",),
        "test_transformers_runs_block_fp8",
        "and for block FP8",
    ),
    Evidence(
        "hf",
        None,
        ("float",),
        "test_smoothing_alone_keeps_the_logits",
        "transformers gives the original's logits from a float export",
    ),
    Evidence(
        "modelopt",
        tuple(VLLM_MODELOPT),
        _MODELOPTS,
        "test_vllms_modelopt_loader_gives_the_logits_of_the_hf_export",
        "vLLM's ModelOpt loader gives the logits of the matching `hf` export, with stand-in "
        "arithmetic where [that has one](#in-vllm)",
    ),
    Evidence(
        "modelopt",
        ("llama", "qwen3_moe"),
        (*_MODELOPTS, "w4"),
        "test_names_shapes_types_and_labels_equal_modelopts",
        "names, shapes, types and labels equal those of ModelOpt's own export, but for "
        "[experts in block FP8](targets/modelopt.md#where-it-differs-from-modelopt)",
        level="matched",
        but=(("qwen3_moe", "fp8-block"), ("qwen3_moe", "w4")),
    ),
    Evidence(
        "ryzen-ai",
        (*_LLAMAS, "phi3"),
        ("w4",),
        "test_onnxruntime_gives_the_logits_that_eval_simulates",
        "onnxruntime-genai 0.14's model builder, which is AMD's first step, makes ONNX of it, and "
        "onnxruntime gives the logits that `eval` simulates",
    ),
    Evidence(
        "tensorrt-llm",
        (*_LLAMAS, *_GEMMAS, "phi3", "mixtral", "bloom", "gpt2", "gptj", *VARIANTS["falcon"]),
        ("fp8",),
        "test_every_tensor_equals_modelopts",
        "`fp8` tensors equal NVIDIA ModelOpt's",
    ),
    Evidence(
        "tensorrt-llm",
        ("llama",),
        ("fp8-dynamic",),
        "test_every_tensor_equals_modelopts",
        "so do Llama's in `fp8-dynamic`",
    ),
    Evidence(
        "npz",
        None,
        ("int8-npu",),
        "test_unsmoothed_files_equal_torchs",
        "with `--smooth none`, the files equal those of torch's `quantize_dynamic`",
    ),
    Evidence(
        "meta",
        ("llama",),
        ("float",),
        "test_llama_models_gives_transformers_logits",
        "Meta's `llama-models` gives transformers' logits. FP8 loads there too, but runs only "
        "with a stand-in for its GPU kernels",
    ),
    Evidence(
        "meta-chunks",
        ("llama",),
        ("float",),
        "test_chunks_equal_the_single_shard",
        "the chunks equal the single shard that `llama-models` runs",
    ),
    Evidence(
        "mediapipe",
        ("llama", *_GEMMAS, "phi3"),
        ("int8", "w8", "w4"),
        "test_every_recipe_generates",
        "Google's LiteRT-LM generates text from the bundle",
    ),
    Evidence(
        "mediapipe",
        ("llama",),
        ("float",),
        "test_a_float_real_model_says_what_transformers_says",
        "in `float`, its text equals transformers'",
    ),
    Evidence(
        "mediapipe",
        (*_GEMMAS, "phi3"),
        ("float",),
        "test_gemma_and_phi_say_what_transformers_says",
        "so it does for random models of Gemma and Phi-3",
    ),
    Evidence(
        "mediapipe",
        ("mistral", "qwen2", "qwen3"),
        ("float",),
        "test_float_logits_equal_transformers",
        "for other families, the graph gives transformers' logits in LiteRT's interpreter",
        level="matched",
    ),
    Evidence(
        "mediapipe",
        ("mistral", "qwen2", "qwen3"),
        ("int8", "w8", "w4"),
        "test_the_graph_computes_what_eval_simulates",
        "quantized, its error against transformers is at most 1.25 times what `eval` simulates",
        level="matched",
    ),
    Evidence(
        "mediapipe-bins",
        ("falcon-rw", "gemma", "gemma2"),
        ("w8", "w4"),
        "test_files_equal_googles_byte_for_byte",
        "unsmoothed files equal those of Google's converter, with 4 and 8 bits for each kind of "
        "layer",
    ),
)

_ALL: tuple[str, ...] = ("fp8", "fp8-dynamic", "int8", "int8-static", "w8", "w4", "float")
_ALL += ("fp8-block", "nvfp4", "nvfp4-weights", "mxfp4", "mxfp4-weights")
# What tests/writers/test_hf_vllm.py runs in vLLM: it takes its cases from here.
VLLM_RUNS: dict[str, tuple[str, ...]] = {
    "llama": _ALL,
    "mixtral": tuple(recipe for recipe in _ALL if recipe != "int8-static"),
    **dict.fromkeys(("mistral", "qwen2", "qwen3", "qwen3_moe", *_GEMMAS, "phi3"), ("fp8",)),
    **dict.fromkeys(("opt", "opt-350m", "gptj", *VARIANTS["falcon"]), ("fp8",)),
    "bloom": ("fp8-dynamic",),
    "gpt2": ("float",),
    **dict.fromkeys(("qwen2_moe", "deepseek_v3", "kimi_k25", "glm4_moe", "minimax_m2"), ("fp8",)),
    **dict.fromkeys(("granite", "olmo2", "cohere2", "smollm3", "gpt_neox"), ("fp8",)),
    **dict.fromkeys(("qwen3_vl", "mistral3"), ("fp8",)),
    **dict.fromkeys(("gemma4", "llama4", "qwen3_vl_moe"), ("fp8", "float")),
    "gpt_oss": ("float", "mxfp4-weights"),
}
# It has no CPU kernels for these in float32, so its loader takes the export, and nothing runs.
VLLM_LOADS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h"), ("fp8",)),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), ("fp8",)),
    "deepseek_v4": ("float",),
}

_VLLM_NOTES = """\
| Cell | Means |
|---|---|
| **kernels** | Run by vLLM's own kernels, on a CPU. For `nvfp4`, by its own emulation |
| stand-in | Loaded by vLLM, with stand-in arithmetic where it has no kernel for that CPU |
| loaded | vLLM's loader finds every name and shape, but it has no CPU kernels to run the model |
| not run | It gets a command, but this pair is in no test |
| no | vLLM can't take it, and it gets no command |

In `test_vllm_gives_the_logits_of_each_family_and_recipe`, vLLM 0.35 loads every parameter and \
gives the logits of transformers or `eval`. [The target's page](targets/hf.md#what-is-proven) has \
the limits and the other cases. An FP8 KV cache always has a stand-in.
"""

_SURVEY = """\
## Every causal architecture

A family with no table above is [traced](models.md), and only `hf` and `modelopt` take it. \
`python -m tools.survey` builds a tiny random model of each of the {total} causal architectures in \
transformers {version}, by one rule. Right means that the ranges are those of transformers' \
whole-model pass, that smoothing alone keeps the logits, that most of the blocks' weights are \
quantized, and that transformers gives logits from an `fp8-dynamic` export that are close to the \
float model's, but not equal.
"""
# A part of a refusal's message -> its reason.
_REASONS = {
    "No loader is known": "no loader takes its experts quantized. `--keep-float` for them works",
    "Conv1D": "transformers misreads quantized Conv1D layers",
    "rearranges": "its checkpoint is in a form that we can't write back",
    "attends": "it attends to later tokens",
    "in plain linear layers": "most weights are in layers of its own kind",
    "each run once": "its blocks don't each run once",
    "swaps": "it swaps its own modules as it runs",
    "block by block": "it fails the proof in another way",
}

_DEVICES = {
    "hf": "vLLM, SGLang or TensorRT-LLM on a GPU",
    "modelopt": "TensorRT-LLM itself, which has never loaded one; SGLang; vLLM on a GPU",
    "tensorrt-llm": "TensorRT-LLM, on any GPU",
    "ryzen-ai": "AMD's last step, `model_generate`, which needs Windows; a Ryzen AI NPU",
    "npz": "a Ryzen AI NPU",
    "meta": "Meta's code on a GPU",
    "meta-chunks": "tt-metal, on any Tenstorrent device",
    "mediapipe": "a phone, a GPU or MediaPipe's own engines",
    "mediapipe-bins": "a phone or MediaPipe's own engines",
}

_INTRODUCTION = """\
# Families, recipes and targets

Generated by `python -m tools.support_table > docs/support.md`.

| Cell | Means |
|---|---|
| **run** | Run in the real consumer, on a CPU |
| matched | Matched against a reference; the real consumer has not run it |
| written | Accepted, and read back by distquant alone; no outside check is claimed |
| - | Refused before calibration, with what would work |

**No cell has been run on its target's device.** The tests use small random models of each family, \
and SmolLM2-135M. Rows and columns that a target refuses entirely are left out.

A row stands for a model of realistic widths, with default options. Biases, rope scaling, \
`--kv-cache` or a layout can change the answer: `distquant quantize --dry-run` gives it for yours.
"""


def page() -> str:
    # Every row has a real model's sizes, and one stand-in tokenizer.
    with TemporaryDirectory() as scratch, patch.object(Source, "_check_vocabulary"):
        sources = dict(_sources(Path(scratch)))
        sections = {target: _section(target, sources) for target in TARGETS}
        for target in ("hf", "modelopt"):
            sections[target] += "\n" + consumers_section(target, sources)
        sections["hf"] += "\n" + _unusual_section(Path(scratch))
        sections["hf"] += "\n" + _vllm_section(sources | dict(_traced(Path(scratch))))
        return "\n".join([_INTRODUCTION, *sections.values(), _survey_section()])


def needs_stand_in(plan: Plan, source: Source) -> bool:
    """With AVX2, vLLM has kernels for float layers, and for most dense ones with rounded inputs."""
    own = plan.attention.input and plan.attention.scheme not in (FP8_BLOCK, MXFP4)
    return bool(plan.attention.weight) and bool(source.arch.experts or not own)


def _sources(scratch: Path) -> Iterator[tuple[str, Source]]:
    for family in FAMILIES:
        for row, settings in VARIANTS.get(family, {family: {}}).items():
            yield row, _outline(family, settings, scratch / row)


def _outline(family: str, settings: dict[str, Any], folder: Path) -> Source:
    """A model without weights. Some targets look at its tokenizer."""
    config = {"model_type": family, "num_hidden_layers": 4, "dtype": "bfloat16"}
    write_json(folder / "config.json", config | settings)
    words = Tokenizer(models.BPE({"</s>": 0, "a": 1}, []))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    return open_source(locate(str(folder)), weights=False)


def _unusual_section(scratch: Path) -> str:
    unusual = {}
    usual = {}
    for family, variants in UNUSUAL.items():
        plain = _outline(family, {}, scratch / f"usual {family}")
        for difference, settings in variants.items():
            row = f"{family} with {difference}"
            unusual[row] = _outline(family, settings, scratch / row)
            usual[row] = plain
    return unusual_section(unusual, usual)


def _traced(scratch: Path) -> Iterator[tuple[str, Source]]:
    for family in NAMED:
        # The tests' Nemotron has experts narrower than any kernel takes, and no real one has.
        widths = {"moe_latent_size": 128} if family == "nemotron_h" else {}
        named_model(family, **widths).config.save_pretrained(scratch / family)
        yield family, open_source(locate(str(scratch / family)), weights=False)


def _survey_section() -> str:
    survey, kinds = read_json(VERDICTS), defaultdict[str, dict[str, str]](dict)
    for family, (kind, detail) in survey["verdicts"].items():
        kinds[kind][family] = detail
    reasons = defaultdict[str, list[str]](list)
    for family, message in kinds[REFUSED].items():
        reasons[next(why for sign, why in _REASONS.items() if sign in message)].append(family)
    lines = [_SURVEY.format(total=len(survey["verdicts"]), version=survey["transformers"])]
    lines += ["| Verdict | Count | Families |", "|---|---|---|"]
    rows = {"Right": [*kinds[RIGHT]], "Wrong": [*kinds[WRONG]]}
    rows |= {f"Refused: {why}": families for why, families in reasons.items()}
    rows["No verdict: the rule gives no tiny model that transformers runs"] = [*kinds[UNBUILT]]
    lines += [f"| {name} | {len(each)} | {', '.join(each)} |" for name, each in rows.items()]
    return "\n".join(lines) + "\n"


def _plan(target: str, recipe: str, source: Source) -> Plan | None:
    try:
        return plan_export(f"{target}:{recipe}", NumberOptions(), LayoutOptions(), source).plan
    except UserError:
        return None


def _cell(target: str, recipe: str, row: str, source: Source) -> str:
    if (plan := _plan(target, recipe, source)) is None:
        return "-"
    if plan.recipe != recipe:
        return f"as `{plan.recipe}`"
    for evidence in EVIDENCE:
        # A row with a qualifier is a variant that tests/support/models.py lacks.
        covered = "," not in row if evidence.rows is None else row in evidence.rows
        covered &= (row, recipe) not in evidence.but
        if evidence.target == target and recipe in evidence.recipes and covered:
            level = evidence.level or PROOFS[target]
            return "**run**" if level == "run" else level
    return "written"


def _section(target: str, sources: dict[str, Source]) -> str:
    cells = {
        row: {recipe: _cell(target, recipe, row, source) for recipe in RECIPES}
        for row, source in sources.items()
    }
    taken = {row: [recipe for recipe in RECIPES if cells[row][recipe] != "-"] for row in cells}
    # A qualified row appears only where it fares differently from its family's.
    rows = [r for r in cells if taken[r] and ("," not in r or taken[r] != taken[r.split(",")[0]])]
    if not rows:
        raise UserError(f"The {target} target refuses everything. Install its extra.")
    recipes = [recipe for recipe in RECIPES if any(recipe in taken[row] for row in rows)]
    lines = [f"## [{target}](targets/{target}.md)", "", _table(cells, rows, recipes), ""]
    lines += [f"- `{e.test}`: {e.claim}." for e in EVIDENCE if e.target == target]
    lines.append(f"- Never run on the device: {_DEVICES.get(target, 'any')}.")
    return "\n".join(lines) + "\n"


def _vllm_cell(recipe: str, row: str, source: Source) -> str:
    if (plan := _plan("hf", recipe, source)) is None:
        return "-"
    if verdict_of("vLLM", "hf", plan, source).obstacle:
        return "no"
    if recipe in VLLM_LOADS.get(row, ()):
        return "loaded"
    if recipe not in VLLM_RUNS.get(row, ()):
        return "not run"
    return "stand-in" if needs_stand_in(plan, source) else "**kernels**"


def _vllm_section(sources: dict[str, Source]) -> str:
    rows = [row for row in sources if "," not in row]
    cells = {row: {each: _vllm_cell(each, row, sources[row]) for each in RECIPES} for row in rows}
    recipes = [recipe for recipe in RECIPES if any(cells[row][recipe] != "-" for row in rows)]
    return "\n".join(["### In vLLM", "", _table(cells, rows, recipes), "", _VLLM_NOTES])


def _table(cells: dict[str, dict[str, str]], rows: list[str], recipes: list[str]) -> str:
    table = [["Family", *(f"`{recipe}`" for recipe in recipes)]]
    table += [[row, *(cells[row][recipe] for recipe in recipes)] for row in rows]
    return markdown(table)


if __name__ == "__main__":
    print(page(), end="")
