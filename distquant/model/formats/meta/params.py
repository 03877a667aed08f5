"""Meta's params.json, and its translation to and from transformers' config."""

from math import inf
from pathlib import Path
from typing import Any

from distquant.base.files import read_json
from distquant.errors import UserError
from distquant.model.architecture import Architecture

PARAMS = "params.json"
# distquant adds this file to the Meta folders that it writes. It holds the config that the folder
# was made from, which says more than params.json can.
SOURCE_CONFIG = "source_config.json"

LLAMA2_THETA = 10000.0
META_ROPE_FACTOR = 8.0  # Meta's code has no other factor.
# Llama 3.2 1B and 3B, here by hidden size and depth, were trained with another factor. Their
# params.json says only `use_scaled_rope`, as the others' does.
_ROPE_FACTORS = {(2048, 16): 32.0, (3072, 28): 32.0}

# Meta gives those two models these values of `ffn_dim_multiplier`, by hidden and intermediate size.
_FFN_MULTIPLIERS = {(2048, 8192): 1.5, (3072, 8192): 1.0}
# Meta's other models have these pairs of `multiple_of` and `ffn_dim_multiplier`.
_USUAL_FFN_PARAMS = ((256, None), (4096, 1.3), (1024, 1.3), (4096, 1.2), (256, 1.5))

# params.json has no context length, so it is inferred from the rope settings.
_LLAMA_3_1_CONTEXT = 131072
_CONTEXT_BY_THETA = {500000.0: 8192, 1000000.0: 16384}  # Llama 3's, and Code Llama's
_LLAMA_2_CONTEXT = 4096

_SIZES = ("dim", "n_layers", "n_heads", "n_kv_heads")
_DEFAULTS = {"norm_eps": 1e-5, "rope_theta": LLAMA2_THETA, "use_scaled_rope": False}
# Meta's later code lets params.json set these parts of the scaling. Each has transformers' name.
ROPE_KEYS = {"rope_scaling_factor": "factor", "rope_high_freq_factor": "high_freq_factor"}
_IGNORED_KEYS = (
    # The tensors' shapes show these.
    "vocab_size",
    "hidden_dim",
    "multiple_of",
    "ffn_dim_multiplier",
    # These describe one use of the model, and not the model.
    "max_seq_len",
    "max_batch_size",
    "model_parallel_size",
    # These tune features that are refused when they are switched on.
    "vision_max_num_chunks",
    "floor_scale",
    "attn_scale",
)
# These keys belong to other models. Each has the value that leaves a plain Llama.
_SWITCHED_OFF = {
    "use_qk_norm": False,
    "attn_temperature_tuning": False,
    "vision_num_cross_attention_layers": -1,
}
_OTHER_MODELS = {
    "quantization_args": "a quantized model",
    "lora_args": "a model with adapters",
    "moe_args": "a mixture of experts",
    "moe": "a mixture of experts",
    "vision_chunk_size": "a vision model",
    "vision_model": "a vision model",
    "sliding_window": "a model with a sliding window",
}


