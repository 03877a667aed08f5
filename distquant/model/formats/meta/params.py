"""Meta's params.json, and its translation to and from transformers' config."""

from math import inf
from pathlib import Path
from typing import Any

from distquant.base.files import read_json
from distquant.errors import UserError
from distquant.model.architecture import Architecture

PARAMS = "params.json"
# A file of our own: the config that a folder was written from, which says more than params.json.
SOURCE_CONFIG = "source_config.json"

LLAMA2_THETA = 10000.0
META_ROPE_FACTOR = 8.0  # Meta's code has no other
# Llama 3.2 1B and 3B, by hidden size and depth. Meta ships them with `use_scaled_rope` too.
_ROPE_FACTORS = {(2048, 16): 32.0, (3072, 28): 32.0}
_FFN_MULTIPLIERS = {(2048, 8192): 1.5, (3072, 8192): 1.0}  # theirs, by hidden and feed-forward size

_SIZES = ("dim", "n_layers", "n_heads", "n_kv_heads")
_DEFAULTS = {"norm_eps": 1e-5, "rope_theta": LLAMA2_THETA, "use_scaled_rope": False}
# Later code lets params.json set these parts of the scaling. With transformers' name for each.
ROPE_KEYS = {"rope_scaling_factor": "factor", "rope_high_freq_factor": "high_freq_factor"}
_UNUSED = (
    *("vocab_size", "hidden_dim", "multiple_of", "ffn_dim_multiplier"),  # the tensors show these
    *("max_seq_len", "max_batch_size", "model_parallel_size"),  # settings of one run
    *("vision_max_num_chunks", "floor_scale", "attn_scale"),  # of features that are refused
)
# Keys of other models, with the value that leaves a plain Llama.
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
    """What `use_scaled_rope` stands for in a model of this size."""
    return {
        "rope_type": "llama3",
        "factor": _ROPE_FACTORS.get((hidden_size, blocks), META_ROPE_FACTOR),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def intermediate_size(hidden_size: int, multiple_of: int, multiplier: float | None) -> int:
    """params.json doesn't hold the intermediate size. Meta's code computes it so."""
    scaled = int((multiplier or 1) * (8 * hidden_size // 3))
    return -(-scaled // multiple_of) * multiple_of


def ffn_params(hidden_size: int, wanted: int) -> dict[str, Any]:
    """The keys from which Meta's code computes `wanted`: those of its own models, if any fit."""
    if shipped := _FFN_MULTIPLIERS.get((hidden_size, wanted)):
        return {"multiple_of": 256, "ffn_dim_multiplier": shipped}
    usual = ((256, None), (4096, 1.3), (1024, 1.3), (4096, 1.2), (256, 1.5))
    exact = (
        1,
        (wanted + 0.5) / (8 * hidden_size // 3),
    )  # the half keeps truncation from losing one
    multiple_of, multiplier = next(
        p for p in (*usual, exact) if intermediate_size(hidden_size, *p) == wanted
    )
    return {"multiple_of": multiple_of} | ({"ffn_dim_multiplier": multiplier} if multiplier else {})


def make_params(arch: Architecture, config: Any, kv_heads: int, llama2: bool) -> dict[str, Any]:
    params = {
        "dim": arch.hidden_size,
        "n_layers": arch.blocks,
        "n_heads": arch.heads,
        "n_kv_heads": kv_heads,
        "vocab_size": arch.vocab_size,
        **ffn_params(arch.hidden_size, arch.intermediate_size),
        "norm_eps": config.rms_norm_eps,
    }
    if llama2:  # its code rejects keys that it doesn't know
        return params
    # Theta is always written, since Meta's Llama 3 code would assume 500000.
    params["rope_theta"] = float(config.rope_parameters["rope_theta"])
    scaled = config.rope_parameters["rope_type"] == "llama3"
    return params | ({"use_scaled_rope": True} if scaled else {})


def read_params(path: Path) -> dict[str, Any]:
    """The keys that describe the model, checked and with their defaults."""
    if not path.is_file():
        raise UserError(f"{path.parent} has no {PARAMS}. Put the model's beside its weights.")
    given = read_json(path)
    for key, kind in _OTHER_MODELS.items():
        if given.get(key) not in (None, -1):
            raise UserError(
                f"{path} describes {kind} ({key}). Of Meta's folders, distquant reads those of "
                "Llama 1 to 3 text models in float. Pass such a folder, or a Hugging Face one."
            )
    params = with_defaults(given)
    for key, value in params.items():
        kinds = (int,) if key in _SIZES else (int, float)
        if key == "use_scaled_rope":
            if value not in (True, False):
                raise UserError(f"{path} needs true or false for `{key}`. Correct or restore it.")
        elif not (type(value) in kinds and 0 < value < inf):
            raise UserError(f"{path} needs a positive number for `{key}`. Correct or restore it.")
    if params["dim"] % (2 * params["n_heads"]) or params["n_heads"] % params["n_kv_heads"]:
        raise UserError(f"The head counts in {path} don't fit its `dim`. Correct or restore it.")
    _check_honoured(path, given, params)
    return params


def _check_honoured(path: Path, given: dict[str, Any], params: dict[str, Any]) -> None:
    """A key that we don't follow may change what the model computes."""
    plain = _SWITCHED_OFF | {"head_dim": params["dim"] // params["n_heads"]}
    for key in sorted(given.keys() - {*params, *_UNUSED, *_OTHER_MODELS}):
        if given[key] not in (None, plain.get(key)):
            raise UserError(
                f"{path} sets `{key}`, which is no part of the Llama 1 to 3 that distquant reads. "
                "Pass the model's Hugging Face folder, or remove the key if it changes nothing."
            )
    if not params["use_scaled_rope"] and (keys := sorted(params.keys() & ROPE_KEYS)):
        raise UserError(
            f"{path} sets `{keys[0]}` without `use_scaled_rope`. Set that to true, or remove the "
            "factor."
        )
    if params.get("rope_high_freq_factor", inf) <= 1:
        raise UserError(
            f"transformers' Llama needs a `rope_high_freq_factor` above 1, unlike that in {path}."
        )


def with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    defaults = dict.fromkeys(_SIZES) | {"n_kv_heads": given.get("n_heads")} | _DEFAULTS
    stated = (key for key in (*defaults, *ROPE_KEYS) if given.get(key) is not None)
    return defaults | {key: given[key] for key in stated}


def make_config(params: dict[str, Any], vocab: int, ffn: int) -> dict[str, Any]:
    """In transformers 4's spelling, which 5 reads too."""
    scaled, theta = params["use_scaled_rope"], float(params["rope_theta"])
    # params.json has no context length. These are Llama 3.1's, 3's, Code Llama's and Llama 2's.
    context = 131072 if scaled else {500000.0: 8192, 1000000.0: 16384}.get(theta, 4096)
    scaling = scaled_rope(params["dim"], params["n_layers"])
    scaling |= {ours: float(params[key]) for key, ours in ROPE_KEYS.items() if key in params}
    return {
        "model_type": "llama",
        "hidden_size": params["dim"],
        "intermediate_size": ffn,
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params["n_kv_heads"],
        "vocab_size": vocab,
        "hidden_act": "silu",
        "rms_norm_eps": params["norm_eps"],
        "rope_theta": theta,
        "rope_scaling": scaling if scaled else None,
        "max_position_embeddings": context,
    }
