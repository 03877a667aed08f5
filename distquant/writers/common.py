"""What several targets check, copy and say alike."""

import copy
import shutil
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from distquant.base.files import read_json, write_json
from distquant.base.tensorfile import NamedTensors
from distquant.errors import UserError
from distquant.model.formats.checkpoint import Checkpoint
from distquant.model.source import Source
from distquant.quant.plan import SCHEME_NAMES, LayerFormat, Plan
from distquant.store.result import CHUNK_VALUES
from distquant.writers import Files

_USUAL_TOKENS = {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}


def check_scheme(
    target: str, plan: Plan, schemes: Collection[LayerFormat], remedy: str = ""
) -> None:
    """Refuse a plan whose layers the target has no label for."""
    if not {plan.attention.scheme, plan.feed_forward.scheme} <= {*schemes}:
        remedy = remedy or f"Use one of {', '.join(SCHEME_NAMES[scheme] for scheme in schemes)}"
        raise UserError(f"The {target} target has no `{plan.recipe}`. {remedy}.")


def refuse_kv_cache(target: str, plan: Plan) -> None:
    if plan.kv_cache:
        raise UserError(f"The {target} target has no KV cache scales. Leave out --kv-cache.")


def copied_companions(source: Source, prefix: str = "") -> Files:
    """Byte for byte, but for tokenizer settings that only transformers 5 would read rightly."""
    paths = source.companions()
    files: Files = {name: partial(shutil.copyfile, path) for name, path in paths.items()}
    if paths.keys() >= {"tokenizer_config.json", "tokenizer.json"}:
        settings = read_json(paths["tokenizer_config.json"])
        if (portable := _for_transformers_4(settings, paths["tokenizer.json"])) != settings:
            files["tokenizer_config.json"] = partial(write_json, content=portable)
    return {prefix + name: write for name, write in files.items()}


def _for_transformers_4(settings: dict[str, Any], tokenizer_file: Path) -> dict[str, Any]:
    """The same tokenizer, in the keys that transformers 4.57 and 5 both know."""
    settings, kind = dict(settings), settings.get("tokenizer_class")
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if "backend" not in settings and kind != "TokenizersBackend":  # transformers 4 saved it
        return settings
    named = {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)}
    if own := {key: token for key, token in named.items() if key not in _USUAL_TOKENS}:
        settings["extra_special_tokens"] = own  # such as `image_token`
    tokenizer = read_json(tokenizer_file)
    if kind in ("LlamaTokenizer", "GemmaTokenizer"):
        # 4 goes by these keys, where 5 goes by the template in tokenizer.json.
        outer = tokenizer.get("post_processor") or {}
        template = [
            piece for p in outer.get("processors", [outer]) for piece in p.get("single", ())
        ]
        added = ["SpecialToken" in piece for piece in template] or [False]
        settings |= {"add_bos_token": added[0], "add_eos_token": added[-1]}
    # Given this key, 4 builds a Llama's tokenizer anew from a file that 5 doesn't save. True is
    # the default, and False is already in tokenizer.json, which the plain class takes as it is.
    if kind == "LlamaTokenizer" and settings.pop("add_prefix_space", None) is False:
        kind, settings = "TokenizersBackend", {"padding_side": "left"} | settings
    if kind == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        # Or 4 adds `token_type_ids`, which `generate` refuses, and drops a prefix space.
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if (tokenizer.get("pre_tokenizer") or {}).get("add_prefix_space"):
            settings["add_prefix_space"] = True
    return settings


def portable_config(source: Source) -> dict[str, Any]:
    """A copy of config.json, without the keys that point to where the model came from."""
    kept = copy.deepcopy(source.config_json).items()
    return {key: value for key, value in kept if key not in ("auto_map", "_name_or_path")}


def read_module(file: Checkpoint, module: str, role: str) -> NamedTensors:
    """For `read_back`: a float module's weight and any bias, in chunks of rows."""
    for kind in ("weight", "bias"):
        if stored := file.get(f"{module}.{kind}"):
            yield from ((f"{role}.{kind}", stored.read(rows)) for rows in row_slices(stored.shape))


def language_model_only(source: Source) -> list[str]:
    """A line for `next_steps`, if the checkpoint holds more than the target can."""
    if not source.carried:
        return []
    return ["This is the language model only, and takes no images. The hf target keeps the rest."]


def row_slices(shape: Sequence[int]) -> Iterator[slice]:
    """Runs of rows that cover a tensor, each small enough to hold in float32."""
    step = max(1, CHUNK_VALUES // prod(shape[1:]))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))