def scaled_rope(hidden_size: int, blocks: int) -> dict[str, Any]:
    """Return the `rope_scaling` that `use_scaled_rope` stands for in a model of this size."""
    return {
        "rope_type": "llama3",
        "factor": _ROPE_FACTORS.get((hidden_size, blocks), META_ROPE_FACTOR),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def intermediate_size(hidden_size: int, multiple_of: int, multiplier: float | None) -> int:
    """Compute the feed-forward width as Meta's code does, since params.json doesn't state it."""
    width = int((multiplier or 1) * _default_ffn_width(hidden_size))
    return width + (-width % multiple_of)


def ffn_params(hidden_size: int, width: int) -> dict[str, Any]:
    """Return the params.json keys from which Meta's code computes this feed-forward width.

    The values are those of one of Meta's own models, if any of those fit.
    """
    if (hidden_size, width) in _FFN_MULTIPLIERS:
        return {"multiple_of": 256, "ffn_dim_multiplier": _FFN_MULTIPLIERS[hidden_size, width]}

    for multiple_of, multiplier in _USUAL_FFN_PARAMS:
        if intermediate_size(hidden_size, multiple_of, multiplier) != width:
            continue
        if multiplier is None:
            return {"multiple_of": multiple_of}
        return {"multiple_of": multiple_of, "ffn_dim_multiplier": multiplier}

    # Meta's code truncates the product, and the added half keeps it from falling one short.
    return {"multiple_of": 1, "ffn_dim_multiplier": (width + 0.5) / _default_ffn_width(hidden_size)}


def make_params(arch: Architecture, config: Any, kv_heads: int, llama2: bool) -> dict[str, Any]:
    """Return the params.json for a model. With `llama2`, it has only the keys of Llama 2's code."""
    params = {
        "dim": arch.hidden_size,
        "n_layers": arch.blocks,
        "n_heads": arch.heads,
        "n_kv_heads": kv_heads,
        "vocab_size": arch.vocab_size,
        **ffn_params(arch.hidden_size, arch.intermediate_size),
        "norm_eps": config.rms_norm_eps,
    }
    if llama2:  # Llama 2's code rejects the keys that it doesn't know.
        return params

    # Theta is always written, since Meta's Llama 3 code would assume 500000.
    params["rope_theta"] = float(config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "llama3":
        params["use_scaled_rope"] = True
    return params


def read_params(path: Path) -> dict[str, Any]:
    """Read a params.json, and return the keys that describe the model, with their defaults.

    Refuse the file unless it describes a plain Llama 1 to 3.
    """
    if not path.is_file():
        raise UserError(f"{path.parent} has no {PARAMS}. Put the model's beside its weights.")
    stated = read_json(path)
    for key, kind in _OTHER_MODELS.items():
        if stated.get(key) not in (None, -1):
            raise UserError(
                f"{path} describes {kind} ({key}). Of Meta's folders, distquant reads those of "
                "Llama 1 to 3 text models in float. Pass such a folder, or a Hugging Face one."
            )

    params = with_defaults(stated)
    _check_values(path, params)
    _check_unknown_keys(path, stated, params)
    _check_rope_keys(path, params)
    return params


def with_defaults(stated: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a params.json that distquant uses. A missing size is None."""
    params: dict[str, Any] = dict.fromkeys(_SIZES)
    params["n_kv_heads"] = stated.get("n_heads")
    params.update(_DEFAULTS)
    for key in (*_SIZES, *_DEFAULTS, *ROPE_KEYS):
        if stated.get(key) is not None:
            params[key] = stated[key]
    return params


def make_config(params: dict[str, Any], vocab_size: int, ffn_width: int) -> dict[str, Any]:
    """Return the config.json for a params.json, in the spelling that transformers 4 and 5 read."""
    theta = float(params["rope_theta"])
    if params["use_scaled_rope"]:
        context = _LLAMA_3_1_CONTEXT
        scaling = scaled_rope(params["dim"], params["n_layers"])
        for meta_key, transformers_key in ROPE_KEYS.items():
            if meta_key in params:
                scaling[transformers_key] = float(params[meta_key])
    else:
        context = _CONTEXT_BY_THETA.get(theta, _LLAMA_2_CONTEXT)
        scaling = None

    return {
        "model_type": "llama",
        "hidden_size": params["dim"],
        "intermediate_size": ffn_width,
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params["n_kv_heads"],
        "vocab_size": vocab_size,
        "hidden_act": "silu",
        "rms_norm_eps": params["norm_eps"],
        "rope_theta": theta,
        "rope_scaling": scaling,
        "max_position_embeddings": context,
    }


def _default_ffn_width(hidden_size: int) -> int:
    """Return two thirds of four times the hidden size, which Meta's code starts from."""
    return 8 * hidden_size // 3


def _check_values(path: Path, params: dict[str, Any]) -> None:
    """Refuse a value of the wrong type, and head counts that don't divide the hidden size."""
    for key, value in params.items():
        number_types = (int,) if key in _SIZES else (int, float)
        if key == "use_scaled_rope":
            if value not in (True, False):
                raise UserError(f"{path} needs true or false for `{key}`. Correct or restore it.")
        elif type(value) not in number_types or not 0 < value < inf:
            raise UserError(f"{path} needs a positive number for `{key}`. Correct or restore it.")

    # Rotary embeddings need an even number of channels in each head.
    if params["dim"] % (2 * params["n_heads"]) or params["n_heads"] % params["n_kv_heads"]:
        raise UserError(f"The head counts in {path} don't fit its `dim`. Correct or restore it.")


def _check_unknown_keys(path: Path, stated: dict[str, Any], params: dict[str, Any]) -> None:
    """Refuse a key that distquant doesn't follow, since it may change what the model computes."""
    harmless_values = _SWITCHED_OFF | {"head_dim": params["dim"] // params["n_heads"]}
    for key in sorted(stated.keys() - {*params, *_IGNORED_KEYS, *_OTHER_MODELS}):
        if stated[key] not in (None, harmless_values.get(key)):
            raise UserError(
                f"{path} sets `{key}`, which is no part of the Llama 1 to 3 that distquant reads. "
                "Pass the model's Hugging Face folder, or remove the key if it changes nothing."
            )


def _check_rope_keys(path: Path, params: dict[str, Any]) -> None:
    """Refuse rope factors that would have no effect, or that transformers can't run."""
    rope_keys = sorted(params.keys() & ROPE_KEYS)
    if rope_keys and not params["use_scaled_rope"]:
        raise UserError(
            f"{path} sets `{rope_keys[0]}` without `use_scaled_rope`. Set that to true, or remove "
            "the factor."
        )
    if params.get("rope_high_freq_factor", inf) <= 1:
        raise UserError(
            f"transformers' Llama needs a `rope_high_freq_factor` above 1, unlike that in {path}."
        )
